"""Framers turn a body's chunks into (event name, data) frames. An empty chunk ends the body."""

import re
from collections.abc import Iterable
from typing import Protocol, TypeAlias

import msgspec

from llmclient.wire.lines import MAX_FRAME, Lines, checked, too_large

Frame: TypeAlias = tuple[bytes, bytes]
_BARE_ERROR = re.compile(rb'\{\s*"(error"|(type|object)"\s*:\s*"error")')


class Framer(Protocol):
    def feed(self, chunk: bytes) -> Iterable[Frame]: ...


class WholeBody(msgspec.Struct):
    """The body is one frame."""

    _chunks: list[bytes] = []
    _size: int = 0

    def feed(self, chunk: bytes) -> list[Frame]:
        if not chunk:
            return [(b"", checked(b"".join(self._chunks)))]
        self._size += len(chunk)
        if self._size > MAX_FRAME:
            raise too_large()
        self._chunks.append(chunk)
        return []


class JsonLines:
    """Each line that is not blank is a frame."""

    __slots__ = ("_lines",)

    def __init__(self) -> None:
        self._lines = Lines()

    def feed(self, chunk: bytes) -> list[Frame]:
        return [(b"", line) for line in self._lines.feed(chunk) if line and not line.isspace()]


class ServerSentEvents:
    """Each event with data is a frame. Comments, ids and retry hints are skipped.

    Some servers report a failure in an `error:` line, or in bare JSON. That is a frame named `error`.
    """

    __slots__ = ("_data", "_lines", "_more", "_name")

    def __init__(self) -> None:
        self._lines = Lines()
        self._name = b""
        self._data: bytes | None = None
        self._more: bytearray | None = None  # An event's data lines after the first.

    def feed(self, chunk: bytes) -> list[Frame]:
        frames = []
        for line in self._lines.feed(chunk):  # It adds the last blank line, which some servers leave out.
            if line:
                if (value := line.removeprefix(b"data: ")) == line:
                    field, _, value = line.partition(b":")
                    if field == b"event":
                        self._name = value.strip()
                    elif field == b"error" and value.strip():
                        frames.append((field, value))
                    elif _BARE_ERROR.match(line):
                        frames.append((b"error", line))
                    if field != b"data":
                        continue
                if self._data is None:
                    self._data = value
                else:
                    self._add_line(value)
                continue
            if (data := self._data) is not None:
                if self._more is not None:
                    data, self._more = checked(b"".join((data, self._more))), None
                if data and not data.isspace():
                    frames.append((self._name, data))
                self._data = None
            self._name = b""
        return frames

    def _add_line(self, line: bytes) -> None:
        self._more = self._more or bytearray()
        self._more += b"\n" + line
        if len(self._data or b"") + len(self._more) > MAX_FRAME:
            raise too_large()
