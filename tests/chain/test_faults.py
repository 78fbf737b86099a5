"""Each way to fail, on real sockets: the backup gives the whole answer, or the error has the right type."""

import asyncio
import itertools
import json
import logging
import socket
import threading
import traceback
from types import SimpleNamespace

import pytest

from llmclient import (
    AllProvidersFailedError,
    AuthenticationError,
    InvalidResponseError,
    ProviderError,
    ProviderTimeoutError,
    RateLimitError,
    StreamInterruptedError,
    Timeouts,
    UnavailableError,
)
from tests.support.calls import ask, until
from tests.support.converse import BEDROCK, prelude
from tests.support.formats import ANTHROPIC, CHAT, FORMATS
from tests.support.server import Reply, json_reply
from tests.support.threaded import make_client

SHORT = 0.05  # Only a provider that never answers is given this, so a slow machine changes nothing.
PATIENCE = 30


def whole(wire):
    return json.dumps(wire.whole("Lost words.")).encode()


def for_ever(*steps):
    return itertools.cycle(steps)


def drip(wire, stream):
    body = b"".join(wire.frames("Lost words.")) if stream else whole(wire)
    return wire.stream(step for byte in body for step in (bytes([byte]), 0.02))


def half(wire, stream):
    """The start of a reply, with no content in it yet."""
    return [*wire.opening(), wire.delta("Lost words.")[:25]] if stream else [whole(wire)[:40]]


FAULTS = {
    "401": (lambda wire, stream: wire.failure(401), AuthenticationError),
    "429": (lambda wire, stream: wire.failure(429), RateLimitError),
    "500": (lambda wire, stream: wire.failure(500), UnavailableError),
    "503": (lambda wire, stream: wire.failure(503), UnavailableError),
    "529": (lambda wire, stream: wire.failure(529), UnavailableError),
    "html under 200": (lambda wire, stream: Reply(b"<html>Sign in</html>"), InvalidResponseError),
    "error under 200": (lambda wire, stream: json_reply(wire.error(503, "Busy.")), UnavailableError),
    "cut json under 200": (lambda wire, stream: Reply(whole(wire)[:-9]), InvalidResponseError),
    "empty": (lambda wire, stream: wire.stream([]), InvalidResponseError),
    "error before text": (
        lambda wire, stream: wire.stream([*wire.opening(), wire.error_frame()]),
        UnavailableError,
    ),
    "clean cut": (lambda wire, stream: wire.stream(half(wire, stream)), InvalidResponseError),
    "close in the body": (
        lambda wire, stream: wire.stream(half(wire, stream), end="close"),
        UnavailableError,
    ),
    "reset in the body": (
        lambda wire, stream: wire.stream(half(wire, stream), end="reset"),
        UnavailableError,
    ),
    "reset before headers": (lambda wire, stream: Reply(status=None, end="reset"), UnavailableError),
}
STALLS = {
    "hang before headers": lambda wire, stream: Reply(status=None, end="hang"),
    "keep-alives only": lambda wire, stream: wire.stream(
        itertools.chain(wire.opening(), for_ever(wire.keepalive, 0.005))
    ),
    "dripping body": drip,
}
# What follows the first text: more steps, how the reply ends, and the cause.
BREAKS = {
    "error": (lambda wire: [wire.error_frame()], "clean", UnavailableError),
    "clean cut": (lambda wire: [], "clean", InvalidResponseError),
    "close": (lambda wire: [], "close", UnavailableError),
    "reset": (lambda wire: [], "reset", UnavailableError),
    "keep-alives": (lambda wire: for_ever(wire.keepalive, 0.005), "clean", ProviderTimeoutError),
}


@pytest.fixture(params=[*FORMATS, BEDROCK], ids=repr)
def wire(request):
    return request.param


