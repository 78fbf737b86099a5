"""Heartbeats, closing and slow browsers, on asyncio and trio."""

import functools
import gc
import itertools
import threading

import anyio
import pytest

from llmclient import Assistant, LlmClient, Reasoning, ToolCall, to_sse
from llmclient.testing import FakeProvider
from tests.sse.reading import events_in, read, text_in
from tests.support.calls import until
from tests.support.formats import CHAT

HEARTBEAT = b": heartbeat\n\n"


def on_both_loops(test):
    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    @functools.wraps(test)
    def run(**arguments):
        anyio.run(functools.partial(test, **arguments), backend=arguments["backend"])

    return run


@pytest.fixture(params=["client", "assistant"])
def start(request):
    def stream(client):
        return (
            client.generate_stream("Hi")
            if request.param == "client"
            else Assistant(client).reply_stream("Hi")
        )

    return stream


@on_both_loops
async def test_heartbeats_do_not_disturb_the_read(backend, serve, start):
    headers, more = threading.Event(), threading.Event()
    server = serve(CHAT.stream([CHAT.delta("One "), more, *CHAT.frames("two.")], delay=headers))
    async with LlmClient(CHAT.provider(server)) as client, to_sse(start(client), heartbeat=0.005) as events:
        assert [await anext(events) for _ in range(3)] == [HEARTBEAT] * 3
        headers.set()
        while (first := await anext(events)) == HEARTBEAT:
            pass
        assert [await anext(events) for _ in range(3)] == [HEARTBEAT] * 3
        await anyio.sleep(0.02)  # A deadline left running would cancel this.
        more.set()
        assert text_in(events_in(first) + await read(events)) == "One two."
    assert len(server.requests) == 1


@on_both_loops
async def test_hidden_events_do_not_hold_heartbeats_back(backend):
    thinking = FakeProvider([[Reasoning("Hm. "), 0.005] * 2000])
    async with LlmClient(thinking) as client, to_sse(client.generate_stream("Hi"), heartbeat=0.05) as events:
        assert await anext(events) == HEARTBEAT


@on_both_loops
async def test_heartbeats_can_be_off(backend):
    async with LlmClient(FakeProvider([[0.02, "Hi"]])) as client:
        assert HEARTBEAT not in [
            chunk async for chunk in to_sse(client.generate_stream("Hi"), heartbeat=None)
        ]


@pytest.mark.parametrize("way", ["close", "cancel", "drop", "close while cancelled"])
@pytest.mark.parametrize("words", [0, 1, 5000], ids=["silent", "waiting", "ahead"])
@on_both_loops
async def test_leaving_closes_the_connection(backend, serve, start, way, words):
    server = serve(CHAT.stream([CHAT.delta("word ") * words], end="hang"))
    async with LlmClient(CHAT.provider(server)) as client:
        stream = start(client)  # Held here, so that its own finaliser is not what closes it.
        events = to_sse(stream, heartbeat=0.005)
        while (await anext(events) == HEARTBEAT and words) or not server.requests:
            pass
        gc.disable()
        try:
            with anyio.move_on_after(0.02 if way == "cancel" else 0 if "while" in way else None):
                if way == "drop":
                    del events
                elif way == "cancel":
                    async for _ in events:
                        pass
                else:
                    await events.aclose()
            await until(lambda: server.open_connections == 0)
        finally:
            gc.enable()
        if way != "drop":
            assert await anext(events, None) is None
            assert events.error is None


@on_both_loops
async def test_closing_one_that_was_never_read(backend, serve, start):
    server = serve(CHAT.stream([CHAT.delta("word ")], end="hang"))
    async with LlmClient(CHAT.provider(server)) as client:
        stream = await start(client).__aenter__()
        await to_sse(stream).aclose()
        await until(lambda: server.open_connections == 0)


@on_both_loops
async def test_closing_from_another_task_ends_the_reader(backend):
    fake = FakeProvider(600)
    client = LlmClient(fake)
    events = to_sse(client.generate_stream("Hi"))

    async def reader():
        assert [chunk async for chunk in events] == []

    async with client, anyio.create_task_group() as group:
        group.start_soon(reader)
        await until(lambda: fake.requests)
        await events.aclose()


@on_both_loops
async def test_closing_cancels_a_tool_and_keeps_its_turn(backend):
    states = []

    async def wait() -> str:
        try:
            states.append("started")
            await anyio.sleep_forever()
        finally:
            states.append("ended")

    client = LlmClient(FakeProvider([ToolCall("c", "wait", {})]))
    stream = Assistant(client, tools=[wait]).reply_stream("Hi")
    async with client, to_sse(stream) as events:
        await anext(events)
        await until(lambda: states)
    assert [message.role for message in stream.messages] == ["assistant", "tool"]
    await until(lambda: states == ["started", "ended"])


@on_both_loops
async def test_a_slow_browser_stops_the_reading(backend, serve):
    server = serve(CHAT.stream(itertools.repeat(CHAT.delta("x" * 1000))))
    async with LlmClient(CHAT.provider(server)) as client:
        stream = client.generate_stream("Hi")
        async with to_sse(stream) as events:
            taken = len(await anext(events))
            await until(lambda: len(stream.partial.content) > 15_000)
            await anyio.sleep(0.1)
            assert len(stream.partial.content) < taken + 20_000
            assert len(await anext(events)) < 20_000
