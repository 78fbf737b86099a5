"""A budget is refused unless the client was told where to keep the spending."""

import sys

import pytest

from llmclient import (
    Assistant,
    Budget,
    BudgetExceededError,
    ChatMessage,
    ConfigurationError,
    Limits,
    LlmClient,
    MemoryState,
    SyncLlmClient,
    Tenant,
    ToolCall,
    tool,
)
from tests.support.formats import CHAT
from tests.support.lookups import look_up

BAKERY = Tenant("bakery", budget=Budget(tokens=5000, per="month"))
CHOICES = (
    r'bakery has a budget.*RedisState\(url\).*state=MemoryState\(\).*state = "memory".*LLMCLIENT_STATE=memory'
)


async def drain(events):
    return [event async for event in events]


CALLS = {
    "generate": lambda client, **options: client.generate("Hi", **options),
    "stream": lambda client, **options: drain(client.generate_stream("Hi", **options)),
    "bulk": lambda client, **options: drain(client.generate_many(["Hi", "Ho"], **options)),
    "embed": lambda client, **options: client.embed("Hi", **options),
    "check": lambda client, **options: client.check(**options),
    "reply": lambda client, **options: Assistant(client).reply("Hi", **options),
    "reply stream": lambda client, **options: drain(Assistant(client).reply_stream("Hi", **options)),
}
BLOCKING_CALLS = {
    "generate": lambda client, **options: client.generate("Hi", **options),
    "stream": lambda client, **options: list(client.generate_stream("Hi", **options)),
    "bulk": lambda client, **options: list(client.generate_many(iter(["Hi", "Ho"]), **options)),
    "embed": lambda client, **options: client.embed("Hi", **options),
    "check": lambda client, **options: client.check(**options),
}


def answer(request):
    return CHAT.answer("Hello")(request) if b"messages" in request.body else look_up(request)


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_that_spends_needs_a_state(serve, name):
    server = serve(answer)
    async with LlmClient(CHAT.provider(server)) as client:
        with pytest.raises(ConfigurationError, match=CHOICES):
            await CALLS[name](client, tenant=BAKERY)
    assert server.connections == 0
    async with LlmClient(CHAT.provider(server), state=MemoryState()) as client:
        await CALLS[name](client, tenant=BAKERY)
    assert len(server.requests) == (2 if name == "bulk" else 1)


@pytest.mark.parametrize("name", BLOCKING_CALLS)
def test_a_blocking_call_that_spends_needs_a_state(serve, name):
    server = serve(answer)
    with SyncLlmClient(CHAT.provider(server)) as client, pytest.raises(ConfigurationError, match=CHOICES):
        BLOCKING_CALLS[name](client, tenant=BAKERY)
    assert server.connections == 0
    with SyncLlmClient(CHAT.provider(server), state=MemoryState()) as client:
        BLOCKING_CALLS[name](client, tenant=BAKERY)
    assert len(server.requests) == (2 if name == "bulk" else 1)


@pytest.mark.parametrize("kind", [LlmClient, SyncLlmClient])
def test_a_default_tenant_is_checked_when_the_client_is_made(serve, kind):
    provider = CHAT.provider(serve(answer))
    with pytest.raises(ConfigurationError, match=CHOICES):
        kind(provider, defaults={"tenant": BAKERY})
    assert kind(provider, defaults={"tenant": BAKERY}, state=MemoryState()).health()[0].state == "healthy"


async def test_a_resumed_reply_is_refused_before_its_tool_runs(serve):
    baked = []

    def bake() -> None:
        """Bake a loaf."""
        baked.append("loaf")

    history = [ChatMessage("user", "One loaf."), ChatMessage("assistant", [ToolCall("c1", "bake", {})])]
    assistant = Assistant(LlmClient(CHAT.provider(serve(answer))), tools=[tool(bake, approval=True)])
    with pytest.raises(ConfigurationError, match=CHOICES):
        await assistant.reply(history, decisions={"c1": True}, tenant=BAKERY)
    assert baked == []


async def test_previews_health_and_limits_need_no_state(serve):
    async with LlmClient(CHAT.provider(serve(answer))) as client:
        assert client.preview("Hi", tenant=BAKERY)[0].error is None
        assert client.health(tenant=BAKERY)[0].state == "healthy"
        response = await client.generate("Hi", tenant=Tenant("bakery", limits=Limits(concurrency=1)))
    assert response.content == "Hello"


@pytest.mark.parametrize("source", ["file", "variables"])
async def test_a_configuration_can_choose_memory_without_the_redis_extra(
    serve, tmp_path, monkeypatch, source
):
    monkeypatch.setitem(sys.modules, "llmclient.state.redis", None)
    monkeypatch.setenv("VLLM_BASE_URL", serve(answer).url)

    def configured(state):
        if source == "file":
            (path := tmp_path / "llm.toml").write_text(
                'providers = ["vllm:a"]\n' + (state and f"state = {state!r}")
            )
            return LlmClient.from_config(path)
        monkeypatch.setenv("LLMCLIENT_PROVIDERS", "vllm:a")
        monkeypatch.setenv("LLMCLIENT_STATE", state)
        return LlmClient.from_env()

    options = {"max_tokens": 8, "tenant": Tenant("bakery", budget=Budget(tokens=60))}  # Enough for one call.
    with pytest.raises(ConfigurationError, match=CHOICES):
        await configured("").generate("Hi", **options)
    async with configured(" Memory") as client:
        assert (await client.generate("Hi", **options)).content == "Hello"
        with pytest.raises(BudgetExceededError):
            await client.generate("Hi", **options)