@pytest.fixture
def survive(serve, wire, engine, stream):
    """Checks that a backup answers for a provider, and gives the provider's error."""

    async def check(faulty):
        backup = wire.provider(serve(wire.answer("From the ", "backup.")), name="b")
        async with asyncio.timeout(PATIENCE), make_client([faulty, backup], engine=engine) as client:
            response = await ask(client, stream=stream)
            assert [row.in_flight for row in client.health()] == [0, 0]
        assert (response.content, response.provider) == ("From the backup.", "b")
        assert [attempt.outcome for attempt in response.attempts] == ["failed", "answered"]
        return response.attempts[0].error

    return check


@pytest.fixture
def expect(survive, engine, stream):
    """Checks a provider both with a backup and alone."""

    async def alone(faulty):
        async with asyncio.timeout(PATIENCE), make_client(faulty, engine=engine, retries=0) as client:
            with pytest.raises(ProviderError) as caught:
                await ask(client, stream=stream)
        return caught.value

    async def check(faulty, kind):
        for error in await asyncio.gather(survive(faulty), alone(faulty)):
            assert (type(error), error.provider) == (kind, "a")
            assert (error.__cause__, error.__context__) == (None, None)

    return check


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.rotate("engine")
async def test_a_fault_before_content(serve, wire, stream, expect, fault):
    reply, kind = FAULTS[fault]
    await expect(wire.provider(serve(reply(wire, stream)), name="a"), kind)


@pytest.mark.parametrize("stall", STALLS)
@pytest.mark.rotate("engine")
async def test_a_stall_ends_at_the_timeout(serve, wire, stream, expect, stall):
    server = serve(lambda request: STALLS[stall](wire, stream))
    await expect(wire.provider(server, name="a", defaults={"timeout": SHORT}), ProviderTimeoutError)
    await until(lambda: not server.open_connections)


