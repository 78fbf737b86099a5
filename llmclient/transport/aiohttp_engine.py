"""The default engine: an `aiohttp.ClientSession` with no cookies, redirects or read timeouts.

Its connector adds what a stock session lacks for our use. It passes over an idle connection on which the
server has sent something, it never lets a request be sent twice, and it keeps an instrumentor's headers from
a tenant's endpoint.
"""

import asyncio
import base64
import contextlib
import functools
import io
import math
import select
import socket
import ssl
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import aiohttp
import msgspec
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.connector import Connection
from yarl import URL

from llmclient.core.http import HttpRequest
from llmclient.errors import ClientClosedError, ConfigurationError, LlmError
from llmclient.transport.environment import IDLE_SECONDS, keep_alive, proxy_for, tls_context
from llmclient.transport.failures import connect_timeout, connection_failure
from llmclient.transport.guard import Guard, Resolver, may_reach_tenant
from llmclient.transport.limits import READ_SIZE, ConnectionLimit, max_reply_size, reply_too_large

_MAX_ROUTES = 1024
# aiohttp pauses at twice this many unread bytes. If a TLS connection ends during a pause, the rest of its
# reply is lost, so this is far more than a slow reader usually falls behind.
_READ_AHEAD = 2 * 1024 * 1024
_LARGE_BODY = 1024 * 1024  # aiohttp wants a larger body as a file, which it sends a piece at a time.


class _Route(msgspec.Struct, frozen=True):
    """All that is the same for every request to one URL."""

    url: URL
    headers: dict[str, str]
    tls: ssl.SSLContext | bool
    proxy: URL | None
    proxy_headers: dict[str, str] | None
    limit: ConnectionLimit


class _Sending(msgspec.Struct):
    """A request on its way through the session, and the transport that the connector chose for it."""

    request: HttpRequest
    transport: asyncio.Transport | None = None


_sending: ContextVar[_Sending] = ContextVar("llmclient_sending")


class AiohttpEngine:
    """The connections of one event loop. With a guard, it uses no proxy and reaches only what that allows."""

    def __init__(self, max_connections: int, guard: Guard | None) -> None:
        self.closed = False
        self.unfinished: set[aiohttp.ClientResponse] = set()  # The replies that still hold a connection.
        self.max_reply_size = max_reply_size(guard)
        self._max_connections = max_connections
        self._guard = guard
        self._routes: dict[str, _Route] = {}
        self._limits: weakref.WeakValueDictionary[URL, ConnectionLimit] = weakref.WeakValueDictionary()
        self._connector = _Connector(guard)
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_READ_AHEAD,
            max_line_size=READ_SIZE,
            max_field_size=READ_SIZE,
        )
        # A client need not be closed, so the session must not complain if its loop is never shut down.
        weakref.finalize(self, self._session.detach)

    async def send(self, request: HttpRequest) -> "_Reply":
        route = self._routes.get(request.url) or await self._add_route(request.url)
        if "\r" in (text := "".join([*request.headers, *request.headers.values()])) or "\n" in text:
            raise ConfigurationError("a header holds a line break")  # aiohttp would connect first.
        await route.limit.acquire(request)
        body, sending = request.body, _Sending(request)
        token = _sending.set(sending)
        try:
            response = await self._session.request(
                request.method,
                route.url,
                headers=route.headers | request.headers,
                data=io.BytesIO(body) if len(body) > _LARGE_BODY else body or None,
                allow_redirects=False,
                timeout=_timeout(request.connect_timeout),
                ssl=route.tls,
                proxy=route.proxy,
                proxy_headers=route.proxy_headers,
            )
            return _Reply(self, response, route.limit)
        except BaseException as error:
            route.limit.release()
            if sending.transport is not None:
                sending.transport.abort()  # aiohttp's own close would wait until the server had read it all.
            if not (isinstance(error, Exception) or self._was_cancelled_by_close(error)):
                raise
            failure = self.failure(error, request.connected)
            if isinstance(error, aiohttp.ConnectionTimeoutError):
                failure = connect_timeout(request.connect_timeout)
            error.__traceback__ = None  # aiohttp's errors are in cycles, which would keep our frames alive.
        finally:
            with contextlib.suppress(ValueError):  # The garbage collector closes a coroutine in any context.
                _sending.reset(token)
        raise failure

    async def aclose(self) -> None:
        self.closed = True
        for limit in list(self._limits.values()):
            limit.wake_all()
        for response in list(self.unfinished):
            response.close()
        self._connector.shut_down_sockets()
        await self._session.close()

    def failure(self, error: BaseException, connected: bool) -> LlmError:
        """Our error for one of aiohttp's. Raise it outside the `except`, so that it has no context."""
        if self.closed:
            return ClientClosedError()
        is_invalid = type(error) is aiohttp.ClientResponseError
        return connection_failure(error, connected, "the reply is not valid HTTP" if is_invalid else None)

    def _was_cancelled_by_close(self, error: BaseException) -> bool:
        """A connector that closes cancels its name lookups, and so the requests that wait for them."""
        if not (self.closed and isinstance(error, asyncio.CancelledError)):
            return False
        task = asyncio.current_task()
        return task is not None and not task.cancelling()

    async def _add_route(self, address: str) -> _Route:
        url = URL(address, encoded=True).with_user(None)
        host, headers = url.raw_host or "", {"accept-encoding": "gzip"}
        proxy, login = None, None
        if self._guard is None:
            proxy, login = _read_proxy(proxy_for(url.scheme, f"{url.host_subcomponent}:{url.port}"))
        elif ":" in host or host.replace(".", "").isdigit():  # aiohttp asks no resolver about an address.
            self._guard.check(host, url.port or 0, host)
        if login and url.scheme == "http":  # There is no tunnel, so the proxy reads the request itself.
            headers, login = headers | login, None
        tls = await tls_context() if "https" in (url.scheme, proxy and proxy.scheme) else True
        limit = self._limits.setdefault(url.origin(), ConnectionLimit(self._max_connections))
        if len(self._routes) >= _MAX_ROUTES:  # Tenants bring URLs of their own, which must not pile up.
            del self._routes[next(iter(self._routes))]
        route = self._routes[address] = _Route(url, headers, tls, proxy, login, limit)
        return route


