"""Replies in OpenAI's Responses format."""

from collections import Counter
from typing import Any

import msgspec

from llmclient.core import codec
from llmclient.core.errors import UnavailableError
from llmclient.core.messages import Reasoning, Text
from llmclient.core.response import FinishReason
from llmclient.providers.decoder import Decoder, malformed, reader
from llmclient.providers.failures import classify
from llmclient.providers.openai_chat.usage import OpenAIUsage
from llmclient.providers.request import Request

FINISH_REASONS: dict[str | None, FinishReason] = {
    None: "stop",
    "completed": "stop",
    "max_output_tokens": "length",
    "content_filter": "content_filter",
}
_CLOSING = (
    "response.completed",
    "response.incomplete",
    "response.failed",
    "response.cancelled",
    "response.done",
)
_REASONING = (
    "response.reasoning_summary_text.delta",
    "response.reasoning_text.delta",
    "response.reasoning.delta",
)


class _Incomplete(msgspec.Struct):
    reason: str | None = None


class _Response(msgspec.Struct):
    id: Any = None
    model: str | None = None
    status: str | int | None = None
    output: list[dict[str, Any]] | None = None
    incomplete_details: _Incomplete | None = None
    usage: OpenAIUsage | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    delta: Any = None
    output_index: int | None = None
    summary_index: int | None = None
    content_index: int | None = None
    item: dict[str, Any] | None = None
    response: _Response | None = None
    error: Any = None


_EVENT = reader(_Event)
_RESPONSE = reader(_Response)


