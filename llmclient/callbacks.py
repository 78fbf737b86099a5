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


def notify_caller(name: str, loop: runtime.Runtime, function: Callable[..., Any], *arguments: object) -> None:
    """As `call_in_caller`, for a function whose result nobody waits for. Its error is logged under `name`.

    A blocking call does not return before a plain function has run. An awaitable runs in the background.
    """

    def finish(get_result: Callable[[], Any]) -> None:
        try:
            if inspect.isawaitable(result := get_result()):
                loop.call_soon(lambda: loop.start_task(functools.partial(_await_logged, name, result)))
        except Exception:
            log.exception("%s raised", name)

    call, caller = functools.partial(function, *arguments), CALLER.get()
    if caller is None or inspect.iscoroutinefunction(function):
        finish(call)
    else:
        caller.submit(call).add_done_callback(lambda future: finish(future.result))


async def _await_logged(name: str, result: Awaitable[object]) -> None:
    try:
        await result
    except Exception:
        log.exception("%s raised", name)
