"""Trimming a history in blocks.

Where to cut is found by replaying the history from its start. So any worker finds the same place, and
the place, with the cached prefix, stays put until a limit is passed again.
"""

import math

from llmclient.core.messages import ChatMessage, is_blank, message_bytes

_TURN_TOKENS = 4


def tokens_in(message: ChatMessage) -> int:
    return message_bytes(message) // 4 + _TURN_TOKENS


def _speaks(message: ChatMessage) -> bool:
    """A blank turn is not sent, so it cannot open a conversation."""
    return not isinstance(message.content, str) or not is_blank(message.content)


class Window:
    """The turns that are sent: the newest whole exchanges that fit, and every system message."""

    def __init__(self, max_turns: float, max_tokens: float) -> None:
        self._max_turns = max_turns
        self._max_tokens = max_tokens
        self._turns: list[ChatMessage] = []
        self._sizes: list[int] = []
        self._openings: list[int] = []  # Where each exchange starts.
        self._first = 0  # The oldest exchange that is kept.
        self._rescued: dict[str, ChatMessage] = {}  # System messages of dropped exchanges, by their text.
        self._open_calls = 0
        self._count = 0
        self.tokens = 0
        self.dropped = 0

    def add(self, message: ChatMessage) -> None:
        if not self._openings or (message.role == "user" and self._open_calls <= 0 and _speaks(message)):
            self._openings.append(len(self._turns))
        if message.role == "assistant":
            self._open_calls = len(message.tool_calls)
        elif message.role == "tool":
            self._open_calls -= len(message.parts)
        size = tokens_in(message)
        self._turns.append(message)
        self._sizes.append(size)
        self._count += message.role != "system"
        self.tokens += size
        if self._count > self._max_turns or self.tokens > self._max_tokens:
            self._shrink(self._max_turns / 2, self._max_tokens / 2)

    def halve(self) -> bool:
        """Drop about half of what is kept, and say whether anything could go."""
        before = self.dropped
        self._shrink(math.inf, self.tokens / 2)
        return self.dropped > before

    @property
    def is_over(self) -> bool:
        return self._count > self._max_turns or self.tokens > self._max_tokens

    def turns(self) -> list[ChatMessage]:
        # After the first user turn: before it they would join the preamble, and outrank the user.
        start = self._openings[self._first]
        return [self._turns[start], *self._rescued.values(), *self._turns[start + 1 :]]

    def _shrink(self, turns: float, tokens: float) -> None:
        while (self._count > turns or self.tokens > tokens) and self._first + 1 < len(self._openings):
            for index in range(self._openings[self._first], self._openings[self._first + 1]):
                if (message := self._turns[index]).role == "system":
                    if repeated := self._rescued.pop(message.text, None):
                        self.tokens -= tokens_in(repeated)
                    self._rescued[message.text] = message
                else:
                    self._count -= 1
                    self.tokens -= self._sizes[index]
                    self.dropped += 1
            self._first += 1
