"""The options that shape one provider's request, and how options are checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from llmclient.core import codec
from llmclient.core.errors import InvalidRequestError
from llmclient.core.http import clean_headers
from llmclient.core.media import CACHE_MARKS, Cache
from llmclient.core.policies import Timeouts, is_count, is_seconds
from llmclient.core.tools import ToolLike, read_tools

Effort: TypeAlias = Literal["off", "low", "medium", "high"]
Reader: TypeAlias = Callable[[Any], Any]  # Gives the option's clean value, or raises ValueError.


class Settings(TypedDict, total=False):
    """The options that an adapter's `defaults` may hold too. None is the same as not given."""

    system: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    stop: str | Sequence[str] | None
    seed: int | None
    tools: Sequence[ToolLike] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning: Effort | None
    cache: Cache | None
    timeout: float | Timeouts | None
    extra_body: Mapping[str, Mapping[str, Any]] | None
    headers: Mapping[str, Mapping[str, str]] | None


def must_be(what: str, test: Callable[[Any], bool]) -> Reader:
    def read(value: Any) -> Any:
        if not test(value):
            raise ValueError(f"must be {what}, not {value!r:.60}")
        return value

    return read


def one_of(*choices: str) -> Reader:
    return must_be(" or ".join(map(repr, choices)), lambda value: value in choices)


def _between(low: float, high: float) -> Reader:
    return must_be(
        f"a number from {low} to {high}",
        lambda value: isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high,
    )


def _read_stop(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError("must be a string or a list of strings, none of them empty")
    return tuple(stops)


def _read_tool_choice(value: Any) -> str:
    if isinstance(value, Mapping):
        function = value.get("function", value)
        value = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(value, str) or not value:
        raise ValueError("must be 'auto', 'required', 'none' or a tool's name")
    return value


def read_json_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("must be a dict")
    try:
        return codec.OBJECT.decode(codec.encode_mended(dict(value))[0])
    except (TypeError, RecursionError) as error:
        raise ValueError(f"must hold only JSON values: {error}") from None


def _by_provider(read: Reader) -> Reader:
    def read_each(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or not all(isinstance(item, Mapping) for item in value.values()):
            raise ValueError("must be keyed by provider name, as in {'openai': {...}}")
        return {name: read(item) for name, item in value.items()}

    return read_each


_BOOL = must_be("True or False", lambda value: isinstance(value, bool))
SECONDS = must_be("a positive number of seconds", is_seconds)

SETTINGS: dict[str, Reader] = {
    "system": must_be("a string", lambda value: isinstance(value, str)),
    "max_tokens": must_be("a whole number, 1 or more", lambda value: is_count(value) and value < 2**31),
    "temperature": _between(0, 2),
    "top_p": _between(0, 1),
    "stop": _read_stop,
    "seed": must_be("a 64-bit integer", lambda value: is_count(value, -(2**63)) and value < 2**63),
    "tools": read_tools,
    "tool_choice": _read_tool_choice,
    "parallel_tool_calls": _BOOL,
    "reasoning": one_of("off", "low", "medium", "high"),
    "cache": must_be(
        "True, False, '5m' or '1h'", lambda value: type(value) in (bool, str) and value in CACHE_MARKS
    ),
    "timeout": lambda value: value if isinstance(value, Timeouts) else SECONDS(value),
    "extra_body": _by_provider(read_json_object),
    "headers": _by_provider(clean_headers),
}

_ELSEWHERE = {
    "stream": "; call generate_stream",
    "model": "; pass providers='vendor:model'",
    "response_format": "; pass output=",
    **dict.fromkeys(("retries", "breaker", "on_attempt", "prices", "state"), "; it belongs to the client"),
}


def read_options(options: Mapping[str, Any], readers: Mapping[str, Reader]) -> dict[str, Any]:
    """A checked copy of some options, without those that are None."""
    clean = {}
    for name, value in options.items():
        if name not in readers:
            raise TypeError(
                f"unknown option {name!r}{_ELSEWHERE.get(name) or suggestion(name, list(readers))}"
            )
        if value is not None:
            try:
                clean[name] = readers[name](value)
            except ValueError as error:
                raise InvalidRequestError(f"{name} {error}") from None
    return clean


def suggestion(name: object, known: Sequence[str]) -> str:
    """The end of an error message: the nearest known name, or all of them."""
    import difflib

    near = difflib.get_close_matches(str(name).lower(), known, n=1)
    return f"; did you mean {near[0]!r}?" if near else f"; use one of: {', '.join(known)}"


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """A new dict in which `over` wins. Nested dicts are merged too, and its lists add to those in `base`."""
    merged = dict(base)
    for key, value in over.items():
        if type(value) is dict and type(merged.get(key)) is dict:
            value = merge(merged[key], value)
        elif type(value) is list and type(merged.get(key)) in (list, tuple):
            value = [*[old for old in merged[key] if not is_restated(old, value)], *value]
        merged[key] = value
    return merged


def is_restated(item: Any, items: list[Any]) -> bool:
    """Whether a list has this item, or one with its id or name. Vendors refuse two tools of one name."""
    label = _label(item)
    return item in items or (label is not None and label in map(_label, items))


def _label(item: Any) -> Any:
    if type(item) is not dict or "role" in item:  # A turn's name is its speaker's.
        return None
    return item.get("id") or item.get("name") or _label(item.get("function"))
