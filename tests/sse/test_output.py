"""Typed output for a browser."""

from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from llmclient import Assistant, InvalidRequestError, LlmClient, Tool, ToolCall, to_sse
from llmclient.testing import FakeProvider
from tests.sse.reading import read


class Booking(BaseModel):
    port_name: str = Field(alias="portName")
    day: date
    price: Decimal
    berths: int = 1


PIECES = ['{"portName": "Ob', 'an\\n\\nevent: done", "day": "2027-01-02", ', '"price": 19.90}']
WHOLE = {"portName": "Oban\n\nevent: done", "day": "2027-01-02", "price": "19.90", "berths": 1}


@pytest.mark.parametrize("start", [lambda c: c.generate_stream, lambda c: Assistant(c).reply_stream])
async def test_partial_values_and_the_valid_object(start):
    stream = start(LlmClient(FakeProvider([PIECES])))("Hi", output=Booking)
    *events, done = await read(to_sse(stream, output=True))
    assert next(event for event in events if event["type"] == "partial")["value"] == {"portName": "Ob"}
    assert done == {"type": "done", "finish_reason": "stop", "output": WHOLE}


async def test_an_invalid_answer_has_no_object():
    stream = LlmClient(FakeProvider(PIECES[0])).generate_stream("Hi", output=Booking)
    assert (await read(to_sse(stream, output=True)))[-1]["code"] == "invalid_answer"


async def test_a_pause_has_no_object():
    assistant = Assistant(LlmClient(FakeProvider(ToolCall("c", "upload", {}))), tools=[Tool("upload")])
    events = await read(to_sse(assistant.reply_stream("Hi", output=Booking), output=True))
    assert events[-1] == {"type": "done", "finish_reason": "input_required", "output": None}


def test_the_type_belongs_to_the_call():
    with pytest.raises(InvalidRequestError, match="give the type to the call"):
        to_sse(LlmClient(FakeProvider()).generate_stream("Hi"), output=Booking)
