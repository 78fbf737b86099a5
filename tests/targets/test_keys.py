"""Where a key comes from, where it may go, and that nobody ever reads it."""

import logging
import pickle
import traceback

import pytest

from llmclient import AuthenticationError, ConfigurationError, LlmClient, LlmError, OpenAIChat, provider
from tests.support.calls import ask
from tests.support.formats import ANTHROPIC, CHAT, GEMINI, OLLAMA, RESPONSES
from tests.support.server import Reply
from tests.support.threaded import make_client

KEY = "demo-key-9035"
VARIABLES = {
    ANTHROPIC: ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "x-api-key"),
    CHAT: ("OPENAI_API_KEY", "OPENAI_BASE_URL", "authorization"),
    RESPONSES: ("OPENAI_API_KEY", "OPENAI_BASE_URL", "authorization"),
    GEMINI: ("GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "x-goog-api-key"),
    OLLAMA: ("OLLAMA_API_KEY", "OLLAMA_HOST", "authorization"),
}


def keys_seen(wire, server):
    return [r.headers.get(VARIABLES[wire][2], "").removeprefix("Bearer ") for r in server.requests]


def all_that_shows(error):
    """The text of an error and of every error that it leads to, all of which must be ours."""
    found, waiting = [], [error]
    while waiting:
        if (item := waiting.pop()) is not None and item not in found:
            assert isinstance(item, LlmError)
            found.append(item)
            waiting += [item.__cause__, item.__context__, *(attempt.error for attempt in item.attempts)]
    texts = [f"{e} {e!r} {vars(e)} {traceback.format_exception(e)} {pickle.dumps(e)}" for e in found]
    return " ".join(texts)


@pytest.mark.parametrize("written", [KEY, f" {KEY}\r\n", f"\ufeff{KEY}\n"], ids=["clean", "spaces", "bom"])
@pytest.mark.parametrize("source", ["argument", "variable", "function"])
async def test_a_key_is_trimmed_and_goes_in_a_header(serve, wire, written, source, monkeypatch):
    server = serve(wire.answer("Yes."))
    monkeypatch.setenv(VARIABLES[wire][0], written if source == "variable" else "another-key")
    monkeypatch.setenv(VARIABLES[wire][1], server.url)
    key = {"argument": written, "variable": None, "function": lambda: written}[source]
    async with LlmClient(wire.provider(server, api_key=key) if key else wire.adapter("m")) as client:
        await client.generate("Hi")
    assert keys_seen(wire, server) == [KEY]
    assert KEY not in server.requests[0].path


async def test_the_environments_key_never_goes_to_another_url(serve, wire, monkeypatch):
    own, other = serve(wire.answer("Yes.")), serve(wire.answer("Yes."))
    monkeypatch.setenv(VARIABLES[wire][0], KEY)
    monkeypatch.setenv(VARIABLES[wire][1], own.url + wire.suffix)
    async with LlmClient(wire.provider(own, api_key=None)) as client:
        await client.generate("Hi")
        await client.generate("Hi", providers=wire.provider(other, api_key=None))
        await client.generate("Hi", providers=wire.provider(other, api_key="call-key"))
        await client.generate("Hi")
    assert (keys_seen(wire, own), keys_seen(wire, other)) == ([KEY, KEY], ["", "call-key"])


