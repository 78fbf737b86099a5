"""The httpx engines: on connections of our own, or on the user's client."""

import contextlib
import functools
import math
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
import httpx

from llmclient.core import runtime
from llmclient.core.errors import (
    ClientClosedError,
    ConfigurationError,
    InvalidResponseError,
    LlmError,
    ProviderTimeoutError,
)
from llmclient.core.http import HttpRequest
from llmclient.transport.environment import IDLE_SECONDS, keep_alive, proxy_for
from llmclient.transport.failures import connect_timeout, connection_failure
from llmclient.transport.guard import Guard
from llmclient.transport.httpcore_repair import free_lost_slots, holds_stray_bytes
from llmclient.transport.pool import ConnectionPool, Origin
from llmclient.transport.tls import tls_context

# By name, since httpx and httpx2 each have their own classes.
_DROPPED = ("RemoteProtocolError", "ReadError", "WriteError")
# Not brotli or zstd: httpx inflates a chunk whole, and those could get far past the size limit.
_HEADERS = {"accept-encoding": "gzip"}
_UNUSED_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or httpx would make one for each plain connection.
_BUFFERED_CHUNKS = 20_000  # More than one read from a socket can hold.


class _Trace:
    """Learns from httpcore's trace events whether a request went out on a reused connection."""

    def __init__(self, request: HttpRequest, own_sockets: bool) -> None:
        self._request = request
        self._own_sockets = own_sockets
        connect = request.connect_timeout if request.connect_timeout < math.inf else None
        self.timeouts = {"connect": connect, "read": None, "write": None, "pool": None}
        self._dialled = False
        self.reused = False
        self.unused: Any = None  # A new socket, until a request goes out on it.

    async def __call__(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            self._dialled, self.unused = True, info.get("return_value")
            if self._own_sockets:  # httpcore forgets `socket_options` when there is a proxy.
                keep_alive(self.unused)
        elif event.endswith("send_request_headers.started"):
            if info["request"].method == b"CONNECT":  # The wait for a proxy's tunnel is part of connecting.
                self.timeouts["read"] = self.timeouts["connect"]
                return
            self.timeouts["read"] = None
            self._request.connected = True
            self.reused, self.unused = not self._dialled, None
        elif "receive_response" in event and not event.endswith("started"):
            info.clear()  # httpcore logs this next, and a reply's headers may echo the key.


async def _send(
    request: HttpRequest,
    once: Callable[[dict[str, Any], bool], Awaitable["_Reply"]],
    closed: Callable[[], bool] = bool,
    own_sockets: bool = False,
) -> "_Reply":
    """Call `once(extensions, fresh)`, and again if a reused connection turns out to be dead."""
    fresh = False
    while True:
        trace = _Trace(request, own_sockets)
        try:
            return await once({"timeout": trace.timeouts, "trace": trace}, fresh)
        except (ConfigurationError, ProviderTimeoutError):
            raise
        except Exception as error:
            name = type(error).__name__
            if closed():
                failure: LlmError = ClientClosedError()
            elif trace.reused and request.repeatable and not fresh and name in _DROPPED:
                fresh = True
                continue
            elif name == "ConnectTimeout" or (name == "ReadTimeout" and trace.timeouts["read"]):
                failure = connect_timeout(request.connect_timeout)
            else:
                failure = connection_failure(error, request.connected)
        except BaseException:
            if trace.unused is not None:  # httpcore leaves it open if the TLS handshake is cancelled.
                runtime.current().spawn(functools.partial(_quietly, trace.unused.aclose))
            raise
        raise failure


async def _quietly(work: Callable[..., Awaitable[object]], *arguments: object) -> None:
    with contextlib.suppress(Exception):
        await work(*arguments)


class HttpxEngine:
    """One loop's connections, each in a transport of its own.

    httpcore's pool scans all its connections for every request, and can lose a slot to a cancellation.
    """

    def __init__(self, running: runtime.Runtime, max_connections: int, guard: Guard | None) -> None:
        self._guard = guard
        self._pool: ConnectionPool[httpx.AsyncHTTPTransport] = ConnectionPool(
            max_connections,
            lambda transport: running.spawn(functools.partial(self._discard, transport)),
            running.now,
        )
        self._transports: set[httpx.AsyncHTTPTransport] = set()
        self._parse = functools.lru_cache(maxsize=1024)(httpx.URL)

    async def send(self, request: HttpRequest) -> "_Reply":
        url = self._parse(request.url)
        if url.scheme == "https":
            tls_context()  # A wrong CA variable is the user's to fix, not a failed connection.
        return await _send(request, functools.partial(self._send_once, request, url), self._is_closed, True)

    async def _send_once(
        self, request: HttpRequest, url: httpx.URL, extensions: dict[str, Any], fresh: bool
    ) -> "_Reply":
        key = (url.raw_scheme, url.netloc)
        headers = {**_HEADERS, **request.headers}
        if self._guard is not None:
            host = url.raw_host.decode()
            with anyio.move_on_after(request.connect_timeout) as waiting:
                addresses = await self._guard.resolve(host, _port(url))
            if waiting.cancelled_caught:
                raise connect_timeout(request.connect_timeout)
            # IPv4 first: httpcore is given one address, and more machines can reach those.
            _, address = min(addresses, key=lambda found: found[0])
            headers.setdefault("host", url.netloc.decode())
            url, extensions = url.copy_with(host=address), {**extensions, "sni_hostname": host}
        outgoing = httpx.Request(
            request.method, url, headers=headers, content=request.body, extensions=extensions
        )
        origin, transport = self._pool.enter(key) or await self._pool.wait(key, request), None
        try:
            transport = (None if fresh else self._pool.take_idle(origin)) or self._new_transport(url)
            response = await transport.handle_async_request(outgoing)
            return _Reply(response, functools.partial(self._leave, origin, transport), self._is_closed)
        except BaseException:
            self._pool.leave(origin, transport, reusable=False)
            raise

    def _leave(self, origin: Origin[Any], transport: httpx.AsyncHTTPTransport, whole: bool) -> None:
        self._pool.leave(origin, transport, whole and not holds_stray_bytes(transport))

    def _is_closed(self) -> bool:
        return self._pool.closed

    def _new_transport(self, url: httpx.URL) -> httpx.AsyncHTTPTransport:
        verify = tls_context() if url.scheme == "https" else _UNUSED_TLS
        proxy = None if self._guard else proxy_for(url.scheme, f"{url.host}:{_port(url)}")
        limits = httpx.Limits(max_connections=1, keepalive_expiry=IDLE_SECONDS)
        with contextlib.suppress(ValueError, ImportError, httpx.InvalidURL):
            transport = httpx.AsyncHTTPTransport(verify=verify, proxy=proxy, limits=limits)
            self._transports.add(transport)
            return transport
        raise ConfigurationError(
            "the proxy variable must be an http(s):// URL, or socks5:// with httpx[socks]"
        )

    async def _discard(self, transport: httpx.AsyncHTTPTransport) -> None:
        with anyio.CancelScope(shield=True):
            await _quietly(transport.aclose)
        self._transports.discard(transport)

    async def aclose(self) -> None:
        self._pool.close()
        for transport in list(self._transports):
            await self._discard(transport)


def _port(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


class BorrowedHttpxEngine:
    """Sends through the user's httpx or httpx2 client, and never closes it."""

    def __init__(self, client: Any) -> None:
        self._client = client

    async def send(self, request: HttpRequest) -> "_Reply":
        if self._client.is_closed:
            raise ConfigurationError("http_client is closed")
        return await _send(request, functools.partial(self._send_once, request))

    async def _send_once(self, request: HttpRequest, extensions: dict[str, Any], fresh: bool) -> "_Reply":
        headers = {**_HEADERS, **request.headers}
        outgoing = self._client.build_request(
            request.method, request.url, headers=headers, content=request.body, extensions=extensions
        )
        if "cookie" not in request.headers:
            outgoing.headers.pop("cookie", None)  # The jar is shared, so its cookies would cross tenants.
        running, response = runtime.current(), None

        async def discard() -> None:
            if response is not None:
                await _quietly(response.aclose)
            await _quietly(free_lost_slots, self._client, outgoing)

        try:
            response = await self._client.send(outgoing, stream=True, follow_redirects=False)
        except BaseException:
            running.spawn(discard)
            raise
        return _Reply(response, lambda reusable: None if reusable else running.spawn(discard))

    async def aclose(self) -> None:
        """The client is the user's to close."""


class _Reply:
    def __init__(
        self, response: httpx.Response, release: Callable[[bool], None], closed: Callable[[], bool] = bool
    ) -> None:
        self._closed = closed
        self.status = response.status_code
        self.headers: Mapping[str, str] = dict(response.headers.items())
        self._chunks = response.aiter_bytes()
        self._release: Callable[[bool], None] | None = release
        self._ended = False
        self._runtime = runtime.current()

    async def read(self) -> bytes:
        failure: LlmError
        if "," in self.headers.get("content-encoding", ""):
            # httpx inflates a chunk whole, so stacked encodings could get far past the size limit.
            raise InvalidResponseError("the reply is compressed more than once", retryable=False)
        try:
            async for chunk in self._chunks:
                if chunk:
                    return chunk
        except Exception as error:
            failure = ClientClosedError() if self._closed() else connection_failure(error, connected=True)
        else:
            self._ended = True
            return b""
        raise failure

    def close(self) -> None:
        release, self._release = self._release, None
        if release is not None:
            release(self._ended)
            if not (self._ended or self._runtime.is_asyncio):
                self._runtime.spawn(functools.partial(_quietly, self._unwind))

    async def _unwind(self) -> None:
        """End httpx's nested generators, which do not close each other: trio warns about each one left."""
        with anyio.move_on_after(0):
            for _ in range(_BUFFERED_CHUNKS):
                await anext(self._chunks)
