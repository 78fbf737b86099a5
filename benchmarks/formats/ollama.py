"""Ollama's own chat and embeddings. No peer is measured on it."""

from typing import Any

from .. import content
from ..drivers import MODELS
from ..workloads import Reply
from .base import EDGE_HEADERS, INPUT_TOKENS, Format, Json, encode


def _line(message: Json, **fields: Any) -> bytes:
    envelope = {"model": MODELS["ollama"], "created_at": "2026-10-05T09:30:00.123456Z", "done": False}
    return encode({**envelope, "message": {"role": "assistant", "content": "", **message}, **fields}) + b"\n"


def _last(reply: Reply, **message: Any) -> bytes:
    if reply.tool_call:
        message["tool_calls"] = [{"function": dict(zip(("name", "arguments"), reply.tool_call, strict=True))}]
    counts = {"prompt_eval_count": INPUT_TOKENS, "eval_count": len(reply.pieces)}
    return _line(message, done=True, done_reason="stop", **counts)


def _events(reply: Reply) -> list[bytes]:
    thoughts = [_line({"thinking": piece}) for piece in reply.thoughts]
    return [*thoughts, *(_line({"content": piece}) for piece in reply.pieces), _last(reply)]


FORMAT = Format(
    "/api/(chat|embed)",
    {"date": EDGE_HEADERS["date"]},
    lambda reply: _last(reply, content=reply.text, thinking=reply.reasoning),
    _events,
    "application/x-ndjson",
    lambda count, _: encode({"embeddings": content.vectors(count), "prompt_eval_count": 200 * count}),
)
