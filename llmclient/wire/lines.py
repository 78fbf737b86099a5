"""Splitting bytes into lines, at CR, LF and CRLF only."""

from llmclient.core.errors import InvalidResponseError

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
