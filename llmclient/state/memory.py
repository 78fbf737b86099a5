"""Health, limits and budgets in this process.

The rules are in breaker.py and limits.py, and this module stores what they work on. `MemoryState` joins a
`CircuitTable`, a `MeterTable` and the budgets' accounts under one lock. A Redis worker keeps the same two
tables, to fall back on in an outage.
"""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from llmclient.state import breaker
from llmclient.state.breaker import Circuit, Transition
from llmclient.state.interface import (
    HOLD_SECONDS,
    Account,
    AttemptResult,
    AttemptScope,
    Charge,
    Denial,
    HealthStatus,
    Meter,
    Permit,
    Quote,
    TenantBudget,
)
from llmclient.state.limits import WINDOW, check_budget, check_hold, check_limits, period_end
from llmclient.state.waiting import WaitQueues


class CircuitTable(dict[str, Circuit]):
    """The circuits that have failed or were told to wait, by key. The caller holds a lock."""

    def of(self, scope: AttemptScope) -> list[Circuit]:
        return [self[key] for key in (scope.endpoint, scope.credential) if key in self]

    def start(self, scope: AttemptScope, attempt: str, now: float) -> tuple[str, ...]:
        """Begin an attempt, and return the keys of the circuits that it probes until it ends."""
        probes: tuple[str, ...] = ()
        for key in (scope.endpoint, scope.credential):
            if key in self and self[key].start(attempt, now, until=math.inf):
                probes += (key,)
        return probes

    def end(self, scope: AttemptScope, attempt: str, result: AttemptResult, now: float) -> Transition | None:
        transition = None
        keys = (scope.endpoint, scope.credential)
        for key, outcome in zip(keys, breaker.outcomes(scope, result), strict=True):
            if key in self or outcome.kind == "failure":
                transition = self.setdefault(key, Circuit()).end(attempt, outcome, now) or transition
        return transition

    def pause(self, scope: AttemptScope, until: float) -> None:
        self.setdefault(scope.credential, Circuit()).spent_until = until

    def sweep(self, now: float) -> None:
        for key, circuit in list(self.items()):
            if now - circuit.last_active > breaker.FORGET_AFTER:
                del self[key]


class _Request(msgspec.Struct):
    began: float
    tokens: int
    in_window: bool = True


class _Usage:
    """One meter's attempts in flight, and its requests of the last minute."""

    __slots__ = ("in_flight", "tokens", "window")

    def __init__(self) -> None:
        self.in_flight = self.tokens = 0
        self.window: deque[_Request] = deque()

    @property
    def requests(self) -> int:
        return len(self.window)

    @property
    def oldest(self) -> float:
        return self.window[0].began

    def expire(self, now: float) -> None:
        while self.window and self.window[0].began + WINDOW <= now:
            request = self.window.popleft()
            request.in_window = False
            self.tokens -= request.tokens


# What an attempt holds under each meter's key. A meter that limits only concurrency counts no request.
Slots = list[tuple[str, _Request | None]]


class MeterTable:
    """The usage of each meter that is in use. The caller holds a lock."""

    def __init__(self) -> None:
        self._usage: dict[str, _Usage] = {}

    def check(self, meters: tuple[Meter, ...], tokens: int, now: float) -> Denial | None:
        for meter in meters:
            if usage := self._usage.get(meter.key):
                usage.expire(now)
                if denial := check_limits(meter, usage, tokens, now):
                    return denial
        return None

    def reserve(self, meters: tuple[Meter, ...], tokens: int, now: float) -> Slots:
        slots: Slots = []
        for meter in meters:
            usage, request = self._usage.setdefault(meter.key, _Usage()), None
            usage.in_flight += 1
            if meter.limits.requests_per_minute or meter.limits.tokens_per_minute:
                request = _Request(now, tokens)
                usage.window.append(request)
                usage.tokens += tokens
            slots.append((meter.key, request))
        return slots

    def release(self, slots: Slots, tokens: int | None) -> None:
        """Free the slots, and replace the estimate of tokens with the real count if there is one."""
        for key, request in slots:
            usage = self._usage[key]
            usage.in_flight -= 1
            if request is not None and request.in_window and tokens is not None:
                usage.tokens += tokens - request.tokens
                request.tokens = tokens
            if not (usage.in_flight or usage.window):
                del self._usage[key]

    def sweep(self, now: float) -> None:
        for key, usage in list(self._usage.items()):
            usage.expire(now)
            if not (usage.in_flight or usage.window):
                del self._usage[key]


class _Receipt(msgspec.Struct):
    attempt: str
    slots: Slots
    account: Account | None = None  # The attempt is charged here even if the period has ended since.
    reserved: Charge = Charge()


class _Hold(msgspec.Struct):
    account: Account
    amount: Charge
    lapses: float


