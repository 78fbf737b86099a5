"""The tool calls of a reply: which of them may run, and running those.

Each call of a turn is run, answered with an error, or left pending. Those that run do so concurrently, except
that the plain tools of a blocking reply take turns in the caller's thread.
"""

import functools
import inspect
import json
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import anyio
from msgspec.structs import replace

from llmclient import runtime
from llmclient.assistant import functions
from llmclient.assistant.arguments import as_validated, bind
from llmclient.assistant.decisions import decided_result, edited_call
from llmclient.assistant.results import EDITED, failure, truncate_result, with_notice
from llmclient.assistant.values import Approved, Decision, Denied, ToolContext, ToolError
from llmclient.callbacks import call_in_caller
from llmclient.core.events import ToolProgressEvent
from llmclient.core.messages import ToolCall, ToolResult
from llmclient.core.response import Note
from llmclient.core.settings import suggestion
from llmclient.core.tools import AnyTool, SearchOrTool, Tool, runnable
from llmclient.errors import InvalidRequestError
from llmclient.telemetry import Span

log = logging.getLogger("llmclient")

_OUT_OF_TIME = "The call did not run: time had run out."
_MOVED_ON = Denied("The user wrote a new message instead of deciding on it.")


class _Work(NamedTuple):
    """A call that may run."""

    call: ToolCall  # With an approver's arguments, if they were edited.
    function: functools.partial[Any]


# A call's result, or the work that will give it, or None if it must wait for a decision.
Plan: TypeAlias = ToolResult | _Work | None


