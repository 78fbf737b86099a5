"""Making a history, from any provider, acceptable to this one.

In this order: documents and the work of a provider's tools are fitted, blank text is left out, tool results
are paired with their calls, each part is adapted, a last assistant turn is sent as the model takes it, and
signed reasoning that follows a changed history is left out.
"""

import hashlib
import math
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count
from typing import Any, assert_never

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.core.messages import (
    ChatMessage,
    Content,
    Document,
    Media,
    Part,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    UploadedMedia,
    as_content,
    is_blank,
    longest_mark,
    sniff,
)
from llmclient.core.wrappers import tagged
from llmclient.errors import InvalidRequestError
from llmclient.translate.grounding import fit_grounding
from llmclient.translate.quirks import ALL_MEDIA, Quirks
from llmclient.translate.request import Request
from llmclient.translate.request import unsupported as unsupported
from llmclient.translate.signatures import Signed, adopt_signature, is_own
from llmclient.translate.system import name_in_text

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_-]")
_SPEAKER = re.compile(r"[^\s<|\\/>]+")  # OpenAI refuses any other name.


def encode_for_wire(value: Any) -> tuple[bytes, bool]:
    try:
        return codec.encode_fixing(value)
    except (TypeError, RecursionError) as error:
        raise InvalidRequestError(f"a tool's schema or arguments are not JSON: {error}") from None


def adapt_history(request: Request, messages: list[ChatMessage]) -> list[ChatMessage]:
    """Leave out what is empty or not this provider's, and rewrite what it would refuse."""
    for message in messages:
        if type(text := message.content) is not str or not text or text.isspace() or message.name:
            break
    else:
        return messages  # Nothing below changes plain text.
    messages = fit_grounding(request, messages)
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
        if any(
            not isinstance(p, Reasoning)
            or (_is_provider_block(p) and is_own(request, adopt_signature(request, p)))
            for p in parts
        ):
            return ChatMessage(message.role, parts, message.name)
    request.note("empty_dropped", f"an empty {message.role} turn was left out")
    return None


def _drop_blank_text(request: Request, message: ChatMessage) -> list[Part]:
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Text) and is_blank(part.text) and not is_own(request, part):
            if part.cache:
                request.note("cache_mark_dropped", "a cache mark was left out: it stood on no text")
            elif len(message.parts) > 1:
                request.note("empty_dropped", f"a blank text part of a {message.role} turn was left out")
        else:
            parts.append(part)
    return parts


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
    match part:
        case Media():
            if message.role == "assistant" and not re.fullmatch(
                request.quirks["assistant_media"], part.media_type
            ):
                raise unsupported("media in an assistant turn")
            return _as_text(request, part) or _check_media(request, part)
        case ToolResult():
            return _adapt_result(request, part, attachments)
        case Text():
            return _without_foreign_signature(request, part)
        case ToolCall():
            return _adapt_call(request, _without_foreign_signature(request, part))
        case Reasoning():
            if is_own(request, part := adopt_signature(request, part)):
                return part
            what = "a block of another endpoint's own" if _is_provider_block(part) else "reasoning"
            request.note("reasoning_dropped", f"{what} was left out: this endpoint does not take it back")
            return None
        case Document() if isinstance(part.content, Media):
            _check_media(request, part.content)
            return part
        case Document() | ProviderToolCall() | ProviderToolResult():
            return part  # Those that this provider cannot take are text by now.
        case _:
            assert_never(part)


def _is_provider_block(part: Reasoning) -> bool:
    """A block that we do not know, such as a provider's own tool at work, is kept with no text."""
    kind = part.replay.data.get("type") if part.replay else None
    return not part.text and kind not in (None, "reasoning", "redacted_thinking")


def _without_foreign_signature(request: Request, part: Signed) -> Signed:
    part = adopt_signature(request, part)
    if part.replay is None or is_own(request, part):
        return part
    if part.replay.data:
        request.note("signature_dropped", "another endpoint's signature was left out")
    return replace(part, replay=None)


