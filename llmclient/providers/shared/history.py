"""Making the parts of a history, from any provider, acceptable to this one."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

from msgspec.structs import replace

from llmclient.core import codec
from llmclient.core.errors import InvalidRequestError, UnsupportedError
from llmclient.core.media import Media, sniff
from llmclient.core.messages import (
    ChatMessage,
    Part,
    Reasoning,
    Replay,
    Text,
    ToolCall,
    ToolResult,
    is_blank,
    longest_mark,
)
from llmclient.core.openai_shape import ANTHROPIC, GOOGLE, OPENROUTER
from llmclient.core.tags import tagged
from llmclient.providers.request import Request
from llmclient.providers.shared.pairing import pair_results
from llmclient.providers.shared.turns import as_content, name_in_text

_Signed = TypeVar("_Signed", bound=Text | Reasoning | ToolCall)
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")
_SPEAKER = re.compile(r"[^\s<|\\/>]+")  # OpenAI refuses any other name.


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"passed over: it cannot take {what}", code="unsupported")


def encode_for_wire(value: Any) -> tuple[bytes, bool]:
    try:
        return codec.encode_mended(value)
    except (TypeError, RecursionError) as error:
        raise InvalidRequestError(f"a tool's schema or arguments are not JSON: {error}") from None


def adapt_history(request: Request, messages: list[ChatMessage]) -> list[ChatMessage]:
    """Leave out what is empty or not this provider's, and rewrite what it would refuse."""
    for message in messages:
        if type(text := message.content) is not str or not text or text.isspace() or message.name:
            break
    else:
        return messages  # Nothing below changes plain text.
    kept = [adapted for message in messages if (adapted := _without_blanks(request, message))]
    return [turn for message in pair_results(request, kept) for turn in _adapt_turn(request, message)]


def check_opening(request: Request) -> None:
    """For a conversation that the assistant opens."""
    rule, first = request.quirks["user_first"], request.messages[0]
    if rule == "always" or (rule == "before_calls" and first.tool_calls):
        raise unsupported("a conversation that opens with this assistant turn")


def _without_blanks(request: Request, message: ChatMessage) -> ChatMessage | None:
    if isinstance(message.content, str):
        if not is_blank(message.content):
            return message
    else:
        parts = _drop_blank_text(request, message)
        # Reasoning with no answer after it is refused.
        if any(not isinstance(part, Reasoning) for part in parts):
            return ChatMessage(message.role, parts, message.name)
    request.note("empty_dropped", f"an empty {message.role} turn was left out")
    return None


def _drop_blank_text(request: Request, message: ChatMessage) -> list[Part]:
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Text) and is_blank(part.text) and not _is_own(request, part):
            if part.cache:
                request.note("cache_mark_dropped", "a cache mark was left out: it stood on no text")
            elif len(message.parts) > 1:
                request.note("empty_dropped", f"a blank text part of a {message.role} turn was left out")
        else:
            parts.append(part)
    return parts


def _is_own(request: Request, part: Text | Reasoning | ToolCall) -> bool:
    return part.replay is not None and part.replay.issuer == request.issuer and request.quirks["replay"]


def _adapt_turn(request: Request, message: ChatMessage) -> Iterator[ChatMessage]:
    if message.name and not (request.quirks["names"] and _SPEAKER.fullmatch(message.name)):
        if message.role == "user":
            request.note("name_moved", "a speaker's name was put in the text of the turn")
            message = name_in_text(message)
        else:
            request.note("name_dropped", f"the name of a {message.role} turn was left out")
            message = ChatMessage(message.role, message.content)
    if isinstance(message.content, str):
        yield message
        return
    attachments: list[Part] = []
    adapted = [_adapt_part(request, message, part, attachments) for part in message.parts]
    parts = [part for part in adapted if part is not None]
    if len(parts) > 1 and message.role == "assistant":
        parts = _calls_last(request, parts)
    yield ChatMessage(message.role, as_content(parts), message.name)
    if attachments:
        yield ChatMessage("user", attachments)


def _calls_last(request: Request, parts: list[Part]) -> list[Part]:
    """Some servers refuse text between a call and its result. A signed turn goes back as it came."""
    ordered = sorted(parts, key=lambda part: isinstance(part, ToolCall))
    if ordered == parts or any(getattr(part, "replay", None) for part in parts):
        return parts
    request.note("text_moved", "text that followed a tool call was moved before the calls of its turn")
    return ordered


def _adapt_part(request: Request, message: ChatMessage, part: Part, attachments: list[Part]) -> Part | None:
    if getattr(part, "cache", False):
        note_unless_cached(request)
    if isinstance(part, Media):
        if message.role == "assistant" and not re.fullmatch(
            request.quirks["assistant_media"], part.media_type
        ):
            raise unsupported("media in an assistant turn")
        return _as_text(request, part) or _check_media(request, part)
    if isinstance(part, ToolResult):
        return _adapt_result(request, part, attachments)
    if part.replay is not None and not _is_own(request, part):
        part = _adopt_signature(request, part, part.replay)
    if not _is_own(request, part):
        if isinstance(part, Reasoning):
            request.note("reasoning_dropped", "reasoning that this endpoint does not take back was left out")
            return None
        if part.replay is not None:
            if part.replay.data:
                request.note("signature_dropped", "another endpoint's signature was left out")
            part = replace(part, replay=None)
    return _adapt_call(request, part) if isinstance(part, ToolCall) else part


