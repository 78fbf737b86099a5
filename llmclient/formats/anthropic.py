"""Anthropic's Messages format: requests, replies, token counts and the list of models."""

from datetime import UTC, datetime
from typing import Any, ClassVar, assert_never

import msgspec

from llmclient import codec
from llmclient.core.citations import Citation
from llmclient.core.messages import (
    Cache,
    ChatMessage,
    Document,
    Media,
    Part,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    exact_arguments,
    own_data,
)
from llmclient.core.prices import dollars
from llmclient.core.provider_parts import dict_of, dicts_of, from_anthropic
from llmclient.core.provider_tools import WebFetch
from llmclient.core.response import Usage, add_counts
from llmclient.formats.claude import MOST_MARKS, STOP_REASONS, cache_control, fit_budget, put_long_marks_first
from llmclient.providers import citing
from llmclient.providers.base import BearerToken, Provider
from llmclient.providers.decoder import Decoder, malformed, reader
from llmclient.providers.draft import Slot
from llmclient.providers.failures import classify, read_finish
from llmclient.providers.lookups.counting import Counter, counter, only
from llmclient.providers.lookups.listing import Lister, lister, read_data_page
from llmclient.providers.vendors import VENDORS
from llmclient.translate.grounding import fetched_sources, native_sources
from llmclient.translate.history import unsupported
from llmclient.translate.models import ADAPTIVE
from llmclient.translate.quirks import WEB_IMAGES, Quirks
from llmclient.translate.request import Request

_MEDIA = f"{WEB_IMAGES}|application/pdf"
_CITED = {"enabled": True}
_CONTAINER = "_container"  # Kept in the replay of the call that ran in it.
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
            "top_k": "top_k",
            "service_tier": "service_tier",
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

    def decoder(self, request: Request) -> Decoder:
        return AnthropicDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = {"model": self.model, **self.start_body(request)}
        if "budget_tokens" in body.get("thinking", ()):
            fit_budget(request, body)
        if request.schema is not None:
            wanted = {"type": "json_schema", "schema": request.schema}
            body["output_config"] = {**body.get("output_config", {}), "format": wanted}
        marked: list[dict[str, Any]] = []
        if request.tools or request.tool_specs:
            _add_tools(request, body, marked)
        if request.preamble:
            body["system"] = _system(request, marked)
        body["messages"] = _turns(request.messages, marked)
        if request.documents or request.tool_specs:
            _ground(request, body)
        if request.cache:
            _mark(body, request.cache, marked)  # Marks the last block without changing the history's bytes.
        if marked:
            for block in marked[:-MOST_MARKS]:
                del block["cache_control"]
                request.note(
                    "cache_mark_dropped", f"an early cache mark was left out: {MOST_MARKS} are allowed"
                )
            put_long_marks_first(request, [block["cache_control"] for block in marked[-MOST_MARKS:]])
        return body


def _add_tools(request: Request, body: dict[str, Any], marked: list[dict[str, Any]]) -> None:
    body["tools"] = [{**tool.summary(), "input_schema": tool.parameters} for tool in request.tools]
    for tool, block in zip(request.tools, body["tools"], strict=True):
        if cache := tool.cache or (tool is request.tools[-1] and not request.preamble and request.cache):
            _mark(block, cache, marked)
    body["tools"][:0] = request.tool_specs  # First, so that a cache mark on the last tool covers them.
    choice = request.tool_choice or "auto"
    wanted: dict[str, Any] = (
        {"type": _CHOICES[choice]} if choice in _CHOICES else {"type": "tool", "name": choice}
    )
    if body.pop("parallel_tool_calls", None) is False and choice != "none":
        wanted["disable_parallel_tool_use"] = True
    if request.tool_choice or len(wanted) > 1:
        body["tool_choice"] = wanted


