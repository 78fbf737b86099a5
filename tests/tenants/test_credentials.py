"""Whose key a request carries."""

import asyncio
import logging
import traceback

import pytest

from llmclient import (
    AllProvidersFailedError,
    AuthenticationError,
    ConfigurationError,
    InvalidRequestError,
    LlmClient,
    Tenant,
    UnavailableError,
    provider,
)
from tests.support.calls import ask
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA
from tests.support.threaded import make_client


def everything(request):
    return f"{request.path} {request.headers} {request.body}"


def bearers(server):
    return [request.headers.get("authorization") for request in server.requests]


@pytest.mark.parametrize(
    "id", ["", "a" * 257, "acme\n", "a\0", "\x1b[2J", "a\x85", "a\u2028", "\ud800", "a\r\nx: y", 7, None]
)
def test_a_bad_id_is_refused(id):
    with pytest.raises(ConfigurationError, match="1 to 256"):
        Tenant(id)


@pytest.mark.parametrize(
    "fields",
    [{"credentials": "key"}, {"credentials": {"a": None}}, {"system": 1}, {"limits": 4}, {"budget": 20}],
)
def test_a_bad_field_is_refused(fields):
    with pytest.raises(ConfigurationError, match="must be"):
        Tenant("acme", **fields)


async def test_an_id_is_not_a_tenant(serve):
    with pytest.raises(InvalidRequestError, match="a Tenant"):
        await ask(LlmClient(CHAT.provider(serve())), tenant="acme")


def test_a_tenant_shows_no_key_and_keeps_its_own_copy():
    keys = {"a": "tenant-key-1"}
    acme = Tenant("A-z_9" + "x" * 59, credentials=keys)
    keys["a"] = "changed"
    assert acme.credentials == {"a": "tenant-key-1"}
    assert "tenant-key-1" not in f"{acme} {acme!r} {list(acme.__rich_repr__())}"


async def test_a_tenants_key_lasts_for_its_call_alone(serve, wire, stream):
    server = serve(wire.answer("Yes."))
    async with LlmClient(wire.provider(server, name="a", api_key="house-1")) as client:
        tenants = [Tenant("acme", credentials={"a": "tenant-a"}), None, Tenant("guest")]
        attempts = [(await ask(client, stream=stream, tenant=tenant)).attempts[0] for tenant in tenants]
    seen = [("tenant-a" in text, "house-1" in text) for text in map(everything, server.requests)]
    assert seen == [(True, False), (False, True), (False, True)]
    bills = [(attempt.tenant, attempt.paid_by) for attempt in attempts]
    assert bills == [("acme", "tenant"), (None, "operator"), ("guest", "operator")]


async def test_interleaved_calls_keep_their_keys_through_retries_and_fallbacks(serve, engine):
    asked = set()

    def second_time(request):
        is_new = request.body not in asked
        asked.add(request.body)
        return ANTHROPIC.failure(503) if is_new else ANTHROPIC.answer("Yes.")(request)

    first, second = serve(CHAT.failure(500)), serve(second_time)
    chain = [CHAT.provider(first, name="a"), ANTHROPIC.provider(second, name="b")]
    tenants = [Tenant(id, {"a": f"a-{id}", "b": f"b-{id}"}, f"Be {id}.") for id in ("acme", "bolt")]
    async with make_client(chain, engine=engine, breaker=None) as client:
        calls = [ask(client, f"{who.id} {n}", n % 2, tenant=who) for n in range(50) for who in tenants]
        await asyncio.gather(*calls)
    assert len(first.requests) == len(second.requests) == 200
    for request in first.requests:
        system, user = (message["content"] for message in request.json["messages"])
        assert (request.headers["authorization"], system) == (f"Bearer a-{user[:4]}", f"Be {user[:4]}.")
    for request in second.requests:
        id = request.headers["x-api-key"].removeprefix("b-")
        assert request.body.count(id.encode()) == 2


@pytest.mark.parametrize("credentials", [{}, {"other": "key"}, {"openai": ""}, {"openai": " \n"}])
async def test_a_mapping_never_falls_back_to_the_environment(serve, monkeypatch, credentials):
    server = serve(CHAT.answer("Yes."))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "house-1")
    with pytest.raises(AuthenticationError, match="acme has no key") as caught:
        await ask(LlmClient("openai:m"), tenant=Tenant("acme", credentials))
    assert [(attempt.outcome, attempt.tenant) for attempt in caught.value.attempts] == [("skipped", "acme")]
    assert server.connections == 0


