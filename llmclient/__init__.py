"""A multi-provider LLM client: a whole answer or a typed error, on any provider."""

from typing import TYPE_CHECKING

from llmclient.calls.diagnostics import Health
from llmclient.calls.options import Options
from llmclient.catalog import provider
from llmclient.client import LlmClient
from llmclient.core.events import (
    CustomEvent,
    DoneEvent,
    Event,
    PartialEvent,
    ReasoningEvent,
    RestartEvent,
    TextEvent,
    ToolCallEvent,
)
from llmclient.core.http import Engine, HttpReply, HttpRequest
from llmclient.core.messages import ChatMessage, Media, Part, Reasoning, Text, ToolCall, ToolResult
from llmclient.core.policies import Breaker, Budget, Limits, Timeouts
from llmclient.core.prices import Price
from llmclient.core.prompt import Prompt, format_history_as_prompt, to_messages, to_openai
from llmclient.core.response import Attempt, Check, Note, Preview, Response, Usage
from llmclient.core.storage import dump_messages, load_messages
from llmclient.core.tools import Tool, tool
from llmclient.errors import (
    AllProvidersFailedError,
    AuthenticationError,
    BadRequestError,
    BillingError,
    BudgetExceededError,
    ClientClosedError,
    ConfigurationError,
    ContextLengthError,
    ForbiddenHostError,
    InvalidRequestError,
    InvalidResponseError,
    LlmError,
    ModelNotFoundError,
    OutputValidationError,
    ProviderError,
    ProviderTimeoutError,
    RateLimitError,
    RejectedResponseError,
    StreamInterruptedError,
    UnavailableError,
    UnknownTenantError,
    UnsupportedError,
)
from llmclient.formats.anthropic import Anthropic
from llmclient.formats.gemini import Gemini
from llmclient.formats.ollama import Ollama
from llmclient.formats.openai_chat import OpenAIChat
from llmclient.formats.openai_responses import OpenAIResponses
from llmclient.providers.base import Provider
from llmclient.providers.decoder import Decoder
from llmclient.providers.vendors import Vendor
from llmclient.state.memory import MemoryState
from llmclient.stream import Stream
from llmclient.targets.pool import Pool
from llmclient.telemetry import Telemetry
from llmclient.tenants.tenant import Tenant
from llmclient.translate.quirks import Quirks
from llmclient.translate.request import Request
from llmclient.translate.system import merge_system_messages, split_system_and_conversation
from llmclient.version import VERSION

__version__ = VERSION
__all__ = [
    "AllProvidersFailedError",
    "Anthropic",
    "Assistant",
    "Attempt",
    "AuthenticationError",
    "BadRequestError",
    "Bedrock",
    "BillingError",
    "Breaker",
    "Budget",
    "BudgetExceededError",
    "Bulk",
    "BulkResult",
    "ChatMessage",
    "Check",
    "ClientClosedError",
    "ConfigurationError",
    "ContextLengthError",
    "CustomEvent",
    "Decoder",
    "Denied",
    "DoneEvent",
    "Embeddings",
    "Engine",
    "Event",
    "ForbiddenHostError",
    "Gemini",
    "Health",
    "HttpReply",
    "HttpRequest",
    "InputRequiredEvent",
    "InvalidRequestError",
    "InvalidResponseError",
    "Limits",
    "LlmClient",
    "LlmError",
    "Media",
    "MemoryDirectory",
    "MemoryState",
    "ModelInfo",
    "ModelNotFoundError",
    "Note",
    "Ollama",
    "OpenAIChat",
    "OpenAIResponses",
    "Options",
    "OutputValidationError",
    "Part",
    "PartialEvent",
    "Pool",
    "Preview",
    "Price",
    "Prompt",
    "PromptSize",
    "Provider",
    "ProviderError",
    "ProviderTimeoutError",
    "Quirks",
    "RateLimitError",
    "Reasoning",
    "ReasoningEvent",
    "RejectedResponseError",
    "Reply",
    "ReplyEvent",
    "ReplyOptions",
    "ReplyStream",
    "Request",
    "Response",
    "RestartEvent",
    "SkillLibrary",
    "Stream",
    "StreamInterruptedError",
    "SyncLlmClient",
    "SyncStream",
    "Telemetry",
    "Tenant",
    "TenantDirectory",
    "Text",
    "TextEvent",
    "Timeouts",
    "Tool",
    "ToolCall",
    "ToolCallEvent",
    "ToolContext",
    "ToolError",
    "ToolProgressEvent",
    "ToolResult",
    "UnavailableError",
    "UnknownTenantError",
    "UnsupportedError",
    "Usage",
    "Vendor",
    "dump_messages",
    "format_history_as_prompt",
    "load_messages",
    "mcp_tools",
    "merge_system_messages",
    "provider",
    "split_system_and_conversation",
    "to_messages",
    "to_openai",
    "to_sse",
    "tool",
]

# The rest is imported on first use, so that a program pays only for what it uses.
if TYPE_CHECKING:
    from llmclient.assistant.assistant import Assistant, ReplyOptions, ReplyStream
    from llmclient.assistant.mcp import mcp_tools
    from llmclient.assistant.memory import MemoryDirectory
    from llmclient.assistant.skills import SkillLibrary
    from llmclient.assistant.values import (
        Denied,
        InputRequiredEvent,
        PromptSize,
        Reply,
        ReplyEvent,
        ToolContext,
        ToolError,
        ToolProgressEvent,
    )
    from llmclient.calls.bulk import Bulk, BulkResult
    from llmclient.clouds.bedrock import Bedrock
    from llmclient.core.response import Embeddings, ModelInfo
    from llmclient.sse import to_sse
    from llmclient.state.redis import RedisState as RedisState  # Not in `*`: it needs its extra.
    from llmclient.sync import SyncLlmClient, SyncStream
    from llmclient.tenants.directory import TenantDirectory
else:
    _LAZY = {
        "assistant.assistant": "Assistant ReplyOptions ReplyStream",
        "assistant.mcp": "mcp_tools",
        "assistant.memory": "MemoryDirectory",
        "assistant.skills": "SkillLibrary",
        "assistant.values": "Denied InputRequiredEvent PromptSize Reply ReplyEvent "
        "ToolContext ToolError ToolProgressEvent",
        "calls.bulk": "Bulk BulkResult",
        "clouds.bedrock": "Bedrock",
        "core.response": "Embeddings ModelInfo",
        "state.redis": "RedisState",
        "sse": "to_sse",
        "sync": "SyncLlmClient SyncStream",
        "tenants.directory": "TenantDirectory",
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _LAZY.items():
            if name in names.split():
                return getattr(import_module(f"llmclient.{module}"), name)
        raise AttributeError(f"module 'llmclient' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
