"""Nothing is sent that a vendor is known to refuse, and an unforeseen refusal is learnt."""

import jsonschema
import pytest

from llmclient import (
    Anthropic,
    ChatMessage,
    ContextLengthError,
    Gemini,
    LlmClient,
    Media,
    Ollama,
    OpenAIChat,
    Tool,
    ToolCall,
    ToolResult,
    UnsupportedError,
    provider,
)
from tests.support.calls import ask, codes
from tests.support.formats import ANTHROPIC, CHAT, RESPONSES
from tests.support.scripted import PDF, Call, preview, results, says, tide, turns, user

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
UNFINISHED = [user("Name a knot."), ChatMessage("assistant", "The knot is \n")]


def bedrock(model):
    return provider(f"bedrock:{model}", region="eu-west-1", api_key="test-key-0001")


def fields(**properties):
    return {"type": "object", "properties": properties}


def sent_schema(schema, adapter=OpenAIChat):
    sent = preview(adapter, tools=[Tool("t", "", schema)])
    assert codes(sent) == ["schema_rewritten"]
    [tool] = sent.body["tools"]
    found = tool.get("input_schema") or tool["function"]["parameters"]
    jsonschema.Draft202012Validator.check_schema(found)
    return found


def shape(kind, **more):
    return {**fields(kind={"const": kind}, **more), "required": ["kind", *more]}


@pytest.mark.parametrize("adapter", [OpenAIChat, Anthropic, Ollama])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (fields(a={"type": "array"}), {"a": [1, "x"]}, {"a": 1}),
        (
            fields(a={"type": "array", "items": [TEXT, NUMBER], "additionalItems": False}),
            {"a": ["x", 1]},
            {"a": ["x", 1, 1]},
        ),
        (fields(a={**NUMBER, "minimum": 0, "exclusiveMinimum": True}), {"a": 1}, {"a": 0}),
        ({"allOf": [fields(a=TEXT), fields(a={"maxLength": 3})]}, {"a": "abc"}, {"a": "abcd"}),
        (fields(a={**TEXT, "required": True}), {"a": ""}, {}),
        (fields(a=fields(b=NUMBER), c={"$ref": "#/properties/a/properties/b"}), {"c": 1}, {"c": ""}),
        (fields(a={**TEXT, "pattern": r"^(?!x)\p{Lu}"}), {"a": "É"}, {"a": 1}),
        ({**fields(a=TEXT), "required": ["b"]}, {"b": 1}, {}),
        (
            {"oneOf": [shape("ring", r=NUMBER), shape("box", w=NUMBER)]},
            {"kind": "box", "w": 1},
            {"kind": "cone"},
        ),
        (
            {"allOf": [shape("ring"), {"$ref": "#/$defs/A"}], "$defs": {"A": fields(r=NUMBER)}},
            {"kind": "ring"},
            {"kind": "ring", "r": ""},
        ),
    ],
)
def test_a_tools_schema_is_sent_in_plain_forms_that_mean_the_same(adapter, schema, good, bad):
    found = sent_schema(schema, adapter)
    assert found.keys().isdisjoint({"oneOf", "anyOf", "allOf", "$ref"})
    assert set(found.get("required", ())) <= set(found["properties"])
    for field in found["properties"].values():
        assert "pattern" not in field
        assert field.get("type") != "array" or isinstance(field["items"], dict)
    validator = jsonschema.Draft202012Validator(found)
    assert (validator.is_valid(good), validator.is_valid(bad)) == (True, False)


def test_what_a_rewrite_leaves_off_is_said_in_words():
    found = sent_schema({"oneOf": [shape("ring", r=NUMBER), shape("box", w={**TEXT, "pattern": r"\p{L}"})]})
    assert 'kind="ring", r | kind="box", w' in found["description"]
    assert r"\p{L}" in found["properties"]["w"]["description"]


def test_a_plain_schema_is_sent_as_it_is():
    schema = fields(items={"default": {"items": [1]}}, required=TEXT) | {"$schema": "https://example.com/s"}
    sent = preview(OpenAIChat, tools=[Tool("t", "", schema)])
    assert (sent.body["tools"][0]["function"]["parameters"], sent.notes) == (schema, ())
    assert "$schema" not in sent_schema(schema, provider("mistral:m"))


