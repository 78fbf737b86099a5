"""Another client's spelling gets an error that gives ours."""

import inspect
import re

import pytest

from llmclient import ConfigurationError, LlmClient, SyncLlmClient, provider

CLIENTS = pytest.mark.parametrize("make", [LlmClient, SyncLlmClient])


@CLIENTS
@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"model": "gpt-4.1"}, "LlmClient('vendor:model')"),
        ({"api_key": "hush", "api_base": "hush"}, "base_url=..."),
        ({"providers": "groq:m", "max_retries": 1}, "pass retries="),
        ({"providers": "groq:m", "temperature": 1}, "defaults={'temperature'"),
    ],
)
def test_in_the_constructor(make, keywords, advice):
    with pytest.raises(TypeError, match=re.escape(advice)) as caught:
        make(**keywords)
    assert "hush" not in str(caught.value)


def test_in_a_provider():
    with pytest.raises(TypeError, match="pass base_url="):
        provider("ollama:m", api_base="x")


@CLIENTS
@pytest.mark.parametrize("call", ["generate", "generate_stream", "preview", "count_tokens", "embed"])
@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"model": "m", "messages": []}, "first argument"),
        ({"input": "Hi"}, "first argument"),
        ({"api_base": "x"}, "base_url="),
    ],
)
async def test_in_a_call(make, call, keywords, advice):
    with pytest.raises(TypeError, match=advice):
        result = getattr(make("groq:m"), call)(**keywords)
        if inspect.iscoroutine(result):
            await result


def test_no_prompt_is_still_a_type_error():
    with pytest.raises(TypeError, match="prompt is missing"):
        LlmClient("groq:m").preview()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    {
        "anthropic/claude-x": "anthropic:claude-x",
        "ollama_chat/qwen3:4b": "ollama:qwen3:4b",
        "bedrock/us.amazon.nova-v1:0": "bedrock:us.amazon.nova-v1:0",
        "google_genai:gemini-x": "gemini:gemini-x",
        "gpt-4.1": "openai:gpt-4.1",
    }.items(),
)
def test_a_models_name(theirs, ours):
    with pytest.raises(ConfigurationError, match=f"write '{ours}'"):
        LlmClient(theirs)


async def test_awaiting_a_stream():
    with pytest.raises(TypeError, match="async with"):
        await LlmClient("groq:m").generate_stream("Hi")
