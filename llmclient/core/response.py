"""What calls give back."""

import functools
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import msgspec

from llmclient import codec, errors
from llmclient.core.citations import Citation
from llmclient.core.http import Headers
from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolCall, as_content, map_text
from llmclient.core.output import Mismatch, read_output
from llmclient.core.plain import EMPTY, FrozenDict, PlainData, RawReply, fields_of
from llmclient.core.prices import Bill, PriceSource
from llmclient.core.storage import FORMAT as MESSAGES_FORMAT
from llmclient.core.storage import VERSION as MESSAGES_VERSION
from llmclient.core.storage import is_grounded, load_messages
from llmclient.errors import InvalidRequestError, LlmError

T = TypeVar("T", bound=msgspec.Struct)
T_co = TypeVar("T_co", covariant=True)
FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "content_filter", "other"]
Outcome: TypeAlias = Literal["answered", "paused", "failed", "skipped", "lost", "cancelled"]

_ANSWERS = ("response", "partial")  # The fields in which an error holds one.
VERSION = 2  # Of what `Response.to_dict` writes. An answer with no sources or provider's tools is version 1.


class Usage(PlainData, frozen=True, gc=False):
    """Token counts, None where nothing was reported. Input includes the cache; output includes reasoning."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    web_searches: int | None = None  # Those that the provider ran and bills for.
    file_searches: int | None = None

    @property
    def total_tokens(self) -> int | None:
        """Input and output together, or None if neither was reported."""
        sent, made = self.input_tokens, self.output_tokens
        return made if sent is None else sent + (made or 0)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add_counts, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


NO_USAGE = Usage()
_UNUSED = Usage(0, 0)


def add_counts(*counts: int | None) -> int | None:
    """The sum of the counts that were reported, or None if none was."""
    total = None
    for count in counts:
        if count is not None:
            total = count if total is None else total + count
    return total


class TokenLogprob(PlainData, frozen=True, gc=False):
    """A token of an answer, with the natural logarithm of its probability."""

    token: str
    logprob: float
    top: "tuple[TokenLogprob, ...]" = ()  # The likeliest tokens at its place, if `top_logprobs` asked.
    bytes: tuple[int, ...] | None = None  # Its UTF-8, if the provider gave that.


class Note(PlainData, frozen=True, gc=False):
    """One thing that translation moved, rewrote or left out."""

    code: str
    message: str


class Attempt(PlainData, frozen=True, eq=False):
    """One provider's part in a call. `error` is None for the attempt that answered."""

    provider: str
    model: str
    latency_ms: float
    error: LlmError | None
    usage: Usage = NO_USAGE
    outcome: Outcome = "answered"
    tenant: str | None = None
    paid_by: Literal["operator", "tenant"] = "operator"
    bill: Bill | None = None
    call_id: str = ""  # The same for all the attempts of one call, and in its hooks.
    metadata: Mapping[str, Any] = EMPTY  # The call's own.

    @property
    def cost(self) -> Decimal | None:
        """US dollars, or None if unknown. An attempt that the provider turned away is free."""
        cost = None if self.bill is None else self.bill.cost(self.usage)
        is_free = cost is None and self.error is not None and self.usage.total_tokens is None
        return Decimal(0) if is_free else cost

    @property
    def estimated(self) -> bool:
        """It ended before the provider had counted it, so `cost` is the most that it can have cost."""
        return self.bill is not None and self.bill.estimate is not None

    def to_dict(self) -> dict[str, Any]:
        """The fields, `cost` and `estimated`, as JSON values."""
        error = copy(self.error)
        if error is not None:  # It may hold this very attempt, or an answer that no hook has seen.
            error.__dict__ = {
                k: None if k in _ANSWERS else v for k, v in vars(error).items() if k != "attempts"
            }
        return fields_of(msgspec.structs.replace(self, error=error), "cost", "estimated", but=["bill"])

    def __eq__(self, other: object) -> bool:
        """By value, so that an attempt that went through JSON equals the original."""
        return self is other or (isinstance(other, Attempt) and self.to_dict() == other.to_dict())

    def __hash__(self) -> int:
        return hash((self.provider, self.model, self.latency_ms))


def total_cost(attempts: Iterable[Attempt]) -> Decimal | None:
    """The sum over some attempts, or None if any one's cost is unknown."""
    total = Decimal(0)
    for attempt in attempts:
        if (cost := attempt.cost) is None:
            return None
        total += cost
    return total


