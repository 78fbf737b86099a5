"""Cancelled calls give their connections back."""

import asyncio
import random
import socket
import threading

import httpx
import httpx2
import pytest

from llmclient import OpenAIChat, ProviderTimeoutError, Timeouts
from tests.support.calls import ask, until
from tests.support.formats import CHAT
from tests.support.threaded import LOOP_ENGINES, make_client

on_a_loop = pytest.mark.parametrize("carrier", [*LOOP_ENGINES, httpx, httpx2], indirect=True)


async def fill_the_pool(client, server, size):
    """Make `size` calls that can end only if they are all at the server at once."""
    together = threading.Event()
    server.script(CHAT.answer("Yes.", delay=together))
    calls = asyncio.gather(*[client.generate("Last") for _ in range(size)])
    try:
        await until(lambda: sum(b"Last" in request.body for request in server.requests) == size, 10)
    except AssertionError:
        calls.cancel()
        raise
    together.set()
    assert [len(response.attempts) for response in await calls] == [1] * size


@on_a_loop
async def test_200_calls_cancelled_at_random_leave_a_pool_of_4_whole(serve, carrier, stream):
    chance = random.Random(4)
    server = serve(CHAT.stream([CHAT.delta("One ")], end="hang"))
    async with make_client(CHAT.provider(server), **carrier(4)) as client:
        tasks = [asyncio.create_task(ask(client, f"Call {n}", stream)) for n in range(200)]
        order = sorted(range(200), key=lambda n: n + chance.uniform(0, 12))
        for n in order:
            for _ in range(chance.randrange(4)):
                await asyncio.sleep(chance.choice([0, 0, 0, 0.001]))
            tasks[n].cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert {type(result) for result in results} == {asyncio.CancelledError}
        await fill_the_pool(client, server, 4)
    bodies = [request.body for request in server.requests if b"Call" in request.body]
    assert len(bodies) == len(set(bodies))


@on_a_loop
async def test_a_call_cancelled_at_each_turn_of_the_loop_frees_its_connection(serve, carrier, stream):
    server = serve(CHAT.answer("Yes."))
    async with make_client(CHAT.provider(server), **carrier(1)) as client:
        for turns in [*range(60), *range(60, 0, -1)]:
            task = asyncio.create_task(ask(client, stream=stream))
            for _ in range(turns):
                await asyncio.sleep(0)
                threading.Event().wait(0.0001)  # Lets the server's thread keep up.
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or len(task.result().attempts) == 1
        await fill_the_pool(client, server, 1)


async def test_calls_beyond_the_pool_wait_their_turn_and_each_has_its_own_key(serve, carrier):
    server = serve(lambda request: CHAT.answer(request.headers["authorization"])(request))
    async with make_client(CHAT.provider(server), **carrier(4)) as client:
        chains = [CHAT.provider(server, api_key=f"key-{n}") for n in range(60)]
        responses = await asyncio.gather(*[client.generate("Hi", providers=chain) for chain in chains])
    assert [response.content for response in responses] == [f"Bearer key-{n}" for n in range(60)]
    assert server.connections <= 4


@pytest.mark.parametrize("timeout", [Timeouts(connect=0.2), 0.2], ids=["connect", "attempt"])
async def test_a_handshake_that_never_ends_times_out_and_is_closed(carrier, trusted, timeout):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        adapter = OpenAIChat("m", base_url=f"https://127.0.0.1:{silent.getsockname()[1]}")
        async with make_client(adapter, retries=0, timeout=timeout, **carrier()) as client:
            with pytest.raises(ProviderTimeoutError) as caught:
                await client.generate("Hi")
            await asyncio.sleep(0.02)
    assert caught.value.retryable
