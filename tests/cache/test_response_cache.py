import asyncio
import os
import socket
import sqlite3
import threading
import time

import anyio
import pytest
from pydantic import BaseModel

from llmclient import (
    ConfigurationError,
    LlmClient,
    Price,
    Reasoning,
    RejectedResponseError,
    ResponseCache,
    StreamInterruptedError,
    SyncLlmClient,
    Tenant,
    ToolCall,
    UnavailableError,
)
from llmclient.testing import Finish
from tests.support.calls import ask, until
from tests.support.hooks import CHAT, Hook, Refused, fake_of, hide_answer, read, refuse
from tests.support.lookups import embeddings, look_up, vector
from tests.support.threaded import make_client


class Count(BaseModel):
    n: int


@pytest.fixture
def location(tmp_path):
    return tmp_path / "cache.db"


@pytest.fixture
def client_of(location):
    def make(providers, **options):
        return make_client(providers, response_cache=ResponseCache(location), **options)

    return make


def numbered():
    count = iter(range(1, 1000))
    return lambda request: CHAT.answer(str(next(count)))(request)


@pytest.mark.parametrize("first_streams", [False, True])
async def test_an_equal_call_is_free_in_another_client(serve, wire, client_of, first_streams, stream):
    server = serve(wire.answer("Hel", "lo"))
    first = await ask(
        client_of(wire.provider(server), prices={"test-model": Price(1, 1)}), "Hi", first_streams
    )
    second = await ask(client_of(wire.provider(server)), "Hi", stream)
    assert (first.cached, second.cached, len(server.requests)) == (False, True, 1)
    assert first.cost > 0 and (second.cost, second.attempts) == (0, ())
    assert (second.message, second.usage, second.raw) == (first.message, first.usage, first.raw)


async def test_reasoning_calls_and_typed_output_come_back(client_of, stream):
    fake = fake_of([Reasoning("Hm."), "Wait.", ToolCall("call_1", "f", {"a": 1})], '{"n": 1}')
    client = client_of(fake)
    assert (await ask(client, "a")).message == (await ask(client, "a", stream)).message
    outputs = [(await ask(client, "b", stream, output=Count)).output for _ in range(2)]
    assert outputs == [Count(n=1)] * 2 and len(fake.requests) == 2


async def test_the_key_covers_the_tenant_the_chain_and_all_that_is_sent(serve, client_of):
    server, other = serve(numbered()), serve(CHAT.answer("other"))
    client = client_of(CHAT.provider(server, name="p"))
    calls = [
        {},
        {"tenant": Tenant("a")},
        {"tenant": Tenant("b")},
        {"tenant": Tenant("b", system="Be b.")},
        {"tenant": Tenant("b", {"p": "key-of-b"})},
        {"temperature": 0},
        {"system": "Be brief."},
        {"stop": list("abcde")},
        {"stop": list("abcdf")},  # The client applies those that the provider has no room for.
        {"output": int},
        {"extra_body": {"p": {"x": 1}}},
        {"headers": {"p": {"x-mode": "1"}}},
        {"providers": CHAT.provider(server, "small", name="p")},
        {"providers": CHAT.provider(other, name="p")},
        {"providers": [CHAT.provider(server, name="p"), CHAT.provider(other)]},
    ]
    first = [await client.generate("Hi", **options) for options in calls]
    again = [await client.generate("Hi", metadata={"a": 1}, timeout=9, **options) for options in calls]
    assert not any(response.cached for response in first) and all(response.cached for response in again)
    assert [response.content for response in again] == [response.content for response in first]


async def test_a_call_can_skip_or_refresh(serve, client_of, stream, engine):
    client = client_of(CHAT.provider(serve(numbered())), engine=engine)
    modes = [False, True, False, True, "refresh", True]
    answers = [(await ask(client, "Hi", stream, response_cache=mode)).content for mode in modes]
    assert answers == ["1", "2", "3", "2", "4", "4"]


@pytest.mark.parametrize(
    "first", [["cut", Finish("length")], ["no", Finish("content_filter")], [ToolCall("c", "f", None, "{")]]
)
async def test_an_answer_that_is_not_whole_is_not_kept(client_of, first, stream):
    client = client_of(fake_of(first, "whole"))
    await ask(client, "Hi", stream)
    assert (await ask(client, "Hi", stream)).content == "whole"


async def test_what_failed_or_was_refused_is_not_kept(client_of, stream):
    fake = fake_of(["a", UnavailableError("cut")], "b", "c", "secret", "d")
    with pytest.raises(StreamInterruptedError):
        await ask(client_of(fake), stream=True)
    with pytest.raises((RejectedResponseError, StreamInterruptedError)):
        await ask(client_of(fake), stream=stream, accept=lambda response: False)
    with pytest.raises(Refused):
        await ask(client_of(fake, hooks=[Hook(after=refuse)]), stream=stream)
    hiding = client_of(fake, hooks=[Hook(after=hide_answer)])
    assert [(await ask(hiding, stream=stream)).content for _ in range(2)] == ["***", "***"]
    assert (await ask(client_of(fake), accept=lambda response: response.content == "d")).content == "d"


