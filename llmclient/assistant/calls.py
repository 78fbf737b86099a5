"""What becomes of a turn's tool calls: each is run, answered with an error, or left for a decision."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llmclient import runtime
from llmclient.assistant.arguments import bind
from llmclient.assistant.pausing import result_of
from llmclient.assistant.running import Batch, crash, failure
from llmclient.assistant.values import Decision, ToolContext, ToolError, ToolProgressEvent
from llmclient.core.messages import ToolCall, ToolResult
from llmclient.core.settings import suggestion
from llmclient.core.tools import Tool
from llmclient.errors import InvalidRequestError


class Calls:
    """Takes one turn at a time: `start`, then `next_finished` while any is `running`, then `finish`."""

    def __init__(self, tools: tuple[Tool, ...], options: Mapping[str, Any], deadline: float) -> None:
        self.pending: list[ToolCall] = []
        self._tools = {tool.name: tool for tool in tools}
        self._options = options
        self._deadline = deadline
        self._calls: Sequence[ToolCall] = ()
        self._batch = Batch()
        self._failures: Counter[str] = Counter()

    @property
    def running(self) -> bool:
        return self._batch.running > 0

    @property
    def most_repeated_failure(self) -> int:
        return max(self._failures.values(), default=0)

    def start(
        self, calls: Sequence[ToolCall], decisions: Mapping[str, Decision] | None
    ) -> list[ToolProgressEvent]:
        """`decisions` is None for calls that the model has just made."""
        plans = [self._plan(call, decisions) for call in calls]
        self._calls = calls
        self.pending = [call for call, plan in zip(calls, plans, strict=True) if plan is None]
        left = self._deadline - runtime.current().now()
        started = []
        for position, (call, plan) in enumerate(zip(calls, plans, strict=True)):
            if isinstance(plan, ToolResult):
                self._batch.results[position] = plan
            elif plan is not None and left <= 0:
                self._batch.results[position] = failure(call, "The call did not run: time had run out.")
            elif plan is not None:
                tool = self._tools[call.name]
                timeout = min(tool.timeout or self._options["tool_timeout"], left)
                self._batch.start(position, tool, call, plan, timeout)
                started.append(ToolProgressEvent(call.id, call.name, "started"))
        return started

    async def next_finished(self) -> ToolProgressEvent:
        batch = self._batch
        position = await batch.next_finished()
        call = self._calls[position]
        return ToolProgressEvent(call.id, call.name, "completed", batch.results[position].is_error)

    def finish(self) -> list[ToolResult]:
        """The turn's results. Whatever is still running is cancelled."""
        batch, self._batch = self._batch, Batch()
        batch.cancel()
        if self._failures or any(result.is_error for result in batch.results.values()):
            # Once for each turn: the model must have seen a failure before it can be said to repeat it.
            failed = {_identity(self._calls[at]): result.is_error for at, result in batch.results.items()}
            for identity, is_error in failed.items():
                self._failures[identity] = self._failures[identity] + 1 if is_error else 0
        return list(batch.results.values())

    def _plan(
        self, call: ToolCall, decisions: Mapping[str, Decision] | None
    ) -> ToolResult | Callable[[], Any] | None:
        """A call's result, or the work that will give it, or None if it must wait for a decision."""
        if decisions is not None:
            # One found unanswered in a history may have run already, so it too needs a decision.
            if call.id not in decisions:
                return None
            if (result := result_of(decisions[call.id], call)) is not None:
                return result
        tool = self._tools.get(call.name)
        if tool is None and decisions is not None:  # A result now would use up the approval.
            raise InvalidRequestError(f"{call.id!r} is approved, but this reply has no tool {call.name!r}")
        if tool is None:
            hint = suggestion(call.name, list(self._tools)) if self._tools else "."
            return failure(call, f"There is no tool {call.name!r}{hint}")
        if tool.function is None and decisions is not None:
            raise InvalidRequestError(
                f"the tool {tool.name!r} has no function: decide {call.id!r} with a ToolResult"
            )
        try:
            work = bind(
                tool, call, ToolContext(self._options.get("tenant"), self._options.get("deps"), call.id)
            )
        except ToolError as error:
            return failure(call, str(error))
        except Exception:  # A validator of the tool's own.
            return crash(call)
        return None if decisions is None and (tool.approval or tool.function is None) else work


def _identity(call: ToolCall) -> str:
    return json.dumps([call.name, call.arguments, call.raw_arguments], sort_keys=True, default=str)
