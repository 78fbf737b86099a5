"""A stream that one task reads while another closes it, or reads it too."""

import threading
from dataclasses import replace

import anyio
import pytest

from llmclient import Assistant, Limits, LlmClient, LlmError
from tests.assistant.scripts import on_both_loops
from tests.support.calls import until
from tests.support.formats import CHAT, STALLED
from tests.support.server import Reply

SILENT = Reply(status=None, end="hang")
OPENERS = {
    "client": lambda client, **options: client.generate_stream("Hi", **options),
    "assistant": lambda client, **options: Assistant(client).reply_stream("Hi", **options),
}
each_opener = pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)


async def close_once(condition, stream):
    """The types of the events that a reader got from a stream that was closed under it."""
    seen = []

    async def read():
        seen.extend([event.type async for event in stream])

    with anyio.fail_after(5):
        async with anyio.create_task_group() as group:
            group.start_soon(read)
            await until(condition)
            await anyio.sleep(0.02)
            await stream.aclose()
    return seen


@each_opener
@pytest.mark.parametrize("hedge_after", [None, 60])
@pytest.mark.parametrize("reply", [SILENT, CHAT.stream([], end="hang")], ids=["no headers", "no content"])
@on_both_loops
async def test_closing_before_content_ends_the_call(serve, opener, hedge_after, reply):
    server, backup = serve(reply), serve(CHAT.answer("Unasked."))
    async with LlmClient([CHAT.provider(server), CHAT.provider(backup)]) as client:
        assert await close_once(lambda: server.requests, opener(client, hedge_after=hedge_after)) == []
        assert [(row.failures, row.in_flight) for row in client.health()] == [(0, 0), (0, 0)]
        await until(lambda: server.open_connections == 0)
        assert backup.requests == []


@on_both_loops
async def test_closing_ends_the_wait_for_a_retry(serve):
    server = serve(replace(CHAT.failure(429), headers={"retry-after": "8"}))
    async with LlmClient(CHAT.provider(server)) as client:
        assert await close_once(lambda: server.requests, client.generate_stream("Hi")) == []
        assert len(server.requests) == 1


@on_both_loops
async def test_closing_ends_the_wait_in_a_queue(serve):
    server = serve(STALLED, CHAT.answer("Yes."))
    async with LlmClient(CHAT.provider(server, limits=Limits(concurrency=1))) as client:
        async with client.generate_stream("First"):
            assert await close_once(lambda: True, client.generate_stream("Second")) == []
        assert ((await client.generate("Third")).content, len(server.requests)) == ("Yes.", 2)


@on_both_loops
async def test_closing_ends_the_wait_for_a_restart(serve):
    first, second = serve(replace(STALLED, end="close")), serve(SILENT)
    async with LlmClient([CHAT.provider(first), CHAT.provider(second)]) as client:
        stream = client.generate_stream("Hi", on_interrupt="restart")
        assert await close_once(lambda: second.requests, stream) == ["text"]
        assert (stream.partial.content, client.health()[1].in_flight) == ("One ", 0)


@on_both_loops
async def test_a_key_function_may_close_its_own_stream(serve):
    async def key():
        await stream.aclose()
        return "key"

    server = serve(CHAT.answer("Unasked."))
    async with LlmClient(CHAT.provider(server, api_key=key)) as client:
        stream = client.generate_stream("Hi")
        assert [event async for event in stream] == []
        await anyio.sleep(0.02)  # No cancellation is left over for the reader.
        assert server.requests == []


@each_opener
@pytest.mark.parametrize("before", [[], [CHAT.delta("Ye")]], ids=["no content", "content"])
@on_both_loops
async def test_a_second_reader_is_refused_and_the_first_loses_nothing(serve, opener, before):
    refused, texts = threading.Event(), []
    server = serve(CHAT.stream([*before, refused, CHAT.delta("s."), *CHAT.closing("")]))

    async def read():
        texts.extend([text async for text in stream.iter_text()])

    async with LlmClient(CHAT.provider(server)) as client, anyio.create_task_group() as group:
        stream = opener(client)
        group.start_soon(read)
        await until(lambda: server.requests)
        await anyio.sleep(0.1)
        with pytest.raises(LlmError, match="another task or thread is reading"):
            await anext(stream)
        refused.set()
        await until(lambda: texts)
    assert "".join(texts) == stream.response.content
    assert texts[-1] == "s."
