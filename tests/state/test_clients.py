"""Whole clients that share any kind of state."""

import asyncio
import threading

import pytest

from llmclient import Budget, BudgetExceededError, Limits, LlmClient, RateLimitError, Tenant
from tests.support.calls import ask, until
from tests.support.formats import CHAT


async def test_a_provider_that_one_client_rested_is_spared_by_another(world, serve, stream):
    down, backup = serve(CHAT.failure(503)), serve(CHAT.answer("Hello"))
    chain = [CHAT.provider(down, name="down"), CHAT.provider(backup, name="backup")]
    for calls in (3, 2):
        async with LlmClient(chain, state=world.worker()) as client:
            for _ in range(calls):
                assert (await ask(client, stream=stream)).provider == "backup"
            assert [row.state for row in client.health()] == ["resting", "healthy"]
    assert len(down.requests) == 3


async def test_a_call_waits_for_another_clients_slot(world, serve):
    go = threading.Event()
    server = serve(CHAT.answer("Slow", delay=go), CHAT.answer("Quick"))
    provider = CHAT.provider(server, limits=Limits(concurrency=1))
    async with (
        LlmClient(provider, state=world.worker()) as one,
        LlmClient(provider, state=world.worker()) as two,
    ):
        slow = asyncio.create_task(one.generate("Hi"))
        await until(lambda: server.requests)
        with pytest.raises(RateLimitError, match="no room"):
            await two.generate("Hi", timeout=0.05)
        waiting = asyncio.gather(*[client.generate("Hi") for client in (one, two) * 5])
        go.set()
        assert [response.content for response in [await slow, *await waiting]] == ["Slow"] + ["Quick"] * 10


async def test_calls_at_once_cannot_overspend(world, serve):
    server, shop = serve(CHAT.answer("Hello")), Tenant("shop", budget=Budget(tokens=400))
    clients = [LlmClient(CHAT.provider(server), state=world.worker()) for _ in range(3)]
    calls = [client.generate("Hi", tenant=shop) for client in clients * 12]
    results = await asyncio.gather(*calls, return_exceptions=True)
    spent = sum(
        result.usage.total_tokens for result in results if not isinstance(result, BudgetExceededError)
    )
    assert 300 < spent <= 400
    for client in clients:
        await client.aclose()


async def test_a_flood_from_one_tenant_leaves_others_a_turn_at_the_connections(world, serve):
    server = serve(CHAT.answer("Hello"))
    async with LlmClient(CHAT.provider(server), state=world.worker(), max_connections=2) as client:
        flood = [client.generate("Flood", tenant=Tenant("loud")) for _ in range(40)]
        await asyncio.gather(*flood, client.generate("Please", tenant=Tenant("quiet")))
    assert [b"Please" in request.body for request in server.requests].index(True) < 10