def note_unless_cached(request: Request) -> None:
    if not request.quirks["cache_marks"]:
        request.note_once("cache_mark_dropped", "cache marks were left out: this provider takes none")


def placeholder_signature(request: Request) -> str:
    """Google's documented stand-in for the signature of a call that another model made."""
    request.note("signature_added", "a tool call with no signature was given Google's placeholder")
    return "skip_thought_signature_validator"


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
    parts: list[Content] = []
    # Anthropic wants text in an error, and nothing else.
    held = "" if result.is_error else request.quirks["result_media"]
    for part in result.parts:
        part = (isinstance(part, Media) and _as_text(request, part)) or part
        if isinstance(part, Text):
            if not is_blank(part.text):
                parts.append(part)
        elif isinstance(part, Document) or re.fullmatch(
            held, (part := _check_media(request, part)).media_type
        ):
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
    if not all(isinstance(part, Text) for part in parts):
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
    if isinstance(media, UploadedMedia):
        if not re.fullmatch(quirks["media"], media.media_type):
            raise unsupported(media.media_type)
        request.note_once("media_uploaded", "media too large for a request was sent through the files API")
    elif media.file_id:
        if not quirks["file_ids"] or not re.fullmatch(quirks["media"], media.media_type):
            raise unsupported("an OpenAI file id")
    elif media.url:
        scheme = media.url.partition(":")[0].lower()
        if scheme not in quirks["url_schemes"] or not re.fullmatch(quirks["media_urls"], media.media_type):
            raise unsupported(f"{media.media_type} by {scheme} URL, and this library fetches nothing itself")
    elif not re.fullmatch(quirks["media"], media.media_type):
        raise unsupported(media.media_type)
    elif quirks["inline_bytes"]:
        _check_size(request, media)
    return media


def inline_limit(quirks: Quirks, media: Media) -> float:
    """The most bytes that this part may have in a request, if it were the only one."""
    limits = quirks["inline_bytes"].items()
    return min(
        [most for kind, most in limits if kind == ALL_MEDIA or re.fullmatch(kind, media.media_type)],
        default=math.inf,
    )


def _check_size(request: Request, media: Media) -> None:
    quirks, size = request.quirks, len(media.data or b"")
    request.media_bytes += size
    if size > (most := inline_limit(quirks, media)):
        what = f"{media.media_type} of {size:,} bytes, but at most {most:,}"
    elif request.media_bytes > (most := quirks["inline_bytes"].get(ALL_MEDIA, math.inf)):
        what = f"more than {most:,} bytes of media in a request"
    else:
        return
    raise unsupported(what + ("; upload=True sends it through the files API" if quirks["uploads"] else ""))


def pair_results(request: Request, messages: list[ChatMessage]) -> list[ChatMessage]:
    """Follow each turn that calls tools with one tool turn, which has the results in call order."""
    paired: list[ChatMessage] = []
    used_ids: set[str] = set()
    step: _Step | None = None
    for message in messages:
        if message.role == "tool":
            for result in message.parts:
                assert isinstance(result, ToolResult)
                if step is None or not step.answer(result):
                    raise InvalidRequestError(
                        f"the tool result for {result.call_id!r} has no unanswered call before it"
                    )
            if step is not None and not step.waiting:
                paired += step.turns(request, used_ids)
                step = None
        elif step is not None:
            if message.role == "assistant":
                break
            step.between.append(message)
        elif message.role == "assistant" and message.tool_calls:
            step = _Step(message)
        else:
            paired.append(message)
    if step is not None:
        raise InvalidRequestError(f"no tool result follows the call {', '.join(map(repr, step.waiting))}")
    return paired


