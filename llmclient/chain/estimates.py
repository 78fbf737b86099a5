"""What to reserve before sending, under token limits and under a budget, and what to charge afterwards."""

import math
import time
from decimal import Decimal

from msgspec.structs import replace

from llmclient import codec
from llmclient.core.messages import message_bytes, text_bytes
from llmclient.core.response import Attempt, Usage
from llmclient.core.tools import tool_bytes
from llmclient.errors import ConfigurationError
from llmclient.providers.draft import Draft
from llmclient.providers.lookups.base import Lookup
from llmclient.state.interface import NANOS, Charge, Quote, TenantBudget
from llmclient.targets.target import Target
from llmclient.translate.request import Request

_LEAST_ANSWER = 16
_USUAL_ANSWER = 1000
_FRAMING = 32  # Tokens that a chat template adds to a prompt, and a quarter of that to each turn.
_TOOL_FRAMING = 600  # The instructions that providers add for tools or a schema.


def prompt_bytes(request: Request) -> int:
    size = text_bytes(request.system) + sum(map(message_bytes, request.messages)) + tool_bytes(request.tools)
    return size if request.schema is None else size + text_bytes(codec.to_text(request.schema))


def likely_tokens(request: Request) -> int:
    """For rate limits: a token for four bytes of prompt, and all that the answer may take."""
    given: int | None = None if request.limit_is_ours else request.settings.get("max_tokens")
    return prompt_bytes(request) // 4 + (0 if isinstance(request, Lookup) else given or _USUAL_ANSWER)


def _most_prompt_tokens(request: Request) -> int:
    """No token is shorter than a byte."""
    extras = _TOOL_FRAMING if request.tools or request.schema else 0
    return prompt_bytes(request) + _FRAMING + _FRAMING // 4 * len(request.messages) + extras


def no_price(target: Target) -> ConfigurationError:
    return ConfigurationError(
        f"a dollar budget needs a price for {target.scope.label}: "
        f"pass prices={{{target.provider.model!r}: Price(input, output)}} to the client"
    )


def quote(request: Request, target: Target, tenant_budget: TenantBudget, elastic: bool) -> Quote:
    """For budgets: the most that a request can use."""
    prompt = _most_prompt_tokens(request)
    most: int = request.settings.get("max_tokens", 0)
    least = min(most, _LEAST_ANSWER) if elastic else most
    if tenant_budget.nanos is None:
        return Quote(prompt, 0, 0, least, most)
    now = time.time()

    def price(written: int, made: int) -> Decimal:
        return target.price_source.cost(Usage(prompt, made, 0, written), None, now) or Decimal(0)

    plain = price(0, 0)
    per_token = (price(0, most) - plain) / most if most else Decimal(0)
    return Quote(prompt, _nanos(max(plain, price(prompt, 0))), _nanos(per_token), least, most)


def is_counted(draft: Draft) -> bool:
    """Whether the provider has had its last word on what the attempt used."""
    usage = draft.usage
    return draft.finish_reason is not None and None not in (usage.input_tokens, usage.output_tokens)


def most_used(request: Request, draft: Draft) -> Usage:
    """The most that an attempt can have used, from what was sent and what has come back."""
    usage = draft.usage
    received = min(message_bytes(draft.message()), request.settings.get("max_tokens", math.inf))
    made = max(usage.output_tokens or 0, int(received))
    return replace(usage, input_tokens=usage.input_tokens or _most_prompt_tokens(request), output_tokens=made)


def charge(tenant_budget: TenantBudget, attempt: Attempt, request: Request, draft: Draft) -> Charge:
    """What an attempt that the provider took on has used of a budget."""
    usage = attempt.usage if is_counted(draft) else most_used(request, draft)
    cost = None if tenant_budget.nanos is None or attempt.bill is None else attempt.bill.cost(usage)
    # A tenant's own endpoint can report any usage.
    return Charge(max(0, usage.total_tokens or 0), _nanos(cost or Decimal(0)))


def _nanos(dollars: Decimal) -> int:
    return math.ceil(dollars * NANOS)
