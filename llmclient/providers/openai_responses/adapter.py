"""Requests in OpenAI's Responses format."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar

from llmclient.core.media import Media
from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolCall, ToolResult, paragraphs
from llmclient.core.openai_shape import media_url
from llmclient.providers.base import Provider
from llmclient.providers.openai_responses.decoder import ResponsesDecoder
from llmclient.providers.quirks import LEVELS, WEB_IMAGES, Quirks
from llmclient.providers.request import Request
from llmclient.providers.vendors import OPENAI

_MEDIA = f"{WEB_IMAGES}|application/pdf"


class OpenAIResponses(Provider):
    """OpenAI's Responses API, with nothing stored at the provider. `base_url` ends in `/v1`."""

    format = "openai-responses"
    vendor = OPENAI
    own_suffix = "/responses"
    format_quirks: ClassVar[Quirks] = {
        "fields": {
            "max_tokens": "max_output_tokens",
            "temperature": "temperature",
            "top_p": "top_p",
            "parallel_tool_calls": "parallel_tool_calls",
        },
        "body": {"store": False},
        "stream_body": {"stream": True},
        "reasoning": {
            "off": {"reasoning": {"effort": "none"}},
            **{
                level: {
                    "reasoning": {"effort": level, "summary": "auto"},
                    "include": ["reasoning.encrypted_content"],
                }
                for level in LEVELS
            },
        },
        "tools": "yes",
        "strict_tools": True,
        "call_id": "[a-zA-Z0-9_-]{1,64}",
        "schema": "both",
        "dialect": "openai",
        "media": f"{_MEDIA}|audio/(wav|mpeg)|text/.+",
        "media_urls": _MEDIA,
        "result_media": _MEDIA,
        "file_ids": True,
        "image_detail": True,
    }

    def path(self, request: Request) -> str:
        return "/responses"

    def decoder(self, request: Request) -> ResponsesDecoder:
        return ResponsesDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = {"model": self.model, **self.start_body(request)}
        if "preset" in body:  # Perplexity's, which chooses the model.
            del body["model"]
        if request.tools:
            # Left unset, `strict` is on and makes every optional argument required.
            body["tools"] = [
                {"type": "function", **tool.summary(), "parameters": tool.parameters, "strict": tool.strict}
                for tool in request.tools
            ] + body.get("tools", [])
        if choice := request.tool_choice:
            is_mode = choice in ("auto", "none", "required")
            body["tool_choice"] = choice if is_mode else {"type": "function", "name": choice}
        if request.output is not None and request.schema is not None:
            wanted = {"name": request.output.name, "schema": request.schema, "strict": request.strict}
            body["text"] = {"format": {"type": "json_schema", **wanted}}
        # Not `instructions`, which some models place after the input and outside the cached prefix.
        items = [_message("system", request.system)] if request.preamble else []
        for message in request.messages:
            if type(message.content) is str:
                items.append({"type": "message", "role": message.role, "content": message.content})
            else:
                items += _items(request, message)
        body["input"] = items
        return body


def _message(role: str, content: Any) -> dict[str, Any]:
    return {"type": "message", "role": role, "content": content}


def _items(request: Request, message: ChatMessage) -> Iterator[dict[str, Any]]:
    if message.role in ("user", "system"):
        yield _message(message.role, _content(message.parts))
        return
    parts = list(message.parts)
    # A token limit can cut an answer there, and such an item is refused with nothing after it.
    while isinstance(last := parts[-1], Reasoning) and _item(last).get("type") == "reasoning":
        parts.pop()
        request.note("reasoning_dropped", "reasoning that no answer followed was left out")
    for plain, run in groupby(parts, lambda part: isinstance(part, Text) and part.replay is None):
        if plain:
            yield _message("assistant", ChatMessage("assistant", list(run)).text)
        else:
            yield from map(_item, run)


def _item(part: Part) -> dict[str, Any]:
    if isinstance(part, ToolResult):
        return {"type": "function_call_output", "call_id": part.call_id, "output": _content(part.parts)}
    assert not isinstance(part, Media)
    own = part.replay.data if part.replay else {}
    match part:
        case Text():
            return _message("assistant", part.text) | own
        case ToolCall():
            return {
                "type": "function_call",
                "call_id": part.id,
                "name": part.name,
                "arguments": part.arguments_json,
            } | own
        case Reasoning():
            return own | {"content": part.text} if own.get("phase") == "commentary" else own


def _content(parts: Sequence[Part]) -> str | list[dict[str, Any]]:
    if all(isinstance(part, Text) for part in parts):
        return paragraphs(parts)
    return [_input_part(part) for part in parts if isinstance(part, Text | Media)]


def _input_part(part: Text | Media) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.file_id:
        return {"type": "input_file", "file_id": part.file_id}
    if part.kind == "image":
        return {"type": "input_image", "image_url": media_url(part), "detail": part.detail or "auto"}
    if part.kind == "audio":
        return {"type": "input_audio", "audio_url": media_url(part)}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    name = part.filename or ("file.pdf" if part.kind == "pdf" else "file.txt")
    return {"type": "input_file", "filename": name, "file_data": media_url(part)}
