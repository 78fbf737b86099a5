"""A message and the parts that it is made of.

Code that takes parts apart does so in a `match` that ends in `assert_never`, so that mypy names every place
that must say what it does with a new kind of part.
"""

import codecs
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias, assert_never
from urllib.parse import unquote_to_bytes, urlsplit

import msgspec
from msgspec.structs import force_setattr, replace

from llmclient import codec
from llmclient.core.citations import Citation, map_source
from llmclient.errors import InvalidRequestError

Cache: TypeAlias = bool | Literal["5m", "1h"]
"""A cache mark: True for the provider's usual lifetime, or a lifetime."""
CACHE_MARKS = (False, True, "5m", "1h")

_MEDIA_TYPE = re.compile(r"[a-z0-9.+-]+/(?:[a-z0-9.+_-]+|\*)")
# `mimetypes` lacks these on some systems, or spells them in a way that providers refuse.
_SUFFIXES = {
    ".webp": "image/webp",
    ".heic": "image/heic",
    ".wav": "audio/wav",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".m4a": "audio/mp4",
    ".md": "text/markdown",
    **dict.fromkeys(
        ".json .jsonl .yaml .yml .toml .ini .xml .log .sql .sh .rs .go .ts".split(), "text/plain"
    ),
}
# Downloads often keep the wrong suffix, and providers refuse bytes that belie their type.
_SIGNATURES = {
    rb"\x89PNG\r\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"%PDF-": "application/pdf",
}
_ALIASES = {"image/jpg": "image/jpeg", "audio/mp3": "audio/mpeg", "audio/x-wav": "audio/wav"}


class Media(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag="media"):
    """An image, a document, audio or video. `cache=True` marks the end of a prefix to cache."""

    media_type: str
    data: bytes | None = None
    url: str | None = None
    file_id: str | None = None
    filename: str | None = None
    detail: str | None = None
    cache: Cache = False

    def __post_init__(self) -> None:
        media_type = str(self.media_type).partition(";")[0].strip().lower()
        if not _MEDIA_TYPE.fullmatch(media_type):
            raise InvalidRequestError(f"{self.media_type!r} is not a media type such as 'image/png'")
        msgspec.structs.force_setattr(self, "media_type", _ALIASES.get(media_type, media_type))
        if not (self.data or self.url or self.file_id):
            raise InvalidRequestError(f"the media {self.filename or media_type} is empty")
        if not isinstance(self.data, bytes | None):
            raise InvalidRequestError(f"media data must be bytes, not {type(self.data).__name__}")
        if self.data and media_type.endswith("*"):
            raise InvalidRequestError(f"media data needs an exact type, not {media_type!r}")

    @classmethod
    def from_bytes(
        cls, data: bytes, media_type: str, *, filename: str | None = None, cache: Cache = False
    ) -> Self:
        """Media from memory."""
        if isinstance(data, bytearray | memoryview):
            data = bytes(data)
        return cls(media_type, data, filename=filename, cache=cache)

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], media_type: str | None = None, *, cache: Cache = False
    ) -> Self:
        """Read a file now, once. Its first bytes or its suffix give the media type, unless you do."""
        name = os.path.basename(path)
        try:
            with open(path, "rb") as file:
                data = file.read()
        except OSError as error:
            raise InvalidRequestError(f"cannot read {os.fspath(path)}: {error.strerror}") from error
        media_type = media_type or sniff(data) or _guess(name)
        if media_type is None:
            raise InvalidRequestError(f"cannot tell the media type of {name!r}: pass media_type=")
        return cls(media_type, data, filename=name, cache=cache)

    @classmethod
    def from_url(cls, url: str, media_type: str | None = None, *, cache: Cache = False) -> Self:
        """Media that the provider fetches, or a `data:` URL. With no known suffix it counts as an image."""
        try:
            if url.startswith("data:"):
                head, _, body = url[5:].partition(",")
                if head.endswith(";base64"):
                    data = msgspec.convert("".join(body.split()), bytes)  # Many encoders wrap their lines.
                else:
                    data = unquote_to_bytes(body)
                return cls(media_type or head, data, cache=cache)
            parts = urlsplit(url)
        except (ValueError, msgspec.ValidationError) as error:
            raise InvalidRequestError(f"the media URL is malformed: {error}") from None
        if not parts.netloc or parts.scheme in ("", "file"):
            raise InvalidRequestError("a media URL needs a scheme and a host; for a file use Media.from_path")
        return cls(media_type or _guess(parts.path) or "image/*", url=url, cache=cache)

    @property
    def kind(self) -> str:
        """`pdf`, or the first half of the media type: `image`, `audio`, `video`, `text`..."""
        return "pdf" if self.media_type == "application/pdf" else self.media_type.partition("/")[0]

    def __repr__(self) -> str:
        source = f"{len(self.data)} bytes" if self.data else repr(self.url or self.file_id)
        return f"Media({self.media_type!r}, {source})"


