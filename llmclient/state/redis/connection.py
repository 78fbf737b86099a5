"""The I/O between a worker and one Redis server or cluster, through redis-py.

Each event loop has a `Link`, which sends one batch at a time over its own `Connection`. Requests that arrive
meanwhile go together in the next batch. The sender is a task of its own, so a caller's cancellation never
cuts a batch short. While calls wait for room, a second task blocks on the worker's wakeup key. A timer
renews leases, retries in an outage, and makes waiting calls ask again.
"""

import asyncio
import contextlib
import contextvars
import itertools
import random
import time
from collections.abc import Collection, Coroutine
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import ConnectionPool, Redis, RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ResponseError

from llmclient.core.secrets import scrub
from llmclient.errors import ConfigurationError
from llmclient.state.redis.protocol import DAY, Acquire, Batch, Decision, Reply, calendar
from llmclient.state.redis.worker import BATCH_SIZE, Worker

_PARTS = ("prelude", "queues", "health", "limits", "budgets", "main")
SCRIPT = "\n".join(
    (resources.files("llmclient.state.redis") / "lua" / f"{part}.lua").read_text("utf-8") for part in _PARTS
)
_TICK = 1.0  # Seconds between tries in an outage, and between the requests of a call that nothing wakes.
_LISTEN_SECONDS = 5
_STEPS = 8
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Reply | int).decode


class Address:
    """A checked URL, which shows only its host, and what all loops have learnt about its server."""

    def __init__(self, url: str, owner: str = "RedisState") -> None:
        self.url = url.lstrip("\ufeff").strip() if isinstance(url, str) else ""
        self.nodes: list[tuple[str, int]] = []  # A cluster is found through these if one node has died.
        self.clock_offset = 0.0  # The server's clock is this many seconds ahead of ours.
        if (options := _options_in(self.url)) is None:
            raise ConfigurationError(
                f"{owner} needs a URL such as redis://user:password@host:6379/0, rediss://host or "
                "unix:///path, with only redis-py's options in its query and its password percent-encoded"
            )
        self._secrets = [value for name, value in options.items() if "password" in name]
        if "socket_timeout=" in url:  # It would override ours, and cut short the wait for a wake-up.
            raise ConfigurationError("the Redis URL cannot set socket_timeout: pass timeout= to RedisState")
        self.place: str = options.get("path") or f"{options['host']}:{options.get('port', 6379)}"

    def describe(self, error: Exception) -> str:
        return scrub(f"{type(error).__name__}: {error}".removesuffix(": "), self._secrets)


def _options_in(url: str) -> dict[str, Any] | None:
    """Returns None for a bad URL, because the parser's own error could quote the password."""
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


