"""An open connection of the default engine, and the kind that an event loop reads."""

import asyncio
import copy
import math
import ssl
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from llmclient.core.runtime import Expired, Runtime
from llmclient.core.timer import Timer
from llmclient.transport.tls import Session
from llmclient.wire.http import BrokenHttp, Dropped, Replies

Pieces: TypeAlias = tuple[bytes | memoryview, ...]

READ_SIZE = 64 * 1024
_MOST_UNREAD = 8 * READ_SIZE


class Connection:
    """What arrives goes into `replies`, and what ends the connection into `error`.

    It is an alarm of the loop's timer for as long as it is open, so a wait has only to note its deadline.
    """

    def __init__(self, timer: Timer) -> None:
        self.deadline = math.inf  # Of the wait that is going on.
        self._timer = timer
        timer.waiting.add(self)
        self.replies = Replies()
        self.error: Exception | None = None

    async def ask(self, pieces: Pieces, running: Runtime, deadline: float) -> None:
        """Send a request, and wait for its reply's headers."""
        self.replies.expect()
        self.send(pieces, running, deadline)
        while not self.replies.status:
            if self.error is not None:
                raise copy.copy(self.error)  # Its traceback would keep the request alive.
            if more := self.receive(deadline):
                await more

    async def secure(self, context: ssl.SSLContext, host: str, running: Runtime, deadline: float) -> None:
        """Begin TLS with `host`, and forget any reply so far. If this fails, `error` says why."""
        raise NotImplementedError

    def send(self, pieces: Pieces, running: Runtime, deadline: float) -> None:
        """Write a request. This gives way to an early reply: a server may refuse before it has read all."""
        raise NotImplementedError

    def receive(self, deadline: float) -> Awaitable[None] | None:
        """Get more of the reply, or an error. Await the result, if there is one."""
        raise NotImplementedError

    def rest(self) -> bool:
        """A whole reply has been read. Get ready to be idle, and say whether the request was all sent."""
        raise NotImplementedError

    def is_usable(self) -> bool:
        """Whether it can take another request. One that was sent something while idle cannot."""
        raise NotImplementedError

    def interrupt(self, error: Exception) -> None:
        """End it without waiting for unsent bytes or a TLS goodbye, and wake its reader."""
        raise NotImplementedError

    def expire(self, now: float) -> None:
        self.interrupt(Expired())

    def abort(self) -> None:
        """End it, and free what it holds. This is for whoever has it in hand."""
        self.interrupt(ConnectionAbortedError())


class LoopConnection(Connection, asyncio.Protocol):
    """TLS is not left to asyncio, whose layer would add a half to the cost of a token."""

    def __init__(self, transport: asyncio.Transport, timer: Timer) -> None:
        super().__init__(timer)
        self._transport = transport
        self._sessions: list[Session] = []  # The innermost is first.
        self._feed: Callable[[bytes], int | None] = self.replies.feed
        self._waiter: asyncio.Future[None] | None = None
        self._unread = 0
        transport.set_protocol(self)
        # asyncio allocates `max_size` bytes for every read, and its 256 KiB costs an mmap for each token.
        if hasattr(transport, "max_size"):
            transport.max_size = READ_SIZE

    async def secure(self, context: ssl.SSLContext, host: str, running: Runtime, deadline: float) -> None:
        self._sessions.insert(0, Session(context, host))
        self.replies = Replies()
        self._feed = self.replies.feed
        for session in self._sessions:
            session.feed, self._feed = self._feed, session.open
        while self.error is None and not self._sessions[0].shake_hands():
            self._write(b"")
            await self.receive(deadline)

    def send(self, pieces: Pieces, running: Runtime, deadline: float) -> None:
        if self.error is None:  # uvloop raises for a write to a closed transport.
            for piece in pieces:
                self._write(piece)

    def receive(self, deadline: float) -> Awaitable[None]:
        if self._unread:
            self._catch_up()
        self.deadline = deadline
        if deadline < self._timer.set_for:
            self._timer.set(deadline)
        self._waiter = asyncio.Future(loop=self._timer.loop)
        return self._waiter

    def rest(self) -> bool:
        if self._unread:
            self._catch_up()  # Paused, it would not hear of what happens while it is idle.
        return not (self._transport.is_closing() or self._transport.get_write_buffer_size())

    def is_usable(self) -> bool:
        return self.error is None and self.replies.keep_alive and not self._transport.is_closing()

    def interrupt(self, error: Exception) -> None:
        self.error = self.error or error
        self._timer.waiting.discard(self)
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        try:
            if self._feed(data):
                self._write(b"")
        except (OSError, BrokenHttp) as error:
            return self.interrupt(error.with_traceback(None))
        waiter, self._waiter = self._waiter, None
        self.deadline = math.inf
        if waiter is not None and not waiter.done():
            waiter.set_result(None)
        elif data:
            self._unread += len(data)
            if self._unread > _MOST_UNREAD:
                self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is None and self.error is None:
            self.data_received(b"")
        self.interrupt(exc or Dropped())

    def _write(self, data: bytes | memoryview) -> None:
        """For no data, this writes what TLS owes the server."""
        for session in self._sessions:
            data = session.seal(data)
        self._transport.write(data)

    def _catch_up(self) -> None:
        if self._unread > _MOST_UNREAD:
            self._transport.resume_reading()
        self._unread = 0
