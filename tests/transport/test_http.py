"""Every engine treats a connection in the same way."""

import asyncio
import contextlib
import gc
import gzip
import itertools
import json
import socket
import threading
import weakref

import pytest

from llmclient import (
    ClientClosedError,
    InvalidResponseError,
    OpenAIChat,
    ProviderError,
    StreamInterruptedError,
    UnavailableError,
)
from tests.support.calls import ask, until
from tests.support.formats import CHAT
from tests.support.server import Reply
from tests.support.threaded import make_client

DROP = Reply(status=None, end="close")


async def test_the_engines_own_timeouts_are_off(serve, carrier, stream):
    async with make_client(CHAT.provider(serve(CHAT.answer("Yes.", delay=0.03))), **carrier()) as client:
        assert len((await ask(client, stream=stream)).attempts) == 1


async def test_a_redirect_is_not_followed(serve, carrier):
    elsewhere = serve(CHAT.answer("Yes."))
    server = serve(Reply(status=307, headers={"location": elsewhere.url}))
    async with make_client(CHAT.provider(server), **carrier()) as client:
        with pytest.raises(InvalidResponseError, match="307"):
            await client.generate("Hi")
    assert (len(server.requests), elsewhere.connections) == (1, 0)


async def test_no_cookie_or_netrc_entry_is_sent(serve, carrier, tmp_path, monkeypatch):
    (tmp_path / ".netrc").write_text("machine localhost login me password hush\n")
    monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))
    monkeypatch.setenv("HOME", str(tmp_path))
    server = serve(CHAT.answer("Yes.", headers={"set-cookie": "who=me; Path=/"}))
    # By name, since some jars take no cookie from an address.
    async with make_client(
        OpenAIChat("m", base_url=f"http://localhost:{server.port}"), **carrier()
    ) as client:
        await client.generate("Hi")
        await client.generate("Hi")
    assert not {"cookie", "authorization"} & server.requests[1].headers.keys()


@pytest.mark.parametrize("end", ["close", "reset"])
@pytest.mark.rotate("end")
async def test_a_reused_connection_that_drops_is_an_attempt_that_the_chain_retries(
    serve, carrier, stream, end
):
    server = serve(CHAT.answer("One."), Reply(status=None, end=end), CHAT.answer("Two."))
    async with make_client(CHAT.provider(server), retries=1, **carrier()) as client:
        await client.generate("Hi")
        response = await ask(client, stream=stream)
    assert (response.content, [one.outcome for one in response.attempts]) == ("Two.", ["failed", "answered"])
    assert [request.connection for request in server.requests] == [1, 1, 2]


@pytest.mark.parametrize("call", [lambda c: c.generate("Hi"), lambda c: c.list_models()], ids=["POST", "GET"])
async def test_no_request_is_sent_again_unseen(serve, carrier, call):
    server = serve(CHAT.answer("One."), DROP)
    async with make_client(CHAT.provider(server), retries=0, **carrier()) as client:
        await client.generate("Hi")
        for requests in (2, 3):
            with pytest.raises(UnavailableError):
                await call(client)
            assert len(server.requests) == requests


async def test_a_server_may_drop_all_idle_connections(serve, carrier):
    together = threading.Event()
    server = serve(CHAT.answer("Yes.", delay=together))
    async with make_client(CHAT.provider(server), retries=0, **carrier()) as client:
        first = asyncio.gather(*[client.generate("Hi") for _ in range(4)])
        await until(lambda: len(server.requests) == 4)
        together.set()
        await first
        server.drop_connections()
        assert len((await client.generate("Hi")).attempts) == 1


async def test_a_refused_connection(carrier):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        adapter = OpenAIChat("m", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        async with make_client(adapter, retries=0, **carrier()) as client:
            with pytest.raises(UnavailableError, match="cannot connect: Connection refused") as caught:
                await client.generate("Hi")
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)


async def test_text_that_came_before_a_break_is_kept(serve, carrier):
    server = serve(CHAT.stream([CHAT.delta("The "), CHAT.delta("kettle ")], end="close"))
    async with make_client(CHAT.provider(server), **carrier()) as client:
        with pytest.raises(StreamInterruptedError) as caught:
            await ask(client, stream=True)
    assert (caught.value.partial.content, type(caught.value.__cause__)) == ("The kettle ", UnavailableError)


@pytest.mark.parametrize("end", ["close", "hang"])
async def test_what_follows_the_closing_event_does_not_matter(serve, carrier, end):
    server = serve(CHAT.stream(CHAT.frames("Yes."), end=end))
    async with make_client(CHAT.provider(server), **carrier()) as client:
        assert (await ask(client, stream=True)).content == "Yes."
        await until(lambda: server.open_connections == 0)


