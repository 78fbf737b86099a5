"""Keeping keys out of what people read."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeAlias
from urllib.parse import quote, unquote

Key: TypeAlias = str | Callable[[], str] | Callable[[], Awaitable[str]]
"""A key, or a plain or async function that is asked for one at each request."""

MASK = "***"
_SECRET_NAME = re.compile(r"auth|key|token|secret|passw|cookie|credential|sig", re.IGNORECASE)
_QUERY_PAIR = re.compile(r"(?<=[?&])([^=&]+)=([^&]*)")


def secrets_in(headers: Mapping[str, str], url: str = "") -> tuple[str, ...]:
    """The values that look secret by their names, without a scheme such as `Bearer`."""
    query = _QUERY_PAIR.findall(url)
    pairs = [*headers.items(), *query, *[(name, unquote(value).strip()) for name, value in query]]
    return tuple(value.rpartition(" ")[2] for name, value in pairs if value and _SECRET_NAME.search(name))


def mask_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: MASK if _SECRET_NAME.search(name) else value for name, value in headers.items()}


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
            text = re.sub(rf"\b{re.escape(secret)}\b", MASK, text) if secret in text else text
            continue
        text = text.replace(secret, MASK)
        if "%" in text or "\\" in text:
            text = text.replace(quote(secret, safe=""), MASK).replace(secret.replace("/", "\\/"), MASK)
    return text
