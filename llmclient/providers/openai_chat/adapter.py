"""Requests in OpenAI's Chat Completions format."""

from collections.abc import Sequence
from typing import Any, ClassVar

from llmclient.core.media import Cache, Media
from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolResult, paragraphs
from llmclient.core.openai_shape import write_call, write_part
from llmclient.providers.anthropic.adapter import cache_control, put_long_marks_first
from llmclient.providers.base import Provider
from llmclient.providers.gemini.adapter import NO_SIGNATURE, note_placeholder
from llmclient.providers.openai_chat.decoder import ChatDecoder
from llmclient.providers.quirks import LEVELS, WEB_IMAGES, Quirks
from llmclient.providers.request import Request
from llmclient.providers.vendors import CHAT_FIELDS, OPENAI_CHAT

_STRICT = {"strict": True}
_GOOGLE = "generativelanguage.googleapis.com"


class OpenAIChat(Provider):
    """OpenAI's Chat Completions API, and the many servers that copy it. `base_url` ends in `/v1`."""

    format = "openai-chat"
    vendor = OPENAI_CHAT
    own_suffix = "/chat/completions"
    format_quirks: ClassVar[Quirks] = {
        "names": True,
        "fields": CHAT_FIELDS,
        "max_stops": 4,
        "stream_body": {"stream_options": {"include_usage": True}},
        "reasoning": {"off": {"reasoning_effort": "none"}, **{e: {"reasoning_effort": e} for e in LEVELS}},
        "tools": "yes",
        "strict_tools": True,
        "call_id": ".{1,40}",
        "schema": "both",
        "dialect": "openai",
        "media": f"{WEB_IMAGES}|application/pdf|audio/(wav|mpeg)",
        "media_urls": WEB_IMAGES,
        "file_ids": True,
        "image_detail": True,
    }

    def path(self, request: Request) -> str:
        return "/chat/completions"

    def decoder(self, request: Request) -> ChatDecoder:
        return ChatDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = {"model": self.model, **self.start_body(request)}
        if request.stream:
            body["stream"] = True
        if request.tools:
            body["tools"] = function_tools(request)
        if choice := request.tool_choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
        if request.output is not None:
            if request.schema is not None:
                wanted = {"name": request.output.name, "schema": request.schema, "strict": request.strict}
                body["response_format"] = {"type": "json_schema", "json_schema": wanted}
            elif request.quirks["schema"] == "json_object":
                body["response_format"] = {"type": "json_object"}
        if request.cache:
            body.update(_mark(request, request.cache))
        body["messages"] = _turns(request)
        if request.quirks["cache_marks"]:
            _order_marks(request, body)
        if request.quirks["prefill"] == "marked" and request.messages[-1].role == "assistant":
            body["messages"][-1]["prefix"] = True
        if self.endpoint.host == _GOOGLE:
            _sign_for_google(request, body["messages"])
        return body


def function_tools(request: Request) -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {**tool.summary(), "parameters": tool.parameters, **(_STRICT if tool.strict else {})},
            **_mark(request, tool.cache),
        }
        for tool in request.tools
    ]


def _mark(request: Request, cache: Cache) -> dict[str, Any]:
    return {"cache_control": cache_control(cache)} if cache and request.quirks["cache_marks"] else {}


def _order_marks(request: Request, body: dict[str, Any]) -> None:
    parts = [part for turn in body["messages"] if type(turn["content"]) is list for part in turn["content"]]
    blocks = (*body.get("tools", ()), *parts, body)
    put_long_marks_first(request, [block["cache_control"] for block in blocks if "cache_control" in block])


def _turns(request: Request) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    if request.preamble:
        turns.append({"role": "system", "content": _content(request, request.preamble)})
    for message in request.messages:
        content = message.content
        if type(content) is str:
            turns.append({"role": message.role, "content": content})
        elif message.role == "tool":
            turns += [_result(request, part) for part in message.parts if isinstance(part, ToolResult)]
        elif message.role == "assistant":
            turns.append(_assistant(request, message))
        else:
            turns.append({"role": message.role, "content": _content(request, message.parts)})
        if message.name:
            turns[-1]["name"] = message.name
    return turns


def _sign_for_google(request: Request, turns: list[dict[str, Any]]) -> None:
    for turn in turns:
        if "tool_calls" in turn and "extra_content" not in (first := turn["tool_calls"][0]):
            first["extra_content"] = {"google": {"thought_signature": NO_SIGNATURE}}
            note_placeholder(request)


def _content(request: Request, parts: Sequence[Part]) -> str | list[dict[str, Any]]:
    """A string wherever one will do, since some chat templates take nothing else."""
    marks = request.quirks["cache_marks"]
    if all([isinstance(part, Text) and not (marks and part.cache) for part in parts]):
        return paragraphs(parts)
    return [write_part(part) | _mark(request, part.cache) for part in parts if isinstance(part, Text | Media)]


def _result(request: Request, result: ToolResult) -> dict[str, Any]:
    parts = [Text(result.content, result.cache)] if isinstance(result.content, str) else result.parts
    return {"role": "tool", "tool_call_id": result.call_id, "content": _content(request, parts)}


def _assistant(request: Request, message: ChatMessage) -> dict[str, Any]:
    calls = message.tool_calls
    turn: dict[str, Any] = {"role": "assistant", "content": message.text or (None if calls else "")}
    if request.quirks["cache_marks"] and any(isinstance(p, Text) and p.cache for p in message.parts):
        turn["content"] = _content(request, [part for part in message.parts if not isinstance(part, Media)])
    if images := [write_part(part) for part in message.parts if isinstance(part, Media)]:
        turn["images"] = images
    if calls:
        turn["tool_calls"] = [write_call(call) | (call.replay.data if call.replay else {}) for call in calls]
        if field := request.quirks["reasoning_field"]:
            turn[field] = ""
    for part in message.parts:
        if isinstance(part, Reasoning) and part.replay is not None:
            data = part.replay.data
            if "chunk" in data:
                thought = {"type": "thinking", "thinking": [write_part(Text(part.text))], **data["chunk"]}
                turn["content"] = [thought, *([write_part(Text(message.text))] if message.text else [])]
            elif block := data.get("thinking_block"):
                written = block if "type" in block else {"type": "thinking", "thinking": part.text, **block}
                turn.setdefault("thinking_blocks", []).append(written)
            elif "field" not in data:
                turn.update(data)
            elif calls:
                turn[data["field"]] = turn.get(data["field"], "") + part.text
            else:
                request.note(
                    "reasoning_dropped", "reasoning was left out: it is only needed beside tool calls"
                )
    return turn
