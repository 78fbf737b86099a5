"""An event loop in a thread of its own, for callers that block."""

import asyncio
import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, TypeVar

from llmclient.core.errors import ClientClosedError, ConfigurationError, LlmError
from llmclient.core.runtime import Expired
from llmclient.transport.blocking import Selector

T = TypeVar("T")

_CLOSING_SECONDS = 2.0
PAUSE = 0.005  # Between two tries at ending another thread's call.
_bridges: "set[weakref.ref[Bridge]]" = set()


def _living(references: "set[weakref.ref[T]]") -> list[T]:
    """Not a WeakSet, which one thread cannot go through while another adds to it."""
    return [item for reference in references.copy() if (item := reference()) is not None]


def _mark_forked() -> None:
    for bridge in _living(_bridges):
        bridge.forked = True


if hasattr(os, "register_at_fork"):  # Asking for the process's id would cost a system call for each token.
    os.register_at_fork(after_in_child=_mark_forked)


class Bridge:
    """The thread's frame holds `owner`.

    A forked child never frees that frame, so it closes none of the connections of its parent.
    """

    loop: asyncio.AbstractEventLoop
    ident: int | None  # Of the loop's thread.

    def __init__(self, owner: object) -> None:
        running = asyncio._get_running_loop()
        if any(other.loop is running and other.ident != threading.get_ident() for other in _living(_bridges)):
            raise ConfigurationError("under gevent, only one SyncLlmClient can be open at a time: share it")
        self.forked = False  # This is a child's copy of it.
        self.loop = asyncio.SelectorEventLoop(Selector())
        self._stopped = False
        self.callers: set[weakref.ref[Any]] = set()
        self.idle_callers: list[Any] = []  # Making one takes a thirtieth of a short call.
        self._lock = threading.RLock()  # The garbage collector may stop the bridge from inside a call.
        self._stop = self.loop.create_future()
        self._thread = threading.Thread(target=self._serve, args=(owner,), name="llmclient", daemon=True)
        self._thread.start()
        self.ident, self.main_ident = self._thread.ident, threading.main_thread().ident
        self.special_threads = {self.ident, self.main_ident}
        _bridges.add(weakref.ref(self, _bridges.discard))

    def run(self, work: Awaitable[T]) -> T:
        """Wait while the loop awaits `work`, which sees the caller's context variables."""
        return Job(self, work).wait()

    def call_soon(self, function: Callable[[], Any]) -> None:
        self.check_thread()
        with self._lock:
            if self._stopped:
                raise ClientClosedError
            self.loop.call_soon_threadsafe(function)

    def check_thread(self) -> None:
        """Refuse a forked child, and the loop's own thread, which would wait for itself."""
        if self.forked:
            raise LlmError("this stream belongs to the process that started it")
        if threading.get_ident() == self.ident:
            raise LlmError("a SyncLlmClient cannot be called from a callback on its background thread")

    def stop(self) -> None:
        """End the calls in flight, and close the loop with its connections."""
        if self.forked:
            return
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self.loop.call_soon_threadsafe(self._stop.set_result, None)
        if threading.current_thread() is not self._thread:
            self._thread.join(3 * _CLOSING_SECONDS)

    def _serve(self, owner: object) -> None:
        async def until_stopped() -> None:
            await self._stop
            # They give back their leases while the loop can still tell a shared state.
            end = time.monotonic() + _CLOSING_SECONDS
            while time.monotonic() < end and not all([caller.evict() for caller in _living(self.callers)]):
                await asyncio.sleep(PAUSE)

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(until_stopped())
        self.ident = None  # A later thread may be given the same one.


class Job(Generic[T]):
    """Something for the loop to await while a thread waits. `undo` is given a result that nobody took."""

    _task: "asyncio.Future[T] | None" = None
    _cancelled = False

    def __init__(self, bridge: Bridge, work: Awaitable[T], undo: Callable[[T], object] | None = None) -> None:
        self._bridge, self._work, self._undo = bridge, work, undo
        self._finished = threading.Lock()
        self._finished.acquire()

    def wait(self, deadline: float = math.inf) -> T:
        """Ctrl-C cancels the work, and so does the deadline, which raises `Expired`."""
        try:
            self._bridge.call_soon(self._start)
            left = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
            if not self._finished.acquire(timeout=max(left, 0)):
                raise Expired
        except LlmError:
            if isinstance(self._work, Coroutine):  # Or Python would warn that it was never awaited.
                self._work.close()
            raise
        except BaseException:
            self._post(self._give_up)
            self._finished.acquire(timeout=_CLOSING_SECONDS)
            raise
        task, self._task = self._task, None
        assert task is not None
        if task.cancelled():
            raise ClientClosedError
        try:
            return task.result()
        finally:
            del task  # Or it and its error would keep each other, and the client, alive.

    def cancel(self) -> None:
        self._cancelled = True
        self._post(lambda: (task := self._task) and task.cancel())

    def _post(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended, and cancelled everything.
            self._bridge.loop.call_soon_threadsafe(function)

    def _start(self) -> None:
        self._task = asyncio.ensure_future(self._work)
        self._task.add_done_callback(lambda _: self._finished.release())
        if self._cancelled:
            self._task.cancel()

    def _give_up(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task.add_done_callback(self._dispose)

    def _dispose(self, task: "asyncio.Future[T]") -> None:
        if not task.cancelled() and task.exception() is None and self._undo is not None:
            self._undo(task.result())