class ToolRunner:
    """Handles the tool calls of one turn at a time.

    Plan each call, `start` them, call `next_finished` for as long as `running` is true, and then `finish`.
    """

    def __init__(self, tools: tuple[AnyTool, ...], options: Mapping[str, Any], deadline: float) -> None:
        self.pending: list[ToolCall] = []
        self._tools = {tool.name: tool for tool in runnable(tools)}
        self._uses_left = {
            t.name: t.search.max_uses or math.inf for t in tools if isinstance(t, SearchOrTool)
        }
        self._options = options
        self._deadline = deadline
        self._calls: Sequence[ToolCall] = ()
        self._edited: dict[int, ToolCall] = {}  # By the position of the call.
        self._runtime = runtime.current()
        self._tasks = _ToolTasks(self._runtime, deadline)
        self._failures: Counter[str] = Counter()

    @property
    def running(self) -> bool:
        return self._tasks.running > 0

    @property
    def most_repeated_failure(self) -> int:
        return max(self._failures.values(), default=0)

    async def plan(self, call: ToolCall, span: Span) -> Plan:
        """Plan a call that the model has just made."""
        tool = self._tools.get(call.name)
        if tool is None:
            hint = suggestion(call.name, list(self._tools)) if self._tools else "."
            return failure(call, f"There is no tool {call.name!r}{hint}")
        work = await self._bind(tool, call)
        if isinstance(work, ToolResult):
            return work
        if call.name in self._uses_left:
            if self._uses_left[call.name] < 1:
                return failure(call, "No searches are left. Answer with what you have.")
            self._uses_left[call.name] -= 1
        rule: Any = tool.approval
        if callable(rule):
            try:
                return await self._ask(rule, tool, work, span)
            except (Exception, SystemExit):
                log.exception("the approval function of %s failed, so its call is pending", tool.name)
                return None
        return None if rule or tool.function is None else work

    async def plan_resumed(self, call: ToolCall, decision: Decision | None, user_moved_on: bool) -> Plan:
        """Plan a call that a history left unanswered. It may have run already, so it never runs unasked.

        Raises `InvalidRequestError` for a decision that cannot be carried out.
        """
        if decision is not None:
            return await self._carry_out(decision, call)
        if not user_moved_on:
            return None
        tool = self._tools.get(call.name)
        if tool is not None and tool.function is not None and not tool.approval:  # It never was pending.
            return failure(call, "The call has no result. It may still have taken effect.")
        return decided_result(_MOVED_ON, call)

    def start(self, calls: Sequence[ToolCall], plans: Sequence[Plan], span: Span) -> list[ToolProgressEvent]:
        """Start the calls that can run, and return an event for each."""
        self._calls, self._edited = calls, {}
        self.pending = [call for call, plan in zip(calls, plans, strict=True) if plan is None]
        has_time = self._runtime.now() < self._deadline
        started = []
        for position, (call, plan) in enumerate(zip(calls, plans, strict=True)):
            if isinstance(plan, ToolResult):
                self._tasks.results[position] = plan
            elif plan is not None and not has_time:
                self._tasks.results[position] = failure(call, _OUT_OF_TIME)
            elif plan is not None:
                if plan.call is not call:
                    self._edited[position] = plan.call
                self._tasks.add(position, plan, self._timeout(self._tools[call.name]), span)
                started.append(ToolProgressEvent(call.id, call.name, "started"))
        return started

    async def next_finished(self) -> ToolProgressEvent:
        tasks = self._tasks
        position = await tasks.next_finished()
        call = self._calls[position]
        return ToolProgressEvent(call.id, call.name, "completed", tasks.results[position].is_error)

    def finish(self, notes: list[Note]) -> list[ToolResult]:
        """Return the turn's results as the model will read them, and cancel the calls that still run."""
        tasks, self._tasks = self._tasks, _ToolTasks(self._runtime, self._deadline)
        tasks.cancel()
        if self._failures or any(result.is_error for result in tasks.results.values()):
            # A failure counts once in a turn, since the model can only repeat one that it has seen.
            failed = {_call_key(self._calls[at]): result.is_error for at, result in tasks.results.items()}
            for identity, is_error in failed.items():
                self._failures[identity] = self._failures[identity] + 1 if is_error else 0
        results = []
        for position, whole in tasks.results.items():
            result = truncate_result(whole, self._options["max_result_bytes"])
            if result is not whole:
                notes.append(Note("result_cut", f"the result of call {result.call_id!r} was cut"))
            if (edited := self._edited.get(position)) is not None:
                notes.append(Note("arguments_edited", f"call {edited.id!r} had its approver's arguments"))
                result = with_notice(result, f"{EDITED} {edited.arguments_json}")
            results.append(result)
        return results

    def _context(self, call: ToolCall) -> ToolContext[Any]:
        return ToolContext(self._options.get("tenant"), self._options.get("deps"), call.id)

    def _timeout(self, tool: Tool) -> float:
        seconds: float = tool.timeout or self._options["tool_timeout"]
        return seconds

    async def _bind(self, tool: Tool, call: ToolCall) -> _Work | ToolResult:
        try:
            # The validators of a tool's types are the user's code too.
            return _Work(call, await call_in_caller(bind, tool, call, self._context(call)))
        except ToolError as error:
            return failure(call, str(error))
        except Exception:  # One of those validators raised.
            return _internal_error(call)

    async def _ask(self, rule: Callable[..., Any], tool: Tool, work: _Work, span: Span) -> Plan:
        """Plan a call as its tool's approval function says."""
        call = work.call
        context = [self._context(call)] if _takes_context(rule) else []
        ask = functools.partial(rule, as_validated(tool, call, work.function), *context)
        timeout = min(self._timeout(tool), self._deadline - self._runtime.now())
        in_time, answer = await functions.run(ask, span, timeout)
        if not in_time:
            raise TimeoutError(f"it gave no answer in {timeout:g} s")
        if isinstance(answer, Approved | Denied | ToolResult):
            return await self._carry_out(answer, call)
        # None is pending too, since it is what a function gives when its author forgot to return.
        return None if answer or answer is None or tool.function is None else work

    async def _carry_out(self, decision: Decision, call: ToolCall) -> Plan:
        if (result := decided_result(decision, call)) is not None:
            return result
        # These raise, because an error result would use up the approval.
        tool = self._tools.get(call.name)
        if tool is None:
            raise InvalidRequestError(f"{call.id!r} is approved, but this reply has no tool {call.name!r}")
        if tool.function is None:
            raise InvalidRequestError(
                f"the tool {tool.name!r} has no function: decide {call.id!r} with a ToolResult"
            )
        edited = edited_call(decision, call)
        work = await self._bind(tool, edited)
        if edited is not call and isinstance(work, ToolResult):
            raise InvalidRequestError(f"{call.id!r} cannot run with the approved arguments. {work.text}")
        return work


