"""The Hermes gateway's headers, sessions and events."""

import pickle

import pytest

from llmclient import (
    ConfigurationError,
    InvalidRequestError,
    LlmClient,
    ProviderError,
    StreamInterruptedError,
    Tenant,
    provider,
)
from tests.support.calls import ask
from tests.support.formats import CHAT, sse
from tests.support.threaded import make_client

ACME, BOLT = Tenant("acme"), Tenant("bolt")
EVENTS = ["hermes.tool.progress", "hermes.ui.prompt"]


def hermes(server, **options):
    return provider("hermes:agent", base_url=f"{server.url}/v1", **options)


def ids(request):
    return {name[9:]: value for name, value in request.headers.items() if name.startswith("x-hermes-")}


def with_session(session):
    return CHAT.answer("Yes.", headers={"X-Hermes-Session-Id": session})


async def test_the_ids_go_to_hermes_alone(serve, engine, stream):
    gateway, backup = serve(CHAT.failure(503)), serve(with_session("not-a-gateways"))
    async with make_client([hermes(gateway), CHAT.provider(backup)], engine=engine) as client:
        response = await ask(client, stream=stream, tenant=ACME, gateway_skill="stock", session="s-1")
        await ask(client, stream=stream)
    expected = {"merchant-id": "acme", "active-skill": "stock", "session-id": "s-1"}
    assert [ids(request) for request in gateway.requests] == [expected, {}]
    assert (ids(backup.requests[0]), response.session) == ({}, None)
    assert b"acme" not in backup.requests[0].body


@pytest.mark.parametrize("option", ["gateway_skill", "session"])
@pytest.mark.parametrize(
    "value", ["", "a\r\nx-hermes-merchant-id: bolt", "a\n", "a b", "../a", "é", "a" * 257, 7]
)
async def test_a_bad_id_is_never_sent(serve, option, value):
    server = serve()
    with pytest.raises(InvalidRequestError, match=option):
        await ask(LlmClient(hermes(server)), tenant=ACME, **{option: value})
    assert server.connections == 0


async def test_a_session_goes_on_only_when_asked_and_only_for_its_tenant(serve, stream):
    server = serve(with_session("s-acme"))
    async with LlmClient(hermes(server)) as client:
        session = (await ask(client, stream=stream, tenant=ACME)).session
        await ask(client, tenant=BOLT)
        await ask(client, tenant=Tenant("acme"), session=session)
        for tenant, kept in [(BOLT, session), (None, session), (BOLT, pickle.loads(pickle.dumps(session)))]:
            with pytest.raises(InvalidRequestError, match="another tenant"):
                await ask(client, stream=stream, tenant=tenant, session=kept)
    assert session == "s-acme"
    assert [ids(request).get("session-id") for request in server.requests] == [None, None, "s-acme"]


async def test_no_fixed_header_speaks_for_a_tenant(serve):
    server = serve(CHAT.answer("Yes."))
    fixed = {"X-Hermes-Merchant-Id": "bolt", "X-Hermes-Session-Id": "s-bolt"}
    async with LlmClient(hermes(server, headers=fixed)) as client:
        await ask(client, tenant=ACME, headers={"hermes": fixed})
    assert ids(server.requests[0]) == {"merchant-id": "acme"}
    with pytest.raises(ConfigurationError, match="session"):
        LlmClient(hermes(server), defaults={"session": "s-bolt"})


async def test_a_malformed_session_from_the_gateway_is_none(serve):
    async with LlmClient(hermes(serve(with_session("two words")))) as client:
        assert (await ask(client, tenant=ACME)).session is None


async def test_a_merchants_429_under_the_operators_key_is_its_own(serve):
    server = serve(CHAT.failure(429, headers={"retry-after": "3600"}), CHAT.answer("Yes."))
    async with LlmClient(hermes(server, api_key="house-1")) as client:
        with pytest.raises(ProviderError):
            await ask(client, tenant=ACME)
        assert (await ask(client, tenant=BOLT)).content == "Yes."
        assert client.health(tenant=ACME)[0].state == "held"


async def test_its_events_arrive_in_order_as_custom_events(serve):
    server = serve(CHAT.stream([*(sse({"tool": name}, name) for name in EVENTS), *CHAT.frames("Yes.")]))
    async with LlmClient(hermes(server)) as client:
        *custom, text, done = [event async for event in client.generate_stream("Hi", tenant=ACME)]
    assert [(event.type, event.name, event.data) for event in custom] == [
        ("custom", name, {"tool": name}) for name in EVENTS
    ]
    assert text.text == done.response.content == "Yes."


@pytest.mark.parametrize("name", EVENTS)
@pytest.mark.parametrize("on_interrupt", ["raise", "continue"])
async def test_after_one_of_its_events_nothing_is_run_again(serve, name, on_interrupt):
    gateway, backup = serve(CHAT.stream([sse({}, name)], end="close")), serve(CHAT.answer("Again."))
    async with LlmClient([hermes(gateway), CHAT.provider(backup)]) as client:
        with pytest.raises(StreamInterruptedError):
            await ask(client, stream=True, tenant=ACME, on_interrupt=on_interrupt)
    assert (len(gateway.requests), backup.requests) == (1, [])


async def test_from_another_provider_such_an_event_is_no_content(serve):
    first, backup = serve(CHAT.stream([sse({}, EVENTS[0])], end="close")), serve(CHAT.answer("Yes."))
    async with LlmClient([CHAT.provider(first), CHAT.provider(backup)]) as client:
        assert [event.type async for event in client.generate_stream("Hi")] == ["text", "done"]
