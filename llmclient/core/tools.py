"""Tools that a model may call, and their schemas from functions' signatures and docstrings."""

import copy
import functools
import inspect
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeAlias, overload

import msgspec

from llmclient import codec
from llmclient.core.messages import CACHE_MARKS, Cache
from llmclient.core.openai_shape import read_cache_mark
from llmclient.core.output import Mismatch, json_checker
from llmclient.core.policies import is_seconds
from llmclient.core.provider_tools import HostedTool, ProviderTool, WebSearch, read_hosted_tool
from llmclient.errors import InvalidRequestError

# Weak, so that a closure made for one request does not outlive it.
_functions: "weakref.WeakKeyDictionary[Any, Description]" = weakref.WeakKeyDictionary()
# By their functions, since a bound method is a new object each time.
_methods: "weakref.WeakKeyDictionary[Any, Description]" = weakref.WeakKeyDictionary()


class Injected:
    """A parameter of such a type is filled in by the caller of the tool, and hidden from the model."""

    __slots__ = ()


class Signature:
    """Turns a model's arguments into a function's. It does not refer to the function, which caches it."""

    def __init__(
        self, adapter: Any, parameters: list[inspect.Parameter], injected: set[str], bound: set[str]
    ) -> None:
        self._adapter = adapter
        self._bound = bound  # A partial's own keywords, which are not the model's to replace.
        self._takes_more = any(param.kind is param.VAR_KEYWORD for param in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._injected = injected

    @functools.cached_property
    def _check(self) -> Callable[[str], Any]:
        return json_checker(self._adapter)

    def bind(
        self, arguments: dict[str, Any], text: str, injected: Injected
    ) -> tuple[list[Any], dict[str, Any]]:
        """Checked positional and keyword arguments with their defaults, or `Mismatch`. `text` is the JSON."""
        known = {param.name for param in self._named}
        more = {name: value for name, value in arguments.items() if name not in known}
        # Ignored, a misspelt name would run the tool with a default that the model did not mean.
        problems: list[Any] = [
            ((name,), "No such argument") for name in more if name in self._bound or not self._takes_more
        ]
        try:
            checked = iter(vars(self._check(text)).values())
        except Mismatch as mismatch:
            problems[:0] = mismatch.problems
        if problems:
            raise Mismatch(*problems)
        args, keywords = [], copy.deepcopy(more) if more else {}
        for param in self._named:
            value = injected if param.name in self._injected else next(checked)
            if type(arguments.get(param.name)) is bool and type(value) in (int, float):
                raise Mismatch(((param.name,), "Input should be a number, not true or false"))
            if param.kind is param.POSITIONAL_ONLY:
                args.append(value)
            else:
                keywords[param.name] = value
        return args, keywords


class Description:
    """What a function says of itself. A class with fields has no `signature`, since it is not to be run."""

    tool: Any = None  # The `Tool` for it, kept here so that a call need not make it again.

    def __init__(self, name: str, text: str, schema: dict[str, Any], signature: Signature | None) -> None:
        self.name = name
        self.text = text
        self.schema = schema
        self.signature = signature


def describe(function: Callable[..., Any]) -> Description:
    known, key = (
        (_methods, function.__func__) if isinstance(function, types.MethodType) else (_functions, function)
    )
    try:
        return known[key]
    except KeyError:
        found = known[key] = _inspect(function)
        return found
    except TypeError:  # It cannot be hashed or weakly referenced.
        return _inspect(function)


def _inspect(function: Callable[..., Any]) -> Description:
    if inspect.isclass(function) and issubclass(function, HostedTool):
        raise InvalidRequestError(f"{function.__name__} is a class: write {function.__name__}(...) in tools")
    import docstring_parser
    import pydantic

    inner = function.func if isinstance(function, functools.partial) else function
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    # A class would inherit the docstring of a base such as BaseModel.
    doc = docstring_parser.parse((inner.__doc__ if inspect.isclass(inner) else inspect.getdoc(inner)) or "")
    try:
        if _has_fields(function):
            adapter, signature = pydantic.TypeAdapter[Any](typing.cast(type, function)), None
        else:
            adapter, signature = _read_parameters(name, function, inner)
        schema = adapter.json_schema(schema_generator=_untitled())
    except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidRequestError(f"cannot make a schema for the tool {name!r}: {reason}") from error
    if "$ref" in schema:  # A model that refers to itself.
        schema = {**schema["$defs"][schema["$ref"].rpartition("/")[2]], "$defs": schema["$defs"]}
    for param in doc.params:
        if param.description and param.arg_name in schema.get("properties", ()):
            schema["properties"][param.arg_name].setdefault("description", param.description)
    schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return Description(name, (doc.description or "").strip(), schema, signature)


def _has_fields(function: object) -> bool:
    """A pydantic model or a dataclass, whose signature leaves out what its fields say."""
    return inspect.isclass(function) and any(
        hasattr(function, name) for name in ("__pydantic_fields__", "__dataclass_fields__")
    )


def _read_parameters(
    name: str, function: Callable[..., Any], inner: Callable[..., Any]
) -> tuple[Any, Signature]:
    import pydantic

    bound = function.keywords if isinstance(function, functools.partial) else {}
    source = inspect.unwrap(inner)
    names = getattr(source, "__globals__", None) or getattr(
        sys.modules.get(source.__module__), "__dict__", {}
    )
    fields: dict[str, Any] = {}
    injected = set()
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    for param in parameters:
        if param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
            continue
        # One at a time: the types of the result and of bound arguments may exist only for type checkers.
        written = {"hint": Any if param.annotation is param.empty else param.annotation}
        [kind] = typing.get_type_hints(
            types.SimpleNamespace(__annotations__=written), names, None, True
        ).values()
        if _is_injected(kind):
            injected.add(param.name)
            continue
        # An alias, because pydantic reserves names such as `schema` and `_private`.
        hint = Annotated[kind, pydantic.Field(alias=param.name)]  # type: ignore[valid-type]
        fields[f"field_{len(fields)}"] = (hint, ... if param.default is param.empty else param.default)
    adapter = pydantic.TypeAdapter[Any](pydantic.create_model(name, **fields))
    return adapter, Signature(adapter, parameters, injected, set(bound))


def _is_injected(kind: Any) -> bool:
    origin = typing.get_origin(kind)
    if origin in (Annotated, typing.Union, types.UnionType):
        return any(map(_is_injected, typing.get_args(kind)))
    return inspect.isclass(origin or kind) and issubclass(origin or kind, Injected)


@functools.cache
def _untitled() -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        """A title that repeats the field's name only costs tokens."""

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    return Untitled


_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # What every provider accepts.


Approval: TypeAlias = bool | Callable[..., Any]
"""Whether a tool's calls wait for a decision, or a function of the call that says so."""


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
    approval: Approval = False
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


class SearchOrTool(msgspec.Struct, frozen=True):
    """A `WebSearch`, and the tool that an assistant offers to a provider that cannot run it."""

    name: ClassVar[str] = WebSearch.name
    search: WebSearch
    tool: Tool


AnyTool: TypeAlias = Tool | HostedTool | SearchOrTool
ToolLike: TypeAlias = Tool | HostedTool | Callable[..., Any] | Mapping[str, Any]
"""A `Tool`, a typed function, a pydantic model or dataclass, an OpenAI tool dict, or a provider's tool."""


@overload
def tool(
    function: Callable[..., Any],
    *,
    name: str | None = None,
    description: str | None = None,
    approval: Approval = False,
    timeout: float | None = None,
) -> Tool: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    approval: Approval = False,
    timeout: float | None = None,
) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    approval: Approval = False,
    timeout: float | None = None,
) -> Any:
    """Make a `Tool` from a typed function, or decorate one.

    With `approval`, a reply pauses for its calls: for all of them, or for those that a function picks.
    """

    def make(function: Callable[..., Any]) -> Tool:
        if not callable(function):
            raise InvalidRequestError(f"tool() takes a function, not {type(function).__name__}")
        own = describe(function)
        about = own.text if description is None else description
        runs = None if own.signature is None else function
        return Tool(name or own.name, about, own.schema, False, runs, approval, timeout, own.signature)

    return make if function is None else make(function)