class MemoryState:
    """Health, limits and budgets in this process. Give one to several clients to share it.

    A budget kept here starts from nothing at each restart, and each process has the whole of it.

    Tests can pass a `clock` for waits, and a `calendar` that gives the Unix time for budgets.
    """

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, calendar: Callable[[], float] = time.time
    ) -> None:
        self.lines = WaitQueues()
        self._clock = clock
        self._calendar = calendar
        self._lock = threading.RLock()
        self._attempts = itertools.count()
        self._circuits = CircuitTable()
        self._meters = MeterTable()
        self._accounts: dict[tuple[str, str], Account] = {}
        self._holds: dict[tuple[float, str, str], _Hold] = {}  # Those still reserved, the oldest first.
        # What each of the others counts as spent until it is released, and then None.
        self._past_holds: dict[tuple[float, str, str], Charge | None] = {}
        self._sweep_at = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # It counts in one process, so another starts from nothing.

    async def take(
        self, scope: AttemptScope, tokens: int, quote: Quote | None, last_resort: bool
    ) -> Permit | Denial:
        with self._lock:
            now = self._clock()
            if now > self._sweep_at:
                self._sweep(now)
            if denial := breaker.check_circuits(self._circuits.of(scope), now, last_resort):
                return denial
            account, allowance = None, 0
            if scope.tenant_budget is not None and quote is not None:
                unix_time = self._calendar()
                account = self._account(scope.tenant_budget, unix_time)
                seconds_left = account.ends - unix_time
                allowed = check_budget(
                    scope.tenant_budget, quote, account.spent, account.reserved, seconds_left
                )
                if isinstance(allowed, Denial):
                    return allowed
                allowance = allowed
            if denial := self._meters.check(scope.meters, tokens, now):
                return denial

            receipt = _Receipt(str(next(self._attempts)), self._meters.reserve(scope.meters, tokens, now))
            if account is not None and quote is not None:
                receipt.account, receipt.reserved = account, quote.at(allowance)
                account.reserve(receipt.reserved)
            return Permit(scope, self._circuits.start(scope, receipt.attempt, now), receipt, allowance)

    def settle(self, permit: Permit, result: AttemptResult) -> None:
        receipt: _Receipt = permit.receipt
        with self._lock:
            self._meters.release(receipt.slots, result.tokens)
            if (account := receipt.account) is not None:
                account.settle(receipt.reserved, result.charge)
            if transition := self._circuits.end(permit.scope, receipt.attempt, result, self._clock()):
                transition.log(permit.scope)

    def pause(self, scope: AttemptScope, seconds: float) -> None:
        with self._lock:
            self._circuits.pause(scope, self._clock() + seconds)

    def standing(self, scope: AttemptScope) -> HealthStatus:
        with self._lock:
            return breaker.standing(self._circuits.of(scope), self._clock())

    async def account(self, budget: TenantBudget) -> Account:
        with self._lock:
            account, held = self._account(budget, self._calendar()), Charge()
            for hold in self._holds.values():
                if hold.account is account:
                    held = held.plus(hold.amount)
            return msgspec.structs.replace(account, held=held)

    async def hold(self, budget: TenantBudget, name: str, amount: Charge) -> float | Denial:
        with self._lock:
            account = self._account(budget, unix_time := self._calendar())
            key = (account.ends, budget.tenant, name)
            if key not in self._holds and key not in self._past_holds:
                if denial := check_hold(budget, amount, account, unix_time):
                    return denial
                account.reserve(amount)
                self._holds[key] = _Hold(account, amount, unix_time + HOLD_SECONDS)
            return account.ends

    async def release(self, budget: TenantBudget, name: str, ends: float, charge: Charge) -> bool:
        with self._lock:
            account, key = self._account(budget, self._calendar()), (ends, budget.tenant, name)
            if account.ends == ends and (charged := self._past_holds.get(key, Charge())) is not None:
                hold = self._holds.pop(key, None)
                account.settle(hold.amount if hold else Charge(), charge.minus(charged))
                self._past_holds[key] = None
        return True

    async def flush(self) -> None:
        """An attempt is stored as it is settled."""

    async def aclose(self) -> None:
        """There is nothing to close."""

    def _account(self, tenant_budget: TenantBudget, unix_time: float) -> Account:
        while self._holds and self._holds[oldest := next(iter(self._holds))].lapses <= unix_time:
            hold = self._holds.pop(oldest)
            hold.account.settle(hold.amount, hold.amount)
            self._past_holds[oldest] = hold.amount
        key = (tenant_budget.tenant, tenant_budget.per)
        if key not in self._accounts or self._accounts[key].ends <= unix_time:
            self._accounts[key] = Account(period_end(tenant_budget.per, unix_time))
        return self._accounts[key]

    def _sweep(self, now: float) -> None:
        self._sweep_at = now + WINDOW
        self._circuits.sweep(now)
        self._meters.sweep(now)
        unix_time = self._calendar()
        self._accounts = {key: each for key, each in self._accounts.items() if each.ends > unix_time}
        self._holds = {key: hold for key, hold in self._holds.items() if key[0] > unix_time}
        self._past_holds = {key: charged for key, charged in self._past_holds.items() if key[0] > unix_time}
