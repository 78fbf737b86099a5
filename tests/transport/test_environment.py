"""Certificate and proxy variables, on both engines."""

import base64
import socket

import pytest

from llmclient import ConfigurationError, UnavailableError
from llmclient.transport.environment import proxy_for
from tests.support.calls import ask
from tests.support.formats import CHAT
from tests.support.threaded import make_client


async def answer(adapter, engine, stream=False):
    async with make_client(adapter, engine=engine, retries=0) as client:
        return (await ask(client, stream=stream)).content


async def test_ssl_cert_file_is_trusted(serve, engine, stream, tls, trusted):
    assert await answer(CHAT.provider(serve(CHAT.answer("Ye", "s."), tls=tls)), engine, stream) == "Yes."


async def test_an_unknown_authority_is_refused(serve, engine, tls):
    server = serve(CHAT.answer("Yes."), tls=tls)
    with pytest.raises(UnavailableError, match="TLS failed"):
        await answer(CHAT.provider(server), engine)
    assert server.requests == []


async def test_a_missing_ca_file_names_the_variable(serve, engine, tls, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none.pem"))
    with pytest.raises(ConfigurationError, match="SSL_CERT_FILE"):
        await answer(CHAT.provider(serve(tls=tls)), engine)


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_plain_requests_go_through_the_proxy(serve, engine, variable, monkeypatch):
    proxy, server = serve(CHAT.answer("Proxied.")), serve(CHAT.answer("Direct."))
    monkeypatch.setenv(variable, f" me:hush@127.0.0.1:{proxy.port}\n")
    assert await answer(CHAT.provider(server), engine) == "Proxied."
    assert proxy.requests[0].path == f"{server.url}/v1/chat/completions"
    assert (
        proxy.requests[0].headers["proxy-authorization"] == f"Basic {base64.b64encode(b'me:hush').decode()}"
    )
    monkeypatch.setenv("NO_PROXY", "box.invalid, 127.0.0.1")
    assert await answer(CHAT.provider(server), engine) == "Direct."


@pytest.mark.parametrize("host", ["[::1]:81", "::1:81"])
@pytest.mark.parametrize("listed", ["::1", "[::1]", "[::1]:81"])
def test_no_proxy_takes_an_ipv6_address(host, listed, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid")
    assert proxy_for("http", host) == "http://proxy.invalid"
    monkeypatch.setenv("NO_PROXY", listed)
    assert proxy_for("http", host) is None


@pytest.mark.parametrize(
    ("listed", "way"),
    [
        ("10.0.0.0/8, 127.0.0.0/30", "Direct."),
        ("127.0.0.9/24", "Direct."),
        ("box.invalid, * ,10.0.0.1", "Direct."),
        ("127.0.1.0/24,::/0", "Proxied."),
        ("127.0.0.0/99,/,box.invalid/8", "Proxied."),
    ],
)
async def test_no_proxy_takes_ranges_and_a_star(serve, engine, listed, way, monkeypatch):
    proxy, server = serve(CHAT.answer("Proxied.")), serve(CHAT.answer("Direct."))
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", listed)
    assert await answer(CHAT.provider(server), engine) == way


async def test_a_range_never_matches_a_name(serve, engine, monkeypatch):
    proxy, looked_up, look_up = serve(CHAT.answer("Proxied.")), [], socket.getaddrinfo

    def loopback_only(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            looked_up.append(host)
            raise OSError("this test may reach only its own servers")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", "0.0.0.0/0,::/0")
    assert await answer(CHAT.adapter("m", base_url="http://box.invalid:81"), engine) == "Proxied."
    assert looked_up == []


@pytest.mark.parametrize(
    ("host", "listed", "direct"),
    [
        ("[fd12::7]:81", "fd00::/8", True),
        ("fd12::7:81", "[fd00::]/8", True),
        ("[fe12::7]:81", "fd00::/8", False),
        ("a.box.invalid:81", "*.box.invalid", True),
        ("toolbox.invalid:81", "*.box.invalid", False),
    ],
)
def test_no_proxy_takes_ipv6_ranges_and_subdomains(host, listed, direct, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid")
    monkeypatch.setenv("NO_PROXY", listed)
    assert (proxy_for("http", host) is None) == direct


async def test_tcp_keepalive_is_on(serve, engine, monkeypatch):
    options, setsockopt = [], socket.socket.setsockopt
    monkeypatch.setattr(
        socket.socket, "setsockopt", lambda *given: options.append(given[1:]) or setsockopt(*given)
    )
    await answer(CHAT.provider(serve(CHAT.answer("Yes."))), engine)
    assert (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1) in options


async def test_a_wrong_engine_variable_is_named(serve, monkeypatch):
    monkeypatch.setenv("LLMCLIENT_ENGINE", "curl")
    with pytest.raises(ConfigurationError, match="LLMCLIENT_ENGINE"):
        await answer(CHAT.provider(serve()), None)
