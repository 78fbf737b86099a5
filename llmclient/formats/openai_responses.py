"""OpenAI's Responses format: requests, replies and token counts."""

import collections
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar, assert_never

import msgspec

from llmclient import codec
from llmclient.core.citations import Citation, shifted
from llmclient.core.messages import (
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
    own_data,
    paragraphs,
)
from llmclient.core.openai_shape import media_url
from llmclient.core.provider_parts import dict_of, dicts_of, from_responses, read_results
from llmclient.core.response import FinishReason
from llmclient.errors import UnavailableError
from llmclient.formats.openai_common import OpenAIEmbedder, OpenAIUsage, list_openai_models
from llmclient.providers import citing
from llmclient.providers.base import Provider
from llmclient.providers.decoder import Decoder, malformed, reader
from llmclient.providers.failures import classify
from llmclient.providers.logprobs import read_logprobs
from llmclient.providers.lookups.counting import Counter, counter, only
from llmclient.providers.lookups.embedding import embedder
from llmclient.providers.lookups.listing import lister
from llmclient.providers.vendors import OPENAI
from llmclient.translate.history import unsupported
from llmclient.translate.quirks import ALL_LEVELS, LOGPROBS, WEB_IMAGES, Quirks, same_names
from llmclient.translate.request import Request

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
            **same_names("parallel_tool_calls", "service_tier", *LOGPROBS),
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
                for level in ALL_LEVELS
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

    def decoder(self, request: Request) -> Decoder:
        return ResponsesDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = {"model": self.model, **self.start_body(request)}
        if "preset" in body:  # Perplexity's, which chooses the model.
            del body["model"]
        if body.pop("logprobs", None):
            body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
        if request.tools:
            # Left unset, `strict` is on and makes every optional argument required.
            body["tools"] = [
                {"type": "function", **tool.summary(), "parameters": tool.parameters, "strict": tool.strict}
                for tool in request.tools
            ] + body.get("tools", [])
        if request.tool_specs:  # They take the place of a search that the model's name alone asks for.
            kinds = [spec.get("type") for spec in request.tool_specs]
            others = [t for t in body.get("tools", ()) if t["type"] == "function" or t["type"] not in kinds]
            body["tools"] = [*others, *request.tool_specs]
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
    match part:
        case ToolResult():
            return {"type": "function_call_output", "call_id": part.call_id, "output": _content(part.parts)}
        case Media() | Document():
            raise unsupported("media in an assistant turn")
        case ProviderToolCall() | ProviderToolResult():
            return own_data(part)
        case Text():
            return _message("assistant", part.text) | own_data(part)
        case ToolCall():
            call = {"call_id": part.id, "name": part.name, "arguments": part.arguments_json}
            return {"type": "function_call", **call, **own_data(part)}
        case Reasoning():
            own = own_data(part)
            return own | {"content": part.text} if own.get("phase") == "commentary" else own
        case _:
            assert_never(part)


def _content(parts: Sequence[Part]) -> str | list[dict[str, Any]]:
    if all(isinstance(part, Text) for part in parts):
        return paragraphs(parts)
    return [_input_part(part) for part in parts if isinstance(part, Text | Media)]


def _input_part(part: Text | Media) -> dict[str, Any]:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.file_id and part.kind == "image":
        return {"type": "input_image", "file_id": part.file_id, "detail": part.detail or "auto"}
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
    service_tier: Any = None
    tool_usage: Any = None
    citations: Any = None  # xAI's list of every page that it read.
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str | None = None
    delta: Any = None
    logprobs: Any = None
    output_index: int | None = None
    summary_index: int | None = None
    content_index: int | None = None
    item: dict[str, Any] | None = None
    annotation: Any = None
    response: _Response | None = None
    error: Any = None


_EVENT = reader(_Event)
_RESPONSE = reader(_Response)


