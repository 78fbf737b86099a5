"""Replies in Bedrock's Converse format."""

from typing import Any

import msgspec

from llmclient.core import codec
from llmclient.core.errors import BAD_ANSWER, ProviderError
from llmclient.core.media import Media
from llmclient.core.messages import Reasoning
from llmclient.core.response import FinishReason, Usage, add_counts
from llmclient.providers.anthropic.decoder import STOP_REASONS as ANTHROPIC_STOP_REASONS
from llmclient.providers.decoder import Decoder, malformed, reader
from llmclient.providers.draft import Slot
from llmclient.providers.failures import classify, read_finish
from llmclient.providers.request import Request
from llmclient.wire.event_stream import FAILURE, EventStream
from llmclient.wire.framing import Framer, WholeBody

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


class _Event(msgspec.Struct, rename="camel", gc=False):
    """A stream's event. A whole reply has the later fields."""

    content_block_index: int = 0
    delta: _Delta | None = None
    start: dict[str, Any] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    trace: dict[str, Any] | None = None
    output: dict[str, Any] | None = None


_EVENT = reader(_Event)


class ConverseDecoder(Decoder):
    _stop: _Event | None = None
    _bare_call: Slot | None = None  # It ended with no arguments: what comes next shows whether it was cut.

    def __init__(self, request: Request, may_call: bool) -> None:
        super().__init__(request)
        self._may_call = may_call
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
        if routed := ((event.trace or {}).get("promptRouter") or {}).get("invokedModelId"):
            self.draft.model = routed.rpartition("/")[2]

    def _on_block(self, index: int, block: dict[str, Any]) -> None:
        """One block of a whole reply."""
        if "text" in block or "citationsContent" in block:
            self._end_bare_call()
            for piece in [block] if "text" in block else block["citationsContent"].get("content") or ():
                self.draft.text(piece.get("text") or "")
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
            self.draft.opaque(block)  # The provider's own tools at work.
            self._blocks[index] = (block, [])
        elif "image" in block:
            self._blocks[index] = (block, [])
            self._on_delta(index, _Delta(image=block["image"]))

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
        if not pieces:
            return
        if "toolResult" in block:
            block["toolResult"]["content"] = pieces
        elif "toolUse" in block:
            try:
                block["toolUse"]["input"] = codec.decode("".join(pieces), codec.ANY)
            except codec.MALFORMED:
                block["toolUse"]["input"] = {}
        elif "image" in block:
            kind = block["image"].get("format")
            if kind not in ("png", "jpeg", "gif", "webp"):
                raise malformed("the reply has an image of no known format")
            self.draft.media(Media(f"image/{kind}", b"".join(pieces)))
        else:
            self.draft.sign(Reasoning, {"signature": "".join(pieces)})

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
