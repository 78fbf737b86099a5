"""Gemini's generateContent format: requests, replies, embedding, token counts and the list of models."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, assert_never
from urllib.parse import quote

import msgspec

from llmclient import codec
from llmclient.core.citations import Citation, with_span
from llmclient.core.messages import (
    ChatMessage,
    Document,
    Media,
    Part,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    SearchResult,
    Text,
    ToolCall,
    ToolResult,
    exact_arguments,
    own_data,
)
from llmclient.core.provider_parts import dict_of, dicts_of, from_gemini, text_of
from llmclient.core.response import FinishReason, Usage, add_counts
from llmclient.core.settings import merge
from llmclient.errors import InvalidRequestError
from llmclient.providers import citing
from llmclient.providers.base import Provider
from llmclient.providers.decoder import Decoder, reader
from llmclient.providers.failures import classify, read_finish
from llmclient.providers.logprobs import read_gemini_logprobs
from llmclient.providers.lookups.counting import Counter, counter
from llmclient.providers.lookups.embedding import Embedded, Embedder, embedder, finite
from llmclient.providers.lookups.listing import Lister, Page, lister, read_model
from llmclient.providers.vendors import VENDORS
from llmclient.translate.history import placeholder_signature, unsupported
from llmclient.translate.hosted import SHOWS_TOOL_CALLS
from llmclient.translate.models import gemini_thinking
from llmclient.translate.quirks import LEVELS, Quirks
from llmclient.translate.request import Request

_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
_MEDIA = "(image|audio|video|text)/.+|application/pdf"
# Gemini reads `$ref` as the name of an attachment, and every number as a double. Such JSON stays text.
_FRAGILE = re.compile(r'"\$ref"|\d{16}')


class Gemini(Provider):
    """Google's Gemini API. `base_url` is the bare origin."""

    format = "gemini"
    vendor = VENDORS["gemini"]
    own_suffix = r"/v1(beta|alpha)?"
    format_quirks: ClassVar[Quirks] = {
        "native_system": "nowhere",
        "user_first": "before_calls",
        "fields": {
            "max_tokens": "generationConfig.maxOutputTokens",
            "temperature": "generationConfig.temperature",
            "top_p": "generationConfig.topP",
            "stop": "generationConfig.stopSequences",
            "seed": "generationConfig.seed",
            "top_k": "generationConfig.topK",
            "frequency_penalty": "generationConfig.frequencyPenalty",
            "presence_penalty": "generationConfig.presencePenalty",
            "logprobs": "generationConfig.responseLogprobs",
            "top_logprobs": "generationConfig.logprobs",
            "service_tier": "serviceTier",
        },
        "service_tiers": {"default": "standard", "flex": "flex", "priority": "priority"},
        "max_stops": 5,
        "may_cut_prompt": False,
        "reasoning": {
            "off": gemini_thinking(thinkingLevel="MINIMAL"),
            **{
                level: gemini_thinking(thinkingLevel=level.upper(), includeThoughts=True)
                for level in ("minimal", *LEVELS, "xhigh")
            },
        },
        "tools": "yes",
        "error_flag": True,
        "schema": "native",
        "schema_with_forced_call": False,
        "dialect": "gemini",
        "media": _MEDIA,
        "media_urls": _MEDIA,
        "url_schemes": ("http", "https", "gs"),
        "result_media": "image/(png|jpeg|webp)|application/pdf",
        "assistant_media": ".+",
    }

    def path(self, request: Request) -> str:
        # v1beta, because the `-latest` aliases resolve nowhere else.
        method = "streamGenerateContent?alt=sse" if request.stream else "generateContent"
        return f"/v1beta/{self.resource()}:{method}"

    def resource(self) -> str:
        """The model's part of a path."""
        kind, slash, name = self.model.partition("/")
        if not slash or kind not in ("models", "tunedModels"):
            kind, name = "models", self.model
        return f"{kind}/{quote(name, safe='')}"

    def auth_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def decoder(self, request: Request) -> Decoder:
        return GeminiDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = self.start_body(request)
        if request.schema is not None:
            wanted = {"responseMimeType": "application/json", "responseJsonSchema": request.schema}
            body["generationConfig"] = {**body.get("generationConfig", {}), **wanted}
        if request.tools:
            declared = [{**tool.summary(), "parametersJsonSchema": tool.parameters} for tool in request.tools]
            body["tools"] = [{"functionDeclarations": declared}]
        if request.tool_specs:
            body["tools"] = [*body.get("tools", ()), *request.tool_specs]
        if request.resume_token:
            body["continuationToken"] = request.resume_token
        if choice := request.tool_choice:
            named = {"mode": "ANY", "allowedFunctionNames": [choice]}
            body["toolConfig"] = {
                "functionCallingConfig": {"mode": _MODES[choice]} if choice in _MODES else named
            }
        if request.preamble:
            body["systemInstruction"] = {"parts": [{"text": request.system}]}
        contents = body["contents"] = []
        names: dict[str, str] = {}
        # Text after function responses stays a turn of its own: some models refuse it in theirs.
        for message in request.messages:
            content = message.content
            parts = [{"text": content}] if type(content) is str else _parts(request, message, names)
            contents.append({"role": "model" if message.role == "assistant" else "user", "parts": parts})
        # Gemini 3 needs this switch to mix its own tools with functions, whichever way they were asked for.
        is_mixed = request.tools and request.tool_specs
        if is_mixed and request.quirks["hosted_tools"].get("web_search", {}).get("body"):
            return merge(body, SHOWS_TOOL_CALLS)
        return body


