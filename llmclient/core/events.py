"""What a stream yields. Tell events apart by `.type`, or `match` on the class."""

from typing import Any, ClassVar, Literal, TypeAlias

from llmclient.core.messages import ToolCall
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
    TextEvent | ReasoningEvent | ToolCallEvent | CustomEvent | PartialEvent | RestartEvent | DoneEvent
)
"""Anything that a `Stream` yields. Tell them apart by `.type`, or `match` on the class."""
