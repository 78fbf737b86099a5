"""Running the async client's code in a thread that blocks."""

import asyncio
import contextlib
import math
import threading
import time
import types
import weakref
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from llmclient.core.errors import ClientClosedError
from llmclient.core.runtime import Watchdog, Work, current
from llmclient.sync.bridge import PAUSE, Bridge, Job
from llmclient.sync.interrupts import HeldInterrupt
from llmclient.transport.blocking import BlockingConnection

T = TypeVar("T")


class Caller:
    """The runtime of one call at a time.

    Its coroutines never suspend: they block on a socket, or on the bridge's loop.
    """

    is_asyncio = blocks = True
    now: Callable[[], float] = time.monotonic

    def __init__(self, bridge: Bridge) -> None:
        self.loop = bridge.loop
        self.deadline = math.inf
        self._bridge = bridge
        self._lock = threading.RLock()  # Held by the thread that is inside the call.
        self._is_cut = self._is_watched = False
        self._job: Job[Any] | None = None
        self._connection: BlockingConnection | None = None
        bridge.callers.add(weakref.ref(self, bridge.callers.discard))

    def run(self, step: Callable[[], Awaitable[T]]) -> T:
        bridge, thread = self._bridge, threading.get_ident()
        if bridge.forked or thread == bridge.ident:
            raise bridge.refusal()
        result: T
        with self._lock:
            if thread == bridge.main_ident:
                with HeldInterrupt(self._cut):
                    (result,) = _drive(step())
            else:
                (result,) = _drive(step())
        return result

    def finish(self, step: Callable[[], Awaitable[T]]) -> T:
        """As `run`, once any other thread has been made to leave the call."""
        while not (self._bridge.forked or self.evict()):
            time.sleep(PAUSE)
        self._is_cut = False
        return self.run(step)

    def evict(self) -> bool:
        """Say whether no other thread is inside the call. If one is, its waits raise `ClientClosedError`."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return True
        self._cut()
        return False

    def blocks_on(self, connection: BlockingConnection) -> None:
        self._connection = connection
        if self._is_cut:
            raise ClientClosedError

    def watchdog(self) -> Watchdog:
        """It is its own, since it has only one thing to wait for at a time."""
        return self

    def __enter__(self) -> None:
        self._is_watched = True

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._is_watched = False

    async def hand_over(self, work: Awaitable[T], undo: Callable[[T], object] | None = None) -> T:
        self._job = job = Job(self._bridge, work, undo)
        try:
            if self._is_cut:
                job.cancel()
            return job.wait(self.deadline if self._is_watched else math.inf)
        finally:
            self._job = None

    async def sleep(self, seconds: float) -> None:
        await self.hand_over(asyncio.sleep(seconds))

    def call_soon(self, function: Callable[[], object]) -> None:
        self.loop.call_soon_threadsafe(function)

    def spawn(self, work: Work) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self.call_soon(lambda: current().spawn(work))

    def _cut(self) -> None:
        self._is_cut = True
        if (job := self._job) is not None:
            job.cancel()
        if self._connection is not None:
            self._connection.cut(self)


class LoopCaller(Caller):
    """Hands the call over whole."""

    def run(self, step: Callable[[], Awaitable[T]]) -> T:
        return super().run(lambda: self.hand_over(step()))


@types.coroutine
def _drive(work: Any) -> Generator[Any]:
    """Yields the result alone, unless `work` suspends. Catching a `StopIteration` would cost more."""
    yield (yield from work)
