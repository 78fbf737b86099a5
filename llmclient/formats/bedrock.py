"""Bedrock's Converse format: requests, their turns and blocks, and replies."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias, assert_never
from urllib.parse import quote

import msgspec

from llmclient import codec
from llmclient.core.citations import Citation
from llmclient.core.messages import (
    Cache,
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
    longest_mark,
    own_data,
)
from llmclient.core.provider_parts import dicts_of, from_converse
from llmclient.core.response import FinishReason, Usage, add_counts
from llmclient.core.settings import merge
from llmclient.errors import BAD_ANSWER, ProviderError
from llmclient.formats.claude import MOST_MARKS, cache_control, fit_budget, put_long_marks_first
from llmclient.formats.claude import STOP_REASONS as ANTHROPIC_STOP_REASONS
from llmclient.framing import FAILURE, EventStream, Framer, WholeBody
from llmclient.providers import citing
from llmclient.providers.base import Provider
from llmclient.providers.decoder import Decoder, malformed, reader
from llmclient.providers.draft import Slot
from llmclient.providers.failures import classify, read_finish
from llmclient.translate.grounding import native_sources
from llmclient.translate.history import unsupported
from llmclient.translate.models import CONVERSE_FIELDS
from llmclient.translate.quirks import Quirks, same_names
from llmclient.translate.request import Request

Block: TypeAlias = dict[str, Any]

_OFFICE = "application/vnd.openxmlformats-officedocument"
# The block and the format of each media type. Any other text is a "txt" document.
MEDIA = {
    **{f"image/{name}": ("image", name) for name in ("png", "jpeg", "gif", "webp")},
    **{f"video/{name}": ("video", name) for name in ("mp4", "webm", "mpeg")},
    **{f"audio/{name}": ("audio", name) for name in ("wav", "aac", "flac", "mp4", "ogg", "opus", "webm")},
    "audio/mpeg": ("audio", "mp3"),
    "video/quicktime": ("video", "mov"),
    "video/x-matroska": ("video", "mkv"),
    "video/x-flv": ("video", "flv"),
    "video/x-ms-wmv": ("video", "wmv"),
    "video/3gpp": ("video", "three_gp"),
    "application/pdf": ("document", "pdf"),
    "application/msword": ("document", "doc"),
    "application/vnd.ms-excel": ("document", "xls"),
    f"{_OFFICE}.wordprocessingml.document": ("document", "docx"),
    f"{_OFFICE}.spreadsheetml.sheet": ("document", "xlsx"),
    "text/csv": ("document", "csv"),
    "text/html": ("document", "html"),
    "text/markdown": ("document", "md"),
}


class Content:
    """Writes one request's blocks. Ask in the order of the cached prefix: tools, system text, turns."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._documents = 0
        # Claude wants citations on for every document or for none.
        parts = [part for turn in request.messages for part in turn.parts] if request.documents else []
        self._cites = any(isinstance(part, Document) for part in parts)
        self._marks: list[tuple[list[Block], int, Cache, str | None]] = []

    def mark(self, blocks: list[Block], cache: Cache, kind: str | None = None) -> None:
        """Ask for a cache point after these blocks as they are now. `kind` is given outside the turns."""
        self._marks.append((blocks, len(blocks), cache, kind))

    def system(self) -> list[Block]:
        request, blocks = self._request, []
        for part in request.preamble:
            blocks.append({"text": part.text})
            if cache := part.cache or (len(blocks) == len(request.preamble) and request.cache):
                self.mark(blocks, cache, "system")
        return blocks

    def turns(self) -> list[Block]:
        turns: list[Block] = []
        previous = None
        for message in self._request.messages:
            role, content = message.role, message.content
            if previous == "tool" and role == "user":  # Results are a user turn, and roles must alternate.
                self._add(turns[-1]["content"], message.parts, after_results=True)
            elif type(content) is str:
                turns.append({"role": role, "content": [{"text": content}]})
            else:
                blocks = self._add([], message.parts, after_results=False)
                turns.append({"role": "user" if role == "tool" else role, "content": blocks})
            previous = role
        if self._request.cache:
            self.mark(turns[-1]["content"], self._request.cache)
        return turns

    def place_cache_points(self) -> None:
        """Put each point after the last block, up to its mark, that this model lets one follow."""
        if not self._marks:
            return
        request = self._request
        allowed = request.quirks["cache_points"]
        if not allowed:
            return request.note("setting_dropped", "caching was left out: this model takes no cache points")
        places: dict[tuple[int, int], tuple[list[Block], Cache]] = {}
        latest: list[Block] = []
        searched = 0
        for blocks, end, cache, kind in self._marks:
            if blocks is not latest:
                latest, searched = blocks, 0
            fitting = (n for n in range(end, searched, -1) if (kind or _kind(blocks[n - 1])) in allowed)
            if at := next(fitting, 0):
                places[id(blocks), at] = blocks, cache
            if at and at < end:
                request.note("cache_mark_moved", "a cache mark was moved back to a part that it may follow")
            elif not at and end > searched:
                request.note("cache_mark_dropped", "a cache mark was left out: this model takes none there")
            searched = end
        points: list[Block] = []
        for count, ((_, at), (blocks, cache)) in enumerate(reversed(places.items())):
            if count >= MOST_MARKS:
                request.note(
                    "cache_mark_dropped", f"an early cache mark was left out: {MOST_MARKS} are allowed"
                )
                continue
            if cache == "1h" and not request.quirks["cache_ttl"]:
                request.note_once("setting_dropped", "a cache mark's ttl was left out: this model takes none")
            points.insert(0, cache_control(cache if request.quirks["cache_ttl"] else True, "default"))
            blocks.insert(at, {"cachePoint": points[0]})
        put_long_marks_first(request, points)

    def _add(self, blocks: list[Block], parts: tuple[Part, ...], after_results: bool) -> list[Block]:
        request = self._request
        last_result = blocks[-1]["toolResult"]["content"] if after_results else None
        has_document = has_text = False
        for part in parts:
            block = self._block(part)
            [kind] = block
            if last_result is not None and not re.fullmatch(request.quirks["beside_results"], kind):
                if isinstance(part, Media) and not re.fullmatch(
                    request.quirks["result_media"], part.media_type
                ):
                    raise unsupported(f"{part.media_type} in or straight after a tool result")
                request.note("part_moved", f"a user's {kind} was put in the tool result that it follows")
                last_result.append(block)
            else:
                blocks.append(block)
                has_document, has_text = has_document or kind == "document", has_text or kind == "text"
            if cache := getattr(part, "cache", False):
                self.mark(blocks, cache)
        if has_document and not has_text:
            request.note("text_added", "a document was given a line of text, without which it is refused")
            blocks.append({"text": "(Attached.)"})
        return blocks

    def _block(self, part: Part) -> Block:
        match part:
            case Text():
                return {"text": part.text}
            case Media():
                return self._media(part)
            case Document():
                inner = part.content
                block = self._media(
                    Media("text/plain", inner.encode(errors="replace")) if isinstance(inner, str) else inner
                )
                about = [
                    f"{name}: {value}" for name, value in (("Title", part.title), ("URL", part.url)) if value
                ]
                return {"document": block["document"] | {"context": "\n".join(about)}} if about else block
            case ProviderToolCall() | ProviderToolResult():
                return own_data(part)
            case ToolCall():
                return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": exact_arguments(part)}}
            case ToolResult():
                content = [self._block(item) for item in part.parts] if part.content else []
                flagged = part.is_error and self._request.quirks["error_flag"]
                status = {"status": "error"} if flagged else {}
                return {"toolResult": {"toolUseId": part.call_id, "content": content, **status}}
            case Reasoning():
                assert part.replay is not None  # Only this endpoint's own reasoning gets this far.
                data = part.replay.data
                if "signature" not in data:
                    return data
                return {"reasoningContent": {"reasoningText": {"text": part.text, **data}}}
            case _:
                assert_never(part)

    def _media(self, media: Media) -> Block:
        if media.media_type not in MEDIA and media.kind != "text":
            raise unsupported(media.media_type)
        kind, name = MEDIA.get(media.media_type, ("document", "txt"))
        source = {"s3Location": {"uri": media.url}} if media.data is None else {"bytes": media.data}
        fields: Block = {"format": name, "source": source}
        if kind == "document":
            # Names must differ, allow few characters and are read by the model, so a file's own is not used.
            self._documents += 1
            fields["name"] = f"Document {self._documents}"
            if self._cites:
                fields["citations"] = {"enabled": True}
                if media.kind == "text" and media.data:  # Bytes are not cited.
                    fields |= {"format": "txt", "source": {"text": media.data.decode(errors="replace")}}
        return {kind: fields}


