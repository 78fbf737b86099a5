"""All that comes before a request is sent: the name, a proxy's tunnel and the TLS handshake."""

import base64
import socket
import threading

import pytest
import uvloop

from llmclient import (
    ConfigurationError,
    LlmClient,
    OpenAIChat,
    ProviderTimeoutError,
    StreamInterruptedError,
    Tenant,
    Timeouts,
    UnavailableError,
)
from tests.support.formats import CHAT
from tests.support.server import Reply
from tests.support.threaded import make_client

QUICK = Timeouts(connect=0.1, attempt=20)


async def ask(url, engine, timeout=20):
    async with make_client(
        OpenAIChat("m", base_url=url), engine=engine, retries=0, timeout=timeout
    ) as client:
        return await client.generate("Hi")


@pytest.mark.parametrize("guarded", [False, True], ids=["operator", "tenant"])
async def test_the_connect_timeout_covers_a_silent_name_server(engine, guarded, monkeypatch):
    over = threading.Event()

    def never(*arguments, **keywords):
        over.wait(30)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", never)
    adapter = OpenAIChat("m", base_url="https://silent.invalid")
    options = {"tenant": Tenant("acme", providers=[adapter])} if guarded else {}
    async with make_client(adapter, engine=engine, retries=0, timeout=QUICK) as client:
        try:
            with pytest.raises(ProviderTimeoutError, match="no connection within"):
                await client.generate("Hi", **options)
        finally:
            over.set()


@pytest.mark.parametrize("proxied", [False, True], ids=["handshake", "tunnel"])
async def test_the_connect_timeout_covers_a_silent_peer(engine, proxied, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        place = f"127.0.0.1:{silent.getsockname()[1]}"
        if proxied:
            monkeypatch.setenv("HTTPS_PROXY", place)
        with pytest.raises(ProviderTimeoutError, match="no connection within") as caught:
            await ask(f"https://{place}", engine, QUICK)
    assert caught.value.retryable


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(("written", "meant"), [("a%40b:%E2%82%AC%2F", "a@b:€/"), (":hush", ":hush")])
async def test_a_proxy_is_given_its_credentials_and_its_refusal_is_named(
    serve, engine, scheme, written, meant, monkeypatch
):
    proxy = serve(Reply(status=407))
    monkeypatch.setenv("ALL_PROXY", f"http://{written}@127.0.0.1:{proxy.port}")
    with pytest.raises(UnavailableError, match="the proxy") as caught:
        await ask(f"{scheme}://127.0.0.1:{proxy.port}", engine)
    assert "407" in str(caught.value)
    login = proxy.requests[0].headers["proxy-authorization"]
    assert base64.b64decode(login.removeprefix("Basic ")).decode() == meant


@pytest.mark.parametrize("address", ["ftp://me:hush@127.0.0.1:{}", "http://me:hush/@127.0.0.1:{}"])
async def test_an_unusable_proxy_variable_is_named_and_not_shown(serve, engine, address, monkeypatch):
    server = serve(CHAT.answer("Yes."))
    monkeypatch.setenv("HTTP_PROXY", address.format(server.port))
    with pytest.raises(ConfigurationError, match="proxy variable") as caught:
        await ask(server.url, engine)
    assert "hush" not in str(caught.value)
    assert (caught.value.__context__, server.connections) == (None, 0)


async def test_tcp_keepalive_is_on_through_a_proxy(serve, engine, monkeypatch):
    proxy, options, setsockopt = serve(CHAT.answer("Yes.")), [], socket.socket.setsockopt
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setattr(socket.socket, "setsockopt", lambda s, *o: options.append(o) or setsockopt(s, *o))
    await ask(proxy.url, engine)
    assert (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1) in options


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_on_uvloop(serve, secure, tls, trusted):
    """uvicorn uses it where it can, and its transports are not asyncio's."""
    server = serve(
        CHAT.answer("Ye", "s."), CHAT.stream([CHAT.delta("Half")], end="hang"), tls=tls if secure else None
    )

    async def main():
        async with LlmClient(CHAT.provider(server), retries=0) as client:
            assert (await client.generate("é" * 1_000_000)).content == "Yes."
            with pytest.raises(StreamInterruptedError, match="no more content"):
                [event async for event in client.generate_stream("Hi", timeout=Timeouts(idle=0.05))]

    uvloop.run(main())
    assert server.connections == 1
