"""One answer from several requests: the rest of a turn that paused, or of one that was interrupted."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from llmclient.core.messages import ChatMessage, Part, ProviderPart, Reasoning, Text, ToolCall, as_content
from llmclient.core.provider_tools import WebSearch
from llmclient.core.response import Response
from llmclient.core.tools import AnyTool, SearchOrTool
from llmclient.targets.target import Target

_GO_ON = (
    "Your last answer was cut off. Continue it from exactly where it stopped. "
    "Do not repeat any of it, and do not mention the interruption."
)


class Pause(NamedTuple):
    """A turn that its provider will go on with."""

    response: Response[Any]  # All of the answer so far.
    turn: ChatMessage  # What this provider gave of it.
    target: Target
    token: str | None  # With one, the same request is sent again. Without, `turn` is added to it.
    asked_with: list[ChatMessage]  # The turns that its first request had after the caller's own.

    def settings_for(self, target: Target, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A call's limits hold for the whole turn, and not for each of its requests."""
        rest, used = dict(settings), self.response.usage
        if target is self.target:
            rest["resume"] = self.token
        if "max_tokens" in rest:
            rest["max_tokens"] = max(1, rest["max_tokens"] - (used.output_tokens or 0))
        if self.token is None and rest.get("tool_choice", "none") != "none":
            rest["tool_choice"] = "auto"
        if self.token is None and "tools" in rest:
            rest["tools"] = [_with_uses_left(tool, used.web_searches or 0) for tool in rest["tools"]]
        return rest


def _with_uses_left(tool: AnyTool, used: int) -> AnyTool:
    """Vendors take no limit below one, and the call that the turn paused on needs that one."""
    if isinstance(tool, SearchOrTool):
        return replace(tool, search=_with_uses_left(tool.search, used))
    if isinstance(tool, WebSearch) and tool.max_uses:
        return replace(tool, max_uses=max(1, tool.max_uses - used))
    return tool


def turns_to_go_on(message: ChatMessage) -> list[ChatMessage]:
    """What asks any provider for the rest of an answer."""
    parts = [
        Text(part.text) if isinstance(part, Text) else replace(part, replay=None)
        for part in message.parts
        if isinstance(part, Text | ProviderPart)
    ]
    if all(isinstance(part, Text) for part in parts):
        parts = [Text(message.text)] if message.text.strip() else []
    return [ChatMessage("assistant", as_content(parts)), ChatMessage("system", _GO_ON)] if parts else []


def resumed(earlier: ChatMessage, rest: ChatMessage) -> ChatMessage:
    """One turn from two of one provider, with every part as it came."""
    parts = _run_on([*(earlier.parts if earlier.content else ()), *(rest.parts if rest.content else ())])
    return ChatMessage("assistant", as_content(parts) or "", None, earlier.citations + rest.citations)


def joined(earlier: ChatMessage, rest: ChatMessage) -> ChatMessage:
    """One turn from what was cut off, and the answer of a request that asked for the rest."""
    thought = "".join([part.text for part in earlier.parts if isinstance(part, Reasoning)])
    said = [
        part
        for part in earlier.parts
        if isinstance(part, ProviderPart) or (isinstance(part, Text) and part.text)
    ]
    if not (thought or said):
        return rest
    parts: Sequence[Part] = rest.parts if rest.content else ()
    if said:  # Signatures were issued for the continuation's prompt, so they are of no use with this turn.
        thought += "".join([part.text for part in parts if isinstance(part, Reasoning)])
        kept = [part for part in (*said, *parts) if not isinstance(part, Reasoning)]
        parts = _run_on(
            [replace(p, replay=None) if isinstance(p, Text | ToolCall | ProviderPart) else p for p in kept]
        )
    content = as_content([Reasoning(thought), *parts] if thought else [*parts])
    return ChatMessage("assistant", content, None, earlier.citations + rest.citations)


def _run_on(parts: list[Part]) -> list[Part]:
    """Join text that was split only by the end of a request."""
    result: list[Part] = []
    for part in parts:
        if isinstance(part, Text) and result and isinstance(last := result[-1], Text) and last.replay is None:
            result[-1] = replace(part, text=last.text + part.text)
        else:
            result.append(part)
    return result
