"""What a worker and the script say to each other, and the keys that each message touches.

Times and durations are whole milliseconds. A worker's clock is trusted only to say how long ago something
happened, and every stored time is on the server's clock. A field that is None is left out, and so is nil in
Lua. docs/scale.md lists the stored keys, whose names and fields must stay readable.

The script does not know the breaker's rules. It stores each circuit as a snapshot and a log:

1. When an attempt starts, is renewed or ends, the script appends an `Event` to its circuits' logs. Only a
   failure or a pause creates a record, so a healthy provider has none and nothing is logged for it.
2. The reply carries the records, and the worker calls `replay`. All workers see the events in one order, so
   they agree on which failure opened a circuit and which attempt is its probe, with no lock and no retry.
3. The worker's next batch brings the result back as a `Snapshot`, which replaces the events that it covers.
   If another worker's snapshot came first, this one is ignored and nothing is lost.
"""

import functools
from typing import Literal

import msgspec
from msgspec.structs import replace

from llmclient.files import percent_encode
from llmclient.state import breaker
from llmclient.state.breaker import Circuit, Outcome, Transition
from llmclient.state.interface import AttemptResult, AttemptScope, Charge, Quote, Reason
from llmclient.state.limits import MOST_TOKENS, bounded_tokens, period_end

FORMAT = 1
DAY = 86_400

# A provider may report any number. These caps exceed every real one, and keep Lua's sums exact.
_MOST_NANOS = 2**53
_MOST_SECONDS = 10**9

_LOG_FIELD = "events:1"  # The number is the version of `Event`. lua/health.lua has the same name.
_STALE_AFTER = 10_000  # An outcome that an outage delayed for this long says nothing of present health.


def millis(seconds: float) -> int:
    return round(min(seconds, _MOST_SECONDS) * 1000)


def bounded(quote: Quote) -> Quote:
    return replace(quote, least=bounded_tokens(quote.least), most=bounded_tokens(quote.most))


def bounded_charge(charge: Charge) -> Charge:
    return Charge(bounded_tokens(charge.tokens), max(0, min(charge.nanos, _MOST_NANOS)))


@functools.lru_cache(maxsize=4)
def calendar(day: int) -> bytes:
    """The boundaries of the days and months around a day, which is counted from 1970.

    Lua has no calendar. The script picks the period that holds the server's time, so a worker's clock need
    only be right to within a day.
    """
    boundaries = {}
    for per in ("day", "month"):
        ends = [period_end(per, (day - (2 if per == "day" else 32)) * DAY)]
        while ends[-1] < (day + 2) * DAY:
            ends.append(period_end(per, ends[-1]))
        boundaries[per] = [round(end * 1000) for end in ends]
    return msgspec.json.encode(boundaries)


class Limit(msgspec.Struct, omit_defaults=True):
    key: str
    concurrency: int | None = None
    requests: int | None = None
    tokens: int | None = None


class Account(msgspec.Struct, omit_defaults=True):
    key: str
    per: str
    tokens: str | None = None  # The caps are strings, because Lua would round a large number.
    nanos: str | None = None


class Lease(msgspec.Struct, omit_defaults=True):
    """All that an attempt holds, so that it can be settled or put back on a server that has lost it."""

    id: str
    began: int
    tokens: int
    health: tuple[str, str]  # The endpoint's key and the credential's.
    meters: list[Limit]
    tenant_budget: Account | None = None
    reserved: Charge | None = None
    ends: int | None = None  # When the budget's period ends, on the server's clock.

    def keys(self) -> list[str]:
        keys = [*self.health]
        for meter in self.meters:
            keys += (f"{meter.key}:busy", f"{meter.key}:window", f"{meter.key}:tokens", f"{meter.key}:queue")
        if (tenant_budget := self.tenant_budget) is not None:
            keys += (tenant_budget.key, f"{tenant_budget.key}:leases", f"{tenant_budget.key}:queue")
        return keys

    def queues(self) -> list[str]:
        return [f"{limit.key}:queue" for limit in (*self.meters, self.tenant_budget) if limit is not None]


