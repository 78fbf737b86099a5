"""The way to one Redis server or cluster, through redis-py."""

import asyncio
import contextlib
import hashlib
import random
from collections.abc import Collection
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import ConnectionPool, Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, ResponseError

from llmclient.core.errors import ConfigurationError
from llmclient.core.secrets import scrub
from llmclient.state.redis.messages import Batch, Reply

_PARTS = ("basics", "calendar", "queues", "health", "meters", "lives", "budgets", "main")
SCRIPT = "\n".join(
    (resources.files("llmclient.state.redis") / "lua" / f"{part}.lua").read_text("utf-8") for part in _PARTS
)
_LISTEN_SECONDS = 5
_STEPS = 8
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Reply).decode


class Address:
    """A checked URL, which shows only its host."""

    def __init__(self, url: str) -> None:
        self.url = url.lstrip("\ufeff").strip() if isinstance(url, str) else ""
        self.nodes: list[tuple[str, int]] = []  # A cluster's, so that it can be found when one has died.
        if (options := _options_in(self.url)) is None:
            raise ConfigurationError(
                "RedisState needs a URL such as redis://user:password@host:6379/0, rediss://host or "
                "unix:///path, with only redis-py's options in its query and its password percent-encoded"
            )
        self._secrets = [value for name, value in options.items() if "password" in name]
        if "socket_timeout=" in url:  # It would override ours, and cut short the wait for a wake-up.
            raise ConfigurationError("the Redis URL cannot set socket_timeout: pass timeout= to RedisState")
        self.place: str = options.get("path") or f"{options['host']}:{options.get('port', 6379)}"

    def describe(self, error: Exception) -> str:
        return scrub(f"{type(error).__name__}: {error}".removesuffix(": "), self._secrets)


def _options_in(url: str) -> dict[str, Any] | None:
    """None for a bad URL. The parser's own error could quote the password."""
    with contextlib.suppress(ValueError, TypeError):
        parts, pool = urlsplit(url), ConnectionPool.from_url(url)
        pool.make_connection()  # type: ignore[no-untyped-call]  # It checks the options, and opens nothing.
        # After a bare / ? or # in a password, its start would be taken for the host or the port.
        if (
            parts.path
            if parts.scheme == "unix"
            else parts.hostname and url.count("@") == parts.netloc.count("@")
        ):
            return {name: value for name, value in pool.connection_kwargs.items() if value}
    return None


class _Patience:
    """A timeout counted in steps, so that a loop which was blocked for a while does not blame Redis.

    It is no generator, since it is also needed while a loop closes those.
    """

    def __init__(self, seconds: float) -> None:
        self._step = seconds / _STEPS
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._count(_STEPS)

    async def __aexit__(self, *exception: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*exception)

    def _count(self, left: int) -> None:
        if left:
            self._timer = asyncio.get_running_loop().call_later(self._step, self._count, left - 1)
        else:
            self._timeout.reschedule(0)


class Connection:
    """It belongs to one loop, and connects when it is first used after being made or closed."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._digest = hashlib.sha1(SCRIPT.encode(), usedforsecurity=False).hexdigest()
        self._client: Any = None

    async def run(self, keys: Collection[str], batch: Batch) -> Reply:
        if self._client is None:
            await self._connect()
        arguments = (len(keys), *keys, _encode(batch))
        async with _Patience(self._timeout):
            try:
                return _decode(await self._client.execute_command("EVALSHA", self._digest, *arguments))
            except NoScriptError:
                return _decode(await self._client.execute_command("EVAL", SCRIPT, *arguments))

    async def listen(self, bell: str) -> str | None:
        """The next queue in which this worker's turn has come, if one does soon."""
        async with _Patience(_LISTEN_SECONDS + self._timeout):
            rung = await self._client.blpop([bell], _LISTEN_SECONDS)
        return rung[1] if rung else None

    async def aclose(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with contextlib.suppress(Exception):
                async with _Patience(self._timeout):
                    await client.aclose()

    async def _connect(self) -> None:
        address = self._address
        # Timeouts and retries are ours: a command that redis-py sent again could take twice.
        options: dict[str, Any] = {
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": None,
            "socket_connect_timeout": None,
            "decode_responses": True,
            "protocol": 2,
        }
        if not address.url.startswith("unix"):
            options["socket_keepalive"] = True
        if not address.nodes:
            self._client = Redis.from_url(address.url, **options)
            try:
                async with _Patience(self._timeout):
                    await self._client.execute_command("CLUSTER", "SLOTS")
            except ResponseError:  # It is not a cluster.
                return
            await self.aclose()
        # In any order, so that a node which hangs is not asked first every time.
        nodes = [ClusterNode(*node) for node in random.sample(address.nodes, len(address.nodes))]
        self._client = RedisCluster.from_url(
            address.url, startup_nodes=nodes, require_full_coverage=False, **options
        )
        async with _Patience(self._timeout):
            await self._client.initialize()
        address.nodes = [(node.host, node.port) for node in self._client.get_nodes()]