async def test_equal_calls_share_a_request_whoever_is_cancelled(serve, client_of, stream):
    gate = threading.Event()
    server = serve(CHAT.answer("Hello", delay=gate))
    client = client_of(CHAT.provider(server), prices={"test-model": Price(1, 1)})
    tasks = [asyncio.create_task(ask(client, "Hi", stream)) for _ in range(5)]
    await until(lambda: server.requests)
    await anyio.sleep(0.02)
    tasks.pop(0).cancel()
    await anyio.sleep(0.01)
    gate.set()
    responses = await asyncio.gather(*tasks)
    assert [response.content for response in responses] == ["Hello"] * 4 and len(server.requests) == 1
    assert sorted((r.cached, r.cost > 0) for r in responses) == [(False, True), *[(True, False)] * 3]
    assert (await ask(client)).cached


async def test_a_request_that_nobody_waits_for_is_closed(serve, client_of, stream):
    server = serve(CHAT.answer("late", delay=threading.Event()), CHAT.answer("Hello"))
    client = client_of(CHAT.provider(server))
    task = asyncio.create_task(ask(client, "Hi", stream))
    await until(lambda: server.requests)
    task.cancel()
    await until(lambda: not server.open_connections)
    assert (await ask(client, "Hi", stream)).content == "Hello"


async def test_a_stream_is_live_and_a_stalled_reader_holds_nobody_up(serve, client_of, engine):
    gate, frames, events = threading.Event(), CHAT.frames("a", "b"), []
    server = serve(CHAT.stream([*frames[:2], gate, *frames[2:]]))
    client = client_of(CHAT.provider(server), engine=engine)
    async with client.generate_stream("Hi") as stalled:
        assert (await anext(stalled)).text == "a"
        reading = asyncio.create_task(read(client.generate_stream("Hi"), events))
        await until(lambda: events)
        gate.set()
        await reading
        assert stalled.partial.content == "a"
    assert (events[-1].response.content, len(server.requests)) == ("ab", 1)


async def test_a_shared_failure_reaches_each_call_and_is_not_kept(serve, client_of):
    server = serve(CHAT.failure(500), CHAT.answer("Hello"))
    client = client_of(CHAT.provider(server), retries=0)
    errors = await asyncio.gather(ask(client), ask(client), return_exceptions=True)
    assert [type(error) for error in errors] == [UnavailableError] * 2
    assert (await ask(client)).content == "Hello"


async def test_a_bulk_job_pays_once_for_each_distinct_prompt(serve, client_of):
    server = serve(numbered())
    results = [r async for r in client_of(CHAT.provider(server)).generate_many(["a", "b", "c"] * 20)]
    assert len(server.requests) == 3 == sum(not result.response.cached for result in results)


async def test_embeddings_are_kept_text_by_text(serve, client_of, engine):
    server = serve(look_up)
    client = client_of(CHAT.provider(server), engine=engine)
    await client.embed(["a", "b"])
    mixed = await client.embed(["b", "c", "a", "c"])
    again = await client.embed(["c", "a"])
    assert mixed.vectors == [vector(text) for text in "bcac"] and again.vectors == [vector("c"), vector("a")]
    assert (mixed.cached, again.cached, again.cost) == (False, True, 0)
    await client.embed("a", tenant=Tenant("other"))
    await client.embed("a", response_cache="refresh")
    assert [request.json["input"] for request in server.requests] == [["a", "b"], ["c"], ["a"], ["a"]]
    assert (await client.embed([])).vectors == []


async def test_stored_vectors_of_another_width_are_made_again(serve, client_of):
    server = serve(lambda request: embeddings(request, lambda all: [one[:2] for one in all]), look_up)
    client = client_of(CHAT.provider(server))
    await client.embed("a")
    assert (await client.embed(["a", "b"])).vectors == [vector("a"), vector("b")]


async def test_equal_embeddings_in_flight_share_a_request(serve, client_of):
    server = serve(look_up)
    client = client_of(CHAT.provider(server))
    results = await asyncio.gather(client.embed("a"), client.embed("a"))
    assert ([result.cached for result in results], len(server.requests)) == ([False, True], 1)


async def test_entries_expire(serve, location):
    provider = CHAT.provider(serve(numbered()))
    brief, long = (LlmClient(provider, response_cache=ResponseCache(location, ttl=t)) for t in (0.05, None))
    await brief.generate("a")
    await long.generate("b")
    await anyio.sleep(0.08)
    assert [(await client.generate(p)).cached for client, p in [(long, "a"), (long, "b"), (brief, "b")]] == [
        False,
        True,
        False,
    ]


async def test_the_oldest_entries_make_room(serve, location):
    server = serve(CHAT.answer("x" * 1000))
    client = LlmClient(CHAT.provider(server), response_cache=ResponseCache(location, max_bytes=20_000))
    for number in range(30):
        await client.generate(str(number))
    kept = [(await client.generate(str(number))).cached for number in (29, 27, 20)]
    assert kept == [True, True, False]