def _takes_context(rule: Callable[..., Any]) -> bool:
    """Whether an approval function needs a second argument."""
    try:
        inspect.signature(rule).bind(None)
    except TypeError:
        return True
    return False


def _call_key(call: ToolCall) -> str:
    """A key that is equal for calls with the same tool and arguments."""
    return json.dumps([call.name, call.arguments, call.raw_arguments], sort_keys=True, default=str)


def _internal_error(call: ToolCall) -> ToolResult:
    """Log the exception that is being handled. Its text may hold secrets, so the model is not shown it."""
    log.exception("the tool %s raised", call.name)
    return failure(call, "The tool failed with an internal error.")


class _ToolTasks:
    """Runs each call in its own task, so that a stream can yield events with no task group open."""

    def __init__(self, loop: runtime.Runtime, deadline: float) -> None:
        self._runtime = loop
        self._deadline = deadline
        self._cancels: list[Callable[[], object]] = []
        self._finished: deque[int] = deque()
        self._changed = anyio.Event()
        # The calls that wait for the caller's thread. Each starts only while that thread waits for a result,
        # so that the reader of a stream has seen its `started` event by then.
        self._queue: deque[tuple[int, _Work, float, Span]] = deque()
        self._in_caller: int | None = None  # The position of the call that has that thread.
        self.results: dict[int, ToolResult] = {}  # By the position of the call.
        self.running = 0

    def add(self, position: int, work: _Work, timeout: float, parent: Span) -> None:
        self.running += 1
        if functions.runs_in_caller(work.function):
            self.results[position] = failure(work.call, "The call did not run.")
            self._queue.append((position, work, timeout, parent))
        else:
            self._start(position, work, timeout, parent)

    async def next_finished(self) -> int:
        while not self._finished:
            if self._queue and self._in_caller is None:
                self._in_caller = self._queue[0][0]
                self._start(*self._queue.popleft())
            await self._changed.wait()
            self._changed = anyio.Event()
        self.running -= 1
        return self._finished.popleft()

    def cancel(self) -> None:
        self._queue.clear()
        for cancel in self._cancels:
            cancel()

    def _start(self, position: int, work: _Work, timeout: float, parent: Span) -> None:
        async def run() -> None:
            self.results[position], error = await _run(work, span, timeout)
            span.end(self.results[position], error)

        def ended() -> None:
            span.end()  # In case it was cancelled.
            if self._in_caller == position:
                self._in_caller = None
            self._finished.append(position)
            self._changed.set()

        timeout = min(timeout, self._deadline - self._runtime.now())
        span = parent.tool(work.call)
        # A started call always has a result, so that a retry cannot run it again.
        self.results[position] = failure(
            work.call, "The tool was interrupted. It may still have taken effect."
        )
        self._cancels.append(self._runtime.start_task(run, ended))


async def _run(work: _Work, span: Span, timeout: float) -> tuple[ToolResult, BaseException | None]:
    """Return a tool's result, and the exception behind it if it failed."""
    call = work.call
    if timeout <= 0:
        return failure(call, _OUT_OF_TIME), TimeoutError()
    try:
        in_time, value = await functions.run(work.function, span, timeout)
        if not in_time:
            log.warning("the tool %s timed out after %g s", call.name, timeout)
            message = f"The tool timed out after {timeout:g} s. It may still have taken effect."
            return failure(call, message), TimeoutError()
        is_result = isinstance(value, ToolResult)
        return replace(value, call_id=call.id) if is_result else ToolResult(call.id, value), None
    except ToolError as error:
        return failure(call, str(error)), error
    except (Exception, SystemExit) as error:
        return _internal_error(call), error
