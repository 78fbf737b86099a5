"""Choosing tools, and sending back what they returned."""

import base64
import datetime
import json

import pytest
from pydantic import BaseModel

from llmclient import (
    Anthropic,
    ChatMessage,
    Gemini,
    InvalidRequestError,
    LlmClient,
    Media,
    Ollama,
    OpenAIChat,
    OpenAIResponses,
    ToolCall,
    ToolResult,
)
from tests.support.calls import ask, codes
from tests.support.checkers import problems
from tests.support.scripted import PNG, Call, preview, results, says, tide, turns, user, wind

IMAGE = Media.from_bytes(PNG, "image/png")


def returning(adapter, content, is_error=False):
    call = ChatMessage("assistant", ToolCall("a", "tide", {}))
    sent = preview(adapter, [user("Hi"), call, ChatMessage("tool", ToolResult("a", content, is_error))])
    assert problems(adapter.format, sent.body) == []
    return sent


async def test_a_round_trip_with_parallel_calls(serve, wire, stream):
    server = serve(says(wire, Call("a"), Call("b", "wind", {"port": "Wick"})), wire.answer("At six."))
    async with LlmClient(wire.provider(server), defaults={"tools": [tide, wind]}) as client:
        first = await ask(client, stream=stream)
        second = await ask(client, [user("Hi"), first.message, results(first)], stream)
    assert first.finish_reason == "tool_calls"
    assert first.tool_calls == (
        ToolCall("a", "tide", {"port": "Oban"}),
        ToolCall("b", "wind", {"port": "Wick"}),
    )
    assert second.content == "At six."
    assert problems(wire.adapter.format, server.requests[1].json) == []


@pytest.mark.parametrize(
    ("choice", "anthropic", "chat", "responses", "gemini"),
    [
        ("auto", {"type": "auto"}, "auto", "auto", {"mode": "AUTO"}),
        ("none", {"type": "none"}, "none", "none", {"mode": "NONE"}),
        ("required", {"type": "any"}, "required", "required", {"mode": "ANY"}),
        *(
            (
                choice,
                {"type": "tool", "name": "wind"},
                {"type": "function", "function": {"name": "wind"}},
                {"type": "function", "name": "wind"},
                {"mode": "ANY", "allowedFunctionNames": ["wind"]},
            )
            for choice in ("wind", {"type": "function", "function": {"name": "wind"}})
        ),
    ],
)
def test_tool_choice(choice, anthropic, chat, responses, gemini):
    def sent(adapter):
        return preview(adapter, tools=[tide, wind], tool_choice=choice).body

    assert [sent(a)["tool_choice"] for a in (Anthropic, OpenAIChat, OpenAIResponses)] == [
        anthropic,
        chat,
        responses,
    ]
    assert sent(Gemini)["toolConfig"] == {"functionCallingConfig": gemini}


@pytest.mark.parametrize(
    ("choice", "offered", "notes"),
    [
        ("auto", ["tide", "wind"], []),
        ("none", [], ["tools_dropped"]),
        ("required", ["tide", "wind"], ["setting_dropped"]),
        ("wind", ["wind"], ["setting_dropped"]),
    ],
)
def test_ollama_has_no_choice_so_the_offer_is_narrowed(choice, offered, notes):
    sent = preview(Ollama, tools=[tide, wind], tool_choice=choice)
    assert ([tool["function"]["name"] for tool in sent.body.get("tools", [])], codes(sent)) == (
        offered,
        notes,
    )


@pytest.mark.parametrize(("tools", "choice"), [([tide], "wind"), ([], "required")])
def test_a_choice_needs_its_tool(wire, tools, choice):
    with pytest.raises(InvalidRequestError, match=choice):
        preview(wire.adapter, tools=tools, tool_choice=choice)


def test_parallel_calls_can_be_turned_off():
    def sent(adapter):
        return preview(adapter, tools=[tide], parallel_tool_calls=False)

    assert sent(Anthropic).body["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}
    assert "parallel_tool_calls" not in sent(Anthropic).body
    assert (
        sent(OpenAIChat).body["parallel_tool_calls"]
        is sent(OpenAIResponses).body["parallel_tool_calls"]
        is False
    )
    assert codes(sent(Gemini)) == codes(sent(Ollama)) == ["setting_dropped"]


class Tide(BaseModel):
    at: datetime.time


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("né", "né"),
        ("", ""),
        (None, "null"),
        (0, "0"),
        ([], "[]"),
        (["a", "b"], '["a","b"]'),
        ({"port": "né"}, '{"port":"né"}'),
        (Tide(at=datetime.time(6, 10)), '{"at":"06:10:00"}'),
    ],
)
def test_a_result_is_text_or_json(wire, content, text):
    assert turns(returning(OpenAIChat, content).body)[-1]["content"] == text
    assert returning(wire.adapter, content).body == returning(wire.adapter, text).body


@pytest.mark.parametrize("content", [object(), PNG])
def test_a_result_that_is_not_json_names_its_call(content):
    with pytest.raises(InvalidRequestError, match="call 'a' is not JSON"):
        ToolResult("a", content)


@pytest.mark.parametrize(
    ("content", "output"),
    [
        ({"metres": 4}, {"metres": 4}),
        ("[draft] {", "[draft] {"),
        ({"$ref": "#/$defs/Tide"}, '{"$ref":"#/$defs/Tide"}'),
        ({"id": 1234567890123456789}, '{"id":1234567890123456789}'),
    ],
)
def test_gemini_gets_json_as_a_value_unless_it_would_misread_it(content, output):
    [part] = turns(returning(Gemini, content).body)[-1]["parts"]
    assert part["functionResponse"]["response"] == {"output": output}


def test_media_stays_in_its_result_or_follows_it(wire):
    sent = returning(wire.adapter, ["The chart:", IMAGE])
    moved = wire.adapter in (OpenAIChat, Ollama)
    assert base64.b64encode(PNG).decode() in json.dumps(turns(sent.body)[-1])
    assert (len(turns(sent.body)), "media_moved" in codes(sent)) == (3 + moved, moved)


@pytest.mark.parametrize("content", ["No such port.", "", IMAGE])
def test_the_model_can_tell_an_error(wire, content):
    assert "error" in json.dumps(turns(returning(wire.adapter, content, is_error=True).body)[2]).lower()


@pytest.mark.parametrize("number", ["NaN", "-Infinity"])
async def test_arguments_with_a_number_that_json_lacks_are_broken(serve, wire, stream, number):
    server = serve(says(wire, Call("a", arguments={"port": None, "depth": float(number)})))
    async with LlmClient(wire.provider(server)) as client:
        [call] = (await ask(client, stream=stream, tools=[tide])).tool_calls
    assert (call.arguments, number in call.raw_arguments) == (None, True)
