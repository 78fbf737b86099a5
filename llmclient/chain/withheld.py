"""Taking from a message the events that have been decoded but not yet given to the caller."""

from collections.abc import Iterator
from copy import copy
from itertools import accumulate
from operator import length_hint
from typing import NamedTuple

from llmclient.core.events import Event, ReasoningEvent, TextEvent, ToolCallEvent
from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolCall, as_content


class Withheld(NamedTuple):
    text: int = 0  # Characters.
    reasoning: int = 0
    calls: int = 0

    def plus(self, event: Event) -> "Withheld":
        return Withheld(
            self.text + (len(event.text) if type(event) is TextEvent else 0),
            self.reasoning + (len(event.text) if type(event) is ReasoningEvent else 0),
            self.calls + (type(event) is ToolCallEvent),
        )

    def take_from(self, message: ChatMessage) -> ChatMessage:
        owed: dict[type[Part], int] = {Text: self.text, Reasoning: self.reasoning, ToolCall: self.calls}
        kept: list[Part] = []
        for part in reversed(message.parts):
            debt = owed.get(type(part), 0)
            if not debt:
                kept.append(part)
            elif isinstance(part, Text | Reasoning):
                owed[type(part)] = max(0, debt - len(part.text))
                if debt < len(part.text):
                    kept.append(type(part)(part.text[:-debt]))
            else:
                owed[ToolCall] -= 1
        return ChatMessage("assistant", as_content(kept[::-1]) if kept else "")


class Tally:
    """Counts what a list's iterator has left once, so that asking after each event does not count again."""

    def __init__(self, events: Iterator[Event]) -> None:
        self.events = events
        self._totals = list(accumulate(reversed([*copy(events)]), Withheld.plus, initial=Withheld()))

    def left(self) -> Withheld:
        return self._totals[length_hint(self.events)]
