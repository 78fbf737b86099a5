"""What options put on the wire, which of them wins, and `preview` and `check`."""

import copy

import pytest

from llmclient import AuthenticationError, ConfigurationError, LlmClient, provider
from tests.support.calls import ask, codes
from tests.support.formats import CHAT, RESPONSES
from tests.support.threaded import make_client


def settings_sent(spec, **options):
    (row,) = LlmClient(spec).preview("Hi", **options)
    return {k: v for k, v in row.body.items() if k not in ("model", "messages", "input", "contents")}, codes(
        row
    )


@pytest.mark.parametrize(
    ("spec", "body"),
    {
        "anthropic:m": {"max_tokens": 16384},
        "openai:m": {"store": False},
        "openai-chat:m": {"store": False},
        "gemini:m": {"store": False},
        "vllm:m": {},
        "ollama:m": {"stream": False, "truncate": False, "shift": False},
        "openrouter:m": {"plugins": [{"id": "context-compression", "enabled": False}]},
    }.items(),
)
def test_an_option_that_nobody_set_is_not_sent(spec, body):
    assert settings_sent(spec) == settings_sent(spec, temperature=None, stop=[]) == (body, [])


SHARED = {"temperature": 0, "top_p": 0.5}
GEMINI_CONFIG = {"maxOutputTokens": 9, "temperature": 0, "topP": 0.5, "stopSequences": ["END"], "seed": 0}


@pytest.mark.parametrize(
    ("spec", "fields", "notes"),
    [
        ("anthropic:m", {**SHARED, "max_tokens": 9, "stop_sequences": ["END"]}, ["setting_dropped"]),
        ("openai:m", {**SHARED, "max_output_tokens": 9}, ["stop_applied_locally", "setting_dropped"]),
        ("openai-chat:m", {**SHARED, "max_completion_tokens": 9, "stop": ["END"], "seed": 0}, []),
        ("deepseek:m", {**SHARED, "max_tokens": 9, "stop": ["END"], "seed": 0}, []),
        ("mistral:m", {**SHARED, "max_tokens": 9, "stop": ["END"], "random_seed": 0}, []),
        ("gemini:m", {"generationConfig": GEMINI_CONFIG}, []),
        ("ollama:m", {"options": {**SHARED, "num_predict": 9, "stop": ["END"], "seed": 0}}, []),
    ],
)
def test_each_option_has_its_field_or_a_note(spec, fields, notes):
    found = settings_sent(spec, **SHARED, max_tokens=9, stop="END", seed=0)
    assert found == ({**settings_sent(spec)[0], **fields}, notes)


def test_the_call_wins_over_the_adapter_which_wins_over_the_client():
    own = provider("groq:m", defaults={"max_tokens": 2, "seed": 2})
    client = LlmClient([own, "xai:m"], defaults={"max_tokens": 1, "seed": 1, "top_p": 1})
    bodies = [row.body for row in client.preview("Hi", seed=3, max_tokens=None)]
    assert [(body["top_p"], body["max_tokens"], body["seed"]) for body in bodies] == [(1, 2, 3), (1, 1, 3)]


async def test_extras_are_merged_and_reach_only_their_provider(serve, engine):
    first, second = serve(CHAT.failure(400)), serve(CHAT.answer("Yes."))
    own = {"extra_body": {"x": {"b": 2, "c": 2}}, "headers": {"X-B": "2", "X-C": "2"}}
    defaults = {"extra_body": {"a": {"x": {"a": 1, "b": 1}}}, "headers": {"a": {"x-a": "1", "x-b": "1"}}}
    options = {"extra_body": {"a": {"x": {"c": 3}}}, "headers": {"a": {"x-c": "3"}}}
    before = copy.deepcopy((own, defaults, options))
    chain = [CHAT.provider(first, name="a", **own), CHAT.provider(second, name="b")]
    async with make_client(chain, defaults=defaults, engine=engine) as client:
        await client.generate("Hi", **options)
        await client.generate("Hi")
    assert [request.json["x"] for request in first.requests] == [{"a": 1, "b": 2, "c": c} for c in (3, 2)]
    assert [[r.headers[f"x-{k}"] for k in "abc"] for r in first.requests] == [list("123"), list("122")]
    assert not {"x", "x-a", "x-b", "x-c"} & {*second.requests[0].json, *second.requests[0].headers}
    assert (own, defaults, options) == before


def test_extras_for_an_unknown_name_get_a_note():
    assert settings_sent("groq:m", extra_body={"grok": {"a": 1}}) == ({}, ["unknown_provider"])


def test_a_format_keeps_its_nested_settings_beside_extra_body():
    adapter = provider("ollama:m", num_ctx=4096, extra_body={"options": {"top_k": 5}})
    assert settings_sent(adapter, seed=1)[0]["options"] == {"seed": 1, "num_ctx": 4096, "top_k": 5}


async def test_a_call_may_bring_another_chain(serve):
    usual, other = serve(CHAT.answer("Usual.")), serve(CHAT.answer("Other."))
    async with LlmClient(CHAT.provider(usual)) as client:
        assert (await client.generate("Hi", providers=[CHAT.provider(other)])).content == "Other."
        assert (await client.generate("Hi")).content == "Usual."


@pytest.mark.parametrize(
    ("stops", "pieces", "text"),
    [
        (["END"], ["One E", "N", "D two"], "One "),
        (["END"], ["One E", "N"], "One EN"),
        (["abc", "b"], ["xa", "b", "c"], "xa"),
    ],
)
async def test_a_format_with_no_stop_field_is_cut_here(serve, stream, stops, pieces, text):
    async with LlmClient(RESPONSES.provider(serve(RESPONSES.answer(*pieces)))) as client:
        response = await ask(client, stream=stream, stop=stops)
    assert (response.content, response.finish_reason) == (text, "stop")


async def test_a_preview_is_what_is_sent(serve, wire, stream):
    server = serve(wire.answer("Yes."))
    prompt = [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Rhyme."}]
    async with LlmClient(wire.provider(server, headers={"X-Team": "blue"})) as client:
        (row,) = client.preview(prompt, stream=stream, max_tokens=9)
        assert server.connections == 0
        response = await ask(client, prompt, stream, max_tokens=9)
    (request,) = server.requests
    assert (row.provider, row.notes) == (response.provider, response.notes)
    assert (row.url, row.body) == (server.url + request.path, request.json)
    assert row.headers == {
        name: "***" if "test-key" in request.headers[name] else request.headers[name] for name in row.headers
    }
    assert {"***", "blue"} <= set(row.headers.values())


async def test_check_gives_a_row_for_each_provider(serve, wire, monkeypatch):
    good, refusing, down, unasked = (
        serve(r) for r in (wire.answer("OK"), *map(wire.failure, (401, 503, 500)))
    )
    monkeypatch.setenv("GROQ_BASE_URL", unasked.url)
    chain = [wire.provider(good, name="a"), wire.provider(refusing, name="b"), wire.provider(down, name="c")]
    async with LlmClient([*chain, "groq:m"], defaults={"system": "A long text."}) as client:
        rows = await client.check()
    assert [(row.provider, row.ok) for row in rows] == [
        ("a", True),
        ("b", False),
        ("c", False),
        ("groq", False),
    ]
    assert (rows[0].error, type(rows[1].error), type(rows[3].error)) == (
        None,
        AuthenticationError,
        ConfigurationError,
    )
    assert rows[0].latency_ms > 0
    assert [len(server.requests) for server in (good, refusing, down, unasked)] == [1, 1, 1, 0]
    assert b"A long text." not in good.requests[0].body
