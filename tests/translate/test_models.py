"""Reasoning levels, and the settings that each listed model refuses."""

import pytest

from llmclient import ChatMessage, ConfigurationError, ToolCall, ToolResult, UnsupportedError, provider
from tests.support.calls import codes
from tests.support.checkers import problems
from tests.support.scripted import preview, tide, user


def each(vendor, models, *more):
    return [pytest.param(f"{vendor}:{model}", *more, id=f"{vendor}:{model}") for model in models.split()]


def adaptive(effort):
    return {"thinking": {"type": "adaptive", "display": "summarized"}, "output_config": {"effort": effort}}


def effort(level):
    return {"reasoning": {"effort": level, "summary": "auto"}, "include": ["reasoning.encrypted_content"]}


def thinking(**config):
    return {"generationConfig": {"thinkingConfig": config}}


def level(name):
    return thinking(thinkingLevel=name, includeThoughts=True)


DISABLED = {"thinking": {"type": "disabled"}}
ROOM, NO_ROOM = {"max_tokens": 64000, "stream": True}, {"max_tokens": 16384}
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 16384}} | ROOM
LEVELS = [
    *each("anthropic", "claude-haiku-4-5 claude-opus-4-5 claude-sonnet-4-5-20250929", {}, BUDGET),
    *each(
        "anthropic",
        "claude-sonnet-4-6 claude-opus-4-6 claude-opus-4-7 claude-opus-4-8",
        {},
        adaptive("high") | ROOM,
    ),
    *each(
        "anthropic", "claude-opus-5 claude-sonnet-5 claude-haiku-5-5", DISABLED | NO_ROOM, adaptive("high")
    ),
    *each(
        "anthropic", "claude-sonnet-5-5", {"thinking": {"type": "between_tools"}} | NO_ROOM, adaptive("high")
    ),
    *each(
        "anthropic",
        "claude-opus-5-5 claude-opus-5-6 claude-sonnet-5-6 claude-fable-5 claude-fable-5-2 claude-mythos-5-2"
        " global.anthropic.claude-sonnet-5-6",
        adaptive("low"),
        adaptive("high"),
    ),
    *each(
        "openai",
        "gpt-6.3-astra gpt-6.2-sol gpt-6.1-sol gpt-6-astra gpt-5-mini o3",
        effort("low"),
        effort("high"),
    ),
    *each(
        "openai", "gpt-6.1-terra gpt-6-luna gpt-5.6-sol", {"reasoning": {"effort": "none"}}, effort("high")
    ),
    *each("openai", "gpt-4o gpt-4.1-mini", {}, {}),
    *each("openai-chat", "gpt-5.6-sol", {"reasoning_effort": "none"}, {"reasoning_effort": "high"}),
    *each(
        "gemini",
        "gemini-4-neon gemini-4-hydrogen gemini-4-carbon gemini-helium gemini-3.8-flash gemini-3.1-pro",
        level("LOW"),
        level("HIGH"),
    ),
    *each("gemini", "gemini-3.5-flash-lite", thinking(thinkingLevel="MINIMAL"), level("HIGH")),
    *each(
        "gemini",
        "gemini-2.5-flash",
        thinking(thinkingBudget=0),
        thinking(thinkingBudget=16384, includeThoughts=True),
    ),
    *each("ollama", "qwen3:8b qwen3.8 qwen3:4b-instruct", {"think": False}, {"think": True}),
    *each("ollama", "qwen3:4b deepseek-r1:8b", {"think": True}, {"think": True}),
    *each("ollama", "gpt-oss:20b", {"think": "low"}, {"think": "high"}),
    *each(
        "deepseek",
        "deepseek-flash deepseek-v4-pro",
        DISABLED,
        {"thinking": {"type": "enabled"}, "reasoning_effort": "high"},
    ),
    *each("xai", "grok-4.7", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
    *each("xai", "grok-4.3", {"reasoning_effort": "none"}, {"reasoning_effort": "high"}),
    *each("groq", "openai/gpt-oss-120b", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
    *each(
        "openrouter",
        "anthropic/claude-haiku-4.5",
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"effort": "high"}},
    ),
]


def added(spec, **options):
    """What some options add to a request, and the notes."""
    plain, sent = preview(provider(spec)), preview(provider(spec), **options)
    return {key: value for key, value in sent.body.items() if plain.body.get(key) != value}, codes(sent)


@pytest.mark.parametrize(("spec", "off", "high"), LEVELS)
def test_reasoning_levels(spec, off, high):
    cannot_stop = bool(off) and off == added(spec, reasoning="low")[0] and off.keys() == high.keys()
    assert added(spec, reasoning="off") == (off, ["reasoning_changed"] if cannot_stop else [])
    assert added(spec, reasoning="high") == (high, [] if high else ["setting_dropped"])


