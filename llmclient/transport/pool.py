"""One loop's connections, by origin: a cap on those in use, and a stack of idle ones."""

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from llmclient.core import runtime
from llmclient.core.errors import ClientClosedError
from llmclient.core.http import HttpRequest
from llmclient.core.waiter import Waiter
from llmclient.transport.environment import IDLE_SECONDS

T = TypeVar("T")


class Origin(Generic[T]):
    __slots__ = ("idle", "line", "users")

    def __init__(self) -> None:
        self.users = 0  # Those that hold a slot.
        self.line: OrderedDict[Waiter, None] = OrderedDict()  # Empty unless every slot is held.
        self.idle: deque[tuple[T, float]] = deque()  # The newest is last.


class ConnectionPool(Generic[T]):
    """Safe from many threads. `discard` closes a connection without waiting."""

    def __init__(self, size: int, discard: Callable[[T], None], now: Callable[[], float]) -> None:
        self._size = size
        self._discard = discard
        self._now = now
        self._lock = threading.RLock()
        self._origins: dict[Hashable, Origin[T]] = {}
        self._swept = now()
        self.closed = False

    def enter(self, key: Hashable) -> Origin[T] | None:
        """Take a slot, which `leave` gives back. If none is free, `wait` for one."""
        with self._lock:
            if self.closed:
                raise ClientClosedError
            origin = self._origins.get(key)
            if origin is None:
                origin = self._origins[key] = Origin()
            if origin.users >= self._size:
                return None
            origin.users += 1
            return origin

    async def wait(self, key: Hashable, request: HttpRequest) -> Origin[T]:
        request.queued = True
        waiter = Waiter(runtime.current(), math.inf)
        with self._lock:
            if (origin := self.enter(key)) is not None:
                return origin
            origin = self._origins[key]
            origin.line[waiter] = None
        try:
            await waiter.wait()
            if self.closed:
                raise ClientClosedError
        except BaseException:
            with self._lock:
                if waiter in origin.line:
                    del origin.line[waiter]
                else:
                    self.leave(origin)
            raise
        return origin

    def take_idle(self, origin: Origin[T]) -> T | None:
        with self._lock:
            while origin.idle:
                connection, since = origin.idle.pop()
                if self._now() - since <= IDLE_SECONDS:
                    return connection
                self._discard(connection)
        return None

    def leave(self, origin: Origin[T], connection: T | None = None, reusable: bool = False) -> None:
        now = self._now()
        with self._lock:
            if connection is not None:
                if reusable and not self.closed:
                    origin.idle.append((connection, now))
                else:
                    self._discard(connection)
            if origin.line:
                origin.line.popitem(last=False)[0].wake()  # The slot is now that one's.
            else:
                origin.users -= 1
            if now - self._swept > IDLE_SECONDS:
                self._swept = now
                self._drop_idle(now - IDLE_SECONDS)

    def close(self) -> list[T]:
        """Keep nothing more, turn away those who wait, and hand over the idle connections."""
        with self._lock:
            self.closed = True
            idle = [connection for origin in self._origins.values() for connection, _ in origin.idle]
            for origin in self._origins.values():
                origin.idle.clear()
                for waiter in origin.line:
                    waiter.wake()
            return idle

    def _drop_idle(self, before: float) -> None:
        for origin in self._origins.values():
            while origin.idle and origin.idle[0][1] < before:
                self._discard(origin.idle.popleft()[0])
        # Tenants bring origins of their own, which must not pile up.
        self._origins = {key: origin for key, origin in self._origins.items() if origin.users or origin.idle}
