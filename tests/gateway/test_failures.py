"""What a caller sees when providers fail, and what a provider sees when the caller is slow or leaves."""

import asyncio
import json
import threading

import httpx2
import pytest

from llmclient import InvalidRequestError
from llmclient.gateway import app
from tests.support.callers import KEY, SDK_ERRORS, ChatCaller, MessagesCaller, ResponsesCaller, post
from tests.support.calls import until
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, RESPONSES, STALLED
from tests.support.server import Reply


async def test_fallback_before_the_first_content_is_unseen(caller, stream, serve, make):
    own = caller.wire
    down, cut = serve(own.failure(503)), serve(own.stream([*own.opening(), own.error_frame()]))
    chain = [own.provider(down), own.provider(cut), GEMINI.provider(serve(GEMINI.answer("Fi", "ne.")))]
    assert (await caller(make(chain)).ask(stream=stream)).text == "Fine."


@pytest.mark.rotate("is_own")
@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("how", ["error", "reset"])
async def test_a_later_failure_is_the_formats_error_event(caller, is_own, how, serve, make):
    wire = caller.wire if is_own else GEMINI
    frames = [*wire.opening(), wire.delta("One "), 0.01]
    broken = (
        wire.stream([*frames, wire.error_frame("Bad test-key-0001")])
        if how == "error"
        else wire.stream(frames, end="reset")
    )
    client = make(wire.provider(serve(broken)), defaults={"on_interrupt": "restart"}, breaker=None)
    sdk = caller(client).sdk
    create = {ChatCaller: "chat", ResponsesCaller: "responses", MessagesCaller: "messages"}[caller]
    resource = sdk.chat.completions if create == "chat" else getattr(sdk, create)
    seen = []
    with pytest.raises(SDK_ERRORS):
        async for event in await resource.create(**caller.body(stream=True)):
            seen.append(event)
    assert "One " in str(seen)
    text = (await post(client, caller.path, caller.body(stream=True))).text
    for word in ("[DONE]", "message_stop", "response.completed", "test-key-0001", "127.0.0.1"):
        assert word not in text


@pytest.mark.parametrize("wire", [ANTHROPIC, CHAT, RESPONSES], ids=repr)
async def test_an_answer_that_the_client_rejects_is_never_closed(wire, serve, make):
    caller = {ANTHROPIC: MessagesCaller, CHAT: ChatCaller, RESPONSES: ResponsesCaller}[wire]
    client = make(wire.provider(serve(wire.answer("No."))), defaults={"accept": lambda response: False})
    text = (await post(client, caller.path, caller.body(stream=True))).text
    assert "no usable answer" in text
    assert not any(word in text for word in ("[DONE]", "message_stop", "response.completed"))


@pytest.mark.parametrize(
    ("status", "said", "wanted", "shown"),
    [
        (400, "prompt is too long: 9 > 8", 400, "prompt is too long: 9 > 8"),
        (
            400,
            "novel: Extra inputs at 127.0.0.1:81 for org-AbCdEf123456789",
            400,
            "novel: Extra inputs at *** for ***",
        ),
        (429, "Slow down.", 429, "Slow down."),
        (529, "Overloaded.", 529, "Overloaded."),
        (401, "Wrong key of account 77.", 502, "tell the gateway's operator."),
        (404, "No model secret-tune.", 502, "tell the gateway's operator."),
    ],
)
async def test_errors_have_the_formats_envelope_and_status(caller, status, said, wanted, shown, serve, make):
    failing = serve(caller.wire.failure(status, said, {"retry-after": "7"} if status == 429 else None))
    with pytest.raises(SDK_ERRORS) as caught:
        await caller(make(caller.wire.provider(failing))).ask(stream=status > 400)
    reply = caught.value.response
    assert reply.status_code == wanted
    assert reply.json()["error"]["message"].endswith(shown)
    assert reply.json().get("type") == ("error" if caller is MessagesCaller else None)
    assert reply.headers.get("retry-after") == ("7" if status == 429 else None)
    assert reply.headers.get("x-should-retry") == ("false" if wanted == 502 else None)


