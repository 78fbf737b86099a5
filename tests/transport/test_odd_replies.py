"""HTTP that is legal but rare, or broken, as exact bytes on a socket."""

import asyncio
import contextlib
import gzip
import json
import os
import re
import socket

import pytest

from llmclient import InvalidResponseError, OpenAIChat, ProviderError, SyncLlmClient, UnavailableError
from tests.support.formats import CHAT
from tests.support.server import Reply
from tests.support.threaded import make_client

BODY = json.dumps(CHAT.whole("Yes.")).encode()
OK = b"HTTP/1.1 200 OK\r\n"
LAST_READ = 4096
GZIP = b"content-encoding: gzip\r\n"


def sized(body, headers=b""):
    return OK + headers + b"content-length: %d\r\n\r\n" % len(body) + body


def chunked(chunks, headers=b""):
    body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    return OK + headers + b"transfer-encoding: chunked\r\n\r\n" + body


@contextlib.asynccontextmanager
async def talking_to(replies, engine, *, then_close=False, tls=None):
    """A client of a server that writes these in turn, and the heads of the requests on each connection."""
    replies, connections, tasks = iter(replies), [], []

    async def talk(reader, writer):
        tasks.append(asyncio.current_task())
        connections.append(heads := [])
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while not (then_close and heads):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", heads[-1])[1]))
                reply = next(replies)
                for piece in [reply] if isinstance(reply, bytes) else reply:
                    writer.write(piece)
                    await writer.drain()
                    await asyncio.sleep(0 if piece is reply else 0.02)

    async with await asyncio.start_server(talk, "127.0.0.1", 0, ssl=tls) as server:
        port = server.sockets[0].getsockname()[1]
        url = f"http{'s' if tls else ''}://127.0.0.1:{port}"
        async with make_client(OpenAIChat("m", base_url=url), engine=engine, retries=0, timeout=20) as client:
            yield client, connections
        await asyncio.gather(*tasks)


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n" + sized(BODY),
        [b"HTTP/1.1 102 Processing\r\n\r\n", sized(BODY)],
        sized(BODY, b"set-cookie: " + b"a" * 30_000 + b"\r\n"),
        sized(BODY, b"x-note: caf\xe9\r\n" * 100),
        chunked([BODY]) + b"0\r\nx-trailer: 1\r\n\r\n",
        sized(gzip.compress(BODY), GZIP),
        sized(BODY, b"content-encoding: identity\r\n"),
        sized(gzip.compress(BODY), b"Content-Encoding:  GZIP \r\n"),
        sized(BODY).replace(b"\r\n", b"\n"),
    ],
    ids=["1xx", "1xx apart", "long header", "Latin-1", "trailer", "gzip", "identity", "case", "bare LF"],
)
async def test_a_connection_serves_these_again_and_again(engine, reply):
    async with talking_to([reply, sized(BODY)] * 3, engine) as (client, connections):
        assert [(await client.generate("Hi")).content for _ in range(6)] == ["Yes."] * 6
    assert len(connections) == 1


async def test_a_reply_with_no_content_leaves_its_connection_usable(engine):
    async with talking_to([b"HTTP/1.1 204 None\r\n\r\n", sized(BODY)], engine) as (client, _):
        with pytest.raises(InvalidResponseError, match="empty"):
            await client.generate("Hi")
        assert (await client.generate("Hi")).content == "Yes."


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\n", OK])
async def test_a_body_with_no_length_ends_with_its_connection(engine, start):
    async with talking_to([start + b"\r\n" + BODY] * 2, engine, then_close=True) as (client, _):
        assert [(await client.generate("Hi")).content for _ in range(2)] == ["Yes."] * 2


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("framing", ["sized", "chunked", "tiny chunks", "unsized"])
@pytest.mark.parametrize("packed", [False, True], ids=["", "gzip"])
@pytest.mark.rotate("engine")
async def test_a_slow_reader_loses_nothing_of_a_long_reply(
    engine, framing, packed, secure, tls, trusted, exhaustive
):
    """The server has sent it all and gone, while reading is paused for a full buffer."""
    pieces = [f"{number:04}" * 250 for number in range(1500)]
    body, headers = b"".join(CHAT.frames(*pieces)), GZIP if packed else b""
    body = gzip.compress(body) if packed else body
    if framing.endswith(("chunked", "chunks")):
        tiny = 300 if engine == "httpx" and not exhaustive else 30  # Its parser takes seconds over 30.
        size = tiny if framing == "tiny chunks" else 100_000
        reply = chunked([body[at : at + size] for at in range(0, len(body), size)], headers) + b"0\r\n\r\n"
    else:
        reply = sized(body, headers) if framing == "sized" else OK + headers + b"\r\n" + body
    async with talking_to([reply], engine, then_close=True, tls=tls if secure else None) as (client, _):
        read = []
        async for text in client.generate_stream("Hi").iter_text():
            read.append(text)
            if len(read) % 400 == 1:
                await asyncio.sleep(0.02)
    assert read == pieces


