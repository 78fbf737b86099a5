"""Nothing stays held: not by a dead worker, a cancelled caller, a lost reply or a loop that has ended."""

import asyncio
import multiprocessing
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmclient import Budget, ClientClosedError, Limits, LlmClient, RedisState, SyncLlmClient, Tenant
from llmclient.state.interface import AttemptResult, Charge, Permit
from tests.state.world import DOWN, HEALTHY, attempt, budgeted, charged, fixed, granted, scope, take
from tests.support.calls import until
from tests.support.formats import CHAT

SHOP = budgeted(tokens=100, concurrency=1, requests_per_minute=1000)


def account(server):
    fields = server.admin.hmget("{llmclient}:v1:budget:shop:day", "spent_tokens", "reserved_tokens")
    return [int(field or 0) for field in fields]


def counts(server):
    return [server.admin.zcard(f"{{llmclient}}:v1:limit:key:{kind}") for kind in ("busy", "window")]


async def test_a_dead_workers_slot_and_probe_come_free_and_its_reservation_stays_spent(world):
    dead, other = world.worker(lease=30), world.worker()
    await attempt(dead, scope(), DOWN, times=3)
    await world.advance(60)
    assert (await granted(dead, SHOP, fixed(70))).probes
    world.kill(dead)
    await world.advance(29)
    assert (await take(other, SHOP, fixed(30))).reason == "resting"
    await world.advance(1)
    assert (await take(other, SHOP, fixed(31))).reason == "budget"
    assert (await granted(other, SHOP, fixed(30))).probes


async def test_a_worker_that_was_only_slow_is_charged_what_it_used(world, server):
    slow = world.worker(lease=30)
    permit = await granted(slow, SHOP, fixed(70))
    await world.advance(31)
    await take(world.worker(), SHOP, fixed(100))
    assert account(server) == [70, 0]
    slow.settle(permit, charged(12))
    await world.deliver()
    assert account(server) == [12, 0]


async def test_a_long_stream_keeps_its_slot(server, connect, serve):
    go = threading.Event()
    frames = CHAT.frames("Once", " more")
    provider = CHAT.provider(serve(CHAT.stream([*frames[:2], go, *frames[2:]])), limits=Limits(concurrency=1))
    async with LlmClient(provider, state=connect(server, lease=1)).generate_stream("Hi") as stream:
        [busy] = server.admin.keys("*:busy")

        def expiry():
            return sum(score for _, score in server.admin.zrange(busy, 0, -1, withscores=True))

        first = expiry()
        await until(lambda: expiry() > first + 1500, 30)
        go.set()
        assert "".join([text async for text in stream.iter_text()]) == "Once more"
    await until(lambda: not server.admin.exists(busy))


async def test_a_caller_cancelled_at_any_moment_of_a_take_leaks_nothing(server, connect):
    state = connect(server)
    for turns in range(100_000):
        task = asyncio.create_task(take(state, SHOP, fixed(70)))
        for _ in range(turns):
            await asyncio.sleep(0)
        if not task.cancel():
            break
        await asyncio.wait([task])
        await state.aclose()
        assert (counts(server), account(server)) == ([0, 0], [0, 0])
        await take(state, scope("connects"))
    assert isinstance(task.result(), Permit)


async def test_a_take_whose_reply_is_lost_takes_once(relay, server, connect):
    state = connect(relay)
    await granted(state, scope())
    relay.replies_to_lose = 1
    await granted(state, SHOP, fixed(70))
    assert (relay.replies_to_lose, counts(server), account(server)) == (0, [1, 1], [0, 70])


async def test_a_take_that_arrives_after_it_was_given_up_takes_nothing(relay, server, connect, caplog):
    caplog.set_level("INFO", "llmclient")
    state = connect(relay, timeout=1)
    await granted(state, scope())
    relay.hold_next = go = threading.Event()
    assert (await take(state, SHOP, fixed(70))).reason == "unchecked"
    await until(lambda: "is back" in caplog.text, 30)
    before = server.admin.info("commandstats")["cmdstat_evalsha"]["calls"]
    go.set()
    await until(lambda: server.admin.info("commandstats")["cmdstat_evalsha"]["calls"] > before)
    assert (counts(server), account(server)) == ([0, 0], [0, 0])


async def test_a_settlement_counts_and_is_logged_once_however_often_it_is_sent(
    relay, server, connect, caplog
):
    state = connect(relay)
    await attempt(state, scope(), DOWN, times=2)
    permit = await granted(state, SHOP, fixed(70))
    relay.replies_to_lose = 1
    for _ in range(2):
        state.settle(permit, AttemptResult("endpoint", charge=Charge(12)))
    await state.aclose()
    assert (relay.replies_to_lose, account(server), state.standing(SHOP).failures) == (0, [12, 0], 3)
    assert caplog.messages == ["acme (model) rests for 60 s after 3 failure(s) in a row"]


