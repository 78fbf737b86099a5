import asyncio
import gc
import inspect
import json
import logging
import threading

import anyio
import pytest
from pydantic import BaseModel

from llmclient import (
    ChatMessage,
    ConfigurationError,
    Document,
    InvalidRequestError,
    LlmClient,
    LlmError,
    Media,
    OpenAIChat,
    OutputValidationError,
    Response,
    StreamInterruptedError,
    SyncLlmClient,
    Tenant,
    TextEvent,
    ToolCall,
    ToolResult,
    UnavailableError,
)
from tests.support.batches import Vendor
from tests.support.calls import ask, codes, until
from tests.support.hooks import ANTHROPIC, CHAT, Hook, Refused, fake_of, hide, hide_answer, read, refuse
from tests.support.lookups import look_up
from tests.support.threaded import make_client


class Person(BaseModel):
    name: str


def hide_event(call, event):
    return TextEvent(hide(event.text)) if event.type == "text" else None


def ending(outcomes):
    return Hook(ended=lambda call, outcome: outcomes.append(outcome))


VENDOR = Vendor()


def anything(request):
    if VENDOR.serves(request):
        return VENDOR(request)
    is_chat = request.path.endswith("/messages") or request.path.endswith("/chat/completions")
    wire = ANTHROPIC if request.path.endswith("/messages") else CHAT
    return wire.answer("Hello")(request) if is_chat else look_up(request)


ARGUMENTS = {
    **dict.fromkeys(["generate", "generate_stream", "count_tokens", "preview", "embed"], ("Hi",)),
    "rerank": ("Hi", ["Hello"]),
    **dict.fromkeys(["generate_many", "submit_batch"], (["Hi"],)),
    "list_models": (),
    "check": (),
}
# A new public method must be added to one list or the other.
SEND_NOTHING = {
    "health",
    "members",
    "spend",
    "override",
    "defaults",
    "from_env",
    "from_config",
    "close",
    "aclose",
}
SEND_NOTHING |= {"open_batch"}  # The job's own calls are walked through below.


async def make_call(client, name):
    result = getattr(client, name)(*ARGUMENTS.get(name, ()))
    if inspect.isawaitable(result) and not name.endswith("_stream"):
        result = await result
    elif hasattr(result, "__aiter__"):
        result = [item async for item in result]
    elif hasattr(result, "__next__"):
        result = list(result)
    if name in ("generate_many", "results") and result[0].error:
        raise result[0].error
    return result


@pytest.mark.parametrize("kind", [LlmClient, SyncLlmClient])
async def test_no_public_call_escapes_the_hooks(kind, serve):
    server = serve(anything)
    chain = [ANTHROPIC.provider(server), CHAT.provider(server)]
    names = {name for name in dir(kind) if not name.startswith("_")} - SEND_NOTHING
    assert names == ARGUMENTS.keys()
    for name in names:
        seen = []
        watch = Hook(**{m: lambda *_, m=m, seen=seen: seen.append(m) for m in ("before", "after", "ended")})
        await make_call(kind(chain, hooks=[watch]), name)
        assert seen == (
            ["before"] if name in ("preview", "submit_batch") else ["before", "after", "ended"]
        ), name
        sent = len(server.requests)
        with pytest.raises(Refused):
            await make_call(kind(chain, hooks=[Hook(before=refuse)]), name)
        assert len(server.requests) == sent, name
        if name not in ("preview", "submit_batch"):
            with pytest.raises(Refused):
                await make_call(kind(chain, hooks=[Hook(after=refuse)]), name)


@pytest.mark.parametrize("kind", [LlmClient, SyncLlmClient])
async def test_no_call_of_a_submitted_batch_escapes_the_hooks(kind, serve):
    server = serve(anything)
    chain = [ANTHROPIC.provider(server)]
    job = await make_call(kind(chain), "submit_batch")
    expected = {
        "status": ["before batch_status", "after batch_status", "ended batch_status"],
        "cancel": ["before batch_cancel", "after batch_cancel", "ended batch_cancel"],
    }
    expected["results"] = [*expected["status"], "after generate", "ended generate"]
    assert {name for name in dir(job) if not name.startswith("_")} == {"id", *expected}
    for name, wanted in expected.items():
        seen = []
        watch = Hook(
            **{
                m: lambda call, *_, m=m, seen=seen: seen.append(f"{m} {call.operation}")
                for m in ("before", "after", "ended")
            }
        )
        await make_call(kind(chain, hooks=[watch]).open_batch(job.id), name)
        assert seen == wanted
        sent = len(server.requests)
        with pytest.raises(Refused):
            await make_call(kind(chain, hooks=[Hook(before=refuse)]).open_batch(job.id), name)
        assert len(server.requests) == sent, name


