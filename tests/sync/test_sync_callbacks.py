"""The blocking client and the caller's thread: callbacks, signals, forks and the end of the main thread."""

import threading

import pytest

from llmclient import Limits, StreamInterruptedError, SyncLlmClient
from tests.support.answering import answer
from tests.support.formats import CHAT
from tests.sync.test_sync import echo, hanging, run_script

CALLS = {
    "generate": lambda client: client.generate("Hi"),
    "hedged": lambda client: client.generate("Hi", hedge_after=30),
    "stream": lambda client: list(client.generate_stream("Hi")),
    "bulk": lambda client: list(client.generate_many(iter(["Hi"]))),
    "embed": lambda client: client.embed("Hi"),
    "list": lambda client: client.list_models(),
    "check": lambda client: client.check(),
}

pytestmark = pytest.mark.usefixtures("trusted")


@pytest.mark.parametrize("kind", CALLS)
def test_plain_callbacks_run_in_the_callers_thread_before_the_call_returns(serve, kind):
    ran = {}

    def callback(name):
        return lambda *_: ran.setdefault(name, threading.current_thread()) and "a-key"

    provider = CHAT.provider(serve(answer), api_key=callback("key"))
    with SyncLlmClient(
        provider, on_attempt=callback("attempt"), defaults={"accept": callback("accept")}
    ) as client:
        CALLS[kind](client)
        expected = ["key", "attempt"] + (["accept"] if kind not in ("embed", "list", "check") else [])
        assert ran == dict.fromkeys(expected, threading.current_thread())


def test_attempts_that_closing_ends_are_reported_in_the_closing_thread(serve):
    seen, server = [], serve(hanging(), echo, hanging())
    with SyncLlmClient(
        CHAT.provider(server), on_attempt=lambda one: seen.append((one.outcome, threading.current_thread()))
    ) as client:
        with client.generate_stream("Hi"):
            pass
        with client.generate_many(["a", "b"], concurrency=2) as results:
            next(results)
    here = threading.current_thread()
    assert seen == [("cancelled", here), ("answered", here), ("cancelled", here)]


def test_a_call_inside_a_bulk_loop_does_not_wait_for_a_slot_whose_holder_waits_for_its_key(serve):
    provider = CHAT.provider(serve(echo), api_key=lambda: "a-key", limits=Limits(concurrency=1))
    with SyncLlmClient(provider, timeout=10, retries=0) as client:
        results = client.generate_many(
            list("abcdef"), accept=lambda one: client.generate(one.content).content
        )
        answers = [client.generate(result.response.content * 2).content for result in results]
    assert sorted(answers) == [letter * 2 for letter in "abcdef"]


def test_a_stream_of_a_closed_client_is_interrupted_and_gives_back_its_slot(serve):
    with SyncLlmClient(CHAT.provider(serve(hanging()))) as client:
        stream = client.generate_stream("Hi")
        next(stream)
    with pytest.raises(StreamInterruptedError) as caught:
        next(stream)
    assert (caught.value.partial.content, client.health()[0].in_flight) == ("The kettle ", 0)


def test_it_shows_its_defaults():
    assert SyncLlmClient("ollama:m", defaults={"seed": 7}).defaults == {"seed": 7}


@pytest.mark.parametrize("where", ["wait", "key", "on_attempt", "prompts"])
def test_a_signal_handlers_exception_reaches_the_caller_and_ends_the_call(serve, where):
    server = serve(hanging() if where == "wait" else CHAT.failure(503))
    script = f"""
        import signal, threading

        class TimeLimit(Exception):
            pass

        def on_signal(*_):
            raise TimeLimit

        def at(place):
            if place == where == "wait":
                threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2)).start()
            elif place == where:
                signal.raise_signal(signal.SIGUSR2)
            return "text"

        where = {where!r}
        signal.signal(signal.SIGUSR2, on_signal)
        adapter = OpenAIChat("m", base_url=URL, api_key=lambda: at("key") and at("wait"))
        client = SyncLlmClient(adapter, on_attempt=lambda _: at("on_attempt"))
        try:
            list(client.generate_many(map(at, ["prompts"]))) if where == "prompts" else client.generate("Hi")
        except TimeLimit:
            print("stopped", client.health()[0].in_flight)
    """
    assert run_script(script, server) == ["stopped", "0"]
    assert len(server.requests) <= 1


def test_a_child_does_not_inherit_the_slots_of_a_given_state(serve):
    script = """
        import os
        adapter = OpenAIChat("m", base_url=URL, limits=Limits(concurrency=1, when_full="next"))
        client = SyncLlmClient(adapter, state=MemoryState(), retries=0)
        with client.generate_stream("Hi"):
            if (child := os.fork()) == 0:
                print(client.generate("child").content, flush=True)
                os._exit(0)
            os.waitpid(child, 0)
    """
    assert run_script(script, serve(hanging(), echo)) == ["child"]


def test_a_thread_can_look_up_a_name_after_the_main_thread_has_returned(serve):
    script = """
        import socket, threading
        look_up = socket.getaddrinfo
        socket.getaddrinfo = lambda host, *rest, **named: look_up("127.0.0.1", *rest, **named)
        client = SyncLlmClient(OpenAIChat("m", base_url=URL.replace("127.0.0.1", "box.test")), retries=0)

        def work():
            threading.main_thread().join()
            print(client.generate("late").content)

        threading.Thread(target=work).start()
    """
    assert run_script(script, serve(echo)) == ["late"]
