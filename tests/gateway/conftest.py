import asyncio
import socket

import pytest
import uvicorn

from llmclient import LlmClient, gateway_app
from tests.support.callers import CALLERS, KEY


@pytest.fixture(params=CALLERS, ids=lambda caller: caller.__name__)
def caller(request):
    return request.param


@pytest.fixture
async def make():
    """Makes clients that do not retry, and closes them afterwards."""
    clients = []

    def make_client(providers, **options):
        clients.append(LlmClient(providers, **{"retries": 0, **options}))
        return clients[-1]

    yield make_client
    for client in clients:
        await client.aclose()


@pytest.fixture
async def host():
    """Serves a client's gateway, or any application, on a loopback socket, and gives its URL."""
    servers = []

    async def start(app, protocol="auto", **options):
        app = gateway_app(app, key=KEY, **options) if isinstance(app, LlmClient) else app
        config = uvicorn.Config(app, http=protocol, ws="none", lifespan="off", log_config=None)
        config.load()
        state = uvicorn.server.ServerState()
        listener = socket.create_server(("127.0.0.1", 0))
        server = await asyncio.get_running_loop().create_server(
            lambda: config.http_protocol_class(config, state, {}), sock=listener
        )
        servers.append((server, state))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    yield start
    for server, state in servers:
        server.close()
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.gather(*state.tasks)