class Names:
    """The names of keys. The braces put them all in one cluster slot, so that one script can reach them."""

    def __init__(self, prefix: str) -> None:
        self.prefix = f"{{{prefix}}}:v{FORMAT}:"

    def health(self, scope: AttemptScope) -> tuple[str, str]:
        return f"{self.prefix}health:{scope.endpoint}", f"{self.prefix}health:{scope.credential}"

    def health_among(self, keys: set[str]) -> set[str]:
        start = f"{self.prefix}health:"
        return {key for key in keys if key.startswith(start)}

    def digest_in(self, health_key: str) -> str:
        return health_key.removeprefix(f"{self.prefix}health:")

    def of_worker(self, worker: str) -> tuple[str, str]:
        return f"{self.prefix}worker:{worker}", f"{self.prefix}superseded"

    def wakeup_key(self, worker: str) -> str:
        return f"{self.prefix}bell:{worker}"

    def lease(self, name: str, began: float, scope: AttemptScope, tokens: int) -> Lease:
        lease = Lease(name, millis(began), bounded_tokens(tokens), self.health(scope), [])
        for meter in scope.meters:
            key, limits = f"{self.prefix}limit:{meter.key}", meter.limits
            lease.meters.append(
                Limit(key, limits.concurrency, limits.requests_per_minute, limits.tokens_per_minute)
            )
        if (tenant_budget := scope.tenant_budget) is not None:
            caps = [None if cap is None else str(cap) for cap in (tenant_budget.tokens, tenant_budget.nanos)]
            key = f"{self.prefix}budget:{percent_encode(tenant_budget.tenant)}:{tenant_budget.per}"
            lease.tenant_budget = Account(key, tenant_budget.per, *caps)
        return lease


class Hold(msgspec.Struct, omit_defaults=True):
    """A reservation that no worker owns. With a `charge` it is released, and otherwise it is taken."""

    name: str
    charge: Charge | None = None
    ends: int | None = None
    lasts: int | None = None  # In milliseconds.


class Acquire(msgspec.Struct, omit_defaults=True):
    """A request to begin an attempt."""

    lease: Lease
    quote: Quote | None = None
    last_resort: bool = False
    waiting: bool = False  # The call stands in a line, so its worker is given a place in the queue.
    read_only: bool = False  # Nothing begins, and the decision has the totals of the lease's account.
    hold: Hold | None = None  # Nothing begins, and this is done to the lease's account.


class Settle(msgspec.Struct, tag="settle", omit_defaults=True):
    """The end of an attempt."""

    lease: Lease
    at: int
    charge: Charge
    outcomes: tuple[Outcome, ...]  # There is one for each of the lease's health keys.
    tokens: int | None = None
    keep: int | None = None  # After a failure, the circuit's record must last for this long.
    unsent: bool = False  # The attempt was never made, so not even a request is counted.

    @classmethod
    def of(cls, lease: Lease, at: float, scope: AttemptScope, result: AttemptResult) -> "Settle":
        charge = bounded_charge(result.charge)
        settle = cls(lease, millis(at), charge, ())
        if result.tokens is not None:
            settle.tokens = bounded_tokens(result.tokens)
        for outcome in breaker.outcomes(scope, result):
            if outcome.kind == "failure":
                settle.keep = millis(max(outcome.hold, outcome.rest or 0) + breaker.FORGET_AFTER)
                rest = outcome.rest and millis(outcome.rest)
                outcome = Outcome("failure", millis(outcome.hold), rest, min(outcome.threshold, MOST_TOKENS))
            settle.outcomes += (outcome,)
        return settle

    def keys(self) -> list[str]:
        return self.lease.keys()


class Renew(msgspec.Struct, tag="renew"):
    """Extends a lease, or puts it back on a server that lacks it."""

    lease: Lease

    def keys(self) -> list[str]:
        return self.lease.keys()


class Pause(msgspec.Struct, tag="pause"):
    """A credential's rate limit has nothing left for `span`."""

    key: str
    at: int
    span: int
    keep: int

    def keys(self) -> list[str]:
        return [self.key]


class Leave(msgspec.Struct, tag="leave"):
    """Gives up the worker's place in a queue."""

    queue: str

    def keys(self) -> list[str]:
        return [self.queue]


Update = Settle | Renew | Pause | Leave


