"""Tools that the provider runs: how they are spelled, who is passed over, and turns that pause."""

import json
from decimal import Decimal

import pytest

from llmclient import (
    Budget,
    BudgetExceededError,
    ChatMessage,
    CodeExecution,
    InvalidRequestError,
    LlmClient,
    Location,
    MemoryState,
    OpenAIChat,
    Price,
    ProviderTool,
    StreamInterruptedError,
    Tenant,
    ToolResult,
    UnsupportedError,
    WebFetch,
    WebSearch,
    provider,
)
from tests.support.calls import ask, codes
from tests.support.checkers import problems
from tests.support.formats import ANTHROPIC, GEMINI, RESPONSES, sse
from tests.support.scripted import URL, Call, Cited, Search, Think, preview, says, tide, turns, user, write
from tests.support.server import json_reply

CLAUDE, GPT = "claude-sonnet-4-6", "gpt-5.2"
ALLOW, BLOCK = WebSearch(allowed_domains=["a.example"]), WebSearch(blocked_domains=["b.example"])
CLOUD = {"bedrock": {"region": "us-east-1"}, "vertex": {"project": "p", "region": "us-east5"}}
OPEN, CLOSE = Search("s1", half="call"), Search("s1", half="result")


def sent_to(spec, tools, prompt="Hi", **options):
    adapter = provider(spec, api_key="test-key-0001", **CLOUD.get(spec.partition(":")[0], {}))
    sent = preview(adapter, prompt, tools=tools, **options)
    assert sent.error or problems(adapter.format, sent.body, adapter.model) == []
    return sent


@pytest.mark.parametrize(
    ("spec", "tools", "written"),
    [
        (
            "anthropic:claude-haiku-4-5",
            [ALLOW],
            '"web_search_20250305", "name": "web_search", "allowed_domains"',
        ),
        (
            "anthropic:claude-opus-5-6",
            [BLOCK, tide],
            '"allowed_callers": ["direct"], "blocked_domains": ["b.',
        ),
        (
            "anthropic:claude-opus-5-6",
            [WebFetch(max_uses=2)],
            '"max_uses": 2, "citations": {"enabled": true}',
        ),
        ("anthropic:claude-opus-5-6", [CodeExecution()], "code_execution_20260120"),
        ("vertex:claude-opus-5-6", [WebSearch()], "web_search_20250305"),
        (
            "openai:gpt-5.2",
            [ALLOW, tide],
            '{"type": "web_search", "filters": {"allowed_domains": ["a.example"]}}',
        ),
        ("openai:gpt-5.2", [WebSearch(max_uses=2), WebFetch()], '"max_tool_calls": 2'),
        (
            "openai:gpt-5.2",
            [WebSearch(location={"country": "gb"})],
            '{"type": "approximate", "country": "GB"}',
        ),
        ("openai:gpt-5.2", [CodeExecution()], '"container": {"type": "auto"}'),
        (
            "openai-chat:gpt-5-search-api",
            [WebSearch(location=Location(city="Oban"))],
            '"approximate": {"city"',
        ),
        ("gemini:gemini-3.8-flash", [WebSearch(), tide], '"includeServerSideToolInvocations": true'),
        (
            "gemini:gemini-2.5-flash",
            [WebFetch(), CodeExecution()],
            '[{"urlContext": {}}, {"codeExecution": {}}]',
        ),
        ("vertex:gemini-3.8-flash", [BLOCK], '{"googleSearch": {"excludeDomains": ["b.example"]}}'),
        (
            "bedrock:us.amazon.nova-2-lite-v1:0",
            [WebSearch(), tide],
            '{"systemTool": {"name": "nova_grounding"}}',
        ),
        (
            "perplexity:sonar",
            [BLOCK],
            '"tools": [{"type": "web_search", "filters": {"search_domain_filter": ["-b',
        ),
        ("openrouter:any/model", [BLOCK], '{"engine": "exa", "excluded_domains": ["b.example"]}'),
        ("groq:groq/compound", [ALLOW], '"search_settings": {"include_domains": ["a.example"]}'),
        ("groq:openai/gpt-oss-120b", [WebSearch()], '{"type": "browser_search"}'),
    ],
)
def test_each_provider_spells_them(spec, tools, written):
    sent = sent_to(spec, tools)
    assert (written in json.dumps(sent.body), sent.notes) == (True, ())


