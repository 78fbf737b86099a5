"""lm15's async adapters, with no router. Dicts become its `Message` on the clock; streams are raw events.

It sends a schema but validates nothing, and has no partial values.
"""

from functools import cache
from typing import Any

import lm15
from lm15 import Config, FunctionTool, Message, Request, StreamDeltaEvent, TextDelta, TextPart
from lm15.transports import StdlibAsyncTransport
from lm15.types import image

from . import API_KEY, MAX_TOKENS, MODELS, Prompt, Take, once

_MESSAGE = {"user": Message.user, "assistant": Message.assistant}
_ADAPTERS = {
    "openai": ("OpenAIChatLM", "/v1"),
    "anthropic": ("AnthropicLM", "/v1"),
    "responses": ("OpenAILM", "/v1"),
    "gemini": ("GeminiLM", "/v1beta"),
}


def adapter(wire: str, origin: str, prefix: str = "Async", key: str = API_KEY, **options: Any) -> Any:
    kind, suffix = _ADAPTERS[wire]
    return getattr(lm15, prefix + kind)(api_key=key, base_url=origin + suffix, **options)


def _messages(prompt: Prompt) -> tuple[Message, ...]:
    return tuple(_MESSAGE[turn["role"]](turn["content"]) for turn in prompt)


@cache
def _tools(toolbox: Any) -> tuple[FunctionTool, ...]:
    return tuple(FunctionTool(**schema) for schema in toolbox.schemas)


@cache
def _typed_config(output: Any) -> Config:
    response_format = {"type": "json_schema", "name": output.__name__, "schema": output.model_json_schema()}
    return Config(max_tokens=MAX_TOKENS, response_format=response_format)


class Driver:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        self.wire, self.origin = wire, origin
        self.lm = adapter(wire, origin)
        self.blocking = once(lambda: adapter(wire, origin, prefix=""))
        self.model = MODELS[wire]
        self.config = Config(max_tokens=MAX_TOKENS)

    async def chat(self, prompt: Prompt) -> str | None:
        return (await self.lm.complete(Request(self.model, _messages(prompt), config=self.config))).text

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = _tools(toolbox) if toolbox else ()
        async for event in self.lm.stream(
            Request(self.model, _messages(prompt), tools=tools, config=self.config)
        ):
            if isinstance(event, StreamDeltaEvent) and isinstance(event.delta, TextDelta):
                take(event.delta.text)

    def blocking_chat(self, prompt: Prompt) -> str | None:
        return self.blocking().complete(Request(self.model, _messages(prompt), config=self.config)).text

    def blocking_stream(self, prompt: Prompt, take: Take) -> None:
        for event in self.blocking().stream(Request(self.model, _messages(prompt), config=self.config)):
            if isinstance(event, StreamDeltaEvent) and isinstance(event.delta, TextDelta):
                take(event.delta.text)

    def allow(self, connections: int) -> None:
        self.lm = adapter(self.wire, self.origin, transport=StdlibAsyncTransport(max_connections=connections))

    async def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        request = Request(self.model, _messages(prompt), tools=_tools(toolbox), config=self.config)
        call = (await self.lm.complete(request)).tool_calls[0]
        return call.name, call.input

    async def typed(self, prompt: Prompt, output: Any) -> Any:
        response = await self.lm.complete(
            Request(self.model, _messages(prompt), config=_typed_config(output))
        )
        return output.model_validate_json(response.text)

    async def image(self, prompt: Prompt, png: bytes) -> str | None:
        message = Message.user([TextPart(prompt[0]["content"]), image(data=png, media_type="image/png")])
        return (await self.lm.complete(Request(self.model, (message,), config=self.config))).text
