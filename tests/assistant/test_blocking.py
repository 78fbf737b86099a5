"""`SyncAssistant`."""

import asyncio
import multiprocessing
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from pydantic import AfterValidator

from llmclient import (
    Assistant,
    ChatMessage,
    ClientClosedError,
    ConfigurationError,
    InvalidRequestError,
    LlmClient,
    LlmError,
    StreamInterruptedError,
    SyncAssistant,
    SyncLlmClient,
    ToolCall,
    UnavailableError,
    tool,
)
from llmclient.testing import FakeProvider
from tests.assistant.scripts import Ledger, entry, results, tide
from tests.support.scripted import Call

INTERRUPTED = "The tool was interrupted. It may still have taken effect."


@pytest.fixture
def blocking():
    clients = []

    def make(*script, **settings):
        clients.append(SyncLlmClient(FakeProvider(list(script)), retries=0))
        return SyncAssistant(clients[-1], **settings), clients[-1]

    yield make
    for client in clients:
        client.close()


def book(*ports):
    return [ToolCall(port, "book", {"port": port}) for port in ports]


def reply_to(assistant, stream, prompt="Hi", **options):
    if not stream:
        return assistant.reply(prompt, **options)
    with assistant.reply_stream(prompt, **options) as events:
        assert list(events)[-1].response is events.response
    return events.response


def texts(messages):
    return [result.text for result in results(messages)]


def test_it_sends_and_gives_what_the_async_one_does(serve, wire):
    async def awaited():
        async with LlmClient(wire.provider(server)) as client:
            return [event async for event in Assistant(client, tools=[tide]).reply_stream("Hi")]

    server = serve(*[entry(wire, turn) for turn in (["Wait.", Call("a")], ["At ", "six."])] * 2)
    with SyncLlmClient(wire.provider(server)) as client:
        *events, done = SyncAssistant(client, tools=[tide]).reply_stream("Hi")
    *expected, last = asyncio.run(awaited())
    assert [event.type for event in events] == [event.type for event in expected]
    assert [turn.text for turn in done.response.messages] == [turn.text for turn in last.response.messages]
    assert server.requests[0].body == server.requests[2].body


def test_every_plain_function_runs_in_the_callers_transaction(blocking, stream):
    def log(what, result=None):
        database.execute("insert into log values (?)", [what])  # SQLite refuses another thread.
        return result

    def book(port: Annotated[str, AfterValidator(lambda port: log("validator", port))]) -> str:
        return log("tool", "x" * 2000)

    database = sqlite3.connect(":memory:")
    database.execute("create table log (what)")
    calls = [ToolCall("", "book", {"port": "Oban"})] * 2
    assistant, _ = blocking(*calls, "Yes.", tools=[tool(book, approval=lambda call: log("approval", False))])
    options = {"summarize": lambda turns: log("summary", "So."), "accept": lambda r: log("accept", True)}
    assert reply_to(assistant, stream, max_context_tokens=1000, **options).content == "Yes."
    logged = [what for [what] in database.execute("select what from log")]
    assert logged == [*["validator", "approval", "tool"] * 2, "summary", "accept"]
    database.rollback()
    assert database.execute("select what from log").fetchall() == []
    database.close()


def test_a_plain_tool_runs_between_its_events_and_not_after_the_stream_is_left(blocking):
    ledger = Ledger()
    assistant, client = blocking(book("Oban", "Wick"), "Other.", tools=[ledger.book])
    with assistant.reply_stream("Hi") as stream:
        events = (event for event in stream if event.type == "tool_progress")
        assert [next(events).state, next(events).state] == ["started", "started"]
        assert (client.generate("Hi").content, ledger.booked) == ("Other.", [])
        assert (next(events).state, ledger.booked) == ("completed", ["Oban"])
    assert (texts(stream.messages), ledger.booked) == (["Booked.", "The call did not run."], ["Oban"])
    assert list(stream) == []


def test_a_late_result_is_kept_and_no_tool_starts_after_the_deadline(blocking):
    def book(port: str) -> str:
        time.sleep(0.02 if port == "Oban" else 1)
        return port

    calls = [ToolCall(port, "book", {"port": port}) for port in ("Oban", "Wick", "Leith")]
    assistant, _ = blocking(calls, tools=[book], tool_timeout=0.001)
    with pytest.raises(LlmError, match="total_timeout") as caught:
        assistant.reply("Hi", total_timeout=1)
    assert texts(caught.value.messages) == ["Oban", "Wick", "The call did not run: time had run out."]


def test_an_async_tool_runs_beside_a_plain_one_and_can_time_out(blocking, stream):
    async def signal_and_stall() -> None:
        began.set()
        await asyncio.Event().wait()

    def wait() -> bool:
        return began.wait(30)

    began, calls = threading.Event(), [ToolCall("a", "wait", {}), ToolCall("b", "signal_and_stall", {})]
    assistant, _ = blocking(calls, "Yes.", tools=[wait, signal_and_stall], tool_timeout=0.05)
    waited, stalled = texts(reply_to(assistant, stream).messages)
    assert (waited, "timed out" in stalled) == ("true", True)


