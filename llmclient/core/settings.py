"""How an option is declared, and the options that shape one provider's request.

An option is one field of a TypedDict: its type, annotated with an `Option`. From that follow its check, its
key in a configuration, whether it goes on the wire, its telemetry attribute and its row in the docs. A format
that takes it names its field in the `fields` quirk. Every other format leaves it out, with a note.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypedDict, get_args, get_type_hints

from llmclient import codec
from llmclient.core.http import clean_headers
from llmclient.core.messages import CACHE_MARKS, Cache, Text
from llmclient.core.policies import Timeouts, is_count, is_seconds
from llmclient.core.slips import IN_A_CALL
from llmclient.core.tools import ToolLike, read_tools
from llmclient.errors import InvalidRequestError

Effort: TypeAlias = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]
ServiceTier: TypeAlias = Literal["auto", "default", "flex", "priority", "scale", "fast", "ultrafast"]
Reader: TypeAlias = Callable[[Any], Any]  # Gives the option's clean value, or raises ValueError.


class Option(NamedTuple):
    """All that is said of an option, beside its name and type."""

    read: Reader
    about: str = ""  # Its row in the docs, in Markdown.
    on_wire: bool = False  # It is sent as it is, in the field that the `fields` quirk names.
    attribute: str | None = None  # Its name on a span.
    per_call: bool = False  # It cannot be one of the client's defaults.


def declared(options: type) -> dict[str, Option]:
    """The options of a TypedDict, by name, in the order written."""
    hints = get_type_hints(options, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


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
        return codec.OBJECT.decode(codec.encode_fixing(dict(value))[0])
    except (TypeError, RecursionError) as error:
        raise ValueError(f"must hold only JSON values: {error}") from None


def _by_provider(read: Reader) -> Reader:
    def read_each(value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping) or not all(isinstance(item, Mapping) for item in value.values()):
            raise ValueError("must be keyed by provider name, as in {'openai': {...}}")
        return {name: read(item) for name, item in value.items()}

    return read_each


def _is_system(value: Any) -> bool:
    if isinstance(value, Text):
        return isinstance(value.text, str) and value.cache in CACHE_MARKS
    return isinstance(value, str)


def _read_timeout(value: Any) -> Any:
    return value if isinstance(value, Timeouts) else SECONDS(value)


BOOLEAN = must_be("True or False", lambda value: isinstance(value, bool))
TEXT = must_be("a string", lambda value: isinstance(value, str))
COUNT = must_be("a whole number, 1 or more", is_count)
_TOKENS = must_be("a whole number, 1 or more", lambda value: is_count(value) and value < 2**31)
SECONDS = must_be("a positive number of seconds", is_seconds)
_SEED = must_be("a 64-bit integer", lambda value: is_count(value, -(2**63)) and value < 2**63)
_CACHE = must_be(
    "True, False, '5m' or '1h'", lambda value: type(value) in (bool, str) and value in CACHE_MARKS
)


def _sent(read: Reader, about: str, attribute: str) -> Option:
    return Option(read, about, on_wire=True, attribute=f"gen_ai.request.{attribute}")


class Settings(TypedDict, total=False):
    """The options that an adapter's `defaults` may hold too. None is the same as not given."""

    system: Annotated[
        str | Text | None,
        Option(
            must_be("a string, or a Text such as Text('...', cache=True)", _is_system),
            "A string or a `Text`. Used unless the prompt starts with a [system message](system-messages.md)",
        ),
    ]
    max_tokens: Annotated[
        int | None, _sent(_TOKENS, "The most output tokens, reasoning included", "max_tokens")
    ]
    temperature: Annotated[float | None, _sent(_between(0, 2), "0 to 2", "temperature")]
    top_p: Annotated[float | None, _sent(_between(0, 1), "0 to 1", "top_p")]
    top_k: Annotated[int | None, _sent(_TOKENS, "Sample from this many likeliest tokens", "top_k")]
    frequency_penalty: Annotated[float | None, _sent(_between(-2, 2), "-2 to 2", "frequency_penalty")]
    presence_penalty: Annotated[float | None, _sent(_between(-2, 2), "-2 to 2", "presence_penalty")]
    stop: Annotated[
        str | Sequence[str] | None,
        _sent(
            _read_stop,
            "A string or a list. Where a provider cannot take it, the client cuts the answer",
            "stop_sequences",
        ),
    ]
    seed: Annotated[int | None, _sent(_SEED, "An integer", "seed")]
    logprobs: Annotated[
        bool | None,
        Option(
            must_be("True or False (top_logprobs= takes a count)", lambda value: isinstance(value, bool)),
            "`True` asks for [log probabilities](calling.md#log-probabilities)",
            on_wire=True,
        ),
    ]
    top_logprobs: Annotated[
        int | None,
        Option(
            must_be("a whole number from 0 to 20", lambda value: is_count(value, 0) and value <= 20),
            "Those, with up to 20 alternatives for each token",
            on_wire=True,
        ),
    ]
    service_tier: Annotated[
        ServiceTier | None,
        Option(
            one_of(*get_args(ServiceTier)),
            "The provider's [tier of speed and price](cost.md#service-tiers)",
            on_wire=True,
        ),
    ]
    tools: Annotated[
        Sequence[ToolLike] | None, Option(read_tools, "The [tools](tools.md) that the model may call")
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None,
        Option(_read_tool_choice, "Whether it [must call one](tools.md#choosing)"),
    ]
    parallel_tool_calls: Annotated[bool | None, Option(BOOLEAN, "`False` allows one call at a time")]
    max_pauses: Annotated[
        int | None,
        Option(
            must_be("a whole number, 0 or more", lambda value: is_count(value, 0)),
            "How often a [turn that pauses](grounding.md#turns-that-pause) is resumed. The default is 10",
        ),
    ]
    reasoning: Annotated[
        Effort | None, Option(one_of(*get_args(Effort)), "How much the model [reasons](history.md#reasoning)")
    ]
    cache: Annotated[
        Cache | None, Option(_CACHE, '`True` or `"1h"` marks the prompt for [caching](history.md#caching)')
    ]
    timeout: Annotated[
        float | Timeouts | None,
        Option(_read_timeout, "Seconds for [each attempt](failures.md#timeouts), or `Timeouts`"),
    ]
    extra_body: Annotated[
        Mapping[str, Mapping[str, Any]] | None,
        Option(_by_provider(read_json_object), "More JSON fields, keyed by provider name"),
    ]
    headers: Annotated[
        Mapping[str, Mapping[str, str]] | None,
        Option(_by_provider(clean_headers), "More headers, keyed by provider name"),
    ]


SETTINGS = declared(Settings)
WIRE_SETTINGS = tuple(name for name, option in SETTINGS.items() if option.on_wire)


def read_options(options: Mapping[str, Any], known: Mapping[str, Option]) -> dict[str, Any]:
    """A checked copy of some options, without those that are None."""
    clean = {}
    for name, value in options.items():
        if name not in known:
            advice = f"; {IN_A_CALL[name]}" if name in IN_A_CALL else suggestion(name, list(known))
            raise TypeError(f"unknown option {name!r}{advice}")
        if value is not None:
            try:
                clean[name] = known[name].read(value)
            except ValueError as error:
                raise InvalidRequestError(f"{name} {error}") from None
    return clean


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that is most like this one, or None if none is at least `cutoff` alike."""
    import difflib

    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)


def suggestion(name: object, known: Sequence[str]) -> str:
    """The end of an error message: the nearest known name, or all of them."""
    near = nearest(str(name).lower(), known)
    return f"; did you mean {near!r}?" if near else f"; use one of: {', '.join(known)}"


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
