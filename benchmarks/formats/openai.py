"""OpenAI's Chat Completions and embeddings."""

import base64
import json
import struct
from typing import Any

from .. import content
from ..drivers import EMBEDDING_MODEL, MODELS
from ..workloads import Reply
from .base import EDGE_HEADERS, INPUT_TOKENS, Format, Json, encode, fragments


def _envelope(kind: str, **fields: Any) -> bytes:
    return encode(
        {
            "id": "chatcmpl-Bench0123456789abcdefghijklmn",
            "object": kind,
            "created": 1791192600,
            "model": MODELS["openai"],
            "service_tier": "default",
            "system_fingerprint": "fp_0123456789",
            **fields,
        }
    )


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": len(reply.pieces),
        "total_tokens": INPUT_TOKENS + len(reply.pieces),
        "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
        "completion_tokens_details": {
            "reasoning_tokens": 0,
            "audio_tokens": 0,
            "accepted_prediction_tokens": 0,
            "rejected_prediction_tokens": 0,
        },
    }


def _call(reply: Reply, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {
        "id": f"call_Bench0123456789abcdef{reply.call_number:03}",
        "type": "function",
        "function": function,
    }


def _whole(reply: Reply) -> bytes:
    message: Json = {"role": "assistant", "content": reply.text, "refusal": None, "annotations": []}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    if reply.thoughts:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_call:
        name, arguments = reply.tool_call
        message.update(content=None, tool_calls=[_call(reply, name, json.dumps(arguments))])
        choice["finish_reason"] = "tool_calls"
    return _envelope("chat.completion", choices=[choice], usage=_usage(reply))


def _events(reply: Reply) -> list[bytes]:
    def chunk(choices: list[Json], usage: Json | None = None) -> bytes:
        return _envelope("chat.completion.chunk", choices=choices, usage=usage, obfuscation="q7Rk2")

    def delta(fields: Json, finish: str | None = None) -> bytes:
        return chunk([{"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish}])

    calls = []
    if reply.tool_call:
        name, arguments = reply.tool_call
        calls = [
            _call(reply, name, ""),
            *({"function": {"arguments": each}} for each in fragments(arguments)),
        ]
    events = [
        delta({"role": "assistant", "content": "", "refusal": None}),
        *(delta({"reasoning_content": piece}) for piece in reply.thoughts),
        *(delta({"content": piece}) for piece in reply.pieces),
        *(delta({"tool_calls": [{"index": 0, **call}]}) for call in calls),
        delta({}, "tool_calls" if calls else "stop"),
        chunk([], _usage(reply)),
        b"[DONE]",
    ]
    return [b"data: %s\n\n" % event for event in events]


def _vectors(count: int, packed: bool) -> bytes:
    def pack(vector: list[float]) -> str:
        return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()

    data = [
        {"object": "embedding", "index": index, "embedding": pack(vector) if packed else vector}
        for index, vector in enumerate(content.vectors(count))
    ]
    usage = {"prompt_tokens": 200 * count, "total_tokens": 200 * count}
    return encode({"object": "list", "data": data, "model": EMBEDDING_MODEL, "usage": usage})


FORMAT = Format(
    "/v1/(chat/completions|embeddings)",
    {
        **EDGE_HEADERS,
        "x-request-id": "req_0123456789abcdef0123456789abcdef",
        "openai-organization": "benchmark",
        "openai-processing-ms": "412",
        "openai-version": "2020-10-01",
        **{
            f"x-ratelimit-{field}-{kind}": value
            for kind in ("requests", "tokens")
            for field, value in (("limit", "4000000"), ("remaining", "3999000"), ("reset", "12ms"))
        },
    },
    _whole,
    _events,
    vectors=_vectors,
)
