"""Keeping a credential fresh, when the library that fetches it blocks."""

import copy
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from llmclient import runtime
from llmclient.errors import ConfigurationError, LlmError

T = TypeVar("T")

_EARLY = 180.0  # Seconds before expiry. By then each cloud's library agrees that a new token is due.
_MARGIN = 20.0  # A token with less left may expire on its way.
_PAUSE = 10.0  # Between renewals, while the old token is still good.
_STUCK = 60.0  # A fetch that has taken this long is no longer joined.


class _Held(NamedTuple):
    value: Any
    renew_at: float
    expires_at: float


class _Fetch(NamedTuple):
    began: float
    outcome: Future[Any]  # The value, or the `LlmError`, which each waiter must copy before raising it.


class Renewed(Generic[T]):
    """A value that any task, on any loop, can ask for. One thread fetches it for all of them.

    `fetch` gives the value and the seconds that it lasts, and raises only `LlmError`.
    """

    def __init__(self, fetch: Callable[[], tuple[T, float]]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._held = _Held(None, 0, 0)
        self._current: _Fetch | None = None

    async def get(self) -> T:
        # The wall clock, since tokens also age while the machine sleeps.
        held, now = self._held, time.time()
        value: T = held.value
        if now < held.renew_at:
            return value
        with self._lock:
            fetch = self._current
            if self._held is not held:  # Another thread has just renewed it.
                value = self._held.value
                return value
            if fetch is None or (not fetch.outcome.done() and now - fetch.began > _STUCK):
                fetch = _Fetch(now, Future())
                # Not the loop's pool, which a closing loop waits for.
                threading.Thread(target=self._run, args=(fetch,), name="llmclient-token", daemon=True).start()
                self._current = fetch
        if now < held.expires_at:
            return value
        outcome: T | LlmError = await runtime.wait_for(fetch.outcome)
        if isinstance(outcome, LlmError):
            with self._lock:
                self._forget(fetch)
            raise copy.copy(outcome)  # Each call writes its own facts on its error.
        return outcome

    def _run(self, fetch: _Fetch) -> None:
        outcome: T | LlmError
        try:
            outcome, seconds = self._fetch()
        except LlmError as error:
            outcome = error
        with self._lock:
            now = time.time()
            if not isinstance(outcome, LlmError):
                usable = seconds - _MARGIN
                renew_in = min(max(seconds - _EARLY, _PAUSE), usable)
                self._held = _Held(outcome, now + renew_in, now + usable)
            elif now < self._held.expires_at:
                self._held = self._held._replace(renew_at=min(now + _PAUSE, self._held.expires_at))
            # Looking for credentials can outlast every caller's timeout. That none exist is kept until
            # someone has been told, or the backup would serve for ever.
            if not isinstance(outcome, ConfigurationError) or now < self._held.expires_at:
                self._forget(fetch)
        fetch.outcome.set_result(outcome)

    def _forget(self, fetch: _Fetch) -> None:
        if self._current is fetch:
            self._current = None