async def test_argument_names_that_claude_refuses_are_renamed_both_ways(serve, stream):
    tool = Tool("find", "", {**fields(**{"$top": NUMBER, "ids[]": TEXT}), "required": ["$top"]})
    server = serve(says(ANTHROPIC, Call("a", "find", {"_top": 3})))
    async with LlmClient(ANTHROPIC.provider(server)) as client:
        response = await ask(client, stream=stream, tools=[tool])
        [sent] = client.preview([user("Hi"), response.message, results(response)], tools=[tool])
    assert response.tool_calls[0].arguments == {"$top": 3}
    assert list(sent.body["tools"][0]["input_schema"]["properties"]) == ["_top", "ids__"]
    assert "$top" in sent.body["tools"][0]["input_schema"]["properties"]["_top"]["description"]
    assert turns(sent.body)[1]["content"][0]["input"] == {"_top": 3}


async def test_an_outputs_patterns_and_tuples_are_read_as_javascript_writes_them(serve):
    schema = {
        **fields(at={"type": "array", "items": [NUMBER, NUMBER]}),
        "patternProperties": {r"^\p{Lu}": {**TEXT, "pattern": r"^(?<word>\p{L}+)$"}},
        "additionalProperties": False,
    }
    answers = ['{"Øy": "1"}', '{"øy": "a"}', '{"at": [1, "x"]}', '{"at": [1, 2], "Øy": "Mòr"}']
    async with LlmClient(CHAT.provider(serve(*map(CHAT.answer, answers)))) as client:
        response = await client.generate("Hi", output=schema, output_retries=3)
    assert (response.output, len(response.attempts)) == ({"at": [1, 2], "Øy": "Mòr"}, 4)


@pytest.mark.parametrize("adapter", [Anthropic, OpenAIChat, Gemini])
@pytest.mark.parametrize(
    ("data", "label", "real"),
    [(b"\xff\xd8\xff\xe0", "image/png", "image/jpeg"), (PDF, "application/octet-stream", "application/pdf")],
)
def test_media_is_sent_as_what_its_bytes_are(adapter, data, label, real):
    media = Media.from_bytes(data, label)
    call = ChatMessage("assistant", ToolCall("a", "tide", {}))
    for prompt in ([user(media)], [user("Hi"), call, ChatMessage("tool", ToolResult("a", media))]):
        sent = preview(adapter, prompt)
        assert (real in str(sent.body), label in str(sent.body)) == (True, False)
        assert "media_type_corrected" in codes(sent)


def test_only_the_blank_stops_are_kept_from_claude():
    assert preview(Anthropic, stop=["\n\n", "END"]).body["stop_sequences"] == ["END"]
    assert "stopSequences" not in str(preview(bedrock("amazon.nova-pro-v1:0"), stop="\t").body)
    assert preview(OpenAIChat, stop="\n").body["stop"] == ["\n"]


@pytest.mark.parametrize(
    ("adapter", "options", "role", "note"),
    [
        (provider("anthropic:claude-opus-4-6"), {}, "user", "prefill_asked"),
        (provider("openrouter:anthropic/claude-opus-5"), {}, "user", "prefill_asked"),
        (provider("gemini:gemini-4-neon"), {}, "user", "prefill_asked"),
        (provider("anthropic:claude-opus-4-5"), {"output": int}, "user", "prefill_asked"),
        (provider("anthropic:claude-opus-4-5"), {}, "assistant", "prefill_trimmed"),
        (bedrock("anthropic.claude-haiku-4-5-20251001-v1:0"), {}, "assistant", "prefill_trimmed"),
    ],
)
def test_a_last_assistant_turn_is_sent_as_the_model_takes_it(adapter, options, role, note):
    sent = preview(adapter, UNFINISHED, **options)
    assert turns(sent.body)[-1]["role"] == role
    assert note in codes(sent)
    assert ("is \\n" in str(sent.body)) == (role == "user")


@pytest.mark.parametrize(
    ("spec", "wire", "pieces"),
    [
        ("mistral:m", CHAT, ["The kn", "ot is \na bow", "line."]),
        ("anthropic:m", ANTHROPIC, [" ", "\na bowline."]),
    ],
)
async def test_the_answer_does_not_repeat_the_last_turn(serve, stream, spec, wire, pieces):
    async with LlmClient(provider(spec, base_url=serve(wire.answer(*pieces)).url, api_key="k")) as client:
        assert (await ask(client, UNFINISHED, stream)).content == "a bowline."


