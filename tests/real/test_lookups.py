"""Embedding, counting and listing on the real servers."""

import math

import pytest

from llmclient import (
    Anthropic,
    ContextLengthError,
    InvalidResponseError,
    LlmClient,
    ModelNotFoundError,
    Ollama,
    OpenAIChat,
    OpenAIResponses,
    ProviderError,
    provider,
)
from tests.real.servers import LlamaServer
from tests.support.threaded import make_client

TEXTS = ["The cat sat on the mat.", "Interest rates rose again.", "A cat sat on a rug."]


@pytest.fixture(scope="module")
def embedding_llama(gguf):
    with LlamaServer(gguf, "--embeddings", "--pooling", "mean") as server:
        yield server


@pytest.fixture(params=[("ollama", Ollama), ("ollama", OpenAIChat), ("embedding_llama", OpenAIChat)], ids=str)
def embedder(request):
    return request.getfixturevalue(request.param[0]).provider(request.param[1])


async def test_vectors_are_in_order_and_mean_something(embedder, engine):
    async with make_client(embedder, engine=engine) as client:
        result = await client.embed(TEXTS)
        alone = [(await client.embed(text)).vectors[0] for text in TEXTS]
    cat, rates, other_cat = result.vectors
    assert [len(vector) for vector in result.vectors] == [576] * 3
    assert all(math.dist(*pair) < 0.05 for pair in zip(result.vectors, alone, strict=True))
    assert math.dist(cat, other_cat) < math.dist(cat, rates)
    assert 15 < result.usage.input_tokens < 30
    assert result.cost is None


async def test_base64_and_floats_agree(ollama):
    async with LlmClient(ollama.provider(Ollama)) as client:
        floats = await client.embed(TEXTS, dimensions=32)
        packed = await client.embed(TEXTS, dimensions=32, providers=ollama.provider(OpenAIChat))
    assert len(floats.vectors[0]) == 32
    assert all(math.dist(*pair) < 1e-4 for pair in zip(floats.vectors, packed.vectors, strict=True))


async def test_two_batches_keep_their_order(embedding_llama):
    texts = ["cat"] * 255 + ["dog", "sun", "cat"]
    adapter = provider("llamacpp:smol", base_url=f"{embedding_llama.url}/v1")
    async with LlmClient(adapter) as client:
        result = await client.embed(texts)
        alone = [(await client.embed(text)).vectors[0] for text in texts[-3:]]
    assert len(result.attempts) == 2
    assert all(math.dist(*pair) < 0.05 for pair in zip(result.vectors[-3:], alone, strict=True))


async def test_ollama_refuses_a_long_text(ollama):
    async with LlmClient(ollama.provider(Ollama, num_ctx=256)) as client:
        with pytest.raises(ContextLengthError):
            await client.embed(["short", "word " * 600])


async def test_llama_refuses_a_long_text_and_ignores_dimensions(embedding_llama):
    async with LlmClient(embedding_llama.provider(OpenAIChat), retries=0) as client:
        with pytest.raises(ProviderError, match="too large"):
            await client.embed("word " * 3000)
        with pytest.raises(InvalidResponseError, match="576 numbers, not the 32"):
            await client.embed("word", dimensions=32)


async def test_the_count_is_what_the_call_then_uses(llama):
    async with LlmClient(llama.provider(Anthropic)) as client:
        count = await client.count_tokens(TEXTS[0], system="Be brief.")
        response = await client.generate(TEXTS[0], system="Be brief.", max_tokens=1)
    assert count == response.usage.input_tokens


async def test_servers_that_cannot_count_stay_healthy_for_chat(ollama, llama):
    unable = [
        ollama.provider(Anthropic),
        ollama.provider(Ollama, "smol-tools"),
        llama.provider(OpenAIResponses, name="r"),
    ]
    seen = []
    async with LlmClient([*unable, llama.provider(Anthropic)], on_attempt=seen.append) as client:
        assert all([await client.count_tokens("Hi") > 0 for _ in range(4)])
        assert {row.state for row in client.health()} == {"healthy"}
        counting = [row.state for row in client.health(operation="count_tokens")]
    assert counting == ["resting", "healthy", "resting", "healthy"]
    outcomes = ["failed", "skipped", "failed", "answered"] * 3 + ["skipped"] * 3 + ["answered"]
    assert [attempt.outcome for attempt in seen] == outcomes
    assert isinstance(seen[0].error, ModelNotFoundError)


async def test_the_models_are_listed(real, engine):
    async with make_client(real, engine=engine) as client:
        ids = {model.id for model in await client.list_models()}
    assert ids >= ({"smol:latest", "smol-tools:latest"} if real.name == "ollama" else {"smol"})
