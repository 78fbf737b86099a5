"""One resource for each event loop, closed with that loop."""

import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic, Protocol, TypeVar

from llmclient.core import runtime


class Closeable(Protocol):
    async def aclose(self) -> None: ...


T = TypeVar("T", bound=Closeable)


class PerLoop(Generic[T]):
    """Each resource lives in a suspended async generator, since a loop closes those as it shuts down."""

    def __init__(self, make: Callable[[runtime.Runtime], T]) -> None:
        self._make = make
        self._open: dict[Any, tuple[T, AsyncGenerator[None]]] = {}
        # This also keeps the resources out of any garbage cycle, where they would be finalised unclosed.
        weakref.finalize(self, self._open.clear).atexit = False

    def peek(self, running: runtime.Runtime) -> T | None:
        entry = self._open.get(running.loop)
        return None if entry is None else entry[0]

    async def open(self, running: runtime.Runtime) -> T:
        """Make this loop's resource."""
        return await running.hand_over(self._open_on_loop())

    async def aclose(self) -> None:
        """Close this loop's resource now. Another loop may be using its own, so that ends with its loop."""
        entry = self._open.pop(runtime.current().loop, None)
        if entry is not None:
            await entry[1].aclose()

    async def _open_on_loop(self) -> T:
        """This never suspends, so two tasks cannot both make one."""
        running = runtime.current()
        if (made := self.peek(running)) is not None:  # For another thread that this loop serves.
            return made
        for loop in list(self._open):
            if getattr(loop, "is_closed", bool)():  # It was closed without being shut down.
                self._open.pop(loop, None)
        resource = self._make(running)
        keeper = _keep(resource, self._open, running.loop)
        self._open[running.loop] = (resource, keeper)
        await anext(keeper)
        return resource


async def _keep(resource: Closeable, opened: dict[Any, Any], loop: object) -> AsyncGenerator[None]:
    try:
        yield
    finally:
        if opened.get(loop, (None,))[0] is resource:
            del opened[loop]
        await resource.aclose()
