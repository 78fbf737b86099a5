"""LangChain's messages to `ChatMessage`, with no import of LangChain.

A message is an object, its dump, an entry of `messages_to_dict` or `dumpd`, or a `(role, content)` pair. Its
content may hold LangChain's standard blocks or a vendor's own. Each function raises `InvalidRequestError` for
what is malformed or would be lost.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from llmclient.core import anthropic_shape, openai_shape, responses_shape
from llmclient.core.messages import (
    ChatMessage,
    Content,
    Media,
    Part,
    Reasoning,
    Replay,
    Text,
    ToolCall,
    ToolResult,
    as_content,
)
from llmclient.core.openai_shape import ANTHROPIC, GOOGLE, add_mark, field, read_cache_mark
from llmclient.errors import InvalidRequestError

_ROLES = {
    **dict.fromkeys(("human", "HumanMessageChunk"), "user"),
    **dict.fromkeys(("ai", "AIMessageChunk"), "assistant"),
    **dict.fromkeys(("system", "SystemMessageChunk"), "system"),
    **dict.fromkeys(("tool", "ToolMessageChunk"), "tool"),
}
_FIELDS = (
    "type role content name tool_calls invalid_tool_calls tool_call_id status "
    "additional_kwargs response_metadata"
)
_CALL_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call")
_CALL_SIGNATURES = "__gemini_function_call_thought_signatures__"


def is_message(item: Any) -> bool:
    """Whether this is one of LangChain's forms of a message."""
    if isinstance(item, tuple):
        return len(item) == 2 and isinstance(item[0], str)
    if not isinstance(item, Mapping):
        return hasattr(item, "content") and (
            hasattr(item, "additional_kwargs") or getattr(item, "type", None) in (*_ROLES,)
        )
    return "role" not in item and item.get("type") in (*_ROLES, "chat", "constructor")


def read_message(message: Any) -> list[ChatMessage]:
    """One message. It becomes two if a user turn holds tool results as Anthropic's blocks."""
    item = _fields(message)
    kind = field(item, "role" if item.get("role") else "type")
    role, more = _ROLES.get(kind, kind), field(item, "additional_kwargs", Mapping | None) or {}
    maker = (field(item, "response_metadata", Mapping | None) or {}).get("model_provider")
    calls = _read_calls(item, more) if role == "assistant" else {}
    content = field(item, "content", str | list | tuple)
    parts = _read_blocks([content] if isinstance(content, str) else content, calls, str(maker))
    if role == "tool":
        if not all(isinstance(part, Content) for part in parts):
            raise InvalidRequestError("a tool message can hold only text and media")
        said = as_content(parts) or ""
        parts = [ToolResult(field(item, "tool_call_id"), said, item.get("status") == "error")]
    elif role == "assistant":
        parts = [*_read_reasoning(more, parts), *parts, *calls.values()]
    turn = {"role": role, "name": item.get("name"), "content": as_content(parts) or ""}
    return anthropic_shape.read_message(
        turn | {key: more.get(key) for key in ("refusal", "cache_control", "audio")}
    )


def _fields(message: Any) -> Mapping[str, Any]:
    if isinstance(message, tuple):
        return {"type": message[0], "content": message[1]}
    if not isinstance(message, Mapping):
        return {name: getattr(message, name, None) for name in _FIELDS.split()}
    inner = message.get("kwargs" if message.get("type") == "constructor" else "data")
    return {"type": message.get("type"), **inner} if isinstance(inner, Mapping) else message


def _read_calls(item: Mapping[str, Any], more: Mapping[str, Any]) -> dict[object, ToolCall]:
    """By id. A call whose id is repeated goes by its place, so that it is not lost."""
    given = [
        call
        for key in ("tool_calls", "invalid_tool_calls")
        for call in field(item, key, list | tuple | None) or ()
    ]
    read = [*map(_read_call, given)] or [
        *map(openai_shape.read_call, field(more, "tool_calls", list | None) or ())
    ]
    if more.get("function_call") and not read:
        raise InvalidRequestError("'function_call' is not supported")
    signatures = field(more, _CALL_SIGNATURES, Mapping | None) or {}
    calls: dict[object, ToolCall] = {}
    for at, call in enumerate(read):
        signed = replace(call, replay=_signature(signatures.get(call.id), "google") or call.replay)
        calls[at if call.id in calls else call.id] = signed
    return calls


def _read_call(call: Any) -> ToolCall:
    id, name, arguments = field(call, "id"), field(call, "name"), field(call, "args", dict | str | None) or {}
    return (
        ToolCall.parse(id, name, arguments) if isinstance(arguments, str) else ToolCall(id, name, arguments)
    )