def _parts(request: Request, message: ChatMessage, names: dict[str, str]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    signature = None
    for part in message.parts:
        written = _part(part, names)
        if OF_NEXT_MEDIA not in written:
            parts.append(written | signature if signature and "inlineData" in written else written)
        signature = written.get(OF_NEXT_MEDIA)
    first_call = next((part for part in parts if "functionCall" in part), None)
    if first_call is not None and "thoughtSignature" not in first_call:
        first_call["thoughtSignature"] = placeholder_signature(request)
    return parts


def _part(part: Part, names: dict[str, str]) -> dict[str, Any]:
    match part:
        case Media():
            return _media(part)
        case ToolResult():
            return {"functionResponse": _response(part, names[part.call_id])}
        case Document():
            raise unsupported("documents to cite by itself")
        case ProviderToolCall() | ProviderToolResult():
            return dict(own_data(part))
        case Text():
            return {"text": part.text, **own_data(part)}
        case Reasoning():
            own = own_data(part)
            return (
                {"text": part.text, "thought": True, **own}
                if own.keys() == {"thoughtSignature"}
                else dict(own)
            )
        case ToolCall():
            names[part.id] = part.name
            call = {"id": part.id, "name": part.name, "args": exact_arguments(part)}
            return {"functionCall": call, **own_data(part)}
        case _:
            assert_never(part)


def _response(result: ToolResult, name: str) -> dict[str, Any]:
    value: Any = result.text
    if value.startswith(("{", "[")) and not _FRAGILE.search(value):
        try:
            value = codec.ANY.decode(value)
        except codec.MALFORMED:
            value = result.text
    response = {
        "id": result.call_id,
        "name": name,
        "response": {"error" if result.is_error else "output": value},
    }
    media = [_media(part) for part in result.parts if isinstance(part, Media)]
    return {**response, "parts": media} if media else response


def _media(media: Media) -> dict[str, Any]:
    if media.data is not None:
        return {"inlineData": {"mimeType": media.media_type, "data": media.data}}
    known = {} if media.media_type.endswith("*") else {"mimeType": media.media_type}
    return {"fileData": {**known, "fileUri": media.url}}


_BLOCKED = "SAFETY RECITATION BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR ESCALATION PUP_LIMITED_DISABLED"
FINISH_REASONS: dict[str, FinishReason] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(_BLOCKED.split(), "content_filter"),
}
OF_NEXT_MEDIA = "of_next_media"


class _Content(msgspec.Struct, gc=False):
    parts: list[dict[str, Any]] | None = None


class _Candidate(msgspec.Struct, rename="camel", gc=False):
    index: int | None = None
    content: _Content | None = None
    finish_reason: str | None = None
    logprobs_result: Any = None
    grounding_metadata: Any = None
    url_context_metadata: Any = None
    citation_metadata: Any = None
    continuation_token: Any = None


class _Feedback(msgspec.Struct, rename="camel", gc=False):
    block_reason: str | None = None


class _Usage(msgspec.Struct, rename="camel", gc=False):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None
    service_tier: Any = None
    traffic_type: Any = None  # Vertex's name for the tier.


class _Frame(msgspec.Struct, rename="camel", gc=False):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: _Usage | None = None
    model_version: str | None = None
    response_id: str | None = None
    error: Any = None


_FRAME = reader(_Frame)
_BODY: msgspec.json.Decoder[_Frame | list[_Frame]] = reader(_Frame | list[_Frame])


