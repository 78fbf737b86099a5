"""A conversation as Converse's turns and blocks."""

import re
from typing import Any, TypeAlias

from llmclient.core.media import Cache, Media
from llmclient.core.messages import Part, Reasoning, Text, ToolCall, ToolResult
from llmclient.providers.anthropic.adapter import cache_control, put_long_marks_first
from llmclient.providers.request import Request
from llmclient.providers.shared.history import unsupported
from llmclient.providers.tool_calls import exact_arguments

Block: TypeAlias = dict[str, Any]

_OFFICE = "application/vnd.openxmlformats-officedocument"
# The block and the format of each media type. Any other text is a "txt" document.
MEDIA = {
    **{f"image/{name}": ("image", name) for name in ("png", "jpeg", "gif", "webp")},
    **{f"video/{name}": ("video", name) for name in ("mp4", "webm", "mpeg")},
    **{f"audio/{name}": ("audio", name) for name in ("wav", "aac", "flac", "mp4", "ogg", "opus", "webm")},
    "audio/mpeg": ("audio", "mp3"),
    "video/quicktime": ("video", "mov"),
    "video/x-matroska": ("video", "mkv"),
    "video/x-flv": ("video", "flv"),
    "video/x-ms-wmv": ("video", "wmv"),
    "video/3gpp": ("video", "three_gp"),
    "application/pdf": ("document", "pdf"),
    "application/msword": ("document", "doc"),
    "application/vnd.ms-excel": ("document", "xls"),
    f"{_OFFICE}.wordprocessingml.document": ("document", "docx"),
    f"{_OFFICE}.spreadsheetml.sheet": ("document", "xlsx"),
    "text/csv": ("document", "csv"),
    "text/html": ("document", "html"),
    "text/markdown": ("document", "md"),
}
_MOST_POINTS = 4


class Content:
    """Writes one request's blocks. Ask in the order of the cached prefix: tools, system text, turns."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._documents = 0
        self._marks: list[tuple[list[Block], int, Cache, str | None]] = []

    def mark(self, blocks: list[Block], cache: Cache, kind: str | None = None) -> None:
        """Ask for a cache point after these blocks as they are now. `kind` is given outside the turns."""
        self._marks.append((blocks, len(blocks), cache, kind))

    def system(self) -> list[Block]:
        request, blocks = self._request, []
        for part in request.preamble:
            blocks.append({"text": part.text})
            if cache := part.cache or (len(blocks) == len(request.preamble) and request.cache):
                self.mark(blocks, cache, "system")
        return blocks

    def turns(self) -> list[Block]:
        turns: list[Block] = []
        previous = None
        for message in self._request.messages:
            role, content = message.role, message.content
            if previous == "tool" and role == "user":  # Results are a user turn, and roles must alternate.
                self._add(turns[-1]["content"], message.parts, after_results=True)
            elif type(content) is str:
                turns.append({"role": role, "content": [{"text": content}]})
            else:
                blocks = self._add([], message.parts, after_results=False)
                turns.append({"role": "user" if role == "tool" else role, "content": blocks})
            previous = role
        if self._request.cache:
            self.mark(turns[-1]["content"], self._request.cache)
        return turns

    def place_cache_points(self) -> None:
        """Put each point after the last block, up to its mark, that this model lets one follow."""
        if not self._marks:
            return
        request = self._request
        allowed = request.quirks["cache_points"]
        if not allowed:
            return request.note("setting_dropped", "caching was left out: this model takes no cache points")
        places: dict[tuple[int, int], tuple[list[Block], Cache]] = {}
        latest: list[Block] = []
        searched = 0
        for blocks, end, cache, kind in self._marks:
            if blocks is not latest:
                latest, searched = blocks, 0
            fitting = (n for n in range(end, searched, -1) if (kind or _kind(blocks[n - 1])) in allowed)
            if at := next(fitting, 0):
                places[id(blocks), at] = blocks, cache
            if at and at < end:
                request.note("cache_mark_moved", "a cache mark was moved back to a part that it may follow")
            elif not at and end > searched:
                request.note("cache_mark_dropped", "a cache mark was left out: this model takes none there")
            searched = end
        points: list[Block] = []
        for count, ((_, at), (blocks, cache)) in enumerate(reversed(places.items())):
            if count >= _MOST_POINTS:
                request.note(
                    "cache_mark_dropped", f"an early cache mark was left out: {_MOST_POINTS} are allowed"
                )
                continue
            if cache == "1h" and not request.quirks["cache_ttl"]:
                request.note_once("setting_dropped", "a cache mark's ttl was left out: this model takes none")
            points.insert(0, cache_control(cache if request.quirks["cache_ttl"] else True, "default"))
            blocks.insert(at, {"cachePoint": points[0]})
        put_long_marks_first(request, points)

    def _add(self, blocks: list[Block], parts: tuple[Part, ...], after_results: bool) -> list[Block]:
        request = self._request
        last_result = blocks[-1]["toolResult"]["content"] if after_results else None
        has_document = has_text = False
        for part in parts:
            block = self._block(part)
            [kind] = block
            if last_result is not None and not re.fullmatch(request.quirks["beside_results"], kind):
                if isinstance(part, Media) and not re.fullmatch(
                    request.quirks["result_media"], part.media_type
                ):
                    raise unsupported(f"{part.media_type} in or straight after a tool result")
                request.note("part_moved", f"a user's {kind} was put in the tool result that it follows")
                last_result.append(block)
            else:
                blocks.append(block)
                has_document, has_text = has_document or kind == "document", has_text or kind == "text"
            if cache := getattr(part, "cache", False):
                self.mark(blocks, cache)
        if has_document and not has_text:
            request.note("text_added", "a document was given a line of text, without which it is refused")
            blocks.append({"text": "(Attached.)"})
        return blocks

    def _block(self, part: Part) -> Block:
        match part:
            case Text():
                return {"text": part.text}
            case Media():
                return self._media(part)
            case ToolCall():
                return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": exact_arguments(part)}}
            case ToolResult():
                content = [self._block(item) for item in part.parts] if part.content else []
                flagged = part.is_error and self._request.quirks["error_flag"]
                status = {"status": "error"} if flagged else {}
                return {"toolResult": {"toolUseId": part.call_id, "content": content, **status}}
            case Reasoning():
                assert part.replay is not None  # Only this endpoint's own reasoning gets this far.
                data = part.replay.data
                if "signature" not in data:
                    return data
                return {"reasoningContent": {"reasoningText": {"text": part.text, **data}}}

    def _media(self, media: Media) -> Block:
        if media.media_type not in MEDIA and media.kind != "text":
            raise unsupported(media.media_type)
        kind, name = MEDIA.get(media.media_type, ("document", "txt"))
        source = {"s3Location": {"uri": media.url}} if media.data is None else {"bytes": media.data}
        fields: Block = {"format": name, "source": source}
        if kind == "document":
            # Names must differ, allow few characters and are read by the model, so a file's own is not used.
            self._documents += 1
            fields["name"] = f"Document {self._documents}"
        return {kind: fields}


def _kind(block: Block) -> str:
    return block["document"]["format"] if "document" in block else next(iter(block))
