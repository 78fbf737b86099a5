"""Choosing an engine, and keeping one for each event loop."""

import functools
import importlib
import os
from collections.abc import Collection
from typing import Any

from llmclient import runtime
from llmclient.core.http import Engine
from llmclient.core.policies import is_count
from llmclient.errors import ConfigurationError
from llmclient.transport.guard import Guard
from llmclient.transport.per_loop import PerLoop


class Engines(PerLoop[Engine]):
    """A client's engine for each event loop. Nothing is imported or opened until a loop asks for its own."""

    def __init__(self, name: str | None, http_client: Any, max_connections: int, guard: Guard | None) -> None:
        super().__init__(functools.partial(_make, name, http_client, max_connections, guard))
        self._name = name if http_client is None else "httpx"

    async def open(self, running: runtime.Runtime) -> Engine:
        """Return this loop's engine. Its library is imported in a thread, since that takes about 0.1 s."""
        module = f"llmclient.transport.{_choose(self._name, running)}_engine"
        await runtime.load_once(importlib.import_module, module)
        return await super().open(running)


def engines(name: str | None, http_client: Any, max_connections: int) -> Engines:
    """The engines for the operator's providers. Raises `ConfigurationError` for a choice that cannot work."""
    _check_name(name, "engine")
    if http_client is not None:
        if name == "aiohttp":
            raise ConfigurationError("http_client= is an httpx client, so it cannot go with engine='aiohttp'")
        if not (hasattr(http_client, "build_request") and hasattr(http_client, "aclose")):
            raise ConfigurationError("http_client must be an AsyncClient from httpx or httpx2")
    if not is_count(max_connections):
        raise ConfigurationError(f"max_connections must be 1 or more, not {max_connections!r}")
    return Engines(name, http_client, max_connections, None)


def guarded_engines(name: str | None, max_connections: int, allowed: Collection[str]) -> Engines:
    """Pools of their own, with no proxy and never the user's client, that reach only public addresses."""
    return Engines(name, None, max_connections, Guard(allowed))


def _check_name(name: str | None, source: str) -> None:
    if name not in (None, "aiohttp", "httpx"):
        raise ConfigurationError(f"{source} must be 'aiohttp' or 'httpx', not {name!r}")


def _choose(name: str | None, running: runtime.Runtime) -> str:
    if name == "aiohttp" and not running.is_asyncio:
        raise ConfigurationError("engine='aiohttp' needs asyncio; on trio, leave the engine unset")
    if name is None:
        name = os.environ.get("LLMCLIENT_ENGINE", "").strip().lower() or None
        _check_name(name, "LLMCLIENT_ENGINE")
    return (name or "aiohttp") if running.is_asyncio else "httpx"


def _make(
    name: str | None, http_client: Any, max_connections: int, guard: Guard | None, running: runtime.Runtime
) -> Engine:
    if http_client is not None:
        from llmclient.transport.httpx_engine import BorrowedHttpxEngine

        return BorrowedHttpxEngine(http_client)
    if _choose(name, running) == "httpx":
        from llmclient.transport.httpx_engine import HttpxEngine

        return HttpxEngine(max_connections, guard)
    from llmclient.transport.aiohttp_engine import AiohttpEngine

    return AiohttpEngine(max_connections, guard)
