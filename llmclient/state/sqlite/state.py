"""`SqliteState`: the state's interface over a file, and the thread that looks after it between calls."""

import atexit
import contextlib
import itertools
import math
import os
import random
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from llmclient import runtime
from llmclient.core.pickling import as_arguments
from llmclient.database import Busy, Database, checked_path
from llmclient.errors import ConfigurationError
from llmclient.state import breaker
from llmclient.state.breaker import Circuit, Transition
from llmclient.state.interface import (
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
    log,
)
from llmclient.state.limits import WINDOW
from llmclient.state.memory import MemoryState
from llmclient.state.sqlite.tables import LAYOUT, Lease, Request, Tables, account_key, queue_for
from llmclient.state.waiting import Waitlist, WaitQueues

T = TypeVar("T")
_TICK = 1.0  # Seconds between tries in an outage, and between searches for dead processes' leases.
_POLL = 0.01  # Seconds between the tries of a call that waits for another process's release.
_HEALTHY_FOR = 0.05  # Seconds for which a provider that was healthy is not looked up again.
_CHECKPOINT_AFTER = 1000  # Writes.
_MOST_OWED = 1000  # Past this many queued updates, those that only report health are dropped.

_states: "weakref.WeakSet[SqliteState]" = weakref.WeakSet()


class _Update(NamedTuple):
    """A write that no call waits for. If it opens or closes a circuit, that is logged for its scope."""

    apply: Callable[[Tables], Transition | None]
    scope: AttemptScope | None = None


