"""Assistant turns with reasoning and tool calls, written in each wire format, whole or streamed."""

import json
from typing import NamedTuple

from llmclient import ChatMessage, LlmClient, ToolResult
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES, named, sse
from tests.support.server import json_reply

PNG, PDF, WAV = b"\x89PNG\r\n\x1a\n-invented", b"%PDF-1.7 invented", b"RIFF\0\0\0\0WAVE invented"
URL = "https://tides.example/oban"
OBAN = {"port": "Oban"}


class Think(NamedTuple):
    text: str
    signature: str


class Call(NamedTuple):
    id: str
    name: str = "tide"
    arguments: dict = OBAN
    signature: str | None = None  # Only Gemini signs calls.


class Search(NamedTuple):
    """The provider's own search. Only Anthropic's may come in halves: `half` is "call" or "result"."""

    id: str
    query: str = "tides"
    title: str = "Tide tables"
    secret: str = "sealed"
    half: str | None = None
    url: str = URL


class Cited(NamedTuple):
    """Text that rests on a web page."""

    text: str
    url: str = URL


def _annotations(parts):
    """Each cited part's span in the whole text, in code points."""
    start = 0
    for part in parts:
        if isinstance(part, Cited):
            yield {
                "url": part.url,
                "title": "Tides",
                "start_index": start,
                "end_index": start + len(part.text),
            }
        start += len(part.text if isinstance(part, Cited) else part if isinstance(part, str) else "")


def _plain(parts):
    return [part.text if isinstance(part, Cited) else part for part in parts]


def tide(port: str) -> str:
    """Look up the next high tide."""


def wind(port: str) -> str:
    """Look up the wind."""


def user(*content):
    return ChatMessage("user", content[0] if len(content) == 1 else content)


def results(response):
    return ChatMessage("tool", [ToolResult(call.id, "06:10") for call in response.tool_calls])


def preview(provider, prompt="Hi", **options):
    """What one provider would be sent. An adapter class stands for an unknown model at its own host."""
    return LlmClient(provider("test-model") if isinstance(provider, type) else provider).preview(
        prompt, **options
    )[0]


def turns(body):
    return body.get("messages") or body.get("contents") or body["input"]


def says(wire, *parts, cut=False):
    """A script entry. Each part is a string or one of the tuples above; `cut` blames the token limit."""

    def reply(request):
        whole, frames = write(wire, parts, cut)
        return wire.stream(frames) if wire.is_stream(request) else json_reply(whole)

    return reply


def write(wire, parts, cut=False):
    """The whole body, and the frames of the same answer as a stream."""
    return _WRITERS[wire](parts, cut)


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _in_halves(parts):
    for part in parts:
        is_whole = isinstance(part, Search) and not part.half
        yield from [part._replace(half=half) for half in ("call", "result")] if is_whole else [part]


