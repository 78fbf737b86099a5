"""Keeping keys out of what people read."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote, quote_plus, unquote

Key: TypeAlias = str | Callable[[], str] | Callable[[], Awaitable[str]]
"""A key, or a plain or async function that is asked for one at each request."""

MASK = "***"
_SECRET_NAME = re.compile(r"auth|key|token|secret|passw|cookie|credential|sig", re.IGNORECASE)
_QUERY_PAIR = re.compile(r"(?<=[?&])([^=&]+)=([^&]*)")
# A body's names need a narrower test than headers do, as `max_tokens` and `author` show.
# These two are matched against a name in snake_case.
_SECRET_FIELD = re.compile(
    r"secret|passw|passphrase|credential|cookie|connection_?string|(key|token)(_value)?$"
    r"|(api|access|auth|bearer)_?(key|token)s$"
    r"|(^|_)(o?auth|authori[sz]ation|authentication|bearer|jwt|pwd|sig|signature)$"
)
_HARMLESS_FIELD = re.compile(r"(^|_)((cache|idempotency|partition|sort)_key|(bos|eos|pad|stop|unk)_token)$")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]")
_SECRET_SHAPE = re.compile(
    r"(?i:(?:^|authorization:)\s*bearer\s+(\S+)\s*$)"
    r"|(?:^|uthorization:)\s*[Bb]asic\s+((?:[A-Za-z0-9+/=]{4}){2,})\s*$"
    r"|://(?:[^/\s:@]*:)?([^/\s?#]+)@"  # A URL's password, or a token in place of its user.
    r"|(?<![\w-])(sk-[\w-]{20,}|eyJ[\w-]+\.[\w-]+\.[\w-]+)"  # Many vendors' keys, and a JWT.
)
_URL = re.compile(r"://\S+")
_PARAMETER = re.compile(r"[?&#;]([\w.-]+)=([^&#;\s]+)")


class Secret(str):
    """A header's value that is masked whatever the header's name."""

    def strip(self, characters: str | None = None, /) -> "Secret":
        # Headers are trimmed when they are checked, which would leave a plain string.
        return Secret(super().strip(characters))

    def __repr__(self) -> str:
        return repr(MASK)


def secrets_in(headers: Mapping[str, str], url: str = "") -> tuple[str, ...]:
    """The values that look secret by their names, without a scheme such as `Bearer`.

    Keys in Redis are digests of these, so what this finds must not change. Masking uses more: see below.
    """
    query = _QUERY_PAIR.findall(url)
    pairs = [*headers.items(), *query, *[(name, unquote(value).strip()) for name, value in query]]
    return tuple(value.rpartition(" ")[2] for name, value in pairs if value and _SECRET_NAME.search(name))


def header_secrets(headers: Mapping[str, str]) -> tuple[str, ...]:
    """All that must be masked if a provider repeats these headers."""
    found: list[str] = []
    for name, value in headers.items():
        found += _by_shape(value)
        if _is_secret_header(name, value):
            found += [str(value), value.rpartition(" ")[2]]
        if name == "cookie":
            found += [pair.partition("=")[2].strip() for pair in value.split(";")]
    return tuple(filter(None, found))


def body_secrets(body: Mapping[str, Any]) -> tuple[str, ...]:
    """All that must be masked if a provider repeats this `extra_body`."""
    found: list[str] = []

    def collect(text: str, is_secret: bool) -> str:
        found.extend([*_by_shape(text), text.strip() if is_secret else ""])
        return text

    _each_text(body, collect)
    return tuple(filter(None, found))


def mask_headers(headers: Mapping[str, str], known: Sequence[str]) -> dict[str, str]:
    return {name: _mask(value, _is_secret_header(name, value), known) for name, value in headers.items()}


def mask_body(body: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """A copy of an `extra_body` without its own secrets, or those that are `known` from elsewhere."""
    return dict(_each_text(body, lambda text, is_secret: _mask(text, is_secret, known)))


def without_secrets(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not _SECRET_NAME.search(name)}


def mask_url(url: str) -> str:
    return _QUERY_PAIR.sub(lambda pair: f"{pair[1]}={MASK}" if _SECRET_NAME.search(pair[1]) else pair[0], url)


def scrub(text: str, secrets: Sequence[str]) -> str:
    """Mask each secret, as it is and as a URL or JSON would spell it."""
    # One may be the start of another.
    for secret in sorted(secrets, key=len, reverse=True) if len(secrets) > 1 else secrets:
        if len(secret) < 6:
            # A dummy key such as "x" must not eat the letters of every word.
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text) if secret in text else text
            continue
        text = text.replace(secret, MASK)
        if "%" in text or "\\" in text or "+" in text:
            for spelling in _spellings(secret):
                text = text.replace(spelling, MASK)
    return text


def _spellings(secret: str) -> list[str]:
    in_json = [json.dumps(secret, ensure_ascii=escaped)[1:-1] for escaped in (True, False)]
    in_url = [quote(secret, safe=""), quote(secret), quote_plus(secret)]
    return [*in_json, *(text.replace("/", "\\/") for text in in_json), repr(str(secret))[1:-1], *in_url]


def _mask(text: str, is_secret: bool, known: Sequence[str]) -> str:
    return MASK if is_secret else scrub(text, [*_by_shape(text), *known])


def _is_secret_header(name: str, value: str) -> bool:
    return isinstance(value, Secret) or _SECRET_NAME.search(name) is not None


def _is_secret_field(name: object) -> bool:
    words = _WORD_BREAK.sub("_", name).lower() if isinstance(name, str) else ""
    return _SECRET_FIELD.search(words) is not None and _HARMLESS_FIELD.search(words) is None


def _by_shape(text: str) -> list[str]:
    """The parts of a text that are secret under any name, as written and percent-decoded."""
    found = [part for groups in _SECRET_SHAPE.findall(text) for part in groups if part]
    for url in _URL.findall(text):
        found += [value for name, value in _PARAMETER.findall(url) if _is_secret_field(name)]
    return [*found, *map(unquote, found)]


def _each_text(
    value: Any, change: Callable[[str, bool], str], is_secret: bool = False, name: str = ""
) -> Any:
    """Copy a JSON value. `change` is given each text, and whether it lies under a secret's name."""
    if isinstance(value, str):
        return change(value, is_secret)
    if isinstance(value, list):
        return [_each_text(item, change, is_secret, name) for item in value]
    if not isinstance(value, Mapping):
        # A number is a setting, unless it is a password of digits.
        return change(str(value), True) if type(value) is int and "passw" in name.lower() else value
    # A list of headers is often written as [{"name": "x-api-key", "value": "..."}].
    is_pair = "value" in value and _is_secret_field(value.get("name", value.get("key")))
    copied = {}
    for key, item in value.items():
        # A JSON Schema only describes its properties, and a `type` only says what kind of secret follows.
        describes = key == "type" or (name == "properties" and isinstance(item, Mapping))
        by_name = _is_secret_field(key) or (name.endswith("headers") and _SECRET_NAME.search(key) is not None)
        hidden = is_secret or by_name or (is_pair and key == "value")
        copied[key] = _each_text(item, change, hidden and not describes, key)
    return copied
