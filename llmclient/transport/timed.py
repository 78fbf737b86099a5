"""Gives any engine what the default one has by itself: it keeps deadlines, and serves callers that block."""

from collections.abc import Awaitable, Mapping
from typing import Protocol

from llmclient.core.http import Engine, HttpReply, HttpRequest
from llmclient.core.runtime import Runtime, call_later_on, within


class TimedReply(Protocol):
    """As `HttpReply`, but `read` raises `Expired` if it would wait past the deadline."""

    status: int
    headers: Mapping[str, str]

    async def read(self, deadline: float) -> bytes: ...

    def close(self) -> None: ...


class TimedEngine(Protocol):
    """As `Engine`, but `send` raises `Expired` at the request's deadline."""

    def send(self, request: HttpRequest) -> Awaitable[TimedReply]: ...

    async def aclose(self) -> None: ...


class Timed:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def send(self, request: HttpRequest) -> TimedReply:
        return await in_time(request, self._engine.send(request))

    async def aclose(self) -> None:
        await self._engine.aclose()


async def in_time(request: HttpRequest, sending: Awaitable[HttpReply]) -> TimedReply:
    """Have the loop send a request and read its reply."""
    running = request.runtime
    return _Reply(await within(running, request.deadline, sending, lambda late: late.close()), running)


class _Reply:
    def __init__(self, reply: HttpReply, running: Runtime) -> None:
        self.status, self.headers = reply.status, reply.headers
        self._reply, self._running = reply, running

    async def read(self, deadline: float) -> bytes:
        return await within(self._running, deadline, self._reply.read())

    def close(self) -> None:
        if self._running.blocks:
            call_later_on(self._running, self._reply.close)
        else:
            self._reply.close()
