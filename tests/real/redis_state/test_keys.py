"""What is stored: its names, its lifetime, and that what version 1 wrote stays readable."""

import asyncio
import json
from pathlib import Path

import pytest

from llmclient import Budget, Limits, LlmClient, Tenant, UnavailableError
from llmclient.state.interface import AttemptResult, Denial, HealthStatus
from tests.state.world import START, attempt, budgeted, fixed, granted, scope, take
from tests.support.calls import until
from tests.support.canned import canned
from tests.support.formats import CHAT

# Written by version 1, and never to be made again: a release that cannot read it needs a new format number.
SAMPLE = json.loads(Path(__file__).with_name("keys-v1.json").read_text())


def contents(admin):
    readers = {
        "hash": admin.hgetall,
        "zset": lambda key: dict(admin.zrange(key, 0, -1, withscores=True)),
        "list": lambda key: admin.lrange(key, 0, -1),
    }
    kinds = {key: admin.type(key) for key in sorted(admin.keys())}
    return {key: {kind: readers[kind](key)} for key, kind in kinds.items() if kind in readers}


async def test_every_key_has_the_prefix_and_version_expires_and_holds_no_secret(server, connect, serve):
    limits = Limits(concurrency=1, requests_per_minute=9, tokens_per_minute=10**6)
    shop = Tenant(
        "shop", {"a": "shop-secret", "b": "shop-secret"}, "Secret role", limits, Budget(tokens=10**6)
    )
    chain = [
        CHAT.provider(serve(CHAT.failure(429, "Secret words")), name="a", limits=limits),
        CHAT.provider(serve(CHAT.answer("Secret answer")), name="b", api_key="house-secret", limits=limits),
    ]
    client = LlmClient(chain, state=connect(server, prefix="shop:prod"))
    async with client.generate_stream("Secret prompt", tenant=shop):
        waiting = asyncio.create_task(client.generate("Secret prompt", tenant=shop))
        await until(lambda: server.admin.keys("*:queue"))
        stored = contents(server.admin)
        assert all(server.admin.pttl(key) != -1 for key in stored)
    await waiting
    assert all(key.startswith("{shop:prod}:v1:") for key in stored)
    assert {key.split(":")[3] for key in stored} == {"health", "limit", "budget", "worker"}
    assert {"busy", "window", "tokens", "queue", "leases"} < {key.split(":")[-1] for key in stored}
    assert "secret" not in json.dumps(stored).lower()
    assert all(server.admin.pttl(key) != -1 for key in server.admin.scan_iter())


async def test_prefixes_share_nothing(server, connect):
    for prefix in ("staging", "production"):
        await granted(connect(server, prefix=prefix), scope(concurrency=1))


async def test_a_newer_format_is_left_alone(server, connect, caplog):
    server.admin.set("{llmclient}:v1:superseded", 2)
    server.admin.hset("{llmclient}:v2:budget:shop:day", "spent_tokens", 100)
    state, before = connect(server), contents(server.admin)
    assert await take(state, budgeted(tokens=100), fixed(1)) == Denial("unchecked", None)
    await attempt(state, scope(concurrency=1), AttemptResult("endpoint"))
    await state.aclose()
    assert "a newer release of llmclient" in caplog.text
    assert contents(server.admin) == before


async def test_the_names_of_version_1_stay_the_same(server, connect):
    """A changed digest would give old and new workers a limit each."""
    limits = Limits(requests_per_minute=5)
    provider = canned(CHAT.adapter, [b"{}"], 503, api_key="key", limits=limits)
    shop = Tenant("shop", limits=limits, budget=Budget(tokens=10**6, per="month"))
    async with LlmClient(provider, state=connect(server), retries=0) as client:
        with pytest.raises(UnavailableError):
            await client.generate("Hi", tenant=shop)
    assert [key for key in contents(server.admin) if ":worker:" not in key] == SAMPLE["names"]


async def test_what_version_1_stored_is_still_read(server, world):
    assert SAMPLE["time"] == START
    for key, stored in SAMPLE["keys"].items():
        if "hash" in stored:
            server.admin.hset(key, mapping=stored["hash"])
        else:
            server.admin.zadd(key, stored["zset"])
    state = world.worker()
    assert await take(state, scope("resting")) == Denial("resting", 60)
    assert state.standing(scope("resting")) == HealthStatus("resting", 3, 60)
    assert await take(state, scope("held")) == Denial("held", 20)
    assert await take(state, scope("paused")) == Denial("spent", 5)
    # One request is in flight and another worker waits. Two were made, for 300 and 40 tokens.
    assert (await take(state, scope(concurrency=2))).reason == "concurrency"
    assert (await take(state, scope(requests_per_minute=3))).reason == "requests"
    assert (await take(state, scope(tokens_per_minute=1000), tokens=661)).reason == "tokens"
    await granted(state, scope(concurrency=3, requests_per_minute=4, tokens_per_minute=1000), tokens=660)
    # 40 tokens and 1,500,000,001 nano-dollars are spent, and 300 and 7 reserved.
    shop = budgeted(tokens=1000, nanos=2_000_000_000, per="month")
    for quote, reason in [
        (fixed(961), "budget"),
        (fixed(661), "reserved"),
        (fixed(nanos=500_000_000), "budget"),
        (fixed(nanos=499_999_993), "reserved"),
    ]:
        assert (await take(state, shop, quote)).reason == reason
    await world.advance(30)  # The worker that wrote it is gone.
    assert await take(state, shop, fixed(661)) == Denial("budget", 86_670)
    await granted(state, shop, fixed(660, 499_999_992))
