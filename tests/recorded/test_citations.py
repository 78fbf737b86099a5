"""Every recorded reply that has sources gives all of them, in the right places, however it is split."""

import json
import re

import pytest

from llmclient import Bedrock, LlmClient, ProviderToolCall, ProviderToolResult, Reasoning, Response
from tests.recorded.recordings import ADAPTERS, load
from tests.recorded.test_replay import body_of, split
from tests.support.calls import ask
from tests.support.canned import canned

LEAST = {"anthropic": 15, "openai-chat": 29, "openai-responses": 12, "gemini": 17, "bedrock": 3}
HOLDERS = ("citations", "citation", "annotations", "annotation", "groundingChunks", "search_results")
OWN_TOOLS = (
    rb'server_tool_use"[,}]|"(web_search|code_interpreter|file_search|mcp)_call"|executableCode|"toolCall"'
)


async def read(exchange, chunks):
    dialect = exchange["dialect"]
    options = {"region": "us-east-1", "api_key": "k"} if dialect == "bedrock" else {}
    provider = canned({**ADAPTERS, "bedrock": Bedrock}[dialect], chunks, **options)
    async with LlmClient(provider, retries=0) as client:
        return await ask(client, stream=exchange["stream"], keep_frames=True)


def walk(value, inside=False):
    """Each value in a reply, and whether it is under a key that lists sources."""
    yield value, inside
    if isinstance(value, dict):
        for key, child in value.items():
            yield from walk(child, inside or key in HOLDERS)
    elif isinstance(value, list):
        for child in value:
            yield from walk(child, inside)


def sources_in(raw):
    """The URL, file or quote of each source, found without knowing any format."""
    for value, inside in walk(raw):
        if inside and isinstance(value, list):
            yield from (url for url in value if isinstance(url, str))
        elif inside and isinstance(value, dict):
            yield from filter(None, map(value.get, ("url", "uri", "source_url", "file_id", "cited_text")))
            yield from [value["text"]] if "text" in value else []


def cited_texts(raw):
    """The pieces of the answer that the vendor repeats or sets apart as cited."""
    nodes = [value for value, _ in walk(raw) if isinstance(value, dict)]
    blocks, cited = {}, set()
    for node in nodes:
        if "segment" in node:
            yield node["segment"]["text"]
        elif node.get("citations") and node.get("type") == "text" and node["text"]:
            yield node["text"]
        elif node.get("citations") and "content" in node:
            yield "".join(piece["text"] for piece in node["content"])
        elif isinstance(delta := node.get("delta"), dict):
            index = node.get("index", node.get("contentBlockIndex"))
            blocks[index] = blocks.get(index, "") + (delta.get("text") or "")
            cited |= {index} if "citation" in delta else set()
    yield from (blocks[index] for index in cited)


@pytest.mark.parametrize("dialect", LEAST)
async def test_every_source_is_given(dialect):
    count = 0
    for exchange in load(dialect):
        body = body_of(exchange)
        if exchange["expect"].get("error") or not re.search(
            rb"citation|groundingChunks|search_results", body
        ):
            continue
        response = await read(exchange, [body])
        citations, content, id = response.citations, response.content, exchange["id"]
        for seed in range(3):
            assert (await read(exchange, split(body, f"{id} {seed}"))).message == response.message, id
        assert Response.from_dict(json.loads(json.dumps(response.to_dict()))).citations == citations
        given = {value for each in citations for value in (each.url, each.file_id, each.quote)}
        assert set(sources_in(response.raw)) <= given, id
        spans = {content[each.start : each.end] for each in citations if each.start is not None}
        if repeated := set(cited_texts(response.raw)):
            assert spans == repeated, id
        elif exchange["host"] == "api.perplexity.ai":
            assert spans == set(re.findall(r"\[\d+\]", content)), id
        elif dialect.startswith("openai") and "pydantic-ai" not in exchange["source"]:  # Its recorder edits.
            assert all(c.url in content[c.start : c.end] for c in citations if c.start is not None), id
        count += bool(citations)
    assert count >= LEAST[dialect]


@pytest.mark.parametrize("dialect", ["anthropic", "openai-responses", "gemini", "bedrock"])
async def test_the_work_of_a_providers_tools_is_typed_and_paired(dialect):
    count = 0
    for exchange in load(dialect):
        if exchange["expect"].get("error") or not re.search(OWN_TOOLS, body := body_of(exchange)):
            continue
        response = await read(exchange, [body])
        parts, id = response.message.parts, exchange["id"]
        calls = {part.id: part.name for part in parts if isinstance(part, ProviderToolCall)}
        results = {part.call_id: part.name for part in parts if isinstance(part, ProviderToolResult)}
        assert calls, id
        assert all(calls.get(call_id, name) == name for call_id, name in results.items()), id
        opaque = [str(part.replay.data) for part in parts if isinstance(part, Reasoning) and part.replay]
        assert not re.search(r"_tool_use|web_search_call|executableCode|toolUse", "".join(opaque)), id
        if "web_search" in results.values() and dialect != "gemini":
            assert response.usage.web_searches, id
        count += 1
    assert count >= 4
