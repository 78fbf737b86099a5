"""A string that replaces a chain keeps the setup of that chain's provider of its vendor."""

import json

import pytest

from llmclient import (
    Anthropic,
    ConfigurationError,
    Limits,
    LlmClient,
    OpenAIChat,
    Pool,
    RateLimitError,
    Tenant,
    provider,
)
from tests.support.answering import answer
from tests.support.threaded import make_client


@pytest.fixture
def gateway(serve):
    return serve(answer)


@pytest.fixture(autouse=True)
def public(serve, monkeypatch, clean_environment):
    """Where a string goes when it takes nothing from the chain."""
    server = serve(answer)
    for vendor in ("OPENAI", "ANTHROPIC", "GROQ"):
        monkeypatch.setenv(f"{vendor}_BASE_URL", server.url)
        monkeypatch.setenv(f"{vendor}_API_KEY", "public-key")
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
    return server


@pytest.mark.parametrize("shape", [str, lambda spec: [spec], lambda spec: (Pool([spec]),)])
async def test_the_whole_setup_is_kept(gateway, public, engine, shape):
    own = provider(
        "openai:big",
        base_url=f"{gateway.url}/v1?team=7",
        api_key=lambda: "office-key",
        name="office",
        headers={"x-team": "search"},
        extra_body={"store": False},
        defaults={"temperature": 0.25},
        limits=Limits(requests_per_minute=1, when_full="next"),
    )
    defaults = {"headers": {"office": {"x-site": "north"}}}
    async with make_client(own, engine=engine, defaults=defaults, retries=0) as client:
        assert (await client.generate("Hi", providers=shape("openai:small"))).provider == "office"
        with pytest.raises(RateLimitError):
            await client.generate("Hi", providers=shape("openai:small"))
    [request] = gateway.requests
    assert (request.path, public.requests) == ("/v1/chat/completions?team=7", [])
    assert {"model": "small", "store": False, "temperature": 0.25}.items() <= request.json.items()
    wanted = {"authorization": "Bearer office-key", "x-team": "search", "x-site": "north"}
    assert wanted.items() <= request.headers.items()


@pytest.mark.parametrize(
    ("make", "model", "spec", "path"),
    [
        (OpenAIChat, "big", "openai:small", "/chat/completions"),
        (OpenAIChat, "big", "openai-responses:small", "/responses"),
        (OpenAIChat, "small", " OpenAI-Responses: small", "/responses"),
        (provider, "openai-responses:big", "openai:small", "/responses"),
        (provider, "openai-responses:big", "openai-chat:small", "/chat/completions"),
        (provider, "gemini:big", "google:small", "/v1beta/models/small:generateContent"),
        (Anthropic, "big", "anthropic:small", "/v1/messages"),
    ],
)
async def test_aliases_and_adapters_are_their_vendors(gateway, make, model, spec, path):
    own = make(model, base_url=gateway.url, api_key="office-key")
    async with LlmClient(own) as client:
        assert (await client.generate("Hi", providers=spec)).provider == own.name
    [request] = gateway.requests
    assert (request.path, request.json.get("model", "small")) == (path, "small")
    assert "office-key" in str(request.headers)


async def test_the_very_model_is_chosen_and_keeps_its_name(gateway, public):
    chain = ["openai:big", provider("openai:small", base_url=gateway.url, api_key="office-key")]
    async with LlmClient(chain, defaults={"headers": {"openai": {"x-only": "public"}}}) as client:
        response = await client.generate("Hi", providers="openai:small")
    assert (response.provider, public.requests) == (f"openai@127.0.0.1:{gateway.port}", [])
    assert "x-only" not in gateway.requests[0].headers


@pytest.mark.parametrize("differs", ["base_url", "api_key", "headers"])
@pytest.mark.parametrize(("second", "asked"), [("b", "c"), ("a", "a")])
async def test_a_choice_between_endpoints_is_refused(gateway, public, differs, second, asked):
    same = {"base_url": gateway.url, "api_key": "hush-0001"}
    other = {"base_url": public.url, "api_key": "hush-0002", "headers": {"x-team": "hush"}}[differs]
    client = LlmClient(
        [provider("openai:a", **same), provider(f"openai:{second}", **{**same, differs: other})]
    )
    with pytest.raises(ConfigurationError, match=r"differ in URL, key or headers\. To choose") as caught:
        await client.generate("Hi", providers=f"openai:{asked}")
    assert "hush" not in str(caught.value) and gateway.requests == public.requests == []


async def test_models_at_one_endpoint_are_no_choice(gateway):
    chain = [provider(f"openai:{model}", base_url=gateway.url, api_key="office-key") for model in "ab"]
    async with LlmClient(chain) as client:
        await client.generate("Hi", providers="openai:c")
        with client.override("openai:d"):
            await client.generate("Hi")
        await client.generate("Hi")
    assert [request.json["model"] for request in gateway.requests] == ["c", "d", "a"]


async def test_other_vendors_adapters_and_tenants_take_nothing(gateway, public):
    own = provider("openai:big", base_url=gateway.url, api_key="office-key", headers={"x-team": "search"})
    tenant = Tenant("acme", {"openai": "acme-key"}, providers="openai:big")
    async with LlmClient(own, allow_private_hosts=["127.0.0.1"]) as client:
        await client.generate("Hi", providers="groq:small")
        await client.generate("Hi", providers=provider("openai:small"))
        await client.generate("Hi", tenant=tenant)
    sent = [(request.headers["authorization"], request.headers.get("x-team")) for request in public.requests]
    assert sent == [("Bearer public-key", None)] * 2 + [("Bearer acme-key", None)]
    assert gateway.requests == []


async def test_a_tenant_still_pays_with_its_own_key(gateway):
    async with LlmClient(provider("openai:big", base_url=gateway.url, api_key="office-key")) as client:
        await client.generate("Hi", providers="openai:small", tenant=Tenant("acme", {"openai": "acme-key"}))
    assert gateway.requests[0].headers["authorization"] == "Bearer acme-key"


@pytest.mark.parametrize("source", ["file", "environment"])
async def test_a_keyword_keeps_the_configured_setup(gateway, public, source, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFICE_KEY", "office-key")
    own = {"model": "openai:big", "base_url": gateway.url, "api_key_env": "OFFICE_KEY"}
    unused = {"model": "groq:m", "api_key_env": "NOT_SET"}
    if source == "file":
        tables = [", ".join(f'{key} = "{value}"' for key, value in one.items()) for one in (unused, own)]
        (tmp_path / "llm.toml").write_text(f"providers = [{{pool = [{{{tables[0]}}}, {{{tables[1]}}}]}}]")
        client = LlmClient.from_config(tmp_path / "llm.toml", providers=["openai:small"])
    else:
        monkeypatch.setenv("LLMCLIENT_PROVIDERS", json.dumps([unused, own]))
        client = LlmClient.from_env(providers="openai:small")
    async with client:
        await client.generate("Hi")
    [request] = gateway.requests
    assert (request.json["model"], request.headers["authorization"]) == ("small", "Bearer office-key")
    assert public.requests == []
