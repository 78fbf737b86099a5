"""The fake provider: a wire format of this library's own values, and an engine that plays a script."""

import inspect
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import msgspec
from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.core.citations import Citation
from llmclient.core.events import CustomEvent
from llmclient.core.http import HttpRequest
from llmclient.core.messages import (
    ChatMessage,
    Media,
    Part,
    ProviderToolCall,
    ProviderToolResult,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    message_bytes,
    text_bytes,
)
from llmclient.core.provider_tools import (
    FORMATS,
    CodeExecution,
    HostedTool,
    ProviderTool,
    WebFetch,
    WebSearch,
)
from llmclient.core.response import Usage
from llmclient.core.settings import WIRE_SETTINGS
from llmclient.core.storage import dump_messages, load_messages
from llmclient.core.tools import Tool, tool_bytes
from llmclient.errors import LlmError
from llmclient.framing import Framer, JsonLines
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.decoder import Decoder
from llmclient.providers.lookups.embedding import embedder
from llmclient.providers.vendors import VENDORS, Vendor
from llmclient.testing import embedding
from llmclient.testing.script import (
    Entry,
    Finish,
    Frame,
    Script,
    ScriptExhausted,
    Step,
    is_delay,
    is_error,
    is_function,
    steps_of,
)
from llmclient.translate.hosted import CLAUDE_TOOLS
from llmclient.translate.quirks import DEFAULTS, LEVELS, Quirks
from llmclient.translate.request import Request

if TYPE_CHECKING:
    import anyio

_FRAMES = {kind.__name__: kind for kind in Frame.__args__}
_HOSTED = {kind.__name__: kind for kind in (WebSearch, WebFetch, CodeExecution, ProviderTool)}

# The fake accepts every feature, whatever its model is called, so that `requests` shows what was asked.
_QUIRKS: Quirks = {
    **DEFAULTS,
    "late_system": "native",
    "alternate": False,
    "names": True,
    "fields": {name: name for name in (*WIRE_SETTINGS, "parallel_tool_calls")},
    "reasoning": {level: {} for level in ("off", *LEVELS)},
    "tools": "yes",
    "strict_tools": True,
    "error_flag": True,
    "schema": "native",
    "media": ".+",
    "media_urls": ".+",
    "url_schemes": ("http", "https", "gs", "s3"),
    "result_media": ".+",
    "assistant_media": ".+",
    "file_ids": True,
    "cache_marks": True,
    "image_detail": True,
    "plain_tool_schemas": False,
    "think_tag": "",
    "hosted_tools": CLAUDE_TOOLS,
    "hosted_formats": " ".join(FORMATS),
    "cited_documents": ".+",
}


class FakeRequest(msgspec.Struct, frozen=True):
    """What one attempt asked."""

    messages: list[ChatMessage]  # Without the leading system messages.
    system: str  # The text of the leading system messages, or "".
    tools: tuple[Tool, ...]
    options: dict[str, Any]  # The options that were set, by keyword.
    output_schema: dict[str, Any] | None
    stream: bool
    extra_body: dict[str, Any]
    headers: dict[str, str]
    provider_tools: tuple[HostedTool, ...] = ()  # Such as `WebSearch`, without its fallback.

    @property
    def text(self) -> str:
        """The text of the last message."""
        return self.messages[-1].text

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        """The tool results in the last message."""
        return tuple(part for part in self.messages[-1].parts if isinstance(part, ToolResult))

    @property
    def api_key(self) -> str | None:
        """The key that was sent, if any."""
        return self.headers.get("authorization", "").removeprefix("Bearer ") or None

    def __rich_repr__(self) -> list[tuple[str, object]]:
        # A failed assertion prints this, and a header may hold a real key.
        return [(name, getattr(self, name)) for name in self.__struct_fields__ if name != "headers"]

    def __repr__(self) -> str:
        return f"FakeRequest({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"


