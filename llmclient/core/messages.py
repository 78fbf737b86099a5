"""A message and the parts that it is made of."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias

import msgspec
from msgspec.structs import force_setattr

from llmclient.core import codec
from llmclient.core.errors import InvalidRequestError
from llmclient.core.media import CACHE_MARKS, Cache, Media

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
