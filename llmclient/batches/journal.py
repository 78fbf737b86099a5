"""The journal: each prompt of a bulk job, where it is, and the parts that are at vendors.

A prompt's `place` is the number of the part that holds it, or one of the constants here. Every change is one
transaction, so a process may be killed between any two. The file holds prompts and answers, and never a key.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from llmclient.batches.items import Amendments
from llmclient.batches.protocol import Failure, Reply
from llmclient.database import Busy, Database, Layout, TemporaryDatabase
from llmclient.errors import ConfigurationError
from llmclient.state.interface import Charge

T = TypeVar("T")

LAYOUT = Layout(
    "journal",
    b"LLMJ",
    1,
    (
        "CREATE TABLE job (only INTEGER PRIMARY KEY, record BLOB)",
        "CREATE TABLE parts (number INTEGER PRIMARY KEY AUTOINCREMENT, record BLOB)",
        # `tokens` and `nanos` are the most that `request` can use of a budget.
        "CREATE TABLE prompts (position INTEGER PRIMARY KEY, place INT, digest TEXT, tokens INT, "
        "nanos INT, reply BLOB, result BLOB, record BLOB, request BLOB)",
        "CREATE INDEX by_place ON prompts (place)",
    ),
    "restore a backup, or move it away to start the job afresh",
    checkpoint_pages=4000,
    is_exclusive=True,  # Two runs of one job would send every prompt twice.
)
READY, ANSWERED, FAILED = 0, -1, -2
END = 2**62  # Past every position.
STEP = 500  # Prompts in one query, so that neither memory nor the event loop has to hold many.


class Header(msgspec.Struct):
    """What makes it this job."""

    name: str
    asked: dict[str, str]  # Digests of the tenant and the options.
    chain: dict[str, dict[str, str]]  # In order, with digests of each provider's own settings.
    max_tokens: int | None
    began: float | None  # In Unix seconds. It is None once a run has finished.


class Progress(msgspec.Struct, omit_defaults=True):
    """One prompt, and how far down the chain it has come."""

    id: str  # The caller's, as `write_own_id` gives it.
    messages: bytes  # As the caller gave them.
    tenant: dict[str, str] = {}  # Digests of the one that the hooks left it with, when it was asked.
    route: list[str] | None = None  # The providers that are still to be asked.
    retried: list[str] = []  # A provider is here once for each retry that it has had.
    goes_live: bool = False  # Its turn paused in a batch, and only a live call can see it through.
    attempts: bytes | None = None
    amendments: Amendments | None = None
    hooked: tuple[str, int, bytes | None] | None = (
        None  # The run, and the options and messages after `before`.
    )


class Row(msgspec.Struct):
    position: int
    digest: str
    progress: Progress
    place: int = READY
    reply: Reply | None = None  # From the first provider of the route, and still to be read.
    result: bytes | None = None


class Part(msgspec.Struct, kw_only=True):
    """The prompts that go to a vendor as one job. `stage` is written before the step that it names."""

    number: int = 0
    name: str = msgspec.field(default_factory=lambda: os.urandom(12).hex())
    member: str
    stage: Literal["filling", "holding", "uploading", "creating", "running", "settling"] = "filling"
    tag: str = ""
    count: int = 0
    held: Charge = Charge()
    period_ends: float | None = None  # That of the budget's period, once the hold has been taken.
    sent_at: float = 0
    file: str | None = None
    vendor_id: str | None = None
    charge: Charge = Charge()
    failure: Failure | None = None  # For the prompts that have no reply.


_encode = msgspec.msgpack.encode
_decode_header = msgspec.msgpack.Decoder(Header).decode
_decode_progress = msgspec.msgpack.Decoder(Progress).decode
_decode_reply = msgspec.msgpack.Decoder(Reply).decode
_decode_part = msgspec.msgpack.Decoder(Part).decode
_ROWS = "SELECT position, digest, record, place, reply, result FROM prompts"
_SAVE = "REPLACE INTO prompts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"


class Journal:
    """With no path it is temporary. Its methods raise `ConfigurationError` if the file cannot be used."""

    def __init__(self, path: Path | None) -> None:
        self.is_kept = path is not None
        self._file = TemporaryDatabase(LAYOUT) if path is None else Database(path, LAYOUT)
        self.path = self._file.path

    def close(self) -> None:
        self._file.close()

    def close_and_delete_if_empty(self) -> None:
        is_empty = not self._select("SELECT 1 FROM prompts UNION ALL SELECT 1 FROM parts LIMIT 1")
        self.close()
        if is_empty:
            self.path.unlink(missing_ok=True)

    def sync(self) -> None:
        """Wait for the disk, so that what was written outlasts a power cut too."""
        self._select("PRAGMA wal_checkpoint")

    def header(self) -> Header | None:
        return self._read(
            lambda file: next(
                (_decode_header(record) for (record,) in file.execute("SELECT record FROM job").fetchall()),
                None,
            )
        )

    def save_header(self, header: Header) -> None:
        self._change("REPLACE INTO job VALUES (1, ?)", _encode(header))

    def row(self, position: int) -> Row | None:
        return next(iter(self._rows("position = ?", position)), None)

    def end(self) -> int:
        """The position after the last prompt."""
        return int(self._select("SELECT coalesce(max(position) + 1, 0) FROM prompts")[0][0])

    def rows_at(self, place: int, after: int = -1, before: int = END, most: int = STEP) -> list[Row]:
        where = "place = ? AND position > ? AND position < ? ORDER BY position LIMIT ?"
        return self._rows(where, place, after, before, most)

    def all_at(self, place: int) -> Iterator[Row]:
        after = -1
        while rows := self.rows_at(place, after):
            after = rows[-1].position
            yield from rows

    def first_paid_for(self, start: int) -> int | None:
        """The first position from `start` on that is answered or is with a vendor."""
        is_paid_for = "place > 0 OR place = ? OR (place = ? AND reply NOT NULL)"
        query = f"SELECT position FROM prompts WHERE position >= ? AND ({is_paid_for}) LIMIT 1"
        return next((int(position) for (position,) in self._select(query, start, ANSWERED, READY)), None)

    def save(self, row: Row, request: bytes | None = None, most: Charge | None = None) -> None:
        reply = row.reply and _encode(row.reply)
        record = _encode(row.progress)
        self._change(
            _SAVE,
            row.position,
            row.place,
            row.digest,
            *(most or Charge()),
            reply,
            row.result,
            record,
            request,
        )

    def forget(self, position: int) -> None:
        self._change("DELETE FROM prompts WHERE position = ?", position)

    def forget_unless_at_vendor(self, start: int, before: int = END) -> int | None:
        """Forget a range of prompts. Return the first that is kept, being with a vendor or just back."""
        within = "FROM prompts WHERE position >= ? AND position < ?"
        # The plus signs keep SQLite to the range, and off the index of places.
        is_done_with = "+place < 0 OR (+place = 0 AND reply IS NULL)"
        self._change(f"DELETE {within} AND ({is_done_with})", start, before)
        kept = self._select(f"SELECT position {within} LIMIT 1", start, before)
        return int(kept[0][0]) if kept else None

    def forget_failures(self) -> None:
        self._change("UPDATE prompts SET result = NULL WHERE place = ?", FAILED)

    def parts(self) -> list[Part]:
        def read(file: sqlite3.Connection) -> list[Part]:
            rows = file.execute("SELECT number, record FROM parts").fetchall()
            return [msgspec.structs.replace(_decode_part(record), number=number) for number, record in rows]

        return self._read(read)

    def save_part(self, part: Part) -> Part:
        part.number = (
            self._change("REPLACE INTO parts VALUES (?, ?)", part.number or None, _encode(part)) or 0
        )
        return part

    def forget_part(self, part: Part) -> None:
        self._change("DELETE FROM parts WHERE number = ?", part.number)

    def requests(self, part: Part) -> Iterator[tuple[int, bytes, str]]:
        """Each request's position, body and the caller's id, in order."""
        for position, request, record in self._scan("request, record", part):
            yield position, request, _decode_progress(record).id

    def needs(self, part: Part) -> Iterator[tuple[int, Charge]]:
        """Each request's position, and the most that it can use of a budget, in order."""
        return ((position, Charge(*most)) for position, *most in self._scan("tokens, nanos", part))

    def add_replies(self, part: Part, replies: Iterable[tuple[int, Reply]]) -> None:
        update = "UPDATE prompts SET reply = ? WHERE position = ? AND place = ?"
        values = [(_encode(reply), position, part.number) for position, reply in replies]
        self._write(lambda file: file.executemany(update, values))

    def move(self, part: Part, to: Part, start: int) -> None:
        """Give another part this one's prompts, from a position on."""
        self._change(
            "UPDATE prompts SET place = ? WHERE place = ? AND position >= ?", to.number, part.number, start
        )

    def hand_back(self, part: Part) -> bool:
        """Make some of a part's prompts ready, with its failure if they have no reply. Say if it had any."""
        update = (
            "UPDATE prompts SET place = ?, request = NULL, reply = coalesce(reply, ?) "
            "WHERE position IN (SELECT position FROM prompts WHERE place = ? LIMIT ?)"
        )
        values = (READY, part.failure and _encode(Reply(failure=part.failure)), part.number, STEP)
        return self._write(lambda file: file.execute(update, values).rowcount) > 0

    def _scan(self, columns: str, part: Part) -> Iterator[Any]:
        where = "place = ? AND position > ? ORDER BY position LIMIT ?"
        query = f"SELECT position, {columns} FROM prompts WHERE {where}"
        after = -1
        while rows := self._select(query, part.number, after, STEP):
            after = rows[-1][0]
            yield from rows

    def _rows(self, where: str, *values: object) -> list[Row]:
        def read(file: sqlite3.Connection) -> list[Row]:
            return [
                Row(position, digest, _decode_progress(record), place, reply and _decode_reply(reply), result)
                for position, digest, record, place, reply, result in file.execute(
                    f"{_ROWS} WHERE {where}", values
                ).fetchall()
            ]

        return self._read(read)

    def _select(self, query: str, *values: object) -> list[Any]:
        return self._read(lambda file: file.execute(query, values).fetchall())

    def _change(self, statement: str, *values: object) -> int | None:
        # One statement is a transaction by itself, and no other process can have changed the format.
        return self._read(lambda file: file.execute(statement, values).lastrowid)

    def _read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return self._file.read(work)
        except Busy:
            raise self._in_use() from None

    def _write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return self._file.write(work)
        except Busy:
            raise self._in_use() from None

    def _in_use(self) -> ConfigurationError:
        return ConfigurationError(f"another job is using the journal {self.path}")
