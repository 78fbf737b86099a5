"""The tool calls of a reply: checking their arguments, running them, and pausing for a decision.

Each call of a turn is run, answered with an error, or left pending. Those that run do so concurrently.
"""

import functools
import inspect
import json
import logging
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import anyio
import anyio.to_thread
from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.assistant.values import Decision, Denied, ToolContext, ToolError, ToolProgressEvent
from llmclient.core.messages import ChatMessage, Text, ToolCall, ToolResult
from llmclient.core.output import Mismatch, Output, read_output
from llmclient.core.schemas import follow
from llmclient.core.settings import suggestion
from llmclient.core.tools import Tool
from llmclient.errors import InvalidRequestError

log = logging.getLogger("llmclient")

_CUT_NOTICE = "\n[The result was cut here: it was too long.]"


class ToolRunner:
    """Handles the tool calls of one turn at a time.

    Call `start`, then `next_finished` for as long as `running` is true, and then `finish`.
    """

    def __init__(self, tools: tuple[Tool, ...], options: Mapping[str, Any], deadline: float) -> None:
        self.pending: list[ToolCall] = []
        self._tools = {tool.name: tool for tool in tools}
        self._options = options
        self._deadline = deadline
        self._calls: Sequence[ToolCall] = ()
        self._tasks = _ToolTasks()
        self._failures: Counter[str] = Counter()

    @property
    def running(self) -> bool:
        return self._tasks.running > 0

    @property
    def most_repeated_failure(self) -> int:
        return max(self._failures.values(), default=0)

    def start(
        self, calls: Sequence[ToolCall], decisions: Mapping[str, Decision] | None
    ) -> list[ToolProgressEvent]:
        """Start the calls that can run, and return an event for each.

        `decisions` is None for calls that the model has just made, and a mapping when a reply is resumed.
        """
        plans = [self._plan(call, decisions) for call in calls]
        self._calls = calls
        self.pending = [call for call, plan in zip(calls, plans, strict=True) if plan is None]
        left = self._deadline - runtime.current().now()
        started = []
        for position, (call, plan) in enumerate(zip(calls, plans, strict=True)):
            if isinstance(plan, ToolResult):
                self._tasks.results[position] = plan
            elif plan is not None and left <= 0:
                self._tasks.results[position] = failure(call, "The call did not run: time had run out.")
            elif plan is not None:
                tool = self._tools[call.name]
                timeout = min(tool.timeout or self._options["tool_timeout"], left)
                self._tasks.start(position, tool, call, plan, timeout)
                started.append(ToolProgressEvent(call.id, call.name, "started"))
        return started

    async def next_finished(self) -> ToolProgressEvent:
        tasks = self._tasks
        position = await tasks.next_finished()
        call = self._calls[position]
        return ToolProgressEvent(call.id, call.name, "completed", tasks.results[position].is_error)

    def finish(self) -> list[ToolResult]:
        """Return the turn's results, and cancel any call that is still running."""
        tasks, self._tasks = self._tasks, _ToolTasks()
        tasks.cancel()
        if self._failures or any(result.is_error for result in tasks.results.values()):
            # A failure counts once in a turn, since the model can only repeat one that it has seen.
            failed = {_call_key(self._calls[at]): result.is_error for at, result in tasks.results.items()}
            for identity, is_error in failed.items():
                self._failures[identity] = self._failures[identity] + 1 if is_error else 0
        return list(tasks.results.values())

    def _plan(
        self, call: ToolCall, decisions: Mapping[str, Decision] | None
    ) -> ToolResult | Callable[[], Any] | None:
        """A call's result, or the work that will give it, or None if it must wait for a decision."""
        if decisions is not None:
            # An unanswered call in a history may have run already, so it always needs a decision.
            if call.id not in decisions:
                return None
            if (result := _decided_result(decisions[call.id], call)) is not None:
                return result
        tool = self._tools.get(call.name)
        if tool is None and decisions is not None:  # An error result here would use up the approval.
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
        except Exception:  # One of the tool's own validators raised.
            return _internal_error(call)
        return None if decisions is None and (tool.approval or tool.function is None) else work


