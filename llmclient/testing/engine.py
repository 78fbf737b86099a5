"""An engine that answers from a script."""

import inspect
from collections.abc import Mapping

from llmclient import runtime
from llmclient.core.http import HttpRequest
from llmclient.core.messages import ChatMessage, Part, message_bytes, text_bytes
from llmclient.core.response import Usage
from llmclient.core.tools import tool_bytes
from llmclient.errors import LlmError
from llmclient.testing.format import FakeRequest, read_request, write_frame
from llmclient.testing.script import Finish, Script, ScriptExhausted, Step, is_delay, is_function, steps_of


class ScriptedEngine:
    overrun: str | None = None  # Why the script was too short, in case the application swallows the error.

    def __init__(self, script: Script, name: str) -> None:
        self.requests: list[FakeRequest] = []
        self.script = script
        self._name = name

    async def send(self, request: HttpRequest) -> "_Reply":
        request.connected = True
        self.requests.append(asked := read_request(request))
        # The entry after a delay is taken only then, so a call that times out leaves it to the next one.
        while is_delay(entry := await self._next(asked)):
            await runtime.sleep(entry)  # type: ignore[arg-type]
        wants_list = (asked.output_schema or {}).get("type") == "array"
        return _Reply(_with_ending(steps_of(entry, wants_list), asked))

    async def aclose(self) -> None:
        """It holds nothing open."""

    async def _next(self, asked: FakeRequest) -> object:
        if not (taken := self.script.take()):
            self.overrun = (
                f"the script of FakeProvider {self._name!r} has no entry for request {len(self.requests)}, "
                f"which ends with {asked.text!r:.200}. Each retry, tool step and correction of typed output "
                "takes an entry."
            )
            raise ScriptExhausted(self.overrun)
        if not is_function(entry := taken[0]):
            return entry
        result = entry(asked)  # type: ignore[operator]
        return await result if inspect.isawaitable(result) else result


def _with_ending(steps: list[Step], asked: FakeRequest) -> list[Step]:
    """Add the usage and the finish reason, unless the entry has its own or fails."""
    last = steps.pop() if steps and isinstance(steps[-1], Finish | LlmError) else Finish("stop")
    if isinstance(last, Finish) and not any(isinstance(step, Usage) for step in steps):
        read = text_bytes(asked.system) + sum(map(message_bytes, asked.messages)) + tool_bytes(asked.tools)
        made = _tokens(message_bytes(ChatMessage("assistant", [s for s in steps if isinstance(s, Part)])))
        # No more than was allowed, or a budget would be overspent.
        steps.append(Usage(_tokens(read), min(made, asked.options.get("max_tokens", made))))
    return [*steps, last]


def _tokens(size: int) -> int:
    return (size + 3) // 4


class _Reply:
    status = 200

    def __init__(self, steps: list[Step]) -> None:
        self.headers: Mapping[str, str] = {}
        self._steps = steps[::-1]  # The next is last.

    async def read(self) -> bytes:
        # As on a socket, other tasks run between two reads, and a cancellation gets in.
        await runtime.sleep(0)
        while self._steps:
            step = self._steps.pop()
            if isinstance(step, LlmError):
                raise step
            if not isinstance(step, int | float):
                return write_frame(step)
            await runtime.sleep(step)
        return b""

    def close(self) -> None:
        self._steps = []
