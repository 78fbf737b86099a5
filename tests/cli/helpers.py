import contextlib
import os
import pty
import select
import sys
import termios
import time
from pathlib import Path

import pyte

from tests.support.answering import answer
from tests.support.formats import CHAT

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "llmclient.cli"]
# Sets the title, clears the screen, and is rich markup that would raise if it were read as such.
HOSTILE = "\x1b]0;title\x07\x9b2J[/nope][red]:smile:"
SPELT_OUT = r"\x1b]0;title\x07\x9b2J[/nope][red]:smile:"


def said(request):
    return request.json["messages"][-1]["content"]


def echo(request):
    if request.method == "GET" or request.json["model"] != "m":
        return answer(request)
    if said(request) == "fail":
        return CHAT.failure(400, "No.")
    return CHAT.answer("re: ", str(said(request)))(request)


def turns(request):
    return [message["content"] for message in request.json["messages"]]


def screen(shown, width=200, height=40):
    """What a terminal holds after this output, with all that scrolled off its top."""
    display = pyte.HistoryScreen(width, height, history=10_000)
    pyte.Stream(display).feed(shown)
    above = ["".join(row[column].data for column in range(width)) for row in display.history.top]
    return "\n".join(line.rstrip() for line in [*above, *display.display]).rstrip()


def stalled(gate):
    """A stream that gives "First", and the rest when the gate opens."""
    return CHAT.stream([CHAT.delta("First"), gate, CHAT.delta(" last"), *CHAT.closing("")])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Terminal:
    """The command on a pseudo-terminal."""

    def __init__(self, start, arguments):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (40, 200))
        self.process = start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self._data = b""
        self._seen = 0

    def type(self, text):
        os.write(self._ours, text.encode())

    def expect(self, text):
        wait_until(lambda: self._read() is not None and text.encode() in self._data[self._seen :])
        self._seen = self._data.index(text.encode(), self._seen) + len(text.encode())

    def screen(self):
        return screen(self._read().decode(errors="replace"))

    def finish(self):
        """The status, and all that was shown."""
        wait_until(lambda: self._read() is not None and self.process.poll() is not None)
        return self.process.returncode, self._read().decode()

    def close(self):
        os.close(self._ours)

    def _read(self):
        with contextlib.suppress(OSError):  # The other end has closed.
            while select.select([self._ours], [], [], 0)[0] and (more := os.read(self._ours, 65536)):
                self._data += more
        return self._data
