"""Items of OpenAI's Responses API, as dicts or the SDK's objects, to `ChatMessage`.

Each function raises `InvalidRequestError` for what is malformed or would be lost.
"""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from llmclient.core import openai_shape
from llmclient.core.messages import ChatMessage, Part, Reasoning, Replay, Text, ToolCall, as_content
from llmclient.core.openai_shape import OPENAI, as_dict, field, without_nulls
from llmclient.core.provider_parts import from_responses
from llmclient.errors import InvalidRequestError

# The provider's own tools at work, and its summary of earlier turns.
PROVIDER_ITEMS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "tool_search_call",
    "tool_search_output",
    "compaction",
)


def is_item(item: Mapping[str, Any]) -> bool:
    """Whether a dict needs this reader. Any other message of this API is a chat message too."""
    if item.keys() >= {"role", "content"} or "tool_calls" in item:
        return item.get("phase") in ("commentary", "final_answer")
    return "type" in item


def read_input(items: str | Iterable[Any]) -> list[ChatMessage]:
    """A request's `input` or a reply's `output`. Neighbouring items of the assistant's make one turn."""
    if isinstance(items, str):
        return [ChatMessage("user", items)]
    messages: list[ChatMessage] = []
    for is_answer, run in groupby(map(read_item, items), lambda message: message.role == "assistant"):
        pieces = list(run)
        messages += [as_one_turn(pieces)] if is_answer else pieces
    return messages


def as_one_turn(pieces: list[ChatMessage]) -> ChatMessage:
    """Join the items of one answer. Apart, reasoning would lack its answer and a call its result."""
    return ChatMessage(
        "assistant", as_content([part for piece in pieces for part in piece.parts]), pieces[0].name
    )


def read_item(item: Any) -> ChatMessage:
    """One item, as a message of its own."""
    kind = field(item := as_dict(item), "type", str | None) or "message"
    if kind == "message":
        return _read_message(item)
    if kind == "function_call_output":
        output = field(item, "output", str | list | tuple)
        return openai_shape.read_message(
            {"role": "tool", "tool_call_id": field(item, "call_id"), "content": output}
        )
    return ChatMessage("assistant", read_parts(item))


def read_parts(item: Mapping[str, Any]) -> list[Part]:
    """As `read_output`, but the item of a tool that the provider ran gives its call and its result."""
    if item.get("type") not in PROVIDER_ITEMS or (pair := from_responses(item)) is None:
        return [read_output(item)]
    call, result = pair
    return [
        replace(call, replay=Replay(OPENAI, without_nulls(item))),
        replace(result, replay=Replay(OPENAI, {})),
    ]


def read_output(item: Mapping[str, Any]) -> Part:
    """An item that the model made, other than a message."""
    kind = field(item, "type")
    if kind == "function_call":
        call = ToolCall.parse(field(item, "call_id"), field(item, "name"), field(item, "arguments"))
        namespace = field(item, "namespace", str | None)
        return replace(call, replay=Replay(OPENAI, {"namespace": namespace})) if namespace else call
    if kind == "reasoning":
        return _read_reasoning(item)
    if kind in PROVIDER_ITEMS:
        return Reasoning("", Replay(OPENAI, without_nulls(item)))
    if kind == "item_reference":
        raise InvalidRequestError("an item_reference points to what OpenAI stored: give the item itself")
    raise InvalidRequestError(
        f"an item of type {kind!r:.40} is not supported; a message has 'role' and 'content'"
    )


def _read_reasoning(item: Mapping[str, Any]) -> Reasoning:
    summary, content = (
        [*map(as_dict, field(item, key, list | tuple | None) or ())] for key in ("summary", "content")
    )
    text = "\n\n".join([field(piece, "text") for piece in (*summary, *content)])
    # Nothing is stored at the provider, so an id is of use only beside the encrypted item.
    if not field(item, "encrypted_content", str | None):
        return Reasoning(text)
    own = {"type": "reasoning", "summary": summary, **({"content": content} if content else {})}
    return Reasoning(
        text, Replay(OPENAI, own | {key: item[key] for key in ("id", "encrypted_content") if item.get(key)})
    )


def _read_message(item: Mapping[str, Any]) -> ChatMessage:
    message, phase = openai_shape.read_message(item), field(item, "phase", str | None)
    if not phase or message.role != "assistant":
        return message
    parts = [in_phase(part, phase) if isinstance(part, Text) else part for part in message.parts]
    return ChatMessage("assistant", parts, message.name)


def in_phase(text: Text, phase: str) -> Text | Reasoning:
    """Commentary is no part of the answer. As in a reply, it is reasoning that goes back as a message."""
    if phase == "commentary":
        return Reasoning(text.text, Replay(OPENAI, {"type": "message", "role": "assistant", "phase": phase}))
    return replace(text, replay=Replay(OPENAI, {"phase": phase}))
