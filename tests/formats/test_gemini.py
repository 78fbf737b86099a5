"""Replies in Gemini's format."""

import json

import pytest

from llmclient import InvalidResponseError, Usage
from tests.formats.reading import failure, read
from tests.support.formats import GEMINI, sse


def finished(raw):
    whole = GEMINI.whole("Yes.")
    whole["candidates"][0]["finishReason"] = raw
    return whole, [sse(whole)]


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        ("MAX_TOKENS", "length"),
        ("SAFETY", "content_filter"),
        ("IMAGE_SAFETY", "content_filter"),
        ("LANGUAGE", "content_filter"),
        ("OTHER", "other"),
    ],
)
async def test_finish_reasons(raw, reason):
    for reply in finished(raw):
        response = await read(GEMINI, reply)
        assert (response.content, response.finish_reason, response.raw_finish_reason) == ("Yes.", reason, raw)


async def test_a_blocked_prompt_is_a_refusal():
    blocked = {"promptFeedback": {"blockReason": "BLOCKLIST"}, "responseId": "r-1"}
    for reply in (blocked, [sse(blocked)]):
        response = await read(GEMINI, reply)
        assert (response.content, response.finish_reason, response.request_id) == (
            "",
            "content_filter",
            "r-1",
        )


async def test_an_answer_marked_as_malformed_is_an_error_that_keeps_its_usage():
    for reply in finished("MALFORMED_FUNCTION_CALL"):
        error = await failure(GEMINI, reply)
        assert (type(error), error.attempts[0].usage) == (InvalidResponseError, Usage(11, 7))


async def test_the_last_usage_counts_and_output_includes_thoughts():
    counts = {"promptTokenCount": 40, "cachedContentTokenCount": 30, "thoughtsTokenCount": 4}
    later = [sse({"usageMetadata": {**counts, "candidatesTokenCount": n}}) for n in (1, 5)]
    assert (await read(GEMINI, GEMINI.frames("Yes.") + later)).usage == Usage(40, 9, 30, None, 4)


async def test_a_stream_may_come_as_one_array():
    first = {"candidates": [{"content": {"parts": [{"text": "One "}]}}]}
    assert (await read(GEMINI, [json.dumps([first, GEMINI.whole("two.")]).encode()])).content == "One two."
    assert type(await failure(GEMINI, [json.dumps([first]).encode()], stream=False)) is InvalidResponseError
