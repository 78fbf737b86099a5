"""One process's side of the shared state: what it holds, what it owes, and whether Redis is there.

All of the process's loops share it. It does no I/O.
"""

import itertools
import os
import secrets
import threading
from collections import deque
from time import monotonic
from typing import NamedTuple

from llmclient.state.interface import WINDOW, Charge, Claim, Grant, Result, log, log_recovery, log_rest
from llmclient.state.memory import MemoryState
from llmclient.state.redis.messages import (
    Ask,
    Batch,
    Health,
    Lease,
    Leave,
    Names,
    Pause,
    Renew,
    Reply,
    Settle,
    Update,
    millis,
)
from llmclient.state.redis.places import Places
from llmclient.state.redis.seen import Seen
from llmclient.state.waiting import Lines

BATCH_SIZE = 200  # Redis serves nobody else while a script runs.
_RECORD_LASTS = 86_400
_PROBE_TRUSTED = 1.0  # Seconds for which another worker's probe is taken to be still running.
_HEALTHY = Health()


class Receipt:
    __slots__ = ("lease", "mirrored", "settled", "shared")

    def __init__(self, lease: Lease, mirrored: Grant, shared: bool) -> None:
        self.lease = lease
        self.mirrored = mirrored
        self.shared = shared  # Redis has been told of it.
        self.settled = False


class _Owed(NamedTuple):
    update: Update
    claim: Claim | None = None  # Under which to log a rest or a recovery that it causes.


