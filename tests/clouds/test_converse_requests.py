"""What Converse is sent. Every body here also passes the request checker."""

import json

import pytest
from pydantic import BaseModel, Field

from llmclient import (
    Bedrock,
    ChatMessage,
    LlmClient,
    Media,
    Text,
    ToolCall,
    ToolResult,
    UnsupportedError,
)
from tests.support.calls import ask, codes
from tests.support.checkers.bedrock import problems
from tests.support.converse import BEDROCK

CLAUDE, OLDER = "global.anthropic.claude-sonnet-5-6", "us.anthropic.claude-haiku-4-5-20251001-v1:0"
NOVA, LLAMA = "global.amazon.nova-2-lite-v1:0", "us.meta.llama4-maverick-17b-instruct-v1:0"
PNG, PDF = Media("image/png", b"picture"), Media("application/pdf", b"%PDF-", filename="a/b.c.pdf")
POINT = {"cachePoint": {"type": "default"}}


def tide(port: str) -> str:
    """Look up the next high tide."""


class Review(BaseModel):
    stars: int = Field(ge=1, le=5)


def user(*parts):
    return ChatMessage("user", parts)


def loop(content="06:10", **more):
    call = ChatMessage("assistant", ToolCall("k1", "tide", {"port": "Oban"}))
    return [user("Hi"), call, ChatMessage("tool", ToolResult("k1", content, **more))]


def preview(model, prompt="Hi", **options):
    [found] = LlmClient(Bedrock(model, region="us-east-1")).preview(prompt, **options)
    assert found.error or list(problems(found.body, model)) == []
    return found


def kinds(turn):
    return [next(iter(block)) for block in turn["content"]]


@pytest.mark.parametrize("model", [NOVA, "unknown"])
def test_nothing_that_was_not_set_is_sent(model):
    assert preview(model).body == {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}


def test_settings():
    found = preview(NOVA, max_tokens=9, temperature=1.5, top_p=0.5, stop="END", seed=1)
    assert found.body["inferenceConfig"] == {
        "maxTokens": 9,
        "temperature": 1,
        "topP": 0.5,
        "stopSequences": ["END"],
    }
    assert codes(found) == ["setting_clamped", "setting_dropped"]
    assert preview(CLAUDE, temperature=0.5).body["inferenceConfig"] == {"maxTokens": 64000}
    assert codes(preview("global.openai.gpt-6.2-sol", stop="END")) == ["stop_applied_locally"]


@pytest.mark.parametrize(
    ("model", "fields", "limit"),
    [
        (
            CLAUDE,
            {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "medium"},
            },
            64000,
        ),
        (OLDER, {"thinking": {"type": "enabled", "budget_tokens": 4096}}, 64000),
        (NOVA, {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "medium"}}, None),
        ("openai.gpt-oss-120b-1:0", {"reasoning_effort": "medium"}, None),
        ("global.openai.gpt-6.2-sol", {"reasoning": {"effort": "medium"}}, None),
        (LLAMA, None, None),
    ],
)
def test_reasoning_is_asked_for_in_the_models_own_fields(model, fields, limit):
    found = preview(model, reasoning="medium")
    assert found.body.get("additionalModelRequestFields") == fields
    assert found.body.get("inferenceConfig", {}).get("maxTokens") == limit
    assert codes(found) == ([] if fields else ["setting_dropped"])


def test_a_thinking_budget_fits_the_limit_and_the_tool_loop():
    body = preview(OLDER, reasoning="high", max_tokens=4000).body
    assert body["additionalModelRequestFields"]["thinking"]["budget_tokens"] == 2000
    assert "additionalModelRequestFields" not in preview(OLDER, loop(), tools=[tide], reasoning="low").body


@pytest.mark.parametrize(
    ("model", "choice", "sent"),
    [
        (NOVA, "auto", None),
        (NOVA, "required", {"any": {}}),
        (OLDER, "tide", {"tool": {"name": "tide"}}),
        (CLAUDE, "required", None),
        (LLAMA, "required", None),
    ],
)
def test_tool_choice(model, choice, sent):
    found = preview(model, tools=[tide], tool_choice=choice)
    assert found.body["toolConfig"].get("toolChoice") == sent
    assert bool(found.notes) == (sent is None and choice != "auto")


def test_no_calls_are_asked_for_as_well_as_each_model_allows():
    forbidden = {"tool_choice": {"type": "none"}}
    options = {"tools": [tide], "tool_choice": "none"}
    assert preview(CLAUDE, **options).body["additionalModelRequestFields"] == forbidden
    assert preview(CLAUDE, loop()).body["additionalModelRequestFields"] == forbidden
    assert codes(preview(NOVA, **options)) == ["tools_dropped"]
    assert codes(preview(NOVA, loop(), **options)) == ["setting_dropped"]


@pytest.mark.parametrize("model", [CLAUDE, NOVA, LLAMA])
def test_a_history_of_calls_needs_no_tools(model):
    found = preview(model, loop())
    assert [tool["toolSpec"]["name"] for tool in found.body["toolConfig"]["tools"]] == ["tide"]
    assert codes(found) == ["tools_declared"]


