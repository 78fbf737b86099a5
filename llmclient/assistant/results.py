"""What the assistant writes into a tool's result: a failure, a cut, or a notice before the text.

A notice is one line at the start of a result. It goes there, and not into a turn of its own, because the
model's turns may be signed and a user's turn has more authority than a tool's.
"""

import re
from typing import Any

from msgspec.structs import replace

from llmclient import codec
from llmclient.core.messages import Content, Document, Text, ToolCall, ToolResult, text_bytes

EDITED = "The approver changed the arguments of this call to"
LEFT_OUT = "Earlier steps were left out to save space"

_NOTICES = re.compile(rf"(?:\[(?:{EDITED}|{LEFT_OUT})[^\n]*\]\n)*")
_CUT_NOTICE = "\n[The result was cut here: it was too long.]"
_CLEARED = "[This result was cleared to save space.]"


def failure(call: ToolCall, message: str) -> ToolResult:
    return ToolResult(call.id, message, is_error=True)


def with_notice(result: ToolResult, notice: str) -> ToolResult:
    line = f"[{notice}]\n"
    content = line + result.content if isinstance(result.content, str) else (Text(line), *result.parts)
    return replace(result, content=content)


def cleared(result: ToolResult) -> ToolResult:
    """The result with only its notices. One that is too short to gain from that is left whole."""
    text = result.text
    notices = _NOTICES.match(text)
    rest = (notices[0] if notices else "") + _CLEARED
    is_short = isinstance(result.content, str) and len(text) <= len(rest)
    return result if is_short else replace(result, content=rest)


def truncate_result(result: ToolResult, limit: int) -> ToolResult:
    """Cut a result's text to `limit` bytes, including the notice that says so. Media is kept."""
    texts = [text for part in result.parts if (text := _text_of(part)) is not None]
    if sum(map(len, texts)) <= limit and len("".join(texts).encode(errors="replace")) <= limit:
        return result
    parts: list[Any] = []
    room = max(0, limit - len(_CUT_NOTICE))
    for part in result.parts:
        if (text := _text_of(part)) is None:
            parts.append(part)
        elif room >= 0:
            data = codec.fix_surrogates(text[: room + 1]).encode()
            if len(data) > room:
                text = data[:room].decode(errors="ignore") + _CUT_NOTICE
                part = replace(part, content=text) if isinstance(part, Document) else Text(text)
            parts.append(part)
            room -= len(data)
    return replace(result, content=parts[0].text if isinstance(result.content, str) else tuple(parts))


def result_bytes(result: ToolResult) -> int:
    """The size of what `truncate_result` can cut."""
    return sum(text_bytes(_text_of(part) or "") for part in result.parts)


def _text_of(part: Content) -> str | None:
    if isinstance(part, Document):
        return part.content if isinstance(part.content, str) else None
    return part.text if isinstance(part, Text) else None
