"""Connecting, by aiohttp: names, both address families, a proxy's tunnel and the TLS handshake.

Its connector is less stable than its session, so `pyproject.toml` caps aiohttp's version.
"""

import asyncio
import base64
import contextlib
import functools
import math
import socket
from typing import Any, NamedTuple

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.helpers import is_ip_address
from yarl import URL

from llmclient.core.errors import ConfigurationError
from llmclient.core.runtime import current_asyncio
from llmclient.transport.blocking import BlockingConnection
from llmclient.transport.connection import Connection, LoopConnection
from llmclient.transport.environment import keep_alive, proxy_for
from llmclient.transport.guard import Guard
from llmclient.transport.tls import sessions_begun, tls_context
from llmclient.wire.http import BrokenHttp


class Route(NamedTuple):
    """All that is the same for every request to one URL."""

    origin: str
    target: str
    headers: dict[str, str]
    template: aiohttp.ClientRequest  # Tells the connector where to connect. It is never sent.
    timeout: aiohttp.ClientTimeout
    layers: int  # Of TLS: the server's, and a proxy's.


class Dialler:
    def __init__(self, guard: Guard | None) -> None:
        self._connector = aiohttp.TCPConnector(limit=0, resolver=_GuardedResolver(guard) if guard else None)
        route = functools.partial(_route, guard, asyncio.get_running_loop())
        self.route = functools.lru_cache(maxsize=1024)(route)

    async def dial(self, route: Route, blocking: bool) -> Connection:
        with sessions_begun() as sessions:
            lent = await self._connector.connect(route.template, [], route.timeout)
        protocol: Any = lent.protocol
        transport = protocol.transport
        if transport is None or transport.is_closing() or protocol.should_close:
            lent.close()
            raise BrokenHttp("the server closed it or spoke first")
        protocol.transport = None  # So that the connector forgets the connection without closing it.
        lent.close()
        keep_alive(transport)
        sessions = (
            sessions[-route.layers :] if route.layers else []
        )  # Any before were with addresses that failed.
        if blocking and len(sessions) < route.layers:  # The key must never go out in the clear.
            transport.abort()
            raise BrokenHttp("its TLS session cannot be taken over")
        return (BlockingConnection if blocking else LoopConnection)(
            transport, sessions, current_asyncio().timer
        )

    async def aclose(self) -> None:
        await self._connector.close()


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


def _route(guard: Guard | None, loop: asyncio.AbstractEventLoop, address: str, connect: float) -> Route:
    url = URL(address, encoded=True)
    proxy, login = _proxy(None if guard else proxy_for(url.scheme, f"{url.host_subcomponent}:{url.port}"))
    if guard and is_ip_address(host := url.raw_host or ""):  # aiohttp asks no resolver about these.
        guard.check(host, url.port or 0, host)
    layers = (url.scheme == "https") + (proxy is not None and proxy.scheme == "https")
    template = aiohttp.ClientRequest(
        "GET", url, loop=loop, proxy=proxy, proxy_headers=dict(login), ssl=tls_context() if layers else True
    )
    target, headers = url.raw_path_qs, {"host": template.headers["host"], "accept-encoding": "gzip"}
    if proxy is not None and url.scheme == "http":  # No tunnel: the proxy reads each request.
        target, headers = str(url), headers | login
    # Not `sock_connect`, which leaves out DNS and a proxy's tunnel, and starts anew for each address.
    timeout = aiohttp.ClientTimeout(connect=connect if connect < math.inf else None, ceil_threshold=math.inf)
    return Route(str(url.origin()), target, headers, template, timeout, layers)


def _proxy(address: str | None) -> tuple[URL | None, dict[str, str]]:
    """The proxy, and the header for its credentials, which aiohttp itself can write only in Latin-1."""
    if address is None:
        return None, {}
    with contextlib.suppress(ValueError):
        if (url := URL(address)).scheme in ("http", "https"):
            login = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            headers = {"proxy-authorization": f"Basic {login}"} if url.user or url.password else {}
            return url.with_user(None), headers
    raise ConfigurationError("the proxy variable must be an http:// or https:// URL for the aiohttp engine")
