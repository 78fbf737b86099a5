"""What model families refuse. Unknown ids match nothing, and an adapter's `quirks=` overrides every rule."""

import functools
import re
from typing import Any, NamedTuple, Unpack

from llmclient.translate import hosted
from llmclient.translate.quirks import (
    ALL_LEVELS,
    ALL_MEDIA,
    CITED_BY_CLAUDE,
    LEVELS,
    LOGPROBS,
    PENALTIES,
    RARE_LEVELS,
    WEB_IMAGES,
    Quirks,
    layered,
)


class Rule(NamedTuple):
    pattern: str  # Searched for in the lower-cased model id.
    quirks: Quirks
    formats: tuple[str, ...] = ()  # Empty for all.
    vendors: tuple[str, ...] = ()


_SAMPLING = ("temperature", "top_p", "top_k")
_CLAUDE = ("anthropic", "bedrock")
_OPENAI = ("openai-chat", "openai-responses")
_END = r"(?![-.]\d\b)\b"  # No minor version follows.
_EFFORTS = {"off": "none", **{level: level for level in LEVELS}}
_BUDGETS = {"low": 1024, "medium": 4096, "high": 16384}

# Without `display`, newer models send empty thinking, and a stream has nothing to show meanwhile.
ADAPTIVE: dict[str, Any] = {
    level: {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": level}}
    for level in (*LEVELS, "xhigh", "max")
}
_BUDGETED: dict[str, Any] = {
    level: {"thinking": {"type": "enabled", "budget_tokens": tokens}} for level, tokens in _BUDGETS.items()
}


def gemini_thinking(**config: Any) -> dict[str, Any]:
    return {"generationConfig": {"thinkingConfig": config}}


_GEMINI_BUDGETS = {
    level: gemini_thinking(thinkingBudget=tokens, includeThoughts=True) for level, tokens in _BUDGETS.items()
}

CONVERSE_FIELDS = {
    "max_tokens": "inferenceConfig.maxTokens",
    "temperature": "inferenceConfig.temperature",
    "top_p": "inferenceConfig.topP",
    "stop": "inferenceConfig.stopSequences",
    "service_tier": "serviceTier.type",
}
_DOCUMENTS = r"application/(pdf|msword|vnd\..+)|text/.+"


def _converse(pattern: str, **quirks: Unpack[Quirks]) -> Rule:
    return Rule(pattern, quirks, ("bedrock",))


def _efforts(names: str) -> dict[str, Any]:
    """The `reasoning` quirk of a Chat model that takes only these levels."""
    return {name: {"reasoning_effort": _EFFORTS[name]} for name in names.split()}


def _at(vendors: str, pattern: str, **quirks: Unpack[Quirks]) -> Rule:
    return Rule(pattern, quirks, (), tuple(vendors.split()))


# What one vendor does with a model, where others that serve it differ.
_VENDOR_RULES = (
    _at("groq cerebras", r"qwen-?3|qwq|deepseek-r1|minimax|muse-spark", body={"reasoning_format": "parsed"}),
    _at(
        "groq",
        r"qwen3(?!\.[89])",
        reasoning={**_efforts("off"), **{level: {"reasoning_effort": "default"} for level in LEVELS}},
    ),
    _at("groq", r"minimax|muse-spark", reasoning={}),
    _at("deepseek", r"flash|vision", media=WEB_IMAGES, media_urls=WEB_IMAGES),
    _at("mistral", r"mistral-(small|medium)|magistral", reasoning=_efforts("off high")),
    _at("mistral", r"zai-glm", reasoning=_efforts("low high")),
    _at("xai", r"grok-(?!4\.20.*non-reasoning)", refuses=("stop", *PENALTIES)),
    _at("xai", r"grok-3-mini", reasoning=_efforts("off low high")),
    _at("xai", r"grok-(4\.20|build|code-fast)", reasoning={}),
    # The Sonar models' old names. A model on its own does not search.
    _at(
        "perplexity",
        r"^sonar$",
        body={"store": False, "model": "perplexity/sonar", "tools": [{"type": "web_search"}]},
    ),
    _at("perplexity", r"^sonar-(reasoning-)?pro$", body={"store": False, "preset": "low"}),
    _at("perplexity", r"^sonar-deep-research$", body={"store": False, "preset": "medium"}),
    _at("perplexity", r"^anthropic/", default_tokens=16_384, default_reasoning_tokens=32_000),
    Rule(r"\bgpt-\d", {"lacks_levels": ("max",)}, ("openai-chat",), ("openai", "azure")),
    _at("perplexity", r"", schema="prompt"),
    _at("ollama", r"(^|/)qwen3:(4b|30b|235b)(?!.*instruct)|thinking|deepseek-r1|qwq", reasons="always"),
)


# Bedrock's ids are MAKER.MODEL. What Converse passes on to each maker's models differs.
_CONVERSE_RULES = (
    _converse(r"\b(amazon|meta|cohere|ai21|writer)\.|pixtral", user_first="always"),
    _converse(r"\b(meta|mistral|cohere|ai21|writer|deepseek|qwen|google)\.|gpt-oss", tool_choice="unforced"),
    _converse(r"\b(meta|mistral|writer)\.", beside_results=""),
    _converse(r"\bmeta\.", result_media=f"{WEB_IMAGES}|{_DOCUMENTS}"),
    _converse(r"\bmistral\.", result_media=_DOCUMENTS),
    _converse(r"mistral-large-3|ministral-3", beside_results="text|image"),
    _converse(r"mistral-large-3|ministral-3|qwen3|minimax-m2|\b(zai|moonshot(ai)?)\.", schema="native"),
    _converse(
        r"\b(qwen|google|zai|moonshot(ai)?|minimax|xai|openai)\.|deepseek\.v3|mistral-large-3|ministral-3",
        refuses=("stop",),
    ),
    _converse(
        r"\bxai\.|openai\.gpt-\d",
        refuses=(*_SAMPLING, "stop"),
        reasoning={name: {"reasoning": {"effort": effort}} for name, effort in _EFFORTS.items()},
    ),
    _converse(
        r"openai\.gpt-\d",
        media=WEB_IMAGES,
        reasoning={
            "off": {"reasoning": {"effort": "none"}},
            **{e: {"reasoning": {"effort": e}} for e in ALL_LEVELS},
        },
    ),
    _converse(
        r"claude-",
        fields={**CONVERSE_FIELDS, "top_k": "additionalModelRequestFields.top_k"},
        service_tiers={"default": "default"},
        inline_bytes={"image/.+": 3_932_160, ALL_MEDIA: 15_000_000},
    ),
    _converse(
        r"amazon\.nova",
        fields={**CONVERSE_FIELDS, "top_k": "additionalModelRequestFields.inferenceConfig.topK"},
    ),
    _converse(
        r"gpt-oss", reasoning={level: {"reasoning_effort": level} for level in LEVELS}, tool_refs=False
    ),
    _converse(r"qwen3(?!-coder)", reasoning={name: {"reasoning_config": e} for name, e in _EFFORTS.items()}),
    _converse(r"amazon\.ergo", cache_points=("system",), schema="native"),
    _converse(
        r"amazon\.nova", cache_points=("system", "text", "image"), error_flag=True, result_media=WEB_IMAGES
    ),
    _converse(r"amazon\.nova", think_tag="thinking"),
    _converse(
        r"amazon\.nova-2",
        reasoning={
            "off": {},
            **{e: {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": e}} for e in LEVELS},
        },
    ),
    _converse(
        r"claude-",
        reasoning={"off": {"thinking": {"type": "disabled"}}, **ADAPTIVE},
        cache_points=("tools", "system", "text", "image", "pdf", "toolUse", "toolResult"),
        beside_results="text|image",
        no_calls_body={"tool_choice": {"type": "none"}},
        error_flag=True,
        media=f"{WEB_IMAGES}|{_DOCUMENTS}",
        media_urls="",
        result_media=f"{WEB_IMAGES}|{_DOCUMENTS}",
    ),
    _converse(r"claude-([a-z]+-(4[-.][5-9]|[5-9])\b|fable|mythos)", cache_ttl=True),
    _converse(r"claude-3-(haiku|sonnet|opus|5-sonnet)", cache_points=()),
)


def _runs(wire_format: str, pattern: str, tools: dict[str, Any], vendors: str = "") -> Rule:
    return Rule(pattern, {"hosted_tools": tools}, (wire_format,), tuple(vendors.split()))


# By the model, since a server that only copies a format may ignore these tools and answer from memory.
_HOSTED_TOOL_RULES = (
    _runs("anthropic", r"claude-", hosted.CLAUDE_TOOLS),
    _runs(
        "anthropic",
        r"claude-((opus|sonnet)-4[-.][6-9]\b|[a-z]+-[5-9]\b|fable|mythos)",
        hosted.NEWER_CLAUDE_TOOLS,
    ),
    _runs("anthropic", r"claude-3-(haiku|sonnet|opus)", {}),
    _runs("anthropic", r"", hosted.claude_tools(web_search="20250305"), "vertex"),
    _runs("openai-responses", r"", hosted.OPENAI_TOOLS, "azure"),  # A deployment may have any name.
    _runs("openai-responses", r"\bgpt-4(o|\.1)", hosted.OPENAI_TOOLS),
    _runs("openai-responses", r"\bgpt-[5-9]|(^|[/.])o[34]\b", hosted.OPENAI_TOOLS | hosted.OPENS_PAGES),
    _runs("openai-responses", r"\bgpt-(3|4(?![o.])|4\.1-nano)|(^|[/.])o(1\b|3-mini)", {}),
    _runs("openai-responses", r"^grok-[4-9]", hosted.XAI_TOOLS),
    _runs("openai-responses", r"^deepseek-v[4-9]", hosted.BARE_SEARCH),
    _runs("openai-responses", r"", hosted.PERPLEXITY_TOOLS, "perplexity"),
    _runs("openai-chat", r"^gpt-.*-search-", hosted.OPENAI_SEARCH_MODEL),
    _runs("openai-chat", r"^sonar", hosted.SONAR_SEARCH),
    _runs("openai-chat", r"gpt-oss", hosted.GROQ_TOOLS, "groq"),
    Rule(r"compound", {"hosted_tools": hosted.GROQ_COMPOUND, "mixes_tools": False}, (), ("groq",)),
    Rule(r"^gpt-.*-search-|^sonar", {"mixes_tools": False}, ("openai-chat",)),
    _runs("gemini", r"gemini-", hosted.gemini_tools(hosted.SHOWS_TOOL_CALLS)),
    _runs("gemini", r"gemini-[12]\.", hosted.gemini_tools({})),
    _runs(
        "gemini", r"gemini-", hosted.gemini_tools({}, blocked_domains="googleSearch.excludeDomains"), "vertex"
    ),
    Rule(r"gemini-[12]\.", {"mixes_tools": False, "searches_billed_once": True}, ("gemini",)),
    _runs("bedrock", r"amazon\.nova-premier", hosted.NOVA_SEARCH),
    _runs("bedrock", r"amazon\.nova-2", hosted.NOVA_SEARCH | hosted.NOVA_CODE),
    Rule(r"claude-(?!3-(haiku|sonnet|opus))", {"cited_documents": CITED_BY_CLAUDE}, _CLAUDE),
    Rule(r"claude-3-(haiku|sonnet|opus)", {"cited_documents": ""}, _CLAUDE),
)

# Later rules win.
RULES = (
    *_CONVERSE_RULES,
    Rule(r"claude-", {"max_temperature": 1, "one_sampler": True, "refuses_while_reasoning": _SAMPLING}),
    Rule(r"claude-", {"blank_stops": False, "plain_argument_names": True}),
    Rule(
        r"claude-|gemini-|\bgpt-\d|(^|[/.])o[134]\b", {"think_tag": ""}
    ),  # Tags in their text were asked for.
    Rule(
        r"deepseek.?r1|\bqwq|thinking|minimax-m2|(^|/)qwen3:(4b|30b|235b)(?!.*instruct)",
        {"starts_thinking": True},
    ),
    Rule(r"", {"starts_thinking": False}, ("ollama",)),  # Its own format has a field for the reasoning.
    Rule(r"minimax-m3", {"think_tag": "mm:think"}),
    Rule(r"claude-|gemini-(3\.5-flash-lite|3\.[6-9]|[4-9]|.*latest)", {"prefill": "no"}),
    Rule(rf"claude-(3|[a-z]+-4([-.][0-5])?{_END})", {"prefill": "trimmed"}),
    # Thinking counts in `max_tokens`, and Bedrock's own default is 4,096.
    Rule(
        r"claude-",
        {"schema": "native", "default_tokens": 16_384, "default_reasoning_tokens": 64_000},
        _CLAUDE,
    ),
    Rule(r"claude-3-(haiku|sonnet|opus)", {"most_tokens": 4096}, _CLAUDE),
    Rule(r"claude-3[-.]5", {"most_tokens": 8192}, _CLAUDE),
    Rule(rf"claude-opus-4([-.][01])?{_END}", {"most_tokens": 32_000, "stream_above": 8192}, ("anthropic",)),
    _converse(rf"claude-opus-4([-.][01])?{_END}", most_tokens=32_000),
    _converse(r"claude-fable-5", schema="prompt"),
    Rule(r"claude-(opus-4[-.][7-9]\b|[a-z]+-[5-9]\b|fable|mythos)", {"refuses": _SAMPLING}),
    Rule(r"claude-[a-z]+-4\b", {"reasoning": {"off": {}, **ADAPTIVE}}, _CLAUDE),
    Rule(
        rf"claude-(3|[a-z]+-4([-.][0-5])?{_END})",
        {"reasoning": {"off": {}, **_BUDGETED}, "tool_choice": "unforced_while_reasoning"},
        _CLAUDE,
    ),
    Rule(rf"claude-(3|[a-z]+-4([-.][01])?{_END})", {"schema": "prompt"}, _CLAUDE),
    Rule(r"claude-3-(haiku|sonnet|opus|5)", {"reasoning": {"off": {}}}, _CLAUDE),
    Rule(r"claude-[a-z]+-[5-9]\b", {"reasons": "by_default"}),
    Rule(
        r"claude-sonnet-5[-.]5\b",
        {"reasoning": {"off": {"thinking": {"type": "between_tools"}}, **ADAPTIVE}},
        _CLAUDE,
    ),
    Rule(r"claude-(opus-5[-.][5-9]\b|sonnet-5[-.][6-9]\b|fable|mythos)", {"reasons": "always"}),
    Rule(r"claude-((opus|sonnet)-5[-.][5-9]|(fable|mythos)-5[-.][1-9])\b", {"tool_choice": "unforced"}),
    Rule(r"\bgpt-[4-9]|(^|[/.])o[134]\b", {"schema": "native"}, _OPENAI),
    Rule(r"\bgpt-[34]", {"reasoning": {"off": {}}}, _OPENAI),
    Rule(r"\bgpt-[5-9]|(^|[/.])o[134]\b", {"refuses_while_reasoning": (*_SAMPLING, *PENALTIES, *LOGPROBS)}),
    Rule(r"\bgpt-\d|(^|[/.])o[134]\b", {"refuses": ("top_k",), "openai_items": True}),
    Rule(r"claude-", {"refuses": (*PENALTIES, *LOGPROBS), "lacks_levels": ("minimal",)}),
    Rule(r"claude-[a-z]+-4[-.][0-6]\b", {"lacks_levels": ("xhigh",)}),
    Rule(r"gpt-oss|(^|[/.])o[134]\b", {"lacks_levels": RARE_LEVELS}),
    Rule(r"\bgpt-(5\.\d|[6-9]|5-(codex|pro))", {"lacks_levels": ("minimal",)}),
    Rule(r"\bgpt-5(\.1(?!\d|-codex-max)|(?![.\d]))", {"lacks_levels": ("xhigh",)}),
    Rule(r"\bgpt-5(\.[1-5])?(?![.\d])", {"lacks_levels": ("max",)}),
    Rule(r"gemini-([3-9]|helium|.*latest)", {"refuses": PENALTIES}),
    Rule(r"gemini-(3(\.1)?-pro|3\.[7-9]|[4-9]|helium)", {"lacks_levels": ("minimal",)}),
    Rule(r"gemini-(?!4-hydrogen|4-neon|helium)", {"lacks_levels": ("xhigh",)}),
    Rule(r"gemini-", {"lacks_levels": ("max",)}),
    Rule(r"\bgpt-(5\.[5-9]|[6-9])", {"reasons": "by_default"}),
    Rule(r"\bgpt-(5(?![.\d])|6-astra|6\.1-sol|6\.[2-9])|(^|[/.])o[134]\b", {"reasons": "always"}),
    Rule(r"\bgpt-(6\.3-astra|6-luna)", {"refuses": ("stop",)}),
    Rule(r"gemini-(3(\.1)?-pro|3\.[7-9]|[4-9]|helium|2\.5-pro)", {"reasons": "always"}),
    Rule(
        r"gemini-[12]\.",
        {"schema_with_tools": False, "result_media": "", "reasoning": {"off": {}}},
        ("gemini",),
    ),
    Rule(
        r"gemini-2\.5",
        {"reasoning": {"off": gemini_thinking(thinkingBudget=0), **_GEMINI_BUDGETS}},
        ("gemini",),
    ),
    Rule(r"gpt-oss|grok-(4\.[5-9]|[5-9])", {"reasons": "always"}),
    Rule(r"gpt-oss", {"reasoning": {level: {"think": level} for level in LEVELS}}, ("ollama",)),
    *_VENDOR_RULES,
    *_HOSTED_TOOL_RULES,
)

# OpenAI's own Chat endpoint only: gateways that serve these models take tools with reasoning on.
OPENAI_CHAT_RULES = (Rule(r"^gpt-(5\.[46]|[6-9])", {"tools": "unless_reasoning"}, ("openai-chat",)),)


@functools.lru_cache(maxsize=512)
def model_quirks(wire_format: str, model: str, vendor: str, at_home: bool) -> Quirks:
    found: list[Quirks] = []
    for rule in RULES + OPENAI_CHAT_RULES if at_home and vendor == "openai" else RULES:
        applies = wire_format in (rule.formats or [wire_format]) and vendor in (rule.vendors or [vendor])
        if applies and re.search(rule.pattern, model.lower()):
            found.append(rule.quirks)
    return layered(*found)
