"""Invented replies in each wire format, and the adapter that reads each."""

import json

from llmclient import Anthropic, Gemini, Ollama, OpenAIChat, OpenAIResponses
from tests.support.server import Reply, json_reply


def sse(data, name=None):
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode("utf-8", "backslashreplace")


def named(kind, **fields):
    return sse({"type": kind, **fields}, kind)


class Format:
    """Every answer reports the model `served-model`, 11 input tokens and 7 output tokens."""

    suffix = ""
    content_type = "text/event-stream"
    keepalive = b": still here\n\n"

    def provider(self, server, model="test-model", **options):
        return self.adapter(
            model, base_url=server.url + self.suffix, **{"api_key": "test-key-0001", **options}
        )

    def is_stream(self, request):
        return request.json.get("stream", False)

    def frames(self, *pieces):
        return [*self.opening(), *map(self.delta, pieces), *self.closing("".join(pieces))]

    def stream(self, steps, **more):
        return Reply(steps, headers={"content-type": self.content_type, **more.pop("headers", {})}, **more)

    def answer(self, *pieces, **more):
        """A script entry that gives the text whole or streamed, as the request asks."""

        def reply(request):
            if self.is_stream(request):
                return self.stream(self.frames(*pieces), **more)
            return json_reply(self.whole("".join(pieces)), **more)

        return reply

    def failure(self, status, message="It went wrong.", headers=None):
        return json_reply(self.error(status, message), status, headers)

    def error_frame(self, message="Overloaded."):
        """An error inside a stream, which stands for an overloaded server."""
        return sse(self.error(503, message))

    def opening(self):
        return []

    def __repr__(self):
        return self.adapter.__name__


class AnthropicFormat(Format):
    adapter = Anthropic
    keepalive = named("ping")

    def whole(self, text):
        return {
            "type": "message",
            "role": "assistant",
            "model": "served-model",
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 11, "output_tokens": 7},
        }

    def opening(self):
        usage = {"input_tokens": 11, "output_tokens": 1}
        return [
            named(
                "message_start",
                message={**self.whole(""), "content": [], "stop_reason": None, "usage": usage},
            ),
            named("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        ]

    def delta(self, text):
        return named("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def closing(self, text):
        return [
            named("content_block_stop", index=0),
            named("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 7}),
            named("message_stop"),
        ]

    def error(self, status, message):
        kinds = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}
        kind = "overloaded_error" if status in (503, 529) else kinds.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def error_frame(self, message="Overloaded."):
        return sse(self.error(529, message), "error")


class ChatFormat(Format):
    adapter = OpenAIChat
    suffix = "/v1"

    def whole(self, text):
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}
        return {"model": "served-model", "choices": [choice], "usage": usage}

    def chunk(self, delta, finish=None):
        return sse(
            {"model": "served-model", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        )

    def opening(self):
        return [self.chunk({"role": "assistant", "content": ""})]

    def delta(self, text):
        return self.chunk({"content": text})

    def closing(self, text):
        return [self.chunk({}, "stop"), sse({**self.whole(text), "choices": []}), b"data: [DONE]\n\n"]

    def error(self, status, message):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "code": None}}


class ResponsesFormat(Format):
    adapter = OpenAIResponses
    suffix = "/v1"
    error = ChatFormat.error

    def whole(self, text):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        usage = {"input_tokens": 11, "output_tokens": 7, "total_tokens": 18}
        return {"model": "served-model", "status": "completed", "output": [item], "usage": usage}

    def opening(self):
        return [named("response.created", response={"model": "served-model", "status": "in_progress"})]

    def delta(self, text):
        return named("response.output_text.delta", output_index=0, content_index=0, delta=text)

    def closing(self, text):
        whole = self.whole(text)
        return [
            named("response.output_item.done", output_index=0, item=whole["output"][0]),
            named("response.completed", response=whole),
        ]

    def error_frame(self, message="Overloaded."):
        return named("error", code="server_error", message=message)


class GeminiFormat(Format):
    adapter = Gemini

    def is_stream(self, request):
        return ":streamGenerateContent" in request.path

    def whole(self, text):
        return {
            "candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 11, "candidatesTokenCount": 7},
            "modelVersion": "served-model",
        }

    def delta(self, text):
        return sse({"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}]})

    def closing(self, text):
        return [sse(self.whole(""))]

    def error(self, status, message):
        names = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 429: "RESOURCE_EXHAUSTED"}
        return {"error": {"code": status, "message": message, "status": names.get(status, "UNAVAILABLE")}}


class OllamaFormat(Format):
    adapter = Ollama
    content_type = "application/x-ndjson"
    keepalive = b"\n"

    def line(self, value):
        return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"

    def whole(self, text):
        counts = {"prompt_eval_count": 11, "eval_count": 7}
        message = {"role": "assistant", "content": text}
        return {"model": "served-model", "message": message, "done": True, "done_reason": "stop", **counts}

    def delta(self, text):
        return self.line(
            {"model": "served-model", "message": {"role": "assistant", "content": text}, "done": False}
        )

    def closing(self, text):
        return [self.line(self.whole(""))]

    def error(self, status, message):
        return {"error": message}

    def error_frame(self, message="Overloaded."):
        return self.line(self.error(503, message))


ANTHROPIC, CHAT, RESPONSES, GEMINI, OLLAMA = FORMATS = (
    AnthropicFormat(),
    ChatFormat(),
    ResponsesFormat(),
    GeminiFormat(),
    OllamaFormat(),
)
STALLED = CHAT.stream([CHAT.delta("One ")], end="hang")
