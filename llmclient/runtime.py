"""What the package needs from an event loop beyond anyio.

anyio has the clocks, cancel scopes, events and task groups. It has no task that outlives the block that
started it, and no event that another thread may set, so those two are here.

Importing the package must not import anyio. So the functions here import it when they are called, and the
modules that load with the client reach it through them.
"""

import asyncio
import contextlib
import contextvars
import math
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    import anyio


T = TypeVar("T")
Work: TypeAlias = Callable[[], Coroutine[Any, Any, object]]

_tasks: set["asyncio.Task[object]"] = set()  # asyncio holds tasks only weakly.
_loads: dict[Hashable, Future[Any]] = {}

if hasattr(os, "register_at_fork"):  # A load that is under way has no thread to finish it in the child.
    os.register_at_fork(after_in_child=_loads.clear)


class Expired(Exception):
    """One of our deadlines passed. It is not `TimeoutError`, which the user's own code may raise."""


class Runtime:
    """A handle on the running event loop, which still works from another thread or after the loop's end."""

    __slots__ = ("_token", "is_asyncio", "loop", "now")

    def __init__(self) -> None:
        import anyio

        self._token = anyio.lowlevel.current_token()
        loop: Any = self._token.native_token
        self.loop, self.is_asyncio = loop, isinstance(loop, asyncio.AbstractEventLoop)
        # This is anyio's clock, without the search for the running loop that it makes at each reading.
        self.now: Callable[[], float] = loop.time if self.is_asyncio else _trio_clock()

    def call_soon(self, function: Callable[[], object]) -> None:
        """Run a function on the loop, from any thread. If the loop has ended, it runs here instead."""
        try:
            self._token.try_run_sync_soon(function)
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # It may need the loop.
                function()

    def start_task(self, work: Work, on_done: Callable[[], object] = bool) -> Callable[[], object]:
        """Start a task outside every task group and cancel scope, and return the function that cancels it.

        Call this on the loop. `work` must not raise. `on_done` is called however the task ends.
        """
        if self.is_asyncio:
            task: asyncio.Task[object] = self.loop.create_task(work())
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
            # A task that is cancelled before it starts runs no code, so a `finally` would not do.
            task.add_done_callback(lambda _: on_done())
            return task.cancel

        import trio

        async def run() -> None:
            try:
                with scope:
                    await work()
            finally:
                on_done()

        scope = cancel_scope()
        trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())
        return scope.cancel


def current() -> Runtime:
    """Return a handle on the running loop. Raises `RuntimeError` if there is none."""
    return Runtime()


def _trio_clock() -> Callable[[], float]:
    import trio

    return trio.lowlevel.current_clock().current_time


def cancel_scope(deadline: float = math.inf) -> "anyio.CancelScope":
    import anyio

    return anyio.CancelScope(deadline=deadline)


async def sleep(seconds: float) -> None:
    import anyio

    await anyio.sleep(seconds)


async def within(deadline: float, work: Awaitable[T]) -> T:
    """Return the result of `work`, or cancel it and raise `Expired` at the deadline."""
    with cancel_scope(deadline):
        return await work
    raise Expired


class ThreadSafeEvent:
    """An event that any thread may set, for a task of the loop on which it was made."""

    def __init__(self) -> None:
        self.runtime = current()
        self.clear()

    def set(self) -> None:
        self.runtime.call_soon(lambda: self._event.set())

    def clear(self) -> None:
        import anyio

        self._event = anyio.Event()

    async def wait(self) -> None:
        await self._event.wait()


async def wait_for(future: Future[T]) -> T:
    """Return the result that another thread gives a future. Cancelling the wait leaves the future alone."""
    if not future.done():
        done = ThreadSafeEvent()
        future.add_done_callback(lambda _: done.set())
        await done.wait()
    return future.result()


async def load_once(function: Callable[..., T], *arguments: Hashable) -> T:
    """Return the result of a slow function, such as an import, without stalling the loop.

    It runs in a thread, once in a process for these arguments. After an error, the next call tries again.
    """

    def load() -> None:
        try:
            mine.set_result(function(*arguments))
        except Exception as error:
            _loads.pop(key, None)
            mine.set_exception(error)

    key = (function, *arguments)
    mine: Future[T] = Future()
    future: Future[T] = _loads.setdefault(key, mine)
    if future is mine:
        threading.Thread(target=load, name="llmclient-load", daemon=True).start()
    return await wait_for(future)
