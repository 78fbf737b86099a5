"""The fake's embeddings."""

import math

import pytest

from llmclient import ConfigurationError, LlmClient, RateLimitError, SyncLlmClient, UnavailableError, Usage
from llmclient.testing import FakeProvider, ScriptExhausted


async def test_texts_that_share_words_are_close_and_the_script_is_left_alone():
    fake = FakeProvider(["Yes."])
    texts = ["High tide in Oban", "When is high tide?", "Figs ripen late", "?!"]
    result = await LlmClient(fake).embed(texts)
    first, near, far, _ = result.vectors
    assert math.dist(first, near) < 1.1 < 1.3 < math.dist(first, far)
    assert [math.hypot(*vector) for vector in result.vectors] == pytest.approx([1] * 4)
    assert (len(first), result.usage, fake.embedded, fake.requests) == (256, Usage(15, 0), texts, [])
    assert (await LlmClient(fake).generate("Hi")).content == "Yes."


def test_a_text_has_one_vector_in_any_batch_of_any_fake():
    texts = [f"Text {number}" for number in range(600)]
    with SyncLlmClient(FakeProvider()) as one, SyncLlmClient(FakeProvider()) as other:
        many, [alone] = one.embed(texts, 8), other.embed(texts[-1], 8).vectors
    assert (len(many.attempts), many.vectors[-1], len(alone)) == (3, alone, 8)


async def length(text):
    return (len(text), 0.5)


@pytest.mark.parametrize("given", [{"ab": [2, 0.5]}, lambda text: [len(text), 0.5], length])
async def test_vectors_may_be_given(given):
    assert (await LlmClient(FakeProvider(embeddings=given)).embed("ab")).vectors == [[2.0, 0.5]]


async def test_a_failure_falls_back():
    chain = [FakeProvider(UnavailableError), FakeProvider(embeddings=RateLimitError), FakeProvider(name="up")]
    result = await LlmClient(chain).embed("Hi")
    assert [type(attempt.error) for attempt in result.attempts] == [
        UnavailableError,
        RateLimitError,
        type(None),
    ]


@pytest.mark.parametrize(
    ("given", "kind", "cause"),
    [
        ({}, ScriptExhausted, "no vector for 'Hi'"),
        (lambda text: "12", ConfigurationError, "list of numbers"),
        ([[1.0]], ConfigurationError, "a dict from text to vector"),
    ],
)
async def test_a_mistake_is_named(given, kind, cause):
    with pytest.raises(kind, match=cause):
        await LlmClient(FakeProvider(embeddings=given)).embed("Hi")
