"""Typed output: a valid object or an error, on every adapter."""

import json
import math
import time
from decimal import Decimal

import pydantic_core
import pytest
from pydantic import BaseModel, Field

from llmclient import InvalidRequestError, LlmClient, OutputValidationError
from tests.support.calls import ask, codes
from tests.support.canned import canned
from tests.support.checkers import problems
from tests.support.formats import CHAT
from tests.support.scripted import Call, preview, results, says, tide, turns, user


class Review(BaseModel):
    title: str
    stars: int = Field(ge=1, le=5)


GOOD, BAD = '{"title": "Fine", "stars": 4}', '{"title": "Fine", "stars": 9}'
FINE = Review(title="Fine", stars=4)


@pytest.mark.parametrize("text", [GOOD, f"```json\n{GOOD}\n```\n"])
async def test_an_answer_becomes_the_type(serve, wire, stream, text):
    async with LlmClient(wire.provider(serve(wire.answer(text[:9], text[9:])))) as client:
        response = await ask(client, stream=stream, output=Review)
    assert (response.output, response.content) == (FINE, text)


async def test_an_invalid_answer_is_asked_for_again_with_its_errors(serve, wire):
    server, prompt = serve(wire.answer(BAD), wire.answer(GOOD)), [user("Rate it.")]
    async with LlmClient(wire.provider(server)) as client:
        response = await client.generate(prompt, output=Review)
    assert (response.output, prompt) == (FINE, [user("Rate it.")])
    assert [type(attempt.error) for attempt in response.attempts] == [OutputValidationError, type(None)]
    again = server.requests[1].json
    assert "stars: Input should be less than or equal to 5" in str(turns(again)[-1])
    assert BAD in str(turns(again)[-2])
    assert problems(wire.adapter.format, again) == []


@pytest.mark.parametrize("retries", [0, 1, 2])
async def test_then_the_chain_moves_on_with_the_original_prompt(serve, wire, retries):
    first, second = serve(wire.answer("Four stars!")), serve(CHAT.answer(GOOD))
    async with LlmClient([wire.provider(first), CHAT.provider(second)]) as client:
        assert (await client.generate("Hi", output=Review, output_retries=retries)).output == FINE
    assert len(first.requests) == retries + 1
    assert b"Four stars!" not in second.requests[0].body


@pytest.mark.parametrize("text", [BAD, "null", "{}"])
async def test_the_end_is_an_error_that_holds_the_answer(serve, wire, stream, text):
    async with LlmClient(wire.provider(serve(wire.answer(text)))) as client:
        with pytest.raises(OutputValidationError) as raised:
            await ask(client, stream=stream, output=Review)
    assert raised.value.response.content == text
    assert raised.value.errors


async def test_a_truncated_answer_is_not_trusted_or_asked_for_again(serve, wire, stream):
    server = serve(says(wire, "12", cut=True))
    async with LlmClient(wire.provider(server)) as client:
        with pytest.raises(OutputValidationError, match="cut short"):
            await ask(client, stream=stream, output=int)
    assert len(server.requests) == 1


async def test_a_refusal_is_not_asked_for_again(serve, stream):
    server = serve(CHAT.stream([CHAT.chunk({"refusal": "I cannot."}), *CHAT.closing("")]))
    async with LlmClient(CHAT.provider(server)) as client:
        with pytest.raises(OutputValidationError, match="refused") as raised:
            await ask(client, stream=stream, output=Review)
    assert (raised.value.response.content, len(server.requests)) == ("I cannot.", 1)


async def test_a_stream_can_restart_after_an_invalid_answer(serve, wire):
    async with LlmClient(wire.provider(serve(wire.answer(BAD), wire.answer(GOOD)))) as client:
        assert (await ask(client, stream=True, output=Review, on_interrupt="restart")).output == FINE


