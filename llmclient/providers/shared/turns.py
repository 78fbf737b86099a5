"""Joining neighbouring turns of one role."""

from collections.abc import Container, Iterable, Sequence
from itertools import groupby
from operator import attrgetter, eq

from llmclient.core.media import Cache
from llmclient.core.messages import ChatMessage, Part, Text
from llmclient.core.response import Note

_ROLE = attrgetter("role")


def fuse_texts(parts: Iterable[Part]) -> list[Part]:
    """Join neighbouring text parts with a blank line, except across a cache mark or a signature."""
    fused: list[Part] = []
    run: list[str] = []

    def flush(cache: Cache) -> None:
        if run:
            fused.append(Text("\n\n".join(run), cache))
            run.clear()

    for part in parts:
        if isinstance(part, Text) and part.replay is None:
            run.append(part.text)
            if part.cache:
                flush(part.cache)
        else:
            flush(False)
            fused.append(part)
    flush(False)
    return fused


def as_content(parts: Sequence[Part]) -> str | Sequence[Part]:
    """A string, where that says all that the parts do."""
    if len(parts) == 1 and isinstance(only := parts[0], Text) and not only.cache and only.replay is None:
        return only.text
    return parts


def join_neighbours(
    messages: list[ChatMessage], notes: list[Note], already_noted: Container[int] = ()
) -> list[ChatMessage]:
    """Make roles alternate. `already_noted` has the ids of turns whose joining needs no note."""
    roles = list(map(_ROLE, messages))
    if not any(map(eq, roles, roles[1:])):
        return messages
    joined = []
    for role, group in groupby(messages, _ROLE):
        run = list(group)
        count = sum(id(message) not in already_noted for message in run)
        if count > 1:
            notes.append(Note("turns_joined", f"{count} neighbouring {role} turns were joined into one"))
        joined.append(run[0] if len(run) == 1 else _join(run, notes))
    return joined


def _join(run: list[ChatMessage], notes: list[Note]) -> ChatMessage:
    names = {message.name for message in run if message.name}
    if len(names) > 1:
        # One turn has one name, so each speaker's goes into the text.
        notes.append(Note("name_moved", "the speakers' names of joined turns were put in their text"))
        run = [name_in_text(message) for message in run]
    name = names.pop() if len(names) == 1 else None
    parts: list[Part] = []
    if run[0].role != "assistant" or all(isinstance(message.content, str) for message in run):
        parts = fuse_texts(part for message in run for part in message.parts)
        return ChatMessage(run[0].role, as_content(parts), name)
    # An assistant's text parts run on, so the break between its turns goes into the text.
    has_text = False
    for message in run:
        gap = "\n\n" if has_text else ""
        for part in message.parts:
            if isinstance(part, Text):
                part, gap, has_text = Text(gap + part.text, part.cache, part.replay), "", True
            parts.append(part)
    return ChatMessage("assistant", parts, name)


def name_in_text(message: ChatMessage) -> ChatMessage:
    if not message.name:
        return message
    if isinstance(message.content, str):
        return ChatMessage(message.role, f"{message.name}: {message.content}")
    return ChatMessage(message.role, [Text(f"{message.name}:"), *message.parts])
