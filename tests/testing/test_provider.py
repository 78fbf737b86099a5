"""A fake in the real chain, and what it records."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import anyio
import pytest

from llmclient import (
    Assistant,
    Budget,
    BudgetExceededError,
    ChatMessage,
    LlmClient,
    Media,
    MemoryState,
    Price,
    RateLimitError,
    Tenant,
    Text,
    ToolCall,
    ToolResult,
    UnavailableError,
    UnsupportedError,
    Usage,
)
from llmclient.testing import FakeProvider
from tests.support.calls import ask

IMAGE = Media("image/png", b"\x89PNG\r\n\x1a\n")


def tide(port: str) -> str:
    """Say when the tide is high."""
    return f"Noon in {port}."


@pytest.mark.parametrize("model", ["fake-model", "gpt-oss", "claude-sonnet-5-6"])
async def test_a_request_shows_what_was_asked(stream, model):
    history = [
        ChatMessage("user", "One", name="ann"),
        ChatMessage("user", [Text("Two"), IMAGE, Media.from_url("https://example.com/a.pdf")]),
        ChatMessage(
            "assistant", [ToolCall("fn.tide:0", "tide", {"port": "Oban"}), ToolCall("c", "tide", {})]
        ),
        ChatMessage("tool", [ToolResult("fn.tide:0", [Text("Noon."), IMAGE]), ToolResult("c", "No.", True)]),
        ChatMessage("system", "Now rhyme."),
        ChatMessage("user", "Go"),
    ]
    options = {"max_tokens": 9, "temperature": 0, "top_p": 0.5, "stop": ["x"], "seed": 0, "cache": True}
    options |= {"reasoning": "off", "tool_choice": "tide", "parallel_tool_calls": False}
    extras = {"extra_body": {"fake": {"system": 1}}, "headers": {"fake": {"X-Trace": "t"}}}
    fake = FakeProvider(["[1]"], model=model)
    response = await ask(
        LlmClient(fake), history, stream, system="Rules.", tools=[tide], output=list[int], **options, **extras
    )
    [request] = fake.requests
    assert (request.messages, request.system, request.options) == (history, "Rules.", options)
    assert [(t.name, t.description, t.parameters["required"]) for t in request.tools] == [
        ("tide", "Say when the tide is high.", ["port"])
    ]
    assert request.output_schema == {"type": "array", "items": {"type": "integer"}}
    assert (request.stream, request.extra_body, request.headers["x-trace"]) == (stream, {"system": 1}, "t")
    assert response.notes == ()


async def test_a_plain_request_and_a_preview():
    fake = FakeProvider(["Yes."])
    client = LlmClient(fake)
    assert client.preview("Hi")[0].error is None
    await client.generate("Hi \ud83c")
    [request] = fake.requests
    assert (request.text, request.system, request.tools, request.options) == ("Hi \ufffd", "", (), {})
    assert (request.output_schema, request.api_key, request.tool_results) == (None, None, ())


async def test_it_opens_no_socket(monkeypatch, loop_engine, stream):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, None)
    async with LlmClient(FakeProvider(["Yes."]), engine=loop_engine) as client:
        assert (await ask(client, stream=stream)).content == "Yes."


async def test_retries_fallback_and_hedging(stream):
    flaky = FakeProvider([RateLimitError("Wait.", retry_after=0), "Second try."])
    assert (await ask(LlmClient(flaky), stream=stream)).content == "Second try."
    chain = [
        FakeProvider(UnavailableError, name="a"),
        FakeProvider(600, name="b"),
        FakeProvider("C.", name="c"),
    ]
    response = await ask(LlmClient(chain), stream=stream, hedge_after=0.01)
    assert {a.provider: a.outcome for a in response.attempts} == {"a": "failed", "b": "lost", "c": "answered"}


async def test_quirks_make_it_refuse_things():
    chain = [FakeProvider([], quirks={"tools": "no"}), FakeProvider(["Yes."])]
    response = await LlmClient(chain).generate("Hi", tools=[tide])
    assert type(response.attempts[0].error) is UnsupportedError


async def test_an_assistant_runs_tools():
    fake = FakeProvider([ToolCall("c1", "tide", {"port": "Oban"}), "At noon."])
    assert (await Assistant(LlmClient(fake), tools=[tide]).reply("When?")).content == "At noon."
    assert fake.requests[1].tool_results == (ToolResult("c1", "Noon in Oban."),)


async def test_a_tenants_key_and_system_text():
    fake = FakeProvider("Yes.", name="anthropic")
    tenant = Tenant("acme", credentials={"anthropic": "acme-key-0001"}, system="You are Acme's.")
    response = await LlmClient(fake).generate("Hi", system="Be brief.", tenant=tenant)
    [request] = fake.requests
    assert (request.api_key, request.system) == ("acme-key-0001", "You are Acme's.\n\nBe brief.")
    assert response.attempts[0].paid_by == "tenant"
    assert "Acme's" in repr(request) and "acme-key-0001" not in repr(request)


async def test_it_can_be_a_tenants_own_chain():
    tenant = Tenant("acme", providers=[FakeProvider("Own.")])
    assert (await LlmClient(FakeProvider([])).generate("Hi", tenant=tenant)).content == "Own."


@pytest.mark.parametrize(
    ("budget", "fake", "prices"),
    [
        (Budget(tokens=50_000), {}, {}),
        (Budget(usd=0.05), {}, {"fake": Price(1, 1)}),
        (Budget(usd=0.05), {"name": "anthropic", "model": "claude-sonnet-5-6"}, {}),
    ],
)
async def test_a_budget_is_spent(budget, fake, prices, stream):
    client = LlmClient(FakeProvider([["Yes.", Usage(50_000, 1)]], **fake), prices=prices, state=MemoryState())
    tenant = Tenant("acme", budget=budget)
    response = await ask(client, stream=stream, tenant=tenant)
    assert response.cost is None if budget.usd is None else response.cost > Decimal("0.05")
    with pytest.raises(BudgetExceededError):
        await ask(client, stream=stream, tenant=tenant)


def test_on_trio(stream):
    client = LlmClient([FakeProvider([[0.001, UnavailableError]]), FakeProvider([["Ye", 0.001, "s."]])])
    assert anyio.run(ask, client, "Hi", stream, backend="trio").content == "Yes."


def test_threads_each_get_an_entry_once(stream):
    fake = FakeProvider(str(n) for n in range(64))
    client = LlmClient(fake)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: asyncio.run(ask(client, str(n), stream)).content, range(64)))
    assert sorted(map(int, answers)) == sorted(int(r.text) for r in fake.requests) == list(range(64))
