"""Requests in Bedrock's Converse format."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import quote

from llmclient.core import codec
from llmclient.core.messages import longest_mark
from llmclient.core.settings import merge
from llmclient.providers.anthropic.adapter import fit_budget
from llmclient.providers.base import Provider
from llmclient.providers.bedrock.content import MEDIA, Content
from llmclient.providers.bedrock.decoder import ConverseDecoder
from llmclient.providers.quirks import Quirks
from llmclient.providers.request import Request

_MEDIA = "|".join([*map(re.escape, MEDIA), "text/.+"])
_RETIRED = "Used earlier in this conversation. It is no longer available: do not call it."
_ANY_INPUT = {"type": "object", "properties": {}}


class Converse(Provider):
    """The Converse format alone. `Bedrock` adds AWS's hosts and credentials.

    What the `reasoning` and `no_calls_body` quirks hold goes to the model as `additionalModelRequestFields`.
    """

    format = "bedrock"
    format_quirks: ClassVar[Quirks] = {
        "native_system": "nowhere",
        "fields": {
            "max_tokens": "inferenceConfig.maxTokens",
            "temperature": "inferenceConfig.temperature",
            "top_p": "inferenceConfig.topP",
            "stop": "inferenceConfig.stopSequences",
        },
        "max_temperature": 1,
        "blank_stops": False,
        "cache_marks": True,  # `cache_points` says where each model takes them.
        "may_cut_prompt": False,
        "binds_prefix": True,
        "tools": "yes",
        "call_id": "[a-zA-Z0-9_-]{1,64}",  # Converse also takes "." and ":", but Claude behind it does not.
        "dialect": "anthropic",
        "media": _MEDIA,
        "media_urls": _MEDIA,
        "url_schemes": ("s3",),
    }

    def path(self, request: Request) -> str:
        return f"/model/{quote(self.model, safe='')}/converse{'-stream' if request.stream else ''}"

    def decoder(self, request: Request) -> ConverseDecoder:
        return ConverseDecoder(request, may_call=_may_call(request) or not _called(request))

    def body(self, request: Request) -> dict[str, Any]:
        body, content = self.start_body(request), Content(request)
        own_fields = {} if request.effort is None else _take_reasoning(request, request.effort, body)
        if tools := _tools(request):
            body["toolConfig"] = _tool_config(request, tools, content)
            if not _may_call(request):
                own_fields.update(request.quirks["no_calls_body"])
        if request.schema is not None and request.output is not None:
            wanted = {"name": request.output.name, "schema": codec.to_text(request.schema)}
            text_format = {"type": "json_schema", "structure": {"jsonSchema": wanted}}
            body = merge(body, {"outputConfig": {"textFormat": text_format}})
        if request.preamble:
            body["system"] = content.system()
        body["messages"] = content.turns()
        content.place_cache_points()
        return merge(body, {"additionalModelRequestFields": own_fields}) if own_fields else body


def _take_reasoning(request: Request, effort: str, body: dict[str, Any]) -> dict[str, Any]:
    fields = {name: body.pop(name) for name in request.quirks["reasoning"][effort] if name in body}
    if "budget_tokens" in fields.get("thinking", ()):
        fit_budget(request, fields)
    return fields


def _may_call(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice != "none"


def _called(request: Request) -> list[str]:
    """The names of the tools that the history calls."""
    turns = [message for message in request.messages if type(message.content) is not str]
    return list(dict.fromkeys(call.name for message in turns for call in message.tool_calls))


def _tools(request: Request) -> list[dict[str, Any]]:
    """Converse has no way to forbid calls, and refuses a history of calls unless tools are declared."""
    if _may_call(request) or (request.tools and (request.quirks["no_calls_body"] or _called(request))):
        return [_spec(tool.summary(), tool.parameters) for tool in request.tools]
    if request.tools:
        request.note("tools_dropped", "the tools were left out: this provider has no tool_choice='none'")
    if names := _called(request):
        request.note("tools_declared", "the tools that the history calls were declared, as unavailable")
    return [_spec({"name": name, "description": _RETIRED}, _ANY_INPUT) for name in names]


def _spec(summary: dict[str, str], schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"toolSpec": {**summary, "inputSchema": {"json": schema}}}


def _tool_config(request: Request, tools: list[dict[str, Any]], content: Content) -> dict[str, Any]:
    config: dict[str, Any] = {"tools": tools}
    choice = request.tool_choice
    if choice == "none" and not request.quirks["no_calls_body"]:
        request.note("setting_dropped", "tool_choice='none' was left out, and is only checked here")
    elif choice not in (None, "auto", "none"):
        config["toolChoice"] = {"any": {}} if choice == "required" else {"tool": {"name": choice}}
    # A point in the middle of the tools would cache less, so the tools' marks go after the last.
    is_last_fixed = not request.preamble and "tools" in request.quirks["cache_points"]
    if cache := longest_mark([is_last_fixed and request.cache, *[tool.cache for tool in request.tools]]):
        content.mark(tools, cache, "tools")
    return config
