"""Choosing an engine, and keeping one for each event loop."""

import functools
import os
from collections.abc import Collection
from typing import Any

from llmclient.core import runtime
from llmclient.core.errors import ConfigurationError
from llmclient.core.policies import is_count
from llmclient.transport.guard import Guard
from llmclient.transport.per_loop import PerLoop
from llmclient.transport.timed import Timed, TimedEngine


def engines(name: str | None, http_client: Any, max_connections: int) -> PerLoop[TimedEngine]:
    """Check the choice now. Nothing is imported or opened until a loop asks for its engine."""
    _check_name(name, "engine")
    if http_client is not None:
        if name == "aiohttp":
            raise ConfigurationError("http_client= is an httpx client, so it cannot go with engine='aiohttp'")
        if not (hasattr(http_client, "build_request") and hasattr(http_client, "aclose")):
            raise ConfigurationError("http_client must be an AsyncClient from httpx or httpx2")
    if not is_count(max_connections):
        raise ConfigurationError(f"max_connections must be 1 or more, not {max_connections!r}")
    return PerLoop(functools.partial(_make, name, http_client, max_connections, None))


def guarded_engines(name: str | None, max_connections: int, allowed: Collection[str]) -> PerLoop[TimedEngine]:
    """Pools of their own, with no proxy and never the user's client, that reach only public addresses."""
    return PerLoop(functools.partial(_make, name, None, max_connections, Guard(allowed)))


def _check_name(name: str | None, source: str) -> None:
    if name not in (None, "aiohttp", "httpx"):
        raise ConfigurationError(f"{source} must be 'aiohttp' or 'httpx', not {name!r}")


def _make(
    name: str | None, http_client: Any, max_connections: int, guard: Guard | None, running: runtime.Runtime
) -> TimedEngine:
    if http_client is not None:
        from llmclient.transport.httpx_engine import BorrowedHttpxEngine

        return Timed(BorrowedHttpxEngine(http_client))
    if name == "aiohttp" and not running.is_asyncio:
        raise ConfigurationError("engine='aiohttp' needs asyncio; on trio, leave the engine unset")
    if name is None:
        name = os.environ.get("LLMCLIENT_ENGINE", "").strip().lower() or None
        _check_name(name, "LLMCLIENT_ENGINE")
    if name == "httpx" or not running.is_asyncio:
        from llmclient.transport.httpx_engine import HttpxEngine

        return Timed(HttpxEngine(running, max_connections, guard))
    from llmclient.transport.aiohttp_engine import AiohttpEngine

    return AiohttpEngine(running, max_connections, guard)
