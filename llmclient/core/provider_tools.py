"""Tools that the provider runs, as the caller asks for them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import msgspec
from msgspec.structs import force_setattr

from llmclient import codec
from llmclient.core.policies import is_count
from llmclient.errors import InvalidRequestError

FORMATS = ("anthropic", "openai-responses", "openai-chat", "gemini", "bedrock")
_DOMAIN = re.compile(r"(?:https?://)?(?:\*?\.)?([a-z0-9][a-z0-9_-]*+(?:\.[a-z0-9_-]++)*+)\.?/?")


class Location(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, kw_only=True):
    """Roughly where the user is. `country` is a code such as `GB`, and `timezone` is as `Europe/London`."""

    city: str | None = None
    region: str | None = None
    country: str | None = None
    timezone: str | None = None

    def __post_init__(self) -> None:
        if not all(isinstance(value, str | None) for value in msgspec.structs.astuple(self)):
            raise InvalidRequestError("a location's fields must be strings")
        if self.country is not None:
            if not re.fullmatch("[A-Za-z]{2}", self.country):
                raise InvalidRequestError(f"country must be a code such as 'GB', not {self.country!r:.40}")
            force_setattr(self, "country", self.country.upper())


class _WebTool(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    allowed_domains: Sequence[str] | None = None
    blocked_domains: Sequence[str] | None = None
    max_uses: int | None = None

    def __post_init__(self) -> None:
        for name in ("allowed_domains", "blocked_domains"):
            if (given := getattr(self, name)) is not None:
                force_setattr(self, name, _read_domains(name, given) or None)
        if self.allowed_domains and self.blocked_domains:
            raise InvalidRequestError("give allowed_domains or blocked_domains, not both")
        if self.max_uses is not None and not is_count(self.max_uses):
            raise InvalidRequestError(
                f"max_uses must be a whole number, 1 or more, not {self.max_uses!r:.40}"
            )


def _read_domains(name: str, given: object) -> tuple[str, ...]:
    domains = [given] if isinstance(given, str) else sorted(given) if isinstance(given, set) else given
    if not isinstance(domains, list | tuple):
        raise InvalidRequestError(f"{name} must be a list of domains, not {type(given).__name__}")
    if not domains and name == "allowed_domains":  # Providers would read that as no filter at all.
        raise InvalidRequestError("allowed_domains is empty, which allows nothing: leave the tool out")
    return tuple(dict.fromkeys(_read_domain(name, domain) for domain in domains))


def _read_domain(name: str, domain: Any) -> str:
    try:
        text = domain.strip().lower()
        if not text.isascii():
            text = re.sub(r"[^./:*]+", lambda label: label[0].encode("idna").decode(), text)
        if found := _DOMAIN.fullmatch(text):
            return found[1]
    except (AttributeError, TypeError, UnicodeError):
        pass
    raise InvalidRequestError(f"{name} takes domains such as 'example.com', with no path, not {domain!r:.80}")


class WebSearch(_WebTool, frozen=True, kw_only=True):
    """The provider's own web search. One that has none, or cannot keep to the domains, is passed over.

    `fallback` is a function that an `Assistant` offers to such a provider instead. If it has a parameter
    named `allowed_domains`, `blocked_domains` or `location`, that is filled in from here.
    """

    name: ClassVar[str] = "web_search"
    location: Location | None = None
    fallback: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            force_setattr(self, "location", msgspec.convert(self.location, Location | None))
        except msgspec.ValidationError as error:
            raise InvalidRequestError(
                f"location must be a Location or a dict of its fields: {error}"
            ) from None
        if self.fallback is not None and not callable(self.fallback):
            raise InvalidRequestError(f"fallback must be a function, not {type(self.fallback).__name__}")


class WebFetch(_WebTool, frozen=True, kw_only=True):
    """Lets the provider read the pages whose URLs are in the conversation."""

    name: ClassVar[str] = "web_fetch"


class CodeExecution(msgspec.Struct, frozen=True):
    """Lets the model run code in the provider's sandbox."""

    name: ClassVar[str] = "code_execution"


class ProviderTool(msgspec.Struct, frozen=True):
    """Any other tool of a provider's own, as its wire format spells it. Other formats are passed over.

    `body` has what else the tool needs in the request. Tools of one `name` stand in for each other, so a
    provider needs only the one in its format. By default the name is the spec's own name or type.
    """

    format: str
    spec: Mapping[str, Any]
    name: str = ""
    body: Mapping[str, Any] = {}

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise InvalidRequestError(
                f"a ProviderTool's format is one of {', '.join(FORMATS)}, not {self.format!r:.40}"
            )
        try:
            for name in ("spec", "body"):
                force_setattr(
                    self, name, codec.OBJECT.decode(codec.encode_fixing({**getattr(self, name)})[0])
                )
        except (TypeError, RecursionError):
            raise InvalidRequestError("a ProviderTool's spec and body must be dicts of JSON values") from None
        if not self.spec:
            raise InvalidRequestError("a ProviderTool's spec is empty")
        own = self.spec.get("name") or self.spec.get("type") or next(iter(self.spec))
        force_setattr(self, "name", str(self.name or own))

    def __repr__(self) -> str:
        return f"ProviderTool({self.format!r}, name={self.name!r})"  # An MCP server's spec holds its token.


PortableTool: TypeAlias = WebSearch | WebFetch | CodeExecution
HostedTool: TypeAlias = PortableTool | ProviderTool

_ANTHROPIC_TYPE = re.compile(r"(web_search|web_fetch|code_execution)_\d{8}")
_OPENAI_SEARCH = re.compile(r"web_search(_preview)?(_\d{4}_\d\d_\d\d)?")


def read_hosted_tool(given: Mapping[str, Any]) -> HostedTool | None:
    """A tool as Anthropic or OpenAI's Responses API spells it, or None if it is none that they run.

    One with a setting that no other provider has stays in its own format, so that the setting is not lost.
    """
    kind = str(given.get("type"))
    spec = {key: value for key, value in given.items() if value is not None}
    rest = {key: value for key, value in spec.items() if key not in ("type", "name")}
    if found := _ANTHROPIC_TYPE.fullmatch(kind):
        wire, name = "anthropic", found[1]
    elif _OPENAI_SEARCH.fullmatch(kind):
        wire, name = "openai-responses", WebSearch.name
        if isinstance(rest.get("filters"), Mapping):
            rest |= rest.pop("filters")
    elif kind == "code_interpreter":
        wire, name = "openai-responses", CodeExecution.name
        rest = {} if rest == {"container": {"type": "auto"}} else rest
    elif kind in ("file_search", "mcp"):
        return ProviderTool("openai-responses", spec)
    else:
        return None
    if isinstance(place := rest.get("user_location"), Mapping):
        rest["location"] = {key: value for key, value in place.items() if key != "type"}
        del rest["user_location"]
    portable = next(tool for tool in (WebSearch, WebFetch, CodeExecution) if tool.name == name)
    if rest.keys() <= set(portable.__struct_fields__) - {"fallback"}:
        try:
            return portable(**{key: value for key, value in rest.items() if value != []})
        except InvalidRequestError:  # Such as a path in a domain, which this format may take.
            pass
    return ProviderTool(wire, spec, name)