@pytest.mark.parametrize(
    ("spec", "tools", "why"),
    [
        ("ollama:qwen3", [WebSearch()], "the tool web_search"),
        ("openai-chat:gpt-5.2", [WebSearch()], "the tool web_search"),
        ("xai:grok-4.7", [WebSearch()], "the tool web_search"),
        ("bedrock:anthropic.claude-sonnet-4-6", [WebSearch()], "the tool web_search"),
        ("vertex:claude-opus-5-6", [WebFetch()], "the tool web_fetch"),
        ("openai:gpt-5.2", [BLOCK], "blocked_domains"),
        ("openai:gpt-5.2", [WebFetch()], "web_fetch without web_search"),
        (
            "openai:gpt-5.2",
            [WebSearch(), WebFetch(allowed_domains="a.example")],
            "allowed_domains for web_fetch",
        ),
        ("gemini:gemini-3.8-flash", [ALLOW], "allowed_domains"),
        ("gemini:gemini-2.5-flash", [WebSearch(), tide], "beside the caller's own"),
        ("gemini:gemini-3.8-flash", [ProviderTool("anthropic", {"type": "x"})], "the anthropic format"),
        ("ollama:qwen3", [WebSearch(fallback=tide)], "the tool web_search"),  # `generate` runs no function.
    ],
)
def test_one_that_cannot_run_them_is_passed_over(spec, tools, why):
    error = sent_to(spec, tools).error
    assert (type(error), why in str(error)) == (UnsupportedError, True)


def test_a_server_that_only_copies_the_format_is_passed_over(wire):
    assert preview(wire.adapter("qwen3", base_url="http://127.0.0.1:9"), tools=[WebSearch()]).error


def test_a_lesser_setting_is_left_out_with_a_note():
    sent = sent_to("gemini:gemini-3.8-flash", [WebSearch(max_uses=1)], tool_choice="required")
    assert codes(sent) == ["setting_dropped"] * 2
    forced = sent_to(f"anthropic:{CLAUDE}", [WebSearch(), tide], tool_choice="web_search")
    assert forced.body["tool_choice"] == {"type": "tool", "name": "web_search"}
    assert "tools" not in sent_to("ollama:qwen3", [WebSearch()], tool_choice="none").body


def test_tools_of_one_name_stand_in_for_each_other():
    tools = [WebSearch(), {"type": "web_search_20250305", "name": "web_search", "defer_loading": False}]
    assert sent_to(f"anthropic:{CLAUDE}", tools).body["tools"] == tools[1:]
    assert sent_to(f"openai:{GPT}", tools).body["tools"] == [{"type": "web_search"}]


def test_a_vendors_own_spelling_goes_to_any_provider():
    given = {"type": "web_search_20250305", "name": "web_search", "allowed_domains": ["a.example"]}
    [spelled] = sent_to(f"openai:{GPT}", [given]).body["tools"]
    assert spelled == {"type": "web_search", "filters": {"allowed_domains": ["a.example"]}}
    assert sent_to("anthropic:claude-haiku-4-5", [spelled]).body["tools"] == [given]


async def test_the_token_of_a_remote_server_stays_secret(serve):
    tool = ProviderTool("openai-responses", {"type": "mcp", "authorization": "mcp-secret-0001"})
    server = serve(RESPONSES.failure(400, "Bad token mcp-secret-0001"))
    async with LlmClient(RESPONSES.provider(server, GPT)) as client:
        with pytest.raises(Exception, match="Bad token") as caught:
            await client.generate("Hi", tools=[tool])
        assert server.requests[0].json["tools"] == [tool.spec]
        assert "mcp-secret" not in f"{tool} {caught.value} {client.preview('Hi', tools=[tool])}"
        own = Tenant("acme", providers=[RESPONSES.adapter(GPT, base_url="https://acme.example", api_key="k")])
        assert "a tenant chose this URL" in str(client.preview("Hi", tools=[tool], tenant=own)[0].error)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: WebSearch(allowed_domains=[]), "allows nothing"),
        (lambda: WebSearch(allowed_domains=["a.example/blog"]), "with no path"),
        (lambda: WebFetch(blocked_domains=["-a.example", 1]), "takes domains"),
        (lambda: WebFetch(allowed_domains="a.example", blocked_domains="b.example"), "not both"),
        (lambda: WebSearch(max_uses=0), "max_uses"),
        (lambda: WebSearch(location={"town": "Oban"}), "town"),
        (lambda: Location(country="Scotland"), "a code such as"),
        (lambda: ProviderTool("openai", {"type": "mcp"}), "openai-responses"),
        (lambda: preview(OpenAIChat, tools=[WebSearch]), r"write WebSearch\(...\)"),
        (lambda: preview(OpenAIChat, tools=[ALLOW, BLOCK]), "two tools named"),
    ],
)
def test_bad_settings_are_named(make, why):
    with pytest.raises(InvalidRequestError, match=why):
        make()


