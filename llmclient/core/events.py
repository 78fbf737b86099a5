"""What a stream yields. Tell events apart by `.type`, or `match` on the class."""

from typing import Any, ClassVar, Literal, TypeAlias

from llmclient.core.citations import Citation
from llmclient.core.messages import ProviderPart, ProviderToolCall, ToolCall
from llmclient.core.plain import PlainData
from llmclient.core.response import Response
from llmclient.errors import LlmError


class TextEvent(PlainData, frozen=True, gc=False):
    """The next piece of the answer."""

    type: ClassVar[Literal["text"]] = "text"
    text: str


class ReasoningEvent(PlainData, frozen=True, gc=False):
    """The next piece of the model's reasoning."""

    type: ClassVar[Literal["reasoning"]] = "reasoning"
    text: str


class ToolCallEvent(PlainData, frozen=True):
    """A complete tool call."""

    type: ClassVar[Literal["tool_call"]] = "tool_call"
    call: ToolCall


class CitationEvent(PlainData, frozen=True, gc=False):
    """A source of the answer. It follows the text that its span covers."""

    type: ClassVar[Literal["citation"]] = "citation"
    citation: Citation


class ToolProgressEvent(PlainData, frozen=True):
    """A tool has started, or has its result. `part` is set only for a tool that the provider runs."""

    type: ClassVar[Literal["tool_progress"]] = "tool_progress"
    call_id: str
    name: str
    state: Literal["started", "completed"]
    is_error: bool = False
    part: ProviderPart | None = None


def progress_of(part: ProviderPart) -> ToolProgressEvent:
    if isinstance(part, ProviderToolCall):
        return ToolProgressEvent(part.id, part.name, "started", False, part)
    return ToolProgressEvent(part.call_id, part.name, "completed", part.is_error, part)


class CustomEvent(PlainData, frozen=True):
    """A gateway's own server-sent event, with its data as parsed JSON."""

    type: ClassVar[Literal["custom"]] = "custom"
    name: str
    data: Any


class PartialEvent(PlainData, frozen=True):
    """The typed output so far, as plain JSON values that have not been validated."""

    type: ClassVar[Literal["partial"]] = "partial"
    value: Any


class RestartEvent(PlainData, frozen=True):
    """Discard everything so far: the answer failed with `error` and starts afresh."""

    type: ClassVar[Literal["restart"]] = "restart"
    error: LlmError


class DoneEvent(PlainData, frozen=True):
    """The last event, with the whole response."""

    type: ClassVar[Literal["done"]] = "done"
    response: Response[Any]


Event: TypeAlias = (
    TextEvent
    | ReasoningEvent
    | ToolCallEvent
    | CitationEvent
    | ToolProgressEvent
    | CustomEvent
    | PartialEvent
    | RestartEvent
    | DoneEvent
)
"""Anything that a `Stream` yields. Tell them apart by `.type`, or `match` on the class."""
