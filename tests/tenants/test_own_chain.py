"""A tenant's own chain, and the guard. Every address here is that of a server that the test starts."""

import asyncio
import socket
import ssl
import threading

import httpx
import pytest
import trio
import trustme

from llmclient import (
    AuthenticationError,
    ConfigurationError,
    ForbiddenHostError,
    LlmClient,
    OpenAIChat,
    Pool,
    ProviderError,
    Tenant,
    UnavailableError,
    provider,
)
from tests.support.calls import ask, codes, until
from tests.support.formats import CHAT
from tests.support.server import Reply
from tests.support.threaded import make_client

LOOPBACK = ["127.0.0.1"]


class Resolver:
    """Every name is 127.0.0.1. `silent.test` answers only once `release` is set."""

    def __init__(self):
        self.asked = []
        self.release = threading.Event()

    def __call__(self, host, port, *arguments, **keywords):
        self.asked.append(host := host.decode() if isinstance(host, bytes) else host)
        if host == "silent.test":
            self.release.wait(30)
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", ("127.0.0.1", port))]


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", stub := Resolver())
    yield stub
    stub.release.set()


@pytest.fixture
def house(serve):
    """The operator's provider, which no call of a tenant with its own chain may reach."""
    server = serve(CHAT.answer("House."))
    yield CHAT.provider(server, name="a", api_key="house-1")
    assert server.connections == 0


@pytest.fixture
def tls(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("llm.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


def at(server, host="127.0.0.1", id="acme", **options):
    url = server.url.replace("127.0.0.1", host)
    return Tenant(id, providers=[OpenAIChat("m", base_url=url, name="a", **options)])


@pytest.mark.parametrize("host", ["127.0.0.1", "llm.test", "localhost", "127.1", "2130706433", "0x7f.0.0.1"])
@pytest.mark.parametrize("secure", [False, True])
async def test_a_private_address_sees_no_connection(serve, house, resolver, tls, engine, host, secure):
    server = serve(CHAT.answer("Yes."), tls=tls if secure else None)
    async with make_client(house, engine=engine) as client:
        with pytest.raises(ForbiddenHostError, match="not a public address") as caught:
            await ask(client, tenant=at(server, host))
    assert (server.connections, len(caught.value.attempts)) == (0, 1)


@pytest.mark.parametrize("host", ["127.0.0.1", "llm.test"])
async def test_the_operators_connection_to_the_same_url_is_not_lent(serve, resolver, engine, stream, host):
    tenant = at(server := serve(CHAT.answer("Yes.")), host)
    async with make_client(tenant.providers, engine=engine) as client:
        assert (await ask(client, stream=stream)).content == "Yes."
        with pytest.raises(ForbiddenHostError):
            await ask(client, stream=stream, tenant=tenant, hedge_after=0)
    assert (server.connections, len(server.requests)) == (1, 1)


async def test_the_checked_address_is_dialled_under_the_urls_name(serve, house, resolver, tls, engine):
    server = serve(CHAT.answer("Yes."), tls=tls)
    async with make_client(house, engine=engine, retries=0, allow_private_hosts=LOOPBACK) as client:
        assert (await ask(client, tenant=at(server, "llm.test"))).content == "Yes."
        assert resolver.asked.count("llm.test") == 1  # A second answer could differ from the checked one.
        with pytest.raises(UnavailableError, match="TLS failed"):
            await ask(client, tenant=at(server, "other.test"))
    assert [request.headers["host"] for request in server.requests] == [f"llm.test:{server.port}"]


def test_the_guard_on_trio(serve, house, resolver):
    server = serve(CHAT.answer("Yes."))

    async def main():
        async with LlmClient(house, allow_private_hosts=["llm.test"]) as client:
            await ask(client, tenant=at(server, "llm.test"))
            with pytest.raises(ForbiddenHostError):
                await ask(client, tenant=at(server, "other.test"))

    trio.run(main)
    assert server.connections == 1


async def test_an_exception_for_one_port_opens_no_other_nor_does_a_redirect(serve, house, engine):
    inner = serve(CHAT.answer("Secret."))
    outer = serve(Reply(status=307, headers={"location": f"{inner.url}/chat/completions"}))
    allowed = [f"127.0.0.1:{outer.port}"]
    async with make_client(house, engine=engine, retries=0, allow_private_hosts=allowed) as client:
        for server in (outer, inner):
            with pytest.raises(ProviderError):
                await ask(client, tenant=at(server))
    assert (outer.connections, inner.connections) == (1, 0)


@pytest.mark.parametrize("secure", [False, True])
async def test_no_proxy_is_used(serve, house, resolver, tls, engine, monkeypatch, secure):
    proxy, server = serve(CHAT.answer("Proxy.")), serve(CHAT.answer("Yes."), tls=tls if secure else None)
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    async with make_client(house, engine=engine, allow_private_hosts=["llm.test"]) as client:
        assert (await ask(client, tenant=at(server, "llm.test"))).content == "Yes."
        with pytest.raises(ForbiddenHostError):
            await ask(client, tenant=at(server, "other.test"))
    assert (proxy.connections, server.connections) == (0, 1)


async def test_the_operators_http_client_is_not_used(serve, house, resolver):
    server = serve(CHAT.answer("Yes."))
    async with (
        httpx.AsyncClient(headers={"x-house": "house-1"}, auth=("house", "house-1")) as own,
        LlmClient(house, http_client=own, allow_private_hosts=["llm.test"]) as client,
    ):
        await ask(client, tenant=at(server, "llm.test"))
        with pytest.raises(ForbiddenHostError):
            await ask(client, tenant=at(server))
    [request] = server.requests
    assert not {"x-house", "authorization"} & set(request.headers)


async def test_a_silent_name_server_holds_up_no_other_lookup(serve, resolver, engine):
    server = serve(CHAT.answer("Yes."))
    operators = at(server, "house.test").providers
    async with make_client(operators, engine=engine, timeout=20, allow_private_hosts=LOOPBACK) as client:
        stuck = asyncio.gather(*(ask(client, tenant=at(server, "silent.test")) for _ in range(50)))
        await until(lambda: "silent.test" in resolver.asked)
        await ask(client, timeout=5)
        await ask(client, timeout=5, tenant=at(server, "llm.test", "bolt"))
        assert resolver.asked.count("silent.test") <= 4
        resolver.release.set()
        await stuck


async def test_it_gets_no_key_header_or_body_of_the_operators(serve, house, monkeypatch):
    server = serve(CHAT.answer("Yes."))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "house-1")
    secrets = {name: {"x-pass": "house-1"} for name in ("a", "openai")}
    defaults = {"headers": secrets, "extra_body": secrets}
    async with LlmClient(house, defaults=defaults, allow_private_hosts=LOOPBACK) as client:
        for tenant in (at(server), Tenant("acme", providers="openai:m")):
            assert (await ask(client, tenant=tenant)).attempts[0].paid_by == "tenant"
    assert [r for r in server.requests if "house-1" in f"{r.headers} {r.body}"] == []


async def test_a_calls_headers_and_body_go_only_to_a_vendors_own_host(serve, house):
    server = serve(CHAT.answer("Yes."))
    headers = {"a": {"x-pass": "house-1", "x-gateway-token": "house-1"}}
    options = {"headers": headers, "extra_body": {"a": {"pass": "house-1"}}}
    async with LlmClient(house, allow_private_hosts=LOOPBACK) as client:
        response = await ask(client, tenant=at(server), **options)
        at_home = Tenant("acme", providers=provider("anthropic:m", name="a", api_key="own"))
        [sent] = client.preview("Hi", tenant=at_home, **options)
    assert "house-1" not in f"{server.requests[0].headers} {server.requests[0].body}"
    assert codes(response) == ["setting_dropped"]
    assert (sent.headers["x-pass"], sent.body["pass"]) == ("house-1", "house-1")
    assert "x-gateway-token" not in sent.headers


async def test_a_key_in_the_environments_url_is_not_used(serve, house, monkeypatch):
    server = serve(CHAT.answer("Yes."))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}?token=house-1")
    with pytest.raises(AuthenticationError, match="URL holds a key"):
        await ask(LlmClient(house, allow_private_hosts=LOOPBACK), tenant=Tenant("acme", providers="openai:m"))
    assert server.connections == 0


