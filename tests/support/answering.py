"""A script entry that answers any request sensibly, in its own wire format: `Server(answer)`.

In this order:
- a batch ends at once, and each of its requests is answered as below;
- embedding, counting and listing are answered as in lookups.py;
- the model `down` gets a 503, and `busy` a 429;
- if tools are offered and the conversation holds no result yet, the first tool is called;
- if the request has a schema, natively or in its prompt, the answer is JSON that fits it;
- otherwise the answer is `TEXT`.
"""

import json
import re

from tests.support.batches import Vendor
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES, named, sse
from tests.support.lookups import look_up
from tests.support.schema_samples import sample
from tests.support.server import json_reply

TEXT = "Air scatters blue light more than red."

_PATHS = {
    "/v1/messages": ANTHROPIC,
    "/chat/completions": CHAT,
    "/responses": RESPONSES,
    "/models/": GEMINI,
    "/api/chat": OLLAMA,
}
_FAILURES = {"down": 503, "busy": 429}
_SCHEMA_FIELDS = (
    "output_config.format.schema",
    "response_format.json_schema.schema",
    "text.format.schema",
    "generationConfig.responseJsonSchema",
    "format",
)
_RESULT = re.compile(rb'"(tool_result|tool_call_id|function_call_output|functionResponse)"')
_BATCHES = Vendor(lambda item: answer(item.request))


def answer(request):
    if _BATCHES.serves(request):
        return _BATCHES(request)
    if reply := look_up(request):
        return reply
    wire = next(wire for path, wire in _PATHS.items() if path in request.path)
    body = request.json
    model = body.get("model") or re.search(r"/models/([^:]+)", request.path)[1]
    if model in _FAILURES:
        return wire.failure(_FAILURES[model])
    if (tool := _tool(body)) and not _RESULT.search(request.body):
        schema = tool.get("parameters") or tool.get("input_schema") or tool.get("parametersJsonSchema") or {}
        whole, frames = _CALLS[wire](tool["name"], sample({"type": "object", **schema}))
        return wire.stream(frames) if wire.is_stream(request) else json_reply(whole)
    schema = _schema(body)
    text = TEXT if schema is None else json.dumps(sample(schema))
    return wire.answer(*re.findall(r"\S+\s*", text))(request)


def _tool(body):
    if not body.get("tools") or body.get("tool_choice") in ("none", {"type": "none"}):
        return None
    first = body["tools"][0]
    return first.get("function") or first.get("functionDeclarations", [first])[0]


def _schema(body):
    for path in _SCHEMA_FIELDS:
        found = body
        for key in path.split("."):
            found = found.get(key, {})
        if found:
            return found
    for text in _strings(body):
        if asked := text.partition("in this JSON schema:\n")[2]:
            return json.JSONDecoder().raw_decode(asked)[0]
    return None


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


# Each gives a tool call as a whole body, and as the frames of a stream.


def _anthropic_call(name, arguments):
    block = {"type": "tool_use", "id": "call_1", "name": name, "input": arguments}
    delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    return {**ANTHROPIC.whole(""), "content": [block], "stop_reason": "tool_use"}, [
        ANTHROPIC.opening()[0],
        named("content_block_start", index=0, content_block={**block, "input": {}}),
        named("content_block_delta", index=0, delta=delta),
        *ANTHROPIC.closing(""),
    ]


def _chat_call(name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = {"tool_calls": [{"index": 0, "id": "call00001", "type": "function", "function": function}]}
    whole = CHAT.whole(None)
    whole["choices"][0]["message"].update(calls)
    return whole, [CHAT.chunk(calls), *CHAT.closing("")]


def _responses_call(name, arguments):
    item = {"type": "function_call", "call_id": "call_1", "name": name, "arguments": json.dumps(arguments)}
    whole = {**RESPONSES.whole(""), "output": [item]}
    done = named("response.output_item.done", output_index=0, item=item)
    return whole, [done, named("response.completed", response=whole)]


def _gemini_call(name, arguments):
    whole = GEMINI.whole("")
    whole["candidates"][0]["content"]["parts"] = [{"functionCall": {"name": name, "args": arguments}}]
    return whole, [sse(whole)]


def _ollama_call(name, arguments):
    whole = OLLAMA.whole("")
    whole["message"]["tool_calls"] = [{"function": {"name": name, "arguments": arguments}}]
    return whole, [OLLAMA.line(whole)]


_CALLS = {
    ANTHROPIC: _anthropic_call,
    CHAT: _chat_call,
    RESPONSES: _responses_call,
    GEMINI: _gemini_call,
    OLLAMA: _ollama_call,
}