def read_tools(tools: object) -> tuple[AnyTool, ...]:
    if not isinstance(tools, Sequence) or isinstance(tools, str):
        raise ValueError("must be a list of functions, Tool values or OpenAI tool dicts")
    read = tuple([_read_tool(tool) for tool in tools])
    if len({tool.name for tool in read}) < len(read):
        # A `ProviderTool` may share its name with others that the provider runs, as their stand-in.
        names = [tool.name for tool in read if not isinstance(tool, ProviderTool)]
        names += {tool.name for tool in read if isinstance(tool, ProviderTool)} & {
            tool.name for tool in read if isinstance(tool, Tool)
        }
        if len(set(names)) < len(names):
            raise ValueError(f"has two tools named {max(names, key=names.count)!r}")
    return read


def _read_tool(tool: object) -> AnyTool:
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
    if isinstance(tool, AnyTool):
        return tool
    if isinstance(tool, Mapping) and (hosted := read_hosted_tool(tool)):
        return hosted
    raise ValueError(
        "takes functions, Tool values and OpenAI function dicts; wrap a provider's own tool in ProviderTool"
    )


def runnable(tools: Iterable[AnyTool]) -> list[Tool]:
    """Those whose calls come back to the caller."""
    return [t.tool if isinstance(t, SearchOrTool) else t for t in tools if isinstance(t, Tool | SearchOrTool)]


def tool_bytes(tools: Iterable[Tool]) -> int:
    return sum(len(codec.encode_fixing((tool.name, tool.description, tool.parameters))[0]) for tool in tools)