class Event(msgspec.Struct):
    """One line of a circuit's log."""

    type: Literal["start", "renew", "end", "pause"]
    id: str  # This names the attempt or, for a pause, the batch.
    at: int
    span: int = 0  # This is the length of the lease or of the pause.
    outcome: Outcome = breaker.NEUTRAL
    delay: int = 0  # The event reached Redis this long after it happened.


_decode_events = msgspec.json.Decoder(Event).decode_lines
Record = dict[str, str]  # A circuit's hash, as Redis stores it.


def replay(record: Record, now: int) -> tuple[Circuit, dict[str, Transition]]:
    """The circuit after its log's events, and the transitions that they caused, by attempt."""
    circuit = Circuit(
        failures=int(record.get("failures", 0)),
        failed_at=int(record.get("failed_at", now)),
        rest_until=int(record.get("rest_until", 0)) or None,
        held_until=int(record.get("held_until", 0)),
        spent_until=int(record.get("spent_until", 0)),
        probe=record.get("probe", ""),
        probe_until=int(record.get("probe_until", 0)),
    )
    transitions = {}
    for event in _decode_events(record.get(_LOG_FIELD, "")):
        match event.type:
            case "start":
                circuit.start(event.id, event.at, until=event.at + event.span)
            case "renew":
                circuit.renew(event.id, until=event.at + event.span)
            case "pause":
                circuit.spent_until = event.at + event.span
            case "end":
                is_stale = event.delay >= _STALE_AFTER
                outcome = replace(event.outcome, kind="neutral") if is_stale else event.outcome
                if transition := circuit.end(event.id, outcome, event.at):
                    transitions[event.id] = transition
    return circuit, transitions


class Snapshot(msgspec.Struct):
    """A circuit's fields, to store in place of the events that led to them."""

    events: str
    fields: Record
    blank: bool  # The record can be deleted.
    expires: int

    @classmethod
    def of(cls, record: Record, circuit: Circuit, now: int) -> "Snapshot | None":
        """Returns None if the record has no events to replace."""
        if not record.get(_LOG_FIELD):
            return None
        fields = {
            name: value if isinstance(value, str) else str(round(max(0, value or 0)))
            for name, value in msgspec.structs.asdict(circuit).items()
        }
        expires = round(circuit.last_active) + millis(breaker.FORGET_AFTER)
        return cls(record[_LOG_FIELD], fields, circuit.is_blank(now), expires)


Subtotal = tuple[str, str, str]  # Refunds, tokens and nano-dollars, as digits.


class Spending(msgspec.Struct, frozen=True, gc=False):
    """What an account has spent in one period, by generation. lua/budgets.lua explains generations."""

    per: str
    ends: int
    generations: dict[str, Subtotal]


class Batch(msgspec.Struct):
    """The script's input."""

    id: str  # It is unique, and names any generation that the batch begins.
    prefix: str
    worker: str
    epoch: int  # It rises whenever the worker gives up on a batch.
    sent: int
    lease: int
    first: int  # This is the sequence number of the first update.
    updates: list[Update]
    acquires: list[Acquire]
    health: set[str]  # The reply must have the records of these circuits.
    snapshots: dict[str, Snapshot]
    spending: dict[str, Spending]  # Redis puts back whatever it has lost of this.
    wants_store: bool  # The worker has spending to restore, so the reply must name the store.


class Decision(msgspec.Struct):
    """The answer to an `Acquire`, which is a permit unless it has a reason.

    The script decides on limits and the budget. The worker then adds what the breaker says.
    """

    reason: Reason | None = None
    wait: float | None = None
    meter: int | None = None  # This is the index of the meter that refused.
    allowance: int = 0
    ends: int | None = None
    probes: tuple[str, ...] = ()
    totals: tuple[str, ...] = ()  # Tokens and nano-dollars spent, and then reserved, as digits.


class Reply(msgspec.Struct):
    """The script's output."""

    now: int
    known: bool  # The server had a record of this worker.
    decisions: dict[str, Decision]  # They are keyed by lease id.
    health: dict[str, Record]  # A circuit that is left out is healthy.
    missed: dict[str, dict[str, Record]]  # This is the `health` of earlier replies that may have been lost.
    spending: dict[str, Spending]  # It has each account that the batch touched.
    store: str | None = None  # It changes whenever Redis may have lost data.
