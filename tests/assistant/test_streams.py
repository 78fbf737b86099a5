"""A streamed reply's events, and leaving it early."""

import gc
import warnings

import anyio
import pytest

from llmclient import Assistant, ChatMessage, LlmClient, LlmError, RateLimitError, StreamInterruptedError
from tests.assistant.scripts import Ledger, on_both_loops, results, tide
from tests.support.calls import until
from tests.support.formats import CHAT, STALLED
from tests.support.scripted import Call, says


class Stuck:
    state = None

    async def wait(self, port: str):
        self.state = "running"
        try:
            await anyio.sleep_forever()
        finally:
            self.state = "cancelled"


async def test_the_events_of_all_steps_end_in_one_done(scripted):
    assistant, _ = scripted(["Hm", Call("a")], "Ya", tools=[tide])
    seen = [event async for event in assistant.reply_stream("Hi")]
    kinds = ["text", "text", "tool_call", "tool_progress", "tool_progress", "text", "text", "done"]
    assert [event.type for event in seen] == kinds
    assert [(e.call_id, e.name, e.state) for e in seen[3:5]] == [
        ("a", "tide", "started"),
        ("a", "tide", "completed"),
    ]
    assert seen[-1].response.content == "Ya"


@on_both_loops
async def test_progress_comes_as_each_call_ends(scripted):
    released = anyio.Event()

    async def slow():
        await released.wait()
        raise KeyError

    assistant, _ = scripted([Call("a", "slow", {}), Call("b")], "Yes.", tools=[slow, tide])
    completed = []
    async for event in assistant.reply_stream("Hi"):
        if event.type == "tool_progress" and event.state == "completed":
            completed.append((event.call_id, event.is_error))
            released.set()
    assert completed == [("b", False), ("a", True)]


async def test_entering_waits_for_the_first_event_and_a_failed_stream_never_ends_quietly(scripted):
    assistant, server = scripted(CHAT.failure(429))
    stream = assistant.reply_stream("Hi")
    assert not server.requests
    with pytest.raises(RateLimitError):
        async with stream:
            pytest.fail("it was entered")
    with pytest.raises(RateLimitError):
        await anext(stream)


async def test_iter_text_gives_the_text_of_all_steps(scripted):
    assistant, _ = scripted(["Looking. ", Call("a")], "At 06:10.", tools=[tide])
    async with assistant.reply_stream("Hi") as stream:
        assert "".join([text async for text in stream.iter_text()]) == "Looking. At 06:10."


@pytest.mark.parametrize("before", [[], [says(CHAT, Call("a"))]], ids=["first step", "second step"])
async def test_iter_text_raises_where_a_step_would_restart(serve, before):
    first, second = serve(*before, CHAT.stream([CHAT.delta("One ")], end="close")), serve(CHAT.answer("Two"))
    assistant = Assistant(LlmClient([CHAT.provider(first), CHAT.provider(second)]), tools=[tide])
    async with assistant.reply_stream("Hi", on_interrupt="restart") as stream:
        with pytest.raises(StreamInterruptedError):
            [text async for text in stream.iter_text()]


async def test_typed_output_streams_partial_values(scripted):
    assistant, _ = scripted(Call("a"), '{"at": "06:10"}', tools=[tide])
    stream = assistant.reply_stream("Hi", output=dict[str, str])
    assert (
        [e.value async for e in stream if e.type == "partial"][-1]
        == stream.response.output
        == {"at": "06:10"}
    )


@on_both_loops
async def test_leaving_during_an_answer_closes_the_connection_and_keeps_the_turns(scripted):
    assistant, server = scripted(Call("a"), STALLED, tools=[tide])
    async with assistant.reply_stream("Hi") as stream:
        await anext(stream.iter_text())
    await until(lambda: server.open_connections == 0)
    assert (stream.partial.content, stream.partial.finish_reason, len(stream.messages)) == (
        "One ",
        "other",
        2,
    )
    assert [event async for event in stream] == []
    with pytest.raises(LlmError, match="closed before its end"):
        _ = stream.response


async def test_leaving_at_a_calls_event_runs_nothing(scripted):
    ledger = Ledger()
    assistant, _ = scripted(Call("a", "book"), tools=[ledger.book])
    async with assistant.reply_stream("Hi") as stream:
        assert (await anext(stream)).type == "tool_call"
    assert (stream.messages, ledger.booked) == ([], [])


@on_both_loops
async def test_leaving_during_a_tool_cancels_it_and_gives_it_a_result(scripted):
    stuck = Stuck()
    assistant, _ = scripted(Call("a", "wait"), "Yes.", tools=[stuck.wait])
    async with assistant.reply_stream("Hi") as stream:
        while (await anext(stream)).type != "tool_progress":
            pass
        await until(lambda: stuck.state == "running")
    await until(lambda: stuck.state == "cancelled")
    assert "interrupted" in results(stream.messages)[0].text
    assert (await assistant.reply([ChatMessage("user", "Hi"), *stream.messages])).content == "Yes."


@pytest.mark.parametrize("turn", [Call("a", "wait"), STALLED], ids=["tool", "answer"])
@on_both_loops
async def test_another_task_can_close_it(scripted, turn):
    stuck, seen = Stuck(), []
    assistant, server = scripted(turn, tools=[stuck.wait])
    stream = assistant.reply_stream("Hi")

    async def stop():
        await until(lambda: stuck.state or "text" in seen)
        await stream.aclose()

    with anyio.fail_after(30):
        async with anyio.create_task_group() as group:
            group.start_soon(stop)
            async for event in stream:
                seen.append(event.type)
    assert seen in (["text"], ["tool_call", "tool_progress"])
    assert len(server.requests) == 1


@on_both_loops
async def test_breaking_out_of_a_bare_loop_is_harmless(scripted, caplog):
    assistant, server = scripted(STALLED)
    gc.collect()  # What earlier tests left must not be blamed on this one.
    caplog.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        async for _ in assistant.reply_stream("Hi"):
            break
        await until(lambda: server.open_connections == 0)
    assert not [warning for warning in caught if "generator" in str(warning.message)]
    assert not caplog.records
