"""A stream as server-sent events for a browser.

Only the events and fields that `_event_frame` names are sent. An error is sent as a fixed sentence, and
never as its own text.
"""

import json
import logging
import math
import re
from bisect import bisect_left
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple, Self, TypeAlias

import anyio

from llmclient import errors, runtime
from llmclient.assistant.assistant import ReplyStream
from llmclient.assistant.values import InputRequiredEvent, ReplyDoneEvent
from llmclient.core.citations import Citation
from llmclient.core.events import (
    CitationEvent,
    CustomEvent,
    DoneEvent,
    PartialEvent,
    RestartEvent,
    TextEvent,
    ToolProgressEvent,
)
from llmclient.core.policies import is_seconds
from llmclient.errors import InvalidRequestError, LlmError
from llmclient.runtime import Runtime
from llmclient.stream import Stream

__all__ = ["PublicError", "SseStream", "public_error", "to_sse"]

Source: TypeAlias = Stream[Any] | ReplyStream[Any]

_HEARTBEAT = ": heartbeat\n\n"
_GATEWAY_TOOL = re.compile(r"(?:\w+\.)?tool\.(progress|started|completed)")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_WIDE = re.compile("[\U00010000-\U0010ffff]")
_ENDED = ("completed", "done", "failed", "error")

log = logging.getLogger("llmclient")

_READ_AHEAD = 16_384  # Reading pauses while this many bytes are waiting to be sent.


class PublicError(NamedTuple):
    """An error in words that are safe to show. `status` suits a reply that has not yet begun."""

    code: str
    message: str
    status: int


_UNAVAILABLE = PublicError("unavailable", "The assistant is not available right now.", 503)
_INTERNAL = PublicError("internal", "Something went wrong on our side.", 500)
# The first match is used. A wrong key or an unpaid bill concerns only the operator, so a browser sees an
# outage.
_KINDS: dict[type[errors.LlmError], PublicError] = {
    errors.StreamInterruptedError: PublicError("interrupted", "The answer was cut off.", 502),
    errors.BudgetExceededError: PublicError("budget_exceeded", "The usage limit has been reached.", 429),
    errors.RateLimitError: PublicError("rate_limited", "Too many requests. Try again shortly.", 429),
    errors.ProviderTimeoutError: PublicError("timeout", "The answer took too long.", 504),
    errors.ContextLengthError: PublicError("too_long", "The conversation is too long.", 413),
    errors.OutputValidationError: PublicError("invalid_answer", "No usable answer came back.", 502),
    errors.ProviderError: _UNAVAILABLE,
}


def public_error(error: BaseException) -> PublicError:
    """Return a `PublicError` for any exception: a code, a fixed sentence and an HTTP status.

    Nothing is taken from the exception's text, so the result is safe to show. This never raises.
    """
    if isinstance(error, errors.AllProvidersFailedError):
        kinds = set(map(public_error, error.errors))
        return kinds.pop() if len(kinds) == 1 else _UNAVAILABLE
    # These are temporary: other calls have reserved the budget, or it cannot be checked.
    if isinstance(error, errors.BudgetExceededError) and error.code != "budget":
        return _KINDS[errors.RateLimitError] if error.code == "reserved" else _UNAVAILABLE
    return next((public for kind, public in _KINDS.items() if isinstance(error, kind)), _INTERNAL)


class _SentText:
    """The text that a browser has been sent. JavaScript counts a character such as an emoji as two."""

    def __init__(self) -> None:
        self.pieces: list[str] = []  # Those that are not yet counted.
        self._length = 0
        self._wide: list[int] = []  # The index of each such character.

    def start_over(self, text: str) -> None:
        self.pieces, self._length, self._wide = [text], 0, []

    def offset(self, index: int) -> int:
        new, self.pieces = "".join(self.pieces), []
        self._wide += [self._length + found.start() for found in _WIDE.finditer(new)]
        self._length += len(new)
        return index + bisect_left(self._wide, index)


def _earlier_text(source: Source) -> str:
    """Of an assistant's finished steps."""
    earlier = source.messages if isinstance(source, ReplyStream) else []
    return "".join(turn.text for turn in earlier if turn.role == "assistant")


