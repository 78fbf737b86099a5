"""Decoders: from a chat reply's bytes to a `Draft`, whole or streamed, and from any other body to a value."""

import contextlib
import re
from collections.abc import Callable
from types import UnionType
from typing import Any, Generic, TypeVar

import msgspec

from llmclient import codec
from llmclient.core.plain import RawReply
from llmclient.errors import InvalidResponseError, ProviderError
from llmclient.framing import Framer, ServerSentEvents, WholeBody
from llmclient.providers.draft import Draft
from llmclient.providers.failures import classify, parse_or_text, read_failure
from llmclient.providers.report import ReplyReport
from llmclient.translate.request import Request

T = TypeVar("T")

KEEPALIVE = re.compile(rb"(.*[._-])?(ping|pong|pulse|heart.?beat|keep.?alive|noop)", re.IGNORECASE)
_LONGEST_ERROR = 65_536
_MAY_BE_FAILURE = re.compile(rb'"(error|base_resp|success)"')  # Gateways send errors under status 200.
_BOM = b"\xef\xbb\xbf"
# What code that trusts a reply's shape raises when the shape is wrong.
_WRONG_SHAPE = (*codec.MALFORMED, TypeError, AttributeError, LookupError)


def reader(shape: type[T] | UnionType) -> msgspec.json.Decoder[T]:
    """Not strict, since some gateways write a count as `11.0` or `"11"`."""
    return msgspec.json.Decoder(shape, strict=False, float_hook=codec.keep_digits)


def malformed(what: str, code: str | None = "malformed") -> InvalidResponseError:
    return InvalidResponseError(what, code=code)


class Decoder:
    """Reads one reply. Override `on_event`, and call `self.draft.finish(...)` at the closing event.

    A whole body goes to `on_body`, which by default reads it as a stream of one event.
    """

    _head = b""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.draft = Draft(request)
        self.ended = False  # Nothing more is needed from the connection.
        self._framer: Any = None  # A Framer, once the first bytes have chosen one.
        self._whole = False
        self._frames: list[tuple[bytes, bytes]] | None = [] if request.keeps_frames else None

    @property
    def report(self) -> ReplyReport:
        return self.draft

    @property
    def raw_reply(self) -> RawReply | None:
        """What has come, if it was kept."""
        return RawReply(self._frames[0][1] if self._whole else self._frames) if self._frames else None

    def take_frames(self) -> list[tuple[bytes, bytes]]:
        """Remove and return the frames that have been kept. A whole body is not a frame."""
        if self._whole or not self._frames:
            return []
        frames, self._frames = self._frames, []
        return frames

    def on_event(self, name: bytes, data: bytes) -> None:
        """Read one frame of a stream. `name` is empty where the framing has none."""
        raise NotImplementedError

    def on_body(self, data: bytes) -> None:
        """Read a reply that is not streamed."""
        self.on_event(b"", data)

    def on_end(self) -> None:
        """The reply has ended, cleanly or not. A format whose closing event is optional finishes here."""

    def is_foreign(self, event: dict[str, Any]) -> bool:
        """Whether a streamed event that failed to decode is of a type that this format has no use for."""
        return False

    def framer(self, head: bytes) -> Framer:
        """Choose the framing from the first bytes: gateways mislabel bodies, and some ignore `stream`."""
        return WholeBody() if head[0] in b"{[" else ServerSentEvents()

    def feed(self, chunk: bytes) -> None:
        """Read the next bytes, or the end if there are none. Raises only `ProviderError`."""
        try:
            if self._framer is None and not (chunk := self._begin(chunk)):
                return
            for name, data in self._framer.feed(chunk):
                if self._frames is not None:
                    self._frames.append((name, data))
                try:
                    if self._whole:
                        self._on_whole(data)
                    elif name == b"error":
                        self._on_error(data)
                    else:
                        self.on_event(name, data)
                except codec.MALFORMED:
                    if stated := read_failure(data, unanswered=self._whole):
                        raise stated from None
                    if not self._is_filler(data):
                        raise
                if self.draft.finish_reason is not None:
                    self.ended = True
                    return
            if not chunk and not self.salvage():
                raise malformed("the reply ended before its closing event", "truncated")
            return
        except ProviderError as error:
            # A reply that holds no answer often says why, in words of the vendor's own.
            unexplained = error.code == "no_answer" and self._whole
            failure = (unexplained and read_failure(data, unanswered=True)) or error
        except _WRONG_SHAPE as error:
            failure = _wrong_shape(error)
        raise failure  # Out here, so that no exception that quotes the reply is attached.

    def salvage(self) -> bool:
        """The connection has nothing more. Say whether the answer is whole all the same."""
        if self.draft.finish_reason is None:
            self.on_end()
        self.ended = self.draft.finish_reason is not None
        return self.ended

    def _begin(self, chunk: bytes) -> bytes:
        """Choose the framing, and give all the bytes so far. With too few to tell by, hold them."""
        head = (self._head + chunk).removeprefix(_BOM).lstrip()
        if not chunk:
            raise malformed("the reply is empty", "truncated")
        if head == _BOM[: len(head)]:
            self._head = head
            return b""
        _refuse_page(head)
        self._framer = self.framer(head)
        self._whole = type(self._framer) is WholeBody
        return head

    def _on_error(self, data: bytes) -> None:
        """An event named `error` is a failure in every format. A decoder may know more of what it holds."""
        with contextlib.suppress(*_WRONG_SHAPE):
            self.on_event(b"error", data)
        raise classify(parse_or_text(data))

    def _on_whole(self, data: bytes) -> None:
        self.on_body(data)
        if self.draft.finish_reason is None and not self.salvage():
            raise malformed("the reply holds no answer", "no_answer")

    def _is_filler(self, data: bytes) -> bool:
        """Proxies add frames of their own. Any other unreadable frame may be lost text, so it is an error."""
        if self._whole:
            return False
        data = data.strip()
        if len(data) < 40 and (data == b"[DONE]" or KEEPALIVE.fullmatch(data)):
            return True
        event = codec.decode(data, codec.OBJECT)
        return isinstance(event.get("type"), str) and not event.get("error") and self.is_foreign(event)