async def test_of_several_errors_the_caller_gets_the_one_that_it_can_act_on(serve, make):
    page = serve(Reply(b"upstream db-7.corp.example is down", 502))
    alone = await post(make(CHAT.provider(page)), ChatCaller.path, ChatCaller.body())
    assert (alone.status_code, alone.json()["error"]["message"]) == (503, "The provider is unavailable.")
    chain = [CHAT.provider(page), ANTHROPIC.provider(serve(ANTHROPIC.failure(400, "prompt is too long")))]
    both = await post(make(chain), ChatCaller.path, ChatCaller.body())
    assert (both.status_code, both.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(("kind", "status"), [(InvalidRequestError, 400), (RuntimeError, 500)])
async def test_a_hooks_error(kind, status, serve, make, caplog):
    class Guard:
        def before(self, call):
            raise kind(f"not this: {call.messages[0].text}")

    client = make(CHAT.provider(serve()), hooks=[Guard()])
    reply = await post(client, ChatCaller.path, ChatCaller.body("my secret"))
    assert (reply.status_code, "my secret" in reply.text) == (status, status == 400)
    assert "my secret" not in caplog.text


async def send(url, **fields):
    """A caller with a bare socket."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    body = json.dumps(ChatCaller.body(**fields))
    head = f"POST {ChatCaller.path} HTTP/1.1\r\nhost: a\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    return reader, writer


@pytest.mark.parametrize("reply", [STALLED, Reply(status=None, end="hang")], ids=["begun", "silent"])
async def test_a_caller_that_leaves_cancels_the_providers_call(reply, stream, serve, make, host):
    server = serve(reply)
    _, writer = await send(await host(make(CHAT.provider(server))), stream=stream)
    await until(lambda: server.requests)
    await asyncio.sleep(0.02)
    writer.close()
    await until(lambda: not server.open_connections)


async def test_in_process_a_stream_is_live_and_closing_it_cancels_the_call(serve, make):
    server = serve(STALLED)
    sdk = ChatCaller(make(CHAT.provider(server))).sdk
    async with await sdk.chat.completions.create(**ChatCaller.body(stream=True)) as chunks:
        assert (await anext(chunks)).choices[0].delta.content == "One "
    await until(lambda: not server.open_connections)
    with pytest.raises(SDK_ERRORS, match="timed out"):
        await sdk.chat.completions.create(**ChatCaller.body(), timeout=0.05)
    await until(lambda: not server.open_connections)


async def test_a_slow_caller_slows_the_provider_and_a_stalled_one_is_dropped(serve, make, host, monkeypatch):
    monkeypatch.setattr(app, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(app, "SEND_SECONDS", 0.25)
    taken, frame = [], CHAT.delta("x" * 200_000)
    server = serve(CHAT.stream(taken.append(1) or frame for _ in range(2000)))
    _, writer = await send(await host(make(CHAT.provider(server))), stream=True)
    await until(lambda: taken and not server.open_connections)
    writer.close()
    assert len(taken) < 500


async def test_a_silent_stream_is_kept_alive(caller, serve, make, host, monkeypatch):
    monkeypatch.setattr(app, "HEARTBEAT_SECONDS", 0.01)
    go = threading.Event()
    server = serve(GEMINI.answer("Fine.", delay=go), Reply(b"", 503, delay=0.1))
    url = await host(make(GEMINI.provider(server)))
    http = httpx2.AsyncClient(trust_env=False, verify=False, headers={"x-api-key": KEY})
    async with http, http.stream("POST", url + caller.path, json=caller.body(stream=True)) as reply:
        lines = reply.aiter_lines()
        assert await anext(lines) in (": keep-alive", "event: ping")
        go.set()
        assert "Fine." in "".join([line async for line in lines])
    with pytest.raises(SDK_ERRORS, match="unavailable"):
        await caller(url).ask(stream=True)