async def test_a_hook_sees_the_call_and_attempts_carry_its_id(serve, engine, stream):
    server, calls, attempts = serve(CHAT.failure(500), CHAT.answer("Hello")), [], []
    client = make_client(
        [CHAT.provider(server), CHAT.provider(server, "other")],
        engine=engine,
        hooks=[Hook(before=calls.append)],
        on_attempt=attempts.append,
        defaults={"metadata": {"app": "shop"}},
    )
    response = await ask(client, "Hi", stream, seed=1, tenant=Tenant("acme"), metadata={"user": "u-77"})
    (call,) = calls
    assert (call.operation, call.messages, call.stream) == ("generate", (ChatMessage("user", "Hi"),), stream)
    assert (call.options, call.tenant.id) == ({"seed": 1}, "acme")
    assert call.metadata == {"app": "shop", "user": "u-77"}
    assert [(a.call_id, a.metadata) for a in attempts] == [(call.id, call.metadata)] * 2
    assert list(response.attempts) == attempts
    assert all(b"u-77" not in request.body for request in server.requests)
    with pytest.raises(AttributeError):
        call.tenant = None
    with pytest.raises(TypeError, match="read-only"):
        call.options["seed"] = 2


async def test_each_row_of_a_bulk_job_is_a_call():
    calls = []
    client = LlmClient(fake_of("a", "b"), hooks=[Hook(before=calls.append)])
    results = [result async for result in client.generate_many(["1", "2"], metadata={"job": 1})]
    assert len({call.id for call in calls}) == 2
    assert {result.response.attempts[0].call_id for result in results} == {call.id for call in calls}


async def test_map_text_leaves_no_text_out(serve, wire, stream):
    server = serve(wire.answer("Hello"))
    client = LlmClient(wire.provider(server), hooks=[Hook(before=lambda call: call.map_text(hide))])
    history = [
        ChatMessage("user", ["A secret", Media.from_bytes(b"a secret file", "text/plain")], name="secret"),
        ChatMessage(
            "assistant", ["secret", ToolCall.parse("call_1", "f", '{"a": [{"secret": "secret"}], "n": 1.50}')]
        ),
        ChatMessage("tool", [ToolResult("call_1", {"found": "secret"})]),
    ]
    options = {"system": "The secret", "tools": [{"name": "f", "parameters": {"type": "object"}}]}
    await ask(client, history, stream, **options)
    assert b"secret" not in server.requests[0].body and server.requests[0].body.count(b"***") >= 5
    assert client.preview(history, stream=stream, **options)[0].body == server.requests[0].json


async def test_before_may_change_options_chain_and_tenant(serve, stream):
    first, second, outcomes = serve(CHAT.answer("1")), serve(CHAT.answer("2")), []

    async def route(call):
        options = {**call.options, "providers": CHAT.provider(second), "temperature": 0.5}
        return call.replace(options=options, tenant=Tenant("acme"), metadata={"routed": True})

    client = LlmClient(CHAT.provider(first), hooks=[Hook(before=route), ending(outcomes)])
    response = await ask(client, "Hi", stream, seed=3)
    assert (response.content, response.attempts[0].tenant, outcomes) == ("2", "acme", [response])
    assert response.attempts[0].metadata == {"routed": True}
    assert second.requests[0].json.items() >= {"seed": 3, "temperature": 0.5}.items()
    assert codes(client.preview("Hi")[0]) == ["hook_not_run"]


async def test_before_may_answer_and_the_answer_is_judged_and_typed(stream):
    fake = fake_of("unused")
    canned = Hook(before=lambda call: Response.from_content('{"name": "secret"}'))
    client = LlmClient(fake, hooks=[canned, Hook(after=hide_answer)])
    response = await ask(client, "Hi", stream, output=Person)
    assert (response.output, response.cost, fake.requests) == (Person(name="***"), 0, [])
    assert "a hook answers" in str(client.preview("Hi")[0].error)


async def test_texts_are_redacted_before_they_are_embedded(serve):
    server = serve(look_up)
    client = LlmClient(CHAT.provider(server), hooks=[Hook(before=lambda call: call.map_text(hide))])
    await client.embed(["a secret", "b"])
    assert server.requests[0].json["input"] == ["a ***", "b"]


@pytest.mark.parametrize("hook", [Hook(after=hide_answer), Hook(event=hide_event)], ids=["after", "event"])
async def test_nothing_of_a_replaced_answer_is_left(serve, engine, hook):
    server, events = serve(CHAT.answer('{"name": "a ', "secret", '"}')), []
    client = make_client(CHAT.provider(server), engine=engine, hooks=[hook])
    await read(client.generate_stream("Hi", output=Person, keep_frames=True), events)
    assert "secret" not in json.dumps([event.to_dict() for event in events])
    assert [event.value for event in events if event.type == "partial"][-1] == {"name": "a ***"}
    assert events[-1].response.output == Person(name="a ***")