async def test_a_refused_connection(wire, expect):
    with socket.socket() as deaf:  # Bound, so the port is ours, but not listening.
        deaf.bind(("127.0.0.1", 0))
        nobody = SimpleNamespace(url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        await expect(wire.provider(nobody, name="a"), UnavailableError)


async def test_an_endless_line_is_cut_off(serve, wire, stream, survive, exhaustive, monkeypatch):
    if not exhaustive:  # tests/transport/test_size_limit.py reaches the real limit on each engine.
        monkeypatch.setattr("llmclient.framing.MAX_FRAME", 2**20)
        monkeypatch.setattr("llmclient.chain.exchange.MAX_FRAME", 2**20)
    start = wire.delta("x") if stream else json.dumps(wire.whole("x")).encode()
    if stream and wire is BEDROCK:  # Its frames give their size first.
        start = prelude(2**31, 0)
    server = serve(wire.stream(itertools.chain([start.partition(b'"x"')[0], b'"'], for_ever(b"x" * 2**20))))
    error = await survive(wire.provider(server, name="a"))
    assert (type(error), error.code, error.retryable) == (InvalidResponseError, "too_large", False)
    await until(lambda: not server.open_connections)


async def test_a_stale_connection_costs_no_attempt(serve, wire, engine, stream):
    server = serve(wire.answer("One."), wire.answer("Two."))
    async with make_client(wire.provider(server), engine=engine, retries=0) as client:
        await ask(client, stream=stream)
        server.drop_connections()
        response = await ask(client, stream=stream)
    assert (response.content, len(response.attempts), server.connections) == ("Two.", 1, 2)


async def test_an_echoed_key_is_masked(serve, wire, engine, stream, caplog):
    caplog.set_level(logging.DEBUG)
    keys = ["key-of-a-5521", "key-of-b-8830"]
    refuses = serve(wire.failure(401, f"Wrong key {keys[0]}.", {"x-request-id": keys[0]}))
    breaks = serve(wire.stream([wire.error_frame(f"No room for {keys[1]}.")]))
    chain = [wire.provider(server, api_key=key) for server, key in zip((refuses, breaks), keys, strict=True)]
    async with make_client(chain, engine=engine, retries=0) as client:
        with pytest.raises(AllProvidersFailedError) as caught:
            await ask(client, stream=stream)
    error = caught.value
    assert [each.message for each in error.errors] == ["Wrong key ***.", "No room for ***."]
    ours = [record.getMessage() for record in caplog.records if record.name == "llmclient"]
    shown = repr([error, error.attempts, *map(vars, error.errors), traceback.format_exception(error), ours])
    assert not any(key in shown for key in keys)


@pytest.mark.parametrize("mode", ["raise", "restart"])
@pytest.mark.parametrize("fault", BREAKS)
@pytest.mark.rotate("engine")
async def test_a_fault_after_text(serve, wire, engine, fault, mode):
    steps, end, kind = BREAKS[fault]
    seen = threading.Event()  # A reset would overtake text that had not been read.
    start = [*wire.opening(), wire.delta("The kettle "), seen]
    faulty = serve(wire.stream(itertools.chain(start, steps(wire)), end=end))
    backup = serve(wire.answer("Tea is ready."))
    timeout = Timeouts(idle=SHORT if kind is ProviderTimeoutError else PATIENCE)
    chain = [wire.provider(faulty, name="a", defaults={"timeout": timeout}), wire.provider(backup, name="b")]
    async with (
        asyncio.timeout(PATIENCE),
        make_client(chain, engine=engine) as client,
        client.generate_stream("Hi", on_interrupt=mode) as stream,
    ):
        assert (await anext(stream)).text == "The kettle "
        seen.set()
        if mode == "restart":
            restart, text, done = [event async for event in stream]
            assert type(restart.error) is kind
            assert text.text == done.response.content == "Tea is ready."
        else:
            with pytest.raises(StreamInterruptedError) as caught:
                await anext(stream)
            assert type(caught.value.__cause__) is kind
            assert (caught.value.partial.content, backup.requests) == ("The kettle ", [])


async def test_a_broken_stream_leaves_its_neighbour_alone(serve, wire, engine):
    go, broken = threading.Event(), threading.Event()
    healthy = wire.frames("One, ", "two.")
    healthy.insert(len(wire.opening()) + 1, broken)
    server = serve(
        wire.stream(healthy), wire.stream([*wire.opening(), wire.delta("The kettle "), go], end="reset")
    )
    async with (
        make_client(wire.provider(server), engine=engine) as client,
        client.generate_stream("Count.") as neighbour,
        client.generate_stream("Tea?") as victim,
    ):
        go.set()
        with pytest.raises(StreamInterruptedError):
            [event async for event in victim]
        broken.set()
        assert [text async for text in neighbour.iter_text()] == ["One, ", "two."]
    assert len(server.requests) == 2


async def test_an_overload_event_is_the_same_as_status_529(serve, engine):
    event = ANTHROPIC.stream([*ANTHROPIC.opening(), ANTHROPIC.error_frame()])
    servers = serve(ANTHROPIC.failure(529)), serve(event), serve(ANTHROPIC.answer("Here."))
    async with make_client([ANTHROPIC.provider(server) for server in servers], engine=engine) as client:
        response = await ask(client, stream=True)
    errors = [attempt.error for attempt in response.attempts[:2]]
    assert [(type(e), e.status, e.retryable) for e in errors] == [(UnavailableError, 529, True)] * 2


async def test_only_one_layer_retries(serve, engine, stream):
    servers = [serve(CHAT.failure(503, headers={"retry-after": "0"})) for _ in range(2)]
    async with make_client([CHAT.provider(server) for server in servers], engine=engine, retries=2) as client:
        with pytest.raises(AllProvidersFailedError):
            await ask(client, stream=stream)
    assert [len(server.requests) for server in servers] == [3, 3]


async def test_an_error_whose_body_never_comes_is_judged_by_its_status(serve, engine, monkeypatch):
    monkeypatch.setattr("llmclient.chain.exchange._ERROR_SECONDS", 0.2)
    server = serve(Reply([b'{"error":'], 503, end="hang"))
    async with make_client(CHAT.provider(server), engine=engine, retries=0) as client:
        with pytest.raises(UnavailableError) as caught:
            await asyncio.wait_for(client.generate("Hi"), PATIENCE)
    assert caught.value.status == 503
