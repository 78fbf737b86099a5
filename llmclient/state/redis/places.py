"""Which of this process's lines wait in which of the server's queues."""

import threading
from collections.abc import Iterable

from llmclient.state.interface import Claim
from llmclient.state.waiting import Lines


class Places:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._lock = threading.RLock()
        self._queues: dict[str, set[tuple[str, str | None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def is_waiting(self, claim: Claim) -> bool:
        return (claim.line, claim.tenant) in self._lines.open

    def add(self, claim: Claim, queues: Iterable[str]) -> None:
        with self._lock:
            for queue in queues:
                self._queues.setdefault(queue, set()).add((claim.line, claim.tenant))

    def wake(self, queue: str | None) -> list[str]:
        """Wake the calls that wait in one queue or in all. Returns the queues where none waits any more."""
        deserted = []
        with self._lock:
            for name in list(self._queues) if queue is None else [queue]:
                waiting = {key for key in self._queues.pop(name, ()) if key in self._lines.open}
                for line, tenant in waiting:
                    self._lines.wake(line)
                    self._lines.wake((None, tenant))
                if waiting:
                    self._queues[name] = waiting
                else:
                    deserted.append(name)
        return deserted
