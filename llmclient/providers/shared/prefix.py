"""Signatures that hold only under the system text, tools and turns that they were issued after."""

import hashlib
import zlib
from typing import Any

import msgspec

from llmclient.core.media import Media
from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolCall, ToolResult
from llmclient.providers.request import Request
from llmclient.providers.shared.history import encode_for_wire


class _Prefix:
    """A running digest. Stored histories hold its values, so what goes into it must never change."""

    def __init__(self, request: Request) -> None:
        tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
        self._hash = hashlib.sha256(encode_for_wire((request.system, tools))[0])

    def add(self, message: ChatMessage) -> None:
        self._hash.update(encode_for_wire((message.role, [_essence(p) for p in message.parts]))[0])

    def value(self) -> str:
        return self._hash.hexdigest()[:24]


def _essence(part: Part) -> Any:
    """A part without its cache mark, which may move from turn to turn."""
    match part:
        case Text():
            return part.text
        case Media():
            return part.media_type, part.url, zlib.crc32(part.data or b"")
        case Reasoning():
            return part.replay and _sorted(part.replay.data)
        case ToolCall():
            return part.id, part.name, _sorted(part.arguments)
        case ToolResult():
            return part.call_id, part.is_error, [_essence(item) for item in part.parts]


def _sorted(value: Any) -> Any:
    """Some stores, such as PostgreSQL's `jsonb`, give keys back in another order."""
    return msgspec.to_builtins(value, str_keys=True, order="sorted", enc_hook=float)


def prefix_of(request: Request) -> str:
    prefix = _Prefix(request)
    for message in request.messages:
        prefix.add(message)
    return prefix.value()


def drop_stale_reasoning(request: Request) -> None:
    messages = request.messages
    for message in messages:
        if type(message.content) is not str and message.role == "assistant" and _is_bound(message):
            break
    else:
        return
    prefix = _Prefix(request)
    request.messages = []
    for message in messages:
        if _is_bound(message):
            valid = (None, prefix.value())
            parts = [p for p in message.parts if _bound_to(p) in valid]
            for _ in range(len(message.parts) - len(parts)):
                request.note(
                    "reasoning_dropped", "signed reasoning was left out: what came before it changed"
                )
            message = ChatMessage(message.role, parts)
        prefix.add(message)
        request.messages.append(message)


def _bound_to(part: Part) -> str | None:
    return part.replay.prefix if isinstance(part, Reasoning) and part.replay else None


def _is_bound(message: ChatMessage) -> bool:
    return any(map(_bound_to, message.parts))
