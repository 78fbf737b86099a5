"""Ctrl-C ends a call in good order. Raised just anywhere, it could lose a slot between two lines."""

import _signal  # type: ignore[import-not-found]
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

# Not those of servers such as Gunicorn, whose SA_RESTART flag would be lost in swapping the handler.
_SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(_signal, name)]
_OURS = {"llmclient", *sys.stdlib_module_names}


class HeldInterrupt:
    """Until `release`, what a signal's handler raises is kept, and `cut` is called.

    A second one is raised at once, and so is one that comes in the user's own code. For the main thread only.
    This uses `_signal`, since the enums of `signal` would add a tenth to a short call.
    """

    __slots__ = ("_cut", "_frame", "_handlers", "_held")

    def __init__(self, cut: Callable[[], object]) -> None:
        self._cut = cut
        self._held: BaseException | None = None
        self._handlers: dict[int, Any] = {}
        self._frame: FrameType | None = sys._getframe(1)
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                _signal.signal(number, self._hold)

    def release(self) -> None:
        """Put the handlers back, and raise what was kept."""
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._hold:  # Unless a callback has set its own.
                _signal.signal(number, handler)
        self._frame = None
        if self._held is not None:
            raise self._held from None

    def _hold(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handlers[number](number, frame)
        except BaseException as error:
            if self._held is not None or not self._is_in_call(frame):
                raise
            self._held = error
            self._cut()

    def _is_in_call(self, frame: FrameType | None) -> bool:
        """And in no callback of the user's."""
        while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _OURS:
            if frame is self._frame:
                return True
            frame = frame.f_back
        return False
