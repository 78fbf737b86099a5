"""A connection that its caller's thread reads, with no event loop in between."""

import asyncio
import contextlib
import math
import os
import selectors
import socket
import ssl
import threading
from collections.abc import Callable
from typing import Any

from llmclient.core.errors import ClientClosedError
from llmclient.core.runtime import Runtime
from llmclient.core.timer import Timer
from llmclient.transport.connection import READ_SIZE, Connection, Pieces
from llmclient.wire.http import BrokenHttp, Replies

# Not epoll or kqueue, whose registrations a forked child would share with its parent.
Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
TOKEN_SIZE = 479  # The largest buffer that Python's own quick allocator serves.
_SURE_TO_FIT = 4096  # In a socket's empty buffer.


class BlockingConnection(Connection):
    """Takes over the socket of a transport that has just connected.

    The socket has no timeout, which would cost a second system call for each token. At the caller's
    deadline the loop's timer shuts it down.
    """

    def __init__(self, transport: asyncio.Transport, timer: Timer) -> None:
        try:
            self._socket: socket.socket = transport.get_extra_info("socket").dup()
        finally:
            transport.abort()
        super().__init__(timer)
        self._read: Callable[[int], bytes] = self._socket.recv
        self._size = READ_SIZE  # Of the next read.
        self._running: Any = None  # The runtime that has it, which may `cut` it.
        self._unsent = False  # Writing has been given up.
        self._socket.setblocking(True)
        self._selector = Selector()
        self._selector.register(self._socket.fileno(), selectors.EVENT_READ)
        self._lock = threading.RLock()  # Between the timer's thread and the caller's.

    async def secure(self, context: ssl.SSLContext, host: str, running: Runtime, deadline: float) -> None:
        """An `SSLSocket` waits and decrypts in one step, so its thread lets go of the GIL only once."""
        self._running, self.replies = running, Replies()
        self._running.blocks_on(self)
        try:
            with self._lock:
                self._socket = secured = context.wrap_socket(
                    self._socket, server_hostname=host, do_handshake_on_connect=False
                )
            self._read = secured.read
            self._wait_until(deadline)
            secured.do_handshake()
            self.deadline = math.inf
        except OSError as error:
            self.error = self.error or error.with_traceback(None)

    def send(self, pieces: Pieces, running: Runtime, deadline: float) -> None:
        self._running = running
        self._running.blocks_on(self)
        self._size = READ_SIZE
        may_wait = len(pieces) > 1 or len(pieces[0]) > _SURE_TO_FIT
        if may_wait:
            self._socket.setblocking(False)
        for piece in pieces:
            self._write(piece, deadline)
        if may_wait:
            self._socket.setblocking(True)

    def receive(self, deadline: float) -> None:
        try:
            self.deadline = deadline  # As `_wait_until`, without the cost of a call.
            if deadline < self._timer.set_for:
                self._timer.ask_for(deadline)
            data = self._read(self._size)
            self._size = TOKEN_SIZE if len(data) < TOKEN_SIZE else READ_SIZE
            self.deadline = math.inf
            if self.error is None:
                self.replies.feed(data)
        except _NOT_YET:
            pass  # It is being written to, and what came was only for TLS itself.
        except (OSError, BrokenHttp) as error:
            self.error = self.error or error.with_traceback(None)

    def rest(self) -> bool:
        return not self._unsent

    def is_usable(self) -> bool:
        with self._lock:
            self._running = None
            decrypted = isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()
            return self.error is None and not (decrypted or self._selector.select(0))

    def expire(self, now: float) -> None:
        with self._lock:
            if self.deadline <= now:
                super().expire(now)
            elif self.error is None:  # The bytes came just in time.
                self._timer.waiting.add(self)

    def interrupt(self, error: Exception) -> None:
        """This leaves the socket to its reader: closed here, its number could go to another connection."""
        with self._lock, contextlib.suppress(OSError):
            self.error = self.error or error
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # `SSLSocket`'s own turns TLS off.
            if os.name == "nt":  # Nothing else wakes a reader there.
                self._socket.close()

    def abort(self) -> None:
        with self._lock:
            super().abort()
            self._timer.waiting.discard(self)
            self._socket.close()

    def cut(self, running: Runtime) -> None:
        with self._lock:
            if self._running is running:  # Another call may have it by now.
                self.interrupt(ClientClosedError())

    def _wait_until(self, deadline: float) -> None:
        self.deadline = deadline
        if deadline < self._timer.set_for:
            self._timer.ask_for(deadline)

    def _write(self, data: bytes | memoryview, deadline: float) -> None:
        while data and not self._unsent:
            self._wait_until(deadline)
            try:
                sent = self._socket.send(data)
            except _NOT_YET:
                sent = 0  # As gevent's TLS says it.
            except OSError:  # Reading will tell why: the server may have answered first.
                sent, self._unsent = len(data), True
            if not sent:
                self._wait_for_room()
            data = memoryview(data)[sent:] if sent < len(data) else b""
            self.deadline = math.inf

    def _wait_for_room(self) -> None:
        # Once some body has come, more would pile up with nobody to take it.
        wanted = selectors.EVENT_WRITE | (0 if self.replies.chunks else selectors.EVENT_READ)
        with Selector() as selector:
            selector.register(self._socket, wanted)
            ready = selector.select()
        if any(events & selectors.EVENT_READ for _, events in ready):
            self._size = READ_SIZE  # The rest of a TLS record would not wake the selector.
            self.receive(self.deadline)
        self._unsent = self.error is not None or self.replies.done or self.replies.status >= 300
