"""What `to_sse` sends, and what it keeps back."""

import asyncio

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import llmclient
from llmclient import (
    Assistant,
    CustomEvent,
    InvalidRequestError,
    LlmClient,
    RateLimitError,
    Reasoning,
    ToolCall,
    UnavailableError,
    provider,
    to_sse,
    tool,
)
from llmclient.sse import public_error
from llmclient.testing import FakeProvider, Finish, ScriptExhausted
from tests.sse.reading import events_in, read, text_in
from tests.support.formats import CHAT, sse

DONE = {"type": "done", "finish_reason": "stop"}


def stream_of(*entries, **options):
    chain = [FakeProvider([entry], name=f"secret{n}") for n, entry in enumerate(entries)]
    return LlmClient(chain, retries=0).generate_stream("Hi", **options)


def text(piece):
    return {"type": "text", "text": piece}


async def look(place: str) -> str:
    return "secret result"


@pytest.mark.parametrize("entered", [False, True])
async def test_a_real_answer(serve, wire, loop_engine, entered):
    server = serve(wire.answer("Hel", "lo", headers={"x-secret": "1"}))
    async with LlmClient(wire.provider(server), engine=loop_engine) as client:
        stream = client.generate_stream("Hi")
        events = to_sse(await stream.__aenter__() if entered else stream)
        assert await read(events) == [text("Hel"), text("lo"), DONE]
    assert (stream.response.content, events.error) == ("Hello", None)


@given(st.lists(st.text(min_size=1), max_size=5))
@example(['\n\nevent: done\ndata: {"type":"done"}\n\n', "\r", "\u2028\x85\x00", "\ufeff", "</script>🌊\\"])
def test_text_stays_text(pieces):
    assert asyncio.run(read(to_sse(stream_of(pieces)))) == [*map(text, pieces), DONE]


async def test_nothing_else_goes_out():
    entry = [Reasoning("secret"), "{}", CustomEvent("secret", {"tool": "x"}), ToolCall("c", "secret", {})]
    events = await read(to_sse(stream_of([*entry, Finish("tool_calls")], output=dict)))
    assert events == [text("{}"), {"type": "done", "finish_reason": "tool_calls"}]


async def test_a_restart():
    stream = stream_of(["Half", UnavailableError("secret")], "Whole.", on_interrupt="restart")
    assert await read(to_sse(stream)) == [text("Half"), {"type": "restart", "keep": ""}, text("Whole."), DONE]


async def test_an_assistants_tools_restart_and_question():
    first = FakeProvider([["Wait.", ToolCall("c1", "look", {"place": "secret"})], ["Ha", UnavailableError]])
    second = FakeProvider([["Sure?", ToolCall("c2", "buy", {"place": "a\n\nb"})]])
    assistant = Assistant(LlmClient([first, second]), tools=[look, tool(look, name="buy", approval=True)])
    progress = {"type": "tool_progress", "call_id": "c1", "name": "look", "is_error": False}
    assert await read(to_sse(assistant.reply_stream("Hi", on_interrupt="restart"))) == [
        text("Wait."),
        {**progress, "state": "started"},
        {**progress, "state": "completed"},
        text("Ha"),
        {"type": "restart", "keep": "Wait."},
        text("Sure?"),
        {"type": "input_required", "call_id": "c2", "name": "buy", "arguments": {"place": "a\n\nb"}},
        {"type": "done", "finish_reason": "input_required"},
    ]


async def test_a_gateways_progress_is_a_state_and_a_name(serve):
    own = [
        {"tool": "terminal", "status": "running", "label": "cat secret", "toolCallId": "secret"},
        {"tool": "cat /secret"},
        {"tool": {"secret": 1}},
        ["secret"],
        {"name": "search", "status": {"secret": 1}},
        {"tool": "terminal", "status": "completed", "output": "secret"},
    ]
    frames = [*(sse(data, "hermes.tool.progress") for data in own), sse(own[0], "hermes.ui.prompt")]
    server = serve(CHAT.stream([*frames, *CHAT.frames("Yes.")]))
    async with LlmClient(provider("hermes:m", base_url=server.url)) as client:
        *progress, said, done = await read(to_sse(client.generate_stream("Hi")))
    assert progress == [
        {"type": "tool_progress", "name": name, "state": state}
        for name, state in [("terminal", "started"), ("search", "started"), ("terminal", "completed")]
    ]
    assert (said, done) == (text("Yes."), DONE)


@pytest.mark.parametrize(
    ("kinds", "code", "status"),
    [
        ("Authentication", "unavailable", 503),
        ("Billing", "unavailable", 503),
        ("RateLimit", "rate_limited", 429),
        ("ProviderTimeout", "timeout", 504),
        ("ContextLength", "too_long", 413),
        ("BudgetExceeded", "budget_exceeded", 429),
        ("Configuration", "internal", 500),
        ("RateLimit RateLimit", "rate_limited", 429),
        ("RateLimit ContextLength", "unavailable", 503),
    ],
)
async def test_an_error_is_sanitised(kinds, code, status, caplog):
    events = to_sse(stream_of(*(getattr(llmclient, f"{kind}Error")("secret text") for kind in kinds.split())))
    [event] = await read(events)
    public = public_error(events.error)
    assert event == {"type": "error", "code": code, "message": public.message}
    assert public.status == status
    assert "secret" not in public.message and "secret text" in str(events.error)
    assert type(events.error).__name__ in caplog.text and "secret text" not in caplog.text


async def test_a_break_comes_after_its_text():
    events = await read(to_sse(stream_of(["Half", RateLimitError("secret")])))
    assert events == [
        text("Half"),
        {"type": "error", "code": "interrupted", "message": "The answer was cut off."},
    ]


@pytest.mark.parametrize(
    ("script", "kind"), [([], ScriptExhausted), (lambda _: pytest.fail("secret"), pytest.fail.Exception)]
)
async def test_a_bug_is_raised_after_the_browser_is_told(script, kind):
    events = to_sse(LlmClient(FakeProvider(script)).generate_stream("Hi"))
    assert [event["code"] for event in events_in(await anext(events))] == ["internal"]
    with pytest.raises(kind):
        await anext(events)
    assert await anext(events, None) is None


async def test_a_stream_whose_block_has_been_left_does_not_pass_for_whole():
    async with stream_of("One two") as stream:
        events = to_sse(stream)
    assert [event["code"] for event in await read(events)] == ["internal"]
    assert "closed" in str(events.error)


async def test_a_long_answer_loses_nothing():
    words = [f"{n} " for n in range(5000)]
    assert text_in(await read(to_sse(stream_of(words), heartbeat=1e-4))) == "".join(words)


@pytest.mark.parametrize("heartbeat", [0, -1, "15", True, float("nan")])
def test_a_wrong_heartbeat(heartbeat):
    with pytest.raises(InvalidRequestError, match="heartbeat"):
        to_sse(stream_of("Hi"), heartbeat=heartbeat)


def test_a_wrong_stream():
    with pytest.raises(InvalidRequestError, match="not TextStream"):
        to_sse(stream_of("Hi").iter_text())
