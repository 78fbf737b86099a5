"""The one interface to what calls share: health, limits and budgets."""

import logging
import math
from decimal import Decimal
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from llmclient.core.policies import Breaker, Budget, Limits, is_seconds
from llmclient.errors import ConfigurationError
from llmclient.state.waiting import WaitQueues

log = logging.getLogger("llmclient")

NANOS = 10**9  # Money is counted in whole billionths of a dollar.
HOLD_SECONDS = 48 * 3600  # No vendor runs a batch for longer.


def check_seconds(owner: str, **options: float) -> None:
    """Raises `ConfigurationError` unless each option is a positive, finite number."""
    for name, value in options.items():
        if not is_seconds(value) or math.isinf(value):
            raise ConfigurationError(f"{owner}'s {name} must be a positive number of seconds, not {value!r}")


class Meter(msgspec.Struct, frozen=True):
    """Limits, and the key that their use is counted under."""

    key: str
    limits: Limits
    own: bool = False  # The limits are a tenant's, not a provider's.


class TenantBudget(msgspec.Struct, frozen=True):
    """A tenant's budget. What is reserved counts as spent until it is settled."""

    tenant: str
    per: Literal["day", "month"]
    tokens: int | None
    nanos: int | None

    @classmethod
    def of(cls, tenant: str, budget: Budget) -> "TenantBudget":
        return cls(
            tenant,
            budget.per,
            budget.tokens,
            None if budget.usd is None else int(Decimal(budget.usd) * NANOS),
        )


class Charge(NamedTuple):
    tokens: int = 0
    nanos: int = 0

    def plus(self, other: "Charge") -> "Charge":
        return Charge(self.tokens + other.tokens, self.nanos + other.nanos)

    def minus(self, other: "Charge") -> "Charge":
        return Charge(self.tokens - other.tokens, self.nanos - other.nanos)


class Account(msgspec.Struct, omit_defaults=True):
    """One tenant's spending in one day or month."""

    ends: float  # In Unix seconds.
    spent: Charge = Charge()
    reserved: Charge = Charge()
    held: Charge = Charge()  # The part of `reserved` that is in holds. Only `State.account` works it out.

    def reserve(self, amount: Charge) -> None:
        self.reserved = self.reserved.plus(amount)

    def settle(self, reserved: Charge, charge: Charge) -> None:
        """Put an attempt's charge in the place of what it reserved."""
        self.reserved, self.spent = self.reserved.minus(reserved), self.spent.plus(charge)


class Quote(msgspec.Struct, frozen=True):
    """The most that an attempt can use: its prompt, and an answer of `least` to `most` tokens.

    It is allowed the longest answer that the settled spending leaves room for.
    """

    tokens: int
    nanos: int
    nanos_per_token: int
    least: int
    most: int

    @classmethod
    def exactly(cls, amount: Charge) -> "Quote":
        return cls(amount.tokens, amount.nanos, 0, 0, 0)

    def at(self, allowance: int) -> Charge:
        return Charge(self.tokens + allowance, self.nanos + allowance * self.nanos_per_token)


class AttemptScope(msgspec.Struct, frozen=True):
    """The circuits, limits and budget that an attempt must pass. Keys are digests, with no secret."""

    label: str  # For the log.
    endpoint: str  # The health of the endpoint and model.
    credential: str  # The health of one key there.
    breaker: Breaker | None
    meters: tuple[Meter, ...]  # The provider's, and then the tenant's.
    line: str  # Where all tenants queue for this provider.
    tenant: str | None = None
    tenant_budget: TenantBudget | None = None


class Permit(msgspec.Struct, frozen=True):
    """Permission to send one attempt. It must be settled exactly once."""

    scope: AttemptScope
    probes: tuple[str, ...] = ()  # The keys whose rest this attempt may end.
    receipt: Any = None  # The state's own record of what was reserved.
    allowance: int = 0  # Under a budget, the most tokens that the answer may have.


Reason = Literal[
    "held", "resting", "spent", "concurrency", "requests", "tokens", "budget", "reserved", "unchecked"
]


class Denial(msgspec.Struct, frozen=True):
    """Why an attempt may not go. `wait` is how long until a retry may help, or None until a release.

    `held` is a Retry-After, and `spent` a pause. `budget` means that too little is left, `reserved` that
    the rest is reserved by attempts in flight, and `unchecked` that the budget's store is away.
    """

    reason: Reason
    wait: float | None
    meter: Meter | None = None
    batches: Charge | None = None  # For `reserved`: what vendors' batches hold, if that alone is too much.


UNCHECKED = Denial("unchecked", None)


class AttemptResult(msgspec.Struct, frozen=True):
    """How an attempt ended."""

    verdict: Literal["healthy", "neutral", "endpoint", "credential"]  # The last two say what failed.
    tokens: int | None = None  # Really used, if known.
    rest_now: bool = False
    hold: float | None = None  # Seconds for which the provider asked to be left alone.
    charge: Charge = Charge()  # Takes the place of what was reserved from the budget.


class HealthStatus(msgspec.Struct, frozen=True):
    state: Literal["healthy", "resting", "probing", "held"] = "healthy"
    failures: int = 0
    wait: float = 0


class State(Protocol):
    """Safe to call from any thread and loop. Only `take` may wait, so cancellation cannot lose a slot."""

    lines: (
        WaitQueues  # This process's queues. They are here so that one client's release wakes another's call.
    )

    async def take(
        self, scope: AttemptScope, tokens: int, quote: Quote | None, last_resort: bool
    ) -> Permit | Denial:
        """Check health, the budget and every meter and, in the same step, reserve.

        A last resort ignores resting. There is a quote exactly when the scope has a budget.
        """

    def settle(self, permit: Permit, result: AttemptResult) -> None: ...

    def pause(self, scope: AttemptScope, seconds: float) -> None:
        """The provider's headers say that this credential has nothing left for so long."""

    def standing(self, scope: AttemptScope) -> HealthStatus: ...

    async def account(self, budget: TenantBudget) -> Account | None:
        """A copy of the account for the budget's present period, or None if the store is away."""

    async def hold(self, budget: TenantBudget, name: str, amount: Charge) -> float | Denial:
        """Reserve for work that outlives this process, such as a vendor's batch. Return the period's end.

        It lasts until it is released or the period ends. After `HOLD_SECONDS` it counts as spent, since the
        vendor may have billed it, and a release corrects that. A name that is already known changes nothing.
        """

    async def release(self, budget: TenantBudget, name: str, ends: float, charge: Charge) -> bool:
        """Put a charge in the place of a hold, from any process. Return False if the store is away.

        Only the first release of a name counts, and only while the period that `ends` then still runs.
        """

    async def flush(self) -> None:
        """Wait until the attempts settled so far are stored, unless the store is away."""

    async def aclose(self) -> None:
        """Finish what is owed and close any connections. Later calls open new ones."""
