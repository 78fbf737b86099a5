"""Anthropic's messages, Responses items and LangChain's messages are read as prompts."""

import copy
import random
from types import SimpleNamespace

import pytest

from llmclient import (
    ChatMessage,
    InvalidRequestError,
    LlmClient,
    Media,
    Text,
    ToolCall,
    ToolResult,
    dump_messages,
    load_messages,
    to_messages,
)
from llmclient.core import anthropic_shape, responses_shape
from tests.support.calls import codes

MARK = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}
USE = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": None}}
CLAUDE = [
    {"role": "user", "content": [IMAGE, {"type": "text", "text": "When?", **MARK}]},
    {
        "role": "assistant",
        "content": [
            THINKING,
            {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
            {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
            USE,
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": "No.", "is_error": True, **MARK},
            {"type": "text", "text": "Well?"},
        ],
    },
]
ITEMS = [
    {"type": "message", "role": "user", "content": "When?"},
    {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": "Hm."}],
        "id": "rs_1",
        "encrypted_content": "SIGNED",
    },
    {"type": "message", "role": "assistant", "phase": "commentary", "content": "Looking."},
    {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"},
    {"type": "function_call", "call_id": "b", "name": "wind", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "Noon"},
    {"type": "function_call_output", "call_id": "b", "output": "West"},
]
CALLS = [{"id": "a", "name": "tide", "args": {"port": None}, "type": "tool_call"}]
LANGCHAIN = [
    {
        "type": "human",
        "content": [
            {"type": "image", "base64": "aGk=", "mime_type": "image/png"},
            {"type": "text", "text": "When?", **MARK},
        ],
    },
    {"type": "ai", "content": [THINKING, {**USE, "input": {}}], "tool_calls": CALLS},
    {"type": "tool", "content": "No.", "tool_call_id": "a", "status": "error", "name": "tide"},
]
GEMINI = [
    ("human", "When?"),
    {
        "type": "ai",
        "content": "",
        "tool_calls": CALLS,
        "additional_kwargs": {"__gemini_function_call_thought_signatures__": {"a": "SIGNED"}},
    },
    LANGCHAIN[2],
]
CHAIN = ["anthropic:claude-sonnet-4-6", "openai:gpt-5.4", "gemini:gemini-3-flash", "groq:m", "ollama:m"]


def test_anthropics_messages_go_back_as_they_came():
    [sent] = LlmClient(CHAIN[0]).preview(CLAUDE)
    assert (sent.body["messages"], sent.notes) == (CLAUDE, ())
    assert anthropic_shape.read_system([{"type": "text", "text": "S", **MARK}]) == [
        ChatMessage("system", Text("S", True))
    ]


def test_responses_items_go_back_as_they_came():
    [sent] = LlmClient(CHAIN[1]).preview(ITEMS)
    assert (sent.body["input"], sent.notes) == (ITEMS, ())
    assert responses_shape.read_input(ITEMS) == to_messages(ITEMS)


@pytest.mark.parametrize(
    ("history", "issuer"),
    [(CLAUDE, "anthropic"), (ITEMS, "openai"), (LANGCHAIN, "anthropic"), (GEMINI, "gemini")],
)
def test_a_signature_goes_to_its_maker_alone(history, issuer):
    rows = LlmClient(CHAIN).preview(load_messages(dump_messages(history)))
    assert [row.provider for row in rows if "SIGNED" in str(row.body)] == [issuer]
    assert all("tide" in str(row.body) for row in rows)
    assert {"reasoning_dropped", "signature_dropped"} & set(codes(rows[-1]))


def test_the_sdks_objects_read_as_their_dicts():
    from anthropic.types import ThinkingBlock, ToolUseBlock
    from openai.types.responses import ResponseFunctionToolCall, ResponseReasoningItem

    blocks = [ThinkingBlock(**THINKING), ToolUseBlock(**USE)]
    assert to_messages([{"role": "assistant", "content": blocks}]) == to_messages(
        [{"role": "assistant", "content": [THINKING, USE]}]
    )
    items = [ResponseReasoningItem(**ITEMS[1]), ResponseFunctionToolCall(**ITEMS[3])]
    assert to_messages(items) == to_messages([ITEMS[1], ITEMS[3]])


@pytest.mark.parametrize(
    "form",
    [
        dict,
        lambda fields: SimpleNamespace(**fields),
        lambda fields: {"type": fields["type"], "data": fields},
        lambda fields: {"lc": 1, "type": "constructor", "kwargs": fields},
    ],
)
def test_langchains_forms(form):
    asked, answered, result = to_messages([form(fields) for fields in LANGCHAIN])
    assert asked == ChatMessage("user", [Media("image/png", b"hi"), Text("When?", True)])
    assert answered.tool_calls == (ToolCall("a", "tide", {"port": None}),)
    assert result == ChatMessage("tool", ToolResult("a", "No.", True))


@pytest.mark.parametrize(
    ("item", "why"),
    [
        ({"type": "item_reference", "id": "x"}, "give the item itself"),
        ({"type": "computer_call"}, "computer_call"),
        ({"role": "user", "content": [{"type": "image", "source": {"type": "file"}}]}, "data or a URL"),
        ({"role": "user", "content": [USE]}, "cannot hold ToolCall"),
        (("narrator", "Hi"), "unknown role"),
    ],
)
def test_what_would_be_lost_is_refused_by_its_place(item, why):
    with pytest.raises(InvalidRequestError, match=f"message 3: .*{why}"):
        to_messages([*CLAUDE, item])


def test_a_damaged_history_is_read_or_refused():
    chance, client, refused = random.Random(1), LlmClient(CHAIN), 0
    for _ in range(1500):
        node = history = copy.deepcopy(chance.choice([CLAUDE, ITEMS, LANGCHAIN, GEMINI[1:]]))
        while True:
            key = chance.choice([*node] if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or chance.random() < 0.2:
                break
            node = node[key]
        node[key] = chance.choice([None, 7, "", "x", [], [7], {}, {"type": []}, [USE], "tool_result"])
        try:
            client.preview(history)
        except InvalidRequestError:
            refused += 1
    assert 500 < refused < 1500