class Response(PlainData, Generic[T_co], frozen=True):
    """A whole answer. Append `message` to the history to go on with the conversation."""

    message: ChatMessage
    provider: str
    model: str
    latency_ms: float
    finish_reason: FinishReason
    raw_finish_reason: str | None
    usage: Usage
    attempts: tuple[Attempt, ...]
    notes: tuple[Note, ...]
    request_id: str | None
    headers: Mapping[str, str]
    output: T_co
    session: str | None = None  # The id that an agent gateway sent back.
    response_id: str | None = None  # The answer's own id, such as `chatcmpl-...`.
    cached: bool = False  # It came from the response cache, or from an equal call that was in flight.
    raw_reply: RawReply | None = None
    logprobs: tuple[TokenLogprob, ...] | None = None  # None unless they were asked for and given.
    service_tier: str | None = None  # As the reply reports it. The ordinary one is "default".

    @classmethod
    def from_content(cls, content: str, *, provider: str = "", model: str = "") -> "Response[Any]":
        """A finished answer that no provider gave, such as one for a `before` hook to return."""
        message = ChatMessage("assistant", content)
        return Response(message, provider, model, 0.0, "stop", None, _UNUSED, (), (), None, Headers({}), None)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], *, output: object = None) -> "Response[Any]":
        """Read what `to_dict` wrote. `output` stays JSON values, unless you give its type again.

        Raises:
            InvalidRequestError: The data is damaged, is from a newer release, or does not match `output`.
        """
        version = data.get("version") if isinstance(data, Mapping) else None
        if type(version) is not int:
            raise InvalidRequestError("this is not a dict written by Response.to_dict")
        if version > VERSION:
            raise InvalidRequestError(f"the response has format version {version}: upgrade llmclient")
        try:
            response = _read_response(data)
            if output is None or response.output is None:
                return response
            value = read_output(output).validate(codec.to_text(response.output), wrapped=False)
        except Mismatch as mismatch:
            raise InvalidRequestError(
                f"the stored output is not valid: {'; '.join(mismatch.lines)}"
            ) from None
        except (*codec.MALFORMED, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise InvalidRequestError(f"the stored response is damaged: {error!r}") from None
        return msgspec.structs.replace(response, output=value)

    def to_dict(self) -> dict[str, Any]:
        """The fields, `content`, `citations`, `cost` and `raw`, as JSON values. `from_dict` reads them."""
        fields = fields_of(self, "content", "citations", "cost", "raw", but=["raw_reply"])
        return {"version": VERSION if is_grounded([self.message]) else 1, **fields}

    def replace(self, *, content: str | None = None, **fields: Any) -> "Response[Any]":
        """A copy with other text, another whole `message`, or other fields.

        New text keeps the reasoning and the tool calls. All that repeats the old text is dropped, such as
        `raw`, `citations` and `output`. After a hook, the client validates `output` again.
        """
        if content is not None:
            fields["message"] = _with_text(fields.get("message", self.message), content)
        if (message := fields.get("message", self.message)) != self.message:
            fields = dict.fromkeys(_FROM_THE_TEXT) | fields
            if message.citations == self.message.citations and message.text != self.message.text:
                fields["message"] = msgspec.structs.replace(message, citations=())
            if self.finish_reason == "tool_calls" and not message.tool_calls:
                fields.setdefault("finish_reason", "stop")
        return msgspec.structs.replace(self, **fields)

    def map_text(self, change: Callable[[str], str]) -> "Response[Any]":
        """A copy in which `change` has been applied to the text, reasoning, calls, searches and sources."""
        return self.replace(message=map_text(self.message, change))

    @property
    def raw(self) -> Any:
        """The provider's reply as parsed JSON, or a list of frames if it came as a stream.

        It is parsed anew at each read. For `generate_stream` it is None, unless `keep_frames=True`.
        """
        return self.raw_reply and self.raw_reply.parse()

    @property
    def cost(self) -> Decimal | None:
        """US dollars over all attempts, or None if a price is unknown. It is worked out when read."""
        return total_cost(self.attempts) if self.attempts or self.cached or self.usage == _UNUSED else None

    @property
    def content(self) -> str:
        """The answer's text."""
        return self.message.text

    @property
    def citations(self) -> list[Citation]:
        """The answer's sources. Their spans index `content`."""
        return list(self.message.citations)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that the model asks for. None of them has been run."""
        return self.message.tool_calls

    @property
    def reasoning(self) -> str:
        """The reasoning's text, or an empty string."""
        return "".join([part.text for part in self.message.parts if isinstance(part, Reasoning)])


_FROM_THE_TEXT = ("raw_reply", "output", "logprobs")


def _with_text(message: ChatMessage, text: str) -> ChatMessage:
    if not isinstance(text, str):
        raise InvalidRequestError(f"content must be a string, not {type(text).__name__}")
    if text == message.text:
        return message
    parts: list[Part] = [part for part in message.parts if not isinstance(part, Text)]
    first_call = next((at for at, part in enumerate(parts) if isinstance(part, ToolCall)), len(parts))
    if text or not parts:
        parts.insert(first_call, Text(text))
    return ChatMessage(message.role, as_content(parts), message.name)


def _read_response(data: Mapping[str, Any]) -> Response[Any]:
    stored = {"format": MESSAGES_FORMAT, "version": MESSAGES_VERSION, "messages": [data["message"]]}
    raw = data.get("raw")
    return _read_struct(
        Response,
        data,
        message=load_messages(stored)[0],
        attempts=tuple(map(_read_attempt, data["attempts"])),
        headers=Headers(msgspec.convert(data["headers"], dict[str, str])),
        output=data["output"],
        raw_reply=None if raw is None else RawReply(codec.encode_fixing(raw)[0]),
    )


def _read_attempt(data: Mapping[str, Any]) -> Attempt:
    # The cost is kept as it was then, since prices change.
    cost = None if data["cost"] is None else Decimal(data["cost"])
    estimate = msgspec.convert(data["usage"], Usage) if data["estimated"] else None
    return _read_struct(
        Attempt,
        data,
        error=data["error"] and _read_error(data["error"]),
        bill=Bill(PriceSource(None, data["model"]), None, 0.0, cost, estimate=estimate),
        metadata=FrozenDict(data["metadata"]),
    )


def _read_struct(kind: type[T], data: Mapping[str, Any], **given: Any) -> T:
    """`given` has the fields that msgspec cannot read. It reads and checks the others."""
    return kind(**msgspec.structs.asdict(msgspec.convert(data, _without(kind, *given))), **given)


@functools.cache
def _without(kind: type[msgspec.Struct], *names: str) -> type[msgspec.Struct]:
    fields = [field for field in msgspec.structs.fields(kind) if field.name not in names]
    return msgspec.defstruct(kind.__name__, [(field.name, field.type, field.default) for field in fields])


def _read_error(data: Mapping[str, Any]) -> LlmError:
    """Only this package's classes are made, so stored data cannot name any other code to run."""
    kind = getattr(errors, data["type"], None)
    if not (isinstance(kind, type) and issubclass(kind, LlmError)):
        kind = errors.ProviderError if "provider" in data else LlmError
    error: LlmError = kind.__new__(kind, data["message"])
    vars(error).update({k: v for k, v in data.items() if k not in ("type", "message") and k[:1] != "_"})
    return error


class Preview(PlainData, frozen=True):
    """What one provider would be sent. If it would be passed over, `error` says why and `body` is empty."""

    provider: str
    url: str
    headers: dict[str, str]
    body: dict[str, Any]
    notes: tuple[Note, ...]
    error: LlmError | None = None


class Check(PlainData, frozen=True):
    """The result of one tiny call to one provider."""

    provider: str
    model: str
    ok: bool
    latency_ms: float
    error: LlmError | None


class Embeddings(PlainData, frozen=True):
    """One vector for each text, in the texts' order. `provider` is the one that answered the last batch."""

    vectors: list[list[float]]
    provider: str
    model: str
    usage: Usage
    attempts: tuple[Attempt, ...]
    notes: tuple[Note, ...] = ()
    cached: bool = False  # Every vector came from the response cache, or from an equal call in flight.

    @property
    def cost(self) -> Decimal | None:
        """US dollars over all attempts, or None if unknown. It is worked out when read."""
        return total_cost(self.attempts)

    def __repr__(self) -> str:
        shape = f"{len(self.vectors)} x {len(self.vectors[0]) if len(self.vectors) else 0}"
        return f"Embeddings({shape}, provider={self.provider!r}, model={self.model!r})"


class RankedDocument(PlainData, frozen=True):
    """One document, and its place in the list that was given. Each model has its own scale of scores."""

    index: int
    score: float
    document: str


class Reranking(PlainData, frozen=True):
    """Documents by relevance, the best first."""

    results: list[RankedDocument]
    provider: str
    model: str
    usage: Usage
    attempts: tuple[Attempt, ...]
    notes: tuple[Note, ...] = ()

    @property
    def cost(self) -> Decimal | None:
        """US dollars over all attempts, or None if unknown."""
        return total_cost(self.attempts)


class ModelInfo(PlainData, frozen=True):
    """A model that a provider offers. What the provider does not say is None."""

    id: str  # As an adapter takes it.
    provider: str = ""
    display_name: str | None = None
    created: datetime | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    raw: dict[str, object] = msgspec.field(default_factory=dict)  # The provider's own entry.

    def __repr__(self) -> str:
        return f"ModelInfo({self.id!r}, provider={self.provider!r})"

    def __hash__(self) -> int:
        return hash((self.id, self.provider))
