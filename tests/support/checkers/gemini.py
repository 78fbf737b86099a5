"""Gemini's generateContent."""

import json
import re

from tests.support.checkers.common import broken_references

_DATA = {"text", "inlineData", "fileData", "functionCall", "functionResponse", "toolCall", "toolResponse"}
_DATA |= {"executableCode", "codeExecutionResult"}


def problems(body, model):
    turns = [(turn["role"], list(map(_camel, turn["parts"]))) for turn in body["contents"]]
    if not turns:
        yield "contents is empty"
    for role, parts in turns:
        if role not in ("user", "model") or not parts:
            yield f"an empty turn, or one with the unknown role {role}"
        for part in parts:
            yield from _part(part, role)
    yield from _pairs(turns)
    yield from _own_tools(body, turns, model)
    if not re.search(r"gemini-[12]\.", model):
        yield from _signatures(turns)
    config = body.get("generationConfig") or {}
    if schema := config.get("responseJsonSchema"):
        yield from broken_references(schema)
        if (body.get("toolConfig") or {}).get("functionCallingConfig", {}).get("mode") == "ANY":
            yield "a forced call cannot go with a JSON answer"
    if len(config.get("stopSequences") or ()) > 5:
        yield "over 5 stop sequences"


def _camel(part):
    """The API takes either spelling."""
    return {re.sub("_(.)", lambda found: found[1].upper(), key): value for key, value in part.items()}


def _part(part, role):
    if not part or len(part.keys() & _DATA) > 1:
        yield f"a part needs one kind of data, not {sorted(part)}"
    if "functionCall" in part and (role != "model" or not isinstance(part["functionCall"]["args"], dict)):
        yield "a call must be the model's, with an object of arguments"
    if (result := part.get("functionResponse")) is not None:
        if role != "user" or not isinstance(result["response"], dict):
            yield "a result must be the user's, and an object"
        if '"$ref": ' in json.dumps(result["response"]) and "parts" not in result:
            yield "a $ref in a result must name one of its parts"


def _pairs(turns):
    calls, previous = [], None
    for role, parts in [*turns, (None, [])]:
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        if [call["name"] for call in calls] != [result["name"] for result in results]:
            yield "the turn after a turn of calls must have all their results, in order"
        elif any(
            c.get("id", r.get("id")) != r.get("id", c.get("id")) for c, r in zip(calls, results, strict=True)
        ):
            yield "a result has another call's id"
        calls = [part["functionCall"] for part in parts if "functionCall" in part]
        if calls and previous != "user":
            yield "a turn of calls must follow a user turn"
        previous = role


def _own_tools(body, turns, model):
    tools = body.get("tools") or []
    kinds = {kind for tool in ([tools] if isinstance(tools, dict) else tools) for kind in _camel(tool)}
    if re.search(r"gemini-[12]\.", model):
        if "functionDeclarations" in kinds and kinds & {"googleSearch", "urlContext"}:
            yield "this model takes its own tools or functions, not both"
        if (body.get("toolConfig") or {}).get("includeServerSideToolInvocations"):
            yield "this model does not show its own calls"
    for _, parts in turns:
        calls, results = (
            [p[key].get("id") for p in parts if key in p] for key in ("toolCall", "toolResponse")
        )
        if calls != results:
            yield "each of the model's own calls needs its response in the same turn"


def _signatures(turns):
    """Only the steps since the user's last words are checked."""
    for role, parts in reversed(turns):
        if role == "user" and not any("functionResponse" in part for part in parts):
            return
        first = next((part for part in parts if "functionCall" in part), None)
        if first is not None and not first.get("thoughtSignature"):
            yield "the first call of a step needs a signature"
