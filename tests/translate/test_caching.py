"""Cache marks, and the bytes of a growing history."""

import pytest

from llmclient import Anthropic, ChatMessage, LlmClient, Media, Text, ToolCall, ToolResult, provider
from tests.support.calls import codes
from tests.support.formats import ANTHROPIC
from tests.support.scripted import PNG, Call, Think, preview, results, says, tide, turns, user, wind

MARK = {"cache_control": {"type": "ephemeral"}}
OPENROUTER = provider("openrouter:anthropic/claude-haiku-4.5")


def marked(text):
    return {"type": "text", "text": text, **MARK}


def test_cache_marks_the_preamble_and_the_end():
    body = preview(Anthropic, system="Be brief.", tools=[tide], cache=True).body
    assert (body["system"], body["cache_control"]) == ([marked("Be brief.")], MARK["cache_control"])
    tools = preview(Anthropic, tools=[tide, wind], cache=True).body["tools"]
    assert ["cache_control" in tool for tool in tools] == [False, True]
    assert preview(OPENROUTER, cache=True).body["cache_control"] == MARK["cache_control"]


def test_marks_go_only_where_they_are_needed(wire):
    assert "cache_control" not in str(preview(wire.adapter, system="Be brief.").body)
    body = preview(wire.adapter, [user(Text("Hi", cache=True))], cache=True).body
    assert ("cache_control" in str(body)) == (wire is ANTHROPIC)


@pytest.mark.parametrize("adapter", [Anthropic, OPENROUTER])
def test_a_mark_survives_the_merging_of_system_messages(adapter):
    preamble = [ChatMessage("system", text) for text in ("Rules.", Text("Manual.", cache=True), "Today.")]
    body = preview(adapter, [*preamble, user("Hi")]).body
    system = body.get("system") or turns(body)[0]["content"]
    assert system == [marked("Rules.\n\nManual."), {"type": "text", "text": "Today."}]


@pytest.mark.parametrize("adapter", [Anthropic, OPENROUTER])
def test_any_part_can_carry_a_mark(adapter):
    history = [
        user(Media.from_bytes(PNG, "image/png", cache=True)),
        ChatMessage("assistant", [Text("Looking.", cache=True), ToolCall("a", "tide", {})]),
        ChatMessage("tool", ToolResult("a", "06:10", cache=True)),
    ]
    assert [str(turn).count("cache_control") for turn in turns(preview(adapter, history).body)] == [1, 1, 1]


def test_anthropic_gets_the_last_four_marks():
    sent = preview(Anthropic, [user(*(Text(str(n), cache=True) for n in range(5)))], cache=True)
    assert ["cache_control" in block for block in turns(sent.body)[0]["content"]] == [False] * 2 + [True] * 3
    assert codes(sent) == ["cache_mark_dropped"] * 2


async def test_a_growing_history_keeps_its_leading_bytes(serve, wire):
    server = serve(
        *[says(wire, Think("Hm.", "sig"), Call("fn.tide:0"), Call("b")), wire.answer("At six.")] * 3
    )
    history = [ChatMessage("system", "Be brief."), user("Look:", Media.from_bytes(PNG, "image/png"))]
    async with LlmClient(wire.provider(server)) as client:
        for _ in range(6):
            response = await client.generate(history, tools=[tide, wind], cache=True, reasoning="low")
            late = [ChatMessage("system", "Now rhyme."), user("Again")]
            history += [response.message, *([results(response)] if response.tool_calls else late)]
    for earlier, later in zip(server.requests, server.requests[1:], strict=False):
        assert later.body.startswith(earlier.body.rpartition(b"]")[0])
