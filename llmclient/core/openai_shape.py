"""OpenAI-shaped message dicts, to and from `ChatMessage`."""

from collections.abc import Mapping
from typing import Any

import msgspec

from llmclient import codec
from llmclient.core.messages import (
    Cache,
    ChatMessage,
    Content,
    Document,
    Media,
    Part,
    Reasoning,
    Replay,
    Text,
    ToolCall,
    ToolResult,
    longest_mark,
)
from llmclient.core.wrappers import wrap_document
from llmclient.errors import InvalidRequestError

# Where other libraries' messages keep content. Any other unknown key is taken for the application's own.
_OTHER_CONTENT = ("images", "parts", "attachments", "files", "media")


# A dict does not say which endpoint signed it, so its signatures have their maker as their issuer.
MAKERS = GOOGLE, ANTHROPIC, OPENAI, OPENROUTER = "google", "anthropic", "openai", "openrouter"


def read_message(item: Mapping[str, Any]) -> ChatMessage:
    message = _read_turn(item)
    calls = [call for call in item.get("tool_calls") or () if isinstance(call, Mapping)]
    if not (cache := longest_mark(map(read_cache_mark, [item, *calls]))):
        return message
    parts = list(message.parts)
    add_mark(parts, cache)
    return ChatMessage(message.role, parts, message.name)


def add_mark(parts: list[Part], cache: Cache) -> None:
    """Put a cache mark on the last of these parts that takes one."""
    for at in reversed(range(len(parts))):
        if isinstance(part := parts[at], Content | ToolResult):
            parts[at] = msgspec.structs.replace(part, cache=longest_mark([cache, part.cache]))
            return
    parts.append(Text("", cache))  # It is left out when it is sent, with a note.


def as_dict(item: Any) -> Any:
    """An SDK's object as a dict. Anything else is given back as it is."""
    return dump() if (dump := getattr(item, "model_dump", None)) else item


def without_nulls(item: Mapping[str, Any], *left_out: str) -> dict[str, Any]:
    """An SDK's dump has a null for each field that the reply lacked, and the API refuses some of those."""
    return {key: value for key, value in item.items() if value is not None and key not in left_out}


def read_cache_mark(item: Mapping[str, Any]) -> Cache:
    control = item.get("cache_control")
    ttl = control.get("ttl") if isinstance(control, Mapping) else None
    if ttl not in (None, "5m", "1h"):
        raise InvalidRequestError(f"the ttl of cache_control must be '5m' or '1h', not {ttl!r:.40}")
    return ttl or bool(control)


def _read_turn(item: Mapping[str, Any]) -> ChatMessage:
    role: Any = item.get("role")
    content = item.get("content")
    for key in _OTHER_CONTENT if role == "assistant" else (*_OTHER_CONTENT, "tool_calls"):
        if item.get(key):
            raise InvalidRequestError(f"{key!r} would be lost: put it in `content`, as parts")
    if role == "tool":
        return ChatMessage("tool", _read_results(item, content))
    name = field(item, "name", str | None)
    if role != "assistant":
        return ChatMessage(role, _read_content(content), name)
    for key in ("function_call", "audio"):
        if item.get(key) and any(field(item, key, Mapping).values()):
            raise InvalidRequestError(f"{key!r} is not supported")
    said = _read_content((item.get("refusal") or "") if content in (None, "", []) else content)
    thoughts = read_reasoning(item)
    calls = [read_call(call) for call in field(item, "tool_calls", list | tuple | None) or ()]
    if calls or thoughts:
        said = [*thoughts, *([Text(said)] if said and isinstance(said, str) else said), *calls]
    return ChatMessage("assistant", said, name)


def read_reasoning(item: Mapping[str, Any]) -> list[Reasoning]:
    """With its signatures, as LiteLLM and OpenRouter keep them."""
    thought = item.get("reasoning_content") or item.get("reasoning")
    text = thought if isinstance(thought, str) else ""
    if details := field(item, "reasoning_details", list | None):
        return [Reasoning(text, Replay(OPENROUTER, {"reasoning_details": details}))]
    signed = [read_thinking(block) for block in field(item, "thinking_blocks", list | None) or ()]
    return signed or ([Reasoning(text)] if text else [])


def read_thinking(block: Any) -> Reasoning:
    """One of Claude's blocks of reasoning."""
    if field(block, "type", str | None) == "redacted_thinking":
        return Reasoning("", Replay(ANTHROPIC, {"type": "redacted_thinking", "data": field(block, "data")}))
    signature = field(block, "signature", str | None)
    replay = Replay(ANTHROPIC, {"signature": signature}) if signature else None
    return Reasoning(field(block, "thinking", str | None) or "", replay)


def field(item: Any, key: str, kind: Any = str) -> Any:
    """A dict's value, which must be of this type."""
    if not isinstance(item, Mapping):
        raise InvalidRequestError(f"expected a dict with {key!r}, not {type(item).__name__}")
    value = item.get(key)
    if not isinstance(value, kind):
        raise InvalidRequestError(
            f"{key!r} is missing" if value is None else f"{key!r} cannot be {type(value).__name__}"
        )
    return value


def _read_content(content: Any) -> str | list[Part]:
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        return [read_part(part) for part in content]
    raise InvalidRequestError(f"content must be a string or a list of parts, not {type(content).__name__}")