async def test_an_agent_gateway_and_a_fake_in_override_are_always_asked(serve, client_of):
    client = client_of(CHAT.provider(serve(numbered()), quirks={"runs_tools": True}))
    assert [(await ask(client)).content for _ in range(2)] == ["1", "2"]
    for text in "ab":
        with client.override(fake_of(text)):
            assert (await ask(client)).content == text


def test_threads_and_trio_use_one_cache(serve, location):
    server, cache = serve(numbered()), ResponseCache(location)
    with SyncLlmClient(CHAT.provider(server), response_cache=cache) as client:
        client.generate("a")

    async def main():
        async with LlmClient(CHAT.provider(server), response_cache=cache) as client:
            return [(await ask(client, prompt, True)).cached for prompt in "abb"]

    assert anyio.run(main, backend="trio") == [True, False, True]


class TestTheFile:
    async def test_it_is_private_and_holds_no_prompt_key_or_metadata(self, serve, tmp_path):
        provider = CHAT.provider(serve(numbered()), api_key="key-0123456789")
        client = LlmClient(provider, response_cache=ResponseCache(tmp_path))
        await client.generate("private prompt", metadata={"user": "private user"})
        for path in tmp_path.iterdir():
            assert path.stat().st_mode & 0o077 == 0
            assert b"private" not in path.read_bytes() and b"key-0123" not in path.read_bytes()

    @pytest.mark.parametrize(
        "change", ["value = x'80049505'", "value = 'text'", "value = (SELECT max(value) FROM entries)"]
    )
    async def test_a_damaged_or_swapped_entry_is_a_miss(self, serve, client_of, location, change):
        client = client_of(CHAT.provider(serve(numbered())))
        first = [(await ask(client, prompt)).content for prompt in "ab"]
        with sqlite3.connect(location) as file:
            file.execute(f"UPDATE entries SET {change}")
        file.close()
        again = [await ask(client, prompt) for prompt in "ab"]
        assert all(not new.cached or new.content == old for new, old in zip(again, first, strict=True))
        assert not all(new.cached for new in again)

    async def test_another_file_is_a_miss_and_is_left_alone(self, serve, client_of, location, caplog):
        location.write_text("my notes\n" * 100)
        client = client_of(CHAT.provider(serve(numbered())))
        assert [(await ask(client)).content for _ in range(2)] == ["1", "2"]
        assert location.read_text() == "my notes\n" * 100
        assert len(caplog.records) == 1 and "is not a cache file" in caplog.text

    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    def test_a_forked_child_uses_it(self, serve, location):
        with SyncLlmClient(
            CHAT.provider(serve(numbered())), response_cache=ResponseCache(location)
        ) as client:
            client.generate("a")
            if not (child := os.fork()):
                os._exit(0 if client.generate("a").cached and not client.generate("b").cached else 1)
            assert os.waitpid(child, 0)[1] == 0 and client.generate("b").cached


async def test_a_redis_that_never_answers_is_a_miss_and_slows_one_call(serve, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cache = ResponseCache(f"redis://:hidden-word@127.0.0.1:{silent.getsockname()[1]}")
        client = LlmClient(CHAT.provider(serve(numbered())), response_cache=cache)
        began = time.monotonic()
        assert [(await ask(client)).content for _ in range(20)] == [str(n) for n in range(1, 21)]
        assert time.monotonic() - began < 10  # Waiting for each would take 40 s.
    assert "not in use" in caplog.text and "hidden-word" not in caplog.text + repr(cache)


@pytest.mark.parametrize(
    "arguments",
    [{"location": ""}, {"location": "http://host"}, {"ttl": 0}, {"ttl": "1h"}, {"max_bytes": 1.5}],
)
def test_wrong_arguments_are_named(arguments):
    with pytest.raises(ConfigurationError, match="ResponseCache"):
        ResponseCache(**{"location": "cache.db", **arguments})


async def test_vectors_come_as_one_array_stored_or_not(serve, client_of, engine):
    client = client_of(CHAT.provider(serve(look_up)), engine=engine)
    for mode in (False, True, True):
        result = await client.embed(["a", "b"], array=True, response_cache=mode)
        assert (result.vectors.shape, result.vectors.dtype.name) == ((2, 4), "float32")
        assert result.to_dict()["vectors"] == [vector("a"), vector("b")] and "2 x 4" in repr(result)
    assert (await client.embed([], array=True)).vectors.shape == (0, 0)


async def test_a_stream_that_ends_with_no_finish_reason_is_not_kept(serve, client_of):
    server = serve(CHAT.stream([CHAT.delta("One, tw"), b"data: [DONE]\n\n"]), CHAT.answer("One, two."))
    async with client_of(CHAT.provider(server)) as client:
        await read(stream := client.generate_stream("Count."), [])
        assert stream.response.content == "One, tw"
        assert (await client.generate("Count.")).content == "One, two."
