"""Running the user's tools, approval functions and summarisers without stalling the event loop."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import anyio
import anyio.to_thread

from llmclient.callbacks import CALLER, call_in_caller
from llmclient.telemetry import Span


def runs_in_caller(function: object) -> bool:
    """Whether this is a plain function of a blocking reply, which nothing can stop once it has begun."""
    return CALLER.get() is not None and not _is_async(function)


async def _begin(function: Callable[[], Any], span: Span) -> Any:
    """Call a function where it belongs, and return its result, which may still have to be awaited."""

    def call() -> Any:
        with span.current():  # Another thread has a current span of its own.
            return function()

    if _is_async(function):
        return function()
    if CALLER.get() is not None:
        return await call_in_caller(call)
    # Each call has its own limiter. In anyio's shared pool of 40 threads, one tenant's slow tools would make
    # the other tenants' tools time out.
    return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


async def run(function: Callable[[], Any], span: Span, timeout: float) -> tuple[bool, Any]:
    """Return whether a function finished in time, and its result. Raises what the function raises."""
    # The caller's thread cannot go on before its function returns, so a timeout would only lose the result.
    has_begun = runs_in_caller(function)
    value = await _begin(function, span) if has_begun else None
    with span.current(), anyio.move_on_after(timeout):
        if not has_begun:
            value = await _begin(function, span)
        return True, await value if inspect.isawaitable(value) else value
    return False, None


def _is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
