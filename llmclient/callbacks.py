"""Calling the user's functions where they expect to run.

With the async client, a plain function is simply called. With the blocking client, the chain runs on a
background loop, but a plain function belongs in the thread that made the call: Django's ORM refuses a thread
that has a loop, and a transaction is tied to its thread. So the blocking client sets `CALLER` for its calls,
and the two helpers here send plain functions there.
"""

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from llmclient import runtime

T = TypeVar("T")

log = logging.getLogger("llmclient")


class Caller(Protocol):
    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Have the calling thread run a function, after those that were submitted before it."""


CALLER: ContextVar[Caller | None] = ContextVar("llmclient_caller", default=None)


async def call_in_caller(function: Callable[..., T], *arguments: object) -> T:
    """Call the user's function in the caller's thread, and return its result or raise its error.

    The result may be awaitable. It is returned as it is, so that it can be awaited under a deadline.
    """
    caller = CALLER.get()
    if caller is None or inspect.iscoroutinefunction(function):
        return function(*arguments)
    future = caller.submit(functools.partial(function, *arguments))
    try:
        return await runtime.wait_for(future)
    finally:
        future.cancel()  # If the call was cancelled before the function began, it need not run.


def notify_caller(
    name: str, loop: runtime.Runtime | None, function: Callable[..., Any], *arguments: object
) -> Future[None] | None:
    """As `call_in_caller`, for a function that only watches. Its error is logged under `name`.

    A blocking call does not return before a plain function has run. An awaitable runs in the background, on
    `loop` or the running one. If the function has not yet finished, this gives a future for when it has.
    """
    call, caller = functools.partial(function, *arguments), CALLER.get()
    is_here = caller is None or inspect.iscoroutinefunction(function)
    result = _call_logged(name, call) if is_here else None
    if is_here and result is None:
        return None
    finished: Future[None] = Future()
    done, running = functools.partial(finished.set_result, None), loop or runtime.current()

    def go_on(result: Awaitable[object] | None) -> None:
        if result is None:
            return done()
        running.call_soon(lambda: running.start_task(functools.partial(_await_logged, name, result), done))

    if caller is None or is_here:
        go_on(result)
    else:
        caller.submit(call).add_done_callback(lambda future: go_on(_call_logged(name, future.result)))
    return finished


def _call_logged(name: str, call: Callable[[], object]) -> Awaitable[object] | None:
    try:
        result = call()
    except Exception:
        log.exception("%s raised", name)
        return None
    return result if result is not None and inspect.isawaitable(result) else None


async def _await_logged(name: str, result: Awaitable[object]) -> None:
    try:
        await result
    except Exception:
        log.exception("%s raised", name)
