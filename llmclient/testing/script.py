"""A script: its entries, and the steps that each one stands for."""

import copy
import dataclasses
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

import msgspec

from llmclient import codec, errors
from llmclient.core.citations import Citation
from llmclient.core.events import CustomEvent
from llmclient.core.messages import ChatMessage, Media, ProviderPart, Reasoning, Text, ToolCall
from llmclient.core.response import FinishReason, Usage

if TYPE_CHECKING:
    from pydantic import BaseModel


class ScriptExhausted(AssertionError):
    """A `FakeProvider` got more requests than it has entries. No fallback runs: it is not an `LlmError`."""


class Finish(msgspec.Struct, frozen=True):
    """Ends an entry with this finish reason."""

    reason: FinishReason

    def __post_init__(self) -> None:
        if self.reason not in (reasons := get_args(FinishReason)):
            raise errors.ConfigurationError(f"a finish reason is one of {reasons}, not {self.reason!r}")


Frame: TypeAlias = (
    Text | Reasoning | ToolCall | Media | ProviderPart | Citation | CustomEvent | Usage | Finish
)
Step: TypeAlias = Frame | float | errors.LlmError  # A number is seconds to wait.
Item: TypeAlias = "Step | str | ChatMessage | Mapping[str, Any] | BaseModel | type[errors.LlmError]"
Entry: TypeAlias = "Item | Sequence[Item] | Callable[..., Any]"
"""How a `FakeProvider` answers one request: an item, a list of items, or a function that gives either."""

_WORDS = re.compile(r"\S+\s*|\s+")
_STATUSES: Mapping[type, int] = {
    errors.AuthenticationError: 401,
    errors.BadRequestError: 400,
    errors.BillingError: 402,
    errors.ContextLengthError: 400,
    errors.ModelNotFoundError: 404,
    errors.RateLimitError: 429,
    errors.UnavailableError: 503,
}


class Script:
    """Hands out each entry once, to any thread."""

    def __init__(self, entries: object) -> None:
        self._lock = threading.Lock()
        self._length = self._taken = 0
        if isinstance(entries, Iterator):
            self._entries = entries
            return
        listed = isinstance(entries, list | tuple)
        known = list(entries) if isinstance(entries, list | tuple) else [entries]
        for index, entry in enumerate(known):
            try:
                if not is_function(entry):
                    steps_of(entry, wants_list=False)
            except errors.ConfigurationError as error:
                raise errors.ConfigurationError(f"script entry {index}: {error}") from None
        self._length = len(known) if listed else 0
        self._entries = iter(known) if listed else itertools.repeat(entries)

    @property
    def unused(self) -> int:
        return max(0, self._length - self._taken)

    def take(self) -> list[object]:
        """Return a list that holds the next entry, or an empty list if there are no more."""
        with self._lock:
            self._taken += 1
            return list(itertools.islice(self._entries, 1))


def is_function(entry: object) -> bool:
    return callable(entry) and not isinstance(entry, type)


def is_error(entry: object) -> bool:
    return issubclass(entry if isinstance(entry, type) else type(entry), errors.LlmError)


def is_delay(entry: object) -> bool:
    return isinstance(entry, int | float) and not isinstance(entry, bool) and entry >= 0


def steps_of(entry: object, wants_list: bool) -> list[Step]:
    """The frames, delays and error that an entry stands for. `wants_list` says that the output is a JSON
    array.
    """
    if not isinstance(entry, list | tuple):
        return _steps(entry, by_word=True)
    if all(map(_is_value, entry)) and (wants_list or len(entry) > 1):
        return _words(_json(entry))
    steps = [step for item in entry for step in _steps(item, by_word=False)]
    if any(isinstance(step, Finish | errors.LlmError) for step in steps[:-1]):
        raise errors.ConfigurationError("an error or a Finish ends its entry, so it must be last in the list")
    return steps


def _steps(item: Any, by_word: bool) -> list[Step]:
    if isinstance(item, str):
        return _words(item) if by_word else [Text(item)]
    if isinstance(item, ChatMessage) and item.role == "assistant":
        parts = [item.content] if isinstance(item.content, str) else item.parts
        return [step for part in (*parts, *item.citations) for step in _steps(part, by_word)]
    if isinstance(item, ToolCall) and item.arguments is not None:
        return [ToolCall.parse(item.id, item.name, _json(item.arguments))]
    if isinstance(item, Frame) or is_delay(item):
        return [item]
    if isinstance(item, errors.LlmError):
        return [copy.copy(item)]  # The chain modifies an error, and a script may use the same one many times.
    if isinstance(item, type) and issubclass(item, errors.LlmError):
        return [_error(item)]
    if _is_value(item):
        return _steps(_json(item), by_word)
    raise errors.ConfigurationError(
        f"{item!r:.80} is not text, a part, an assistant message, a dict or model, seconds to wait, "
        "or one of this library's errors, such as UnavailableError"
    )


def _words(text: str) -> list[Step]:
    return [Text(word) for word in _WORDS.findall(text)]


def _error(kind: type[errors.LlmError]) -> errors.LlmError:
    try:
        error = kind("a scripted failure")
    except (TypeError, AttributeError):
        raise errors.ConfigurationError(
            f"the client raises {kind.__name__} itself: script its cause, "
            "as in ['Half a ', UnavailableError] for a stream that breaks"
        ) from None
    if isinstance(error, errors.ProviderError):
        error.status = _STATUSES.get(kind)
    return error


def _is_value(item: object) -> bool:
    return not isinstance(item, type) and (
        isinstance(item, Mapping)
        or hasattr(item, "__pydantic_serializer__")
        or dataclasses.is_dataclass(item)
    )


def _json(value: object) -> str:
    from pydantic_core import to_jsonable_python

    try:
        return codec.to_text(to_jsonable_python(value, by_alias=True))
    except ValueError as error:
        raise errors.ConfigurationError(f"{value!r:.80} is not JSON: {error}") from None
