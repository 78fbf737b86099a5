"""The blocking client."""

import asyncio
import contextlib
import contextvars
import gc
import inspect
import random
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from pydantic import BaseModel

from llmclient import (
    ConfigurationError,
    InvalidRequestError,
    Limits,
    LlmClient,
    LlmError,
    ProviderTimeoutError,
    RateLimitError,
    RejectedResponseError,
    StreamInterruptedError,
    SyncLlmClient,
    Tenant,
    UnavailableError,
)
from llmclient.testing import FakeProvider
from tests.support.answering import answer
from tests.support.formats import ANTHROPIC, CHAT
from tests.support.server import Reply

pytestmark = pytest.mark.usefixtures("trusted")


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def echo(request):
    return CHAT.answer(request.json["messages"][-1]["content"])(request)


def hanging():
    return CHAT.stream([*CHAT.opening(), CHAT.delta("The kettle ")], end="hang")


def run_script(code, server):
    head = f"from llmclient import *\nfrom llmclient import SyncLlmClient\nURL = {server.url + '/v1'!r}\n"
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", head + textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_it_has_the_calls_and_the_arguments_of_the_async_client():
    for name, call in inspect.getmembers(LlmClient, callable):
        if not name.startswith("_") and name != "aclose":
            own = inspect.signature(getattr(SyncLlmClient, name))
            assert list(own.parameters) == list(inspect.signature(call).parameters), name
    assert inspect.signature(SyncLlmClient) == inspect.signature(LlmClient)


def test_whole_and_streamed_answers_agree(serve, wire, loop_engine):
    server = serve(wire.answer("Blue ", "light."))
    with SyncLlmClient(wire.provider(server), engine=loop_engine) as client:
        whole = client.generate("Hi")
        with client.generate_stream("Hi") as stream:
            assert (next(stream).text, stream.partial.content) == ("Blue ", "Blue ")
            assert [event.type for event in stream] == ["text", "done"]
        assert list(client.generate_stream("Hi").iter_text()) == ["Blue ", "light."]
    assert whole.message == stream.response.message
    assert server.connections == 1
    wait_until(lambda: server.open_connections == 0)


def test_the_other_calls(serve):
    class City(BaseModel):
        name: str

    server = serve(answer)
    with SyncLlmClient([CHAT.provider(server), ANTHROPIC.provider(server, name="b")]) as client:
        assert isinstance(client.generate("Hi", output=City).output, City)
        assert len(client.embed(text for text in "abc").vectors) == 3
        assert client.count_tokens("Hi") > 0
        assert client.list_models()[0].id
        assert [row.ok for row in client.check()] == [True, True]
        assert [row.state for row in client.health()] == ["healthy", "healthy"]
        with client.override(CHAT.provider(server, name="other")):
            assert [row.provider for row in client.preview("Hi")] == ["other"]


def test_errors_keep_their_types(serve):
    server = serve(CHAT.failure(503), CHAT.stream([CHAT.delta("Half")], end="close"))
    with pytest.raises(ConfigurationError):
        SyncLlmClient([])
    with SyncLlmClient(CHAT.provider(server), retries=0) as client:
        with pytest.raises(TypeError, match="max_tokens"):
            client.generate("Hi", max_token=1)
        with pytest.raises(InvalidRequestError):
            client.generate("")
        with pytest.raises(UnavailableError):
            client.generate("Hi")
        with pytest.raises(StreamInterruptedError) as caught:
            list(client.generate_stream("Hi"))
    assert caught.value.partial.content == "Half"


def test_many_threads_share_one_client(serve):
    server = serve(echo)
    prompts = [f"prompt {number}" for number in range(200)]
    with SyncLlmClient(CHAT.provider(server, limits=Limits(concurrency=4))) as client:

        def ask(prompt):
            streamed = "".join(client.generate_stream(prompt).iter_text())
            return streamed + "|" + client.generate(prompt).content

        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(ask, prompts)) == [f"{prompt}|{prompt}" for prompt in prompts]
    assert server.connections <= 4


async def test_it_works_inside_a_running_loop(serve):
    with SyncLlmClient(CHAT.provider(serve(echo))) as client:
        assert client.generate("In a notebook").content == "In a notebook"


def test_a_call_sees_the_callers_context(serve):
    server, key = serve(echo), contextvars.ContextVar("key")
    with SyncLlmClient(CHAT.provider(server, api_key=key.get)) as client:
        for value in ("first-key", "second-key"):
            key.set(value)
            client.generate("Hi")
            assert server.requests[-1].headers["authorization"] == f"Bearer {value}"