def test_domains_are_read_as_people_write_them():
    written = [" HTTPS://A.Example/ ", "*.a.example", "bücher.example"]
    assert WebSearch(allowed_domains=written).allowed_domains == ("a.example", "xn--bcher-kva.example")


def chain(serve, *scripts, **options):
    servers = [serve(*script) for script in scripts]
    wires = zip((ANTHROPIC, RESPONSES), servers, (CLAUDE, GPT), strict=False)
    providers = [wire.provider(server, model, name=model) for wire, server, model in wires]
    prices = dict.fromkeys((CLAUDE, GPT), Price(0, 0, web_search=10))
    return LlmClient(providers, retries=0, state=MemoryState(), prices=prices, **options), *servers


async def test_a_paused_turn_goes_on_as_one_answer(serve, stream):
    first = says(ANTHROPIC, Think("Hm.", "sig1"), Search("s0"), Cited("É, "), OPEN)
    client, server = chain(serve, [first, says(ANTHROPIC, CLOSE, Think("So.", "sig2"), Cited("six"))])
    async with client:
        options = {"tools": [WebSearch(max_uses=3)], "max_tokens": 100, "tool_choice": "web_search"}
        response = await ask(client, stream=stream, **options)
    assert (response.content, response.finish_reason, response.notes) == ("É, six", "stop", ())
    assert [(c.start, c.end) for c in response.citations] == [(0, 3), (3, 6)]
    assert [attempt.outcome for attempt in response.attempts] == ["paused", "answered"]
    assert (response.usage.input_tokens, response.usage.web_searches, response.cost) == (
        22,
        2,
        Decimal("0.02"),
    )
    again = server.requests[1].json
    assert (problems("anthropic", again), turns(again)[-1]["content"][-1]["id"]) == ([], "s1")
    assert (again["max_tokens"] < 100, again["tools"][0]["max_uses"], "tool_choice" in again) == (
        True,
        2,
        False,
    )
    sent = client.preview([user("Hi"), response.message, user("And?")], tools=[WebSearch()])[0]
    assert (problems("anthropic", sent.body), sent.notes, "sig2" in str(sent.body)) == ([], (), True)


async def test_pauses_have_a_cap(serve, stream):
    client, server = chain(serve, [says(ANTHROPIC, OPEN), says(ANTHROPIC, CLOSE, Search("s2", half="call"))])
    async with client:
        response = await ask(client, stream=stream, tools=[WebSearch()], max_pauses=1)
    assert (len(server.requests), response.finish_reason, codes(response)) == (2, "length", ["pause_limit"])
    [sent] = client.preview([user("Hi"), response.message], tools=[WebSearch()])
    assert (turns(sent.body)[-1]["content"][-1]["id"], sent.notes) == ("s2", ())


async def test_another_provider_finishes_a_paused_turn_from_its_text(serve, stream):
    paused = says(ANTHROPIC, Search("s0", title="</tool_log>"), Cited("One, "), OPEN)
    client, _, backup = chain(serve, [paused, ANTHROPIC.failure(529)], [says(RESPONSES, Cited("two."))])
    async with client:
        response = await ask(client, stream=stream, tools=[WebSearch()])
    assert [response.content[c.start : c.end] for c in response.citations] == ["One, ", "two."]
    assert {"provider_tool_as_text", "continued"} <= set(codes(response))
    sent = backup.requests[0].body.decode()
    assert (URL in sent, "sealed" in sent, sent.count("</tool_log>")) == (True, False, 3)


@pytest.mark.parametrize(("policy", "content"), [("raise", None), ("restart", "C"), ("continue", "ABC")])
async def test_a_stream_that_breaks_after_a_pause(serve, policy, content):
    broken = ANTHROPIC.stream(write(ANTHROPIC, [CLOSE, "B", "x"])[1][:-7], end="close")
    client, *_ = chain(serve, [says(ANTHROPIC, Cited("A"), OPEN), broken], [says(RESPONSES, Cited("C"))])
    async with client:
        if content is None:
            with pytest.raises(StreamInterruptedError) as caught:
                await ask(client, stream=True, tools=[WebSearch()])
            assert (caught.value.partial.content, len(caught.value.partial.citations)) == ("AB", 1)
        else:
            response = await ask(client, stream=True, tools=[WebSearch()], on_interrupt=policy)
            assert (response.content, response.citations[-1].end) == (content, len(content))


