"""One timer for all the deadlines of an asyncio loop."""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Callable
from typing import Protocol


class Alarm(Protocol):
    deadline: float

    def expire(self, now: float) -> None:
        """Its deadline has passed, and it has been taken out of `waiting`."""


class Timer:
    """It is set again only when it fires or must fire sooner.

    A timer for each read would double the cost of a token, and one for each call adds a twentieth to a call.
    Whoever brings an alarm's deadline before `set_for` must then call `set` or `ask_for`.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, now: Callable[[], float], owner: object) -> None:
        self.loop = loop
        self.waiting: set[Alarm] = set()
        self.set_for = math.inf
        self._now = now
        self._owner = owner  # While the timer is set, the loop keeps this alive.
        self._handle: asyncio.TimerHandle | None = None

    def set(self, when: float) -> None:
        if when >= self.set_for:
            return
        if self._handle is not None:
            self._handle.cancel()
        self.set_for = when
        # In an empty context, so that it keeps no caller's variables alive.
        self._handle = self.loop.call_at(when, self._fire, context=contextvars.Context())

    def ask_for(self, when: float) -> None:
        """As `set`, from another thread."""
        with contextlib.suppress(RuntimeError):  # The loop has ended, and its connections with it.
            self.loop.call_soon_threadsafe(self.set, when)

    def _fire(self) -> None:
        now = max(self._now(), self.set_for)
        # First, so that a thread that moves its deadline is either seen below or sees this.
        self._handle, self.set_for = None, math.inf
        for alarm in [alarm for alarm in self.waiting.copy() if alarm.deadline <= now]:
            self.waiting.discard(alarm)
            alarm.expire(now)
        soonest = min([alarm.deadline for alarm in self.waiting.copy()], default=math.inf)
        # The more there are, the less often they are looked through: 5 ms late for each thousand.
        self.set(max(soonest, now + 5e-6 * len(self.waiting)))
