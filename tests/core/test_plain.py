import json
import pickle
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from llmclient import (
    AllProvidersFailedError,
    InvalidRequestError,
    LlmClient,
    Media,
    Price,
    Reasoning,
    Response,
    StreamInterruptedError,
    ToolCall,
    UnavailableError,
)
from tests.support.calls import ask
from tests.support.hooks import fake_of


class Order(BaseModel):
    price: Decimal
    day: date = Field(alias="orderDay")


def through_json(value):
    return json.loads(json.dumps(value.to_dict(), allow_nan=False))


async def test_a_response_comes_back_whole_with_its_failures_and_cost(serve, wire, stream):
    server = serve(wire.failure(500), wire.answer("Héllo"))
    client = LlmClient([wire.provider(server)] * 2, prices={"test-model": Price("0.3", 7)})
    response = await ask(client, "Hi", stream, metadata={"user": 1})
    again = Response.from_dict(through_json(response))
    assert again == response == pickle.loads(pickle.dumps(response))
    assert again.cost == response.cost > 0
    error = again.attempts[0].error
    assert (type(error), str(error)) == (UnavailableError, str(response.attempts[0].error))


async def test_parts_and_typed_output_go_through_json():
    parts = [Reasoning("Hm."), "See.", ToolCall.parse("c", "f", '{"n": 1.50}')]
    client = LlmClient(fake_of(parts, '{"price": 19.90, "orderDay": "2026-01-02"}'))
    first = await client.generate("Hi", metadata={"when": date(2026, 1, 2), "who": object()})
    first = first.replace(
        message=type(first.message)("assistant", [*first.message.parts, Media("image/png", b"\xff")])
    )
    assert Response.from_dict(through_json(first)).message == first.message
    typed = await client.generate("Hi", output=Order)
    assert through_json(typed)["output"] == {"price": "19.90", "orderDay": "2026-01-02"}
    assert Response.from_dict(through_json(typed), output=Order).output == typed.output


async def test_raw_is_the_body_and_a_stream_keeps_frames_on_request(serve, wire):
    client = LlmClient(wire.provider(serve(wire.answer("a", "b"))))
    assert (await ask(client)).raw == wire.whole("ab")
    assert (await ask(client, stream=True)).raw is None
    frames = (await ask(client, stream=True, keep_frames=True)).raw
    assert len(frames) > 2 and '"b"' in json.dumps(frames)


async def test_events_and_errors_go_through_json():
    broken = fake_of(["a", UnavailableError("cut")], ["a", UnavailableError("cut")])
    stream = LlmClient([broken, fake_of("b")]).generate_stream("Hi", on_interrupt="restart")
    text, restart, _, done = [through_json(event) async for event in stream]
    assert text == {"type": "text", "text": "a"} and restart["error"]["type"] == "UnavailableError"
    assert Response.from_dict(done["response"]).content == "b"
    with pytest.raises(StreamInterruptedError) as caught:
        await ask(LlmClient(broken), stream=True)
    assert through_json(caught.value)["partial"]["content"] == "a"
    failed = through_json(AllProvidersFailedError([UnavailableError("x", status=503)]))
    assert (failed["retryable"], failed["errors"][0]["status"]) == (True, 503)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "upgrade llmclient"),
        ({"version": None}, "not a dict written by"),
        ({"usage": "many"}, "damaged"),
        ({"message": {"role": "robot"}}, "damaged"),
        ({"attempts": [{}]}, "damaged"),
    ],
)
def test_a_damaged_dict_is_named(change, message):
    with pytest.raises(InvalidRequestError, match=message):
        Response.from_dict(Response.from_content("Hi").to_dict() | change)
