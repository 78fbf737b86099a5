"""One client on several event loops and threads."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from llmclient import LlmClient
from tests.support.calls import ask, until
from tests.support.formats import CHAT, STALLED


def test_each_loop_closes_its_own_pool(serve, loop_engine, stream):
    server, loops = serve(CHAT.answer("Yes.")), []
    client = LlmClient(CHAT.provider(server), engine=loop_engine, retries=0)

    async def call():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        return (await ask(client, stream=stream)).content

    assert [asyncio.run(call()) for _ in range(4)] == ["Yes."] * 4
    asyncio.run(until(lambda: server.open_connections == 0))
    gc.collect()
    assert [loop() for loop in loops[:-1]] == [None] * 3


def test_threads_share_one_client(serve):
    client = LlmClient(CHAT.provider(server := serve(CHAT.answer("Yes."))), retries=0)

    async def calls():
        return [(await ask(client, stream=n % 2)).content for n in range(10)]

    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(asyncio.run, calls()) for _ in range(3)]
    assert [run.result() for run in runs] == [["Yes."] * 10] * 3
    asyncio.run(until(lambda: server.open_connections == 0))


async def test_closing_in_one_thread_does_not_break_anothers_stream(serve, loop_engine):
    go_on = threading.Event()
    server = serve(CHAT.stream([CHAT.delta("One "), go_on, *CHAT.frames("two.")]))
    async with (
        LlmClient(CHAT.provider(server), engine=loop_engine) as client,
        client.generate_stream("Hi") as stream,
    ):
        await asyncio.to_thread(asyncio.run, client.aclose())
        await asyncio.sleep(0.02)
        go_on.set()
        assert [text async for text in stream.iter_text()] == ["One ", "two."]


async def test_a_client_that_is_dropped_closes_its_connections(serve, loop_engine):
    server = serve(CHAT.answer("Yes."))
    await LlmClient(CHAT.provider(server), engine=loop_engine).generate("Hi")
    gc.collect()
    await until(lambda: server.open_connections == 0)


def test_a_stream_left_open_is_closed_with_its_loop(serve, loop_engine):
    server = serve(STALLED)
    stream = LlmClient(CHAT.provider(server), engine=loop_engine).generate_stream("Hi")
    asyncio.run(stream.__anext__())
    asyncio.run(until(lambda: server.open_connections == 0))
    assert stream.partial.content == "One "
