"""One process's side of the shared state. All of the process's loops share it, and it does no I/O.

Updates are sent at least once and applied once. Each has a sequence number, and stays in the outbox until a
reply confirms it. Redis keeps the last number that it applied for each worker, and skips repeats.

A request to acquire is never granted twice. If a batch gets no reply, it may have run or may still run. So
the worker releases whatever it asked for, and starts a new epoch. Redis grants nothing to an older epoch.

The script reserves limits and budget without looking at health. If the circuits in its reply forbid the
attempt, the worker refuses the call and releases the reservation. That is rare, because the worker keeps
the circuits that it last saw, and refuses at once an attempt that they forbid.

The worker also counts its own attempts against their limits. While Redis is away, these local circuits and
counts decide, and budgeted calls are refused. When Redis is back, every open lease is put back there.
"""

import heapq
import itertools
import math
import os
import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple

import msgspec

from llmclient.state import breaker
from llmclient.state.breaker import NEUTRAL, Circuit, Transition
from llmclient.state.interface import AttemptResult, AttemptScope, Charge, Denial, HealthStatus, Permit, log
from llmclient.state.limits import WINDOW
from llmclient.state.memory import CircuitTable, MeterTable, Slots
from llmclient.state.redis.protocol import (
    DAY,
    Acquire,
    Batch,
    Decision,
    Lease,
    Leave,
    Names,
    Pause,
    Renew,
    Reply,
    Settle,
    Snapshot,
    Spending,
    Subtotal,
    Update,
    millis,
    replay,
)
from llmclient.state.waiting import Waitlist, WaitQueues

BATCH_SIZE = 200  # Redis serves nobody else while a script runs.
MOST_ACCOUNTS = 50_000
MOST_GENERATIONS = 32
_PROBE_TRUSTED = 1.0  # Another worker's probe is assumed to be still running for this many seconds.


class Receipt(msgspec.Struct):
    lease: Lease
    slots: Slots
    shared: bool  # Redis has been told of the attempt.
    settled: bool = False


class _Pending(NamedTuple):
    update: Update
    scope: AttemptScope | None = (
        None  # If the update opens or closes a circuit, that is logged for this scope.
    )


