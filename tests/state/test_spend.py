"""`client.spend`, and tenants' ids as keys, on every kind of state."""

from datetime import UTC, datetime
from decimal import Decimal, localcontext

import msgspec
import pytest

from llmclient import Budget, ConfigurationError, InvalidRequestError, Limits, LlmClient, Spend, Tenant
from tests.state.world import attempt, budgeted, charged, fixed, granted
from tests.support.formats import CHAT


def reader(world):
    return LlmClient("vllm:model", state=world.worker())


async def test_spend_gives_what_is_used_reserved_and_left_until_the_period_ends(world):
    state, scope = world.worker(), budgeted(tokens=100, nanos=2 * 10**9)
    shop = Tenant("shop", budget=Budget(tokens=100, usd=2))
    await attempt(state, scope, charged(30, 1_250_000_001), fixed(1))
    await granted(state, scope, fixed(20, 10**8))
    async with reader(world) as client:
        with localcontext(prec=3):
            spend = await client.spend(shop)
        assert spend == Spend(
            tenant="shop",
            per="day",
            tokens=30,
            usd=Decimal("1.250000001"),
            tokens_left=70,
            usd_left=Decimal("0.749999999"),
            tokens_reserved=20,
            usd_reserved=Decimal("0.1"),
            resets_at=datetime(2028, 2, 29, tzinfo=UTC),
        )
        await world.advance(300)
        fresh = await client.spend(shop)
    assert (fresh.tokens, str(fresh.usd), str(fresh.usd_left), fresh.tokens_reserved) == (0, "0", "2", 0)
    assert msgspec.to_builtins(fresh)["resets_at"] == "2028-03-01T00:00:00Z"


async def test_what_is_not_counted_is_none_and_what_is_left_is_never_negative(world):
    await attempt(world.worker(), budgeted(tokens=100, per="month"), charged(130), fixed(1))
    await world.deliver()
    async with reader(world) as client:
        spend = await client.spend(Tenant("shop", budget=Budget(tokens=100, per="month")))
        assert (spend.tokens, spend.tokens_left, spend.usd, spend.usd_left) == (130, 0, None, None)
        assert (await client.spend(Tenant("cafe", budget=Budget(usd=1)))).tokens_left is None
        with pytest.raises(ConfigurationError, match="shop has no budget"):
            await client.spend(Tenant("shop"))
        for slip in (None, "shop"):
            with pytest.raises(InvalidRequestError, match="Tenant"):
                await client.spend(slip)


async def test_ids_that_look_alike_have_their_own_spending(world, serve):
    ids = ["a", "A", "a:day", "a%3Aday", "a:day:leases", "{a}", "a'; --", "é", "e\u0301", "1", "01", "a "]
    tenants = [Tenant(id, limits=Limits(concurrency=1), budget=Budget(tokens=10**6)) for id in ids]
    async with LlmClient(CHAT.provider(serve(CHAT.answer("Hello"))), state=world.worker()) as client:
        for tenant in tenants:
            response = await client.generate("Hi", tenant=tenant)
            assert response.attempts[-1].tenant == tenant.id
            assert (await client.spend(tenant)).tokens == response.usage.total_tokens
