"""The fake's wire format: this library's own values, as JSON."""

from typing import Any

import msgspec

from llmclient import codec
from llmclient.core.events import CustomEvent
from llmclient.core.http import HttpRequest
from llmclient.core.messages import ChatMessage, Media, Reasoning, Text, ToolCall, ToolResult
from llmclient.core.response import Usage
from llmclient.core.storage import dump_messages, load_messages
from llmclient.core.tools import Tool
from llmclient.framing import Framer, JsonLines
from llmclient.providers.decoder import Decoder
from llmclient.testing.script import Finish, Frame
from llmclient.translate.request import Request

_FRAMES = {kind.__name__: kind for kind in Frame.__args__}


class FakeRequest(msgspec.Struct, frozen=True):
    """What one attempt asked."""

    messages: list[ChatMessage]  # Without the preamble.
    system: str  # The preamble, or "".
    tools: tuple[Tool, ...]
    options: dict[str, Any]  # Those that were set, by their keywords.
    output_schema: dict[str, Any] | None
    stream: bool
    extra_body: dict[str, Any]
    headers: dict[str, str]

    @property
    def text(self) -> str:
        """The text of the last message."""
        return self.messages[-1].text

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        """Those in the last message."""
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
        "options": {**request.settings, **{name: value for name, value in more.items() if value}},
        "output_schema": request.output and request.output.schema,
        "stream": request.stream,
    }
    return {"fake_request": asked}  # Under one key, so that whatever lies beside it is `extra_body`.


def read_request(request: HttpRequest) -> FakeRequest:
    body = codec.OBJECT.decode(request.body)
    asked = body.pop("fake_request")
    messages = load_messages(codec.encode(asked.pop("history")))
    tools = tuple(Tool(*fields) for fields in asked.pop("tools"))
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
            case CustomEvent(event, payload):
                draft.custom(event, payload)
            case Usage() as usage:
                draft.usage = usage
            case Finish(reason):
                draft.finish(reason, reason)
