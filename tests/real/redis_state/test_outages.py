"""Redis refuses, hangs, restarts and fails over."""

import asyncio
import contextlib
import logging
import time

import pytest
from redis.crc import key_slot

from llmclient import Budget, BudgetExceededError, Limits, LlmClient, RedisState, Tenant
from llmclient.state.interface import AttemptResult, Denial
from tests.real.redis_state.servers import RedisServer, cluster, wait_for
from tests.real.redis_state.test_leases import account, counts
from tests.state.world import DOWN, HEALTHY, attempt, budgeted, charged, fixed, granted, scope, take
from tests.support.calls import until
from tests.support.formats import CHAT

LIMITED = scope(concurrency=3, requests_per_minute=1000)
SHOP = budgeted(tokens=100, concurrency=3, requests_per_minute=1000)
UNCHECKED = Denial("unchecked", None)


@pytest.fixture(autouse=True)
def every_record(caplog):
    caplog.set_level(logging.DEBUG)


@contextlib.contextmanager
def restarted(server):
    server.kill()
    yield
    server.start()


@contextlib.contextmanager
def setting(server, name, value):
    server.admin.config_set(name, value)
    yield
    server.admin.config_set(name, 0)


OUTAGES = {
    "restarted empty": restarted,
    "hanging": RedisServer.frozen,
    "full": lambda server: setting(server, "maxmemory", 1),
    "not writable": lambda server: setting(server, "min-replicas-to-write", 1),
}


@pytest.mark.parametrize("outage", OUTAGES)
async def test_calls_go_on_and_all_is_put_right_afterwards(own_server, connect, caplog, outage):
    state = connect(own_server, timeout=1)
    ended, lasting = await granted(state, SHOP, fixed(50)), await granted(state, SHOP, fixed(20))
    with OUTAGES[outage](own_server):
        assert await take(state, SHOP, fixed(1)) == UNCHECKED
        began = time.monotonic()
        await attempt(state, LIMITED, HEALTHY, times=30)
        assert time.monotonic() - began < 10  # A timeout for each would take 30 s.
        local = await granted(state, LIMITED)
        assert (await take(state, LIMITED)).reason == "concurrency"
        state.settle(ended, charged(12))
        await attempt(state, scope("bad key"), AttemptResult("credential"), times=3)
        assert (await take(state, scope("bad key"))).reason == "resting"
    await until(lambda: counts(own_server) == [2, 33] and account(own_server) == [12, 20], 30)
    state.settle(local, HEALTHY)
    state.settle(lasting, charged(5))
    await attempt(state, SHOP, charged(83), fixed(83))
    await state.aclose()
    assert (counts(own_server)[0], account(own_server)) == (0, [100, 0])
    said = [caplog.text.count(words) for words in ("is away", "is back", "rests for", "lost its data")]
    assert said == [1, 1, 1, outage == "restarted empty"]


async def test_a_restart_between_two_calls_is_no_outage(own_server, connect, caplog):
    state = connect(own_server)
    await granted(state, SHOP, fixed(20))
    with restarted(own_server):
        pass
    await granted(state, SHOP, fixed(30))
    await until(lambda: account(own_server) == [0, 50])
    assert "is away" not in caplog.text


async def test_budgets_outlive_a_crash_with_the_append_only_file(connect):
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        state = connect(server)
        await attempt(state, SHOP, charged(60), fixed(60))
        await state.aclose()
        with restarted(server):
            pass
        assert (await take(connect(server), SHOP, fixed(41))).reason == "budget"


async def test_a_rest_that_was_seen_goes_on_in_an_outage(own_server, connect):
    other, state = connect(own_server), connect(own_server)
    await attempt(other, scope(), DOWN, times=3)
    await other.aclose()
    await take(state, scope())
    own_server.kill()
    await granted(state, scope(), last_resort=True)
    assert (await take(state, scope())).reason == "resting"


async def test_a_call_that_waits_for_another_worker_goes_on_when_redis_dies(own_server, connect, serve):
    provider = CHAT.provider(serve(CHAT.answer("Hello")), limits=Limits(concurrency=1))
    client = LlmClient(provider, state=connect(own_server))
    async with LlmClient(provider, state=connect(own_server)).generate_stream("Hi"):
        waiting = asyncio.create_task(client.generate("Hi", timeout=30))
        await until(lambda: own_server.admin.keys("*:queue"))
        own_server.kill()
        assert (await waiting).content == "Hello"
    with pytest.raises(BudgetExceededError, match="cannot be checked"):
        await client.generate("Hi", tenant=Tenant("shop", budget=Budget(tokens=10**6)))


def test_a_loop_for_each_call_does_not_pay_a_timeout_for_each(own_server):
    state = RedisState(own_server.url, timeout=1)
    with own_server.frozen():
        began = time.monotonic()
        for _ in range(30):
            asyncio.run(attempt(state, LIMITED, HEALTHY))
        assert time.monotonic() - began < 15


@pytest.mark.parametrize("given", ["open-sesame-77", "wrong-sesame-77"])
async def test_a_password_is_used_and_never_shown(caplog, given):
    with RedisServer(password="open-sesame-77") as server:
        state = RedisState(server.url.replace("//", f"//:{given}@"), timeout=30)
        verdict = await take(state, SHOP, fixed(1))
        await state.aclose()
    assert (verdict == UNCHECKED) == ("AuthenticationError" in caplog.text) == given.startswith("wrong")
    assert "sesame" not in caplog.text + repr(state)


async def test_a_cluster_is_found_from_any_node_and_its_failover_is_survived(connect, caplog, serve):
    with cluster(key_slot(b"llmclient")) as (primary, other, _, replica):
        state, second = connect(primary, timeout=2), connect(other, timeout=2)
        provider = CHAT.provider(serve(CHAT.answer("Hello")), limits=Limits(concurrency=1))
        cafe = Tenant("cafe", limits=Limits(tokens_per_minute=10**6), budget=Budget(tokens=10**6))
        clients = [LlmClient(provider, state=each) for each in (state, second)]
        await asyncio.gather(*[client.generate("Hi", tenant=cafe) for client in clients * 10])
        assert primary.admin.info("commandstats")["cmdstat_blpop"]["calls"]
        await attempt(state, SHOP, charged(30), fixed(30))
        lasting = await granted(state, SHOP, fixed(50))
        assert (await take(second, SHOP, fixed(21))).reason == "reserved"
        assert "is away" not in caplog.text
        written = primary.admin.info("replication")["master_repl_offset"]
        wait_for(lambda: replica.admin.info("replication")["slave_repl_offset"] >= written)

        primary.kill()
        assert await take(state, SHOP, fixed(1)) == UNCHECKED
        await attempt(state, LIMITED, HEALTHY)
        state.settle(lasting, charged(12))
        await until(lambda: "is back" in caplog.text, 60)
        await granted(state, SHOP, fixed(8))
        assert account(replica) == [42, 8]
        assert (await take(second, SHOP, fixed(51))).reason == "reserved"
        for client in clients:
            await client.aclose()


async def test_spending_is_restored_before_it_is_read_and_is_not_guessed_in_an_outage(own_server, connect):
    state, shop = connect(own_server), Tenant("shop", budget=Budget(tokens=100))
    client = LlmClient("vllm:model", state=state)
    await attempt(state, SHOP, charged(30), fixed(30))
    assert (await client.spend(shop)).tokens == 30
    own_server.admin.flushall()
    assert (await client.spend(shop)).tokens == 30
    own_server.kill()
    with pytest.raises(BudgetExceededError, match="cannot be read"):
        await client.spend(shop)
