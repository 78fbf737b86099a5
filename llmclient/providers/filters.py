"""What an answer's text passes through as it arrives: whole characters, stop sequences, partial values."""

import re
import time
from typing import Any

from llmclient.core import codec
from llmclient.core.events import PartialEvent
from llmclient.core.output import WRAPPER_KEY

_SURROGATE = re.compile("[\ud800-\udfff]")
_OPENING = re.compile(r"\s*(```[a-zA-Z]*\s*)?")


def whole_characters(text: str) -> tuple[str, str]:
    """Split into text that is safe to encode, and a last half pair whose other half may come next."""
    if not _SURROGATE.search(text):
        return text, ""
    held = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
    return codec.mend(text.removesuffix(held)), held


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
        if self._wrapped and isinstance(value, dict) and value.keys() <= {WRAPPER_KEY}:
            value = value.get(WRAPPER_KEY)
        changed = value is not None and value != self._last
        now = time.monotonic()
        self._due_size, self._due_time = self._size + self._size // 16, now + 200 * (now - started)
        if not changed:
            return None
        self._last = value
        return PartialEvent(value)
