"""Sampling options, reasoning levels, log probabilities and service tiers."""

import json
from decimal import Decimal

import pytest

from llmclient import LlmClient, Response, Text, TokenLogprob, provider
from tests.support.calls import ask, codes
from tests.support.formats import CHAT, FORMATS, RESPONSES, sse
from tests.support.server import json_reply

OPTIONS = {"top_k": 5, "frequency_penalty": 0.5, "presence_penalty": 0.25, "top_logprobs": 2}
PENALTIES = {"frequency_penalty": 0.5, "presence_penalty": 0.25}
LOGPROBS = {"logprobs": True, "top_logprobs": 2}
GEMINI = {"topK": 5, "responseLogprobs": True, "logprobs": 2}


def added(spec, **options):
    """The fields that some options add to a request, and the notes."""
    place = {"bedrock": {"region": "eu-west-1"}, "vertex": {"project": "p", "region": "eu"}}
    client = LlmClient(provider(spec, api_key="k", **place.get(spec.partition(":")[0], {})))
    [plain], [sent] = client.preview("Hi"), client.preview("Hi", **options)
    return {key: value for key, value in sent.body.items() if plain.body.get(key) != value}, codes(sent)


@pytest.mark.parametrize(
    ("spec", "fields", "dropped"),
    [
        ("vllm:m", {"top_k": 5, **PENALTIES, **LOGPROBS}, 0),
        ("local:m", {"top_k": 5, **PENALTIES, **LOGPROBS}, 0),
        ("ollama:m", {"options": {"top_k": 5, **PENALTIES}, **LOGPROBS}, 0),
        ("openai-chat:gpt-4.1", {**PENALTIES, **LOGPROBS}, 1),
        ("openai-chat:gpt-5.5", {}, 5),
        ("openai:gpt-4.1", {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}, 3),
        ("anthropic:claude-haiku-4-5", {"top_k": 5}, 4),
        ("anthropic:claude-opus-4-7", {}, 5),
        ("gemini:gemini-2.5-flash", {"generationConfig": GEMINI}, 2),
        (
            "vertex:gemini-2.5-flash",
            {"generationConfig": {**GEMINI, "frequencyPenalty": 0.5, "presencePenalty": 0.25}},
            0,
        ),
        ("mistral:m", PENALTIES, 3),
        ("groq:m", {}, 5),
        ("xai:grok-4.7", LOGPROBS, 3),
        ("bedrock:anthropic.claude-sonnet-4-5", {"additionalModelRequestFields": {"top_k": 5}}, 4),
        ("bedrock:amazon.nova-lite", {"additionalModelRequestFields": {"inferenceConfig": {"topK": 5}}}, 4),
    ],
)
def test_each_option_has_its_field_or_a_note(spec, fields, dropped):
    assert added(spec, **OPTIONS) == (fields, ["setting_dropped"] * dropped)
    assert added(spec, logprobs=False, top_logprobs=2) == ({}, [])


@pytest.mark.parametrize(
    ("spec", "levels"),
    {
        "openai:gpt-5": "minimal high high",
        "openai:gpt-5.1": "low high high",
        "openai:gpt-5.4": "low xhigh xhigh",
        "openai:gpt-5.6": "low xhigh max",
        "openai-chat:gpt-5.6": "low xhigh xhigh",
        "openai:o3": "low high high",
        "anthropic:claude-opus-4-6": "low high max",
        "anthropic:claude-opus-4-7": "low xhigh max",
        "bedrock:anthropic.claude-opus-4-7": "low xhigh max",
        "gemini:gemini-3-flash": "minimal high high",
        "gemini:gemini-3.1-pro": "low high high",
        "gemini:gemini-4-neon": "low xhigh xhigh",
        "groq:openai/gpt-oss-120b": "low high high",
        "deepseek:m": "low high max",
    }.items(),
)
def test_a_rare_level_is_sent_only_to_a_model_that_has_it(spec, levels):
    for asked, level in zip(("minimal", "xhigh", "max"), levels.split(), strict=True):
        fields, notes = added(spec, reasoning=asked)
        assert f'"{level}"' in json.dumps(fields).lower()
        assert notes == ([] if asked == level else ["reasoning_changed"])


@pytest.mark.parametrize(
    ("spec", "tier", "fields"),
    [
        ("openai:m", "flex", {"service_tier": "flex"}),
        ("anthropic:m", "default", {"service_tier": "standard_only"}),
        ("anthropic:m", "flex", {}),
        ("groq:m", "default", {"service_tier": "on_demand"}),
        ("gemini:m", "default", {"serviceTier": "standard"}),
        ("bedrock:m", "priority", {"serviceTier": {"type": "priority"}}),
        ("vertex:claude-haiku-4-5", "default", {}),
        ("mistral:m", "flex", {}),
        ("mistral:m", "default", {"service_tier": "standard_only"}),
    ],
)
def test_a_tier_has_the_providers_name(spec, tier, fields):
    assert added(spec, service_tier=tier) == (fields, [] if fields else ["setting_dropped"])


