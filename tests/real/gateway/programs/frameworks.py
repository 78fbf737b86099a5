"""A streamed tool conversation in each framework and each format. It prints one line of JSON for each."""

import asyncio
import json
import sys

from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

URL, KEY = sys.argv[1:]
QUESTION = "When is high tide?"


def tide(port: str) -> str:
    """Look up the next high tide."""
    return f"06:10 at {port}"


async def with_pydantic_ai(model):
    async def drain(context, events):
        async for _ in events:
            pass

    return (await Agent(model, tools=[tide]).run(QUESTION, event_stream_handler=drain)).output


async def with_langchain(model):
    async def answer():
        chunks = [chunk async for chunk in model.bind_tools([lookup]).astream(history)]
        return sum(chunks[1:], chunks[0])

    lookup, history = tool(tide), [HumanMessage(QUESTION)]
    turn = await answer()
    history += [turn, *map(lookup.invoke, turn.tool_calls)]
    return (await answer()).text


async def main():
    openai = {"base_url": f"{URL}/v1", "api_key": KEY}
    anthropic = {"base_url": URL, "api_key": KEY}
    for model in (
        OpenAIChatModel("default", provider=OpenAIProvider(**openai)),
        OpenAIResponsesModel("default", provider=OpenAIProvider(**openai)),
        AnthropicModel("default", provider=AnthropicProvider(**anthropic)),
    ):
        print(json.dumps(await with_pydantic_ai(model)))
    for model in (
        ChatOpenAI(model="default", **openai),
        ChatOpenAI(model="default", use_responses_api=True, **openai),
        ChatAnthropic(model="default", **anthropic),
    ):
        print(json.dumps(await with_langchain(model)))


asyncio.run(main())
