"""A streamed answer, read by blocking."""

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, Self, TypeVar

from llmclient.core.errors import LlmError
from llmclient.core.events import Event, TextEvent
from llmclient.core.response import Response
from llmclient.stream import Stream
from llmclient.sync.caller import Caller

T_co = TypeVar("T_co", covariant=True)


class SyncStream(Generic[T_co]):
    """As `Stream`, with `with` and `for`."""

    def __init__(self, stream: Stream[T_co], caller: Caller, client: object) -> None:
        self._stream, self._run = stream, stream._run
        self._caller, self._advance = caller, stream._run.advance
        self._closed = False
        self._client = client  # Dropping the client would stop the bridge.

    def __enter__(self) -> Self:
        try:
            () = self._caller.take(self._stream.__aenter__)
        except BaseException as error:
            if not self._absorbs(error):
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            for event in self._run.ready:
                return event
            () = self._caller.take(self._advance)
            for event in self._run.ready:
                return event
            if (failure := self._stream._ending()) is not None:
                raise failure
        except BaseException as error:
            if not self._absorbs(error):
                raise
        raise StopIteration

    def iter_text(self) -> Iterator[str]:
        """The text alone. It cannot be taken back, so where the stream would restart, this raises."""
        self._stream._forbid_restarts()
        # Not a generator, which after an error would end as if the text were whole.
        # Nor a lambda: Ctrl-C inside it would drop one piece, and leave the stream open.
        return map(attrgetter("text"), filter(TextEvent.__instancecheck__, self))

    @property
    def response(self) -> Response[T_co]:
        """The whole response, once the stream has ended."""
        return self._stream.response

    @property
    def partial(self) -> Response[T_co]:
        """What the events so far add up to."""
        return self._stream.partial

    def close(self) -> None:
        """Close the connection. This is safe to repeat, and from another thread than the reader's."""
        self._closed = True
        with contextlib.suppress(LlmError):  # The client was closed first, and the connection with it.
            self._caller.finish(self._stream.aclose)

    def _absorbs(self, error: BaseException) -> bool:
        """End the call for an error. True if it is only how `close`, in another thread, has ended a wait."""
        if isinstance(error, LlmError):
            return self._closed
        with contextlib.suppress(LlmError):  # Ctrl-C may have come after the step had done its work.
            self._caller.finish(self._run.aclose)
        return False
