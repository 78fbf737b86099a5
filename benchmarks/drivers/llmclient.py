"""llmclient with default settings and a chain of two. It takes the prompt's dicts as they are."""

from functools import cache
from typing import Any

import llmclient
from llmclient import ChatMessage, LlmClient, Media, Provider, Text

from . import API_KEY, EMBEDDING_MODEL, MAX_TOKENS, MODELS, REGION, Prompt, Take, once

_ADAPTERS = {  # By name, so that a cold start imports only its own. Then what follows the origin.
    "openai": ("OpenAIChat", "/v1"),
    "anthropic": ("Anthropic", ""),
    "bedrock": ("Bedrock", ""),
    "responses": ("OpenAIResponses", "/v1"),
    "gemini": ("Gemini", ""),
    "ollama": ("Ollama", ""),
}


def adapter(name: str, wire: str, origin: str, model: str | None = None, **options: Any) -> Provider:
    kind, suffix = _ADAPTERS[wire]
    options = {"api_key": API_KEY, **({"region": REGION} if wire == "bedrock" else {}), **options}
    return getattr(llmclient, kind)(model or MODELS[wire], base_url=origin + suffix, name=name, **options)


class Driver:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        # The server refuses the backup's path, so a fallback cannot pass for a first answer.
        origins = {"primary": origin, "backup": f"{origin}/backup"}
        chain = [adapter(name, wire, url) for name, url in origins.items()]
        options = {} if engine == "default" else {"engine": engine}
        self.client = LlmClient(chain, **options)
        # Looked up late, so that a cold start does not import them.
        self.assistant_for = cache(lambda tool: llmclient.Assistant(self.client, tools=[tool]))
        self.blocking = once(lambda: llmclient.SyncLlmClient(chain, **options))

        def embedder(name: str) -> Provider:
            # As the vendor, whose batches are larger than those of an unknown server.
            spec = f"openai:{EMBEDDING_MODEL}"
            return llmclient.provider(spec, base_url=f"{origins[name]}/v1", api_key=API_KEY, name=name)

        self.embedder = once(lambda: LlmClient([*map(embedder, origins)], **options))

    async def chat(self, prompt: Prompt) -> str:
        return (await self.client.generate(prompt, max_tokens=MAX_TOKENS)).content

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = {"tools": toolbox.functions} if toolbox else {}
        async with self.client.generate_stream(prompt, max_tokens=MAX_TOKENS, **tools) as stream:
            async for event in stream:
                if event.type == "text":
                    take(event.text)

    def blocking_chat(self, prompt: Prompt) -> str:
        return self.blocking().generate(prompt, max_tokens=MAX_TOKENS).content

    def blocking_stream(self, prompt: Prompt, take: Take) -> None:
        with self.blocking().generate_stream(prompt, max_tokens=MAX_TOKENS) as stream:
            for event in stream:
                if event.type == "text":
                    take(event.text)

    async def embed(self, prompt: Prompt) -> list[list[float]]:
        return (await self.embedder().embed([turn["content"] for turn in prompt])).vectors

    async def embed_array(self, prompt: Prompt) -> Any:
        return (await self.embedder().embed([turn["content"] for turn in prompt], array=True)).vectors

    async def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        response = await self.client.generate(prompt, max_tokens=MAX_TOKENS, tools=toolbox.functions)
        call = response.tool_calls[0]
        return call.name, call.arguments

    async def typed(self, prompt: Prompt, output: Any) -> Any:
        return (await self.client.generate(prompt, max_tokens=MAX_TOKENS, output=output)).output

    async def partial(self, prompt: Prompt, output: Any) -> tuple[Any, int]:
        values = 0
        async with self.client.generate_stream(prompt, max_tokens=MAX_TOKENS, output=output) as stream:
            async for event in stream:
                if event.type == "partial" and event.value is not None:
                    values += 1
        return stream.response.output, values

    async def search(self, prompt: Prompt) -> tuple[str, list[str]]:
        pieces, urls, tools = [], [], [llmclient.WebSearch()]
        async with self.client.generate_stream(prompt, max_tokens=MAX_TOKENS, tools=tools) as stream:
            async for event in stream:
                if event.type == "text":
                    pieces.append(event.text)
                elif event.type == "citation":
                    urls.append(event.citation.url or "")
        return "".join(pieces), urls

    async def loop(self, prompt: Prompt, tool: Any, steps: int) -> str:
        return (await self.assistant_for(tool).reply(prompt, max_tokens=MAX_TOKENS, max_steps=steps)).content

    async def image(self, prompt: Prompt, png: bytes) -> str | None:
        message = ChatMessage("user", [Text(prompt[0]["content"]), Media.from_bytes(png, "image/png")])
        return (await self.client.generate([message], max_tokens=MAX_TOKENS)).content
