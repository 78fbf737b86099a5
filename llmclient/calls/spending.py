"""What a tenant has used of its budget."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Literal

import msgspec

from llmclient.errors import BudgetExceededError, ConfigurationError, InvalidRequestError
from llmclient.state.interface import NANOS, State, TenantBudget
from llmclient.tenants.tenant import Tenant


class Spend(msgspec.Struct, frozen=True, kw_only=True):
    """A tenant's spending in the present period of its budget.

    Args:
        tenant: The tenant's id.
        per: The kind of period, which is a UTC day or month.
        tokens: What its ended attempts were charged.
        usd: The same in dollars. It is None if the budget has no `usd`, since calls are then not priced.
        tokens_left: The cap less `tokens`, and at least 0. It is None if the budget has no such cap.
        usd_left: Likewise.
        tokens_reserved: How much of what is left is held by calls in flight.
        usd_reserved: The same in dollars, or None as for `usd`.
        resets_at: When the next period begins, in UTC.
    """

    tenant: str
    per: Literal["day", "month"]
    tokens: int
    usd: Decimal | None
    tokens_left: int | None
    usd_left: Decimal | None
    tokens_reserved: int
    usd_reserved: Decimal | None
    resets_at: datetime


async def read_spend(state: State, tenant: Tenant) -> Spend:
    """Return a tenant's spending as the state has it now.

    Raises:
        InvalidRequestError: `tenant` is not a `Tenant`.
        ConfigurationError: The tenant has no budget, so its spending is not counted.
        BudgetExceededError: The state's store is away. Its `code` is "unchecked".
    """
    if not isinstance(tenant, Tenant):
        raise InvalidRequestError(f"spend needs a Tenant, not {type(tenant).__name__}")
    if tenant.budget is None:
        raise ConfigurationError(
            f"tenant {tenant.id} has no budget, and spending is counted only under one. Pass the Tenant that "
            "its calls use. To count without a real cap, give it a large one, such as Budget(usd=10**9)"
        )
    budget = TenantBudget.of(tenant.id, tenant.budget)
    account = await state.account(budget)
    if account is None:
        message = f"the spending of tenant {tenant.id} cannot be read while its store is away"
        raise BudgetExceededError(message, tenant=tenant.id, code="unchecked")
    spent, reserved = account.spent, account.reserved
    return Spend(
        tenant=tenant.id,
        per=budget.per,
        tokens=spent.tokens,
        usd=None if budget.nanos is None else _dollars(spent.nanos),
        tokens_left=None if budget.tokens is None else max(0, budget.tokens - spent.tokens),
        usd_left=None if budget.nanos is None else _dollars(max(0, budget.nanos - spent.nanos)),
        tokens_reserved=reserved.tokens,
        usd_reserved=None if budget.nanos is None else _dollars(reserved.nanos),
        resets_at=datetime.fromtimestamp(account.ends, UTC),
    )


def _dollars(nanos: int) -> Decimal:
    """Made from text, which is exact whatever precision the caller's decimal context has."""
    whole, fraction = divmod(nanos, NANOS)
    return Decimal(f"{whole}.{fraction:09}".rstrip("0"))