class _Reply:
    __slots__ = (
        "_broken",
        "_engine",
        "_limit",
        "_lost",
        "_pause_at",
        "_response",
        "_size",
        "headers",
        "status",
    )

    def __init__(
        self, engine: AiohttpEngine, response: aiohttp.ClientResponse, limit: ConnectionLimit
    ) -> None:
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers
        self._engine, self._response = engine, response
        self._limit: ConnectionLimit | None = limit
        self._size, self._pause_at = 0, READ_SIZE
        self._broken: LlmError | None = None
        self._lost: asyncio.Future[None] | None = None
        if (connection := response.connection) and connection.protocol is not None:
            engine.unfinished.add(response)
            self._lost = connection.protocol.closed
            if self._lost is not None:
                self._lost.add_done_callback(self._on_lost)

    async def read(self) -> bytes:
        if self._size > self._pause_at:
            if self._size > self._engine.max_reply_size:
                raise reply_too_large()
            self._pause_at = self._size + READ_SIZE
            await asyncio.sleep(0)
        if self._broken is None:
            try:
                chunk = await self._response.content.read(READ_SIZE)
            except Exception as error:
                self._broken = self._engine.failure(error, connected=True)
        if self._broken is not None:
            chunk = self._take_unread()
        if chunk:
            self._size += len(chunk)
        elif self._broken is not None or self._engine.closed:
            # A body with no length ends with its connection, so closing the client looks like its end.
            raise self._broken or ClientClosedError()
        return chunk

    def close(self) -> None:
        limit, self._limit = self._limit, None
        if limit is not None:
            limit.release()
            self._engine.unfinished.discard(self._response)
            if self._lost is not None:
                self._lost.remove_done_callback(self._on_lost)
            # After a whole reply, aiohttp has already taken the connection back.
            if (connection := self._response.connection) and connection.transport:
                connection.transport.abort()
            self._response.close()

    def _on_lost(self, _: object) -> None:
        """aiohttp closes a connection whose chunks are not valid HTTP, but leaves their reader waiting."""
        content = self._response.content
        if not content.is_eof() and content.exception() is None:
            content.set_exception(aiohttp.ClientPayloadError())

    def _take_unread(self) -> bytes:
        """What came before the connection broke. It may be a whole answer, but aiohttp raises first."""
        content = self._response.content
        with contextlib.suppress(Exception):
            content.set_exception(None)  # type: ignore[arg-type]
            return content.read_nowait(READ_SIZE)
        return b""