def _call_key(call: ToolCall) -> str:
    """A key that is equal for calls with the same tool and arguments."""
    return json.dumps([call.name, call.arguments, call.raw_arguments], sort_keys=True, default=str)


def bind(tool: Tool, call: ToolCall, context: ToolContext[Any]) -> Callable[[], Any]:
    """The tool's function with checked arguments and defaults. Raises `ToolError` for the model to read."""
    if call.arguments is None:
        raise ToolError("The arguments are not a complete JSON object. Call the tool again.")
    try:
        if tool.signature is not None:
            args, keywords = tool.signature.bind(call.arguments, call.arguments_json, context)
        else:
            args, keywords = [], _by_schema(tool, call.arguments)
    except Mismatch as mismatch:
        lines = [
            f"- {line}{_hint(dict(tool.parameters), path)}"
            for line, (path, _) in zip(mismatch.lines, mismatch.problems, strict=True)
        ]
        raise ToolError("\n".join(["The arguments are not valid:", *lines])) from None
    function: Any = tool.function
    return lambda: function(*args, **keywords)


def argument_validator(tool: Tool) -> Output | None:
    """The validator for a tool that has only a JSON schema.

    Returns None if the tool has a typed signature or takes no arguments.
    """
    if tool.signature is not None or tool.parameters == {"type": "object", "properties": {}}:
        return None
    try:
        return read_output(tool.parameters)
    except InvalidRequestError as error:
        raise InvalidRequestError(
            f"the schema of tool {tool.name!r}{str(error).removeprefix('output')}"
        ) from None


