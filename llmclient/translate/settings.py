"""Fitting a call's settings, tools and typed output to what the provider takes."""

import functools
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from llmclient import codec
from llmclient.core.output import Output
from llmclient.core.settings import WIRE_SETTINGS
from llmclient.core.tools import Tool
from llmclient.errors import InvalidRequestError
from llmclient.translate.history import note_unless_cached, unsupported
from llmclient.translate.hosted import fit_hosted_tools
from llmclient.translate.quirks import ALL_LEVELS, LEVELS
from llmclient.translate.request import Request
from llmclient.translate.schemas import fit, fit_tool_schema
from llmclient.translate.system import add_to_preamble

_ASK_FOR_JSON = "Give your final answer as JSON alone, with no other text, in this JSON schema:\n"
_EFFORTS = ("off", *ALL_LEVELS)
# Sent under a budget when the caller sets no limit, since an open end cannot be reserved.
_BUDGET_TOKENS, _BUDGET_REASONING_TOKENS = 8192, 32_768
_MODES = ("auto", "none", "required")


def fit_first(request: Request, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fit what decides how the history is sent, and give the settings that are left for `fit_settings`."""
    request.output = settings.get("output")
    if "reasoning" in settings:
        _fit_effort(request, settings["reasoning"])
    if "tools" in settings:
        settings = fit_hosted_tools(request, settings)
        request.has_functions = bool(settings["tools"]) and settings.get("tool_choice") != "none"
    return settings


def fit_settings(request: Request, settings: Mapping[str, Any]) -> None:
    if cache := settings.get("cache"):
        request.cache = cache
        note_unless_cached(request)
    if "tools" in settings or "tool_choice" in settings:
        _fit_tools(request, settings)
    if "logprobs" in settings or "top_logprobs" in settings:
        settings = _with_logprobs_settled(settings)
    for name in WIRE_SETTINGS:
        if name in settings and settings[name] != ():
            _fit_setting(request, name, settings[name])
    if "max_tokens" not in settings:
        _choose_limit(request, settings.get("allowance"))
    if request.settings.get("max_tokens", 0) > request.quirks["stream_above"]:
        request.stream = True


def _with_logprobs_settled(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`top_logprobs` alone asks for them too, and `logprobs=False` turns both off."""
    settled = {**settings, "logprobs": settings.get("logprobs", True)}
    if not (settled["logprobs"] and settled.get("top_logprobs")):
        settled.pop("top_logprobs", None)
    if not settled["logprobs"]:
        del settled["logprobs"]
    return settled


def _choose_limit(request: Request, allowance: float | None) -> None:
    """`allowance` is the most that a tenant's budget covers, if there is a budget."""
    quirks, reasoning = request.quirks, request.is_reasoning
    limit = (reasoning and quirks["default_reasoning_tokens"]) or quirks["default_tokens"]
    if allowance is not None:
        limit = int(min(allowance, _BUDGET_REASONING_TOKENS if reasoning else _BUDGET_TOKENS))
    if limit:
        _fit_setting(request, "max_tokens", min(limit, quirks["most_tokens"], quirks["room_tokens"]))
    request.limit_is_ours = "max_tokens" in request.settings
    if request.limit_is_ours and (allowance is not None or quirks["room_tokens"] < limit):
        why = "to fit beside the prompt" if allowance is None else "to keep to the budget"
        request.note("max_tokens_set", f"max_tokens was set to {request.settings['max_tokens']}, {why}")


def _fit_effort(request: Request, effort: str) -> None:
    quirks = request.quirks
    taken = [
        level
        for level in reversed(_EFFORTS)
        if level in quirks["reasoning"] and level not in quirks["lacks_levels"]
    ]
    # Few models take the rare levels, and they can cost far more, so only "max" falls back on one.
    stand_ins = (*LEVELS, "xhigh") if effort == "max" else LEVELS
    if effort in taken and not (effort == "off" and quirks["reasons"] == "always"):
        request.effort = effort
    elif levels := [level for level in taken if level in stand_ins]:
        # Of two that are as near, the higher comes first.
        request.effort = min(levels, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))
        lack = "cannot stop reasoning" if effort == "off" else f"has no level {effort!r}"
        request.note("reasoning_changed", f"this model {lack}, so it was asked for {request.effort!r}")
    else:
        request.note("setting_dropped", f"reasoning={effort!r} was left out: this model does not take it")


def _fit_setting(request: Request, name: str, value: Any) -> None:
    quirks = request.quirks
    if name not in quirks["fields"] or name in quirks["refuses"]:
        why = "this model does not take it"
    elif name in quirks["refuses_while_reasoning"] and request.is_reasoning:
        why = "this model does not take it while reasoning"
    elif name == "top_logprobs" and "logprobs" not in request.settings:
        why = "this model gives no logprobs"
    elif name == "service_tier" and value not in quirks["service_tiers"]:
        why = f"this provider has no tier {value!r}"
    elif name == "top_p" and quirks["one_sampler"] and "temperature" in request.settings:
        why = "this model does not take it beside temperature"
    elif name == "stop" and len(value) > quirks["max_stops"]:
        why = f"this provider takes at most {quirks['max_stops']}"
    elif name == "stop" and not quirks["blank_stops"] and any(map(str.isspace, value)):
        why = "this provider takes none that is all whitespace"
        if taken := tuple(stop for stop in value if not stop.isspace()):
            request.settings[name] = taken
    else:
        if name == "temperature" and value > quirks["max_temperature"]:
            value = quirks["max_temperature"]
            request.note("setting_clamped", f"temperature was lowered to {value}, this model's highest")
        elif name == "max_tokens" and not quirks["least_tokens"] <= value <= quirks["most_tokens"]:
            value = min(max(value, quirks["least_tokens"]), quirks["most_tokens"])
            request.note("setting_clamped", f"max_tokens was changed to {value}, the nearest that it takes")
        elif name == "service_tier":
            value = quirks["service_tiers"][value]
        request.settings[name] = value
        return
    if name == "stop":
        request.local_stops = value
        request.note("stop_applied_locally", f"stop was left out ({why}) and applied to the answer here")
    else:
        request.note("setting_dropped", f"{name} was left out: {why}")


