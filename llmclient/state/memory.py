"""Health, limits and budgets in this process."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from llmclient.state.interface import (
    WINDOW,
    Claim,
    Grant,
    Meter,
    Quote,
    Refusal,
    Result,
    Standing,
    log_recovery,
    log_rest,
)
from llmclient.state.ledger import Ledger
from llmclient.state.waiting import Lines

_NO_RECEIPT = ((), None)
_FORGET_AFTER = 600.0  # Seconds without a failure or a wait.


class _Health:
    """Kept only for a key that has failed or been told to wait."""

    __slots__ = ("failures", "held_until", "probed_until", "rest_until", "spent_until", "touched")

    def __init__(self) -> None:
        self.failures = 0
        self.rest_until: float | None = None  # It stays set after the rest, until a call succeeds.
        self.held_until = self.spent_until = self.probed_until = self.touched = -math.inf

    def is_stale(self, now: float) -> bool:
        last = max(self.touched, self.held_until, self.spent_until, self.rest_until or self.touched)
        return self.probed_until <= now and now - last > _FORGET_AFTER


class _Entry:
    __slots__ = ("at", "counted", "tokens")

    def __init__(self, at: float, tokens: int) -> None:
        self.at = at
        self.tokens = tokens
        self.counted = True


class _Use:
    """One meter's requests in flight, and those of the last minute."""

    __slots__ = ("busy", "entries", "tokens")

    def __init__(self) -> None:
        self.busy = self.tokens = 0
        self.entries: deque[_Entry] = deque()

    def expire(self, now: float) -> None:
        while self.entries and self.entries[0].at + WINDOW <= now:
            entry = self.entries.popleft()
            entry.counted = False
            self.tokens -= entry.tokens

    def refusal(self, meter: Meter, tokens: int, now: float) -> Refusal | None:
        limits = meter.limits
        self.expire(now)
        if limits.requests_per_minute and len(self.entries) >= limits.requests_per_minute:
            return Refusal("requests", self.entries[0].at + WINDOW - now, meter)
        # A request larger than the whole limit goes alone, rather than never.
        if limits.tokens_per_minute and self.tokens and self.tokens + tokens > limits.tokens_per_minute:
            return Refusal("tokens", self.entries[0].at + WINDOW - now, meter)
        if limits.concurrency and self.busy >= limits.concurrency:
            return Refusal("concurrency", None, meter)
        return None

    def reserve(self, meter: Meter, tokens: int, now: float) -> _Entry | None:
        self.busy += 1
        if not (meter.limits.requests_per_minute or meter.limits.tokens_per_minute):
            return None
        self.entries.append(entry := _Entry(now, tokens))
        self.tokens += tokens
        return entry

    def release(self, entry: _Entry | None, tokens: int | None) -> None:
        self.busy -= 1
        if entry is not None and entry.counted and tokens is not None:
            self.tokens += tokens - entry.tokens
            entry.tokens = tokens


