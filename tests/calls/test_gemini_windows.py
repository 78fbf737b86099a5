"""Gemini cuts a long text and says nothing, so texts that could be too long are counted first."""

import pytest

from llmclient import ContextLengthError, LlmClient, ModelNotFoundError
from tests.support.formats import CHAT, GEMINI
from tests.support.lookups import look_up, vector
from tests.support.server import json_reply

MODEL = "gemini-embedding-001"


def words(count):
    return " ".join(["word"] * count)


def asked(server):
    return [request.path.rpartition(":")[2] for request in server.requests]


async def test_only_texts_that_could_be_too_long_are_counted(serve):
    texts = ["a" * 2000, words(2048), "short", words(2048), "雪" * 1000]
    adapter = GEMINI.provider(server := serve(look_up), MODEL, extra_body={"taskType": "CLUSTERING"})
    async with LlmClient(adapter, defaults={"system": "Be brief."}) as client:
        result = await client.embed(texts)
    assert asked(server) == ["countTokens", "countTokens", "batchEmbedContents"]
    for text in texts[3:]:
        assert {"contents": [{"role": "user", "parts": [{"text": text}]}]} in [
            r.json for r in server.requests
        ]
    assert result.vectors == [vector(text) for text in texts]
    assert result.usage.input_tokens == 2 * 2048 + 3


@pytest.mark.parametrize(("model", "window"), [(MODEL, 2048), ("models/gemini-embedding-2", 8192)])
async def test_a_text_that_is_too_long_is_named_before_anything_is_paid_for(serve, model, window):
    async with LlmClient(GEMINI.provider(server := serve(look_up), model)) as client:
        with pytest.raises(ContextLengthError, match=f"text 150 has {window + 1} tokens"):
            await client.embed(["short"] * 150 + [words(window + 1)])
    assert asked(server) == ["countTokens"]


async def test_an_unknown_models_window_comes_from_the_list(serve):
    listed = json_reply({"models": [{"name": "models/new", "inputTokenLimit": 3000}]})
    server = serve(lambda request: listed if request.method == "GET" else look_up(request))
    async with LlmClient(GEMINI.provider(server, "new")) as client:
        assert len((await client.embed(words(3000))).vectors) == 1
        with pytest.raises(ContextLengthError, match="cut it at 3000"):
            await client.embed(words(3001))


async def test_a_text_that_cannot_be_counted_is_not_sent(serve):
    server, other = serve(GEMINI.failure(404)), serve(look_up)
    chain = [GEMINI.provider(server, MODEL), CHAT.provider(other, MODEL, name="gateway")]
    async with LlmClient(chain) as client:
        with pytest.raises(ModelNotFoundError) as caught:
            await client.embed([words(1000 + more) for more in range(20)], providers=chain[0])
        assert "counted first" in caught.value.__notes__[0]
        assert (await client.embed(words(1000))).provider == "gateway"
    assert set(asked(server)) == {"countTokens"}