async def test_tool_calls_come_first_and_the_output_after(serve, wire, stream):
    server = serve(says(wire, Call("a")), wire.answer(GOOD))
    async with LlmClient(wire.provider(server)) as client:
        first = await ask(client, stream=stream, tools=[tide], output=Review)
        second = await ask(
            client, [user("Hi"), first.message, results(first)], stream, tools=[tide], output=Review
        )
    assert (first.finish_reason, first.output, second.output) == ("tool_calls", None, FINE)
    assert all(b"stars" in request.body and request.json["tools"] for request in server.requests)


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (list[int], "[1, 2]", [1, 2]),
        (bool, "false", False),
        (Review | int, GOOD, FINE),
        (Decimal, '"0.10000000000000000001"', Decimal("0.10000000000000000001")),
        (dict[str, int], '{"value": 1}', {"value": 1}),
        ({"type": "array", "items": {"type": "string"}}, '["a"]', ["a"]),
    ],
)
async def test_roots_of_every_kind(serve, wire, stream, output, text, value):
    server = serve()
    adapter = wire.provider(server)
    wrapped = "schema_wrapped" in codes(preview(adapter, output=output))
    server.script(wire.answer(f'{{"value": {text}}}' if wrapped else text))
    async with LlmClient(adapter) as client:
        assert (await ask(client, stream=stream, output=output)).output == value


async def test_a_json_schema_is_checked_in_full(serve, wire):
    schema = {
        "type": "object",
        "properties": {"tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True}},
    }
    async with LlmClient(wire.provider(serve(wire.answer('{"tags": ["a", "a"]}')))) as client:
        with pytest.raises(OutputValidationError, match=r"tags: .*non-unique"):
            await client.generate("Hi", output=schema)


@pytest.mark.parametrize(
    ("output", "why"),
    [
        (LlmClient, "must be a type or a JSON schema"),
        ("json", "must be a type or a JSON schema"),
        (5, "must be a type or a JSON schema"),
        ({"type": "text"}, "not a valid JSON schema"),
        ({"items": {"$ref": "#/$defs/Gone"}}, "leads nowhere"),
        ({"items": {"$ref": "other.json"}}, "leads nowhere"),
    ],
)
def test_a_bad_output_is_refused_before_sending(output, why):
    with pytest.raises(InvalidRequestError, match=why):
        preview(CHAT.adapter, output=output)


async def partials(adapter, output):
    async with LlmClient(adapter) as client, client.generate_stream("Hi", output=output) as stream:
        return [event.value async for event in stream if event.type == "partial"]


async def test_partials_grow_to_the_whole_object(serve, wire):
    server = serve(wire.answer('{"title": "Fi', 'ne", "sta', 'rs": 4}'))
    assert await partials(wire.provider(server), Review) == [
        {"title": "Fi"},
        {"title": "Fine"},
        FINE.model_dump(),
    ]


async def test_partials_are_unwrapped(serve):
    server = serve(CHAT.answer('{"val', 'ue": ["a"', ', "bcd"]}'))
    assert await partials(CHAT.provider(server), list[str]) == [["a"], ["a", "bcd"]]


@pytest.mark.parametrize("rows", [500, 5000])
async def test_the_work_of_partials_is_linear(monkeypatch, rows):
    """Counts the characters parsed. The clock moves only while parsing, since idle time earns parses."""
    parsed, parse = [], pydantic_core.from_json
    monkeypatch.setattr(
        pydantic_core, "from_json", lambda text, **more: parsed.append(len(text)) or parse(text, **more)
    )
    started = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: started + math.fsum(parsed) * 1e-9)
    value = [f"row {number}" for number in range(rows)]
    text = json.dumps({"value": value})
    seen = await partials(
        canned(CHAT.adapter, CHAT.frames(*(text[i : i + 8] for i in range(0, len(text), 8)))), list[str]
    )
    assert seen[-1] == value
    assert len(seen) > 30
    assert len(text) <= sum(parsed) < 20 * len(text)
