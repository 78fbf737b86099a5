"""What a worker and the script say to each other, and the keys that each message touches.

Times are whole milliseconds. A field that is None is left out, and so is nil in Lua.
"""

from typing import Literal

import msgspec

from llmclient.state.interface import Charge, Claim, Quote, Result

FORMAT = 1

# A provider may report any number. These are past every real one, and keep the script's sums exact.
_MOST_TOKENS = 10**12
_MOST_NANOS = 2**53
_MOST_SECONDS = 10**9


def millis(seconds: float) -> int:
    return round(min(seconds, _MOST_SECONDS) * 1000)


def _tokens(count: int) -> int:
    return max(0, min(count, _MOST_TOKENS))


def bounded(quote: Quote) -> Quote:
    return msgspec.structs.replace(quote, least=_tokens(quote.least), most=_tokens(quote.most))


class Meter(msgspec.Struct, omit_defaults=True):
    key: str
    concurrency: int | None = None
    requests: int | None = None
    tokens: int | None = None


class Purse(msgspec.Struct, omit_defaults=True):
    key: str
    per: str
    tokens: str | None = None  # As digits, since Lua would round a large number.
    nanos: str | None = None


class Lease(msgspec.Struct, omit_defaults=True):
    """All that an attempt holds, so that it can be settled or put back on a server that has lost it."""

    id: str
    began: int
    tokens: int
    health: tuple[str, str]  # The endpoint's key and the credential's.
    meters: list[Meter]
    purse: Purse | None = None
    reserved: Charge | None = None
    ends: int | None = None  # Of the budget's period, on the server's clock.

    def keys(self) -> list[str]:
        keys = [*self.health]
        for meter in self.meters:
            keys += (f"{meter.key}:busy", f"{meter.key}:window", f"{meter.key}:tokens", f"{meter.key}:queue")
        if (purse := self.purse) is not None:
            keys += (purse.key, f"{purse.key}:leases", f"{purse.key}:queue")
        return keys

    def queues(self) -> list[str]:
        return [f"{limit.key}:queue" for limit in (*self.meters, self.purse) if limit is not None]


class Names:
    """One script must reach a provider's keys and a tenant's, so the braces put all in one cluster slot."""

    def __init__(self, prefix: str) -> None:
        self.prefix = f"{{{prefix}}}:v{FORMAT}:"

    def health(self, claim: Claim) -> tuple[str, str]:
        return f"{self.prefix}health:{claim.endpoint}", f"{self.prefix}health:{claim.credential}"

    def digest_in(self, health_key: str) -> str:
        return health_key.removeprefix(f"{self.prefix}health:")

    def of_worker(self, worker: str) -> tuple[str, str]:
        return f"{self.prefix}worker:{worker}", f"{self.prefix}superseded"

    def bell(self, worker: str) -> str:
        return f"{self.prefix}bell:{worker}"

    def lease(self, name: str, began: float, claim: Claim, tokens: int) -> Lease:
        lease = Lease(name, millis(began), _tokens(tokens), self.health(claim), [])
        for meter in claim.meters:
            key, limits = f"{self.prefix}limit:{meter.key}", meter.limits
            lease.meters.append(
                Meter(key, limits.concurrency, limits.requests_per_minute, limits.tokens_per_minute)
            )
        if (purse := claim.purse) is not None:
            caps = [None if cap is None else str(cap) for cap in (purse.tokens, purse.nanos)]
            lease.purse = Purse(f"{self.prefix}budget:{purse.tenant}:{purse.per}", purse.per, *caps)
        return lease


class Ask(msgspec.Struct, omit_defaults=True):
    lease: Lease
    quote: Quote | None = None
    last_resort: bool = False
    waiting: bool = False  # The call stands in a line, so its worker is given a place in the queue.


class Settle(msgspec.Struct, tag="settle", omit_defaults=True):
    lease: Lease
    at: int
    verdict: str
    charge: Charge
    tokens: int | None = None
    hold: int | None = None
    rest: int | None = None
    rest_after: int | None = None
    unsent: bool = False  # Nobody received the grant, so not even a request is counted.

    @classmethod
    def of(cls, lease: Lease, at: float, claim: Claim, result: Result) -> "Settle":
        charge = Charge(_tokens(result.charge.tokens), max(0, min(result.charge.nanos, _MOST_NANOS)))
        settle = cls(lease, millis(at), result.verdict, charge)
        if result.tokens is not None:
            settle.tokens = _tokens(result.tokens)
        if result.hold:
            settle.hold = millis(result.hold)
        if result.verdict in ("endpoint", "credential") and (breaker := claim.breaker) is not None:
            settle.rest, settle.rest_after = millis(breaker.rest), 1 if result.rest_now else breaker.failures
        return settle

    def keys(self) -> list[str]:
        return self.lease.keys()


class Renew(msgspec.Struct, tag="renew"):
    lease: Lease

    def keys(self) -> list[str]:
        return self.lease.keys()


class Pause(msgspec.Struct, tag="pause"):
    key: str
    at: int
    span: int

    def keys(self) -> list[str]:
        return [self.key]


class Leave(msgspec.Struct, tag="leave"):
    queue: str

    def keys(self) -> list[str]:
        return [self.queue]


Update = Settle | Renew | Pause | Leave


Figure = tuple[str, str, str]  # Refunds, tokens and nano-dollars, as digits.


class Spending(msgspec.Struct, frozen=True, gc=False):
    """What an account has spent in one period, in each of its lives. lua/lives.lua explains those."""

    per: str
    ends: int
    lives: dict[str, Figure]


class Batch(msgspec.Struct):
    prefix: str
    worker: str
    era: int
    sent: int
    lease: int
    first: int  # The number of the first update.
    updates: list[Update]
    asks: list[Ask]
    looks: list[str]  # Health keys to report on, beside those of the updates and asks.
    stamp: str  # Unique to this batch. It names any life that the batch begins.
    seen: dict[str, Spending]  # By account, for Redis to put back whatever it has lost of it.
    remembers: bool  # The worker has seen some spending, so the reply must name the store.


class Verdict(msgspec.Struct):
    """A grant, unless it has a reason."""

    reason: (
        Literal["held", "resting", "spent", "concurrency", "requests", "tokens", "budget", "reserved"] | None
    ) = None
    wait: float | None = None
    meter: int | None = None
    allowance: int = 0
    ends: int | None = None
    probes_endpoint: bool = False
    probes_credential: bool = False


class Health(msgspec.Struct):
    failures: int = 0
    rest: float | None = None
    held: float = 0
    spent: float = 0
    probed: bool = False


class Reply(msgspec.Struct):
    known: bool  # The server had a record of this worker.
    verdicts: dict[str, Verdict]
    health: dict[str, Health]  # A key that is left out is healthy.
    news: dict[int, int]  # By update: the failures that began a rest, or 0 for a recovery.
    now: int
    spending: dict[str, Spending]  # Of each account that the batch touched.
    store: str | None = None  # It changes whenever Redis may have lost data.
