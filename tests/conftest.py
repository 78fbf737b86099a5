import gc
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import trustme

from tests.support.formats import FORMATS
from tests.support.server import Server
from tests.support.threaded import ENGINES, LOOP_ENGINES

pytest_plugins = ["tests.support.sampling"]

# A run in the background ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start over a hundred programs. With no bytecode cache, each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

_IN_ONE_PROCESS = [Path(__file__).resolve().with_name(name) for name in ("real", "recorded")]
_SETTINGS = re.compile(
    r".*_(API_KEY|AUTH_TOKEN|BASE_URL|PROXY)|OPENAI_(ORG|PROJECT)_ID"
    r"|OLLAMA_.*|"
    r"LLMCLIENT_(?!RECORDINGS|TEST_).*",
    re.IGNORECASE,
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests last for the whole run, so the garbage collector need never look at them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Three workers keep two cores busy while tests wait. Each further one costs a whole collection."""
    named = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    shares_servers = any(path.is_relative_to(folder) for path in named for folder in _IN_ONE_PROCESS)
    return 0 if shares_servers or all(path.is_file() for path in named) else 3


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """No test may find a real key, or be sent to a real host."""
    for name in list(os.environ):
        if _SETTINGS.fullmatch(name):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def authority_file(authority):
    with authority.cert_pem.tempfile() as path:
        yield path


@pytest.fixture
def trusted(authority_file, monkeypatch):
    """Only the tests' authority is trusted. That also spares each new process the reading of all others."""
    monkeypatch.setenv("SSL_CERT_FILE", authority_file)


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