def _ground(request: Request, body: dict[str, Any]) -> None:
    """Turn citations on, and name the container in which code has run."""
    fetches = any(isinstance(tool, WebFetch) for tool in request.hosted_tools) and request.output is None
    blocks = [block for turn in body["messages"] for block in dicts_of(turn["content"])]
    blocks += [inner for b in blocks if b["type"] == "tool_result" for inner in dicts_of(b.get("content"))]
    documents = [block for block in blocks if block["type"] == "document"]
    if fetches or any("citations" in block for block in documents):
        for block in documents:  # Anthropic wants them on for every document or for none.
            block["citations"] = _CITED
    if fetches:
        body["tools"] = [
            {**t, "citations": _CITED} if t.get("name") == WebFetch.name else t for t in body["tools"]
        ]
    calls = [part for turn in request.messages for part in turn.parts if isinstance(part, ProviderToolCall)]
    kept = [container for call in calls if (container := own_data(call).get(_CONTAINER))]
    if kept and any("code_execution" in tool.name for tool in request.hosted_tools) and _is_alive(kept[-1]):
        body["container"] = kept[-1]["id"]


def _is_alive(container: dict[str, Any]) -> bool:
    try:
        return "id" in container and datetime.fromisoformat(container["expires_at"]) > datetime.now(UTC)
    except (KeyError, TypeError, ValueError):
        return False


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
        case Document():
            inner = part.content
            plain = {"type": "text", "media_type": "text/plain", "data": inner}
            block = {"type": "document", "source": plain if isinstance(inner, str) else _source(inner)}
            block |= {"citations": _CITED, **({"title": part.title[:500]} if part.title else {})}
            if part.url:
                block["context"] = f"URL: {part.url}"
        case ProviderToolCall() | ProviderToolResult():
            return {key: value for key, value in own_data(part).items() if key != _CONTAINER}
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
        case _:
            assert_never(part)
    if part.cache:
        _mark(block, part.cache, marked)
    return block


def _source(media: Media) -> dict[str, Any]:
    if media.file_id:
        return {"type": "file", "file_id": media.file_id}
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


_EVENTS = {b"", b"message", b"error", b"message_start", b"message_delta", b"message_stop"} | {
    b"content_block_start",
    b"content_block_delta",
    b"content_block_stop",
}


class _OutputDetails(msgspec.Struct):
    thinking_tokens: int | None = None


class _Writes(msgspec.Struct):
    ephemeral_1h_input_tokens: int | None = None