@pytest.mark.parametrize(("tier", "header"), [("flex", "flex"), ("priority", "priority"), ("default", None)])
async def test_vertex_is_told_the_tier_in_a_header(serve, stream, tier, header):
    [gemini] = [wire for wire in FORMATS if wire.adapter.format == "gemini"]
    server = serve(gemini.answer("Yes."))
    async with LlmClient(provider("vertex:gemini-2.5-flash", base_url=server.url, api_key="k")) as client:
        assert codes(await ask(client, stream=stream, service_tier=tier)) == []
    [request] = server.requests
    assert request.headers.get("x-vertex-ai-llm-shared-request-type") == header
    assert "serviceTier" not in request.json


async def test_mistral_names_the_tier_in_its_usage(serve):
    reply = CHAT.whole("Yes.")
    server = serve(json_reply({**reply, "usage": {**reply["usage"], "service_tier": "standard"}}))
    async with LlmClient(provider("mistral:m", base_url=server.url, api_key="k")) as client:
        assert (await client.generate("Hi", service_tier="auto")).service_tier == "default"


async def test_the_tier_that_served_is_the_one_priced(serve):
    served = [json_reply({**CHAT.whole("Yes."), "service_tier": tier}) for tier in (None, "default", "flex")]
    async with LlmClient(provider("openai-chat:gpt-5.2", base_url=serve(*served).url)) as client:
        plain, default, flex = [await client.generate("Hi", service_tier="flex") for _ in served]
    assert (plain.service_tier, default.service_tier, flex.service_tier) == (None, "default", "flex")
    assert plain.cost == default.cost == 2 * flex.cost > Decimal(0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_logprobs": 2}, "Logprobs are not enabled for this model"),
        ({"presence_penalty": 1}, "Penalty is not enabled for this model"),
        ({"top_k": 1}, "Unknown parameter: 'top_k'."),
        ({"service_tier": "flex"}, "Invalid service_tier argument"),
    ],
)
async def test_a_refused_option_is_left_out_from_then_on(serve, options, message):
    server = serve(CHAT.failure(400, message), CHAT.answer("Yes."))
    async with LlmClient(CHAT.provider(server, "big")) as client:
        for _ in range(2):
            assert set(codes(await client.generate("Hi", model="small", **options))) == {"setting_dropped"}
    assert [request.json.keys() == {"model", "messages"} for request in server.requests] == [
        False,
        True,
        True,
    ]


async def test_ollamas_logprobs_are_read(serve, stream):
    [ollama] = [wire for wire in FORMATS if wire.adapter.format == "ollama"]
    token = {"token": "Yes", "logprob": -0.5, "top_logprobs": [{"token": "No", "logprob": -1}]}
    line = json.dumps({**ollama.whole("Yes"), "logprobs": [token]}).encode() + b"\n"
    async with LlmClient(ollama.provider(serve(ollama.stream([line])))) as client:
        response = await ask(client, stream=stream, top_logprobs=1)
    assert response.logprobs == (TokenLogprob("Yes", -0.5, (TokenLogprob("No", -1),)),)
    assert Response.from_dict(json.loads(json.dumps(response.to_dict()))).logprobs == response.logprobs
    assert response.replace(content="[redacted]").logprobs is None


async def test_logprobs_end_where_the_client_cut_the_answer(serve):
    deltas = [
        sse(
            {
                "type": "response.output_text.delta",
                "delta": text,
                "logprobs": [{"token": text, "logprob": -1}],
            }
        )
        for text in ("One", " END", " two")
    ]
    server = serve(RESPONSES.stream([*deltas, *RESPONSES.closing("One END two")]))
    async with LlmClient(RESPONSES.provider(server)) as client:
        response = await ask(client, stream=True, logprobs=True, stop=" END")
    assert (response.content, response.logprobs) == ("One", (TokenLogprob("One", -1),))


async def test_an_answer_without_logprobs_says_so(serve, wire, stream):
    async with LlmClient(wire.provider(serve(wire.answer("Yes.")))) as client:
        response = await ask(client, stream=stream, logprobs=True)
    assert response.logprobs is None
    assert codes(response) in (["logprobs_missing"], ["setting_dropped"])


def test_system_takes_a_cache_mark():
    client = LlmClient(["anthropic:m", "groq:m"], defaults={"system": Text("Rules.", cache="1h")})
    claude, other = client.preview("Hi")
    mark = {"type": "ephemeral", "ttl": "1h"}
    assert claude.body["system"] == [{"type": "text", "text": "Rules.", "cache_control": mark}]
    assert (other.body["messages"][0]["content"], codes(other)) == ("Rules.", ["cache_mark_dropped"])
