"""Claude's rules for cache marks, thinking budgets and stop reasons, in every format that serves it."""

import math
from typing import Any

from llmclient.core.messages import Cache, ChatMessage, Reasoning
from llmclient.core.response import FinishReason
from llmclient.translate.request import Request

MOST_MARKS = 4
_LEAST_BUDGET = 1024
STOP_REASONS: dict[str | None, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


def cache_control(cache: Cache, kind: str = "ephemeral") -> dict[str, Any]:
    return {"type": kind} if cache is True else {"type": kind, "ttl": cache}


def put_long_marks_first(request: Request, marks: list[dict[str, Any]]) -> None:
    """Claude refuses a one-hour mark after a shorter one. All before it is billed for the hour anyway."""
    last_long = max((at for at, mark in enumerate(marks) if mark.get("ttl") == "1h"), default=0)
    for mark in marks[:last_long]:
        if mark.get("ttl") != "1h":
            mark["ttl"] = "1h"
            request.note_once("cache_mark_lengthened", "a cache mark before a one-hour mark was made as long")


def fit_budget(request: Request, body: dict[str, Any]) -> None:
    budget, limit = body["thinking"]["budget_tokens"], request.settings.get("max_tokens", math.inf)
    if not _tool_loop_has_thinking(request.messages):
        del body["thinking"]
        request.note("setting_dropped", "reasoning was left out: it cannot start inside a tool loop")
    elif limit <= _LEAST_BUDGET:
        del body["thinking"]
        request.note("setting_dropped", f"reasoning was left out: it needs max_tokens over {_LEAST_BUDGET}")
    elif limit <= budget:
        body["thinking"] = {"type": "enabled", "budget_tokens": max(_LEAST_BUDGET, limit // 2)}
        request.note("setting_clamped", "the reasoning budget was lowered to fit max_tokens")


def _tool_loop_has_thinking(messages: list[ChatMessage]) -> bool:
    """With a thinking budget, the assistant turn that began the current tool loop must start with a block."""
    first = None
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.role == "assistant":
            first = message
        # A user turn that follows results is sent with them, so the loop goes on.
        elif message.role == "user" and (index == 0 or messages[index - 1].role != "tool"):
            break
    return first is None or isinstance(first.parts[0], Reasoning)
