"""The base class of adapters, and the translation of a call into the bytes that one is sent."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, TypedDict

import msgspec

from llmclient import codec
from llmclient.core.http import Authorizer, Engine, clean_headers
from llmclient.core.messages import ChatMessage, Text
from llmclient.core.pickling import by_variable
from llmclient.core.policies import Limits
from llmclient.core.secrets import Key, body_secrets, header_secrets, secrets_in
from llmclient.core.settings import (
    SETTINGS,
    Settings,
    is_restated,
    merge,
    read_json_object,
    read_options,
    suggestion,
)
from llmclient.core.slips import IN_A_PROVIDER, explains
from llmclient.errors import ConfigurationError, InvalidRequestError, ProviderError
from llmclient.providers.decoder import Decoder
from llmclient.providers.failures import read_error
from llmclient.providers.vendors import HOST_QUIRKS, Endpoint, Vendor, locate
from llmclient.translate.history import (
    adapt_history,
    check_opening,
    drop_stale_reasoning,
    fit_prefill,
    note_unless_cached,
    unsupported,
)
from llmclient.translate.models import model_quirks
from llmclient.translate.quirks import DEFAULTS, LateSystem, Quirks, layered
from llmclient.translate.request import Request
from llmclient.translate.settings import fit_first, fit_output, fit_settings
from llmclient.translate.system import place_system, put_before_preamble, split_preamble


class ProviderOptions(TypedDict, total=False):
    """The keywords of `Provider`, for adapters and functions that pass them on."""

    api_key: Key | None
    base_url: str | None
    name: str | None
    headers: Mapping[str, str] | None
    extra_body: Mapping[str, Any] | None
    defaults: Settings | None
    late_system: LateSystem | None
    limits: Limits | None
    quirks: Quirks | None
    vendor: Vendor | None


class BearerToken(str):
    """A key that goes in `authorization`, wherever the format puts its API keys."""


class Provider:
    """One model at one endpoint, in one wire format. It turns values into values and does no I/O.

    To add a format, override `path`, `body` and `decoder`, and `auth_headers` or `error` if they differ.
    """

    format: ClassVar[str] = "custom"
    format_quirks: ClassVar[Quirks] = {}
    format_headers: ClassVar[Mapping[str, str]] = {}
    own_suffix: ClassVar[str] = ""  # A pattern for the end of a base URL that `path` adds itself.
    vendor = Vendor("custom", "custom", "", hosted=False)
    engine: Engine | None = None  # Set this to carry the provider's requests yourself.
    authorizer: Authorizer | None = None  # The operator's cloud credentials, for when there is no key.
    missing: str | None = None  # A setting that it cannot be called without, as in "has no region".

    @explains(IN_A_PROVIDER)
    def __init__(
        self,
        model: str,
        *,
        api_key: Key | None = None,
        base_url: str | None = None,
        name: str | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
        defaults: Settings | None = None,
        late_system: LateSystem | None = None,
        limits: Limits | None = None,
        quirks: Quirks | None = None,
        vendor: Vendor | None = None,
    ) -> None:
        _require(isinstance(model, str) and model.strip(), "a model id is needed: there is no default model")
        _require(
            api_key is None or isinstance(api_key, str) or callable(api_key),
            "api_key must be a string or a function",
        )
        _require(name is None or (isinstance(name, str) and name), "name must be a string that is not empty")
        _require(isinstance(limits, Limits | None), "limits must be a Limits value")
        self.model = model.strip()
        self.api_key = api_key
        self.limits = limits
        self.given_name = name
        self.vendor = vendor or self.vendor
        self.headers: dict[str, str] = _read_keyword("headers", clean_headers, headers or {})
        self.extra_body: dict[str, Any] = _read_keyword("extra_body", read_json_object, extra_body or {})
        self.defaults: dict[str, Any] = _read_keyword(
            "defaults:", lambda d: read_options(d, SETTINGS), defaults or {}
        )
        own: dict[str, Any] = {**(quirks or {}), **({"late_system": late_system} if late_system else {})}
        self._own_quirks = _read_quirks(own)
        self._given_url = base_url
        self._given_vendor = vendor is not None
        self._locate()

    def _locate(self) -> None:
        endpoint = self.endpoint = self.find_endpoint()
        vendor = self.vendor
        self.is_vendors = self._given_vendor or (endpoint.trusted and bool(vendor.base_url))
        self.name = self.given_name or (vendor.name if self.is_vendors else endpoint.host)
        self.issuer = codec.digest(self.format, endpoint.base_url, self.model)
        known = layered(
            DEFAULTS,
            {"may_cut_prompt": not (endpoint.at_home and vendor.hosted)},  # Hosted vendors refuse it.
            self.format_quirks,
            vendor.quirks,
            vendor.home_quirks if endpoint.at_home else {},
            HOST_QUIRKS.get(endpoint.host, {}) if self.format == "openai-chat" else {},
            model_quirks(self.format, self.model, vendor.name, endpoint.at_home),
        )
        if "reasoning" in self._own_quirks:
            known["lacks_levels"] = ()
        self.quirks: Quirks = {**known, **self._own_quirks}

    def find_endpoint(self) -> Endpoint:
        return locate(self.vendor, self._given_url, self.own_suffix)

    def checked_authorizer(self) -> Authorizer | None:
        """The authorizer. Raises `ConfigurationError` if it is plain, with no I/O, that it cannot work."""
        return self.authorizer

    def located(self) -> Self:
        """This adapter, or a copy if its vendor's URL variable has changed since it was made."""
        if self.find_endpoint() == self.endpoint:
            return self
        moved = copy.copy(self)
        moved._locate()
        return moved

    def for_model(self, model: str) -> Self:
        """A copy that asks the same endpoint for another model."""
        other = copy.copy(self)
        other.model = model
        other._locate()
        return other

    def keywords(self) -> dict[str, Any]:
        """What gives an adapter of another format the same setup."""
        same = ("api_key", "headers", "extra_body", "defaults", "limits")
        given = {"base_url": self._given_url, "name": self.given_name, "quirks": self._own_quirks}
        vendor = self.vendor if self._given_vendor else None
        return {**{name: getattr(self, name) for name in same}, **given, "vendor": vendor}

    @property
    def base_url(self) -> str:
        return self.endpoint.base_url

    @property
    def late_system(self) -> LateSystem:
        return self.quirks["late_system"]

    def address(self, path: str) -> str:
        """The full URL of a path."""
        query = self.endpoint.query
        return f"{self.endpoint.base_url}{path}{('&' if '?' in path else '?') + query if query else ''}"

    def path(self, request: Request) -> str:
        """What follows the base URL, with its leading slash."""
        raise NotImplementedError

    def body(self, request: Request) -> dict[str, Any]:
        """The JSON to send."""
        raise NotImplementedError

    def decoder(self, request: Request) -> Decoder:
        """A new reader for one successful reply."""
        raise NotImplementedError

    def auth_headers(self, key: str) -> dict[str, str]:
        """The headers that carry a key, with lower-case names."""
        return {"authorization": f"Bearer {key}"}

    def error(self, status: int, headers: Mapping[str, str], body: bytes) -> ProviderError:
        """The error for a reply whose status is not 2xx."""
        return read_error(status, headers, body)

    def start_body(self, request: Request) -> dict[str, Any]:
        """A new body with all that the quirks describe: fixed switches, settings and reasoning."""
        quirks = request.quirks
        body = dict(quirks["body"])
        if request.stream:
            body.update(quirks["stream_body"])
        if request.effort is not None:
            body = merge(body, quirks["reasoning"][request.effort])
        if quirks["omits"]:
            body = _without_refused(request, body)
        for name, value in request.settings.items():
            _put(body, quirks["fields"][name], value)
        return body

    def __copy__(self) -> Self:
        """Without this, a copy would be made through the two methods below."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> Any:
        state = {name: value for name, value in vars(self).items() if name not in ("endpoint", "authorizer")}
        headers = {**self.defaults.get("headers", {}).get(self.name, {}), **self.headers}
        secrets = [
            *secrets_in({}, self._given_url or ""),
            *header_secrets(headers),
            *body_secrets(self.extra_body),
        ]
        return by_variable(state, [self.api_key, *secrets])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._locate()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r}, name={self.name!r}, base_url={self.base_url!r})"


def _put(body: dict[str, Any], path: str, value: Any) -> None:
    """The dicts on the way are copied, since they may belong to the quirks."""
    outer, _, inner = path.partition(".")
    if inner:
        _put(nested := dict(body.get(outer, {})), inner, value)
        value = nested
    body[outer] = value


def _without_refused(request: Request, fields: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in fields.items():
        if name in request.quirks["omits"]:
            request.note("field_dropped", f"the client's own field {name!r} was left out: it is refused here")
        else:
            kept[name] = _without_refused(request, value) if isinstance(value, dict) else value
    return kept


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigurationError(message)


def _read_keyword(name: str, read: Any, value: Any) -> Any:
    try:
        return read(value)
    except (ValueError, InvalidRequestError) as error:
        raise ConfigurationError(f"{name} {error}") from None


def _read_quirks(quirks: dict[str, Any]) -> Quirks:
    checked: Quirks = {}
    for name, value in quirks.items():
        if name not in DEFAULTS:
            raise ConfigurationError(f"unknown quirk {name!r}{suggestion(name, list(DEFAULTS))}")
        try:
            checked[name] = msgspec.convert(value, Quirks.__annotations__[name])  # type: ignore[literal-required]
        except msgspec.ValidationError as error:
            raise ConfigurationError(f"{name} is wrong: {error}") from None
    return checked


def translate(
    provider: Provider,
    quirks: Quirks,
    messages: list[ChatMessage],
    settings: Mapping[str, Any],
    extra_body: Mapping[str, Any],
    live: bool = False,
    stream: bool = False,
) -> tuple[Request, dict[str, Any]]:
    """Apply the shared rewrites to a chat call, and give the result with the body that spells it.

    Raises `UnsupportedError` if this provider cannot take the call, and `InvalidRequestError` if none could.
    """
    if "generate" in quirks["lacks"]:
        raise unsupported("a chat")
    request = Request(messages, stream, quirks, provider.issuer)
    request.live, request.format, request.model = live, provider.format, provider.model
    if "resume" in settings:
        request.resume_token = settings["resume"]
        request.resumes = request.resume_token is None
    if "tools" in extra_body or "toolConfig" in extra_body:
        request.has_extra_tools = True
    settings = fit_first(request, settings)
    leading, rest = split_preamble(messages)
    if leading:
        leading = adapt_history(request, leading)
    request.messages = adapt_history(request, rest)
    place_system(request, leading, system := settings.get("system"))
    if type(system) is Text and system.cache and not leading:
        note_unless_cached(request)
    if (identity := settings.get("identity")) and not identity.isspace():
        put_before_preamble(request, identity)
    if request.messages[0].role == "assistant":
        check_opening(request)
    fit_settings(request, settings)
    if "output" in settings:
        fit_output(request, settings["output"])
    if request.messages[-1].role == "assistant":
        fit_prefill(request)
    if quirks["binds_prefix"]:
        drop_stale_reasoning(request)
    body = provider.body(request)
    if request.tool_body:
        body = merge(body, request.tool_body)
    if extra_body:
        _note_replaced(request, body, extra_body)
        body = merge(body, extra_body)
    return request, body


def _note_replaced(request: Request, body: dict[str, Any], extra_body: Mapping[str, Any]) -> None:
    """Say where `extra_body` overrides what the caller set. The client's own fields are there to be set."""
    quirks = request.quirks
    for path in _replaced(body, extra_body, ""):
        if request.limit_is_ours and path == quirks["fields"]["max_tokens"]:
            request.limit_is_ours = False
        elif (field := path.partition(".")[0]) not in quirks["body"] and field not in quirks["stream_body"]:
            request.note("setting_replaced", f"extra_body replaced what the call had put in {path}")


def _replaced(body: dict[str, Any], extra: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, new in extra.items():
        old = body.get(key, new)
        if type(old) is dict and type(new) is dict:
            yield from _replaced(old, new, f"{prefix}{key}.")
        elif type(old) in (list, tuple) and type(new) is list:
            if any(item not in new and is_restated(item, new) for item in old):
                yield prefix + key
        elif old != new:
            yield prefix + key
