import os
import re
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.formats import FORMATS
from tests.support.server import Server
from tests.support.threaded import ENGINES, LOOP_ENGINES

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A run in the background ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SETTINGS = re.compile(
    r".*_(API_KEY|AUTH_TOKEN|BASE_URL|PROXY)|OPENAI_(ORG|PROJECT)_ID"
    r"|OLLAMA_.*|"
    r"LLMCLIENT_(?!RECORDINGS|TEST_).*",
    re.IGNORECASE,
)


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """No test may find a real key, or be sent to a real host."""
    for name in list(os.environ):
        if _SETTINGS.fullmatch(name):
            monkeypatch.delenv(name)


@pytest.fixture
def serve():
    """Starts a `Server` for each call, and closes them all afterwards."""
    servers = []

    def start(*script, **options):
        servers.append(Server(*script, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(params=FORMATS, ids=repr)
def wire(request):
    return request.param


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(params=LOOP_ENGINES)
def loop_engine(request):
    """For what only the async client does."""
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
