import pytest

from tests.real.servers import FORMATS, TEMPLATES, LlamaServer, OllamaServer

ROUTES = [(server, adapter) for server, adapters in FORMATS.items() for adapter in adapters]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Every model server here serves the chat model. `route` asks for its server only as the test runs."""
    for item in items:
        if {"ollama", "route", "embedder"} & set(item.fixturenames):
            item.add_marker("needs_model")


@pytest.fixture(scope="session")
def ollama():
    with OllamaServer() as server:
        server.import_models()
        yield server


@pytest.fixture(scope="session")
def gguf(ollama):
    return ollama.quantized_model()


@pytest.fixture(scope="session")
def llama(gguf):
    """Its template refuses a system message anywhere but first."""
    with LlamaServer(gguf, "--chat-template-file", TEMPLATES / "strict.jinja") as server:
        yield server


@pytest.fixture(scope="session")
def llama_with_tools(gguf):
    with LlamaServer(gguf, "--chat-template-file", TEMPLATES / "tools.jinja") as server:
        yield server


@pytest.fixture(params=ROUTES, ids=lambda route: f"{route[0]}-{route[1].__name__}")
def route(request):
    """A server's name, and the adapter for one of the formats that it speaks."""
    return request.param


@pytest.fixture
def real(route, request):
    """A provider for each route."""
    return request.getfixturevalue(route[0]).provider(route[1])


@pytest.fixture
def doomed(route, gguf):
    """A server for this test alone, of the route's kind."""
    with OllamaServer() if route[0] == "ollama" else LlamaServer(gguf) as server:
        yield server
