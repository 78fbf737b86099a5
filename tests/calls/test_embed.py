"""What `embed` sends, and what it makes of replies."""

import enum
import math
import pickle

import openai
import pytest
from google import genai

from llmclient import (
    InvalidRequestError,
    InvalidResponseError,
    LlmClient,
    RateLimitError,
    UnsupportedError,
    Usage,
    provider,
)
from tests.support.calls import codes
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES
from tests.support.lookups import embeddings, look_up, packed, texts_of, vector
from tests.support.server import Reply, json_reply
from tests.support.threaded import make_client

TEXTS = ["one fig", "two né 雪", " "]


@pytest.fixture(params=[CHAT, RESPONSES, GEMINI, OLLAMA], ids=repr)
def wire(request):
    return request.param


async def embed(adapter, texts=TEXTS, **options):
    async with LlmClient(adapter, retries=0) as client:
        return await client.embed(texts, **options)


async def test_each_text_gets_its_vector(serve, wire, engine):
    async with make_client(wire.provider(serve(look_up), name="a"), engine=engine) as client:
        result = await client.embed(TEXTS)
    assert result.vectors == [vector(text) for text in TEXTS]
    assert {type(number) for numbers in result.vectors for number in numbers} == {float}
    assert (result.provider, result.model, result.usage, result.cost) == (
        "a",
        "test-model",
        Usage(5, 0),
        None,
    )
    assert [attempt.outcome for attempt in result.attempts] == ["answered"]
    assert repr(result) == "Embeddings(3 x 4, provider='a', model='test-model')"
    assert pickle.loads(pickle.dumps(result)) == result


class Word(enum.StrEnum):
    FIG = "fig"


class Subclass(str):
    pass


@pytest.mark.parametrize("texts", ["fig", ("fig",), [Word.FIG], [Subclass("fig")], iter(["fig"])])
async def test_one_text_in_any_wrapping(serve, texts):
    assert (await embed(CHAT.provider(serve(look_up)), texts)).vectors == [vector("fig")]


async def test_no_texts_need_no_request(serve, wire):
    result = await embed(wire.provider(server := serve(look_up)), [])
    assert (result.vectors, result.cost, server.requests) == ([], 0, [])


@pytest.mark.parametrize(
    ("texts", "dimensions", "message"),
    [
        (["a", ""], None, "text 1 is empty"),
        (["a", "b", None], None, "text 2 must be a string"),
        ([[1, 2]], None, "text 0 must be a string"),
        (b"a", None, "not bytes"),
        ({"a"}, None, "not set"),
        (None, None, "not NoneType"),
        ("a", 0, "dimensions"),
        ("a", True, "dimensions"),
    ],
)
async def test_bad_input_is_refused_before_anything_is_sent(serve, texts, dimensions, message):
    with pytest.raises(InvalidRequestError, match=message):
        await embed(CHAT.provider(server := serve(look_up)), texts, dimensions=dimensions)
    assert server.requests == []


async def test_a_chat_option_is_a_type_error(serve):
    with pytest.raises(TypeError, match="temperature"):
        await embed(CHAT.provider(serve(look_up)), temperature=0)


async def test_half_a_surrogate_pair_is_noted(serve):
    result = await embed(CHAT.provider(serve(look_up)), "a\ud83d")
    assert (result.vectors, codes(result)) == ([vector("a\ufffd")], ["surrogate_replaced"])


async def test_the_request_is_the_openai_sdks(serve):
    server = serve(look_up)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="test-key-0001") as sdk:
        sdk.embeddings.create(model="test-model", input=TEXTS, dimensions=6, encoding_format="base64")
    assert (await embed(CHAT.provider(server), dimensions=6)).vectors[0] == vector(TEXTS[0], 6)
    theirs, ours = ((r.path, r.json, r.headers["authorization"]) for r in server.requests)
    assert ours == theirs


async def test_the_request_is_the_gemini_sdks(serve):
    server = serve(look_up)
    with genai.Client(
        api_key="test-key-0001",
        vertexai=False,
        http_options={"base_url": server.url, "api_version": "v1beta"},
    ) as sdk:
        config = {"output_dimensionality": 6, "task_type": "RETRIEVAL_QUERY"}
        sdk.models.embed_content(model="gemini-embedding-001", contents=TEXTS, config=config)
    adapter = GEMINI.provider(server, "gemini-embedding-001", name="g")
    await embed(adapter, dimensions=6, extra_body={"g": {"taskType": "RETRIEVAL_QUERY"}})
    theirs, ours = server.requests
    expected = theirs.json
    for one in expected["requests"]:
        one["content"].pop("role", None)  # It is optional.
    assert (ours.path, ours.json) == (theirs.path, expected)


async def test_ollama_is_told_not_to_truncate(serve):
    await embed(OLLAMA.provider(server := serve(look_up), num_ctx=512), "a", dimensions=2)
    fixed = {"truncate": False, "options": {"num_ctx": 512}}
    assert server.requests[0].json == {"model": "test-model", "input": ["a"], "dimensions": 2, **fixed}


async def test_mistral_has_its_own_name_for_dimensions(serve):
    server = serve(look_up)
    await embed(provider("mistral:m", base_url=server.url, api_key="test-key-0001"), dimensions=4)
    assert server.requests[0].json.keys() == {"model", "input", "encoding_format", "output_dimension"}


