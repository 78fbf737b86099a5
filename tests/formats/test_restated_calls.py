"""Tool calls arrive once and whole, with every digit, however a server restates them."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmclient import Assistant, ChatMessage, LlmClient, ToolCall, dump_messages, load_messages
from tests.formats.reading import calls, read
from tests.support.calls import codes
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, FORMATS, RESPONSES, named
from tests.support.scripted import Call, says, write
from tests.support.server import json_reply

VALUES = st.recursive(
    st.integers(0, 99) | st.text('a{}" ', max_size=3),
    lambda inner: st.dictionaries(st.sampled_from("xy"), inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.dictionaries(st.sampled_from("xyz"), VALUES, min_size=1)
HABITS = {
    "fragments": lambda pieces: pieces,
    "cumulative": lambda pieces: ["".join(pieces[: end + 1]) for end in range(len(pieces))],
    "whole again": lambda pieces: [*pieces, "".join(pieces)],
    "compact again": lambda pieces: [*pieces, json.dumps(json.loads("".join(pieces)), separators=",:")],
    "placeholder first": lambda pieces: ["{}", *pieces],
    "placeholder last": lambda pieces: [*pieces, "{}"],
}


def fragment(arguments, index=0, id=None, name=None):
    return CHAT.chunk(
        {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}
    )


def frames_of(wire, pieces):
    if wire is CHAT:
        return [fragment("", 0, "c1", "moor"), *map(fragment, pieces), CHAT.chunk({}, "tool_calls")]
    start = {"type": "tool_use", "id": "c1", "name": "moor", "input": {}}
    deltas = [named("content_block_delta", index=0, delta={"partial_json": piece}) for piece in pieces]
    return [named("content_block_start", index=0, content_block=start), *deltas, *wire.closing("")]


@pytest.mark.parametrize("wire", [CHAT, ANTHROPIC], ids=repr)
@pytest.mark.parametrize("habit", HABITS)
@given(arguments=ARGUMENTS, size=st.integers(2, 9))
async def test_arguments_are_whole_however_they_are_restated(wire, habit, arguments, size):
    text = json.dumps(arguments)
    pieces = HABITS[habit]([text[at : at + size] for at in range(0, len(text), size)])
    assert calls(await read(wire, frames_of(wire, pieces))) == [("moor", arguments)]


async def test_a_cut_call_is_never_repaired_into_a_whole_one():
    frames = [fragment('{"x":', 0, "c1", "moor"), fragment('{"x":1}'), CHAT.chunk({}, "length")]
    assert calls(await read(CHAT, frames)) == [("moor", None)]


@pytest.mark.parametrize("index", [0, None])
@pytest.mark.parametrize("name", [None, "moor"])
async def test_a_new_id_on_each_fragment_starts_no_new_call(index, name):
    pieces = [fragment(piece, index, f"id{n}", name) for n, piece in enumerate(['{"x"', ": 1", "}"])]
    response = await read(CHAT, [fragment("", index, "c1", "moor"), *pieces, CHAT.chunk({}, "tool_calls")])
    assert response.tool_calls == (ToolCall("c1", "moor", {"x": 1}),)


@pytest.mark.parametrize("id", ["c1", None])
async def test_a_named_placeholder_is_no_call_of_its_own(id):
    frames = [fragment("{}", 0, "c1", "moor"), fragment('{"x":1}', 0, id, "moor")]
    assert calls(await read(CHAT, [*frames, CHAT.chunk({}, "tool_calls")])) == [("moor", {"x": 1})]


async def test_calls_that_differ_in_a_last_digit_are_two():
    frames = [fragment(f'{{"x":0.1000000000000000000{n}}}', n, "c1", "moor") for n in (1, 2)]
    assert len((await read(CHAT, [*frames, CHAT.chunk({}, "tool_calls")])).tool_calls) == 2


async def test_a_call_that_is_restated_with_no_id_is_one_call():
    frames = [fragment('{"x":1}', 0, "c1", "moor"), fragment('{"x": 1}', 0, None, "moor")]
    assert calls(await read(CHAT, [*frames, CHAT.chunk({}, "tool_calls")])) == [("moor", {"x": 1})]


@pytest.mark.parametrize("wire", [*FORMATS, BEDROCK], ids=repr)
async def test_only_the_same_id_name_and_arguments_make_a_repeat(wire, stream):
    other = Call("a", "tide", {"port": "Wick"})
    whole, frames = write(wire, [Call("a"), Call("a"), Call("b"), other, other])
    response = await read(wire, frames if stream else whole)
    assert [call.arguments["port"] for call in response.tool_calls] == ["Oban", "Oban", "Wick"]
    assert len({call.id for call in response.tool_calls}) == 3
    assert codes(response) == ["call_repeated"] * 2


async def test_a_finished_item_with_no_arguments_has_those_of_its_deltas():
    item = {"type": "function_call", "call_id": "c1", "name": "moor", "arguments": ""}
    frames = [
        *(named("response.function_call_arguments.delta", output_index=0, delta=d) for d in ('{"x"', ":1}")),
        named("response.output_item.done", output_index=0, item=item),
        named("response.completed", response={"status": "completed", "output": [item]}),
    ]
    assert calls(await read(RESPONSES, frames)) == [("moor", {"x": 1})]


@pytest.mark.parametrize("wire", [*FORMATS, BEDROCK], ids=repr)
@pytest.mark.parametrize("digits", ["98765432109876.54321", "19.90"])
async def test_a_decimal_argument_keeps_its_digits(serve, wire, digits):
    paid = []

    def pay(amount: Decimal, rate: float, memo: str | None) -> str:
        paid.append((str(amount), rate))
        return "Paid."

    whole, _ = write(wire, [Call("a", "pay", {"amount": 7.25, "rate": 0.5, "memo": None})])
    reply = json_reply(whole)
    reply.body = reply.body.replace(b"7.25", digits.encode())
    async with LlmClient(wire.provider(server := serve(reply, says(wire, "Done.")))) as client:
        done = await Assistant(client, tools=[pay]).reply("Pay it.")
    assert paid == [(digits, 0.5)]
    assert digits.encode() in server.requests[1].body
    assert load_messages(dump_messages(done.messages)) == list(done.messages)


def test_a_call_with_edited_arguments_is_sent_as_edited():
    call = ToolCall.parse("a", "pay", '{"amount":1.10}')
    edited = ToolCall("a", "pay", {"amount": 2}, call.raw_arguments)
    assert (call.arguments_json, edited.arguments_json) == ('{"amount":1.10}', '{"amount":2}')
    assert ChatMessage("assistant", call).tool_calls[0].arguments == {"amount": 1.1}
