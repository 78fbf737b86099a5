"""The little that differs between asyncio, trio and a thread that blocks."""

import asyncio
import contextlib
import contextvars
import math
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from types import TracebackType
from typing import Any, Protocol, TypeAlias, TypeVar

from llmclient.core.timer import Timer

T = TypeVar("T")
Work: TypeAlias = Callable[[], Coroutine[Any, Any, object]]


class Expired(Exception):
    """A watchdog's deadline passed."""


class Watchdog(Protocol):
    """`with watchdog:` raises `Expired` at `deadline`. Set the deadline before each entry."""

    deadline: float

    def __enter__(self) -> None: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None: ...


class LoopWatchdog(Watchdog, Protocol):
    def hasten(self) -> None:
        """Bring the deadline of a block that has been entered forward to now."""


class Runtime(Protocol):
    """What runs a call: an event loop, or a thread that blocks and has a loop behind it."""

    loop: Any  # Identifies it.
    is_asyncio: bool
    blocks: bool  # The call cannot suspend, so it must `hand_over` whatever would.
    now: Callable[[], float]

    def watchdog(self) -> Watchdog: ...

    def hand_over(self, work: Awaitable[T], undo: Callable[[T], object] | None = None) -> Awaitable[T]:
        """Have the loop await `work`. `undo` is given a result that came too late to be returned."""

    async def sleep(self, seconds: float) -> None: ...

    def call_soon(self, function: Callable[[], object]) -> None:
        """Run a function on the loop, from any thread. Raises RuntimeError if the loop has ended."""

    def spawn(self, work: Work) -> None:
        """Start a short task that no caller's cancellation reaches. It must not raise."""


class LoopRuntime(Runtime, Protocol):
    """A running event loop."""

    def watchdog(self) -> LoopWatchdog: ...

    def start(self, work: Work, ended: Callable[[], object]) -> Callable[[], object]:
        """Start a task outside every cancel scope, and give the function that cancels it.

        It must not raise. `ended` is called when it is over, however that came about.
        """


class _Latest(threading.local):
    """Weak, so that an ended loop can go. While its timer is set, the loop keeps its runtime alive."""

    runtime: Callable[[], "_Asyncio | None"] = staticmethod(lambda: None)


_latest = _Latest()


def current() -> LoopRuntime:
    trio = sys.modules.get("trio")
    # Another thread may be half way through importing it.
    if trio is not None and getattr(getattr(trio, "lowlevel", None), "in_trio_task", bool)():
        return _Trio(trio)
    return current_asyncio()


def current_asyncio() -> "_Asyncio":
    loop = asyncio.get_running_loop()
    running = _latest.runtime()
    if running is None or running.loop is not loop:
        running = _Asyncio(loop)
        _latest.runtime = weakref.ref(running)
    return running


async def within(
    running: Runtime, deadline: float, work: Awaitable[T], undo: Callable[[T], object] | None = None
) -> T:
    """Hand over `work`, and raise `Expired` at the deadline."""
    watchdog = running.watchdog()
    watchdog.deadline = deadline
    with watchdog:
        return await running.hand_over(work, undo)


def call_later_on(runtime: Runtime, function: Callable[[], object]) -> None:
    """Run a function on its loop or, if that has ended, here."""
    try:
        runtime.call_soon(function)
    except RuntimeError:
        with contextlib.suppress(RuntimeError):
            function()


_spawned: set["asyncio.Task[object]"] = set()  # asyncio holds tasks only weakly.


class _Loop:
    """A runtime whose calls are tasks of its own loop."""

    blocks = False

    def hand_over(self, work: Awaitable[T], undo: Callable[[T], object] | None = None) -> Awaitable[T]:
        return work


class _Asyncio(_Loop):
    is_asyncio = True

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        own_clock = type(loop).time is not asyncio.BaseEventLoop.time or "time" in vars(loop)
        self.now: Callable[[], float] = loop.time if own_clock else time.monotonic
        self.timer = Timer(loop, self.now, self)

    def watchdog(self) -> LoopWatchdog:
        return _AsyncioWatchdog(self.timer)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def call_soon(self, function: Callable[[], object]) -> None:
        self.loop.call_soon_threadsafe(function)

    def spawn(self, work: Work) -> None:
        if not self.loop.is_closed():
            task = self.loop.create_task(work())
            _spawned.add(task)
            task.add_done_callback(_spawned.discard)

    def start(self, work: Work, ended: Callable[[], object]) -> Callable[[], object]:
        task = self.loop.create_task(work())
        _spawned.add(task)
        task.add_done_callback(_spawned.discard)
        task.add_done_callback(lambda _: ended())  # A task that is cancelled before it starts runs no code.
        return task.cancel


class _AsyncioWatchdog:
    __slots__ = ("_cancelling", "_task", "_timer", "deadline")

    def __init__(self, timer: Timer) -> None:
        self.deadline = math.inf
        self._timer = timer

    def __enter__(self) -> None:
        timer = self._timer
        task: Any = asyncio.current_task(timer.loop)
        self._task, self._cancelling = task, task.cancelling()
        timer.waiting.add(self)
        if self.deadline < timer.set_for:
            timer.set(self.deadline)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        task, self._task = self._task, None
        if self in self._timer.waiting:
            self._timer.waiting.remove(self)
        # The timer took it out. If someone else cancelled the task too, their cancellation goes on.
        elif task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise Expired

    def hasten(self) -> None:
        # By the timer: a task that cancelled itself could leave the block before it felt that.
        self.deadline = self._timer.loop.time()
        self._timer.set(self.deadline)

    def expire(self, now: float) -> None:
        self._task.cancel()


class _Trio(_Loop):
    is_asyncio = False

    def __init__(self, trio: Any) -> None:
        self._trio = trio
        self.loop = trio.lowlevel.current_trio_token()
        self.now: Callable[[], float] = trio.lowlevel.current_clock().current_time

    def watchdog(self) -> LoopWatchdog:
        return _TrioWatchdog(self._trio)

    async def sleep(self, seconds: float) -> None:
        await self._trio.sleep(seconds)

    def call_soon(self, function: Callable[[], object]) -> None:
        self.loop.run_sync_soon(function)  # RunFinishedError is a RuntimeError.

    def spawn(self, work: Work) -> None:
        with contextlib.suppress(RuntimeError):  # The run is ending.
            self._trio.lowlevel.spawn_system_task(work)

    def start(self, work: Work, ended: Callable[[], object]) -> Callable[[], object]:
        scope = self._trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    await work()
            finally:
                ended()

        self._trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())
        cancel: Callable[[], object] = scope.cancel
        return cancel


class _TrioWatchdog:
    def __init__(self, trio: Any) -> None:
        self.deadline = math.inf
        self._trio = trio

    def __enter__(self) -> None:
        self._scope = self._trio.CancelScope(deadline=self.deadline)
        self._scope.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # The scope says "handled" of a block that raised nothing, too.
        if self._scope.__exit__(kind, error, trace) and self._scope.cancelled_caught:
            raise Expired

    def hasten(self) -> None:
        self._scope.cancel()
