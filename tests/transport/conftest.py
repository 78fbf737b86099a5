import gc
import ssl
import warnings

import httpx
import httpx2
import pytest

from tests.support.threaded import ENGINES


@pytest.fixture(autouse=True)
def nothing_left_open(serve):
    """Fails a test that leaves a socket, a session or a generator for the collector to close."""
    gc.freeze()  # So that a collection has only this test's objects to look at.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        yield
        gc.collect()
    assert [str(warning.message) for warning in caught if warning.category is ResourceWarning] == []


@pytest.fixture(params=[*ENGINES, httpx, httpx2], ids=[*ENGINES, "own httpx", "own httpx2"])
async def carrier(request, nothing_left_open):
    """Gives the client's keywords for each engine, and for each kind of client that a user may bring."""
    made = []

    def keywords(connections=100):
        if isinstance(library := request.param, str):
            return {"engine": library, "max_connections": connections}
        limits = library.Limits(max_connections=connections)
        made.append(library.AsyncClient(limits=limits, follow_redirects=True, timeout=0.001, verify=False))
        return {"http_client": made[-1]}

    yield keywords
    for client in made:
        assert not client.is_closed
        await client.aclose()


@pytest.fixture
def tls(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context
