"""First-come, first-served lines that work across threads and event loops."""

import contextlib
import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from llmclient import runtime

if TYPE_CHECKING:
    from llmclient.state.interface import AttemptScope

T = TypeVar("T")


class Waiter:
    """A task in a line, which any thread can wake. A wake-up before the wait is not lost."""

    woken = False  # It has been woken and has not yet run.
    batch = 1  # How many were woken with it.

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._event = runtime.ThreadSafeEvent()

    def wake(self, batch: int = 1) -> None:
        self.woken, self.batch = True, batch
        self._event.set()

    async def wait(self, at_most: float | None = None) -> None:
        """Return when woken or after `at_most` seconds. Raises `Expired` at the deadline."""
        until = math.inf if at_most is None else self._event.runtime.now() + at_most
        with runtime.cancel_scope(min(until, self._deadline)):
            await self._event.wait()
            self._event.clear()
            self.woken = False
            return
        if self._deadline <= until:
            raise runtime.Expired


class WaitQueues:
    """A line for each key. One that is empty takes no memory.

    `remote` says that the first in line must wait for a server's answer before it can leave.
    """

    def __init__(self, remote: bool = False) -> None:
        self.remote = remote
        self._lock = threading.Lock()
        self.open: dict[Hashable, OrderedDict[Waiter, None]] = {}  # Only this class changes it.
        self._watchers: dict[Hashable, set[Waiter]] = {}

    def length(self, key: Hashable) -> int:
        return len(self.open.get(key, ()))

    @contextlib.contextmanager
    def watching(self, key: Hashable, waiter: Waiter) -> Iterator[None]:
        """Be woken with a key, without a place in its line."""
        with self._lock:
            self._watchers.setdefault(key, set()).add(waiter)
        try:
            yield
        finally:
            with self._lock:
                self._watchers[key].remove(waiter)
                if not self._watchers[key]:
                    del self._watchers[key]

    @contextlib.asynccontextmanager
    async def front(
        self, key: Hashable, waiter: Waiter, early: Callable[[], Awaitable[T | None]]
    ) -> AsyncIterator[T | None]:
        """Wait until this waiter is first in line, and stay first inside the block.

        A remote line would move by one for each round trip. So those woken with the first try `early` from
        where they stand, and the block is given the result if there is one.
        """
        with self._lock:
            line = self.open.setdefault(key, OrderedDict())
            line[waiter] = None
        try:
            result = None
            while result is None and self._first(key) is not waiter:
                await waiter.wait()
                if self.remote and waiter.batch > 1 and self._first(key) is not waiter:
                    result = await early()
            yield result
        finally:
            with self._lock:
                was_first = next(iter(line)) is waiter
                del line[waiter]
                if not line:
                    del self.open[key]
            if was_first:
                # A wake-up takes turns of the loop. One at a time, a busy loop would never drain the line.
                self.wake(key, 2 * waiter.batch)

    def wake(self, key: Hashable, batch: int = 1) -> None:
        """Wake the watchers and the first `batch` in line, unless the first is about to run anyway."""
        with self._lock:
            watchers, line = list(self._watchers.get(key, ())), self.open.get(key)
            waiters = list(itertools.islice(line, batch)) if line and not next(iter(line)).woken else []
        for waiter in waiters:
            waiter.wake(len(waiters))
        for waiter in watchers:
            waiter.wake()

    def _first(self, key: Hashable) -> Waiter | None:
        with self._lock:
            return next(iter(self.open.get(key, ())), None)


class Waitlist:
    """Which of this process's lines wait in which of a shared store's queues."""

    def __init__(self, lines: WaitQueues) -> None:
        self._lines = lines
        self._lock = threading.RLock()
        self._queues: dict[str, set[tuple[str, str | None]]] = {}

    def __len__(self) -> int:
        return len(self._queues)

    def is_waiting(self, scope: "AttemptScope") -> bool:
        return (scope.line, scope.tenant) in self._lines.open

    def add(self, scope: "AttemptScope", queues: Iterable[str]) -> None:
        with self._lock:
            for queue in queues:
                self._queues.setdefault(queue, set()).add((scope.line, scope.tenant))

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
