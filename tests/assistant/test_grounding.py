"""Sources through an assistant, hooks, the cache, a browser's stream and the blocking client."""

import json

import pytest

from llmclient import (
    Assistant,
    ChatMessage,
    Citation,
    ConfigurationError,
    Document,
    LlmClient,
    ProviderToolCall,
    ProviderToolResult,
    Response,
    ResponseCache,
    SearchResult,
    SyncLlmClient,
    TextEvent,
    ToolCall,
    ToolResult,
    UnavailableError,
    WebSearch,
    to_sse,
)
from llmclient.testing import FakeProvider
from tests.sse.reading import read
from tests.support.calls import ask, codes
from tests.support.scripted import URL, user

CALL = ProviderToolCall("s1", "web_search", {"query": "tides"})
FOUND = ProviderToolResult("s1", "web_search", results=[SearchResult(URL, "Tides", "Ask Ann.")])
SOURCE = Citation(2, 9, URL, "Tides", "Ask Ann.")
ANSWER = [CALL, FOUND, "🌊 ", "Ask Ann", SOURCE, "."]
CANNOT = {"hosted_tools": {}, "cited_documents": ""}


async def test_the_callers_search_stands_in_and_is_cited(stream):
    asked = []

    def search(query: str, allowed_domains: list[str]) -> list[Document]:
        asked.append((query, allowed_domains))
        return [Document("High tide is at 06:10.", "Tides", URL)]

    calls = [ToolCall(id, "web_search", {"query": "tides"}) for id in "ab"]
    backup = FakeProvider([calls, 'At <cite id="1" quote="06:10">six</cite>.'], quirks=CANNOT)
    first = FakeProvider(UnavailableError, name="first")
    tools = [WebSearch(allowed_domains=["tides.example"], max_uses=1, fallback=search)]
    assistant = Assistant(LlmClient([first, backup], retries=0), tools=tools)
    if stream:
        reply = [event async for event in assistant.reply_stream("When?")][-1].response
    else:
        reply = await assistant.reply("When?")
    assert (reply.content, reply.citations) == ("At six.", [Citation(3, 6, URL, "Tides", "06:10", 0)])
    assert (asked, "search_fallback" in codes(reply)) == ([("tides", ("tides.example",))], True)
    assert [result.is_error for result in backup.requests[1].tool_results] == [False, True]
    assert [[*tool.parameters["properties"]] for tool in backup.requests[0].tools] == [["query"]]
    assert first.requests[0].provider_tools == (WebSearch(allowed_domains=["tides.example"], max_uses=1),)
    assert first.requests[0].tools == ()


def test_a_fallback_that_would_ignore_the_filter_is_refused():
    def search(query: str): ...

    with pytest.raises(ConfigurationError, match="needs a parameter"):
        Assistant(LlmClient(FakeProvider()), tools=[WebSearch(blocked_domains="a.example", fallback=search)])


async def test_documents_keep_their_numbers_when_the_history_is_trimmed():
    fake = FakeProvider([["West.", Citation(0, 4, document=0)]])
    history = [user(Document("Old."), "A?"), ChatMessage("assistant", "A."), user(Document("New."), "B?")]
    events = [event async for event in Assistant(LlmClient(fake), max_turns=2).reply_stream(history)]
    assert fake.requests[0].messages == history[2:]
    assert [events[-2].citation] == events[-1].response.citations == [Citation(0, 4, document=1)]


async def test_a_call_stays_with_its_result_when_its_step_is_dropped():
    def step(id, *parts):
        call = ChatMessage("assistant", [*parts, ToolCall(id, "tide", {"pad": "x" * 2000 * (id == "a")})])
        return [call, ChatMessage("tool", [ToolResult(id, "06:10")])]

    fake = FakeProvider("Six.")
    history = [user("When?"), *step("a", CALL), *step("b", FOUND)]
    await Assistant(LlmClient(fake), max_context_tokens=300).reply(history)
    _, kept, _ = fake.requests[0].messages
    assert [kept.text.count(word) for word in ("Called web_search", "Result of web_search")] == [1, 1]


async def test_a_browser_gets_progress_and_spans_in_its_own_units():
    def tide(): ...

    script = [["𠀋 ", ToolCall("a", "tide", {})], [*ANSWER, Citation(url="javascript:alert(1)")]]
    events = await read(to_sse(Assistant(LlmClient(FakeProvider(script)), tools=[tide]).reply_stream("Hi")))
    good, bad = [event for event in events if event["type"] == "citation"]
    sent = "".join(event.get("text", "") for event in events).encode("utf-16-le")
    assert sent[2 * good["start"] : 2 * good["end"]].decode("utf-16-le") == "Ask Ann"
    assert (good["url"], bad["url"]) == (URL, None)
    progress = [event for event in events if event.get("name") == "web_search"]
    assert ([event["state"] for event in progress], "tides" in str(progress)) == (
        ["started", "completed"],
        False,
    )


class Watches:
    def event(self, call, event): ...


class RedactsEvents:
    def event(self, call, event):
        return TextEvent(event.text.replace("Ann", "X")) if event.type == "text" else None


class RedactsAfter:
    def after(self, call, response):
        return response.replace(content=response.content.replace("Ann", "X"))


class DropsSources:
    def event(self, call, event):
        return [] if event.type in ("citation", "tool_progress") else None


@pytest.mark.parametrize(
    ("hook", "citations", "parts"),
    [(Watches, [SOURCE], 3), (RedactsEvents, [], 3), (RedactsAfter, [], 3), (DropsSources, [], 1)],
)
async def test_hooks_leave_no_stale_citation_from_a_provider_or_the_cache(hook, citations, parts, tmp_path):
    client = LlmClient(
        FakeProvider([ANSWER]), hooks=[hook()], response_cache=ResponseCache(tmp_path / "cache.db")
    )
    for is_cached in (False, True):
        response = await ask(client, stream=True)
        assert (response.citations, len(response.message.parts), response.cached) == (
            citations,
            parts,
            is_cached,
        )


async def test_map_text_reaches_documents_searches_and_quotes():
    class Redacts:
        def before(self, call):
            seen.append(call := call.map_text(lambda text: text.replace("Ann", "X")))
            return call

    seen = []
    answered = (await LlmClient(FakeProvider([ANSWER])).generate("Hi")).message
    unchanged = ChatMessage("assistant", "Ask her, or not.", citations=(SOURCE,))
    history = [user(Document("Ann", "Ann"), "Hi"), answered, user("So?"), unchanged, user("And?")]
    await LlmClient(FakeProvider("Yes."), hooks=[Redacts()]).generate(history)
    assert "Ann" not in repr(seen[0].messages)
    assert [len(message.citations) for message in seen[0].messages] == [0, 0, 0, 1, 0]


def test_the_blocking_client_and_plain_data():
    with SyncLlmClient(FakeProvider([ANSWER])) as client, client.generate_stream("Hi") as stream:
        events = [json.loads(json.dumps(event.to_dict())) for event in stream]
    assert [event["type"] for event in events[:5]] == ["tool_progress"] * 2 + ["text"] * 2 + ["citation"]
    assert events[4]["citation"] == events[-1]["response"]["citations"][0] == SOURCE.to_dict()
    stored = Response.from_dict(events[-1]["response"])
    assert (stored.message, stored.usage.web_searches) == (stream.response.message, 1)
