"""Invented replies in Bedrock's Converse format, and its binary frames."""

import json
import struct
from zlib import crc32

from llmclient import Bedrock
from tests.support.formats import Format


def frame(headers, payload=b""):
    """`headers` maps names to strings, or is their bytes."""
    if not isinstance(headers, bytes):
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        headers = b"".join(bytes([len(n)]) + n + struct.pack(">BH", 7, len(v)) + v for n, v in pairs)
    message = prelude(16 + len(headers) + len(payload), len(headers)) + headers + payload
    return message + struct.pack(">I", crc32(message))


def prelude(size, headers_size):
    lengths = struct.pack(">II", size, headers_size)
    return lengths + struct.pack(">I", crc32(lengths))


def event(name, **fields):
    headers = {":event-type": name, ":content-type": "application/json", ":message-type": "event"}
    return frame(headers, json.dumps(fields, ensure_ascii=False).encode("utf-8", "backslashreplace"))


def exception(name, **fields):
    return frame({":exception-type": name, ":message-type": "exception"}, json.dumps(fields).encode())


def block_frames(index, start, deltas):
    return [
        *([event("contentBlockStart", contentBlockIndex=index, start=start)] if start else []),
        *(event("contentBlockDelta", contentBlockIndex=index, delta=delta) for delta in deltas),
        event("contentBlockStop", contentBlockIndex=index),
    ]


class ConverseFormat(Format):
    """Converse names no model in its replies."""

    adapter = Bedrock
    content_type = "application/vnd.amazon.eventstream"
    keepalive = event("somethingNew")

    def is_stream(self, request):
        return request.path.endswith("/converse-stream")

    def whole(self, text):
        return {
            "output": {"message": {"role": "assistant", "content": [{"text": text}]}},
            "stopReason": "end_turn",
            "usage": {"inputTokens": 11, "outputTokens": 7, "totalTokens": 18},
        }

    def opening(self):
        return [event("messageStart", role="assistant")]

    def delta(self, text):
        return event("contentBlockDelta", contentBlockIndex=0, delta={"text": text})

    def closing(self, text):
        return [event("contentBlockStop", contentBlockIndex=0), *self.ending("end_turn")]

    def ending(self, reason):
        return [event("messageStop", stopReason=reason), event("metadata", usage=self.whole("")["usage"])]

    def error(self, status, message):
        return {"message": message}

    def error_frame(self, message="Overloaded."):
        return exception("serviceUnavailableException", message=message)

    def write(self, blocks, reason="end_turn"):
        """A whole body with these blocks, and the frames of the same answer as a stream."""
        frames = self.opening()
        for index, block in enumerate(blocks):
            frames += block_frames(index, *_streamed(block))
        output = {"message": {"role": "assistant", "content": blocks}}
        return {**self.whole(""), "output": output, "stopReason": reason}, frames + self.ending(reason)


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _streamed(block):
    """What starts a block, and its deltas."""
    match block:
        case {"toolUse": {"input": arguments, **start}}:
            return {"toolUse": start}, [{"toolUse": {"input": h}} for h in _halves(json.dumps(arguments))]
        case {"toolResult": {"content": content, **start}}:
            return {"toolResult": start}, [{"toolResult": [item]} for item in content]
        case {"image": {"source": source, **start}}:
            return {"image": start}, [{"image": {"source": source}}]
        case {"reasoningContent": {"reasoningText": thought}}:
            pieces = [{key: half} for key, text in thought.items() for half in _halves(text)]
            return None, [{"reasoningContent": piece} for piece in pieces]
        case {"citationsContent": {"content": content, "citations": citations}}:
            return None, [*({"citation": citation} for citation in citations), *content]
        case {"text": text}:
            return None, [{"text": half} for half in _halves(text)]
    return None, [block]


BEDROCK = ConverseFormat()
