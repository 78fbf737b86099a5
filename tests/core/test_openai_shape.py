"""OpenAI-shaped dicts and the openai SDK's objects, in and out."""

import base64
import json

import pytest
from openai.types.chat import ChatCompletionMessage

from llmclient import (
    ChatMessage,
    InvalidRequestError,
    Media,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    to_messages,
    to_openai,
)
from tests.support.checkers import problems
from tests.support.scripted import PDF, PNG, WAV, preview, user

CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port":"Oban"}'}}
CALLING = ChatMessage("assistant", ToolCall("a", "tide", {"port": "Oban"}))


def encoded(data):
    return base64.b64encode(data).decode()


PARTS = [
    {"type": "text", "text": "Look:"},
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(PNG)}", "detail": "low"}},
    {"type": "image_url", "image_url": {"url": "https://example.com/chart.php?id=1"}},
    {
        "type": "file",
        "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{encoded(PDF)}"},
    },
    {"type": "file", "file": {"file_id": "file-1"}},
    {"type": "input_audio", "input_audio": {"data": encoded(WAV), "format": "mp3"}},
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": PARTS, "name": "ann"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "06:10"},
    {"role": "assistant", "content": "At six."},
]


def test_dicts_are_read_as_parts_and_written_back_the_same():
    messages = to_messages(HISTORY)
    assert messages[1].parts == (
        Text("Look:"),
        Media("image/png", PNG, detail="low"),
        Media("image/*", url="https://example.com/chart.php?id=1"),
        Media("application/pdf", PDF, filename="a.pdf"),
        Media("application/pdf", file_id="file-1"),
        Media("audio/mpeg", WAV),
    )
    assert messages[2:4] == [CALLING, ChatMessage("tool", ToolResult("a", "06:10"))]
    assert json.loads(json.dumps(to_openai(messages))) == HISTORY


def test_the_sdks_message_is_read_in_every_form(wire):
    message = ChatCompletionMessage.model_validate({"role": "assistant", "tool_calls": [CALL]})
    assert message.model_dump()["refusal"] is None
    for form in (
        message,
        message.model_dump(),
        dict(message),
        {"role": "assistant", "tool_calls": message.tool_calls},
    ):
        assert to_messages([form]) == [CALLING]
        assert problems(wire.adapter.format, preview(wire.adapter, [user("Hi"), form, HISTORY[3]]).body) == []


@pytest.mark.parametrize(
    ("item", "content"),
    [
        ({"role": "assistant", "content": None, "refusal": "No."}, "No."),
        ({"role": "assistant", "content": "So.", "reasoning_content": "Hm."}, [Reasoning("Hm."), "So."]),
        ({"role": "tool", "tool_call_id": "a", "content": {"m": 4}}, ToolResult("a", '{"m":4}')),
        ({"role": "tool", "tool_call_id": "a", "content": PARTS[:1]}, ToolResult("a", Text("Look:"))),
        (
            {"role": "user", "content": [{**PARTS[0], "cache_control": {"type": "ephemeral"}}]},
            Text("Look:", True),
        ),
        (
            {"role": "user", "content": [{"type": "input_file", "file_url": "https://example.com/a"}]},
            Media("application/pdf", url="https://example.com/a"),
        ),
    ],
)
def test_other_spellings(item, content):
    assert to_messages([item]) == [ChatMessage(item["role"], content)]


def test_to_openai_keeps_broken_arguments_and_leaves_out_reasoning():
    said = ChatMessage("assistant", [Reasoning("Hm."), "So.", ToolCall("a", "tide", None, '{"po')])
    broken = {**CALL, "function": {"name": "tide", "arguments": '{"po'}}
    assert to_openai([said, ChatMessage("tool", [ToolResult("a", 1), ToolResult("b", 2)])]) == [
        {"role": "assistant", "content": "So.", "tool_calls": [broken]},
        {"role": "tool", "tool_call_id": "a", "content": "1"},
        {"role": "tool", "tool_call_id": "b", "content": "2"},
    ]


@pytest.mark.parametrize(
    ("item", "why"),
    [
        ({"role": "tool", "content": "06:10"}, "tool_call_id"),
        ({"role": "user", "content": None}, "content must be"),
        ({"role": "user", "content": "Hi", "name": 5}, "'name' cannot be int"),
        ({"role": "user", "content": [{"type": "hologram"}]}, "hologram"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "'url' is missing"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "'function' is missing"),
        ({"role": "assistant", "function_call": {"name": "tide"}}, "function_call"),
    ],
)
def test_a_bad_dict_is_named_by_its_place(item, why):
    with pytest.raises(InvalidRequestError, match=f"message 1: .*{why}"):
        to_messages([user("Hi"), item])
