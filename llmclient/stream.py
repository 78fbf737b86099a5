"""A streamed answer."""

from copy import copy
from operator import length_hint
from typing import Generic, Protocol, Self, TypeVar

from llmclient.chain.run import NO_EVENTS, Run
from llmclient.chain.withheld import Tally
from llmclient.core.events import Event, TextEvent
from llmclient.core.response import Response
from llmclient.errors import LlmError, ProviderError, StreamInterruptedError

T_co = TypeVar("T_co", covariant=True)


class Stream(Generic[T_co]):
    """The events of one answer.

    Entering `async with` waits for the first event, and leaving it closes the connection at once.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tally: Tally | None = None
        self._final: Response[T_co] | None = None  # What the caller had when the stream was closed.

    async def __aenter__(self) -> Self:
        if not length_hint(self._run.ready):
            await self._run.advance()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        for event in self._run.ready:
            return event
        await self._run.advance()
        for event in self._run.ready:
            return event
        raise self._ending() or StopAsyncIteration

    def iter_text(self) -> "TextStream":
        """The text alone. It cannot be taken back, so where the stream would restart, this raises."""
        self._forbid_restarts()
        return TextStream(self)

    @property
    def response(self) -> Response[T_co]:
        """The whole response, once the stream has ended."""
        if self._run.response is None:
            raise unfinished(self._run.closed)
        return self._run.response

    @property
    def partial(self) -> Response[T_co]:
        """What the events so far add up to. Its `finish_reason` is `other` until the end."""
        ready = self._run.ready
        if self._final is not None or not length_hint(ready):
            return self._final or self._run.partial()
        if self._tally is None or self._tally.events is not ready:
            self._tally = Tally(ready)
        return self._run.partial(self._tally.left())

    async def aclose(self) -> None:
        """Close the connection. This is safe to repeat."""
        self._discard_unread()
        await self._run.aclose()

    def _discard_unread(self) -> None:
        self._final = self.partial
        self._run.ready = NO_EVENTS

    def _ending(self) -> LlmError | None:
        """The error of a stream that has no more events, if ending quietly would pass a part off as whole."""
        if self._run.response is not None or self._final is not None:
            return None
        if self._run.failure is not None:
            return copy(self._run.failure)
        return StreamInterruptedError(ProviderError("it had already failed or been cancelled"), self.partial)

    def _forbid_restarts(self) -> None:
        if self._run.on_interrupt == "restart":
            self._run.on_interrupt = "raise"

    def __del__(self) -> None:
        self._run.abandon()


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