class _SteppedTimeout:
    """A timeout that is counted in steps, so that time in which the loop was blocked counts as one step.

    A plain `asyncio.timeout` would fire as such a loop resumes, even if the reply had arrived, and start an
    outage. This is a class because it is also used while a loop shuts down its async generators.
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
    """One loop's redis-py client. It connects when it is first used, and again after it is closed."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._client: Any = None
        self._script: Any = None

    async def run(self, keys: Collection[str], batch: Batch) -> Reply:
        """Run the script on a batch. Raises `TimeoutError`, or whatever redis-py raises."""
        if self._script is None:
            await self._connect()
            self._script = self._client.register_script(SCRIPT.encode())
        for _ in range(2):
            today = int((time.time() + self._address.clock_offset) // DAY)
            async with _SteppedTimeout(self._timeout):
                reply: Reply | int = _decode(
                    await self._script(list(keys), [_encode(batch), calendar(today)])
                )
            if isinstance(reply, Reply):
                return reply
            # The server's time was outside our calendar, so the script did nothing but return that time.
            self._address.clock_offset = reply / 1000 - time.time()
        raise ResponseError("the server's clock keeps jumping by more than a day")

    async def listen(self, wakeup_key: str) -> str | None:
        """The next queue in which this worker's turn has come, or None if none does in a few seconds."""
        async with _SteppedTimeout(_LISTEN_SECONDS + self._timeout):
            popped = await self._client.blpop([wakeup_key], _LISTEN_SECONDS)
        return popped[1] if popped else None

    async def aclose(self) -> None:
        client, self._client, self._script = self._client, None, None
        if client is not None:
            with contextlib.suppress(Exception):
                async with _SteppedTimeout(self._timeout):
                    await client.aclose()

    async def _connect(self) -> None:
        address = self._address
        # Timeouts and retries are ours: a command that redis-py sent again could reserve twice.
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
                async with _SteppedTimeout(self._timeout):
                    await self._client.execute_command("CLUSTER", "SLOTS")
            except ResponseError:  # It is not a cluster.
                return
            await self.aclose()
        # The order is random, so that a node which hangs is not asked first every time.
        nodes = [ClusterNode(*node) for node in random.sample(address.nodes, len(address.nodes))]
        self._client = RedisCluster.from_url(
            address.url, startup_nodes=nodes, require_full_coverage=False, **options
        )
        async with _SteppedTimeout(self._timeout):
            await self._client.initialize()
        address.nodes = [(node.host, node.port) for node in self._client.get_nodes()]


class Link:
    """One loop's traffic with Redis. It has a task or a timer only while there is something to do."""

    def __init__(self, worker: Worker, address: Address, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.ended = False
        self._worker = worker
        self._address = address
        self._connection = Connection(address, timeout)
        self._acquires: dict[asyncio.Future[Decision | None], Acquire] = {}
        self._closers: list[asyncio.Future[None]] = []
        self._sender: asyncio.Task[None] | None = None
        self._listener: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._in_use = False
        self._next_exchange: asyncio.Future[None] | None = None  # Done when it has ended.

    async def acquire(self, acquire: Acquire) -> Decision | None:
        """Send a request with the next batch, and return its decision, or None if Redis is away."""
        future: asyncio.Future[Decision | None] = self.loop.create_future()
        self._acquires[future] = acquire
        self._in_use = True
        self.send()
        try:
            return await future
        except asyncio.CancelledError:
            # The permit may have come just before the cancellation.
            decision = future.result() if future.done() and not future.cancelled() else None
            if decision is not None and decision.reason is None:
                self._worker.release_unused(acquire.lease)
                self.send()
            raise

    def send(self) -> None:
        """Start the sender, unless it is running."""
        if not self.ended and (self._sender is None or self._sender.done()):
            self._sender = self._start(self._send_all())
            self._set_timer()

    def keep_trying(self) -> None:
        """Have the timer try Redis again during an outage."""
        self._in_use = True
        self._set_timer()

    async def flush(self) -> None:
        """Wait until the sender has nothing left, or has sent a batch that it made after this call."""
        if self._sender is not None and not self._sender.done():
            self._next_exchange = self._next_exchange or self.loop.create_future()
            await asyncio.wait([self._sender, self._next_exchange], return_when=asyncio.FIRST_COMPLETED)

    async def disconnect(self) -> None:
        """Send what is owed, and close. Attempts that are still open will connect again."""
        self._in_use = False
        self._closers.append(closed := self.loop.create_future())
        self.send()
        await closed

    async def aclose(self) -> None:
        """Disconnect for good, as the loop ends."""
        try:
            await asyncio.sleep(0)  # This lets the streams that the loop is also closing settle first.
            await self.disconnect()
            while self._sender is not None and not self._sender.done():
                await self.disconnect()
        finally:
            self.ended = True
            if self._timer is not None:
                self._timer.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # The task serves every caller, so it must not inherit one caller's context variables.
        return self.loop.create_task(work, context=contextvars.Context())

    def _set_timer(self) -> None:
        if self._timer is None and not self.ended:
            delay = min(_TICK, self._worker.lease_seconds / 4)
            self._timer = self.loop.call_later(delay, self._tick, context=contextvars.Context())

    def _tick(self) -> None:
        worker, self._timer = self._worker, None
        worker.renew_if_due()
        worker.wake()  # Nobody announces the end of a dead worker's lease.
        if self._acquires or self._closers or worker.owes or (worker.away and self._in_use):
            self.send()
            self._set_timer()
        elif worker.is_busy:
            self._set_timer()

    async def _send_all(self) -> None:
        worker = self._worker
        if worker.away and not self._closers:
            await self._exchange()
        while self._closers or self._acquires or (worker.owes and not worker.away):
            if not self._closers:
                ended, self._next_exchange = self._next_exchange, None
                await self._exchange()
                if ended is not None:
                    ended.set_result(None)
                continue
            closers = list(self._closers)
            if worker.should_flush():
                await self._exchange()
                while worker.owes and not worker.away and not self._in_use:
                    await self._exchange()
            await self._drop_connection()
            del self._closers[: len(closers)]
            for closed in closers:
                if not closed.done():
                    closed.set_result(None)

    async def _exchange(self) -> None:
        for second_try in (False, True):
            try:
                return await self._send_batch()
            except Exception as error:
                problem = self._address.describe(error)
                # A broken connection may only be stale, so it gets a second try. A timeout does not.
                given_up = second_try or self._worker.away or isinstance(error, TimeoutError)
            if given_up:
                self._worker.fail(problem)
                acquires, self._acquires = self._acquires, {}
                for future in acquires:
                    if not future.done():
                        future.set_result(None)
            await self._drop_connection()
            if given_up:
                return

    async def _send_batch(self) -> None:
        worker, acquires = self._worker, self._acquires
        futures = []
        for future in list(itertools.islice(acquires, BATCH_SIZE)):
            if future.cancelled():
                del acquires[future]
            else:
                futures.append(future)
        keys, batch = worker.batch([acquires[future] for future in futures])
        try:
            reply = await self._connection.run(keys, batch)
        except BaseException:
            worker.abandon(batch)
            raise
        worker.confirm(batch, reply)
        for future, acquire in zip(futures, batch.acquires, strict=False):
            if (decision := reply.decisions.get(acquire.lease.id)) is None:
                continue  # Another loop began a new epoch meanwhile, so it is asked again.
            del acquires[future]
            if not future.cancelled():
                future.set_result(decision)
            elif decision.reason is None:
                worker.release_unused(acquire.lease)
        if worker.waitlist and (self._listener is None or self._listener.done()):
            self._listener = self._start(self._listen())

    async def _listen(self) -> None:
        worker = self._worker
        with contextlib.suppress(Exception):  # The next batch finds the fault, or starts this again.
            while worker.waitlist:
                if (queue := await self._connection.listen(worker.names.wakeup_key(worker.id))) is not None:
                    worker.wake(queue)
                    if worker.owes:
                        self.send()

    async def _drop_connection(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None and listener.cancel():
            await asyncio.wait([listener])
        await self._connection.aclose()
