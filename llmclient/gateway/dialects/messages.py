"""Anthropic's Messages, as callers speak it."""

from functools import cached_property
from typing import Any

from llmclient.core import anthropic_shape
from llmclient.core.citations import Citation
from llmclient.core.messages import (
    Media,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    documents_in,
    exact_arguments,
)
from llmclient.core.openai_shape import read_cache_mark
from llmclient.core.response import Response, Usage
from llmclient.errors import InvalidRequestError
from llmclient.gateway import seals
from llmclient.gateway.dialects.base import Copier, Dialect, Writer, encode, frame, new_id, query_of
from llmclient.gateway.dialects.reading import Reading
from llmclient.gateway.refusals import Refusal

_OWN_SEARCH = "srvtoolu_llmclient"  # How the id of a search that the gateway wrote starts.
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def _read_tool(reading: Reading, spec: dict[str, Any]) -> Any:
    if spec.get("type") not in (None, "custom"):
        return reading.provider_tool(spec)
    return reading.function(spec, "input_schema")


def _read_choice(reading: Reading, choice: dict[str, Any]) -> None:
    kind = choice.get("type")
    name = choice.get("name") if kind == "tool" else _CHOICES.get(str(kind))
    reading.option("tool_choice", name or choice)
    if choice.get("disable_parallel_tool_use"):
        reading.option("parallel_tool_calls", False)


def _read_thinking(reading: Reading, thinking: dict[str, Any], effort: Any) -> None:
    kind, budget = thinking.get("type"), thinking.get("budget_tokens")
    if kind == "disabled":
        effort = "off"
    elif effort is None and type(budget) is int:
        effort = "low" if budget < 4096 else "medium" if budget < 16_384 else "high"
    reading.option("reasoning", effort or (kind and "medium"), is_hint=True)


def _unseal(item: dict[str, Any]) -> list[str]:
    """Take the gateway's seals out of a message, and return them."""
    if type(blocks := item.get("content")) is not list:
        return []
    found, kept = [], []
    for block in blocks:
        if type(block) is dict:
            if seals.is_seal(seal := block.get("signature") or block.get("data")):
                found.append(str(seal))
                continue
            if str(block.get("id") or block.get("tool_use_id")).startswith(_OWN_SEARCH):
                found += [seals.MARK, *_seals_in(block.get("content"), "encrypted_content")]
                continue
            if _seals_in(block.get("citations"), "encrypted_index"):
                del block["citations"]
            if block.get("type") == "tool_use" and "id" in block:
                block["id"], seal = seals.split_id(block["id"])
                found += [seal] if seal else []
            elif "tool_use_id" in block:
                block["tool_use_id"] = seals.split_id(block["tool_use_id"])[0]
        kept.append(block)
    item["content"] = kept
    return found


def _seals_in(items: Any, key: str) -> list[str]:
    return (
        [it[key] for it in items if type(it) is dict and seals.is_seal(it.get(key))]
        if type(items) is list
        else []
    )


def _write_usage(usage: Usage) -> dict[str, Any]:
    read, written = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
    return {
        "input_tokens": max(0, (usage.input_tokens or 0) - read - written),
        "output_tokens": usage.output_tokens or 0,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
    }


