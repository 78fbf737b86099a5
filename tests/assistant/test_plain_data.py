"""Replies and their events as JSON."""

import json

from pydantic import BaseModel

from llmclient import Assistant, LlmClient, Price, Response, Tool, ToolCall, Usage
from llmclient.testing import FakeProvider
from tests.assistant.scripts import tide


class Tide(BaseModel):
    hour: int


def through_json(value):
    plain = value.to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    return plain


async def test_a_reply():
    fake = FakeProvider(
        [[ToolCall("a", "tide", {"port": "Oban"}), Usage(10, 0)], [Tide(hour=6), Usage(5, 0)]]
    )
    assistant = Assistant(LlmClient(fake, prices={"fake": Price(1_000_000, 0)}), tools=[tide])
    reply = await assistant.reply("Hi", output=Tide)
    plain = through_json(reply)
    assert (plain["version"], plain["output"], plain["finish_reason"]) == (1, {"hour": 6}, "stop")
    assert (plain["usage"]["input_tokens"], float(plain["cost"]), plain["provider"]) == (15, 15, "fake")
    assert [turn["role"] for turn in plain["messages"]] == ["assistant", "tool", "assistant"]
    assert [Response.from_dict(step, output=Tide) for step in plain["responses"]] == list(reply.responses)


async def test_every_event_of_a_pause():
    fake = FakeProvider([[ToolCall("a", "tide", {"port": "Oban"}), ToolCall("b", "upload", {})]])
    stream = Assistant(LlmClient(fake), tools=[tide, Tool("upload")]).reply_stream("Hi")
    *_, completed, asked, done = [through_json(event) async for event in stream]
    progress = {"type": "tool_progress", "call_id": "a", "name": "tide", "is_error": False, "part": None}
    assert completed == {**progress, "state": "completed"}
    assert (asked["type"], [asked["call"]]) == ("input_required", done["response"]["pending"])
    assert done == {"type": "done", "response": stream.response.to_dict()}
