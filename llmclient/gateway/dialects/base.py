"""What each dialect provides, and what their writers share."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgspec

from llmclient import codec
from llmclient.core.citations import Citation
from llmclient.core.events import CitationEvent, Event, ReasoningEvent, TextEvent, ToolProgressEvent
from llmclient.core.messages import (
    Media,
    Part,
    ProviderPart,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    Text,
)
from llmclient.core.response import Response
from llmclient.core.verbatim import FrameEvent
from llmclient.gateway.dialects.reading import Reading
from llmclient.gateway.refusals import Refusal
from llmclient.gateway.seals import Sealer


def encode(value: Any) -> bytes:
    return codec.encode_fixing(value)[0]


def frame(data: bytes, name: str = "") -> bytes:
    """One server-sent event. A line break in JSON is only spacing, and would end the event's data."""
    data = data.replace(b"\n", b" ").replace(b"\r", b" ")
    return b"event: %s\ndata: %s\n\n" % (name.encode(), data) if name else b"data: %s\n\n" % data


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def query_of(call: ProviderToolCall) -> str:
    """What a web search asked. Some providers run several queries as one search."""
    asked = call.arguments.get("query") or call.arguments.get("queries") or ""
    return "; ".join(map(str, asked)) if isinstance(asked, list) else str(asked)


class Writer:
    """Writes one answer of any provider in this dialect. A whole reply is a stream whose frames are not kept.

    Tool calls are written last, since a signature that they need may come only with the answer's end.
    """

    def __init__(self, reading: Reading, model: str, so_far: Callable[[], Sequence[Part]]) -> None:
        self.reading, self.model = reading, model
        self.so_far = so_far  # The answer's parts, with the signatures that have come.
        self.sealer = Sealer()
        self.frames: list[bytes] = []
        self._searches: dict[str, ProviderToolCall] = {}

    def start(self) -> None:
        """Write what opens a stream."""

    def text(self, piece: str) -> None:
        raise NotImplementedError

    def reasoning(self, piece: str) -> None:
        raise NotImplementedError

    def media(self, media: Media) -> None:
        raise NotImplementedError

    def citation(self, citation: Citation) -> None:
        """A source of text that has been written. Its span counts from the start of the answer."""

    def search(self, call: ProviderToolCall, result: ProviderToolResult) -> None:
        """A finished web search. The work of a provider's other tools is only in the seal."""

    def finish(self, response: Response[Any]) -> dict[str, Any]:
        """Write the calls and the ending, and return the whole reply."""
        raise NotImplementedError

    def error(self, refusal: Refusal) -> None:
        raise NotImplementedError

    def event(self, event: Event) -> None:
        if type(event) is TextEvent:
            self.text(event.text)
        elif type(event) is ReasoningEvent:
            self.reasoning(event.text)
        elif type(event) is CitationEvent:
            self.citation(event.citation)
        elif type(event) is ToolProgressEvent and event.part is not None:
            self._provider_part(event.part)

    def _provider_part(self, part: ProviderPart) -> None:
        if isinstance(part, ProviderToolCall):
            self._searches[part.id] = part
        elif part.name == "web_search" and part.call_id in self._searches:
            self.search(self._searches.pop(part.call_id), part)

    def end(self, response: Response[Any]) -> dict[str, Any]:
        for part in response.message.parts:
            if isinstance(part, Media):
                self.media(part)
        return self.finish(response)

    def whole(self, response: Response[Any]) -> dict[str, Any]:
        """As in a stream, each citation follows the text that it covers."""
        total, written = len(response.content), 0
        waiting = deque(sorted(response.citations, key=lambda citation: citation.end or total))
        for part in response.message.parts:
            if isinstance(part, Text):
                start, end = written, written + len(part.text)
                while written < end:
                    stop = min(end, max(written + 1, waiting[0].end or total)) if waiting else end
                    self.text(part.text[written - start : stop - start])
                    written = stop
                    while waiting and (waiting[0].end or total) <= written:
                        self.citation(waiting.popleft())
            elif isinstance(part, Reasoning) and part.text:
                self.reasoning(part.text)
            elif isinstance(part, ProviderPart):
                self._provider_part(part)
        return self.end(response)


class _Typed(msgspec.Struct):
    type: Any = None


_TYPED = msgspec.json.Decoder(_Typed)


class Copier:
    """Passes on the frames of a provider of this dialect.

    The closing frame waits until the client has accepted the answer, so that a failed one never looks whole.
    """

    closing: ClassVar[tuple[str, ...]] = ()
    _held = b""
    _count = 0

    def __init__(self, reading: Reading, dialect: "Dialect") -> None:
        self.reading, self._dialect = reading, dialect
        self.frames: list[bytes] = []

    def event(self, event: Event) -> None:
        if type(event) is FrameEvent and event.data.lstrip().startswith(b"{"):
            self._count += 1
            self.copy(event.name, event.data)

    def copy(self, name: str, data: bytes) -> None:
        if name in ("", "message"):  # SDKs go by the name, which some servers leave out.
            try:
                kind = codec.decode(data, _TYPED).type
            except codec.MALFORMED:
                return
            name = kind if isinstance(kind, str) and kind.isprintable() else ""
        self.pass_on(name, data)

    def pass_on(self, name: str, data: bytes) -> None:
        if name in self.closing:
            self._held = frame(data, name)
        else:
            self.frames.append(frame(data, name))

    def end(self, response: Response[Any]) -> None:
        self.frames.append(self._held)

    def error(self, refusal: Refusal) -> None:
        self.frames.append(self._dialect.error_frame(refusal, self._count))


class Dialect:
    """One format, as callers speak it."""

    format: ClassVar[str]
    headers: ClassVar[tuple[str, ...]] = ()  # All of the caller's that reach a provider.
    heartbeat: ClassVar[bytes] = b": keep-alive\n\n"
    writer: ClassVar[type[Writer]]
    copier: ClassVar[type[Copier]]

    def read(self, reading: Reading) -> None:
        """Take all the fields that have a translation."""
        raise NotImplementedError

    def copy_reply(self, raw: dict[str, Any]) -> dict[str, Any] | None:
        """A provider's whole reply as it is passed on, or None if it is not in this format after all."""
        raise NotImplementedError

    def error(self, refusal: Refusal) -> dict[str, Any]:
        """The error's envelope. This one is OpenAI's."""
        status = refusal.status
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
        kind = "insufficient_quota" if refusal.code == "insufficient_quota" else kind
        return {"error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}}

    def error_frame(self, refusal: Refusal, place: int = 0) -> bytes:
        return frame(encode(self.error(refusal)))