def _kind(block: Block) -> str:
    return block["document"]["format"] if "document" in block else next(iter(block))


_MEDIA = "|".join([*map(re.escape, MEDIA), "text/.+"])
_RETIRED = "Used earlier in this conversation. It is no longer available: do not call it."
_ANY_INPUT = {"type": "object", "properties": {}}


class Converse(Provider):
    """The Converse format alone. `Bedrock` adds AWS's hosts and credentials.

    What the `reasoning` and `no_calls_body` quirks hold goes to the model as `additionalModelRequestFields`.
    """

    format = "bedrock"
    format_quirks: ClassVar[Quirks] = {
        "native_system": "nowhere",
        "fields": CONVERSE_FIELDS,
        "service_tiers": same_names("default", "flex", "priority"),
        "max_temperature": 1,
        "blank_stops": False,
        "cache_marks": True,  # `cache_points` says where each model takes them.
        "may_cut_prompt": False,
        "binds_prefix": True,
        "tools": "yes",
        "call_id": "[a-zA-Z0-9_-]{1,64}",  # Converse also takes "." and ":", but Claude behind it does not.
        "dialect": "anthropic",
        "media": _MEDIA,
        "media_urls": _MEDIA,
        "url_schemes": ("s3",),
    }

    def path(self, request: Request) -> str:
        return f"/model/{quote(self.model, safe='')}/converse{'-stream' if request.stream else ''}"

    def decoder(self, request: Request) -> Decoder:
        return ConverseDecoder(request, may_call=_may_call(request) or not _called(request))

    def body(self, request: Request) -> dict[str, Any]:
        body, content = self.start_body(request), Content(request)
        own_fields = {} if request.effort is None else _take_reasoning(request, request.effort, body)
        if tools := [*map(dict, request.tool_specs), *_tools(request)]:
            body["toolConfig"] = _tool_config(request, tools, content)
            if not _may_call(request) and not request.tool_specs:
                own_fields.update(request.quirks["no_calls_body"])
        if request.schema is not None and request.output is not None:
            wanted = {"name": request.output.name, "schema": codec.to_text(request.schema)}
            text_format = {"type": "json_schema", "structure": {"jsonSchema": wanted}}
            body = merge(body, {"outputConfig": {"textFormat": text_format}})
        if request.preamble:
            body["system"] = content.system()
        body["messages"] = content.turns()
        content.place_cache_points()
        return merge(body, {"additionalModelRequestFields": own_fields}) if own_fields else body


