"""The httpx engines: on transports of our own, or on the user's client.

httpcore loses a slot of its pool for good if a request is cancelled between two of its steps, or by asyncio's
own cancellation while it cleans up. So no caller's cancellation ever reaches it. Each request runs in a task
of its own, which hands the reply over a chunk at a time. When the caller leaves, that task is cancelled
through an anyio scope, at a moment that httpcore's trace events show to be safe.
"""

import contextlib
import functools
import math
import ssl
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import anyio
import httpcore  # noqa: F401  httpx imports it for its first transport, which would stall the loop.
import httpx

from llmclient.core.http import HttpRequest
from llmclient.errors import (
    ClientClosedError,
    ConfigurationError,
    InvalidResponseError,
    LlmError,
    ProviderTimeoutError,
)
from llmclient.transport.environment import IDLE_SECONDS, keep_alive, proxy_for, tls_context
from llmclient.transport.failures import connect_timeout, connection_failure
from llmclient.transport.guard import Guard, Resolver, may_reach_tenant
from llmclient.transport.limits import READ_SIZE, ConnectionLimit, max_reply_size, reply_too_large

# httpx inflates a chunk whole. gzip grows a thousandfold at most, but brotli and zstd have no such bound.
_HEADERS = {"accept-encoding": "gzip"}
_UNBOUNDED_ENCODINGS = ("br", "zstd")
_COMPRESSED_PIECE = 1024
_UNUSED_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or httpx would make one for each plain connection.
# The steps in which httpcore waits for the network, and from which it cleans up after a cancellation.
_SAFE_STEPS = ("connect_tcp", "start_tls", "send_request", "receive_response")
_UNSAFE_SECONDS = 1.0  # How long to wait for such a step. A mock or an ASGI app never reports one.

_Transfer: TypeAlias = Callable[["_Reply"], Awaitable[None]]


class HttpxEngine:
    """The connections of one event loop. With a guard, it uses no proxy and reaches only what that allows.

    Each connection has a transport of its own. httpcore's pool takes time that grows with the square of its
    size for every request, and would share a connection between two host names that have one address.
    """

    def __init__(self, max_connections: int, guard: Guard | None) -> None:
        self._max_connections = max_connections
        self._guard = guard
        self._resolver = Resolver(guard)
        self._limits: weakref.WeakValueDictionary[str, ConnectionLimit] = weakref.WeakValueDictionary()
        self._idle: dict[str, deque[tuple[httpx.AsyncHTTPTransport, float]]] = {}  # The newest is last.
        self._replies: weakref.WeakSet[_Reply] = weakref.WeakSet()
        self._swept_at = anyio.current_time()
        self._closed = False

    async def send(self, request: HttpRequest) -> "_Reply":
        if self._closed:
            raise ClientClosedError
        reply = _Reply(request, self._guard, own_sockets=True)
        self._replies.add(reply)
        return await reply.start(functools.partial(self._transfer, request))

    async def aclose(self) -> None:
        self._closed = True
        replies = list(self._replies)
        for reply in replies:
            reply.abort(ClientClosedError())
        with anyio.CancelScope(shield=True):
            await self._close_idle(math.inf)
            for reply in replies:
                await reply.ended.wait()

    async def _transfer(self, request: HttpRequest, reply: "_Reply") -> None:
        url, headers, extensions = httpx.URL(request.url), _HEADERS | request.headers, reply.extensions()
        origin = f"{url.scheme}://{url.netloc.decode()}"
        limit = self._limits.setdefault(origin, ConnectionLimit(self._max_connections))
        await limit.acquire(request)
        transport, is_reusable = None, False
        try:
            if self._guard is not None:
                headers.setdefault("host", url.netloc.decode())
                extensions["sni_hostname"] = url.raw_host.decode()
                url = url.copy_with(host=await self._checked_address(url, request.connect_timeout))
            await self._sweep()
            idle = self._idle.get(origin)
            transport = idle.pop()[0] if idle else await self._new_transport(url)
            response = await transport.handle_async_request(
                httpx.Request(
                    request.method, url, headers=headers, content=request.body, extensions=extensions
                )
            )
            if "content-encoding" in response.headers and isinstance(response.stream, httpx.AsyncByteStream):
                response.stream = _InSmallPieces(response.stream)
            await reply.relay(response)
            is_reusable = not (self._closed or _holds_stray_bytes(transport))
        finally:
            limit.release()
            if transport is not None and is_reusable:
                self._idle.setdefault(origin, deque()).append((transport, anyio.current_time()))
            elif transport is not None:
                await _close_quietly(transport)

    async def _checked_address(self, url: httpx.URL, timeout: float) -> str:
        with anyio.move_on_after(timeout):
            addresses = await self._resolver.resolve(url.raw_host.decode(), _port(url))
            # httpcore is given one address, and more machines can reach those of IPv4.
            return min(addresses, key=lambda found: found[0])[1]
        raise connect_timeout(timeout)

    async def _new_transport(self, url: httpx.URL) -> httpx.AsyncHTTPTransport:
        verify = await tls_context() if url.scheme == "https" else _UNUSED_TLS
        proxy = None if self._guard else proxy_for(url.scheme, f"{url.host}:{_port(url)}")
        limits = httpx.Limits(max_connections=1, keepalive_expiry=IDLE_SECONDS)
        with contextlib.suppress(ValueError, ImportError, httpx.InvalidURL):
            return httpx.AsyncHTTPTransport(verify=verify, proxy=proxy, limits=limits)
        raise ConfigurationError(
            "the proxy variable must be an http(s):// URL, or socks5:// with httpx[socks]"
        )

    async def _sweep(self) -> None:
        """httpcore closes an expired connection only at its next use, which may never come."""
        if (now := anyio.current_time()) - self._swept_at > IDLE_SECONDS:
            self._swept_at = now
            await self._close_idle(now - IDLE_SECONDS)

    async def _close_idle(self, before: float) -> None:
        for idle in list(self._idle.values()):
            while idle and idle[0][1] < before:
                await _close_quietly(idle.popleft()[0])
        self._idle = {origin: idle for origin, idle in self._idle.items() if idle}


