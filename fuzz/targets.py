"""What is done with one input. Each target is a function, and another that gives its seeds."""

import asyncio
import atexit
import contextlib
import functools
import json
import pickle

from fuzz import requests, seeds
from llmclient import (
    ChatMessage,
    InvalidRequestError,
    LlmClient,
    LlmError,
    Price,
    ToolResult,
    dump_messages,
    load_messages,
    to_openai,
)
from llmclient.framing import FAILURE, EventStream, JsonLines, ServerSentEvents, WholeBody
from llmclient.gateway.service import Visit, read_routes
from tests.support.calls import ask
from tests.support.canned import canned
from tests.support.converse import BEDROCK, frame
from tests.support.formats import FORMATS
from tests.support.scripted import tide

_LOOP = asyncio.new_event_loop()
atexit.register(_LOOP.close)
_OPTIONS = ({"tools": [tide]}, {}, {"stop": list("abcdef")}, {"output": dict, "output_retries": 0})
_STATUSES = (400, 429, 500, 401, 402, 404, 408, 413, 422, 424, 503, 302)
_HINTS = ("retry-after", "x-ratelimit-reset", "date", "x-amzn-errortype", "x-request-id", "x-should-retry")


def _cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)] if size else [data]


def _client(wire, chunks, status=200, headers=None):
    adapter = canned(wire.adapter, chunks, status, headers, api_key="test-key-0001")
    return LlmClient(adapter, retries=0, prices={"test-model": Price(1, 2)})


def _call(client, work):
    """The result, or None for one of our errors, which must be fit to log and to pickle."""

    async def run():
        async with client:
            return await work

    try:
        return _LOOP.run_until_complete(run())
    except LlmError as error:
        pickle.loads(pickle.dumps(error))
        f"{error} {error!r}".encode()
        if (partial := getattr(error, "partial", None)) is not None:
            dump_messages([partial.message])
        return None


def _frames(framer, chunks):
    frames = []
    with contextlib.suppress(LlmError):
        for chunk in [*filter(None, chunks), b""]:
            for one in framer.feed(chunk):
                frames.append(one)
    return frames


def framers(data):
    """Where the chunks divide makes no difference. The bytes are also tried as a valid frame's headers."""
    size, data = sum(data[:1]), data[1:]
    for framer in (WholeBody, JsonLines, ServerSentEvents, EventStream):
        assert _frames(framer(), [data]) == _frames(framer(), _cut(data, size))
    _frames(EventStream(), [frame(data[12 : 12 + size], data)])


def _converse_frame(line):
    """No fuzzer guesses a checksum, so an input gives each frame as a line: its name, then its payload."""
    name, _, payload = line.partition(b" ")
    kind = "exception" if name.startswith(FAILURE) else "event"
    return frame({":message-type": kind, f":{kind}-type": name.lstrip(FAILURE).decode("latin-1")}, payload)


def answer(wire, data):
    """A reply is read, and its message is stored and sent back as the next turn."""
    switches, size, body = sum(data[:1]), sum(data[1:2]), data[2:]
    stream, options = bool(switches & 1), _OPTIONS[switches >> 1 & 3]
    if wire is BEDROCK and stream:
        body = b"".join(map(_converse_frame, body.split(b"\n")))
    client = _client(wire, _cut(body, size))
    if (response := _call(client, ask(client, stream=stream, **options))) is None:
        return
    f"{response.content} {response.reasoning} {response.cost} {response.usage.total_tokens}".encode()
    results = [ToolResult(call.id, "06:10") for call in response.tool_calls]
    following = ChatMessage("tool", results) if results else ChatMessage("user", "And?")
    client.preview(load_messages(dump_messages([ChatMessage("user", "Hi"), response.message, following])))


def errors(data):
    wire, status = seeds.WIRES[sum(data[:1]) % len(seeds.WIRES)], _STATUSES[sum(data[1:2]) % len(_STATUSES)]
    hint, _, body = data[2:].partition(b"\n")
    headers = dict.fromkeys(_HINTS, hint.decode(errors="surrogateescape"))
    client = _client(wire, [body], status, {**headers, "x-ratelimit-remaining": "0"})
    assert _call(client, client.generate("Hi", max_tokens=9, temperature=1, total_timeout=1)) is None


def lookups(data):
    kind, wire = divmod(sum(data[:1]), len(FORMATS))
    client = _client(FORMATS[wire], [data[1:]])
    calls = (client.list_models, lambda: client.embed(["a"]), lambda: client.count_tokens("a"))
    _call(client, calls[kind % 3]())


def history(data):
    """What loads can be stored again, and sent or refused in each format."""
    with contextlib.suppress(InvalidRequestError):
        messages = load_messages(data)
        load_messages(dump_messages(messages))
        to_openai(messages)
        with contextlib.suppress(LlmError):
            _client(seeds.WIRES[len(data) % len(seeds.WIRES)], []).preview(messages)


def gateway(data):
    """A caller's request is answered or refused in its format. It is never the gateway's own failure."""
    path, wire = requests.PATHS[sum(data[:1]) % len(requests.PATHS)], seeds.WIRES[sum(data[1:2]) % 6]
    client = _client(wire, [json.dumps(wire.whole('{"a": "b"}')).encode()])
    visit = Visit(read_routes(client, None), "POST", path, {})

    async def serve():
        reply = await visit.open(data[2:])
        while visit.has_more:
            await visit.read()
        await visit.aclose()
        return reply

    reply = _call(client, serve())
    assert visit.status != 500, repr(visit.failure)
    assert all(value.isascii() and value.isprintable() for _, value in reply.headers)
    assert reply.status == 200 or json.loads(reply.body)["error"]["message"]


_NAMES = zip("anthropic chat responses gemini ollama bedrock".split(), seeds.WIRES, strict=True)
TARGETS = {
    **{n: (functools.partial(answer, wire), functools.partial(seeds.replies, wire)) for n, wire in _NAMES},
    "errors": (errors, seeds.errors),
    "lookups": (lookups, seeds.lookups),
    "gateway": (gateway, requests.requests),
    "history": (history, seeds.histories),
    "framers": (framers, seeds.framed),
}
