"""Reading standard input to its end, and explaining a long wait."""

import sys
import threading

from llmclient.cli import terminal

_PATIENCE = 2  # Seconds.
_WAITING = "llmclient: waiting for standard input to end; if there is none, run the command with < /dev/null"


def read_input(asked_for: bool) -> bytes:
    """All that is piped in. A terminal is read only when the user asked for that with `-`."""
    if sys.stdin is None or (sys.stdin.isatty() and not asked_for):
        return b""
    # A slow pipeline looks the same as a pipe that a job runner left open and will never write to.
    # Giving up on it would send a prompt without its input, so we wait and say why.
    notice = threading.Timer(_PATIENCE, terminal.remark, [_WAITING])
    if not asked_for:
        notice.start()
    try:
        return sys.stdin.buffer.read()
    finally:
        notice.cancel()
