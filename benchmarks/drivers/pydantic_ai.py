"""pydantic-ai's direct model requests, which skip the agent. Dicts become its messages on the clock.

Only the agent has typed output, partial values and a tool loop, so those use one.
"""

import threading
from functools import cache
from typing import Any

from pydantic_ai import Agent, NativeOutput, UsageLimits
from pydantic_ai.direct import (
    model_request,
    model_request_stream,
    model_request_stream_sync,
    model_request_sync,
)
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

from . import API_KEY, AWS_KEYS, EMBEDDING_MODEL, MAX_TOKENS, MODELS, REGION, Prompt, Take, once


def model_of(wire: str, origin: str, key: str = API_KEY) -> Model:
    options = {"model_name": MODELS[wire], "settings": {"max_tokens": MAX_TOKENS}}
    # Imported here so that a cold start pays for one vendor's SDK only.
    if wire in ("openai", "responses"):
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        kind = OpenAIChatModel if wire == "openai" else OpenAIResponsesModel
        return kind(provider=OpenAIProvider(api_key=key, base_url=f"{origin}/v1"), **options)
    if wire == "gemini":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(provider=GoogleProvider(api_key=key, base_url=origin), **options)
    if wire == "bedrock":
        from pydantic_ai.models.bedrock import BedrockConverseModel
        from pydantic_ai.providers.bedrock import BedrockProvider

        provider = BedrockProvider(base_url=origin, region_name=REGION, **AWS_KEYS)
        return BedrockConverseModel(provider=provider, **options)
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    return AnthropicModel(provider=AnthropicProvider(api_key=key, base_url=origin), **options)


def _embedder(origin: str) -> Any:
    from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIEmbeddingModel(
        EMBEDDING_MODEL, provider=OpenAIProvider(api_key=API_KEY, base_url=f"{origin}/v1")
    )


def _pass_on(event: Any, take: Take) -> None:
    if isinstance(event, PartDeltaEvent):
        take(event.delta.content_delta)
    elif isinstance(event, PartStartEvent) and event.part.content:
        take(event.part.content)


def _messages(prompt: Prompt) -> list[ModelMessage]:
    return [
        ModelRequest([UserPromptPart(turn["content"])])
        if turn["role"] == "user"
        else ModelResponse([TextPart(turn["content"])])
        for turn in prompt
    ]


@cache
def _with_tools(toolbox: Any) -> ModelRequestParameters:
    tools = [
        ToolDefinition(
            name=schema["name"],
            description=schema["description"],
            parameters_json_schema=schema["parameters"],
        )
        for schema in toolbox.schemas
    ]
    return ModelRequestParameters(function_tools=tools)


class Driver:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        self.model = model_of(wire, origin)
        self.embedder = once(lambda: _embedder(origin))
        # Its blocking calls run an event loop in each thread, and connections cannot be shared among loops.
        self.model_for = cache(lambda thread: model_of(wire, origin))
        self.agent_for = cache(lambda output: Agent(self.model, output_type=NativeOutput(output)))
        self.agent_with = cache(lambda tool: Agent(self.model, tools=[tool]))

    async def chat(self, prompt: Prompt) -> str | None:
        return (await model_request(self.model, _messages(prompt))).text

    async def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        tools = _with_tools(toolbox) if toolbox else None
        async with model_request_stream(
            self.model, _messages(prompt), model_request_parameters=tools
        ) as events:
            async for event in events:
                _pass_on(event, take)

    def blocking_chat(self, prompt: Prompt) -> str | None:
        return model_request_sync(self.model_for(threading.get_ident()), _messages(prompt)).text

    def blocking_stream(self, prompt: Prompt, take: Take) -> None:
        with model_request_stream_sync(self.model_for(threading.get_ident()), _messages(prompt)) as events:
            for event in events:
                _pass_on(event, take)

    async def embed(self, prompt: Prompt) -> Any:
        texts = [turn["content"] for turn in prompt]
        return (await self.embedder().embed(texts, input_type="document")).embeddings

    async def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        response = await model_request(
            self.model, _messages(prompt), model_request_parameters=_with_tools(toolbox)
        )
        call = response.tool_calls[0]
        return call.tool_name, call.args_as_dict()

    async def typed(self, prompt: Prompt, output: Any) -> Any:
        return (await self.agent_for(output).run(prompt[0]["content"])).output

    async def partial(self, prompt: Prompt, output: Any) -> tuple[Any, int]:
        values = 0
        async with self.agent_for(output).run_stream(prompt[0]["content"]) as result:
            # Its default groups events by the clock, and here a minute's worth of them arrive at once.
            async for _ in result.stream_output(debounce_by=None):
                values += 1
            return await result.get_output(), values

    async def loop(self, prompt: Prompt, tool: Any, steps: int) -> str:
        history, limits = _messages(prompt[:-1]), UsageLimits(request_limit=steps)
        agent = self.agent_with(tool)
        return (await agent.run(prompt[-1]["content"], message_history=history, usage_limits=limits)).output

    async def image(self, prompt: Prompt, png: bytes) -> str | None:
        part = UserPromptPart([prompt[0]["content"], BinaryContent(png, media_type="image/png")])
        return (await model_request(self.model, [ModelRequest([part])])).text
