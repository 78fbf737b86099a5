"""The one path of a reply, whole or streamed: compose, trim, call, run tools, repeat."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from llmclient import runtime
from llmclient.assistant.calls import Calls
from llmclient.assistant.compose import Profile, compose
from llmclient.assistant.options import OWN_OPTIONS
from llmclient.assistant.pausing import CallIds, check_decisions, unanswered_calls
from llmclient.assistant.running import capped, failure
from llmclient.assistant.trimming import Window, tokens_in
from llmclient.assistant.values import (
    Decision,
    InputRequiredEvent,
    PromptSize,
    Reply,
    ReplyDoneEvent,
    ReplyEnd,
    ReplyEvent,
)
from llmclient.chain.run import second_reader
from llmclient.client import LlmClient
from llmclient.core.events import DoneEvent, ToolCallEvent
from llmclient.core.messages import ChatMessage, ToolCall, ToolResult, text_bytes
from llmclient.core.response import Attempt, Note, Response
from llmclient.core.tools import tool_bytes
from llmclient.errors import ContextLengthError, LlmError, ProviderError, ProviderTimeoutError
from llmclient.stream import Stream

_SAME_FAILURES = 3  # A model that has made one failing call so many times is stopped.


class Steps:
    """Tools run only between whole answers, so no retry, fallback or restart of a call can repeat one.

    It is no generator, so that it can be closed from another task, or simply dropped.
    """

    reply: Reply[Any] | None = None
    failure: LlmError | None = None  # A copy of what ended it: the error itself would keep this alive.
    closed = _advancing = False
    _calls: Calls | None = None
    _stream: Stream[Any] | None = None  # The step that is being streamed.
    _end: ReplyEnd | None = None
    _text_only = False
    _halved = False  # This step has been refused as too long once.
    _refused: tuple[Attempt, ...] = ()  # The attempts of that refusal.
    _size = PromptSize()

    def __init__(
        self,
        client: LlmClient,
        profile: Profile,
        history: list[ChatMessage],
        options: dict[str, Any],
        live: bool,
    ) -> None:
        self.messages: list[ChatMessage] = []
        self._client = client
        self._profile = profile
        self._history = history
        self._live = live
        self._options = options
        self._passed = {name: value for name, value in options.items() if name not in OWN_OPTIONS}
        self._responses: list[Response[Any]] = []
        self._notes: list[Note] = []
        self._ids = CallIds(history)
        if accept := options.get("accept"):  # It judges the answer, not the calls that lead to it.
            self._passed["accept"] = lambda response: bool(response.tool_calls) or accept(response)
        check_decisions(options.get("decisions", {}), self._ids)

    async def advance(self) -> Sequence[ReplyEvent]:
        """The next events, or none once closed."""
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
                    events = await self._ask(calls)
                else:
                    self.closed, self.reply = True, self.build(self._end)
                    return [*map(InputRequiredEvent, calls.pending), ReplyDoneEvent(self.reply)]
                if events and not self.closed:
                    return events
        except BaseException as error:
            self._stop()
            if isinstance(error, LlmError):
                earlier = [attempt for response in self._responses for attempt in response.attempts]
                error.attempts = (*earlier, *self._refused, *error.attempts)
            with contextlib.suppress(AttributeError):  # A caller's own exception may be frozen.
                error.messages = list(self.messages)  # type: ignore[attr-defined]
            if self._live and isinstance(error, LlmError):
                self.failure = copy(error)
            raise
        finally:
            self._advancing = False
        return []

    async def aclose(self) -> None:
        if self._stop():
            await runtime.sleep(0)  # The tools see their cancellation on the loop's next turn.
        if self._stream is not None:
            await self._stream.aclose()

    def forbid_restarts(self) -> None:
        self._text_only = True
        if self._stream is not None:
            self._stream.iter_text()  # Asking for a stream's text alone is what stops it from restarting.

    def build(self, end: ReplyEnd) -> Reply[Any]:
        last = self._responses[-1] if self._responses else None
        content = self._stream.partial.content if self._stream else last.content if last else ""
        notes = dict.fromkeys(
            [*self._notes, *(note for response in self._responses for note in response.notes)]
        )
        output = last.output if last else None
        pending, responses = tuple(self._calls.pending if self._calls else ()), tuple(self._responses)
        return Reply(content, list(self.messages), end, pending, output, responses, tuple(notes), self._size)

    def _stop(self) -> bool:
        """Give every call that has begun a result, and say whether that cut any short."""
        self.closed = True
        if self._calls is None or not self._calls.running:
            return False
        self._add_results(self._calls.finish())
        return True

    async def _begin(self) -> Sequence[ReplyEvent]:
        options, history = self._options, self._history
        self._now = runtime.current().now
        self._deadline: float = self._now() + options.get("total_timeout", math.inf)
        # With system messages only, the last one is the turn to answer.
        leading = list(takewhile(lambda message: message.role == "system", history[:-1]))
        self._preamble, tools, self._notes = await compose(self._profile, options, leading)
        self._calls = Calls(tools, options, self._deadline)
        self._passed["tools"] = tools
        identity = (options.get("tenant") and options["tenant"].system) or ""
        system = text_bytes(identity) // 4 + sum(map(tokens_in, self._preamble))
        self._size = PromptSize(system, tool_bytes(tools) // 4)
        room = options.get("max_context_tokens", math.inf) - self._size.total
        self._window = Window(options.get("max_turns", math.inf), room)
        for message in history[len(leading) :]:
            self._window.add(message)
        return self._start_calls(self._calls, unanswered_calls(history), options.get("decisions", {}))

    async def _ask(self, calls: Calls) -> Sequence[ReplyEvent]:
        """Call the model, or read on in its answer."""
        try:
            if self._stream is None:
                prompt, options = self._prepare()
                if not self._live:
                    return self._answered(calls, await self._client.generate(prompt, **options))
                self._stream = self._client.generate_stream(prompt, **options)
                if self._text_only:
                    self.forbid_restarts()
            event = await anext(self._stream, None)
        except ProviderError as error:
            too_long = any(isinstance(e, ContextLengthError) for e in getattr(error, "errors", [error]))
            if self._halved or not too_long or not self._window.halve():
                raise
            self._stream, self._halved, self._refused = None, True, error.attempts
            return []
        if event is None or self.closed:
            return []
        if isinstance(event, DoneEvent):
            return self._answered(calls, event.response)
        return [ToolCallEvent(self._ids.unique(event.call)) if isinstance(event, ToolCallEvent) else event]

    def _prepare(self) -> tuple[list[ChatMessage], dict[str, Any]]:
        window, options = self._window, dict(self._passed)
        turns = window.turns()
        # Forced after a result too, the model could never answer, and a retry would repeat a call.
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

    def _answered(self, calls: Calls, response: Response[Any]) -> Sequence[ReplyEvent]:
        message = self._ids.admit(response.message)
        self._responses.append(
            replace(response, message=message, attempts=(*self._refused, *response.attempts))
        )
        self._stream, self._halved, self._refused = None, False, ()
        self._add(message)
        if response.session is not None:
            self._passed["session"] = response.session
        if message.tool_calls and response.finish_reason != "content_filter":
            return self._start_calls(calls, message.tool_calls, None)
        self._add_results([failure(call, "The call did not run.") for call in message.tool_calls])
        self._end = response.finish_reason
        return []

    def _start_calls(
        self, calls: Calls, made: Sequence[ToolCall], decisions: Mapping[str, Decision] | None
    ) -> Sequence[ReplyEvent]:
        if self.closed or not made:
            return []
        started = calls.start(made, decisions)
        if not started:
            self._end_calls(calls)
        return started

    def _end_calls(self, calls: Calls) -> None:
        self._add_results(calls.finish())
        if calls.pending:
            self._end = "input_required"
        elif calls.most_repeated_failure >= _SAME_FAILURES:
            self._notes.append(
                Note("repeated_failure", f"the model made one failing call {_SAME_FAILURES} times")
            )
            self._end = "max_steps"
        elif len(self._responses) >= self._options["max_steps"]:
            self._end = "max_steps"

    def _add_results(self, results: list[ToolResult]) -> None:
        kept = [capped(result, self._options["max_result_bytes"]) for result in results]
        for result, before in zip(kept, results, strict=True):
            if result is not before:
                self._notes.append(Note("result_cut", f"the result of call {result.call_id!r} was cut"))
        if kept:
            self._add(ChatMessage("tool", kept))

    def _add(self, message: ChatMessage) -> None:
        self.messages.append(message)
        self._window.add(message)
