"""Typed output: its schema, and the local check of an answer."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from llmclient import codec
from llmclient.core.schemas import modernize
from llmclient.errors import InvalidRequestError

if TYPE_CHECKING:
    from pydantic_core import ValidationError

WRAPPER_KEY = "value"  # Holds an output that is not an object, where the provider needs an object.
_FENCE = re.compile(r"```[a-zA-Z]*\s*")
_SHAPES = bytes.maketrans(b"123456789AEFIN", b"000000000aefin")
# What may be read as a number that is not finite, once every digit is 0: by name, by size or in escapes.
_SUSPECTS = (b"nan", b"inf", b"e000", b"0" * 200, b"\\u00")
_WORDS = re.compile(rb"nan[a-z]|inf[a-hj-z]")  # Such as "tenant" and "info".
_MOST_ERRORS = 20
_WRAPPER = msgspec.json.Decoder(dict[str, msgspec.Raw])  # Raw, so that a long decimal keeps its digits.


class Mismatch(Exception):
    """A value is not valid. Each problem is a path and a message."""

    def __init__(self, *problems: tuple[tuple[str | int, ...], str]) -> None:
        self.problems = problems[:_MOST_ERRORS]
        self.lines = [f"{'.'.join(map(str, path))}: {text}" if path else text for path, text in self.problems]


def json_checker(adapter: Any) -> Callable[[str], Any]:
    """A function that validates JSON text with a pydantic TypeAdapter, or raises `Mismatch`."""
    from llmclient.core.decimals import MarkDecimals, quote_decimals

    marked = adapter.json_schema(schema_generator=MarkDecimals)
    if marked == adapter.json_schema():
        return functools.partial(_check_with, adapter)
    return lambda text: _check_with(adapter, quote_decimals(marked, text))


def _check_with(adapter: Any, text: str) -> Any:
    try:
        value = adapter.validator.validate_json(text)
    except _validation_error() as error:
        found = error.errors(include_url=False, include_input=False)
        raise Mismatch(*((item["loc"], item["msg"]) for item in found)) from None
    # pydantic reads these as floats, and NaN passes every check of the form `if amount > limit`.
    if may_not_be_finite(text):
        plain = adapter.dump_python(value, by_alias=True, warnings=False)
        if paths := list(not_finite(plain)):
            raise Mismatch(*((path, "Input should be a finite number") for path in paths))
    return value


def _validation_error() -> "type[ValidationError]":
    from pydantic_core import ValidationError

    return ValidationError


def may_not_be_finite(text: str) -> bool:
    """Looking through the value would cost more than validating it."""
    shape = text.encode(errors="replace").translate(_SHAPES, b"_+")
    return max(map(shape.find, _SUSPECTS)) >= 0 and max(map(_WORDS.sub(b" ", shape).find, _SUSPECTS)) >= 0


def not_finite(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The paths of the floats that are NaN or infinite."""
    if isinstance(value, float) and not math.isfinite(value):
        yield path
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from not_finite(item, (*path, key))


class Output:
    """What `output=` asks for. Compared by identity, so that rewrites of its schema can be cached."""

    def __init__(self, schema: dict[str, Any], check: Callable[[str], Any]) -> None:
        self.schema = schema
        self.name = re.sub(r"[^A-Za-z0-9_-]", "_", str(schema.get("title") or "output"))[:64]
        self._check = check

    def validate(self, text: str, wrapped: bool) -> Any:
        """The answer as the type asked for, or `Mismatch`."""
        text = _unwrap(text)
        if wrapped:
            with contextlib.suppress(*codec.MALFORMED):
                if (wrapper := _WRAPPER.decode(text)).keys() == {WRAPPER_KEY}:
                    text = bytes(wrapper[WRAPPER_KEY]).decode()
        return self._check(text)