async def test_text_from_a_hook_must_still_match_the_output(stream):
    client = LlmClient(fake_of("[1]"), hooks=[Hook(after=lambda _, old: old.replace(content="No."))])
    with pytest.raises(OutputValidationError, match="after a hook"):
        await ask(client, "Hi", stream, output=list[int])


async def test_after_alone_holds_a_stream_and_ended_does_not(serve, engine):
    for hook, is_held in [(Hook(after=lambda *_: None), True), (ending([]), False)]:
        gate, events = threading.Event(), []
        frames = CHAT.frames("a", "b")
        server = serve(CHAT.stream([*frames[:2], gate, *frames[2:]]))
        client = make_client(CHAT.provider(server), engine=engine, hooks=[hook])
        reading = asyncio.create_task(read(client.generate_stream("Hi"), events))
        await until(lambda server=server: server.requests)
        await (anyio.sleep(0.05) if is_held else until(events.__len__))
        assert bool(events) is not is_held
        gate.set()
        await reading
        assert [event.type for event in events] == ["text", "text", "done"]


async def test_a_held_stream_falls_back_unseen_and_its_error_holds_nothing():
    def broken():
        return fake_of(["secret", UnavailableError("cut")])

    hooks = [Hook(after=hide_answer)]
    client = LlmClient([broken(), fake_of("Hello")], hooks=hooks)
    assert [text async for text in client.generate_stream("Hi").iter_text()] == ["Hello"]
    stream = LlmClient(broken(), hooks=hooks, retries=0).generate_stream("Hi")
    with pytest.raises(UnavailableError) as caught:
        await anext(stream)
    assert "secret" not in json.dumps([caught.value.to_dict(), stream.partial.to_dict()])
    assert caught.value.__context__ is None and caught.value.attempts


async def test_an_interruption_tells_of_what_the_hooks_let_through():
    client = LlmClient(fake_of(["a secret", UnavailableError("cut")]), hooks=[Hook(event=hide_event)])
    with pytest.raises(StreamInterruptedError) as caught:
        await ask(client, stream=True)
    assert caught.value.partial.content == "a ***"


async def test_an_event_hook_may_drop_hold_back_and_add():
    held = []

    def event(call, event):
        if event.type == "text":
            held.append(event.text)
        return [TextEvent("".join(held).upper())] if event.type == "done" else []

    script = ["a", "b", ToolCall("call_1", "f", {})]
    response = await ask(LlmClient(fake_of(script), hooks=[Hook(event=event)]), stream=True)
    assert (response.content, response.tool_calls, response.finish_reason) == ("AB", (), "stop")


async def test_a_restart_cannot_be_dropped_or_read_as_text():
    def client():
        chain = [fake_of(["a", UnavailableError("cut")]), fake_of("b")]
        drop = Hook(event=lambda call, event: [] if event.type == "restart" else None)
        return LlmClient(chain, hooks=[drop], defaults={"on_interrupt": "restart"})

    assert (await ask(client(), stream=True)).content == "b"
    with pytest.raises(StreamInterruptedError):
        async with client().generate_stream("Hi") as stream:
            await read(stream.iter_text(), [])


async def test_a_hook_that_raises_in_a_stream_closes_it(serve, engine):
    server, outcomes = serve(CHAT.stream(CHAT.frames("a")[:2], end="hang")), []
    client = make_client(CHAT.provider(server), engine=engine, hooks=[Hook(event=refuse), ending(outcomes)])
    stream = client.generate_stream("Hi")
    with pytest.raises(Refused):
        await anext(stream)
    with pytest.raises(LlmError):
        await anext(stream)
    assert stream.partial.content == "" and [type(outcome) for outcome in outcomes] == [Refused]
    await until(lambda: not server.open_connections)


@pytest.mark.parametrize("way", ["close", "cancel", "drop"])
async def test_ended_hears_once_of_a_call_that_was_given_up(serve, way):
    server, outcomes = serve(CHAT.stream(CHAT.frames("a")[:2], end="hang")), []

    async def ended(call, outcome):
        await anyio.sleep(0.01)
        outcomes.append(outcome)

    async with LlmClient(CHAT.provider(server), hooks=[Hook(ended=ended)]) as client:
        stream = client.generate_stream("Hi")
        await anext(stream)
        if way == "close":
            await stream.aclose()
            assert outcomes
        elif way == "cancel":
            with anyio.move_on_after(0.01):
                await anext(stream)
        del stream
        gc.collect(0)
        await anyio.sleep(0)
    assert [(error.code, error.attempts[0].outcome) for error in outcomes] == [("cancelled", "cancelled")]


