"""Approval functions, and an approver's own arguments."""

import asyncio
import enum
import functools
from decimal import Decimal

import anyio
import pytest
from pydantic import BaseModel

from llmclient import (
    Approved,
    ChatMessage,
    Denied,
    InvalidRequestError,
    Tenant,
    Tool,
    ToolContext,
    ToolResult,
    dump_messages,
    load_messages,
    tool,
)
from tests.assistant.scripts import CHECKERS, Ledger, on_both_loops, reply_to, results
from tests.support.calls import codes
from tests.support.checkers import problems
from tests.support.scripted import Call, Think

HI, OBAN, WICK = ChatMessage("user", "Hi"), Call("a", "book"), Call("b", "book", {"port": "Wick"})
EDITED = '[The approver changed the arguments of this call to {"port":"Leith"}]\n'


def is_far(call):
    return call.arguments["port"] == "Wick"


async def is_far_async(call):
    return is_far(call)


@pytest.mark.parametrize("rule", [is_far, is_far_async, lambda call: is_far_async(call)])
async def test_a_function_picks_the_calls_that_wait(scripted, stream, rule):
    ledger = Ledger()
    assistant, _ = scripted([OBAN, WICK], "Yes.", tools=[tool(ledger.book, approval=rule)])
    reply = await reply_to(assistant, [HI], stream)
    assert ([call.id for call in reply.pending], ledger.booked) == (["b"], ["Oban"])
    await reply_to(assistant, [HI, *reply.messages], stream, decisions={"b": True})
    assert ledger.booked == ["Oban", "Wick"]


class Speed(enum.Enum):
    FAST = "fast"


class Cargo(BaseModel):
    tons: int = 5


async def test_it_judges_the_values_that_the_tool_would_get(scripted):
    def ship(
        key, to: str, /, context: ToolContext, force: bool, fee: Decimal, cargo: Cargo, own, speed=Speed.FAST
    ):
        return cargo.tons

    def rule(call, context):
        seen.append((dict(call.arguments), context.tenant.id, context.deps))
        call.arguments.pop("to")
        return False

    seen, written = [], {"to": "Oban", "force": "yes", "fee": "19.90", "cargo": {}}
    ships = tool(functools.partial(ship, "secret", own="secret"), approval=rule)
    assistant, _ = scripted(Call("a", "ship", written), "Yes.", tools=[ships])
    reply = await assistant.reply("Hi", tenant=Tenant("acme"), deps=7)
    validated = {"to": "Oban", "force": True, "fee": Decimal("19.90"), "cargo": {"tons": 5}, "speed": "fast"}
    assert seen == [(validated, "acme", 7)]
    assert (reply.messages[0].tool_calls[0].arguments, results(reply.messages)[0].text) == (written, "5")


async def test_a_function_that_forgets_to_return_lets_nothing_through(scripted):
    ledger = Ledger()
    assistant, _ = scripted(OBAN, tools=[tool(ledger.book, approval=lambda call: None)])
    assert ((await assistant.reply("Hi")).finish_reason, ledger.booked) == ("input_required", [])


async def stalls(call):
    await anyio.sleep_forever()


@pytest.mark.parametrize("rule", [lambda call: 1 / 0, stalls, lambda call: Approved({"harbour": "Leith"})])
async def test_a_function_that_fails_lets_nothing_through(scripted, caplog, rule):
    ledger = Ledger()
    assistant, _ = scripted(OBAN, tools=[tool(ledger.book, approval=rule, timeout=0.05)])
    assert ((await assistant.reply("Hi")).finish_reason, ledger.booked) == ("input_required", [])
    assert "the approval function of book failed" in caplog.text


