"""OpenAI's Responses."""

import itertools
import json
from dataclasses import replace
from typing import Any

from .. import content
from ..drivers import MODELS
from ..workloads import Reply
from . import openai
from .base import INPUT_TOKENS, SIGNATURE, Json, encode, fragments, named_event


def _text(text: str) -> Json:
    return {"type": "output_text", "annotations": [], "logprobs": [], "text": text}


def _annotations(reply: Reply) -> list[Json]:
    found, end = [], 0
    for page, pieces in content.claims(reply.pieces, reply.searches) if reply.searches else ():
        start, end = end, end + len("".join(pieces))
        found.append({"type": "url_citation", **page, "start_index": start, "end_index": end})
    return found


def _items(reply: Reply) -> list[Json]:
    tail = f"Bench0123456789abcdef0123456789abcdef{reply.call_number:03}"
    items: list[Json] = []
    if reply.thoughts:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        items.append(
            {"id": f"rs_{tail}", "type": "reasoning", "summary": summary, "encrypted_content": SIGNATURE}
        )
    if reply.tool_call:
        name, arguments = reply.tool_call
        call = {"call_id": f"call_{tail[-24:]}", "name": name, "arguments": json.dumps(arguments)}
        return [*items, {"id": f"fc_{tail}", "type": "function_call", "status": "completed", **call}]
    for search in range(reply.searches):
        sources = [{"type": "url", "url": page["url"]} for page in content.pages(search)]
        action = {"type": "search", "query": content.text(6, search), "sources": sources}
        items.append(
            {"id": f"ws_{search}{tail}", "type": "web_search_call", "status": "completed", "action": action}
        )
    message = {"role": "assistant", "content": [_text(reply.text) | {"annotations": _annotations(reply)}]}
    return [*items, {"id": f"msg_{tail}", "type": "message", "status": "completed", **message}]


def _response(reply: Reply) -> Json:
    return {
        "id": "resp_Bench0123456789abcdef0123456789abcdef",
        "object": "response",
        "created_at": 1791192600,
        "status": "completed",
        "error": None,
        "incomplete_details": None,
        "model": MODELS["responses"],
        "output": _items(reply),
        "parallel_tool_calls": True,
        "service_tier": "default",
        "temperature": 1.0,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": INPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(reply.pieces),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": INPUT_TOKENS + len(reply.pieces),
        },
    }


def _events(reply: Reply) -> list[bytes]:
    events, numbers, whole = [], itertools.count(), _response(reply)

    def add(kind: str, **fields: Any) -> None:
        events.append(named_event(f"response.{kind}", sequence_number=next(numbers), **fields))

    add("created", response={**whole, "status": "in_progress", "output": [], "usage": None})
    for index, item in enumerate(whole["output"]):
        at = {"item_id": item["id"], "output_index": index}
        empty = {key: type(item[key])() for key in ("summary", "content", "arguments") if key in item}
        add("output_item.added", output_index=index, item=item | empty)
        if item["type"] == "reasoning":
            for piece in reply.thoughts:
                add("reasoning_summary_text.delta", **at, summary_index=0, delta=piece)
        elif item["type"] == "web_search_call":
            for phase in ("in_progress", "searching", "completed"):
                add(f"web_search_call.{phase}", **at)
        elif reply.tool_call:
            for piece in fragments(reply.tool_call[1]):
                add("function_call_arguments.delta", **at, delta=piece)
        else:
            at["content_index"] = 0
            add("content_part.added", **at, part=_text(""))
            for piece in reply.pieces:
                add("output_text.delta", **at, delta=piece, logprobs=[], obfuscation="q7Rk2")
            for number, annotation in enumerate(item["content"][0]["annotations"]):
                add("output_text.annotation.added", **at, annotation_index=number, annotation=annotation)
            add("output_text.done", **at, text=reply.text, logprobs=[])
            add("content_part.done", **at, part=item["content"][0])
        add("output_item.done", output_index=index, item=item)
    add("completed", response=whole)
    return events


FORMAT = replace(
    openai.FORMAT,
    path="/v1/(responses|embeddings)",
    whole=lambda reply: encode(_response(reply)),
    events=_events,
)