def test_each_loop_sends_what_is_owed_as_it_ends_and_leaves_no_connection(server):
    state, clients = RedisState(server.url, timeout=30), server.admin.info("clients")["connected_clients"]
    for spent in (10, 20, 30):
        asyncio.run(attempt(state, SHOP, charged(10), fixed(70)))
        assert (counts(server)[0], account(server)) == (0, [spent, 0])
    asyncio.run(until(lambda: server.admin.info("clients")["connected_clients"] <= clients))


@pytest.mark.parametrize("left", ["a task", "a generator"])
def test_a_stream_left_open_is_settled_as_its_loop_ends(server, serve, left):
    reply = CHAT.stream(CHAT.frames("Once")[:2], end="hang")
    provider = CHAT.provider(serve(reply), limits=Limits(concurrency=1))
    client, kept = LlmClient(provider, state=RedisState(server.url, timeout=30)), []

    async def relay_text():
        async with client.generate_stream("Hi") as stream:
            async for text in stream.iter_text():
                yield text

    async def main():
        kept.append(texts := relay_text())
        await anext(texts)
        if left == "a task":
            kept.append(asyncio.ensure_future(anext(texts)))
            await asyncio.sleep(0)
        assert server.admin.keys("*:busy")

    asyncio.run(main())
    assert not server.admin.keys("*:busy")


def test_threads_share_one_state(server):
    state, roomy = RedisState(server.url, timeout=30), budgeted(tokens=10**6, concurrency=4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(asyncio.run, [attempt(state, roomy, charged(3), fixed(9), times=50) for _ in range(4)]))
    assert (counts(server)[0], account(server)) == (0, [600, 0])


async def test_a_release_from_a_thread_with_no_loop_is_sent(server, connect):
    state = connect(server)
    await asyncio.to_thread(state.settle, await granted(state, SHOP, fixed(70)), HEALTHY)
    await until(lambda: counts(server)[0] == 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_each_forked_child_is_a_worker_of_its_own(server):
    state = RedisState(server.url, timeout=30)

    def spend():
        asyncio.run(attempt(state, SHOP, charged(10), fixed(10)))

    spend()
    for _ in range(2):
        child = multiprocessing.get_context("fork").Process(target=spend)
        child.start()
        child.join()
    spend()
    assert account(server) == [40, 0]


async def test_a_storm_of_cancelled_and_hedged_calls_leaves_nothing_held(server, connect, serve):
    chance, limits = random.Random(1), Limits(concurrency=5)
    chain = [
        CHAT.provider(serve(CHAT.answer("Hello", delay=0.01)), name=name, limits=limits) for name in "ab"
    ]
    clients = [LlmClient(chain, state=connect(server)) for _ in range(2)]
    tenants = [Tenant(name, limits=limits, budget=Budget(tokens=10**9)) for name in ("shop", "cafe")]
    calls = [
        asyncio.create_task(client.generate("Hi", tenant=chance.choice(tenants), hedge_after=0.005))
        for client in clients * 100
    ]
    for call in chance.sample(calls, 150):
        await asyncio.sleep(0.002)
        call.cancel()
    await asyncio.wait(calls)
    assert {call.result().content for call in calls if not call.cancelled()} == {"Hello"}
    for client in clients:
        await client.aclose()
    assert (server.admin.keys("*:busy"), server.admin.keys("*:leases"), account(server)[1]) == ([], [], 0)


def test_blocking_callers_share_a_limit_and_closing_settles_their_calls(serve, server):
    provider = serve(CHAT.answer("Yes.", delay=0.002))
    tenant = Tenant("shop", budget=Budget(tokens=100_000))
    chain = CHAT.provider(provider, limits=Limits(concurrency=2))
    client = SyncLlmClient(chain, state=RedisState(server.url, timeout=30), defaults={"max_tokens": 50})
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: client.generate("Hi", tenant=tenant), range(40)))
        assert provider.connections <= 2
        provider.script(CHAT.stream([], end="hang"))
        cut = pool.submit(client.generate, "Hi", tenant=tenant)
        asyncio.run(until(lambda: len(provider.requests) == 41))
        client.close()
        with pytest.raises(ClientClosedError):
            cut.result(10)
    spent, reserved = account(server)
    assert (spent > sum(response.usage.total_tokens for response in responses), reserved) == (True, 0)