class MessagesWriter(Writer):
    _kind: str | None = None  # Of the block that is open.

    def start(self) -> None:
        self._blocks: list[dict[str, Any]] = []
        self._pieces: list[str] = []
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        empty: dict[str, Any] = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _write_usage(Usage()),
        }
        self._emit("message_start", message={**self._head, **empty})

    def text(self, piece: str) -> None:
        if self._kind != "text" or "citations" in self._blocks[-1]:
            self._open({"type": "text", "text": ""})
        self._pieces.append(piece)
        self._delta(type="text_delta", text=piece)

    def reasoning(self, piece: str) -> None:
        if self._kind != "thinking":
            self._open({"type": "thinking", "thinking": "", "signature": ""})
        self._pieces.append(piece)
        self._delta(type="thinking_delta", thinking=piece)

    def media(self, media: Media) -> None:
        inline = {"type": "base64", "media_type": media.media_type, "data": media.data}
        source = inline if media.data else {"type": "url", "url": media.url}
        self._open({"type": "image" if media.kind == "image" else "document", "source": source})

    def citation(self, citation: Citation) -> None:
        """It goes on the open block, which then takes no more text."""
        if self._kind != "text":
            self.text("")
        # The mark says that Claude must not be sent this citation, which it did not issue.
        written = {
            **self._source(citation),
            "cited_text": citation.quote or "",
            "encrypted_index": seals.MARK,
        }
        self._blocks[-1].setdefault("citations", []).append(written)
        self._delta(type="citations_delta", citation=written)

    def search(self, call: ProviderToolCall, result: ProviderToolResult) -> None:
        id, asked = new_id(_OWN_SEARCH), {"query": query_of(call)}
        self._open({"type": "server_tool_use", "id": id, "name": "web_search", "input": asked})
        pages = [
            {
                "type": "web_search_result",
                "url": it.url or "",
                "title": it.title or "",
                "encrypted_content": seals.MARK,
            }
            for it in result.results
        ]
        if pages:
            pages[0]["encrypted_content"] = self.sealer.seal(self.so_far()) or seals.MARK
        failure = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
        content = failure if result.is_error and not pages else pages
        self._open({"type": "web_search_tool_result", "tool_use_id": id, "content": content})

    def finish(self, response: Response[Any]) -> dict[str, Any]:
        self._close()
        parts, calls = response.message.parts, response.tool_calls
        seal = self.sealer.seal(parts)
        # Programs read `content[0].text` and `content[-1].text`, so a block is added only for a signature of
        # reasoning. Where there is a call, its id carries the seal.
        if seal and not calls and any(map(_is_signed_reasoning, parts)):
            self._open({"type": "redacted_thinking", "data": seal})
        for call in calls:
            self._open({"type": "tool_use", "id": call.id + seal, "name": call.name, "input": {}})
            arguments = (
                {"invalid_json": call.raw_arguments} if call.arguments is None else exact_arguments(call)
            )
            self._delta(type="input_json_delta", partial_json=encode(arguments).decode())
            self._blocks[-1]["input"], seal = arguments, ""
        self._close()
        reason = _STOP_REASONS.get(response.finish_reason, "end_turn")
        ending, usage = {"stop_reason": reason, "stop_sequence": None}, _write_usage(response.usage)
        self._emit("message_delta", delta=ending, usage=usage)
        self._emit("message_stop")
        return {**self._head, "content": self._blocks, **ending, "usage": usage}

    def error(self, refusal: Refusal) -> None:
        self.frames.append(MESSAGES.error_frame(refusal))

    @cached_property
    def _documents(self) -> list[str]:
        return [
            it.content if isinstance(it.content, str) else "" for it in documents_in(self.reading.messages)
        ]

    def _source(self, citation: Citation) -> dict[str, Any]:
        if (index := citation.document) is None or not 0 <= index < len(self._documents):
            return {"type": "web_search_result_location", "url": citation.url or "", "title": citation.title}
        document = {"document_index": index, "document_title": citation.title}
        if (page := citation.page) is not None:
            return {
                "type": "page_location",
                **document,
                "start_page_number": page,
                "end_page_number": page + 1,
            }
        text, quote = self._documents[index], citation.quote or ""
        start = text.find(quote) if quote else -1
        start, end = (0, len(text)) if start < 0 else (start, start + len(quote))
        return {"type": "char_location", **document, "start_char_index": start, "end_char_index": end}

    def _open(self, block: dict[str, Any]) -> None:
        self._close()
        self._emit("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._kind = block["type"]

    def _close(self) -> None:
        if self._kind is None:
            return
        block = self._blocks[-1]
        if self._pieces:
            block[self._kind], self._pieces = "".join(self._pieces), []
        if self._kind == "thinking":
            # Even an empty seal marks the block as one that Claude must not be sent.
            block["signature"] = self.sealer.seal(self.so_far()) or seals.MARK
            self._delta(type="signature_delta", signature=block["signature"])
        self._emit("content_block_stop", index=len(self._blocks) - 1)
        self._kind = None

    def _delta(self, **delta: Any) -> None:
        self._emit("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.reading.stream:
            self.frames.append(frame(encode({"type": kind, **fields}), kind))


def _is_signed_reasoning(part: object) -> bool:
    """A chat server's `field` only says where its reasoning goes beside tool calls."""
    return isinstance(part, Reasoning) and part.replay is not None and "field" not in part.replay.data


class MessagesCopier(Copier):
    closing = ("message_stop",)


class Messages(Dialect):
    format = "anthropic"
    headers = ("anthropic-beta", "anthropic-version")
    heartbeat = b'event: ping\ndata: {"type":"ping"}\n\n'
    writer, copier = MessagesWriter, MessagesCopier

    def read(self, reading: Reading) -> None:
        reading.add(reading.read("system", reading.take("system", str, list), anthropic_shape.read_system))
        items, kept = reading.take_objects("messages", is_required=True), []
        for index, item in enumerate(items):
            found = _unseal(item)
            reading.add(reading.read(f"messages[{index}]", item, anthropic_shape.read_message), found)
            if not found or item["content"]:
                kept.append(item)
        items[:] = kept
        reading.limit("max_tokens")
        reading.copy_options("temperature", "top_p", "top_k")
        reading.option("stop", reading.take("stop_sequences"))
        tier = reading.take("service_tier")
        reading.option("service_tier", "default" if tier == "standard_only" else tier, is_hint=True)
        try:
            reading.option("cache", read_cache_mark({"cache_control": reading.take("cache_control")}) or None)
        except InvalidRequestError:
            reading.lose("cache_control")
        reading.tools(reading.take_objects("tools"), _read_tool)
        if choice := reading.take("tool_choice", dict):
            _read_choice(reading, choice)
        config = reading.take("output_config", dict) or {}
        _read_thinking(reading, reading.take("thinking", dict) or {}, config.get("effort"))
        reading.lose_rest(config, "output_config.", "effort", "format")
        if wanted := config.get("format") or reading.take("output_format", dict):
            reading.output(wanted.get("schema") if type(wanted) is dict else None)

    def copy_reply(self, raw: dict[str, Any]) -> dict[str, Any] | None:
        return raw if "content" in raw else None

    def error(self, refusal: Refusal) -> dict[str, Any]:
        kind = _ERRORS.get(refusal.status) or (
            "api_error" if refusal.status >= 500 else "invalid_request_error"
        )
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}

    def error_frame(self, refusal: Refusal, place: int = 0) -> bytes:
        return frame(encode(self.error(refusal)), "error")


MESSAGES = Messages()