@pytest.mark.parametrize(
    ("wire", "options", "message", "gone", "note"),
    [
        (RESPONSES, {}, "Unknown parameter: 'store'.", '"store"', "field_dropped"),
        (CHAT, {"stream": True}, "unknown field `stream_options`", "stream_options", "field_dropped"),
        (
            ANTHROPIC,
            {"reasoning": "low"},
            "thinking.adaptive.display: Extra inputs are not permitted",
            "display",
            "field_dropped",
        ),
        (
            CHAT,
            {"stop": " "},
            "each stop sequence must contain non-whitespace",
            '"stop"',
            "stop_applied_locally",
        ),
        (
            CHAT,
            {"prompt": UNFINISHED},
            "The conversation must end with a user message.",
            'n"}]',
            "prefill_asked",
        ),
        (
            CHAT,
            {"reasoning": "off"},
            "Unsupported value: reasoning_effort 'none'.",
            "none",
            "reasoning_changed",
        ),
    ],
)
async def test_an_unforeseen_refusal_is_mended_and_remembered(serve, wire, options, message, gone, note):
    server = serve(wire.failure(400, message), wire.answer("Yes."))
    async with LlmClient(wire.provider(server)) as client:
        for _ in range(2):
            assert codes(await ask(client, **options)) == [note]
    assert [gone.encode() in request.body for request in server.requests] == [True, False, False]


async def test_an_everyday_word_does_not_turn_storage_on(serve):
    server = serve(RESPONSES.failure(400, "This vector store is not supported."))
    async with LlmClient(RESPONSES.provider(server)) as client:
        with pytest.raises(Exception, match="vector store"):
            await client.generate("Hi")
    assert [request.json["store"] for request in server.requests] == [False]


@pytest.mark.parametrize(
    ("asked", "message", "sent"),
    [
        ("low", "reasoning_effort: 'low' is not supported. Supported values: 'none', 'high'", "medium"),
        ("medium", "`reasoning_effort` must be one of `low` or `high`", "high"),
        ("high", "reasoning_effort 'high' is not supported with this model", "medium"),
    ],
)
async def test_a_refused_level_moves_to_the_nearest(serve, asked, message, sent):
    server = serve(CHAT.failure(400, message), CHAT.answer("Yes."))
    async with LlmClient(CHAT.provider(server)) as client:
        assert codes(await client.generate("Hi", reasoning=asked)) == ["reasoning_changed"]
    assert server.requests[1].json["reasoning_effort"] == sent


@pytest.mark.parametrize(
    ("model", "options", "limit", "streamed"),
    [
        ("claude-3-opus-20240229", {}, 4096, False),
        ("claude-3-5-haiku-latest", {}, 8192, False),
        ("claude-opus-4-1", {"reasoning": "high"}, 32_000, True),
        ("claude-sonnet-4-6", {}, 16_384, False),
        ("claude-sonnet-4-6", {"max_tokens": 30_000}, 30_000, True),
        ("claude-fable-5", {}, 64_000, True),
    ],
)
def test_claudes_limit_suits_the_model(model, options, limit, streamed):
    direct = preview(provider(f"anthropic:{model}"), **options).body
    assert (direct["max_tokens"], direct.get("stream", False)) == (limit, streamed)
    assert preview(bedrock(f"anthropic.{model}"), **options).body["inferenceConfig"]["maxTokens"] == limit


async def test_a_default_limit_makes_room_for_a_long_prompt_in_that_call_alone(serve):
    full = ANTHROPIC.failure(
        400, "input length and `max_tokens` exceed context limit: 195000 + 16384 > 200000"
    )
    server = serve(full, ANTHROPIC.answer("Yes."), ANTHROPIC.answer("Yes."), full)
    async with LlmClient(ANTHROPIC.provider(server)) as client:
        assert [codes(await client.generate("Hi")) for _ in range(2)] == [["max_tokens_set"], []]
        with pytest.raises(ContextLengthError):
            await client.generate("Hi", max_tokens=16_384)
    assert [request.json["max_tokens"] for request in server.requests] == [16_384, 5000, 16_384, 16_384]


async def test_perplexitys_old_names_go_to_its_agent_api():
    searching = preview(provider("perplexity:sonar"), tools=[tide]).body
    assert (searching["model"], [tool["type"] for tool in searching["tools"]]) == (
        "perplexity/sonar",
        ["function", "web_search"],
    )
    preset = preview(provider("perplexity:sonar-pro"), output=int, max_tokens=5).body
    assert (preset["preset"], preset["max_output_tokens"]) == ("low", 16)
    assert preset.keys().isdisjoint({"model", "text"})
    with pytest.raises(UnsupportedError):
        await LlmClient(provider("perplexity:m", base_url="http://canned.invalid", api_key="k")).embed("Hi")


@pytest.mark.parametrize(
    ("spec", "asked", "sent"),
    [
        ("mistral:magistral-small", "low", "high"),
        ("groq:qwen/qwen3-32b", "high", "default"),
        ("xai:grok-3-mini", "medium", "high"),
        ("xai:grok-code-fast-1", "high", None),
    ],
)
def test_a_vendors_own_levels(spec, asked, sent):
    assert preview(provider(spec), reasoning=asked).body.get("reasoning_effort") == sent