def write_request(request: Request) -> dict[str, Any]:
    more = {"tool_choice": request.tool_choice, "reasoning": request.effort, "cache": request.cache}
    asked = {
        "history": codec.decode(dump_messages(request.messages), codec.OBJECT),
        "system": request.system,
        "tools": [[tool.name, tool.description, tool.parameters, tool.strict] for tool in request.tools],
        "provider_tools": [
            [type(tool).__name__, replace(tool, fallback=None) if isinstance(tool, WebSearch) else tool]
            for tool in request.hosted_tools
        ],
        "options": {**request.settings, **{name: value for name, value in more.items() if value}},
        "output_schema": request.output and request.output.schema,
        "stream": request.stream,
    }
    # Everything is under one key, so that any other key must be from `extra_body`.
    return {"fake_request": asked}


def read_request(request: HttpRequest) -> FakeRequest:
    body = codec.OBJECT.decode(request.body)
    asked = body.pop("fake_request")
    messages = load_messages(codec.encode(asked.pop("history")))
    tools = tuple(Tool(*fields) for fields in asked.pop("tools"))
    asked["provider_tools"] = tuple(_HOSTED[kind](**fields) for kind, fields in asked["provider_tools"])
    return FakeRequest(messages, tools=tools, extra_body=body, headers=request.headers, **asked)


def write_frame(frame: Frame) -> bytes:
    return codec.encode_fixing([type(frame).__name__, frame])[0] + b"\n"


class FakeDecoder(Decoder):
    def framer(self, head: bytes) -> Framer:
        return JsonLines()

    def on_event(self, name: bytes, data: bytes) -> None:
        kind, fields = codec.ANY.decode(data)
        draft = self.draft
        match msgspec.convert(fields, _FRAMES[kind]):
            case Text(text):
                draft.text(text)
            case Reasoning(text):
                draft.reasoning(text)
            case ToolCall(id, tool, arguments, raw):
                draft.call(id, tool, raw if arguments is None else arguments)
            case Media() as media:
                draft.media(media)
            case ProviderToolCall() | ProviderToolResult() as work:
                draft.tool_work(replace(work, replay=None), {"scripted": True})
                if isinstance(work, ProviderToolCall) and work.name == WebSearch.name:
                    draft.count_searches((draft.usage.web_searches or 0) + 1)
            case Citation() as citation:
                draft.cite(citation)
            case CustomEvent(event, payload):
                draft.custom(event, payload)
            case Usage() as usage:
                draft.usage = usage
                if usage.web_searches is not None:
                    draft.count_searches(usage.web_searches, usage.file_searches or 0)
            case Finish(reason):
                draft.finish(reason, reason)


class ScriptedEngine:
    """An engine that records each request, and answers it with the script's next entry."""

    # This is set when the script runs out, in case the application swallows the error.
    overrun: str | None = None

    def __init__(self, script: Script, vectors: embedding.VectorSource, name: str) -> None:
        self.vectors = vectors
        self.requests: list[FakeRequest] = []
        self.script = script
        self._name = name

    async def send(self, request: HttpRequest) -> "_Reply":
        request.connected = True
        if request.url.endswith(embedding.PATH):
            return _Reply([await self.vectors.answer(request.body)])
        self.requests.append(asked := read_request(request))
        # The next entry is taken only after a delay ends, so a call that times out leaves it for the next
        # call.
        while is_delay(entry := await self._next(asked)):
            await runtime.sleep(entry)  # type: ignore[arg-type]
        wants_list = (asked.output_schema or {}).get("type") == "array"
        return _Reply(_with_ending(steps_of(entry, wants_list), asked))

    async def aclose(self) -> None:
        """It holds nothing open."""

    async def _next(self, asked: FakeRequest) -> object:
        if not (taken := self.script.take()):
            self.overrun = (
                f"the script of FakeProvider {self._name!r} has no entry for request {len(self.requests)}, "
                f"which ends with {asked.text!r:.200}. Each retry, tool step and correction of typed output "
                "takes an entry."
            )
            raise ScriptExhausted(self.overrun)
        if not is_function(entry := taken[0]):
            return entry
        result = entry(asked)  # type: ignore[operator]
        return await result if inspect.isawaitable(result) else result


