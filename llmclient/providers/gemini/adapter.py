"""Requests in Gemini's generateContent format."""

import re
from typing import Any, ClassVar
from urllib.parse import quote

from llmclient.core import codec
from llmclient.core.media import Media
from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolCall, ToolResult
from llmclient.providers.base import Provider
from llmclient.providers.gemini.decoder import OF_NEXT_MEDIA, GeminiDecoder
from llmclient.providers.models import gemini_thinking
from llmclient.providers.quirks import LEVELS, Quirks
from llmclient.providers.request import Request
from llmclient.providers.tool_calls import exact_arguments
from llmclient.providers.vendors import VENDORS

# Google's documented stand-in for the signature of a call that another model made.
NO_SIGNATURE = "skip_thought_signature_validator"
_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
_MEDIA = "(image|audio|video|text)/.+|application/pdf"
# Gemini reads `$ref` as the name of an attachment, and every number as a double. Such JSON stays text.
_FRAGILE = re.compile(r'"\$ref"|\d{16}')


class Gemini(Provider):
    """Google's Gemini API. `base_url` is the bare origin."""

    format = "gemini"
    vendor = VENDORS["gemini"]
    own_suffix = r"/v1(beta|alpha)?"
    format_quirks: ClassVar[Quirks] = {
        "native_system": "nowhere",
        "user_first": "before_calls",
        "fields": {
            "max_tokens": "generationConfig.maxOutputTokens",
            "temperature": "generationConfig.temperature",
            "top_p": "generationConfig.topP",
            "stop": "generationConfig.stopSequences",
            "seed": "generationConfig.seed",
        },
        "max_stops": 5,
        "may_cut_prompt": False,
        "reasoning": {
            "off": gemini_thinking(thinkingLevel="MINIMAL"),
            **{level: gemini_thinking(thinkingLevel=level.upper(), includeThoughts=True) for level in LEVELS},
        },
        "tools": "yes",
        "error_flag": True,
        "schema": "native",
        "schema_with_forced_call": False,
        "dialect": "gemini",
        "media": _MEDIA,
        "media_urls": _MEDIA,
        "url_schemes": ("http", "https", "gs"),
        "result_media": "image/(png|jpeg|webp)|application/pdf",
        "assistant_media": ".+",
    }

    def path(self, request: Request) -> str:
        # v1beta, because the `-latest` aliases resolve nowhere else.
        method = "streamGenerateContent?alt=sse" if request.stream else "generateContent"
        return f"/v1beta/{self.resource()}:{method}"

    def resource(self) -> str:
        """The model's part of a path."""
        kind, slash, name = self.model.partition("/")
        if not slash or kind not in ("models", "tunedModels"):
            kind, name = "models", self.model
        return f"{kind}/{quote(name, safe='')}"

    def auth_headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key}

    def decoder(self, request: Request) -> GeminiDecoder:
        return GeminiDecoder(request)

    def body(self, request: Request) -> dict[str, Any]:
        body = self.start_body(request)
        if request.schema is not None:
            wanted = {"responseMimeType": "application/json", "responseJsonSchema": request.schema}
            body["generationConfig"] = {**body.get("generationConfig", {}), **wanted}
        if request.tools:
            declared = [{**tool.summary(), "parametersJsonSchema": tool.parameters} for tool in request.tools]
            body["tools"] = [{"functionDeclarations": declared}]
        if choice := request.tool_choice:
            named = {"mode": "ANY", "allowedFunctionNames": [choice]}
            body["toolConfig"] = {
                "functionCallingConfig": {"mode": _MODES[choice]} if choice in _MODES else named
            }
        if request.preamble:
            body["systemInstruction"] = {"parts": [{"text": request.system}]}
        contents = body["contents"] = []
        names: dict[str, str] = {}
        # Text after function responses stays a turn of its own: some models refuse it in theirs.
        for message in request.messages:
            content = message.content
            parts = [{"text": content}] if type(content) is str else _parts(request, message, names)
            contents.append({"role": "model" if message.role == "assistant" else "user", "parts": parts})
        return body


def _parts(request: Request, message: ChatMessage, names: dict[str, str]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    signature = None
    for part in message.parts:
        written = _part(part, names)
        if OF_NEXT_MEDIA not in written:
            parts.append(written | signature if signature and "inlineData" in written else written)
        signature = written.get(OF_NEXT_MEDIA)
    first_call = next((part for part in parts if "functionCall" in part), None)
    if first_call is not None and "thoughtSignature" not in first_call:
        first_call["thoughtSignature"] = NO_SIGNATURE
        note_placeholder(request)
    return parts


def note_placeholder(request: Request) -> None:
    request.note("signature_added", "a tool call with no signature was given Google's placeholder")


def _part(part: Part, names: dict[str, str]) -> dict[str, Any]:
    if isinstance(part, Media):
        return _media(part)
    if isinstance(part, ToolResult):
        return {"functionResponse": _response(part, names[part.call_id])}
    own = part.replay.data if part.replay else {}
    match part:
        case Text():
            return {"text": part.text, **own}
        case Reasoning():
            return (
                {"text": part.text, "thought": True, **own}
                if own.keys() == {"thoughtSignature"}
                else dict(own)
            )
        case ToolCall():
            names[part.id] = part.name
            return {"functionCall": {"id": part.id, "name": part.name, "args": exact_arguments(part)}, **own}


def _response(result: ToolResult, name: str) -> dict[str, Any]:
    value: Any = result.text
    if value.startswith(("{", "[")) and not _FRAGILE.search(value):
        try:
            value = codec.ANY.decode(value)
        except codec.MALFORMED:
            value = result.text
    response = {
        "id": result.call_id,
        "name": name,
        "response": {"error" if result.is_error else "output": value},
    }
    media = [_media(part) for part in result.parts if isinstance(part, Media)]
    return {**response, "parts": media} if media else response


def _media(media: Media) -> dict[str, Any]:
    if media.data is not None:
        return {"inlineData": {"mimeType": media.media_type, "data": media.data}}
    known = {} if media.media_type.endswith("*") else {"mimeType": media.media_type}
    return {"fileData": {**known, "fileUri": media.url}}