def _by_schema(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    """Validate arguments against the tool's JSON schema, and add the schema's defaults."""
    # The arguments are copied through JSON, so that a tool cannot change the history.
    text, check = codec.to_text(arguments), argument_validator(tool)
    checked: dict[str, Any] = check.validate(text, wrapped=False) if check else codec.OBJECT.decode(text)
    if tool.function is not None:
        taken = inspect.signature(tool.function).parameters
        takes_more = any(param.kind is param.VAR_KEYWORD for param in taken.values())
        # The model may not replace the keywords of a `functools.partial`.
        bound = getattr(tool.function, "keywords", ())
        if unknown := [name for name in checked if name in bound or not (takes_more or name in taken)]:
            raise Mismatch(*(((name,), "No such argument") for name in unknown))
    properties = tool.parameters["properties"].items()
    defaults = {
        name: field["default"] for name, field in properties if isinstance(field, dict) and "default" in field
    }
    return codec.OBJECT.decode(codec.encode(defaults)) | checked


def _hint(schema: dict[str, Any], path: tuple[str | int, ...]) -> str:
    """The description of the innermost field on the path that has one."""
    node: Any = schema
    hint = ""
    for step in path:
        found = (
            option.get("items") if isinstance(step, int) else option.get("properties", {}).get(step)
            for option in _alternatives(schema, node)
        )
        node = next((child for child in found if isinstance(child, dict)), node)
        if node is not schema:
            hint = node.get("description") or hint
    return f" ({hint})" if hint else ""


def _alternatives(schema: dict[str, Any], node: Mapping[str, Any]) -> list[Any]:
    """A schema and each member of its `anyOf`, with references followed."""
    members = [member for member in (node, *node.get("anyOf", ())) if isinstance(member, Mapping)]
    targets = [follow(schema, member.get("$ref", "")) for member in members]
    return [
        target if isinstance(target, dict) else member
        for member, target in zip(members, targets, strict=True)
    ]


def failure(call: ToolCall, message: str) -> ToolResult:
    return ToolResult(call.id, message, is_error=True)


def _internal_error(call: ToolCall) -> ToolResult:
    """Log the exception that is being handled. Its text may hold secrets, so the model is not shown it."""
    log.exception("the tool %s raised", call.name)
    return failure(call, "The tool failed with an internal error.")


def truncate_result(result: ToolResult, limit: int) -> ToolResult:
    """Cut a result's text to `limit` bytes, including the notice that says so. Media is kept."""
    texts = [part.text for part in result.parts if isinstance(part, Text)]
    if sum(map(len, texts)) <= limit and len("".join(texts).encode(errors="replace")) <= limit:
        return result
    parts: list[Any] = []
    room = max(0, limit - len(_CUT_NOTICE))
    for part in result.parts:
        if not isinstance(part, Text):
            parts.append(part)
        elif room >= 0:
            data = codec.fix_surrogates(part.text[: room + 1]).encode()
            parts.append(
                part if len(data) <= room else Text(data[:room].decode(errors="ignore") + _CUT_NOTICE)
            )
            room -= len(data)
    return replace(result, content=parts[0].text if isinstance(result.content, str) else tuple(parts))


class _ToolTasks:
    """Runs each call in its own task, so that a stream can yield events with no task group open."""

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

        # A started call always has a result, so that a retry cannot run it again.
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
            return _internal_error(call)


def _is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def _in_thread(work: Callable[[], Any]) -> Any:
    # Each call has its own limiter. In anyio's shared pool of 40 threads, one tenant's slow tools would make
    # the other tenants' tools time out.
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


class CallIds:
    """Keeps call ids unique within a conversation.

    Some servers give the same id to many calls, and a decision that is sent again must not approve a later
    call.
    """

    def __init__(self, history: list[ChatMessage]) -> None:
        self.used = {call.id for message in history for call in message.tool_calls}

    def unique(self, call: ToolCall) -> ToolCall:
        if call.id not in self.used:
            return call
        # Nine letters and digits suit every provider.
        return replace(call, id=codec.digest(call.id, len(self.used))[:9])

    def register(self, message: ChatMessage) -> ChatMessage:
        """Record a new turn's call ids, and return the turn with any reused id replaced."""
        if any(call.id in self.used for call in message.tool_calls):
            parts = [self.unique(part) if isinstance(part, ToolCall) else part for part in message.parts]
            message = replace(message, content=tuple(parts))
        self.used.update(call.id for call in message.tool_calls)
        return message


def unanswered_calls(history: list[ChatMessage]) -> list[ToolCall]:
    """The calls of the last assistant turn that have no result."""
    answered: set[str] = set()
    for message in reversed(history):
        if message.role == "assistant":
            return [call for call in message.tool_calls if call.id not in answered]
        if message.role == "tool":
            answered.update(part.call_id for part in message.parts if isinstance(part, ToolResult))
    return []


def check_decisions(decisions: Mapping[str, Decision], ids: CallIds) -> None:
    """Raise `InvalidRequestError` for a decision of the wrong type, or on an unknown call.

    A decision on a call that already has its result is allowed and ignored, because a retry sends it again.
    """
    for call_id, decision in decisions.items():
        if call_id not in ids.used:
            raise InvalidRequestError(f"decisions names the call {call_id!r}, which is not in the history")
        if not isinstance(decision, bool | Denied | ToolResult):
            raise InvalidRequestError(
                f"the decision on {call_id!r} must be True, Denied(...) or ToolResult(...), "
                f"not {type(decision).__name__}"
            )


def _decided_result(decision: Decision, call: ToolCall) -> ToolResult | None:
    """The result that a decision stands for, or None if it says to run the tool."""
    if decision is True:
        return None
    if isinstance(decision, ToolResult):
        return ToolResult(call.id, decision.content, decision.is_error, decision.cache)
    reason = f" Reason: {decision.reason}" if isinstance(decision, Denied) and decision.reason else ""
    return ToolResult(call.id, f"The call was denied, and did not run.{reason}", is_error=True)
