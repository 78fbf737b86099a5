"""Running the async client's code in a thread that blocks."""

import asyncio
import contextlib
import math
import time
import types
import weakref
from collections.abc import Awaitable, Callable, Iterator
from threading import get_ident
from typing import Any, TypeVar

from llmclient.chain.run import second_reader
from llmclient.core.errors import ClientClosedError
from llmclient.core.runtime import Watchdog, Work, current
from llmclient.sync.bridge import PAUSE, Bridge, Job
from llmclient.sync.interrupts import HeldInterrupt
from llmclient.transport.blocking import BlockingConnection

T = TypeVar("T")
Step = Callable[[], Any]  # It gives a coroutine.
_may_await: Callable[[T], T] = types.coroutine  # type: ignore[assignment]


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
        self._vacant = True  # Deleted while a thread is inside the call.
        self._thread: int | None = None
        self._is_cut = self._is_watched = False
        self._job: Job[Any] | None = None
        self._connection: BlockingConnection | None = None
        bridge.callers.add(weakref.ref(self, bridge.callers.discard))

    @_may_await
    def take(self, step: Step, evicts: bool = False) -> Iterator[None]:
        """Iterate this to take a step, as the only thread inside the call. It gives nothing.

        Only a generator can run a coroutine to its end without the cost of an exception.
        """
        bridge, thread, held, outer = self._bridge, get_ident(), None, False
        if thread in bridge.special_threads or bridge.forked:
            bridge.check_thread()
            held = HeldInterrupt(self._cut) if thread == bridge.main_ident else None
        try:
            while True:
                try:
                    del self._vacant  # Only one thread can. An RLock would add a twentieth to each token.
                    break
                except AttributeError:
                    if outer := self._thread == thread:  # A callback may close its own stream.
                        break
                    if not evicts:
                        raise second_reader() from None
                self._cut()
                time.sleep(PAUSE)
            try:
                self._thread = thread
                yield from step()
            finally:
                if not outer:
                    self._thread = None
                    self._vacant = True
        finally:
            if held is not None:
                held.release()

    def finish(self, step: Step) -> None:
        """Take a step, and make any other thread leave the call."""

        def uncut() -> object:
            self._is_cut = False
            return step()

        if not self._bridge.forked:
            self.evict()
        () = self.take(uncut, evicts=True)

    def evict(self) -> bool:
        """Say whether no other thread is inside the call. If one is, its waits raise `ClientClosedError`."""
        if self._thread in (None, get_ident()):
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

    def take(self, step: Step, evicts: bool = False) -> Iterator[None]:
        return super().take(lambda: self.hand_over(step()), evicts)
