"""Costs that a reply reports, and those of attempts that ended early."""

import math
from decimal import Decimal

import pytest

from llmclient import Budget, BudgetExceededError, LlmClient, MemoryState, Price, Tenant, provider
from tests.support.formats import ANTHROPIC, CHAT, RESPONSES, STALLED
from tests.support.server import Reply, json_reply

PRICES = {"test-model": Price(1000, 2000)}


def reporting(wire, **usage):
    body = wire.whole("Yes.")
    return json_reply(body | {"usage": body["usage"] | usage})


async def cost_of(spec, server, **options):
    async with LlmClient(provider(spec, base_url=server.url, api_key="k"), **options) as client:
        return (await client.generate("Hi")).cost


@pytest.mark.parametrize(
    ("spec", "reply"),
    [
        ("openrouter:openai/gpt-4o", reporting(CHAT, cost=0.0125)),
        (
            "openrouter:m",
            reporting(CHAT, cost=0.0025, is_byok=True, cost_details={"upstream_inference_cost": 0.01}),
        ),
        ("xai:grok-4", reporting(CHAT, cost_in_usd_ticks=125_000_000)),
        ("vllm:m", reporting(CHAT, estimated_cost=0.0125)),
        ("perplexity:sonar", reporting(RESPONSES, cost={"total_cost": 0.0125})),
        ("anthropic:claude-haiku-4-5", reporting(ANTHROPIC, cost=0.0125)),
        ("openai:gpt-4o", CHAT.answer("Yes.", headers={"x-litellm-response-cost": "1.25e-02"})),
    ],
)
async def test_a_reported_cost_wins_over_the_table_but_not_over_your_own_price(serve, spec, reply):
    assert await cost_of(spec, serve(reply)) == Decimal("0.0125")
    assert await cost_of(spec, serve(reply), prices={spec.partition(":")[0]: Price(0)}) == 0


@pytest.mark.parametrize("cost", [-1, "NaN", "lots", [1], 1e300])
async def test_a_cost_that_cannot_be_right_is_ignored(serve, cost):
    usual = await cost_of("openai:gpt-4o", serve(CHAT.answer("Yes.")))
    assert await cost_of("openai:gpt-4o", serve(reporting(CHAT, cost=cost))) == usual > 0


async def test_a_budget_is_charged_the_reported_cost(serve):
    adapter = provider("openai:gpt-4o", base_url=serve(reporting(CHAT, cost=1)).url, api_key="k")
    async with LlmClient(
        adapter, state=MemoryState(), defaults={"tenant": Tenant("a", budget=Budget(usd=1))}
    ) as client:
        await client.generate("Hi")
        with pytest.raises(BudgetExceededError):
            await client.generate("Hi")


async def test_a_write_to_the_one_hour_cache_costs_more(serve):
    async def cost(for_hour):
        writes = {
            "cache_creation_input_tokens": 1000,
            "cache_creation": {"ephemeral_1h_input_tokens": for_hour},
        }
        return await cost_of("anthropic:claude-haiku-4-5", serve(reporting(ANTHROPIC, **writes)))

    assert await cost(1000) - await cost(0) == Decimal("0.00075")  # Twice the input rate, against 1.25 times.


class Watched(MemoryState):
    def __init__(self):
        super().__init__()
        self.charged = []

    def settle(self, grant, result):
        self.charged.append(result.charge.nanos)
        super().settle(grant, result)


@pytest.mark.parametrize("ending", ["cancelled", "lost"])
async def test_an_attempt_that_ended_early_costs_what_its_budget_was_charged(serve, ending):
    first = serve(STALLED if ending == "cancelled" else Reply(end="hang"))
    chain = [CHAT.provider(first), CHAT.provider(serve(CHAT.answer("Yes.")))]
    attempts, state = [], Watched()
    async with LlmClient(chain, state=state, prices=PRICES, on_attempt=attempts.append) as client:
        for tenant in (Tenant("a", budget=Budget(usd=100)), None):
            async with client.generate_stream("Hi", tenant=tenant, max_tokens=50, hedge_after=0.2):
                pass
    budgeted, free = [attempt for attempt in attempts if attempt.provider == chain[0].name]
    assert (budgeted.outcome, budgeted.estimated) == (ending, True)
    assert math.ceil(budgeted.cost * 10**9) == state.charged[0] > 0
    assert (free.cost, free.estimated) == (budgeted.cost, True)


async def test_an_attempt_that_was_counted_or_turned_away_is_no_estimate(serve):
    chain = [CHAT.provider(serve(CHAT.failure(503))), CHAT.provider(serve(CHAT.answer("Yes.")))]
    async with LlmClient(chain, prices=PRICES) as client:
        attempts = (await client.generate("Hi")).attempts
    assert [(attempt.cost, attempt.estimated) for attempt in attempts] == [
        (0, False),
        (Decimal("0.025"), False),
    ]
