"""What is particular to `SqliteState`: its file, its lock, and processes that fork or die."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys
import threading
import time

import anyio
import pytest

from llmclient import Budget, BudgetExceededError, ConfigurationError, Limits, LlmClient, SqliteState, Tenant
from llmclient.state.interface import Account, AttemptResult, Charge, Denial
from tests.state.worker import SHOP
from tests.state.world import (
    DOWN,
    HEALTHY,
    SqliteWorld,
    attempt,
    budgeted,
    charged,
    fixed,
    granted,
    scope,
    take,
)
from tests.support.calls import until
from tests.support.formats import CHAT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def world(path):
    return SqliteWorld(path)


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(script).fetchall()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_spending_outlasts_a_restart(path, serve, backend):
    model, shop = CHAT.provider(serve(CHAT.answer("Hello"))), Tenant("shop", budget=Budget(tokens=1000))

    async def main():
        async with LlmClient(model, state=SqliteState(path)) as client:
            with locked(path), anyio.move_on_after(0.02) as cancelled:
                await client.generate("Hi", tenant=shop)
            assert cancelled.cancelled_caught
            response = await client.generate("Hi", tenant=shop)
            return response.usage.total_tokens, await client.spend(shop)

    anyio.run(main, backend=backend)
    each, spend = anyio.run(main, backend=backend)
    assert (spend.tokens, spend.tokens_reserved) == (2 * each, 0)


@pytest.mark.parametrize("exists", [False, True])
async def test_only_the_owner_can_read_its_files(tmp_path, exists):
    path = tmp_path / "a ?#% folder" / "state.db"
    if exists:
        path.parent.mkdir()
        path.touch(0o644)
    state = SqliteState(path)
    await attempt(state, budgeted(tokens=5), charged(1), fixed(1))
    assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 3


def damage(path, change):
    SqliteState(path)
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda path: path.write_text("x"), "not a state file"),
        (lambda path: path.write_text("tenant,spent\n" * 200), "not a state file"),
        (lambda path: run_sql(path, "CREATE TABLE orders (id)"), "not a state file"),
        (lambda path: (SqliteState(path), run_sql(path, "PRAGMA user_version = 2")), "format 2.*upgrade"),
        (lambda path: (SqliteState(path), run_sql(path, "DROP TABLE accounts")), "is damaged"),
        (lambda path: damage(path, lambda data: data[:3000]), "is damaged"),
        (lambda path: damage(path, lambda data: data[:-2048] + b"\xff" * 2048), "is damaged"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_and_left_alone(path, make, problem):
    make(path)
    path.chmod(0o644)
    before = path.read_bytes()
    with pytest.raises(ConfigurationError, match=f"state.db .*{problem}"):
        SqliteState(path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o644)


def test_bad_arguments_are_named(path):
    for bad in ("", ":memory:", "redis://:sesame@redis.invalid", None):
        with pytest.raises(ConfigurationError, match="needs the path of a file"):
            SqliteState(bad)
    with pytest.raises(ConfigurationError, match="is not a file"):
        SqliteState(path.parent)
    with pytest.raises(ConfigurationError, match="lease"):
        SqliteState(path, lease=0)


async def test_anothers_lock_holds_up_only_the_calls_that_must_write(world, path):
    state, shop = world.worker(), budgeted(tokens=100)
    permit = await granted(state, shop, fixed(70))
    with locked(path):
        state.settle(permit, charged(20))
        waiting = asyncio.create_task(granted(state, shop, fixed(80)))
        await asyncio.sleep(0.02)
        await attempt(state, scope(), HEALTHY)
        assert not waiting.done()
    await waiting
    assert (await state.account(shop.tenant_budget)).spent == Charge(20)


async def test_a_plain_call_sees_its_own_workers_failure_at_once_and_anothers_soon(world):
    one, other, rest = world.worker(), world.worker(), AttemptResult("endpoint", rest_now=True)
    await attempt(other, scope(), HEALTHY)
    await attempt(one, scope(), rest)
    assert (await take(one, scope())).reason == "resting"
    world.now += 0.06
    assert (await take(other, scope())).reason == "resting"


async def test_a_lock_that_lasts_refuses_budgets_and_loses_no_charge(world, path, caplog):
    state, shop = world.worker(timeout=0.02, lease=0.1), budgeted(tokens=100)
    permit = await granted(state, shop, fixed(70))
    with locked(path):
        assert await take(state, shop, fixed(1)) == Denial("unchecked", None)
        state.settle(permit, charged(20))
        local = await granted(state, scope(concurrency=1))
        assert (await take(state, scope(concurrency=1))).reason == "concurrency"
        with pytest.raises(BudgetExceededError, match="cannot be read"):
            await LlmClient("vllm:model", state=state).spend(Tenant("shop", budget=Budget(tokens=100)))
    assert "has been locked for 0.02 s" in caplog.text
    await until(lambda: run_sql(path, "SELECT * FROM leases") == [])
    state.settle(local, HEALTHY)
    assert (await world.worker().account(shop.tenant_budget)).spent == Charge(20)


async def test_a_file_that_is_upgraded_under_a_worker_is_not_written(world, path, caplog):
    state = world.worker()
    await attempt(state, budgeted(tokens=100), charged(1), fixed(1))
    run_sql(path, "PRAGMA user_version = 2")
    assert await take(state, budgeted(tokens=100), fixed(1)) == Denial("unchecked", None)
    assert "upgrade llmclient" in caplog.text
    run_sql(path, "PRAGMA user_version = 1")


async def test_a_silent_worker_loses_its_slot_and_probe_and_is_charged_until_it_speaks(world):
    silent, other, shop = world.worker(lease=30), world.worker(), budgeted(tokens=100, concurrency=1)
    await attempt(other, scope(), DOWN, times=3)
    await world.advance(60)
    permit = await granted(silent, shop, fixed(70))
    assert await take(other, scope()) == Denial("resting", 0)
    await world.advance(30)
    assert (await granted(other, shop, fixed(30))).probes == ("endpoint",)
    silent.settle(permit, charged(20))
    assert await other.account(shop.tenant_budget) == Account(world.now + 210, Charge(20), Charge(30))
    assert (await take(other, shop, fixed(1))).reason == "concurrency"


async def test_a_lease_is_renewed_while_the_loop_is_blocked(path):
    one, other, single = SqliteState(path, lease=0.4), SqliteState(path), scope(concurrency=1)
    permit = await granted(one, single)
    time.sleep(0.5)
    assert (await take(other, single)).reason == "concurrency"
    one.settle(permit, HEALTHY)


async def test_a_busy_worker_leaves_another_its_turn(world, serve):
    go = threading.Event()
    server = serve(CHAT.answer("Slow", delay=go), CHAT.answer("Quick"))
    model = CHAT.provider(server, limits=Limits(concurrency=1))
    async with LlmClient(model, state=world.worker()) as one, LlmClient(model, state=world.worker()) as two:
        flood = asyncio.gather(*[one.generate("Flood") for _ in range(30)])
        await until(lambda: server.requests)
        await world.advance(0.1)
        polite = asyncio.create_task(two.generate("Please"))
        await until(lambda: len(run_sql(world.path, "SELECT * FROM turns")) == 2)
        await world.advance(0.1)
        go.set()
        await asyncio.gather(flood, polite)
    assert [b"Please" in request.body for request in server.requests].index(True) <= 2


async def test_old_rows_are_deleted(world, path):
    state = world.worker()
    for tenant in "abcdef":
        used = budgeted(tokens=9, tenant=tenant, key=tenant, requests_per_minute=5)
        await attempt(state, used, DOWN, fixed(1), last_resort=True)
    await world.advance(2 * 86_400)
    await state.account(used.tenant_budget)
    tables = run_sql(path, "SELECT name FROM sqlite_master")
    assert [run_sql(path, f"SELECT * FROM {name}") for (name,) in tables] == [[]] * 6


FORKS = """
import asyncio, os, sys
from tests.state.world import *

