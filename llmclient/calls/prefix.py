"""What `cache=True` means in a bulk job: the prefix that its prompts share is marked, and no record is.

A single call marks the end of its prompt, for the next turn of a conversation to read. In a bulk job nothing
would read that, and every record would be paid for as a cache write.
"""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from llmclient.calls.chat import Chat
from llmclient.chain.call import CallContext
from llmclient.core.messages import Cache, ChatMessage, Document, Media, Text, ToolResult
from llmclient.core.tools import Tool
from llmclient.targets.target import Target
from llmclient.tenants.access import Access
from llmclient.translate.request import Request

Neighbour = list[ChatMessage] | None


class SharedPrefix:
    """Each prompt is compared with the one before it, since the rest of the job may not have been read."""

    _last: Neighbour = None

    def of(self, messages: list[ChatMessage]) -> Neighbour:
        """The prompt to compare this one with."""
        neighbour, self._last = self._last, messages
        return neighbour


class BulkChat(Chat):
    def __init__(self, call: CallContext, messages: list[ChatMessage], neighbour: Neighbour) -> None:
        # Uploads are given the messages once, for all providers.
        cache = call.policy.get("upload") and call.policy.get("cache")
        super().__init__(call, _with_mark(messages, neighbour, cache) if cache else messages)
        self._unmarked, self._neighbour = messages, neighbour

    def settings(self, target: Target) -> Mapping[str, Any]:
        settings = super().settings(target)
        if not (cache := settings.get("cache")):
            return settings
        marked = {**settings, "cache": False}
        if (system := settings.get("system")) and self._unmarked[0].role != "system":
            marked["system"] = _marked(Text(system) if isinstance(system, str) else system, cache)
        elif own := [tool for tool in settings.get("tools", ()) if isinstance(tool, Tool)]:
            marked["tools"] = tuple(_marked(t, cache) if t is own[-1] else t for t in settings["tools"])
        return marked

    def translate(self, access: Access, allowance: float = math.inf) -> tuple[Request, dict[str, Any]]:
        cache = self.call.options.get("cache", access.target.defaults.get("cache"))
        self.messages = _with_mark(self._unmarked, self._neighbour, cache) if cache else self._unmarked
        return super().translate(access, allowance)


def _with_mark(messages: list[ChatMessage], neighbour: Neighbour, cache: Cache) -> list[ChatMessage]:
    if (place := _last_shared(messages, neighbour)) is None:
        return messages
    turn, at = place
    parts = list(messages[turn].parts)
    parts[at] = _marked(parts[at], cache)
    return [*messages[:turn], replace(messages[turn], content=tuple(parts)), *messages[turn + 1 :]]


def _last_shared(messages: list[ChatMessage], neighbour: Neighbour) -> tuple[int, int] | None:
    """The turn and the part that end the common prefix. The first prompt is taken to share its preamble."""
    found = None
    for turn, (message, other) in enumerate(zip(messages, neighbour or messages, strict=False)):
        if message.role != (other.role if neighbour else "system"):
            break
        for at, (part, others) in enumerate(zip(message.parts, other.parts, strict=False)):
            if part != others or (turn, at) == (len(messages) - 1, len(message.parts) - 1):
                return found
            if isinstance(part, Media | Document | ToolResult) or (
                isinstance(part, Text) and part.text.strip()
            ):
                found = turn, at
        if len(message.parts) != len(other.parts):
            break
    return found


def _marked(holder: Any, cache: Cache) -> Any:
    return holder if holder.cache else replace(holder, cache=cache)
