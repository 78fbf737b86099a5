"""All that the caller sets reaches the wire, or a note says that it did not."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmclient import (
    Anthropic,
    ChatMessage,
    InvalidRequestError,
    LlmClient,
    Media,
    OpenAIChat,
    Text,
    dump_messages,
    load_messages,
    provider,
)
from llmclient.calls.options import OPTIONS
from llmclient.providers.vendors import VENDORS
from tests.support.calls import codes
from tests.support.scripted import PNG, preview, tide, turns, user, wind

CLAUDE_ON_AWS = provider("bedrock:anthropic.claude-sonnet-4-6", region="us-east-1", api_key="k")
MODELS = "m claude-haiku-4-5 claude-opus-5-6 gpt-4.1 gpt-6.2-sol gemini-3.8-flash grok-4.7 amazon.nova-2-lite"
VALUES = {
    "system": ["Be brief."],
    "max_tokens": [77],
    "temperature": [0.25, 1.75],
    "top_p": [0.5],
    "stop": ["END", "\n", list("abcdef")],
    "top_k": [5],
    "frequency_penalty": [0.5],
    "presence_penalty": [-0.5],
    "logprobs": [True],
    "top_logprobs": [3],
    "service_tier": ["flex", "priority", "scale"],
    "seed": [7],
    "tool_choice": ["required", "none", "wind"],
    "parallel_tool_calls": [False],
    "reasoning": ["minimal", "low", "medium", "high", "xhigh", "max"],
    "cache": [True, "1h"],
    "output": [int],
    "session": ["s1"],
    "gateway_skill": ["refunds"],
}
# These steer the client itself, or are given below.
OTHERS = "tools extra_body headers timeout providers total_timeout on_interrupt accept hedge_after"
OTHERS += " output_retries tenant model metadata keep_frames response_cache upload max_pauses verbatim"


def test_the_property_below_knows_every_option():
    assert {*VALUES, *OTHERS.split()} == set(OPTIONS)


@pytest.mark.parametrize("vendor", [*VENDORS, "bedrock"])
@settings(max_examples=15)
@given(
    model=st.sampled_from(MODELS.split()),
    options=st.fixed_dictionaries({}, optional={name: st.sampled_from(it) for name, it in VALUES.items()}),
)
def test_every_option_reaches_the_wire_or_a_note(vendor, model, options):
    client = LlmClient(
        provider(f"{vendor}:{model}", **({"region": "us-east-1"} if vendor == "bedrock" else {}))
    )
    keyed = {client.preview("Hi")[0].provider: {"x-mine": "1"}}
    options = {**options, "tools": [tide, wind], "extra_body": keyed, "headers": keyed}
    [sent] = client.preview("Hi", **options)
    for name in () if sent.error else options:
        if name == "tools" and "tool_choice" in options:
            continue
        [without] = client.preview("Hi", **{**options, name: None})
        is_moot = name == "parallel_tool_calls" and options.get("tool_choice") == "none"
        is_moot |= name == "logprobs" and "top_logprobs" in options
        assert sent != without or is_moot, name


def test_extra_body_adds_to_lists_at_every_layer(wire):
    adapter = wire.adapter("m", name="p", extra_body={"tools": [{"name": "a", "n": 1}, {"name": "b"}]})
    sent = preview(adapter, tools=[tide], extra_body={"p": {"tools": [{"name": "a", "n": 2}]}})
    assert "tide" in str(sent.body["tools"][0])
    assert (sent.body["tools"][1:], sent.notes) == ([{"name": "b"}, {"name": "a", "n": 2}], ())


def test_extra_body_says_when_it_replaces_what_the_call_set():
    extra = {"temperature": 1, "tools": [{"name": "tide"}], "max_tokens": 5, "stop_sequences": ["B"]}
    sent = preview(Anthropic, tools=[tide], temperature=0, stop="A", extra_body={"anthropic": extra})
    assert (sent.body["tools"], sent.body["stop_sequences"]) == ([{"name": "tide"}], ["A", "B"])
    assert [note.message.split()[-1] for note in sent.notes] == ["temperature", "tools"]


def lifetimes(body):
    found = []
    json.loads(
        json.dumps(body),
        object_hook=lambda node: found.extend(
            [node.get("ttl")] * (node.get("type") in ("ephemeral", "default"))
        ),
    )
    return found


HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


@pytest.mark.parametrize(
    "adapter", [Anthropic, CLAUDE_ON_AWS, provider("openrouter:anthropic/claude-opus-5")]
)
@pytest.mark.parametrize(
    "call",
    [
        {"cache": "1h"},
        {"prompt": [user(Text("Hi", cache="1h")), user("Again")]},
        {"prompt": [user(Media.from_bytes(PNG, "image/png", cache="1h"))]},
        {"prompt": [{"role": "user", "content": "Hi", **HOUR}]},
        {"prompt": [user("Hi"), ChatMessage("system", Text("Rhyme.", cache="1h"))]},
        {"tools": [{"type": "function", "function": {"name": "t"}, **HOUR}]},
    ],
)
def test_a_cache_mark_keeps_its_lifetime(adapter, call):
    assert lifetimes(preview(adapter, **call).body) == ["1h"]
    assert "cache_mark_dropped" in codes(preview(OpenAIChat, **call))


@pytest.mark.parametrize("adapter", [Anthropic, CLAUDE_ON_AWS])
def test_no_short_mark_comes_before_a_long_one(adapter):
    sent = preview(adapter, [user(Text("A", cache=True), Text("B", cache="1h"), Text("C", cache=True))])
    assert (lifetimes(sent.body), codes(sent)) == (["1h", "1h", None], ["cache_mark_lengthened"])


def test_a_lifetime_is_stored_as_version_2():
    history = [user(Text("Hi", cache="1h"))]
    assert json.loads(dump_messages(history))["version"] == 2
    assert load_messages(dump_messages(history)) == history


@pytest.mark.parametrize(
    "call",
    [
        {"cache": "2h"},
        {"prompt": [user(Text("Hi", cache="2h"))]},
        {"prompt": [{"role": "user", "content": "Hi", "cache_control": {"ttl": 60}}]},
    ],
)
def test_another_lifetime_is_refused(call):
    with pytest.raises(InvalidRequestError, match="'5m' or '1h'"):
        preview(Anthropic, **call)


def test_an_images_detail_is_sent_or_noted():
    prompt = [user(Media("image/png", PNG, detail="low"))]
    assert (codes(preview(OpenAIChat, prompt)), codes(preview(Anthropic, prompt))) == (
        [],
        ["setting_dropped"],
    )


CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
SIGNED = {
    "gemini:gemini-4-neon": {
        "tool_calls": [{**CALL, "provider_specific_fields": {"thought_signature": "U0lH"}}]
    },
    "openai-chat:gemini-4": {
        "tool_calls": [{**CALL, "extra_content": {"google": {"thought_signature": "U0lH"}}}]
    },
    "anthropic:claude-opus-5": {
        "thinking_blocks": [{"type": "thinking", "thinking": "Hm", "signature": "U0lH"}]
    },
    "openai-chat:claude-opus-5": {"thinking_blocks": [{"type": "redacted_thinking", "data": "U0lH"}]},
    "openrouter:some/model": {"reasoning_details": [{"type": "reasoning.encrypted", "data": "U0lH"}]},
}


@pytest.mark.parametrize("spec", SIGNED)
def test_a_dicts_signature_goes_to_its_maker_alone(spec):
    turn = {"role": "assistant", "tool_calls": [CALL], **SIGNED[spec]}
    history = load_messages(
        dump_messages([user("Hi"), turn, {"role": "tool", "tool_call_id": "a", "content": "6"}])
    )
    sent, elsewhere = preview(provider(spec), history), preview(provider("groq:llama-4"), history)
    assert ("U0lH" in str(turns(sent.body)[1]), sent.notes) == (True, ())
    assert "U0lH" not in str(elsewhere.body)
    assert codes(elsewhere) in (["signature_dropped"], ["reasoning_dropped"])
