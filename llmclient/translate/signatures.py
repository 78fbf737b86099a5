"""Whose signature a part has, and so whether it may go back to this endpoint."""

from typing import TypeVar

from msgspec.structs import replace

from llmclient.core.messages import ProviderPart, Reasoning, Replay, Text, ToolCall
from llmclient.core.openai_shape import ANTHROPIC, GOOGLE, MAKERS, OPENAI, OPENROUTER
from llmclient.translate.request import Request

Signed = TypeVar("Signed", bound=Text | Reasoning | ToolCall | ProviderPart)


def is_own(request: Request, part: Text | Reasoning | ToolCall | ProviderPart) -> bool:
    return part.replay is not None and part.replay.issuer == request.issuer and request.quirks["replay"]


def adopt_signature(request: Request, part: Signed) -> Signed:
    """A signature from a dict goes to any model of its maker, as this format spells it."""
    if (replay := part.replay) is None or replay.issuer not in MAKERS:
        return part
    data, wire, model = replay.data, request.format, request.model.lower()
    is_chat = wire == "openai-chat"
    if replay.issuer == GOOGLE and (wire == "gemini" or (is_chat and "gemini" in model)):
        if is_chat:
            data = {"extra_content": {"google": {"thought_signature": data["thoughtSignature"]}}}
    elif replay.issuer == ANTHROPIC and "claude" in model and wire in ("anthropic", "bedrock", "openai-chat"):
        is_tools_block = data.get("type") not in (None, "redacted_thinking")
        if (is_chat and request.quirks["reasoning_details"]) or (is_tools_block and wire != "anthropic"):
            return part
        if is_chat:
            data = {"thinking_block": data}
        elif wire == "bedrock" and "data" in data:
            data = {"reasoningContent": {"redactedContent": data["data"]}}
    elif replay.issuer == OPENAI:
        if wire != "openai-responses" or not request.quirks["openai_items"]:
            return part
    elif not (replay.issuer == OPENROUTER and is_chat and request.quirks["reasoning_details"]):
        return part
    return replace(part, replay=Replay(request.issuer, data))
