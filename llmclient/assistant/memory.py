"""Notes that an assistant keeps for each tenant.

Each note is a UTF-8 file of its own, written whole and then renamed into place, so processes need no lock.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import anyio.to_thread

from llmclient import codec
from llmclient.assistant.values import ToolContext, ToolError
from llmclient.core.policies import is_count
from llmclient.core.response import Note
from llmclient.core.tools import tool
from llmclient.core.wrappers import tagged
from llmclient.errors import ConfigurationError, InvalidRequestError
from llmclient.files import atomic_write, read_text, subfolder
from llmclient.tenants.ids import folder_name

_FOLDER = "memories"


class Memory(NamedTuple):
    id: str
    text: str


class MemoryDirectory:
    """Keeps notes in `<root>/<tenant id>/memories/`. A call with no tenant has no memory.

    The prompt shows every note, or the newest that fit in `max_chars`. The model adds and removes notes with
    the `memory` tool, up to `max_notes` of `max_note_chars` each.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        max_chars: int | None = None,
        max_notes: int = 200,
        max_note_chars: int = 500,
    ) -> None:
        if not all(map(is_count, (1 if max_chars is None else max_chars, max_notes, max_note_chars))):
            raise ConfigurationError("the caps of a MemoryDirectory must be whole numbers, 1 or more")
        self._root = Path(root).absolute()
        self._max_chars = max_chars
        self._max_notes = max_notes
        self._max_note_chars = max_note_chars
        self.tool = tool(self._change, name="memory")

    async def notes(self, tenant_id: str) -> list[Memory]:
        """Return a tenant's notes, oldest first.

        Raises `UnknownTenantError` for a malformed tenant id, and `ConfigurationError` for a file that
        cannot be read.
        """
        return await anyio.to_thread.run_sync(
            lambda: [*self._newest_first(tenant_id)][::-1], abandon_on_cancel=True
        )

    async def add(self, tenant_id: str, text: str) -> str:
        """Save a note, and return its id. Saving the same text again gives the same id.

        Raises `InvalidRequestError` if the note is empty or too long, or if the memory is full.
        """
        return await anyio.to_thread.run_sync(self._add, tenant_id, text)

    async def remove(self, tenant_id: str, id_or_text: str) -> bool:
        """Delete the note with this id or text, and return whether there was one."""
        return await anyio.to_thread.run_sync(self._remove, tenant_id, id_or_text)

    async def for_prompt(self, tenant_id: str) -> tuple[str, list[Note]]:
        return await anyio.to_thread.run_sync(self._for_prompt, tenant_id, abandon_on_cancel=True)

    def _for_prompt(self, tenant_id: str) -> tuple[str, list[Note]]:
        shown: list[str] = []
        notes: list[Note] = []
        room = self._max_chars or sys.maxsize
        for id, text in self._newest_first(tenant_id, notes):
            line = f"[{id}] {text[: self._max_note_chars]}"
            if len(text) > self._max_note_chars:  # Only a file that was edited by hand can be this long.
                notes.append(
                    Note("memory_cut", f"the note {id} was cut at {self._max_note_chars} characters")
                )
            if len(line) <= room or not shown:
                shown.append(line[:room])
            if len(line) > room:
                notes.append(
                    Note("memory_cut", f"only the newest {self._max_chars} characters of memory are shown")
                )
                break
            room -= len(line) + 1
        return tagged("memory", "\n".join(reversed(shown)), "\n") if shown else "", notes

    async def _change(self, context: ToolContext[object], action: Literal["add", "remove"], text: str) -> str:
        """Keep a short fact for later conversations, or remove one that no longer holds.

        Args:
            text: The fact to add, or the [id] of the note to remove.
        """
        assert context.tenant is not None
        try:
            if action == "add":
                return f"Saved as [{await self.add(context.tenant.id, text)}]."
        except InvalidRequestError as error:
            raise ToolError(str(error)) from None
        if not await self.remove(context.tenant.id, text):
            raise ToolError("There is no such note.")
        return "Removed."

    def _folder(self, tenant_id: str, create: bool = False) -> Path | None:
        folder: Path | None = self._root
        for name in (folder_name(tenant_id), _FOLDER):
            if folder is not None:
                if create and subfolder(folder, name) is None:
                    (folder / name).mkdir(parents=True, exist_ok=True)
                folder = subfolder(folder, name)
        return folder

    def _newest_first(self, tenant_id: str, unreadable: list[Note] | None = None) -> Iterator[Memory]:
        """Read the notes one at a time, since a prompt may need only the first few.

        A file that cannot be read raises, unless `unreadable` is given to collect the problem.
        """
        folder = self._folder(tenant_id)
        if folder is None:
            return
        found = []
        for entry in _files(folder):
            with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
                found.append((entry.stat().st_mtime_ns, entry.name))
        for _, name in sorted(found, reverse=True):
            try:
                text = read_text(folder, name)
            except ConfigurationError as error:
                if unreadable is None:
                    raise
                unreadable.append(Note("memory_unreadable", str(error)))
                continue
            if text:
                yield Memory(name.removesuffix(".md"), _one_line(text))

    def _add(self, tenant_id: str, text: str) -> str:
        text = _one_line(text)
        if not 0 < len(text) <= self._max_note_chars:
            raise InvalidRequestError(f"a note must have 1 to {self._max_note_chars} characters")
        folder = self._folder(tenant_id, create=True)
        assert folder is not None
        path = folder / f"{codec.digest(text)[:10]}.md"
        if len(_files(folder)) >= self._max_notes and not path.exists():
            raise InvalidRequestError(f"the memory is full at {self._max_notes} notes: remove one first")
        with atomic_write(path) as temporary:
            temporary.write_text(text + "\n", encoding="utf-8")
            now = time.time_ns()  # The file system's own clock is too coarse to order quick writes.
            os.utime(temporary, ns=(now, now))
        return path.stem

    def _remove(self, tenant_id: str, id_or_text: str) -> bool:
        wanted = _one_line(id_or_text)
        folder = self._folder(tenant_id)
        notes = self._newest_first(tenant_id, [])
        ids = [id for id, text in notes if wanted in (id, f"[{id}]", text, f"[{id}] {text}")]
        for id in ids:
            assert folder is not None
            (folder / f"{id}.md").unlink(missing_ok=True)
        return bool(ids)


def _files(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return [e for e in os.scandir(folder) if e.name.endswith(".md") and not e.name.startswith(".")]
    except OSError as error:
        raise ConfigurationError(f"{folder} cannot be read: {error.strerror}") from None


def _one_line(text: str) -> str:
    """Collapse a note to one line, so that it cannot look like two notes in the prompt."""
    if not isinstance(text, str):
        raise InvalidRequestError(f"a note must be a string, not {type(text).__name__}")
    return " ".join(codec.fix_surrogates(text).replace("\0", " ").split())
