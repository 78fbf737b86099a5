"""As much of a history as fits the limits of a reply.

The history is trimmed in blocks, and the cut is found by replaying it from its start. So every worker finds
the same cut, and the prefix that a provider has cached stays valid until a limit is passed again.
"""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias

from msgspec.structs import replace

from llmclient import codec
from llmclient.assistant.decisions import is_users_turn
from llmclient.assistant.results import LEFT_OUT, cleared, result_bytes, truncate_result, with_notice
from llmclient.core.messages import (
    ChatMessage,
    Part,
    ProviderToolCall,
    ProviderToolResult,
    ToolResult,
    message_bytes,
)
from llmclient.core.response import Note

Summarize: TypeAlias = Callable[[list[ChatMessage]], Awaitable[str]]

_TURN_TOKENS = 4
_SHORTEST_CUT = 200  # Bytes. Less of a result would tell the model nothing.
_NOTES = {
    "history_results_cleared": "old tool results were cleared",
    "history_steps_dropped": "the oldest steps of a tool loop were left out",
    "history_summarized": "the oldest steps of a tool loop were sent as a summary",
    "history_results_cut": "tool results were cut to fit",
}


def tokens_in(message: ChatMessage) -> int:
    return message_bytes(message) // 4 + _TURN_TOKENS


def _results(message: ChatMessage | None) -> list[ToolResult]:
    return [part for part in message.parts if isinstance(part, ToolResult)] if message else []


