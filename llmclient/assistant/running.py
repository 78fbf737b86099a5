"""Running the calls of one turn, all at once."""

import functools
import inspect
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import anyio
import anyio.to_thread
from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.assistant.values import ToolError
from llmclient.core.messages import Text, ToolCall, ToolResult
from llmclient.core.tools import Tool

log = logging.getLogger("llmclient")

CUT = "\n[The result was cut here: it was too long.]"


def failure(call: ToolCall, message: str) -> ToolResult:
    return ToolResult(call.id, message, is_error=True)


def crash(call: ToolCall) -> ToolResult:
    """Log the exception that is being handled. Its text may hold secrets, so the model is not shown it."""
    log.exception("the tool %s raised", call.name)
    return failure(call, "The tool failed with an internal error.")


def capped(result: ToolResult, limit: int) -> ToolResult:
    """At most `limit` bytes of text, the notice included. Media stays."""
    texts = [part.text for part in result.parts if isinstance(part, Text)]
    if sum(map(len, texts)) <= limit and len("".join(texts).encode(errors="replace")) <= limit:
        return result
    parts: list[Any] = []
    room = max(0, limit - len(CUT))
    for part in result.parts:
        if not isinstance(part, Text):
            parts.append(part)
        elif room >= 0:
            data = codec.fix_surrogates(part.text[: room + 1]).encode()
            parts.append(part if len(data) <= room else Text(data[:room].decode(errors="ignore") + CUT))
            room -= len(data)
    return replace(result, content=parts[0].text if isinstance(result.content, str) else tuple(parts))


class Batch:
    """Each call is a task of its own, so a stream can report on them with no task group held open."""

    def __init__(self) -> None:
        self._runtime = runtime.current()
        self._cancels: list[Callable[[], object]] = []
        self._finished: deque[int] = deque()
        self._changed = anyio.Event()
        self.results: dict[int, ToolResult] = {}  # By the position of the call.
        self.running = 0

    def start(
        self, position: int, tool: Tool, call: ToolCall, work: Callable[[], Any], timeout: float
    ) -> None:
        async def run() -> None:
            self.results[position] = await self._run(tool, call, work, timeout)

        def ended() -> None:
            self._finished.append(position)
            self._changed.set()

        # A call that has begun always has a result, so that a retry cannot run it again.
        self.results[position] = failure(call, "The tool was interrupted. It may still have taken effect.")
        self.running += 1
        self._cancels.append(self._runtime.start_task(run, ended))

    async def next_finished(self) -> int:
        while not self._finished:
            await self._changed.wait()
            self._changed = anyio.Event()
        self.running -= 1
        return self._finished.popleft()

    def cancel(self) -> None:
        for cancel in self._cancels:
            cancel()

    async def _run(self, tool: Tool, call: ToolCall, work: Callable[[], Any], timeout: float) -> ToolResult:
        try:
            with anyio.move_on_after(timeout) as scope:
                value = work() if _is_async(tool.function) else await _in_thread(work)
                if inspect.isawaitable(value):
                    value = await value
            if scope.cancelled_caught:
                log.warning("the tool %s timed out after %g s", tool.name, timeout)
                return failure(
                    call, f"The tool timed out after {timeout:g} s. It may still have taken effect."
                )
            return (
                replace(value, call_id=call.id)
                if isinstance(value, ToolResult)
                else ToolResult(call.id, value)
            )
        except ToolError as error:
            return failure(call, str(error))
        except (Exception, SystemExit):
            return crash(call)


def _is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def _in_thread(work: Callable[[], Any]) -> Any:
    # A limiter of its own: in anyio's shared 40 threads, one tenant's slow tools would time out the others'.
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
