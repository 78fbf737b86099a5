"""The client's hooks and response cache see every step of both assistants."""

import asyncio
import threading

import pytest

from llmclient import Assistant, LlmClient, ResponseCache, SyncAssistant, SyncLlmClient, ToolCall
from llmclient.testing import FakeProvider
from tests.assistant import scripts, test_blocking
from tests.assistant.scripts import Ledger, results, tide

TIDE, BOOK = ToolCall("a", "tide", {"port": "Oban"}), ToolCall("a", "book", {"port": "Oban"})


@pytest.fixture(params=["async", "blocking"])
def ask(request, stream):
    """Gets one reply from a new client with these settings."""

    async def awaited(fake, tools, settings, options):
        async with LlmClient(fake, **settings) as client:
            return await scripts.reply_to(Assistant(client, tools=tools), stream=stream, **options)

    def blocking(fake, tools, settings, options):
        with SyncLlmClient(fake, **settings) as client:
            return test_blocking.reply_to(SyncAssistant(client, tools=tools), stream, **options)

    def run(fake, tools, settings, **options):
        if request.param == "async":
            return asyncio.run(awaited(fake, tools, settings, options))
        return blocking(fake, tools, settings, options)

    return run


def test_hooks_see_and_change_each_step_in_the_callers_thread(ask):
    class Redact:
        def before(self, call):
            seen.append((call.metadata["user"], threading.current_thread()))
            return call.map_text(lambda text: text.replace("06:10", "[time]"))

        def after(self, call, response):
            return response.replace(content=response.content.upper())

        def ended(self, call, response):
            seen.append((response.finish_reason, threading.current_thread()))

    seen, fake = [], FakeProvider([TIDE, lambda request: request.text])
    reply = ask(fake, [tide], {"hooks": [Redact()]}, metadata={"user": "ada"})
    assert (reply.content, results(reply.messages)[0].text) == ("[TIME] AT OBAN", "06:10 at Oban")
    assert seen == [(what, threading.current_thread()) for what in ("ada", "tool_calls", "ada", "stop")]
    assert [attempt.metadata for attempt in reply.attempts] == [{"user": "ada"}] * 2


def test_a_hook_that_refuses_an_answer_keeps_its_tools_from_running(ask):
    class Guard:
        def after(self, call, response):
            if response.tool_calls[0].name == "book":
                raise PermissionError

    ledger = Ledger()
    with pytest.raises(PermissionError) as caught:
        ask(FakeProvider([TIDE, BOOK]), [tide, ledger.book], {"hooks": [Guard()]})
    assert ([turn.role for turn in caught.value.messages], ledger.booked) == (["assistant", "tool"], [])


def test_a_rerun_takes_every_step_from_the_cache_and_runs_the_tools(ask, tmp_path):
    ledger, fake = Ledger(), FakeProvider([BOOK, "Yes.", "Anew."])
    settings = {"response_cache": ResponseCache(tmp_path / "cache")}
    first, again = [ask(fake, [ledger.book], settings) for _ in range(2)]
    assert (again.messages, again.cost, ledger.booked) == (first.messages, 0, ["Oban"] * 2)
    assert [response.cached for response in (*first.responses, *again.responses)] == [
        False,
        False,
        True,
        True,
    ]
    assert ask(fake, [ledger.book], settings, response_cache="refresh").content == "Anew."
