"""A model that the tables do not know refuses a setting once, and then goes on answering."""

import pytest

from llmclient import BadRequestError, LlmClient
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES
from tests.support.scripted import tide
from tests.support.server import json_reply

FORCED = {"tools": [tide], "tool_choice": "required"}
TOOLS_400 = "Function tools with reasoning_effort are not supported for this model in /v1/chat/completions."
THINKING_400 = "Thinking mode does not support this tool_choice"


@pytest.mark.parametrize(
    ("wire", "options", "message", "gone", "sent"),
    [
        (
            CHAT,
            {"temperature": 0.2},
            "Unsupported value: 'temperature' does not support 0.2.",
            "temperature",
            "",
        ),
        (ANTHROPIC, {"top_p": 0.5}, "`top_p` is deprecated for this model.", "top_p", ""),
        (
            ANTHROPIC,
            {"top_p": 0.5, "temperature": 0},
            "`temperature` and `top_p` cannot both be set",
            "top_p",
            "temperature",
        ),
        (GEMINI, {"stop": "END"}, "stopSequences is not supported by this model", "END", ""),
        (
            CHAT,
            {"max_tokens": 9},
            "'max_tokens' is not supported. Use 'max_completion_tokens'.",
            '"max_tokens',
            'max_completion_tokens":9',
        ),
        (
            RESPONSES,
            {"max_tokens": 5},
            "Invalid 'max_output_tokens': too low. Expected a value >= 16, but got 5.",
            'tokens":5',
            'tokens":16',
        ),
        (
            ANTHROPIC,
            {"max_tokens": 99999},
            "max_tokens: 99999 > 64000, which is the maximum",
            "99999",
            "64000",
        ),
        (
            ANTHROPIC,
            FORCED,
            'tool_choice: type "any" is not supported for this model.',
            "tool_choice",
            "tide",
        ),
        (CHAT, FORCED, THINKING_400, "tool_choice", "tide"),
        (
            CHAT,
            {"tools": [tide], "parallel_tool_calls": False},
            "Unsupported parameter: 'parallel_tool_calls'",
            "parallel",
            "tide",
        ),
        (OLLAMA, {"reasoning": "low"}, '"test-model" does not support thinking', "think", ""),
        (
            CHAT,
            {"output": int},
            "This model does not support response format `json_schema`.",
            "response_format",
            "JSON schema",
        ),
    ],
)
async def test_the_refused_setting_is_amended_and_remembered(serve, wire, options, message, gone, sent):
    def model(request):
        return wire.failure(400, message) if gone.encode() in request.body else wire.answer("4")(request)

    server, backup = serve(model), serve(CHAT.answer("5"))
    async with LlmClient([wire.provider(server), CHAT.provider(backup)]) as client:
        first, second = [await client.generate("Hi", **options) for _ in range(2)]
    assert (first.content, second.content) == ("4", "4")
    assert (len(first.attempts), len(second.attempts), backup.connections) == (2, 1, 0)
    assert sent.encode() in server.requests[-1].body
    assert second.notes or "max_completion_tokens" in sent


async def bodies(serve, wire, refusal, *calls):
    """What was sent after one refusal: the amended request, and then the later calls."""
    server = serve(refusal, wire.answer("4"))
    async with LlmClient(wire.provider(server)) as client:
        for options in calls:
            await client.generate("Hi", **options)
    return [request.json for request in server.requests[1:]]


async def test_what_is_refused_only_while_reasoning_is_sent_otherwise(serve):
    _, later = await bodies(
        serve, CHAT, CHAT.failure(400, THINKING_400), FORCED, {**FORCED, "reasoning": "off"}
    )
    assert later["tool_choice"] == "required"
    refusal = ANTHROPIC.failure(400, "`temperature` may only be set to 1 when thinking is enabled.")
    again, later = await bodies(
        serve, ANTHROPIC, refusal, {"temperature": 0, "reasoning": "low"}, {"temperature": 0}
    )
    assert ("temperature" in again, later["temperature"]) == (False, 0)


async def test_reasoning_is_turned_off_only_beside_tools(serve):
    again, later = await bodies(
        serve, CHAT, CHAT.failure(400, TOOLS_400), {"tools": [tide]}, {"reasoning": "high"}
    )
    assert (again["reasoning_effort"], later["reasoning_effort"]) == ("none", "high")


async def test_a_refused_summary_does_not_cost_the_reasoning(serve):
    error = {
        "message": "Your organization must be verified to generate reasoning summaries.",
        "code": "unsupported_value",
    }
    [again] = await bodies(serve, RESPONSES, json_reply({"error": error}, 400), {"reasoning": "high"})
    assert again["reasoning"] == {"effort": "high"}


@pytest.mark.parametrize(
    ("message", "requests"),
    [
        ("The temperature in Oban is a secret.", 1),
        ("Invalid schema for response_format 'output': 'temperature' is not permitted.", 2),
        ("Invalid schema for function 'tide': 'temperature' is not permitted.", 1),
        ("temperature, top_p, reasoning and response_format are not supported", 6),
        ("max_tokens: 99999 > 64000", 2),
    ],
)
async def test_amendments_end_and_a_failed_call_teaches_nothing(serve, message, requests):
    server = serve(CHAT.failure(400, message))
    options = {"temperature": 0, "top_p": 1, "max_tokens": 99999, "reasoning": "off", "output": int}
    async with LlmClient(CHAT.provider(server)) as client:
        with pytest.raises(BadRequestError):
            await client.generate("Hi", **options)
        assert client.preview("Hi", **options)[0].body == server.requests[0].json
    assert len(server.requests) == requests
