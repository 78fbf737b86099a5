"""OpenAI's Chat Completions format, as its many copies really speak it."""

from collections.abc import Sequence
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
    SearchResult,
    Text,
    ToolCall,
    ToolResult,
    own_data,
    paragraphs,
)
from llmclient.core.openai_shape import write_call, write_part
from llmclient.core.provider_parts import (
    dict_of,
    dicts_of,
    portable_name,
    read_arguments,
    read_results,
    text_of,
)
from llmclient.core.response import FinishReason
from llmclient.errors import InvalidRequestError
from llmclient.formats.claude import cache_control, put_long_marks_first
from llmclient.formats.openai_common import OpenAIEmbedder, OpenAIUsage, list_openai_models
from llmclient.providers import citing
from llmclient.providers.base import Provider
from llmclient.providers.decoder import KEEPALIVE, Decoder, malformed, reader
from llmclient.providers.draft import Slot
from llmclient.providers.failures import classify, is_stated, read_failure, read_finish
from llmclient.providers.logprobs import read_logprobs
from llmclient.providers.lookups.embedding import embedder
from llmclient.providers.lookups.listing import lister
from llmclient.providers.vendors import CHAT_FIELDS, OPENAI_CHAT
from llmclient.translate.history import placeholder_signature
from llmclient.translate.quirks import ALL_LEVELS, WEB_IMAGES, Quirks
from llmclient.translate.request import Request

_STRICT = {"strict": True}


class OpenAIChat(Provider):
    """OpenAI's Chat Completions API, and the many servers that copy it. `base_url` ends in `/v1`."""

    format = "openai-chat"
    vendor = OPENAI_CHAT
    own_suffix = "/chat/completions"
    format_quirks: ClassVar[Quirks] = {
        "names": True,
        "fields": CHAT_FIELDS,
        "max_stops": 4,
        "stream_body": {"stream_options": {"include_usage": True}},
        "reasoning": {
            "off": {"reasoning_effort": "none"},
            **{e: {"reasoning_effort": e} for e in ALL_LEVELS},
        },
        "tools": "yes",
        "strict_tools": True,
        "call_id": ".{1,40}",
        "schema": "both",
        "dialect": "openai",
        "media": f"{WEB_IMAGES}|application/pdf|audio/(wav|mpeg)",
        "media_urls": WEB_IMAGES,
        "file_ids": True,
        "image_detail": True,
    }

    def path(self, request: Request) -> str:
        return "/chat/completions"

    def decoder(self, request: Request) -> Decoder:
        return ChatDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = {"model": self.model, **self.start_body(request)}
        if request.stream:
            body["stream"] = True
        if request.tools:
            body["tools"] = function_tools(request)
        if request.tool_specs:
            body["tools"] = [*request.tool_specs, *body.get("tools", ())]
        if choice := request.tool_choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice in ("auto", "none", "required") else named
        if request.output is not None:
            if request.schema is not None:
                wanted = {"name": request.output.name, "schema": request.schema, "strict": request.strict}
                body["response_format"] = {"type": "json_schema", "json_schema": wanted}
            elif request.quirks["schema"] == "json_object":
                body["response_format"] = {"type": "json_object"}
        if request.cache:
            body.update(_mark(request, request.cache))
        body["messages"] = _turns(request)
        if request.quirks["cache_marks"]:
            _order_marks(request, body)
        if request.quirks["prefill"] == "marked" and request.messages[-1].role == "assistant":
            body["messages"][-1]["prefix"] = True
        if request.quirks["signs_calls"]:
            _sign_for_google(request, body["messages"])
        return body


def function_tools(request: Request) -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {**tool.summary(), "parameters": tool.parameters, **(_STRICT if tool.strict else {})},
            **_mark(request, tool.cache),
        }
        for tool in request.tools
    ]


def _mark(request: Request, cache: Cache) -> dict[str, Any]:
    return {"cache_control": cache_control(cache)} if cache and request.quirks["cache_marks"] else {}


def _order_marks(request: Request, body: dict[str, Any]) -> None:
    parts = [part for turn in body["messages"] if type(turn["content"]) is list for part in turn["content"]]
    blocks = (*body.get("tools", ()), *parts, body)
    put_long_marks_first(request, [block["cache_control"] for block in blocks if "cache_control" in block])