class _Step:
    """An assistant turn whose results are being collected."""

    def __init__(self, message: ChatMessage) -> None:
        self.parts = list(message.parts)
        self.name = message.name
        self.results: dict[int, ToolResult] = {}  # By the position of the call.
        self.between: list[ChatMessage] = []
        self.waiting: defaultdict[str, deque[int]] = defaultdict(deque)
        for position, part in enumerate(self.parts):
            if isinstance(part, ToolCall):
                self.waiting[part.id].append(position)

    def answer(self, result: ToolResult) -> bool:
        positions = self.waiting.get(result.call_id)
        if not positions:
            return False
        self.results[positions.popleft()] = result
        if not positions:
            del self.waiting[result.call_id]
        return True

    def turns(self, request: Request, used_ids: set[str]) -> list[ChatMessage]:
        order = sorted(self.results)
        if order != list(self.results):
            request.note("results_reordered", "tool results were put in the order of their calls")
        for message in self.between:
            request.note("turn_moved", f"a {message.role} turn was moved after the tool results around it")
        results = []
        for position in order:
            call, result = self.parts[position], self.results[position]
            assert isinstance(call, ToolCall)
            wire_id = _wire_id(request, call, used_ids)
            if wire_id != call.id:
                request.note("call_id_rewritten", f"the tool call id {call.id!r} was sent as {wire_id!r}")
                self.parts[position], result = replace(call, id=wire_id), replace(result, call_id=wire_id)
            used_ids.add(wire_id)
            results.append(result)
        return [ChatMessage("assistant", self.parts, self.name), ChatMessage("tool", results), *self.between]


def _wire_id(request: Request, call: ToolCall, used_ids: set[str]) -> str:
    """Depends only on earlier turns, so a growing history keeps its ids."""
    own = call.replay is not None and call.replay.issuer == request.issuer
    if call.id not in used_ids and (own or re.fullmatch(request.quirks["call_id"], call.id)):
        return call.id
    # Nine letters and digits suit every provider.
    candidates = (codec.digest(call.id, salt)[:9] for salt in count(len(used_ids)))
    return next(candidate for candidate in candidates if candidate not in used_ids)


_GO_ON = "Continue your last answer from exactly where it stopped. Do not repeat any of it."


def fit_prefill(request: Request) -> None:
    *earlier, turn = request.messages
    *others, last = turn.parts
    rule = request.quirks["prefill"]
    # A turn that paused while the provider ran its own tools goes back as it came.
    is_opaque = isinstance(last, Reasoning) and last.replay and "type" in last.replay.data
    is_paused = is_opaque or isinstance(last, ProviderToolCall | ProviderToolResult)
    if request.resumes or rule == "yes" or is_paused:
        request.resumes = request.resumes or bool(is_paused)
        return
    if rule == "no" or (rule == "trimmed" and (request.is_reasoning or request.schema is not None)):
        request.note(
            "prefill_asked", "this model takes no last assistant turn, so a user turn asked it to go on"
        )
        request.messages = [*request.messages, ChatMessage("user", _GO_ON)]
    elif rule == "marked":
        request.echo = turn.text
    elif isinstance(last, Text) and (trimmed := last.text.rstrip()) != last.text:
        request.note("prefill_trimmed", "the whitespace that ends the last assistant turn was left out")
        request.echo = last.text.removeprefix(trimmed)
        request.messages = [
            *earlier,
            replace(turn, content=as_content([*others, replace(last, text=trimmed)])),
        ]


class _Prefix:
    """A running digest. Stored histories hold its values, so what goes into it must never change."""

    def __init__(self, request: Request) -> None:
        tools = [(tool.name, tool.description, tool.parameters) for tool in request.tools]
        start = (request.system, [*tools, *[tool.name for tool in request.hosted_tools]])
        self._hash = hashlib.sha256(encode_for_wire(start)[0])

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
        case Document():
            return part.title, part.content if isinstance(part.content, str) else _essence(part.content)
        case ProviderToolCall():
            return part.id
        case ProviderToolResult():
            return part.call_id
        case _:
            assert_never(part)


def _sorted(value: Any) -> Any:
    """Some stores, such as PostgreSQL's `jsonb`, give keys back in another order."""
    return msgspec.to_builtins(value, str_keys=True, order="sorted", enc_hook=float)


def prefix_of(request: Request) -> str:
    prefix = _Prefix(request)
    # The rest of a paused turn becomes a part of that turn.
    for message in request.messages[:-1] if request.resumes else request.messages:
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
