"""Replies in Anthropic's format."""

import pytest

from llmclient import InvalidResponseError, StreamInterruptedError, UnavailableError, Usage
from tests.formats.reading import calls, failure, read
from tests.support.formats import ANTHROPIC, named

BELL = {"type": "tool_use", "id": "k1", "name": "ring_bell", "input": {}}


def both(blocks, stop, usage=None):
    """One answer, whole and streamed."""
    whole = {**ANTHROPIC.whole(""), "content": blocks, **stop, **({"usage": usage} if usage else {})}
    start = {**whole, "content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
    frames = [named("message_start", message=start)]
    for index, block in enumerate(blocks):
        frames.append(named("content_block_start", index=index, content_block=block))
        frames.append(named("content_block_stop", index=index))
    counts = {"input_tokens": None, "output_tokens": whole["usage"]["output_tokens"]}
    return whole, [*frames, named("message_delta", delta=stop, usage=counts), named("message_stop")]


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        ("stop_sequence", "stop"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "content_filter"),
        ("compaction", "other"),
    ],
)
async def test_finish_reasons(raw, reason):
    for reply in both([{"type": "text", "text": "Yes."}], {"stop_reason": raw}):
        response = await read(ANTHROPIC, reply)
        assert (response.content, response.finish_reason, response.raw_finish_reason) == ("Yes.", reason, raw)


async def test_a_refusal_with_no_text_gives_its_explanation():
    for reply in both([], {"stop_reason": "refusal", "stop_details": {"explanation": "Not that."}}):
        assert (await read(ANTHROPIC, reply)).content == "Not that."


async def test_input_includes_the_cache():
    cache = {"cache_creation_input_tokens": 1000, "cache_read_input_tokens": 2000}
    for reply in both([], {"stop_reason": "end_turn"}, {"input_tokens": 10, "output_tokens": 100, **cache}):
        assert (await read(ANTHROPIC, reply)).usage == Usage(3010, 100, 2000, 1000)


async def test_a_call_with_no_arguments_has_an_empty_dict():
    for reply in both([BELL], {"stop_reason": "tool_use"}):
        assert calls(await read(ANTHROPIC, reply)) == [("ring_bell", {})]


async def test_a_call_that_was_cut_before_its_arguments_has_none():
    for reply in both([BELL], {"stop_reason": "max_tokens"}):
        assert calls(await read(ANTHROPIC, reply)) == [("ring_bell", None)]


async def test_a_call_before_the_text_that_was_cut_is_whole():
    for reply in both([BELL, {"type": "text", "text": "And th"}], {"stop_reason": "max_tokens"}):
        assert calls(await read(ANTHROPIC, reply)) == [("ring_bell", {})]


async def test_the_providers_own_tools_are_not_calls():
    blocks = [{**BELL, "type": "server_tool_use"}, {"type": "redacted_thinking", "data": "c2ln"}]
    for reply in both([*blocks, {"type": "text", "text": "Yes."}], {"stop_reason": "end_turn"}):
        response = await read(ANTHROPIC, reply)
        assert (response.content, response.reasoning, response.tool_calls) == ("Yes.", "", ())


async def test_an_answer_marked_as_malformed_is_an_error_that_keeps_its_usage():
    for reply in both([BELL], {"stop_reason": "schema_enforcement_failed"}):
        error = await failure(ANTHROPIC, reply)
        cause = error.__cause__ if isinstance(error, StreamInterruptedError) else error
        assert (type(cause), error.attempts[0].usage) == (InvalidResponseError, Usage(11, 7))


async def test_an_overloaded_event_is_a_529():
    error = await failure(ANTHROPIC, [*ANTHROPIC.opening(), ANTHROPIC.error_frame()])
    assert (type(error), error.status, error.code) == (UnavailableError, 529, "overloaded_error")
