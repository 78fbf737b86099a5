"""What calls give back."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import msgspec

from llmclient.core.messages import ChatMessage, Reasoning, ToolCall
from llmclient.core.prices import Bill
from llmclient.errors import LlmError

T_co = TypeVar("T_co", covariant=True)
FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "content_filter", "other"]
Outcome: TypeAlias = Literal["answered", "failed", "skipped", "lost", "cancelled"]


class Usage(msgspec.Struct, frozen=True, gc=False):
    """Token counts, None where nothing was reported. Input includes the cache; output includes reasoning."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    @property
    def total_tokens(self) -> int | None:
        """Input and output together, or None if neither was reported."""
        sent, made = self.input_tokens, self.output_tokens
        return made if sent is None else sent + (made or 0)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add_counts, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))


NO_USAGE = Usage()


def add_counts(*counts: int | None) -> int | None:
    """The sum of the counts that were reported, or None if none was."""
    total = None
    for count in counts:
        if count is not None:
            total = count if total is None else total + count
    return total


class Note(msgspec.Struct, frozen=True, gc=False):
    """One thing that translation moved, rewrote or left out."""

    code: str
    message: str


class Attempt(msgspec.Struct, frozen=True):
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


def total_cost(attempts: Iterable[Attempt]) -> Decimal | None:
    """The sum over some attempts, or None if any one's cost is unknown."""
    total = Decimal(0)
    for attempt in attempts:
        if (cost := attempt.cost) is None:
            return None
        total += cost
    return total


class Response(msgspec.Struct, Generic[T_co], frozen=True):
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

    @property
    def cost(self) -> Decimal | None:
        """US dollars over all attempts, or None if a price is unknown. It is worked out when read."""
        return total_cost(self.attempts) if self.attempts else None

    @property
    def content(self) -> str:
        """The answer's text."""
        return self.message.text

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that the model asks for. None of them has been run."""
        return self.message.tool_calls

    @property
    def reasoning(self) -> str:
        """The reasoning's text, or an empty string."""
        return "".join([part.text for part in self.message.parts if isinstance(part, Reasoning)])


class Preview(msgspec.Struct, frozen=True):
    """What one provider would be sent. If it would be passed over, `error` says why and `body` is empty."""

    provider: str
    url: str
    headers: dict[str, str]
    body: dict[str, Any]
    notes: tuple[Note, ...]
    error: LlmError | None = None


class Check(msgspec.Struct, frozen=True):
    """The result of one tiny call to one provider."""

    provider: str
    model: str
    ok: bool
    latency_ms: float
    error: LlmError | None


class Embeddings(msgspec.Struct, frozen=True):
    """One vector for each text, in the texts' order. `provider` is the one that answered the last batch."""

    vectors: list[list[float]]
    provider: str
    model: str
    usage: Usage
    attempts: tuple[Attempt, ...]
    notes: tuple[Note, ...] = ()

    @property
    def cost(self) -> Decimal | None:
        """US dollars over all attempts, or None if unknown. It is worked out when read."""
        return total_cost(self.attempts)

    def __repr__(self) -> str:
        shape = f"{len(self.vectors)} x {len(self.vectors[0]) if self.vectors else 0}"
        return f"Embeddings({shape}, provider={self.provider!r}, model={self.model!r})"


class ModelInfo(msgspec.Struct, frozen=True):
    """A model that a provider offers. What the provider does not say is None."""

    id: str  # As an adapter takes it.
    provider: str = ""
    display_name: str | None = None
    created: datetime | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    raw: dict[str, object] = {}  # The provider's own entry.

    def __repr__(self) -> str:
        return f"ModelInfo({self.id!r}, provider={self.provider!r})"

    def __hash__(self) -> int:
        return hash((self.id, self.provider))