def _anthropic(parts, cut):
    blocks, frames, parts = [], [ANTHROPIC.opening()[0]], list(_in_halves(parts))
    for index, part in enumerate(parts):
        match part:
            case Search(id, query, half="call"):
                block = {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": query}}
                start, pieces = {**block, "input": {}}, _halves(json.dumps(block["input"]))
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            case Search(id, _, title, secret, _, url):
                page = {"type": "web_search_result", "url": url, "title": title, "encrypted_content": secret}
                start = block = {"type": "web_search_tool_result", "tool_use_id": id, "content": [page]}
                deltas = []
            case Cited(text, url):
                source = {"type": "web_search_result_location", "url": url, "title": "Tides"}
                block = {"type": "text", "text": text, "citations": [source]}
                start = {**block, "text": "", "citations": []}
                deltas = [{"type": "citations_delta", "citation": source}]
                deltas += [{"type": "text_delta", "text": half} for half in _halves(text)]
            case Think("", signature):
                start = block = {"type": "redacted_thinking", "data": signature}
                deltas = []
            case Think(text, signature):
                block = {"type": "thinking", "thinking": text, "signature": signature}
                start = {**block, "thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(text)]
                deltas.append({"type": "signature_delta", "signature": signature})
            case Call(id, name, arguments):
                block = {"type": "tool_use", "id": id, "name": name, "input": arguments}
                start = {**block, "input": {}}
                deltas = [
                    {"type": "input_json_delta", "partial_json": h} for h in _halves(json.dumps(arguments))
                ]
            case text:
                block, start = {"type": "text", "text": text}, {"type": "text", "text": ""}
                deltas = [{"type": "text_delta", "text": half} for half in _halves(text)]
        blocks.append(block)
        frames.append(named("content_block_start", index=index, content_block=start))
        frames += [named("content_block_delta", index=index, delta=delta) for delta in deltas]
        frames.append(named("content_block_stop", index=index))
    reason = "max_tokens" if cut else "tool_use" if any(isinstance(p, Call) for p in parts) else "end_turn"
    if reason == "end_turn" and blocks and blocks[-1]["type"] == "server_tool_use":
        reason = "pause_turn"
    frames += [named("message_delta", delta={"stop_reason": reason}), named("message_stop")]
    return {**ANTHROPIC.whole(""), "content": blocks, "stop_reason": reason}, frames


def _chat(parts, cut):
    message, frames = {"role": "assistant", "content": ""}, CHAT.opening()
    if spans := [{"type": "url_citation", "url_citation": each} for each in _annotations(parts)]:
        message["annotations"] = spans
        frames.append(CHAT.chunk({"annotations": spans}))
    for index, part in enumerate(_plain(parts)):
        match part:
            case Search(_, query, title, url=url):  # As Groq sends it.
                begun = {"index": index, "type": "search", "arguments": json.dumps({"query": query})}
                done = {**begun, "output": "", "search_results": {"results": [{"url": url, "title": title}]}}
                message.setdefault("executed_tools", []).append(done)
                frames += [CHAT.chunk({"executed_tools": [tool]}) for tool in (begun, done)]
            case Think(text, signature):  # As OpenRouter sends it.
                detail = {"type": "reasoning.text", "index": index, "text": text, "signature": signature}
                message.setdefault("reasoning_details", []).append(detail)
                frames.append(CHAT.chunk({"reasoning_details": [detail]}))
            case Call(id, name, arguments):
                call = {
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                message.setdefault("tool_calls", []).append(call)
                frames.append(CHAT.chunk({"tool_calls": [{"index": index, **call}]}))
            case text:
                message["content"] += text
                frames += map(CHAT.delta, _halves(text))
    reason = "length" if cut else "tool_calls" if "tool_calls" in message else "stop"
    whole = {**CHAT.whole(""), "choices": [{"index": 0, "message": message, "finish_reason": reason}]}
    return whole, [*frames, CHAT.chunk({}, reason), b"data: [DONE]\n\n"]


def _responses(parts, cut):
    items, frames = [], RESPONSES.opening()
    for part in parts:
        match part:
            case Think(text, signature):
                summary = [{"type": "summary_text", "text": text}] if text else []
                item = {"type": "reasoning", "id": f"rs_{len(items)}", "summary": summary}
                item["encrypted_content"] = signature
            case Call(id, name, arguments):
                item = {
                    "type": "function_call",
                    "call_id": id,
                    "name": name,
                    "arguments": json.dumps(arguments),
                }
            case Search(id, query, title, url=url):
                item = {"type": "web_search_call", "id": id, "status": "in_progress"}
                frames.append(named("response.output_item.added", item=item))
                action = {"type": "search", "query": query, "sources": [{"url": url, "title": title}]}
                item = {**item, "status": "completed", "action": action}
            case Cited(text):
                [item] = RESPONSES.whole(text)["output"]
                item["content"][0]["annotations"] = [
                    {"type": "url_citation", **a} for a in _annotations([part])
                ]
                frames += map(RESPONSES.delta, _halves(text))
            case text:
                [item] = RESPONSES.whole(text)["output"]
                frames += map(RESPONSES.delta, _halves(text))
        items.append(item)
        frames.append(named("response.output_item.done", item=item))
    whole = {**RESPONSES.whole(""), "output": items}
    if cut:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return whole, [*frames, named(f"response.{whole['status']}", response=whole)]


def _gemini(parts, cut):
    def write_part(part):
        match part:
            case Search(id, query, _, secret, "call"):
                call = {"id": id, "toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": [query]}}
                return {"toolCall": call, "thoughtSignature": secret}
            case Search(id, _, title):
                return {
                    "toolResponse": {"id": id, "toolType": "GOOGLE_SEARCH_WEB", "response": {"page": title}}
                }
            case Think(text, signature):
                return {"text": text, "thought": True, "thoughtSignature": signature}
            case Call(id, name, arguments, signature):
                call = {"functionCall": {"name": name, "args": arguments, **({"id": id} if id else {})}}
                return {**call, "thoughtSignature": signature} if signature else call
        return {"text": part}

    def frame(parts, **more):
        return {"candidates": [{"content": {"role": "model", "parts": list(map(write_part, parts))}, **more}]}

    reason = "MAX_TOKENS" if cut else "STOP"
    end, text = {"finishReason": reason}, "".join(part for part in _plain(parts) if isinstance(part, str))
    for number, span in enumerate(_annotations(parts)):
        first, last = (len(text[: span[key]].encode()) for key in ("start_index", "end_index"))
        segment = {"endIndex": last, **({"startIndex": first} if first else {})}
        grounding = end.setdefault("groundingMetadata", {"groundingChunks": [], "groundingSupports": []})
        grounding["groundingChunks"].append({"web": {"uri": span["url"], "title": "Tides"}})
        grounding["groundingSupports"].append({"segment": segment, "groundingChunkIndices": [number]})
    parts = list(_in_halves(_plain(parts)))
    frames = [*(frame([part]) for part in parts), frame([], **end)]
    return frame(parts, **end), list(map(sse, frames))


def _ollama(parts, cut):
    parts = _plain(parts)

    def line(parts, **more):
        calls = [p for p in parts if isinstance(p, Call)]
        message = {
            "content": "".join(p for p in parts if isinstance(p, str)),
            "thinking": "".join(p.text for p in parts if isinstance(p, Think)),
            "tool_calls": [
                {"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls
            ],
        }
        return {"message": message, **more}

    end = {"done": True, "done_reason": "length" if cut else "stop"}
    return line(parts, **end), list(map(OLLAMA.line, [*(line([part]) for part in parts), line([], **end)]))


def _bedrock(parts, cut):
    def block(part):
        match part:
            case Search(id, query, half="call"):
                call = {"toolUseId": id, "name": "nova_grounding", "input": {"query": query}}
                return {"toolUse": {**call, "type": "server_tool_use"}}
            case Search(id, _, title):
                result = {"toolUseId": id, "content": [{"text": title}], "type": "nova_grounding_result"}
                return {"toolResult": result}
            case Cited(text, url):
                source = {"location": {"web": {"url": url}}, "title": "Tides"}
                return {"citationsContent": {"content": [{"text": text}], "citations": [source]}}
            case Think("", signature):
                return {"reasoningContent": {"redactedContent": signature}}
            case Think(text, signature):
                return {"reasoningContent": {"reasoningText": {"text": text, "signature": signature}}}
            case Call(id, name, arguments):
                return {"toolUse": {"toolUseId": id, "name": name, "input": arguments}}
        return {"text": part}

    reason = "max_tokens" if cut else "tool_use" if any(isinstance(p, Call) for p in parts) else "end_turn"
    return BEDROCK.write(list(map(block, _in_halves(parts))), reason)


_WRITERS = {
    BEDROCK: _bedrock,
    ANTHROPIC: _anthropic,
    CHAT: _chat,
    RESPONSES: _responses,
    GEMINI: _gemini,
    OLLAMA: _ollama,
}
