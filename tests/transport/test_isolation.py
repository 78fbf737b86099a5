"""What one call's server does must not reach another call, or take the process from it."""

import asyncio
import gzip
import itertools
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmclient import InvalidResponseError, LlmClient, OpenAIChat, Tenant
from llmclient.providers.decoder import Decoder
from tests.formats.reading import failure
from tests.support.calls import ask
from tests.support.formats import CHAT, OLLAMA
from tests.support.server import Reply
from tests.sync.test_sync import run_script

GZIP = {"content-encoding": "gzip"}


def http_reply(text):
    body = json.dumps(CHAT.whole(text)).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


def own_endpoint(server, engine):
    """A client, and a tenant whose own chain is this server."""
    adapter = CHAT.provider(server)
    client = LlmClient(adapter, engine=engine, retries=0, allow_private_hosts=[f"127.0.0.1:{server.port}"])
    return client, Tenant("acme", providers=[adapter])


@pytest.mark.parametrize("stray", [http_reply("Ada's."), b"HTTP/1.1 503 Bye\r\ncontent-length: 0\r\n\r\n"])
async def test_a_stray_reply_that_the_loop_has_not_yet_seen_goes_to_no_call(loop_engine, stray):
    def answer(text):
        connection, request = listener.accept()[0], b""
        while not request.endswith(b"}"):
            request += connection.recv(65536)
        connection.sendall(http_reply(text))
        return connection

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(10)
        first, second = pool.submit(answer, "Ada's."), pool.submit(answer, "Bo's.")
        adapter = OpenAIChat("m", base_url=f"http://127.0.0.1:{listener.getsockname()[1]}")
        async with LlmClient(adapter, engine=loop_engine, retries=0, timeout=10) as client:
            assert (await client.generate("Hi", tenant=Tenant("ada"))).content == "Ada's."
            with first.result() as idle:
                idle.sendall(stray)  # The loop gets no turn between this and the next request.
                assert (await client.generate("Hi", tenant=Tenant("bo"))).content == "Bo's."
                assert select.select([idle], [], [], 10)[0]  # The client has closed it.
        second.result().close()


async def test_other_tasks_run_while_a_compressed_flood_is_read(serve, loop_engine, monkeypatch):
    flood = gzip.compress(b": keep waiting\n" * 400_000 + b"\n" + b"".join(CHAT.frames("Yes.")))
    client, tenant = own_endpoint(serve(Reply(flood, headers=GZIP)), loop_engine)
    fed, feed = [0], Decoder.feed

    def count(decoder, chunk):
        fed[-1] += len(chunk)
        feed(decoder, chunk)

    monkeypatch.setattr(Decoder, "feed", count)
    async with client:
        call = asyncio.ensure_future(ask(client, stream=True, tenant=tenant))
        while not call.done():
            fed.append(0)
            await asyncio.sleep(0)
    assert call.result().content == "Yes."
    assert sum(fed) > 6_000_000
    assert max(fed) < 200_000


async def test_a_tenants_endpoint_cannot_stream_for_ever(serve, loop_engine):
    endless = Reply(itertools.repeat(b": " + b"x" * 1_000_000 + b"\n\n"))
    client, tenant = own_endpoint(serve(endless), loop_engine)
    async with client:
        with pytest.raises(InvalidResponseError, match="128 MB"):
            await ask(client, stream=True, tenant=tenant)


@pytest.mark.parametrize(("item", "count"), [(b"[],", 2_100_000), (b'"a",', 2_100_000), (b"1,", 8_100_000)])
@pytest.mark.parametrize(
    ("wire", "start", "end", "streamed"),
    [(CHAT, b"", b"", False), (CHAT, b"data: ", b"\n\n", True), (OLLAMA, b"", b"\n", True)],
    ids=["whole", "event", "line"],
)
async def test_millions_of_tiny_values_are_refused_undecoded(wire, start, end, streamed, item, count):
    chunks = [start + b'{"rows":[', item * count, b"0]}" + end]
    assert (await failure(wire, chunks, stream=streamed)).code == "too_large"


def test_a_loop_that_was_used_before_a_fork_is_refused_in_the_child(serve):
    server = serve(CHAT.answer("Yes."))
    script = """
        import asyncio, os
        client, loop = LlmClient(OpenAIChat("m", base_url=URL)), asyncio.new_event_loop()
        loop.run_until_complete(client.generate("Hi"))
        if (child := os.fork()) == 0:
            try:
                loop.run_until_complete(client.generate("Hi"))
            except ConfigurationError as error:
                print("forked" in str(error), asyncio.run(client.generate("Hi")).content, flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        print(loop.run_until_complete(client.generate("Hi")).content)
    """
    assert run_script(script, server) == ["True", "Yes.", "Yes."]
    assert [request.connection for request in server.requests] == [1, 2, 1]


@pytest.mark.parametrize("name", ["aiohttp", "httpx"])
def test_the_first_call_loads_nothing_slow_on_the_loop(serve, name, tls, trusted):
    script = f"""
        import asyncio, ssl, sys, threading
        threads, create = {{}}, ssl.create_default_context

        def note(what):
            threads.setdefault(what, set()).add(threading.current_thread() is threading.main_thread())

        sys.addaudithook(lambda event, details: event == "import" and note(details[0]))
        ssl.create_default_context = lambda *given, **named: note("authorities") or create(*given, **named)
        adapter = OpenAIChat("m", base_url=URL)
        client = LlmClient(adapter, engine={name!r}, state=MemoryState(), prices={{"m": "openai:gpt-4o"}})
        asyncio.run(client.generate("Hi", tenant=Tenant("acme", budget=Budget(usd=5))))
        print(*[threads[what] == {{False}} for what in ({name!r}, "authorities", "genai_prices")])
    """
    assert run_script(script, serve(CHAT.answer("Yes."), tls=tls)) == ["True"] * 3
