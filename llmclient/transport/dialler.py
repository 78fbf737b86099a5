"""Connecting: aiohttp finds an address that answers, and then come a proxy's tunnel and TLS.

aiohttp's connector is less stable than its session, so `pyproject.toml` caps its version.
"""

import asyncio
import base64
import contextlib
import copy
import functools
import socket
import ssl
import weakref
from typing import Any

import aiohttp
import msgspec
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.helpers import is_ip_address
from yarl import URL

from llmclient.core.errors import ClientClosedError, ConfigurationError
from llmclient.core.runtime import Runtime, current_asyncio, within
from llmclient.transport.blocking import BlockingConnection
from llmclient.transport.connection import Connection, LoopConnection
from llmclient.transport.environment import keep_alive, proxy_for
from llmclient.transport.guard import Guard
from llmclient.transport.tls import tls_context
from llmclient.wire.http import BrokenHttp, request_head

_NO_TIMEOUT = aiohttp.ClientTimeout()


class Route(msgspec.Struct, frozen=True):
    """All that is the same for every request to one URL."""

    origin: str
    target: str
    headers: dict[str, str]
    template: aiohttp.ClientRequest  # Tells the connector where to connect. It is never sent.
    steps: list[bytes | tuple[ssl.SSLContext, str]]  # After that: a request for a tunnel, or TLS with a host.
    is_nested: bool  # TLS inside a proxy's TLS.


class Dialler:
    def __init__(self, guard: Guard | None) -> None:
        self._connector = aiohttp.TCPConnector(limit=0, resolver=_GuardedResolver(guard) if guard else None)
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._closed = False
        route = functools.partial(_route, guard, asyncio.get_running_loop())
        self.route = functools.lru_cache(maxsize=1024)(route)

    async def dial(self, route: Route, running: Runtime, deadline: float) -> Connection:
        connection = await within(running, deadline, self._connect(route, running.blocks), abort)
        try:
            for step in route.steps:
                if isinstance(step, bytes):
                    await connection.ask((step,), running, deadline)
                    if not 200 <= (status := connection.replies.status) < 300:
                        raise BrokenHttp(f"the proxy refused the tunnel with HTTP {status}")
                else:
                    await connection.secure(*step, running, deadline)
                    if connection.error is not None:
                        raise copy.copy(connection.error)
        except BaseException:
            connection.abort()
            raise
        return connection

    async def aclose(self) -> None:
        """End every connection that it has made."""
        self._closed = True
        for connection in list(self._connections):
            connection.interrupt(ClientClosedError())
        try:
            await asyncio.sleep(0)
        finally:
            await self._connector.close()

    async def _connect(self, route: Route, blocking: bool) -> Connection:
        lent = await self._connector.connect(route.template, [], _NO_TIMEOUT)
        protocol: Any = lent.protocol
        transport = protocol.transport
        if self._closed or transport is None or transport.is_closing() or protocol.should_close:
            lent.close()
            raise BrokenHttp("the server closed it or spoke first")
        protocol.transport = None  # So that the connector forgets the connection without closing it.
        lent.close()
        keep_alive(transport)
        connection = (BlockingConnection if blocking else LoopConnection)(transport, current_asyncio().timer)
        self._connections.add(connection)
        return connection


def abort(connection: Connection) -> None:
    connection.abort()


class _GuardedResolver(AbstractResolver):
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def resolve(self, host: str, port: int = 0, family: object = None) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host, host=address, port=port, family=kind, proto=0, flags=socket.AI_NUMERICHOST
            )
            for kind, address in await self._guard.resolve(host, port)
        ]

    async def close(self) -> None:
        """It holds nothing."""


def _route(guard: Guard | None, loop: asyncio.AbstractEventLoop, address: str) -> Route:
    url = URL(address, encoded=True)
    place = f"{url.host_subcomponent}:{url.port}"
    proxy, login = _proxy(None if guard else proxy_for(url.scheme, place))
    if guard and is_ip_address(host := url.raw_host or ""):  # aiohttp asks no resolver about these.
        guard.check(host, url.port or 0, host)
    target, headers = url.raw_path_qs, {"host": url.host_port_subcomponent or "", "accept-encoding": "gzip"}
    first = proxy or url
    steps: list[bytes | tuple[ssl.SSLContext, str]] = [_tls(first)] if first.scheme == "https" else []
    if proxy is not None and url.scheme == "https":
        steps += [request_head("CONNECT", place, {"host": place, **login}), _tls(url)]
    elif proxy is not None:  # No tunnel: the proxy reads each request.
        target, headers = str(url), headers | login
    template = aiohttp.ClientRequest("GET", first.with_scheme("http").with_port(first.port), loop=loop)
    is_nested = proxy is not None and proxy.scheme == url.scheme == "https"
    return Route(str(url.origin()), target, headers, template, steps, is_nested)


def _tls(url: URL) -> tuple[ssl.SSLContext, str]:
    return tls_context(), (url.raw_host or "").rstrip(".")  # No certificate has a name's last dot.


def _proxy(address: str | None) -> tuple[URL | None, dict[str, str]]:
    """The proxy, and the header for its credentials."""
    if address is None:
        return None, {}
    with contextlib.suppress(ValueError):
        if (url := URL(address)).scheme in ("http", "https"):
            login = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            headers = {"proxy-authorization": f"Basic {login}"} if url.user or url.password else {}
            return url.with_user(None), headers
    raise ConfigurationError("the proxy variable must be an http:// or https:// URL for the aiohttp engine")
