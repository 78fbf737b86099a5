"""A connection that its caller's thread reads, with no event loop in between."""

import asyncio
import contextlib
import math
import os
import selectors
import socket
import threading
from collections.abc import Sequence
from typing import Any

from llmclient.core.errors import ClientClosedError
from llmclient.core.runtime import Runtime
from llmclient.core.timer import Timer
from llmclient.transport.connection import READ_SIZE, Connection, Pieces
from llmclient.transport.tls import Session
from llmclient.wire.http import BrokenHttp

# Not epoll or kqueue, whose registrations a forked child would share with its parent.
Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)
_DONT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)


class BlockingConnection(Connection):
    """Takes over the socket and the TLS sessions of a transport that has just connected.

    The socket has no timeout, which would cost a second system call for each token. At the caller's
    deadline the loop's timer shuts it down.
    """

    def __init__(self, transport: asyncio.Transport, sessions: Sequence[Session], timer: Timer) -> None:
        try:
            self._socket: socket.socket = transport.get_extra_info("socket").dup()
        finally:
            transport.abort()
        super().__init__(sessions, timer)
        self._running: Any = None  # The runtime that has it, which may `cut` it.
        self._writing = False
        self._owing = False  # TLS has bytes of its own for the server.
        self._unsent = False  # Writing has been given up.
        self._socket.setblocking(True)
        self._selector = Selector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._lock = threading.RLock()  # Between the timer's thread and the caller's.

    def send(self, pieces: Pieces, running: Runtime, deadline: float) -> None:
        self.replies.expect()
        self._running = running
        self._running.blocks_on(self)
        for piece in pieces:
            self._write(piece, deadline)

    def receive(self, deadline: float) -> None:
        try:
            if self._owing and not self._writing:
                self._owing = False
                self._write(b"", deadline)
            self.deadline = deadline
            if deadline < self._timer.set_for:
                self._timer.ask_for(deadline)
            data = self._socket.recv(READ_SIZE)
            self.deadline = math.inf
            if self.error is None and self._feed(data):
                self._owing = True
        except (OSError, BrokenHttp) as error:
            self.error = self.error or error.with_traceback(None)

    def rest(self) -> bool:
        return not self._unsent

    def is_usable(self) -> bool:
        with self._lock:
            self._running = None
            return self.error is None and not self._selector.select(0)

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
            self._socket.shutdown(socket.SHUT_RDWR)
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

    def _write(self, data: bytes | memoryview, deadline: float) -> None:
        if self._sessions:
            data = self._seal(data)
        while data and not self._unsent:
            self.deadline = deadline
            if deadline < self._timer.set_for:
                self._timer.ask_for(deadline)
            try:
                sent = self._socket.send(data, _DONT_WAIT)
                data = memoryview(data)[sent:] if sent < len(data) else b""
            except BlockingIOError:
                self._wait_for_room()
            except OSError:  # Reading will tell why: the server may have answered first.
                self._unsent = True
            self.deadline = math.inf

    def _wait_for_room(self) -> None:
        # Once some body has come, more would pile up with nobody to take it.
        wanted = selectors.EVENT_WRITE | (0 if self.replies.chunks else selectors.EVENT_READ)
        with Selector() as selector:
            selector.register(self._socket, wanted)
            ready = selector.select()
        if any(events & selectors.EVENT_READ for _, events in ready):
            self._writing = True
            self.receive(self.deadline)
            self._writing = False
        self._unsent = self.error is not None or self.replies.done or self.replies.status >= 300
