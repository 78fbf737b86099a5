"""A row of a batch's input, and the prompt that it stands for."""

import functools
import hashlib
import json
import re
import string
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmclient import ChatMessage, InvalidRequestError, Options
from llmclient.core.prompt import read_prompt, to_messages
from llmclient.core.settings import nearest

KEYS = ("id", "prompt", "messages", "system")
DEEPEST = 100  # A deeper value would overflow the stack when it is written.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # In text that was decoded with `surrogateescape`.


class Row(NamedTuple):
    line: int  # From 1: the line of JSON Lines, the item of an array, or the row as a spreadsheet shows it.
    value: Any
    problem: str | None = None  # Why it cannot be sent.


def fold(name: str) -> str:
    """A column's name without what people vary: letter case, spaces, and underscores for spaces."""
    return " ".join(name.replace("\ufeff", "").replace("_", " ").casefold().split())


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while level := [
        item
        for holder in level
        if isinstance(holder, dict | list)
        for item in (holder.values() if isinstance(holder, dict) else holder)
    ]:
        depth += 1
    return depth


class Template:
    """Text with `{column}` in it. Raises `InvalidRequestError` if it is malformed or names no column."""

    def __init__(self, text: str) -> None:
        self.text = text
        advice = "write a column as {name}, and a brace of your own as {{ or }}"
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError:
            raise InvalidRequestError(f"--template has a brace with no partner: {advice}") from None
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.names = list(dict.fromkeys(name for _, name in self._parts if name is not None))
        if any(spec or conversion or name == "" for _, name, spec, conversion in parts):
            raise InvalidRequestError(f"--template has braces that hold no column's name: {advice}")
        if not self.names:
            raise InvalidRequestError(f"--template names no column, so every row would be the same: {advice}")

    def fill(self, fields: dict[str, Any]) -> str:
        values = {name: _as_text(fields[_key_for(name, fields)]) for name in self.names}
        if not any(value.strip() for value in values.values()):
            raise InvalidRequestError(f"there is nothing in {' or '.join(map(repr, self.names))}")
        return "".join(literal + ("" if name is None else values[name]) for literal, name in self._parts)


def _key_for(name: str, fields: dict[str, Any]) -> str:
    keys = [name] if name in fields else [key for key in fields if fold(key) == fold(name)]
    if len(keys) != 1:
        found = ", ".join(map(repr, keys or list(fields)[:20])) or "no keys"
        raise InvalidRequestError(f"--template needs one {name!r}, and the row has {found}")
    return keys[0]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Question:
    """The options that decide what each row asks, and so may not change once it is answered."""

    system: str | None
    template: Template | None
    schema: dict[str, Any] | None

    def fingerprint(self, row: Row) -> str:
        """A hash of what the row asks, which ignores spacing and the order of keys."""
        asked = [row.value, self.system]
        if self.template is not None or self.schema is not None:
            asked += [self.template and self.template.text, self.schema]
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]

    def labels(self, row: Row) -> dict[str, Any]:
        """The row's `id` and extra keys, which are copied to its result."""
        fields = row.value if isinstance(row.value, dict) else {}
        used = KEYS if self.template is None else ("id",)
        extra = {key: value for key, value in fields.items() if key not in used}
        return {"id": fields.get("id"), **({"extra": extra} if extra else {})}

    def prompt(self, row: Row) -> list[ChatMessage]:
        """The row's messages. Raises `InvalidRequestError` if it is not a valid prompt."""
        if row.problem is not None:
            raise InvalidRequestError(row.problem)
        fields = row.value if isinstance(row.value, dict) else {"prompt": row.value}
        if self.template is None:
            given, system = _own_prompt(fields), fields.get("system")
        else:
            given = self.template.fill(fields)
            is_data = "system" in map(fold, self.template.names)
            system = None if is_data else fields.get("system")
        if not isinstance(system, str | None):
            raise InvalidRequestError('"system" must be a string')
        return read_prompt([*([ChatMessage("system", system)] if system else []), *to_messages(given)])


def _own_prompt(fields: dict[str, Any]) -> Any:
    for key in [key for key in fields if key not in KEYS]:
        # An option is refused. If it were copied to the result, it would seem to have been applied.
        if key == "model" or key in Options.__annotations__:
            raise InvalidRequestError(f"{key!r} cannot be set for one line: set it for the whole batch")
        if (near := _meant(key)) is not None and near not in fields:
            raise InvalidRequestError(f"unknown key {key!r}; did you mean {near!r}?")
    given = [fields[key] for key in ("prompt", "messages") if fields.get(key) is not None]
    if len(given) != 1:
        raise InvalidRequestError('a line needs either "prompt" or "messages", or else use --template')
    return given[0]


@functools.lru_cache(maxsize=1024)  # Most rows have the same keys.
def _meant(key: str) -> str | None:
    return nearest(key.strip().lower(), KEYS[1:], cutoff=0.8)