def test_a_hosted_vendor_with_no_key_of_the_tenants_is_passed_over(house, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "house-1")
    [row] = LlmClient(house).preview("Hi", tenant=Tenant("acme", providers="anthropic:m"))
    assert row.error.code == "no_credentials"


async def test_its_keys_come_from_its_credentials_or_its_adapters(serve, house):
    server = serve(CHAT.answer("Yes."))
    chain = at(server, api_key="on-adapter").providers
    async with LlmClient(house, allow_private_hosts=LOOPBACK) as client:
        for credentials in (None, {}, {"a": "in-mapping"}):
            await ask(client, tenant=Tenant("acme", credentials, providers=[Pool(chain)]))
        await ask(client, tenant=at(server, api_key="rotated"))
    keys = [request.headers["authorization"].split()[1] for request in server.requests]
    assert keys == ["on-adapter", "on-adapter", "in-mapping", "rotated"]


async def test_a_refused_host_moves_on_within_the_tenants_chain(serve, house):
    refused, allowed = serve(CHAT.answer("No.")), serve(CHAT.answer("Yes."))
    chain = [provider("vllm:m", base_url=server.url) for server in (refused, allowed)]
    async with LlmClient(house, allow_private_hosts=[f"127.0.0.1:{allowed.port}"]) as client:
        assert (await ask(client, tenant=Tenant("acme", providers=chain))).content == "Yes."
    assert refused.connections == 0


@pytest.mark.parametrize("chain", ["local:/models/any", [Pool(["local:any"])], [], "", [{"model": "m"}]])
async def test_a_chain_that_cannot_be_is_an_error_and_not_the_operators(house, chain):
    with pytest.raises(ConfigurationError):
        await ask(LlmClient(house), tenant=Tenant("acme", providers=chain))
