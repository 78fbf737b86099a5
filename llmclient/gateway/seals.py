"""Carrying a turn's signatures through a caller whose format has no place for them.

A seal is a string that goes where callers give things back unread: a signature, or the id of a tool call. It
holds an outline of the turn: signed reasoning and the work of the provider's own tools whole, and only the
places and signatures of text and calls.
Callers store seals in their histories, so the format has a version, which is the digit in `MARK`.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.core.messages import (
    ChatMessage,
    Part,
    ProviderPart,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    Replay,
    Text,
    ToolCall,
    as_content,
)
from llmclient.gateway import screening
from llmclient.gateway.refusals import Refusal

MARK = "__llmclient1_"


class _Text(msgspec.Struct, frozen=True, omit_defaults=True, tag="text"):
    length: int
    checksum: int
    replay: Replay | None = None


class _Call(msgspec.Struct, frozen=True, omit_defaults=True, tag="call"):
    id: str
    replay: Replay | None = None


Entry = Reasoning | ProviderToolCall | ProviderToolResult | _Text | _Call


class _Seal(msgspec.Struct, frozen=True):
    start: int  # The entries take the place of all from here on, in the turn's earlier seals.
    entries: list[Entry]


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _outline(parts: Sequence[Part]) -> list[Entry]:
    """It ends with the last part that the caller's format would lose something of."""
    signed = [
        at for at, part in enumerate(parts) if getattr(part, "replay", None) or isinstance(part, ProviderPart)
    ]
    entries: list[Entry] = []
    for part in parts[: signed[-1] + 1] if signed else ():
        if isinstance(part, Text):
            entries.append(_Text(len(part.text), _checksum(part.text), part.replay))
        elif isinstance(part, ToolCall):
            entries.append(_Call(part.id, part.replay))
        elif isinstance(part, ProviderPart) or (isinstance(part, Reasoning) and part.replay):
            entries.append(part)
    return entries


class Sealer:
    """Makes the seals of one turn. Each holds only what the earlier ones lack."""

    def __init__(self) -> None:
        self._sent: list[Entry] = []

    def seal(self, parts: Sequence[Part]) -> str:
        """The seal for the turn so far, or an empty string if it would add nothing."""
        entries, sent = _outline(parts), self._sent
        if entries == sent:
            return ""
        pairs = enumerate(zip(entries, sent, strict=False))
        start = next((at for at, (new, old) in pairs if new != old), min(len(entries), len(sent)))
        self._sent = entries
        plain = msgspec.to_builtins(_Seal(start, entries[start:]), enc_hook=float)
        return MARK + base64.urlsafe_b64encode(codec.encode_fixing(plain)[0]).decode().rstrip("=")


def is_seal(value: object) -> bool:
    return isinstance(value, str) and value.startswith(MARK)


def split_id(id: Any) -> tuple[Any, str]:
    """A call's own id, and the seal that follows it, if there is one."""
    if not isinstance(id, str):
        return id, ""
    own, mark, rest = id.partition(MARK)
    return own, mark + rest


def restore(message: ChatMessage, seals: Sequence[str]) -> ChatMessage:
    """The turn as its provider gave it, from what the caller kept of it. Raises `Refusal` for a bad seal."""
    entries: list[Entry] = []
    for seal in [_open(text) for text in seals if text != MARK]:
        entries[seal.start :] = seal.entries
    if not entries:
        return message
    message = _without_echoes(message, entries)
    text, at = message.text, 0
    calls = {call.id: call for call in message.tool_calls}
    parts: list[Part] = []
    for entry in entries:
        if isinstance(entry, Reasoning | ProviderPart):
            parts.append(entry)
        elif isinstance(entry, _Call):
            if (call := calls.pop(entry.id, None)) is not None:
                parts.append(replace(call, replay=entry.replay))
        elif entry.length >= 0 and _checksum(piece := text[at : at + entry.length]) == entry.checksum:
            parts.append(Text(piece, replay=entry.replay))
            at += entry.length
    rest = [part for part in message.parts if not isinstance(part, Reasoning | ToolCall)]
    if at:
        rest = [*([Text(text[at:])] if text[at:] else []), *[p for p in rest if not isinstance(p, Text)]]
    first_call = next((at for at, part in enumerate(parts) if isinstance(part, ToolCall)), len(parts))
    parts[first_call:first_call] = rest
    return ChatMessage("assistant", as_content([*parts, *calls.values()]), message.name)


def _without_echoes(message: ChatMessage, entries: list[Entry]) -> ChatMessage:
    """Some frameworks send reasoning back as text in tags, which the sealed reasoning makes a repeat."""
    echoes = {f"<think>\n{entry.text}\n</think>" for entry in entries if isinstance(entry, Reasoning)}
    kept = [part for part in message.parts if not (isinstance(part, Text) and part.text in echoes)]
    return replace(message, content=kept)


def _open(text: str) -> _Seal:
    try:
        plain = screening.parse(base64.urlsafe_b64decode(text.removeprefix(MARK) + "=="))
        seal = msgspec.convert(plain, _Seal)
    except (ValueError, msgspec.ValidationError, Refusal):
        message = "A signature or a tool call's id is damaged: send it back as the gateway gave it."
        raise Refusal(message, code="invalid_signature") from None
    screening.screen_content(plain)  # A caller can write a seal, and its content goes to a provider.
    return seal
