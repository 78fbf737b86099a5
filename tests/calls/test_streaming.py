"""Reading a stream in part, leaving it, and its timeouts."""

import asyncio
import contextlib
import gc
import itertools
import threading

import pytest

from llmclient import (
    LlmClient,
    LlmError,
    ProviderTimeoutError,
    RateLimitError,
    StreamInterruptedError,
    Timeouts,
)
from tests.support.calls import ask, until
from tests.support.formats import CHAT, STALLED
from tests.support.server import Reply
from tests.support.threaded import make_client


def forever(frame):
    return itertools.cycle([frame, 0.01])


async def test_nothing_is_sent_until_a_stream_is_entered_and_entering_raises(serve):
    server = serve(CHAT.failure(429))
    async with LlmClient(CHAT.provider(server), retries=0) as client:
        stream = client.generate_stream("Hi")
        assert (stream.partial.content, server.connections) == ("", 0)
        with pytest.raises(RateLimitError):
            await stream.__aenter__()


async def test_text_arrives_before_the_reply_ends(serve, wire, engine):
    go_on = threading.Event()
    steps = wire.frames("One ", "two.")
    steps.insert(len(wire.opening()) + 1, go_on)
    async with make_client(wire.provider(serve(wire.stream(steps))), engine=engine) as client:
        stream, pieces = client.generate_stream("Hi"), []
        async for text in stream.iter_text():
            pieces.append(text)
            go_on.set()
    assert (pieces, stream.response.content) == (["One ", "two."], "One two.")


async def test_partial_is_what_the_caller_has_been_given(serve, wire):
    server = serve(wire.stream([b"".join(wire.frames("a", "b", "c"))]))
    async with LlmClient(wire.provider(server)) as client, client.generate_stream("Hi") as stream:
        with pytest.raises(LlmError, match="not finished"):
            _ = stream.response
        seen = [(stream.partial.content, stream.partial.finish_reason) async for _ in stream]
    assert seen == [("a", "other"), ("ab", "other"), ("abc", "other"), ("abc", "stop")]
    assert stream.partial == stream.response


async def by_breaking(stream):
    async with stream:
        async for _ in stream:
            break


async def by_raising(stream):
    with contextlib.suppress(KeyError):
        async with stream:
            await anext(stream)
            raise KeyError


async def by_closing(stream):
    await anext(stream)
    await stream.aclose()
    await stream.aclose()


async def by_closing_its_text(stream):
    async with contextlib.aclosing(stream.iter_text()) as texts:
        await anext(texts)


async def by_cancellation(stream):
    await anext(stream)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(anext(stream), 0.01)


@pytest.mark.parametrize("leave", [by_breaking, by_raising, by_closing, by_closing_its_text, by_cancellation])
async def test_leaving_closes_the_connection_without_the_collector(serve, engine, leave):
    server = serve(STALLED, CHAT.answer("Next."))
    async with make_client(CHAT.provider(server), engine=engine, max_connections=1) as client:
        stream = client.generate_stream("Hi")
        await leave(stream)
        await until(lambda: server.open_connections == 0)
        assert (stream.partial.content, stream.partial.finish_reason) == ("One ", "other")
        assert (await client.generate("Hi")).content == "Next."


@pytest.mark.parametrize(
    "view", [lambda stream: stream, lambda stream: stream.iter_text()], ids=["events", "text"]
)
async def test_a_dropped_stream_is_closed(serve, engine, view):
    server, attempts = serve(STALLED), []
    async with make_client(CHAT.provider(server), engine=engine, on_attempt=attempts.append) as client:
        async for _ in view(client.generate_stream("Hi")):
            break
        gc.collect()
        await until(lambda: server.open_connections == 0)
    assert [attempt.outcome for attempt in attempts] == ["cancelled"]


