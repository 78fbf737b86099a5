"""An engine that works only on its event loop, for a caller that blocks."""

from llmclient.core.http import Engine, HttpReply, HttpRequest
from llmclient.core.runtime import Runtime, call_later_on, current


class OnLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def send(self, request: HttpRequest) -> HttpReply:
        caller = request.runtime
        return _Reply(await caller.hand_over(self._send(request), lambda reply: reply.close()), caller)

    async def aclose(self) -> None:
        """The engine is closed with its loop."""

    async def _send(self, request: HttpRequest) -> HttpReply:
        request.runtime = current()
        return await self._engine.send(request)


class _Reply:
    def __init__(self, reply: HttpReply, caller: Runtime) -> None:
        self.status, self.headers = reply.status, reply.headers
        self._reply, self._caller = reply, caller

    async def read(self) -> bytes:
        return await self._caller.hand_over(self._reply.read())

    def close(self) -> None:
        call_later_on(self._caller, self._reply.close)
