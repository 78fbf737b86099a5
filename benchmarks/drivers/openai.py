"""The openai SDK. It takes dicts; streams are raw chunks, which cost less than its accumulating helper."""

import json
from typing import Any

import openai

from . import API_KEY, EMBEDDING_MODEL, MAX_TOKENS, MODELS, Prompt, Take, once
from .openai_shapes import responses_tools, tool_dicts, with_image

_OPTIONS = {"model": MODELS["openai"], "max_completion_tokens": MAX_TOKENS}
_STREAMING = {**_OPTIONS, "stream": True, "stream_options": {"include_usage": True}}
_RESPONSES = {"model": MODELS["responses"], "max_output_tokens": MAX_TOKENS}


class _Clients:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        http_client = openai.DefaultAioHttpClient() if engine == "aiohttp" else None
        self.client = openai.AsyncOpenAI(api_key=API_KEY, base_url=f"{origin}/v1", http_client=http_client)
        self.blocking = once(lambda: openai.OpenAI(api_key=API_KEY, base_url=f"{origin}/v1"))


class ResponsesDriver(_Clients):
    async def chat(self, prompt: Prompt) -> str:
        return (await self.client.responses.create(input=prompt, **_RESPONSES)).output_text

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = {"tools": responses_tools(toolbox)} if toolbox else {}
        async for event in await self.client.responses.create(
            input=prompt, stream=True, **tools, **_RESPONSES
        ):
            if event.type == "response.output_text.delta":
                take(event.delta)

    async def search(self, prompt: Prompt) -> tuple[str, list[str]]:
        pieces, urls, tools = [], [], [{"type": "web_search"}]
        async for event in await self.client.responses.create(
            input=prompt, stream=True, tools=tools, **_RESPONSES
        ):
            if event.type == "response.output_text.delta":
                pieces.append(event.delta)
            elif event.type == "response.output_item.done" and event.item.type == "message":
                urls += [annotation.url for annotation in event.item.content[0].annotations]
        return "".join(pieces), urls

    def blocking_chat(self, prompt: Prompt) -> str:
        return self.blocking().responses.create(input=prompt, **_RESPONSES).output_text

    def blocking_stream(self, prompt: Prompt, take: Take) -> None:
        for event in self.blocking().responses.create(input=prompt, stream=True, **_RESPONSES):
            if event.type == "response.output_text.delta":
                take(event.delta)


BY_FORMAT = {"responses": ResponsesDriver}


class Driver(_Clients):
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        super().__init__(wire, origin, engine)
        self.completions = self.client.chat.completions

    async def chat(self, prompt: Prompt) -> str | None:
        return (await self.completions.create(messages=prompt, **_OPTIONS)).choices[0].message.content

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = {"tools": tool_dicts(toolbox)} if toolbox else {}
        async for chunk in await self.completions.create(messages=prompt, **tools, **_STREAMING):
            if chunk.choices and (text := chunk.choices[0].delta.content):
                take(text)

    def blocking_chat(self, prompt: Prompt) -> str | None:
        return self.blocking().chat.completions.create(messages=prompt, **_OPTIONS).choices[0].message.content

    def blocking_stream(self, prompt: Prompt, take: Take) -> None:
        for chunk in self.blocking().chat.completions.create(messages=prompt, **_STREAMING):
            if chunk.choices and (text := chunk.choices[0].delta.content):
                take(text)

    async def embed(self, prompt: Prompt) -> list[list[float]]:
        texts = [turn["content"] for turn in prompt]
        response = await self.client.embeddings.create(input=texts, model=EMBEDDING_MODEL)
        return [item.embedding for item in response.data]

    async def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        response = await self.completions.create(messages=prompt, tools=tool_dicts(toolbox), **_OPTIONS)
        call = response.choices[0].message.tool_calls[0].function
        return call.name, json.loads(call.arguments)

    async def typed(self, prompt: Prompt, output: Any) -> Any:
        response = await self.completions.parse(messages=prompt, response_format=output, **_OPTIONS)
        return response.choices[0].message.parsed

    async def partial(self, prompt: Prompt, output: Any) -> tuple[Any, int]:
        values = 0
        async with self.completions.stream(messages=prompt, response_format=output, **_OPTIONS) as stream:
            async for event in stream:
                if event.type == "content.delta" and event.parsed is not None:
                    values += 1
            return (await stream.get_final_completion()).choices[0].message.parsed, values

    async def image(self, prompt: Prompt, png: bytes) -> str | None:
        return await self.chat(with_image(prompt, png))