@pytest.mark.parametrize(
    ("url", "keyed"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://gateway.example/api.openai.com/v1", False),
    ],
)
def test_only_the_vendors_own_hosts_get_its_variable(url, keyed, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (row,) = LlmClient(provider("openai:m", base_url=url)).preview("Hi")
    assert ("authorization" in row.headers) is keyed


@pytest.mark.parametrize("place", [0, 1])
async def test_a_missing_key_fails_the_call_and_moves_no_traffic(serve, stream, place, monkeypatch):
    server = serve(CHAT.answer("Yes."))
    monkeypatch.setenv("GROQ_BASE_URL", server.url)
    monkeypatch.setenv("GROQ_API_KEY", " ")
    chain = [CHAT.provider(server)]
    chain.insert(place, "groq:m")
    async with LlmClient(chain) as client:
        with pytest.raises(ConfigurationError, match="GROQ_API_KEY"):
            await ask(client, stream=stream)
        assert server.requests == []
        monkeypatch.setenv("GROQ_API_KEY", KEY)  # It is read at each call.
        assert (await ask(client, stream=stream)).content == "Yes."


async def test_a_key_function_is_asked_at_each_request(serve):
    server, keys = serve(CHAT.answer("Yes.")), iter(["key-one", "key-two"])

    async def fetch():
        return next(keys)

    async with LlmClient(CHAT.provider(server, api_key=fetch)) as client:
        client.preview("Hi")
        await client.generate("Hi")
        await client.generate("Hi")
    assert keys_seen(CHAT, server) == ["key-one", "key-two"]


async def test_a_key_that_cannot_be_used_is_not_quoted(serve):
    def fetch():
        raise ValueError(KEY)

    server = serve(CHAT.answer("Yes."))
    for key, kind in [(fetch, AuthenticationError), (f"{KEY}\nx-b: c", ConfigurationError)]:
        async with LlmClient(CHAT.provider(server, api_key=key)) as client:
            with pytest.raises(kind) as caught:
                await client.generate("Hi")
        assert KEY not in all_that_shows(caught.value)
    assert server.requests == []


ECHOES = {
    "error": lambda wire: wire.failure(404, f"No model for {KEY}.", {"x-request-id": KEY, "x-echo": KEY}),
    "page": lambda wire: Reply(f"<html>{'x' * 985}{KEY}{'x' * 3000}</html>".encode(), 502),
    "broken json": lambda wire: Reply(f'{{"key": {KEY}'.encode()),
    "in a stream": lambda wire: wire.stream([*wire.opening(), wire.delta("A"), wire.error_frame(KEY)]),
    "broken http": lambda wire: Reply(headers={f"bad header {KEY}": ""}),
    "redirect": lambda wire: Reply(status=307, headers={"location": f"/?key={KEY}"}),
    "reset": lambda wire: wire.stream(
        [*wire.opening(), wire.delta("A")], end="reset", headers={"x-echo": KEY}
    ),
    "no reply": lambda wire: Reply(status=None, end="close"),
    "silence": lambda wire: Reply(status=None, end="hang"),
}


@pytest.mark.parametrize("echo", ECHOES)
@pytest.mark.parametrize("wire", [GEMINI, CHAT], ids=repr)
async def test_no_key_or_engine_exception_gets_out(serve, wire, engine, stream, echo, caplog):
    caplog.set_level(logging.DEBUG)
    chain = [wire.provider(serve(ECHOES[echo](wire)), api_key=KEY) for _ in range(2)]
    async with make_client(
        chain, engine=engine, retries=0, timeout=0.05 if echo == "silence" else 30
    ) as client:
        with pytest.raises(LlmError) as caught:
            await ask(client, stream=stream)
        assert KEY not in f"{chain} {client!r} {client.preview('Hi')} {client.health()}"
    assert KEY not in all_that_shows(caught.value)
    assert KEY not in caplog.text


async def test_secrets_in_headers_and_queries_are_masked_too(serve):
    secrets = ["hush-one", "hush-one-and-more", "hush/three+", "hush-four"]
    server = serve(CHAT.failure(401, " ".join(secrets)))
    headers = {"api-key": secrets[0], "x-auth": f"Bearer {secrets[1]}"}
    adapter = OpenAIChat("m", base_url=f"{server.url}?sig=hush%2Fthree%2B", headers=headers, name="a")
    options = {"headers": {"a": {"x-token": secrets[3]}}}
    async with LlmClient(adapter) as client:
        with pytest.raises(AuthenticationError) as caught:
            await client.generate("Hi", **options)
        assert "hush" not in f"{adapter!r} {client.preview('Hi', **options)}"
    assert caught.value.message == "*** *** *** ***"


async def test_a_response_masks_an_echoed_key(serve):
    server = serve(CHAT.answer("Yes.", headers={"x-request-id": KEY}))
    async with LlmClient(CHAT.provider(server, api_key=KEY)) as client:
        response = await client.generate("Hi")
    assert KEY not in f"{response!r} {dict(response.headers)} {pickle.dumps(response)}"
