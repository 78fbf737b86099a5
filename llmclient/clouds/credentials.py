"""Signing in to a cloud: fetching a credential in a thread, caching it, and renewing it in time."""

import copy
import functools
import importlib.util
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from llmclient import codec, runtime
from llmclient.core.http import Authorizer, HttpRequest, is_header_value
from llmclient.errors import AuthenticationError, ConfigurationError, LlmError, UnavailableError
from llmclient.extras import needs_extra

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


_REASON = re.compile(r"AADSTS\d+|\b(invalid_(grant|client|scope)|AccessDenied|ExpiredToken)\b")


class Identity:
    """Fetches one cloud's credentials with that cloud's library. Its methods run in a thread."""

    extra: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    variables: ClassVar[tuple[str, ...]]  # How the names of those that its library reads begin.

    def __init__(self, given: Any, *details: str | None) -> None:
        """`given` is the user's own credentials object, or None for the library's default chain."""
        self.given = given
        self.details = details

    def fetch(self) -> tuple[Any, float]:
        """What authorises a request, and for how many seconds."""
        raise NotImplementedError

    def explain(self, error: Exception) -> LlmError:
        """The error for an exception from `fetch`."""
        raise NotImplementedError

    def fetch_or_explain(self) -> tuple[Any, float]:
        try:
            with needs_extra(self.extra, "Signing in"):
                return self.fetch()
        except LlmError:
            raise
        except Exception as error:
            failure = self.explain(error)
        raise failure  # Out here, so that no exception that holds a secret is attached.


def not_renewed(error: Exception, passing: bool) -> LlmError:
    """`passing`: the token service is away, and did not refuse."""
    kind = UnavailableError if passing else AuthenticationError
    return kind(f"the cloud's credentials gave no token: {summary(error)}", code="key_lookup")


def summary(error: Exception) -> str:
    """An exception's type and well-known code. The rest of its text could hold a secret."""
    reason = _REASON.search(str(error))
    return type(error).__name__ + (f" ({reason[0]})" if reason else "")


def bearer(token: object) -> dict[str, str]:
    if not (isinstance(token, str) and token and is_header_value(token)):
        raise AuthenticationError("the cloud's credentials gave no usable token", code="key_lookup")
    return {"authorization": f"Bearer {token}"}


class CloudAuthorizer(Authorizer):
    """Adds the headers that an identity gives. Making one does no I/O."""

    _renewed: Renewed[Any] | None = None
    _installed = False

    def __init__(self, identity: Identity) -> None:
        self._identity = identity

    def check(self, feature: str) -> None:
        """Raise if the cloud's library is not installed."""
        if not self._installed:
            identity = self._identity
            with needs_extra(identity.extra, feature):
                if not all(map(importlib.util.find_spec, identity.modules)):
                    raise ImportError
            self._installed = True

    async def credential(self) -> Any:
        if self._renewed is None:
            self._renewed = _shared(self._identity)
        return await self._renewed.get()

    async def authorize(self, request: HttpRequest) -> None:
        request.headers.update(await self.credential())


# An identity belongs to the process, not to an adapter: a chain that is given for one call makes new
# adapters, and must not sign in again.
_in_use: WeakValueDictionary[object, Renewed[Any]] = WeakValueDictionary()


def _shared(identity: Identity) -> Renewed[Any]:
    prefixes = (*identity.variables, "HOME")
    settings = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    key = type(identity), id(identity.given), identity.details, codec.digest(settings)
    return _keep(_in_use.setdefault(key, Renewed(identity.fetch_or_explain)))


@functools.lru_cache(maxsize=16)
def _keep(renewed: Renewed[Any]) -> Renewed[Any]:
    """Holds the latest few, so that they outlive their adapters."""
    return renewed
