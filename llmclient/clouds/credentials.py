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

_RENEW_BEFORE = 180.0  # Seconds before expiry. By then, each cloud's library also considers a new token due.
_EXPIRY_MARGIN = 20.0  # A token with fewer seconds left could expire before the request arrives.
_RETRY_INTERVAL = 10.0  # Seconds between renewals, while the old token is still valid.
_FETCH_STUCK_AFTER = 60.0  # After this many seconds, new callers stop waiting for a fetch and start another.

_REASON = re.compile(r"AADSTS\d+|\b(invalid_(grant|client|scope)|AccessDenied|ExpiredToken)\b")


class _Cached(NamedTuple):
    value: Any
    renew_at: float
    expires_at: float


class _Fetch(NamedTuple):
    began: float
    outcome: Future[Any]  # The value, or the `LlmError`, which each waiter must copy before raising it.


class CredentialCache(Generic[T]):
    """A credential that any task on any event loop can ask for. One thread fetches it for all of them.

    `fetch` returns the credential and its lifetime in seconds, and raises only `LlmError`.
    """

    def __init__(self, fetch: Callable[[], tuple[T, float]]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._cached = _Cached(None, 0, 0)
        self._current: _Fetch | None = None

    async def get(self) -> T:
        """Return the credential, and renew it in the background if due. Wait only if it has expired."""
        # This uses the wall clock, because tokens also age while the machine sleeps.
        cached, now = self._cached, time.time()
        value: T = cached.value
        if now < cached.renew_at:
            return value
        with self._lock:
            fetch = self._current
            if self._cached is not cached:  # Another thread has just renewed it.
                value = self._cached.value
                return value
            if fetch is None or (not fetch.outcome.done() and now - fetch.began > _FETCH_STUCK_AFTER):
                fetch = _Fetch(now, Future())
                # The loop's thread pool is avoided, because a closing loop waits for it.
                threading.Thread(target=self._run, args=(fetch,), name="llmclient-token", daemon=True).start()
                self._current = fetch
        if now < cached.expires_at:
            return value
        outcome: T | LlmError = await runtime.wait_for(fetch.outcome)
        if isinstance(outcome, LlmError):
            with self._lock:
                self._forget(fetch)
            raise copy.copy(outcome)  # The error is copied because each call adds its own attempts to it.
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
                usable = seconds - _EXPIRY_MARGIN
                renew_in = min(max(seconds - _RENEW_BEFORE, _RETRY_INTERVAL), usable)
                self._cached = _Cached(outcome, now + renew_in, now + usable)
            elif now < self._cached.expires_at:
                self._cached = self._cached._replace(
                    renew_at=min(now + _RETRY_INTERVAL, self._cached.expires_at)
                )
            # A search for credentials can outlast every caller's timeout. So the finding that there are none
            # is kept until a caller has seen it. Otherwise a fallback provider would hide it for ever.
            if not isinstance(outcome, ConfigurationError) or now < self._cached.expires_at:
                self._forget(fetch)
        fetch.outcome.set_result(outcome)

    def _forget(self, fetch: _Fetch) -> None:
        if self._current is fetch:
            self._current = None


class Identity:
    """Fetches one cloud's credentials with that cloud's library. Its methods run in a thread."""

    extra: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    variables: ClassVar[tuple[str, ...]]  # Prefixes of the environment variables that its library reads.

    def __init__(self, given: Any, *details: str | None) -> None:
        """`given` is the user's own credentials object, or None for the library's default chain."""
        self.given = given
        self.details = details

    def fetch(self) -> tuple[Any, float]:
        """Return the credential, and its lifetime in seconds."""
        raise NotImplementedError

    def translate_error(self, error: Exception) -> LlmError:
        """The `LlmError` that stands for an exception from `fetch`."""
        raise NotImplementedError

    def fetch_or_raise(self) -> tuple[Any, float]:
        try:
            with needs_extra(self.extra, "Signing in"):
                return self.fetch()
        except LlmError:
            raise
        except Exception as error:
            failure = self.translate_error(error)
        # This is raised outside the handler, so that no exception with a secret is chained to it.
        raise failure


def renewal_error(error: Exception, is_transient: bool) -> LlmError:
    """The error for a failed fetch. `is_transient` says that the service was down, and did not refuse."""
    kind = UnavailableError if is_transient else AuthenticationError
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

    _cache: CredentialCache[Any] | None = None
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
        if self._cache is None:
            self._cache = _shared(self._identity)
        return await self._cache.get()

    async def authorize(self, request: HttpRequest) -> None:
        request.headers.update(await self.credential())


# Credentials are cached for the process and not for one adapter. A chain that is given for one call makes new
# adapters, and those must not sign in again.
_in_use: WeakValueDictionary[object, CredentialCache[Any]] = WeakValueDictionary()


def _shared(identity: Identity) -> CredentialCache[Any]:
    """The cache for this identity under the current environment variables."""
    prefixes = (*identity.variables, "HOME")
    settings = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    key = type(identity), id(identity.given), identity.details, codec.digest(settings)
    return _keep(_in_use.setdefault(key, CredentialCache(identity.fetch_or_raise)))


@functools.lru_cache(maxsize=16)
def _keep(cache: CredentialCache[Any]) -> CredentialCache[Any]:
    """Hold a strong reference to the most recent caches, so that they outlive their adapters."""
    return cache