def _turns(request: Request) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    if request.preamble:
        turns.append({"role": "system", "content": _content(request, request.preamble)})
    for message in request.messages:
        content = message.content
        if type(content) is str:
            turns.append({"role": message.role, "content": content})
        elif message.role == "tool":
            turns += [_result(request, part) for part in message.parts if isinstance(part, ToolResult)]
        elif message.role == "assistant":
            turns.append(_assistant(request, message))
        else:
            turns.append({"role": message.role, "content": _content(request, message.parts)})
        if message.name:
            turns[-1]["name"] = message.name
    return turns


def _sign_for_google(request: Request, turns: list[dict[str, Any]]) -> None:
    for turn in turns:
        if "tool_calls" in turn and "extra_content" not in (first := turn["tool_calls"][0]):
            first["extra_content"] = {"google": {"thought_signature": placeholder_signature(request)}}


def _content(request: Request, parts: Sequence[Part]) -> str | list[dict[str, Any]]:
    """A string wherever one will do, since some chat templates take nothing else."""
    marks = request.quirks["cache_marks"]
    if all([isinstance(part, Text) and not (marks and part.cache) for part in parts]):
        return paragraphs(parts)
    return [write_part(part) | _mark(request, part.cache) for part in parts if isinstance(part, Text | Media)]


def _result(request: Request, result: ToolResult) -> dict[str, Any]:
    parts = [Text(result.content, result.cache)] if isinstance(result.content, str) else result.parts
    return {"role": "tool", "tool_call_id": result.call_id, "content": _content(request, parts)}


def _assistant(request: Request, message: ChatMessage) -> dict[str, Any]:
    calls = message.tool_calls
    turn: dict[str, Any] = {"role": "assistant", "content": message.text or (None if calls else "")}
    if request.quirks["cache_marks"] and any(isinstance(p, Text) and p.cache for p in message.parts):
        turn["content"] = _content(request, [part for part in message.parts if not isinstance(part, Media)])
    if calls and (field := request.quirks["reasoning_field"]):
        turn[field] = ""
    chunks: list[dict[str, Any]] = []  # What goes in a list of content, before the text.
    for part in message.parts:
        match part:
            case Text() | ToolResult():
                pass  # Text is in `content`, and a result has a turn of its own.
            case Document() | ProviderToolCall() | ProviderToolResult():
                pass  # This format takes none, so they were made text.
            case Media():
                turn.setdefault("images", []).append(write_part(part))
            case ToolCall():
                turn.setdefault("tool_calls", []).append(write_call(part) | own_data(part))
            case Reasoning():
                _add_reasoning(request, part, turn, chunks, beside_calls=bool(calls))
            case _:
                assert_never(part)
    if chunks:
        turn["content"] = [*chunks, *([write_part(Text(message.text))] if message.text else [])]
    return turn


def _add_reasoning(
    request: Request, part: Reasoning, turn: dict[str, Any], chunks: list[dict[str, Any]], beside_calls: bool
) -> None:
    """Put reasoning back where this server sent it."""
    data = own_data(part)
    if "chunk" in data:
        chunks.append({"type": "thinking", "thinking": [write_part(Text(part.text))], **data["chunk"]})
    elif "type" in data:
        chunks.append(data)
    elif block := data.get("thinking_block"):
        written = block if "type" in block else {"type": "thinking", "thinking": part.text, **block}
        turn.setdefault("thinking_blocks", []).append(written)
    elif "field" not in data:
        turn.update(data)
    elif beside_calls:
        turn[data["field"]] = turn.get(data["field"], "") + part.text
    else:
        request.note("reasoning_dropped", "reasoning was left out: it is only needed beside tool calls")


FINISH_REASONS: dict[str | None, FinishReason] = {
    None: "stop",
    "stop": "stop",
    "eos": "stop",
    "eos_token": "stop",
    "end_turn": "stop",
    "tool_calls": "tool_calls",
    "function_call": "tool_calls",
    "length": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}
_CHUNK_EVENTS = (b"message", b"chunk", b"chat.completion.chunk", b"data", b"done")
_DETAIL_TEXTS = ("text", "summary")


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None  # Gemini's signature.