class ResponsesDecoder(Decoder):
    """Deltas give text early. Everything else is read from finished items, which a whole reply also has."""

    _thought: tuple[str, int] | None = None  # Which piece of the open reasoning item the deltas are in.
    _numbered: dict[int, Citation] | None = None  # Perplexity's results, which the text cites by number.
    _searches = _file_searches = 0

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._items_read: collections.Counter[object] = collections.Counter()  # By type.
        self._said: set[int | None] = set()  # One entry for each open message whose text came as deltas.
        self._commentary: set[int | None] = set()  # The open messages that are not part of the answer.
        self._arguments: dict[int | None, list[str]] = {}  # Of each open call.
        self._logprobs: list[Any] = []  # From the deltas of the open message.
        self._annotations: list[dict[str, Any]] = []  # From its events.
        self._started: set[str] = set()  # The provider's own calls that have been announced.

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
            if event.logprobs:
                self._logprobs += event.logprobs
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
            elif event.item.get("type") != "message" and event.item.get("id"):
                self._on_tool_start(event.item)
        elif kind in _CLOSING:
            self._on_response(event.response or _Response(), kind.removeprefix("response."))
        elif event.response is not None:
            self.draft.model = event.response.model
            self.draft.served_at(event.response.service_tier)
        elif event.annotation:
            self._annotations += dicts_of([event.annotation])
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
                self._on_tool_item(item)

    def _on_tool_start(self, item: dict[str, Any]) -> None:
        if pair := from_responses(item):
            self._started.add(pair[0].id)
            self.draft.announce(pair[0])

    def _on_tool_item(self, item: dict[str, Any]) -> None:
        draft = self.draft
        if (pair := from_responses(item, self._items_read.total())) is None:
            return draft.opaque(item)
        call, result = pair
        draft.tool_work(call, item)
        if call.id in self._started:
            draft.events.pop()
        draft.tool_work(result, {})
        self._searches += call.name == "web_search" and not result.is_error
        self._file_searches += call.name == "file_search" and not result.is_error
        draft.count_searches(self._searches, self._file_searches)
        if item["type"] in ("search_results", "fetch_url_results"):
            numbered = self._numbered = self._numbered or {}
            pages = dicts_of(item.get("results") or item.get("contents"))
            for page, found in zip(pages, read_results(pages), strict=True):
                number = citing.whole_number(page.get("id")) or next(reversed(numbered), 0) + 1
                numbered[number] = Citation(url=found.url, title=found.title, quote=found.text)

    def _cite(self, parts: list[dict[str, Any]], text: str, announced: Sequence[dict[str, Any]]) -> None:
        """Each part's spans count from its own start. Some servers leave the finished item bare."""
        found, start = [], 0
        for part in parts if any(part.get("annotations") for part in parts) else [{"annotations": announced}]:
            read = map(citing.from_annotation, dicts_of(part.get("annotations")))
            found += [shifted(citation, start) for citation in read if citation]
            start += len(part.get("text") or part.get("refusal") or "")
        self.draft.cite_within(text or self.draft.as_sent(), found)

    def _cite_listed(self, urls: object) -> None:
        draft = self.draft
        known = {citation.url for citation in draft.message().citations}
        for citation in citing.from_markers(draft.said(), self._numbered or {}, unmarked=True):
            if citation.url not in known:
                draft.cite(citation)
        for url in urls if isinstance(urls, list) else ():
            if isinstance(url, str) and url not in known:
                draft.cite(Citation(url=url))

    def _on_message(self, item: dict[str, Any], index: int | None) -> None:
        draft, phase, parts = self.draft, item.get("phase"), item.get("content") or ()
        streamed, announced = bool(self._said), index in self._commentary
        if streamed:
            self._said.pop()
        self._commentary.discard(index)
        draft.refused |= any([part.get("type") == "refusal" for part in parts])
        text = "".join([part.get("text") or part.get("refusal") or "" for part in parts])
        from_deltas, self._logprobs = self._logprobs, []
        annotations, self._annotations = self._annotations, []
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
        if annotations or any([part.get("annotations") for part in parts]):
            self._cite(list(parts), text, annotations)
        if draft.logprobs is not None:
            whole = [token for part in parts for token in part.get("logprobs") or ()]
            draft.logprobs += read_logprobs(whole or from_deltas)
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
        draft.served_at(response.service_tier)
        if response.usage is not None:
            response.usage.report_to(draft)
        draft.response_id = response.id if isinstance(response.id, str) else None
        status = response.status if isinstance(response.status, str) else event
        if response.error:
            raise classify({"error": response.error})
        if status in ("failed", "cancelled"):
            raise UnavailableError(f"the provider reports the response as {status}", code=status)
        listed: collections.Counter[object] = collections.Counter()
        for index, item in enumerate(response.output or ()):  # A stream may skip an item's own closing event.
            kind = item.get("type")
            listed[kind] += 1
            if listed[kind] > self._items_read[kind]:
                self._on_item(item, index)
        if self._numbered or response.citations:
            self._cite_listed(response.citations)
        if self._searches and (billed := dict_of(dict_of(response.tool_usage).get("web_search"))):
            draft.count_searches(citing.whole_number(billed.get("num_requests")) or 0, self._file_searches)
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


@counter.register
def _counter(provider: OpenAIResponses) -> Counter:
    fields = "model input instructions tools tool_choice parallel_tool_calls reasoning text"
    return Counter("/responses/input_tokens", only(fields), "input_tokens")


embedder.register(OpenAIResponses, OpenAIEmbedder)
lister.register(OpenAIResponses, list_openai_models)
