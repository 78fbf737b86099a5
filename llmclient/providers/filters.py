"""What an answer's text passes through as it arrives: whole characters, reasoning, stops, partial values."""

import re
import time
from typing import Any, Literal

from llmclient import codec
from llmclient.core.events import PartialEvent
from llmclient.core.output import WRAPPER_KEY, may_not_be_finite, not_finite

_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_GAP = 100  # Blank text before an opening tag.
_OPENING = re.compile(r"\s*(```[a-zA-Z]*\s*)?")


def whole_characters(text: str) -> tuple[str, str]:
    """Split into text that is safe to encode, and a last half pair whose other half may come next."""
    if not _SURROGATE.search(text):
        return text, ""
    held = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
    return codec.fix_surrogates(text.removesuffix(held)), held


class Opening:
    """Looks at how the text starts. `feed` and `flush` give the reasoning and answer that are now certain."""

    done = False  # All further text is answer.
    is_open = False  # It is inside reasoning whose closing tag has not come.

    def feed(self, piece: str) -> tuple[str, str]:
        raise NotImplementedError

    def flush(self, cut: bool) -> tuple[str, str]:
        """Give what was held back. `cut` says that a token limit ended the reply."""
        raise NotImplementedError


class Echo(Opening):
    """Drops text that the caller already has, if the answer starts by repeating it."""

    def __init__(self, echo: str) -> None:
        self._echo = echo
        self._held = ""

    def feed(self, piece: str) -> tuple[str, str]:
        self._held += piece
        self.done = not self._echo.startswith(self._held)
        return "", self._held.removeprefix(self._echo) if self.done else ""

    def flush(self, cut: bool) -> tuple[str, str]:
        return "", self._held.removeprefix(self._echo)


class Thoughts(Opening):
    """Parts from the answer the reasoning that a server left before it, in tags such as `<think>`.

    With `opened`, the chat template may have written the opening tag itself. Text is then held until the
    closing tag shows it to be reasoning, or the end of the reply shows it to be the answer.
    """

    _state: Literal["start", "inside", "unsure", "after"] = "start"
    _tail = ""  # It may be the start of a tag.
    _has_thought = False

    def __init__(self, tag: str, opened: bool) -> None:
        self._tag = tag
        self._unsure: list[str] | None = [] if opened else None

    def feed(self, piece: str) -> tuple[str, str]:
        text, self._tail = self._tail + piece, ""
        if self._state == "start":
            start, opening = text.lstrip(), f"<{self._tag}>"
            if start.startswith(opening):
                self._state, self.is_open, text = "inside", True, start.removeprefix(opening)
            elif opening.startswith(start) and len(text) < _LONGEST_GAP:
                self._tail = text
                return "", ""
            elif self._unsure is None:
                self.done = True
                return "", text
            else:
                self._state = "unsure"
        thought = ""
        if self._state != "after":
            thought, text = self._up_to_closing(text)
        answer = text.lstrip()
        _, newline, indent = text.removesuffix(answer).rpartition("\n")
        self.done = bool(answer)
        if newline and not answer:
            self._tail = newline + indent[:_LONGEST_GAP]
        return thought, indent + answer if newline and answer else answer

    def flush(self, cut: bool) -> tuple[str, str]:
        held = "".join(self._unsure or ()) + self._tail
        is_thought = self._state == "inside" or (self._state == "unsure" and cut)
        return (held, "") if is_thought else ("", "" if self._state == "after" else held)

    def _up_to_closing(self, text: str) -> tuple[str, str]:
        closing = f"</{self._tag}>"
        thought, found, rest = text.partition(closing)
        if not found and (at := text.rfind("<")) >= 0 and closing.startswith(text[at:]):
            thought, self._tail = text[:at], text[at:]
        if self._state == "unsure" and self._unsure is not None:
            self._unsure.append(thought)
            thought = "".join(self._unsure) if found else ""
        if found:
            self._state, self.is_open, self._unsure = "after", False, None
        if not self._has_thought:  # A model that was told not to think leaves blank lines between the tags.
            thought = thought.lstrip()
            self._has_thought = bool(thought)
        return thought, rest


class Stops:
    """Cuts text at the first stop sequence, holding back an ending that could be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops))
        self._opening = re.compile("|".join({re.escape(stop[0]) for stop in stops}))
        self.held = ""
        self.hit = False

    def feed(self, piece: str) -> str:
        if self.hit:
            return ""
        text = self.held + piece
        if not self._opening.search(text):
            return text
        # The one that ends first, so that the cut is the same however the text was split.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.hit, self.held = True, ""
            return text[: min(found)[1]]
        for opening in self._opening.finditer(text, max(0, len(text) - self._longest + 1)):
            ending = text[opening.start() :]
            if any([stop.startswith(ending) for stop in self._stops]):
                self.held = ending
                return text[: opening.start()]
        self.held = ""
        return text


class Partials:
    """Parses the growing output often enough to look live, and seldom enough to cost linear time.

    It parses when the text has grown by a sixteenth, or after idling 200 times as long as a parse takes.
    """

    def __init__(self, wrapped: bool) -> None:
        self._wrapped = wrapped
        self._pieces: list[str] = []
        self._size = self._due_size = 0
        self._due_time = 0.0
        self._last: Any = None

    @property
    def has_value(self) -> bool:
        return self._last is not None

    def feed(self, piece: str) -> PartialEvent | None:
        self._pieces.append(piece)
        self._size += len(piece)
        return self.parse() if self._size > self._due_size or time.monotonic() > self._due_time else None

    def parse(self) -> PartialEvent | None:
        """An event, if the value has changed."""
        from pydantic_core import from_json

        started = time.monotonic()
        text = "".join(self._pieces)
        self._pieces = [text]
        opening = _OPENING.match(text)
        try:
            value = from_json(
                text[opening.end() if opening else 0 :], allow_inf_nan=False, allow_partial="trailing-strings"
            )
        except ValueError:
            value = None
        if may_not_be_finite(text) and list(not_finite(value)):  # Such as 1e999.
            value = None
        if self._wrapped and isinstance(value, dict) and value.keys() <= {WRAPPER_KEY}:
            value = value.get(WRAPPER_KEY)
        changed = value is not None and value != self._last
        now = time.monotonic()
        self._due_size, self._due_time = self._size + self._size // 16, now + 200 * (now - started)
        if not changed:
            return None
        self._last = value
        return PartialEvent(value)
