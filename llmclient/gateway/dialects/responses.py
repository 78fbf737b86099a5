"""OpenAI's Responses, as callers speak it."""

import time
from typing import Any

from llmclient import codec
from llmclient.core import responses_shape
from llmclient.core.citations import Citation
from llmclient.core.messages import ChatMessage, Media, ProviderToolCall, ProviderToolResult
from llmclient.core.response import Note, Response, Usage
from llmclient.gateway import seals
from llmclient.gateway.dialects.base import Copier, Dialect, Writer, encode, frame, new_id, query_of
from llmclient.gateway.dialects.chat import (
    read_choice,
    read_effort,
    read_format,
    write_citation,
    write_logprob,
)
from llmclient.gateway.dialects.reading import Reading
from llmclient.gateway.refusals import Refusal
from llmclient.gateway.screening import needs_state

# How the ids of the gateway's own items start.
_OWN_REASONING, _OWN_SEARCH, _OWN_IMAGE = "rs_llmclient", "ws_llmclient", "ig_llmclient"
_LOGPROBS = "message.output_text.logprobs"
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_DROPPED = Note(
    "field_dropped", "the id of reasoning with no encrypted_content was left out: none is stored"
)
_IMAGE_DROPPED = Note("media_dropped", "an image that a model made was left out of the history")


def _read_tool(reading: Reading, spec: dict[str, Any]) -> Any:
    if spec.get("type") != "function":
        return reading.provider_tool(spec)
    return reading.function(spec, "parameters")


def _read_item(item: dict[str, Any]) -> list[ChatMessage]:
    return [responses_shape.read_item(item)]


def _read_input(reading: Reading, items: list[dict[str, Any]]) -> None:
    """Neighbouring items of the assistant's make one turn. The gateway's own items are taken out."""
    kept: list[dict[str, Any]] = []
    turn: list[ChatMessage] = []
    found: list[str] = []

    def end_turn() -> None:
        if turn:
            reading.add([responses_shape.as_one_turn(turn)], found)
        turn.clear()
        found.clear()

    for index, item in enumerate(items):
        id, seal = str(item.get("id")), item.get("encrypted_content")
        if item.get("type") == "item_reference" or item.keys() == {"id"}:
            raise needs_state("An item_reference", "send the item itself")
        if seals.is_seal(seal) or id.startswith((_OWN_REASONING, _OWN_SEARCH)):
            found.append(str(seal) if seals.is_seal(seal) else seals.MARK)
            continue
        if id.startswith(_OWN_IMAGE):
            reading.notes.append(_IMAGE_DROPPED)
            continue
        # OpenAI answers such an id with a 404, which would count against the operator's key.
        if item.get("type") == "reasoning" and not seal and item.pop("id", None):
            reading.notes.append(_ID_DROPPED)
        if "call_id" in item:
            item["call_id"], in_id = seals.split_id(item["call_id"])
            if in_id and item.get("type") == "function_call":
                found.append(in_id)
        kept.append(item)
        messages = reading.read(f"input[{index}]", item, _read_item)
        if messages[0].role == "assistant":
            turn += messages
        else:
            end_turn()
            reading.add(messages)
    end_turn()
    items[:] = kept


def _write_usage(usage: Usage) -> dict[str, Any]:
    cached = {
        "cached_tokens": usage.cache_read_tokens or 0,
        "cache_write_tokens": usage.cache_write_tokens or 0,
    }
    return {
        "input_tokens": usage.input_tokens or 0,
        "input_tokens_details": cached,
        "output_tokens": usage.output_tokens or 0,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.total_tokens or 0,
    }


