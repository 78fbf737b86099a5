"""A stream that passes through hooks and the response cache.

    run, shared run or stored answer ──▶ a stage for each hook ──▶ ready

The caller sees only what comes out of the last stage. So the partial response and the partial typed values
are made from those events, and not taken from the run.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from llmclient import runtime
from llmclient.calls.chat import NOTHING, Chat
from llmclient.calls.hooks import Hook, HookedCall, call_hook, wrong_return
from llmclient.calls.streaming import ChatRun, with_part_of_it
from llmclient.chain.call import CallContext
from llmclient.chain.run import second_reader
from llmclient.core.citations import Citation
from llmclient.core.events import (
    CitationEvent,
    DoneEvent,
    Event,
    PartialEvent,
    ReasoningEvent,
    RestartEvent,
    TextEvent,
    ToolCallEvent,
    ToolProgressEvent,
    progress_of,
)
from llmclient.core.messages import ChatMessage, Part, ProviderPart, Reasoning, Text, ToolCall, as_content
from llmclient.core.response import Response
from llmclient.core.verbatim import FrameEvent
from llmclient.errors import LlmError, ProviderError, StreamInterruptedError
from llmclient.providers.filters import Partials

if TYPE_CHECKING:
    from llmclient.calls.caching import CachedCalls, SharedAnswer


def events_of(response: Response[Any]) -> Iterator[Event]:
    """The content of a finished answer, as a stream would have given it."""
    for part in response.message.parts:
        if isinstance(part, ToolCall):
            yield ToolCallEvent(part)
        elif isinstance(part, Text | Reasoning) and part.text:
            yield TextEvent(part.text) if isinstance(part, Text) else ReasoningEvent(part.text)
        elif isinstance(part, ProviderPart):
            yield progress_of(part)
    yield from map(CitationEvent, response.message.citations)


class _Transcript:
    """What some events add up to."""

    def __init__(self) -> None:
        self._said: list[str] = []
        self._thought: list[str] = []
        self.calls: list[ToolCall] = []
        self.citations: list[Citation] = []
        self.tool_work: list[ProviderPart] = []

    def add(self, event: Event) -> None:
        if type(event) is TextEvent:
            self._said.append(event.text)
        elif type(event) is ReasoningEvent:
            self._thought.append(event.text)
        elif type(event) is ToolCallEvent:
            self.calls.append(event.call)
        elif type(event) is RestartEvent:
            self._said, self._thought, self.calls, self.citations, self.tool_work = [], [], [], [], []
        elif type(event) is CitationEvent:
            self.citations.append(event.citation)
        elif type(event) is ToolProgressEvent and event.part is not None:
            self.tool_work.append(event.part)

    @property
    def text(self) -> str:
        self._said[:] = ["".join(self._said)]
        return self._said[0]

    def message(self) -> ChatMessage:
        self._thought[:] = ["".join(self._thought)]
        words: list[Part] = [p for p in (Reasoning(self._thought[0]), Text(self.text)) if p.text]
        content = as_content([*self.tool_work, *words, *self.calls]) or ""
        return ChatMessage("assistant", content, None, tuple(self.citations))


class _Filter:
    """The stage of a hook that has `event`. The response follows what it does to text, tools and citations.

    Citations wait for the end, since only then is it known whether the text that they point into has changed.
    """

    def __init__(self, hooked: HookedCall, hook: Hook, event: Callable[..., Any]) -> None:
        self._hooked, self._hook, self._event = hooked, hook, event
        self._given, self._passed = _Transcript(), _Transcript()

    async def push(self, event: Event, out: list[Event]) -> None:
        if type(event) is FrameEvent:  # It would carry the text past the hook.
            return
        value = await call_hook(self._event, self._hooked.call, event)
        self._given.add(event)
        for passed in (event,) if value is None else self._read(value, event):
            if type(passed) is not DoneEvent:
                self._passed.add(passed)
                if type(passed) is not CitationEvent:
                    out.append(passed)
        if type(event) is DoneEvent:
            response = await self._finish(event.response)
            if response.content == self._passed.text:
                out += map(CitationEvent, response.citations)
            out.append(DoneEvent(response))

    def _read(self, value: Any, given: Event) -> list[Event]:
        events = list(value) if isinstance(value, list | tuple) else [value]
        for event in events:
            if not isinstance(event, Event):
                raise wrong_return(self._hook, "event", event, "None, an event or a list of events")
            if type(event) is DoneEvent and event is not given:
                raise wrong_return(self._hook, "event", event, "the one that it was given, and use `after`")
        # Without its restart, two answers would be read as one.
        return [given, *events] if type(given) is RestartEvent and given not in events else events

    async def _finish(self, response: Response[Any]) -> Response[Any]:
        passed, given, message = self._passed, self._given, response.message
        if passed.calls != given.calls:
            parts: list[Part] = [part for part in message.parts if not isinstance(part, ToolCall)]
            message = replace(message, content=as_content([*parts, *passed.calls]) or "")
        if passed.tool_work != given.tool_work:
            parts = [part for part in message.parts if not isinstance(part, ProviderPart)]
            # Unsigned, since what goes back to the provider would still hold all that the hook took out.
            work = [replace(part, replay=None) for part in passed.tool_work]
            message = replace(message, content=as_content([*work, *parts]) or "")
        if passed.citations != given.citations:
            message = replace(message, citations=tuple(passed.citations))
        if message is not response.message:
            response = response.replace(message=message)
        if passed.text != given.text:
            response = response.replace(content=passed.text)
        judged: Response[Any] = await self._hooked.after(self._hooked.with_output(response), [self._hook])
        return judged


class _Hold:
    """The stage of a hook that has `after` but no `event`. Nothing passes until it has judged the whole."""

    def __init__(self, hooked: HookedCall, hook: Hook) -> None:
        self._hooked, self._hook = hooked, hook
        self._held: list[Event] = []

    async def push(self, event: Event, out: list[Event]) -> None:
        if type(event) is RestartEvent:
            self._held.clear()
        elif type(event) is FrameEvent:  # It may hold more than the response that the hook judges.
            return
        elif type(event) is not DoneEvent:
            self._held.append(event)
        else:
            judged = await self._hooked.after(event.response, [self._hook])
            out += self._held if judged.message == event.response.message else events_of(judged)
            out.append(DoneEvent(judged))


class Relay:
    """A `Source`. Nothing happens until the first `advance`."""

    result: Response[Any] | None = None
    failure: LlmError | None = None
    closed = False

    _inner: "ChatRun | SharedAnswer | None" = None
    _runtime: runtime.Runtime | None = None  # Until it has started.
    _partials: Partials | None = None
    _advancing = _restarts_forbidden = _is_held = _has_given = False

    def __init__(
        self,
        call: CallContext,
        messages: list[ChatMessage],
        hooked: HookedCall | None,
        cache_for: Callable[[CallContext], "CachedCalls | None"],
    ) -> None:
        self.ready: deque[Event] = deque()
        self._call, self._messages, self._hooked, self._cache_for = call, messages, hooked, cache_for
        self._stages: list[_Filter | _Hold] = []
        self._taken = _Transcript()
        self._uncounted: deque[Event] = deque()  # Those that were made ready, and are not yet in `_taken`.

    @property
    def may_restart(self) -> bool:
        return self._call.policy.get("on_interrupt") == "restart" and not self._is_held

    def forbid_restarts(self) -> None:
        self._restarts_forbidden = True
        if isinstance(self._inner, ChatRun) and not self._is_held:
            self._inner.forbid_restarts()

    def partial(self) -> Response[Any]:
        while len(self._uncounted) > len(self.ready):
            self._taken.add(self._uncounted.popleft())
        if self.result is not None and len(self.ready) <= 1:
            return self.result
        return self._with_message(self._taken.message())

    async def advance(self) -> None:
        if self._advancing:
            raise second_reader()
        failure: BaseException | None = None
        try:
            self._advancing = True
            while not (self.closed or await self._step()):
                pass
        except BaseException as error:
            failure = self._as_seen(error)
            if isinstance(failure, LlmError):
                self.failure = copy(failure)
            self.close(failure)
            if not isinstance(error, Exception):
                raise
        finally:
            self._advancing = False
        # After the last events, this is left to the read that finds none, so that `ended` holds nothing back.
        if self._hooked is not None and self.closed and (failure is not None or not self.ready):
            await self._hooked.wait_until_ended()
        if failure is not None:
            raise failure  # Out here, so that it has no context that holds what a hook kept back.

    def close(self, error: BaseException | None = None) -> None:
        self.closed = True
        if self._inner is not None:
            self._inner.close()
        if self._hooked is not None and self._runtime is not None:
            self._hooked.end(self.result or error or self._hooked.cancellation())

    async def aclose(self) -> None:
        self.closed = True
        try:
            if self._inner is not None:
                await self._inner.aclose()
        finally:
            self.close()
        if self._hooked is not None:
            await self._hooked.wait_until_ended()

    def abandon(self) -> None:
        if self._runtime is not None and not self.closed:
            self._runtime.call_soon(self.close)

    async def _step(self) -> bool:
        """Pass on the next events, and say whether any came through."""
        if self._inner is None:
            events = await self._open()
        else:
            await self._inner.advance()
            events = list(self._inner.ready)
            self._inner.ready.clear()
        for stage in self._stages:
            given, events = events, []
            for event in given:
                if type(event) is not PartialEvent:
                    await stage.push(event, events)
        if events and not self.closed:
            await self._give(events)
        return bool(events)

    async def _open(self) -> list[Event]:
        """Run `before`, and find who answers. Return the events of an answer that is already whole."""
        self._runtime, answer = runtime.current(), None
        frames: Sequence[Event] = ()
        if (hooked := self._hooked) is not None:
            answer = await hooked.before()
            self._call, self._messages = hooked.context, hooked.subject()
            for hook in hooked.hooks.all:
                if hook.event is not None:
                    self._stages.append(_Filter(hooked, hook, hook.event))
                elif hook.after is not None:
                    self._stages.append(_Hold(hooked, hook))
                    self._is_held = True
        call = self._call
        if self._is_held:  # The caller has seen nothing, so any failure may fall back.
            call.policy["on_interrupt"] = "restart"
        if answer is None and not self.closed:
            if (cache := self._cache_for(call)) is not None:
                found = await cache.stream(call, self._messages)
                if isinstance(found, tuple):
                    answer, frames = found
                else:
                    self._inner = found
            else:
                self._inner = ChatRun(Chat(call, self._messages, streaming=True))
        if self.closed:  # By another task, meanwhile.
            self.close()
        elif self._restarts_forbidden:
            self.forbid_restarts()
        return [] if answer is None else [*frames, *events_of(answer), DoneEvent(answer)]

    async def _give(self, events: list[Event]) -> None:
        if "output" in self._call.policy and (self._stages or self._inner is None):
            events = list(self._with_partials(events))
        for event in events if self._restarts_forbidden else ():
            if type(event) is RestartEvent:
                error = event.error
                raise StreamInterruptedError(error, NOTHING) if isinstance(error, ProviderError) else error
        if type(last := events[-1]) is DoneEvent:
            if self._inner is not None and not isinstance(self._inner, ChatRun):
                await self._inner.keep()
            if self.closed:
                return
            self.result = last.response
            self.close()
        self._has_given = True
        self._uncounted += events
        self.ready += events

    def _with_partials(self, events: list[Event]) -> Iterator[Event]:
        for event in events:
            follows_tool = (
                type(event) is ToolProgressEvent
                and self._partials is not None
                and not self._partials.has_value
            )
            if self._partials is None or type(event) is RestartEvent or follows_tool:
                self._partials = Partials((self._inner or self._call).output_is_wrapped)
            if type(event) is DoneEvent and (value := self._partials.parse()):
                yield value
            yield event
            if type(event) is TextEvent and (value := self._partials.feed(event.text)):
                yield value

    def _with_message(self, message: ChatMessage) -> Response[Any]:
        response = self.result or (NOTHING if self._inner is None else self._inner.partial())
        return with_part_of_it(response, message)

    def _as_seen(self, error: BaseException) -> BaseException:
        """An interruption tells of the content that the caller was given, and of none that was kept back."""
        if not isinstance(error, StreamInterruptedError) or not isinstance(error.__cause__, ProviderError):
            return error
        seen = copy(error.__cause__)
        if self._has_given:
            everything = deepcopy(self._taken)
            for event in self._uncounted:
                everything.add(event)
            seen = StreamInterruptedError(error.__cause__, self._with_message(everything.message()))
        seen.attempts = error.attempts or tuple(self._call.attempts)
        return seen
