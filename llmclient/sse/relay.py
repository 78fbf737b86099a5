"""Reading a stream in a task of its own, so that a wait for it can end while the read goes on."""

import logging

import anyio

from llmclient.errors import LlmError
from llmclient.runtime import Runtime
from llmclient.sse.frames import HEARTBEAT, Source, error_frame, frame

log = logging.getLogger("llmclient")

_READ_AHEAD = 16_384  # With so many bytes not yet taken, the reading waits.


class Relay:
    """Its task refers to nothing outside it, so the iterator that owns it can be collected."""

    error: BaseException | None = None
    over = False  # The task has ended, and the stream is closed.
    _stopped = False
    _concluded = False  # The last frame has been written.

    def __init__(self, source: Source, runtime: Runtime) -> None:
        self.runtime = runtime
        self._source = source
        self._frames: list[str] = []
        self._size = 0
        self._news, self._room, self._end = anyio.Event(), anyio.Event(), anyio.Event()
        self._cancel = runtime.start_task(self._read, self._ended)

    async def take(self, patience: float) -> str:
        """All the frames so far, a heartbeat if none comes in time, or "" at the end."""
        if not (self._frames or self.over):
            self._news = anyio.Event()
            with anyio.move_on_after(patience) as scope:
                await self._news.wait()
            if scope.cancelled_caught:
                return HEARTBEAT
        taken = "".join(self._frames)
        self._frames.clear()
        self._size = 0
        self._room.set()
        return taken

    def stop(self) -> None:
        """The task closes the stream on the loop's next turn."""
        if not self._stopped:
            self._stopped = True
            self._frames.clear()
            if not self._concluded:
                self._cancel()

    async def wait(self) -> None:
        await self._end.wait()

    async def _read(self) -> None:
        source, frames = self._source, self._frames
        cancelled = anyio.get_cancelled_exc_class()
        try:
            async for event in source:
                if (text := frame(event, source)) and not self._stopped:
                    frames.append(text)
                    self._news.set()
                    if event.type == "done":
                        self._concluded = True
                        return
                    self._size += len(text)
                    if self._size >= _READ_AHEAD:
                        self._room = anyio.Event()
                        await self._room.wait()
        except cancelled:
            await source.aclose()
            raise
        except GeneratorExit:  # The loop has gone.
            raise
        except BaseException as error:
            self._fail(error)
            await source.aclose()

    def _fail(self, error: BaseException) -> None:
        if self._stopped or self._concluded:
            return
        self._concluded, self.error = True, error
        self._frames.append(error_frame(error))
        if isinstance(error, LlmError):
            # Not the error's text, in which a provider may quote the prompt.
            log.warning("a stream to a browser ended with %s", type(error).__name__)

    def _ended(self) -> None:
        if not self._concluded:  # Ending quietly here would pass a part off as the whole.
            self._fail(LlmError("the stream was closed or read by someone else before it ended"))
        self.over = True
        self._news.set()
        self._end.set()