def test_a_failed_or_empty_result():
    def result(model, *content, **more):
        return preview(model, loop(*content, **more)).body["messages"][2]["content"][0]["toolResult"]

    assert result(NOVA, is_error=True) == {
        "toolUseId": "k1",
        "content": [{"text": "06:10"}],
        "status": "error",
    }
    assert result(LLAMA, is_error=True) == {"toolUseId": "k1", "content": [{"text": "Error:\n\n06:10"}]}
    assert result(CLAUDE, " ")["content"] == []


@pytest.mark.parametrize(
    ("model", "beside", "inside"),
    [
        (NOVA, ["text", "image", "document"], []),
        (CLAUDE, ["text", "image"], ["document"]),
        (LLAMA, [], ["text", "image", "document"]),
    ],
)
def test_what_follows_a_result_shares_its_turn_as_the_model_allows(model, beside, inside):
    found = preview(model, [*loop(), user("And this?", PNG, PDF)], tools=[tide])
    *_, last = found.body["messages"]
    assert kinds(last) == ["toolResult", *beside]
    assert kinds(last["content"][0]["toolResult"]) == ["text", *inside]
    assert codes(found) == ["part_moved"] * len(inside)


def test_media():
    sheet, clip = Media("text/csv", b"a,b"), Media.from_url("s3://films/clip.mp4")
    found = preview(NOVA, [user(PNG, PDF, PDF, sheet, clip)])
    image, first, second, table, video, _ = found.body["messages"][0]["content"]
    assert image == {"image": {"format": "png", "source": {"bytes": "cGljdHVyZQ=="}}}
    assert [block["document"]["format"] for block in (first, second, table)] == ["pdf", "pdf", "csv"]
    assert video == {"video": {"format": "mp4", "source": {"s3Location": {"uri": "s3://films/clip.mp4"}}}}
    assert codes(found) == ["text_added"]


@pytest.mark.parametrize(
    ("model", "prompt"),
    [
        (NOVA, [user(Media.from_url("https://example.com/a.png"))]),
        (NOVA, [user(Media("image/heic", b"picture"))]),
        (NOVA, [ChatMessage("assistant", "Welcome."), user("Hi")]),
        (CLAUDE, [user(Media.from_url("s3://photos/a.png"))]),
        (CLAUDE, [user(Media("video/mp4", b"film"))]),
        ("us.mistral.pixtral-large-2502-v1:0", loop([PNG])),
    ],
)
def test_a_model_that_cannot_take_a_prompt_is_passed_over(model, prompt):
    assert isinstance(preview(model, prompt).error, UnsupportedError)


def test_cache_points():
    body = preview(CLAUDE, system="Be brief.", tools=[tide], cache=True).body
    assert body["system"][-1] == body["messages"][0]["content"][-1] == POINT
    assert preview(CLAUDE, tools=[tide], cache=True).body["toolConfig"]["tools"][-1] == POINT
    assert POINT not in preview(NOVA, tools=[tide], cache=True).body["toolConfig"]["tools"]
    assert codes(preview(LLAMA, cache=True)) == ["setting_dropped"]


def test_only_the_last_four_cache_points_are_kept():
    found = preview(CLAUDE, [user(*[Text(str(number), cache=True) for number in range(6)])], cache=True)
    assert kinds(found.body["messages"][0]) == ["text", "text", *["text", "cachePoint"] * 4]
    assert codes(found) == ["cache_mark_dropped"] * 2


def test_a_cache_point_follows_only_what_it_may():
    assert kinds(preview(CLAUDE, [user("Hi", PDF)], cache=True).body["messages"][0])[-1] == "cachePoint"
    found = preview(NOVA, [user("Hi", PDF)], cache=True)
    assert (kinds(found.body["messages"][0]), codes(found)) == (
        ["text", "cachePoint", "document"],
        ["cache_mark_moved"],
    )
    assert codes(preview(NOVA, loop(), tools=[tide], cache=True)) == ["cache_mark_dropped"]


@pytest.mark.parametrize(("model", "native"), [(CLAUDE, True), (NOVA, False)])
async def test_typed_output(serve, stream, model, native):
    server = serve(BEDROCK.answer('{"stars"', ": 4}"))
    async with LlmClient(BEDROCK.provider(server, model)) as client:
        assert (await ask(client, stream=stream, output=Review)).output == Review(stars=4)
    body = server.requests[0].json
    assert list(problems(body, model)) == []
    assert ("outputConfig" in body, "stars" in json.dumps(body.get("system"))) == (native, not native)


@pytest.mark.parametrize(
    ("refusal", "options", "gone"),
    [
        ("This model doesn't support the stopSequences field.", {"stop": "END"}, "stopSequences"),
        (
            "This model doesn't support the toolConfig.toolChoice.any field.",
            {"tool_choice": "required"},
            "any",
        ),
        ("This model doesn't support the outputConfig field.", {"output": Review}, "outputConfig"),
        ("The maximum tokens you requested exceeds the model limit of 8192.", {"max_tokens": 9000}, "9000"),
    ],
)
async def test_a_profile_that_hides_its_model_is_learnt_from_its_refusals(serve, refusal, options, gone):
    server = serve(BEDROCK.failure(400, refusal), BEDROCK.answer('{"stars": 4}'))
    async with LlmClient(BEDROCK.provider(server, quirks={"schema": "native"}), retries=0) as client:
        assert (await ask(client, tools=[tide], **options)).notes
    assert [gone in request.body.decode() for request in server.requests] == [True, False]
