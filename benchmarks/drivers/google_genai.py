"""The google-genai SDK, on plain calls and streams. Dicts become its own dicts on the clock."""

from functools import cache
from typing import Any

from google import genai

from . import API_KEY, MAX_TOKENS, MODELS, Prompt, Take

_ROLES = {"user": "user", "assistant": "model"}
_OPTIONS = {
    "model": MODELS["gemini"],
    "config": genai.types.GenerateContentConfig(
        max_output_tokens=MAX_TOKENS, automatic_function_calling={"disable": True}
    ),
}


def _contents(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": _ROLES[turn["role"]], "parts": [{"text": turn["content"]}]} for turn in prompt]


@cache
def _searching() -> dict[str, Any]:
    tools = [genai.types.Tool(google_search=genai.types.GoogleSearch())]
    return {**_OPTIONS, "config": _OPTIONS["config"].model_copy(update={"tools": tools})}


@cache
def _with_tools(toolbox: Any) -> dict[str, Any]:
    functions = [
        genai.types.FunctionDeclaration(
            name=schema["name"],
            description=schema["description"],
            parameters_json_schema=schema["parameters"],
        )
        for schema in toolbox.schemas
    ]
    tools = [genai.types.Tool(function_declarations=functions)]
    return {**_OPTIONS, "config": _OPTIONS["config"].model_copy(update={"tools": tools})}


class Driver:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        self.client = genai.Client(api_key=API_KEY, http_options={"base_url": origin})
        self.models = self.client.aio.models

    async def chat(self, prompt: Prompt) -> str | None:
        return (await self.models.generate_content(contents=_contents(prompt), **_OPTIONS)).text

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        options = _with_tools(toolbox) if toolbox else _OPTIONS
        async for chunk in await self.models.generate_content_stream(contents=_contents(prompt), **options):
            take(chunk.candidates[0].content.parts[0].text)

    async def search(self, prompt: Prompt) -> tuple[str, list[str]]:
        pieces, urls = [], []
        async for chunk in await self.models.generate_content_stream(
            contents=_contents(prompt), **_searching()
        ):
            pieces.append(chunk.candidates[0].content.parts[0].text)
            if grounding := chunk.candidates[0].grounding_metadata:
                cited = [
                    at for support in grounding.grounding_supports for at in support.grounding_chunk_indices
                ]
                urls += [grounding.grounding_chunks[at].web.uri for at in cited]
        return "".join(pieces), urls

    def blocking_chat(self, prompt: Prompt) -> str | None:
        return self.client.models.generate_content(contents=_contents(prompt), **_OPTIONS).text

    def blocking_stream(self, prompt: Prompt, take: Take) -> None:
        for chunk in self.client.models.generate_content_stream(contents=_contents(prompt), **_OPTIONS):
            take(chunk.candidates[0].content.parts[0].text)