async def test_the_operator_needs_no_key_for_a_tenant_that_has_one(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", (server := serve(CHAT.answer("Yes."))).url)
    async with LlmClient("openai:m") as client:
        await ask(client, tenant=Tenant("acme", {"openai": "\ufefftenant-a\r\n"}))
        with pytest.raises(ConfigurationError, match="OPENAI_API_KEY"):
            await ask(client, tenant=Tenant("guest"))
    assert bearers(server) == ["Bearer tenant-a"]


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("", {"api_key": "house-1"}),
        ("", {"api_key": lambda: "house-1"}),
        ("", {"headers": {"Authorization": "Bearer house-1"}}),
        ("", {"headers": {"x-gateway-token": "house-1"}}),
        ("?token=house-1", {}),
    ],
)
async def test_a_server_that_the_operator_gave_any_key_is_passed_over(serve, query, options):
    keyed, free = serve(CHAT.answer("No.")), serve(OLLAMA.answer("Yes."))
    chain = [provider("vllm:m", base_url=keyed.url + query, **options), OLLAMA.provider(free, api_key=None)]
    async with LlmClient(chain) as client:
        response = await ask(client, tenant=Tenant("acme", credentials={}))
    assert [attempt.outcome for attempt in response.attempts] == ["skipped", "answered"]
    assert (response.attempts[1].paid_by, keyed.connections, bearers(free)) == ("operator", 0, [None])


async def test_a_key_in_the_operators_url_is_never_used_for_a_tenant(serve):
    server = serve(GEMINI.answer("Yes."))
    client = LlmClient(provider("gemini:m", base_url=f"{server.url}?key=house-1"))
    with pytest.raises(AuthenticationError, match="URL holds a key"):
        await ask(client, tenant=Tenant("acme", {"gemini": "tenant-a"}))
    assert server.connections == 0


async def test_headers_that_name_the_operators_account_stay_behind(serve, wire):
    server = serve(wire.answer("Yes."))
    names = ["authorization", "x-api-key", "api-key", "x-goog-api-key", "OpenAI-Organization"]
    headers = {**dict.fromkeys(names, "house-1"), "x-gateway-token": "pass"}
    defaults = {"headers": {"a": {"openai-project": "house-1", "x-goog-user-project": "house-1"}}}
    async with LlmClient(wire.provider(server, name="a", headers=headers), defaults=defaults) as client:
        for options in ({}, {"headers": {"a": headers}}):
            await ask(client, tenant=Tenant("acme", {"a": "tenant-a"}), **options)
    assert ["house-1" in everything(request) for request in server.requests] == [False, False]
    assert [request.headers["x-gateway-token"] for request in server.requests] == ["pass", "pass"]


async def test_a_key_function_is_asked_for_each_request(serve):
    server, numbers = serve(CHAT.failure(503, headers={"retry-after": "0"}), CHAT.answer("Yes.")), iter("123")

    async def fetch():
        return f"key-{next(numbers)}"

    async with LlmClient(CHAT.provider(server, name="a")) as client:
        await ask(client, tenant=Tenant("acme", {"a": fetch}))
        await ask(client, tenant=Tenant("acme", {"a": lambda: f"key-{next(numbers)}"}))
    assert bearers(server) == ["Bearer key-1", "Bearer key-2", "Bearer key-3"]


def raising(error):
    def look_up():
        raise error

    return look_up


@pytest.mark.parametrize(
    "key",
    [
        raising(KeyError("vault-secret")),
        raising(UnavailableError("vault-secret")),
        lambda: None,
        lambda: "",
        lambda: "vault-secret\r\nx: y",
        "vault-secret\r\nx: y",
    ],
)
async def test_a_failed_lookup_is_that_attempts_error(serve, key):
    first, second = serve(CHAT.answer("No.")), serve(CHAT.answer("Yes."))
    async with LlmClient([CHAT.provider(first, name="a"), CHAT.provider(second, name="b")]) as client:
        response = await ask(client, tenant=Tenant("acme", {"a": key, "b": "tenant-b"}))
    error = response.attempts[0].error
    assert (type(error), error.code, first.connections) == (AuthenticationError, "key_lookup", 0)
    assert "vault-secret" not in "".join(traceback.format_exception(error))
    assert bearers(second) == ["Bearer tenant-b"]


async def test_an_echoed_key_is_masked(serve, caplog):
    caplog.set_level(logging.DEBUG, "llmclient")
    server = serve(lambda request: CHAT.failure(401, f"Bad key {request.headers['authorization']}"))
    async with LlmClient([CHAT.provider(server, name=name) for name in "ab"]) as client:
        with pytest.raises(AllProvidersFailedError, match="Bad key") as caught:
            await ask(client, tenant=Tenant("acme", {"a": "secret-key-a", "b": lambda: "secret-key-b"}))
    assert "secret-key" not in f"{caught.value} {caught.value.attempts} {caplog.text}"


async def test_a_cookie_does_not_cross_tenants(serve, engine):
    server = serve(CHAT.answer("Yes.", headers={"set-cookie": "who=acme"}))
    async with make_client(CHAT.provider(server), engine=engine) as client:
        for id in ("acme", "bolt"):
            await ask(client, tenant=Tenant(id))
    assert (server.connections, server.requests[1].headers.get("cookie")) == (1, None)


async def test_a_calls_tenant_wins_over_the_default_one(serve):
    server, defaults = serve(CHAT.answer("Yes.")), {"tenant": Tenant("acme", {"a": "acme"})}
    async with LlmClient(CHAT.provider(server, name="a"), defaults=defaults) as client:
        await ask(client, tenant=Tenant("bolt", {"a": "bolt"}))
        await ask(client)
    assert bearers(server) == ["Bearer bolt", "Bearer acme"]
