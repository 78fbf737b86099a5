"""The assistant, and the loop behind its replies.

Whole and streamed replies take the same path: compose the prompt, trim the history, call the model, run
the tools that it asks for, and repeat. One model call is a step.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import takewhile
from typing import Annotated, Any, Generic, Self, TypeVar, Unpack, overload

from msgspec.structs import replace

from llmclient import runtime
from llmclient.assistant.memory import MemoryDirectory
from llmclient.assistant.prompt import AssistantSetup, HistoryWindow, compose, tokens_in
from llmclient.assistant.skills import SkillLibrary
from llmclient.assistant.tools import (
    CallIds,
    ToolRunner,
    argument_validator,
    check_decisions,
    failure,
    truncate_result,
    unanswered_calls,
)
from llmclient.assistant.values import (
    Decision,
    InputRequiredEvent,
    PromptSize,
    Reply,
    ReplyDoneEvent,
    ReplyEnd,
    ReplyEvent,
)
from llmclient.calls.options import OPTIONS, Options
from llmclient.chain.run import second_reader
from llmclient.client import LlmClient
from llmclient.core.events import DoneEvent, ToolCallEvent
from llmclient.core.messages import ChatMessage, ToolCall, ToolResult, text_bytes
from llmclient.core.prompt import Prompt, read_prompt
from llmclient.core.response import Attempt, Note, Response
from llmclient.core.settings import COUNT, SECONDS, TEXT, Option, declared, must_be, read_options
from llmclient.core.tools import Tool, ToolLike, read_tools, tool, tool_bytes
from llmclient.errors import (
    ConfigurationError,
    ContextLengthError,
    InvalidRequestError,
    LlmError,
    ProviderError,
    ProviderTimeoutError,
)
from llmclient.stream import Stream, TextStream, unfinished

_MAX_SAME_FAILURES = 3  # The reply ends when the same call has failed this many times.

T_co = TypeVar("T_co", covariant=True)

T = TypeVar("T")
# These defaults of the client are also needed by the reply loop.
_INHERITED = ("tenant", "accept", "tool_choice")


def _read_runnable(tools: Any) -> tuple[Tool, ...]:
    """Read `tools` as `generate` does, but keep each function so that it can be run."""
    if isinstance(tools, list | tuple):
        tools = [tool(item) if callable(item) and not isinstance(item, Tool) else item for item in tools]
    read = read_tools(tools)
    for each in read:
        argument_validator(each)  # This finds a broken schema before a model call is paid for.
    return read


class ReplyOptions(Options, total=False):
    """The keywords of `reply` and `reply_stream`. `system` and `tools` add to the assistant's own."""

    background: Annotated[str | None, Option(TEXT)]
    skill: Annotated[str | None, Option(TEXT)]
    deps: Annotated[Any, Option(lambda value: value)]
    decisions: Annotated[
        Mapping[str, Decision] | None,
        Option(must_be("a dict keyed by call id", lambda value: isinstance(value, Mapping))),
    ]
    max_steps: Annotated[int | None, Option(COUNT)]
    max_turns: Annotated[int | None, Option(COUNT)]
    max_context_tokens: Annotated[int | None, Option(COUNT)]
    tool_timeout: Annotated[float | None, Option(SECONDS)]
    max_result_bytes: Annotated[int | None, Option(COUNT)]


REPLY_OPTIONS = {**OPTIONS, **declared(ReplyOptions), "tools": Option(_read_runnable)}
# The assistant handles these options itself, and passes the rest to the client.
OWN_OPTIONS = {
    name: option
    for name, option in REPLY_OPTIONS.items()
    if name not in OPTIONS or name in ("system", "tools")
}


