import asyncio

import pytest

from llmclient import Assistant, ConfigurationError, LlmClient, Tenant, UnavailableError, provider
from llmclient.testing import FakeProvider
from tests.support.calls import ask


@pytest.fixture
def client():
    return LlmClient(FakeProvider("Own."), retries=0, defaults={"max_tokens": 7})


async def said(client, **options):
    return (await ask(client, **options)).content


async def test_overrides_nest(client, stream):
    with client.override(FakeProvider("Outer.")):
        with client.override([FakeProvider("Inner.")]):
            assert await said(client, stream=stream) == "Inner."
        assert await said(client, stream=stream) == "Outer."
    assert await said(client, stream=stream) == "Own."


async def test_it_ends_with_an_exception_too(client):
    with pytest.raises(UnavailableError), client.override(FakeProvider(UnavailableError)):
        await said(client)
    with pytest.raises(ConfigurationError), client.override([]):
        pass
    assert await said(client) == "Own."


async def test_it_reaches_another_thread_and_an_earlier_task(client):
    earlier = asyncio.create_task(said(client))
    with client.override(FakeProvider("Fake.")):
        assert await asyncio.to_thread(asyncio.run, said(client)) == await earlier == "Fake."


async def test_it_beats_every_other_chain_and_keeps_the_defaults(client):
    fake, other, assistant = FakeProvider("Fake."), FakeProvider([]), Assistant(client)
    with client.override(fake):
        assert await said(client, providers=other) == "Fake."
        assert await said(client, tenant=Tenant("acme", providers=other)) == "Fake."
        assert (await assistant.reply("Hi")).content == "Fake."
        assert [r.response.content async for r in client.generate_many(["Hi"])] == ["Fake."]
        assert [row.ok for row in await client.check()] == [True]
    assert fake.requests[0].options == {"max_tokens": 7}


async def test_the_real_chain_is_not_called(serve):
    server = serve()
    client = LlmClient(provider("anthropic:any", base_url=server.url))
    with client.override(FakeProvider("Fake.")):
        assert await said(client) == "Fake."
    assert server.connections == 0


async def test_one_fakes_failures_do_not_rest_the_next(client):
    down = FakeProvider(UnavailableError("Down.", retry_after=600))
    with client.override(down), pytest.raises(UnavailableError):
        await said(client)
    with client.override(FakeProvider("Up.")):
        assert await said(client, total_timeout=30) == "Up."