class BorrowedHttpxEngine:
    """Sends through the user's httpx or httpx2 client, and never closes it."""

    def __init__(self, client: Any) -> None:
        self._client = client

    async def send(self, request: HttpRequest) -> "_Reply":
        if self._client.is_closed:
            raise ConfigurationError("http_client is closed")
        reply = _Reply(request, None, own_sockets=False)
        return await reply.start(functools.partial(self._transfer, request))

    async def aclose(self) -> None:
        """The client is the user's to close."""

    async def _transfer(self, request: HttpRequest, reply: "_Reply") -> None:
        outgoing = self._client.build_request(
            request.method,
            request.url,
            headers=_HEADERS | request.headers,
            content=request.body,
            extensions=reply.extensions(),
        )
        if "cookie" not in request.headers:
            outgoing.headers.pop("cookie", None)  # The jar is shared, so its cookies would cross tenants.
        await reply.relay(await self._client.send(outgoing, stream=True, follow_redirects=False))


class _Reply:
    """One request's task and its reader. `start`, `read` and `close` are the reader's side."""

    status = 0  # Until the headers have come.

    def __init__(self, request: HttpRequest, guard: Guard | None, own_sockets: bool) -> None:
        self.headers: Mapping[str, str] = {}
        self.ended = anyio.Event()  # The task is over, and its connection is closed or idle.
        self._request = request
        self._is_for_tenant, self._own_sockets = guard is not None, own_sockets
        self._room = max_reply_size(guard)
        connect = request.connect_timeout if request.connect_timeout < math.inf else None
        self._timeouts = {"connect": connect, "read": None, "write": None, "pool": None}
        self._scope = anyio.CancelScope()
        self._is_safe_to_cancel = own_sockets  # A transport of our own is thrown away with its pool.
        self._unused_socket: Any = None
        self._chunks: deque[bytes] = deque()
        self._failure: LlmError | None = None
        self._is_aborted = False
        self._arrived, self._taken = anyio.Event(), anyio.Event()

    async def start(self, transfer: _Transfer) -> "_Reply":
        """Start the task, and return once the headers have come."""
        self._request.runtime.start_task(functools.partial(self._run, transfer), self._on_done)
        try:
            while not self.status:
                await self._wait()
        except BaseException:
            self.close()
            raise
        return self

    async def read(self) -> bytes:
        while not self._chunks:
            if self.ended.is_set() and self._failure is None:
                return b""
            await self._wait()
        self._taken.set()
        return self._chunks.popleft()

    def close(self) -> None:
        self.abort(connection_failure(ConnectionAbortedError(), connected=True))

    def abort(self, failure: LlmError) -> None:
        """Stop the task, and have the reader raise `failure`."""
        if self._is_aborted or self.ended.is_set():
            return
        self._is_aborted, self._failure = True, failure
        self._arrived.set()
        self._taken.set()
        if self._is_safe_to_cancel:
            self._scope.cancel()
        else:
            self._scope.deadline = self._request.runtime.now() + _UNSAFE_SECONDS

    def extensions(self) -> dict[str, Any]:
        return {"timeout": self._timeouts, "trace": self._trace}

    async def relay(self, response: httpx.Response) -> None:
        """Hand a response to the reader, and close it."""
        try:
            self._reach_safe_step()
            encoding = response.headers.get("content-encoding", "").strip().lower()
            if "," in encoding or encoding in _UNBOUNDED_ENCODINGS:
                message = "the reply is compressed more than once, or in a way that was not asked for"
                raise InvalidResponseError(message, retryable=False)
            self.status, self.headers = response.status_code, dict(response.headers.items())
            self._arrived.set()
            async for chunk in response.aiter_bytes():
                for start in range(0, len(chunk), READ_SIZE):
                    await self._hand_to_reader(chunk[start : start + READ_SIZE])
        finally:
            await _close_quietly(response)

    async def _hand_to_reader(self, chunk: bytes) -> None:
        """This never raises. httpx's nested generators end cleanly only by an error from the innermost."""
        self._room -= len(chunk)
        if self._room < 0:
            self.abort(reply_too_large())
        if not self._is_aborted:
            self._chunks.append(chunk)
            self._arrived.set()
            self._taken = anyio.Event()
            with anyio.CancelScope(shield=True):
                await self._taken.wait()

    async def _wait(self) -> None:
        if self._failure is not None:
            raise self._failure
        self._arrived = anyio.Event()
        await self._arrived.wait()

    async def _run(self, transfer: _Transfer) -> None:
        try:
            with self._scope:
                await transfer(self)
        except Exception as error:
            self._failure = self._failure or self._explain(error)
        except BaseException:
            self._failure = self._failure or ClientClosedError()  # The loop is shutting down.
            raise
        finally:
            if self._unused_socket is not None:  # httpcore leaves it open if a TLS handshake is cancelled.
                await _close_quietly(self._unused_socket)

    def _on_done(self) -> None:
        if not self.status:
            self._failure = self._failure or ClientClosedError()  # It was cancelled before it began.
        self.ended.set()
        self._arrived.set()

    def _explain(self, error: Exception) -> LlmError:
        if isinstance(error, ConfigurationError | ProviderTimeoutError | InvalidResponseError):
            return error
        name = type(error).__name__  # httpx and httpx2 each have their own classes.
        if name == "ConnectTimeout" or (name == "ReadTimeout" and self._timeouts["read"]):
            return connect_timeout(self._request.connect_timeout)
        return connection_failure(error, self._request.connected or bool(self.status))

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        """httpcore calls this before and after each of its steps."""
        step, _, stage = event.partition(".")[2].rpartition(".")
        if stage == "started" and step.startswith(_SAFE_STEPS):
            self._reach_safe_step()
        else:
            self._is_safe_to_cancel = self._own_sockets or bool(self.status)
        if (step, stage) == ("connect_tcp", "complete"):
            self._unused_socket = info["return_value"]
            if self._own_sockets:  # httpcore forgets `socket_options` when there is a proxy.
                keep_alive(self._unused_socket.get_extra_info("socket"))
        elif (step, stage) == ("send_request_headers", "started"):
            self._before_headers(info["request"])
        elif step.startswith("receive_response") and stage != "started":
            info.clear()  # httpcore logs this next, and a reply's headers may echo the key.

    def _reach_safe_step(self) -> None:
        self._is_safe_to_cancel = True
        if self._is_aborted:
            self._scope.cancel()

    def _before_headers(self, outgoing: Any) -> None:
        if outgoing.method == b"CONNECT":  # The wait for a proxy's tunnel is part of connecting.
            self._timeouts["read"] = self._timeouts["connect"]
            return
        self._timeouts["read"] = self._unused_socket = None
        self._request.connected = True
        if self._is_for_tenant:
            request = self._request
            outgoing.headers = [
                (name, value) for name, value in outgoing.headers if may_reach_tenant(name.decode(), request)
            ]


class _InSmallPieces(httpx.AsyncByteStream):
    """A compressed body, cut so that no piece inflates to more than about a megabyte."""

    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            for start in range(0, len(chunk), _COMPRESSED_PIECE):
                yield chunk[start : start + _COMPRESSED_PIECE]

    async def aclose(self) -> None:
        await self._stream.aclose()


def _holds_stray_bytes(transport: httpx.AsyncHTTPTransport) -> bool:
    """Whether more than the reply was read. httpcore would give that to the next request as its reply.

    No public interface shows this, so it reads httpcore's parser. It changes nothing, and a test fails if a
    release moves these attributes.
    """
    for connection in getattr(getattr(transport, "_pool", None), "connections", ()):
        while connection is not None:  # A proxy's connection wraps another.
            if (state := getattr(connection, "_h11_state", None)) is not None and state.trailing_data[0]:
                return True
            connection = getattr(connection, "_connection", None)
    return False


async def _close_quietly(resource: Any) -> None:
    with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
        await resource.aclose()


def _port(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)
