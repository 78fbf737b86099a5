"""Conversations: one that lasts as long as the process, and named ones that are stored."""

import contextlib
import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from llmclient import ChatMessage, InvalidRequestError
from llmclient.cli import terminal
from llmclient.extras import needs_extra
from llmclient.files import atomic_write

_FORMAT = "llmclient.conversation"
_VERSION = 1
_LONGEST_NAME = 200


class _Header(msgspec.Struct):
    format: str
    version: int


class _File(_Header):
    name: str
    system: str | None
    history: msgspec.Raw  # As `dump_messages` writes it, with a version of its own.


class Conversation:
    """The turns so far, and the system prompt that they were given."""

    def __init__(self) -> None:
        self.messages: list[ChatMessage] = []
        self.system: str | None = None

    def hold(self) -> contextlib.AbstractContextManager[None]:
        """Inside this block the turns are current, and no other run can change them."""
        return contextlib.nullcontext()

    def add(self, turn: ChatMessage, answer: ChatMessage, system: str | None) -> None:
        self.messages += [turn, answer]
        self.system = system

    def clear(self) -> None:
        self.messages, self.system = [], None


class StoredConversation(Conversation):
    """A conversation in a file. Its methods raise `InvalidRequestError` or `OSError`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = unicodedata.normalize("NFC", name.strip())
        if not 0 < len(self.name) <= _LONGEST_NAME or re.search(r"[\x00-\x1f\ud800-\udfff]", self.name):
            raise InvalidRequestError(f"a conversation's name is one line of 1 to {_LONGEST_NAME} characters")
        # The digest keeps names apart on any file system. The words only help a person to find the file.
        words = "-".join(re.findall(r"[a-z0-9]+", self.name.lower()))[:40] or "conversation"
        self.path = _folder() / f"{words}-{hashlib.sha256(self.name.encode()).hexdigest()[:16]}.json"

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        from llmclient import load_messages

        with self._locked():
            try:
                stored = _read(self.path)
                self.messages, self.system = load_messages(bytes(stored.history)), stored.system
            except FileNotFoundError:
                super().clear()
            except InvalidRequestError as error:
                raise InvalidRequestError(
                    f"{self.path} was left as it is: {error} "
                    "(to start afresh, use `llmclient conversations --delete NAME`)"
                ) from None
            yield

    def add(self, turn: ChatMessage, answer: ChatMessage, system: str | None) -> None:
        from llmclient import dump_messages

        super().add(turn, answer, system)
        stored = _File(_FORMAT, _VERSION, self.name, system, msgspec.Raw(dump_messages(self.messages)))
        with atomic_write(self.path) as temporary:  # Only its owner can read that file.
            temporary.write_bytes(msgspec.json.encode(stored))

    def clear(self) -> None:
        with self._locked():
            self.path.unlink(missing_ok=True)
        super().clear()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with needs_extra("cli", "--conversation"):
            import filelock

        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path.with_suffix(".lock"), mode=0o600)
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            terminal.notice(f"llmclient: waiting for another run to finish its turn of {self.name!r}")
            held = lock.acquire()
        with held:
            for leftover in self.path.parent.glob(f".{self.path.name}.*.tmp"):  # Of a run that was killed.
                leftover.unlink()
            yield


def open_conversation(name: str | None) -> Conversation:
    return Conversation() if name is None else StoredConversation(name)


class Listed(NamedTuple):
    name: str | None  # None if the file cannot be read.
    changed: datetime
    path: Path


def list_stored() -> list[Listed]:
    """The stored conversations, the latest first."""
    found = []
    for path in _folder().glob("*.json"):
        try:
            name = _read(path).name
        except (InvalidRequestError, OSError):
            name = None
        with contextlib.suppress(FileNotFoundError):
            found.append(Listed(name, datetime.fromtimestamp(os.path.getmtime(path)), path))
    return sorted(found, key=lambda one: one.changed, reverse=True)


def _folder() -> Path:
    with needs_extra("cli", "The command"):
        import platformdirs

    return platformdirs.user_data_path("llmclient", appauthor=False) / "conversations"


def _read(path: Path) -> _File:
    data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    try:
        header = msgspec.json.decode(data, type=_Header)
        if header.format != _FORMAT:
            raise InvalidRequestError("it is not a conversation of llmclient")
        if header.version > _VERSION:
            raise InvalidRequestError(
                f"its format, {header.version}, is newer than this release's: upgrade llmclient"
            )
        return msgspec.json.decode(data, type=_File)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"it is damaged: {error}") from None
