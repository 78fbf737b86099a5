"""Calls on trio."""

import asyncio
import gc
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trio

from llmclient import ConfigurationError, LlmClient, ProviderTimeoutError
from tests.support.calls import ask, until
from tests.support.formats import CHAT, STALLED


def test_threads_and_trio_share_one_client(serve):
    client = LlmClient(CHAT.provider(server := serve(CHAT.answer("Yes."))), retries=0)

    async def calls():
        return [(await ask(client, stream=n % 2)).content for n in range(10)]

    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(asyncio.run, calls()),
            pool.submit(asyncio.run, calls()),
            pool.submit(trio.run, calls),
        ]
    assert [run.result() for run in runs] == [["Yes."] * 10] * 3
    asyncio.run(until(lambda: server.open_connections == 0))


def test_trio_falls_back_and_checks(serve, wire, stream):
    chain = [wire.provider(serve(wire.failure(503))), wire.provider(serve(wire.answer("Ye", "s.")))]

    async def main():
        async with LlmClient(chain) as client:
            assert (await ask(client, stream=stream)).content == "Yes."
            assert [row.ok for row in await client.check()] == [False, True]

    trio.run(main)


@pytest.mark.parametrize("own", [False, True], ids=["our connections", "own client"])
def test_trio_closes_streams_that_are_left_cancelled_or_timed_out(serve, own):
    server = serve(STALLED)

    async def main():
        async with httpx.AsyncClient(limits=httpx.Limits(max_connections=1), verify=False) as http:
            options = {"http_client": http} if own else {"max_connections": 1}
            async with LlmClient(CHAT.provider(server), retries=0, **options) as client:
                async with client.generate_stream("Hi") as stream:
                    async for _ in stream.iter_text():
                        break
                await until(lambda: server.open_connections == 0)
                async for _ in client.generate_stream("Hi"):
                    break
                await until(lambda: server.open_connections == 0)
                with trio.CancelScope() as scope:
                    async with client.generate_stream("Hi"):
                        scope.cancel()
                        await trio.sleep_forever()
                await until(lambda: server.open_connections == 0)
                with pytest.raises(ProviderTimeoutError):
                    await client.generate("Hi", timeout=0.05)
                await until(lambda: server.open_connections == 0)
                gc.collect()
                await trio.sleep(0.01)

    trio.run(main)


def test_aiohttp_is_refused_on_trio(serve):
    client = LlmClient(CHAT.provider(serve()), engine="aiohttp")
    with pytest.raises(ConfigurationError, match="asyncio"):
        trio.run(client.generate, "Hi")


@pytest.mark.parametrize("half", [{}, {"lowlevel": types.ModuleType("lowlevel")}], ids=["early", "later"])
def test_asyncio_calls_work_while_another_thread_imports_trio(serve, half, monkeypatch):
    monkeypatch.setitem(sys.modules, "trio", types.SimpleNamespace(**half))
    client = LlmClient(CHAT.provider(serve(CHAT.answer("Yes."))))
    assert asyncio.run(ask(client)).content == "Yes."