@pytest.mark.parametrize(
    ("max_tokens", "budget"), [(20_000, 16384), (4000, 2000), (1025, 1024), (1024, None)]
)
def test_a_thinking_budget_fits_under_the_limit(max_tokens, budget):
    sent = preview(provider("anthropic:claude-haiku-4-5"), reasoning="high", max_tokens=max_tokens)
    assert (sent.body["max_tokens"], sent.body.get("thinking", {}).get("budget_tokens")) == (
        max_tokens,
        budget,
    )
    assert bool(sent.notes) == (budget != 16384)


def test_a_thinking_budget_cannot_start_inside_a_tool_loop():
    history = [
        user("Hi"),
        ChatMessage("assistant", ToolCall("a", "tide", {})),
        ChatMessage("tool", ToolResult("a", 1)),
    ]
    sent = preview(provider("anthropic:claude-haiku-4-5"), history, reasoning="low")
    assert (problems("anthropic", sent.body), codes(sent)) == ([], ["setting_dropped"])


BOTH = ["temperature", "top_p"]


@pytest.mark.parametrize(
    ("spec", "reasoning", "kept"),
    [
        *each("anthropic", "claude-haiku-4-5 claude-sonnet-4-6", None, ["temperature"]),
        *each("anthropic", "claude-opus-4-5 claude-opus-4-6", "low", []),
        *each(
            "anthropic",
            "claude-opus-4-7 claude-opus-5-6 claude-sonnet-5-6 claude-haiku-5-5 claude-fable-5-2",
            "off",
            [],
        ),
        *each("openrouter", "anthropic/claude-opus-4.7 anthropic/claude-sonnet-5.6", None, []),
        *each(
            "openai", "gpt-6.3-astra gpt-6.2-sol gpt-6.1-terra gpt-6-luna gpt-5.6-sol gpt-5 o4-mini", None, []
        ),
        *each("openai", "gpt-5.5 gpt-6.1-terra gpt-6-luna", "off", BOTH),
        *each("openai", "gpt-4o gpt-4.1 gpt-5.2 unknown", None, BOTH),
        *each("mistral", "mistral-large-latest", None, BOTH),
        *each("together", "zai-org/GLM-5.3", None, BOTH),
    ],
)
def test_sampling_is_left_out_with_a_note(spec, reasoning, kept):
    sent = preview(provider(spec), temperature=0.2, top_p=0.9, reasoning=reasoning)
    assert [name for name in BOTH if name in sent.body] == kept
    assert codes(sent).count("setting_dropped") == 2 - len(kept)


@pytest.mark.parametrize(
    ("spec", "reasoning", "forced"),
    [
        *each(
            "anthropic",
            "claude-opus-5-5 claude-opus-5-6 claude-sonnet-5-5 claude-sonnet-5-6"
            " claude-fable-5-1 claude-mythos-5-2",
            None,
            False,
        ),
        *each("anthropic", "claude-haiku-5-5 claude-sonnet-5 claude-sonnet-4-6 claude-haiku-4-5", None, True),
        *each("anthropic", "claude-sonnet-4-5", "low", False),
        *each("deepseek", "deepseek-v4-pro", None, False),
        *each("deepseek", "deepseek-flash", "off", True),
    ],
)
def test_a_forced_choice_is_left_out_with_a_note(spec, reasoning, forced):
    sent = preview(provider(spec), tools=[tide], tool_choice="required", reasoning=reasoning)
    assert ("tool_choice" in sent.body, codes(sent)) == (forced, [] if forced else ["setting_dropped"])


@pytest.mark.parametrize("spec", ["openai-chat:gpt-6.3-astra", "openai-chat:gpt-6-luna", "openai:gpt-4o"])
def test_a_refused_stop_is_applied_locally(spec):
    assert added(spec, stop="END") == ({}, ["stop_applied_locally"])
    assert added(spec, stop=[]) == ({}, [])


def test_openais_chat_takes_no_tools_while_reasoning():
    sent = preview(provider("openai-chat:gpt-5.6-sol"), tools=[tide])
    assert (sent.body["reasoning_effort"], codes(sent)) == ("none", ["reasoning_changed"])
    error = preview(provider("openai-chat:gpt-6.2-sol"), tools=[tide]).error
    assert isinstance(error, UnsupportedError)
    assert "OpenAIResponses" in str(error)


def test_quirks_override_the_tables_both_ways():
    allowed = provider("anthropic:claude-sonnet-5-6", quirks={"refuses": [], "refuses_while_reasoning": []})
    assert preview(allowed, temperature=0.2).body["temperature"] == 0.2
    hidden = provider("openai:my-deployment", quirks={"refuses": ["temperature"]})
    assert "temperature" not in preview(hidden, temperature=0.2).body


@pytest.mark.parametrize(
    ("quirks", "why"), [({"refuse": []}, "'refuses'"), ({"tools": "maybe"}, "tools is wrong")]
)
def test_a_bad_quirk_is_named(quirks, why):
    with pytest.raises(ConfigurationError, match=why):
        provider("openai:any", quirks=quirks)
