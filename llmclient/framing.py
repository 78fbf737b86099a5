"""Framers turn a body's chunks into (event name, data) frames: SSE, JSON Lines and AWS's event stream.

An empty chunk ends the body.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeAlias
from zlib import crc32

import msgspec

from llmclient import codec
from llmclient.errors import InvalidResponseError

MAX_FRAME = 64 * 1024 * 1024
_MAX_NODES = 2_000_000  # Objects, arrays and strings.
_MAX_ITEMS = 8_000_000  # More than the numbers in 64 MB of embeddings.
_LF, _CR = b"\n\r"


def too_large() -> InvalidResponseError:
    return InvalidResponseError("the reply has a frame or body over 64 MB", code="too_large", retryable=False)


def checked(frame: bytes) -> bytes:
    """Return a frame, unless it has so many JSON values that decoding it could exhaust the memory.

    Decoded, `{},` takes thirty times its size. The count is an estimate, made without parsing.
    """
    if len(frame) > _MAX_NODES:
        nodes = frame.count(b"{") + frame.count(b"[") + frame.count(b'"') // 2
        if nodes > _MAX_NODES or frame.count(b",") > _MAX_ITEMS:
            message = "the reply has a frame or body with millions of JSON values"
            raise InvalidResponseError(message, code="too_large", retryable=False)
    return frame


class Lines:
    """Scans each byte once, so that a long line costs linear time."""

    __slots__ = ("_held", "_unfinished")

    def __init__(self) -> None:
        self._held = bytearray()
        self._unfinished = False  # The last chunk ended inside a line, or perhaps inside a CRLF.

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes. An empty chunk is the end: it gives the rest and a blank."""
        if not chunk:
            return [checked(bytes(self._held)), b""]
        lines = chunk.splitlines()
        if self._unfinished or chunk[-1] != _LF or len(chunk) > MAX_FRAME:
            self._carry(chunk, lines)
        return lines

    def _carry(self, chunk: bytes, lines: list[bytes]) -> None:
        """Give the first line what came before it, and hold the start of the next."""
        held = self._held
        if self._unfinished and not held and chunk[0] == _LF:  # The second half of a CRLF.
            del lines[0]
        self._unfinished = chunk[-1] != _LF
        tail = b"" if chunk[-1] in (_CR, _LF) else lines.pop()
        if held and lines:
            lines[0] = b"".join((held, lines[0]))
            held.clear()
        held += tail
        if len(held) > MAX_FRAME or max(map(len, lines), default=0) > MAX_FRAME:
            raise too_large()
        for line in lines[:1]:  # Engines give small chunks, so only a line that spans several can be long.
            checked(line)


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


FAILURE = b"!"  # Starts the name of a frame that reports an exception or an error.

_PRELUDE = struct.Struct(">III")
_OVERHEAD = 16
_MAX_HEADERS = 128 * 1024
_VALUE_SIZES = (0, 0, 1, 2, 4, 8, None, None, 8, 16)  # By type. Bytes and strings give their own.


def _corrupt(what: str) -> InvalidResponseError:
    return InvalidResponseError(f"the reply has a corrupt event-stream frame: {what}", code="malformed")


class EventStream:
    """Each message is a frame, named by its event type."""

    __slots__ = ("_error", "_headers", "_held", "_name", "_needed")

    def __init__(self) -> None:
        self._held = bytearray()
        self._needed = _PRELUDE.size  # Nothing is looked at until this much is held.
        # The latest headers and what they say. Nearly every frame repeats them.
        self._headers = self._name = b""
        self._error: bytes | None = None

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        """Lazy, so that the frames before a corrupt one are read wherever the chunks divide."""
        held = self._held
        if not chunk:
            if held:
                raise InvalidResponseError("the reply ended inside an event-stream frame", code="truncated")
            return
        if held:
            held += chunk
            if len(held) < self._needed:
                return
            chunk = bytes(held)
            held.clear()
        start, size = 0, len(chunk)
        while True:
            needed = _PRELUDE.size
            if size - start < needed:
                break
            needed, headers_size, check = _PRELUDE.unpack_from(chunk, start)
            # Checked first, so that a damaged length is never waited for.
            if crc32(chunk[start : start + 8]) != check:
                raise _corrupt("its lengths fail their checksum")
            if needed > MAX_FRAME:
                raise too_large()
            if headers_size > _MAX_HEADERS or headers_size + _OVERHEAD > needed:
                raise _corrupt("its lengths are impossible")
            if size - start < needed:
                break
            payload_at, end = start + _PRELUDE.size + headers_size, start + needed - 4
            if crc32(chunk[start:end]) != int.from_bytes(chunk[end : end + 4]):
                raise _corrupt("it fails its checksum")
            if (headers := chunk[start + _PRELUDE.size : payload_at]) != self._headers:
                self._name, self._error = _describe(_read_headers(headers))
                self._headers = headers
            yield self._name, self._error or checked(chunk[payload_at:end])
            start += needed
        held += chunk[start:]
        self._needed = needed


def _describe(headers: dict[bytes, bytes]) -> tuple[bytes, bytes | None]:
    """A frame's name and, for an error, which has no payload, one like an exception's."""
    kind = headers.get(b":message-type")
    if kind == b"exception":
        return FAILURE + headers.get(b":exception-type", b""), None
    if kind == b"error":
        message = headers.get(b":error-message", b"").decode(errors="replace")
        return FAILURE + headers.get(b":error-code", b""), codec.encode({"message": message})
    return headers.get(b":event-type", b""), None


def _read_headers(data: bytes) -> dict[bytes, bytes]:
    headers, at = {}, 0
    while at < len(data):
        type_at = at + 1 + data[at]
        if type_at >= len(data) or data[type_at] >= len(_VALUE_SIZES):
            raise _corrupt("a header has no known type")
        name, size, at = data[at + 1 : type_at], _VALUE_SIZES[data[type_at]], type_at + 1
        if size is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
        if at + size > len(data):
            raise _corrupt("a header runs past its end")
        headers[name], at = data[at : at + size], at + size
    return headers
