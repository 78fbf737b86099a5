"""liter-llm's native client, with requests made from JSON as in its README. That skips its dataclass layer.

It has no blocking calls, partial values or tool loop, and from Python it cannot stream the Responses format.

Its sockets are Rust's, which `stay_local` cannot see. A `base_url` pins every call to that server. It fetches
its catalogue only in `refresh_catalog` and a tokenizer only when asked to count, and exports no telemetry.
"""

import json
from functools import cache
from typing import Any

from liter_llm import create_client
from liter_llm._internal_bindings import ChatCompletionRequest, CreateResponseRequest, EmbeddingRequest

from . import API_KEY, EMBEDDING_MODEL, MAX_TOKENS, MODELS, Prompt, Take
from .openai_shapes import data_url, responses_tools, tool_dicts, with_image

_ROUTES = {  # A model's prefix, and what follows the origin.
    "openai": ("openai", "/v1"),
    "anthropic": ("anthropic", "/v1"),
    "bedrock": ("bedrock", ""),
    "responses": ("openai", "/v1"),
    "gemini": ("gemini", "/v1beta"),
}


@cache
def _response_format(output: Any) -> dict[str, Any]:
    schema = {"name": output.__name__, "schema": output.model_json_schema()}
    return {"type": "json_schema", "json_schema": schema}


class _Client:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        prefix, suffix = _ROUTES[wire]
        self.model = f"{prefix}/{MODELS[wire]}"
        # With a `base_url`, it is the hint that chooses the wire format.
        self.client = create_client(api_key=API_KEY, base_url=origin + suffix, model_hint=self.model)


class ResponsesDriver(_Client):
    async def _item(self, prompt: Prompt, **options: Any) -> dict[str, Any]:
        body = {"model": MODELS["responses"], "input": prompt, "max_output_tokens": MAX_TOKENS, **options}
        response = await self.client.create_response(CreateResponseRequest.from_json(json.dumps(body)))
        return json.loads(response.output[0].content)

    async def chat(self, prompt: Prompt, **options: Any) -> str:
        return (await self._item(prompt, **options))["content"][0]["text"]

    async def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        call = await self._item(prompt, tools=responses_tools(toolbox))
        return call["name"], json.loads(call["arguments"])

    async def typed(self, prompt: Prompt, output: Any) -> Any:
        text = {"format": {"type": "json_schema", **_response_format(output)["json_schema"]}}
        return output.model_validate_json(await self.chat(prompt, extra_body={"text": text}))

    async def image(self, prompt: Prompt, png: bytes) -> str:
        parts = [
            {"type": "input_text", "text": prompt[0]["content"]},
            {"type": "input_image", "image_url": data_url(png)},
        ]
        return await self.chat([{"role": "user", "content": parts}])


BY_FORMAT = {"responses": ResponsesDriver}


class Driver(_Client):
    def _request(self, prompt: Prompt, **options: Any) -> ChatCompletionRequest:
        body = {"model": self.model, "messages": prompt, "max_tokens": MAX_TOKENS, **options}
        return ChatCompletionRequest.from_json(json.dumps(body))

    async def chat(self, prompt: Prompt, **options: Any) -> str | None:
        return (await self.client.chat(self._request(prompt, **options))).choices[0].message.text()

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = {"tools": tool_dicts(toolbox)} if toolbox else {}
        async for chunk in self.client.chat_stream(self._request(prompt, **tools)):
            # Each read of an attribute copies it out of Rust, so each is read once.
            if (choices := chunk.choices) and (text := choices[0].delta.content):
                take(text)

    async def embed(self, prompt: Prompt) -> list[list[float]]:
        texts = [turn["content"] for turn in prompt]
        body = {"model": EMBEDDING_MODEL, "input": texts, "encoding_format": "base64"}
        response = await self.client.embed(EmbeddingRequest.from_json(json.dumps(body)))
        return [item.embedding for item in response.data]

    async def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        response = await self.client.chat(self._request(prompt, tools=tool_dicts(toolbox)))
        call = response.choices[0].message.tool_calls[0].function
        return call.name, json.loads(call.arguments)

    async def typed(self, prompt: Prompt, output: Any) -> Any:
        return output.model_validate_json(await self.chat(prompt, response_format=_response_format(output)))

    async def image(self, prompt: Prompt, png: bytes) -> str | None:
        return await self.chat(with_image(prompt, png))
