"""A budget holds over a batch, whatever becomes of the process that sent it."""

import pickle
import time
from decimal import Decimal

import anyio
import pytest

from llmclient import (
    Batch,
    Budget,
    BudgetExceededError,
    InvalidRequestError,
    LlmClient,
    MemoryState,
    Price,
    SqliteState,
    Tenant,
)
from tests.batches.running import leave_when, polled, run, texts
from tests.support.batches import adapter

ACME = Tenant("acme", budget=Budget(tokens=500, usd=1, per="month"))
OPTIONS = {"tenant": ACME, "max_tokens": 100}  # A prompt of one letter reserves 141 tokens, and uses 18.


def make(server, state):
    return LlmClient(adapter("anthropic", server), state=state, prices={"test-model": Price(2, 10)})


async def used(client):
    spend = await client.spend(ACME)
    return spend.tokens, spend.tokens_reserved


@pytest.fixture(params=["memory", "sqlite"])
def state(request, tmp_path):
    return MemoryState() if request.param == "memory" else SqliteState(tmp_path / "state.db")


async def test_a_job_goes_in_waves_that_fit_until_the_budget_is_spent(server, vendor, state):
    client = make(server, state)
    results = await run(client, ["a"] * 25, **OPTIONS)
    assert texts(results) == ["A"] * 20 + ["BudgetExceededError"] * 5
    assert max(map(len, vendor.submitted)) == 3
    assert await used(client) == (20 * 18, 0)
    assert (await client.spend(ACME)).usd == sum(r.response.cost for r in results[:20]) == Decimal("0.00092")


async def test_the_reservation_outlasts_the_process_and_its_lease(server, vendor, journal, tmp_path):
    vendor.is_paused = True
    await leave_when(
        polled(server), make(server, SqliteState(tmp_path / "s.db")), list("abc"), journal=journal, **OPTIONS
    )
    later = make(server, SqliteState(tmp_path / "s.db", clock=lambda: time.time() + 60))
    assert await used(later) == (0, 423)
    with pytest.raises(BudgetExceededError, match="reserved"):
        await later.generate("d", **OPTIONS)
    vendor.is_paused = False
    for _ in range(2):
        assert texts(await run(later, list("abc"), journal=journal, **OPTIONS)) == list("ABC")
        assert await used(later) == (54, 0)


async def test_a_state_in_memory_is_told_again_after_a_restart(server, vendor, journal):
    vendor.is_paused = True
    await leave_when(polled(server), make(server, MemoryState()), ["a"], journal=journal, **OPTIONS)
    server.requests.clear()
    await leave_when(polled(server), later := make(server, MemoryState()), ["a"], journal=journal, **OPTIONS)
    assert await used(later) == (0, 141)


async def test_a_job_that_is_cancelled_and_not_collected_is_charged_its_most(server, vendor, state):
    vendor.is_paused = True
    await leave_when(polled(server), client := make(server, state), ["a"], **OPTIONS)
    assert await used(client) == (141, 0)


async def test_a_submitted_job_is_charged_once_however_often_it_is_read(server, vendor, state):
    async with make(server, state) as client:
        with pytest.raises(BudgetExceededError):
            await client.submit_batch(list("abcd"), **OPTIONS)
        job = await client.submit_batch(list("ab"), **OPTIONS)
        assert (await used(client), len(vendor.jobs)) == ((0, 282), 1)
        for _ in range(2):
            with anyio.fail_after(10):
                assert len([result async for result in client.open_batch(job.id, tenant=ACME).results()]) == 2
            assert await used(client) == (36, 0)


@pytest.mark.parametrize("options", [OPTIONS, {"tenant": ACME}], ids=["max_tokens", "open-ended"])
async def test_the_deadline_ends_the_wait_for_a_budget_that_another_batch_holds(
    server, state, caplog, options
):
    client = make(server, state)
    await client.submit_batch(list("abc"), **OPTIONS)
    [result] = await run(client, ["d"], Batch(poll=0.002, deadline=0.2), **OPTIONS)
    assert result.error.code == "batch_reserved"
    assert caplog.text.count("has 423 tokens or $0.0016 reserved by batches") == 1
    with anyio.fail_after(5), pytest.raises(BudgetExceededError, match="reserved by batches"):
        await make(server, state).generate("d", **options)


async def test_after_the_deadline_prompts_wait_for_calls_in_flight(server, vendor, state):
    vendor.is_paused = True
    results = await run(make(server, state), ["a"] * 6, Batch(poll=0.002, deadline=0.1), **OPTIONS)
    assert (texts(results), len(vendor.live)) == (["A"] * 6, 6)


async def test_a_batch_that_does_not_fit_without_max_tokens_says_to_set_it(server, state):
    [result] = await run(make(server, state), ["a"], tenant=ACME)
    assert "Set max_tokens" in str(result.error)


@pytest.mark.parametrize("budget", [None, Budget(usd=1, per="day"), Budget(tokens=500, per="month")])
async def test_a_submitted_job_is_not_read_without_its_budget(server, state, budget):
    async with make(server, state) as client:
        job = await client.submit_batch(["a"], **OPTIONS)
        with pytest.raises(InvalidRequestError, match="budget of dollars a month"):
            await anext(client.open_batch(job.id, tenant=Tenant("acme", budget=budget)).results())
        assert (texts([result async for result in job.results()]), await used(client)) == (["A"], (18, 0))
        with pytest.raises(TypeError, match=r"store job\.id"):
            pickle.dumps(job)
