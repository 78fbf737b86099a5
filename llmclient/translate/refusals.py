"""Learning from a refusal what the tables did not know, as when a deployment name hides the model."""

import re
from collections.abc import Mapping
from typing import Any

from llmclient import codec
from llmclient.errors import BadRequestError, ContextLengthError, ProviderError
from llmclient.translate.quirks import ALL_LEVELS, DEFAULTS, PENALTIES, Quirks
from llmclient.translate.request import Request

_REFUSED = re.compile(
    r"unsupported.(parameter|value)|(not|n't) support|deprecated|cannot both|may only be set|not permitted"
    r"|may not be enabled|unrecognized request argument|unknown parameter|type is unavailable"
    r"|is unsupported|(is|are) not enabled|invalid service.tier|must be one of|only works in thinking mode"
    r"|cannot be disabled|extra.forbidden|is not allowed"
    r"|(unknown|unrecognized|unexpected) (field|name|key|propert)"
)
_BAD_REPLAY = re.compile(
    r"invalid_encrypted_content|(invalid|corrupted)\W+(thought.)?signature|signature is not valid"
    r"|blocks in the latest assistant message cannot be modified"
    r"|invalid\W+encrypted_content|container.{0,60}(not found|expired)"
)
# A fault in one schema says nothing of the next call, and may quote any word as a property's name.
_BAD_TOOL = re.compile(r"schema for function|input_schema|tools[.\[]\d")
_BAD_SCHEMA = re.compile(
    r"invalid.(json.)?schema|format\.schema|schema is too complex|schemas contains too many"
    r"|grammar is too large|too many states|schema in generationconfig|schema conversion failed"
    r"|request contains an invalid argument"  # All that Gemini says of some schemas.
)
_SCHEMA_MODE = re.compile(
    r"response_format|json_schema|(output_config|text)\.format|output format|outputconfig"
    r"|response mime type|json mode"
)
_PREFILL = re.compile(
    r"(assistant|response) (message )?prefill|must end with a user|ending with a model turn"
    r"|expected last role|last (message|turn) must be (a |from )?(the )?user|pre-filling"
)
_BLANK_STOP = re.compile(r"stop.{0,80}(non-whitespace|is blank)")
_ABOUT_VALUES = re.compile(r"one of|supported values|valid (values|levels)")
# The prompt and `max_tokens` were `asked` together, or the prompt alone was, and `limit` is the most.
_OVERFLOWS = (
    re.compile(r"context limit: (?P<prompt>\d{1,9}) \+ \d+ > (?P<limit>\d{1,9})"),
    re.compile(r"context length is (?P<limit>\d{1,9}) .{0,60}requested (about )?(?P<asked>\d{1,9}) tokens"),
    re.compile(r"context length is (?P<limit>\d{1,9}) .{0,60}has (?P<prompt>\d{1,9}) input"),
    re.compile(r"limit (?P<limit>\d{1,9}), requested (?P<asked>\d{1,9})"),
)
_LEAST_ROOM = 256  # With less room for the answer, the prompt is what is too long.
# What the client adds to a reasoning level, and can do without.
_REASONING_EXTRAS = ("summary", "include", "display", "chat_template_kwargs")
_REASONING = re.compile("reasoning|thinking|effort")
_TOKEN_LIMITS = {
    "least_tokens": re.compile(r"max_\w*tokens.{0,80}expected a value >= (\d{1,9})\b"),
    "most_tokens": re.compile(
        r"(?:max_\w*tokens(?:: \d+ > | is too large.{0,80}at most | is \[1, )"
        r"|max_\w*tokens` must be less than or equal to `"
        r"|maximum tokens.{0,40}model limit of |maxoutputtokens.{0,80}\(inclusive\) to )"
        r"([1-9]\d{0,8})\b( \(exclusive)?"
    ),
}


def amend(request: Request, error: ProviderError) -> Quirks | None:
    """Quirks under which the request would not draw this refusal. No amendment applies twice, so they end."""
    if not isinstance(error, BadRequestError | ContextLengthError):
        return None
    text = f"{error.code} {error.message}".lower()
    change: Any
    if isinstance(error, ContextLengthError):
        change = _for_room(request, text)
    elif _PREFILL.search(text) and request.messages and request.messages[-1].role == "assistant":
        change = request.quirks["prefill"] != "no" and {"prefill": "no"}
    elif _BLANK_STOP.search(text):
        change = request.quirks["blank_stops"] and "stop" in request.settings and {"blank_stops": False}
    elif request.quirks["replay"] and _BAD_REPLAY.search(text) and _has_replay(request):
        change = {"replay": False}
    elif _BAD_TOOL.search(text):
        change = None
    elif _BAD_SCHEMA.search(text):
        change = request.schema is not None and {"schema_refused": True}
    elif _REFUSED.search(text):
        steps = (_for_tools, _for_settings, _for_schema_mode, _for_own_fields, _for_level)
        change = next(filter(None, (step(request, text) for step in steps)), None)
    else:
        change = _for_token_limit(request, text)
    return {**request.quirks, **change} if change else None


def lasting(amended: Quirks, before: Quirks) -> Quirks:
    """What holds for later calls. A refused signature, schema or size says nothing of the next one."""
    return {
        **amended,
        "replay": before["replay"],
        "schema_refused": before["schema_refused"],
        "room_tokens": before["room_tokens"],
    }


