"""The world of tests/state on a real server, whose clock is replaced by a key that the test sets."""

from llmclient import RedisState
from llmclient.state.redis import connection, worker
from tests.state.world import START, World


class RedisWorld(World):
    def __init__(self, url, admin, prefix, monkeypatch):
        self._url, self._admin, self._prefix = url, admin, prefix
        self._clock = f"{{{prefix}}}:clock"
        self._workers = []
        self.now = START
        assert connection.SCRIPT.count("call('TIME')") == 1
        script = connection.SCRIPT.replace("call('TIME')", f"{{ 0, call('GET', '{self._clock}') }}")
        monkeypatch.setattr(connection, "SCRIPT", script)
        monkeypatch.setattr(worker, "monotonic", lambda: self.now - START)

    @property
    def now(self):
        return self._now

    @now.setter
    def now(self, value):
        self._now = value
        self._admin.set(self._clock, round(value * 1e6))

    def worker(self, lease=1e8):
        self._workers.append(RedisState(self._url, prefix=self._prefix, timeout=30, lease=lease))
        return self._workers[-1]

    def flush(self):
        """Lose every key but the clock."""
        self._admin.flushall()
        self.now = self._now

    def kill(self, state):
        self._workers.remove(state)
        state._worker._held.clear()  # So that it renews nothing.

    async def deliver(self):
        for state in self._workers:
            await state.aclose()
