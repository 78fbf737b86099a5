"""TLS, straight or through a proxy's tunnel, on each engine."""

import asyncio
import contextlib
import json
import socket

import pytest

from llmclient import (
    ClientClosedError,
    OpenAIChat,
    ProviderError,
    StreamInterruptedError,
    Timeouts,
    UnavailableError,
)
from tests.support.calls import ask
from tests.support.formats import CHAT
from tests.support.threaded import make_client

pytestmark = pytest.mark.usefixtures("trusted")
OK = b"HTTP/1.1 200 OK\r\n"


@contextlib.asynccontextmanager
async def listening(talk, tls=None):
    """Gives the address of a server that runs `talk` for each connection, and then closes that."""
    tasks = []

    async def run(reader, writer):
        tasks.append(asyncio.current_task())
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await talk(reader, writer)

    async with await asyncio.start_server(run, "127.0.0.1", 0, ssl=tls) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await asyncio.gather(*tasks)


@pytest.fixture(params=["straight", "http", "https"])
def way(request, tls, monkeypatch):
    """Sends what is for a server through a proxy of this scheme, and gives the tunnels' requests."""
    scheme, heads = request.param, []

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while chunk := await reader.read(65536):
                writer.write(chunk)

    @contextlib.asynccontextmanager
    async def way_to(server):
        async def tunnel(reader, writer):
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.port)
            writer.write(OK + b"\r\n")
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

        async with listening(tunnel, tls if scheme == "https" else None) as place:
            if scheme != "straight":
                monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://{place}")
            yield heads
        assert len(heads) == (0 if scheme == "straight" else server.connections)

    return way_to


def client_of(url, engine, timeout=20):
    return make_client(OpenAIChat("m", base_url=url), engine=engine, retries=0, timeout=timeout)


@pytest.mark.rotate("stream")
async def test_one_connection_carries_all_sizes_and_a_proxy_sees_no_key(serve, engine, way, stream, tls):
    server = serve(lambda request: CHAT.answer(request.json["messages"][0]["content"])(request), tls=tls)
    async with way(server) as heads, make_client(CHAT.provider(server), engine=engine, retries=0) as client:
        for size in (1, 300, 3900, 5000, 16_384, 70_000, 3_000_000, 1):
            assert (await ask(client, "x" * size, stream=stream)).content == "x" * size
    assert server.connections == 1
    for head in heads:
        assert head.startswith(b"CONNECT 127.0.0.1:%d " % server.port)
        assert b"test-key" not in head


async def test_a_certificate_for_another_name_is_refused(serve, engine, way, tls):
    server = serve(CHAT.answer("Yes."), tls=tls)
    async with way(server), client_of(f"https://localhost:{server.port}", engine) as client:
        with pytest.raises(UnavailableError, match=r"cannot connect: TLS failed.*mismatch"):
            await client.generate("Hi")
    assert server.requests == []


@pytest.mark.parametrize(
    ("end", "why"), [("hang", "no more content"), ("close", "broke"), ("reset", "broke")]
)
async def test_a_stream_that_stops_is_interrupted(serve, engine, way, tls, end, why):
    server = serve(CHAT.stream([CHAT.delta("Half"), 0.05], end=end), tls=tls)
    async with way(server), client_of(server.url, engine, Timeouts(idle=0.3)) as client:
        with pytest.raises(StreamInterruptedError, match=why) as caught:
            await ask(client, stream=True)
    assert caught.value.partial.content == "Half"


async def test_a_proxys_own_certificate_is_checked(engine, tls, monkeypatch):
    heard = []

    async def talk(reader, writer):
        heard.append(await reader.read(100))

    async with listening(talk, tls) as place, client_of(f"https://{place}", engine) as client:
        monkeypatch.setenv("HTTPS_PROXY", f"https://me:hush@{place.replace('127.0.0.1', 'localhost')}")
        with pytest.raises(UnavailableError, match=r"TLS failed.*mismatch"):
            await client.generate("Hi")
    assert not any(heard)


async def test_a_plain_request_goes_through_a_proxy_with_tls(serve, engine, tls, monkeypatch):
    proxy, server = serve(CHAT.answer("Proxied."), tls=tls), serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    async with client_of(server.url, engine) as client:
        assert (await client.generate("Hi")).content == "Proxied."
    assert proxy.requests[0].path == f"{server.url}/chat/completions"


@pytest.mark.parametrize("proxied", [False, True], ids=["straight", "with the tunnel's 200"])
@pytest.mark.parametrize("forges", [False, True], ids=["hangs up", "forges"])
async def test_nothing_in_the_clear_is_taken_for_an_answer(engine, proxied, forges, monkeypatch):
    body, heard = json.dumps(CHAT.whole("Forged.")).encode(), []
    forged = OK + b"content-length: %d\r\n\r\n%s" % (len(body), body) if forges else b""

    async def talk(reader, writer):
        heard.append(await reader.read(65536))
        writer.write((OK + b"\r\n" if proxied else b"") + forged)
        if proxied:
            heard.append(await reader.read(65536))

    async with listening(talk) as place, client_of(f"https://{place}", engine) as client:
        if proxied:
            monkeypatch.setenv("HTTPS_PROXY", place)
        with pytest.raises(UnavailableError, match="cannot connect"):
            await client.generate("My secret")
    assert b"My secret" not in b"".join(heard)


async def test_a_refusal_is_read_though_the_server_left_during_the_request(engine, tls):
    async def talk(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Large\r\ncontent-length: 0\r\n\r\n")
        await asyncio.sleep(0.2)
        writer.transport.abort()

    async with listening(talk, tls) as place, client_of(f"https://{place}", engine) as client:
        with pytest.raises(ProviderError, match="413" if engine != "httpx" else "413|broke"):
            await client.generate("x" * 30_000_000)


@pytest.mark.parametrize("engine", ["aiohttp", "blocking"])
async def test_closing_the_client_ends_a_handshake(engine):
    greeted = asyncio.Event()

    async def talk(reader, writer):
        await reader.read(1)
        greeted.set()
        await reader.read()

    async with listening(talk) as place:
        client = client_of(f"https://{place}", engine, Timeouts(connect=60))
        calling = asyncio.ensure_future(client.generate("Hi"))
        await greeted.wait()
        await client.aclose()
        with pytest.raises(ClientClosedError):
            await asyncio.wait_for(calling, 10)


@pytest.mark.parametrize("engine", ["aiohttp", "blocking"])
async def test_the_server_is_told_its_name_without_a_last_dot(serve, engine, authority, tls, monkeypatch):
    names, resolve = [], socket.getaddrinfo
    authority.issue_cert("box.test").configure_cert(tls)
    tls.sni_callback = lambda _, name, __: names.append(name)
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **named: resolve("127.0.0.1", *rest, **named))
    server = serve(CHAT.answer("Yes."), tls=tls)
    async with client_of(f"https://box.test.:{server.port}", engine) as client:
        assert (await client.generate("Hi")).content == "Yes."
    assert (names, server.requests[0].headers["host"]) == (["box.test"], f"box.test:{server.port}")