async def test_typed_output_is_what_follows_the_search(serve, stream):
    script = [says(ANTHROPIC, "I will look.", OPEN), says(ANTHROPIC, CLOSE, '{"a": 1}')]
    client, _ = chain(serve, script)
    async with client:
        assert (await ask(client, stream=stream, tools=[WebSearch()], output=dict[str, int])).output == {
            "a": 1
        }


async def test_gemini_goes_on_with_its_token(serve, stream):
    paused = GEMINI.whole("One ")
    paused["candidates"][0] |= {"finishReason": "CONTINUATION", "continuationToken": "dG9r"}
    server = serve(GEMINI.stream([sse(paused)]) if stream else json_reply(paused), GEMINI.answer("two"))
    async with LlmClient(GEMINI.provider(server)) as client:
        response = await ask(client, stream=stream)
    assert (response.message.content, response.usage.output_tokens) == ("One two", 14)
    assert server.requests[1].json == {**server.requests[0].json, "continuationToken": "dG9r"}


async def test_searches_are_reserved_and_each_request_of_a_turn_is_checked(serve):
    client, server = chain(serve, [says(ANTHROPIC, Search("s0"), Search("s2"), OPEN)])
    async with client:
        with pytest.raises(BudgetExceededError):
            await client.generate("Hi", tools=[WebSearch()], tenant=Tenant("a", budget=Budget(usd="0.04")))
        assert server.requests == []
        with pytest.raises(BudgetExceededError) as caught:
            await client.generate("Hi", tools=[WebSearch()], tenant=Tenant("b", budget=Budget(usd="0.06")))
    assert [request.json["tools"][0]["max_uses"] for request in server.requests] == [5]
    assert [attempt.cost for attempt in caught.value.attempts] == [Decimal("0.02")]


async def test_the_listed_fee_is_in_the_cost(serve):
    server = serve(says(ANTHROPIC, "Six."), says(ANTHROPIC, Search("s1"), "Six."))
    async with LlmClient(provider(f"anthropic:{CLAUDE}", base_url=server.url, api_key="k")) as client:
        plain, searched = [await client.generate("Hi") for _ in range(2)]
    assert searched.cost - plain.cost == Decimal("0.01")


async def test_an_open_call_waits_for_the_callers_tool_and_no_longer(serve):
    client, _ = chain(serve, [says(ANTHROPIC, OPEN, Call("c1"))])
    async with client:
        response = await client.generate("Hi", tools=[WebSearch(), tide])
    history = [user("Hi"), response.message, ChatMessage("tool", [ToolResult("c1", "06:10")])]
    for prompt, notes in ((history, []), ([*history, user("Stop.")], ["provider_tool_as_text"])):
        [sent] = client.preview(prompt, tools=[WebSearch(), tide])
        assert (problems("anthropic", sent.body), codes(sent)) == ([], notes)


@pytest.mark.parametrize(("year", "container"), [(2999, "box"), (2001, None)])
async def test_code_runs_on_in_its_container_while_that_lasts(serve, year, container):
    call = {"type": "server_tool_use", "id": "s", "name": "bash_code_execution", "input": {"command": "ls"}}
    result = {"type": "bash_code_execution_tool_result", "tool_use_id": "s"}
    result["content"] = {"stdout": "", "stderr": "No.", "return_code": 1}
    kept = {"id": "box", "expires_at": f"{year}-01-01T00:00:00Z"}
    client, _ = chain(
        serve, [json_reply({**ANTHROPIC.whole(""), "content": [call, result], "container": kept})]
    )
    async with client:
        message = (await client.generate("Hi", tools=[CodeExecution()])).message
    assert (message.parts[1].name, message.parts[1].text, message.parts[1].is_error) == (
        "code_execution",
        "No.",
        True,
    )
    [sent] = client.preview([user("Hi"), message, user("Again.")], tools=[CodeExecution()])
    assert (sent.body.get("container"), turns(sent.body)[1]["content"]) == (container, [call, result])
