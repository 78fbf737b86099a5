import pytest

from tests.state.world import SqliteWorld, World


@pytest.fixture(params=["memory", "sqlite"])
def world(request, tmp_path, caplog):
    yield World() if request.param == "memory" else SqliteWorld(tmp_path / "state.db")
    # A broken query must not pass because local state took over.
    assert not [record for record in caplog.get_records("call") if "are local" in record.getMessage()]