state, shop = SqliteState(sys.argv[1]), budgeted(tokens=100)
permit = asyncio.run(granted(state, shop, fixed(10)))
parent_gone, parent_alive = os.pipe()
if os.fork():
    state.settle(permit, charged(1))
    asyncio.run(state.aclose())
    sys.exit()
os.close(parent_alive)
state.settle(permit, charged(50))
asyncio.run(attempt(state, shop, charged(2), fixed(2)))
os.read(parent_gone, 1)
asyncio.run(attempt(state, shop, charged(4), fixed(4)))
os._exit(0)
"""


async def test_a_forked_child_is_a_worker_of_its_own_and_outlives_its_parent(path):
    subprocess.run([sys.executable, "-c", FORKS, path], check=True, capture_output=True, timeout=60)
    account = await SqliteState(path).account(budgeted(tokens=100).tenant_budget)
    assert (account.spent, account.reserved) == (Charge(7), Charge())


async def test_four_processes_keep_to_one_budget_though_one_is_killed(path, serve):
    never = threading.Event()
    hangs, answers = serve(CHAT.answer("Late", delay=never)), serve(CHAT.answer("Hello"))
    with contextlib.ExitStack() as stack:
        stack.callback(never.set)
        workers = []
        for server, prompt in [(hangs, "Hang"), *[(answers, "Hi")] * 3]:
            command = [sys.executable, "-m", "tests.state.worker", path, f"{server.url}/v1", prompt]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            workers.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 4
        victim, *others = workers
        victim.stdin.write(b"\n")
        await until(lambda: hangs.requests, 30)
        client = LlmClient(CHAT.provider(answers), state=SqliteState(path))
        held = (await client.spend(SHOP)).tokens_reserved
        for worker in others:
            worker.stdin.write(b"\n")
        await until(lambda: answers.requests, 30)
        victim.kill()
        counts = [int(worker.communicate(timeout=60)[0]) for worker in others]
        assert [worker.wait() for worker in workers] == [-9, 0, 0, 0]
    async with client:
        spend = await client.spend(SHOP)
        assert sum(counts) == len(answers.requests)
        each = (await client.generate("Hi")).usage.total_tokens
    assert held > 50
    assert (spend.tokens, spend.tokens_reserved) == (sum(counts) * each + held, 0)
    assert 1500 - held < spend.tokens <= 1500
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]
    assert run_sql(path, "SELECT sum(in_flight) FROM meters") == [(0,)]
