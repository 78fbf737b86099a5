"""The state's file: creating it, refusing one that is not ours, and connecting to it."""

import contextlib
import os
import sqlite3
import stat
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from llmclient.errors import ConfigurationError
from llmclient.state.sqlite.tables import SCHEMA, VERSION, Tables

T = TypeVar("T")
_APPLICATION_ID = int.from_bytes(b"LLMS")
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError)
_FAILURES = (sqlite3.Error, OSError, *_UNDECODABLE)

# Every use of a connection holds this lock. Nothing that holds it waits for another process.
lock = threading.RLock()
_checkpoint_lock = threading.Lock()
_files: "weakref.WeakSet[StateFile]" = weakref.WeakSet()


class Busy(Exception):
    """Another connection has the file's lock."""


class StateFile:
    """One connection, opened when it is needed. Its methods raise `Busy` or `ConfigurationError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writes = 0  # Since the last checkpoint.
        self._connection: sqlite3.Connection | None = None
        self._is_checked = False
        with lock:
            _files.add(self)

    def read(self, work: Callable[[Tables], T]) -> T:
        """Run one query. Readers and writers do not wait for each other."""
        with lock:
            try:
                return work(Tables(self._connection or self._open()))
            except _FAILURES as error:
                raise self._explain(error) from None

    def write(self, work: Callable[[Tables], T]) -> T:
        """Run a function as one transaction."""
        with lock:
            try:
                connection = self._connection or self._open()
                if connection.in_transaction:  # The garbage collector has ended an attempt in mid-write.
                    raise Busy
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    self._check_version(connection)
                    result = work(Tables(connection))
            except _FAILURES as error:
                raise self._explain(error) from None
            self.writes += 1
            return result

    def checkpoint(self) -> None:
        """Move the write-ahead log into the file. This waits for the disk, so no event loop may call it."""
        self.writes = 0
        with (
            _checkpoint_lock,
            contextlib.suppress(sqlite3.Error),  # The next checkpoint does what this one could not.
            contextlib.closing(self._connect(timeout=0.05)) as connection,
        ):
            # The first does most of the work beside the writers. The second stops them for the rest.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            connection.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def close(self) -> None:
        with lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def __del__(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def _connect(self, timeout: float) -> sqlite3.Connection:
        # With `mode=rw` SQLite never creates the file, which it would make readable by everyone.
        uri = f"{self.path.as_uri()}?mode=rw"
        return sqlite3.connect(uri, timeout, isolation_level=None, check_same_thread=False, uri=True)

    def _open(self) -> sqlite3.Connection:
        # Closing any descriptor of a file drops all of this process's locks on it. So an existing file is
        # opened only through SQLite, which knows that.
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise self._refusal("is not a file")
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(contextlib.closing(self._connect(timeout=0)))
            self._create_if_empty(connection)
            self._check(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")  # A commit does not wait for the disk.
            # This is for processes that end before their background thread has made a checkpoint.
            connection.execute("PRAGMA wal_autocheckpoint = 30000")
            on_failure.pop_all()
        self._connection = connection
        return connection

    def _create_if_empty(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA application_id").fetchall()  # A read undoes a creation that was killed.
        if self.path.stat().st_size:
            return
        connection.execute("PRAGMA page_size = 1024")  # Each commit writes whole pages, and rows are small.
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if not self.path.stat().st_size:  # Another process may have been first.
                self.path.chmod(0o600)
                for statement in SCHEMA:
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                connection.execute(f"PRAGMA user_version = {VERSION}")

    def _check(self, connection: sqlite3.Connection) -> None:
        if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise self._refusal("is not a state file of llmclient: choose another path")
        self._check_version(connection)
        if not self._is_checked:
            stored = {sql for (sql,) in connection.execute("SELECT sql FROM sqlite_master")}
            if not stored >= set(SCHEMA) or connection.execute("PRAGMA quick_check").fetchall() != [("ok",)]:
                raise self._damaged()
            self._is_checked = True

    def _check_version(self, connection: sqlite3.Connection) -> None:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise self._refusal(
                f"is in format {version}, and this release reads format {VERSION}: upgrade llmclient"
            )

    def _explain(self, error: Exception) -> Exception:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The higher bits only give detail.
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL):
            return Busy()
        if code == sqlite3.SQLITE_NOTADB:
            return self._refusal("is not a state file of llmclient, or is damaged: choose another path")
        if code == sqlite3.SQLITE_CORRUPT or isinstance(error, _UNDECODABLE):
            return self._damaged()
        return self._refusal(f"cannot be used: {getattr(error, 'strerror', None) or error}")

    def _damaged(self) -> ConfigurationError:
        return self._refusal("is damaged: restore a backup, or move it away to start every budget afresh")

    def _refusal(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"{self.path} {problem}")


def _before_fork() -> None:
    """Close every connection, since SQLite in the child would believe that it held the parent's locks."""
    _checkpoint_lock.acquire()
    lock.acquire()
    for file in _files:
        file.close()


def _after_fork() -> None:
    lock.release()
    _checkpoint_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
