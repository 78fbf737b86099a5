"""What a budget reserves before an attempt, and what it is charged afterwards."""

import math
import time
from decimal import Decimal

from msgspec.structs import replace

from llmclient.chain.operation import Estimate
from llmclient.core.prices import Bill, PriceSource
from llmclient.core.response import Usage
from llmclient.providers.report import ReplyReport
from llmclient.state.interface import NANOS, Charge, Quote, TenantBudget

_LEAST_ANSWER = 16


def quote(estimate: Estimate, prices: PriceSource, budget: TenantBudget, tier: str | None = None) -> Quote:
    """The most that a request can use. `tier` is the one asked for, and the ordinary one may serve it."""
    prompt, most = estimate.most_prompt_tokens, estimate.most_answer_tokens or 0
    least = min(most, _LEAST_ANSWER) if estimate.is_elastic else most
    if budget.nanos is None:
        return Quote(prompt, 0, 0, least, most)
    now, tiers = time.time(), {None, "priority" if tier == "auto" else tier}

    def price(written: int, made: int) -> Decimal:
        usage = Usage(prompt, made, 0, written, web_searches=estimate.searches)
        return max(prices.cost(usage, None, now, 0, served) or Decimal(0) for served in tiers)

    plain = price(0, 0)
    per_token = (price(0, most) - plain) / most if most else Decimal(0)
    return Quote(prompt, _nanos(max(plain, price(prompt, 0))), _nanos(per_token), least, most)


def is_counted(report: ReplyReport) -> bool:
    """Whether the provider has said all that the attempt used."""
    return report.is_final and None not in (report.usage.input_tokens, report.usage.output_tokens)


def most_used(estimate: Estimate, report: ReplyReport) -> Usage:
    """The most that an attempt can have used, from what was sent and what has come back."""
    usage, received = report.usage, report.received_bytes()
    if estimate.most_answer_tokens is not None:
        received = min(received, estimate.most_answer_tokens)
    made = max(usage.output_tokens or 0, received)
    return replace(usage, input_tokens=usage.input_tokens or estimate.most_prompt_tokens, output_tokens=made)


def charge(budget: TenantBudget, usage: Usage, bill: Bill) -> Charge:
    cost = None if budget.nanos is None else bill.cost(usage)
    # A tenant's own endpoint can report any usage.
    return Charge(max(0, usage.total_tokens or 0), _nanos(cost or Decimal(0)))


def _nanos(dollars: Decimal) -> int:
    return math.ceil(dollars * NANOS)
