"""Inputs to start from, made by the tests' reply builders."""

import json

from llmclient import ChatMessage, Media, Reasoning, Text, ToolCall, ToolResult, dump_messages
from llmclient.core.messages import Replay
from llmclient.framing import EventStream
from tests.support.converse import BEDROCK, exception
from tests.support.formats import ANTHROPIC, CHAT, FORMATS, GEMINI, RESPONSES, named, sse
from tests.support.lookups import look_up
from tests.support.scripted import PNG, Call, Cited, Search, Think, write
from tests.support.server import Received

WIRES = (*FORMATS, BEDROCK)
_ANSWERS = (
    ["Hello é"],
    ['{"a": [1, "two"]}'],
    [Think("Hm.", "sig"), "One.", Call("c1", signature="sig"), Call("c2", arguments={})],
    [Think("", "sig"), "Two."],
    [Search("s1"), "É ", Cited("three 🌊"), "[1]"],
)
_CALL = {"id": "c1", "function": {"name": "tide", "arguments": "{"}, "extra_content": {"google": {}}}
_DETAILS = [{"reason": "r", "retryDelay": "1.5s", "violations": [{"quotaId": "q"}]}]


def _rarer(wire):
    """Streams with what the builders never write."""
    if wire is ANTHROPIC:
        block = {"type": "server_tool_use", "id": "s1", "name": "search", "input": {}}
        usage = {"output_tokens": 2, "iterations": [{"input_tokens": 1, "output_tokens": 2}]}
        stop = {"stop_reason": "refusal", "stop_details": {"explanation": "No."}}
        yield [
            named("content_block_start", index=0, content_block=block),
            named("content_block_delta", index=0, delta={"partial_json": "{}"}),
            named("message_delta", delta=stop, usage=usage),
            named("message_stop"),
        ]
    elif wire is CHAT:
        chunks = [{"text": "a"}, {"thinking": [{"text": "b"}]}]
        deltas = [{"content": chunks, "reasoning": "c", "refusal": "d"}, {"tool_calls": [_CALL, _CALL]}]
        yield [*map(CHAT.chunk, deltas), sse({"a": 1}, "gateway.step"), *CHAT.closing("")]
    elif wire is RESPONSES:
        message = {**RESPONSES.whole("a")["output"][0], "phase": "commentary"}
        yield [
            named("response.reasoning_text.delta", delta="b", content_index=0),
            named("response.refusal.delta", delta="c"),
            named("response.output_item.done", item=message),
            named("response.output_item.done", item={"type": "web_search_call", "id": "w"}),
            *RESPONSES.closing("a"),
        ]
    elif wire is GEMINI:
        image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}, "thoughtSignature": "sig"}
        parts = [image, {"executableCode": {"code": "1"}}, {"thoughtSignature": "sig"}]
        yield [sse({"candidates": [{"content": {"parts": parts}}]}), *GEMINI.closing("")]
    elif wire is BEDROCK:
        use = {"toolUse": {"type": "server_tool_use", "toolUseId": "s1", "name": "search", "input": {}}}
        result = {"toolResult": {"toolUseId": "s1", "content": [{"text": "a"}]}}
        yield BEDROCK.write([use, result, {"image": {"format": "png", "source": {"bytes": "AAAA"}}}])[1]
        yield [exception("modelStreamErrorException", originalStatusCode=429, originalMessage="a")]


def replies(wire):
    """Two bytes of switches, as `targets.answer` reads them, and then a reply."""
    written = [write(wire, parts, cut) for parts in _ANSWERS for cut in (False, True)]
    streams = [wire.frames("a", "b"), [wire.delta("a"), wire.error_frame()], *_rarer(wire)]
    for number, body in enumerate([wire.whole("a"), wire.error(503, "a"), *(body for body, _ in written)]):
        yield bytes([number * 2, 0]) + json.dumps(body).encode()
    for number, frames in enumerate([*streams, *(frames for _, frames in written)]):
        data = b"".join(frames)
        if wire is BEDROCK:
            data = b"\n".join(b" ".join(frame) for frame in EventStream().feed(data))
        yield b"\1\0" + data
        yield bytes([number * 2 + 1, 40]) + data


def framed():
    return [b"\7" + b"".join(wire.frames("a", "b")) + wire.keepalive + wire.error_frame() for wire in WIRES]


def errors():
    """Two bytes that pick the format and the status, the value of some headers, and a body."""
    bodies = [wire.error(400, "max_tokens: 9 > 8; temperature is not supported") for wire in WIRES]
    bodies.append({"error": {"code": 429, "details": _DETAILS, "metadata": {"raw": "a"}}, "request_id": "b"})
    hints = [b"1.5", b"6m0s", b"2027-01-02T03:04:05Z", b"Sat, 02 Jan 2027 03:04:05 GMT", b"1800000000"]
    for number, body in enumerate(bodies):
        for status, hint in enumerate(hints):
            yield bytes([number, status]) + hint + b"\n" + json.dumps(body).encode()


def lookups():
    """A byte that picks the format and the call, and a reply."""
    texts = json.dumps({"model": "m", "input": ["a"], "encoding_format": "base64"}).encode()
    requests = [("GET", path, b"") for path in ("/v1/models", "/v1beta/models", "/api/tags")]
    requests += [
        ("POST", path, texts) for path in ("/embeddings", "/api/embed", "/count_tokens", ":countTokens")
    ]
    requests.append(
        ("POST", ":batchEmbedContents", b'{"requests": [{"content": {"parts": [{"text": "a"}]}}]}')
    )
    bodies = [look_up(Received(method, path, {}, body, 1)).body for method, path, body in requests]
    return [bytes([pick]) + body for body in bodies for pick in range(3 * len(FORMATS))]


def histories():
    replay, image = Replay("issuer", {"signature": "a"}, "prefix"), Media("image/png", PNG, filename="a.png")
    history = [
        ChatMessage("system", "Be brief."),
        ChatMessage(
            "user", [Text("Hi", cache=True), image, Media.from_url("https://a.invalid/b.pdf")], "ann"
        ),
        ChatMessage("assistant", [Reasoning("Hm.", replay), ToolCall("c1", "tide", {"a": 1}, None, replay)]),
        ChatMessage("tool", [ToolResult("c1", [Text("06:10"), image], is_error=True)]),
    ]
    return [dump_messages(history[:end]).encode() for end in range(1, 5)]
