"""Results as plain JSON values, and the read-only containers that they hold."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec

from llmclient import codec


class PlainData(msgspec.Struct, frozen=True):
    """A result that can be written as JSON."""

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values. An event has its `type` too."""
        return fields_of(self, *(["type"] if hasattr(self, "type") else []))


def fields_of(value: msgspec.Struct, *properties: str, but: Sequence[str] = ()) -> dict[str, Any]:
    """Some properties and a struct's fields, as JSON values."""
    names = [name for name in (*properties, *value.__struct_fields__) if name not in but]
    return {name: codec.to_plain(getattr(value, name)) for name in names}


class FrozenDict(dict[str, Any]):
    """A dict that cannot be changed. Unlike a `MappingProxyType`, it can be pickled and written as JSON."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("this dict is read-only: make a new one, as in {**old, 'name': value}")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


EMPTY = FrozenDict()


class RawReply:
    """A provider's reply as it came: a body, or a stream's frames. It is parsed only when it is read."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes | Sequence[tuple[bytes, bytes]]) -> None:
        self._data = data

    def parse(self) -> Any:
        if isinstance(self._data, bytes):
            return _parse(self._data)
        frames = []
        for name, data in self._data:
            if (frame := _parse(data)) is not None:
                # Bedrock and some gateways say what a frame is only in its name.
                is_named = name and not (isinstance(frame, dict) and "type" in frame)
                frames.append({name.decode(errors="replace"): frame} if is_named else frame)
        return frames

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RawReply) and self.parse() == other.parse()

    def __repr__(self) -> str:
        return "RawReply(...)"


def _parse(data: bytes) -> Any:
    """None for what is not JSON, such as `[DONE]`."""
    with contextlib.suppress(*codec.MALFORMED):
        return codec.decode(data, codec.ANY)
    return None
