"""Images, PDFs and audio in a message."""

import os
import re
from typing import Literal, Self, TypeAlias
from urllib.parse import unquote_to_bytes, urlsplit

import msgspec

from llmclient.core.errors import InvalidRequestError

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


def sniff(data: bytes) -> str | None:
    """The media type that the first bytes show, if they show one."""
    return next((kind for start, kind in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def _guess(name: str) -> str | None:
    import mimetypes

    suffix = os.path.splitext(name)[1].lower()
    return _SUFFIXES.get(suffix) or mimetypes.guess_type("file" + suffix)[0]
