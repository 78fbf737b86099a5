"""Citations, documents and the tools that a provider runs, across formats."""

import pytest

from llmclient import Budget, MemoryState, Tenant
from tests.support.callers import ChatCaller, MessagesCaller, ResponsesCaller, cited_urls, post
from tests.support.formats import ANTHROPIC, CHAT, RESPONSES, named
from tests.support.server import json_reply

HI = [{"role": "user", "content": "Hi"}]
URL = "https://tides.example/oban"
SEARCH = {
    ChatCaller: {"web_search_options": {}},
    ResponsesCaller: {"tools": [{"type": "web_search"}]},
    MessagesCaller: {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
}
PAGE = {"type": "web_search_result", "url": URL, "title": "Tides", "encrypted_content": "pages-secret"}
SOURCE = {"type": "web_search_result_location", "url": URL, "title": "Tides", "cited_text": "06:10"}
BLOCKS = [
    {"type": "text", "text": "Searching. "},
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Oban tide"}},
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [PAGE]},
    {"type": "text", "text": "At six.", "citations": [SOURCE]},
    {"type": "text", "text": " Enjoy."},
]
LINK = {"type": "url_citation", "url": URL, "title": "Tides", "start_index": 0, "end_index": 7}
ITEMS = [
    {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "Oban tide", "sources": [{"type": "url", "url": URL}]},
    },
    {
        "type": "message",
        "content": [{"type": "output_text", "text": "At six. Enjoy.", "annotations": [LINK]}],
    },
]


def claude_searches(request):
    if not ANTHROPIC.is_stream(request):
        return json_reply({**ANTHROPIC.whole(""), "content": BLOCKS})
    frames = ANTHROPIC.opening()[:1]
    for index, block in enumerate(BLOCKS):
        frames += [
            named("content_block_start", index=index, content_block=block),
            named("content_block_stop", index=index),
        ]
    return ANTHROPIC.stream([*frames, *ANTHROPIC.closing("")[1:]])


def openai_searches(request):
    whole = {**RESPONSES.whole(""), "output": ITEMS}
    return (
        RESPONSES.stream([named("response.completed", response=whole)])
        if RESPONSES.is_stream(request)
        else json_reply(whole)
    )


@pytest.mark.parametrize("caller", [ChatCaller, ResponsesCaller])
async def test_claudes_search_serves_a_caller_of_another_format(caller, stream, serve, make):
    server = serve(claude_searches)
    sdk = caller(make(ANTHROPIC.provider(server, "claude-sonnet-4-5")))
    answer = await sdk.ask(stream=stream, **SEARCH[caller])
    assert server.requests[0].json["tools"][0]["name"] == "web_search"
    assert (answer.text, cited_urls(answer.whole)) == ("Searching. At six. Enjoy.", [URL])
    if caller is ResponsesCaller:
        _, search, message, *_ = answer.whole.output
        [part] = message.content
        assert search.action.query == "Oban tide"
        assert part.text[part.annotations[0].start_index : part.annotations[0].end_index] == "At six."
    await sdk.ask([*HI, *answer.turn, *HI], **SEARCH[caller])
    assert server.requests[1].json["messages"][1]["content"][:3] == BLOCKS[:3]


async def test_openais_search_serves_a_caller_of_anthropics_format(stream, serve, make):
    server, claude = serve(openai_searches), serve(ANTHROPIC.answer("Fine."))
    sdk = MessagesCaller(make(RESPONSES.provider(server, "gpt-5")))
    answer = await sdk.ask(stream=stream, **SEARCH[MessagesCaller])
    call, result, cited, *_ = answer.whole.content
    assert (call.input, result.content[0].url, cited.citations[0].url) == ({"query": "Oban tide"}, URL, URL)
    history = [*HI, *answer.turn, *HI]
    await sdk.ask(history, **SEARCH[MessagesCaller])
    assert b"ws_1" in server.requests[1].body
    await MessagesCaller(make(ANTHROPIC.provider(claude))).ask(history)
    assert b"llmclient" not in claude.requests[0].body


async def test_a_document_is_cited_by_a_provider_with_no_citations_of_its_own(serve, make):
    server = serve(CHAT.answer('<cite id="1" quote="at 06:10">At six.</cite>'))
    source = {"type": "text", "media_type": "text/plain", "data": "High tide is at 06:10."}
    document = {"type": "document", "source": source, "title": "Tides", "citations": {"enabled": True}}
    answer = await MessagesCaller(make(CHAT.provider(server))).ask(
        [{"role": "user", "content": [document, {"type": "text", "text": "When?"}]}]
    )
    [citation] = answer.whole.content[0].citations
    assert source["data"][citation.start_char_index : citation.end_char_index] == citation.cited_text != ""
    assert (citation.type, citation.document_index, citation.document_title) == ("char_location", 0, "Tides")


async def test_a_paused_turn_is_left_to_a_caller_of_its_format(serve, make):
    server = serve(json_reply({**ANTHROPIC.whole(""), "content": BLOCKS[:2], "stop_reason": "pause_turn"}))
    answer = await MessagesCaller(make(ANTHROPIC.provider(server))).ask(**SEARCH[MessagesCaller])
    assert (answer.whole.stop_reason, len(server.requests)) == ("pause_turn", 1)


async def test_a_budget_limits_a_providers_tools(serve, make):
    server = serve(claude_searches)
    client = make(ANTHROPIC.provider(server, "claude-sonnet-4-5"), state=MemoryState())
    tenant = Tenant("acme", budget=Budget(tokens=10**6))
    await MessagesCaller(client, tenant=tenant).ask(**SEARCH[MessagesCaller])
    assert server.requests[0].json["tools"][0]["max_uses"] == 5
    body = MessagesCaller.body(tools=[{"type": "advisor_20260301", "name": "advisor", "model": "dearer"}])
    assert "its budget could not be kept" in (await post(client, "/v1/messages", body, tenant=tenant)).text
