"""Where a stream's events come from."""

from collections import deque
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from llmclient.calls.chat import Chat
from llmclient.chain.run import Run
from llmclient.core.events import (
    CitationEvent,
    Event,
    ReasoningEvent,
    TextEvent,
    ToolCallEvent,
    ToolProgressEvent,
    progress_of,
)
from llmclient.core.messages import (
    ChatMessage,
    Part,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    Text,
    ToolCall,
    as_content,
)
from llmclient.core.response import Response
from llmclient.errors import LlmError
from llmclient.providers.draft import Draft


class Source(Protocol):
    """A run itself, or a relay that passes one through hooks and the cache. `Run` explains the methods."""

    ready: deque[Event]  # The events that the caller has not yet taken.
    result: Response[Any] | None
    failure: LlmError | None

    @property
    def closed(self) -> bool: ...

    @property
    def may_restart(self) -> bool:
        """Whether a failure may be followed by another attempt's events."""

    def forbid_restarts(self) -> None: ...

    def partial(self) -> Response[Any]:
        """What the events that the caller has taken add up to."""

    async def advance(self) -> None: ...

    def close(self) -> object: ...

    async def aclose(self) -> None: ...

    def abandon(self) -> None: ...


def with_part_of_it(response: Response[Any], message: ChatMessage) -> Response[Any]:
    """The response as far as its caller has read. `replace` alone would take the citations for stale ones."""
    return replace(response.replace(message=message, finish_reason="other"), message=message)


class ChatRun(Run[Response[Any]]):
    """A streamed chat."""

    _unread: "tuple[Event, list[_Unread]] | None" = None  # For the batch that ends with this event.

    def __init__(self, chat: Chat) -> None:
        super().__init__(chat)
        self._chat = chat

    @property
    def may_restart(self) -> bool:
        return self.on_interrupt != "raise"

    @property
    def output_is_wrapped(self) -> bool:
        exchange = self.exchange
        return exchange.request.context.wrapped if exchange else self._chat.call.output_is_wrapped

    def forbid_restarts(self) -> None:
        if self.on_interrupt == "restart":
            self.on_interrupt = "raise"

    def partial(self) -> Response[Any]:
        exchange, unread = self.exchange, self._count_unread()
        if exchange is not None and self.shown:
            assert isinstance(exchange.report, Draft)
            return self._chat.response_so_far(exchange, message=unread.taken_from(exchange.report.message()))
        response = self.result or self._chat.partial
        if not any(unread):
            return response
        return with_part_of_it(response, unread.taken_from(response.message))

    def _count_unread(self) -> "_Unread":
        """A batch is counted once, so that asking for `partial` after each event takes linear time."""
        ready = self.ready
        if not ready:
            return _Unread()
        if self._unread is None or self._unread[0] is not ready[-1]:
            self._unread = ready[-1], list(accumulate(reversed(ready), _Unread.plus, initial=_Unread()))
        return self._unread[1][len(ready)]


class _Unread(NamedTuple):
    """How much of a message has been decoded, but not yet given to the caller."""

    text: int = 0  # Characters.
    reasoning: int = 0
    calls: int = 0
    citations: int = 0
    progress: frozenset[tuple[str, str]] = frozenset()  # Of the provider's tools: each call's id and state.

    def plus(self, event: Event) -> "_Unread":
        return _Unread(
            self.text + (len(event.text) if type(event) is TextEvent else 0),
            self.reasoning + (len(event.text) if type(event) is ReasoningEvent else 0),
            self.calls + (type(event) is ToolCallEvent),
            self.citations + (type(event) is CitationEvent),
            self.progress | {(event.call_id, event.state)}
            if type(event) is ToolProgressEvent
            else self.progress,
        )

    def taken_from(self, message: ChatMessage) -> ChatMessage:
        left: dict[type[Part], int] = {Text: self.text, Reasoning: self.reasoning, ToolCall: self.calls}
        kept: list[Part] = []
        for part in reversed(message.parts):
            unread = left.get(type(part), 0)
            if isinstance(part, ProviderToolCall | ProviderToolResult):
                event = progress_of(part)
                kept += [] if (event.call_id, event.state) in self.progress else [part]
            elif not unread:
                kept.append(part)
            elif isinstance(part, Text | Reasoning):
                left[type(part)] = max(0, unread - len(part.text))
                if unread < len(part.text):
                    kept.append(type(part)(part.text[:-unread]))
            else:
                left[ToolCall] -= 1
        citations = message.citations[: len(message.citations) - self.citations]
        return ChatMessage("assistant", as_content(kept[::-1]) if kept else "", None, citations)
