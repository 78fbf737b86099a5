"""`ResponseCache`: bytes by key, in a SQLite file or in Redis. Whatever goes wrong here is a miss."""

import logging
import math
import os
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from llmclient import runtime
from llmclient.core.pickling import as_arguments
from llmclient.core.policies import is_count, is_seconds
from llmclient.errors import ConfigurationError

T = TypeVar("T")

log = logging.getLogger("llmclient")

_KEYS_AT_ONCE = 500
_PAUSE_SECONDS = 5.0  # After a failure, so that a store that hangs does not slow every call.
_LONGEST_WAIT = 5.0  # For a store that keeps to no timeout of its own, such as a file on a stalled disk.
_LONGEST_TTL = 100 * 365 * 86_400


class Store(Protocol):
    """Its methods block, and may raise anything."""

    place: str  # For the log. It holds no password.
    threads: int  # How many may use it at once.

    def get(self, keys: Sequence[str]) -> Mapping[str, bytes]:
        """The entries that are there, and have not expired."""

    def put(self, entries: Mapping[str, bytes], ttl: float, max_bytes: int) -> None:
        """Store some entries, and drop the oldest until the rest fit."""


class ResponseCache:
    """Keeps answers and embeddings, for any number of clients and processes. Making one does no I/O.

    Args:
        location: The path of a SQLite file, or a `redis://`, `rediss://` or `unix://` URL.
        ttl: Seconds for which an entry is used. None means until it is pushed out.
        max_bytes: The most that the entries take together. The oldest go first.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        ttl: float | None = 7 * 86_400,
        max_bytes: int = 256 * 2**20,
    ) -> None:
        if ttl is not None and not is_seconds(ttl):
            raise ConfigurationError(f"ResponseCache's ttl must be a positive number of seconds, not {ttl!r}")
        if not is_count(max_bytes):
            raise ConfigurationError(f"ResponseCache's max_bytes must be a whole number, not {max_bytes!r}")
        self._store = _open(location)
        self._location = location if "://" in str(location) else self._store.place
        self._ttl, self._max_bytes = min(ttl or math.inf, _LONGEST_TTL), max_bytes
        self._threads: dict[int, ThreadPoolExecutor] = {}  # By process, since a fork copies no thread.
        self._paused_until = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return as_arguments(self, self._location, ttl=self._ttl, max_bytes=self._max_bytes)

    def __repr__(self) -> str:
        return f"ResponseCache({self._store.place!r})"

    async def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            stored = await self._use(self._store.get, keys[start : start + _KEYS_AT_ONCE])
            for key, entry in (stored or {}).items():
                if (value := _unseal(key, entry, time.time() - self._ttl)) is not None:
                    found[key] = value
        return found

    async def put(self, values: Mapping[str, bytes]) -> None:
        sealed = {key: _seal(key, value) for key, value in values.items()}
        entries = {key: entry for key, entry in sealed.items() if len(key) + len(entry) <= self._max_bytes}
        if entries:
            await self._use(self._store.put, entries, self._ttl, self._max_bytes)

    async def _use(self, method: Callable[..., T], *arguments: object) -> T | None:
        """Call the store in a thread, so that the loop never waits for a disk, a lock or a server."""
        if time.monotonic() < self._paused_until:
            return None
        try:
            threads = self._threads.get(os.getpid()) or self._threads.setdefault(
                os.getpid(), ThreadPoolExecutor(self._store.threads, "llmclient-cache")
            )
            work = runtime.wait_for(threads.submit(self._unless_paused, method, *arguments))
            return await runtime.within(runtime.current().now() + _LONGEST_WAIT, work)
        except Exception as error:
            self._pause(error)
            return None

    def _unless_paused(self, method: Callable[..., T], *arguments: object) -> T | None:
        """The calls that queued behind one that failed need not each wait to fail too."""
        try:
            return None if time.monotonic() < self._paused_until else method(*arguments)
        except Exception as error:
            self._pause(error)
            return None

    def _pause(self, error: Exception) -> None:
        if time.monotonic() >= self._paused_until:
            why = "it does not answer" if isinstance(error, runtime.Expired) else error
            log.warning("the response cache at %s is not in use: %s", self._store.place, why)
        self._paused_until = time.monotonic() + _PAUSE_SECONDS


def _open(location: object) -> Store:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise ConfigurationError("ResponseCache needs the path of a file, or a Redis URL")
    if isinstance(location, str) and "://" in location:
        from llmclient.cache.redis import RedisStore

        return RedisStore(location)
    from llmclient.cache.sqlite import SqliteStore

    return SqliteStore(location)


# An entry is a checksum of 4 bytes, the time of writing in 8, and the value.


def _seal(key: str, value: bytes) -> bytes:
    rest = int(time.time() * 1000).to_bytes(8) + value
    return _checksum(key, rest) + rest


def _unseal(key: str, entry: object, oldest: float) -> bytes | None:
    """None if the entry is damaged, belongs to another key, or is older than this client allows."""
    if not isinstance(entry, bytes) or entry[:4] != _checksum(key, entry[4:]):
        return None
    return entry[12:] if int.from_bytes(entry[4:12]) >= oldest * 1000 else None


def _checksum(key: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode())).to_bytes(4)
