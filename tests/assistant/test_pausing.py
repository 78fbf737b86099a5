"""Approvals, and tools with no function."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from pydantic import BaseModel

from llmclient import (
    ChatMessage,
    Denied,
    InvalidRequestError,
    Tool,
    ToolResult,
    UnavailableError,
    dump_messages,
    load_messages,
    to_openai,
    tool,
)
from tests.assistant.scripts import CHECKERS, Ledger, reply_to, results, sent, tide
from tests.support.checkers import problems
from tests.support.formats import CHAT, FORMATS
from tests.support.scripted import Call, Think, says

HI, BOOK = ChatMessage("user", "Hi"), Call("a", "book")


class Form(BaseModel):
    port: str


@pytest.fixture
def ledger():
    return Ledger()


@pytest.fixture
def asking(scripted, ledger):
    tools = [tool(ledger.book, approval=True), tide, Tool("upload"), Form]
    return lambda *turns, **more: scripted(*turns, tools=tools, **more)


async def paused(assistant, **options):
    """The history after a reply that must pause."""
    reply = await reply_to(assistant, [HI], **options)
    assert reply.finish_reason == "input_required"
    return [HI, *reply.messages]


async def test_a_pause_runs_the_other_calls_and_claims_no_progress_on_its_own(asking, ledger):
    assistant, server = asking([BOOK, Call("b"), Call("c", "upload", {})])
    *seen, done = [event async for event in assistant.reply_stream("Hi") if event.type != "tool_call"]
    assert [(event.call_id, event.state) for event in seen[:2]] == [("b", "started"), ("b", "completed")]
    assert [(event.type, event.call.id) for event in seen[2:]] == [("input_required", id) for id in "ac"]
    assert done.response.pending == tuple(event.call for event in seen[2:])
    assert results(done.response.messages) == [ToolResult("b", "06:10 at Oban")]
    assert (ledger.booked, len(server.requests)) == ([], 1)


@pytest.mark.parametrize(
    ("decision", "result"),
    [
        (True, ToolResult("a", "Booked.")),
        (False, ToolResult("a", "The call was denied, and did not run.", True)),
        (
            Denied("Too dear."),
            ToolResult("a", "The call was denied, and did not run. Reason: Too dear.", True),
        ),
        (ToolResult("", {"by": "phone"}), ToolResult("a", '{"by":"phone"}')),
    ],
)
async def test_a_decision_resumes_it(asking, ledger, stream, decision, result):
    assistant, server = asking([BOOK, Call("b")], "Yes.")
    history = to_openai(await paused(assistant, stream=stream))
    reply = await reply_to(assistant, history, stream, decisions={"a": decision})
    assert (reply.content, reply.pending, results(reply.messages)) == ("Yes.", (), [result])
    assert ledger.booked == (["Oban"] if decision is True else [])
    assert [turn.get("tool_call_id") for turn in server.requests[1].json["messages"]] == [
        None,
        None,
        "a",
        "b",
    ]


@pytest.mark.parametrize(("first", "second"), list(pairwise([*FORMATS, FORMATS[0]])), ids=repr)
async def test_a_pause_survives_storage_a_new_process_and_another_provider(asking, serve, first, second):
    assistant, _ = asking([Think("Hm.", "c2ln"), Call("fn.book:0", "book"), Call("b")], wire=first)
    stored = dump_messages(await paused(assistant))
    other = serve(says(second, "Yes."))
    command = [
        sys.executable,
        "-m",
        "tests.assistant.resume",
        second.adapter.__name__,
        other.url + second.suffix,
    ]
    done = subprocess.run(
        command, input=stored, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert [turn.text for turn in load_messages(done.stdout)] == ["Booked.", "Yes."]
    [request] = other.requests
    assert problems(CHECKERS[second], request.json, "test-model") == []
    assert request.body.count(b"Booked.") == request.body.count(b"06:10 at Oban") == 1


async def test_calls_may_be_decided_one_at_a_time(asking, ledger):
    assistant, server = asking([BOOK, Call("b", "Form")], "Yes.")
    history = await paused(assistant)
    reply = await assistant.reply(history, decisions={"a": True})
    assert ([call.id for call in reply.pending], len(server.requests)) == (["b"], 1)
    reply = await assistant.reply(history + reply.messages, decisions={"b": ToolResult("b", "Filled in.")})
    assert (reply.content, ledger.booked) == ("Yes.", ["Oban"])


async def test_a_new_user_turn_denies_what_is_pending(asking, ledger, stream, wire):
    assistant, server = asking([BOOK, Call("b"), Call("c", "upload", {})], "Yes.", wire=wire)
    history = [*await paused(assistant), ChatMessage("user", "Never mind.")]
    reply = await reply_to(assistant, history, stream)
    denial = "The call was denied, and did not run. Reason: "
    denial += "The user wrote a new message instead of deciding on it."
    assert [(result.text, result.is_error) for result in results(reply.messages)] == [(denial, True)] * 2
    assert (reply.content, reply.pending) == ("Yes.", ())
    late = {results(reply.messages)[0].call_id: True}
    await assistant.reply([*history, *reply.messages, HI], decisions=late)
    assert ledger.booked == []
    assert [problems(CHECKERS[wire], request.json, "test-model") for request in server.requests] == [[]] * 3


async def test_a_decision_wins_over_a_new_user_turn_which_follows_the_result(asking, ledger):
    assistant, server = asking(BOOK, "Yes.")
    history = [*await paused(assistant), ChatMessage("user", "Go ahead.")]
    await assistant.reply(history, decisions={"a": True})
    assert sent(server)[2:] == [("tool", "Booked."), ("user", "Go ahead.")]


@pytest.mark.parametrize("blank", [" ", [" "]])
async def test_turns_in_which_the_user_says_nothing_deny_nothing(asking, blank):
    assistant, _ = asking(BOOK)
    turns = [ChatMessage("user", blank), ChatMessage("system", "Be brief.")]
    reply = await assistant.reply([*await paused(assistant), *turns])
    assert [call.id for call in reply.pending] == ["a"]


async def test_a_forced_choice_holds_for_the_turn_that_denied_a_call(asking):
    assistant, server = asking(BOOK, Call("b"), "Yes.")
    await assistant.reply([*await paused(assistant), HI], tool_choice="required")
    assert [request.json.get("tool_choice", "auto") for request in server.requests[1:]] == [
        "required",
        "auto",
    ]


async def test_a_call_whose_result_was_lost_is_not_said_not_to_have_run(scripted, ledger):
    assistant, _ = scripted(BOOK, "Yes.", tools=[ledger.book])
    call = (await assistant.reply([HI])).messages[0]
    [result] = results((await assistant.reply([HI, call, HI])).messages)
    assert (result.text, ledger.booked) == (
        "The call has no result. It may still have taken effect.",
        ["Oban"],
    )


async def test_an_unanswered_call_in_a_history_never_runs_unasked(scripted, ledger):
    assistant, _ = scripted(BOOK, "Yes.", tools=[ledger.book])
    call = (await assistant.reply([HI])).messages[0]
    assert (await assistant.reply([HI, call])).pending == call.tool_calls
    assert ledger.booked == ["Oban"]


async def test_a_retry_with_the_same_decisions_runs_nothing_again(asking, ledger):
    assistant, _ = asking(BOOK, CHAT.failure(503), "Yes.")
    history = await paused(assistant)
    with pytest.raises(UnavailableError) as caught:
        await assistant.reply(history, decisions={"a": True})
    reply = await assistant.reply(history + caught.value.messages, decisions={"a": True})
    assert (reply.content, ledger.booked) == ("Yes.", ["Oban"])


async def test_an_old_decision_does_not_approve_a_new_call_that_was_given_the_same_id(asking, ledger):
    assistant, _ = asking(BOOK, Call("a", "book", {"port": "Wick"}))
    history = await paused(assistant)
    stream = assistant.reply_stream(history, decisions={"a": True})
    [announced] = [event.call async for event in stream if event.type == "tool_call"]
    again = await assistant.reply(history + stream.messages, decisions={"a": True})
    assert again.pending == stream.response.pending == (announced,)
    assert ledger.booked == ["Oban"]


@pytest.mark.parametrize("name", ["book", "Form"])
async def test_nobody_is_asked_about_invalid_arguments(asking, name):
    assistant, _ = asking(Call("a", name, {}), "Yes.")
    reply = await assistant.reply("Hi")
    assert (reply.content, results(reply.messages)[0].is_error) == ("Yes.", True)


@pytest.mark.parametrize(
    ("decisions", "cause"),
    [
        ({"a": True, "z": True}, "'z', which is not in the history"),
        ({"a": "no"}, "must be True, Denied"),
        ({"a": 1}, "must be True, Denied"),
        ({"a": True, "b": True}, "'upload' has no function"),
        (["a"], "must be a dict"),
    ],
)
async def test_a_bad_decision_runs_nothing(asking, ledger, decisions, cause):
    assistant, server = asking([BOOK, Call("b", "upload", {})])
    history = await paused(assistant)
    with pytest.raises(InvalidRequestError, match=cause):
        await assistant.reply(history, decisions=decisions)
    assert (ledger.booked, len(server.requests)) == ([], 1)