async def test_a_cancelled_stream_does_not_then_pass_for_whole(serve):
    async with LlmClient(CHAT.provider(serve(STALLED))) as client:
        stream = client.generate_stream("Hi")
        await by_cancellation(stream)
        with pytest.raises(StreamInterruptedError):
            await anext(stream)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (CHAT.failure(429), RateLimitError),
        (CHAT.stream([CHAT.delta("One ")], end="close"), StreamInterruptedError),
    ],
)
async def test_reading_on_after_an_error_raises_it_again(serve, engine, reply, kind):
    async with make_client(CHAT.provider(serve(reply)), engine=engine, retries=0) as client:
        stream, errors = client.generate_stream("Hi"), []
        for _ in range(3):
            with pytest.raises(kind) as caught:
                [event async for event in stream]
            errors.append((str(caught.value), caught.value.status, len(caught.value.attempts)))
        assert errors == [errors[0]] * 3
        with pytest.raises(LlmError, match="failed or was closed"):
            _ = stream.response


async def test_closing_the_client_ends_a_stream_that_is_waiting(serve, engine):
    client = make_client(CHAT.provider(serve(STALLED)), engine=engine)
    async with client.generate_stream("Hi") as stream:
        await anext(stream)
        waiting = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0.01)
        await client.aclose()
        with pytest.raises(StreamInterruptedError):
            await asyncio.wait_for(waiting, 10)


async def test_keep_alives_do_not_put_off_the_first_content_deadline(serve, wire, engine):
    idle = serve(wire.stream(itertools.chain(wire.opening(), forever(wire.keepalive))))
    chain = [wire.provider(idle, defaults={"timeout": 0.15}), wire.provider(serve(wire.answer("Here.")))]
    async with make_client(chain, engine=engine) as client:
        response = await ask(client, stream=True)
        await until(lambda: idle.open_connections == 0)
    assert (response.content, type(response.attempts[0].error)) == ("Here.", ProviderTimeoutError)


async def test_a_gap_after_content_interrupts_the_stream(serve, engine):
    server = serve(CHAT.stream(itertools.chain([CHAT.delta("One ")], forever(CHAT.keepalive))))
    async with make_client(CHAT.provider(server), engine=engine) as client:
        with pytest.raises(StreamInterruptedError) as caught:
            await ask(client, stream=True, timeout=Timeouts(idle=0.1))
    assert (caught.value.partial.content, type(caught.value.__cause__)) == ("One ", ProviderTimeoutError)


async def test_a_healthy_stream_and_a_slow_consumer_may_outlast_the_timeout(serve):
    steps = [step for frame in CHAT.frames(*"x" * 70) for step in (frame, 0.02)]
    async with LlmClient(CHAT.provider(serve(CHAT.stream(steps))), timeout=1) as client:

        async def slowly():
            async with client.generate_stream("Hi") as stream:
                await asyncio.sleep(1.2)
                return "".join([text async for text in stream.iter_text()])

        response, text = await asyncio.gather(ask(client, stream=True), slowly())
    assert response.content == text == "x" * 70


@pytest.mark.parametrize("option", ["timeout", "total_timeout"])
@pytest.mark.parametrize("trickle", [False, True], ids=["silent", "trickling"])
async def test_a_timeout_bounds_the_whole_of_a_plain_call(serve, engine, option, trickle):
    server = serve(lambda request: Reply(forever(b" ")) if trickle else Reply(status=None, end="hang"))
    async with make_client(CHAT.provider(server), engine=engine, retries=0) as client:
        with pytest.raises(ProviderTimeoutError, match=r"0.15 s"):
            await client.generate("Hi", **{option: 0.15})
        await until(lambda: server.open_connections == 0)
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize("option", [{"total_timeout": 0.5}, {"timeout": Timeouts(attempt=0.5)}])
async def test_a_stream_can_be_bounded_as_a_whole(serve, option):
    async with LlmClient(CHAT.provider(serve(CHAT.stream(forever(CHAT.delta("x")))))) as client:
        with pytest.raises((StreamInterruptedError, ProviderTimeoutError), match=r"0.5 s"):
            await ask(client, stream=True, **option)