@pytest.mark.parametrize("is_whole", [False, True])
async def test_a_reader_that_was_away_gets_what_came_before_the_break(serve, carrier, is_whole):
    go_on = threading.Event()
    rest = CHAT.frames("kettle") if is_whole else [CHAT.delta("kettle")]
    server = serve(CHAT.stream([CHAT.delta("The "), go_on, *rest], end="close"))
    async with (
        make_client(CHAT.provider(server), **carrier()) as client,
        client.generate_stream("Hi") as stream,
    ):
        go_on.set()
        await until(lambda: server.open_connections == 0)
        await asyncio.sleep(0.02)
        with contextlib.nullcontext() if is_whole else pytest.raises(StreamInterruptedError):
            [event async for event in stream]
        assert stream.partial.content == "The kettle"


async def test_a_compressed_reply_and_a_large_request(serve, carrier, stream):
    body = b"".join(CHAT.frames("né ", "雪")) if stream else json.dumps(CHAT.whole("né 雪")).encode()
    packed = gzip.compress(body)
    server = serve(Reply([packed[:30], packed[30:]], headers={"content-encoding": "gzip"}))
    async with make_client(CHAT.provider(server), **carrier()) as client:
        assert (await ask(client, "é" * 1_000_000, stream)).content == "né 雪"
    assert server.requests[0].json["messages"][0]["content"] == "é" * 1_000_000


async def test_closing_the_client_closes_its_connections_and_a_later_call_opens_new_ones(serve, engine):
    server = serve(CHAT.answer("Yes."))
    client = make_client(CHAT.provider(server), engine=engine)
    for count in (1, 2):
        async with client:
            await client.generate("Hi")
        await until(lambda: server.open_connections == 0)
        assert server.connections == count


@pytest.mark.parametrize("reply", [Reply(status=None, end="hang"), CHAT.stream([b": hold\n\n"], end="hang")])
async def test_closing_the_client_ends_its_calls_and_blames_nobody(serve, engine, reply):
    primary, backup = serve(CHAT.answer("Warm."), reply), serve(CHAT.answer("Backup."))
    client = make_client([CHAT.provider(primary), CHAT.provider(backup)], engine=engine, max_connections=3)
    await client.generate("Hi")
    calls = asyncio.gather(*(client.generate("Hi") for _ in range(5)), return_exceptions=True)
    await until(lambda: len(primary.requests) == 4)
    await client.aclose()
    assert {type(error) for error in await calls} == {ClientClosedError}
    assert (len(primary.requests), backup.requests) == (4, [])
    assert [(row.failures, row.in_flight) for row in client.health()] == [(0, 0), (0, 0)]


async def test_waiting_for_our_own_connections_does_not_count_against_the_provider(serve, engine):
    server = serve(CHAT.stream(itertools.cycle([CHAT.delta("On. "), 0.01])))
    async with make_client(
        CHAT.provider(server), engine=engine, max_connections=1, timeout=0.5, retries=0
    ) as client:
        async with client.generate_stream("Hi"):
            errors = await asyncio.gather(*(client.generate("Hi") for _ in range(4)), return_exceptions=True)
        assert all("max_connections" in str(error) for error in errors)
        assert (client.health()[0].failures, len(server.requests)) == (0, 1)


async def test_closing_the_client_during_an_errors_body_asks_nobody_else(serve, engine):
    primary, backup = serve(Reply([b"{"], status=503, end="hang")), serve(CHAT.answer("Backup."))
    client = make_client([CHAT.provider(primary), CHAT.provider(backup)], engine=engine)
    call = asyncio.ensure_future(client.generate("Hi"))
    await until(lambda: primary.requests)
    await asyncio.sleep(0.05)
    await client.aclose()
    with pytest.raises(ClientClosedError):
        await call
    assert backup.requests == []


@pytest.mark.parametrize("end", ["reset", "hang"])
async def test_a_failed_call_keeps_nothing_of_its_request(serve, engine, end):
    async with make_client(
        CHAT.provider(serve(Reply(status=None, end=end))), engine=engine, retries=0
    ) as client:
        options = weakref.WeakSet()
        for _ in range(3):
            options.add(accept := lambda response: True)
            with pytest.raises(ProviderError):
                await client.generate("Hi", timeout=0.2, accept=accept)
        del accept
        await until(lambda: gc.collect() >= 0 and not options)