@pytest.mark.parametrize(
    "reply",
    [
        [chunked([CHAT.delta("a")]), b"not a size\r\n"],
        [chunked([gzip.compress(CHAT.delta("a"))[:10]], GZIP), b"4\r\n\xff\xff\xff\xff\r\n"],
        sized(BODY, GZIP),
        OK + b"x-endless: " + b"a" * 2_000_000,
        b"SSH-2.0-server\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
    ],
    ids=["chunk", "gzip midway", "not gzip", "endless header", "not HTTP", "upgrade"],
)
async def test_broken_http_fails_without_waiting_and_costs_only_its_connection(engine, reply):
    async with talking_to([reply, sized(BODY)], engine) as (client, connections):
        with pytest.raises((UnavailableError, InvalidResponseError)):
            await client.generate("Hi")
        assert (await client.generate("Hi")).content == "Yes."
    assert len(connections) == 2


@pytest.mark.parametrize("apart", [False, True], ids=["together", "apart"])
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
async def test_a_reply_that_nobody_asked_for_goes_to_no_call(engine, apart, secure, tls, trusted):
    stray = sized(json.dumps(CHAT.whole("Someone else's.")).encode())
    first = [sized(BODY), stray] if apart else sized(BODY) + stray
    async with talking_to([first, sized(BODY)], engine, tls=tls if secure else None) as (client, _):
        assert (await client.generate("Hi")).content == "Yes."
        await asyncio.sleep(0.1)
        assert (await client.generate("Hi")).content == "Yes."


async def test_a_stray_reply_is_seen_where_a_read_ends_with_the_real_one(engine, tls, trusted):
    stray = sized(json.dumps(CHAT.whole("Someone else's.")).encode())
    body = BODY.ljust(LAST_READ + 10)
    whole = sized(body)
    first = [whole[:-LAST_READ], whole[-LAST_READ:] + stray]
    async with talking_to([first, sized(BODY)], engine, tls=tls) as (client, _):
        assert [(await client.generate("Hi")).content for _ in range(2)] == ["Yes."] * 2


@pytest.mark.parametrize("engine", ["aiohttp", "blocking"])
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize(
    "says", [b"HTTP/1.1 413 Large\r\ncontent-length: 0\r\n\r\n", b""], ids=["413", "nothing"]
)
async def test_a_server_that_stops_reading_a_large_request(engine, says, secure, tls, trusted):
    writers = []

    async def talk(reader, writer):
        writers.append(writer)
        await reader.readuntil(b"\r\n\r\n")
        writer.write(says)

    async with await asyncio.start_server(talk, "127.0.0.1", 0, ssl=tls if secure else None) as server:
        url = f"http{'s' if secure else ''}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        timeout = 20 if says else 0.5
        async with make_client(
            OpenAIChat("m", base_url=url), engine=engine, retries=0, timeout=timeout
        ) as client:
            with pytest.raises(ProviderError, match="413" if says else "within 0.5 s"):
                await client.generate("x" * 30_000_000)
        for writer in writers:
            writer.transport.abort()


async def test_a_connection_whose_reader_fell_behind_still_hears_a_stray_reply(engine):
    first, last = CHAT.delta("a"), b"".join(CHAT.closing(""))
    filler = b": " + b"x" * (512 * 1024 - 13) + b"\n\n"  # With `last`, just enough to pause the reading.
    head = sized(first + filler + last).removesuffix(filler + last)
    stray = sized(json.dumps(CHAT.whole("Someone else's.")).encode())
    async with talking_to([[head, filler, last, b"", stray], sized(BODY)], engine) as (client, _):
        async with client.generate_stream("Hi") as stream:
            await asyncio.sleep(0.3)
            assert [event.type async for event in stream] == ["text", "done"]
        await asyncio.sleep(0.05)
        assert (await client.generate("Hi")).content == "Yes."


async def test_a_flood_in_answer_to_half_a_request_does_not_pile_up(engine):
    sent = 0

    async def talk(reader, writer):
        nonlocal sent
        await reader.readuntil(b"\r\n\r\n")
        writer.write(OK + b"\r\n")
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while sent < 300:
                writer.write(b"x" * 1_000_000)
                await writer.drain()
                sent += 1

    async with await asyncio.start_server(talk, "127.0.0.1", 0) as server:
        adapter = OpenAIChat("m", base_url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        async with make_client(adapter, engine=engine, retries=0, timeout=1.5) as client:
            with pytest.raises(ProviderError):
                await client.generate("x" * 30_000_000)
    assert sent < 100  # A frame may have 64 MB.


def test_a_bad_reply_is_a_typed_error_while_ctrl_c_is_being_handled(serve):
    with SyncLlmClient(CHAT.provider(serve(Reply(headers={"content-length": "x"}))), retries=0) as client:
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            with pytest.raises(UnavailableError, match="not valid HTTP"):
                client.generate("Hi")


@pytest.mark.parametrize("engine", ["aiohttp", "blocking"])
async def test_a_damaged_tls_record_is_a_broken_connection(engine, tls, trusted):
    def talk(listener):
        with tls.wrap_socket(listener.accept()[0], server_side=True) as secure:
            secure.recv(65536)
            os.write(secure.fileno(), b"\x17\x03\x03\x00\x20" + b"x" * 32)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.ensure_future(asyncio.to_thread(talk, listener))
        adapter = OpenAIChat("m", base_url=f"https://127.0.0.1:{listener.getsockname()[1]}")
        async with make_client(adapter, engine=engine, retries=0, timeout=20) as client:
            with pytest.raises(UnavailableError, match="broke: TLS failed"):
                await client.generate("Hi")
        await serving