class SqliteState:
    """Health, limits and budgets in a file, which outlasts restarts and which one machine's processes share.

    It works on asyncio and trio, from any thread, and after a fork. While the file cannot be used, health and
    limits are local and budgeted calls are refused. Tests can pass a `clock` that gives the Unix time.

    Args:
        path: A file on a local disk. If it is missing it is created, readable only by its owner.
        timeout: Seconds for which a call waits while another process has the file locked.
        lease: Seconds after which a dead process's slots come free. A live process renews its own.

    Raises:
        ConfigurationError: The file cannot be opened, or is damaged, another program's or from a newer
            release. It is left as it is.
    """

    _healthy: set[tuple[str, str]]  # The endpoints and credentials that had no circuit a moment ago.

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        timeout: float = 5,
        lease: float = 30,
        clock: Callable[[], float] = time.time,
    ) -> None:
        check_seconds("SqliteState", timeout=timeout, lease=lease)
        self._file = Database(checked_path(path, "SqliteState"), LAYOUT)
        self._timeout, self._lease, self._clock = timeout, lease, clock
        self._tick = min(_TICK, lease / 4)
        self._begin()
        with contextlib.suppress(Busy):  # Then the first call checks the file.
            self._file.read(lambda _: None)
        self._file.close()
        _states.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_arguments(self, self._file.path, timeout=self._timeout, lease=self._lease)

    def __repr__(self) -> str:
        return f"SqliteState({str(self._file.path)!r})"

    async def take(
        self, scope: AttemptScope, tokens: int, quote: Quote | None, last_resort: bool
    ) -> Permit | Denial:
        attempt = f"{self._worker}.{next(self._serials)}"
        request = Request(self._worker, attempt, scope, tokens, quote, last_resort, False)
        if (verdict := await self._when_free(lambda: self._take(request))) is not None:
            return verdict
        if scope.tenant_budget is not None:
            return UNCHECKED
        return await self._local.take(scope, tokens, quote, last_resort)

    def settle(self, permit: Permit, result: AttemptResult) -> None:
        lease, now = permit.receipt, self._clock()
        if not isinstance(lease, Lease):
            return self._local.settle(permit, result)
        if lease.worker != self._worker:  # It came through a fork, and is the parent's to settle.
            return
        self._held.discard(lease.attempt)
        if lease.is_stored or self._changes_health(permit.scope, result, now):
            self._owe(
                _Update(lambda tables: tables.settle(permit, result, now), permit.scope), lease.is_stored
            )
        if result.verdict in ("endpoint", "credential"):
            self._healthy = set()

    def pause(self, scope: AttemptScope, seconds: float) -> None:
        now = self._clock()
        if self._is_away:
            self._local.pause(scope, seconds)
        self._owe(_Update(lambda tables: tables.pause(scope, seconds, now)), is_vital=False)
        self._healthy = set()

    def standing(self, scope: AttemptScope) -> HealthStatus:
        if not self._is_away:
            with contextlib.suppress(Busy, ConfigurationError):
                now = self._clock()
                return breaker.standing(
                    self._file.read(lambda file: Tables(file).circuits(scope, now)).of(scope), now
                )
        return self._local.standing(scope)

    async def account(self, budget: TenantBudget) -> Account | None:
        return await self._when_free(
            lambda: self._write(lambda tables, now: tables.account_with_holds(account_key(budget, now)))
        )

    async def hold(self, budget: TenantBudget, name: str, amount: Charge) -> float | Denial:
        verdict = await self._when_free(
            lambda: self._write(lambda tables, now: tables.hold(budget, name, amount, now))
        )
        return UNCHECKED if verdict is None else verdict

    async def release(self, budget: TenantBudget, name: str, ends: float, charge: Charge) -> bool:
        def store() -> bool:
            self._write(lambda tables, now: tables.release(budget, name, ends, charge, now))
            return True

        return bool(await self._when_free(store))

    async def flush(self) -> None:
        if self._owed:
            await self._when_free(self._store_owed)

    async def aclose(self) -> None:
        """Store what is owed, and close the file. A later call opens it again."""
        import anyio.to_thread

        await self.flush()
        self._healthy = set()
        await anyio.to_thread.run_sync(self._file.close)  # The last to close it waits for the disk.

    def _begin(self) -> None:
        """Start as a new worker. A forked child does so too: its parent's calls are not its own."""
        self.lines = WaitQueues()
        self._waitlist = Waitlist(self.lines)
        self._worker = secrets.token_hex(8)
        self._serials = itertools.count()
        self._held: set[str] = set()
        self._owed: deque[_Update] = deque()
        self._local = MemoryState()  # It decides while the file is away.
        self._is_away = False
        self._has_thread = False
        self._alarm = threading.Event()
        self._healthy = set()
        self._healthy_at = self._reaped_at = self._swept_at = self._renewed_at = -math.inf

    async def _when_free(self, step: Callable[[], T]) -> T | None:
        """The result of a step, which is tried until the file is not busy, or None if the file is away."""
        waited = 0.0
        while not self._is_away:
            try:
                return step()
            except ConfigurationError as error:
                self._go_away(str(error))
            except Busy:
                if waited >= self._timeout:
                    self._go_away(f"{self._file.path} has been locked for {self._timeout:g} s")
                    break
                # Only the sleeps are counted, so that a stall of this process does not pass for an outage.
                pause = min(0.001 + waited / 8, 0.05) * random.uniform(0.5, 1)
                await runtime.sleep(pause)
                waited += pause
        return None

    def _take(self, request: Request) -> Permit | Denial:
        scope = request.scope
        if not scope.meters and scope.tenant_budget is None:
            now = self._clock()
            circuits = self._recent_circuits(scope, now)
            # An attempt that cannot be a probe reserves nothing, so it needs no write and no lock.
            if all(circuit.rest_until is None or circuit.rest_until > now for circuit in circuits):
                denial = breaker.check_circuits(circuits, now, request.last_resort)
                return denial or Permit(scope, (), Lease(request.worker, request.attempt, now))
        request.is_waiting = self._waitlist.is_waiting(scope)
        verdict = self._write(lambda tables, now: tables.take(request, now, now + self._lease))
        if isinstance(verdict, Permit):
            if verdict.receipt.is_stored:
                self._held.add(request.attempt)
            self._start_thread()
        elif request.is_waiting and verdict.reason in ("concurrency", "tokens", "reserved"):
            was_polling = bool(self._waitlist)
            self._waitlist.add(scope, [queue_for(scope, verdict.meter)])
            self._start_thread(at_once=not was_polling)
        return verdict

    def _recent_circuits(self, scope: AttemptScope, now: float) -> list[Circuit]:
        """A scope's circuits. That it has none is remembered briefly, so most plain calls make no query."""
        if abs(now - self._healthy_at) >= _HEALTHY_FOR:
            self._healthy, self._healthy_at = set(), now
        healthy, keys = self._healthy, (scope.endpoint, scope.credential)
        if keys in healthy:
            return []
        circuits = self._file.read(lambda file: Tables(file).circuits(scope, now)).of(scope)
        if not circuits:
            healthy.add(keys)
        return circuits

    def _changes_health(self, scope: AttemptScope, result: AttemptResult, now: float) -> bool:
        if result.verdict != "healthy":
            return result.verdict != "neutral"
        try:
            # A success matters only after a failure, which may still be in the queue.
            return bool(self._owed or self._recent_circuits(scope, now))
        except (Busy, ConfigurationError):
            return True

    def _owe(self, update: _Update, is_vital: bool) -> None:
        """Store an update now if the file is free, and otherwise as soon as it is."""
        if is_vital or len(self._owed) < _MOST_OWED:
            self._owed.append(update)
        if not self._is_away:
            self._try(self._store_owed)
        self._start_thread(at_once=bool(self._owed) and not self._is_away)

    def _store_owed(self) -> None:
        self._write(lambda tables, now: None)

    def _write(self, work: Callable[[Tables, float], T]) -> T:
        """One transaction: the updates that are owed, any upkeep that is due, and then `work`."""

        def transaction(tables: Tables) -> tuple[T, list[Transition | None]]:
            transitions = [update.apply(tables) for update in self._owed.copy()]
            # It is read under the file's lock, so that all processes' times are in order.
            now = self._clock()
            if abs(now - self._reaped_at) >= self._tick:
                tables.reap(self._worker, now)
                self._reaped_at = now
            if abs(now - self._swept_at) >= WINDOW:
                tables.sweep(now)
                self._swept_at = now
            return work(tables, now), transitions

        with self._file.lock:
            result, transitions = self._file.write(lambda file: transaction(Tables(file)))
            stored = [(self._owed.popleft().scope, transition) for transition in transitions]
        for scope, transition in stored:
            if scope is not None and transition is not None:
                transition.log(scope)
        return result

    def _try(self, step: Callable[[], object]) -> bool:
        """Try a step once, and say whether it was done."""
        try:
            step()
        except Busy:
            return False
        except ConfigurationError as error:
            self._go_away(str(error))
            return False
        return True

    def _go_away(self, problem: str) -> None:
        if not self._is_away:
            self._is_away = True
            log.warning("%s. Meanwhile health and limits are local, and budgeted calls are refused", problem)
            self._start_thread(at_once=True)

    def _start_thread(self, at_once: bool = False) -> None:
        with self._file.lock:
            if not self._has_thread:
                with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
                    threading.Thread(target=self._look_after, name="llmclient-state", daemon=True).start()
                    self._has_thread = True
        if at_once:
            self._alarm.set()

    def _look_after(self) -> None:
        """Do what no call is there to do, until nothing is left. A blocked loop does not stop this."""
        is_behind = False
        while True:
            if self._waitlist:
                # Many waiting lines ask less often, so that their asking stays a small share of the CPU.
                pause = min(max(_POLL, len(self._waitlist) * 0.002), self._tick)
            else:
                pause = _POLL if (self._owed or is_behind) and not self._is_away else self._tick
            self._alarm.wait(pause)
            self._alarm.clear()
            is_behind = not self._upkeep()
            with self._file.lock:
                if not (self._held or self._owed or self._waitlist or self._is_away):
                    self._has_thread = False
                    return

    def _upkeep(self) -> bool:
        """Returns False if the file was not free for something that is due."""
        worker, is_done = self._worker, True
        if deserted := self._waitlist.wake(None):
            self._owed.append(_Update(lambda tables: tables.leave(worker, deserted)))
        if self._is_away or (self._held and abs(self._clock() - self._renewed_at) >= self._lease / 4):
            if is_done := self._try(lambda: self._write(lambda t, now: t.renew(worker, now + self._lease))):
                self._renewed_at = self._clock()
                if self._is_away:
                    self._is_away = False
                    log.info("%s can be used again", self._file.path)
        elif self._owed:
            is_done = self._try(self._store_owed)
        if self._file.writes >= _CHECKPOINT_AFTER:
            self._file.checkpoint()
        return is_done


@atexit.register
def _store_at_exit() -> None:
    """Without this, an attempt that ended while the file was busy would be charged its whole reservation."""
    for state in list(_states):
        deadline = time.monotonic() + state._timeout
        while state._owed and not state._try(state._store_owed):
            if state._is_away or time.monotonic() > deadline:
                break
            time.sleep(_POLL)


def _begin_in_child() -> None:
    for state in _states:
        state._begin()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_in_child)
