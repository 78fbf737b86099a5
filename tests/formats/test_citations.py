"""Sources and the provider's own tools, in every format that has them."""

import json
import random

import pytest

from llmclient import (
    ChatMessage,
    Citation,
    LlmClient,
    ProviderToolCall,
    ProviderToolResult,
    dump_messages,
    load_messages,
)
from tests.formats.reading import read
from tests.support.calls import ask
from tests.support.canned import canned
from tests.support.converse import BEDROCK
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, RESPONSES, sse
from tests.support.scripted import URL, Cited, Search, write

WIRES = pytest.mark.parametrize("wire", [ANTHROPIC, CHAT, RESPONSES, GEMINI, BEDROCK], ids=repr)
WORDS = ["tide", "é", "e\u0301", "雪", "한", "🌊", "👩‍👩‍👧", "𠀋", " ", ".\n", "[x]", "<"]


def client_for(wire, parts, stream, chance=None):
    whole, frames = write(wire, parts)
    body = b"".join(frames) if stream else json.dumps(whole).encode()
    cuts = sorted(chance.sample(range(len(body)), 9)) if chance else []
    chunks = [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]
    options = {"region": "us-east-1", "api_key": "k"} if wire is BEDROCK else {}
    return LlmClient(canned(wire.adapter, chunks, **options), retries=0)


def spans(response):
    return [(response.content[c.start : c.end] if c.end else None, c.url) for c in response.citations]


@WIRES
async def test_spans_index_the_content_whatever_its_characters(wire, stream, exhaustive):
    for seed in range(200 if exhaustive else 12):
        chance = random.Random(seed)
        texts = ["a" + "".join(chance.choices(WORDS, k=chance.randrange(6))) for _ in range(6)]
        parts = [Cited(text, f"{URL}/{n}") if chance.random() < 0.5 else text for n, text in enumerate(texts)]
        response = await ask(client_for(wire, parts, stream, chance), stream=stream)
        assert response.content == "".join(texts)
        starts = [len("".join(texts[:n])) for n, part in enumerate(parts) if isinstance(part, Cited)]
        assert [citation.start for citation in response.citations] == starts
        assert spans(response) == [part for part in parts if isinstance(part, Cited)]


@WIRES
async def test_a_search_is_typed_parts_and_progress(wire):
    client = client_for(wire, [Search("s1"), Cited("At six.")], stream=True)
    seen = []
    async with client.generate_stream("When?") as events:
        async for event in events:
            seen.append(event)
            assert events.partial.citations == [e.citation for e in seen if e.type == "citation"]
    progress = [(event.name, event.state) for event in seen if event.type == "tool_progress"]
    assert progress == [("web_search", "started"), ("web_search", "completed")]
    call, result, _ = (response := events.response).message.parts
    assert (type(call), type(result), result.call_id) == (ProviderToolCall, ProviderToolResult, call.id)
    assert "tides" in str(call.arguments)
    assert (response.finish_reason, response.tool_calls, response.reasoning) == ("stop", (), "")
    stored = dump_messages([response.message])
    assert (json.loads(stored)["version"], load_messages(stored)) == (3, [response.message])
    assert json.loads(dump_messages([ChatMessage("user", "Hi")]))["version"] == 1


async def test_numbered_markers_are_matched_to_their_sources():
    text = "<think>Hm.</think>Six[1][3], not `a[2]` or [9]."
    listed = {
        "citations": [f"{URL}/{n}" for n in (1, 2, 3)],
        "search_results": [{"url": f"{URL}/3", "title": "T"}],
    }
    frames = [sse({"choices": [{"delta": {"content": piece}}], **listed}) for piece in text]
    for reply in (CHAT.whole(text) | listed, [*frames, *CHAT.closing("")]):
        response = await read(CHAT, reply)
        assert spans(response) == [("[1]", f"{URL}/1"), ("[3]", f"{URL}/3"), (None, f"{URL}/2")]
        assert response.citations[1].title == "T"


async def test_perplexitys_agent_results_are_cited_by_id():
    whole = RESPONSES.whole("Six.[web:7]")
    pages = [{"id": 7, "url": URL, "snippet": "06:10"}, {"id": 8, "url": f"{URL}/8"}]
    whole["output"].insert(0, {"type": "search_results", "queries": ["tides"], "results": pages})
    response = await read(RESPONSES, whole)
    assert response.citations == [Citation(4, 11, URL, quote="06:10"), Citation(url=f"{URL}/8")]


async def test_spans_allow_for_reasoning_that_was_parted_from_the_text(stream):
    for opening in ("<think>Hm é.</think>\n", "Hm.</think>\n"):
        response = await ask(client_for(CHAT, [opening, "So ", Cited("six")], stream), stream=stream)
        assert spans(response) == [("six", URL)]


async def test_an_older_gemini_tells_of_its_search_afterwards():
    whole = GEMINI.whole("Né à six.")
    support = {"segment": {"startIndex": 6, "endIndex": 9, "text": "six"}, "groundingChunkIndices": [0, 5]}
    chunks = [{"web": {"uri": URL}}]
    grounding = {"webSearchQueries": ["a", "b"], "groundingChunks": chunks, "groundingSupports": [support]}
    whole["candidates"][0]["groundingMetadata"] = grounding
    for model, billed in (("gemini-2.5-flash", 1), ("gemini-3.8-flash", 2)):
        client = LlmClient(canned(GEMINI.adapter, [json.dumps(whole).encode()], model=model))
        response = await client.generate("When?")
        assert (spans(response), response.usage.web_searches) == ([("six", URL)], billed)
        call, result, _ = response.message.parts
        assert (call.arguments, result.results[0].url) == ({"queries": ["a", "b"]}, URL)
        [sent] = client.preview([ChatMessage("user", "When?"), response.message, ChatMessage("user", "And?")])
        assert sent.body["contents"][1]["parts"] == [{"text": "Né à six."}]