@pytest.mark.parametrize(
    ("decision", "text", "booked"),
    [
        (Approved(), "Booked.", ["Oban"]),
        (Approved({"port": "Oban"}), "Booked.", ["Oban"]),
        (Approved({"port": "Leith"}), EDITED + "Booked.", ["Leith"]),
        (Denied("No."), "The call was denied, and did not run. Reason: No.", []),
        (ToolResult("", "By phone."), "By phone.", []),
    ],
)
async def test_a_function_may_decide_on_the_spot(scripted, decision, text, booked):
    ledger = Ledger()
    assistant, _ = scripted(OBAN, "Yes.", tools=[tool(ledger.book, approval=lambda call: decision)])
    assert (results((await assistant.reply("Hi")).messages)[0].text, ledger.booked) == (text, booked)


async def test_a_tool_with_no_function_waits_whatever_the_rule_says(scripted):
    assistant, _ = scripted(Call("a", "upload", {}), tools=[Tool("upload", approval=lambda call: False)])
    assert (await assistant.reply("Hi")).finish_reason == "input_required"


@on_both_loops
async def test_closing_a_stream_ends_the_wait_for_the_function(scripted):
    async def rule(call):
        group.start_soon(stream.aclose)
        await anyio.sleep_forever()

    assistant, _ = scripted(OBAN, tools=[tool(Ledger().book, approval=rule)])
    async with anyio.create_task_group() as group, assistant.reply_stream("Hi") as stream:
        assert [event.type async for event in stream] == ["tool_call"]
    assert results(stream.messages) == [ToolResult("a", "The call did not run.", True)]


async def test_a_cancellation_during_the_function_leaves_a_history_that_can_go_on(scripted):
    async def rule(call):
        task.cancel()
        await anyio.sleep_forever()

    assistant, _ = scripted(OBAN, tools=[tool(Ledger().book, approval=rule)])
    with pytest.raises(asyncio.CancelledError) as caught:
        await (task := asyncio.create_task(assistant.reply("Hi")))
    assert results(caught.value.messages) == [ToolResult("a", "The call did not run.", True)]


async def test_an_edit_leaves_the_signed_turn_alone_and_tells_the_model(scripted, wire, stream):
    ledger = Ledger()
    turn = [Think("Hm.", "c2ln"), OBAN]
    assistant, server = scripted(turn, "Yes.", wire=wire, tools=[tool(ledger.book, approval=True)])
    paused = await assistant.reply([HI])
    history, [call] = load_messages(dump_messages([HI, *paused.messages])), paused.pending
    await reply_to(assistant, history, stream, decisions={call.id: True})
    edit = {call.id: Approved({"port": "Leith"})}
    reply = await reply_to(assistant, history, stream, decisions=edit, max_result_bytes=7)
    assert (ledger.booked, "arguments_edited" in codes(reply)) == (["Oban", "Leith"], True)
    assert results(reply.messages) == [ToolResult(call.id, EDITED + "Booked.")]
    plain, edited = server.requests[1:]
    assert problems(CHECKERS[wire], edited.json, "test-model") == []
    assert edited.body.replace(dump_text(EDITED), b"") == plain.body


def dump_text(text):
    return text.replace('"', '\\"').replace("\n", "\\n").encode()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "port: Field required"),
        ({"port": 7}, "port: Input should be a valid string"),
        ({"port": "Leith", "fee": 1}, "fee: No such argument"),
        ({"port": object()}, "are not JSON"),
        ('{"port": "Leith"}', "must be a dict"),
    ],
)
async def test_a_wrong_edit_runs_nothing_and_can_be_put_right(scripted, arguments, cause):
    ledger = Ledger()
    assistant, _ = scripted([OBAN, WICK], "Yes.", tools=[tool(ledger.book, approval=True)])
    history = [HI, *(await assistant.reply([HI])).messages]
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        await assistant.reply(history, decisions={"a": True, "b": Approved(arguments)})
    assert (ledger.booked, list(caught.value.messages)) == ([], [])
    await assistant.reply(history, decisions={"a": False, "b": Approved({"port": "Leith"})})
    assert ledger.booked == ["Leith"]
