"""What each dialect provides, and what their writers share."""

import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgspec

from llmclient import codec
from llmclient.core.events import Event, ReasoningEvent, TextEvent
from llmclient.core.messages import Media, Part, Reasoning, Text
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


class Writer:
    """Writes one answer of any provider in this dialect. A whole reply is a stream whose frames are not kept.

    Tool calls are written last, since a signature that they need may come only with the answer's end.
    """

    def __init__(self, reading: Reading, model: str, so_far: Callable[[], Sequence[Part]]) -> None:
        self.reading, self.model = reading, model
        self.so_far = so_far  # The answer's parts, with the signatures that have come.
        self.sealer = Sealer()
        self.frames: list[bytes] = []

    def start(self) -> None:
        """Write what opens a stream."""

    def text(self, piece: str) -> None:
        raise NotImplementedError

    def reasoning(self, piece: str) -> None:
        raise NotImplementedError

    def media(self, media: Media) -> None:
        raise NotImplementedError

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

    def end(self, response: Response[Any]) -> dict[str, Any]:
        for part in response.message.parts:
            if isinstance(part, Media):
                self.media(part)
        return self.finish(response)

    def whole(self, response: Response[Any]) -> dict[str, Any]:
        for part in response.message.parts:
            if isinstance(part, Text) and part.text:
                self.text(part.text)
            elif isinstance(part, Reasoning) and part.text:
                self.reasoning(part.text)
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