def _fit_tools(request: Request, settings: Mapping[str, Any]) -> None:
    quirks = request.quirks
    tools: tuple[Tool, ...] = settings.get("tools", ())
    choice: str | None = settings.get("tool_choice")
    if choice not in (None, "auto", "none") and not any(choice in (t.name, "required") for t in tools):
        raise InvalidRequestError(f"tool_choice is {choice!r}, but `tools` has no such tool")
    if not tools:
        return
    if quirks["tools"] == "no":
        raise unsupported("tools")
    if quirks["tools"] == "unless_reasoning" and request.is_reasoning:
        if quirks["reasons"] == "always" or request.effort is not None or "off" not in quirks["reasoning"]:
            raise unsupported("tools while reasoning in this format; use OpenAIResponses")
        request.note("reasoning_changed", "reasoning was turned off: this model takes no tools with it")
        request.effort = "off"
    if choice is not None:
        tools, choice = _fit_choice(request, tools, choice)
    if quirks["plain_tool_schemas"]:
        tools = tuple([fit_tool_schema(request, tool) for tool in tools])
    if any([tool.cache for tool in tools]):
        note_unless_cached(request)
    if not quirks["strict_tools"] and any([tool.strict for tool in tools]):
        request.note("setting_dropped", "`strict` was left off the tools: only the OpenAI formats take it")
        tools = tuple(replace(tool, strict=False) for tool in tools)
    request.tools, request.tool_choice = tools, choice
    if tools and settings.get("parallel_tool_calls") is False:
        _fit_setting(request, "parallel_tool_calls", False)


def _fit_choice(
    request: Request, tools: tuple[Tool, ...], choice: str
) -> tuple[tuple[Tool, ...], str | None]:
    rule = request.quirks["tool_choice"]
    if choice in ("auto", "none"):
        if rule != "no":
            return tools, choice
        if choice == "none":
            request.note("tools_dropped", "the tools were left out: this provider has no tool_choice='none'")
        return (tools if choice == "auto" else ()), None
    if rule == "yes" or (rule == "unforced_while_reasoning" and not request.is_reasoning):
        return tools, choice
    if choice in _MODES:
        request.note("setting_dropped", "tool_choice was left out: this model cannot be made to call a tool")
        return tools, None
    request.note(
        "setting_dropped", f"tool_choice was left out: this model can only be offered {choice!r} alone"
    )
    return tuple(tool for tool in tools if tool.name == choice), None


def fit_output(request: Request, output: Output) -> None:
    quirks = request.quirks
    mode = quirks["schema"]
    why = "this provider may not show the model a schema" if mode == "both" else "there is no schema mode"
    forced = request.tool_choice not in (None, "auto", "none")
    if (request.tools or request.hosted_tools) and not (
        quirks["schema_with_tools"] and (quirks["schema_with_forced_call"] or not forced)
    ):
        mode, why = "prompt", "there is no schema mode beside these tools"
    elif quirks["schema_refused"]:
        mode, why = "prompt", "this provider refused it"
    shown_in = None  # The dialect in which the model is shown the schema, if not as it was written.
    if mode in ("native", "both"):
        fitted = fit(output, quirks["dialect"])
        # Only OpenAI's format takes a schema without promising to follow it.
        if fitted.misfit and quirks["dialect"] != "openai":
            mode, why = "prompt", f"this provider cannot enforce it: {fitted.misfit}"
        else:
            shown_in, request.schema = quirks["dialect"], fitted.schema
            request.strict, request.wrapped = fitted.misfit is None, fitted.wrapped
            if fitted.misfit:
                request.note("schema_not_strict", f"the schema is only checked here: {fitted.misfit}")
            if fitted.left_off:
                request.note("schema_rewritten", f"only checked here: {', '.join(fitted.left_off)}")
            if fitted.made_required:
                request.note("schema_rewritten", "optional properties were made required")
    elif mode == "json_object" and fit(output, "openai").wrapped:
        shown_in, request.wrapped = "openai", True
    if request.wrapped:
        request.note("schema_wrapped", "the output was asked for inside an object, under 'value'")
    if mode != "native":
        request.note("schema_in_prompt", f"the output's schema was put in the prompt: {why}")
        add_to_preamble(request, _asking_for(output, shown_in))


@functools.lru_cache(maxsize=512)
def _asking_for(output: Output, dialect: str | None) -> str:
    return _ASK_FOR_JSON + codec.to_text(output.schema if dialect is None else fit(output, dialect).schema)