def _take_reasoning(request: Request, effort: str, body: dict[str, Any]) -> dict[str, Any]:
    fields = {name: body.pop(name) for name in request.quirks["reasoning"][effort] if name in body}
    if "budget_tokens" in fields.get("thinking", ()):
        fit_budget(request, fields)
    return fields


def _may_call(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def _called(request: Request) -> list[str]:
    """The names of the tools that the history calls."""
    turns = [message for message in request.messages if type(message.content) is not str]
    return list(dict.fromkeys(call.name for message in turns for call in message.tool_calls))


def _tools(request: Request) -> list[dict[str, Any]]:
    """Converse has no way to forbid calls, and refuses a history of calls unless tools are declared."""
    if _may_call(request) or (request.tools and (request.quirks["no_calls_body"] or _called(request))):
        return [_spec(tool.summary(), tool.parameters) for tool in request.tools]
    if request.tools:
        request.note("tools_dropped", "the tools were left out: this provider has no tool_choice='none'")
    if names := _called(request):
        request.note("tools_declared", "the tools that the history calls were declared, as unavailable")
    return [_spec({"name": name, "description": _RETIRED}, _ANY_INPUT) for name in names]


def _spec(summary: dict[str, str], schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"toolSpec": {**summary, "inputSchema": {"json": schema}}}


def _tool_config(request: Request, tools: list[dict[str, Any]], content: Content) -> dict[str, Any]:
    config: dict[str, Any] = {"tools": tools}
    choice = request.tool_choice
    if choice == "none" and not request.quirks["no_calls_body"]:
        request.note("setting_dropped", "tool_choice='none' was left out, and is only checked here")
    elif choice not in (None, "auto", "none"):
        config["toolChoice"] = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
    # A point in the middle of the tools would cache less, so the tools' marks go after the last.
    is_last_fixed = not request.preamble and "tools" in request.quirks["cache_points"]
    if cache := longest_mark([is_last_fixed and request.cache, *[tool.cache for tool in request.tools]]):
        content.mark(tools, cache, "tools")
    return config


STOP_REASONS: dict[str | None, FinishReason] = {
    **ANTHROPIC_STOP_REASONS,
    "guardrail_intervened": "content_filter",
    "content_filtered": "content_filter",
}
_EVENTS = {b"contentBlockStart", b"contentBlockDelta", b"contentBlockStop", b"messageStop", b"metadata"}


class _Writes(msgspec.Struct, rename="camel"):
    ttl: str | None = None
    input_tokens: int = 0


class _Usage(msgspec.Struct, rename="camel"):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None
    cache_details: list[_Writes] | None = None


class _Delta(msgspec.Struct, rename="camel", gc=False):
    text: str | None = None
    reasoning_content: dict[str, str | None] | None = None
    tool_use: dict[str, str | None] | None = None
    tool_result: list[Any] | None = None
    image: dict[str, Any] | None = None
    citation: dict[str, Any] | None = None


class _Event(msgspec.Struct, rename="camel", gc=False):
    """A stream's event. A whole reply has the later fields."""

    content_block_index: int = 0
    delta: _Delta | None = None
    start: dict[str, Any] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    service_tier: dict[str, Any] | None = None
    trace: dict[str, Any] | None = None
    output: dict[str, Any] | None = None


_EVENT = reader(_Event)


class ConverseDecoder(Decoder):
    _stop: _Event | None = None
    _bare_call: Slot | None = None  # It ended with no arguments: what comes next shows whether it was cut.
    _text_start = 0  # Where the open block begins in the answer.
    _claim_start = 0  # Where the last block of text began.
    _sources: list[Citation] | None = None
    _searches = 0

    def __init__(self, request: Request, may_call: bool) -> None:
        super().__init__(request)
        self._may_call = may_call
        self._cited: list[dict[str, Any]] = []  # The open block's citations.
        self._calls: dict[int, Slot] = {}
        # Other open blocks, each with the pieces so far of its signature, input, result or bytes.
        self._blocks: dict[int, tuple[dict[str, Any], list[Any]]] = {}

    def framer(self, head: bytes) -> Framer:
        return WholeBody() if head[0] in b"{[" else EventStream()

    def on_event(self, name: bytes, data: bytes) -> None:
        if name not in _EVENTS:
            if name.startswith(FAILURE):
                raise _failure(name.removeprefix(FAILURE), data)
            return
        event = codec.decode(data, _EVENT)
        if (delta := event.delta) is not None:
            if delta.text:
                self._end_bare_call()
                self.draft.text(delta.text)
            else:
                self._on_delta(event.content_block_index, delta)
        elif name == b"contentBlockStart":
            self._start_block(event.content_block_index, event.start or {})
        elif name == b"contentBlockStop":
            self._end_block(event.content_block_index)
        elif name == b"messageStop":
            self._stop = event  # The usage is still to come.
            self.draft.progressed = self.draft.progressed or not self.draft.is_empty
        elif name == b"metadata":
            self._on_metadata(event)
            self.on_end()

    def on_body(self, data: bytes) -> None:
        reply = codec.decode(data, _EVENT)
        if reply.output is None and reply.stop_reason is None:
            return
        self._on_metadata(reply)
        message = (reply.output or {}).get("message") or {}
        for index, block in enumerate(message.get("content") or ()):
            self._on_block(index, block)
        self._stop = reply

    def on_end(self) -> None:
        if self._stop is None:
            return
        raw = self._stop.stop_reason
        reason = STOP_REASONS.get(raw) or read_finish(raw or "")
        for index in list(self._blocks):
            self._end_block(index)
        if self._cited:
            self._end_text()
        if raw is None and self.draft.is_empty:
            raise malformed("the reply holds no answer", "no_answer")
        self.draft.finish(reason, raw)

    def _on_metadata(self, event: _Event) -> None:
        if (usage := event.usage) is not None:
            read, written = usage.cache_read_input_tokens, usage.cache_write_input_tokens
            total = add_counts(usage.input_tokens, read, written)
            self.draft.usage = Usage(total, usage.output_tokens, read, written)
            if details := usage.cache_details:
                self.draft.hour_write_tokens = sum(item.input_tokens for item in details if item.ttl == "1h")
        self.draft.served_at((event.service_tier or {}).get("type"))
        if routed := ((event.trace or {}).get("promptRouter") or {}).get("invokedModelId"):
            self.draft.model = routed.rpartition("/")[2]

    def _on_block(self, index: int, block: dict[str, Any]) -> None:
        """One block of a whole reply."""
        if "text" in block or "citationsContent" in block:
            self._end_bare_call()
            for piece in [block] if "text" in block else block["citationsContent"].get("content") or ():
                self.draft.text(piece.get("text") or "")
            if "citationsContent" in block:
                self._cited = dicts_of(block["citationsContent"].get("citations"))
        elif (thought := block.get("reasoningContent")) is not None:
            self._on_delta(index, _Delta(reasoning_content=thought.get("reasoningText") or thought))
        else:
            self._start_block(index, block)
        self._end_block(index)

    def _start_block(self, index: int, block: dict[str, Any]) -> None:
        self._end_bare_call()
        call = block.get("toolUse")
        if call is not None and call.get("type") != "server_tool_use":
            if not self._may_call:
                raise malformed("the model called a tool, though it was offered none", BAD_ANSWER)
            slot = self._calls[index] = self.draft.start_call(call.get("toolUseId"), call.get("name"))
            if call.get("input"):
                slot.pieces.append(codec.as_received(call["input"]))
        elif block.keys() & {"toolUse", "toolResult"}:
            self._blocks[index] = (block, [])  # The provider's own tools at work.
        elif "image" in block:
            self._blocks[index] = (block, [])
            self._on_delta(index, _Delta(image=block["image"]))
        elif block:
            self.draft.opaque(block)

    def _on_delta(self, index: int, delta: _Delta) -> None:
        draft = self.draft
        piece: Any = None
        if (thought := delta.reasoning_content) is not None:
            if index not in self._blocks:  # No event starts such a block.
                self._end_bare_call()
                draft.split()
                self._blocks[index] = ({}, [])
            draft.reasoning(thought.get("text") or "")
            if hidden := thought.get("redactedContent"):
                draft.opaque({"reasoningContent": {"redactedContent": hidden}})
            piece = thought.get("signature")
        elif delta.tool_use is not None:
            piece = delta.tool_use.get("input")
            if index not in self._blocks:
                return draft.add_arguments(self._calls[index], piece or "")
        elif delta.citation is not None:
            self._cited.append(delta.citation)
        elif delta.image is not None:
            piece = msgspec.convert((delta.image.get("source") or {}).get("bytes", ""), bytes)
        if pieces := [piece] if piece else delta.tool_result:
            self._blocks[index][1].extend(pieces)
            draft.progressed = True

    def _end_block(self, index: int) -> None:
        if (call := self._calls.pop(index, None)) is not None:
            if "".join(call.pieces).strip() in ("", "{}"):
                call.pieces.clear()
                self._bare_call = call
            else:
                self.draft.end_call(call)
            return
        block, pieces = self._blocks.pop(index, ({}, []))
        if not (block or pieces):
            self._end_text()
        elif "toolResult" in block or "toolUse" in block:
            self._on_tool_work(block, pieces)
        elif not pieces:
            return
        elif "image" in block:
            kind = block["image"].get("format")
            if kind not in ("png", "jpeg", "gif", "webp"):
                raise malformed("the reply has an image of no known format")
            self.draft.media(Media(f"image/{kind}", b"".join(pieces)))
        else:
            self.draft.sign(Reasoning, {"signature": "".join(pieces)})

    def _end_text(self) -> None:
        """Claude's claim is inside its block. Nova's is the text before a block that has none."""
        if (end := self.draft.length()) > self._text_start:
            self._claim_start, self._text_start = self._text_start, end
        if cited := self._cited:
            if self._sources is None:
                self._sources = native_sources(self.request)
            self._cited, sources = [], self._sources
            self.draft.cite_since(self._claim_start, [citing.from_converse(each, sources) for each in cited])

    def _on_tool_work(self, block: dict[str, Any], pieces: list[Any]) -> None:
        if pieces and "toolResult" in block:
            block["toolResult"]["content"] = pieces
        elif pieces:
            try:
                block["toolUse"]["input"] = codec.fix_surrogates(codec.decode("".join(pieces), codec.ANY))
            except codec.MALFORMED:
                block["toolUse"]["input"] = {}
        self.draft.tool_work(part := from_converse(block), block)
        if isinstance(part, ProviderToolCall) and part.name == "web_search":
            self._searches += 1
            self.draft.count_searches(self._searches)

    def _end_bare_call(self) -> None:
        if self._bare_call is not None:
            self.draft.end_call(self._bare_call)
            self._bare_call = None


def _failure(kind: bytes, data: bytes) -> ProviderError:
    try:
        fields = codec.decode(data, codec.OBJECT)
    except codec.MALFORMED:
        fields = {"message": data.decode(errors="replace")}
    said = [fields[key] for key in ("message", "Message", "originalMessage") if fields.get(key)]
    # A model's own throttling comes wrapped in a stream error.
    throttled = {"status_code": 429} if fields.get("originalStatusCode") == 429 else {}
    message = ": ".join(dict.fromkeys(map(str, said)))
    return classify({"type": kind.decode(errors="replace"), "message": message, **throttled})