def _citation_frame(citation: Citation, source: Source, sent: _SentText) -> str:
    """Its span indexes all the text that was sent. Only a web URL is sent, since a page will link to it."""
    before = len(_earlier_text(source))
    start, end = (None if at is None else sent.offset(before + at) for at in (citation.start, citation.end))
    url = citation.url if re.match("https?://", citation.url or "", re.IGNORECASE) else None
    fields = {name: getattr(citation, name) for name in ("title", "quote", "document", "page")}
    return _frame("citation", start=start, end=end, url=url, **fields)


def _event_frame(event: object, source: Source, output: bool, sent: _SentText) -> str:
    """The frame for an event, or "" if it is not sent. It is ASCII, so it has no stray line separator."""
    if type(event) is TextEvent:  # This runs for every token, and is much cheaper than `_frame`.
        sent.pieces.append(event.text)
        return f'event: text\ndata: {{"type":"text","text":{encode_basestring_ascii(event.text)}}}\n\n'
    match event:
        case ToolProgressEvent(call_id, name, state, is_error):
            return _frame("tool_progress", call_id=call_id, name=name, state=state, is_error=is_error)
        case CitationEvent(citation):
            return _citation_frame(citation, source, sent)
        case InputRequiredEvent(call):
            return _frame("input_required", call_id=call.id, name=call.name, arguments=call.arguments)
        case RestartEvent():
            # An assistant restarts only the step that failed, so the earlier steps' text is kept.
            sent.start_over(keep := _earlier_text(source))
            return _frame("restart", keep=keep)
        case PartialEvent(value) if output:
            return _frame("partial", value=_as_json(value))
        case DoneEvent(response) | ReplyDoneEvent(response):
            more = {"output": _as_json(response.output)} if output else {}
            return _frame("done", finish_reason=response.finish_reason, **more)
        case CustomEvent(name, dict(data)) if found := _GATEWAY_TOOL.fullmatch(name):
            return _gateway_progress(data.get("tool", data.get("name")), data.get("status", found[1]))
    return ""


def _as_json(value: object) -> object:
    """With the field names of the schema, which partial values have too. A browser cannot parse NaN."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, by_alias=True, inf_nan_mode="null")


def _error_frame(error: BaseException) -> str:
    public = public_error(error)
    return _frame("error", code=public.code, message=public.message)


def _gateway_progress(name: object, status: object) -> str:
    """Send only the tool's name and state, since the rest may hold commands, paths or results."""
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        return ""
    return _frame("tool_progress", name=name, state="completed" if status in _ENDED else "started")


def _frame(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields}, separators=(',', ':'))}\n\n"


