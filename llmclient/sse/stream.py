"""The iterator that a web framework is given."""

import math
from typing import Self

from llmclient import runtime
from llmclient.assistant.stream import ReplyStream
from llmclient.core.policies import is_seconds
from llmclient.errors import InvalidRequestError, LlmError
from llmclient.sse.frames import Source
from llmclient.sse.relay import Relay
from llmclient.stream import Stream


def to_sse(stream: Source, *, heartbeat: float | None = 15) -> "SseStream":
    """The body of a `text/event-stream` reply, with only what a browser may see.

    Args:
        stream: From `generate_stream` or `reply_stream`, entered or not. It is closed with the result.
        heartbeat: Seconds of silence after which a comment is sent. None sends none.
    """
    if not isinstance(stream, Stream | ReplyStream):
        raise InvalidRequestError(
            f"to_sse takes what an async generate_stream or reply_stream returns, not {type(stream).__name__}"
        )
    if heartbeat is not None and not is_seconds(heartbeat):
        raise InvalidRequestError(f"heartbeat must be a positive number of seconds, not {heartbeat!r:.60}")
    return SseStream(stream, heartbeat or math.inf)


class SseStream:
    """Chunks of whole events, of which the last is `done` or `error`.

    Closing, cancelling or dropping it closes the provider's connection. It is no generator, since web
    frameworks drop an iterator without closing it.
    """

    _relay: Relay | None = None
    _closed = False

    def __init__(self, source: Source, heartbeat: float) -> None:
        self._source = source
        self._heartbeat = heartbeat

    @property
    def error(self) -> BaseException | None:
        """What the `error` event stood for, if there was one."""
        return self._relay.error if self._relay else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._closed:
            raise StopAsyncIteration
        relay = self._relay = self._relay or Relay(self._source, runtime.current())
        try:
            taken = await relay.take(self._heartbeat)
        except BaseException:
            self._closed = True
            relay.stop()
            raise
        if taken:
            return taken.encode()
        self._closed = True
        if relay.error is not None and not isinstance(relay.error, LlmError):
            raise relay.error  # A bug, which belongs in the server's log. The browser has had its event.
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Close the stream, and wait until it is closed. This is safe to repeat."""
        self._closed = True
        if self._relay is not None:
            self._relay.stop()
            await self._relay.wait()
        await self._source.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if (relay := self._relay) is not None and not relay.over:
            relay.runtime.call_soon(relay.stop)
