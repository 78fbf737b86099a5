"""The tests of tests/state on Redis, and random histories on which both kinds of state must agree."""

import random
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from llmclient import Limits
from llmclient.state.interface import AttemptResult, Charge, Denial, Permit, Quote
from llmclient.state.redis import connection
from tests.state.test_budgets import *  # noqa: F403
from tests.state.test_clients import *  # noqa: F403
from tests.state.test_health import *  # noqa: F403
from tests.state.test_limits import *  # noqa: F403
from tests.state.test_spend import *  # noqa: F403
from tests.state.world import START, World, budgeted, fixed, scope, take

CLAIMS = [
    scope(),
    scope("second", concurrency=3, requests_per_minute=12),
    scope("third", tokens_per_minute=900, tenant="cafe", own=Limits(concurrency=2)),
    budgeted(tokens=2500, nanos=40_000, key="second", concurrency=3, requests_per_minute=12),
]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fresh", [False, True], ids=["one worker", "a new worker for each call"])
async def test_redis_decides_as_memory_does(world, seed, fresh):
    chance, model, state, open_ = random.Random(seed), World(), world.worker(), []
    for step in range(300):
        roll = chance.random()
        if roll < 0.5:
            if fresh:
                await world.deliver()
                state = world.worker()
            asked = chance.choice(CLAIMS)
            quote = asked.tenant_budget and Quote(
                30, chance.randrange(900), 20, chance.choice([16, 200]), 200
            )
            ask = (asked, chance.randrange(400), quote, chance.random() < 0.3)
            expected, got = await model.worker().take(*ask), await state.take(*ask)
            if isinstance(expected, Permit):
                assert (got.probes, got.allowance) == (expected.probes, expected.allowance), step
                open_.append((expected, state, got))
            else:
                assert got == expected, step
        elif roll < 0.85 and open_:
            expected, owner, got = open_.pop(chance.randrange(len(open_)))
            result = AttemptResult(
                chance.choice(["healthy", "neutral", "endpoint", "endpoint", "credential"]),
                chance.choice([None, 0, 50, 600]),
                chance.random() < 0.05,
                chance.choice([None] * 12 + [3]),
                Charge(chance.randrange(230), chance.randrange(4000)),
            )
            model.worker().settle(expected, result)
            owner.settle(got, result)
            if fresh:
                await owner.aclose()
        elif roll >= 0.85:
            seconds = chance.choice([1, 2, 5, 30])
            await model.advance(seconds)
            await world.advance(seconds)


@pytest.mark.parametrize("skew", [0, 301, -86_400, 86_400, 3 * 86_400, -400 * 86_400])
async def test_the_servers_clock_ends_a_period_whatever_the_workers_says(world, monkeypatch, skew):
    monkeypatch.setattr(connection, "time", SimpleNamespace(time=lambda: START + skew))
    state = world.worker()
    for per, left in (("day", 300), ("month", 300 + 86_400)):
        assert await take(state, budgeted(tokens=1, per=per), fixed(2)) == Denial("budget", left)


async def test_every_month_ends_on_time(world):
    state, shop = world.worker(), budgeted(tokens=1, per="month")
    years = [*range(2029, 2034), 2100, 2400]
    for year, month in [(year, month) for year in years for month in range(1, 13)]:
        start = datetime(year, month, 1, tzinfo=UTC).timestamp()
        end = datetime(year + month // 12, month % 12 + 1, 1, tzinfo=UTC).timestamp()
        for world.now, left in ((start, end - start), (end - 0.001, 0.001)):
            assert await take(state, shop, fixed(2)) == Denial("budget", left)