class ResponsesWriter(Writer):
    _kind: str | None = None  # Of the item that is open.
    _count = 0
    _written = 0  # The characters of text in the messages that are closed.

    def start(self) -> None:
        self._items: list[dict[str, Any]] = []
        self._pieces: list[str] = []
        self._place: dict[str, Any] = {}  # Where the open item's deltas go.
        self._logprobs: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []
        asked = self.reading.body
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "error": None,
            "incomplete_details": None,
            "instructions": asked.get("instructions"),
            "metadata": asked.get("metadata") or {},
            "parallel_tool_calls": asked.get("parallel_tool_calls") is not False,
            "temperature": asked.get("temperature"),
            "top_p": asked.get("top_p"),
            "tool_choice": asked.get("tool_choice") or "auto",
            "tools": asked.get("tools") or [],
            "store": False,
        }
        for kind in ("created", "in_progress"):
            self._emit(kind, response={**self._head, "status": "in_progress", "output": [], "usage": None})

    def text(self, piece: str) -> None:
        if self._kind != "message":
            item = {"type": "message", "role": "assistant", "status": "in_progress", "content": []}
            self._open("msg_", item, content_index=0)
            self._emit("content_part.added", **self._place, part=self._text_part(""))
        self._pieces.append(piece)
        self._emit("output_text.delta", **self._place, delta=piece, logprobs=[])

    def reasoning(self, piece: str) -> None:
        if self._kind != "reasoning":
            self._open(_OWN_REASONING, {"type": "reasoning", "summary": []}, summary_index=0)
            self._emit(
                "reasoning_summary_part.added", **self._place, part={"type": "summary_text", "text": ""}
            )
        self._pieces.append(piece)
        self._emit("reasoning_summary_text.delta", **self._place, delta=piece)

    def media(self, media: Media) -> None:
        self._open(
            _OWN_IMAGE, {"type": "image_generation_call", "status": "in_progress", "result": media.data}
        )

    def citation(self, citation: Citation) -> None:
        if self._kind != "message":
            self.text("")
        annotation = {"type": "url_citation", **write_citation(citation, self._written)}
        index = len(self._annotations)
        self._emit(
            "output_text.annotation.added", **self._place, annotation_index=index, annotation=annotation
        )
        self._annotations.append(annotation)

    def search(self, call: ProviderToolCall, result: ProviderToolResult) -> None:
        sources = [{"type": "url", "url": found.url} for found in result.results if found.url]
        action = {"type": "search", "query": query_of(call), "sources": sources}
        status = "failed" if result.is_error else "in_progress"
        self._open(_OWN_SEARCH, {"type": "web_search_call", "status": status, "action": action})
        self._close()

    def finish(self, response: Response[Any]) -> dict[str, Any]:
        self._logprobs = list(map(write_logprob, response.logprobs or ()))
        self._close()
        # Frameworks drop the reasoning items of a model that they do not know, and keep a call's id.
        seal = (seals.Sealer() if response.tool_calls else self.sealer).seal(response.message.parts)
        if seal and not response.tool_calls:
            self._open(_OWN_REASONING, {"type": "reasoning", "summary": [], "encrypted_content": seal})
        for call in response.tool_calls:
            item = {"type": "function_call", "status": "in_progress", "name": call.name}
            self._open("fc_", {**item, "call_id": call.id + seal, "arguments": ""})
            seal = ""
            self._items[-1]["arguments"] = arguments = call.arguments_json
            if call.arguments is None and response.finish_reason == "length":
                self._items[-1]["status"] = "incomplete"
            self._emit("function_call_arguments.delta", **self._place, delta=arguments)
            self._emit("function_call_arguments.done", **self._place, name=call.name, arguments=arguments)
        self._close()
        reason = _INCOMPLETE.get(response.finish_reason)
        status = "incomplete" if reason else "completed"
        whole = {**self._head, "status": status, "output": self._items, "usage": _write_usage(response.usage)}
        whole["incomplete_details"] = reason and {"reason": reason}
        self._emit(status, response=whole)
        return whole

    def error(self, refusal: Refusal) -> None:
        self.frames.append(RESPONSES.error_frame(refusal, self._count))

    def _text_part(self, text: str) -> dict[str, Any]:
        return {
            "type": "output_text",
            "text": text,
            "annotations": self._annotations,
            "logprobs": self._logprobs,
        }

    def _open(self, prefix: str, item: dict[str, Any], **place: int) -> None:
        self._close()
        item["id"], self._kind = new_id(prefix), item["type"]
        self._place = {"item_id": item["id"], "output_index": len(self._items), **place}
        self._emit("output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)

    def _close(self) -> None:
        if self._kind is None:
            return
        item, text = self._items[-1], "".join(self._pieces)
        if self._kind == "message":
            item["content"] = [part := self._text_part(text)]
            self._emit("output_text.done", **self._place, text=text, logprobs=self._logprobs)
            self._emit("content_part.done", **self._place, part=part)
            self._annotations, self._written = [], self._written + len(text)
        elif self._kind == "reasoning" and text:
            item["summary"] = [part := {"type": "summary_text", "text": text}]
            item["encrypted_content"] = self.sealer.seal(self.so_far()) or seals.MARK
            self._emit("reasoning_summary_text.done", **self._place, text=text)
            self._emit("reasoning_summary_part.done", **self._place, part=part)
        if item.get("status") == "in_progress":
            item["status"] = "completed"
        self._emit("output_item.done", output_index=len(self._items) - 1, item=item)
        self._kind, self._pieces = None, []

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.reading.stream:
            kind = f"response.{kind}"
            self.frames.append(frame(encode({"type": kind, "sequence_number": self._count, **fields}), kind))
            self._count += 1


class ResponsesCopier(Copier):
    closing = ("response.completed", "response.incomplete", "response.done")

    def __init__(self, reading: Reading, dialect: Dialect) -> None:
        super().__init__(reading, dialect)
        self._finished: list[bytes] = []

    def pass_on(self, name: str, data: bytes) -> None:
        if name == "response.output_item.done":
            self._finished.append(data)
        elif name in self.closing:
            # Some servers end with an empty `output`, which is where an SDK takes the answer from.
            response = (event := codec.decode(data, codec.OBJECT)).get("response")
            if type(response) is dict and not response.get("output"):
                response["output"] = [codec.decode(it, codec.OBJECT).get("item") for it in self._finished]
                data = encode(event)
        super().pass_on(name, data)


class Responses(Dialect):
    format = "openai-responses"
    headers = ("openai-beta",)
    writer, copier = ResponsesWriter, ResponsesCopier

    def read(self, reading: Reading) -> None:
        if instructions := reading.take("instructions", str):
            reading.add([ChatMessage("system", instructions)])
        if type(reading.unknown.get("input")) is str:
            reading.add([ChatMessage("user", reading.take("input"))])
        else:
            _read_input(reading, reading.take_objects("input", is_required=True))
        if reading.remove("store"):
            raise needs_state("`store`", "leave it out, and send the whole conversation in `input`")
        reading.limit("max_output_tokens")
        reading.copy_options("temperature", "top_p", "top_logprobs", "parallel_tool_calls")
        reading.option("service_tier", reading.take("service_tier"), is_hint=True)
        reading.tools(reading.take_objects("tools"), _read_tool)
        read_choice(reading)
        reasoning, text = reading.take("reasoning", dict) or {}, reading.take("text", dict) or {}
        read_effort(reading, reasoning.get("effort"))
        reading.lose_rest(reasoning, "reasoning.", "effort", "summary")
        reading.lose_rest(text, "text.", "format")
        if type(wanted := text.get("format")) is dict:
            read_format(reading, wanted.get("type"), wanted)
        for name in reading.take("include", list) or ():
            if name == _LOGPROBS:
                reading.option("logprobs", True)
            elif name not in ("reasoning.encrypted_content", "web_search_call.action.sources"):
                reading.lose(f"include {name!r:.60}")

    def copy_reply(self, raw: dict[str, Any]) -> dict[str, Any] | None:
        return raw if "output" in raw else None

    def error_frame(self, refusal: Refusal, place: int = 0) -> bytes:
        """OpenAI's SDKs raise for an event with `error`. Other callers wait for `response.failed`."""
        envelope = self.error(refusal)
        said = {"code": refusal.code or "server_error", "message": refusal.message}
        error = {"type": "error", "sequence_number": place, **said, "param": None, **envelope}
        response = {"object": "response", "status": "failed", "error": said, "output": []}
        failed = {"type": "response.failed", "sequence_number": place + 1, "response": response}
        return frame(encode(error), "error") + frame(encode(failed), "response.failed")


RESPONSES = Responses()