class GeminiDecoder(Decoder):
    """The stream has no closing event: it ends with a finish reason, perhaps more usage, and then nothing."""

    _finish: tuple[FinishReason, str | None] | None = None
    _usage: _Usage | None = None
    _grounded: list[_Candidate] | None = None  # The frames that told of sources.
    _calls = 0  # Of the provider's own tools.
    _last_call = ""
    _shown: frozenset[str] = frozenset()  # Those tools, by name, whose work came as parts.

    def on_event(self, name: bytes, data: bytes) -> None:
        if name in (b"", b"message", b"error"):
            self._on_frame(codec.decode(data, _FRAME))

    def on_body(self, data: bytes) -> None:
        body = codec.decode(data, _BODY)
        for frame in body if isinstance(body, list) else [body]:
            self._on_frame(frame)
        if self._finish is None and not isinstance(body, list) and not self.draft.is_empty:
            self._finish = ("other", None)

    def on_end(self) -> None:
        if self._finish is not None:
            if self._grounded:
                self._ground(self._grounded)
            self.draft.finish(*self._finish)

    def _on_frame(self, frame: _Frame) -> None:
        draft = self.draft
        if frame.error:
            raise classify({"error": frame.error})
        draft.model = frame.model_version or draft.model
        draft.request_id = draft.response_id = frame.response_id or draft.response_id
        if (usage := frame.usage_metadata) is not None and usage != self._usage:
            self._count(usage)
        if frame.prompt_feedback and (blocked := frame.prompt_feedback.block_reason):
            self._finish = ("content_filter", blocked)
        for candidate in frame.candidates or ():
            if candidate.index:
                continue
            raw = candidate.finish_reason
            if raw and raw != "FINISH_REASON_UNSPECIFIED":  # First, so that a botched call is not given out.
                blocked_image: FinishReason | None = "content_filter" if "IMAGE_" in raw else None
                self._finish = (FINISH_REASONS.get(raw, blocked_image) or read_finish(raw), raw)
                if raw == "CONTINUATION" and (token := text_of(candidate.continuation_token)):
                    draft.is_paused, draft.resume_token = True, token
            if candidate.grounding_metadata or candidate.url_context_metadata or candidate.citation_metadata:
                self._grounded = self._grounded or []
                self._grounded.append(candidate)
            self._on_parts((candidate.content and candidate.content.parts) or [])
            if candidate.logprobs_result and draft.logprobs is not None:
                draft.logprobs += read_gemini_logprobs(candidate.logprobs_result)

    def _count(self, usage: _Usage) -> None:
        self._usage = usage
        self.draft.served_at(usage.traffic_type or usage.service_tier)
        sent, made = usage.prompt_token_count, usage.candidates_token_count
        thoughts = usage.thoughts_token_count
        if sent is None and made is None and thoughts is None:
            return
        if usage.tool_use_prompt_token_count:
            sent = add_counts(sent, usage.tool_use_prompt_token_count)
        self.draft.usage = Usage(
            sent, (made or 0) + (thoughts or 0), usage.cached_content_token_count, None, thoughts
        )

    def _on_parts(self, parts: list[dict[str, Any]]) -> None:
        """A frame's first text goes on with the last frame's. Within a frame, a signed part stands alone."""
        draft = self.draft
        own = None
        for position, part in enumerate(parts):
            signed_before, signature = own, part.get("thoughtSignature")
            own = {"thoughtSignature": signature} if signature else None
            if "text" in part:
                if position and (signed_before or (own and part["text"])):
                    draft.split()
                thought = part.get("thought")
                (draft.reasoning if thought else draft.text)(part["text"])
                if own:
                    draft.sign(Reasoning if thought else Text, own)
            elif call := part.get("functionCall"):
                draft.call(call.get("id"), call.get("name"), call.get("args"), own)
            elif (inline := part.get("inlineData")) and not part.get("thought"):
                if own:  # Media goes to any provider, so its signature is kept in a part before it.
                    draft.opaque({OF_NEXT_MEDIA: own})
                try:
                    draft.media(Media(inline["mimeType"], msgspec.convert(inline["data"], bytes)))
                except InvalidRequestError as error:
                    raise ValueError(str(error)) from None
            elif part.keys() == {"thoughtSignature"} and own:
                draft.sign(Text, own)
            elif part:
                self._on_other(codec.fix_surrogates(part))

    def _new_id(self) -> str:
        request, self._calls = self.request, self._calls + 1
        return "call_" + codec.digest(len(request.messages), len(request.said), self._calls)[:9]

    def _on_other(self, part: dict[str, Any]) -> None:
        work = from_gemini(part, self._last_call, self._new_id())
        if work is None:
            return self.draft.opaque(part)
        if isinstance(work, ProviderToolCall):
            self._last_call = work.id
            self._shown |= {work.name} & {"web_search", "web_fetch"}
        self.draft.tool_work(work, part)

    def _ground(self, frames: list[_Candidate]) -> None:
        """At the end, since a stream's supports count across all its text, and its chunks across frames."""
        draft = self.draft

        def listed(field: str, *keys: str) -> list[Any]:
            lists = [dict_of(getattr(frame, field)).get(key) for frame in frames for key in keys]
            return [item for each in lists if isinstance(each, list) for item in each]

        sources = [
            citing.from_grounding_chunk(dict_of(c)) for c in listed("grounding_metadata", "groundingChunks")
        ]
        queries = list(
            dict.fromkeys(filter(None, map(text_of, listed("grounding_metadata", "webSearchQueries"))))
        )
        fetched = [
            page.get("retrievedUrl") for page in dicts_of(listed("url_context_metadata", "urlMetadata"))
        ]
        found = tuple([SearchResult(source.url, source.title, source.quote) for source in sources])
        if queries:
            draft.count_searches(1 if self.request.quirks["searches_billed_once"] else len(queries))
        # Older models and Vertex tell of their work only here, and want none of it back.
        for name, arguments in (("web_fetch", {"urls": fetched}), ("web_search", {"queries": queries})):
            if any(arguments.values()) and name not in self._shown:
                id = self._new_id()
                results, found = ((), found) if name == "web_fetch" and queries else (found, ())
                draft.tool_work(ProviderToolCall(id, name, arguments), {}, first=True)
                draft.tool_work(ProviderToolResult(id, name, results=results), {}, first=True)
        if found:
            draft.add_results(found)
        supports = dicts_of(listed("grounding_metadata", "groundingSupports"))
        for recited in dicts_of(listed("citation_metadata", "citationSources", "citations")):
            if source := citing.from_grounding_chunk({"web": recited}) if recited.get("uri") else None:
                supports.append({"segment": recited, "groundingChunkIndices": [len(sources)]})
                sources.append(source)
        self._cite(supports, sources)

    def _cite(self, supports: list[dict[str, Any]], sources: list[Citation]) -> None:
        draft = self.draft
        text, sent = draft.said(), draft.as_sent()
        offsets, unused = citing.ByteOffsets(sent), dict(enumerate(sources))
        for support in supports:
            segment = dict_of(support.get("segment"))
            start, end = offsets.index(segment.get("startIndex")), offsets.index(segment.get("endIndex"))
            # Its offsets can be a byte off, or count from the start of one part, so its text decides.
            span = citing.locate(Citation(), text, text_of(segment.get("text")) or sent[start:end], start)
            for index in support.get("groundingChunkIndices") or ():
                if type(index) is int and 0 <= index < len(sources):
                    unused.pop(index, None)
                    draft.cite(with_span(sources[index], span.start, span.end))
        for source in unused.values():
            draft.cite(source)


