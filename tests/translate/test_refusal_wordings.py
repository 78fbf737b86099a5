"""Refusals as vendors are on record as wording them."""

import json

import pytest

from llmclient import ContextLengthError, LlmClient
from tests.support.calls import codes
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES
from tests.support.scripted import Think, says, tide, user

SCHEMA = {"type": "object", "properties": {"temperature": {"type": "integer"}}, "required": ["temperature"]}
ANSWER = json.dumps({"temperature": 4})


@pytest.mark.parametrize(
    ("wire", "status", "message"),
    [
        (ANTHROPIC, 400, "Schema is too complex for compilation."),
        (ANTHROPIC, 400, "The compiled grammar is too large, which would cause performance issues."),
        (ANTHROPIC, 400, "Schemas contains too many parameters with union types"),
        (BEDROCK, 400, "output_config.format.schema: For 'integer' type, property maximum is not supported"),
        (RESPONSES, 400, "Invalid schema for response_format 'output': 'temperature' is not permitted."),
        (GEMINI, 400, "The specified schema produces a constraint that has too many states for serving."),
        (
            GEMINI,
            400,
            "A schema in GenerationConfig in the request exceeds the maximum allowed nesting depth.",
        ),
        (GEMINI, 400, "Request contains an invalid argument."),
        (OLLAMA, 500, "invalid JSON schema in format"),
    ],
)
async def test_a_refused_schema_goes_in_the_prompt_for_that_call_alone(serve, wire, status, message):
    server, backup = serve(wire.failure(status, message), wire.answer(ANSWER)), serve(CHAT.answer(ANSWER))
    async with LlmClient([wire.provider(server, "claude-sonnet-4-6"), CHAT.provider(backup)]) as client:
        first, second = [await client.generate("Hi", output=SCHEMA, temperature=0.25) for _ in range(2)]
    refused, again, later = [request.body for request in server.requests]
    assert (first.output, second.output, backup.connections) == ({"temperature": 4}, {"temperature": 4}, 0)
    assert any(note.code == "schema_in_prompt" and "refused" in note.message for note in first.notes)
    assert later == refused != again
    assert b"0.25" in again


@pytest.mark.parametrize(
    ("wire", "options", "message", "gone"),
    [
        (CHAT, {"reasoning": "high"}, "`reasoning_effort` must be one of `none` or `default`", "effort"),
        (CHAT, {"reasoning": "high"}, "reasoning_effort is not enabled for this model", "effort"),
        (CHAT, {"reasoning": "low"}, "Model grok-4 does not support parameter reasoningEffort.", "effort"),
        (CHAT, {"stop": "END"}, "Argument not supported on this model: stop", "END"),
        (
            GEMINI,
            {"reasoning": "off"},
            "Budget 0 is invalid. This model only works in thinking mode.",
            "MINIMAL",
        ),
        (GEMINI, {"output": SCHEMA}, "JSON mode is not enabled for this model", "MimeType"),
        (
            GEMINI,
            {"output": SCHEMA, "tools": [tide]},
            "Function calling with a response mime type: 'application/json' is unsupported",
            "MimeType",
        ),
    ],
)
async def test_a_refused_mode_is_left_out_from_then_on(serve, wire, options, message, gone):
    server = serve(wire.failure(400, message), wire.answer(ANSWER))
    async with LlmClient(wire.provider(server)) as client:
        for _ in range(2):
            await client.generate("Hi", **options)
    assert [gone.encode() in request.body for request in server.requests] == [True, False, False]


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 99999. This model supports at most 8192 completion tokens",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` is less",
        "it has a maxOutputTokens value of 99999 but the supported range is from 1 (inclusive) to 8193 "
        "(exclusive).",
        "The maximum tokens you requested exceeds the model limit of 8192.",
    ],
)
async def test_max_tokens_is_lowered_to_the_limit_that_is_named(serve, message):
    server = serve(CHAT.failure(400, message), CHAT.answer("Yes."))
    async with LlmClient(CHAT.provider(server)) as client:
        response = await client.generate("Hi", max_tokens=99999)
    assert (server.requests[1].json["max_tokens"], codes(response)) == (8192, ["setting_clamped"])


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (GEMINI, "Unable to submit request because Thought signature is not valid."),
        (ANTHROPIC, "`thinking` blocks in the latest assistant message cannot be modified."),
    ],
)
async def test_a_refused_signature_is_left_out(serve, wire, message):
    server = serve(
        says(wire, Think("Hm.", "c2lnbmVk"), "One."), wire.failure(400, message), wire.answer("Two.")
    )
    async with LlmClient(wire.provider(server)) as client:
        first = await client.generate("Hi")
        await client.generate([user("Hi"), first.message, user("And?")])
    assert [b"c2lnbmVk" in request.body for request in server.requests] == [False, True, False]


@pytest.mark.parametrize(
    "message",
    [
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097.",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
    ],
)
async def test_an_overflow_is_a_context_length_error(serve, message):
    async with LlmClient(CHAT.provider(serve(CHAT.failure(400, message)))) as client:
        with pytest.raises(ContextLengthError):
            await client.generate("Hi")