def test_a_tool_may_ask_another_assistant_of_the_same_client(blocking, stream):
    def delegate() -> str:
        return SyncAssistant(client, tools=[ledger.book]).reply("Book it.").content

    ledger = Ledger()
    assistant, client = blocking(
        ToolCall("a", "delegate", {}), book("Oban"), "Done.", "Yes.", tools=[delegate]
    )
    assert (texts(reply_to(assistant, stream).messages), ledger.booked) == (["Done."], ["Oban"])


def test_each_thread_runs_its_own_tools():
    def thread() -> int:
        return threading.get_ident()

    def model(request):
        return request.text if request.tool_results else ToolCall("a", "thread", {})

    with SyncLlmClient(FakeProvider(model)) as client, ThreadPoolExecutor(8) as pool:
        assistant = SyncAssistant(client, tools=[thread])
        assert all(pool.map(lambda n: reply_to(assistant, n % 2).content == str(thread()), range(64)))


def test_a_pause_resumes(blocking, stream):
    ledger = Ledger()
    assistant, _ = blocking(book("Oban"), "Yes.", tools=[tool(ledger.book, approval=True)])
    history = [ChatMessage("user", "Hi"), *reply_to(assistant, stream).messages]
    assert reply_to(assistant, stream, history, decisions={"Oban": True}).content == "Yes."
    assert ledger.booked == ["Oban"]


def test_a_signal_in_a_tool_reaches_the_caller_with_the_turns_so_far(blocking, stream):
    def time_limit(*arguments):
        raise TimeoutError

    def book(port: str) -> str:
        if port == "Wick":
            signal.raise_signal(signal.SIGUSR1)
        return "Booked."

    calls = [ToolCall(port, "book", {"port": port}) for port in ("Oban", "Wick", "Leith")]
    assistant, _ = blocking(calls, "Yes.", tools=[book])
    before = signal.signal(signal.SIGUSR1, time_limit)
    try:
        with pytest.raises(TimeoutError) as caught:
            reply_to(assistant, stream)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert texts(caught.value.messages) == ["Booked.", INTERRUPTED, "The call did not run."]
    assert assistant.reply("Hi").content == "Yes."


def test_closing_the_client_ends_a_reply_with_its_turns(blocking, stream):
    async def stall() -> None:
        threading.Thread(target=client.close).start()
        await asyncio.Event().wait()

    assistant, client = blocking(ToolCall("a", "stall", {}), "Yes.", tools=[stall])
    with pytest.raises(ClientClosedError) as caught:
        reply_to(assistant, stream)
    assert (texts(caught.value.messages), assistant.reply("Hi").content) == ([INTERRUPTED], "Yes.")


def test_another_thread_may_close_a_stream(blocking):
    assistant, _ = blocking(["Half ", 3600])
    stream = assistant.reply_stream("Hi")
    assert next(stream).text == "Half "
    closer = threading.Timer(0.02, stream.close)
    closer.start()
    assert (list(stream), stream.partial.content) == ([], "Half ")
    closer.join()
    with pytest.raises(LlmError, match="closed before its end"):
        _ = stream.response


def test_a_broken_stream_keeps_raising(blocking):
    assistant, _ = blocking(["Half ", UnavailableError])
    text = assistant.reply_stream("Hi", on_interrupt="restart").iter_text()
    assert next(text) == "Half "
    for _ in range(2):
        with pytest.raises(StreamInterruptedError):
            next(text)


def test_partial_is_what_has_been_read(serve, wire):
    with SyncLlmClient(wire.provider(serve(wire.answer(*"abcdef")))) as client:
        stream = SyncAssistant(client).reply_stream("Hi")
        assert [stream.partial.content for _ in stream.iter_text()] == ["abcdef"[:n] for n in range(1, 7)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_assistant_works_after_a_fork(serve, wire):
    def child():
        assert texts(assistant.reply("Hi").messages) == ["06:10 at Oban"]

    server = serve(*[entry(wire, turn) for turn in ("Yes.", Call("a"), "Yes.")])
    with SyncLlmClient(wire.provider(server)) as client:
        assistant = SyncAssistant(client, tools=[tide])
        assistant.reply("Hi")
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
    assert (process.exitcode, len(server.requests)) == (0, 3)


def test_mistakes_are_named(blocking):
    assistant, client = blocking()
    with pytest.raises(ConfigurationError, match="use SyncAssistant"):
        Assistant(client)
    with pytest.raises(ConfigurationError, match="expected SyncLlmClient, not LlmClient"):
        SyncAssistant(LlmClient(FakeProvider()))
    with pytest.raises(InvalidRequestError, match="summarize"):
        assistant.reply_stream("Hi", summarize="briefly")
