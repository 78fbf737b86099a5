from decimal import Decimal

import pytest

from llmclient import (
    Budget,
    BudgetExceededError,
    InvalidRequestError,
    InvalidResponseError,
    LlmClient,
    MemoryState,
    Tenant,
    UnsupportedError,
    provider,
)
from tests.support.hooks import ANTHROPIC, CHAT, Hook, hide
from tests.support.lookups import look_up
from tests.support.server import json_reply
from tests.support.threaded import make_client

DOCUMENTS = ["a", "ccc", "bb"]


def at(server, vendor):
    return provider(f"{vendor}:ranker", base_url=server.url, api_key="key")


def scores(*pairs, name="results", **more):
    return json_reply({name: [{"index": index, "relevance_score": score} for index, score in pairs], **more})


async def test_it_falls_back_and_gives_the_best_first(serve, engine):
    down, server = serve(CHAT.failure(503)), serve(look_up)
    chain = [ANTHROPIC.provider(down), at(down, "cohere"), at(server, "vllm")]
    result = await make_client(chain, engine=engine).rerank("Long?", iter(DOCUMENTS), top_n=2)
    assert [(one.index, one.document) for one in result.results] == [(1, "ccc"), (2, "bb")]
    assert [attempt.outcome for attempt in result.attempts] == ["skipped", "failed", "answered"]
    assert server.requests[0].json == {
        "model": "ranker",
        "query": "Long?",
        "documents": DOCUMENTS,
        "top_n": 2,
    }


async def test_no_vendor_is_left_to_cut_a_document(serve):
    server = serve(scores((0, 0.5), name="data", usage={"total_tokens": 7}))
    result = await LlmClient(at(server, "voyage")).rerank("q", ["a"], top_n=5)
    assert server.requests[0].json.items() >= {"top_k": 1, "truncation": False}.items()
    assert "top_n" not in server.requests[0].json and result.usage.input_tokens == 7
    await LlmClient(at(server, "cohere")).rerank("q", ["a" * 5000])
    assert server.requests[1].json["max_tokens_per_doc"] == 5000


async def test_a_reported_cost_and_a_budget_count(serve):
    server = serve(scores((0, 1), usage={"total_tokens": 90, "cost": 3.4e-7}))
    client, tenant = (
        LlmClient(at(server, "openrouter"), state=MemoryState()),
        Tenant("a", budget=Budget(tokens=100)),
    )
    assert (await client.rerank("q", ["a"], tenant=tenant)).cost == Decimal("3.4e-7")
    with pytest.raises(BudgetExceededError):
        await client.rerank("q", ["a"], tenant=tenant)


@pytest.mark.parametrize(
    "pairs",
    [[], [(0, 1)], [(0, 1), (0, 2)], [(0, 1), (2, 1)], [(0, 1), (-1, 1)], [(0, 1), (1, float("nan"))]],
)
async def test_a_ranking_that_is_not_whole_is_an_error(serve, pairs):
    with pytest.raises(InvalidResponseError):
        await LlmClient(at(serve(scores(*pairs)), "vllm"), retries=0).rerank("q", ["a", "b"])


async def test_hooks_see_the_query_and_the_documents(serve):
    server = serve(look_up)
    client = LlmClient(at(server, "vllm"), hooks=[Hook(before=lambda call: call.map_text(hide))])
    await client.rerank("secret?", ["a secret"])
    assert b"secret" not in server.requests[0].body


async def test_wrong_input_sends_nothing(serve):
    server = serve(look_up)
    client = LlmClient(at(server, "cohere"))
    for arguments, message in [
        ((" ", ["a"]), "query"),
        (("q", "a"), "list"),
        (("q", ["a", ""]), "document 1"),
        (("q", ["a"], 0), "top_n"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            await client.rerank(*arguments)
    with pytest.raises(UnsupportedError, match="chat"):
        await client.generate("Hi")
    assert (await client.rerank("q", [])).results == [] == server.requests