def note_unless_cached(request: Request) -> None:
    if not request.quirks["cache_marks"]:
        request.note_once("cache_mark_dropped", "cache marks were left out: this provider takes none")


def _adopt_signature(request: Request, part: _Signed, replay: Replay) -> _Signed:
    """A signature from a dict goes to any model of its maker, as this format spells it."""
    data, wire, model = replay.data, request.format, request.model.lower()
    is_chat = wire == "openai-chat"
    if replay.issuer == GOOGLE and (wire == "gemini" or (is_chat and "gemini" in model)):
        if is_chat:
            data = {"extra_content": {"google": {"thought_signature": data["thoughtSignature"]}}}
    elif replay.issuer == ANTHROPIC and "claude" in model and wire in ("anthropic", "bedrock", "openai-chat"):
        if is_chat and request.quirks["reasoning_details"]:
            return part
        if is_chat:
            data = {"thinking_block": data}
        elif wire == "bedrock" and "data" in data:
            data = {"reasoningContent": {"redactedContent": data["data"]}}
    elif not (replay.issuer == OPENROUTER and is_chat and request.quirks["reasoning_details"]):
        return part
    return replace(part, replay=Replay(request.issuer, data))


def _adapt_call(request: Request, call: ToolCall) -> ToolCall:
    if request.quirks["tools"] == "no":
        raise unsupported("tool calls")
    encode_for_wire(call.arguments)
    name = _NOT_IN_NAMES.sub("_", call.name)[:64] or "_"
    if name != call.name:
        request.note("tool_name_rewritten", f"the tool name {call.name!r} was sent as {name!r}")
        call = replace(call, name=name)
    if call.arguments is None:
        request.note("arguments_wrapped", f"the broken arguments of call {call.id!r} were sent as a string")
        call = replace(call, arguments={"invalid_json": call.raw_arguments or ""})
    return call


def _adapt_result(request: Request, result: ToolResult, attachments: list[Part]) -> ToolResult:
    parts: list[Text | Media] = []
    # Anthropic wants text in an error, and nothing else.
    held = "" if result.is_error else request.quirks["result_media"]
    for part in result.parts:
        part = (isinstance(part, Media) and _as_text(request, part)) or part
        if isinstance(part, Text):
            if not is_blank(part.text):
                parts.append(part)
        elif re.fullmatch(held, (part := _check_media(request, part)).media_type):
            parts.append(part)
        else:
            request.note(
                "media_moved", f"media from call {result.call_id!r} was sent in a user turn after it"
            )
            parts.append(Text(f"[{part.media_type} attached below]"))
            attachments += [Text(f"Attached by tool call {result.call_id}:"), part]
    if result.is_error and not (request.quirks["error_flag"] and parts):
        request.note(
            "error_as_text", f"the result of call {result.call_id!r} was marked as an error in its text"
        )
        parts.insert(0, Text("Error:"))
    if cache := longest_mark([result.cache, *[part.cache for part in result.parts]]):
        note_unless_cached(request)
    adapted = ToolResult(
        result.call_id, [replace(p, cache=False) for p in parts] or "", result.is_error, cache
    )
    if any(isinstance(part, Media) for part in parts):
        return adapted
    return replace(adapted, content=adapted.text)


def _as_text(request: Request, media: Media) -> Text | None:
    """A text file, for a provider that takes no such files."""
    if media.kind != "text" or media.data is None or re.fullmatch(request.quirks["media"], media.media_type):
        return None
    try:
        text = media.data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    request.note("file_as_text", "a text file was sent as text in <file> tags")
    return Text(
        tagged("file", f"Name: {media.filename}\n{text}" if media.filename else text, "\n"), media.cache
    )


def _check_media(request: Request, media: Media) -> Media:
    quirks = request.quirks
    if media.data and media.kind != "text" and (real := sniff(media.data)) not in (None, media.media_type):
        request.note(
            "media_type_corrected", f"media labelled {media.media_type} was sent as {real}, which it is"
        )
        media = replace(media, media_type=real)
    if media.detail not in (None, "auto") and not quirks["image_detail"]:
        request.note_once("setting_dropped", "an image's detail was left out: this provider does not take it")
    if media.file_id:
        if not quirks["file_ids"] or not re.fullmatch(quirks["media"], media.media_type):
            raise unsupported("an OpenAI file id")
    elif media.url:
        scheme = media.url.partition(":")[0].lower()
        if scheme not in quirks["url_schemes"] or not re.fullmatch(quirks["media_urls"], media.media_type):
            raise unsupported(f"{media.media_type} by {scheme} URL, and this library fetches nothing itself")
    elif not re.fullmatch(quirks["media"], media.media_type):
        raise unsupported(media.media_type)
    return media
