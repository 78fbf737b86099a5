"""Requests in the gateway's formats, as seeds. The first byte picks the path, and the second the provider."""

import json

from llmclient import Reasoning, Text, ToolCall
from llmclient.core.messages import Replay
from llmclient.gateway.seals import Sealer

PATHS = "/v1/chat/completions /v1/responses /v1/messages /v1/messages/count_tokens /v1/embeddings".split()

_REPLAY = Replay("issuer", {"signature": "a"})
_SEAL = Sealer().seal([Reasoning("Hm.", _REPLAY), Text("So."), ToolCall("c1", "tide", {}, None, _REPLAY)])
_SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["b"]}}}
_PATTERN = {"type": "object", "properties": {"a": {"anyOf": [{"pattern": "a"}]}}, "required": ["a"]}
_IMAGE = "data:image/png;base64,AAAA"
_MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
_FUNCTION = {"name": "tide", "description": "a", "parameters": _SCHEMA, "strict": True}

_CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "a", **_MARK}]},
        {"role": "user", "name": "a", "content": [{"type": "image_url", "image_url": {"url": _IMAGE}}]},
        {
            "role": "assistant",
            "content": "So.",
            "reasoning_details": [{"data": _SEAL}],
            "tool_calls": [{"id": "c1" + _SEAL, "function": {"name": "tide", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "c1" + _SEAL, "content": "a"},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "tide"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _PATTERN}},
    "stream_options": {"include_usage": True},
    "reasoning_effort": "low",
    "stop": ["a"],
    "max_tokens": 9,
    "n": 1,
    "web_search_options": {"user_location": {"approximate": {"city": "Oban"}}},
}
_RESPONSES = {
    "instructions": "a",
    "input": [
        {"role": "user", "content": [{"type": "input_file", "file_url": "https://a.example/a.pdf"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [{"text": "a"}], "encrypted_content": "a"},
        {"type": "reasoning", "summary": [], "encrypted_content": _SEAL},
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "a"}},
        {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "a"}]},
    ],
    "tools": [{"type": "function", **_FUNCTION}],
    "text": {"format": {"type": "json_schema", "name": "a", "schema": _SCHEMA}},
    "reasoning": {"effort": "high"},
    "include": ["message.output_text.logprobs"],
}
_MESSAGES = {
    "system": [{"type": "text", "text": "a", **_MARK}],
    "messages": [
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": _SEAL},
                {"type": "tool_use", "id": "c1", "name": "tide", "input": {"a": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "a"}]},
    ],
    "tools": [{"name": "tide", "input_schema": _SCHEMA}, {"type": "web_search_20250305", "max_uses": 2}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": _PATTERN}},
    "max_tokens": 4000,
    **_MARK,
}
_EMBEDDINGS = {"input": ["a"], "dimensions": 2, "encoding_format": "base64"}


def requests():
    for path, body in enumerate([_CHAT, _RESPONSES, _MESSAGES, _MESSAGES, _EMBEDDINGS]):
        for wire in range(6):
            yield (
                bytes([path, wire])
                + json.dumps({"model": "default", "stream": wire % 2 == 0, **body}).encode()
            )
