"""Ollama's own format: `/api/chat`, embedding and the list of models."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Unpack, assert_never

import msgspec

from llmclient import codec
from llmclient.core.messages import (
    ChatMessage,
    Document,
    Media,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    exact_arguments,
    paragraphs,
)
from llmclient.core.policies import is_count
from llmclient.core.response import FinishReason, Usage
from llmclient.core.settings import merge
from llmclient.errors import ConfigurationError
from llmclient.formats.openai_chat import function_tools
from llmclient.framing import Framer, JsonLines
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.decoder import Decoder, malformed, reader
from llmclient.providers.failures import classify
from llmclient.providers.logprobs import read_logprobs
from llmclient.providers.lookups.embedding import Embedded, Embedder, embedder, finite
from llmclient.providers.lookups.listing import Lister, Page, lister, read_model
from llmclient.providers.vendors import VENDORS
from llmclient.translate.quirks import LEVELS, LOGPROBS, PENALTIES, Quirks, same_names
from llmclient.translate.request import Request


class Ollama(Provider):
    """Ollama's native API. `base_url` is the bare origin, and `num_ctx` sets the context window."""

    format = "ollama"
    vendor = VENDORS["ollama"]
    own_suffix = "/api|/v1"
    format_quirks: ClassVar[Quirks] = {
        "fields": {
            "max_tokens": "options.num_predict",
            **{
                name: f"options.{name}"
                for name in ("temperature", "top_p", "top_k", "stop", "seed", *PENALTIES)
            },
            **same_names(*LOGPROBS),
        },
        # Left alone, Ollama drops what does not fit and says nothing.
        "body": {"truncate": False, "shift": False},
        "may_cut_prompt": False,
        "reasoning": {"off": {"think": False}, **{level: {"think": True} for level in LEVELS}},
        "tools": "yes",
        "tool_choice": "no",
        "tool_refs": False,
        "schema": "both",
        "schema_with_tools": False,
        "media": "image/.+",
    }

    def __init__(self, model: str, *, num_ctx: int | None = None, **options: Unpack[ProviderOptions]) -> None:
        if num_ctx is not None and not is_count(num_ctx):
            raise ConfigurationError(f"num_ctx must be a whole number, 1 or more, not {num_ctx!r}")
        super().__init__(model, **options)
        self.num_ctx = num_ctx

    def path(self, request: Request) -> str:
        return "/api/chat"

    def decoder(self, request: Request) -> Decoder:
        return OllamaDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = {"model": self.model, "stream": request.stream, **self.start_body(request)}
        if self.num_ctx is not None:
            body["options"] = {**body.get("options", {}), "num_ctx": self.num_ctx}
        if request.schema is not None:
            body["format"] = request.schema
        if request.tools:
            body["tools"] = function_tools(request)
        turns = body["messages"] = [{"role": "system", "content": request.system}] if request.preamble else []
        names: dict[str, str] = {}
        for message in request.messages:
            if type(message.content) is str:
                turns.append({"role": message.role, "content": message.content})
            else:
                turns += _turns(message, names)
        return body


def _turns(message: ChatMessage, names: dict[str, str]) -> list[dict[str, Any]]:
    """One turn, or one for each result. `names` has the tool that each earlier call id stands for."""
    text = message.text if message.role == "assistant" else paragraphs(message.parts)
    turn: dict[str, Any] = {"role": message.role, "content": text}
    results = []
    for part in message.parts:
        match part:
            case Text() | Document() | ProviderToolCall() | ProviderToolResult():
                pass  # Text is in `content`, and the others were made text.
            case Reasoning():
                if part.text:
                    turn["thinking"] = turn.get("thinking", "") + part.text
            case Media():
                turn.setdefault("images", []).append(part.data)
            case ToolCall():
                names[part.id] = part.name
                function = {"name": part.name, "arguments": exact_arguments(part)}
                turn.setdefault("tool_calls", []).append({"id": part.id, "function": function})
            case ToolResult():
                call = {"tool_name": names[part.call_id], "tool_call_id": part.call_id}
                results.append({"role": "tool", "content": part.text, **call})
            case _:
                assert_never(part)
    return results or [turn]


DONE_REASONS: dict[str | None, FinishReason] = {None: "stop", "stop": "stop", "length": "length"}


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Line(msgspec.Struct, gc=False):
    model: str | None = None
    message: _Message | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    logprobs: Any = None
    error: Any = None


_LINE = reader(_Line)


class OllamaDecoder(Decoder):
    _thought = False

    def framer(self, head: bytes) -> Framer:
        return JsonLines() if self.request.stream else super().framer(head)

    def on_event(self, name: bytes, data: bytes) -> None:
        line = codec.decode(data, _LINE)
        draft = self.draft
        if line.error:
            raise classify({"error": line.error})
        draft.model = line.model or draft.model
        if (message := line.message) is not None:
            if message.thinking:
                self._thought = True
                draft.reasoning(message.thinking)
            if message.content:
                draft.text(message.content)
            for call in message.tool_calls or ():
                draft.call(call.id, call.function.name, call.function.arguments)
        if line.logprobs and draft.logprobs is not None:
            draft.logprobs += read_logprobs(line.logprobs)
        if line.done:
            self._finish(line)

    def on_body(self, data: bytes) -> None:
        lines = JsonLines().feed(data + b"\n")
        # Ollama streams unless told not to, so a gateway that drops the switch gives lines.
        for _, line in lines if lines[0][1].rstrip().endswith(b"}") else [(b"", data)]:
            self.on_event(b"", line)

    def _finish(self, line: _Line) -> None:
        draft, raw = self.draft, line.done_reason or None
        draft.usage = Usage(line.prompt_eval_count, line.eval_count)
        if draft.is_empty and raw in (None, "load", "unload"):
            raise malformed("the reply holds no answer", "no_answer")
        if self._thought:
            draft.sign(Reasoning, {})  # No signature, but it goes back to the model that thought it.
        draft.finish(DONE_REASONS.get(raw, "other"), raw)


class _EmbeddingReply(msgspec.Struct):
    embeddings: list[list[float]]
    model: str | None = None
    prompt_eval_count: int | None = None


class OllamaEmbedder(Embedder):
    _reader = reader(_EmbeddingReply)

    def __init__(self, provider: Ollama) -> None:
        super().__init__(provider)
        self._options = {} if provider.num_ctx is None else {"options": {"num_ctx": provider.num_ctx}}

    def path(self) -> str:
        return "/api/embed"

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        size = {} if dimensions is None else {"dimensions": dimensions}
        body = {"model": self.provider.model, "input": texts, "truncate": False, **size, **self._options}
        return merge(body, extra)

    def read(self, data: bytes) -> Embedded:
        reply = codec.decode(data, self._reader)
        return Embedded([*map(finite, reply.embeddings)], reply.prompt_eval_count, reply.model)


embedder.register(Ollama, OllamaEmbedder)


@lister.register
def _lister(provider: Ollama) -> Lister:
    return Lister(
        "/api/tags", lambda body: Page([read_model(row["name"], row) for row in body["models"] or ()])
    )
