"""The state and the response cache over TLS, on a Valkey that asks for a password."""

import contextlib

import pytest

from llmclient import Budget, BudgetExceededError, LlmClient, RedisState, ResponseCache, Tenant
from tests.real.redis_state.servers import RedisServer, wait_for
from tests.real.servers import RealServer
from tests.support.formats import CHAT

TENANT = Tenant("shop", budget=Budget(tokens=100_000, per="day"))


@pytest.fixture
def secure(authority, authority_file, tmp_path):
    """Starts a server, and gives it with the URL of its TLS port. The test's `admin` uses the plain port."""
    pem = tmp_path / "tls.pem"
    with contextlib.ExitStack() as stack:

        def start(kind="alone", host="127.0.0.1"):
            port = RealServer().port
            authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(pem)
            options = f"""--tls-port {port} --tls-cert-file {pem} --tls-key-file {pem}
                --tls-ca-cert-file {authority_file}
                --tls-auth-clients {"yes" if kind == "mutual" else "no"}"""
            if kind == "cluster":
                options += f""" --cluster-enabled yes --tls-cluster yes --cluster-announce-ip 127.0.0.1
                    --cluster-port {RealServer().port}"""
            server = stack.enter_context(RedisServer(*options.split(), password="hunter2-secret"))
            if kind == "cluster":
                server.admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
                wait_for(lambda: server.admin.cluster("info")["cluster_state"] == "ok")
            url = f"rediss://:hunter2-secret@127.0.0.1:{port}?ssl_ca_certs={authority_file}"
            return server, url + (f"&ssl_certfile={pem}" if kind == "mutual" else "")

        yield start


@pytest.fixture
async def worker(serve):
    provider = CHAT.provider(serve(CHAT.answer("Hello")))
    async with contextlib.AsyncExitStack() as stack:

        def make(url):
            state = RedisState(url, timeout=30)
            stack.push_async_callback(state.aclose)
            return LlmClient(provider, state=state, response_cache=ResponseCache(url))

        yield make


async def assert_shared(worker, url):
    async with worker(url) as first:
        assert not (await first.generate("Hi", tenant=TENANT)).cached
    second = worker(url)
    assert (await second.generate("Hi", tenant=TENANT)).cached
    assert (await second.spend(TENANT)).tokens == 18


@pytest.mark.parametrize("kind", ["alone", "mutual", "cluster"])
async def test_workers_share_a_budget_and_answers(secure, worker, kind):
    await assert_shared(worker, secure(kind)[1])


async def test_the_authority_can_come_from_the_environment(secure, worker, trusted):
    await assert_shared(worker, secure()[1].partition("?")[0])


async def test_connections_that_the_server_closed_are_made_again(secure, worker):
    server, url = secure()
    client = worker(url)
    await client.generate("Hi", tenant=TENANT)
    assert server.admin.client_kill_filter(_type="normal", skipme=True) >= 2
    assert (await client.generate("Hi", tenant=TENANT)).cached
    assert (await client.generate("Again", tenant=TENANT)).content == "Hello"


@pytest.mark.parametrize("fault", ["unknown authority", "another host"])
async def test_a_wrong_certificate_is_refused_and_named(secure, worker, caplog, fault):
    server, url = secure(host="other.test" if fault == "another host" else "127.0.0.1")
    client = worker(url if fault == "another host" else url.partition("?")[0])
    with pytest.raises(BudgetExceededError):
        await client.generate("Hi", tenant=TENANT)
    assert [(await client.generate("Hi")).cached for _ in range(2)] == [False, False]
    assert server.admin.dbsize() == 0
    for warning in ("is away", "is not in use"):
        assert any(warning in line and "certificate verify failed" in line for line in caplog.messages)
    assert "hunter2" not in caplog.text
