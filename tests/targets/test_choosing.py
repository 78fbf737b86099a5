"""`model=` and `providers=` by name choose within a chain, and keep each member's setup."""

import gc

import pytest

from llmclient import (
    InvalidRequestError,
    Limits,
    LlmClient,
    ModelNotFoundError,
    Pool,
    Price,
    RateLimitError,
    Tenant,
    provider,
)
from llmclient.targets.target import Target
from llmclient.testing import FakeProvider
from tests.support.answering import answer
from tests.support.calls import ask, codes
from tests.support.formats import CHAT
from tests.support.server import json_reply
from tests.support.threaded import make_client

CHAIN = ["anthropic:big", provider("groq:big", name="backup"), "ollama:big"]


def asked(client, **options):
    return [(row.provider, row.body["model"]) for row in client.preview("Hi", **options)]


async def test_another_model_keeps_the_setup_and_has_its_own_price(serve, wire, stream):
    server = serve(wire.answer("Yes."))
    own = wire.provider(server, "big", name="main", headers={"x-team": "blue"})
    async with LlmClient(own, prices={"big": Price(9), "small": Price(1_000_000)}) as client:
        response = await ask(client, stream=stream, model="small")
        await ask(client, stream=stream)
    first, second = server.requests
    assert (response.provider, response.attempts[0].model, response.cost) == ("main", "small", 11)
    assert "small" in first.path + first.body.decode() and "big" in second.path + second.body.decode()
    assert first.headers["x-team"] == "blue" and "test-key-0001" in str(first.headers)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"providers": ["ollama", "backup", "ollama"]}, [("ollama", "big"), ("backup", "big")]),
        ({"providers": "backup", "model": "small"}, [("backup", "small")]),
        ({"model": {"backup": "s"}}, [("anthropic", "big"), ("backup", "s"), ("ollama", "big")]),
        ({"providers": ["backup"], "model": {"ollama": "s"}}, [("backup", "big")]),
        ({"providers": ["backup", "ollama:s"]}, [("backup", "big"), ("ollama", "s")]),
        ({"providers": Pool(["backup", "ollama"])}, [("backup", "big"), ("ollama", "big")]),
        ({"providers": "xai:a", "model": "b"}, [("xai", "b")]),
    ],
)
def test_members_and_models_are_chosen(options, wanted):
    assert asked(LlmClient(CHAIN), **options) == wanted


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"model": "small"}, r"pass model=\{'anthropic'"),
        ({"model": {"bakup": "small"}}, "did you mean 'backup'"),
        ({"providers": ["bakup"]}, "did you mean 'backup'"),
        ({"model": " "}, "must be a model's id"),
        ({"model": {"backup": None}}, "must be a model's id"),
        ({"model": {"anthropic": "anthropic/claude-x"}}, "pass model='claude-x'"),
        ({"model": {"anthropic": "openai:gpt-x"}}, "pass providers='openai:gpt-x'"),
    ],
)
def test_a_wrong_choice_says_why(options, why):
    with pytest.raises(InvalidRequestError, match=why):
        LlmClient(CHAIN).preview("Hi", **options)


def test_ids_that_look_like_vendors_pass_where_they_are_real():
    models = {"backup": "openai/gpt-oss-120b", "ollama": "mistral:7b"}
    assert asked(LlmClient(CHAIN[1:]), model=models) == [*models.items()]


def test_members_that_become_the_same_are_asked_once():
    keys = [provider("groq:a", api_key=key) for key in ("one", "two")]
    assert asked(LlmClient(["groq:a", "groq:b"]), model={"groq": "b"}) == [("groq", "b")]
    assert asked(LlmClient(Pool(keys)), model="b") == [("groq", "b")] * 2


def test_quirks_and_clouds_follow_the_model():
    [sent] = LlmClient("anthropic:claude-haiku-4-5").preview("Hi", model="claude-opus-4-7", temperature=0)
    assert codes(sent) == ["setting_dropped"]
    vertex = LlmClient(provider("vertex:gemini-2.5-flash", project="p", region="eu", api_key="ya29.x"))
    [sent] = vertex.preview("Hi", model="claude-haiku-4-5")
    assert sent.url.endswith("/p/locations/eu/publishers/anthropic/models/claude-haiku-4-5:rawPredict")
    url = "https://a.openai.azure.com/openai/deployments/big?api-version=2024-10-21"
    [sent] = LlmClient(provider("azure:big", base_url=url, api_key="k")).preview("Hi", model="small")
    assert "/deployments/small/chat" in sent.url


async def test_all_models_share_the_members_limits(serve, engine):
    own = CHAT.provider(serve(answer), limits=Limits(requests_per_minute=1, when_full="next"))
    async with make_client(own, engine=engine, retries=0) as client:
        await client.generate("Hi", model="a")
        for model in ("b", None):
            with pytest.raises(RateLimitError):
                await client.generate("Hi", model=model)


async def test_a_wrong_model_rests_no_other(serve):
    server = serve(lambda r: CHAT.failure(404, "No such model.") if r.json["model"] == "typo" else answer(r))
    async with LlmClient(CHAT.provider(server), retries=0) as client:
        for _ in range(6):
            with pytest.raises(ModelNotFoundError):
                await client.generate("Hi", model="typo")
        assert [(row.state, row.failures) for row in client.health()] == [("healthy", 0)]


async def test_a_tenant_chooses_in_its_own_chain_only(serve):
    ours, theirs = serve(answer), serve(answer)
    tenant = Tenant("acme", providers=[CHAT.provider(theirs, name="main", api_key="acme-key")])
    chain = [CHAT.provider(ours, name=name) for name in ("main", "backup")]
    async with LlmClient(chain, allow_private_hosts=["127.0.0.1"]) as client:
        response = await client.generate("Hi", tenant=tenant, providers=["main"], model="small")
        with pytest.raises(InvalidRequestError, match="not in the chain"):
            await client.generate("Hi", tenant=tenant, providers=["backup"])
    [request] = theirs.requests
    assert (request.json["model"], request.headers["authorization"]) == ("small", "Bearer acme-key")
    assert (response.attempts[0].paid_by, ours.requests) == ("tenant", [])


async def test_embedding_and_counting_take_a_model(serve, engine):
    server = serve(json_reply({"data": [{"embedding": [1.0]}], "input_tokens": 3}))
    async with make_client(provider("openai-responses:big", base_url=server.url), engine=engine) as client:
        assert (await client.embed("Hi", model="vectors")).model == "vectors"
        assert await client.count_tokens("Hi", model="small", top_logprobs=1, service_tier="flex") == 3
    assert [request.json["model"] for request in server.requests] == ["vectors", "small"]
    assert server.requests[1].json.keys() == {"model", "input"}


async def test_an_override_answers_whatever_is_named():
    client = LlmClient(CHAIN)
    with client.override(FakeProvider(["Yes.", "No."])):
        assert (await client.generate("Hi", providers=["backup"], model={"backup": "s"})).content == "Yes."
        response = await client.generate("Hi", model="s")
    assert (response.content, response.attempts[0].model) == ("No.", "s")


def test_endless_models_take_bounded_memory():
    client = LlmClient(provider("groq:m", name="endless"))
    for number in range(1200):
        client.preview("Hi", model=f"m{number}")
    assert sum(type(it) is Target and it.name == "endless" for it in gc.get_objects()) < 1100
