"""`max_context_tokens` inside one tool loop."""

import asyncio
from itertools import pairwise

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmclient import (
    Approved,
    Assistant,
    ChatMessage,
    ConfigurationError,
    ContextLengthError,
    LlmClient,
    ProviderTimeoutError,
    ToolCall,
    tool,
)
from llmclient.testing import FakeProvider
from tests.assistant.scripts import CHECKERS, reply_to, results
from tests.support.calls import codes
from tests.support.checkers import problems
from tests.support.scripted import Call, Think

HI, CLEARED = ChatMessage("user", "Hi"), "[This result was cleared to save space.]"


async def read(size: int, letter: str = "x") -> str:
    return letter * size


def reads(*sizes, letter="x"):
    return [ToolCall("", "read", {"size": size, "letter": letter}) for size in sizes]


def looping(steps, **options):
    fake = FakeProvider([*steps, "Yes.", "Again."])
    return Assistant(LlmClient(fake), **{"tools": [read], "max_steps": 500, **options}), fake


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 2000), min_size=1, max_size=3), min_size=1, max_size=12),
    st.integers(400, 3000),
    st.sampled_from("xé🌊"),
    st.sampled_from([None, lambda messages: "Little.", lambda messages: '"Much"\n' * 2000]),
)
def test_every_request_is_within_the_limit_and_the_history_is_whole(steps, limit, letter, summarize):
    script = [reads(*sizes, letter=letter) for sizes in steps]
    assistant, fake = looping(script, max_context_tokens=limit, summarize=summarize)
    reply = asyncio.run(assistant.reply([HI]))
    assert max(response.usage.input_tokens for response in reply.responses) <= limit
    assert "history_over_limit" not in codes(reply)
    assert [result.text for result in results(reply.messages)] == [letter * n for s in steps for n in s]
    for request, turn in zip(fake.requests[1:], reply.messages[::2], strict=False):
        assert (request.messages[0], request.messages[-2].tool_calls) == (HI, turn.tool_calls)


async def test_old_results_are_cleared_in_blocks_and_the_newest_is_whole():
    assistant, fake = looping([reads(400)] * 24, max_context_tokens=2000)
    reply = await assistant.reply([HI])
    assert codes(reply) == ["history_results_cleared"]
    texts = [result.text for result in results(fake.requests[-1].messages)]
    assert texts == [CLEARED] * texts.count(CLEARED) + ["x" * 400] * (24 - texts.count(CLEARED))
    prompts = [request.messages for request in fake.requests]
    assert sum(new[: len(old)] != old for old, new in pairwise(prompts)) == 1


async def test_the_next_reply_sends_the_loop_as_it_was_last_sent():
    assistant, fake = looping([reads(400)] * 60, max_context_tokens=1000)
    reply = await assistant.reply([HI])
    assert "history_steps_dropped" in codes(reply)
    await assistant.reply([HI, *reply.messages, HI])
    last, following = fake.requests[-2:]
    assert following.messages == [*last.messages, reply.messages[-1], HI]
    assert results(last.messages)[0].text.startswith("[Earlier steps were left out to save space.]\n")


async def test_only_the_long_one_of_the_newest_results_is_cut():
    assistant, fake = looping([reads(10), reads(7000, 300)], max_context_tokens=1000)
    assert codes(await assistant.reply([HI])) == ["history_results_cut"]
    old, long, short = results(fake.requests[-1].messages)
    assert (old.text, short.text, 3000 < len(long.text) < 4000) == ("x" * 10, "x" * 300, True)


async def test_a_cleared_result_still_says_that_its_call_was_edited():
    edits = tool(read, approval=lambda call: Approved({"size": 2000}))
    assistant, fake = looping([reads(1)] * 2, tools=[edits], max_context_tokens=1000)
    await assistant.reply([HI])
    notice = '[The approver changed the arguments of this call to {"size":2000}]\n'
    assert results(fake.requests[-1].messages)[0].text == notice + CLEARED


@pytest.mark.parametrize("summarize", [None, lambda messages: "Little."])
async def test_every_format_takes_what_is_left(scripted, wire, stream, summarize):
    steps = [[Think("Hm.", "c2ln"), Call(f"c{n}", "read", {"size": 500})] for n in range(12)]
    assistant, server = scripted(*steps, "Yes.", wire=wire, tools=[read], max_steps=20)
    reply = await reply_to(assistant, [HI], stream, max_context_tokens=350, summarize=summarize)
    assert ("history_summarized" if summarize else "history_steps_dropped") in codes(reply)
    assert [problems(CHECKERS[wire], request.json, "test-model") for request in server.requests] == [[]] * 13


async def test_a_summariser_gets_the_question_its_last_summary_and_the_old_steps():
    async def summarize(messages):
        seen.append(messages)
        return f"Summary\n{len(seen)}."

    seen = []
    assistant, fake = looping([reads(1000)] * 7, max_context_tokens=1000, summarize=summarize)
    reply = await assistant.reply([HI])
    notice = '[Earlier steps were left out to save space. A summary of them: "Summary\\n{}."]\n' + "x" * 1000
    assert seen[0] == [HI, *reply.messages[:6]]
    assert [result.text for result in results(seen[1])] == [notice.format(1), "x" * 1000, "x" * 1000]
    assert [result.text for result in results(fake.requests[-1].messages)] == [notice.format(2)]
    await assistant.reply([HI, *reply.messages, HI])
    assert len(seen) == 2  # A finished loop is not paid for again.


async def stalls(messages):
    await anyio.sleep_forever()


@pytest.mark.parametrize(
    ("summarize", "kind"),
    [
        (lambda m: 1 / 0, ZeroDivisionError),
        (lambda m: None, ConfigurationError),
        (stalls, ProviderTimeoutError),
    ],
)
async def test_a_summariser_that_fails_loses_no_step(summarize, kind):
    assistant, _ = looping([reads(2000)] * 2, max_context_tokens=1000, summarize=summarize)
    with pytest.raises(kind) as caught:
        await assistant.reply([HI], total_timeout=1 if summarize is stalls else None)
    assert len(results(caught.value.messages)) == 2


async def test_a_provider_that_finds_a_loop_too_long_gets_it_with_results_cleared():
    assistant, fake = looping([*[reads(1000)] * 3, ContextLengthError])
    assert (await assistant.reply([HI])).content == "Yes."
    assert [result.text for result in results(fake.requests[-1].messages)] == [CLEARED, CLEARED, "x" * 1000]
