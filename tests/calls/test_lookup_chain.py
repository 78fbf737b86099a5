"""Embedding, counting and listing go through the chain as chat does."""

import contextlib
import json
import re
from decimal import Decimal

import pytest
import trio

from llmclient import (
    AllProvidersFailedError,
    AuthenticationError,
    BadRequestError,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    ForbiddenHostError,
    InvalidResponseError,
    Limits,
    LlmClient,
    MemoryState,
    ModelNotFoundError,
    Pool,
    Price,
    Provider,
    ProviderError,
    ProviderTimeoutError,
    RateLimitError,
    Tenant,
    UnsupportedError,
    provider,
)
from llmclient.providers.lookups.embedding import Embedded, Embedder, embedder
from tests.support.formats import ANTHROPIC, CHAT, OLLAMA, RESPONSES
from tests.support.lookups import embeddings, look_up, texts_of, vector
from tests.support.server import Reply, json_reply

CALLS = {
    "embed": lambda client, **options: client.embed("a b", **options),
    "count_tokens": lambda client, **options: client.count_tokens("a b", **options),
    "list_models": lambda client, **options: client.list_models(**options),
}
MANY = [f"text {number}" for number in range(600)]  # Three of Ollama's batches.


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def at(server, name="a", **options):
    return RESPONSES.provider(server, name=name, **options)


async def test_fallback_retries_and_attempts(serve, call):
    seen, busy = [], CHAT.failure(429, headers={"retry-after": "0"})
    chain = [at(serve(CHAT.failure(401))), at(serve(busy, look_up), "b")]
    async with LlmClient(chain, on_attempt=seen.append) as client:
        assert await call(client)
    assert [(a.provider, a.outcome) for a in seen] == [("a", "failed"), ("b", "failed"), ("b", "answered")]


def test_on_trio(serve, call):
    async def main():
        async with LlmClient(at(serve(look_up))) as client:
            return await call(client)

    assert trio.run(main)


@pytest.mark.parametrize("option", ["timeout", "total_timeout"])
async def test_timeouts(serve, call, option):
    async with LlmClient(at(serve(Reply(delay=60))), retries=0) as client:
        with pytest.raises(ProviderTimeoutError, match=r"0\.05 s"):
            await call(client, **{option: 0.05})


async def test_limits(serve, call):
    async with LlmClient(at(serve(look_up), limits=Limits(requests_per_minute=1)), timeout=10) as client:
        await call(client)
        with pytest.raises(RateLimitError, match="requests per minute"):
            await call(client)


async def test_no_answer_is_reserved_under_a_token_limit(serve, call):
    limits = Limits(tokens_per_minute=50, when_full="next")
    async with LlmClient(at(serve(look_up), limits=limits), retries=0) as client:
        await client.embed("a")
        assert all([await call(client) for _ in range(3)])


async def test_providers_headers_and_tenant_keys(serve, call):
    unused, server = serve(look_up), serve(look_up)
    async with LlmClient(at(unused)) as client:
        tenant = Tenant("acme", credentials={"b": "tenant-key-0002"})
        await call(client, providers=at(server, "b"), headers={"b": {"x-job": "7"}}, tenant=tenant)
        with pytest.raises(AuthenticationError, match="no key"):
            await call(client, tenant=tenant)
        with pytest.raises(ForbiddenHostError):
            await call(client, tenant=Tenant("acme", providers=[at(unused)]))
    [request] = server.requests
    assert (request.headers["x-job"], request.headers["authorization"]) == ("7", "Bearer tenant-key-0002")
    assert unused.requests == []


@pytest.mark.parametrize("name", ["embed", "count_tokens"])
async def test_extra_body(serve, name):
    async with LlmClient(at(server := serve(look_up))) as client:
        await CALLS[name](client, extra_body={"a": {"user": "u"}, "b": {"other": 1}})
    assert server.requests[0].json["user"] == "u"
    assert "other" not in server.requests[0].json


async def test_chat_defaults_stay_out(serve, call):
    def tide(port: str): ...

    settings = {"tools": [tide], "tool_choice": "required", "max_tokens": 5, "reasoning": "high"}
    defaults = {**settings, "output": int, "accept": lambda _: False, "hedge_after": 0}
    server, backup = serve(look_up), serve(look_up)
    async with LlmClient(at(server)) as plain:
        await call(plain)
    async with LlmClient([at(server, defaults=settings), at(backup, "b")], defaults=defaults) as client:
        await call(client)
    before, after = server.requests
    assert (after.body, backup.requests) == (before.body, [])


@pytest.mark.parametrize("name", ["count_tokens", "list_models"])
async def test_counting_and_listing_bench_nobody_and_need_no_budget(serve, name):
    tenant = Tenant("acme", budget=Budget(usd=0, tokens=0))
    async with LlmClient(at(server := serve(CHAT.failure(404)))) as client:
        for _ in range(4):
            with pytest.raises(ModelNotFoundError):
                await CALLS[name](client)
        assert (client.health()[0].state, client.health()[0].failures) == ("healthy", 0)
        server.script(look_up)
        assert await CALLS[name](client, tenant=tenant)


