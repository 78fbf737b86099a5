"""HTTP/2 through a user's own client, to nginx in front of a scripted server."""

import asyncio
import contextlib
import ssl
import threading

import httpx
import httpx2
import pytest

from llmclient import (
    AuthenticationError,
    LlmClient,
    StreamInterruptedError,
)
from tests.real.servers import Nginx
from tests.support.calls import until
from tests.support.formats import CHAT

SITE = "client_max_body_size 0; location / { proxy_pass http://chat; proxy_buffering off; }"


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
async def connect(request, authority):
    """Gives a client whose provider is `server` behind nginx, and that nginx."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(server, wire=CHAT, site="", **options):
            nginx = stack.enter_context(Nginx(site + SITE, server.url, authority))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            authority.configure_trust(context)
            http = await stack.enter_async_context(request.param.AsyncClient(http2=True, verify=context))
            provider = wire.adapter("test-model", base_url=nginx.secure_url + wire.suffix, api_key="key-0001")
            return LlmClient(provider, http_client=http, **options), nginx

        yield start


def echo(request):
    return CHAT.answer(request.json["messages"][-1]["content"])(request)


async def streamed(client, prompt="Hi"):
    async with client.generate_stream(prompt) as stream:
        return "".join([text async for text in stream.iter_text()])


async def test_every_format_answers_on_one_connection(connect, serve, wire):
    client, nginx = await connect(serve(wire.answer("One ", "two")), wire)
    assert (await client.generate("Hi")).content == await streamed(client) == "One two"
    await until(lambda: len(nginx.served()) == 2)
    assert [protocol for protocol, _ in set(nginx.served())] == ["HTTP/2.0"]


async def test_calls_at_once_share_a_connection_and_keep_their_answers(connect, serve):
    client, nginx = await connect(serve(echo))
    await client.generate("Hi")
    prompts = [f"Call {n}" for n in range(150)]  # More than nginx allows on a connection at once.
    assert await asyncio.gather(*(streamed(client, prompt) for prompt in prompts)) == prompts
    assert [protocol for protocol, _ in set(nginx.served())] == ["HTTP/2.0"]


async def test_a_body_larger_than_the_flow_control_window_goes_both_ways(connect, serve):
    client, _ = await connect(serve(echo))
    assert (await client.generate("x" * 3_000_000)).content == "x" * 3_000_000


async def test_a_refusal_and_a_broken_stream_are_typed_errors(connect, serve):
    server = serve(CHAT.stream([CHAT.delta("Half"), 0.1], end="close"), CHAT.failure(401))
    client, _ = await connect(server)
    with pytest.raises(StreamInterruptedError):
        await streamed(client)
    with pytest.raises(AuthenticationError):
        await client.generate("Hi")


async def test_a_connection_that_the_server_retires_loses_no_call(connect, serve):
    client, nginx = await connect(serve(echo), site="keepalive_requests 3;")
    assert [await streamed(client, str(n)) for n in range(8)] == list("01234567")
    assert len(set(nginx.served())) > 1


@pytest.mark.parametrize("ending", ["left", "timed out"])
async def test_a_stream_that_ends_early_spares_its_neighbour(connect, serve, ending):
    more = threading.Event()
    server = serve(
        CHAT.stream([CHAT.delta("One "), more, CHAT.delta("two"), *CHAT.closing("")]),
        CHAT.stream([CHAT.delta("Half")], end="hang"),
        CHAT.answer("Again"),
    )
    client, _ = await connect(server)
    neighbour = asyncio.create_task(streamed(client))
    await until(lambda: server.requests)
    async with client.generate_stream("Hi", total_timeout=1) as stream:
        if ending == "timed out":
            with pytest.raises(StreamInterruptedError):
                [event async for event in stream]
    more.set()
    assert await neighbour == "One two"
    assert await streamed(client) == "Again"
