"""Requests in Anthropic's Messages format."""

import math
from typing import Any, ClassVar

from llmclient.core.media import Cache, Media
from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolCall, ToolResult
from llmclient.providers.anthropic.decoder import AnthropicDecoder
from llmclient.providers.base import BearerToken, Provider
from llmclient.providers.models import ADAPTIVE
from llmclient.providers.quirks import WEB_IMAGES, Quirks
from llmclient.providers.request import Request
from llmclient.providers.shared.history import unsupported
from llmclient.providers.tool_calls import exact_arguments
from llmclient.providers.vendors import VENDORS

_LEAST_BUDGET = 1024
_MOST_MARKS = 4
_MEDIA = f"{WEB_IMAGES}|application/pdf"
_CHOICES = {"auto": "auto", "required": "any", "none": "none"}


class Anthropic(Provider):
    """Anthropic's Messages API, and servers that copy it. `base_url` is the bare origin."""

    format = "anthropic"
    vendor = VENDORS["anthropic"]
    own_suffix = "/v1(/messages)?"
    # The later version refuses sampling settings on every model.
    format_headers: ClassVar = {"anthropic-version": "2023-06-01"}
    format_quirks: ClassVar[Quirks] = {
        "native_system": "after_user",
        "fields": {
            "max_tokens": "max_tokens",
            "temperature": "temperature",
            "top_p": "top_p",
            "stop": "stop_sequences",
            "parallel_tool_calls": "parallel_tool_calls",
        },
        "max_temperature": 1,
        "blank_stops": False,
        # The field is required. These suit any model that a deployment's name may hide.
        "default_tokens": 16_384,
        "default_reasoning_tokens": 32_000,
        "stream_above": 21_333,  # Anthropic wants a stream for what may take over ten minutes.
        "prefill": "trimmed",
        "cache_marks": True,
        "plain_argument_names": True,
        "stream_body": {"stream": True},
        "reasoning": {"off": {"thinking": {"type": "disabled"}}, **ADAPTIVE},
        "binds_prefix": True,
        "tools": "yes",
        "call_id": "[a-zA-Z0-9_-]+",
        "error_flag": True,
        "schema": "both",
        "dialect": "anthropic",
        "media": f"{_MEDIA}|text/.+",
        "media_urls": _MEDIA,
        "result_media": _MEDIA,
    }

    def path(self, request: Request) -> str:
        return "/v1/messages"

    def auth_headers(self, key: str) -> dict[str, str]:
        return super().auth_headers(key) if isinstance(key, BearerToken) else {"x-api-key": key}

    def decoder(self, request: Request) -> AnthropicDecoder:
        return AnthropicDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = {"model": self.model, **self.start_body(request)}
        if "budget_tokens" in body.get("thinking", ()):
            fit_budget(request, body)
        if request.schema is not None:
            wanted = {"type": "json_schema", "schema": request.schema}
            body["output_config"] = {**body.get("output_config", {}), "format": wanted}
        marked: list[dict[str, Any]] = []
        if request.tools:
            _add_tools(request, body, marked)
        if request.preamble:
            body["system"] = _system(request, marked)
        body["messages"] = _turns(request.messages, marked)
        if request.cache:
            _mark(body, request.cache, marked)  # Marks the last block without changing the history's bytes.
        if marked:
            for block in marked[:-_MOST_MARKS]:
                del block["cache_control"]
                request.note(
                    "cache_mark_dropped", f"an early cache mark was left out: {_MOST_MARKS} are allowed"
                )
            put_long_marks_first(request, [block["cache_control"] for block in marked[-_MOST_MARKS:]])
        return body


def cache_control(cache: Cache, kind: str = "ephemeral") -> dict[str, Any]:
    return {"type": kind} if cache is True else {"type": kind, "ttl": cache}


def put_long_marks_first(request: Request, marks: list[dict[str, Any]]) -> None:
    """Claude refuses a one-hour mark after a shorter one. All before it is billed for the hour anyway."""
    last_long = max((at for at, mark in enumerate(marks) if mark.get("ttl") == "1h"), default=0)
    for mark in marks[:last_long]:
        if mark.get("ttl") != "1h":
            mark["ttl"] = "1h"
            request.note_once("cache_mark_lengthened", "a cache mark before a one-hour mark was made as long")


