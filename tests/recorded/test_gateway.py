"""Real requests and real replies through the gateway. Run it with -s to see the counts."""

import json
from collections import Counter

import pytest

from llmclient import LlmClient, ProviderError
from llmclient.clouds.bedrock import Bedrock
from tests.recorded.recordings import ADAPTERS, load
from tests.recorded.test_replay import body_of
from tests.support.callers import CALLERS, SDK_ERRORS, cited_urls, notes, post
from tests.support.canned import canned
from tests.support.formats import FORMATS

BY_FORMAT = {caller.wire.adapter.format: caller for caller in CALLERS}
# All that a request can be refused for, when a provider speaks its format.
CAUSES = ("needs state stored", "is not allowed", "on a public host", "the prompt is empty", "has one answer")


def answering(wire, request):
    chunks = wire.frames("Fine.") if request.get("stream") else [json.dumps(wire.whole("Fine.")).encode()]
    return canned(wire.adapter, chunks)


def accepted(dialect):
    return [(it["id"], it["request"] | {"model": "default"}) for it in load(dialect) if it["status"] == 200]


def comparable(body):
    """Without what the client writes itself: it has its own model, stores nothing, and needs the usage."""
    body = {name: value for name, value in body.items() if name not in ("model", "store") or value is True}
    limit = body.pop("max_completion_tokens", None) or body.pop("max_tokens", None)
    streaming = {**(body.pop("stream_options", None) or {}), "include_usage": True}
    body.setdefault("max_output_tokens", None)
    return {**body, "limit": limit, "stream": bool(body.get("stream")), "stream_options": streaming}


@pytest.mark.parametrize("dialect", BY_FORMAT)
async def test_a_provider_of_the_same_format_is_sent_all_of_each_request(dialect):
    caller, counts, wrong = BY_FORMAT[dialect], Counter(), {}
    for id, request in accepted(dialect):
        provider = answering(caller.wire, request)
        reply = await post(LlmClient(provider, retries=0), caller.path, request)
        if reply.status_code != 200:
            message = reply.json()["error"]["message"]
            counts[f"refused: {message[:60]}"] += 1
            if reply.status_code != 400 or provider.engine.requests or not any(c in message for c in CAUSES):
                wrong[id] = message
            continue
        counts["accepted"] += 1
        if any("id of reasoning" in note["message"] for note in notes(reply)):
            counts["accepted without the id of a stored reasoning item"] += 1
            for item in request["input"]:
                if item.get("type") == "reasoning" and not item.get("encrypted_content"):
                    item.pop("id", None)
        sent, wanted = comparable(json.loads(provider.engine.requests[0].body)), comparable(request)
        if sent != wanted:
            wrong[id] = [name for name in {*sent, *wanted} if sent.get(name, ...) != wanted.get(name, ...)]
    print(f"\n{dialect}: {json.dumps(counts, indent=1)}")
    assert not wrong


@pytest.mark.parametrize("dialect", BY_FORMAT)
async def test_each_request_is_translated_or_refused_with_its_cause(dialect):
    caller, counts, wrong = BY_FORMAT[dialect], Counter(), {}
    for id, request in accepted(dialect):
        for wire in FORMATS:
            if wire is caller.wire:
                continue
            provider = answering(wire, request)
            reply = await post(LlmClient(provider, retries=0), caller.path, request)
            counts[f"{wire} {'accepted' if provider.engine.requests else 'refused'}"] += 1
            if provider.engine.requests:
                assert "Fine." in reply.text or "does not match the schema" in reply.text, id
                continue
            message = reply.json()["error"]["message"]
            counts[message.partition("(")[2][:120] or message[:60]] += 1
            if reply.status_code != 400 or len(message) < 30:
                wrong[id] = message
    print(f"\n{dialect}: {json.dumps(dict(sorted(counts.items())), indent=1)}")
    assert not wrong


def replaying(dialect, exchange):
    more = {"region": "us-east-1", "api_key": "key"} if dialect == "bedrock" else {}
    provider = canned(ADAPTERS.get(dialect, Bedrock), [body_of(exchange)], 200, exchange["headers"], **more)
    return LlmClient(provider, retries=0)


def unless_broken(arguments):
    """Each format has its own way to give arguments that were cut short."""
    return {} if arguments is None or "invalid_json" in arguments else arguments


async def read_by_the_client(client, stream):
    """Text that a stream gave out cannot be taken back, even if it turns out to be reasoning."""
    if stream:
        async with client.generate_stream("Hi") as events:
            text = "".join([piece async for piece in events.iter_text()])
    response = events.response if stream else await client.generate("Hi")
    calls = [(call.name, unless_broken(call.arguments)) for call in response.tool_calls]
    return (
        text if stream else response.content,
        calls,
        [it.url for it in response.citations if "//" in (it.url or "") and it.document is None],
    )


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("dialect", [*ADAPTERS, "bedrock"])
async def test_each_reply_is_read_by_the_official_sdk_in_each_format(dialect, caller):
    """A reply that is passed on is held to what its own SDK read, and any other to what the client reads."""
    wrong, count, cited = {}, 0, 0
    for exchange in load(dialect):
        if exchange["status"] != 200:
            continue
        count += 1
        client, stream = replaying(dialect, exchange), exchange["stream"]
        try:
            *read, urls = await read_by_the_client(client, stream)
            wanted = [tuple(read)]
        except ProviderError:
            wanted = ["error"]
        if BY_FORMAT.get(dialect) is caller and wanted != ["error"]:
            expect = exchange["expect"]
            wanted.append((expect["text"], [(c["name"], c["arguments"] or {}) for c in expect["tool_calls"]]))
        try:
            answer = await caller(client).ask(stream=stream)
            if BY_FORMAT.get(dialect) is not caller:
                assert sorted(urls) == sorted(u for u in cited_urls(answer.whole) if "//" in u)
                cited += bool(urls)
            found = answer.text, [(name, unless_broken(arguments)) for _, name, arguments in answer.calls]
        except SDK_ERRORS:
            found = "error"
        except Exception as error:
            found = repr(error)
        if found not in wanted:
            wrong[exchange["id"]] = exchange["host"], stream, str(found)[:150], str(wanted[0])[:100]
    print(f"\n{dialect} as {caller.path}: {count} replies, {cited} with translated citations")
    assert not wrong, "\n".join(f"{id}: {what}" for id, what in wrong.items())
