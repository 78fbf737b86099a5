"""No failure makes a tool run twice."""

import asyncio
import pickle

import anyio
import pytest

from llmclient import (
    Assistant,
    ChatMessage,
    LlmClient,
    ProviderTimeoutError,
    RejectedResponseError,
    StreamInterruptedError,
    ToolResult,
    UnavailableError,
)
from tests.assistant.scripts import Ledger, on_both_loops, reply_to, results
from tests.support.calls import until
from tests.support.formats import ANTHROPIC, CHAT
from tests.support.scripted import Call, says, write

HI, BOOK = ChatMessage("user", "Hi"), Call("a", "book")
BROKEN_AFTER_A_CALL = ANTHROPIC.stream(write(ANTHROPIC, [BOOK])[1][:-2], end="close")


@pytest.fixture
def ledger():
    return Ledger()


async def test_an_error_carries_the_turns_so_far(scripted, ledger, stream):
    assistant, server = scripted(BOOK, CHAT.failure(503), "Yes.", tools=[ledger.book])
    with pytest.raises(UnavailableError) as caught:
        await reply_to(assistant, [HI], stream, tool_choice="required")
    error = pickle.loads(pickle.dumps(caught.value))
    assert results(error.messages) == [ToolResult("a", "Booked.")]
    assert [attempt.outcome for attempt in error.attempts] == ["answered", "failed"]

    reply = await reply_to(assistant, [HI, *error.messages], stream, tool_choice="required")
    assert (reply.content, ledger.booked) == ("Yes.", ["Oban"])
    assert [request.json["tool_choice"] for request in server.requests] == ["required", "auto", "auto"]


async def test_an_error_at_the_first_step_carries_no_turns(scripted, stream):
    assistant, _ = scripted(CHAT.failure(503))
    with pytest.raises(UnavailableError) as caught:
        await reply_to(assistant, "Hi", stream)
    assert caught.value.messages == []


async def test_retries_and_fallback_repeat_only_the_model_call(serve, ledger, stream):
    busy = CHAT.failure(503, headers={"retry-after": "0"})
    first, second = serve(says(CHAT, BOOK), busy), serve(busy, says(CHAT, "Yes."))
    client = LlmClient([CHAT.provider(first), CHAT.provider(second)])
    reply = await reply_to(Assistant(client, tools=[ledger.book]), "Hi", stream)
    assert (reply.content, len(reply.attempts), ledger.booked) == ("Yes.", 5, ["Oban"])


async def test_a_call_that_a_restart_took_back_never_ran(serve, ledger):
    first, second = (
        serve(BROKEN_AFTER_A_CALL, ANTHROPIC.failure(503)),
        serve(says(CHAT, BOOK), says(CHAT, "Yes.")),
    )
    assistant = Assistant(LlmClient([ANTHROPIC.provider(first), CHAT.provider(second)]), tools=[ledger.book])
    kinds = [event.type async for event in assistant.reply_stream("Hi", on_interrupt="restart")]
    assert kinds[:4] == ["tool_call", "restart", "tool_call", "tool_progress"]
    assert ledger.booked == ["Oban"]


async def test_a_call_in_an_interrupted_answer_never_ran(scripted, ledger):
    assistant, _ = scripted(BROKEN_AFTER_A_CALL, wire=ANTHROPIC, tools=[ledger.book])
    with pytest.raises(StreamInterruptedError) as caught:
        await reply_to(assistant, "Hi", stream=True)
    assert (caught.value.messages, ledger.booked) == ([], [])


async def test_accept_judges_only_the_answer(scripted, ledger):
    assistant, _ = scripted(BOOK, "No.", tools=[ledger.book])
    with pytest.raises(RejectedResponseError) as caught:
        await assistant.reply("Hi", accept=lambda response: response.content == "Yes.")
    assert results(caught.value.messages) == [ToolResult("a", "Booked.")]


async def test_the_callers_own_exception_carries_the_turns_too(scripted, ledger):
    assistant, _ = scripted(BOOK, "Yes.", tools=[ledger.book])
    with pytest.raises(ZeroDivisionError) as caught:
        await assistant.reply("Hi", accept=lambda response: 1 / 0)
    assert len(caught.value.messages) == 2


@on_both_loops
async def test_total_timeout_covers_the_tools(scripted):
    async def stuck():
        await anyio.sleep_forever()

    assistant, server = scripted("Yes.", tools=[stuck])
    history = [
        HI,
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "stuck", "arguments": "{}"}}]},
    ]
    with pytest.raises(ProviderTimeoutError, match="total_timeout") as caught:
        await assistant.reply(history, decisions={"a": True}, total_timeout=0.05)
    assert [result.is_error for result in results(caught.value.messages)] == [True]
    assert not server.requests


@on_both_loops
async def test_cancelling_a_reply_cancels_its_tools_and_keeps_what_ran(scripted, stream):
    cancelled = []

    async def quick():
        return "Done."

    async def stuck():
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.append(True)

    assistant, server = scripted(
        [Call("a", "quick", {}), Call("b", "stuck", {})], "Yes.", tools=[quick, stuck]
    )
    with anyio.CancelScope() as scope:
        try:
            await reply_to(assistant, "Hi", stream)
        except anyio.get_cancelled_exc_class() as error:
            messages = error.messages
            raise
    await until(lambda: cancelled)
    interrupted = ToolResult("b", "The tool was interrupted. It may still have taken effect.", True)
    assert results(messages) == [ToolResult("a", "Done."), interrupted]
    assert len(server.requests) == 1
    assert (await assistant.reply([HI, *messages])).content == "Yes."


async def test_asyncios_timeout_has_the_turns_on_its_cause(scripted, ledger):
    assistant, server = scripted(BOOK, CHAT.stream([], end="hang"), tools=[ledger.book])

    async def expire(timeout):
        await until(lambda: len(server.requests) == 2, 30)
        timeout.reschedule(0)

    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(None) as timeout:
            timer = asyncio.create_task(expire(timeout))
            await assistant.reply("Hi")
    await timer
    assert results(caught.value.__cause__.messages) == [ToolResult("a", "Booked.")]
    await until(lambda: server.open_connections == 0)