class MemoryState:
    """Health, limits and budgets in this process. Give one to several clients to share it.

    A budget kept here starts from nothing at each restart, and each process has the whole of it.

    Tests can pass a `clock` for waits, and a `calendar` that gives the Unix time for budgets.
    """

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, calendar: Callable[[], float] = time.time
    ) -> None:
        self.lines = Lines()
        self._clock = clock
        self._ledger = Ledger(calendar)
        self._lock = threading.RLock()
        self._health: dict[str, _Health] = {}
        self._uses: dict[str, _Use] = {}
        self._sweep_at = -math.inf

    async def take(
        self, claim: Claim, tokens: int, quote: Quote | None, last_resort: bool
    ) -> Grant | Refusal:
        if not (self._health or self._uses or claim.meters or claim.purse):  # Nothing to lock for.
            return Grant(claim, (), _NO_RECEIPT, 0)
        with self._lock:
            now = self._clock()
            if now > self._sweep_at:
                self._sweep(now)
            probes: tuple[str, ...] = ()
            if self._health and (known := self._known(claim)):
                if refusal := _refusal(list(known.values()), now, last_resort):
                    return refusal
                probes = tuple(k for k, h in known.items() if _awaits_probe(h, now))
            allowance, receipt, reservation = 0, [], None
            if claim.purse is not None and quote is not None:
                allowed = self._ledger.allow(claim.purse, quote)
                if isinstance(allowed, Refusal):
                    return allowed
                allowance = allowed
            if claim.meters:
                uses = [(meter, self._uses.setdefault(meter.key, _Use())) for meter in claim.meters]
                for meter, use in uses:
                    if refusal := use.refusal(meter, tokens, now):
                        return refusal
                receipt = [(meter, use, use.reserve(meter, tokens, now)) for meter, use in uses]
            if claim.purse is not None and quote is not None:
                reservation = self._ledger.reserve(claim.purse, quote.at(allowance))
            for key in probes:
                self._health[key].probed_until = math.inf
            return Grant(claim, probes, (receipt, reservation), allowance)

    def settle(self, grant: Grant, result: Result, quiet: bool = False) -> None:
        if grant.receipt is _NO_RECEIPT and result.verdict == "healthy" and not self._health:
            return
        with self._lock:
            uses, reservation = grant.receipt
            for meter, use, entry in uses:
                use.release(entry, result.tokens)
                if not (use.busy or use.entries):
                    del self._uses[meter.key]
            if reservation is not None:
                reservation.settle(result.charge)
            for key in grant.probes:
                self._health.setdefault(key, _Health()).probed_until = -math.inf
            if result.verdict == "healthy":
                if self._health:
                    self._succeed(grant.claim, quiet)
            elif result.verdict != "neutral":
                self._fail(grant, result, quiet)

    def pause(self, claim: Claim, seconds: float) -> None:
        with self._lock:
            self._health.setdefault(claim.credential, _Health()).spent_until = self._clock() + seconds

    def standing(self, claim: Claim) -> Standing:
        with self._lock:
            now = self._clock()
            known = list(self._known(claim).values())
            failures = max((health.failures for health in known), default=0)
            refusal = _refusal(known, now, last_resort=False)
            if refusal is not None and refusal.wait:
                return Standing("resting" if refusal.reason == "resting" else "held", failures, refusal.wait)
            rested = any(health.rest_until is not None for health in known)
            return Standing("probing" if rested else "healthy", failures)

    async def aclose(self) -> None:
        """There is nothing to close."""

    # With these four, a shared state keeps a copy here of what it decides elsewhere.

    @property
    def knows_of_trouble(self) -> bool:
        return bool(self._health)

    def objection(self, claim: Claim, last_resort: bool) -> Refusal | None:
        """What health alone has against a claim."""
        if not self._health:
            return None
        with self._lock:
            return _refusal(list(self._known(claim).values()), self._clock(), last_resort)

    def admit(self, claim: Claim, tokens: int, probes: tuple[str, ...]) -> Grant:
        """Count an attempt against its meters, without checking them."""
        with self._lock:
            now = self._clock()
            if now > self._sweep_at:
                self._sweep(now)
            uses = [(meter, self._uses.setdefault(meter.key, _Use())) for meter in claim.meters]
            for key in probes:
                self._health.setdefault(key, _Health()).probed_until = math.inf
            return Grant(claim, probes, ([(m, use, use.reserve(m, tokens, now)) for m, use in uses], None))

    def learn(
        self, key: str, failures: int, rest: float | None, held: float, spent: float, probed: float
    ) -> None:
        """Take over a key's health. Waits are seconds from now, and a provider's own are never shortened."""
        with self._lock:
            now, health = self._clock(), self._health.setdefault(key, _Health())
            health.failures, health.touched = failures, now
            health.rest_until = None if rest is None else now + rest
            health.held_until = max(health.held_until, now + held)
            health.spent_until = max(health.spent_until, now + spent)
            if health.probed_until != math.inf:  # Our own probe lasts until it is settled.
                health.probed_until = now + probed
            if not failures and max(health.held_until, health.spent_until, health.probed_until) <= now:
                del self._health[key]

    def _known(self, claim: Claim) -> dict[str, _Health]:
        return {key: self._health[key] for key in (claim.endpoint, claim.credential) if key in self._health}

    def _succeed(self, claim: Claim, quiet: bool) -> None:
        known = self._known(claim).values()
        if not quiet and any(health.rest_until is not None for health in known):
            log_recovery(claim)
        for health in known:
            health.failures, health.rest_until = 0, None

    def _fail(self, grant: Grant, result: Result, quiet: bool) -> None:
        claim, now = grant.claim, self._clock()
        key = claim.endpoint if result.verdict == "endpoint" else claim.credential
        health = self._health.setdefault(key, _Health())
        health.failures += 1
        health.touched = now
        if result.hold:
            health.held_until = max(health.held_until, now + result.hold)
        if (breaker := claim.breaker) is None:
            return
        if key in grant.probes:
            health.rest_until = now + breaker.rest
        elif health.rest_until is None and (result.rest_now or health.failures >= breaker.failures):
            health.rest_until = now + breaker.rest
            if not quiet:
                log_rest(claim, health.failures, breaker.rest)

    def _sweep(self, now: float) -> None:
        self._sweep_at = now + WINDOW
        self._ledger.sweep()
        for use in self._uses.values():
            use.expire(now)
        self._uses = {key: use for key, use in self._uses.items() if use.busy or use.entries}
        self._health = {key: health for key, health in self._health.items() if not health.is_stale(now)}


def _awaits_probe(health: _Health, now: float) -> bool:
    return health.rest_until is not None and max(health.rest_until, health.probed_until) <= now


def _refusal(known: list[_Health], now: float, last_resort: bool) -> Refusal | None:
    if (held := max((health.held_until for health in known), default=now)) > now:
        return Refusal("held", held - now)
    for health in () if last_resort else known:
        if health.rest_until is not None and not _awaits_probe(health, now):
            return Refusal("resting", max(0, health.rest_until - now))
    if (spent := max((health.spent_until for health in known), default=now)) > now:
        return Refusal("spent", spent - now)
    return None
