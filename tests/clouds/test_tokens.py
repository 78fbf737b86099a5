"""Each cloud's default credentials, against a token server of the test's own."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from types import SimpleNamespace

import botocore.utils
import pytest
import trio

from llmclient import (
    AuthenticationError,
    ConfigurationError,
    LlmClient,
    Tenant,
    UnavailableError,
    provider,
)
from llmclient.clouds import credentials as cloud_credentials
from tests.clouds.token_servers import Aws, Azure, Foundry, Google
from tests.support.calls import ask, until
from tests.support.formats import OLLAMA
from tests.support.server import json_reply


@pytest.fixture(params=[Aws, Google, Azure, Foundry], ids=lambda kind: kind.__name__)
def cloud(request, serve, env, tmp_path, monkeypatch):
    monkeypatch.setattr(botocore.utils.ContainerMetadataFetcher, "SLEEP_TIME", 0)
    return request.param(serve, env, tmp_path)


@pytest.fixture
def backup(serve):
    server = serve(OLLAMA.answer("From the backup."))
    return SimpleNamespace(provider=OLLAMA.provider(server), requests=server.requests)


@pytest.fixture
def clock(monkeypatch):
    """Moves the time by which tokens are judged here. The clouds' libraries keep the real one."""
    moved = SimpleNamespace(ahead=0)
    monkeypatch.setattr(cloud_credentials, "time", SimpleNamespace(time=lambda: time.time() + moved.ahead))
    return moved


def renewing():
    return any(thread.name == "llmclient-token" for thread in threading.enumerate())


async def test_calls_on_any_loop_share_one_token_and_no_loop_waits_for_it(cloud):
    go, begun = threading.Event(), []
    cloud.tokens.script(cloud.grant(delay=go))
    client = LlmClient(cloud.spec)

    async def call():
        begun.append(1)
        return (await ask(client)).content

    async with asyncio.timeout(60), client:
        elsewhere = asyncio.to_thread(trio.run, call), asyncio.to_thread(asyncio.run, call())
        calls = asyncio.gather(*elsewhere, *[call() for _ in range(20)])
        await until(lambda: len(begun) == 22 and cloud.tokens.requests, 30)
        go.set()  # Only a loop that is running gets here.
        assert await calls == ["Yes."] * 22
        await ask(client, providers=[cloud.spec])
    assert (len(cloud.tokens.requests), cloud.used()) == (1, [1] * 23)


async def test_a_cancelled_caller_leaves_the_token_for_the_others(cloud):
    go = threading.Event()
    cloud.tokens.script(cloud.grant(delay=go))
    async with LlmClient(cloud.spec) as client:
        first = asyncio.create_task(ask(client))
        await until(lambda: cloud.tokens.requests, 30)
        second = asyncio.create_task(ask(client))
        first.cancel()
        with pytest.raises(asyncio.CancelledError):
            await first
        go.set()
        await second
    assert (len(cloud.tokens.requests), cloud.used()) == (1, [1])


def test_a_loop_that_has_ended_does_not_spoil_the_token(cloud):
    go = threading.Event()
    cloud.tokens.script(cloud.grant(delay=go))
    client = LlmClient(cloud.spec)

    async def leave():
        task = asyncio.create_task(ask(client))
        await until(lambda: cloud.tokens.requests and not task.done(), 30)

    asyncio.run(leave())
    go.set()
    assert trio.run(ask, client).content == "Yes."
    assert cloud.used() == [1]


async def test_an_expired_token_is_never_sent(cloud, clock):
    cloud.tokens.script(cloud.grant(100))
    async with LlmClient(cloud.spec) as client:
        await ask(client)
        clock.ahead = 100
        await ask(client)
    first, second = cloud.used()
    assert first < second


async def test_a_token_is_renewed_early_and_serves_meanwhile(cloud, clock):
    go = threading.Event()
    cloud.tokens.script(cloud.grant(200))
    async with LlmClient(cloud.spec) as client:
        await ask(client)
        cloud.tokens.script(cloud.grant(delay=go))
        clock.ahead = 30
        await ask(client)
        go.set()
        await until(lambda: not renewing(), 30)
        await ask(client)
    first = cloud.used()[0]
    assert cloud.used() == [first, first, first + 1]


REFUSAL = json_reply({"error": "invalid_grant", "error_description": "echoed-secret"}, 400)


async def test_a_failed_renewal_leaves_a_good_token_in_use(cloud, clock):
    cloud.tokens.script(cloud.grant(200))
    async with LlmClient(cloud.spec, retries=0) as client:
        await ask(client)
        granted = len(cloud.tokens.requests)
        cloud.tokens.script(REFUSAL)
        clock.ahead = 30
        await ask(client)
        await until(lambda: not renewing(), 30)
        await ask(client)
    assert len(cloud.tokens.requests) > granted
    assert len(set(cloud.used())) == 1


