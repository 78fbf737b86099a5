"""Tools that a model may call."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, overload

import msgspec

from llmclient.core import codec
from llmclient.core.errors import InvalidRequestError
from llmclient.core.messages import CACHE_MARKS, Cache
from llmclient.core.openai_shape import read_cache_mark
from llmclient.core.policies import is_seconds
from llmclient.core.signatures import Signature, describe

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # What every provider accepts.


class Tool(msgspec.Struct, frozen=True):
    """A tool's name, its description and a JSON schema of its arguments.

    `strict` asks the OpenAI formats to enforce the schema, which must then be written in their dialect.
    The other fields are for an `Assistant`, which calls `function` with the arguments as keywords.
    """

    name: str
    description: str = ""
    parameters: Mapping[str, Any] = {}
    strict: bool = False
    function: Callable[..., Any] | None = None
    approval: bool = False
    timeout: float | None = None
    signature: Signature | None = None  # Set by `tool`. Without it, arguments are checked against the schema.
    cache: Cache = False  # Marks the tools up to this one as a prefix to cache.

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise InvalidRequestError(
                f"the tool name {self.name!r} must be 1 to 64 letters, digits, _ or -, "
                "and start with a letter or _"
            )
        if not isinstance(self.description, str):
            raise InvalidRequestError(f"the description of tool {self.name!r} must be a string")
        if self.timeout is not None and not is_seconds(self.timeout):
            raise InvalidRequestError(
                f"the timeout of tool {self.name!r} must be a positive number of seconds"
            )
        if self.cache not in CACHE_MARKS:
            raise InvalidRequestError(f"the cache of tool {self.name!r} must be True, False, '5m' or '1h'")
        schema = self.parameters
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise InvalidRequestError(f"the parameters of tool {self.name!r} must be an object's JSON schema")
        if type(schema) is not dict or "type" not in schema or "properties" not in schema:
            msgspec.structs.force_setattr(self, "parameters", {"type": "object", "properties": {}, **schema})

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """A function that is decorated with `tool` can still be called."""
        if self.function is None:
            raise TypeError(f"the tool {self.name!r} has no function")
        return self.function(*arguments, **keywords)

    def summary(self) -> dict[str, str]:
        """The name and, unless it is empty, the description: every format spells these alike."""
        return (
            {"name": self.name, "description": self.description} if self.description else {"name": self.name}
        )


ToolLike: TypeAlias = Tool | Callable[..., Any] | Mapping[str, Any]
"""A `Tool`, a typed function, a pydantic model or dataclass, or an OpenAI tool dict."""


@overload
def tool(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    approval: bool = False,
    timeout: float | None = None,
) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    approval: bool = False,
    timeout: float | None = None,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    approval: bool = False,
    timeout: float | None = None,
) -> Any:
    """Make a `Tool` from a typed function, or decorate one. With `approval`, a reply pauses for it."""

    def make(function: Callable[..., Any]) -> Tool:
        if not callable(function):
            raise InvalidRequestError(f"tool() takes a function, not {type(function).__name__}")
        own = describe(function)
        about = own.text if description is None else description
        runs = None if own.signature is None else function
        return Tool(name or own.name, about, own.schema, False, runs, approval, timeout, own.signature)

    return make if function is None else make(function)


def read_tools(tools: object) -> tuple[Tool, ...]:
    if not isinstance(tools, Sequence) or isinstance(tools, str):
        raise ValueError("must be a list of functions, Tool values or OpenAI tool dicts")
    read = tuple([_read_tool(tool) for tool in tools])
    if len({tool.name for tool in read}) < len(read):
        names = [tool.name for tool in read]
        raise ValueError(f"has two tools named {max(names, key=names.count)!r}")
    return read


def _read_tool(tool: object) -> Tool:
    if isinstance(tool, Tool):
        return tool
    if callable(tool):
        own = describe(tool)
        made: Tool = own.tool or Tool(own.name, own.text, own.schema)
        own.tool = made
        return made
    if isinstance(tool, Mapping) and tool.get("type", "function") == "function":
        spec = tool.get("function", tool)
        if isinstance(spec, Mapping) and "input_schema" not in spec:
            if unknown := spec.keys() - {
                "type",
                "name",
                "description",
                "parameters",
                "strict",
                "cache_control",
            }:
                raise ValueError(f"has a dict with the unknown key {min(map(str, unknown))!r}")
            description, parameters = spec.get("description") or "", spec.get("parameters") or {}
            cache = read_cache_mark(tool) or read_cache_mark(spec)
            return Tool(spec.get("name", ""), description, parameters, bool(spec.get("strict")), cache=cache)
    raise ValueError(
        "takes functions, Tool values and OpenAI function dicts; send a provider's own tools with extra_body"
    )


def tool_bytes(tools: Iterable[Tool]) -> int:
    return sum(len(codec.encode_mended((tool.name, tool.description, tool.parameters))[0]) for tool in tools)