def test_plain_callbacks_run_in_the_callers_thread_and_may_call_the_client(serve):
    threads = set()

    def key():
        threads.add(threading.current_thread())
        return "a-key"

    provider = CHAT.provider(serve(echo), limits=Limits(concurrency=1))
    with SyncLlmClient(provider, on_attempt=lambda attempt: key(), timeout=10) as client:
        tenant = Tenant("acme", credentials={provider.name: key})
        response = client.generate("Hi", tenant=tenant, accept=lambda _: client.generate("Good?").content)
    assert (response.content, threads) == ("Hi", {threading.current_thread()})


def test_async_callbacks_run_on_the_loop(serve):
    server, outcomes = serve(echo), []

    async def key():
        return await asyncio.sleep(0.001, "a-late-key")

    async def accept(response):
        return await asyncio.sleep(0.001, response.content == "Hi")

    async def note(attempt):
        outcomes.append(await asyncio.sleep(0.001, attempt.outcome))

    with SyncLlmClient(CHAT.provider(server, api_key=key), on_attempt=note, retries=0) as client:
        assert client.generate("Hi", accept=accept).content == "Hi"
        with pytest.raises(RejectedResponseError):
            client.generate("Ho", accept=accept)
        wait_until(lambda: outcomes == ["answered", "failed"])
        with pytest.raises(ProviderTimeoutError, match="total_timeout"):
            client.generate("Hi", accept=lambda _: asyncio.sleep(30), total_timeout=0.5)
    assert server.requests[0].headers["authorization"] == "Bearer a-late-key"


def test_a_key_function_that_hangs_is_timed_out_and_cancelled(serve):
    ended = threading.Event()

    async def key():
        try:
            await asyncio.sleep(30)
        finally:
            ended.set()

    chain = [CHAT.provider(serve(), api_key=key, defaults={"timeout": 0.05}), CHAT.provider(serve(echo))]
    with SyncLlmClient(chain) as client:
        assert isinstance(client.generate("Hi").attempts[0].error, ProviderTimeoutError)
    assert ended.is_set()


def test_a_call_from_the_background_thread_is_refused_rather_than_stuck(serve):
    async def accept(response):
        return client.generate("Is it good?")

    with SyncLlmClient(CHAT.provider(serve(echo))) as client, pytest.raises(LlmError, match="background"):
        client.generate("Hi", accept=accept)


def test_a_hedged_call(serve):
    slow, quick = serve(Reply(status=None, end="hang")), serve(CHAT.answer("Ye", "s."))
    with SyncLlmClient([CHAT.provider(slow), CHAT.provider(quick)], defaults={"hedge_after": 0.01}) as client:
        assert client.generate("Hi").content == "Yes."
        with client.generate_stream("Hi") as stream:
            assert list(stream.iter_text()) == ["Ye", "s."]
        wait_until(lambda: slow.open_connections == 0)


def test_a_providers_own_engine_and_the_wait_between_rounds():
    fake = FakeProvider([RateLimitError("Busy.", retry_after=0.01), ["Ye", 0.01, "s."], [30, "Late."]])
    with SyncLlmClient(fake) as client:
        assert list(client.generate_stream("Hi").iter_text()) == ["Ye", "s."]
        with pytest.raises(ProviderTimeoutError):
            client.generate("Hi", timeout=0.05)


@pytest.mark.parametrize("reply", [hanging, lambda: Reply(status=None, end="hang")], ids=["body", "headers"])
@pytest.mark.parametrize("hedge_after", [None, 30])
def test_another_thread_may_close_a_stream_that_is_being_read(serve, loop_engine, reply, hedge_after):
    server, backup = serve(reply(), echo), serve(echo)
    with SyncLlmClient([CHAT.provider(server), CHAT.provider(backup)], engine=loop_engine) as client:
        stream = client.generate_stream("Hi", hedge_after=hedge_after)
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(lambda: list(stream.__enter__()))
            wait_until(lambda: server.requests)
            stream.close()
            assert "done" not in [event.type for event in reading.result(10)]
        wait_until(lambda: server.open_connections == 0)
        assert [(row.failures, row.in_flight) for row in client.health()] == [(0, 0), (0, 0)]
        assert (client.generate("Again").content, backup.requests) == ("Again", [])


def test_a_second_reader_is_refused_and_the_first_loses_nothing(serve):
    refused = threading.Event()

    def when_refused(request):
        assert refused.wait(10)
        return CHAT.answer("Ye", "s.")(request)

    server = serve(when_refused)
    with SyncLlmClient(CHAT.provider(server)) as client, ThreadPoolExecutor(1) as pool:
        stream = client.generate_stream("Hi")
        reading = pool.submit(lambda: "".join(stream.iter_text()))
        wait_until(lambda: server.requests)
        with pytest.raises(LlmError, match="thread is reading"):
            next(stream)
        refused.set()
        assert reading.result(10) == "Yes."


