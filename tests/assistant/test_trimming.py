"""Trimming a history."""

import asyncio
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmclient import Assistant, ChatMessage, ContextLengthError, LlmClient, OpenAIChat, ToolCall, ToolResult
from tests.assistant.scripts import TOO_LONG, Ledger, conversation, reply_to, sent, system_sent
from tests.support.calls import codes
from tests.support.canned import canned
from tests.support.checkers import problems
from tests.support.formats import CHAT
from tests.support.scripted import Call

# An exchange: the length of its texts, and the number of calls in each of its steps.
SHAPES = st.lists(st.tuples(st.integers(0, 400), st.lists(st.integers(1, 3), max_size=2)), max_size=20)


def exchange(number, length, steps):
    text = f"{number}:{'x' * length}"
    turns = [ChatMessage("user", text)]
    for step, count in enumerate(steps):
        ids = [f"c{number}_{step}_{n}" for n in range(count)]
        turns.append(ChatMessage("assistant", [ToolCall(id, "tide", {}) for id in ids]))
        turns += [ChatMessage("tool", [ToolResult(id, text)]) for id in ids]
    return [*turns, ChatMessage("assistant", text)]


def offline(**limits):
    """An assistant, and the requests that it makes."""
    provider = canned(OpenAIChat, [json.dumps(CHAT.whole("Yes.")).encode()])
    return Assistant(LlmClient(provider), system="Own.", **limits), provider.engine.requests


@settings(max_examples=150)
@given(SHAPES, st.none() | st.integers(1, 40), st.none() | st.integers(1, 2500))
def test_the_newest_whole_exchanges_are_sent_within_the_limits(shapes, max_turns, max_tokens):
    exchanges = [*(exchange(n, *shape) for n, shape in enumerate(shapes)), [ChatMessage("user", "Newest.")]]
    history = [turn for turns in exchanges for turn in turns]
    assistant, requests = offline(max_turns=max_turns, max_context_tokens=max_tokens)
    reply = asyncio.run(assistant.reply(history))
    whole, unlimited = offline()
    untrimmed = asyncio.run(whole.reply(history))

    body, everything = json.loads(requests[0].body), json.loads(unlimited[0].body)["messages"]
    system, *kept = body["messages"]
    assert problems("openai-chat", body) == []
    assert system == {"role": "system", "content": "Own."}
    # An exchange that was over the limit by itself stays as it was last sent: see test_long_loops.py.
    is_compacted = bool(set(codes(reply)) - {"history_trimmed", "history_over_limit"})
    assert (kept == everything[-len(kept) :]) != is_compacted
    assert kept[0]["role"] == "user"
    assert len(kept) <= (max_turns or len(history))
    if reply.prompt_size.total > (max_tokens or untrimmed.prompt_size.total):
        assert (len(kept), "history_over_limit" in codes(reply)) == (1, True)
    fits = len(history) <= (max_turns or 10**6) and untrimmed.prompt_size.total <= (max_tokens or 10**6)
    assert (kept == everything[1:]) == (fits or not shapes) == (set(codes(reply)) <= {"history_over_limit"})


@settings(max_examples=15)
@given(st.lists(st.integers(20, 120), min_size=60, max_size=60), st.sampled_from(["turns", "tokens"]))
def test_the_prefix_lasts_for_many_turns_whoever_takes_each(lengths, limit):
    limits = {"max_turns": 40} if limit == "turns" else {"max_context_tokens": 1000}

    async def converse():
        history, prompts = [], []
        for number, length in enumerate(lengths):
            assistant, requests = offline(**limits)  # A new one for each turn, as on another worker.
            history.append(ChatMessage("user", f"{number}:{'x' * length}"))
            history += (await assistant.reply(history)).messages
            prompts.append(json.loads(requests[0].body)["messages"])
        return prompts

    pairs = enumerate(pairwise(asyncio.run(converse())))
    cuts = [turn for turn, (before, after) in pairs if after[: len(before)] != before]
    assert all(later - earlier >= 10 for earlier, later in pairwise([0, *cuts]))
    assert cuts or (limit == "tokens" and sum(lengths) < 4000)


async def test_a_dropped_exchanges_system_message_is_kept_once_and_gains_no_authority(scripted):
    assistant, server = scripted("Yes.", system="Own.", max_turns=2)
    rhyme, turns = ChatMessage("system", "Rhyme."), conversation(7)
    await assistant.reply([*turns[:2], rhyme, *turns[2:4], rhyme, *turns[4:]])
    assert system_sent(server) == "Own."
    assert sent(server)[1:] == [("user", "Turn 6.\n\n<instructions>Rhyme.</instructions>")]


async def test_a_user_turn_between_a_call_and_its_result_does_not_part_them(scripted):
    assistant, server = scripted("Yes.", max_turns=1)
    asked, call, result, _ = exchange(0, 0, [1])
    await assistant.reply([*conversation(2), asked, call, ChatMessage("user", "Hurry."), result])
    assert [role for role, _ in sent(server)] == ["user", "assistant", "tool", "user"]


async def test_a_blank_user_turn_never_opens_what_is_sent(scripted):
    assistant, server = scripted("Yes.", max_turns=6)
    turns = conversation(7)
    turns[4] = ChatMessage("user", " ")
    await assistant.reply(turns)
    assert sent(server) == [("user", "Turn 6.")]


async def test_results_that_grow_during_a_reply_push_old_exchanges_out(scripted):
    def read() -> str:
        return "x" * 2000

    assistant, server = scripted(Call("a", "read", {}), "Yes.", tools=[read], max_context_tokens=600)
    reply = await assistant.reply(conversation(41))
    assert len(sent(server, 0)) == 41
    assert [role for role, _ in sent(server)] == ["user", "assistant", "tool"]
    assert reply.prompt_size.total <= 600


async def test_a_prompt_refused_as_too_long_is_trimmed_and_sent_once_more(scripted, stream):
    ledger = Ledger()
    assistant, server = scripted(Call("a", "book"), TOO_LONG, "Yes.", system="Own.", tools=[ledger.book])
    reply = await reply_to(assistant, conversation(41), stream)
    refused, accepted = sent(server, 1), sent(server, 2)
    assert 10 < len(accepted) <= len(refused) / 2
    assert accepted == [refused[0], *refused[1 - len(accepted) :]]
    assert (reply.content, codes(reply), ledger.booked) == ("Yes.", ["history_trimmed"], ["Oban"])
    assert [attempt.outcome for attempt in reply.attempts] == ["answered", "failed", "answered"]


@pytest.mark.parametrize(("turns", "requests"), [(41, 2), (1, 1)])
async def test_a_prompt_that_stays_too_long_is_an_error(scripted, stream, turns, requests):
    assistant, server = scripted(TOO_LONG)
    with pytest.raises(ContextLengthError) as caught:
        await reply_to(assistant, conversation(turns), stream)
    assert len(server.requests) == len(caught.value.attempts) == requests


async def test_one_provider_of_a_failed_chain_is_enough_to_trim_for(serve):
    small, down = serve(TOO_LONG, CHAT.answer("Yes.")), serve(CHAT.failure(503))
    assistant = Assistant(LlmClient([CHAT.provider(small), CHAT.provider(down)], retries=0))
    assert codes(await assistant.reply(conversation(9))) == ["history_trimmed"]
