"""Splitting bytes into lines, at CR, LF and CRLF only."""

from llmclient.core.errors import InvalidResponseError

MAX_FRAME = 64 * 1024 * 1024


def too_large() -> InvalidResponseError:
    return InvalidResponseError("the reply has a frame or body over 64 MB", code="too_large", retryable=False)


class Lines:
    """Scans each byte once, so that a long line costs linear time."""

    __slots__ = ("_after_cr", "_held")

    def __init__(self) -> None:
        self._held = bytearray()
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that this chunk completes. An empty chunk is the end, and completes the last line."""
        if not chunk:
            return [bytes(self._held)] if self._held else []
        if self._after_cr or 13 in chunk:
            skip, self._after_cr = self._after_cr and chunk[0] == 10, chunk[-1] == 13
            chunk = chunk[skip:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        tail = lines.pop()
        if tail or self._held or len(chunk) > MAX_FRAME:
            self._carry(lines, tail)
        return lines

    def _carry(self, lines: list[bytes], tail: bytes) -> None:
        """Give the first line what came before it, and hold the start of the next."""
        held = self._held
        if held and lines:
            lines[0] = b"".join((held, lines[0]))
            held.clear()
        held += tail
        if len(held) > MAX_FRAME or max(map(len, lines), default=0) > MAX_FRAME:
            raise too_large()
