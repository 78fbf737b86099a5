"""Spans and metrics, read from the real SDK's in-memory exporters."""

import asyncio
import json
import subprocess
import sys
import textwrap

import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import StatusCode

from llmclient import (
    ChatMessage,
    ConfigurationError,
    LlmClient,
    Media,
    Reasoning,
    Tenant,
    ToolCall,
    ToolResult,
    UnavailableError,
    provider,
)
from tests.support.answering import answer
from tests.support.calls import ask, until
from tests.support.formats import ANTHROPIC, CHAT


async def test_a_call_has_a_span_with_a_child_for_each_attempt(serve, recorder, stream):
    down, up = (
        serve(CHAT.failure(503, "Echo of secret prompt, test-key-0001")),
        serve(ANTHROPIC.answer("Secret answer")),
    )
    chain = [CHAT.provider(down, name="a"), provider("anthropic:claude-x", base_url=up.url)]
    async with recorder.client(chain) as client:
        with recorder.tracers.get_tracer("app").start_as_current_span("request"):
            await ask(client, "secret prompt", stream, system="secret", max_tokens=50, tenant=Tenant("acme"))
    failed, answered, call, request = recorder.spans
    assert (call.name, call.parent.span_id) == ("chat claude-x", request.context.span_id)
    assert failed.parent.span_id == answered.parent.span_id == call.context.span_id
    assert call.start_time <= failed.end_time <= answered.end_time <= call.end_time
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": "claude-x",
        "gen_ai.request.max_tokens": 50,
        "gen_ai.response.model": "served-model",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 11,
        "gen_ai.usage.output_tokens": 7,
        "server.port": up.port,
        "llmclient.tenant": "acme",
    }.items() <= dict(call.attributes).items()
    assert (failed.status.status_code, call.status.status_code) == (StatusCode.ERROR, StatusCode.UNSET)
    assert (failed.attributes["error.type"], failed.attributes["http.response.status_code"]) == (
        "UnavailableError",
        503,
    )
    everything = "".join(span.to_json() for span in recorder.spans).lower()
    assert "secret" not in everything and "test-key" not in everything
    ours = {name for span in recorder.spans for name in span.attributes if name.startswith("gen_ai.")}
    assert ours <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}

    tokens = recorder.points("gen_ai.client.token.usage")
    assert {point.attributes["gen_ai.token.type"]: point.sum for point in tokens} == {
        "input": 11,
        "output": 7,
    }
    durations = recorder.points("gen_ai.client.operation.duration")
    assert {point.attributes.get("error.type") for point in durations} == {"UnavailableError", None}
    assert len(recorder.points("gen_ai.client.operation.time_to_first_chunk")) == stream


@pytest.mark.parametrize("by", ["argument", "variable"])
async def test_content_is_recorded_by_opt_in(serve, recorder, monkeypatch, by):
    if by == "variable":
        monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    history = [
        ChatMessage("user", ["Tide?", Media.from_bytes(b"pixels", "image/png")]),
        ChatMessage("assistant", [Reasoning("Look it up."), ToolCall("k1", "tide", {"port": "Oban"})]),
        ChatMessage("tool", [ToolResult("k1", "High")]),
    ]
    async with recorder.client(
        CHAT.provider(serve(CHAT.answer("High."))), by == "argument" or None
    ) as client:
        await client.generate(history, system="Be brief.")
    recorded = recorder.spans[-1].attributes
    assert json.loads(recorded["gen_ai.system_instructions"]) == [{"type": "text", "content": "Be brief."}]
    kinds = [part["type"] for turn in json.loads(recorded["gen_ai.input.messages"]) for part in turn["parts"]]
    assert kinds == ["text", "media", "reasoning", "tool_call", "tool_call_response"]
    assert json.loads(recorded["gen_ai.output.messages"])[0]["parts"][0]["content"] == "High."


async def test_a_failed_call_is_an_error_span(serve, recorder):
    async with recorder.client(CHAT.provider(serve(CHAT.failure(503)))) as client:
        with pytest.raises(UnavailableError):
            await client.generate("Hi")
    call = recorder.spans[-1]
    assert (call.status.status_code, call.attributes["error.type"]) == (StatusCode.ERROR, "UnavailableError")


@pytest.mark.parametrize("how", ["leave", "drop", "cancel"])
async def test_a_call_that_is_given_up_still_ends_its_span(serve, recorder, how):
    server = serve(CHAT.stream([CHAT.delta("The kettle ")], end="hang"))
    async with recorder.client(CHAT.provider(server)) as client:
        if how == "cancel":
            task = asyncio.ensure_future(client.generate("Hi"))
            await until(lambda: server.requests)
            task.cancel()
        else:
            events = client.generate_stream("Hi")
            await anext(events)
            if how == "leave":
                await events.aclose()
            del events
        await until(lambda: len(recorder.spans) == 2)
    assert [span.attributes["llmclient.outcome"] for span in recorder.spans] == ["cancelled", "cancelled"]


async def test_embeddings_have_their_own_operation(serve, recorder):
    async with recorder.client(CHAT.provider(serve(answer))) as client:
        await client.embed(["a"])
    assert recorder.spans[-1].name == "embeddings test-model"


def test_a_wrong_value_is_refused():
    with pytest.raises(ConfigurationError, match="telemetry"):
        LlmClient("ollama:m", telemetry="on")


def test_it_starts_with_the_sdk_and_imports_nothing_before(serve):
    script = f"""
        import asyncio, sys
        from llmclient import LlmClient, OpenAIChat
        chain = OpenAIChat("m", base_url={serve(CHAT.answer("Hi")).url!r})
        client, silent = LlmClient(chain), LlmClient(chain, telemetry=False)
        asyncio.run(client.generate("Hi"))
        assert not [name for name in sys.modules if name.startswith("opentelemetry")]

        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        trace.set_tracer_provider(tracers := TracerProvider())
        tracers.add_span_processor(export.SimpleSpanProcessor(spans := InMemorySpanExporter()))
        asyncio.run(client.generate("Hi"))
        asyncio.run(silent.generate("Hi"))
        print([span.name for span in spans.get_finished_spans()])
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert result.stdout.strip() == "['attempt m', 'chat m']", result.stderr
