"""Each format, through its official SDK, answered by each kind of provider."""

import base64
import json

import httpx
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from llmclient import GatewayTransport, LlmClient, Tenant
from llmclient.testing import FakeProvider
from tests.support.callers import PORT_SCHEMA, ChatCaller, MessagesCaller, ResponsesCaller, notes, post
from tests.support.canned import canned
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES, named
from tests.support.scripted import OBAN, PNG, Call, Think, says
from tests.support.server import json_reply

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.rotate("stream")
async def test_a_tool_conversation_keeps_its_signatures(caller, wire, stream, serve, make):
    signed = Call("call_1", signature="call-signature") if wire is GEMINI else Call("call_1")
    server = serve(
        says(wire, Think("Hm, tides.", "thought-signature"), "Looking.", signed), says(wire, "At six.")
    )
    if wire is caller.wire:  # An SDK needs more of a stream than the invented ones have.
        stream = False
    sdk = caller(make(wire.provider(server)))
    first = await sdk.ask(stream=stream, tools=[caller.tool])
    assert (first.text, [call[1:] for call in first.calls]) == ("Looking.", [("tide", OBAN)])
    second = await sdk.ask([*HI, *first.turn, *caller.results(first)], stream, tools=[caller.tool])
    assert second.text == "At six."
    sent = server.requests[1].body.decode()
    assert "06:10" in sent
    assert "Looking." in sent
    assert "llmclient" not in sent
    assert ("thought-signature" in sent) == (wire is not OLLAMA)
    assert ("call-signature" in sent) == (wire is GEMINI)


@pytest.mark.rotate("stream")
@pytest.mark.parametrize("other", [ANTHROPIC, RESPONSES], ids=repr)
async def test_signed_reasoning_survives_a_turn_with_no_call(caller, other, stream, serve, make):
    server = serve(says(other, Think("", "opaque-signature"), "One."))
    sdk = caller(make(other.provider(server)))
    first = await sdk.ask(stream=stream and other is not caller.wire)
    await sdk.ask([*HI, *first.turn, *HI])
    assert b"opaque-signature" in server.requests[1].body


async def test_seals_never_reach_a_provider_of_the_callers_format(caller, stream, serve, make):
    gemini = serve(says(GEMINI, Think("Hm.", "signature"), Call("call_1", signature="signature")))
    first = await caller(make(GEMINI.provider(gemini))).ask(stream=stream, tools=[caller.tool])
    own = serve(caller.wire.answer("Fine."))
    await caller(make(caller.wire.provider(own))).ask([*HI, *first.turn, *caller.results(first)])
    sent = own.requests[0].body
    assert sent.count(b'"call_1"') == 2
    assert not any(word in sent for word in (b"llmclient", b"signature", b"Hm."))


async def test_a_signature_survives_a_framework_that_turns_reasoning_into_text(serve, make):
    server = serve(says(ANTHROPIC, Think("Hm.", "signed"), Call("call_1")))
    sdk = ResponsesCaller(make(ANTHROPIC.provider(server)))
    first = await sdk.ask()
    echo = {"role": "assistant", "content": "<think>\nHm.\n</think>"}
    await sdk.ask([*HI, echo, first.turn[-1], *sdk.results(first)])
    thinking, call = server.requests[1].json["messages"][1]["content"]
    assert (thinking["signature"], call["id"]) == ("signed", "call_1")