def _for_tools(request: Request, text: str) -> Quirks | None:
    quirks = request.quirks
    # The refusal shows that it reasons, even if nobody asked it to.
    reasons = (
        "by_default" if request.effort is None and quirks["reasons"] == "if_asked" else quirks["reasons"]
    )
    blames_reasoning = request.effort != "off" and _REASONING.search(text)
    if re.search("tool_?choice", text) and request.tool_choice not in (None, "auto", "none"):
        if blames_reasoning and quirks["tool_choice"] == "yes":
            return {"tool_choice": "unforced_while_reasoning", "reasons": reasons}
        return {"tool_choice": "unforced"}
    if "function tools" in text and request.tools and blames_reasoning and quirks["tools"] == "yes":
        return {"tools": "unless_reasoning", "reasons": reasons}
    return None


def _for_settings(request: Request, text: str) -> Quirks | None:
    quirks, sent = request.quirks, request.settings
    if (
        "max_completion_tokens" in text
        and "max_tokens" in sent
        and quirks["fields"]["max_tokens"] == "max_tokens"
    ):
        return {"fields": {**quirks["fields"], "max_tokens": "max_completion_tokens"}}
    if "cannot both" in text and sent.keys() >= {"temperature", "top_p"}:
        return {"one_sampler": True}
    words = set(re.findall(r"[a-z]+", text.replace("_", "")))
    for name in sent:
        # A gateway may quote the field as another format spells it, such as `stopSequences`.
        spellings: tuple[str, ...] = (name, quirks["fields"][name].rpartition(".")[2], f"{name}sequences")
        if name in PENALTIES and not words & {"frequencypenalty", "presencepenalty"}:
            spellings += ("penalty",)  # Gemini does not say which.
        if name != "max_tokens" and words & {spelling.replace("_", "").lower() for spelling in spellings}:
            if name == "service_tier":  # It may have the other tiers.
                tiers = quirks["service_tiers"]
                return {"service_tiers": {tier: own for tier, own in tiers.items() if own != sent[name]}}
            if request.is_reasoning and _REASONING.search(text):
                return {"refuses_while_reasoning": (*quirks["refuses_while_reasoning"], name)}
            return {"refuses": (*quirks["refuses"], name)}
    return None


def _for_schema_mode(request: Request, text: str) -> Quirks | None:
    if request.output is not None and request.quirks["schema"] != "prompt" and _SCHEMA_MODE.search(text):
        if (request.tools or request.hosted_tools) and request.quirks["schema_with_tools"]:
            return {"schema_with_tools": False}
        return {"schema": "prompt"}
    return None


def _for_own_fields(request: Request, text: str) -> Quirks | None:
    """Fields that the client added by itself. OpenAI gives summaries only to verified organisations."""
    quirks = request.quirks
    added = [*quirks["body"], *(quirks["stream_body"] if request.stream else ())]
    if request.effort is not None:
        added += [
            name
            for name in _REASONING_EXTRAS
            if f'"{name}":' in codec.to_text(quirks["reasoning"][request.effort])
        ]
    text = text.replace("summaries", "summary").replace("include_usage", "stream_options")
    needed = ("stream", "model", "preset", "tools", "anthropic_version", *quirks["omits"])
    refused = [name for name in added if name not in needed and _is_named(name, text)]
    return {"omits": (*quirks["omits"], *refused)} if refused else None


def _is_named(field: str, text: str) -> bool:
    """A field whose name is an everyday word, such as `store`, counts only where it is marked as a name."""
    if "_" in field or field == "summary":
        return field in text
    return re.search(rf"""(['"`/.]|: ){field}\b|\b{field}['"`:]""", text) is not None


def _for_level(request: Request, text: str) -> Quirks | None:
    """Take away the levels that are refused. The next request then asks for the nearest one that is left."""
    if request.effort is None or not _REASONING.search(text):
        return None
    levels = request.quirks["reasoning"]
    words = set(re.findall(r"\w+", text))
    if named := _values(levels[request.effort]) & words:
        refused = [level for level, body in levels.items() if named & _values(body)]
    elif _ABOUT_VALUES.search(text):  # It lists the values that it takes.
        refused = [level for level, body in levels.items() if not _values(body) & words]
    elif request.effort == "off":
        refused = ["off"]
    else:  # It is the field that is refused, whatever its value.
        refused = list(ALL_LEVELS)
    return {"reasoning": {level: body for level, body in levels.items() if level not in refused}}


def _values(field: Any) -> set[str]:
    if isinstance(field, Mapping):
        return {value for inner in field.values() for value in _values(inner)}
    return {field.lower()} if isinstance(field, str) else set()


def _for_token_limit(request: Request, text: str) -> dict[str, int] | None:
    if (sent := request.settings.get("max_tokens")) is None:
        return None
    for name, pattern in _TOKEN_LIMITS.items():
        if found := pattern.search(text):
            limit = int(found[1]) - (found.lastindex == 2)
            is_new = (
                request.quirks["least_tokens"] == 1
                if name == "least_tokens"
                else limit < request.quirks["most_tokens"]
            )
            if is_new and limit != sent:
                return {name: limit}
    return None


def _for_room(request: Request, text: str) -> Quirks | None:
    """A limit that the client chose must not be what makes a prompt too long."""
    if not request.limit_is_ours or request.quirks["room_tokens"] != DEFAULTS["room_tokens"]:
        return None
    sent = request.settings["max_tokens"]
    for pattern in _OVERFLOWS:
        if found := pattern.search(text):
            counts = {name: int(count) for name, count in found.groupdict().items()}
            room = counts["limit"] - (counts.get("prompt") or counts.get("asked", 0) - sent)
            return {"room_tokens": room} if _LEAST_ROOM <= room < sent else None
    return None


def _has_replay(request: Request) -> bool:
    return any(getattr(part, "replay", None) for message in request.messages for part in message.parts)
