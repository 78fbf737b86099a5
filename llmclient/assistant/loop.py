"""The loop behind a reply.

Whole and streamed replies take the same path: compose the prompt, trim the history, call the model, run
the tools that it asks for, and repeat. One model call, with the tools that it asks for, is a step.
"""

import contextlib
import functools
import math
from collections.abc import Awaitable, Sequence
from copy import copy
from itertools import takewhile
from typing import Any, TypeVar

import anyio
from msgspec.structs import replace

from llmclient import runtime
from llmclient.assistant import functions
from llmclient.assistant.decisions import CallIds, check_decisions, unanswered_calls, user_spoke_last
from llmclient.assistant.history import HistoryWindow, tokens_in
from llmclient.assistant.options import OWN_OPTIONS
from llmclient.assistant.prompt import AssistantSetup, compose
from llmclient.assistant.results import failure
from llmclient.assistant.tools import Plan, ToolRunner
from llmclient.assistant.values import (
    InputRequiredEvent,
    PromptSize,
    Reply,
    ReplyDoneEvent,
    ReplyEnd,
    ReplyEvent,
)
from llmclient.chain.run import second_reader
from llmclient.client import LlmClient
from llmclient.core.citations import Citation
from llmclient.core.events import CitationEvent, DoneEvent, ToolCallEvent
from llmclient.core.messages import ChatMessage, ToolCall, ToolResult, documents_in, text_bytes
from llmclient.core.response import Attempt, Note, Response
from llmclient.core.tools import runnable, tool_bytes
from llmclient.errors import (
    ConfigurationError,
    ContextLengthError,
    LlmError,
    ProviderError,
    ProviderTimeoutError,
)
from llmclient.stream import Stream
from llmclient.telemetry import NO_SPAN, Span, reply_span

T = TypeVar("T")