@pytest.mark.parametrize(
    "rows",
    [
        [{"index": 1, "embedding": [3, 4.5]}, {"index": 0, "embedding": [1, -2]}],
        [{"embedding": [1, -2]}, {"embedding": packed([3, 4.5])}],
        [{"embedding": [1, -2]}, {"index": 1, "embedding": [3, 4.5]}],
    ],
)
async def test_floats_are_read_too_and_placed_by_index(serve, rows):
    result = await embed(CHAT.provider(serve(json_reply({"data": rows}))), ["a", "b"])
    assert (result.vectors, result.usage, result.cost) == ([[1.0, -2.0], [3.0, 4.5]], Usage(), None)


async def test_a_server_that_refuses_base64_is_asked_for_floats(serve):
    server = serve(CHAT.failure(400, "Unknown field: encoding_format"), look_up)
    assert (await embed(CHAT.provider(server), "a")).vectors == [vector("a")]
    assert "encoding_format" not in server.requests[1].json


SPOILT = {
    "too few": lambda vectors: vectors[1:],
    "too many": lambda vectors: vectors * 2,
    "ragged": lambda vectors: [vectors[0][1:], *vectors[1:]],
    "empty": lambda vectors: [[] for _ in vectors],
    "nan": lambda vectors: [[math.nan, 1, 2, 3], *vectors[1:]],
    "infinite": lambda vectors: [[-math.inf, 1, 2, 3], *vectors[1:]],
}


@pytest.mark.parametrize("fault", SPOILT)
async def test_wrong_vectors_are_an_error(serve, wire, fault):
    with pytest.raises(InvalidResponseError):
        await embed(wire.provider(serve(lambda request: embeddings(request, SPOILT[fault]))))


@pytest.mark.parametrize(
    "reply",
    [
        *(
            json_reply({"data": [{"index": i, "embedding": [1]} for i in pair]})
            for pair in [(0, 0), (1, 2), (-1, 0)]
        ),
        *(json_reply({"data": [{"embedding": bad}] * 2}) for bad in ("AAA=", "!", None, [None], [[1]])),
        json_reply({}),
        Reply(b""),
        Reply(b"<html>"),
        Reply(b'{"data": [{"embedding": [1]}, {"embedding": [1]}'),
    ],
)
async def test_a_malformed_reply_is_an_error(serve, reply):
    with pytest.raises(InvalidResponseError):
        await embed(CHAT.provider(serve(reply)), ["a", "b"])


async def test_an_error_under_status_200_keeps_its_class(serve):
    with pytest.raises(RateLimitError, match="Slow"):
        await embed(CHAT.provider(serve(json_reply({"error": {"code": 429, "message": "Slow down."}}))))


async def test_ignored_dimensions_are_an_error_that_keeps_its_usage(serve):
    server = serve(lambda request: embeddings(request, lambda vectors: [[*v, 0] for v in vectors]))
    async with LlmClient(CHAT.provider(server)) as client:
        with pytest.raises(InvalidResponseError, match="9 numbers, not the 8") as caught:
            await client.embed("a b", dimensions=8)
        assert [attempt.usage for attempt in caught.value.attempts] == [Usage(2, 0)]
        assert client.health()[0].failures == 0


async def test_a_provider_that_cannot_embed_is_sent_nothing(serve):
    server = serve(look_up)
    for adapter in (ANTHROPIC.provider(server), "local:some/model"):
        with pytest.raises(UnsupportedError, match="cannot embed"):
            await embed(adapter)
    assert server.requests == []


async def test_many_texts_are_split_and_stay_in_order(serve, wire):
    texts = [f"text {number}" for number in range(2100)]
    result = await embed(wire.provider(server := serve(look_up)), texts)
    most = {CHAT: 2048, RESPONSES: 2048, GEMINI: 100, OLLAMA: 256}[wire]
    assert [texts_of(request) for request in server.requests] == [
        texts[start : start + most] for start in range(0, 2100, most)
    ]
    assert result.vectors == [vector(text) for text in texts]
    assert (result.usage, len(result.attempts)) == (Usage(4200, 0), len(server.requests))


async def test_long_texts_are_split_by_their_bytes(serve):
    texts = ["雪" * 40_000, "a" * 120_000, "b" * 120_000, "c" * 400_000, "d"]
    result = await embed(CHAT.provider(server := serve(look_up)), texts)
    assert [len(texts_of(request)) for request in server.requests] == [2, 1, 1, 1]
    assert result.vectors == [vector(text) for text in texts]


@pytest.mark.parametrize("refusal", [CHAT.failure(413), CHAT.failure(400, "The batch size is at most 10.")])
async def test_a_smaller_limit_is_learnt_from_refusals(serve, refusal):
    server = serve(lambda request: refusal if len(texts_of(request)) > 10 else look_up(request))
    texts = [str(number) for number in range(35)]
    assert (await embed(CHAT.provider(server), texts)).vectors == [vector(text) for text in texts]
    assert [len(texts_of(request)) for request in server.requests] == [35, 18, 9, 9, 9, 8]


async def test_voyages_integers_are_not_read_as_packed_floats(serve):
    def reply(request):
        is_packed = request.json.get("encoding_format") == "base64"
        return json_reply({"data": [{"embedding": "AQIDBA==" if is_packed else [1, 2, 3, 4]}]})

    client = LlmClient(provider("voyage:voyage-3.5", base_url=serve(reply).url, api_key="k"))
    result = await client.embed(["a"], extra_body={"voyage": {"output_dtype": "int8"}})
    assert list(result.vectors[0]) == [1, 2, 3, 4]