class _Vector(msgspec.Struct):
    values: list[float]


class _EmbeddingUsage(msgspec.Struct, rename="camel"):
    prompt_token_count: int | None = None


class _EmbeddingReply(msgspec.Struct, rename="camel"):
    embeddings: list[_Vector]
    usage_metadata: _EmbeddingUsage | None = None


class GeminiEmbedder(Embedder):
    _reader = reader(_EmbeddingReply)

    def __init__(self, provider: Gemini) -> None:
        super().__init__(provider)
        self._resource = provider.resource()
        self.apply_gemini_limits()

    def path(self) -> str:
        return f"/v1beta/{self._resource}:batchEmbedContents"

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        # Every setting, such as `taskType`, belongs to each text's own request.
        size = {} if dimensions is None else {"outputDimensionality": dimensions}
        shared = {"model": self._resource, **size, **extra}
        return {"requests": [{**shared, "content": {"parts": [{"text": text}]}} for text in texts]}

    def read(self, data: bytes) -> Embedded:
        reply = codec.decode(data, self._reader)
        usage = reply.usage_metadata or _EmbeddingUsage()
        return Embedded([finite(item.values) for item in reply.embeddings], usage.prompt_token_count)


embedder.register(Gemini, GeminiEmbedder)


@counter.register
def _counter(provider: Gemini) -> Counter:
    resource = provider.resource()

    def body(chat: dict[str, Any]) -> dict[str, Any]:
        chat.pop("store", None)
        chat.pop("serviceTier", None)
        # Only the longer form takes system text and tools.
        return (
            chat if chat.keys() == {"contents"} else {"generateContentRequest": {"model": resource, **chat}}
        )

    return Counter(f"/v1beta/{resource}:countTokens", body, "totalTokens")


@lister.register
def _lister(provider: Gemini) -> Lister:
    return Lister("/v1beta/models?pageSize=1000", _read_models, "pageToken")


def _read_models(body: Any) -> Page:
    rows = body["models"] if body.keys() - {"nextPageToken"} else ()  # An empty list is left out.
    models = [read_model(row["name"].removeprefix("models/"), row) for row in rows]
    return Page(models, body.get("nextPageToken") or None)