class _Relay:
    """Reads a stream in its own task, so that a heartbeat can end a wait without cancelling the read.

    The task has no reference to the `SseStream`, which can therefore be garbage-collected when it is dropped.
    """

    error: BaseException | None = None
    finished = False  # The task has ended, and the stream is closed.
    _stopped = False
    _has_last_frame = False  # The last frame has been written.

    def __init__(self, source: Source, output: bool, runtime: Runtime) -> None:
        self._output = output
        self.runtime = runtime
        self._source = source
        self._frames: list[str] = []
        self._size = 0
        self._has_frames, self._has_room, self._end = anyio.Event(), anyio.Event(), anyio.Event()
        self._cancel = runtime.start_task(self._read, self._ended)

    async def take(self, timeout: float) -> str:
        """All the frames so far, a heartbeat if none comes in time, or "" at the end."""
        if not (self._frames or self.finished):
            self._has_frames = anyio.Event()
            with anyio.move_on_after(timeout) as scope:
                await self._has_frames.wait()
            if scope.cancelled_caught:
                return _HEARTBEAT
        taken = "".join(self._frames)
        self._frames.clear()
        self._size = 0
        self._has_room.set()
        return taken

    def stop(self) -> None:
        """Cancel the reading. The task closes the stream on the event loop's next turn."""
        if not self._stopped:
            self._stopped = True
            self._frames.clear()
            if not self._has_last_frame:
                self._cancel()

    async def wait(self) -> None:
        await self._end.wait()

    async def _read(self) -> None:
        source, frames, sent = self._source, self._frames, _SentText()
        cancelled = anyio.get_cancelled_exc_class()
        try:
            async for event in source:
                if (text := _event_frame(event, source, self._output, sent)) and not self._stopped:
                    frames.append(text)
                    self._has_frames.set()
                    if event.type == "done":
                        self._has_last_frame = True
                        return
                    self._size += len(text)
                    if self._size >= _READ_AHEAD:
                        self._has_room = anyio.Event()
                        await self._has_room.wait()
        except cancelled:
            await source.aclose()
            raise
        except GeneratorExit:  # The event loop has closed, so nothing can be awaited.
            raise
        except BaseException as error:
            self._fail(error)
            await source.aclose()

    def _fail(self, error: BaseException) -> None:
        if self._stopped or self._has_last_frame:
            return
        self._has_last_frame, self.error = True, error
        self._frames.append(_error_frame(error))
        if isinstance(error, LlmError):
            # The error's text is not logged, because a provider may quote the prompt in it.
            log.warning("a stream to a browser ended with %s", type(error).__name__)

    def _ended(self) -> None:
        # Without an error, the browser would take an incomplete answer for a whole one.
        if not self._has_last_frame:
            self._fail(LlmError("the stream was closed or read by someone else before it ended"))
        self.finished = True
        self._has_frames.set()
        self._end.set()


def to_sse(stream: Source, *, heartbeat: float | None = 15, output: bool = False) -> "SseStream":
    """The body of a `text/event-stream` reply, with only what a browser may see.

    Returns an `SseStream`, an async iterator of bytes. Raises `InvalidRequestError` if an argument is wrong.
    A failure of the stream is sent as an `error` event, and is then raised only if it is not an `LlmError`.

    Args:
        stream: From `generate_stream` or `reply_stream`, entered or not. It is closed with the result.
        heartbeat: Seconds of silence after which a comment is sent. None sends none.
        output: Also send typed output: its partial values as they grow, and the valid object with `done`.
    """
    if not isinstance(stream, Stream | ReplyStream):
        raise InvalidRequestError(
            f"to_sse takes what an async generate_stream or reply_stream returns, not {type(stream).__name__}"
        )
    if heartbeat is not None and not is_seconds(heartbeat):
        raise InvalidRequestError(f"heartbeat must be a positive number of seconds, not {heartbeat!r:.60}")
    if not isinstance(output, bool):
        raise InvalidRequestError("to_sse's output is True or False: give the type to the call itself")
    return SseStream(stream, heartbeat or math.inf, output)


class SseStream:
    """Chunks of whole events, of which the last is `done` or `error`.

    Closing, cancelling or dropping it closes the provider's connection. It is a class and not a generator,
    because web frameworks drop an iterator without closing it.
    """

    _relay: _Relay | None = None
    _closed = False

    def __init__(self, source: Source, heartbeat: float, output: bool) -> None:
        self._source = source
        self._output = output
        self._heartbeat = heartbeat

    @property
    def error(self) -> BaseException | None:
        """The exception behind the `error` event, or None if there was none."""
        return self._relay.error if self._relay else None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._closed:
            raise StopAsyncIteration
        relay = self._relay = self._relay or _Relay(self._source, self._output, runtime.current())
        try:
            taken = await relay.take(self._heartbeat)
        except BaseException:
            self._closed = True
            relay.stop()
            raise
        if taken:
            return taken.encode()
        self._closed = True
        if relay.error is not None and not isinstance(relay.error, LlmError):
            # This is a bug, so it should reach the server's log. The browser already has its `error` event.
            raise relay.error
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Close the stream, and wait until it is closed. This is safe to repeat."""
        self._closed = True
        if self._relay is not None:
            self._relay.stop()
            await self._relay.wait()
        await self._source.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if (relay := self._relay) is not None and not relay.finished:
            relay.runtime.call_soon(relay.stop)
