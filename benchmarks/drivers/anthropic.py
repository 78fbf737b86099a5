"""The anthropic SDK. It takes dicts; streams are raw events, which cost less than its accumulating helper."""

import base64
from functools import cache
from typing import Any

import anthropic

from . import API_KEY, MAX_TOKENS, MODELS, Prompt, Take, once

_OPTIONS = {"model": MODELS["anthropic"], "max_tokens": MAX_TOKENS}


@cache
def _tools(toolbox: Any) -> list[dict[str, Any]]:
    return [
        {"name": schema["name"], "description": schema["description"], "input_schema": schema["parameters"]}
        for schema in toolbox.schemas
    ]


class Driver:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        http_client = anthropic.DefaultAioHttpClient() if engine == "aiohttp" else None
        self.client = anthropic.AsyncAnthropic(api_key=API_KEY, base_url=origin, http_client=http_client)
        self.messages = self.client.messages
        self.blocking = once(lambda: anthropic.Anthropic(api_key=API_KEY, base_url=origin).messages)

    async def chat(self, prompt: Prompt) -> str:
        return (await self.messages.create(messages=prompt, **_OPTIONS)).content[0].text

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = {"tools": _tools(toolbox)} if toolbox else {}
        async for event in await self.messages.create(messages=prompt, stream=True, **tools, **_OPTIONS):
            if event.type == "content_block_delta":
                take(event.delta.text)

    def blocking_chat(self, prompt: Prompt) -> str:
        return self.blocking().create(messages=prompt, **_OPTIONS).content[0].text

    def blocking_stream(self, prompt: Prompt, take: Take) -> None:
        for event in self.blocking().create(messages=prompt, stream=True, **_OPTIONS):
            if event.type == "content_block_delta":
                take(event.delta.text)

    async def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        call = (await self.messages.create(messages=prompt, tools=_tools(toolbox), **_OPTIONS)).content[0]
        return call.name, call.input

    async def search(self, prompt: Prompt) -> tuple[str, list[str]]:
        pieces, urls, tools = [], [], [{"type": "web_search_20250305", "name": "web_search"}]
        async for event in await self.messages.create(messages=prompt, stream=True, tools=tools, **_OPTIONS):
            if event.type == "content_block_delta":
                if event.delta.type == "text_delta":
                    pieces.append(event.delta.text)
                elif event.delta.type == "citations_delta":
                    urls.append(event.delta.citation.url)
        return "".join(pieces), urls

    async def typed(self, prompt: Prompt, output: Any) -> Any:
        return (await self.messages.parse(messages=prompt, output_format=output, **_OPTIONS)).parsed_output

    async def partial(self, prompt: Prompt, output: Any) -> tuple[Any, int]:
        values = 0
        async with self.messages.stream(messages=prompt, output_format=output, **_OPTIONS) as stream:
            async for event in stream:
                if event.type == "text" and event.parsed_snapshot() is not None:
                    values += 1
            return (await stream.get_final_message()).parsed_output, values

    async def image(self, prompt: Prompt, png: bytes) -> str | None:
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png).decode()}
        parts = [{"type": "text", "text": prompt[0]["content"]}, {"type": "image", "source": source}]
        return await self.chat([{"role": "user", "content": parts}])
