"""A SQLite file of ours: creating it, refusing one that is not ours, and keeping it safe across a fork."""

import contextlib
import os
import sqlite3
import stat
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from llmclient.errors import ConfigurationError

T = TypeVar("T")
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError)
_FAILURES = (sqlite3.Error, OSError, *_UNDECODABLE)

_listing = threading.RLock()
_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_held_for_fork: list["Database"] = []


class Layout(NamedTuple):
    """One kind of file."""

    name: str  # As in f"is not a {self._layout.name} of llmclient".
    mark: bytes  # Four bytes that tell it from every other kind.
    version: int
    schema: Sequence[str]
    if_damaged: str  # What the user should do then.
    page_size: int = 4096
    checkpoint_pages: int = 1000  # The size of the write-ahead log at which a commit moves it into the file.
    is_verified: bool = True  # The whole file is read once, to find damage before anything relies on it.
    is_exclusive: bool = False  # While one connection is open, every other gets `Busy`.


class Busy(Exception):
    """Another connection has the file's lock."""


class Database:
    """One connection, opened when it is needed. Its methods raise `Busy` or `ConfigurationError`.

    `timeout` is how long they wait for another process's lock. Give none if an event loop calls them.
    """

    def __init__(self, path: Path, layout: Layout, timeout: float = 0) -> None:
        self.path = path
        self.writes = 0  # Since the last checkpoint.
        self.lock = threading.RLock()  # Every use of the connection holds it.
        self._checkpoint_lock = threading.Lock()
        self._layout, self._timeout = layout, timeout
        self._connection: sqlite3.Connection | None = None
        self._is_checked = not layout.is_verified
        with _listing:
            _databases.add(self)

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run one query. Readers and writers do not wait for each other."""
        with self.lock:
            try:
                return work(self._connection or self._open())
            except _FAILURES as error:
                raise self._explain(error) from None

    def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run a function as one transaction."""
        with self.lock:
            try:
                connection = self._connection or self._open()
                if connection.in_transaction:  # The garbage collector has called this in mid-write.
                    raise Busy
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    self._check_version(connection)
                    result = work(connection)
            except _FAILURES as error:
                raise self._explain(error) from None
            self.writes += 1
            return result

    def checkpoint(self) -> None:
        """Move the write-ahead log into the file. This waits for the disk, so no event loop may call it."""
        self.writes = 0
        with (
            self._checkpoint_lock,
            contextlib.suppress(sqlite3.Error),  # The next checkpoint does what this one could not.
            contextlib.closing(self._connect(timeout=0.05)) as connection,
        ):
            # The first does most of the work beside the writers. The second stops them for the rest.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            connection.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def close(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def __del__(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _connect(self, timeout: float) -> sqlite3.Connection:
        # With `mode=rw` SQLite never creates the file, which it would make readable by everyone.
        uri = f"{self.path.as_uri()}?mode=rw"
        return sqlite3.connect(uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)

    def _open(self) -> sqlite3.Connection:
        # Closing any descriptor of a file drops all of this process's locks on it. So an existing file is
        # opened only through SQLite, which knows that.
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise self._refusal("is not a file")
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(contextlib.closing(self._connect(self._timeout)))
            if self._layout.is_exclusive:
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._create_if_empty(connection)
            self._check(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")  # A commit does not wait for the disk.
            connection.execute(f"PRAGMA wal_autocheckpoint = {self._layout.checkpoint_pages}")
            on_failure.pop_all()
        self._connection = connection
        return connection

    def _create_if_empty(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA application_id").fetchall()  # A read undoes a creation that was killed.
        if self.path.stat().st_size:
            return
        connection.execute(f"PRAGMA page_size = {self._layout.page_size}")
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if not self.path.stat().st_size:  # Another process may have been first.
                self.path.chmod(0o600)
                for statement in self._layout.schema:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {int.from_bytes(self._layout.mark)}")
                connection.execute(f"PRAGMA user_version = {self._layout.version}")

    def _check(self, connection: sqlite3.Connection) -> None:
        if connection.execute("PRAGMA application_id").fetchone()[0] != int.from_bytes(self._layout.mark):
            raise self._refusal(f"is not a {self._layout.name} of llmclient: choose another path")
        self._check_version(connection)
        if not self._is_checked:
            stored = {sql for (sql,) in connection.execute("SELECT sql FROM sqlite_master")}
            if not stored >= set(self._layout.schema) or connection.execute(
                "PRAGMA quick_check"
            ).fetchall() != [("ok",)]:
                raise self._damaged()
            self._is_checked = True

    def _check_version(self, connection: sqlite3.Connection) -> None:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > self._layout.version:
            raise self._refusal(
                f"is in format {version}, which is newer than this release reads: upgrade llmclient"
            )

    def _explain(self, error: Exception) -> Exception:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The higher bits only give detail.
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
            return Busy()
        if code == sqlite3.SQLITE_NOTADB:
            return self._refusal(
                f"is not a {self._layout.name} of llmclient, or is damaged: choose another path"
            )
        if code == sqlite3.SQLITE_CORRUPT or isinstance(error, _UNDECODABLE):
            return self._damaged()
        return self._refusal(f"cannot be used: {getattr(error, 'strerror', None) or error}")

    def _damaged(self) -> ConfigurationError:
        return self._refusal(f"is damaged: {self._layout.if_damaged}")

    def _refusal(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"{self.path} {problem}")


class TemporaryDatabase(Database):
    """One with no name on the disk, so that nothing is left of it however the process ends."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(Path(f"the temporary {layout.name}"), layout)
        with _listing:
            _databases.discard(self)  # Closing it for a fork would lose it, and it has no locks to share.

    def _open(self) -> sqlite3.Connection:
        self._connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        for statement in self._layout.schema:
            self._connection.execute(statement)
        return self._connection


def checked_path(path: object, owner: str) -> Path:
    """The file's real place, which stays the same if the working directory changes."""
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or name.strip() in ("", ":memory:") or "://" in name or "\0" in name:
        # The value is not quoted, since a URL may hold a password.
        raise ConfigurationError(f"{owner} needs the path of a file on a local disk")
    return Path(os.path.realpath(os.path.expanduser(name)))


def _before_fork() -> None:
    """Close every connection, since SQLite in the child would believe that it held the parent's locks."""
    _listing.acquire()
    for database in list(_databases):
        database._checkpoint_lock.acquire()
        database.lock.acquire()
        _held_for_fork.append(database)
        database.close()


def _after_fork() -> None:
    while _held_for_fork:
        database = _held_for_fork.pop()
        database.lock.release()
        database._checkpoint_lock.release()
    _listing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
