"""The default engine: aiohttp opens the sockets, and httptools reads the replies.

It leaves out aiohttp's session and streams. We must not have their cookies, redirects and auth, they take
half of a short call's CPU, and they work only on a loop's own thread.
"""

import math
import time
from collections.abc import Awaitable, Mapping

from llmclient.core.errors import ClientClosedError
from llmclient.core.http import HttpRequest
from llmclient.core.runtime import Expired, Runtime, within
from llmclient.transport.connection import READ_SIZE, Connection
from llmclient.transport.dialler import Dialler, Route, abort
from llmclient.transport.failures import connect_timeout, connection_failure
from llmclient.transport.guard import Guard
from llmclient.transport.pool import ConnectionPool, Origin
from llmclient.transport.timed import TimedReply, in_time
from llmclient.wire.http import BrokenHttp, Dropped, Inflater, is_packed, request_head


class AiohttpEngine:
    """The connections of one loop, and of the blocking callers that it serves."""

    def __init__(self, own: Runtime, max_connections: int, guard: Guard | None = None) -> None:
        self._own = own
        self._dialler = Dialler(guard)
        self._pool = ConnectionPool(max_connections, abort, time.monotonic)

    def send(self, request: HttpRequest) -> Awaitable[TimedReply]:
        route = self._dialler.route(request.url)
        if route.is_nested and request.runtime.blocks:  # An `SSLSocket` cannot go inside another.
            return in_time(request, self._send(request, route, self._own))
        return self._send(request, route, request.runtime)

    async def aclose(self) -> None:
        for connection in self._pool.close():
            connection.abort()
        await self._dialler.aclose()

    async def _send(self, request: HttpRequest, route: Route, running: Runtime) -> "_Reply":
        body, headers = request.body, route.headers | request.headers
        headers["content-length"] = f"{len(body)}"
        head = request_head(request.method, route.target, headers)
        # Two packets cost less than a copy. So does a view, of which an unsent rest is cut.
        pieces = (head + body,) if len(body) < READ_SIZE else (head, memoryview(body))
        pool, key = self._pool, (route.origin, running.blocks)
        origin = pool.enter(key) or await within(
            running, request.deadline, pool.wait(key, request), pool.leave
        )
        connection, reused = None, False
        try:
            while True:
                # After one idle connection turned out dead, the others are likely dead too.
                connection = None if reused else self._take_idle(origin)
                reused = connection is not None
                connection = connection or await self._dial(request, route, running)
                request.connected = True
                try:
                    await connection.ask(pieces, running, request.deadline)
                    kind = _PackedReply if is_packed(connection.replies.headers) else _Reply
                    return kind(pool, origin, connection)
                except (Expired, ClientClosedError):
                    raise
                except Exception as error:
                    if (
                        reused
                        and request.repeatable
                        and isinstance(error, Dropped | OSError)
                        and not pool.closed
                    ):
                        connection.abort()
                        continue
                    failure = _failure(error, pool, connected=True)
                raise failure
        except BaseException:
            pool.leave(origin, connection, reusable=False)
            raise

    def _take_idle(self, origin: Origin[Connection]) -> Connection | None:
        while (connection := self._pool.take_idle(origin)) is not None and not connection.is_usable():
            connection.abort()
        return connection

    async def _dial(self, request: HttpRequest, route: Route, running: Runtime) -> Connection:
        deadline = min(running.now() + request.connect_timeout, request.deadline)
        try:
            return await self._dialler.dial(route, running, deadline)
        except Expired:
            if deadline == request.deadline:
                raise
            failure: Exception = connect_timeout(request.connect_timeout)
        except Exception as error:
            # aiohttp's errors are in cycles, where our frames would keep the request alive.
            failure = _failure(error.with_traceback(None), self._pool, connected=False)
        raise failure


def _failure(error: Exception, pool: ConnectionPool[Connection], connected: bool) -> Exception:
    """Raise it outside the `except`, so that it has no context."""
    if isinstance(error, Expired | ClientClosedError):
        return type(error)()
    return ClientClosedError() if pool.closed else connection_failure(error, connected)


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

    async def read(self, deadline: float = math.inf) -> bytes:
        connection = self._connection
        while not (chunks := self._chunks):
            if self._closed:
                raise _failure(ConnectionAbortedError(), self._pool, connected=True)
            if connection.replies.done:
                return b""
            if connection.error is not None:
                raise _failure(connection.error, self._pool, connected=True)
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


class _PackedReply(_Reply):
    def __init__(
        self, pool: ConnectionPool[Connection], origin: Origin[Connection], connection: Connection
    ) -> None:
        super().__init__(pool, origin, connection)
        self._inflater = Inflater()

    async def read(self, deadline: float = math.inf) -> bytes:
        packed = b""
        try:
            while not (data := self._inflater.feed(packed)) and (packed := await super().read(deadline)):
                pass
            return data
        except BrokenHttp as error:
            self._connection.interrupt(error)
            failure = _failure(error, self._pool, connected=True)
        raise failure
