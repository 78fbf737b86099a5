"""A streamed answer."""

from copy import copy
from typing import Any, Generic, Protocol, Self, TypeVar

from llmclient.calls.streaming import Source
from llmclient.core.events import Event, TextEvent
from llmclient.core.response import Response
from llmclient.core.slips import NotAwaited
from llmclient.errors import LlmError, ProviderError, StreamInterruptedError

T_co = TypeVar("T_co", covariant=True)


class Stream(NotAwaited, Generic[T_co]):
    """The events of one answer.

    Entering `async with` waits for the first event, and leaving it closes the connection at once.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._final: Response[Any] | None = None  # What the caller had when the stream was closed.

    async def __aenter__(self) -> Self:
        if not self._source.ready:
            await self._source.advance()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        ready = self._source.ready
        if not ready:
            await self._source.advance()
            if not ready:
                raise self._ending() or StopAsyncIteration
        return ready.popleft()

    async def read(self) -> list[Event]:
        """Wait for the next event, and return it with all others that have come. At the end, return none."""
        if (first := await anext(self, None)) is None:
            return []
        events = [first, *self._source.ready]
        self._source.ready.clear()
        return events

    def iter_text(self) -> "TextStream":
        """The text alone. It cannot be taken back, so where the stream would restart, this raises."""
        self._source.forbid_restarts()
        return TextStream(self)

    @property
    def response(self) -> Response[T_co]:
        """The whole response, once the stream has ended."""
        if self._source.result is None:
            raise unfinished(self._source.closed)
        return self._source.result

    @property
    def partial(self) -> Response[T_co | None]:
        """What the events so far add up to. Its `finish_reason` is `other` until the end."""
        return self._final or self._source.partial()

    async def aclose(self) -> None:
        """Close the connection. This is safe to repeat."""
        self._discard_unread()
        await self._source.aclose()

    def _discard_unread(self) -> None:
        self._final = self.partial
        self._source.ready.clear()

    def _ending(self) -> LlmError | None:
        """The error of a stream that has no more events, if ending quietly would pass a part off as whole."""
        if self._source.result is not None or self._final is not None:
            return None
        if self._source.failure is not None:
            return copy(self._source.failure)
        return StreamInterruptedError(ProviderError("it had already failed or been cancelled"), self.partial)

    def __del__(self) -> None:
        self._source.abandon()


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