async def test_embedding_is_priced_and_charged_to_the_budget(serve):
    tenant = Tenant("acme", budget=Budget(usd=1))
    async with LlmClient(
        at(server := serve(look_up)), prices={"a": Price(1000)}, state=MemoryState()
    ) as client:
        for _ in range(3):  # Each costs 0.2, and reserves 0.44.
            assert (await client.embed("a " * 200, tenant=tenant)).cost == Decimal("0.2")
        with pytest.raises(BudgetExceededError):
            await client.embed("a " * 200, tenant=tenant)
        with pytest.raises(ConfigurationError, match="needs a price"):
            await client.embed("a", tenant=tenant, providers=at(server, "unpriced"))
    assert len(server.requests) == 3


async def test_embedding_falls_back_only_to_the_same_model(serve):
    untouched, same = serve(look_up), serve(look_up)
    chain = [
        ANTHROPIC.provider(untouched, "chat"),
        CHAT.provider(serve(CHAT.failure(503)), "small"),
        CHAT.provider(untouched, "large"),
        OLLAMA.provider(same, "small"),
    ]
    async with LlmClient(chain, retries=0) as client:
        result = await client.embed("a")
        assert [a.outcome for a in result.attempts] == ["skipped", "failed", "skipped", "answered"]
        same.script(OLLAMA.failure(503))
        for _ in range(4):  # Also once both are resting.
            with pytest.raises(AllProvidersFailedError, match="do not mix") as caught:
                await client.embed("a")
    assert isinstance(caught.value.errors[2], UnsupportedError)
    assert untouched.requests == []


async def test_a_pool_of_two_models_embeds_with_one(serve):
    server = serve(look_up)
    async with LlmClient(Pool([CHAT.provider(server, "small"), CHAT.provider(server, "large")])) as client:
        assert {(await client.embed("a")).model for _ in range(4)} == {"small"}


async def test_a_later_batch_falls_back_alone(serve):
    first, second = serve(look_up, CHAT.failure(503), look_up), serve(look_up)
    async with LlmClient([CHAT.provider(first), OLLAMA.provider(second)]) as client:
        assert (await client.embed(MANY)).vectors == [vector(text) for text in MANY]
    assert [texts_of(request) for request in second.requests] == [MANY[256:512]]


async def test_a_later_batch_of_another_width_is_refused(serve):
    server = serve(look_up, lambda request: embeddings(request, lambda vectors: [v[:2] for v in vectors]))
    async with LlmClient(OLLAMA.provider(server)) as client:
        with pytest.raises(InvalidResponseError, match="not the 4 of the earlier batches"):
            await client.embed(MANY)


async def test_a_failure_names_its_batch_and_keeps_what_was_spent(serve):
    async with LlmClient(OLLAMA.provider(serve(look_up, OLLAMA.failure(400)))) as client:
        with pytest.raises(BadRequestError) as caught:
            await client.embed(MANY)
    assert caught.value.__notes__ == ["The batch was texts 256 to 511."]
    assert [attempt.usage.input_tokens for attempt in caught.value.attempts] == [512, None]


async def test_total_timeout_covers_all_batches(serve):
    def slow(request):
        reply = look_up(request)
        reply.delay = 0.2
        return reply

    async with LlmClient(OLLAMA.provider(serve(slow))) as client:
        with pytest.raises(ProviderTimeoutError, match=r"total_timeout of 0\.5 s"):
            await client.embed(MANY, total_timeout=0.5)


async def test_a_users_own_format_can_register(serve):
    class Mine(Provider):
        pass

    class MyEmbedder(Embedder):
        def path(self):
            return "/vectors"

        def body(self, texts, dimensions, extra):
            return {"texts": texts}

        def read(self, data):
            return Embedded(json.loads(data))

    async with LlmClient(Mine("m", base_url=serve(json_reply([[1.5]])).url)) as client:
        for call in CALLS.values():
            with pytest.raises(UnsupportedError):
                await call(client)
        embedder.register(Mine, MyEmbedder)
        assert (await client.embed("a")).vectors == [[1.5]]


@pytest.mark.parametrize("model", ["gemini-embedding-001", "claude-sonnet-5-6"])
async def test_vertex_is_not_sent_the_paths_of_the_formats_that_it_borrows(serve, call, model):
    server = serve(lambda request: look_up(request) or Reply(status=404))
    adapter = provider(
        f"vertex:{model}", base_url=server.url, api_key="ya29.test", project="p", region="global"
    )
    async with LlmClient(adapter) as client:
        with contextlib.suppress(ProviderError):  # The server knows only the formats' own paths.
            await call(client)
    own = r"/v1(beta1)?/projects/p/locations/global/publishers/\w+/models/[\w-]+:\w+"
    assert all(re.fullmatch(own, request.path) for request in server.requests)
