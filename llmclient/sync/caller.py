"""Running the async client's code in a thread that blocks."""

import asyncio
import contextlib
import math
import threading
import time
import types
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

from llmclient.core.errors import ClientClosedError, LlmError
from llmclient.core.runtime import Watchdog, Work, current
from llmclient.sync.bridge import PAUSE, Bridge, Job, forked_error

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
        self.cut_connection: Callable[[Exception], None] | None = None
        self._bridge = bridge
        self._job: Job[Any] | None = None
        self._lock = threading.RLock()  # Held by the thread that is inside the call.
        self._finished = False
        bridge.callers.add(weakref.ref(self, bridge.callers.discard))

    @types.coroutine
    def each(self, step: Callable[[], Coroutine[Any, Any, T]], owner: object = None) -> Generator[T]:
        """What `step` gives, again and again until it ends. `owner` is kept alive meanwhile."""
        bridge, lock = self._bridge, self._lock
        try:
            while not bridge.forked:
                with lock:
                    item = yield from step()
                yield item
        except StopAsyncIteration:
            return
        except LlmError:
            if self._finished:  # That is how `finish` ended the step.
                return
            raise
        raise forked_error()

    def run(self, work: Coroutine[Any, Any, object]) -> None:
        if self._bridge.forked:
            work.close()
            raise forked_error()
        with self._lock:
            for _ in work.__await__():
                raise AssertionError("it awaited something without handing it over")

    def finish(self, work: Coroutine[Any, Any, object]) -> None:
        """As `run`, once any other thread has been made to leave the call."""
        self._finished = True
        while not (self._bridge.forked or self.cut()):
            time.sleep(PAUSE)
        self.run(work)

    def cut(self) -> bool:
        """Say whether no other thread is inside the call. If one is, its wait raises `ClientClosedError`."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return True
        if (job := self._job) is not None:
            job.cancel()
        elif self.cut_connection is not None:
            self.cut_connection(ClientClosedError())
        return False

    def watchdog(self) -> Watchdog:
        return _Watchdog(self)

    async def hand_over(self, work: Awaitable[T], undo: Callable[[T], object] | None = None) -> T:
        self._job = job = Job(self._bridge, work, undo)
        try:
            return job.wait(self.deadline)
        finally:
            self._job = None

    async def sleep(self, seconds: float) -> None:
        await self.hand_over(asyncio.sleep(seconds))

    def call_soon(self, function: Callable[[], object]) -> None:
        self.loop.call_soon_threadsafe(function)

    def spawn(self, work: Work) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self.call_soon(lambda: current().spawn(work))


class _Watchdog:
    """Whatever blocks reads the caller's deadline, and raises `Expired` itself."""

    __slots__ = ("_caller", "deadline")

    def __init__(self, caller: Caller) -> None:
        self.deadline = math.inf
        self._caller = caller

    def __enter__(self) -> None:
        self._caller.deadline = self.deadline

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._caller.deadline = math.inf
