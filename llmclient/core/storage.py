"""Histories as versioned JSON."""

import functools
import json
import operator
from typing import Any, get_args

import msgspec

from llmclient import codec
from llmclient.core.citations import Citation
from llmclient.core.messages import (
    Cache,
    ChatMessage,
    Content,
    Part,
    ProviderPart,
    Role,
    ToolResult,
    documents_in,
)
from llmclient.core.prompt import Prompt, to_messages
from llmclient.errors import InvalidRequestError

FORMAT = "llmclient.messages"
# A history is written in the oldest version that holds it, so that older releases can read most. Version 2
# adds lifetimes to cache marks, and 3 adds citations, documents and the provider's own tools.
VERSION = 3


class _StoredResult(msgspec.Struct, forbid_unknown_fields=True, tag="tool_result"):
    """A `ToolResult` whose content is typed, so that its parts are read as parts."""

    call_id: str
    content: str | list[Content]
    is_error: bool = False
    cache: Cache = False


_StoredPart: Any = functools.reduce(
    operator.or_, [_StoredResult if kind is ToolResult else kind for kind in get_args(Part)]
)


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    role: Role
    content: str | list[_StoredPart]
    name: str | None = None
    citations: tuple[Citation, ...] = ()


class _History(msgspec.Struct):
    messages: list[_Stored]


def is_grounded(messages: list[ChatMessage]) -> bool:
    """Whether these messages hold what version 3 added."""
    parts = [part for message in messages if type(message.content) is not str for part in message.parts]
    has_tools = any([isinstance(part, ProviderPart) for part in parts])
    return has_tools or any([message.citations for message in messages]) or bool(documents_in(messages))


def dump_messages(messages: Prompt) -> str:
    """Write a history as JSON text, with its media and signatures."""
    read = to_messages(messages)
    parts = [part for message in read if type(message.content) is not str for part in message.parts]
    parts += [inner for part in parts if isinstance(part, ToolResult) for inner in part.parts]
    has_lifetime = any([isinstance(getattr(part, "cache", False), str) for part in parts])
    version = 3 if is_grounded(read) else 2 if has_lifetime else 1
    stored = {"format": FORMAT, "version": version, "messages": read}
    try:
        return codec.encode(stored).decode()
    except UnicodeEncodeError:
        # Escaped, half a surrogate pair comes back as it was.
        return json.dumps(msgspec.to_builtins(stored, enc_hook=float))
    except (TypeError, RecursionError) as error:
        raise InvalidRequestError(f"the history holds a value that is not JSON: {error}") from None


def load_messages(text: str | bytes | dict[str, Any]) -> list[ChatMessage]:
    """Read what `dump_messages` wrote, in this or an earlier release. Its parsed JSON will do too."""
    if not isinstance(text, str | bytes | bytearray | dict):
        raise InvalidRequestError(f"load_messages takes the stored text, not {type(text).__name__}")
    try:
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        stored = text if isinstance(text, dict) else json.loads(text)
    except codec.MALFORMED as error:
        raise _damaged(error) from None
    _check_version(stored)
    try:
        return to_messages([_message(item) for item in msgspec.convert(stored, _History).messages])
    except (*codec.MALFORMED, InvalidRequestError) as error:
        raise _damaged(error) from None


def _damaged(why: object) -> InvalidRequestError:
    return InvalidRequestError(f"the stored history is damaged: {why}")


def _check_version(stored: Any) -> None:
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InvalidRequestError("this is not a history written by dump_messages")
    version = stored.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(f"its version is {version!r:.40}")
    if version > VERSION:
        raise InvalidRequestError(
            f"the stored history has format version {version}, newer than this release's {VERSION}: "
            "upgrade llmclient"
        )


def _message(item: _Stored) -> ChatMessage:
    if isinstance(item.content, str):
        return ChatMessage(item.role, item.content, item.name, item.citations)
    parts = [
        ToolResult(p.call_id, p.content, p.is_error, p.cache) if isinstance(p, _StoredResult) else p
        for p in item.content
    ]
    return ChatMessage(item.role, parts, item.name, item.citations)
