"""A streamed answer."""

from copy import copy
from itertools import accumulate
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from llmclient.calls.chat import Chat
from llmclient.chain.run import Run
from llmclient.core.events import Event, ReasoningEvent, TextEvent, ToolCallEvent
from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolCall, as_content
from llmclient.core.response import Response
from llmclient.errors import LlmError, ProviderError, StreamInterruptedError
from llmclient.providers.draft import Draft

T_co = TypeVar("T_co", covariant=True)


class Stream(Generic[T_co]):
    """The events of one answer.

    Entering `async with` waits for the first event, and leaving it closes the connection at once.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._run = Run(chat)
        self._unread: tuple[Event, list[_Unread]] | None = None  # For the batch that ends with this event.
        self._final: Response[T_co] | None = None  # What the caller had when the stream was closed.

    async def __aenter__(self) -> Self:
        if not self._run.ready:
            await self._run.advance()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        ready = self._run.ready
        if not ready:
            await self._run.advance()
            if not ready:
                raise self._ending() or StopAsyncIteration
        return ready.popleft()

    def iter_text(self) -> "TextStream":
        """The text alone. It cannot be taken back, so where the stream would restart, this raises."""
        self._forbid_restarts()
        return TextStream(self)

    @property
    def response(self) -> Response[T_co]:
        """The whole response, once the stream has ended."""
        if self._run.result is None:
            raise unfinished(self._run.closed)
        return self._run.result

    @property
    def partial(self) -> Response[T_co]:
        """What the events so far add up to. Its `finish_reason` is `other` until the end."""
        run = self._run
        if self._final is not None or run.exchange is None or not run.shown:
            return self._final or run.result or self._chat.partial
        assert isinstance(run.exchange.report, Draft)
        decoded = run.exchange.report.message()
        return self._chat.response_so_far(run.exchange, message=self._count_unread().taken_from(decoded))

    async def aclose(self) -> None:
        """Close the connection. This is safe to repeat."""
        self._discard_unread()
        await self._run.aclose()

    def _discard_unread(self) -> None:
        self._final = self.partial
        self._run.ready.clear()

    def _count_unread(self) -> "_Unread":
        """A batch is counted once, so that asking for `partial` after each event takes linear time."""
        ready = self._run.ready
        if not ready:
            return _Unread()
        if self._unread is None or self._unread[0] is not ready[-1]:
            self._unread = ready[-1], list(accumulate(reversed(ready), _Unread.plus, initial=_Unread()))
        return self._unread[1][len(ready)]

    def _ending(self) -> LlmError | None:
        """The error of a stream that has no more events, if ending quietly would pass a part off as whole."""
        if self._run.result is not None or self._final is not None:
            return None
        if self._run.failure is not None:
            return copy(self._run.failure)
        return StreamInterruptedError(ProviderError("it had already failed or been cancelled"), self.partial)

    def _forbid_restarts(self) -> None:
        if self._run.on_interrupt == "restart":
            self._run.on_interrupt = "raise"

    def __del__(self) -> None:
        self._run.abandon()


class _Unread(NamedTuple):
    """How much of a message has been decoded, but not yet given to the caller."""

    text: int = 0  # Characters.
    reasoning: int = 0
    calls: int = 0

    def plus(self, event: Event) -> "_Unread":
        return _Unread(
            self.text + (len(event.text) if type(event) is TextEvent else 0),
            self.reasoning + (len(event.text) if type(event) is ReasoningEvent else 0),
            self.calls + (type(event) is ToolCallEvent),
        )

    def taken_from(self, message: ChatMessage) -> ChatMessage:
        left: dict[type[Part], int] = {Text: self.text, Reasoning: self.reasoning, ToolCall: self.calls}
        kept: list[Part] = []
        for part in reversed(message.parts):
            unread = left.get(type(part), 0)
            if not unread:
                kept.append(part)
            elif isinstance(part, Text | Reasoning):
                left[type(part)] = max(0, unread - len(part.text))
                if unread < len(part.text):
                    kept.append(type(part)(part.text[:-unread]))
            else:
                left[ToolCall] -= 1
        return ChatMessage("assistant", as_content(kept[::-1]) if kept else "")


def unfinished(is_over: bool) -> LlmError:
    if is_over:
        return LlmError("the stream failed or was closed before its end: `partial` has what came")
    return LlmError("the stream has not finished: read it to its end, or use `partial`")


class _Events(Protocol):
    async def __anext__(self) -> object: ...

    async def aclose(self) -> None: ...


class TextStream:
    """A stream's text. It is no generator, since trio warns about one that is left early."""

    def __init__(self, stream: _Events) -> None:
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while True:
            event = await self._stream.__anext__()
            if type(event) is TextEvent:
                return event.text

    async def aclose(self) -> None:
        """Close the stream."""
        await self._stream.aclose()
