"""AWS's binary event stream.

A frame is its length, its headers' length and a CRC of those two; the headers; the payload; a CRC of it all.
"""

import struct
from collections.abc import Iterator
from zlib import crc32

from llmclient.core import codec
from llmclient.core.errors import InvalidResponseError
from llmclient.wire.framing import Frame
from llmclient.wire.lines import MAX_FRAME, checked, too_large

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
