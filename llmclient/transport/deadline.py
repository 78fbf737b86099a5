"""The deadline of each wait for an engine.

A stream waits once for every token, each time with a new deadline. An anyio cancel scope would set and cancel
a timer for each, which adds about half to the CPU of a token. Deadlines nearly always move later, so on
asyncio an attempt has one timer, which is set again only when it fires too early or must fire sooner.
"""

import asyncio
import contextvars
import math
from types import TracebackType
from typing import Any, Protocol

from llmclient.runtime import Expired, Runtime, cancel_scope


class ReadTimer(Protocol):
    """`with timer:` cancels its block at `deadline`, and raises `Expired`. Set that before each entry."""

    deadline: float

    def __enter__(self) -> None: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None: ...

    def close(self) -> None:
        """Call this when the attempt is over."""


def read_timer(runtime: Runtime) -> ReadTimer:
    return _AsyncioTimer(runtime.loop) if runtime.is_asyncio else _TrioTimer()


class _AsyncioTimer:
    __slots__ = ("_cancelling", "_expired", "_fires_at", "_handle", "_loop", "_task", "deadline")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.deadline = self._fires_at = math.inf
        self._loop = loop
        self._handle: asyncio.TimerHandle | None = None
        self._task: Any = None  # The task that is inside the block.
        self._expired = False

    def __enter__(self) -> None:
        self._task = asyncio.current_task(self._loop)
        self._cancelling = self._task.cancelling()
        if self.deadline < self._fires_at:
            self._schedule()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        task, self._task = self._task, None
        if self._expired:
            self._expired = False
            # As in `asyncio.timeout`: if someone else cancelled the task too, their cancellation goes on.
            if task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
                raise Expired

    def close(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._handle, self._fires_at = None, math.inf

    def _schedule(self) -> None:
        self.close()
        self._fires_at = self.deadline
        # A cancelled handle stays in the loop's heap for a while, so it gets none of the caller's context.
        self._handle = self._loop.call_at(self.deadline, self._fire, context=contextvars.Context())

    def _fire(self) -> None:
        is_due = self.deadline <= self._fires_at
        self._handle, self._fires_at = None, math.inf
        if self._task is None:
            return
        if is_due:
            self._expired = True
            self._task.cancel()
        elif self.deadline < math.inf:
            self._schedule()


class _TrioTimer:
    deadline = math.inf

    def __enter__(self) -> None:
        self._scope = cancel_scope(self.deadline)
        self._scope.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._scope.__exit__(kind, error, trace) and self._scope.cancelled_caught:
            raise Expired

    def close(self) -> None:
        """Nothing is left between two blocks."""
