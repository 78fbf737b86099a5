"""Many tenants: nothing is mixed up, and nothing piles up."""

import asyncio
import gc
import sys
import weakref

import trio

from benchmarks import tenant_server, tenants
from benchmarks.chaos import left_over
from benchmarks.drivers import API_KEY
from llmclient import Budget, Limits, LlmClient, MemoryState, Tenant
from tests.chain.virtual import chain, fails, outcome, says, scripted, virtual
from tests.support.formats import CHAT


def blocks():
    gc.collect()
    return sys.getallocatedblocks()


def test_the_audit_sees_each_kind_of_mix_up():
    head, body = b"authorization: key-of-t1", b"You speak for t1. <<t1>>"
    assert tenant_server.is_one_tenants(head, body)
    for wrong in [
        (b"", body),
        (head + b"2", body),
        (head + b" " + API_KEY.encode(), body),
        (head, b"<<t1>>"),
        (head, b"You speak for t2. <<t1>>"),
        (head, body + b"<<t2>>"),
    ]:
        assert not tenant_server.is_one_tenants(*wrong)


async def test_every_request_is_one_tenants_through_failures_and_hedges():
    callers = tenants.Callers(at_once=100, hedge_after=0.05)
    async with tenant_server.providers() as servers:
        async with await tenants.unreliable_client(servers, callers, "aiohttp", timeout=2) as client:
            await callers.run(client, range(300))
        assert await left_over(servers, "connections") == 0
        assert (await servers.count("mixed"), callers.calls["wrong"]) == (0, 0)
        assert await servers.count("clean") > callers.calls["answered"] > 500
    assert callers.attempts["failed"] and callers.attempts["lost"]


async def test_thousands_of_keys_share_one_small_pool(serve, exhaustive):
    more = 4000 if exhaustive else 1000
    server = serve(lambda request: CHAT.answer(request.headers["authorization"])(request))

    async def calls(numbers):
        async def caller():
            for number in numbers:
                response = await client.generate("Hi", tenant=Tenant(f"t{number}", {"a": f"key-{number}"}))
                assert response.content == f"Bearer key-{number}"

        await asyncio.gather(*(caller() for _ in range(200)))
        server.requests.clear()
        return blocks()

    async with LlmClient(CHAT.provider(server, name="a"), max_connections=20) as client:
        early = await calls(iter(range(1000)))
        late = await calls(iter(range(1000, 1000 + more)))
    assert server.connections <= 20
    assert late - early < more / 2  # Under one for each tenant.


@virtual
async def test_what_is_kept_for_idle_tenants_is_dropped():
    a, b = scripted("a", fails(429)), scripted("b", says("Yes."))
    client = chain(a, b, state=MemoryState(trio.current_time, trio.current_time))
    limits, budget = Limits(concurrency=1, requests_per_minute=10), Budget(tokens=1000)

    async def calls(ids):
        for id in ids:
            tenant = Tenant(id, {"a": id}, limits=limits, budget=budget)
            assert (await outcome(client, tenant=tenant)).content == "Yes."
        a.engine.requests, a.engine.times, b.engine.requests, b.engine.times = [], [], [], []
        return blocks()

    before = await calls(["first"])
    busy = await calls(f"t{number}" for number in range(1000))
    await trio.sleep(24 * 3600)
    idle = await calls(["last"])
    assert idle - before < 1000 < busy - before


@virtual
async def test_only_so_many_own_chains_are_kept():
    client, alive = chain(scripted("a", says("No."))), weakref.WeakSet()
    for number in range(1500):
        alive.add(own := scripted("own", says("Yes.")))
        assert (await outcome(client, tenant=Tenant(f"t{number}", providers=own))).content == "Yes."
    gc.collect()
    assert len(alive) <= 1024