def test_a_callback_may_close_its_own_stream(serve):
    server = serve(echo)
    with SyncLlmClient(CHAT.provider(server)) as client:
        stream = client.generate_stream("Hi", accept=lambda response: stream.close() is None)
        assert [event.type for event in stream] == ["text"]
        assert (stream.partial.content, client.health()[0].in_flight) == ("Hi", 0)
        assert client.generate("Again").content == "Again"


def test_closing_at_any_moment_of_a_busy_stream_keeps_what_was_read(serve):
    words = [f"{number} " for number in range(3000)]
    chance = random.Random(5)
    provider = CHAT.provider(serve(CHAT.answer(*words)), limits=Limits(concurrency=1))
    with SyncLlmClient(provider, timeout=10) as client, ThreadPoolExecutor(3) as pool:
        for _ in range(20):
            stream = client.generate_stream("Hi")
            reading = pool.submit("".join, stream.iter_text())
            time.sleep(chance.uniform(0, 0.01))
            for closing in [pool.submit(stream.close) for _ in range(2)]:
                closing.result(10)
            assert "".join(words).startswith(reading.result(10))
            assert client.health()[0].in_flight == 0


def test_one_threads_timeout_never_reaches_another_call(serve):
    """Deadlines fall about when the answers come, on connections that pass from thread to thread."""
    server = serve(lambda request: replace(echo(request), delay=0.004))

    def work(number):
        chance = random.Random(number)
        for turn in range(40):
            with contextlib.suppress(ProviderTimeoutError):
                hasty = client.generate(f"{number} {turn}", timeout=chance.uniform(0.002, 0.012))
                assert hasty.content == f"{number} {turn}"
            patient = client.generate(f"{number} {turn}!")
            assert (patient.content, len(patient.attempts)) == (f"{number} {turn}!", 1)

    with SyncLlmClient(CHAT.provider(server), retries=0, breaker=None, max_connections=3) as client:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
        assert client.health()[0].in_flight == 0


@pytest.mark.parametrize("how", ["leave", "drop"])
def test_leaving_a_stream_closes_its_connection(serve, how):
    server = serve(hanging())
    with SyncLlmClient(CHAT.provider(server)) as client:
        stream = client.generate_stream("Hi")
        next(stream)
        if how == "leave":
            stream.close()
        del stream
        wait_until(lambda: server.open_connections == 0 and client.health()[0].in_flight == 0)


def test_closing_ends_a_call_in_another_thread_and_the_client_can_be_used_again(serve):
    server = serve(hanging(), echo)
    client = SyncLlmClient(CHAT.provider(server))
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.generate, "Hi")
        wait_until(lambda: server.requests)
        client.close()
        with pytest.raises(LlmError, match="closed"):
            call.result(10)
    with client:
        assert client.generate("Again").content == "Again"


def test_a_dropped_client_leaves_no_thread(serve):
    before = set(threading.enumerate())
    assert list(SyncLlmClient(CHAT.provider(serve(echo))).generate_stream("Hi").iter_text()) == ["Hi"]
    gc.collect()
    wait_until(lambda: not [t for t in set(threading.enumerate()) - before if t.name == "llmclient"])


def test_bulk_reads_a_lazy_iterable_in_the_callers_thread(serve):
    database = sqlite3.connect(":memory:")  # It refuses to be used from another thread.
    rows = database.execute("with n(i) as (select 0 union all select i + 1 from n) select i from n")
    with SyncLlmClient(CHAT.provider(serve(echo))) as client:
        with client.generate_many((f"row {row[0]}" for row in rows), concurrency=3) as results:
            first = [next(results) for _ in range(20)]
        assert all(result.response.content == f"row {result.index}" for result in first)
        assert next(rows)[0] <= 23
        listed = sorted(client.generate_many(["a", "", "c"]), key=lambda result: result.index)
    assert [result.error is None for result in listed] == [True, False, True]
    database.close()


def test_bulk_gives_its_results_before_the_iterables_error(serve):
    def prompts():
        yield from ("a", "b")
        raise OSError("the disk is gone")

    seen = []
    with SyncLlmClient(CHAT.provider(serve(echo))) as client, pytest.raises(OSError, match="disk"):
        seen.extend(result.response.content for result in client.generate_many(prompts()))
    assert sorted(seen) == ["a", "b"]


def test_parent_and_child_both_work_after_a_fork(serve):
    server = serve(echo)
    script = """
        import os, sys
        client = SyncLlmClient(OpenAIChat("m", base_url=URL), timeout=10, retries=0)
        print(client.generate("before").content, flush=True)
        for use in (True, False):
            if (child := os.fork()) == 0:
                if use:
                    print(client.generate("child").content, flush=True)
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        print(client.generate("after").content)
    """
    assert run_script(script, server) == ["before", "child", "after"]
    assert [request.connection for request in server.requests] == [1, 2, 1]


