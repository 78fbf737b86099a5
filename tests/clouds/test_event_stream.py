"""The binary framing: any split reads alike, and any damage is a typed error."""

import itertools
import struct
import tracemalloc

import pytest
from botocore.eventstream import EventStreamBuffer
from hypothesis import given
from hypothesis import strategies as st

from llmclient import InvalidResponseError, LlmClient, StreamInterruptedError
from llmclient.framing import EventStream
from tests.support.calls import ask
from tests.support.canned import canned
from tests.support.converse import BEDROCK, frame, prelude

MESSAGES = st.lists(st.tuples(st.text(max_size=8), st.binary(max_size=60)), min_size=1, max_size=6)
CUTS = st.lists(st.integers(0, 600), max_size=12)


def encode(messages):
    return [frame({":message-type": "event", ":event-type": name}, payload) for name, payload in messages]


def split(body, cuts):
    edges = [0, *sorted(cuts), len(body)]
    return [piece for start, end in itertools.pairwise(edges) if (piece := body[start:end])]


def read(chunks):
    """The frames that were given, and the code of the error after them."""
    framer, frames = EventStream(), []
    try:
        for chunk in itertools.chain(chunks, [b""]):
            frames.extend(framer.feed(chunk))
    except InvalidResponseError as error:
        return frames, error.code
    return frames, None


@given(MESSAGES, CUTS)
def test_any_split_gives_the_frames_that_botocore_reads(messages, cuts):
    body = b"".join(encode(messages))
    theirs = EventStreamBuffer()
    theirs.add_data(body)
    wanted = [(message.headers[":event-type"].encode(), message.payload) for message in theirs]
    assert len(wanted) == len(messages)
    assert read(split(body, cuts)) == read(split(body, range(len(body)))) == (wanted, None)


@given(MESSAGES, CUTS, st.integers(0), st.integers(1, 255), st.booleans())
def test_a_changed_byte_or_a_cut_is_an_error_after_the_frames_before_it(messages, cuts, place, mask, cut):
    frames = encode(messages)
    body = bytearray(b"".join(frames))
    place %= len(body)
    ends = list(itertools.accumulate(map(len, frames)))
    before, _ = read(frames[: sum(end <= place for end in ends)])
    body[place] ^= mask
    code = "malformed" if not cut else None if place in (0, *ends) else "truncated"
    assert read(split(bytes(body[:place] if cut else body), cuts)) == (before, code)


@given(st.binary(max_size=40))
def test_any_bytes_as_headers_give_a_frame_or_a_typed_error(headers):
    assert read([frame(headers, b"{}")]) in [([(b"", b"{}")], None), ([], "malformed")]


def test_headers_of_every_type_are_stepped_over():
    values = [b"", b"", b"1", b"12", b"1234", b"12345678", b"\0\2ab", b"\0\2ab", b"12345678", b"u" * 16]
    headers = b"".join(b"\1%c%c%s" % (65 + kind, kind, value) for kind, value in enumerate(values))
    assert read([frame(headers + b"\x0b:event-type\7\0\4ping", b"{}")]) == ([(b"ping", b"{}")], None)


@pytest.mark.parametrize(
    ("size", "headers_size", "code"),
    [(0, 0, "malformed"), (15, 0, "malformed"), (40, 25, "malformed"), (2**26 + 1, 0, "too_large")],
)
def test_impossible_lengths_are_refused_before_the_rest_comes(size, headers_size, code):
    with pytest.raises(InvalidResponseError) as caught:
        list(EventStream().feed(prelude(size, headers_size)))
    assert caught.value.code == code


def test_a_long_frame_in_small_chunks_is_not_copied_for_each():
    body = frame({":event-type": "big"}, b"x" * 2**22)
    framer = EventStream()
    tracemalloc.start()
    try:
        for start in range(0, len(body) - 4096, 4096):
            assert not list(framer.feed(body[start : start + 4096]))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * len(body)
    assert list(framer.feed(body[start + 4096 :])) == [(b"big", b"x" * 2**22)]


async def test_damage_at_any_byte_of_an_answer_is_a_typed_error():
    frames = BEDROCK.frames("né 雪", " 🌊")
    body, ends = b"".join(frames), list(itertools.accumulate(map(len, frames)))
    for place in range(len(body)):
        changed = body[:place] + struct.pack("B", body[place] ^ 0x20) + body[place + 1 :]
        for damaged in [changed] if place == ends[-2] else [changed, body[:place]]:
            async with LlmClient(canned(BEDROCK.adapter, [damaged]), retries=0, engine="httpx") as client:
                with pytest.raises(InvalidResponseError if place < ends[1] else StreamInterruptedError):
                    await ask(client, stream=True)