class Worker:
    """The attempts that this process holds, the updates that it owes, and whether Redis is there."""

    def __init__(self, names: Names, lines: WaitQueues, place: str, lease: float, timeout: float) -> None:
        self.names = names
        self.pid = os.getpid()
        self.id = secrets.token_hex(8)
        self.clock = monotonic
        self.lease_seconds = lease
        self.waitlist = Waitlist(lines)
        self.away = False
        self._place = place
        self._retry_within = 2 * timeout + 3
        self._lock = threading.RLock()
        self._serials = itertools.count(1)
        self._held: dict[str, Receipt] = {}

        # These let the worker decide without Redis, and restore what Redis loses.
        self._circuits = CircuitTable()
        self._meters = MeterTable()
        self._backup = SpendingBackup()

        # These go into the next batches.
        self._outbox: deque[_Pending] = deque()
        self._first = 1  # This is the sequence number of the first update in the outbox.
        self._epoch = 0
        self._watched: set[str] = set()
        self._snapshots: dict[str, Snapshot] = {}
        self._unshared: deque[Settle] = deque()  # Redis never heard of these calls of the last minute.

        self._renewed_at = self._failed_at = self._swept_at = self.clock()
        self._answered_at: float | None = None
        self._tried_through = 0

    @property
    def owes(self) -> bool:
        return bool(self._outbox or self._backup.due)

    @property
    def is_busy(self) -> bool:
        return bool(self._held or self.owes or self.waitlist)

    @property
    def is_known_away(self) -> bool:
        """Redis failed recently. An old failure only means that no loop was running to try again."""
        return self.away and self.clock() - self._failed_at < self._retry_within

    def new_id(self) -> str:
        return f"{self.id}.{next(self._serials)}"

    # What calls do.

    def check_health(self, scope: AttemptScope, last_resort: bool) -> Denial | None:
        """Why the circuits that were last seen forbid an attempt, or None if they do not."""
        with self._lock:
            denial = breaker.check_circuits(self._circuits.of(scope), self.clock(), last_resort)
            if denial is not None and denial.reason == "resting":
                # Another worker may see it recover, so the next batch asks for its records.
                self._watched.update(self.names.health(scope))
            return denial

    def standing(self, scope: AttemptScope) -> HealthStatus:
        with self._lock:
            return breaker.standing(self._circuits.of(scope), self.clock())

    def accept(self, scope: AttemptScope, acquire: Acquire, decision: Decision) -> Permit | Denial:
        """Turn a decision into a denial, or into a permit that is held here until it is settled."""
        if decision.reason is not None:
            wait = None if decision.wait is None else decision.wait / 1000
            meter = None if decision.meter is None else scope.meters[decision.meter]
            return Denial(decision.reason, wait, meter)
        lease = acquire.lease
        if acquire.quote is not None:
            lease.reserved, lease.ends = acquire.quote.at(decision.allowance), decision.ends
        with self._lock:
            for key in decision.probes:
                circuit = self._circuits.setdefault(key, Circuit())
                circuit.probe, circuit.probe_until = lease.id, math.inf
            receipt = self._hold(scope, lease, decision.probes, shared=True)
        return Permit(scope, decision.probes, receipt, decision.allowance)

    def take_locally(self, scope: AttemptScope, lease: Lease, last_resort: bool) -> Permit | Denial:
        """Decide without Redis, from this process's own circuits and counts."""
        with self._lock:
            now = self.clock()
            denial = self.check_health(scope, last_resort)
            if denial := denial or self._meters.check(scope.meters, lease.tokens, now):
                return denial
            probes = self._circuits.start(scope, lease.id, now)
            return Permit(scope, probes, self._hold(scope, lease, probes, shared=False))

    def settle(self, permit: Permit, result: AttemptResult) -> None:
        receipt: Receipt = permit.receipt
        lease, scope, now = receipt.lease, permit.scope, self.clock()
        update = Settle.of(lease, now, scope, result)
        with self._lock:
            if receipt.settled:
                return
            receipt.settled = True
            self._held.pop(lease.id, None)
            self._meters.release(receipt.slots, result.tokens)
            transition = self._circuits.end(scope, lease.id, result, now)
            if not self.away:
                # The order of events in Redis decides which worker logs a transition.
                self._outbox.append(_Pending(update, scope))
                return
            if transition is not None:
                transition.log(scope)
            if receipt.shared:
                self._outbox.append(_Pending(update))
            elif any(meter.requests or meter.tokens for meter in lease.meters):
                update.outcomes = (NEUTRAL, NEUTRAL)
                self._unshared.append(update)
                while self._unshared[0].at < millis(now - WINDOW):
                    self._unshared.popleft()

    def pause(self, scope: AttemptScope, seconds: float) -> None:
        with self._lock:
            now = self.clock()
            self._circuits.pause(scope, now + seconds)
            if not self.away:
                key, keep = self.names.health(scope)[1], millis(seconds + breaker.FORGET_AFTER)
                self._outbox.append(_Pending(Pause(key, millis(now), millis(seconds), keep)))

    def release_unused(self, lease: Lease) -> None:
        """Undo whatever Redis may have reserved for an attempt that will not be made."""
        with self._lock:
            update = Settle(lease, millis(self.clock()), Charge(), (NEUTRAL, NEUTRAL), unsent=True)
            self._outbox.append(_Pending(update))

    # What a loop's sender does.

    def wake(self, queue: str | None = None) -> None:
        """Wake the calls that wait in one queue or in all, and leave the queues in which none waits."""
        with self._lock:
            deserted = self.waitlist.wake(queue)
            if not self.away:
                self._outbox.extend(_Pending(Leave(name)) for name in deserted)

    def renew_if_due(self) -> None:
        with self._lock:
            if not self.away and self.clock() - self._renewed_at >= self.lease_seconds / 4:
                self._renew()

    def should_flush(self) -> bool:
        """Whether a loop that is closing should try to send the outbox.

        In an outage it tries only if there is something new. Otherwise a program that runs a loop for each
        call would wait for the timeout at the end of every one.
        """
        with self._lock:
            tried, self._tried_through = self._tried_through, self._first + len(self._outbox)
            return self.owes and (not self.is_known_away or tried < self._tried_through)

    def batch(self, acquires: list[Acquire]) -> tuple[set[str], Batch]:
        """The next batch, and the keys that it touches.

        It repeats any update that another loop is still sending, because a request must not overtake an
        earlier release. For the same reason it has no requests unless the whole outbox fits.
        """
        with self._lock:
            updates = [pending.update for pending in itertools.islice(self._outbox, BATCH_SIZE)]
            if len(updates) < len(self._outbox):
                acquires = []
            snapshots, self._snapshots = self._snapshots, {}
            keys = {*self.names.of_worker(self.id), *self._watched, *snapshots}
            self._watched.clear()
            for message in (*updates, *[acquire.lease for acquire in acquires]):
                keys.update(message.keys())
            batch = Batch(
                id=self.new_id(),
                prefix=self.names.prefix,
                worker=self.id,
                epoch=self._epoch,
                sent=millis(self.clock()),
                lease=millis(self.lease_seconds),
                first=self._first,
                updates=updates,
                acquires=acquires,
                health=self.names.health_among(keys),
                snapshots=snapshots,
                spending=self._backup.to_send(keys, BATCH_SIZE) if self._backup else {},
                wants_store=bool(self._backup),
            )
        for account in batch.spending:
            keys.update((account, f"{account}:leases"))
        return keys, batch

    def confirm(self, batch: Batch, reply: Reply) -> None:
        """Take in a reply, and complete its decisions with what the breaker says."""
        with self._lock:
            circuits, transitions = self._replay(reply)
            while self._first < batch.first + len(batch.updates):
                update, scope = self._outbox.popleft()
                self._first += 1
                if scope is not None and isinstance(update, Settle) and update.lease.id in transitions:
                    transitions[update.lease.id].log(scope)
            if circuits or self._circuits:
                self._copy_circuits(batch.health, circuits, reply.now)
                for acquire in batch.acquires:
                    self._apply_breaker(acquire, circuits, reply)
            self._recover(batch, reply)

    def abandon(self, batch: Batch) -> None:
        """Give up on a batch that got no reply. Its requests get new ids, so that they can be sent again."""
        with self._lock:
            self._epoch += 1
            for acquire in batch.acquires:
                self.release_unused(acquire.lease)
                acquire.lease = msgspec.structs.replace(acquire.lease, id=self.new_id())

    def fail(self, problem: str) -> None:
        with self._lock:
            self._failed_at = self.clock()
            if not self.away:
                self.away = True
                log.warning(
                    "Redis at %s is away (%s): health and limits are local, and budgeted calls are refused",
                    self._place,
                    problem,
                )
                self.wake()

    def _hold(self, scope: AttemptScope, lease: Lease, probes: tuple[str, ...], shared: bool) -> Receipt:
        now = self.clock()
        if now - self._swept_at > WINDOW:
            self._swept_at = now
            self._circuits.sweep(now)
            self._meters.sweep(now)
        lease.began = millis(now)
        receipt = Receipt(lease, self._meters.reserve(scope.meters, lease.tokens, now), shared)
        if lease.meters or lease.tenant_budget or probes:
            self._held[lease.id] = receipt
        return receipt

    def _renew(self) -> None:
        self._renewed_at = self.clock()
        for receipt in list(self._held.values()):
            receipt.shared = True
            self._outbox.append(_Pending(Renew(receipt.lease)))

    def _replay(self, reply: Reply) -> tuple[dict[str, Circuit], dict[str, Transition]]:
        """The reply's circuits by key, and the transitions in their logs by attempt."""
        circuits, transitions = {}, {}
        for records in reply.missed.values():
            for record in records.values():
                transitions.update(replay(record, reply.now)[1])
        for key, record in reply.health.items():
            circuits[key], caused = replay(record, reply.now)
            transitions.update(caused)
            if snapshot := Snapshot.of(record, circuits[key], reply.now):
                self._snapshots[key] = snapshot
        return circuits, transitions

    def _apply_breaker(self, acquire: Acquire, circuits: dict[str, Circuit], reply: Reply) -> None:
        lease = acquire.lease
        if (decision := reply.decisions.get(lease.id)) is None:
            return
        own = {self.names.digest_in(key): circuits[key] for key in lease.health if key in circuits}
        decision.probes = tuple(key for key, circuit in own.items() if circuit.probe == lease.id)
        if denial := breaker.check_circuits(list(own.values()), reply.now, acquire.last_resort, lease.id):
            reply.decisions[lease.id] = Decision(denial.reason, denial.wait)
            if decision.reason is None and (lease.meters or lease.tenant_budget or decision.probes):
                self.release_unused(lease)

    def _copy_circuits(self, keys: set[str], circuits: dict[str, Circuit], server_now: int) -> None:
        """Bring the local circuits up to date with those in Redis."""
        now = self.clock()

        def local_time(server_time: float) -> float:
            return now + (server_time - server_now) / 1000

        # A local circuit is newer than the reply if the end of an attempt on it is still in the outbox.
        newer: set[str] = set()
        for update, _ in list(itertools.islice(self._outbox, BATCH_SIZE)):
            if isinstance(update, Settle) and not update.unsent:
                newer.update(update.lease.health)
        for key in keys - newer:
            digest, shared = self.names.digest_in(key), circuits.get(key, Circuit())
            local = self._circuits.setdefault(digest, Circuit())
            local.failures, local.failed_at = shared.failures, now
            local.rest_until = None if shared.rest_until is None else local_time(shared.rest_until)
            # A wait that the provider asked for is never shortened, since Redis may have missed it.
            local.held_until = max(local.held_until, local_time(shared.held_until))
            local.spent_until = max(local.spent_until, local_time(shared.spent_until))
            if local.probe_until != math.inf:  # This worker's own probe lasts until it is settled.
                is_probed = shared.probe_until > server_now and not shared.probe.startswith(self.id)
                local.probe_until = now + _PROBE_TRUSTED if is_probed else breaker.NEVER
            if local.is_blank(now):
                del self._circuits[digest]

    def _recover(self, batch: Batch, reply: Reply) -> None:
        """Notice the end of an outage or a loss of data, and put back what Redis may lack."""
        store_changed = self._backup.learn(batch, reply)
        # Redis keeps a worker's record for a day, so one that is missing sooner was lost.
        silence = None if self._answered_at is None else batch.sent - millis(self._answered_at)
        data_lost = not reply.known and silence is not None and 0 <= silence < millis(DAY)
        self._answered_at = self.clock()
        if self.away:
            log.info("Redis at %s is back", self._place)
            self._outbox.extend(map(_Pending, self._unshared))
            self._unshared.clear()
        if data_lost:
            message = "Redis at %s has lost its data: workers restore the spending that they last saw"
            log.warning(message, self._place)
        if self.away or data_lost or store_changed:
            self.away = False
            self._renew()


