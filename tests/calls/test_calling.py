"""The plain course of a call, in every format and on both engines."""

from llmclient import ChatMessage, Usage
from tests.support.calls import ask
from tests.support.threaded import make_client


async def test_a_call_gives_the_whole_answer(serve, wire, engine, stream):
    server = serve(wire.answer("Blue ", "light ", "scatters.", headers={"X-Request-Id": "r-1"}))
    async with make_client(wire.provider(server, name="a"), engine=engine) as client:
        response = await ask(client, "Why is the sky blue?", stream)
    assert response.message == ChatMessage("assistant", "Blue light scatters.")
    assert (response.provider, response.model, response.finish_reason) == ("a", "served-model", "stop")
    assert (response.usage, response.usage.total_tokens) == (Usage(11, 7), 18)
    assert (response.request_id, response.headers["X-Request-ID"]) == ("r-1", "r-1")
    assert [(attempt.provider, attempt.error) for attempt in response.attempts] == [("a", None)]
    assert (response.notes, response.tool_calls, response.reasoning) == ((), (), "")
    assert response.latency_ms > 0


async def test_calls_reuse_one_connection(serve, wire, engine, stream):
    server = serve(wire.answer("Yes."))
    async with make_client(wire.provider(server), engine=engine) as client:
        for _ in range(3):
            await ask(client, stream=stream)
    assert (len(server.requests), server.connections) == (3, 1)


async def test_the_backup_answers_when_the_primary_fails(serve, wire, engine, stream):
    down, up = serve(wire.failure(503)), serve(wire.answer("Here."))
    chain = [wire.provider(down, name="a"), wire.provider(up, name="b")]
    async with make_client(chain, engine=engine) as client:
        response = await ask(client, stream=stream)
    assert (response.content, response.provider) == ("Here.", "b")
    assert [attempt.outcome for attempt in response.attempts] == ["failed", "answered"]
    assert response.attempts[0].error.status == 503