def fit_budget(request: Request, body: dict[str, Any]) -> None:
    budget, limit = body["thinking"]["budget_tokens"], request.settings.get("max_tokens", math.inf)
    if not _tool_loop_has_thinking(request.messages):
        del body["thinking"]
        request.note("setting_dropped", "reasoning was left out: it cannot start inside a tool loop")
    elif limit <= _LEAST_BUDGET:
        del body["thinking"]
        request.note("setting_dropped", f"reasoning was left out: it needs max_tokens over {_LEAST_BUDGET}")
    elif limit <= budget:
        body["thinking"] = {"type": "enabled", "budget_tokens": max(_LEAST_BUDGET, limit // 2)}
        request.note("setting_clamped", "the reasoning budget was lowered to fit max_tokens")


def _tool_loop_has_thinking(messages: list[ChatMessage]) -> bool:
    """With a thinking budget, the assistant turn that began the current tool loop must start with a block."""
    first = None
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.role == "assistant":
            first = message
        # A user turn that follows results is sent with them, so the loop goes on.
        elif message.role == "user" and (index == 0 or messages[index - 1].role != "tool"):
            break
    return first is None or isinstance(first.parts[0], Reasoning)


def _add_tools(request: Request, body: dict[str, Any], marked: list[dict[str, Any]]) -> None:
    body["tools"] = [{**tool.summary(), "input_schema": tool.parameters} for tool in request.tools]
    for tool, block in zip(request.tools, body["tools"], strict=True):
        if cache := tool.cache or (tool is request.tools[-1] and not request.preamble and request.cache):
            _mark(block, cache, marked)
    choice = request.tool_choice or "auto"
    wanted: dict[str, Any] = (
        {"type": _CHOICES[choice]} if choice in _CHOICES else {"type": "tool", "name": choice}
    )
    if body.pop("parallel_tool_calls", None) is False and choice != "none":
        wanted["disable_parallel_tool_use"] = True
    if request.tool_choice or len(wanted) > 1:
        body["tool_choice"] = wanted


def _system(request: Request, marked: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if not request.cache and not any([part.cache for part in request.preamble]):
        return request.system
    blocks = [_block(part, marked) for part in request.preamble]
    if request.cache and "cache_control" not in blocks[-1]:
        _mark(blocks[-1], request.cache, marked)
    return blocks


def _turns(messages: list[ChatMessage], marked: list[dict[str, Any]]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    previous = None
    for message in messages:
        role = message.role
        if previous == "tool" and role == "user":  # Results are a user turn, and roles must alternate.
            turns[-1]["content"] += [_block(part, marked) for part in message.parts]
        elif type(message.content) is str:
            turns.append({"role": role, "content": message.content})
        else:
            blocks = [_block(part, marked) for part in message.parts]
            turns.append({"role": "user" if role == "tool" else role, "content": blocks})
        previous = role
    return turns


def _block(part: Part, marked: list[dict[str, Any]]) -> dict[str, Any]:
    block: dict[str, Any]
    match part:
        case Text():
            block = {"type": "text", "text": part.text}
        case Media():
            block = {"type": "image" if part.kind == "image" else "document", "source": _source(part)}
        case ToolResult():
            content = (
                part.content if isinstance(part.content, str) else [_block(p, marked) for p in part.parts]
            )
            block = {"type": "tool_result", "tool_use_id": part.call_id}
            if content:
                block["content"] = content
            if part.is_error:
                block["is_error"] = True
        case ToolCall():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": exact_arguments(part)}
        case Reasoning():
            assert part.replay is not None  # Only this endpoint's own reasoning gets this far.
            data = part.replay.data
            return data if "type" in data else {"type": "thinking", "thinking": part.text, **data}
    if part.cache:
        _mark(block, part.cache, marked)
    return block


def _source(media: Media) -> dict[str, Any]:
    if media.data is None:
        return {"type": "url", "url": media.url}
    if media.kind == "text":
        try:
            return {"type": "text", "media_type": "text/plain", "data": media.data.decode("utf-8-sig")}
        except UnicodeDecodeError:
            raise unsupported("a text file that is not UTF-8") from None
    return {"type": "base64", "media_type": media.media_type, "data": media.data}


def _mark(block: dict[str, Any], cache: Cache, marked: list[dict[str, Any]]) -> None:
    block["cache_control"] = cache_control(cache)
    marked.append(block)
