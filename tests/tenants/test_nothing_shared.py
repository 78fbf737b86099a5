"""What one tenant's call learns or raises stays with that call."""

import asyncio
import socket
import time

from llmclient import ForbiddenHostError, LlmClient, OpenAIChat, Tenant
from tests.support.formats import CHAT
from tests.support.threaded import make_client


async def test_a_setting_that_a_tenants_account_refuses_is_still_sent_for_others(serve):
    server = serve(CHAT.failure(400, "Unsupported parameter: temperature"), CHAT.answer("Yes."))
    async with LlmClient(CHAT.provider(server, name="a")) as client:
        await client.generate("Hi", temperature=0.5, tenant=Tenant("acme", {"a": "acme-key"}))
        await client.generate("Hi", temperature=0.5)
    assert ["temperature" in request.json for request in server.requests] == [True, False, True]


async def test_tenants_refused_for_one_host_get_errors_of_their_own(serve, engine, monkeypatch):
    def resolve(host, port, *more, **options):
        time.sleep(0.05)  # So that the two lookups overlap.
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    server = serve(CHAT.answer("Yes."))
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    own = OpenAIChat("m", base_url=f"http://shop.test:{server.port}")
    async with make_client(CHAT.provider(server), engine=engine) as client:
        calls = [client.generate("Hi", tenant=Tenant(id, providers=own)) for id in ("acme", "bolt")]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [(type(error), error.attempts[0].tenant) for error in errors] == [
        (ForbiddenHostError, "acme"),
        (ForbiddenHostError, "bolt"),
    ]
    assert server.connections == 0