class SpendingBackup:
    """The spending that this process last saw in Redis, kept to put back if Redis loses it."""

    def __init__(self) -> None:
        self._accounts: OrderedDict[str, Spending] = OrderedDict()  # The least recently used is first.
        self._store: str | None = None
        self.due: OrderedDict[str, None] = OrderedDict()  # These are sent even if no call touches them.

    def __bool__(self) -> bool:
        return bool(self._accounts)

    def to_send(self, touched: Iterable[str], most_due: int) -> dict[str, Spending]:
        keys = (*touched, *itertools.islice(self.due, most_due))
        return {key: self._accounts[key] for key in keys if key in self._accounts}

    def learn(self, batch: Batch, reply: Reply) -> bool:
        """Keep a reply's spending, and say whether Redis may have lost data since the last reply."""
        accounts, changed = self._accounts, False
        for key in batch.spending:
            self.due.pop(key, None)
        if reply.store is not None:
            changed, self._store = self._store not in (None, reply.store), reply.store
        if changed:
            self.due = OrderedDict.fromkeys(key for key, seen in accounts.items() if seen.ends > reply.now)
        for key, spending in reply.spending.items():
            if spending.generations:
                accounts[key] = _merged(accounts.get(key, spending), spending)
                accounts.move_to_end(key)
        while accounts and (len(accounts) > MOST_ACCOUNTS or next(iter(accounts.values())).ends <= reply.now):
            self.due.pop(accounts.popitem(last=False)[0], None)
        return changed


def _merged(old: Spending, new: Spending) -> Spending:
    """The replies to two loops can come in either order, so the newer one is not simply taken."""
    if old.ends != new.ends:
        old = new = max(old, new, key=lambda spending: spending.ends)
    generations = {**old.generations}
    for name, subtotal in new.generations.items():
        generations[name] = max(subtotal, generations.get(name, subtotal), key=_numbers)
    if len(generations) > MOST_GENERATIONS:  # Those that spent the most are kept.
        generations = dict(
            heapq.nlargest(MOST_GENERATIONS, generations.items(), key=lambda item: _numbers(item[1])[1:])
        )
    return Spending(old.per, old.ends, generations)


def _numbers(subtotal: Subtotal) -> list[int]:
    return [*map(int, subtotal)]
