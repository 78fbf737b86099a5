"""Line endings, splits and filler make no difference to what a stream says."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmclient import LlmClient, StreamInterruptedError, Usage
from llmclient.framing import ServerSentEvents
from tests.formats.reading import failure, read
from tests.support.canned import canned
from tests.support.formats import ANTHROPIC, CHAT, FORMATS, OLLAMA, sse

TEXTS = st.text(st.sampled_from('ab :"\\{\r\n\u2028\u2029\x85\x0b\ufeffé雪🌊'), min_size=1, max_size=6)
SSE = [wire for wire in FORMATS if wire is not OLLAMA]


async def events_of(wire, chunks):
    async with LlmClient(canned(wire.adapter, chunks)) as client:
        return [event async for event in client.generate_stream("Hi")]


@pytest.mark.parametrize("wire", FORMATS, ids=repr)
@given(
    # Blank text at the start is held, since a tag for reasoning may follow it.
    pieces=st.lists(TEXTS, min_size=1, max_size=4).filter(lambda pieces: pieces[0].strip()),
    ending=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    start=st.sampled_from([b"", b"\xef\xbb\xbf", b"\r\n \n"]),
    sizes=st.lists(st.integers(1, 150), min_size=1, max_size=9),
    bare_end=st.booleans(),
)
async def test_any_split_and_line_ending_gives_the_same_events(wire, pieces, ending, start, sizes, bare_end):
    body = start + wire.keepalive.join(wire.frames(*pieces)).replace(b"\n", ending)
    body, chunks = body.rstrip() if bare_end else body, []
    while body:
        size = sizes[len(chunks) % len(sizes)]
        chunks.append(body[:size])
        body = body[size:]
    *texts, done = await events_of(wire, chunks)
    assert [event.text for event in texts] == pieces
    assert (done.response.finish_reason, done.response.usage) == ("stop", Usage(11, 7))


async def test_one_byte_at_a_time(wire):
    pieces = ["né 雪 🌊", "up\u2028down\u2029\x85"]
    events = await events_of(wire, [bytes([byte]) for byte in b"".join(wire.frames(*pieces))])
    assert [event.text for event in events[:-1]] == pieces


def test_data_lines_are_joined_across_a_split_crlf():
    framer = ServerSentEvents()
    frames = [framer.feed(chunk) for chunk in (b'data: {"a":\r', b"\ndata: 1}\r\n\r", b"\n", b"")]
    assert frames == [[], [(b"", b'{"a":\n1}')], [], []]


@pytest.mark.parametrize("wire", SSE, ids=repr)
@pytest.mark.parametrize(
    "filler",
    [
        b"retry: 500\n\nid: 7\n\n: still here\n\ndata:\n\n",
        b"event: ping\n\ndata: keep-alive\n\n",
        b"event: heartbeat\ndata: {}\n\n",
        b"event: novelty\ndata: not JSON\n\n",
        sse({"type": "pulse", "n": 3}),
        sse({"type": "novelty", "content": [], "stop_reason": "end_turn"}),
        sse({"type": "novelty", "index": "a", "delta": 5, "item": 5, "usage": 5, "model": 5, "response": 5}),
    ],
)
async def test_filler_and_unknown_events_are_skipped(wire, filler):
    frames = wire.frames("One ", "two.")
    frames.insert(len(wire.opening()) + 1, filler)
    events = await events_of(wire, frames)
    assert [event.type for event in events] == ["text", "text", "done"]
    assert (events[-1].response.content, events[-1].response.usage) == ("One two.", Usage(11, 7))


async def test_a_gateways_own_event_is_passed_on():
    frames = [sse({"step": 1}, "gateway.step"), *CHAT.frames("Yes.")]
    custom, text, _ = await events_of(CHAT, frames)
    assert (custom.type, custom.name, custom.data, text.text) == (
        "custom",
        "gateway.step",
        {"step": 1},
        "Yes.",
    )


async def test_a_frame_that_may_be_lost_text_is_not_skipped(wire):
    frames = wire.frames("One ", "two ", "three.")
    place = len(wire.opening()) + 1
    whole = frames[place]
    for damaged in (whole.replace(b'"two "', b'"two '), whole.replace(b'"two "', b"5")):
        frames[place] = damaged
        error = await failure(wire, frames)
        assert (type(error), error.partial.content) == (StreamInterruptedError, "One ")


async def test_a_server_may_ignore_the_stream_switch(wire):
    assert (await read(wire, wire.whole("Yes."), stream=True)).content == "Yes."
    assert (await read(wire, wire.frames("Ye", "s."), stream=False)).content == "Yes."


async def test_a_pair_cut_between_deltas_is_joined_and_a_lone_half_replaced(wire):
    response = await read(wire, wire.frames("a\ud83c", "\udf0ab\udc00", "c\ud83d"))
    assert response.content == "a🌊b\ufffdc\ufffd"
    assert (await read(wire, wire.whole("a\udc00b\ud83d"))).content == "a\ufffdb\ufffd"


async def test_half_a_pair_stays_in_its_own_part():
    whole = ANTHROPIC.whole("Yes.\ud83d")
    whole["content"].insert(0, {"type": "thinking", "thinking": "Hm\ud83d", "signature": "c2ln"})
    whole["content"].append({"type": "tool_use", "id": "k1", "name": "tide", "input": {}})
    thought, text, call = (await read(ANTHROPIC, whole)).message.parts
    assert (thought.text, text.text, call.id) == ("Hm\ufffd", "Yes.\ufffd", "k1")
    assert thought.replay.data == {"signature": "c2ln"}
