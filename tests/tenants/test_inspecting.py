"""A tenant's `system`, and `preview`, `check` and `health` with a tenant."""

import pytest

from llmclient import (
    AuthenticationError,
    Budget,
    BudgetExceededError,
    ChatMessage,
    LlmClient,
    MemoryState,
    Tenant,
    provider,
)
from tests.support.calls import ask, codes
from tests.support.formats import CHAT

ACME = Tenant("acme", {"a": "tenant-key-1"}, system="Be Acme.")
USER = ChatMessage("user", "Hi")


@pytest.mark.parametrize(
    ("prompt", "options", "preamble"),
    [
        ("Hi", {}, "Be Acme.\\n\\nDefault."),
        ("Hi", {"system": "Given."}, "Be Acme.\\n\\nGiven."),
        ("Hi", {"system": ""}, '"Be Acme."'),
        ([ChatMessage("system", "Leading."), USER], {"system": "Given."}, "Be Acme.\\n\\nLeading."),
        ([ChatMessage("system", "Alone.")], {}, "Be Acme.\\n\\nDefault."),
    ],
)
async def test_system_goes_before_the_preamble(serve, wire, prompt, options, preamble):
    server = serve(wire.answer("Yes."))
    async with LlmClient(wire.provider(server, name="a"), defaults={"system": "Default."}) as client:
        await ask(client, prompt, tenant=ACME, **options)
        await ask(client, prompt, **options)
    mine, after = (request.body.decode() for request in server.requests)
    assert (mine.count(preamble), mine.count("Acme"), after.count("Acme")) == (1, 1, 0)


def test_a_blank_system_adds_nothing():
    client = LlmClient("ollama:m")
    assert client.preview("Hi", tenant=Tenant("acme", system=" \n")) == client.preview("Hi")


async def test_preview_shows_what_is_then_sent_and_asks_for_no_key(serve):
    server, asked = serve(CHAT.answer("Yes.")), []
    acme = Tenant("acme", {"a": lambda: asked.append(1) or "key"}, "Be Acme.", budget=Budget(tokens=10**6))
    async with LlmClient([CHAT.provider(server, name=name) for name in "ab"], state=MemoryState()) as client:
        sent, skipped = client.preview("Hi", tenant=acme)
        assert (asked, sent.headers["authorization"], codes(sent)) == ([], "***", ["max_tokens_set"])
        assert (type(skipped.error), skipped.body, skipped.headers) == (AuthenticationError, {}, {})
        await ask(client, tenant=acme)
    assert server.requests[0].json == sent.body


def test_preview_follows_a_tenants_own_chain():
    own = provider("vllm:own", base_url="https://llm.example.com/v1")
    [sent] = LlmClient("anthropic:m").preview("Hi", tenant=Tenant("acme", providers=[own]))
    assert sent.url == "https://llm.example.com/v1/chat/completions"
    assert "authorization" not in sent.headers


async def test_check_tries_the_tenants_keys(serve):
    server = serve(CHAT.answer("OK"))
    async with LlmClient([CHAT.provider(server, name=name) for name in "ab"]) as client:
        rows = await client.check(tenant=ACME)
    assert [(row.ok, row.error and row.error.code) for row in rows] == [
        (True, None),
        (False, "no_credentials"),
    ]
    assert [request.headers["authorization"] for request in server.requests] == ["Bearer tenant-key-1"]


async def test_check_is_guarded_and_keeps_to_the_budget(serve):
    server = serve(CHAT.answer("OK"))
    async with LlmClient(CHAT.provider(server), state=MemoryState()) as client:
        [own] = await client.check(tenant=Tenant("acme", providers=CHAT.provider(server)))
        [broke] = await client.check(tenant=Tenant("acme", budget=Budget(tokens=0)))
    assert (own.error.code, type(broke.error), server.connections) == (
        "private_address",
        BudgetExceededError,
        0,
    )


async def test_health_leaves_out_the_operators_key_for_a_tenant_that_cannot_use_it(serve):
    async with LlmClient(CHAT.provider(serve(CHAT.failure(401)), name="a")) as client:
        for _ in range(3):
            with pytest.raises(AuthenticationError):
                await ask(client)
        views = [None, Tenant("guest"), ACME, Tenant("keyless", {})]
        states = [client.health(tenant=tenant)[0].state for tenant in views]
    assert states == ["resting", "resting", "healthy", "healthy"]
