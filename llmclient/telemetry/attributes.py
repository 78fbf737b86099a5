"""Calls, attempts and messages, in the names of the GenAI semantic conventions."""

from typing import Any, assert_never
from urllib.parse import urlsplit

from llmclient import codec
from llmclient.calls.chat import Chat
from llmclient.chain.operation import Operation
from llmclient.core.messages import (
    ChatMessage,
    Document,
    Media,
    Part,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from llmclient.core.response import Response, Usage
from llmclient.core.settings import SETTINGS
from llmclient.targets.target import Target

Attributes = dict[str, Any]

_PROVIDERS = {
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "foundry": "azure.ai.inference",
    "xai": "x_ai",
    "mistral": "mistral_ai",
}


_OPERATIONS = {"generate": "chat", "embed": "embeddings"}


def operation_name(operation: Operation[Any]) -> str:
    return _OPERATIONS.get(operation.name, operation.name)


def _known(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def of_target(operation: Operation[Any], target: Target) -> Attributes:
    """Few enough values to go on metrics too."""
    provider = target.provider
    vendor = provider.vendor.name if provider.is_vendors else target.name
    attributes: Attributes = {"gen_ai.operation.name": operation_name(operation)}
    if operation.call.chain.untrusted:  # Every tenant's own endpoint would be a time series of its own.
        return attributes | {"gen_ai.provider.name": "tenant"}
    url = urlsplit(provider.base_url)
    return attributes | {
        "gen_ai.provider.name": _PROVIDERS.get(vendor, vendor),
        "gen_ai.request.model": provider.model,
        "server.address": url.hostname or "",
        "server.port": url.port or (443 if url.scheme == "https" else 80),
    }


def of_request(operation: Operation[Any], target: Target) -> Attributes:
    settings, tenant = operation.settings(target), operation.call.tenant
    return _known(
        {option.attribute: settings.get(name) for name, option in SETTINGS.items() if option.attribute}
        | {
            "gen_ai.request.model": target.provider.model,
            "gen_ai.request.stream": operation.streaming or None,
            "gen_ai.output.type": "json" if "output" in settings else None,
            "llmclient.tenant": tenant and tenant.id,
        }
    )


def of_usage(usage: Usage, prefix: str) -> Attributes:
    return _known(
        {
            f"{prefix}.input_tokens": usage.input_tokens,
            f"{prefix}.output_tokens": usage.output_tokens,
            f"{prefix}.cache_read.input_tokens": usage.cache_read_tokens,
            f"{prefix}.cache_creation.input_tokens": usage.cache_write_tokens,
            f"{prefix}.reasoning.output_tokens": usage.reasoning_tokens,
            f"{prefix}.web_searches": usage.web_searches,
        }
    )


def of_response(response: Response[Any]) -> Attributes:
    return _known(
        {
            "gen_ai.response.model": response.model,
            "gen_ai.response.id": response.response_id,
            "gen_ai.response.finish_reasons": [response.finish_reason],
        }
    )


def of_content(chat: Chat, target: Target, response: Response[Any] | None) -> Attributes:
    tenant = chat.call.tenant
    system = [text for text in (tenant and tenant.system, chat.settings(target).get("system")) if text]
    content = {
        "gen_ai.system_instructions": [_part(Text(text)) for text in system],
        "gen_ai.input.messages": [_message(message) for message in chat.messages],
        "gen_ai.output.messages": response
        and [_message(response.message) | {"finish_reason": response.finish_reason}],
    }
    return {name: codec.to_text(value) for name, value in content.items() if value}


def _message(message: ChatMessage) -> Attributes:
    return {"role": message.role, "parts": [_part(part) for part in message.parts]}


def _part(part: Part) -> Attributes:
    match part:
        case Text() | Reasoning():
            return {"type": "text" if isinstance(part, Text) else "reasoning", "content": part.text}
        case ToolCall():
            return {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
        case ToolResult():
            return {"type": "tool_call_response", "id": part.call_id, "response": part.text}
        case Media():  # Not its bytes, which are large, or its URL, which may be signed.
            return {"type": "media", "mime_type": part.media_type}
        case Document():
            inner = Text(part.content) if isinstance(part.content, str) else part.content
            return _part(inner) | {"type": "document", "title": part.title}
        case ProviderToolCall():
            return {"type": "server_tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
        case ProviderToolResult():
            found = {"text": part.text, "results": part.results}
            return {"type": "server_tool_call_response", "id": part.call_id, "response": found}
        case _:
            assert_never(part)