class Worker:
    def __init__(self, names: Names, lines: Lines, place: str, lease: float, timeout: float) -> None:
        self.names = names
        self.pid = os.getpid()
        self.id = secrets.token_hex(8)
        self.clock = monotonic
        self.lease_seconds = lease
        self.places = Places(lines)
        # It follows this process's own use and the health last seen, so it can take over at any moment.
        self.mirror = MemoryState(self.clock)
        self.away = False
        self._place = place
        self._retry_within = 2 * timeout + 3
        self._lock = threading.RLock()
        self._serials = itertools.count(1)
        self._held: dict[str, Receipt] = {}
        self._owed: deque[_Owed] = deque()
        self._first = 1  # The number of the first update owed.
        self._unshared: deque[Settle] = deque()  # The last minute's calls that Redis never heard of.
        self._looks: set[str] = set()
        self._seen = Seen()
        self._era = 0
        self._renewed = self._failed = self.clock()
        self._answered: float | None = None
        self._tried_through = 0

    @property
    def owes(self) -> bool:
        return bool(self._owed or self._seen.due)

    @property
    def is_busy(self) -> bool:
        return bool(self._held or self.owes or self.places)

    @property
    def is_known_away(self) -> bool:
        """A running loop keeps trying. Without one, the last failure soon says nothing."""
        return self.away and self.clock() - self._failed < self._retry_within

    def lease_id(self) -> str:
        return f"{self.id}.{next(self._serials)}"

    def hold(self, lease: Lease, mirrored: Grant, shared: bool) -> Receipt:
        receipt = Receipt(lease, mirrored, shared)
        if lease.meters or lease.purse or mirrored.probes:
            with self._lock:
                self._held[lease.id] = receipt
        return receipt

    def settle(self, receipt: Receipt, result: Result) -> None:
        lease, claim, now = receipt.lease, receipt.mirrored.claim, self.clock()
        update = Settle.of(lease, now, claim, result)
        with self._lock:
            if receipt.settled:
                return
            receipt.settled = True
            self._held.pop(lease.id, None)
            # Redis decides who logs a rest, so that one worker does.
            self.mirror.settle(receipt.mirrored, result, quiet=not self.away)
            if receipt.shared or not self.away:
                self._owed.append(_Owed(update, None if self.away else claim))
            elif any(meter.requests or meter.tokens for meter in lease.meters):
                update.verdict = "neutral"
                self._unshared.append(update)
                while self._unshared[0].at < millis(now - WINDOW):
                    self._unshared.popleft()

    def pause(self, claim: Claim, seconds: float) -> None:
        with self._lock:
            self.mirror.pause(claim, seconds)
            if not self.away:
                key = self.names.health(claim)[1]
                self._owed.append(_Owed(Pause(key, millis(self.clock()), millis(seconds))))

    def give_back(self, lease: Lease) -> None:
        """Undo whatever an ask was granted, and let it be asked again under a new name."""
        with self._lock:
            self._owed.append(_Owed(Settle(lease, millis(self.clock()), "neutral", Charge(), unsent=True)))

    def look_at(self, claim: Claim) -> None:
        """Have the next batch bring news of a provider that is not being asked."""
        with self._lock:
            self._looks.update(self.names.health(claim))

    def wake(self, queue: str | None = None) -> None:
        with self._lock:
            deserted = self.places.wake(queue)
            if not self.away:
                self._owed.extend(_Owed(Leave(name)) for name in deserted)

    def renew_if_due(self) -> None:
        with self._lock:
            if not self.away and self.clock() - self._renewed >= self.lease_seconds / 4:
                self._renew()

    def is_worth_a_last_try(self) -> bool:
        """In an outage, a program that runs a loop for each call must not wait at the end of every one."""
        with self._lock:
            tried, self._tried_through = self._tried_through, self._first + len(self._owed)
            return self.owes and (not self.is_known_away or tried < self._tried_through)

    def batch(self, asks: list[Ask]) -> tuple[set[str], Batch]:
        """It has every update not yet confirmed, even one that another loop is sending, before any ask."""
        with self._lock:
            updates = [owed.update for owed in itertools.islice(self._owed, BATCH_SIZE)]
            if len(updates) < len(self._owed):
                asks = []
            looks, self._looks = [*self._looks], set()
            now, lease = millis(self.clock()), millis(self.lease_seconds)
            keys = {*self.names.of_worker(self.id), *looks}
            for message in (*updates, *[ask.lease for ask in asks]):
                keys.update(message.keys())
            seen = self._seen.to_send(keys, BATCH_SIZE) if self._seen else {}
            batch = Batch(
                self.names.prefix,
                self.id,
                self._era,
                now,
                lease,
                self._first,
                updates,
                asks,
                looks,
                stamp=self.lease_id(),
                seen=seen,
                remembers=bool(self._seen),
            )
        for account in seen:
            keys.update((account, f"{account}:leases"))
        return keys, batch

    def confirm(self, batch: Batch, reply: Reply) -> None:
        with self._lock:
            while self._first < batch.first + len(batch.updates):
                claim = self._owed.popleft().claim
                if claim is not None and (failures := reply.news.get(self._first)) is not None:
                    if failures and claim.breaker is not None:
                        log_rest(claim, failures, claim.breaker.rest)
                    else:
                        log_recovery(claim)
                self._first += 1
            if reply.health or self.mirror.knows_of_trouble:
                self._learn(batch, reply)
            store_changed = self._seen.learn(batch, reply)
            now = self.clock()
            since = None if self._answered is None else batch.sent - millis(self._answered)
            forgotten = not reply.known and since is not None and 0 <= since < millis(_RECORD_LASTS)
            self._answered = now
            if self.away:
                log.info("Redis at %s is back", self._place)
                self._owed.extend(map(_Owed, self._unshared))
                self._unshared.clear()
            if forgotten:
                log.warning(
                    "Redis at %s has lost its data: workers restore the spending that they last saw",
                    self._place,
                )
            if self.away or forgotten or store_changed:
                self.away = False
                self._renew()

    def abandon(self, batch: Batch) -> None:
        """No reply came. The batch may have run, or may yet: the new era stops that."""
        with self._lock:
            self._era += 1
            for ask in batch.asks:
                self.give_back(ask.lease)

    def fail(self, problem: str) -> None:
        with self._lock:
            self._failed = self.clock()
            if not self.away:
                self.away = True
                log.warning(
                    "Redis at %s is away (%s): health and limits are local, and budgeted calls are refused",
                    self._place,
                    problem,
                )
                self.wake()

    def _renew(self) -> None:
        self._renewed = self.clock()
        for receipt in list(self._held.values()):
            receipt.shared = True
            self._owed.append(_Owed(Renew(receipt.lease)))

    def _learn(self, batch: Batch, reply: Reply) -> None:
        keys = {*batch.looks, *reply.health}
        for message in (*batch.asks, *batch.updates):
            if isinstance(message, Ask | Settle):
                keys.update(message.lease.health)
        # The mirror is ahead of this reply where a later verdict is still owed.
        for owed in list(itertools.islice(self._owed, BATCH_SIZE)):
            if isinstance(owed.update, Settle):
                keys.difference_update(owed.update.lease.health)
        for key in keys:
            seen = reply.health.get(key, _HEALTHY)
            rest = None if seen.rest is None else seen.rest / 1000
            probed = _PROBE_TRUSTED if seen.probed else 0
            self.mirror.learn(
                self.names.digest_in(key), seen.failures, rest, seen.held / 1000, seen.spent / 1000, probed
            )
