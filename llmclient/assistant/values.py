"""What an assistant takes and gives."""

from collections.abc import Awaitable, Callable, Mapping
from decimal import Decimal
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar

import msgspec

from llmclient.core.citations import Citation
from llmclient.core.events import (
    CitationEvent,
    CustomEvent,
    PartialEvent,
    ReasoningEvent,
    RestartEvent,
    TextEvent,
    ToolCallEvent,
    ToolProgressEvent,
)
from llmclient.core.messages import ChatMessage, ToolCall, ToolResult
from llmclient.core.plain import PlainData, fields_of
from llmclient.core.response import Attempt, FinishReason, Note, Response, Usage, total_cost
from llmclient.core.tools import Injected
from llmclient.errors import InvalidRequestError
from llmclient.tenants.tenant import Tenant

T_co = TypeVar("T_co", covariant=True)
ReplyEnd: TypeAlias = FinishReason | Literal["max_steps", "input_required"]

_VERSION = 1  # Of what `Reply.to_dict` writes.


class ToolContext(Injected, Generic[T_co]):
    """A tool's parameter of this type is filled in, and hidden from the model."""

    __slots__ = ("call_id", "deps", "tenant")

    def __init__(self, tenant: Tenant | None, deps: T_co, call_id: str) -> None:
        self.tenant = tenant
        self.deps = deps
        self.call_id = call_id


class ToolError(Exception):
    """Raise this in a tool to tell the model what went wrong. Any other exception's text is kept from it."""


class Denied(msgspec.Struct, frozen=True):
    """The decision not to run a pending call. The model is told the reason."""

    reason: str = ""


class Approved(msgspec.Struct, frozen=True):
    """The decision to run a call. `arguments` replace all of the model's, and the model is told so."""

    arguments: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.arguments, Mapping | None):
            raise InvalidRequestError(
                f"approved arguments must be a dict, not {type(self.arguments).__name__}"
            )


Decision: TypeAlias = bool | Approved | Denied | ToolResult
Summarizer: TypeAlias = Callable[[list[ChatMessage]], str | Awaitable[str]]


class PromptSize(PlainData, frozen=True):
    """How the last prompt divides, in tokens estimated at four bytes each."""

    system: int = 0
    tools: int = 0
    history: int = 0

    @property
    def total(self) -> int:
        """The tokens of the system prompt, the tools and the history together."""
        return self.system + self.tools + self.history


class Reply(PlainData, Generic[T_co], frozen=True):
    """All that one turn of the conversation added. Extend the history with `messages`."""

    content: str  # The text of the model's last turn.
    messages: list[ChatMessage]
    finish_reason: ReplyEnd
    pending: tuple[ToolCall, ...]  # Calls that wait for a decision.
    output: T_co | None  # None unless the model gave its final answer.
    responses: tuple[Response[Any], ...]  # One for each step.
    notes: tuple[Note, ...]
    prompt_size: PromptSize

    def to_dict(self) -> dict[str, Any]:
        """The fields, `citations`, `usage`, `cost`, `provider`, `model` and `session`, as JSON values."""
        properties = ("citations", "usage", "cost", "provider", "model", "session")
        return {"version": _VERSION, **fields_of(self, *properties)}

    @property
    def citations(self) -> list[Citation]:
        """The sources of `content`. Each earlier step's are in its response."""
        is_last = self.responses and self.responses[-1].content == self.content
        return self.responses[-1].citations if is_last else []

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """The attempts of all steps, in order."""
        return tuple(attempt for response in self.responses for attempt in response.attempts)

    @property
    def usage(self) -> Usage:
        """The sum over all steps."""
        return sum((response.usage for response in self.responses), Usage())

    @property
    def cost(self) -> Decimal | None:
        """US dollars over all attempts of all steps, or None if a price is unknown."""
        return total_cost(self.attempts)

    @property
    def provider(self) -> str | None:
        """The provider that answered the last step, or None if no model was called."""
        return self.responses[-1].provider if self.responses else None

    @property
    def model(self) -> str | None:
        """The model of the last step, or None if no model was called."""
        return self.responses[-1].model if self.responses else None

    @property
    def session(self) -> str | None:
        """The id that an agent gateway sent back in the last step."""
        return self.responses[-1].session if self.responses else None


class InputRequiredEvent(PlainData, frozen=True):
    """A call waits for a decision."""

    type: ClassVar[Literal["input_required"]] = "input_required"
    call: ToolCall


class ReplyDoneEvent(PlainData, frozen=True):
    """The last event, with the whole reply."""

    type: ClassVar[Literal["done"]] = "done"
    response: Reply[Any]

    @property
    def reply(self) -> Reply[Any]:
        return self.response


ReplyEvent: TypeAlias = (
    TextEvent
    | ReasoningEvent
    | ToolCallEvent
    | CitationEvent
    | CustomEvent
    | PartialEvent
    | RestartEvent
    | ToolProgressEvent
    | InputRequiredEvent
    | ReplyDoneEvent
)
"""Anything that a `ReplyStream` yields. Its `done` event has the `Reply` as `response`."""
