"""A tool's schema, from a function's signature and docstring."""

import copy
import functools
import inspect
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Annotated, Any

from llmclient.core.errors import InvalidRequestError
from llmclient.core.output import Mismatch, json_checker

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
