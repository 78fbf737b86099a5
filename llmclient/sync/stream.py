"""A streamed answer, read by blocking."""

import contextlib
from collections.abc import Iterator
from typing import Generic, Self, TypeVar

from llmclient.core.errors import LlmError
from llmclient.core.events import Event, TextEvent
from llmclient.core.response import Response
from llmclient.stream import Stream
from llmclient.sync.bridge import Bridge
from llmclient.sync.caller import Caller

T_co = TypeVar("T_co", covariant=True)


class SyncStream(Generic[T_co]):
    """As `Stream`, with `with` and `for`."""

    def __init__(self, stream: Stream[T_co], runner: Caller | Bridge, client: object) -> None:
        self._stream = stream
        self._runner = runner
        self._client = client  # Dropping the client would stop the bridge.

    def __enter__(self) -> Self:
        self._runner.run(self._stream.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Event]:
        stream, runner = self._stream, self._runner
        if isinstance(runner, Caller):
            return runner.each(stream.__anext__, self)
        # Events that came together cross between the threads together.
        return iter(lambda: stream.take_ready() or runner.run(anext(self._stream, None)), None)

    def __next__(self) -> Event:
        return next(iter(self))

    def iter_text(self) -> Iterator[str]:
        """The text alone. It cannot be taken back, so where the stream would restart, this raises."""
        self._stream._forbid_restarts()
        return (event.text for event in self if type(event) is TextEvent)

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
        with contextlib.suppress(LlmError):  # The client was closed first, and the connection with it.
            self._runner.finish(self._stream.aclose())
