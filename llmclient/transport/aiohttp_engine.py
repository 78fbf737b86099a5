"""The default engine: aiohttp connects, and httptools reads the replies.

It leaves out aiohttp's session and streams. We must not have their cookies, redirects and auth, they take
half of a short call's CPU, and they work only on a loop's own thread.
"""

import asyncio
import copy
import time
import weakref
from collections.abc import Mapping

from llmclient.core.errors import ClientClosedError, ConfigurationError, LlmError
from llmclient.core.http import HttpRequest
from llmclient.core.runtime import Expired, within
from llmclient.transport.connection import READ_SIZE, Connection, Pieces
from llmclient.transport.dialler import Dialler, Route
from llmclient.transport.failures import connect_timeout, connection_failure
from llmclient.transport.guard import Guard
from llmclient.transport.pool import ConnectionPool, Origin
from llmclient.wire.http import BrokenHttp, Dropped, Inflater, is_packed


class AiohttpEngine:
    """The connections of one loop, and of the blocking callers that it serves."""

    def __init__(self, max_connections: int, guard: Guard | None = None) -> None:
        self._dialler = Dialler(guard)
        self._pool = ConnectionPool(max_connections, _abort, time.monotonic)
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()

    async def send(self, request: HttpRequest) -> "_Reply":
        route = self._dialler.route(request.url, request.connect_timeout)
        pool, running = self._pool, request.runtime
        pieces, key = _pieces(request, route), (route.origin, running.blocks)
        origin = pool.enter(key) or await within(
            running, request.deadline, pool.wait(key, request), pool.leave
        )
        connection, reused = None, False
        try:
            while True:
                # After one idle connection turned out dead, the others are likely dead too.
                connection = None if reused else self._take_idle(origin)
                reused = connection is not None
                try:
                    if connection is None:
                        dialling = self._dial(route, running.blocks)
                        connection = await within(running, request.deadline, dialling, _abort)
                    request.connected = True
                    connection.send(pieces, running, request.deadline)
                    while not connection.replies.status:
                        if connection.error is not None:
                            raise copy.copy(connection.error)  # Its traceback would keep the request alive.
                        if more := connection.receive(request.deadline):
                            await more
                    kind = _PackedReply if is_packed(connection.replies.headers) else _Reply
                    return kind(pool, origin, connection)
                except (Expired, ClientClosedError):
                    raise
                except Exception as error:
                    if pool.closed:
                        failure: LlmError = ClientClosedError()
                    elif connection is None and isinstance(error, TimeoutError):
                        failure = connect_timeout(request.connect_timeout)
                    elif connection is not None and reused and isinstance(error, Dropped | OSError):
                        connection.abort()
                        continue
                    else:
                        failure = connection_failure(error, connection is not None)
                raise failure
        except BaseException:
            pool.leave(origin, connection, reusable=False)
            raise

    async def aclose(self) -> None:
        for connection in self._pool.close():
            connection.abort()
        for connection in list(self._connections):
            connection.interrupt(ClientClosedError())
        try:
            await asyncio.sleep(0)
        finally:
            await self._dialler.aclose()

    def _take_idle(self, origin: Origin[Connection]) -> Connection | None:
        while (connection := self._pool.take_idle(origin)) is not None and not connection.is_usable():
            connection.abort()
        return connection

    async def _dial(self, route: Route, blocking: bool) -> Connection:
        connection = await self._dialler.dial(route, blocking)
        if self._pool.closed:
            connection.abort()
            raise ClientClosedError
        self._connections.add(connection)
        return connection


def _abort(connection: Connection) -> None:
    connection.abort()


def _pieces(request: HttpRequest, route: Route) -> Pieces:
    body, headers = request.body, route.headers | request.headers
    headers["content-length"] = str(len(body))
    lines = "\r\n".join(map(": ".join, headers.items()))
    if not len(headers) - 1 == lines.count("\r") == lines.count("\n"):
        raise ConfigurationError("a header holds a line break")
    start = f"{request.method} {route.target} HTTP/1.1\r\n{lines}\r\n\r\n".encode()
    # Two packets cost less than a copy. So does a view, of which an unsent rest is cut.
    return (start + body,) if len(body) < READ_SIZE else (start, memoryview(body))


class _Reply:
    __slots__ = ("_chunks", "_closed", "_connection", "_origin", "_pool", "headers", "status")

    def __init__(
        self, pool: ConnectionPool[Connection], origin: Origin[Connection], connection: Connection
    ) -> None:
        replies = connection.replies
        self.status = replies.status
        self.headers: Mapping[str, str] = replies.headers
        self._pool, self._origin, self._connection = pool, origin, connection
        self._chunks = replies.chunks
        self._closed = False

    async def read(self, deadline: float) -> bytes:
        connection = self._connection
        while not (chunks := self._chunks):
            if self._closed:
                raise self._failure(ConnectionAbortedError())
            if connection.replies.done:
                return b""
            if connection.error is not None:
                raise self._failure(connection.error)
            if more := connection.receive(deadline):
                await more
        data = b"".join(chunks)
        chunks.clear()
        return data

    def close(self) -> None:
        if not self._closed:
            connection, replies = self._connection, self._connection.replies
            self._closed, self._chunks = True, []  # The next reply's will be in that list.
            reusable = replies.done and replies.keep_alive and not replies.chunks and connection.error is None
            self._pool.leave(self._origin, connection, reusable and connection.rest())

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, Expired | ClientClosedError):
            return type(error)()
        return ClientClosedError() if self._pool.closed else connection_failure(error, True)


class _PackedReply(_Reply):
    def __init__(
        self, pool: ConnectionPool[Connection], origin: Origin[Connection], connection: Connection
    ) -> None:
        super().__init__(pool, origin, connection)
        self._inflater = Inflater()

    async def read(self, deadline: float) -> bytes:
        packed = b""
        try:
            while not (data := self._inflater.feed(packed)) and (packed := await super().read(deadline)):
                pass
            return data
        except BrokenHttp as error:
            self._connection.interrupt(error)
            failure = self._failure(error)
        raise failure
