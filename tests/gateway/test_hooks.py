"""Nothing gets past a hook in either direction, though it has the provider's own format."""

import pytest

from llmclient import TextEvent
from tests.support.callers import ChatCaller, MessagesCaller, ResponsesCaller, notes, post
from tests.support.formats import ANTHROPIC, CHAT, named, sse
from tests.support.hooks import Hook, hide
from tests.support.server import json_reply

BEFORE = Hook(before=lambda call: call.map_text(hide))
AFTER = Hook(after=lambda call, response: response.map_text(hide))
EVENT = Hook(event=lambda call, event: TextEvent(hide(event.text)) if event.type == "text" else None)


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def after_hi(*items):
    return [{"role": "user", "content": "Hi"}, *items, {"role": "user", "content": "More"}]


def said(content, **fields):
    return after_hi({"role": "assistant", "content": content, **fields})


@pytest.mark.rotate("stream")
@pytest.mark.parametrize("prompt", ["A secret", "Hi"])
async def test_passing_through_does_not_bypass_hooks(caller, prompt, stream, serve, make):
    server = serve(caller.wire.answer("It is secret."))
    client = make(caller.wire.provider(server), hooks=[BEFORE, EVENT, AFTER])
    reply = await post(client, caller.path, caller.body(prompt, stream=stream, echo=prompt))
    assert b"secret" not in server.requests[0].body
    assert "It is ***." in reply.text
    assert "secret" not in reply.text


TEXT_FILE = {"type": "text", "media_type": "text/plain", "data": "x"}
PDF = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
CITED = {"type": "text", "text": "Yes", "citations": [{"type": "char_location", "cited_text": "secret"}]}
NAMED_FILE = {"type": "file", "file": {"filename": "secret.pdf", "file_data": "JVBERi0="}}
SEARCH = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "a"}, "x": "secret"}
# Each has the field that a note must name, or None if the hook is shown the text.
UNSEEN = [
    *[
        (
            MessagesCaller,
            {"messages": user({"type": "document", "title": "secret", "source": it, **more})},
            None,
        )
        for it in (TEXT_FILE, PDF)
        for more in ({}, {"citations": {"enabled": True}})
    ],
    (MessagesCaller, {"messages": said([CITED])}, "citations"),
    (MessagesCaller, {"metadata": {"user_id": "secret"}}, "metadata"),
    (ChatCaller, {"messages": said("No", refusal="secret")}, "refusal"),
    (ChatCaller, {"messages": user({"type": "text", "text": "Hi", "novel": "secret"})}, "novel"),
    (ChatCaller, {"messages": user(NAMED_FILE)}, None),
    (ChatCaller, {"prediction": {"type": "content", "content": "secret"}}, "prediction"),
    (ChatCaller, {"user": "secret"}, "user"),
    (ResponsesCaller, {"metadata": {"a": "secret"}}, "metadata"),
    (ResponsesCaller, {"input": after_hi(SEARCH)}, None),
]


async def test_no_text_is_sent_that_a_before_hook_was_not_shown(serve, make):
    servers = {it: serve(it.wire.answer("Fine.")) for it in (ChatCaller, MessagesCaller, ResponsesCaller)}
    for caller, fields, noted in UNSEEN:
        server, body = servers[caller], caller.body(**fields)
        await post(make(caller.wire.provider(server)), caller.path, body)
        assert b"secret" in server.requests[-1].body
        client = make(caller.wire.provider(server), hooks=[BEFORE])
        reply = await post(client, caller.path, body, {"anthropic-beta": "secret"})
        assert reply.status_code == 200, reply.text
        assert "secret" not in f"{server.requests[-1].body}{server.requests[-1].headers}", fields
        assert noted is None or noted in str(notes(reply))


async def test_a_summary_of_earlier_turns_is_redacted_and_a_signature_is_kept(serve, make):
    server = serve(ANTHROPIC.answer("Fine."))
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln+secret"}
    body = MessagesCaller.body(said([{"type": "compaction", "content": "A secret"}, thinking, CITED]))
    await post(make(ANTHROPIC.provider(server, "claude-sonnet-4-5"), hooks=[BEFORE]), "/v1/messages", body)
    sent = server.requests[0].json["messages"][1]["content"]
    assert sent[:2] == [{"type": "compaction", "content": "A ***"}, thinking]


async def test_unseen_text_is_not_sent_to_be_counted_or_embedded(serve, make):
    server = serve(json_reply({"input_tokens": 1, "data": [{"embedding": [0.5]}]}))
    for wire, path, body in [
        (ANTHROPIC, "/v1/messages/count_tokens", MessagesCaller.body(said([CITED]))),
        (CHAT, "/v1/embeddings", {"model": "default", "input": "Hi", "user": "secret"}),
    ]:
        assert (await post(make(wire.provider(server), hooks=[BEFORE]), path, body)).status_code == 200
        assert b"secret" not in server.requests[-1].body


async def test_what_hooks_cannot_check_and_the_request_needs_is_refused(serve, make):
    server = serve()
    for hook, fields in [
        (BEFORE, {"messages": user({"type": "hologram", "text": "secret"})}),
        (AFTER, {"tools": [{"type": "hologram"}]}),
    ]:
        client = make(ANTHROPIC.provider(server), hooks=[hook])
        reply = await post(client, "/v1/messages", MessagesCaller.body(**fields))
        assert (reply.status_code, server.requests) == (400, [])
        assert "hooks cannot check" in reply.text
        assert "hologram" in reply.text


@pytest.mark.parametrize(("hook", "stream"), [(AFTER, False), (AFTER, True), (EVENT, True)])
async def test_the_caller_gets_only_what_a_hook_could_judge(caller, hook, stream, serve, make):
    wire = caller.wire
    extra = sse({"choices": [{"index": 1, "delta": {"content": "secret"}}]})
    frames = [*wire.opening(), wire.delta("Fine."), extra if wire is CHAT else named("novel", x="secret")]
    whole = json_reply({**wire.whole("Fine."), "instructions": "secret"})
    server = serve(wire.stream([*frames, *wire.closing("Fine.")]) if stream else whole)
    reply = await post(
        make(wire.provider(server), hooks=[hook]), caller.path, caller.body(stream=stream, novel=1)
    )
    assert ("Fine." in reply.text, "secret" in reply.text) == (True, False)
    assert [note["code"] for note in notes(reply)] == ["reply_rewritten"]
    assert server.requests[0].json["novel"] == 1


@pytest.mark.parametrize("message", [{"content": "Fine."}, {"content": None, "refusal": "A secret"}])
async def test_logprobs_and_refusals_do_not_get_past_a_hook(message, serve, make):
    token = {"token": "Fine.", "logprob": -1, "top_logprobs": [{"token": "secret", "logprob": -2}]}
    choice = {"message": message, "finish_reason": "stop", "logprobs": {"content": [token]}}
    client = make(CHAT.provider(serve(json_reply({"choices": [choice]}))), hooks=[AFTER])
    reply = await post(client, ChatCaller.path, ChatCaller.body(logprobs=True, top_logprobs=1))
    assert (reply.status_code, "secret" in reply.text) == (200, False)
    assert "logprobs were left out" in str(notes(reply))
