"""Redis loses its data, and the workers put back the spending that they saw. Every answer costs 18 tokens."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from llmclient import Budget, BudgetExceededError, LlmClient, Price, RedisState, SyncLlmClient, Tenant
from llmclient.state.redis import worker
from tests.real.redis_state.servers import RedisServer, wait_for
from tests.real.redis_state.test_leases import account
from tests.real.redis_state.test_outages import restarted
from tests.state.world import attempt, budgeted, charged, fixed, granted, scope, take
from tests.support.calls import until
from tests.support.formats import CHAT

SHOP = budgeted(tokens=1000)


def spent(server, tenant="shop", per="day", unit="tokens"):
    return int(server.admin.hget(f"{{llmclient}}:v1:budget:{tenant}:{per}", f"spent_{unit}") or 0)


async def call(client, times=1, tenant="shop", per="day"):
    """With no tenant, the worker talks to Redis about something else."""
    tenant = tenant and Tenant(tenant, budget=Budget(usd=5, tokens=1000, per=per))
    for _ in range(times):
        await client.generate("Hi", max_tokens=8, tenant=tenant)
    await client.aclose()


@pytest.fixture
def clients(serve):
    """A client for each state."""
    provider = CHAT.provider(serve(CHAT.answer("Hello")))
    prices = {"test-model": Price(1000, 2000)}  # So an answer costs $0.025.
    return lambda *states: [LlmClient(provider, state=state, prices=prices) for state in states]


def restart(server):
    with restarted(server):
        pass


@pytest.mark.parametrize(
    "lose",
    [
        restart,
        lambda server: server.admin.flushall(),
        lambda server: server.admin.delete("{llmclient}:v1:budget:shop:day"),
    ],
    ids=["restart", "flush", "eviction"],
)
def test_a_spent_budget_stays_spent(own_server, serve, lose):
    provider, shop = serve(CHAT.answer("Hello")), Tenant("shop", budget=Budget(tokens=100))
    with SyncLlmClient(CHAT.provider(provider), state=RedisState(own_server.url, timeout=30)) as client:
        for _ in range(3):
            client.generate("Hi", max_tokens=8, tenant=shop)
        for _ in range(3):
            with pytest.raises(BudgetExceededError) as caught:
                client.generate("Hi", max_tokens=8, tenant=shop)
            assert (caught.value.code, spent(own_server), len(provider.requests)) == ("budget", 54, 3)
            client.close()  # A batch that met the restart would make it an outage.
            lose(own_server)


async def test_what_several_workers_saw_counts_once_beside_what_was_spent_since(world, server, clients):
    early, late, new = clients(*[world.worker() for _ in range(3)])
    await call(early, 2)
    await call(late, 3)
    world.flush()
    totals = []
    for client in (new, early, late, early, late, new):
        await call(client)
        totals.append(spent(server) // 18)
    assert totals == [1, 4, 8, 9, 10, 11]
    assert spent(server, unit="nanos") == 11 * 25_000_000


async def test_an_idle_worker_restores_every_account_when_it_next_talks(world, server, clients, caplog):
    [client] = clients(state := world.worker())
    await call(client, 2, per="month")
    names = [f"cafe-{number}" for number in range(450)]  # More than two batches hold.
    for name in names:
        await attempt(state, budgeted(tokens=9, tenant=name), charged(7), fixed(7))
    await world.deliver()
    world.flush()
    await client.generate("Hi")
    await until(lambda: spent(server, names[-1]))
    assert (spent(server, per="month"), {spent(server, name) for name in names}) == (36, {7})
    assert all(server.admin.pttl(key) > 0 for key in server.admin.keys("*:budget:*"))
    assert caplog.text.count("has lost its data") == 1


async def test_a_loss_is_noticed_though_the_first_reply_after_it_is_lost(relay, server, connect, clients):
    [client] = clients(state := connect(relay))
    await call(client, 2)
    await granted(state, scope())
    server.admin.flushall()
    relay.replies_to_lose = 1
    await call(client, tenant=None)
    assert (relay.replies_to_lose, spent(server)) == (0, 36)


async def test_two_losses_add_up_though_no_worker_saw_both(world, server, clients):
    first, second = clients(world.worker(), world.worker())
    for client, times in ((first, 3), (second, 2)):
        await call(client, times)
        world.flush()
    for client in (second, first):
        await call(client, tenant=None)
    assert spent(server) == 5 * 18


@pytest.mark.parametrize("seed", range(3))
async def test_any_order_of_calls_and_losses_gives_the_exact_total(world, server, seed):
    chance, states, total = random.Random(seed), [world.worker() for _ in range(4)], 0
    rich = budgeted(nanos=10**30)
    for _ in range(120):
        if chance.random() < 0.15:
            world.flush()
        state, nanos = chance.choice(states), chance.randrange(2**53)
        await attempt(state, rich, charged(1, nanos), fixed(1))
        await state.aclose()
        total += nanos
        assert spent(server, unit="nanos") <= total
    for state in states:
        await take(state, scope())
    await world.deliver()
    assert (spent(server), spent(server, unit="nanos")) == (120, total)


@pytest.mark.parametrize("tenant", ["shop", None])
async def test_an_old_periods_spending_stays_out_of_the_new(world, server, clients, tenant):
    old, new = clients(world.worker(), world.worker())
    await call(old, 3)
    await call(old, 2, per="month")
    world.flush()
    await world.advance(300)  # The day ends, and the month does not.
    await call(new)
    await call(old, tenant=tenant)
    assert (spent(server), spent(server, per="month")) == (36 if tenant else 18, 36)


async def test_a_call_in_flight_at_the_loss_is_charged_once(world, server):
    state = world.worker()
    await attempt(state, SHOP, charged(40), fixed(40))
    permit = await granted(state, SHOP, fixed(70))
    world.flush()
    await take(state, scope())
    await world.deliver()
    assert account(server) == [40, 70]
    state.settle(permit, charged(12))
    await world.deliver()
    assert account(server) == [52, 0]


async def test_a_write_off_that_was_given_back_is_not_restored(world, server):
    slow, other = world.worker(lease=30), world.worker()
    permit = await granted(slow, SHOP, fixed(70))
    await world.advance(31)
    await take(other, SHOP, fixed(1000))
    assert spent(server) == 70
    slow.settle(permit, charged(12))
    await world.deliver()
    for order in ((other, slow), (slow, other)):
        world.flush()
        for state in order:
            await take(state, SHOP, fixed(1000))
        assert spent(server) == 12


@pytest.mark.parametrize("calls_lost", [0, 3])
async def test_a_restart_from_a_snapshot_gets_back_only_what_it_lacks(
    own_server, connect, clients, calls_lost
):
    old, new = clients(connect(own_server), connect(own_server))
    await call(old, 2)
    own_server.admin.save()
    await call(old, calls_lost)
    restart(own_server)
    await call(new)
    assert spent(own_server) == 3 * 18
    await call(old, tenant=None)
    assert spent(own_server) == (3 + calls_lost) * 18


async def test_a_replica_that_was_behind_is_brought_up_to_date(server, connect, clients):
    """One address leads to a primary, which then gives way to a copy that missed its last writes."""
    with RedisServer("--repl-diskless-sync-delay", "0") as node:
        server.admin.config_set("repl-diskless-sync-delay", 0)
        old, new = clients(connect(node), connect(node))

        def copy(source, replica):
            replica.admin.replicaof("127.0.0.1", source.port)
            try:
                wait_for(lambda: replica.admin.info("replication")["master_link_status"] == "up")
            finally:
                replica.admin.replicaof("NO", "ONE")

        await call(old, 2)
        copy(node, server)
        await call(old, 3)
        copy(server, node)
        await call(new)
        assert spent(node) == 3 * 18
        await call(old, tenant=None)
        assert spent(node) == 6 * 18


async def test_a_user_who_may_not_run_info_still_restores_an_empty_server(own_server, clients, caplog):
    own_server.admin.execute_command(
        "ACL", "SETUSER", "app", "on", ">pw", "~{llmclient}:v1:*", "+@all", "-info"
    )
    [client] = clients(RedisState(own_server.url.replace("//", "//app:pw@"), timeout=30))
    await call(client, 2)
    own_server.admin.flushall()
    await call(client, tenant=None)
    assert (spent(own_server), "is away" in caplog.text) == (36, False)


async def test_threads_that_share_a_worker_restore_once(server, connect, clients):
    [client] = clients(connect(server))
    for done in (1, 2, 3):
        await asyncio.gather(*[asyncio.to_thread(asyncio.run, call(client, 3)) for _ in range(4)])
        assert spent(server) == done * 12 * 18
        server.admin.flushall()


async def test_a_worker_keeps_only_the_accounts_that_it_used_last(server, connect, clients, monkeypatch):
    monkeypatch.setattr(worker, "MOST_ACCOUNTS", 3)
    [client] = clients(connect(server))
    for name in "abcade":
        await call(client, tenant=name)
    server.admin.flushall()
    await call(client, tenant=None)
    assert [spent(server, name) for name in "abcde"] == [36, 0, 0, 18, 18]


async def test_a_worker_keeps_only_the_generations_that_spent_most(server, connect, clients, monkeypatch):
    monkeypatch.setattr(worker, "MOST_GENERATIONS", 2)
    [client] = clients(connect(server))
    for times in (3, 1, 2):
        await call(client, times)
        server.admin.flushall()
    await call(client, tenant=None)
    assert spent(server) == 5 * 18


async def test_accounts_that_an_earlier_release_wrote_open_whole_and_are_restored(world, server, clients):
    """Commit 803c95b wrote these: three calls for the day, two for the month, and 25 tokens in flight."""
    for key, stored in json.loads(Path(__file__).with_name("budgets-803c95b.json").read_text()).items():
        if "hash" in stored:
            server.admin.hset(key, mapping=stored["hash"])
        else:
            server.admin.zadd(key, stored["zset"])
    [client] = clients(world.worker())
    await call(client)
    await call(client, per="month")
    assert (account(server), spent(server, per="month")) == ([72, 25], 54)
    # A worker of that release, still running, adds only to the totals.
    server.admin.hincrby("{llmclient}:v1:budget:shop:day", "spent_tokens", 100)
    await world.advance(30)
    await call(client)
    world.flush()
    await call(client, tenant=None)
    assert (spent(server), spent(server, unit="nanos")) == (215, 125_000_009)
    assert (spent(server, per="month"), spent(server, per="month", unit="nanos")) == (54, 75_000_000)
