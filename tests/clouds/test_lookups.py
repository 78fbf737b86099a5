"""Embedding and counting on Vertex and Bedrock."""

import pytest

from llmclient import ContextLengthError, LlmClient, UnsupportedError, provider
from tests.support.server import json_reply

VERTEX = "/v1beta1/projects/acme/locations/eu/publishers/google/models"


def client_of(spec, server):
    place = {"project": "acme", "region": "eu"} if spec.startswith("vertex") else {"region": "eu-west-1"}
    return LlmClient(provider(spec, base_url=server.url, api_key="ya29.token", **place))


@pytest.mark.parametrize(
    ("spec", "path", "body", "reply"),
    [
        (
            "vertex:text-embedding-005",
            f"{VERTEX}/text-embedding-005:predict",
            {
                "instances": [{"content": "a"}],
                "parameters": {"autoTruncate": False, "outputDimensionality": 2},
            },
            {"predictions": [{"embeddings": {"values": [1, 2], "statistics": {"token_count": 1}}}]},
        ),
        (
            "vertex:gemini-embedding-2",
            f"{VERTEX}/gemini-embedding-2:embedContent",
            {
                "content": {"parts": [{"text": "a"}]},
                "embedContentConfig": {"autoTruncate": False, "outputDimensionality": 2},
            },
            {"embedding": {"values": [1, 2]}, "usageMetadata": {"promptTokenCount": 1}},
        ),
        (
            "bedrock:amazon.titan-embed-text-v2:0",
            "/model/amazon.titan-embed-text-v2%3A0/invoke",
            {"inputText": "a", "dimensions": 2},
            {"embedding": [1, 2], "inputTextTokenCount": 1},
        ),
        (
            "bedrock:cohere.embed-v4",
            "/model/cohere.embed-v4/invoke",
            {"texts": ["a"], "input_type": "search_document", "truncate": "NONE", "output_dimension": 2},
            {"embeddings": {"float": [[1, 2]]}},
        ),
        (
            "bedrock:amazon.nova-2-multimodal-embeddings-v1",
            "/model/amazon.nova-2-multimodal-embeddings-v1/invoke",
            {
                "taskType": "SINGLE_EMBEDDING",
                "singleEmbeddingParams": {
                    "embeddingPurpose": "GENERIC_INDEX",
                    "embeddingDimension": 2,
                    "text": {"truncationMode": "NONE", "value": "a"},
                },
            },
            {"embeddings": [{"embedding": [1, 2]}]},
        ),
    ],
)
async def test_each_family_embeds_in_its_own_way(serve, spec, path, body, reply):
    server = serve(json_reply(reply))
    assert (await client_of(spec, server).embed("a", dimensions=2)).vectors == [[1.0, 2.0]]
    assert (server.requests[0].path, server.requests[0].json) == (path, body)


async def test_a_text_that_was_cut_is_an_error_and_a_chat_model_is_passed_over(serve):
    server = serve(json_reply({"embedding": {"values": [1]}, "truncated": True}))
    with pytest.raises(ContextLengthError):
        await client_of("vertex:gemini-embedding-2", server).embed("a")
    for spec in ("vertex:gemini-3-flash", "vertex:claude-sonnet-4-6", "bedrock:amazon.nova-2-lite-v1:0"):
        with pytest.raises(UnsupportedError):
            await client_of(spec, server).embed("a")


@pytest.mark.parametrize(
    ("spec", "path", "fields"),
    [
        ("vertex:gemini-3-flash", "/gemini-3-flash:countTokens", {"contents", "systemInstruction"}),
        (
            "vertex:claude-sonnet-4-6",
            "/anthropic/models/count-tokens:rawPredict",
            {"model", "anthropic_version", "messages", "system"},
        ),
        (
            "bedrock:eu.anthropic.claude-sonnet-4-6",
            "/model/anthropic.claude-sonnet-4-6/count-tokens",
            {"input"},
        ),
    ],
)
async def test_tokens_are_counted(serve, spec, path, fields):
    server = serve(json_reply({"totalTokens": 9, "input_tokens": 9, "inputTokens": 9}))
    assert await client_of(spec, server).count_tokens("Hi", system="Be brief.") == 9
    assert server.requests[0].path.endswith(path) and server.requests[0].json.keys() == fields