def _with_ending(steps: list[Step], asked: FakeRequest) -> list[Step]:
    """Add the usage and the finish reason, unless the entry has its own or fails."""
    last = steps.pop() if steps and isinstance(steps[-1], Finish | LlmError) else Finish("stop")
    if isinstance(last, Finish) and not any(isinstance(step, Usage) for step in steps):
        read = text_bytes(asked.system) + sum(map(message_bytes, asked.messages)) + tool_bytes(asked.tools)
        made = _tokens(message_bytes(ChatMessage("assistant", [s for s in steps if isinstance(s, Part)])))
        # Output is capped at `max_tokens`, or a budget could be overspent.
        steps.append(Usage(_tokens(read), min(made, asked.options.get("max_tokens", made))))
    return [*steps, last]


def _tokens(size: int) -> int:
    return (size + 3) // 4


class _Reply:
    status = 200
    _stall: "anyio.CancelScope | None" = None

    def __init__(self, steps: Sequence[Step | bytes]) -> None:
        self.headers: Mapping[str, str] = {}
        self._steps = list(reversed(steps))  # In reverse order.

    async def read(self) -> bytes:
        # As on a socket, other tasks run between two reads, and a cancellation gets in.
        await runtime.sleep(0)
        while self._steps:
            step = self._steps.pop()
            if isinstance(step, LlmError):
                raise step
            if not isinstance(step, int | float):
                return step if isinstance(step, bytes) else write_frame(step)
            with runtime.cancel_scope() as self._stall:
                await runtime.sleep(step)
        return b""

    def close(self) -> None:
        self._steps = []
        if self._stall is not None:  # Closing a socket ends a wait for it too.
            self._stall.cancel()


class FakeProvider(Provider):
    """Answers from a script, through the real chain and with no socket.

    The constructor raises `ConfigurationError` for a listed entry that is not valid. A request that comes
    after the last entry raises `ScriptExhausted`.

    Args:
        script: A list or an iterator of entries, one for each request. Anything else is one entry, which
            answers every request. An entry is text, a part, an assistant `ChatMessage`, a dict or a model
            for typed output, an error or its class, seconds to wait, a list of these, or a function from a
            `FakeRequest` to an entry.
        embeddings: A dict or a function from a text to its vector, or an error. By default, texts that share
            words get vectors that are close. An embedding takes no entry of the script.
        model: With a vendor's name as `name`, the fake has the listed price of that vendor's model.
        options: Those of any adapter, such as `name`, `limits` and `quirks`.
    """

    format = "fake"
    engine: ScriptedEngine

    def __init__(
        self,
        script: "Entry | Iterable[Entry]" = (),
        *,
        embeddings: embedding.Vectors | None = None,
        model: str = "fake-model",
        **options: Unpack[ProviderOptions],
    ) -> None:
        real = VENDORS.get(options.get("name") or "")
        # Each fake has its own endpoint, so that one test's failures cannot open the next test's breaker.
        url = f"http://{uuid.uuid4().hex[:12]}.invalid"
        vendor = Vendor("fake", self.format, url, hosted=False, price_list=real.priced_as if real else None)
        options["vendor"] = options.get("vendor") or vendor
        options["quirks"] = {**_QUIRKS, **(options.get("quirks") or {})}
        super().__init__(model, **options)
        is_down = embeddings is None and is_error(script)
        vectors = embedding.VectorSource(script if is_down else embeddings)  # type: ignore[arg-type]
        self.engine = ScriptedEngine(Script(script), vectors, self.name)

    @property
    def requests(self) -> list[FakeRequest]:
        """What each attempt asked, in order."""
        return self.engine.requests

    @property
    def embedded(self) -> list[str]:
        """The texts that each attempt asked to embed, in order."""
        return self.engine.vectors.texts

    def assert_done(self) -> None:
        """Check that the script was used exactly.

        Raises `ScriptExhausted` if it ran out, even if that error was caught at the time, and
        `AssertionError` if a list has entries left.
        """
        if self.engine.overrun is not None:
            raise ScriptExhausted(self.engine.overrun)
        if unused := self.engine.script.unused:
            raise AssertionError(f"FakeProvider {self.name!r} has not used the last {unused} of its entries")

    def path(self, request: Request) -> str:
        return "/"

    def body(self, request: Request) -> dict[str, Any]:
        return write_request(request)

    def decoder(self, request: Request) -> Decoder:
        return FakeDecoder(request)


embedder.register(FakeProvider, embedding.FakeEmbedder)
