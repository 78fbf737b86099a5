"""Requests to Ollama's own `/api/chat`."""

from typing import Any, ClassVar, Unpack

from llmclient.core.errors import ConfigurationError
from llmclient.core.media import Media
from llmclient.core.messages import ChatMessage, Reasoning, ToolResult, paragraphs
from llmclient.core.policies import is_count
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.ollama.decoder import OllamaDecoder
from llmclient.providers.openai_chat.adapter import function_tools
from llmclient.providers.quirks import LEVELS, Quirks
from llmclient.providers.request import Request
from llmclient.providers.tool_calls import exact_arguments
from llmclient.providers.vendors import VENDORS


class Ollama(Provider):
    """Ollama's native API. `base_url` is the bare origin, and `num_ctx` sets the context window."""

    format = "ollama"
    vendor = VENDORS["ollama"]
    own_suffix = "/api|/v1"
    format_quirks: ClassVar[Quirks] = {
        "fields": {
            "max_tokens": "options.num_predict",
            **{name: f"options.{name}" for name in ("temperature", "top_p", "stop", "seed")},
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

    def decoder(self, request: Request) -> OllamaDecoder:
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
            elif message.role == "tool":
                turns += [_result(part, names) for part in message.parts if isinstance(part, ToolResult)]
            else:
                names.update({call.id: call.name for call in message.tool_calls})
                turns.append(_turn(message))
        return body


def _result(result: ToolResult, names: dict[str, str]) -> dict[str, Any]:
    call_id = result.call_id
    return {"role": "tool", "content": result.text, "tool_name": names[call_id], "tool_call_id": call_id}


def _turn(message: ChatMessage) -> dict[str, Any]:
    parts = message.parts
    more = {
        "thinking": "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "images": [part.data for part in parts if isinstance(part, Media)],
        "tool_calls": [
            {"id": call.id, "function": {"name": call.name, "arguments": exact_arguments(call)}}
            for call in message.tool_calls
        ],
    }
    text = message.text if message.role == "assistant" else paragraphs(parts)
    return {"role": message.role, "content": text, **{key: value for key, value in more.items() if value}}