async def test_a_call_waits_for_ended_whose_error_is_only_logged(engine, stream, serve, caplog):
    seen = []

    async def slow(call, outcome):
        await anyio.sleep(0.02)
        seen.append(outcome.content)

    hooks = [Hook(ended=refuse), Hook(ended=slow)]
    client = make_client(CHAT.provider(serve(CHAT.answer("Hello"))), engine=engine, hooks=hooks)
    if stream:
        await read(client.generate_stream("Hi"), [])
    else:
        await client.generate("Hi")
    assert seen == ["Hello"]
    assert [r.message for r in caplog.records if r.levelno == logging.ERROR] == ["Hook.ended raised"]


def test_plain_hooks_of_a_blocking_client_run_in_the_callers_thread():
    threads = []
    note = Hook(
        **dict.fromkeys(
            ["before", "event", "after", "ended"], lambda *_: threads.append(threading.get_ident())
        )
    )
    with SyncLlmClient(fake_of("a", "b", "c", ["d", 5.0]), hooks=[note]) as client:
        client.generate("Hi")
        list(client.generate_stream("Hi"))
        list(client.generate_many(["Hi"]))
        with client.generate_stream("Hi"):
            pass
    assert threads == [threading.get_ident()] * 14


def test_hooks_work_on_trio():
    async def main():
        outcomes = []

        async def ended(call, outcome):
            outcomes.append(outcome.content)

        client = LlmClient(fake_of("secret", "secret"), hooks=[Hook(after=hide_answer, ended=ended)])
        await ask(client)
        await ask(client, stream=True)
        return outcomes

    assert anyio.run(main, backend="trio") == ["***", "***"]


class Mistyped:
    def befor(self, call): ...

    def ended(self, call, outcome): ...


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (Hook(before=refuse), "must be a list"),
        ([Hook], "not a class"),
        ([refuse], "needs a method named"),
        ([Mistyped()], "befor: name it before"),
    ],
)
def test_what_is_no_hook_is_refused(hooks, message):
    with pytest.raises(ConfigurationError, match=message):
        LlmClient(OpenAIChat("m", base_url="http://127.0.0.1:1"), hooks=hooks)


@pytest.mark.parametrize("method", ["before", "event", "after"])
@pytest.mark.parametrize("value", [False, "text"])
async def test_a_wrong_return_fails_the_call(method, value):
    client = LlmClient(fake_of("a"), hooks=[Hook(**{method: lambda *_: value})])
    with pytest.raises(ConfigurationError, match=f"Hook.{method} returned"):
        await ask(client, stream=True)


async def test_what_a_hook_gives_is_checked_as_a_callers_is(stream):
    for change, message in [({"messages": " "}, "empty"), ({"options": {"seed": "x"}}, "seed")]:
        client = LlmClient(fake_of("a"), hooks=[Hook(before=lambda call, c=change: call.replace(**c))])
        with pytest.raises(InvalidRequestError, match=message):
            await ask(client, stream=stream)


async def test_after_gets_what_the_same_hooks_event_let_through():
    def event(call, event):
        return [] if event.type == "tool_call" else hide_event(call, event)

    hook = Hook(event=event, after=lambda call, response: response.replace(content=response.content.strip()))
    client = LlmClient(fake_of(["a secret", ToolCall("call_1", "f", {})]), hooks=[hook])
    response = await ask(client, stream=True)
    assert (response.content, response.tool_calls) == ("a ***", ())


async def test_ended_has_the_attempts_of_a_refused_answer(stream):
    calls = []
    client = LlmClient(fake_of("a"), hooks=[Hook(after=refuse, ended=lambda call, _: calls.append(call))])
    with pytest.raises(Refused):
        await ask(client, stream=stream)
    assert [attempt.outcome for attempt in calls[0].attempts] == ["answered"]


async def test_a_hook_cannot_shift_texts_against_their_results():
    client = LlmClient(fake_of(), hooks=[Hook(before=lambda call: call.replace(texts=call.texts[1:]))])
    with pytest.raises(ConfigurationError, match="number of texts"):
        await client.embed(["a", "b"])


async def test_a_responses_map_text_reaches_its_sources(serve, stream):
    hook = Hook(after=lambda call, response: response.map_text(hide))
    client = LlmClient(
        CHAT.provider(serve(CHAT.answer('<cite id="1" quote="the secret">Yes</cite>'))), hooks=[hook]
    )
    response = await ask(client, [ChatMessage("user", [Document("Keep the secret."), "Well?"])], stream)
    assert response.citations[0].quote == "the ***" and "secret" not in json.dumps(response.to_dict())