class ReplyLoop:
    """The state of one reply, which `advance` moves forward.

    Tools run only between whole answers, so a retry, fallback or restart of a model call never repeats one.
    This is a class and not a generator, so that another task can close it and a caller can simply drop it.
    """

    reply: Reply[Any] | None = None
    # This is a copy, because the original's traceback would keep this object alive.
    failure: LlmError | None = None
    closed = _advancing = False
    _calls: ToolRunner | None = None
    _stream: Stream[Any] | None = None  # The step that is being streamed.
    _end: ReplyEnd | None = None
    _text_only = False
    _halved = False  # Whether this step's history was halved after a "too long" error.
    _too_long_attempts: tuple[Attempt, ...] = ()  # The attempts that ended in that error.
    _size = PromptSize()

    def __init__(
        self,
        client: LlmClient,
        setup: AssistantSetup,
        history: list[ChatMessage],
        options: dict[str, Any],
        streaming: bool,
    ) -> None:
        self.messages: list[ChatMessage] = []
        self._client = client
        self._setup = setup
        self._history = history
        self._streaming = streaming
        self._options = options
        self._call_options = {name: value for name, value in options.items() if name not in OWN_OPTIONS}
        self._responses: list[Response[Any]] = []
        self._notes: list[Note] = []
        self._ids = CallIds(history)
        # `accept` judges the final answer, and not the tool calls that lead to it.
        if accept := options.get("accept"):
            self._call_options["accept"] = lambda response: bool(response.tool_calls) or accept(response)
        check_decisions(options.get("decisions", {}), self._ids)

    async def advance(self) -> Sequence[ReplyEvent]:
        """Run until there are events, and return them. The list is empty once the loop is closed."""
        if self._advancing:
            raise second_reader()
        try:
            self._advancing = True
            while not self.closed:
                calls = self._calls
                if calls is None:
                    events = await self._begin()
                elif calls.running:
                    events = [await calls.next_finished()]
                    if not calls.running:
                        self._end_calls(calls)
                elif self._end is None:
                    events = await self._call_model(calls)
                else:
                    self.closed, self.reply = True, self.build(self._end)
                    return [*map(InputRequiredEvent, calls.pending), ReplyDoneEvent(self.reply)]
                if events and not self.closed:
                    return events
        except BaseException as error:
            self._stop()
            if isinstance(error, LlmError):
                earlier = [attempt for response in self._responses for attempt in response.attempts]
                error.attempts = (*earlier, *self._too_long_attempts, *error.attempts)
            with contextlib.suppress(AttributeError):  # A caller's own exception may be frozen.
                error.messages = list(self.messages)  # type: ignore[attr-defined]
            if self._streaming and isinstance(error, LlmError):
                self.failure = copy(error)
            raise
        finally:
            self._advancing = False
        return []

    async def aclose(self) -> None:
        """Cancel the running tools, and close the model's stream."""
        if self._stop():
            await runtime.sleep(0)  # The tools see their cancellation on the loop's next turn.
        if self._stream is not None:
            await self._stream.aclose()

    def forbid_restarts(self) -> None:
        self._text_only = True
        if self._stream is not None:
            self._stream.iter_text()  # Asking for a stream's text alone is what stops it from restarting.

    def build(self, end: ReplyEnd) -> Reply[Any]:
        """The reply as it stands, with this finish reason."""
        last = self._responses[-1] if self._responses else None
        content = self._stream.partial.content if self._stream else last.content if last else ""
        notes = dict.fromkeys(
            [*self._notes, *(note for response in self._responses for note in response.notes)]
        )
        output = last.output if last else None
        pending, responses = tuple(self._calls.pending if self._calls else ()), tuple(self._responses)
        return Reply(content, list(self.messages), end, pending, output, responses, tuple(notes), self._size)

    def _stop(self) -> bool:
        """Close the loop and give every started call a result. Return whether any was cancelled."""
        self.closed = True
        if self._calls is None or not self._calls.running:
            return False
        self._add_results(self._calls.finish())
        return True

    async def _begin(self) -> Sequence[ReplyEvent]:
        """Compose the prompt, and start the calls in the history that now have a decision."""
        options, history = self._options, self._history
        self._now = runtime.current().now
        self._deadline: float = self._now() + options.get("total_timeout", math.inf)
        # With system messages only, the last one is the turn to answer.
        leading = list(takewhile(lambda message: message.role == "system", history[:-1]))
        self._preamble, tools, self._notes = await compose(self._setup, options, leading)
        self._calls = ToolRunner(tools, options, self._deadline)
        self._call_options["tools"] = tools
        identity = (options.get("tenant") and options["tenant"].system) or ""
        system = text_bytes(identity) // 4 + sum(map(tokens_in, self._preamble))
        self._size = PromptSize(system, tool_bytes(tools) // 4)
        room = options.get("max_context_tokens", math.inf) - self._size.total
        self._window = HistoryWindow(options.get("max_turns", math.inf), room)
        for message in history[len(leading) :]:
            self._window.add(message)
        return self._start_calls(self._calls, unanswered_calls(history), options.get("decisions", {}))

    async def _call_model(self, calls: ToolRunner) -> Sequence[ReplyEvent]:
        """Call the model, or read the next event of the answer that is being streamed."""
        try:
            if self._stream is None:
                prompt, options = self._prepare()
                if not self._streaming:
                    return self._on_response(calls, await self._client.generate(prompt, **options))
                self._stream = self._client.generate_stream(prompt, **options)
                if self._text_only:
                    self.forbid_restarts()
            event = await anext(self._stream, None)
        except ProviderError as error:
            too_long = any(isinstance(e, ContextLengthError) for e in getattr(error, "errors", [error]))
            if self._halved or not too_long or not self._window.halve():
                raise
            self._stream, self._halved, self._too_long_attempts = None, True, error.attempts
            return []
        if event is None or self.closed:
            return []
        if isinstance(event, DoneEvent):
            return self._on_response(calls, event.response)
        return [ToolCallEvent(self._ids.unique(event.call)) if isinstance(event, ToolCallEvent) else event]

    def _prepare(self) -> tuple[list[ChatMessage], dict[str, Any]]:
        """The prompt and the options for the next model call."""
        window, options = self._window, dict(self._call_options)
        turns = window.turns()
        # A forced tool choice ends once there is a result. Otherwise the model could never answer, and a
        # retry would repeat a call.
        if turns[-1].role == "tool" and options.get("tool_choice", "none") != "none":
            options["tool_choice"] = "auto"
        if self._deadline < math.inf:
            if (left := self._deadline - self._now()) <= 0:
                raise ProviderTimeoutError("the reply's total_timeout ran out", code="total_timeout")
            options["total_timeout"] = left
        self._size = PromptSize(self._size.system, self._size.tools, window.tokens)
        self._notes = [note for note in self._notes if not note.code.startswith("history_")]
        if window.dropped:
            self._notes.append(Note("history_trimmed", f"the oldest {window.dropped} turns were left out"))
        if window.is_over:
            self._notes.append(
                Note("history_over_limit", "what cannot be trimmed is over the limit by itself")
            )
        return [*self._preamble, *turns], options

    def _on_response(self, calls: ToolRunner, response: Response[Any]) -> Sequence[ReplyEvent]:
        """Record a whole answer, and either start its tool calls or end the reply."""
        message = self._ids.register(response.message)
        self._responses.append(
            replace(response, message=message, attempts=(*self._too_long_attempts, *response.attempts))
        )
        self._stream, self._halved, self._too_long_attempts = None, False, ()
        self._add(message)
        if response.session is not None:
            self._call_options["session"] = response.session
        if message.tool_calls and response.finish_reason != "content_filter":
            return self._start_calls(calls, message.tool_calls, None)
        self._add_results([failure(call, "The call did not run.") for call in message.tool_calls])
        self._end = response.finish_reason
        return []

    def _start_calls(
        self, calls: ToolRunner, made: Sequence[ToolCall], decisions: Mapping[str, Decision] | None
    ) -> Sequence[ReplyEvent]:
        if self.closed or not made:
            return []
        started = calls.start(made, decisions)
        if not started:
            self._end_calls(calls)
        return started

    def _end_calls(self, calls: ToolRunner) -> None:
        """Record a turn's tool results, and end the reply if it must pause or has reached a limit."""
        self._add_results(calls.finish())
        if calls.pending:
            self._end = "input_required"
        elif calls.most_repeated_failure >= _MAX_SAME_FAILURES:
            self._notes.append(
                Note("repeated_failure", f"the model made one failing call {_MAX_SAME_FAILURES} times")
            )
            self._end = "max_steps"
        elif len(self._responses) >= self._options["max_steps"]:
            self._end = "max_steps"

    def _add_results(self, results: list[ToolResult]) -> None:
        kept = [truncate_result(result, self._options["max_result_bytes"]) for result in results]
        for result, before in zip(kept, results, strict=True):
            if result is not before:
                self._notes.append(Note("result_cut", f"the result of call {result.call_id!r} was cut"))
        if kept:
            self._add(ChatMessage("tool", kept))

    def _add(self, message: ChatMessage) -> None:
        self.messages.append(message)
        self._window.add(message)


class ReplyStream(Generic[T_co]):
    """The events of all steps of one reply, and one `done` at the end.

    Entering `async with` waits for the first event. Leaving it closes the connection and cancels the tools.
    """

    def __init__(self, loop: ReplyLoop) -> None:
        self._loop = loop
        self._pending: list[ReplyEvent] = []  # Unread events, in reverse order.
        self._closed_by_caller = False

    async def __aenter__(self) -> Self:
        if not self._pending:
            self._pending = [*reversed(await self._loop.advance())]
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ReplyEvent:
        if not self._pending:
            if self._loop.closed and self._loop.reply is None and not self._closed_by_caller:
                # Without an error, the caller would take an incomplete reply for a whole one.
                error = copy(self._loop.failure) or LlmError("the reply had already failed or been cancelled")
                error.messages = self.messages
                raise error
            self._pending = [*reversed(await self._loop.advance())]
            if not self._pending:
                raise StopAsyncIteration
        return self._pending.pop()

    def iter_text(self) -> TextStream:
        """Iterate over the text of all steps, without the other events.

        Text cannot be taken back, so a step that would have restarted raises `StreamInterruptedError`.
        """
        self._loop.forbid_restarts()
        return TextStream(self)

    @property
    def response(self) -> Reply[T_co]:
        """The whole reply. Raises `LlmError` until the stream has been read to its end."""
        if self._loop.reply is None:
            raise unfinished(self._loop.closed)
        return self._loop.reply

    reply = response

    @property
    def partial(self) -> Reply[T_co]:
        """The reply so far. Its `finish_reason` is `other` until the end."""
        return self._loop.reply or self._loop.build("other")

    @property
    def messages(self) -> list[ChatMessage]:
        """The turns that are complete. Keep them if you leave early, so that no tool runs twice."""
        return list(self._loop.messages)

    async def aclose(self) -> None:
        """Close the connection and cancel the tools. This is safe to repeat."""
        self._pending, self._closed_by_caller = [], True
        await self._loop.aclose()


class Assistant:
    """Answers one turn of a conversation, running tools as the model asks. It holds no conversation.

    The constructor raises `ConfigurationError` if an argument is wrong.

    Args:
        client: Makes the calls.
        system: The assistant's own instructions.
        tools: Typed functions, `tool(...)` values, or `Tool` values with no function, which pause the reply.
        skills: Where `skill=` is looked up.
        memory: Where each tenant's notes are kept.
        max_steps: The most model calls in one reply.
        max_turns: The most messages of history to send, system messages aside.
        max_context_tokens: The most tokens to send, as estimated, with system text and tools.
        tool_timeout: Seconds for each tool call.
        max_result_bytes: A tool's result is cut to this.
    """

    def __init__(
        self,
        client: LlmClient,
        *,
        system: str | None = None,
        tools: Sequence[ToolLike] = (),
        skills: SkillLibrary | None = None,
        memory: MemoryDirectory | None = None,
        max_steps: int = 10,
        max_turns: int | None = None,
        max_context_tokens: int | None = None,
        tool_timeout: float = 60,
        max_result_bytes: int = 8000,
    ) -> None:
        for value, kind in ((client, LlmClient), (skills, SkillLibrary), (memory, MemoryDirectory)):
            if not isinstance(value, kind) and (value is not None or kind is LlmClient):
                raise ConfigurationError(f"expected {kind.__name__}, not {type(value).__name__}")
        given = {
            "system": system,
            "tools": tools,
            "max_steps": max_steps or 0,
            "max_turns": max_turns,
            "max_context_tokens": max_context_tokens,
            "tool_timeout": tool_timeout or 0,
            "max_result_bytes": max_result_bytes or 0,
        }
        try:
            self._limits = read_options(given, REPLY_OPTIONS)
        except InvalidRequestError as error:
            raise ConfigurationError(str(error)) from None
        self._client = client
        defaults = client.defaults
        self._setup = AssistantSetup(
            self._limits.pop("system", None),
            self._limits.pop("tools", ()),
            skills,
            memory,
            defaults.get("system"),
        )
        self._limits |= {name: defaults[name] for name in _INHERITED if name in defaults}

    @overload
    async def reply(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[ReplyOptions]
    ) -> Reply[None]: ...
    @overload
    async def reply(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[ReplyOptions]
    ) -> Reply[T]: ...
    @overload
    async def reply(
        self, prompt: Prompt, *, output: object, **options: Unpack[ReplyOptions]
    ) -> Reply[Any]: ...
    async def reply(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[ReplyOptions]
    ) -> Reply[Any]:
        """Answer the conversation in `prompt`, running the tools that the model asks for.

        Returns a `Reply`, whose `messages` extend the history. If a call needs a decision, its
        `finish_reason` is `input_required` and the call is in `pending`: call again with `decisions=`.

        Raises what `LlmClient.generate` raises, `InvalidRequestError` for a wrong decision or skill name, and
        `ConfigurationError` for a skill that cannot be loaded. An error from a reply that has begun has the
        turns so far as `.messages`. A tool's exception is not raised: the model is told that the tool failed.
        """
        loop = self._start(prompt, {**options, "output": output}, streaming=False)
        while loop.reply is None:
            await loop.advance()
        return loop.reply

    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[ReplyOptions]
    ) -> ReplyStream[None]: ...
    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[ReplyOptions]
    ) -> ReplyStream[T]: ...
    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: object, **options: Unpack[ReplyOptions]
    ) -> ReplyStream[Any]: ...
    def reply_stream(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[ReplyOptions]
    ) -> ReplyStream[Any]:
        """Answer as `reply` does, and return a `ReplyStream` of the events.

        A wrong prompt or option raises at once. Nothing is sent until the stream is entered or iterated,
        which is where the other errors of `reply` are raised.
        """
        return ReplyStream(self._start(prompt, {**options, "output": output}, streaming=True))

    def _start(self, prompt: Prompt, options: dict[str, Any], streaming: bool) -> ReplyLoop:
        read = {**self._limits, **read_options(options, REPLY_OPTIONS)}
        # The budget is checked now, because a resumed reply runs tools before it calls the model.
        self._client._check_budget(read)
        return ReplyLoop(self._client, self._setup, read_prompt(prompt), read, streaming)