def _unwrap(text: str) -> str:
    """Leave out what models that are only asked for JSON put round it: thoughts, prose and one fence."""
    text = text.strip()
    if text.startswith("<think>") or ("</think>" in text and not text.startswith(("{", "[", '"', "`"))):
        text = text.partition("</think>")[2].strip()
    if text.startswith(("{", "[", '"')):
        return text
    fence, end = _FENCE.search(text), text.rfind("```")
    return text[fence.end() : end] if fence and end >= fence.end() else text


def read_output(spec: Any) -> Output:
    if isinstance(spec, Output):
        return spec
    try:
        if isinstance(spec, Mapping):
            return _from_schema(codec.encode(dict(spec)))
        # Types that differ only in order, such as two unions, are equal; their reprs are not.
        return _from_type(spec, "" if isinstance(spec, type) else repr(spec))
    except RecursionError:
        raise InvalidRequestError("output is nested too deeply") from None
    except TypeError as error:
        if isinstance(spec, Mapping):
            raise InvalidRequestError(f"output is not a JSON schema: {error}") from None
    return _from_type.__wrapped__(spec, "")  # It cannot be hashed.


@functools.lru_cache(maxsize=256)
def _from_type(spec: Any, spelling: str) -> Output:
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(spec)
        return Output(adapter.json_schema(), json_checker(adapter))
    except (pydantic.PydanticUserError, NameError, TypeError, SyntaxError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidRequestError(f"output must be a type or a JSON schema: {reason}") from error


@functools.lru_cache(maxsize=256)
def _from_schema(encoded: bytes) -> Output:
    import jsonschema
    import referencing
    import referencing.exceptions
    import referencing.jsonschema
    import regex

    from llmclient.core.keywords import KEYWORDS

    given = codec.OBJECT.decode(encoded)
    schema = given if "$schema" in given else modernize(given)  # Many generators do not name their draft.
    kind = jsonschema.validators.validator_for(schema)
    formats = jsonschema.FormatChecker([])
    formats.checks("regex", regex.error)(lambda text: not isinstance(text, str) or bool(regex.compile(text)))
    try:
        kind.check_schema(schema, format_checker=formats)  # type: ignore[call-arg]
    except jsonschema.SchemaError as error:
        raise InvalidRequestError(f"output is not a valid JSON schema: {error.message}") from None
    # An empty registry, since the default one downloads remote references.
    registry: Any = referencing.Registry()
    exact = jsonschema.validators.extend(kind, KEYWORDS)  # type: ignore[no-untyped-call]
    validator = exact(schema, registry=registry, format_checker=kind.FORMAT_CHECKER)
    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    try:
        _follow_references(root, registry.resolver_with_root(root))
    except referencing.exceptions.Unresolvable as error:
        raise InvalidRequestError(f"output has a reference that leads nowhere: {error.ref}") from None

    def check(text: str) -> Any:
        value = _parse(text)
        try:
            found = zip(range(_MOST_ERRORS), validator.iter_errors(value), strict=False)
            problems = [(_path(item), item.message[:300]) for _, item in found]
        except referencing.exceptions.Unresolvable as error:
            raise InvalidRequestError(f"output has a reference that leads nowhere: {error.ref}") from None
        except RecursionError:
            problems = [((), "the answer is nested too deeply")]
        if problems:
            raise Mismatch(*problems)
        return value

    return Output(given, check)


def _follow_references(resource: Any, resolver: Any) -> None:
    """A broken reference is found before an answer is paid for."""
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for child in resource.subresources():
        _follow_references(child, resolver.in_subresource(child))


def _parse(text: str) -> Any:
    try:
        return codec.ANY.decode(text)
    except codec.MALFORMED as error:
        raise Mismatch(((), f"Invalid JSON: {error}")) from None


def _path(error: Any) -> tuple[str | int, ...]:
    """As in pydantic, the path of a missing field ends with its name."""
    required = error.validator_value if error.validator == "required" else ()
    return (*error.absolute_path, *[name for name in required if error.message.startswith(f"{name!r} ")][:1])
