"""System messages, for every adapter.

1. The unbroken run of system messages at the start is the preamble, and fills the format's one slot.
2. A preamble replaces `system=`.
3. A later system message follows `late_system`: "user", "native" or "hoist".
4. No filler turn is invented. With system messages only, the last one becomes the user turn.
"""

from collections.abc import Container, Iterable
from itertools import groupby
from operator import attrgetter, eq
from typing import cast

from llmclient.core.messages import (
    Cache,
    ChatMessage,
    Part,
    Text,
    as_content,
    is_blank,
    longest_mark,
    paragraphs,
)
from llmclient.core.prompt import Prompt, to_messages
from llmclient.core.response import Note
from llmclient.core.wrappers import tagged
from llmclient.translate.request import Request


def merge_system_messages(messages: Prompt) -> list[ChatMessage]:
    """Join the system messages at the start into one. Later ones stay where they are."""
    leading, rest = split_preamble(to_messages(messages))
    parts = _texts(leading)
    return [ChatMessage("system", as_content(parts)), *rest] if parts else rest


def split_system_and_conversation(
    messages: Prompt, fallback_system: str | None = None
) -> tuple[str | None, list[ChatMessage]]:
    """Peel off every system message, joined with blank lines. The fallback is used only if there is none."""
    read = to_messages(messages)
    system = paragraphs(_texts(message for message in read if message.role == "system"))
    return system or fallback_system, [message for message in read if message.role != "system"]


def split_preamble(messages: list[ChatMessage]) -> tuple[list[ChatMessage], list[ChatMessage]]:
    count = 0
    for message in messages:
        if message.role != "system":
            break
        count += 1
    return messages[:count], messages[count:]


def place_system(request: Request, leading: list[ChatMessage], fallback: str | Text | None) -> None:
    """Set the request's preamble, and put the late system messages among its turns where they belong."""
    turns = request.messages
    late = []
    for message in turns:
        if message.role == "system":
            late.append(message)
    mode = request.quirks["late_system"]
    if len(late) == len(turns):
        *leading, last = *leading, *late
        turns, late, mode = [last], [last], "user"
    preamble = _preamble(request, leading, fallback) if leading or fallback else ()
    if leading or late:
        _note_names(request, [*leading, *late] if mode == "user" else leading)
    placed: list[ChatMessage] = []
    if late and mode == "user":
        turns = [_as_user(request, turn, placed) if turn.role == "system" else turn for turn in turns]
    elif late:
        legal = request.quirks["native_system"] if mode == "native" else "nowhere"
        if legal != "anywhere":
            turns, hoisted = _hoist(request, turns, legal == "after_user")
            preamble = _texts([ChatMessage("system", preamble), *hoisted])
            _note_names(request, hoisted)
    if len(turns) > 1 and (placed or request.quirks["alternate"]):
        turns = join_neighbours(turns, request.notes, set(map(id, placed)))
    request.preamble, request.messages = preamble, turns


def add_to_preamble(request: Request, text: str) -> None:
    request.preamble = _fused([*request.preamble, Text(text)])


def put_before_preamble(request: Request, text: str) -> None:
    request.preamble = _fused([Text(text), *request.preamble])


def _preamble(request: Request, leading: list[ChatMessage], fallback: str | Text | None) -> tuple[Text, ...]:
    if isinstance(fallback, str):
        fallback = Text(fallback)
    if fallback is not None and is_blank(fallback.text):
        fallback = None
    if not leading:
        return (fallback,) if fallback else ()
    if len(leading) > 1:
        request.note("system_merged", f"{len(leading)} leading system messages were joined into one")
    if fallback:
        request.note("system_replaced", "`system` was not sent: the prompt starts with a system message")
    return _texts(leading)


def _note_names(request: Request, moved: list[ChatMessage]) -> None:
    for message in moved:
        if message.name:
            request.note("name_dropped", "the name of a system turn was left out")


def _texts(messages: Iterable[ChatMessage]) -> tuple[Text, ...]:
    return _fused([p for m in messages for p in m.parts if isinstance(p, Text) and not is_blank(p.text)])


def _fused(parts: list[Text]) -> tuple[Text, ...]:
    return cast("tuple[Text, ...]", tuple(fuse_texts(parts) if len(parts) > 1 else parts))


def _as_user(request: Request, message: ChatMessage, placed: list[ChatMessage]) -> ChatMessage:
    request.note(
        "system_as_user", "a system message was sent in its place as user text in <instructions> tags"
    )
    parts = _texts([message])
    wrapped = Text(tagged("instructions", paragraphs(parts)), longest_mark(part.cache for part in parts))
    placed.append(ChatMessage("user", as_content([wrapped])))
    return placed[-1]


def _hoist(
    request: Request, turns: list[ChatMessage], keep_after_user: bool
) -> tuple[list[ChatMessage], list[ChatMessage]]:
    runs = [list(run) for _, run in groupby(turns, lambda turn: turn.role == "system")]
    kept: list[ChatMessage] = []
    hoisted: list[ChatMessage] = []
    for index, run in enumerate(runs):
        after_user = index > 0 and runs[index - 1][-1].role in ("user", "tool")
        before_answer = index + 1 == len(runs) or runs[index + 1][0].role == "assistant"
        if run[0].role != "system" or (keep_after_user and after_user and before_answer):
            kept += run
            continue
        hoisted += run
        for _ in run:
            request.note("system_hoisted", "a late system message was moved to the end of the preamble")
    return kept, hoisted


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