class _Connector(aiohttp.TCPConnector):
    def __init__(self, guard: Guard | None) -> None:
        self._is_for_tenants = guard is not None
        self._used_protocols: weakref.WeakSet[object] = weakref.WeakSet()
        self._own_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        super().__init__(
            limit=0,
            keepalive_timeout=IDLE_SECONDS,
            resolver=_Resolver(guard),
            socket_factory=functools.partial(_new_socket, self._own_sockets),
        )

    async def connect(self, req: aiohttp.ClientRequest, *arguments: Any, **keywords: Any) -> Connection:
        sending = _sending.get()
        if sending.request.connected:  # aiohttp is about to repeat a GET whose connection dropped.
            raise aiohttp.ServerDisconnectedError
        if self._is_for_tenants:
            for name in [name for name in req.headers if not may_reach_tenant(name, sending.request)]:
                del req.headers[name]
        while True:
            connection = await super().connect(req, *arguments, **keywords)
            if connection.protocol not in self._used_protocols:
                self._used_protocols.add(connection.protocol)
                if connection.protocol is not None and (lost := connection.protocol.closed):
                    # A reply may watch this future. asyncio logs its error unless someone has looked at it.
                    lost.add_done_callback(lambda lost: lost.cancelled() or lost.exception())
                break
            if _is_quiet(connection):
                break
            connection.close()
        sending.request.connected, sending.transport = True, connection.transport
        return connection

    def shut_down_sockets(self) -> None:
        """End every connection now. `close` leaves a handshake running, and waits for unsent bytes."""
        for own in list(self._own_sockets):
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)

    def __del__(self, *_: object) -> None:
        """aiohttp would warn and close the connections, which in a forked child are the parent's."""


def _is_quiet(connection: Connection) -> bool:
    """Whether nothing came while it was idle: not its end, and no reply that the next request would get."""
    if connection.protocol is None or connection.transport is None or connection.protocol.should_close:
        return False
    # The loop may not have looked at the socket since the bytes came.
    descriptor = connection.transport.get_extra_info("socket").fileno()
    if not hasattr(select, "poll"):  # Windows has only `select`, which elsewhere fails past 1,024 files.
        return not select.select([descriptor], [], [], 0)[0]
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return not poll.poll(0)


class _Socket(socket.socket):
    def recv(self, size: int, flags: int = 0, /) -> bytes:
        """asyncio asks for 256 KiB, and allocating that much costs system calls for every token."""
        return super().recv(READ_SIZE if size > READ_SIZE else size, flags)


def _new_socket(made: weakref.WeakSet[socket.socket], address: aiohttp.AddrInfoType) -> socket.socket:
    made.add(new := _Socket(*address[:3]))
    keep_alive(new)
    return new


class _Resolver(AbstractResolver):
    def __init__(self, guard: Guard | None) -> None:
        self._resolver = Resolver(guard)

    async def resolve(self, host: str, port: int = 0, family: object = None) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host, host=address, port=port, family=kind, proto=0, flags=socket.AI_NUMERICHOST
            )
            for kind, address in await self._resolver.resolve(host, port)
        ]

    async def close(self) -> None:
        """It holds nothing."""


@functools.lru_cache(maxsize=64)
def _timeout(connect: float) -> aiohttp.ClientTimeout:
    """aiohttp's `connect` covers the name lookup, a proxy's tunnel and the TLS handshake."""
    return aiohttp.ClientTimeout(connect=connect if connect < math.inf else None, ceil_threshold=math.inf)


def _read_proxy(address: str | None) -> tuple[URL | None, dict[str, str] | None]:
    """The proxy, and the header for its credentials, which aiohttp would encode as Latin-1."""
    if address is None:
        return None, None
    with contextlib.suppress(ValueError):
        if (url := URL(address)).scheme in ("http", "https"):
            login = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            headers = {"proxy-authorization": f"Basic {login}"} if url.user or url.password else None
            return url.with_user(None), headers
    raise ConfigurationError("the proxy variable must be an http:// or https:// URL for the aiohttp engine")
