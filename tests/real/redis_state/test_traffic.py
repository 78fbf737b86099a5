"""What a call costs in round trips, and how calls that wait are served."""

import asyncio
import threading
import time

import pytest

from llmclient import Budget, Limits, LlmClient, Tenant
from llmclient.chain.gate import Gate, PermitRequest
from llmclient.state.interface import AttemptResult, Quote
from llmclient.state.redis import connection
from tests.state.world import DOWN, HEALTHY, attempt, budgeted, granted, scope, take
from tests.support.calls import ask, until
from tests.support.formats import CHAT

LIMITS = Limits(concurrency=500, requests_per_minute=10_000, tokens_per_minute=10**8)
SHOP = Tenant("shop", limits=LIMITS, budget=Budget(tokens=10**9))


@pytest.fixture
def no_polling(monkeypatch):
    """A call that waits is then woken by a release or not at all."""
    monkeypatch.setattr(connection, "_TICK", 1000)


def enter(state, scope, tokens=0, quote=None, patience=20):
    return asyncio.create_task(
        Gate(state, 1000).enter(PermitRequest(scope, tokens, quote, False, set(), False), patience)
    )


def places(server):
    return sum(server.admin.hlen(key) for key in server.admin.keys("*:queue"))


async def round_trips(relay, state, work):
    before = relay.round_trips
    await work
    await until(lambda: not state._worker.owes)
    return relay.round_trips - before


@pytest.mark.parametrize("tenant", [None, SHOP])
async def test_a_call_costs_two_round_trips(relay, connect, serve, stream, tenant):
    state = connect(relay, lease=1000)
    client = LlmClient(CHAT.provider(serve(CHAT.answer("Hello")), limits=LIMITS), state=state)
    await round_trips(relay, state, ask(client))  # This one connects.
    assert [await round_trips(relay, state, ask(client, "Hi", stream, tenant=tenant)) for _ in range(5)] == [
        2
    ] * 5
    at_once = asyncio.gather(*[ask(client, "Hi", stream, tenant=tenant) for _ in range(50)])
    assert await round_trips(relay, state, at_once) <= 51


async def test_a_resting_provider_costs_none_and_its_recovery_is_still_noticed(relay, server, connect, serve):
    first, backup = serve(CHAT.failure(503)), serve(CHAT.answer("Hello"))
    chain, state = [CHAT.provider(first, name="first"), CHAT.provider(backup, name="backup")], connect(relay)
    client = LlmClient(chain, state=state)
    costs = [await round_trips(relay, state, ask(client)) for _ in range(8)]
    assert (costs[3:], len(first.requests)) == ([2] * 5, 3)
    first.script(CHAT.answer("Back"))
    async with LlmClient(chain[0], state=connect(server)) as desperate:
        await ask(desperate)
    assert [(await ask(client)).provider for _ in range(2)] == ["backup", "first"]


async def test_standing_shows_what_was_last_seen(relay, server, connect):
    state, other = connect(relay), connect(server)
    await attempt(other, scope(), DOWN, times=3)
    await other.aclose()
    assert (state.standing(scope()).state, relay.round_trips) == ("healthy", 0)
    await take(state, scope())
    assert state.standing(scope()).state == "resting"


@pytest.mark.parametrize(
    ("limited", "size"),
    [
        (scope(concurrency=1), {}),
        (scope(tenant="shop", own=Limits(concurrency=1)), {}),
        (scope(tokens_per_minute=100), {"tokens": 80}),
        (budgeted(tokens=100), {"quote": Quote(10, 0, 0, 16, 8192)}),
    ],
    ids=["a provider's slot", "a tenant's slot", "tokens", "a budget"],
)
async def test_workers_are_woken_by_each_other_and_take_turns(server, connect, no_polling, limited, size):
    states, order = [connect(server, lease=1000) for _ in range(3)], []
    holder = await granted(states[0], limited, **size)

    async def call(index):
        permit = await enter(states[index], limited, **size)
        order.append(index)
        wanted = len({each for each in range(3) if order.count(each) < 5})
        await until(lambda: places(server) == wanted, 20)
        Gate(states[index], 1000).leave(permit, AttemptResult("healthy", 0))

    calls = asyncio.gather(*[call(index) for index in range(3) for _ in range(5)])
    await until(lambda: places(server) == 3)
    Gate(states[0], 1000).leave(holder, AttemptResult("healthy", 0))
    await calls
    assert sorted(order[:3]) == [0, 1, 2]
    assert order == order[:3] * 5


async def test_a_worker_that_stopped_waiting_gives_up_its_turn(server, connect, no_polling):
    holder, quitter, patient = [connect(server, lease=1000) for _ in range(3)]
    one = scope(concurrency=1)
    permit, first = await granted(holder, one), enter(quitter, one)
    await until(lambda: places(server) == 1)
    second = enter(patient, one)
    await until(lambda: places(server) == 2)
    first.cancel()
    holder.settle(permit, HEALTHY)
    await second


async def test_many_calls_that_wait_ask_about_once_a_second(relay, server, connect):
    holder, state, one = connect(server), connect(relay), scope(concurrency=1)
    await granted(holder, one)
    calls = [enter(state, one) for _ in range(100)]
    await until(lambda: places(server) == 1)
    before, began = relay.round_trips, time.monotonic()
    await asyncio.sleep(1.5)
    assert relay.round_trips - before <= 4 + 2 * (time.monotonic() - began)
    for call in calls:
        call.cancel()
    await until(lambda: places(server) == 0, 20)


@pytest.mark.parametrize("tenants", [[None] * 150, ["shop"] * 150, range(150)], ids=["none", "one", "many"])
async def test_a_long_line_moves_many_calls_to_a_round_trip(relay, server, connect, tenants):
    holder, state = connect(server), connect(relay)
    held = await asyncio.gather(*[granted(holder, scope(concurrency=150)) for _ in tenants])
    calls = [enter(state, scope(concurrency=150, tenant=tenant)) for tenant in tenants]
    await until(lambda: places(server) == 1)
    before = relay.round_trips
    for permit in held:
        holder.settle(permit, HEALTHY)
    await asyncio.gather(*calls)
    assert relay.round_trips - before < 40


async def test_a_blocked_loop_does_not_blame_redis(relay, connect, caplog):
    state = connect(relay, timeout=1)
    await granted(state, scope())
    relay.hold_next = go = threading.Event()
    taking = asyncio.create_task(granted(state, budgeted(tokens=5), Quote(1, 0, 0, 0, 0)))
    await until(lambda: relay.hold_next is None)
    go.set()
    time.sleep(1.2)
    await taking
    assert not caplog.messages
