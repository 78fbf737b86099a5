"""Waiting to be woken from any thread or event loop."""

import contextlib
import math

from llmclient.core.runtime import Expired, Runtime


class Waiter:
    """A task that another task or thread can wake. A wake-up before the wait is not lost."""

    woken = False  # It has been woken and has not yet run.
    batch = 1  # How many were woken with it.

    def __init__(self, runtime: Runtime, deadline: float) -> None:
        import anyio

        self._runtime = runtime
        self._deadline = deadline
        self._new_event = anyio.Event
        self._event = anyio.Event()

    def wake(self, batch: int = 1) -> None:
        self.woken, self.batch = True, batch
        with contextlib.suppress(RuntimeError):  # Its loop has ended.
            self._runtime.call_soon(lambda: self._event.set())

    async def wait(self, at_most: float | None = None) -> None:
        """Return when woken or after `at_most` seconds. Raises `Expired` at the deadline."""
        until = math.inf if at_most is None else self._runtime.now() + at_most
        watchdog = self._runtime.watchdog()
        watchdog.deadline = min(until, self._deadline)
        try:
            with watchdog:
                await self._event.wait()
            self._event, self.woken = self._new_event(), False
        except Expired:
            if self._deadline <= until:
                raise
