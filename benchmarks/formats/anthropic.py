"""Anthropic's Messages."""

from .. import content
from ..drivers import MODELS
from ..workloads import Reply
from .base import EDGE_HEADERS, INPUT_TOKENS, SIGNATURE, Format, Json, encode, fragments, named_event


def _message(blocks: list[Json], stop_reason: str | None, output_tokens: int) -> Json:
    return {
        "id": "msg_01Bench0123456789abcdefg",
        "type": "message",
        "role": "assistant",
        "model": MODELS["anthropic"],
        "content": blocks,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": {
            "input_tokens": INPUT_TOKENS,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
            "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
            "output_tokens": output_tokens,
            "service_tier": "standard",
        },
    }


def _call(reply: Reply, name: str, arguments: Json) -> Json:
    id = f"toolu_01Bench0123456789abcd{reply.call_number:03}"
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def _whole(reply: Reply) -> bytes:
    thought = {"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE}
    blocks = [thought] if reply.thoughts else []
    if reply.tool_call:
        return encode(_message([*blocks, _call(reply, *reply.tool_call)], "tool_use", 24))
    return encode(_message([*blocks, {"type": "text", "text": reply.text}], "end_turn", len(reply.pieces)))


def _searching(reply: Reply) -> list[tuple[Json, list[Json]]]:
    blocks: list[tuple[Json, list[Json]]] = []
    for search in range(reply.searches):
        id, query = f"srvtoolu_01Bench{search:03}", fragments({"query": content.text(6, search)})
        call = {"type": "server_tool_use", "id": id, "name": "web_search", "input": {}}
        blocks.append((call, [{"type": "input_json_delta", "partial_json": each} for each in query]))
        sealed = {"type": "web_search_result", "encrypted_content": SIGNATURE * 5, "page_age": None}
        pages = [page | sealed for page in content.pages(search)]
        blocks.append(({"type": "web_search_tool_result", "tool_use_id": id, "content": pages}, []))
    for page, pieces in content.claims(reply.pieces, reply.searches):
        quote = {"cited_text": content.text(25), "encrypted_index": SIGNATURE[:200]}
        cited = {
            "type": "citations_delta",
            "citation": {"type": "web_search_result_location", **page, **quote},
        }
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
        blocks.append(({"type": "text", "text": "", "citations": []}, [cited, *deltas]))
    return blocks


def _events(reply: Reply) -> list[bytes]:
    blocks: list[tuple[Json, list[Json]]] = []
    if reply.thoughts:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in reply.thoughts]
        deltas.append({"type": "signature_delta", "signature": SIGNATURE})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if reply.tool_call:
        name, arguments = reply.tool_call
        deltas = [{"type": "input_json_delta", "partial_json": each} for each in fragments(arguments)]
        blocks.append((_call(reply, name, {}), deltas))
    elif reply.searches:
        blocks += _searching(reply)
    else:
        deltas = [{"type": "text_delta", "text": piece} for piece in reply.pieces]
        blocks.append(({"type": "text", "text": ""}, deltas))

    events = [named_event("message_start", message=_message([], None, 1))]
    for index, (start, deltas) in enumerate(blocks):
        events += [
            named_event("content_block_start", index=index, content_block=start),
            named_event("ping"),
            *(named_event("content_block_delta", index=index, delta=delta) for delta in deltas),
            named_event("content_block_stop", index=index),
        ]
    ending = {"stop_reason": "tool_use" if reply.tool_call else "end_turn", "stop_sequence": None}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": len(reply.pieces)}
    return [*events, named_event("message_delta", delta=ending, usage=usage), named_event("message_stop")]


FORMAT = Format(
    "/v1/messages",
    {
        **EDGE_HEADERS,
        "request-id": "req_011Bench0123456789abcdef",
        "anthropic-organization-id": "00000000-1111-2222-3333-444444444444",
        **{
            f"anthropic-ratelimit-{kind}-{field}": value
            for kind in ("requests", "tokens", "input-tokens", "output-tokens")
            for field, value in (
                ("limit", "4000000"),
                ("remaining", "3999000"),
                ("reset", "2026-10-05T09:30:01Z"),
            )
        },
    },
    _whole,
    _events,
)
