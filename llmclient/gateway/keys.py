"""Tenants' keys, kept as hashes in a SQLite file. Each request reads it, so a change applies at once."""

import functools
import hashlib
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Collection
from typing import TypeVar

import msgspec

from llmclient.core.policies import Budget, Limits
from llmclient.database import Busy, Database, Layout, checked_path
from llmclient.errors import ConfigurationError
from llmclient.tenants.ids import check_id

T = TypeVar("T")

_LAYOUT = Layout(
    "key file",
    b"LLMK",
    1,
    ["CREATE TABLE keys (hash BLOB PRIMARY KEY, id TEXT NOT NULL UNIQUE, record TEXT NOT NULL)"],
    "restore it from a copy, or remove it and add the keys again",
)


class _Budget(msgspec.Struct, frozen=True, omit_defaults=True):
    usd: str | None = None
    tokens: int | None = None
    per: str = "day"


class KeyRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that is kept of a key. `id` names it, and is no secret."""

    id: str
    tenant: str
    created: int
    routes: tuple[str, ...] | None = None  # None allows them all.
    limits: Limits | None = None
    stored_budget: _Budget | None = msgspec.field(default=None, name="budget")

    @property
    def budget(self) -> Budget | None:
        stored = self.stored_budget
        return None if stored is None else Budget(**msgspec.structs.asdict(stored))


_read_record = functools.lru_cache(maxsize=4096)(msgspec.json.Decoder(KeyRecord).decode)


def digest(key: str) -> bytes:
    """A key has 256 random bits, so a slow hash or a salt would add nothing."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class KeyFile:
    """The keys of one gateway. Its methods raise `ConfigurationError` if the file cannot be used.

    `timeout` is how long they wait for another process. After that `find` raises `Busy`.
    """

    def __init__(self, path: str | os.PathLike[str], timeout: float = 10) -> None:
        self._database = Database(checked_path(path, "A key file"), _LAYOUT, timeout)

    def add(
        self,
        tenant: str,
        routes: Collection[str] | None = None,
        limits: Limits | None = None,
        budget: Budget | None = None,
    ) -> tuple[str, KeyRecord]:
        """Return a new key, which cannot be shown again, and its record."""
        check_id(tenant)
        id = secrets.token_hex(6)
        key = f"llm-{id}-{secrets.token_urlsafe(32)}"
        stored = None
        if budget is not None:
            stored = _Budget(None if budget.usd is None else str(budget.usd), budget.tokens, budget.per)
        record = KeyRecord(
            id, tenant, int(time.time()), None if routes is None else (*routes,), limits, stored
        )
        row = digest(key), id, msgspec.json.encode(record).decode()
        self._patiently(self._database.write, lambda db: db.execute("INSERT INTO keys VALUES (?, ?, ?)", row))
        return key, record

    def records(self) -> list[KeyRecord]:
        """Every key's record, oldest first."""

        def read(db: sqlite3.Connection) -> list[KeyRecord]:
            return [_read_record(text) for (text,) in db.execute("SELECT record FROM keys")]

        return sorted(self._patiently(self._database.read, read), key=lambda r: (r.created, r.tenant, r.id))

    def revoke(self, id: str) -> bool:
        """Remove a key, and say whether there was one with this id."""
        query = "DELETE FROM keys WHERE id = ?"
        return self._patiently(self._database.write, lambda db: db.execute(query, (id,)).rowcount > 0)

    def find(self, key: str) -> KeyRecord | None:
        """The record of a key, or None if it is unknown."""

        def read(db: sqlite3.Connection) -> KeyRecord | None:
            rows = db.execute("SELECT record FROM keys WHERE hash = ?", (digest(key),)).fetchall()
            return _read_record(rows[0][0]) if rows else None

        return self._database.read(read)

    def close(self) -> None:
        self._database.close()

    def _patiently(
        self, run: Callable[[Callable[[sqlite3.Connection], T]], T], work: Callable[[sqlite3.Connection], T]
    ) -> T:
        try:
            return run(work)
        except Busy:
            raise ConfigurationError(f"{self._database.path} is locked by another process") from None
