"""litellm's `acompletion`, with no router or callbacks. It takes dicts, and has no partial values."""

import json
from typing import Any

from litellm import acompletion, aembedding, aresponses, completion

from . import API_KEY, EMBEDDING_MODEL, MAX_TOKENS, MODELS, REGION, Prompt, Take
from .openai_shapes import responses_tools, tool_dicts, with_image

# Without the server's usage it would count the tokens itself.
_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
_ROUTES = {  # A model's prefix, and what follows the origin.
    "openai": ("openai", "/v1"),
    "anthropic": ("anthropic", ""),
    "bedrock": ("bedrock/converse", ""),
    "responses": ("openai", "/v1"),
    "gemini": ("gemini", "/v1beta"),
}


def deployment(wire: str, origin: str, key: str = API_KEY) -> dict[str, Any]:
    prefix, suffix = _ROUTES[wire]
    region = {"aws_region_name": REGION} if wire == "bedrock" else {}
    return {"model": f"{prefix}/{MODELS[wire]}", "api_base": origin + suffix, "api_key": key, **region}


class ResponsesDriver:
    """`aresponses`, which skips the translation from chat."""

    def __init__(self, wire: str, origin: str, engine: str) -> None:
        self.options = {**deployment(wire, origin), "max_output_tokens": MAX_TOKENS}

    async def chat(self, prompt: Prompt) -> str:
        return (await aresponses(input=prompt, **self.options)).output_text

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = {"tools": responses_tools(toolbox)} if toolbox else {}
        async for event in await aresponses(input=prompt, stream=True, **tools, **self.options):
            if event.type == "response.output_text.delta":
                take(event.delta)


BY_FORMAT = {"responses": ResponsesDriver}


class Driver:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        self.options = {**deployment(wire, origin), "max_tokens": MAX_TOKENS}
        self.embedding = {**deployment(wire, origin), "model": f"openai/{EMBEDDING_MODEL}"}

    async def chat(self, prompt: Prompt) -> str | None:
        return (await acompletion(messages=prompt, **self.options)).choices[0].message.content

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = {"tools": tool_dicts(toolbox)} if toolbox else {}
        async for chunk in await acompletion(messages=prompt, **tools, **_STREAMING, **self.options):
            if chunk.choices and (text := chunk.choices[0].delta.content):
                take(text)

    def blocking_chat(self, prompt: Prompt) -> str | None:
        return completion(messages=prompt, **self.options).choices[0].message.content

    def blocking_stream(self, prompt: Prompt, take: Take) -> None:
        for chunk in completion(messages=prompt, **_STREAMING, **self.options):
            if chunk.choices and (text := chunk.choices[0].delta.content):
                take(text)

    async def embed(self, prompt: Prompt) -> list[list[float]]:
        response = await aembedding(input=[turn["content"] for turn in prompt], **self.embedding)
        return [item["embedding"] for item in response.data]

    async def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        response = await acompletion(messages=prompt, tools=tool_dicts(toolbox), **self.options)
        call = response.choices[0].message.tool_calls[0].function
        return call.name, json.loads(call.arguments)

    async def typed(self, prompt: Prompt, output: Any) -> Any:
        response = await acompletion(messages=prompt, response_format=output, **self.options)
        return output.model_validate_json(response.choices[0].message.content)

    async def image(self, prompt: Prompt, png: bytes) -> str | None:
        return await self.chat(with_image(prompt, png))
