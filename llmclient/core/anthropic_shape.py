"""Messages in the shape of Anthropic's API, as dicts or the SDK's objects, to `ChatMessage`.

Each function raises `InvalidRequestError` for what is malformed or would be lost.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from llmclient.core import openai_shape
from llmclient.core.messages import (
    ChatMessage,
    Document,
    Media,
    Part,
    Reasoning,
    Replay,
    Text,
    ToolCall,
    ToolResult,
)
from llmclient.core.openai_shape import (
    ANTHROPIC,
    add_mark,
    as_dict,
    field,
    read_cache_mark,
    read_thinking,
    without_nulls,
)
from llmclient.core.provider_parts import dict_of, from_anthropic
from llmclient.errors import InvalidRequestError

_CONTENT = ("image", "document", "search_result")
_BLOCKS = (*_CONTENT, "tool_use", "tool_result", "thinking", "redacted_thinking")
# The provider's own tools at work, and its summary of earlier turns.
_PROVIDER_BLOCKS = ("_tool_use", "_tool_result", "compaction")


def is_message(item: Mapping[str, Any]) -> bool:
    """Whether a message has a block that only this shape has. One with text alone is OpenAI's shape too."""
    content = item.get("content")
    return isinstance(content, list | tuple) and any(_is_own_block(_kind(block)) for block in content)


def _kind(block: Any) -> object:
    return block.get("type") if isinstance(block, Mapping) else getattr(block, "type", None)


def _is_own_block(kind: object) -> bool:
    return isinstance(kind, str) and (kind in _BLOCKS or kind.endswith(_PROVIDER_BLOCKS))


def read_system(system: Any) -> list[ChatMessage]:
    """A request's `system`, which is a string or text blocks, as one system message or none."""
    return read_message({"role": "system", "content": system}) if system else []


def read_message(item: Any) -> list[ChatMessage]:
    """One message. A user turn with tool results becomes a tool turn, and a user turn for the rest."""
    content = field(item := as_dict(item), "content", str | list | tuple)
    if isinstance(content, str):
        return [openai_shape.read_message(item)]
    parts = read_blocks(content)
    results = [part for part in parts if isinstance(part, ToolResult)]
    if not results or item.get("role") != "user":
        return [openai_shape.read_message({**item, "content": parts})]
    if rest := [part for part in parts if not isinstance(part, ToolResult)]:
        return [ChatMessage("tool", results), openai_shape.read_message({**item, "content": rest})]
    return [openai_shape.read_message({**item, "role": "tool", "content": results})]


def read_blocks(blocks: Any) -> list[Part]:
    """Content blocks as parts. OpenAI's parts may be among them."""
    parts: list[Part] = []
    for given in blocks:
        block = as_dict(given)
        if not _is_own_block(_kind(block)):
            parts.append(openai_shape.read_part(block))
            continue
        parts += _read_block(block)
        if cache := read_cache_mark(block):
            add_mark(parts, cache)
    return parts


def _read_block(block: Mapping[str, Any]) -> list[Part]:
    match field(block, "type"):
        case "image":
            return [_read_source(field(block, "source", Mapping), None)]
        case "document":
            return _read_document(block)
        case "search_result":
            text = _only_text(field(block, "content", list | tuple))
            return [Document(text, field(block, "title", str | None), field(block, "source", str | None))]
        case "tool_use":
            return [ToolCall(field(block, "id"), field(block, "name"), field(block, "input", dict))]
        case "tool_result":
            content = field(block, "content", str | list | tuple | None) or ""
            is_error = field(block, "is_error", bool | None) or False
            return [ToolResult(field(block, "tool_use_id"), _read_inner(content), is_error)]
        case "thinking" | "redacted_thinking":
            return [read_thinking(block)]
    replay = Replay(ANTHROPIC, without_nulls(block, "cache_control"))
    return [replace(from_anthropic(block) or Reasoning(""), replay=replay)]


def _only_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join([field(as_dict(block), "text") for block in content])


def _read_inner(content: Any) -> str | list[Part]:
    """What a result or a document holds. Its kinds are checked first, which also bounds the nesting."""
    if isinstance(content, str):
        return content
    for kind in map(_kind, content):
        if _is_own_block(kind) and kind not in _CONTENT:
            raise InvalidRequestError(f"a tool result cannot hold a {kind!r} block")
    return read_blocks(content)


def _read_document(block: Mapping[str, Any]) -> list[Part]:
    source, title = field(block, "source", Mapping), field(block, "title", str | None)
    context = field(block, "context", str | None)
    parts: list[Part] = [Text(context)] if context else []
    is_cited = dict_of(block.get("citations")).get("enabled")
    if source.get("type") != "content":
        media = replace(_read_source(source, "application/pdf"), filename=title)
        return [*parts, Document(media) if is_cited else media]
    content = field(source, "content", str | list | tuple)
    if not isinstance(content, str) and any(_kind(inner) not in ("text", "image") for inner in content):
        raise InvalidRequestError("a document's content can hold only text and images")
    if is_cited and (isinstance(content, str) or all(_kind(inner) == "text" for inner in content)):
        return [*parts, Document(_only_text(content), title)]
    return [
        *([Text(title)] if title else []),
        *parts,
        *read_blocks([content] if isinstance(content, str) else content),
    ]


def _read_source(source: Mapping[str, Any], url_type: str | None) -> Media:
    match kind := field(source, "type"):
        case "base64":
            return Media.from_url(f"data:;base64,{field(source, 'data')}", field(source, "media_type"))
        case "text":
            return Media("text/plain", field(source, "data").encode(errors="replace"))
        case "url":
            url = field(source, "url")
            return Media.from_url(url, url_type) if url_type else openai_shape.read_image(url)
    raise InvalidRequestError(f"a source of type {kind!r:.40} cannot be sent on: give the data or a URL")