class UploadedMedia(Media, frozen=True, tag="media"):
    """Media that the client has put in one account's files. It is in requests only, never in a history."""

    size: int = 0


def sniff(data: bytes) -> str | None:
    """The media type that the first bytes show, if they show one."""
    return next((kind for start, kind in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def _guess(name: str) -> str | None:
    import mimetypes

    suffix = os.path.splitext(name)[1].lower()
    return _SUFFIXES.get(suffix) or mimetypes.guess_type("file" + suffix)[0]


Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]


class _Stored(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The names of these fields are the storage format, in which an unknown one is damage."""


class Replay(_Stored, frozen=True):
    """A provider's own state, such as a signature. It goes back to its issuer and nowhere else."""

    issuer: str
    data: dict[str, Any]
    prefix: str | None = None  # A digest of what came before, where the provider binds the state to that.


class Text(_Stored, frozen=True, tag="text"):
    """Text. `cache=True` marks the end of a prefix to cache, and `cache="1h"` keeps it for an hour."""

    text: str
    cache: Cache = False
    replay: Replay | None = None


class Document(_Stored, frozen=True, tag="document"):
    """Text or a file that the answer may cite. It goes in a user turn or in a tool's result.

    A text file is kept as its text. `title` and `url` come back in each citation of it.
    """

    content: str | Media
    title: str | None = None
    url: str | None = None
    cache: Cache = False

    def __post_init__(self) -> None:
        if not isinstance(self.title, str | None) or not isinstance(self.url, str | None):
            raise InvalidRequestError("a document's title and url must be strings")
        if isinstance(media := self.content, Media):
            force_setattr(self, "title", self.title or media.filename)
            force_setattr(self, "cache", self.cache or media.cache)
            is_text = media.kind == "text" and media.data
            force_setattr(self, "content", _file_text(media) if is_text else replace(media, cache=False))
        elif not isinstance(self.content, str):
            kind = type(self.content).__name__
            raise InvalidRequestError(f"a document is a string or Media.from_path(...), not {kind}")
        if isinstance(self.content, str) and is_blank(self.content):
            raise InvalidRequestError(f"the document {self.title or ''} is empty".replace("  ", " "))


def _file_text(media: Media) -> str:
    data = media.data or b""
    try:
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidRequestError(
            f"the document {media.filename or media.media_type} is not UTF-8: decode it, and pass its text"
        ) from None


class Reasoning(_Stored, frozen=True, tag="reasoning"):
    """A model's reasoning. The text is empty where the provider gave only an opaque item."""

    text: str
    replay: Replay | None = None


class _DigitsLost(Exception):
    pass


def _exact_float(text: str) -> float:
    if repr(number := float(text)) != text:
        raise _DigitsLost
    return number


_AS_WRITTEN = msgspec.json.Decoder(dict[str, Any], float_hook=codec.keep_digits)
_EXACT_OBJECT = msgspec.json.Decoder(dict[str, Any], float_hook=_exact_float)


class ToolCall(_Stored, frozen=True, tag="tool_call"):
    """A request to run a tool. If the model wrote broken JSON, `arguments` is None: see `raw_arguments`.

    `raw_arguments` is also kept when a float cannot hold a number as it was written, such as 19.90.
    """

    id: str
    name: str
    arguments: dict[str, Any] | None
    raw_arguments: str | None = None
    replay: Replay | None = None

    @classmethod
    def parse(cls, id: str, name: str, raw: str) -> Self:
        """Make a call from arguments written as JSON text. Blank text and `null` mean no arguments."""
        if raw.strip() in ("", "null"):
            return cls(id, name, {})
        try:
            try:
                return cls(id, name, codec.decode(raw, _EXACT_OBJECT, constant=int))  # int refuses NaN.
            except _DigitsLost:
                return cls(id, name, codec.decode(raw, codec.OBJECT, constant=int), raw)
        except codec.MALFORMED:
            return cls(id, name, None, raw)

    @property
    def arguments_json(self) -> str:
        """The arguments as JSON text, with every digit that the model wrote."""
        raw = self.raw_arguments
        # The text is out of date if the call was copied with other arguments.
        if raw is not None and self.parse(self.id, self.name, raw).arguments == self.arguments:
            return raw
        return "" if self.arguments is None else codec.to_text(self.arguments)


def exact_arguments(call: ToolCall) -> dict[str, Any] | None:
    """The arguments for a request's body, in which their numbers are written with the model's own digits."""
    return call.arguments if call.raw_arguments is None else codec.decode(call.arguments_json, _AS_WRITTEN)


def rename_arguments(call: ToolCall, names: dict[str, str]) -> ToolCall:
    if not call.arguments or names.keys().isdisjoint(call.arguments):
        return call
    written = exact_arguments(call) or {}
    text = codec.to_text({names.get(name, name): value for name, value in written.items()})
    return msgspec.structs.replace(ToolCall.parse(call.id, call.name, text), replay=call.replay)


Content: TypeAlias = Text | Media | Document
"""What a user turn or a tool's result may hold."""


class ToolResult(_Stored, frozen=True, tag="tool_result"):
    """What a tool returned: text, `Text`, `Media` and `Document` parts, or a JSON value, kept as its text."""

    call_id: str
    content: Any
    is_error: bool = False
    cache: Cache = False

    def __post_init__(self) -> None:
        content = self.content
        if isinstance(content, str):
            return
        items = content if isinstance(content, list | tuple) else [content]
        if any(isinstance(item, Content) for item in items):
            content = tuple(i if isinstance(i, Content) else Text(self._as_text(i)) for i in items)
        else:
            content = self._as_text(content)
        force_setattr(self, "content", content)

    def _as_text(self, value: Any) -> str:
        from pydantic_core import to_jsonable_python

        try:
            return value if isinstance(value, str) else codec.to_text(to_jsonable_python(value))
        except ValueError as error:
            raise InvalidRequestError(f"the result of call {self.call_id!r} is not JSON: {error}") from None

    @property
    def parts(self) -> tuple[Content, ...]:
        """The content as parts, also when it is a string."""
        content: str | tuple[Content, ...] = self.content
        return (Text(content),) if isinstance(content, str) else content

    @property
    def text(self) -> str:
        """The text, without any media or documents."""
        return paragraphs(self.parts)


class ProviderToolCall(_Stored, frozen=True, tag="provider_tool_call"):
    """A call of a tool that the provider runs itself. There is nothing for the caller to run.

    `name` is `web_search`, `web_fetch`, `code_execution`, `file_search` or the provider's own name.
    """

    id: str
    name: str
    arguments: dict[str, Any] = {}
    replay: Replay | None = None


class SearchResult(_Stored, frozen=True):
    """A page or a file that a provider's tool found."""

    url: str | None = None
    title: str | None = None
    text: str | None = None  # Some providers give it only encrypted.


class ProviderToolResult(_Stored, frozen=True, tag="provider_tool_result"):
    """What a provider's tool gave. It may come in a later assistant turn than its call."""

    call_id: str
    name: str
    text: str = ""
    results: tuple[SearchResult, ...] = ()
    is_error: bool = False
    replay: Replay | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "results", tuple(self.results))


ProviderPart: TypeAlias = ProviderToolCall | ProviderToolResult
Part: TypeAlias = Text | Media | Document | Reasoning | ToolCall | ToolResult | ProviderPart
"""One piece of a message's content."""


class ChatMessage(msgspec.Struct, frozen=True, omit_defaults=True):
    """One turn. `content` is a string or parts; the role `developer` is read as `system`."""

    role: Role
    content: str | Sequence[Part | str]
    name: str | None = None
    citations: tuple[Citation, ...] = ()  # An answer's sources. Their spans index `text`.

    def __post_init__(self) -> None:
        content = self.content
        if type(content) is not str:
            if isinstance(content, list | tuple):
                force_setattr(self, "content", tuple(Text(p) if isinstance(p, str) else p for p in content))
            elif isinstance(content, Part):
                force_setattr(self, "content", (content,))
        if self.role == "developer":
            force_setattr(self, "role", "system")

    @property
    def parts(self) -> tuple[Part, ...]:
        """The content as parts, also when it is a string."""
        return (Text(self.content),) if isinstance(self.content, str) else self.content  # type: ignore[return-value]

    @property
    def text(self) -> str:
        """All of the text, without reasoning."""
        if isinstance(self.content, str):
            return self.content
        return "".join([part.text for part in self.content if isinstance(part, Text | ToolResult)])

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls among the parts."""
        if isinstance(self.content, str):
            return ()
        return tuple([part for part in self.content if isinstance(part, ToolCall)])


def paragraphs(parts: Sequence[Part]) -> str:
    """Join the text parts with blank lines, for a slot that takes one string."""
    return "\n\n".join([part.text for part in parts if isinstance(part, Text)])


def final_text(message: ChatMessage) -> str:
    """An answer without what the model said before the provider ran its tools, such as "I will search"."""
    if isinstance(message.content, str):
        return message.content
    pieces: list[str] = []
    for part in reversed(message.parts):
        if isinstance(part, Text) and part.text:
            pieces.append(part.text)
        elif pieces and isinstance(part, ProviderPart):
            break
    return "".join(reversed(pieces))


def documents_in(messages: Iterable[ChatMessage]) -> list[Document]:
    """In the order that `Citation.document` counts."""
    parts = [part for message in messages if type(message.content) is not str for part in message.parts]
    inner = [item for part in parts for item in (part.parts if isinstance(part, ToolResult) else (part,))]
    return [part for part in inner if isinstance(part, Document)]


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def longest_mark(marks: Iterable[Cache]) -> Cache:
    """The one cache mark that stands for several."""
    return max(filter(None, marks), key=CACHE_MARKS.index, default=False)


def as_content(parts: Sequence[Part]) -> str | Sequence[Part]:
    """A string, where that says all that the parts do."""
    if len(parts) == 1 and isinstance(only := parts[0], Text) and not only.cache and only.replay is None:
        return only.text
    return parts


def map_text(message: ChatMessage, change: Callable[[str], str]) -> ChatMessage:
    """A copy in which `change` has been applied to every text and file name, but not to ids or tools' names.

    An answer whose text changes loses its citations, which point into the old text and may repeat it.
    """
    content = message.content
    changed = change(content) if isinstance(content, str) else [_map_part(p, change) for p in message.parts]
    mapped = ChatMessage(message.role, changed, message.name and change(message.name))
    if not message.citations or mapped.text != message.text:
        return mapped
    return replace(mapped, citations=tuple([map_source(each, change) for each in message.citations]))


def _map_part(part: Part, change: Callable[[str], str]) -> Part:
    match part:
        case Reasoning(replay=Replay(data={"type": "compaction", "content": str(summary)}) as replay):
            # It stands for all the turns before it, so it is reworded and never dropped.
            data = {**replay.data, "content": change(summary)}
            return Reasoning(part.text and change(part.text), replace(replay, data=data))
        case Text() | Reasoning():
            text = part.text and change(part.text)
            # A signature is good only for the text that it was issued with.
            is_same = text == part.text and not _would_change(own_data(part), change, part.text)
            return part if is_same else replace(part, text=text, replay=None)
        case Media():
            if part.filename:
                part = replace(part, filename=change(part.filename))
            if part.kind != "text" or not part.data:
                return part
            text = change(part.data.decode(errors="surrogateescape"))
            return replace(part, data=text.encode(errors="surrogateescape"))
        case ToolCall():
            if part.arguments is None:
                return replace(part, raw_arguments=part.raw_arguments and change(part.raw_arguments))
            arguments = _map_strings(part.arguments, change)
            return (
                part
                if arguments == part.arguments
                else replace(part, arguments=arguments, raw_arguments=None)
            )
        case ToolResult():
            if isinstance(part.content, str):
                return replace(part, content=change(part.content))
            return replace(part, content=tuple([_map_part(inner, change) for inner in part.parts]))
        case Document():
            title, url = part.title and change(part.title), part.url and change(part.url)
            if isinstance(part.content, Media):
                return replace(part, content=_map_part(part.content, change), title=title, url=url)
            text = change(part.content)  # An emptied document keeps its place, and so the others' numbers.
            return replace(part, content="[removed]" if is_blank(text) else text, title=title, url=url)
        case ProviderToolCall():
            call = replace(part, arguments=_map_strings(part.arguments, change))
            is_same = call == part and not _would_change(own_data(part), change)
            return part if is_same else replace(call, replay=None)
        case ProviderToolResult():
            found = [SearchResult(*_map_strings([*msgspec.structs.astuple(r)], change)) for r in part.results]
            result = replace(part, text=part.text and change(part.text), results=tuple(found))
            is_same = result == part and not _would_change(own_data(part), change, part.text)
            return part if is_same else replace(result, replay=None)
        case _:
            assert_never(part)


# The keys of a replay whose strings are labels or ciphertext, and not words.
_OPAQUE = re.compile(
    r"(.*_)?(id|type|name)|role|status|phase|format|field|data|result|encrypted_.*|.*[sS]ignature|redacted.*"
)


def _would_change(value: Any, change: Callable[[str], str], seen: str = "") -> bool:
    """Whether a replay holds words that `change` alters. It may hold more of them than its part shows."""
    if isinstance(value, dict):
        is_file = value.get("media_type") == "text/plain"
        value = [
            item
            for key, item in value.items()
            if not (isinstance(item, str) and _OPAQUE.fullmatch(key)) or (is_file and key == "data")
        ]
    if isinstance(value, list):
        return any(_would_change(item, change, seen) for item in value)
    return isinstance(value, str) and value not in ("", seen) and change(value) != value


def map_media(message: ChatMessage, change: Callable[[Media], Media]) -> ChatMessage:
    """A copy in which `change` has been applied to all media, in documents and in tools' results too."""

    def changed(part: Part) -> Any:
        match part:
            case Media():
                return change(part)
            case ToolResult():
                is_text = isinstance(part.content, str)
                return part if is_text else replace(part, content=tuple(map(changed, part.parts)))
            case Document():
                return part if isinstance(part.content, str) else replace(part, content=change(part.content))
            case Text() | Reasoning() | ToolCall() | ProviderToolCall() | ProviderToolResult():
                return part
            case _:
                assert_never(part)

    is_text = isinstance(message.content, str)
    return message if is_text else replace(message, content=tuple(map(changed, message.parts)))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


_ALLOWED_PARTS: dict[str, tuple[type[Part], ...]] = {
    "system": (Text,),
    "user": (Text, Media, Document),
    "assistant": (Text, Media, Reasoning, ToolCall, ProviderToolCall, ProviderToolResult),
    "tool": (ToolResult,),
}


def check_message(message: ChatMessage) -> None:
    """Raises `InvalidRequestError` for a wrong role, or a part that is malformed or out of place."""
    role = message.role
    if not isinstance(role, str) or role not in _ALLOWED_PARTS:
        raise InvalidRequestError(f"unknown role {role!r}; use system, user, assistant or tool")
    if not isinstance(message.content, str | tuple):
        kind = type(message.content).__name__
        raise InvalidRequestError(f"content must be a string or a list of parts, not {kind}")
    if role == "tool" and (isinstance(message.content, str) or not message.content):
        raise InvalidRequestError("a tool turn needs a tool_call_id, or ToolResult(call_id, content) parts")
    for part in message.parts:
        if not isinstance(part, _ALLOWED_PARTS[role]):
            raise InvalidRequestError(f"content of a {role} turn cannot hold {type(part).__name__}")
        _check_part(part)


def _check_part(part: Part) -> None:
    """A struct does not check its fields' types as it is made."""
    if (getattr(part, "cache", False) or False) not in CACHE_MARKS:
        raise InvalidRequestError("a part's cache must be True, False, '5m' or '1h'")
    match part:
        case Text() | Reasoning():
            is_sound = isinstance(part.text, str)
        case Media() | Document():
            is_sound = True  # It checks itself.
        case ToolCall():
            is_sound = (
                isinstance(part.id, str)
                and isinstance(part.name, str)
                and isinstance(part.arguments, dict | None)
            )
        case ToolResult():
            is_sound = isinstance(part.call_id, str)
            for inner in () if isinstance(part.content, str) else part.parts:
                _check_part(inner)
        case ProviderToolCall():
            is_sound = all(map(isinstance, (part.id, part.name, part.arguments), (str, str, dict)))
        case ProviderToolResult():
            is_sound = all(isinstance(text, str) for text in (part.call_id, part.name, part.text)) and all(
                isinstance(found, SearchResult) for found in part.results
            )
        case _:
            assert_never(part)
    if not is_sound:
        raise InvalidRequestError(f"a {type(part).__name__} part has a field of the wrong type")


_MEDIA_BYTES = 6000  # No provider counts an image as more tokens than this.


def text_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def message_bytes(message: ChatMessage) -> int:
    """The size of what a model reads. No token is shorter than a byte, and most take four."""
    content = message.content
    return text_bytes(content) if isinstance(content, str) else sum(map(_part_bytes, message.parts))


def _part_bytes(part: Part) -> int:
    match part:
        case Text() | Reasoning():
            return text_bytes(part.text)
        case Media():
            size = part.size if isinstance(part, UploadedMedia) else len(part.data or b"")
            return size if part.kind == "text" else _MEDIA_BYTES + (0 if part.kind == "image" else size // 20)
        case ToolCall():
            return text_bytes(part.name + codec.to_text(part.arguments))
        case ToolResult():
            return sum(map(_part_bytes, part.parts))
        case Document():
            inner = Text(part.content) if isinstance(part.content, str) else part.content
            return _part_bytes(inner) + text_bytes((part.title or "") + (part.url or ""))
        case ProviderToolCall() | ProviderToolResult():
            # Its issuer reads the pages that the replay holds encrypted. Any other reads the rest.
            plain, own = replace(part, replay=None), own_data(part)
            return max(len(codec.encode_fixing(value)[0]) for value in (plain, own))
        case _:
            assert_never(part)


def own_data(part: Text | Reasoning | ToolCall | ProviderPart) -> dict[str, Any]:
    """What the part's issuer wants back with it."""
    return part.replay.data if part.replay else {}
