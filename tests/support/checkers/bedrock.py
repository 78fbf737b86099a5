"""Bedrock's Converse API. Its shapes are checked against botocore's model of the service."""

import functools
import json
import re
from itertools import groupby

import botocore.loaders
import botocore.model
from botocore.validate import ParamValidator

from tests.support.checkers.common import TOOL_NAME, broken_references, in_range, subschemas


@functools.cache
def _shape():
    service = botocore.loaders.Loader().load_service_model("bedrock-runtime", "service-2")
    return botocore.model.ServiceModel(service).operation_model("ConverseStream").input_shape


def problems(body, model):
    report = ParamValidator().validate({**body, "modelId": "any"}, _shape())
    if report.has_errors():
        yield report.generate_report()
        return
    yield from in_range(body.get("inferenceConfig", {}), "temperature", 1)
    # The API joins neighbouring turns of one role.
    turns = [
        (role, [block for message in run for block in message["content"]])
        for role, run in groupby(body["messages"], lambda message: message["role"])
    ]
    if not turns or (turns[0][0] != "user" and re.search(r"amazon|meta|pixtral", model)):
        yield "a conversation must start with a user turn"
    for role, blocks in turns:
        yield from _turn(role, blocks, model)
    yield from _pairs(turns)
    blocks = [block for _, turn in turns for block in turn]
    inner = [item for block in blocks for item in block.get("toolResult", {}).get("content", ())]
    everything = [*body.get("toolConfig", {}).get("tools", ()), *body.get("system", ()), *blocks, *inner]
    if any(not block["text"] for block in everything if "text" in block):
        yield "an empty text block"
    if sum("cachePoint" in block for block in everything) > (4 if re.search("claude|amazon", model) else 0):
        yield "too many cache points"
    names = [block["document"]["name"] for block in everything if "document" in block]
    if len(set(names)) < len(names) or not all(re.fullmatch(r"([\w()\[\]-]+ ?)+", name) for name in names):
        yield "a document's name is repeated or malformed"
    if len({"citations" in block["document"] for block in everything if "document" in block}) > 1:
        yield "citations must be on for all documents or for none"
    yield from _media(blocks, inner, model)
    yield from _tools(body, blocks)
    yield from _thinking(body, turns)
    if wanted := body.get("outputConfig", {}).get("textFormat"):
        schema = json.loads(wanted["structure"]["jsonSchema"]["schema"])
        yield from broken_references(schema)
        if any(node.keys() & {"minimum", "maximum"} for node in subschemas(schema)):
            yield "an output schema cannot have bounds"


def _turn(role, blocks, model):
    kinds = [next(iter(block)) for block in blocks]
    if role not in ("user", "assistant") or not kinds or kinds[0] == "cachePoint":
        yield f"an empty turn, or one with the role {role}"
    if set(kinds) & ({"toolUse", "reasoningContent"} if role == "user" else {"image", "document", "video"}):
        yield f"a {role} turn cannot hold one of {kinds}"
    if set(kinds) == {"text"} and not all(block["text"].strip() for block in blocks):
        yield "a turn of text has a blank block"
    if "document" in kinds and "text" not in kinds:
        yield "a document needs a text block"
    if role == "user" and "toolResult" in kinds:
        if set(kinds[: kinds.count("toolResult")]) - {"toolResult", "cachePoint"}:
            yield "tool results must come first in their turn"
        if re.search("meta|pixtral", model) and set(kinds) != {"toolResult"}:
            yield "tool results must be alone in their turn"
        if "claude" in model and "document" in kinds:
            yield "a document cannot stand beside a tool result"
    for block in blocks if "claude" in model else ():
        if not block.get("reasoningContent", {}).get("reasoningText", {"signature": 1}).get("signature"):
            yield "reasoning with no signature"


def _pairs(turns):
    waiting = []
    for role, blocks in [*turns, ("user", [])]:
        results = [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block]
        if role == "user" and sorted(results) != sorted(waiting):
            yield f"the calls {waiting} are followed by the results {results}"
        calls = [block["toolUse"] for block in blocks if "toolUse" in block]
        if role == "assistant" and set(results) - {call["toolUseId"] for call in calls}:
            yield "the result of the provider's own tool has no call"
        # The provider's own tools have their results in the same turn.
        waiting = [call["toolUseId"] for call in calls if call["toolUseId"] not in results]
        for call in calls:
            if waiting.count(call["toolUseId"]) > 1 or not re.fullmatch(
                r"[\w.:-]{1,64}", call["toolUseId"], re.A
            ):
                yield f"the call id {call['toolUseId']!r} is repeated or malformed"
            if not TOOL_NAME.fullmatch(call["name"]) or not isinstance(call["input"], dict):
                yield "a call needs a plain name, and an object as its input"


def _media(blocks, in_results, model):
    if "claude" in model:
        if any("video" in block for block in [*blocks, *in_results]):
            yield "this model takes no video"
        # Such a document in a tool result is accepted, but the model sees nothing.
        files = [block.get("document") for block in blocks], [b.get("image") for b in [*blocks, *in_results]]
        if "s3Location" in json.dumps(files):
            yield "this model takes nothing from S3"
    if "nova" in model and any(item.keys() & {"document", "video"} for item in in_results):
        yield "this model takes no such file in a tool result"


def _tools(body, blocks):
    config = body.get("toolConfig")
    if config is None:
        if any(block.keys() & {"toolUse", "toolResult"} for block in blocks):
            yield "tool blocks need a toolConfig"
        return
    specs = {tool["toolSpec"]["name"]: tool["toolSpec"] for tool in config["tools"] if "toolSpec" in tool}
    if any(spec["inputSchema"]["json"].get("type") != "object" for spec in specs.values()):
        yield "a tool's schema must be an object's"
    choice = config.get("toolChoice", {})
    if "tool" in choice and choice["tool"]["name"] not in specs:
        yield "the chosen tool is not declared"
    if choice and "tool_choice" in body.get("additionalModelRequestFields", {}):
        yield "two tool choices"


def _thinking(body, turns):
    thinking = body.get("additionalModelRequestFields", {}).get("thinking", {})
    if thinking.get("type") != "enabled":
        return
    settings = body.get("inferenceConfig", {})
    if not 1024 <= thinking["budget_tokens"] < settings.get("maxTokens", 16384):
        yield "the thinking budget must be from 1024 to below maxTokens"
    if (
        body.get("toolConfig", {}).get("toolChoice", {}).keys() - {"auto"}
        or settings.get("temperature", 1) != 1
    ):
        yield "a thinking budget allows no forced tool and no temperature"
    opening = None
    for role, blocks in reversed(turns):
        if role == "assistant":
            opening = blocks[0]
        elif "toolResult" not in blocks[0]:
            break
    if opening is not None and "reasoningContent" not in opening:
        yield "with a thinking budget, the open tool loop must start with reasoning"