class ResponsesDecoder(Decoder):
    """Deltas give text early. Everything else is read from finished items, which a whole reply also has."""

    _thought: tuple[str, int] | None = None  # Which piece of the open reasoning item the deltas are in.

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._items_read: Counter[object] = Counter()  # By type.
        self._said: set[int | None] = set()  # One entry for each open message whose text came as deltas.
        self._commentary: set[int | None] = set()  # The open messages that are not part of the answer.
        self._arguments: dict[int | None, list[str]] = {}  # Of each open call.

    def on_event(self, name: bytes, data: bytes) -> None:
        if name and not name.startswith((b"response.", b"error", b"message")):
            return
        event = codec.decode(data, _EVENT)
        kind = event.type or name.decode()
        if kind == "response.output_text.delta":
            self._said.add(event.output_index)
            if event.output_index in self._commentary:
                self.draft.reasoning(event.delta)
            else:
                self.draft.text(event.delta)
        elif kind == "error" or event.error:
            raise classify(codec.decode(data, codec.ANY))
        elif kind in _REASONING:
            piece = (kind, (event.summary_index or 0) + (event.content_index or 0))
            if event.delta:
                self.draft.reasoning(("\n\n" if self._thought not in (None, piece) else "") + event.delta)
                self._thought = piece
        elif kind == "response.refusal.delta":
            self._said.add(event.output_index)
            self.draft.refused = True
            self.draft.text(event.delta)
        elif kind == "response.output_item.done" and event.item is not None:
            self._on_item(event.item, event.output_index)
        elif kind == "response.output_item.added" and event.item is not None:
            if event.item.get("phase") == "commentary":
                self._commentary.add(event.output_index)
                self.draft.split()
        elif kind in _CLOSING:
            self._on_response(event.response or _Response(), kind.removeprefix("response."))
        elif event.response is not None:
            self.draft.model = event.response.model
        elif event.delta and kind.startswith("response."):  # Fragments of a call.
            self.draft.progressed = True
            if kind == "response.function_call_arguments.delta":
                self._arguments.setdefault(event.output_index, []).append(event.delta)

    def on_body(self, data: bytes) -> None:
        self._on_response(codec.decode(data, _RESPONSE), None)

    def is_foreign(self, event: dict[str, Any]) -> bool:
        kind: str = event["type"]
        return kind not in (*_CLOSING, "error", "response.output_item.done") and not kind.endswith(".delta")

    def _on_item(self, item: dict[str, Any], index: int | None) -> None:
        draft = self.draft
        self._items_read[item.get("type")] += 1
        match item.get("type"):
            case "message":
                self._on_message(item, index)
            case "reasoning":
                self._on_reasoning(item)
            case "function_call":
                own = {"namespace": item["namespace"]} if item.get("namespace") else None
                slot = draft.start_call(item.get("call_id") or item.get("id"), item.get("name"))
                arguments, slot.replay = item.get("arguments") or "", own
                deltas = self._arguments.pop(index, [])  # Some servers leave the finished item empty.
                whole = arguments if isinstance(arguments, str) else codec.as_received(arguments)
                for piece in [whole] if whole else deltas:
                    draft.add_arguments(slot, piece)
                if item.get("status") != "incomplete":
                    draft.end_call(slot)
            case _:
                draft.opaque(item)

    def _on_message(self, item: dict[str, Any], index: int | None) -> None:
        draft, phase, parts = self.draft, item.get("phase"), item.get("content") or ()
        streamed, announced = bool(self._said), index in self._commentary
        if streamed:
            self._said.pop()
        self._commentary.discard(index)
        draft.refused |= any([part.get("type") == "refusal" for part in parts])
        text = "".join([part.get("text") or part.get("refusal") or "" for part in parts])
        if not (text or streamed):
            return
        if phase == "commentary" or announced:
            # It is shown as reasoning, and goes back to its issuer as the message that it was.
            own = {"type": "message", "role": "assistant", "phase": "commentary"}
            draft.owes_answer = True
            if streamed and not announced:
                return draft.retract(own)
            if not streamed:
                draft.split()
                draft.reasoning(text)
            draft.sign(Reasoning, own)
            return draft.split()
        if not streamed:
            draft.text(text)
        if phase:
            draft.sign(Text, {"phase": phase})
            draft.split()

    def _on_reasoning(self, item: dict[str, Any]) -> None:
        summary, content = item.get("summary") or [], item.get("content") or []
        if self._thought is None:
            self.draft.split()
            self.draft.reasoning(
                "\n\n".join(part["text"] for part in (*summary, *content) if part.get("text"))
            )
        own = {"type": "reasoning", "summary": summary, **({"content": content} if content else {})}
        # Nothing is stored, so an id is of use only beside the encrypted item.
        if item.get("encrypted_content"):
            own |= {key: item[key] for key in ("id", "encrypted_content") if item.get(key)}
        if content or "encrypted_content" in own:
            self.draft.sign(Reasoning, own)
        self._thought = None

    def _on_response(self, response: _Response, event: str | None) -> None:
        draft = self.draft
        draft.model = response.model or draft.model
        if response.usage is not None:
            response.usage.report_to(draft)
        draft.response_id = response.id if isinstance(response.id, str) else None
        status = response.status if isinstance(response.status, str) else event
        if response.error:
            raise classify({"error": response.error})
        if status in ("failed", "cancelled"):
            raise UnavailableError(f"the provider reports the response as {status}", code=status)
        listed: Counter[object] = Counter()
        for index, item in enumerate(response.output or ()):  # A stream may skip an item's own closing event.
            kind = item.get("type")
            listed[kind] += 1
            if listed[kind] > self._items_read[kind]:
                self._on_item(item, index)
        if status in ("queued", "in_progress") or (
            draft.is_empty and not self._items_read and status != "incomplete"
        ):
            raise malformed("the reply holds no answer", "no_answer")
        raw = (response.incomplete_details and response.incomplete_details.reason) or status
        reason = FINISH_REASONS.get(raw, "other")
        limit = self.request.settings.get("max_tokens")
        # Ollama and llama.cpp call an answer complete even when the limit cut it.
        if reason == "stop" and limit is not None and (draft.usage.output_tokens or 0) == limit:
            reason = "stop" if draft.message().tool_calls else "length"
        draft.finish(reason, raw)
