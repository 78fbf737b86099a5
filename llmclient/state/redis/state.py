"""`RedisState`: the state's interface, over a worker and a link for each loop."""

import contextlib
import os
import threading
import weakref
from typing import Any

from llmclient import runtime
from llmclient.core.pickling import as_arguments
from llmclient.errors import ConfigurationError
from llmclient.state.interface import (
    HOLD_SECONDS,
    UNCHECKED,
    Account,
    AttemptResult,
    AttemptScope,
    Charge,
    Denial,
    HealthStatus,
    Permit,
    Quote,
    TenantBudget,
    check_seconds,
)
from llmclient.state.redis.connection import Address, Link
from llmclient.state.redis.protocol import Acquire, Decision, Hold, Names, bounded, bounded_charge
from llmclient.state.redis.worker import Worker
from llmclient.state.waiting import WaitQueues
from llmclient.transport.per_loop import PerLoop


class RedisState:
    """Health, limits and budgets that every process with the same server and prefix shares.

    Making one does no I/O. While Redis is away, health and limits are local and budgeted calls are refused.

    Args:
        url: `redis://`, `rediss://` or `unix://`, of a server or of any node of a cluster.
        prefix: Starts every key, and keeps apart deployments that must not share.
        timeout: Seconds of silence after which Redis counts as away.
        lease: Seconds after which a dead worker's slots come free. A live worker renews its own.
    """

    def __init__(self, url: str, *, prefix: str = "llmclient", timeout: float = 1, lease: float = 30) -> None:
        self._address = Address(url)
        if not (isinstance(prefix, str) and prefix and prefix.isprintable()) or {"{", "}"} & set(prefix):
            raise ConfigurationError(f"RedisState's prefix must be some text with no braces, not {prefix!r}")
        check_seconds("RedisState", timeout=timeout, lease=lease)
        self._prefix, self._timeout, self._lease = prefix, timeout, lease
        self.lines = WaitQueues(remote=True)
        self._lock = threading.RLock()
        self._begin()

    def __reduce__(self) -> tuple[Any, ...]:
        return as_arguments(
            self, self._address.url, prefix=self._prefix, timeout=self._timeout, lease=self._lease
        )

    def __repr__(self) -> str:
        return f"RedisState({self._address.place!r}, prefix={self._prefix!r})"

    async def take(
        self, scope: AttemptScope, tokens: int, quote: Quote | None, last_resort: bool
    ) -> Permit | Denial:
        running = runtime.current()
        link = self._links.peek(running) or await self._open(running)
        worker = self._worker
        if denial := worker.check_health(scope, last_resort):
            return denial
        lease = worker.names.lease(worker.new_id(), worker.clock(), scope, tokens)
        acquire = Acquire(lease, quote and bounded(quote), last_resort, worker.waitlist.is_waiting(scope))
        if acquire.waiting:
            worker.waitlist.add(scope, lease.queues())
        if not worker.is_known_away and (decision := await link.acquire(acquire)) is not None:
            return worker.accept(scope, acquire, decision)
        link.keep_trying()
        if scope.tenant_budget is not None:
            return UNCHECKED
        return worker.take_locally(scope, acquire.lease, last_resort)

    def settle(self, permit: Permit, result: AttemptResult) -> None:
        self._worker.settle(permit, result)
        self._send()

    def pause(self, scope: AttemptScope, seconds: float) -> None:
        self._worker.pause(scope, seconds)
        self._send()

    def standing(self, scope: AttemptScope) -> HealthStatus:
        """The health that this process last saw."""
        return self._worker.standing(scope)

    async def account(self, budget: TenantBudget) -> Account | None:
        if (decision := await self._ask_account(budget)) is None:
            return None
        assert decision.ends is not None
        totals = [int(total) for total in decision.totals]
        return Account(decision.ends / 1000, Charge(*totals[:2]), Charge(*totals[2:4]), Charge(*totals[4:]))

    async def hold(self, budget: TenantBudget, name: str, amount: Charge) -> float | Denial:
        hold = Hold(name, lasts=HOLD_SECONDS * 1000)
        decision = await self._ask_account(budget, hold, Quote.exactly(bounded_charge(amount)))
        if decision is None:
            return UNCHECKED
        if decision.reason is not None:
            return Denial(decision.reason, decision.wait and decision.wait / 1000)
        assert decision.ends is not None
        return decision.ends / 1000

    async def release(self, budget: TenantBudget, name: str, ends: float, charge: Charge) -> bool:
        hold = Hold(name, bounded_charge(charge), round(ends * 1000))
        return await self._ask_account(budget, hold) is not None

    async def flush(self) -> None:
        if not self._worker.away and (link := self._links.peek(runtime.current())) is not None:
            await link.flush()

    async def aclose(self) -> None:
        """Send what is owed, and close this loop's connections. Later calls open new ones."""
        running = runtime.current()
        if running.is_asyncio and (self._worker.owes or self._links.peek(running)):
            await (self._links.peek(running) or await self._open(running)).disconnect()

    async def _ask_account(
        self, budget: TenantBudget, hold: Hold | None = None, quote: Quote | None = None
    ) -> Decision | None:
        running = runtime.current()
        link = self._links.peek(running) or await self._open(running)
        worker, scope = self._worker, AttemptScope("", "", "", None, (), "", budget.tenant, budget)
        # It travels as a request does, so it sees this worker's settlements and any restored spending.
        lease = worker.names.lease(worker.new_id(), worker.clock(), scope, 0)
        request = Acquire(lease, quote, read_only=hold is None, hold=hold)
        if worker.is_known_away or (decision := await link.acquire(request)) is None:
            link.keep_trying()
            return None
        return decision

    def _begin(self) -> None:
        address, timeout = self._address, self._timeout
        self._worker = worker = Worker(Names(self._prefix), self.lines, address.place, self._lease, timeout)
        self._links = PerLoop(lambda _: Link(worker, address, timeout))
        self._opened: weakref.WeakSet[Link] = weakref.WeakSet()

    async def _open(self, running: runtime.Runtime) -> Link:
        if not running.is_asyncio:
            raise ConfigurationError("RedisState needs asyncio: redis-py does not run on trio")
        with self._lock:
            if self._worker.pid != os.getpid():  # A forked child is a worker of its own.
                self._begin()
        link = await self._links.open(running)
        with self._lock:
            self._opened.add(link)
        return link

    def _send(self) -> None:
        """On this thread's loop if it has a link, or else on any. With none, the next call sends it."""
        if self._worker.away:
            return
        with contextlib.suppress(RuntimeError):  # No loop runs here.
            if (link := self._links.peek(runtime.current())) is not None and not link.ended:
                return link.send()
        with self._lock:
            links = list(self._opened)
        for link in links:
            with contextlib.suppress(RuntimeError):  # Its loop has ended.
                link.loop.call_soon_threadsafe(link.send)
