"""Stored histories. The sample is format version 1: never edit it, for users hold files like it."""

import json
import re
from pathlib import Path

import pytest

from llmclient import (
    ChatMessage,
    InvalidRequestError,
    Media,
    Text,
    Tool,
    ToolCall,
    ToolResult,
    dump_messages,
    load_messages,
    provider,
)
from tests.support.checkers import problems
from tests.support.scripted import PNG, preview

SAMPLE = (Path(__file__).parents[1] / "data" / "history-v1.json").read_text(encoding="utf-8")
TIDE = Tool(
    "tide", "Look up the next high tide.", {"type": "object", "properties": {"port": {"type": "string"}}}
)


def test_the_sample_loads_and_is_written_back_the_same():
    history = load_messages(SAMPLE)
    assert history[0] == ChatMessage("system", Text("Be brief.", cache=True))
    assert history[1].parts[1] == Media("image/png", PNG, filename="chart.png", detail="low", cache=True)
    assert history[2].tool_calls[1] == ToolCall("toolu_2", "tide", {"port": "Wick", "days": 1})
    assert history[3].parts == (
        ToolResult("toolu_1", [Text("06:10"), Media("image/png", PNG)], cache=True),
        ToolResult("toolu_2", {"closed": True}, is_error=True),
    )
    assert json.loads(dump_messages(history)) == json.loads(SAMPLE)


@pytest.mark.parametrize(
    ("spec", "replayed"),
    [
        ("anthropic:claude-sonnet-5-6", ["anthropic-1", "anthropic-2", "anthropic-3"]),
        ("gemini:gemini-3.8-flash", ["gemini-1", "gemini-2"]),
        ("openai:gpt-6.2-sol", ["responses-1"]),
        ("openrouter:x-ai/grok-4.3", ["openrouter-1"]),
        ("ollama:qwen3:4b", ["ollama-1"]),
    ],
)
def test_the_sample_still_replays_to_each_issuer(spec, replayed):
    adapter = provider(spec)
    *history, _ = load_messages(SAMPLE)  # The last turn has a file id, which only OpenAI takes.
    body = preview(adapter, [*history, ChatMessage("user", "Thanks.")], tools=[TIDE]).body
    assert (
        re.findall(r'"((?:anthropic|gemini|responses|openrouter|ollama)-\d)"', json.dumps(body)) == replayed
    )
    assert problems(adapter.format, body, adapter.model) == []


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + SAMPLE,
        f"\n  {SAMPLE}\n\n".replace("\n", "\r\n"),
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        json.dumps(json.loads(SAMPLE), sort_keys=True),
    ],
    ids=["BOM", "CRLF", "BOM bytes", "UTF-16", "sorted and escaped"],
)
def test_a_file_saved_another_way_reads_the_same(saved):
    assert load_messages(saved) == load_messages(SAMPLE)


def test_a_store_that_reorders_keys_keeps_the_signatures():
    """As PostgreSQL's `jsonb` does."""
    history = load_messages(json.dumps(json.loads(SAMPLE), sort_keys=True))[:6]
    sent = preview(provider("anthropic:claude-sonnet-5-6"), history, tools=[TIDE])
    assert json.dumps(sent.body).count('"anthropic-') == 3


@pytest.mark.parametrize("text", ["half \ud83c of a pair", '\0\u2028"', ""])
def test_any_text_comes_back(text):
    history = [
        ChatMessage("user", [text, Media("image/png", PNG)]),
        ChatMessage("tool", ToolResult("a", text)),
    ]
    assert load_messages(dump_messages(history).encode()) == history


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "damaged"),
        (SAMPLE[:500], "damaged"),
        (b"\xff\xff{", "damaged"),
        ("[" * 100_000, "damaged"),
        ('[{"role": "user", "content": "Hi"}]', "not a history written by dump_messages"),
        (Path("history.json"), "takes the stored text"),
        (SAMPLE.replace('"version": 1', '"version": 4'), "version 4, newer.*upgrade"),
        (SAMPLE.replace('"version": 1', '"version": "1"'), "damaged: its version"),
        (SAMPLE.replace('"messages": [', '"turns": ['), "damaged.*messages"),
        (SAMPLE.replace('"replay"', '"reply"'), r"damaged.*reply.*messages\[2\]"),
        (SAMPLE.replace('"is_error"', '"error"'), r"damaged.*messages\[3\]"),
        (SAMPLE.replace('"reasoning"', '"musing"'), "damaged.*musing"),
        (SAMPLE.replace("iVBOR", "i?BOR"), "damaged.*base64"),
        (SAMPLE.replace("image/png", "png"), "damaged.*media type"),
        (SAMPLE.replace('"role": "tool"', '"role": "user"'), "damaged: message 3"),
    ],
    ids=lambda value: str(value)[-24:].strip(),
)
def test_a_damaged_or_newer_file_is_a_clear_error(text, why):
    with pytest.raises(InvalidRequestError, match=why):
        load_messages(text)
