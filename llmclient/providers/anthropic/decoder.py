"""Replies in Anthropic's Messages format."""

from typing import Any

import msgspec

from llmclient.core import codec
from llmclient.core.messages import Reasoning
from llmclient.core.prices import dollars
from llmclient.core.response import FinishReason, Usage, add_counts
from llmclient.providers.decoder import Decoder, malformed, reader
from llmclient.providers.draft import Slot
from llmclient.providers.failures import classify, read_finish
from llmclient.providers.request import Request

STOP_REASONS: dict[str | None, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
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


class _StopDetails(msgspec.Struct):
    explanation: str | None = None


class _Delta(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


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


_EVENT = reader(_Event)


class AnthropicDecoder(Decoder):
    _stop: _Delta | _Event | None = None
    _usage: _Usage | None = None
    _bare_call: Slot | None = None  # It ended with no arguments: what comes next shows whether it was cut.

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
            event = codec.forgive(error, data, _EVENT)
        kind = event.type or name.decode()
        if kind == "content_block_delta" and (delta := event.delta) is not None:
            if delta.text:
                self.draft.text(delta.text)
            else:
                self._on_delta(event.index, delta)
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
        self._stop = message
        self._count(message.usage)
        for index, block in enumerate(message.content or ()):
            self._start_block(index, block)
            if self._blocks:  # Text leaves nothing to end.
                self._end_block(index)

    def _start_block(self, index: int, block: dict[str, Any]) -> None:
        draft = self.draft
        if self._bare_call is not None:
            draft.end_call(self._bare_call)
            self._bare_call = None
        kind = block.get("type")
        if kind == "text":
            draft.text(block.get("text") or "")
            return
        if kind == "tool_use":
            self._calls[index] = draft.start_call(block.get("id"), block.get("name"))
        elif kind == "thinking":
            draft.split()
            draft.reasoning(block.get("thinking") or "")
        elif kind:
            draft.opaque(block)  # Redacted thinking, or the provider's own tools at work.
        self._blocks[index] = (block, [])

    def _on_delta(self, index: int, delta: _Delta) -> None:
        if delta.thinking:
            self.draft.reasoning(delta.thinking)
        elif index in self._calls:
            self.draft.add_arguments(self._calls[index], delta.partial_json or "")
        elif (fragment := delta.signature or delta.partial_json) and index in self._blocks:
            self._blocks[index][1].append(fragment)
            self.draft.progressed = True

    def _end_block(self, index: int) -> None:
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
        elif fragments:
            try:
                block["input"] = codec.decode("".join(fragments), codec.ANY)
            except codec.MALFORMED:
                block["input"] = {}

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
