"""A frame or a whole body may have 64 MB, counted after decompression."""

import functools
import itertools
import json
import zlib

import pytest

from llmclient import InvalidResponseError
from tests.formats.reading import failure, read
from tests.support.calls import ask
from tests.support.formats import CHAT, OLLAMA
from tests.support.server import Reply
from tests.support.threaded import make_client

MB = 1024 * 1024
BLOCK = b"x" * MB


@functools.cache
def packed(start):
    packer = zlib.compressobj(1, wbits=31)
    return b"".join([*map(packer.compress, [start, *[BLOCK] * 65]), packer.flush()])


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "gzip"])
@pytest.mark.rotate("compressed")
async def test_too_much_is_refused_and_not_asked_for_again(serve, engine, stream, compressed):
    start = b'data: {"a":"' if stream else b'{"a":"'
    endless = Reply(itertools.chain([start], itertools.repeat(BLOCK)))
    server = serve(Reply(packed(start), headers={"content-encoding": "gzip"}) if compressed else endless)
    async with make_client(CHAT.provider(server), engine=engine) as client:
        with pytest.raises(InvalidResponseError, match="64 MB"):
            await ask(client, stream=stream)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("wire", "start", "repeated"),
    [(OLLAMA, b'{"a":"', BLOCK), (CHAT, b"", b"data: " + BLOCK + b"\n"), (CHAT, b": ", BLOCK)],
    ids=["json line", "data lines", "comment"],
)
async def test_every_kind_of_frame_is_bounded(wire, start, repeated):
    assert (await failure(wire, [start, *[repeated] * 65])).code == "too_large"


async def test_a_frame_just_under_the_limit_is_read_from_small_chunks(stream):
    """Scanning it again for each chunk would take minutes."""
    head, tail = (b"".join(CHAT.frames("@")) if stream else json.dumps(CHAT.whole("@")).encode()).split(b"@")
    response = await read(CHAT, [head, *[BLOCK[:4096]] * (63 * 256), tail], stream=stream)
    assert len(response.content) == 63 * MB


async def test_a_stream_may_be_longer_than_any_frame():
    assert (await read(CHAT, [*[b": " + BLOCK + b"\n\n"] * 65, *CHAT.frames("Yes.")])).content == "Yes."
