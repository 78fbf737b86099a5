"""The response cache's store in a SQLite file."""

import contextlib
import sqlite3
import time
from collections.abc import Mapping, Sequence

from llmclient.database import Busy, Database, Layout, checked_path

_LAYOUT = Layout(
    "cache file",
    b"LLMC",
    1,
    (
        # Row ids rise, so the lowest is the oldest entry.
        "CREATE TABLE entries (key TEXT UNIQUE, expires REAL NOT NULL, size INTEGER NOT NULL, value)",
        "CREATE INDEX by_expiry ON entries (expires)",
        "CREATE TABLE total (size INTEGER NOT NULL)",
        "INSERT INTO total VALUES (0)",
        "CREATE TRIGGER added AFTER INSERT ON entries BEGIN UPDATE total SET size = size + NEW.size; END",
        "CREATE TRIGGER gone AFTER DELETE ON entries BEGIN UPDATE total SET size = size - OLD.size; END",
    ),
    "delete it to start afresh",
    is_verified=False,  # Each entry has a checksum.
)
_SECONDS = 2.0
_ROW_BYTES = 120  # What a row takes beside its key and value, with its place in the two indexes.


class SqliteStore:
    threads = 1

    def __init__(self, location: object) -> None:
        path = checked_path(location, "ResponseCache")
        self._database = Database(path / "responses.db" if path.is_dir() else path, _LAYOUT, _SECONDS)
        self.place = str(self._database.path)

    def get(self, keys: Sequence[str]) -> Mapping[str, bytes]:
        query = f"SELECT key, value FROM entries WHERE key IN ({','.join('?' * len(keys))}) AND +expires > ?"
        with contextlib.suppress(Busy):  # Other processes are creating the file, which is no fault in it.
            return dict(
                self._database.read(lambda file: file.execute(query, (*keys, time.time())).fetchall())
            )
        return {}

    def put(self, entries: Mapping[str, bytes], ttl: float, max_bytes: int) -> None:
        def write(file: sqlite3.Connection) -> None:
            now = time.time()
            file.execute("DELETE FROM entries WHERE expires <= ?", (now,))
            for key, value in entries.items():
                file.execute("DELETE FROM entries WHERE key = ?", (key,))
                size = len(key) + len(value) + _ROW_BYTES
                file.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", (key, now + ttl, size, value))
            oldest = "DELETE FROM entries WHERE rowid = (SELECT min(rowid) FROM entries)"
            while file.execute("SELECT size FROM total").fetchone()[0] > max_bytes:
                if not file.execute(oldest).rowcount:
                    break

        deadline = time.monotonic() + _SECONDS
        while True:
            try:
                return self._database.write(write)
            except Busy:  # SQLite does not wait by itself while processes race to set up a new file.
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps it locked") from None
                time.sleep(0.01)
