"""The rules of limits and budgets, apart from where their counters are stored.

Both reserve first and settle later. An attempt is admitted on an estimate of what it will use, and the real
figure replaces the estimate when the attempt ends. It counts in the minute, day or month in which it began.

Nothing here reads a clock, takes a lock or does I/O. A store must check and reserve in one atomic step, so
Redis runs these two checks itself, in redis/lua/limits.lua and redis/lua/budgets.lua.
"""

from datetime import UTC, datetime, timedelta
from typing import Literal, Protocol

from llmclient.state.interface import Account, Charge, Denial, Meter, Quote, TenantBudget

WINDOW = 60.0  # Seconds over which requests and tokens are counted.
MOST_TOKENS = 10**12  # A provider may report any number. This exceeds every real one.


class Usage(Protocol):
    """One meter's attempts in flight, and the requests and tokens that began in the last `WINDOW`."""

    in_flight: int
    tokens: int

    @property
    def requests(self) -> int: ...

    @property
    def oldest(self) -> float:
        """When the first of those requests began. It is read only if there is one."""


def bounded_tokens(count: int) -> int:
    """A count that a store with numbers of a fixed size can add up exactly."""
    return max(0, min(count, MOST_TOKENS))


def check_limits(meter: Meter, usage: Usage, tokens: int, now: float) -> Denial | None:
    """Why an attempt of so many tokens does not fit now, or None if it does."""
    limits = meter.limits
    if limits.requests_per_minute and usage.requests >= limits.requests_per_minute:
        return Denial("requests", usage.oldest + WINDOW - now, meter)
    # A request that is larger than the whole limit goes when the window is empty, rather than never.
    if limits.tokens_per_minute and usage.tokens and usage.tokens + tokens > limits.tokens_per_minute:
        return Denial("tokens", usage.oldest + WINDOW - now, meter)
    if limits.concurrency and usage.in_flight >= limits.concurrency:
        return Denial("concurrency", None, meter)
    return None


def check_budget(
    tenant_budget: TenantBudget, quote: Quote, spent: Charge, reserved: Charge, seconds_left: float
) -> int | Denial:
    """The most tokens that the answer may have, or why the attempt does not fit in the budget.

    The allowance depends only on settled spending, so that attempts in flight never shorten an answer.
    """
    allowance = _longest_answer(tenant_budget, quote, spent)
    if allowance < quote.least:
        return Denial("budget", seconds_left)
    if _longest_answer(tenant_budget, quote, spent.plus(reserved)) < allowance:
        return Denial("reserved", None)
    return allowance


def check_hold(tenant_budget: TenantBudget, amount: Charge, account: Account, now: float) -> Denial | None:
    """Why a fixed amount does not fit in the budget, or None if it does."""
    quote, seconds_left = Quote.exactly(amount), account.ends - now
    allowed = check_budget(tenant_budget, quote, account.spent, account.reserved, seconds_left)
    return allowed if isinstance(allowed, Denial) else None


def period_end(per: Literal["day", "month"], now: float) -> float:
    """The Unix time at which the UTC day or month that holds `now` ends."""
    today = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if per == "day":
        return (today + timedelta(days=1)).timestamp()
    return (today.replace(day=1) + timedelta(days=31)).replace(day=1).timestamp()


def _longest_answer(tenant_budget: TenantBudget, quote: Quote, used: Charge) -> int:
    """The result is negative if the prompt alone does not fit."""
    longest = quote.most
    if tenant_budget.tokens is not None:
        longest = min(longest, tenant_budget.tokens - used.tokens - quote.tokens)
    if tenant_budget.nanos is not None:
        left = tenant_budget.nanos - used.nanos - quote.nanos
        if left < 0 or quote.nanos_per_token:
            longest = min(longest, left // max(1, quote.nanos_per_token))
    return longest