async def test_a_damaged_seal_is_refused(make):
    call = {"id": "a__llmclient1_e30", "function": {"name": "tide", "arguments": "{}"}}
    body = ChatCaller.body([*HI, {"role": "assistant", "tool_calls": [call]}])
    reply = await post(make(FakeProvider("Fine.")), ChatCaller.path, body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_signature")


async def test_what_we_do_not_know_passes_through_in_its_own_format(stream, serve, make):
    block = {"type": "hologram", "beams": 3}
    frames = [*ANTHROPIC.frames("Fine.")[:3], named("ping"), named("novel", x=1), *ANTHROPIC.closing("")]
    whole = {**ANTHROPIC.whole(""), "content": [block, {"type": "text", "text": "Fine."}], "novel": 1}
    server = serve(ANTHROPIC.stream(frames) if stream else json_reply(whole))
    client = make(ANTHROPIC.provider(server, headers={"anthropic-beta": "ours"}))
    body = MessagesCaller.body([{"role": "user", "content": [block]}], stream=stream, novel={"a": [1.50]})
    headers = {"anthropic-beta": "theirs", "x-api-key": "callers", "cookie": "a", "x-other": "b"}
    reply = await post(client, "/v1/messages?beta=true", body, headers)
    [sent] = server.requests
    assert {"stream": False, **sent.json} == {**body, "model": "test-model"}
    assert (sent.headers["anthropic-beta"], sent.headers["x-api-key"]) == ("ours,theirs", "test-key-0001")
    assert sent.headers.keys().isdisjoint({"cookie", "x-other"})
    assert reply.content == b"".join(frames) if stream else reply.json() == whole
    assert notes(reply) == []


async def test_across_formats_a_header_lists_what_was_left_out(caller, stream, serve, make):
    server = serve(GEMINI.answer("Fine."))
    body = caller.body(stream=stream, temperature=0.5, **{"nov\r\nel\x7fé": 1})
    reply = await post(make(GEMINI.provider(server)), caller.path, body)
    assert server.requests[0].json["generationConfig"]["temperature"] == 0.5
    [note] = notes(reply)
    assert (note["code"], note["message"][:4]) == ("field_dropped", "'nov")


async def test_a_block_with_no_translation_passes_over_other_formats(serve, make):
    other, own = serve(CHAT.answer("No.")), serve(ANTHROPIC.answer("Yes."))
    body = MessagesCaller.body([{"role": "user", "content": [{"type": "hologram"}]}])
    reply = await post(make([CHAT.provider(other), ANTHROPIC.provider(own)]), "/v1/messages", body)
    assert reply.json()["content"][0]["text"] == "Yes."
    reply = await post(make(CHAT.provider(other)), "/v1/messages", body)
    assert (reply.status_code, other.requests) == (400, [])
    assert "messages[0]: unknown part type 'hologram'" in reply.text


async def test_a_server_that_refuses_the_callers_spelling_gets_the_clients(serve, make):
    server = serve(CHAT.failure(400, "unknown role"), CHAT.answer("Fine."))
    body = ChatCaller.body([{"role": "developer", "content": "Be brief."}, *HI], novel=1)
    assert (await post(make(CHAT.provider(server)), ChatCaller.path, body)).status_code == 200
    sent = [(request.json["messages"][0]["role"], request.json["novel"]) for request in server.requests]
    assert sent == [("developer", 1), ("system", 1)]


async def test_the_operators_defaults_and_a_tenants_identity_apply(caller, serve, make):
    server = serve(caller.wire.answer("Fine."))
    client = make(caller.wire.provider(server), defaults={"temperature": 0.25, "top_p": 0.5})
    await caller(client).ask(extra_body={"top_p": 0.75})
    assert (server.requests[0].json["temperature"], server.requests[0].json["top_p"]) == (0.25, 0.75)
    await caller(client, tenant=Tenant("acme", system="You work for Acme.")).ask()
    assert b"You work for Acme." in server.requests[1].body


@pytest.mark.rotate("stream")
@pytest.mark.parametrize("said", [['{"port": ', '"Oban"}'], ["```json\n", '{"port": "Oban"}', "\n```"]])
async def test_typed_output_is_json_alone(caller, said, stream, serve, make):
    server = serve(OLLAMA.answer(*said))
    answer = await caller(make(OLLAMA.provider(server))).ask(
        stream=stream, extra_body=caller.typed(PORT_SCHEMA)
    )
    assert json.loads(answer.text) == OBAN
    assert server.requests[0].json["format"]["required"] == ["port"]


async def test_typed_output_that_is_wrong_is_an_error_and_one_that_is_cut_is_not(stream, serve, make):
    body = ChatCaller.body(stream=stream, **ChatCaller.typed(PORT_SCHEMA))
    wrong = await post(make(GEMINI.provider(serve(says(GEMINI, "{}")))), ChatCaller.path, body)
    assert "invalid_output" in wrong.text
    assert "[DONE]" not in wrong.text
    cut = await post(make(GEMINI.provider(serve(says(GEMINI, '{"po', cut=True)))), ChatCaller.path, body)
    assert '"finish_reason":"length"' in cut.text


async def test_a_callers_pattern_is_never_run(serve, make):
    schema = {"type": "object", "properties": {"port": {"type": "string", "pattern": "^(a|aa)+$"}}}
    client = make(GEMINI.provider(serve(GEMINI.answer(json.dumps({"port": "a" * 80 + "!"})))))
    reply = await post(client, ChatCaller.path, ChatCaller.body(**ChatCaller.typed(schema)))
    assert "schema_not_checked" in [note["code"] for note in notes(reply)]


async def test_a_malformed_schema_is_refused_even_if_it_is_never_run(serve, make):
    body = ChatCaller.body(**ChatCaller.typed({"$defs": 1, "pattern": "a"}))
    reply = await post(make(GEMINI.provider(serve())), ChatCaller.path, body)
    assert (reply.status_code, "not a valid JSON schema" in reply.text) == (400, True)


async def test_an_image_crosses_formats(caller, serve, make):
    data = base64.b64encode(PNG).decode()
    url = f"data:image/png;base64,{data}"
    part = {
        ChatCaller: {"type": "image_url", "image_url": {"url": url}},
        ResponsesCaller: {"type": "input_image", "image_url": url},
        MessagesCaller: {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        },
    }[caller]
    server = serve(GEMINI.answer("A dot."))
    await caller(make(GEMINI.provider(server))).ask([{"role": "user", "content": [part]}])
    assert server.requests[0].json["contents"][0]["parts"][0]["inlineData"]["data"] == data


async def test_a_usage_chunk_comes_only_when_asked_for(wire, serve, make):
    sdk = ChatCaller(make(wire.provider(serve(wire.answer("Fi", "ne."))))).sdk
    chunks = [chunk async for chunk in await sdk.chat.completions.create(**ChatCaller.body(stream=True))]
    assert all(chunk.choices for chunk in chunks)
    counted = await sdk.chat.completions.create(
        **ChatCaller.body(stream=True, stream_options={"include_usage": True})
    )
    assert [chunk async for chunk in counted][-1].usage.total_tokens == 18


async def test_embeddings_models_and_counts(serve, make):
    vectors = {"data": [{"embedding": [0.5, -2.0]}], "model": "embedder", "usage": {"prompt_tokens": 3}}
    embedder, counter = serve(json_reply(vectors)), serve(json_reply({"input_tokens": 42}))
    routes = {"org/embed": make(CHAT.provider(embedder))}
    client = make(ANTHROPIC.provider(counter))
    openai, anthropic = ChatCaller(client, routes=routes).sdk, MessagesCaller(client, routes=routes).sdk
    for more in ({}, {"encoding_format": "float", "extra_body": {"input_type": "query"}}):
        result = await openai.embeddings.create(model="org/embed", input="Hi", **more)
        assert (result.data[0].embedding, result.usage.prompt_tokens) == ([0.5, -2.0], 3)
    assert embedder.requests[1].json["input_type"] == "query"
    for sdk in (openai, anthropic):
        assert [model.id async for model in sdk.models.list()] == ["default", "org/embed"]
        assert (await sdk.models.retrieve("org/embed")).id == "org/embed"
    assert (await anthropic.messages.count_tokens(model="default", messages=HI)).input_tokens == 42
    estimate = await post(routes["org/embed"], "/v1/messages/count_tokens", MessagesCaller.body("word " * 80))
    assert (estimate.json(), notes(estimate)[0]["code"]) == ({"input_tokens": 105}, "count_estimated")


@settings(max_examples=settings().max_examples // 10)
@given(st.lists(st.sampled_from(["\n\ndata: [DONE]\n\n", *'\r\n\u2028\0"\\ é🌊']), min_size=1))
def test_any_text_stays_text_in_a_stream_on_trio_and_httpx(pieces):
    async def run(caller, wire):
        transport = GatewayTransport(LlmClient(canned(wire.adapter, wire.frames("x", *pieces))))
        async with httpx.AsyncClient(transport=transport) as http:
            reply = await http.post(f"http://127.0.0.1:9{caller.path}", json=caller.body(stream=True))
        async with LlmClient(canned(caller.wire.adapter, [reply.content])).generate_stream("Hi") as events:
            assert "".join([text async for text in events.iter_text()]) == "x" + "".join(pieces)

    for caller in (ChatCaller, ResponsesCaller, MessagesCaller):
        for wire in (caller.wire, GEMINI):
            trio.run(run, caller, wire)
