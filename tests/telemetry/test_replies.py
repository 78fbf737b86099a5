"""One reply is one trace."""

import asyncio
import gc

import pytest
from opentelemetry import trace
from opentelemetry.trace import StatusCode

from llmclient import Assistant, SyncAssistant, SyncLlmClient, Tenant, ToolCall, UnavailableError, Usage, tool
from llmclient.testing import FakeProvider
from tests.assistant.scripts import reply_to
from tests.support.calls import until

CALL = ToolCall("c1", "look", {"place": "secret place"})
MODEL = ("chat fake-model", [("attempt fake-model", [])])
TREE = [("invoke_agent", [("step", [MODEL, ("execute_tool look", [("query", [])])]), ("step", [MODEL])])]


def tree(spans, parent=None):
    own = [span for span in spans if (span.parent and span.parent.span_id) == parent]
    return [
        (span.name, tree(spans, span.context.span_id)) for span in sorted(own, key=lambda s: s.start_time)
    ]


def named(recorder, name):
    return [span for span in recorder.spans if span.name == name]


@pytest.fixture
def look(recorder):
    def look(place: str) -> str:
        with recorder.tracers.get_tracer("app").start_as_current_span("query"):
            return "secret result"

    return look


@pytest.mark.parametrize("is_async", [False, True])
async def test_steps_and_tools_are_under_the_reply(recorder, look, stream, is_async):
    async def awaited(place: str) -> str:
        return look(place)

    client = recorder.client(FakeProvider([[CALL, Usage(10, 2)], ["Yes.", Usage(20, 3)]]))
    assistant = Assistant(client, tools=[tool(awaited if is_async else look, name="look")])
    await reply_to(assistant, "secret prompt", stream, tenant=Tenant("acme"))
    assert tree(recorder.spans) == TREE
    assert dict(named(recorder, "invoke_agent")[0].attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "llmclient.tenant": "acme",
        "llmclient.finish_reason": "stop",
        "llmclient.usage.input_tokens": 30,
        "llmclient.usage.output_tokens": 5,
    }
    assert [span.attributes["llmclient.step"] for span in named(recorder, "step")] == [1, 2]
    assert named(recorder, "execute_tool look")[0].attributes["gen_ai.tool.call.id"] == "c1"
    assert not [span for span in recorder.spans if "secret" in span.to_json()]


def test_a_blocking_reply_is_under_the_callers_span_and_leaves_it_current(recorder, look):
    with recorder.client(FakeProvider([CALL, "Yes."]), kind=SyncLlmClient) as client:
        assistant = SyncAssistant(client, tools=[look])
        with recorder.tracers.get_tracer("app").start_as_current_span("request") as request:
            for _ in assistant.reply_stream("Hi"):
                assert trace.get_current_span() is request
    assert tree(recorder.spans) == [("request", TREE)]


async def test_content_is_recorded_on_request(recorder, look):
    await Assistant(recorder.client(FakeProvider([CALL, "Yes."]), True), tools=[look]).reply("Hi")
    known = named(recorder, "execute_tool look")[0].attributes
    assert known["gen_ai.tool.call.arguments"] == '{"place":"secret place"}'
    assert known["gen_ai.tool.call.result"] == "secret result"


async def test_failures_are_marked_without_their_text(recorder):
    def look(place: str) -> str:
        raise KeyError(place)

    with pytest.raises(UnavailableError):
        await Assistant(recorder.client(FakeProvider([CALL, UnavailableError])), tools=[look]).reply("Hi")
    failed = [span for span in recorder.spans if span.status.status_code is StatusCode.ERROR]
    assert {span.name: span.attributes["error.type"] for span in failed if "fake" not in span.name} == {
        "execute_tool look": "KeyError",
        "step": "UnavailableError",
        "invoke_agent": "UnavailableError",
    }
    assert not [span for span in recorder.spans if "secret" in span.to_json()]


async def test_a_stream_that_is_left_ends_its_spans(recorder):
    async def look(place: str) -> None:
        await asyncio.Event().wait()

    async with Assistant(recorder.client(FakeProvider([CALL])), tools=[look]).reply_stream("Hi") as stream:
        while (await anext(stream)).type != "tool_progress":
            pass
    await until(lambda: len(recorder.spans) == 5)
    cancelled = {
        span.name for span in recorder.spans if span.attributes.get("llmclient.outcome") == "cancelled"
    }
    assert cancelled == {"invoke_agent", "step", "execute_tool look"}


async def test_a_stream_that_is_dropped_ends_its_spans(recorder):
    await anext(Assistant(recorder.client(FakeProvider([["Half ", 60]]))).reply_stream("Hi"))
    gc.collect()
    await until(lambda: tree(recorder.spans) == [("invoke_agent", [("step", [MODEL])])])


async def test_a_summarisers_call_is_in_the_trace(recorder, look):
    small = recorder.client(FakeProvider("Little.", model="small"))

    async def summarize(messages):
        return (await small.generate("Sum up.")).content

    client = recorder.client(FakeProvider([CALL, CALL, "Yes."]))
    await Assistant(client, tools=[look], max_context_tokens=60, summarize=summarize).reply("Hi")
    [(_, steps)] = tree(recorder.spans)
    assert [name for name, _ in steps[-1][1]] == ["chat small", "chat fake-model"]