async def test_a_refused_sign_in_is_a_typed_error_and_is_tried_again(cloud):
    # Azure's default chain does not say whether it found nothing or was refused.
    kind = {Aws: UnavailableError, Google: AuthenticationError}.get(type(cloud), ConfigurationError)
    cloud.tokens.script(REFUSAL)
    async with LlmClient(cloud.spec, retries=0) as client:
        with pytest.raises(kind) as caught:
            await ask(client)
        cloud.tokens.script(cloud.grant())
        assert (await ask(client)).content == "Yes."
    assert "echoed-secret" not in "".join(traceback.format_exception(caught.value))


async def test_a_token_that_cannot_be_renewed_falls_back(serve, env, tmp_path, clock, backup):
    cloud = Google(serve, env, tmp_path)
    cloud.tokens.script(cloud.grant(100), REFUSAL)
    async with LlmClient([cloud.spec, backup.provider]) as client:
        await ask(client)
        clock.ahead = 100
        response = await ask(client)
    assert (response.content, cloud.used()) == ("From the backup.", [1])
    assert "invalid_grant" in response.attempts[0].error.message


async def test_a_token_is_in_no_error_or_log(cloud, caplog):
    async with LlmClient(cloud.spec, retries=0) as client:
        await ask(client)
        caplog.set_level(logging.DEBUG)
        cloud.api.script(lambda request: cloud.wire.failure(403, f"Not {request.headers[cloud.header]}!"))
        with pytest.raises(AuthenticationError, match=r"\*\*\*!") as caught:
            await ask(client)
    assert "minted" not in repr([caught.value, caplog.text, client.preview("Hi"), client.health()])


@pytest.fixture
def no_source(cloud, monkeypatch):
    if isinstance(cloud, Azure):
        monkeypatch.setenv(cloud.source, "EnvironmentCredential")
    else:
        monkeypatch.delenv(cloud.source)


@pytest.mark.parametrize("options", [{}, {"hedge_after": 60}])
async def test_no_credentials_do_not_move_traffic_to_the_backup(cloud, no_source, backup, stream, options):
    async with LlmClient([cloud.spec, backup.provider]) as client:
        for _ in range(5):
            with pytest.raises(ConfigurationError, match=r"credentials: set [A-Z_]+") as caught:
                await ask(client, stream=stream, **options)
        assert caught.value.__context__ is None
        assert [row.ok for row in await client.check()] == [False, True]
    assert (cloud.api.requests, len(backup.requests)) == ([], 1)


async def test_a_search_that_outlasts_the_timeout_is_still_reported(backup, serve):
    go = threading.Event()

    def search():
        go.wait(30)

    slow = provider(
        "bedrock:m",
        region="us-east-1",
        base_url=serve().url,
        credentials=SimpleNamespace(get_credentials=search),
        defaults={"timeout": 0.05},
    )
    async with LlmClient([slow, backup.provider]) as client:
        assert (await ask(client)).content == "From the backup."
        go.set()
        await until(lambda: not renewing(), 30)
        go.clear()
        with pytest.raises(ConfigurationError, match="no credentials"):
            await ask(client)


async def test_a_missing_extra_is_named_even_for_a_backup(cloud, backup, monkeypatch):
    for name in ("botocore", "google.auth", "azure.identity"):
        monkeypatch.setitem(sys.modules, name, None)
    async with LlmClient([backup.provider, cloud.spec]) as client:
        with pytest.raises(ConfigurationError, match=r"llmclient\[(bedrock|vertex|azure)\]"):
            await ask(client)
        assert (await ask(client, providers=provider(cloud.spec, api_key="key-1"))).content == "Yes."
    assert backup.requests == []


async def test_the_machines_identity_goes_to_no_other_url(cloud, serve, env):
    env(
        AWS_BEARER_TOKEN_BEDROCK="house-1",
        AZURE_OPENAI_API_KEY="house-1",
        ANTHROPIC_FOUNDRY_API_KEY="house-1",
    )
    other = serve(cloud.wire.answer("Yes."))
    async with LlmClient(provider(cloud.spec, base_url=other.url)) as client:
        await ask(client)
    assert (
        other.requests[0].headers.keys().isdisjoint({"authorization", "api-key", "x-api-key", cloud.header})
    )
    assert cloud.tokens.requests == []


async def test_a_tenant_with_credentials_or_a_chain_never_gets_the_machines(cloud):
    name = cloud.spec.partition(":")[0]
    async with LlmClient(cloud.spec, allow_private_hosts=["127.0.0.1"]) as client:
        with pytest.raises(AuthenticationError, match="has no key"):
            await ask(client, tenant=Tenant("acme", credentials={}))
        await ask(client, tenant=Tenant("acme", credentials={name: "eyJ-own-7"}))
        await ask(client, tenant=Tenant("acme", providers=[cloud.spec]))
        assert cloud.tokens.requests == []
        await ask(client, tenant=Tenant("acme"))
    assert [request.headers.get("authorization") for request in cloud.api.requests[:2]] == [
        "Bearer eyJ-own-7",
        None,
    ]
    assert cloud.api.requests[2].headers[cloud.header].endswith("minted-token-1")
