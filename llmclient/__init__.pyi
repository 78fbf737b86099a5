# The package's exports. Type checkers read this file, and so does `__init__.py` when it is imported.
# In a stub, `X as X` marks a name as exported. lazy-loader needs the imports to be relative.
# ruff: noqa: I001

from .assistant.assistant import (
    Assistant as Assistant,
    ReplyStream as ReplyStream,
)
from .assistant.mcp import mcp_tools as mcp_tools
from .assistant.memory import MemoryDirectory as MemoryDirectory
from .assistant.options import ReplyOptions as ReplyOptions
from .assistant.skills import SkillLibrary as SkillLibrary
from .assistant.values import (
    Approved as Approved,
    Denied as Denied,
    InputRequiredEvent as InputRequiredEvent,
    PromptSize as PromptSize,
    Reply as Reply,
    ReplyEvent as ReplyEvent,
    ToolContext as ToolContext,
    ToolError as ToolError,
)
from .batches import Batch as Batch, BatchJob as BatchJob, BatchStatus as BatchStatus
from .cache import ResponseCache as ResponseCache
from .calls.hooks import Call as Call
from .calls.bulk import Bulk as Bulk, BulkPrompt as BulkPrompt, BulkResult as BulkResult
from .calls.diagnostics import Health as Health
from .calls.options import Options as Options
from .calls.spending import Spend as Spend
from .state.sqlite import SqliteState as SqliteState
from .catalog import provider as provider
from .client import LlmClient as LlmClient
from .clouds.bedrock import Bedrock as Bedrock
from .core.citations import Citation as Citation
from .core.events import (
    CitationEvent as CitationEvent,
    CustomEvent as CustomEvent,
    DoneEvent as DoneEvent,
    Event as Event,
    PartialEvent as PartialEvent,
    ReasoningEvent as ReasoningEvent,
    RestartEvent as RestartEvent,
    TextEvent as TextEvent,
    ToolCallEvent as ToolCallEvent,
    ToolProgressEvent as ToolProgressEvent,
)
from .core.http import Engine as Engine, HttpReply as HttpReply, HttpRequest as HttpRequest
from .core.messages import (
    ChatMessage as ChatMessage,
    Document as Document,
    Media as Media,
    Part as Part,
    ProviderToolCall as ProviderToolCall,
    ProviderToolResult as ProviderToolResult,
    Reasoning as Reasoning,
    SearchResult as SearchResult,
    Text as Text,
    ToolCall as ToolCall,
    ToolResult as ToolResult,
)
from .core.policies import Breaker as Breaker, Budget as Budget, Limits as Limits, Timeouts as Timeouts
from .core.prices import Price as Price
from .core.prompt import (
    Prompt as Prompt,
    format_history_as_prompt as format_history_as_prompt,
    to_messages as to_messages,
    to_openai as to_openai,
)
from .core.provider_tools import (
    CodeExecution as CodeExecution,
    Location as Location,
    ProviderTool as ProviderTool,
    WebFetch as WebFetch,
    WebSearch as WebSearch,
)
from .core.response import (
    Attempt as Attempt,
    Check as Check,
    Embeddings as Embeddings,
    ModelInfo as ModelInfo,
    Note as Note,
    Preview as Preview,
    RankedDocument as RankedDocument,
    Reranking as Reranking,
    Response as Response,
    TokenLogprob as TokenLogprob,
    Usage as Usage,
)
from .core.storage import dump_messages as dump_messages, load_messages as load_messages
from .core.tools import Tool as Tool, tool as tool
from .errors import (
    AllProvidersFailedError as AllProvidersFailedError,
    AuthenticationError as AuthenticationError,
    BadRequestError as BadRequestError,
    BillingError as BillingError,
    BudgetExceededError as BudgetExceededError,
    ClientClosedError as ClientClosedError,
    ConfigurationError as ConfigurationError,
    ContextLengthError as ContextLengthError,
    ForbiddenHostError as ForbiddenHostError,
    InvalidRequestError as InvalidRequestError,
    InvalidResponseError as InvalidResponseError,
    LlmError as LlmError,
    ModelNotFoundError as ModelNotFoundError,
    OutputValidationError as OutputValidationError,
    ProviderError as ProviderError,
    ProviderTimeoutError as ProviderTimeoutError,
    RateLimitError as RateLimitError,
    RejectedResponseError as RejectedResponseError,
    StreamInterruptedError as StreamInterruptedError,
    UnavailableError as UnavailableError,
    UnknownTenantError as UnknownTenantError,
    UnsupportedError as UnsupportedError,
)
from .formats.anthropic import Anthropic as Anthropic
from .formats.gemini import Gemini as Gemini
from .formats.ollama import Ollama as Ollama
from .formats.openai_chat import OpenAIChat as OpenAIChat
from .formats.openai_responses import OpenAIResponses as OpenAIResponses
from .gateway.app import gateway_app as gateway_app
from .gateway.transport import GatewayTransport as GatewayTransport
from .providers.base import Provider as Provider
from .providers.decoder import Decoder as Decoder
from .providers.vendors import Vendor as Vendor
from .sse import to_sse as to_sse
from .state.memory import MemoryState as MemoryState
from .state.redis import RedisState as RedisState
from .stream import Stream as Stream
from .sync import SyncLlmClient as SyncLlmClient, SyncStream as SyncStream
from .sync.assistant import SyncAssistant as SyncAssistant, SyncReplyStream as SyncReplyStream
from .sync.batches import SyncBatchJob as SyncBatchJob
from .targets.pool import Pool as Pool
from .telemetry import Telemetry as Telemetry
from .tenants.directory import TenantDirectory as TenantDirectory
from .tenants.tenant import Tenant as Tenant
from .translate.quirks import Quirks as Quirks
from .translate.request import Request as Request
from .translate.system import (
    merge_system_messages as merge_system_messages,
    split_system_and_conversation as split_system_and_conversation,
)

__version__: str