class _Usage(msgspec.Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None
    iterations: "list[_Usage] | None" = None
    cache_creation: _Writes | None = None
    cost: Any = None  # From OpenRouter.
    is_byok: Any = None
    service_tier: Any = None
    server_tool_use: Any = None


class _StopDetails(msgspec.Struct):
    explanation: str | None = None


class _Delta(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    citation: Any = None
    container: Any = None


class _Event(msgspec.Struct, gc=False):
    """A stream's event. A whole reply, and the `message` of the first event, have the later fields."""

    type: str | None = None
    index: int = 0
    delta: _Delta | None = None
    content_block: dict[str, Any] | None = None
    message: "_Event | str | None" = None
    error: Any = None
    id: Any = None
    model: str | None = None
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    usage: _Usage | None = None
    container: Any = None


_EVENT = reader(_Event)


class AnthropicDecoder(Decoder):
    _stop: _Delta | _Event | None = None
    _usage: _Usage | None = None
    _bare_call: Slot | None = None  # It ended with no arguments: what comes next shows whether it was cut.
    _text_start = 0  # Where the open text block begins in the answer.
    _cited: list[dict[str, Any]] | None = None  # That block's citations.
    _sources: list[Citation] | None = None
    _code_call: dict[str, Any] | None = None  # The last block that ran code.
    _container: Any = None
    _searches = 0

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._calls: dict[int, Slot] = {}
        self._blocks: dict[
            int, tuple[dict[str, Any], list[str]]
        ] = {}  # With their signature or input so far.

    def on_event(self, name: bytes, data: bytes) -> None:
        if name not in _EVENTS:
            return
        try:
            event = _EVENT.decode(data)
        except codec.MALFORMED as error:
            event = codec.decode_lenient(error, data, _EVENT)
        kind = event.type or name.decode()
        if kind == "content_block_delta" and (delta := event.delta) is not None:
            if delta.text:
                self.draft.text(delta.text)
            else:
                self._on_delta(event.index, delta, data)
        elif event.error or kind == "error":
            raise classify(codec.decode(data, codec.ANY))
        elif kind == "content_block_start":
            self._start_block(event.index, event.content_block or {})
        elif kind == "content_block_stop":
            self._end_block(event.index)
        elif kind == "message_start" and isinstance(event.message, _Event):
            self._on_message(event.message)
        elif kind == "message_delta":
            self._stop = event.delta or self._stop
            self._container = (event.delta and event.delta.container) or self._container
            self._count(event.usage)
        elif kind == "message_stop":
            self._finish()
        elif kind in ("", "message") and (event.content is not None or event.stop_reason):
            self._on_message(event)
            self._finish()

    def is_foreign(self, event: dict[str, Any]) -> bool:
        return event["type"].encode() not in _EVENTS

    def _on_message(self, message: _Event) -> None:
        self.draft.model = message.model
        self.draft.response_id = message.id if isinstance(message.id, str) else None
        self._stop, self._container = message, message.container
        self._count(message.usage)
        for index, block in enumerate(message.content or ()):
            self._start_block(index, block)
            if self._blocks or self._cited:  # Plain text leaves nothing to end.
                self._end_block(index)

    def _start_block(self, index: int, block: dict[str, Any]) -> None:
        draft = self.draft
        if self._bare_call is not None:
            draft.end_call(self._bare_call)
            self._bare_call = None
        kind = block.get("type")
        if kind == "text":
            self._text_start = draft.length() if index else 0
            if "citations" in block:
                self._cited = dicts_of(block["citations"])
            draft.text(block.get("text") or "")
            return
        if kind == "tool_use":
            self._calls[index] = draft.start_call(block.get("id"), block.get("name"))
        elif kind == "thinking":
            draft.split()
            draft.reasoning(block.get("thinking") or "")
        elif kind and not str(kind).endswith(("_tool_use", "_tool_result")):
            draft.opaque(block)  # Such as redacted thinking.
        self._blocks[index] = (block, [])

    def _on_delta(self, index: int, delta: _Delta, data: bytes) -> None:
        if delta.thinking:
            self.draft.reasoning(delta.thinking)
        elif delta.citation:
            self._cited = self._cited or []
            self._cited += dicts_of([delta.citation])
            self.draft.progressed = True
        elif index in self._calls:
            self.draft.add_arguments(self._calls[index], delta.partial_json or "")
        elif (fragment := delta.signature or delta.partial_json) and index in self._blocks:
            self._blocks[index][1].append(fragment)
            self.draft.progressed = True
        elif index in self._blocks and self._blocks[index][0].get("type") != "thinking":
            self._extend_block(self._blocks[index][0], codec.decode(data, codec.OBJECT)["delta"])

    def _extend_block(self, block: dict[str, Any], delta: dict[str, Any]) -> None:
        """A delta of a block that we do not know adds to the block's fields of the same names."""
        for name, value in delta.items():
            if name not in ("type", "partial_json"):
                # Taken out first, so that Python can grow the string in place.
                known = block.pop(name, None)
                if isinstance(known, str) and isinstance(value, str):
                    known += value
                    value = known
                block[name] = value
        self.draft.progressed = True

    def _end_block(self, index: int) -> None:
        if self._cited:
            self._cite(self._cited)
        block, fragments = self._blocks.pop(index, ({}, []))
        if (call := self._calls.pop(index, None)) is not None:
            if not call.pieces and block.get("input"):
                call.pieces.append(codec.as_received(block["input"]))
            if call.pieces:
                self.draft.end_call(call)
            else:
                self._bare_call = call
        elif block.get("type") == "thinking":
            if signature := "".join(fragments) or block.get("signature"):
                self.draft.sign(Reasoning, {"signature": signature})
        elif block:
            if fragments:
                try:
                    block["input"] = codec.fix_surrogates(codec.decode("".join(fragments), codec.ANY))
                except codec.MALFORMED:
                    block["input"] = {}
            self._on_tool_work(block)

    def _on_tool_work(self, block: dict[str, Any]) -> None:
        if (part := from_anthropic(block)) is None:
            return
        self.draft.tool_work(part, block)
        if isinstance(part, ProviderToolCall):
            self._code_call = block if part.name == "code_execution" else self._code_call
        elif part.name == "web_fetch":
            self._known_sources().extend(fetched_sources(part))
        elif part.name == "web_search" and not part.is_error:  # The usage comes only at the end.
            self._searches += 1
            self.draft.count_searches(self._searches)

    def _known_sources(self) -> list[Citation]:
        if self._sources is None:
            self._sources = native_sources(self.request)
        return self._sources

    def _cite(self, cited: list[dict[str, Any]]) -> None:
        self._cited, sources = None, self._known_sources()
        self.draft.cite_since(self._text_start, [citing.from_anthropic(each, sources) for each in cited])

    def _count(self, usage: _Usage | None) -> None:
        if usage is None:
            return
        if (known := self._usage) is not None:  # Counts are running totals, and a later event may omit some.
            pairs = zip(msgspec.structs.astuple(usage), msgspec.structs.astuple(known), strict=True)
            usage = _Usage(*[old if new is None else new for new, old in pairs])
        self._usage = usage
        total = _read_usage(usage)
        if usage.iterations:
            summed = sum(map(_read_usage, usage.iterations), Usage())
            total = msgspec.structs.replace(summed, reasoning_tokens=total.reasoning_tokens)
        self.draft.usage = total
        if usage.server_tool_use:
            billed = citing.whole_number(dict_of(usage.server_tool_use).get("web_search_requests"))
            self.draft.count_searches(billed or 0)
        self.draft.served_at(usage.service_tier)
        if usage.cache_creation is not None:
            self.draft.hour_write_tokens = usage.cache_creation.ephemeral_1h_input_tokens or 0
        if usage.cost is not None and not usage.is_byok:
            self.draft.cost = dollars(usage.cost)

    def _finish(self) -> None:
        draft, stop = self.draft, self._stop
        raw = stop.stop_reason if stop else None
        reason = STOP_REASONS.get(raw) or read_finish(raw or "")
        for index in list(self._blocks):
            self._end_block(index)
        if self._cited:
            self._cite(self._cited)
        if self._code_call is not None and isinstance(self._container, dict):
            self._code_call[_CONTAINER] = self._container
        draft.is_paused = raw == "pause_turn"
        if raw is None and draft.is_empty:
            raise malformed("the reply holds no answer", "no_answer")
        if raw == "refusal" and stop and stop.stop_details and not draft.message().text:
            draft.text(stop.stop_details.explanation or "")
        draft.finish(reason, raw)


def _read_usage(usage: _Usage) -> Usage:
    read, written = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
    details = usage.output_tokens_details
    total = add_counts(usage.input_tokens, read, written)
    return Usage(total, usage.output_tokens, read, written, details.thinking_tokens if details else None)


@counter.register
def _counter(provider: Anthropic) -> Counter:
    fields = "model messages system tools tool_choice thinking output_config cache_control"
    return Counter("/v1/messages/count_tokens", only(fields), "input_tokens")


@lister.register
def _lister(provider: Anthropic) -> Lister:
    return Lister("/v1/models?limit=1000", read_data_page, "after_id")