class _Chunk(msgspec.Struct, gc=False):
    """Mistral's content is a list of these."""

    text: str | None = None
    thinking: "list[_Chunk] | str | None" = None
    signature: str | None = None


class _Link(msgspec.Struct, gc=False):
    url: str


class _Image(msgspec.Struct, gc=False):
    """One that the model made, as OpenRouter and some gateways send it."""

    image_url: _Link


class _Delta(msgspec.Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    images: list[_Image] | None = None
    annotations: Any = None
    executed_tools: Any = None  # Groq's own tools at work.


class _Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # OpenRouter says `stop` for the upstream's failures too.
    logprobs: Any = None
    error: Any = None


class _Groq(msgspec.Struct, gc=False):
    usage: OpenAIUsage | None = None
    error: Any = None


class _Frame(msgspec.Struct, gc=False):
    id: Any = None
    system_fingerprint: Any = None
    service_tier: Any = None
    model: str | None = None
    choices: list[_Choice] | None = None
    usage: OpenAIUsage | None = None
    error: Any = None
    x_groq: _Groq | None = None
    base_resp: Any = None  # MiniMax's status.
    citations: Any = None  # URLs, from Perplexity and xAI. Perplexity repeats them in every frame.
    search_results: Any = None


_FRAME = reader(_Frame)


class ChatDecoder(Decoder):
    _raw_finish: str | None = None
    _field: str | None = None  # Where the reasoning came.
    _chunk: dict[str, str] | None = None  # What Mistral's thinking chunk held besides its text.
    _latest: Slot | None = None
    _tier: Any = None  # As the last frame named it.
    _listing: _Frame | None = None  # The last frame that listed sources.

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._streamed = False
        self._annotations: list[dict[str, Any]] = []
        self._executed: dict[str, str] = {}  # The name of each call of Groq's own tools, by its id.
        self._calls: dict[int | str, Slot] = {}  # By id, and the latest at each index.
        self._details: list[tuple[dict[str, Any], list[str]]] = []

    def on_event(self, name: bytes, data: bytes) -> None:
        if name and name not in _CHUNK_EVENTS:
            return self._on_named(name, data)
        try:
            frame = _FRAME.decode(data)
        except codec.MALFORMED as error:
            if data.startswith(b"[DONE]"):
                return self._finish()
            frame = codec.decode_lenient(error, data, _FRAME)
        if frame.model:
            self.draft.model = frame.model
        if frame.service_tier and frame.service_tier != self._tier:
            self._tier = frame.service_tier
            self.draft.served_at(self._tier)
        if frame.usage is not None or frame.error or frame.x_groq or frame.base_resp or not frame.choices:
            self._on_envelope(frame, data)
        if frame.citations or frame.search_results:
            self._listing = frame
        for choice in frame.choices or ():
            if choice.index:
                continue
            # Perplexity sends both: an empty delta in a whole reply, and the text so far in a stream.
            if choice.message is not None and (self._whole or not (self._streamed or choice.delta)):
                self._on_delta(choice.message, True)
            elif choice.delta is not None:
                self._streamed = True
                self._on_delta(choice.delta, False)  # Not by keyword, which is a slower call.
            if choice.logprobs and self.draft.logprobs is not None:
                self.draft.logprobs += read_logprobs(
                    choice.logprobs.get("content") or choice.logprobs.get("refusal") or []
                )
            if choice.finish_reason or choice.error:
                self._on_finish_reason(frame, choice)

    def on_body(self, data: bytes) -> None:
        self.on_event(b"", data)
        self._finish()

    def on_end(self) -> None:
        if self._raw_finish:  # Some servers never send [DONE].
            self._finish()

    def is_foreign(self, event: dict[str, Any]) -> bool:
        return "choices" not in event and event["type"] != "error"

    def _on_named(self, name: bytes, data: bytes) -> None:
        try:
            payload = codec.decode(data, codec.ANY)
        except codec.MALFORMED:
            return
        if payload is not None and name != b"error" and not KEEPALIVE.fullmatch(name[-100:]):
            self.draft.custom(name.decode(errors="replace"), payload)

    def _on_envelope(self, frame: _Frame, data: bytes) -> None:
        if frame.usage is not None:
            self.draft.served_at(frame.usage.service_tier)
        groq = frame.x_groq
        if usage := frame.usage or (groq and groq.usage):
            usage.report_to(self.draft)
        if groq and groq.error:
            raise classify({"error": groq.error})
        may_have_failed = frame.error or frame.base_resp or not (frame.choices or frame.usage)
        if may_have_failed and (failure := read_failure(data)):
            raise failure

    def _on_finish_reason(self, frame: _Frame, choice: _Choice) -> None:
        if is_stated(choice.error):
            raise classify({"error": choice.error})
        draft, raw = self.draft, choice.finish_reason
        for word in (raw, choice.native_finish_reason):
            if word and word not in FINISH_REASONS:
                read_finish(word)  # Now, since a server may follow a failure with an ordinary ending.
        self._raw_finish = raw or self._raw_finish
        draft.response_id = frame.id if isinstance(frame.id, str) else None
        draft.fingerprint = frame.system_fingerprint if isinstance(frame.system_fingerprint, str) else None

    def _on_delta(self, delta: _Delta, whole: bool) -> None:
        if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
            self._on_reasoning(delta)
        if delta.executed_tools or delta.annotations:
            self._on_grounding(delta, whole)
        content = delta.content
        if isinstance(content, str):
            self.draft.text(content)
        elif content:
            self._on_chunks(content)
        if delta.images is not None:
            self._on_images(delta.images)
        if delta.refusal:
            self.draft.refused = True
            self.draft.text(delta.refusal)
        if delta.tool_calls:
            for call in delta.tool_calls:
                self._on_call(call, whole)
        elif (old_style := delta.function_call) and (old_style.name or old_style.arguments):
            self._on_call(_Call(function=old_style), whole)

    def _on_grounding(self, delta: _Delta, whole: bool) -> None:
        self._annotations += dicts_of(delta.annotations)
        for tool in dicts_of(delta.executed_tools):  # A stream has each twice: begun, and with its output.
            name = portable_name(tool.get("name") or tool.get("type"))
            if (id := f"{name}_{tool.get('index')}") not in self._executed:
                self._executed[id] = name
                self.draft.tool_work(ProviderToolCall(id, name, read_arguments(tool.get("arguments"))), None)
            if whole or "output" in tool:
                found = read_results(dict_of(tool.get("search_results")).get("results"))
                output = "" if found else text_of(tool.get("output")) or ""
                self.draft.tool_work(ProviderToolResult(id, name, output, found), None)
                self._annotations += [{"url": page.url, "title": page.title} for page in found]

    def _cite(self) -> None:
        """At the end, since a source may come before the text that it marks."""
        draft = self.draft
        annotated = list(dict.fromkeys(filter(None, map(citing.from_annotation, self._annotations))))
        draft.cite_within(draft.as_sent(), annotated)
        if (frame := self._listing) is None:
            return
        results = {found.url: found for found in read_results(frame.search_results)}
        urls = frame.citations if isinstance(frame.citations, list) else []
        listed = [*map(text_of, urls)]
        sources, known, numbered = {}, {citation.url for citation in annotated}, set(listed)
        for number, url in enumerate([*listed, *[url for url in results if url not in numbered]], 1):
            if url and url not in known:
                found = results.get(url) or SearchResult()
                sources[number] = Citation(url=url, title=found.title, quote=found.text)
        for citation in citing.from_markers(draft.said(), sources, unmarked=True):
            draft.cite(citation)

    def _on_chunks(self, chunks: list[dict[str, Any]]) -> None:
        for fields in chunks:
            if isinstance(fields.get("type"), str) and fields.keys().isdisjoint(_Chunk.__struct_fields__):
                self.draft.opaque(fields)
                continue
            chunk = msgspec.convert(fields, _Chunk)
            thinking = chunk.thinking or ""
            if thinking or chunk.signature:
                self._chunk = {"signature": chunk.signature} if chunk.signature else self._chunk or {}
            self.draft.reasoning(
                thinking if isinstance(thinking, str) else "".join(c.text or "" for c in thinking)
            )
            self.draft.text(chunk.text or "")

    def _on_images(self, images: list[_Image]) -> None:
        try:
            for image in images:
                self.draft.media(Media.from_url(image.image_url.url))
        except InvalidRequestError as error:
            raise ValueError(str(error)) from None

    def _on_reasoning(self, delta: _Delta) -> None:
        text = delta.reasoning_content or delta.reasoning
        if text:
            self._field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self.draft.reasoning(text)
        for detail in delta.reasoning_details or ():
            piece = msgspec.convert(next((detail[key] for key in _DETAIL_TEXTS if detail.get(key)), ""), str)
            if not text:
                self.draft.reasoning(piece)
            self.draft.progressed = True
            last = self._details[-1][0] if self._details else {}
            same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
            # A stream sends an item's text in pieces, and then its signature.
            if (
                self._streamed
                and self._details
                and same
                and "data" not in detail
                and not last.get("signature")
            ):
                last.update({key: value for key, value in detail.items() if value})
                self._details[-1][1].append(piece)
            else:
                self._details.append((detail, [piece]))

    def _on_call(self, call: _Call, whole: bool) -> None:
        function = call.function or _Function()
        slot = None if whole else self._continued(call, function)
        if slot is None:
            # A call that is restated with no id keeps the one that it had, so that it is given once.
            before = None if whole or call.index is None else self._calls.get(call.index)
            inherited = before.id if before is not None and before.name == function.name else None
            slot = self.draft.start_call(call.id or inherited, function.name)
        elif function.name and not slot.pieces and function.name != slot.name:
            slot.name += function.name  # A name may come in pieces too, or be repeated whole.
        self._latest = slot
        slot.id, slot.name = slot.id or call.id or "", slot.name or function.name or ""
        for key in (call.id or None, call.index):
            if key is not None:
                self._calls[key] = slot
        if call.extra_content:
            slot.replay = {"extra_content": call.extra_content}
        if (arguments := function.arguments) is not None:
            self.draft.add_arguments(
                slot, arguments if isinstance(arguments, str) else codec.as_received(arguments)
            )

    def _continued(self, call: _Call, function: _Function) -> Slot | None:
        """The call that this fragment belongs to, or None if it starts one."""
        slot = self._latest if call.index is None else self._calls.get(call.index)
        if slot is not None and call.id and slot.id != call.id and (slot.id or call.index is None):
            # Some servers make up an id for each fragment. Others number every call alike.
            goes_on = function.arguments and (function.name or slot.name) == slot.name
            slot = self._calls.get(call.id) or (slot if goes_on and not _is_complete(slot) else None)
        if slot is None or not (function.name and slot.name):
            return slot
        # Some servers number no call, or number them all alike: a name after whole arguments starts anew.
        if function.name != slot.name:
            return None if _is_complete(slot) or not (slot.id or slot.pieces) else slot
        arguments = function.arguments
        opens = arguments.lstrip().startswith("{") if isinstance(arguments, str) else bool(arguments)
        holds_place = slot.id and slot.pieces == ["{}"]  # The real arguments of this call are still to come.
        return None if opens and not holds_place and _is_complete(slot) else slot

    def _finish(self) -> None:
        draft, raw = self.draft, self._raw_finish
        if raw is None and draft.is_empty:
            raise malformed("the reply holds no answer", "no_answer")
        if self._details:
            for detail, pieces in self._details:
                detail.update({key: "".join(pieces) for key in _DETAIL_TEXTS if detail.get(key)})
            draft.sign(Reasoning, {"reasoning_details": [detail for detail, _ in self._details]})
        elif self._field:
            draft.sign(Reasoning, {"field": self._field})
        elif self._chunk is not None:
            draft.sign(Reasoning, {"chunk": self._chunk})
        if self._executed:
            draft.count_searches([*self._executed.values()].count("web_search"))
        if self._annotations or self._listing:
            self._cite()
        if self.request.hosted_tools and "web_search_options" in self.request.tool_body:
            draft.count_searches(1)  # Such a model searches once for each request, and does not say so.
        draft.finish(FINISH_REASONS.get(raw, "other"), raw)


def _is_complete(slot: Slot) -> bool:
    if not slot.pieces or not slot.pieces[-1].rstrip().endswith("}"):
        return False
    try:
        codec.decode("".join(slot.pieces), codec.OBJECT)
    except codec.MALFORMED:
        return False
    return True


embedder.register(OpenAIChat, OpenAIEmbedder)
lister.register(OpenAIChat, list_openai_models)
