"""Vendor rows, names, spellings of `base_url`, and the variables that set a URL."""

import pytest

from llmclient import (
    Anthropic,
    ConfigurationError,
    Gemini,
    LlmClient,
    Ollama,
    OpenAIChat,
    OpenAIResponses,
    provider,
)
from tests.support.calls import ask
from tests.support.formats import CHAT
from tests.support.threaded import make_client

ROWS = {
    "vllm": "http://127.0.0.1:8000/v1",
    "llamacpp": "http://127.0.0.1:8080/v1",
    "lmstudio": "http://127.0.0.1:1234/v1",
    "openrouter": "https://openrouter.ai/api/v1",
    "groq": "https://api.groq.com/openai/v1",
    "deepseek": "https://api.deepseek.com",
    "mistral": "https://api.mistral.ai/v1",
    "xai": "https://api.x.ai/v1",
    "together": "https://api.together.xyz/v1",
    "fireworks": "https://api.fireworks.ai/inference/v1",
    "cerebras": "https://api.cerebras.ai/v1",
}
URLS = {
    "anthropic": "https://api.anthropic.com/v1/messages",
    "openai": "https://api.openai.com/v1/responses",
    "gemini": "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent",
    "ollama": "http://127.0.0.1:11434/api/chat",
    "perplexity": "https://api.perplexity.ai/v1/responses",
    **{vendor: f"{url}/chat/completions" for vendor, url in ROWS.items()},
}


def url_of(item):
    return LlmClient(item).preview("Hi")[0].url


def names(*chain):
    return [row.provider for row in LlmClient(chain).preview("Hi")]


@pytest.mark.parametrize(("vendor", "url"), URLS.items())
def test_each_vendor_has_its_name_and_url(vendor, url):
    assert (names(f"{vendor}:m"), url_of(f"{vendor}:m")) == ([vendor], url)


@pytest.mark.parametrize("vendor", ROWS)
async def test_a_row_answers_with_its_own_variables(vendor, serve, stream, monkeypatch):
    server = serve(CHAT.answer("Yes."))
    monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", f" {server.url}/v1\n")
    monkeypatch.setenv(f"{vendor.upper()}_API_KEY", "row-key-1")
    adapter = provider(f"{vendor}:org/new-model:8b")
    assert adapter.base_url == f"{server.url}/v1"
    async with LlmClient(adapter) as client:
        response = await ask(client, stream=stream, max_tokens=9)
    (request,) = server.requests
    assert (response.content, response.provider) == ("Yes.", vendor)
    assert (request.json["model"], request.json["max_tokens"]) == ("org/new-model:8b", 9)
    assert request.headers["authorization"] == "Bearer row-key-1"


def test_openai_speaks_chat_on_any_other_host(monkeypatch):
    assert type(provider("openai:m")) is OpenAIResponses
    assert type(provider("openai:m", base_url="https://API.openai.com:443/v1/")) is OpenAIResponses
    assert type(provider("openai:m", base_url="https://api.openai.com.example/v1")) is OpenAIChat
    client = LlmClient("openai:m")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://gateway.invalid/v1")
    assert client.preview("Hi")[0].url == "http://gateway.invalid/v1/chat/completions"


def test_an_adapter_on_another_host_is_named_for_it():
    assert names(Anthropic("m"), OpenAIChat("m", base_url="http://box.invalid:81/v1")) == [
        "anthropic",
        "box.invalid:81",
    ]
    assert names(provider("groq:m", base_url="http://box.invalid"), Gemini("m", name="mine")) == [
        "groq",
        "mine",
    ]


def test_two_endpoints_never_share_a_name():
    elsewhere = [provider("groq:m", base_url=f"{url}") for url in ("http://a.invalid", "https://a.invalid")]
    paths = [OpenAIChat("m", base_url=f"http://a.invalid/{path}") for path in ("x", "y")]
    found = names(*elsewhere, "groq:m", *paths)
    assert (len(set(found)), found[2]) == (5, "groq")
    assert names("groq:one", "groq:two") == ["groq", "groq"]
    with pytest.raises(ConfigurationError, match="both named 'a'"):
        names(Anthropic("m", name="a"), Gemini("m", name="a"))


@pytest.mark.parametrize(
    ("adapter", "endings", "path"),
    [
        (Anthropic, ["", "/", "/v1", "/v1/", "//v1"], "/v1/messages"),
        (OpenAIChat, ["/v1", "/v1/", "/v1/chat/completions"], "/v1/chat/completions"),
        (OpenAIResponses, ["/v1", "/v1//", "/v1/responses"], "/v1/responses"),
        (Gemini, ["", "/", "/v1", "/v1beta/"], "/v1beta/models/m:generateContent"),
        (Ollama, ["", "/", "/api", "/v1"], "/api/chat"),
    ],
)
def test_spellings_of_a_base_url_make_no_difference(adapter, endings, path):
    for root in ("http://box.invalid", "https://[::1]:81/team"):
        assert {url_of(adapter("m", base_url=f" {root}{end}\r\n")) for end in endings} == {root + path}


async def test_a_base_urls_query_and_a_models_name_stay_in_their_places(serve, engine):
    server = serve(CHAT.failure(400))
    async with make_client(Gemini("a/../b?c#d", base_url=f"{server.url}/é?team=1"), engine=engine) as client:
        await client.check()
    assert server.requests[0].path == "/%C3%A9/v1beta/models/a%2F..%2Fb%3Fc%23d:generateContent?team=1"


@pytest.mark.parametrize(
    ("value", "url"),
    [
        ("box", "http://box:11434"),
        ("box:81", "http://box:81"),
        (":81", "http://127.0.0.1:81"),
        ("[::1]", "http://[::1]:11434"),
        ("box/llm/", "http://box:11434/llm"),
        ("https://box", "https://box"),
        (" ", "http://127.0.0.1:11434"),
    ],
)
def test_ollama_host_may_lack_its_scheme_or_port(value, url, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", value)
    assert url_of("ollama:qwen3:4b") == f"{url}/api/chat"


@pytest.mark.parametrize(("vendor", "variable"), [("anthropic", "ANTHROPIC"), ("gemini", "GOOGLE_GEMINI")])
def test_a_url_variable_yields_to_base_url(vendor, variable, monkeypatch):
    monkeypatch.setenv(f"{variable}_BASE_URL", "http://one.invalid")
    assert url_of(f"{vendor}:m").startswith("http://one.invalid/v1")
    assert url_of(provider(f"{vendor}:m", base_url="http://two.invalid")).startswith("http://two.invalid/v1")
    monkeypatch.setenv(f"{variable}_BASE_URL", "ftp://one.invalid")
    with pytest.raises(ConfigurationError, match=f"{variable}_BASE_URL"):
        provider(f"{vendor}:m")
