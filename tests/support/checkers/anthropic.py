"""Anthropic's Messages API."""

import re
from itertools import groupby

from tests.support.checkers.common import (
    WEB_IMAGES,
    broken_references,
    in_range,
    references,
    resolve,
    subschemas,
)

_NOT_STRICT = {"oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_NOT_STRICT |= {"minLength", "maxLength", "maxItems"}
_THINKING = ("thinking", "redacted_thinking")


def problems(body, model):
    yield from in_range(body, "temperature", 1)
    if not isinstance(body.get("max_tokens"), int):
        yield "max_tokens is required"
    if not body["messages"]:
        yield "messages is empty"
    # The API joins neighbouring turns of one role.
    turns = [
        (role, [block for message in run for block in _blocks(message["content"])])
        for role, run in groupby(body["messages"], lambda message: message["role"])
    ]
    yield from _order(turns)
    if any(not block["text"].strip() for block in _blocks(body.get("system") or [])):
        yield "a blank system block"
    yield from _pairs(turns)
    yield from _server_pairs(body, turns)
    blocks = [*_blocks(body.get("system") or []), *(block for _, turn in turns for block in turn)]
    for block in blocks:
        yield from _block(block)
    if sum("cache_control" in item for item in [body, *body.get("tools", ()), *blocks]) > 4:
        yield "over 4 cache marks"
    yield from _grounding(body, blocks)
    yield from _thinking(body, turns)
    yield from _schemas(body)


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _order(turns):
    roles = [None, *(role for role, _ in turns), None]
    before = None
    for (role, blocks), after in zip(turns, roles[2:], strict=True):
        kinds = {block["type"] for block in blocks}
        if role not in ("user", "assistant", "system") or not blocks:
            yield f"an empty turn, or one with the unknown role {role}"
        if role == "system" and (before != "user" or after == "user"):
            yield "a system message must follow a user turn, and not precede one"
        if kinds == {"text"} and not all(block["text"].strip() for block in blocks):
            yield "a turn of text has a blank block"
        # The result of one of Anthropic's own tools counts as a user turn.
        before = "user" if blocks and blocks[-1]["type"].endswith("_tool_result") else role
        if kinds & ({"image", "document", "tool_result"} if role != "user" else {"tool_use", *_THINKING}):
            yield f"a {role} turn cannot hold one of {sorted(kinds)}"


def _pairs(turns):
    waiting = []
    for _, blocks in [*turns, (None, [])]:
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if sorted(results) != sorted(waiting):
            yield f"the calls {waiting} are followed by the results {results}"
        if any(block["type"] != "tool_result" for block in blocks[: len(results)]):
            yield "tool results must come first in their turn"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for id in waiting:
            if waiting.count(id) > 1 or not re.fullmatch(r"[a-zA-Z0-9_-]+", id):
                yield f"the call id {id!r} is repeated or malformed"


def _server_pairs(body, turns):
    """A call of Anthropic's own tool may stay open across tool results, or at the end, but no further."""
    waiting = set()
    for role, blocks in turns:
        if waiting and role != "assistant" and any(block["type"] != "tool_result" for block in blocks):
            yield f"the server calls {sorted(waiting)} have no result"
        for block in blocks:
            if block["type"].endswith("_tool_use"):
                waiting.add(block["id"])
            elif block["type"].endswith("_tool_result"):
                if block["tool_use_id"] not in waiting:
                    yield f"the server result {block['tool_use_id']!r} has no call"
                waiting.discard(block["tool_use_id"])
    if waiting and not (body.get("mcp_servers") or any("type" in tool for tool in body.get("tools", ()))):
        yield "an open server call needs its tool"


def _grounding(body, blocks):
    cited = {bool((b.get("citations") or {}).get("enabled")) for b in blocks if b["type"] == "document"}
    if len(cited) > 1:
        yield "citations must be on for all documents or for none"
    if True in cited and "format" in body.get("output_config", {}):
        yield "citations cannot go with a schema"
    names = [tool["name"] for tool in body.get("tools", ()) if "name" in tool]
    if len(set(names)) < len(names):
        yield "two tools have one name"
    if any(tool.get("allowed_domains") and tool.get("blocked_domains") for tool in body.get("tools", ())):
        yield "a tool takes allowed or blocked domains, not both"


def _block(block):
    match block["type"]:
        case "text" if not block["text"]:
            yield "an empty text block"
        case "thinking" if not block.get("signature"):
            yield "thinking with no signature"
        case "tool_use" if not isinstance(block["input"], dict):
            yield "a call's input must be an object"
        case "image" | "document" if block["source"]["type"] == "base64":
            if block["source"]["media_type"] not in (*WEB_IMAGES, "application/pdf"):
                yield f"cannot take {block['source']['media_type']}"
        case "tool_result":
            inner = _blocks(block.get("content") or [])
            if block.get("is_error") and {item["type"] for item in inner} != {"text"}:
                yield "an error result must hold text, and only text"
            for item in inner:
                yield from _block(item)


def _thinking(body, turns):
    thinking = body.get("thinking") or {}
    if thinking.get("type") != "enabled":
        return
    if not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
        yield "the thinking budget must be from 1024 to below max_tokens"
    if body.get("tool_choice", {}).get("type") in ("any", "tool") or body.get("temperature", 1) != 1:
        yield "a thinking budget allows no forced tool and no temperature"
    opening = None
    for role, blocks in reversed(turns):
        if role == "assistant":
            opening = blocks[0]["type"]
        elif role == "user" and blocks[0]["type"] != "tool_result":
            break
    if opening not in (None, *_THINKING):
        yield "with a thinking budget, the open tool loop must start with thinking"


def _schemas(body):
    wanted = body.get("output_config", {}).get("format")
    strict = [wanted["schema"]] if wanted else []
    for tool in body.get("tools", ()):
        if "input_schema" in tool and tool["input_schema"].get("type") != "object":
            yield "a tool's schema must be an object's"
        if tool.get("strict"):
            strict.append(tool["input_schema"])
    nodes = [node for schema in strict for node in subschemas(schema)]
    for schema in strict:
        yield from broken_references(schema)
        if _loops(schema, schema, ()):
            yield "a strict schema cannot be recursive"
    if not all(isinstance(node, dict) for node in nodes):
        yield "a strict schema needs a type on every value"
        return
    for node in nodes:
        if node.keys() & _NOT_STRICT or node.get("minItems", 0) > 1:
            yield f"a strict schema cannot have one of {sorted(node)}"
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            yield "a strict object needs additionalProperties: false"
    if sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes) > 16:
        yield "over 16 unions"
    if sum(len(set(node.get("properties", ())) - set(node.get("required", ()))) for node in nodes) > 24:
        yield "over 24 optional properties"


def _loops(root, node, path):
    return any(ref in path or _loops(root, resolve(root, ref), (*path, ref)) for ref in references(node))