_MAX_SAME_FAILURES = 3  # The reply ends when the same call has failed this many times.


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
    _unplanned: Sequence[ToolCall] = ()  # The calls of the last answer, until they are started.
    _waiting: anyio.CancelScope | None = None  # Lets another task end a wait for the user's own function.
    _prompt: Sequence[ChatMessage] = ()  # Of the step that is under way.
    _span = _step_span = NO_SPAN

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

    async def complete(self) -> Reply[Any]:
        """Return the whole reply, or raise its error."""
        while self.reply is None:
            await self.advance()
        return self.reply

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
                elif self._unplanned:
                    events = await self._unless_closed(self._start_new_calls(calls))
                elif self._end is None:
                    events = await self._call_model()
                else:
                    self.closed, self.reply = True, self.build(self._end)
                    self._end_spans(self.reply, None)
                    return [*map(InputRequiredEvent, calls.pending), ReplyDoneEvent(self.reply)]
                if events and not self.closed:
                    return events
        except BaseException as error:
            self.stop(error)
            if isinstance(error, LlmError):
                earlier = [attempt for response in self._responses for attempt in response.attempts]
                error.attempts = (*earlier, *self._too_long_attempts, *error.attempts)
            self.attach_messages(error)
            if self._streaming and isinstance(error, LlmError):
                self.failure = copy(error)
            raise
        finally:
            self._advancing = False
        return []

    async def aclose(self) -> None:
        """Cancel the running tools, and close the model's stream."""
        if self.stop():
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

    def attach_messages(self, error: BaseException) -> None:
        """Give an error the turns so far, so that the caller's next try runs no tool twice."""
        with contextlib.suppress(AttributeError):  # A caller's own exception may be frozen.
            error.messages = list(self.messages)  # type: ignore[attr-defined]

    def stop(self, error: BaseException | None = None) -> bool:
        """Close the loop and give every started call a result. Return whether any was cancelled."""
        self.closed = True
        self._end_spans(None, error)
        if self._waiting is not None:
            self._waiting.cancel()
        self._refuse(self._unplanned)
        if self._calls is None or not self._calls.running:
            return False
        self._add_results(self._calls.finish(self._notes))
        return True

    def _end_spans(self, reply: Reply[Any] | None, error: BaseException | None) -> None:
        self._step_span.end(reply and reply.responses and reply.responses[-1], error)
        self._span.end(reply, error)

    async def _unless_closed(self, work: Awaitable[Sequence[T]]) -> Sequence[T]:
        """Return what `work` gives, or nothing if another task closes the loop first."""
        try:
            with anyio.CancelScope() as self._waiting:
                return await work
            return []
        finally:
            self._waiting = None

    async def _begin(self) -> Sequence[ReplyEvent]:
        """Compose the prompt, and start the calls in the history that now have a decision."""
        options, history = self._options, self._history
        self._span = reply_span(self._client._services.observer, options.get("tenant"))
        self._now = runtime.current().now
        self._deadline: float = self._now() + options.get("total_timeout", math.inf)
        # With system messages only, the last one is the turn to answer.
        leading = list(takewhile(lambda message: message.role == "system", history[:-1]))
        self._preamble, tools, self._notes = await compose(self._setup, options, leading)
        self._calls = calls = ToolRunner(tools, options, self._deadline)
        self._call_options["tools"] = tools
        identity = (options.get("tenant") and options["tenant"].system) or ""
        system = text_bytes(identity) // 4 + sum(map(tokens_in, self._preamble))
        self._size = PromptSize(system, tool_bytes(runnable(tools)) // 4)
        room = options.get("max_context_tokens", math.inf) - self._size.total
        self._window = HistoryWindow(history[len(leading) :], options.get("max_turns", math.inf), room)
        self._user_spoke_last = user_spoke_last(history)
        unanswered, decisions = unanswered_calls(history), options.get("decisions", {})
        plans = [
            await calls.plan_resumed(call, decisions.get(call.id), self._user_spoke_last)
            for call in unanswered
        ]
        return self._start_calls(calls, unanswered, plans, self._span)

    async def _call_model(self) -> Sequence[ReplyEvent]:
        """Call the model, or read the next event of the answer that is being streamed."""
        if self._stream is None:
            prompt, options = await self._prepare()
            self._prompt = prompt
            if self.closed:
                return []
        try:
            if self._stream is not None:
                event = await anext(self._stream, None)
            else:
                with self._step_span.current():
                    if not self._streaming:
                        return self._on_response(await self._client.generate(prompt, **options))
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
            return self._on_response(event.response)
        if isinstance(event, CitationEvent):
            return [CitationEvent(*self._renumbered([event.citation]))]
        return [ToolCallEvent(self._ids.unique(event.call)) if isinstance(event, ToolCallEvent) else event]

    async def _prepare(self) -> tuple[list[ChatMessage], dict[str, Any]]:
        """Begin a step, and return the prompt and the options for its model call."""
        if not self._halved:
            self._step_span.end(self._responses and self._responses[-1])
            self._step_span = self._span.step(len(self._responses) + 1)
        window, options = self._window, dict(self._call_options)
        if "summarize" in self._options:
            turns = await self._unless_closed(window.fit(self._summarize))
        else:
            turns = await window.fit(None)
        # A forced tool choice ends once the user's turn has led to a result. Otherwise the model could never
        # answer, and a retry would repeat a call.
        has_result = turns and turns[-1].role == "tool" and (self._responses or not self._user_spoke_last)
        if has_result and options.get("tool_choice", "none") != "none":
            options["tool_choice"] = "auto"
        if self._deadline < math.inf:
            options["total_timeout"] = self._time_left()
        self._size = PromptSize(self._size.system, self._size.tools, window.tokens)
        self._notes = [note for note in self._notes if not note.code.startswith("history_")] + window.notes()
        return [*self._preamble, *turns], options

    def _time_left(self) -> float:
        if (left := self._deadline - self._now()) <= 0:
            raise _out_of_time()
        return left

    async def _summarize(self, messages: list[ChatMessage]) -> str:
        summarize = functools.partial(self._options["summarize"], messages)
        in_time, summary = await functions.run(summarize, self._step_span, self._time_left())
        if not in_time:
            raise _out_of_time()
        if not isinstance(summary, str):
            raise ConfigurationError(f"summarize must return a string, not {type(summary).__name__}")
        return summary

    def _on_response(self, response: Response[Any]) -> Sequence[ReplyEvent]:
        """Record a whole answer, and end the reply unless it has tool calls to run."""
        message = self._ids.register(response.message)
        if message.citations:
            message = replace(message, citations=self._renumbered(message.citations))
        self._responses.append(
            replace(response, message=message, attempts=(*self._too_long_attempts, *response.attempts))
        )
        self._stream, self._halved, self._too_long_attempts = None, False, ()
        self._add(message)
        if response.session is not None:
            self._call_options["session"] = response.session
        if message.tool_calls and response.finish_reason != "content_filter":
            self._unplanned = message.tool_calls
        else:
            self._refuse(message.tool_calls)
            self._end = response.finish_reason
        return []

    def _renumbered(self, citations: Sequence[Citation]) -> tuple[Citation, ...]:
        """Count documents as the caller does, in the whole history. Trimming may have left some out."""
        if all(citation.document is None for citation in citations):
            return tuple(citations)
        whole = enumerate(documents_in([*self._history, *self.messages]))
        numbers = {id(document): number for number, document in whole}
        sent = {at: numbers.get(id(document)) for at, document in enumerate(documents_in(self._prompt))}
        return tuple(
            c if c.document is None else replace(c, document=sent.get(c.document)) for c in citations
        )

    def _refuse(self, calls: Sequence[ToolCall]) -> None:
        self._unplanned = ()
        self._add_results([failure(call, "The call did not run.") for call in calls])

    async def _start_new_calls(self, calls: ToolRunner) -> Sequence[ReplyEvent]:
        made = self._unplanned
        plans = [await calls.plan(call, self._step_span) for call in made]
        self._unplanned = ()
        return self._start_calls(calls, made, plans, self._step_span)

    def _start_calls(
        self, calls: ToolRunner, made: Sequence[ToolCall], plans: Sequence[Plan], span: Span
    ) -> Sequence[ReplyEvent]:
        if self.closed or not made:
            return []
        started = calls.start(made, plans, span)
        if not started:
            self._end_calls(calls)
        return started

    def _end_calls(self, calls: ToolRunner) -> None:
        """Record a turn's tool results, and end the reply if it must pause or has reached a limit."""
        self._add_results(calls.finish(self._notes))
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
        if results:
            self._add(ChatMessage("tool", results))

    def _add(self, message: ChatMessage) -> None:
        self.messages.append(message)
        self._window.add(message)


def _out_of_time() -> ProviderTimeoutError:
    return ProviderTimeoutError("the reply's total_timeout ran out", code="total_timeout")
