"""A wait that another task of the same loop can end."""

import contextlib
import math
from collections.abc import Awaitable
from typing import TypeVar

from llmclient.core.runtime import Expired, LoopRuntime
from llmclient.core.waiter import Waiter

T = TypeVar("T")

_UNWINDING_SECONDS = 1.0  # A caller's own function may be slow to notice that it is cancelled.


class Stoppable:
    _stopper: Waiter | None = None

    def __init__(self, runtime: LoopRuntime) -> None:
        self._runtime = runtime
        self._watchdog = runtime.watchdog()

    async def wait(self, work: Awaitable[T]) -> T | None:
        """None if it was stopped."""
        try:
            with contextlib.suppress(Expired), self._watchdog:
                return await work
            return None
        finally:
            if self._stopper is not None:
                self._stopper.wake()

    async def stop(self) -> None:
        """Cancel the work, and wait until it has let go of what it holds."""
        if self._stopper is None:
            self._stopper = Waiter(self._runtime, math.inf)
            self._watchdog.hasten()
            await self._stopper.wait(_UNWINDING_SECONDS)