class HistoryWindow:
    """The turns that are sent: the newest exchanges that fit, and every system message.

    An exchange starts at a user turn. When a limit is passed, the oldest exchanges are dropped until about
    half of the limit is in use. An exchange that has too many tokens by itself is compacted: see `_compact`.
    """

    def __init__(self, history: Iterable[ChatMessage], max_turns: float, max_tokens: float) -> None:
        self._max_turns = max_turns
        self._max_tokens = max_tokens
        self._new = list(history)  # The turns that `fit` has not yet seen.
        self._turns: list[ChatMessage | None] = []  # None for a turn of a step that was left out.
        self._sizes: list[int] = []
        self._exchange_starts: list[int] = []  # Where each exchange starts.
        self._first = 0  # The oldest exchange that is kept.
        self._kept_system: dict[str, ChatMessage] = {}  # System messages of dropped exchanges, by their text.
        # Positions in the newest exchange: its last turn with calls, and how far it has been compacted.
        self._last_step = self._cleared_to = self._dropped_to = 0
        self._compacted: dict[str, int] = {}  # The last exchange that each of `_NOTES` is true of.
        self._open_calls = 0
        self._count = 0
        self._dropped = 0
        self.tokens = 0

    def add(self, message: ChatMessage) -> None:
        self._new.append(message)

    async def fit(self, summarize: Summarize | None) -> list[ChatMessage]:
        """Return the turns to send. Raises what `summarize` raises."""
        new, self._new = self._new, []
        # A summary costs a call, so only the loop that is under way gets one.
        newest = (
            max((at for at, turn in enumerate(new) if is_users_turn(turn)), default=0) if summarize else 0
        )
        for position, message in enumerate(new):
            if self.tokens > self._max_tokens and message.role == "assistant":  # A model was called here.
                await self._make_room(summarize if position >= newest else None)
            self._append(message)
        if self.tokens > self._max_tokens:
            await self._make_room(summarize)
        # Kept system messages go after the first user turn. Before it, they would join the system prompt and
        # gain its authority.
        turns = self._kept(self._exchange_starts[self._first])
        turns[1:1] = self._kept_system.values()
        return turns

    def halve(self) -> bool:
        """Drop about half of what is kept, and say whether anything could go."""
        before = self.tokens
        self._drop_exchanges(math.inf, before / 2)
        if self.tokens == before:
            self._compact(before / 2)
        return self.tokens < before

    def notes(self) -> list[Note]:
        """How the turns that are sent differ from the history."""
        notes = [Note(code, _NOTES[code]) for code, at in self._compacted.items() if at >= self._first]
        if self._dropped:
            notes.insert(0, Note("history_trimmed", f"the oldest {self._dropped} turns were left out"))
        if self._count > self._max_turns or self.tokens > self._max_tokens:
            notes.append(Note("history_over_limit", "what cannot be trimmed is over the limit by itself"))
        return notes

    def _kept(self, start: int, end: int | None = None) -> list[ChatMessage]:
        return [turn for turn in self._turns[start:end] if turn is not None]

    def _append(self, message: ChatMessage) -> None:
        position = len(self._turns)
        if not position or (self._open_calls <= 0 and is_users_turn(message)):
            self._exchange_starts.append(position)
            self._last_step = self._cleared_to = self._dropped_to = position
        if message.role == "assistant":
            self._open_calls = len(message.tool_calls)
            if self._open_calls:
                self._last_step = position
        elif message.role == "tool":
            self._open_calls -= len(message.parts)
        size = tokens_in(message)
        self._turns.append(message)
        self._sizes.append(size)
        self._count += message.role != "system"
        self.tokens += size
        if self._count > self._max_turns or self.tokens > self._max_tokens:
            self._drop_exchanges(self._max_turns / 2, self._max_tokens / 2)

    def _drop_exchanges(self, turns: float, tokens: float) -> None:
        while (self._count > turns or self.tokens > tokens) and self._first + 1 < len(self._exchange_starts):
            for index in range(self._exchange_starts[self._first], self._exchange_starts[self._first + 1]):
                message = self._turns[index]
                if message is not None and message.role == "system":
                    if repeated := self._kept_system.pop(message.text, None):
                        self.tokens -= tokens_in(repeated)
                    self._kept_system[message.text] = message
                else:
                    self._count -= message is not None
                    self.tokens -= self._sizes[index]
                    self._dropped += 1
            self._first += 1

    async def _make_room(self, summarize: Summarize | None) -> None:
        if summarize is not None and any(map(_results, self._turns[self._dropped_to : self._last_step])):
            summary = await summarize(self._kept(self._exchange_starts[-1], self._last_step))
            self._drop_steps(-math.inf)
            # A summary that took all the room would push out the results that the model has not yet read.
            room = max(
                _SHORTEST_CUT, int(2 * (self._max_tokens - self.tokens + self._newest_result_tokens()))
            )
            summary = truncate_result(ToolResult("", summary), room).text
            self._announce(f"{LEFT_OUT}. A summary of them: {codec.to_text(codec.fix_surrogates(summary))}")
            self._note("history_summarized")
        self._compact(self._max_tokens)

    def _compact(self, limit: float) -> None:
        """Shrink the newest exchange: clear old results, then drop old steps, then cut the newest results."""
        if self.tokens > limit:
            self._clear_results(limit / 2)
        if self._sizes[self._exchange_starts[-1]] >= limit:
            return  # The user's turn is too long by itself, so losing more would gain nothing.
        # No step is dropped for the sake of one huge result, since that can be cut.
        if self.tokens > limit and self._drop_steps(
            limit / 2 + max(0, self._newest_result_tokens() - limit / 4)
        ):
            self._announce(f"{LEFT_OUT}.")
            self._note("history_steps_dropped")
        if self.tokens > limit:
            self._cut_newest_results(limit)

    def _clear_results(self, tokens: float) -> None:
        while self.tokens > tokens and self._cleared_to < self._last_step:
            if self._change_results(self._cleared_to, cleared):
                self._note("history_results_cleared")
            self._cleared_to += 1

    def _drop_steps(self, tokens: float) -> bool:
        """Leave out old steps, each with its results, and say whether there were any. Other turns stay."""
        before = self._count
        calls: dict[str, ProviderToolCall] = {}  # Of the provider's own tools, in the steps left out.
        while self._dropped_to < self._last_step:
            message = self._turns[self._dropped_to]
            assert message is not None
            if message.tool_calls and self.tokens <= tokens:
                break
            if message.role == "tool" or message.tool_calls:
                self._count -= 1
                self._put(self._dropped_to, None)
                calls |= {part.id: part for part in message.parts if isinstance(part, ProviderToolCall)}
            self._dropped_to += 1
        if calls:
            self._keep_with_results(calls)
        return self._count < before

    def _keep_with_results(self, calls: dict[str, ProviderToolCall]) -> None:
        """Such a call can have its result in the next step. If that is kept, the call moves there."""
        message = self._turns[self._dropped_to]
        assert message is not None
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, ProviderToolCall):
                calls.pop(part.id, None)
            elif isinstance(part, ProviderToolResult) and part.call_id in calls:
                parts.append(calls[part.call_id])
            parts.append(part)
        self._put(self._dropped_to, replace(message, content=parts))

    def _announce(self, notice: str) -> None:
        """Tell the model of the steps that were left out, in the first result after them."""
        for position in range(self._dropped_to, len(self._turns)):
            if results := _results(self._turns[position]):
                self._put(position, ChatMessage("tool", [with_notice(results[0], notice), *results[1:]]))
                return

    def _cut_newest_results(self, limit: float) -> None:
        """Cut the longest results to one length, so that short ones stay whole."""
        positions = range(self._last_step, len(self._turns))
        sizes = sorted(result_bytes(result) for at in positions for result in _results(self._turns[at]))
        room = sum(sizes) - 4 * math.ceil(
            self.tokens - limit + len(positions)
        )  # Each turn's size is rounded.
        for index, size in enumerate(sizes):
            if size > (share := room // (len(sizes) - index)):
                for at in positions:
                    if self._change_results(at, truncate_result, max(share, _SHORTEST_CUT)):
                        self._note("history_results_cut")
                return
            room -= size

    def _newest_result_tokens(self) -> int:
        positions = range(self._last_step, len(self._turns))
        return sum(self._sizes[at] for at in positions if _results(self._turns[at]))

    def _change_results(self, position: int, change: Callable[..., ToolResult], *arguments: int) -> bool:
        message = self._turns[position]
        results = _results(message)
        changed = [change(result, *arguments) for result in results]
        if message is None or changed == results:
            return False
        self._put(position, replace(message, content=tuple(changed)))
        return True

    def _put(self, position: int, message: ChatMessage | None) -> None:
        size = 0 if message is None else tokens_in(message)
        self.tokens += size - self._sizes[position]
        self._turns[position], self._sizes[position] = message, size

    def _note(self, code: str) -> None:
        self._compacted[code] = len(self._exchange_starts) - 1
