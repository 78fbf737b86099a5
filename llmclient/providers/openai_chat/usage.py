"""Token counts and reported costs, in both of OpenAI's formats."""

from decimal import Decimal
from typing import Any

import msgspec

from llmclient.core.prices import EXACT, dollars
from llmclient.core.response import Usage
from llmclient.providers.draft import Draft


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    audio_tokens: int | None = None
    reasoning_tokens: int | None = None


class OpenAIUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    total_tokens: int | None = None
    # The same counts, as other vendors name them.
    prompt_cache_hit_tokens: int | None = None
    num_cached_tokens: int | None = None
    cached_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    reasoning_tokens: int | None = None
    # What was billed, as OpenRouter, Perplexity, xAI and DeepInfra say it.
    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None
    cost_in_usd_ticks: Any = None
    estimated_cost: Any = None

    def report_to(self, draft: Draft) -> None:
        draft.usage = self._counts()
        if self.cost is not None or self.cost_in_usd_ticks is not None or self.estimated_cost is not None:
            draft.cost = self._cost()

    def _cost(self) -> Decimal | None:
        if (ticks := dollars(self.cost_in_usd_ticks)) is not None:
            return Decimal(f"{ticks:f}e-10")
        given = self.cost.get("total_cost") if isinstance(self.cost, dict) else self.cost
        cost = dollars(self.estimated_cost if given is None else given)
        if cost is None or not self.is_byok:
            return cost
        # With the caller's own key behind it, OpenRouter's `cost` is only its fee.
        details = self.cost_details if isinstance(self.cost_details, dict) else {}
        upstream = dollars(details.get("upstream_inference_cost"))
        return None if upstream is None else EXACT.add(cost, upstream)

    def _counts(self) -> Usage:
        sent = self.input_tokens if self.prompt_tokens is None else self.prompt_tokens
        made = self.output_tokens if self.completion_tokens is None else self.completion_tokens
        inputs = self.prompt_tokens_details or self.input_tokens_details or _NO_DETAILS
        outputs = self.completion_tokens_details or self.output_tokens_details or _NO_DETAILS
        reasoning = self.reasoning_tokens or outputs.reasoning_tokens
        # Some vendors count audio or reasoning in the total alone.
        if sent is not None and made is not None and (missing := (self.total_tokens or 0) - sent - made) > 0:
            if missing == inputs.audio_tokens:
                sent += missing
            else:
                made += missing
                reasoning = reasoning or missing
        read = self.prompt_cache_hit_tokens or self.num_cached_tokens or self.cached_tokens
        read = read or self.cache_read_input_tokens or inputs.cached_tokens
        written = self.cache_creation_input_tokens or inputs.cache_creation_input_tokens
        return Usage(sent, made, read, written or inputs.cache_write_tokens, reasoning)


_NO_DETAILS = _Details()
