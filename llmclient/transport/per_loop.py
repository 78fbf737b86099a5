"""One resource for each event loop, closed with that loop."""

import os
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic, Protocol, TypeVar

from llmclient import runtime
from llmclient.errors import ConfigurationError


class Closeable(Protocol):
    async def aclose(self) -> None: ...


T = TypeVar("T", bound=Closeable)


class PerLoop(Generic[T]):
    """Each resource lives in a suspended async generator, since a loop closes those as it shuts down."""

    def __init__(self, make: Callable[[runtime.Runtime], T]) -> None:
        self._make = make
        self._open: dict[Any, tuple[T, AsyncGenerator[None], int]] = {}
        # This also keeps the resources out of any garbage cycle, where they would be finalised unclosed.
        weakref.finalize(self, self._open.clear).atexit = False

    def peek(self, running: runtime.Runtime) -> T | None:
        """This loop's resource, if this process has made it."""
        entry = self._open.get(running.loop)
        return entry[0] if entry is not None and entry[2] == os.getpid() else None

    async def open(self, running: runtime.Runtime) -> T:
        """Return this loop's resource, made if need be. This never suspends, so only one is made.

        Raises `ConfigurationError` for a loop that was inherited through a fork.
        """
        if (made := self.peek(running)) is not None:
            return made
        if running.loop in self._open:
            # The loop polls the parent's sockets, so each process could read the other's answers.
            raise ConfigurationError(
                "this event loop was used before the process forked, and cannot be shared with the parent: "
                "make a new loop in the child, or use SyncLlmClient"
            )
        for loop in list(self._open):
            if getattr(loop, "is_closed", bool)():  # It was closed without being shut down.
                self._open.pop(loop, None)
        resource = self._make(running)
        keeper = _keep(resource, self._open, running.loop)
        self._open[running.loop] = (resource, keeper, os.getpid())
        await anext(keeper)
        return resource

    async def aclose(self) -> None:
        """Close this loop's resource now. Another loop may be using its own, so that ends with its loop."""
        running = runtime.current()
        if self.peek(running) is not None:
            await self._open.pop(running.loop)[1].aclose()


async def _keep(resource: Closeable, opened: dict[Any, Any], loop: object) -> AsyncGenerator[None]:
    pid = os.getpid()
    try:
        yield
    finally:
        if opened.get(loop, (None,))[0] is resource:
            del opened[loop]
        if os.getpid() == pid:  # A forked child leaves its parent's connections alone.
            await resource.aclose()