def test_ctrl_c_closes_the_call(serve):
    server = serve(hanging(), echo)
    script = """
        import signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = SyncLlmClient(OpenAIChat("m", base_url=URL), on_attempt=lambda a: print(a.outcome))
        stream = client.generate_stream("Hi")
        next(stream)
        threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        try:
            next(stream)
        except KeyboardInterrupt:
            print(client.health()[0].in_flight, client.generate("next").content)
    """
    assert run_script(script, server) == ["cancelled", "answered", "0", "next"]


def test_a_child_cannot_read_or_close_its_parents_stream(serve):
    server = serve(CHAT.stream([CHAT.delta("One "), 0.5, *CHAT.frames("two.")]))
    script = """
        import os, sys
        stream = SyncLlmClient(OpenAIChat("m", base_url=URL), timeout=10).generate_stream("Hi")
        next(stream)
        if (child := os.fork()) == 0:
            try:
                next(stream)
            except LlmError as error:
                print("process" in str(error))
            stream.close()
            del stream
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        print(*stream.iter_text())
    """
    assert run_script(script, server) == ["True", "two."]


def test_ctrl_c_in_a_queue_loses_no_slot(serve):
    server = serve(hanging(), echo)
    script = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = SyncLlmClient(OpenAIChat("m", base_url=URL, limits=Limits(concurrency=1)), timeout=10)
        with client.generate_stream("Hi"):
            threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            try:
                client.generate("queued")
            except KeyboardInterrupt:
                print("stopped")
        print(client.generate("next").content)
    """
    assert run_script(script, server) == ["stopped", "next"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGALRM"])
def test_an_interrupt_at_any_line_loses_no_slot(serve, stream, name):
    """A trace function raises the signal at each line of a call in turn."""
    script = f"""
        import itertools, signal, sys
        signal.signal(signal.{name}, signal.default_int_handler)
        provider = OpenAIChat("m", base_url=URL, limits=Limits(concurrency=1))
        client = SyncLlmClient(provider, timeout=10, retries=0, max_connections=1)

        def count(frame, event, argument):
            global left
            if event == "line" and "llmclient" in frame.f_globals["__name__"] and not (left := left - 1):
                # As Python does: the handler is given the frame that was running.
                signal.getsignal(signal.{name})(signal.{name}, frame)
            return count

        for left in itertools.count(1, 3):
            assert client.generate("Ready?").content == "Ready?"
            answer = client.generate_stream("Hi")
            try:
                sys.settrace(count)
                list(answer) if {stream} else client.generate("Hi")
            except KeyboardInterrupt:
                assert left <= 0
            else:
                break
            finally:
                sys.settrace(None)
                answer.close()
        print(left > 0, client.health()[0].in_flight, signal.getsignal(signal.{name}).__name__)
    """
    assert run_script(script, serve(echo)) == ["True", "0", "default_int_handler"]


def test_ctrl_c_at_any_call_in_iter_text_never_drops_a_piece_quietly(serve):
    def interrupt(frame, event, argument):
        nonlocal left
        if not (left := left - 1):
            raise KeyboardInterrupt

    with SyncLlmClient(CHAT.provider(serve(CHAT.answer("a", "b", "c")))) as client:
        for calls in range(1, 5):
            with client.generate_stream("Hi") as stream:
                texts, got, left = stream.iter_text(), [], calls
                before = sys.gettrace()
                with contextlib.suppress(KeyboardInterrupt):
                    sys.settrace(interrupt)
                    got.extend(texts)
                sys.settrace(before)
                try:
                    got.extend(texts)
                except StreamInterruptedError:
                    assert "abc".startswith("".join(got))
                else:
                    assert got == ["a", "b", "c"]


def test_ctrl_c_reaches_a_callback_at_once_and_a_handler_that_does_not_raise_changes_nothing(serve):
    script = """
        import signal, time
        def slow(response):
            signal.raise_signal(signal.SIGINT)
            print("went-on")
            return True
        client = SyncLlmClient(OpenAIChat("m", base_url=URL))
        for handler in (signal.default_int_handler, lambda *_: print("noted")):
            signal.signal(signal.SIGINT, handler)
            try:
                print(client.generate("Hi", accept=slow).content)
            except KeyboardInterrupt:
                print("stopped")
    """
    assert run_script(script, serve(echo)) == ["stopped", "noted", "went-on", "Hi"]


@pytest.mark.parametrize("view", [iter, lambda stream: stream.iter_text()], ids=["events", "text"])
def test_a_stream_that_has_failed_never_ends_quietly(serve, view):
    with SyncLlmClient(CHAT.provider(serve(CHAT.stream([CHAT.delta("Half")], end="close")))) as client:
        items = view(client.generate_stream("Hi"))
        for _ in range(2):
            with pytest.raises(StreamInterruptedError):
                list(items)