class BodyDecoder(Generic[T]):
    """Collects a whole body, as it is, and gives it to `read`, which may note the usage on the report."""

    value: T

    def __init__(self, read: Callable[[bytes, ReplyReport], T]) -> None:
        self.report = ReplyReport()
        self.ended = False
        self._read = read
        self._framer = WholeBody()

    def feed(self, chunk: bytes) -> None:
        for _, body in self._framer.feed(chunk):
            self.value = self._read(body, self.report)
            self.ended = self.report.is_final = True

    def salvage(self) -> bool:
        return self.ended


def read_json(body: bytes, read: Callable[[bytes], T]) -> T:
    """What `read` makes of a body that should be JSON. Raises only `ProviderError`."""
    body = body.removeprefix(_BOM).lstrip()
    if not body:
        raise malformed("the reply is empty", "truncated")
    _refuse_page(body)
    is_short = len(body) < _LONGEST_ERROR
    failure = read_failure(body) if is_short and _MAY_BE_FAILURE.search(body) else None
    if failure is None:
        try:
            return read(body)
        except _WRONG_SHAPE as error:
            failure = (read_failure(body, unanswered=True) if is_short else None) or _wrong_shape(error)
    raise failure  # Out here, so that no exception that quotes the reply is attached.


def _refuse_page(head: bytes) -> None:
    if head.startswith(b"<"):
        raise malformed("the reply is an HTML or XML page, not an answer")


def _wrong_shape(error: Exception) -> InvalidResponseError:
    cause = type(error).__name__ if isinstance(error, UnicodeError | LookupError) else str(error)[:200]
    return malformed(f"the reply is not valid for this format: {cause}")