def _read_reasoning(more: Mapping[str, Any], parts: list[Part]) -> list[Part]:
    """What some integrations keep beside the content."""
    if any(isinstance(part, Reasoning) for part in parts):
        return []
    if isinstance(item := more.get("reasoning"), Mapping):
        return [responses_shape.read_output({**item, "type": "reasoning"})]
    return [*openai_shape.read_reasoning(more)]


def _signature(signature: object, maker: str) -> Replay | None:
    """`maker` is the message's `model_provider`. Only Google's and Claude's signatures have this form."""
    if not signature or not isinstance(signature, str):
        return None
    if maker.startswith("google"):
        return Replay(GOOGLE, {"thoughtSignature": signature})
    return Replay(ANTHROPIC, {"signature": signature})


def _read_blocks(blocks: Any, calls: dict[object, ToolCall], maker: str) -> list[Part]:
    """A call that has a block is taken out of `calls`, and keeps its place among the parts."""
    parts: list[Part] = []
    for block in blocks:
        if isinstance(block, Mapping) and block.get("type") == "non_standard":
            block = field(block, "value", Mapping)
        if isinstance(block, str):
            parts += [Text(block)] if block else []
        elif isinstance(block, Mapping) and "cachePoint" in block:
            add_mark(parts, read_cache_mark({"cache_control": block["cachePoint"]}))
        else:
            extras = field(block, "extras", Mapping | None) or {}
            block = {
                key: value for key, value in {**extras, **block}.items() if key not in ("extras", "index")
            }
            parts += _read_block(block, calls, maker)
            if cache := read_cache_mark(block):
                add_mark(parts, cache)
    return parts


def _read_block(block: dict[str, Any], calls: dict[object, ToolCall], maker: str) -> list[Part]:
    kind = field(block, "type")
    signed = _signature(block.get("signature"), maker)
    if kind in _CALL_BLOCKS:
        # The message's own list is the better source: a streamed block holds only fragments.
        call = calls.pop(field(block, "call_id" if kind == "function_call" else "id"), None)
        if call is None and kind == "function_call":
            return [responses_shape.read_output(block)]
        call = call or _read_call({"args": block.get("input"), **block})
        return [replace(call, replay=signed or call.replay)]
    if kind == "text" and "source_type" not in block:
        text, phase = Text(field(block, "text"), replay=signed), field(block, "phase", str | None)
        return [responses_shape.in_phase(text, phase) if phase else text]
    if kind == "thinking":
        return [Reasoning(field(block, "thinking", str | None) or "", signed)]
    if kind == "reasoning_content":  # From Bedrock.
        inner = field(block, kind, Mapping)
        return [Reasoning(field(inner, "text", str | None) or "", _signature(inner.get("signature"), maker))]
    if kind == "reasoning" and "summary" not in block:
        thought = field(block, "reasoning", str | None) or ""
        if not block.get("encrypted_content"):
            return [Reasoning(thought, signed)]
        block["summary"] = [{"type": "summary_text", "text": thought}] if thought else []
    if kind in ("reasoning", *responses_shape.PROVIDER_ITEMS):
        return responses_shape.read_parts(block)
    if kind in ("server_tool_call", "server_tool_result"):
        # No vendor takes LangChain's form of these, so they are left out when sent, with a note.
        return [Reasoning("", Replay("langchain", block))]
    if kind in ("image", "audio", "video", "file", "media", "text", "text-plain") and not block.keys() & {
        "source",
        "file",
    }:
        return [_read_media(block)]
    return anthropic_shape.read_blocks([block])


def _read_media(block: Mapping[str, Any]) -> Media:
    kind, media_type = block["type"], field(block, "mime_type", str | None)
    usual = {"image": "image/*", "audio": "audio/*", "video": "video/*", "text-plain": "text/plain"}.get(kind)
    if (text := field(block, "text", str | None)) is not None:
        media = Media(media_type or "text/plain", text.encode(errors="replace"))
    elif data := field(block, "base64" if "base64" in block else "data", str | bytes | None):
        media_type = field(block, "mime_type")
        media = (
            Media(media_type, data)
            if isinstance(data, bytes)
            else Media.from_url(f"data:;base64,{data}", media_type)
        )
    elif file_id := field(block, "id" if block.get("source_type") == "id" else "file_id", str | None):
        media = Media(media_type or usual or "application/pdf", file_id=file_id)
    else:
        url = field(block, "file_uri" if "file_uri" in block else "url")
        media = Media.from_url(url, media_type)
        if not media_type and media.url and media.media_type == "image/*":  # The URL does not say.
            media = replace(media, media_type=usual or "application/pdf")
    return replace(
        media, filename=field(block, "filename", str | None), detail=field(block, "detail", str | None)
    )