def _read_results(item: Mapping[str, Any], content: Any) -> list[Part]:
    if isinstance(content, dict | int | float):  # A function's return value, not yet written as JSON.
        return [ToolResult(field(item, "tool_call_id"), content)]
    parts = _read_content("" if content is None else content)
    if isinstance(parts, list) and parts and all(isinstance(part, ToolResult) for part in parts):
        return parts
    return [ToolResult(field(item, "tool_call_id"), parts or "")]


def read_part(part: Any) -> Part:
    if isinstance(part, Part):
        return part
    if isinstance(part, str):
        return Text(part)
    kind = field(part := as_dict(part), "type")
    cache = read_cache_mark(part)
    match kind:
        case "text" | "input_text" | "output_text":
            return Text(field(part, "text"), cache)
        case "refusal":
            return Text(field(part, "refusal"), cache)
        case "image_url" | "input_image":
            image = part.get("image_url")
            if not image and part.get("file_id"):
                return Media(
                    "image/*", file_id=field(part, "file_id"), detail=part.get("detail"), cache=cache
                )
            if isinstance(image, str):
                image = {"url": image, "detail": part.get("detail")}
            media = read_image(field(image, "url"))
            return msgspec.structs.replace(media, detail=image.get("detail"), cache=cache)
        case "input_audio":
            audio = part.get("input_audio")
            url = f"data:audio/{field(audio, 'format')};base64,{field(audio, 'data')}"
            return Media.from_url(url, cache=cache)
        case "file":
            return _read_file(field(part, "file", Mapping), cache)
        case "input_file":
            return _read_file(part, cache)
    raise InvalidRequestError(f"unknown part type {kind!r}")


def read_image(url: str) -> Media:
    media = Media.from_url(url)
    # A script's suffix, as in `photo.php`, says nothing of what the URL serves.
    is_misread = media.url and media.kind not in ("image", "pdf")
    return msgspec.structs.replace(media, media_type="image/*") if is_misread else media


def _read_file(file: Mapping[str, Any], cache: Cache) -> Media:
    name = field(file, "filename", str | None)
    if file.get("file_id"):
        return Media("application/pdf", file_id=field(file, "file_id"), filename=name, cache=cache)
    source = field(file, "file_url" if file.get("file_url") else "file_data")
    if source.startswith("data:"):
        media = Media.from_url(source)
    else:
        url = source if "://" in source else f"data:;base64,{source}"
        media = Media.from_url(url, "application/pdf")
    return msgspec.structs.replace(media, filename=name, cache=cache)


def read_call(call: Any) -> ToolCall:
    function = field(call := as_dict(call), "function", Mapping)
    id, name = field(call, "id"), field(function, "name")
    arguments = field(function, "arguments", str | dict | None) or ""
    read = (
        ToolCall.parse(id, name, arguments) if isinstance(arguments, str) else ToolCall(id, name, arguments)
    )
    google = (field(call, "extra_content", Mapping | None) or {}).get("google")
    for holder in (google, call.get("provider_specific_fields"), function.get("provider_specific_fields")):
        if holder and (signature := field(holder, "thought_signature", str | None)):
            return msgspec.structs.replace(read, replay=Replay(GOOGLE, {"thoughtSignature": signature}))
    return read


def write_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function}


def write_part(part: Text | Media) -> dict[str, Any]:
    """One content part, ready for `codec.encode`."""
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.file_id:
        return {"type": "file", "file": {"file_id": part.file_id}}
    if part.kind == "image":
        detail = {"detail": part.detail} if part.detail else {}
        return {"type": "image_url", "image_url": {"url": media_url(part), **detail}}
    if part.kind == "audio" and part.data:
        audio_format = part.media_type.partition("/")[2].replace("mpeg", "mp3")
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": audio_format}}
    return {"type": "file", "file": {"filename": part.filename or "file.pdf", "file_data": media_url(part)}}


def media_url(media: Media) -> str | msgspec.Raw:
    """The media's URL, or its bytes as a `data:` URL that the encoder need not scan again."""
    if media.url:
        return media.url
    start = b'"data:%s;base64' % media.media_type.encode()
    comma = len(start)
    # Left to grow, it takes half as much again, which malloc then returns to the system after every call.
    url = bytearray(comma + len(media.data or b"") * 4 // 3 + 16)
    url[:comma] = start
    codec.encode_into(media.data, url, comma)  # In place, since a copy of megabytes costs as much again.
    url[comma] = ord(",")  # It was the opening quote.
    return msgspec.Raw(url)


def write_messages(message: ChatMessage) -> list[dict[str, Any]]:
    """One dict for a message, or one for each result in a tool turn."""
    if message.role == "tool":
        return [
            {"role": "tool", "tool_call_id": result.call_id, "content": _write_content(result.content)}
            for result in message.parts
            if isinstance(result, ToolResult)
        ]
    item: dict[str, Any] = {"role": message.role, "content": _write_content(message.content)}
    if message.role == "assistant" and not any(isinstance(part, Media) for part in message.parts):
        item["content"] = message.text
    if calls := message.tool_calls:
        item.update(content=item["content"] or None, tool_calls=[write_call(call) for call in calls])
    if message.name:
        item["name"] = message.name
    return [item]


def _write_content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    plain = [
        inner for part in content for inner in (wrap_document(part) if isinstance(part, Document) else [part])
    ]
    parts = [write_part(part) for part in plain if isinstance(part, Text | Media)]
    return codec.ANY.decode(codec.encode_fixing(parts)[0])
