"""The response cache, as the gateway's callers see it."""

import pytest

from llmclient import ResponseCache
from tests.support.callers import ChatCaller, post
from tests.support.formats import CHAT, GEMINI, named, sse
from tests.support.server import json_reply


@pytest.fixture
def cached(make, tmp_path):
    return lambda provider, **more: make(
        provider, response_cache=ResponseCache(tmp_path / "cache.db"), **more
    )


async def test_a_hit_gives_what_the_first_reply_gave(caller, serve, cached):
    wire = caller.wire
    extra = sse({"choices": [{"index": 0, "delta": {"novel": 1}}]}) if wire is CHAT else named("novel")
    frames = [*wire.opening(), wire.delta("Fine."), extra, *wire.closing("Fine.")]
    server = serve(wire.stream(frames), json_reply({**wire.whole("Fine."), "novel": 1}))
    client = cached(wire.provider(server))
    for stream in (True, False):
        first, again = [await post(client, caller.path, caller.body(stream=stream)) for _ in range(2)]
        assert "novel" in first.text
        assert again.content == first.content
        assert [it.headers.get("x-llmclient-cache") for it in (first, again)] == [None, "hit"]
    assert len(server.requests) == 2


async def test_an_sdk_reads_a_translated_hit(caller, serve, cached):
    server = serve(GEMINI.answer("Fine."))
    sdk = caller(cached(GEMINI.provider(server)))
    assert [(await sdk.ask(stream=stream)).text for stream in (False, True) * 2] == ["Fine."] * 4
    assert len(server.requests) == 2


async def test_cache_control_refreshes_or_skips_the_cache(stream, serve, cached):
    client = cached(CHAT.provider(serve(*[CHAT.answer(word) for word in ("One", "Two", "Three")])))
    for control, word, mark in [
        ("", "One", None),
        ("max-age=0, No-Cache", "Two", None),
        ("no-cache, no-store", "Three", None),
        ("", "Two", "hit"),
    ]:
        reply = await post(
            client, ChatCaller.path, ChatCaller.body(stream=stream), {"cache-control": control}
        )
        assert (word in reply.text, reply.headers.get("x-llmclient-cache")) == (True, mark)


async def test_embeddings_mark_a_hit_and_may_skip_the_cache(serve, cached):
    server = serve(json_reply({"data": [{"embedding": [0.5]}]}))
    client, body = cached(CHAT.provider(server)), {"model": "default", "input": "Hi"}
    replies = [
        await post(client, "/v1/embeddings", body, {"cache-control": it}) for it in ("", "", "no-cache")
    ]
    assert [it.headers.get("x-llmclient-cache") for it in replies] == [None, "hit", None]
    assert len(server.requests) == 2
