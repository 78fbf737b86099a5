"""A message and the parts that it is made of.

Code that takes parts apart does so in a `match` that ends in `assert_never`, so that mypy names every place
that must say what it does with a new kind of part.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias, assert_never
from urllib.parse import unquote_to_bytes, urlsplit

import msgspec
from msgspec.structs import force_setattr, replace

from llmclient import codec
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


class ToolResult(_Stored, frozen=True, tag="tool_result"):
    """What a tool returned: text, `Text` and `Media` parts, or a JSON value, which is kept as its text."""

    call_id: str
    content: Any
    is_error: bool = False
    cache: Cache = False

    def __post_init__(self) -> None:
        content = self.content
        if isinstance(content, str):
            return
        items = content if isinstance(content, list | tuple) else [content]
        if any(isinstance(item, Text | Media) for item in items):
            content = tuple(i if isinstance(i, Text | Media) else Text(self._as_text(i)) for i in items)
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
    def parts(self) -> tuple[Text | Media, ...]:
        """The content as parts, also when it is a string."""
        content: str | tuple[Text | Media, ...] = self.content
        return (Text(content),) if isinstance(content, str) else content

    @property
    def text(self) -> str:
        """The text, without any media."""
        return paragraphs(self.parts)


Part: TypeAlias = Text | Media | Reasoning | ToolCall | ToolResult
"""One piece of a message's content."""


class ChatMessage(msgspec.Struct, frozen=True, omit_defaults=True):
    """One turn. `content` is a string or parts; the role `developer` is read as `system`."""

    role: Role
    content: str | Sequence[Part | str]
    name: str | None = None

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
    """A copy in which `change` has been applied to every text. Ids and tools' names stay as they are."""
    content = message.content
    changed = change(content) if isinstance(content, str) else [_map_part(p, change) for p in message.parts]
    return ChatMessage(message.role, changed, message.name and change(message.name))


def _map_part(part: Part, change: Callable[[str], str]) -> Part:
    match part:
        case Text() | Reasoning():
            text = part.text and change(part.text)
            # A signature is good only for the text that it was issued with.
            return part if text == part.text else replace(part, text=text, replay=None)
        case Media():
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
        case _:
            assert_never(part)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


_ALLOWED_PARTS: dict[str, tuple[type[Part], ...]] = {
    "system": (Text,),
    "user": (Text, Media),
    "assistant": (Text, Media, Reasoning, ToolCall),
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
        case Media():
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
        case _:
            assert_never(part)


def own_data(part: Text | Reasoning | ToolCall) -> dict[str, Any]:
    """What the part's issuer wants back with it."""
    return part.replay.data if part.replay else {}
