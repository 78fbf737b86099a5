import pytest

from tests.support.batches import KINDS, Vendor


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def vendor():
    return Vendor()


@pytest.fixture
def server(serve, vendor):
    return serve(vendor)


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "job.db"
