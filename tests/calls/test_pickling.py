import copy
import pickle

import pytest

from llmclient import (
    Budget,
    ConfigurationError,
    LlmClient,
    OpenAIChat,
    Pool,
    RedisState,
    ResponseCache,
    SqliteState,
    SyncLlmClient,
    Tenant,
    provider,
)
from tests.support.hooks import CHAT

SECRET, OTHER = "first-0123456789", "second-0123456789"


def test_a_used_client_comes_back_with_its_settings_and_shared_state(serve, tmp_path):
    server, tenant = serve(CHAT.answer("Hello")), Tenant("a", budget=Budget(tokens=5000))
    stores = {
        "state": SqliteState(tmp_path / "state.db"),
        "response_cache": ResponseCache(tmp_path / "cache.db"),
    }
    with SyncLlmClient(
        Pool([CHAT.provider(server)]), defaults={"seed": 7, "tenant": tenant}, **stores
    ) as client:
        spent = client.generate("Hi").usage.total_tokens
        with pickle.loads(pickle.dumps(client)) as again:
            assert again.generate("Hi").cached and again.generate("Ho").content == "Hello"
            assert again.spend(tenant).tokens == 2 * spent
    assert server.requests[1].json["seed"] == 7


def from_file(url, folder):
    (path := folder / "llm.toml").write_text(
        f"[[providers]]\nmodel = 'openai-chat:m'\nbase_url = '{url}'\n"
        "api_key_env = 'GROQ_API_KEY'\nheaders_env = { x-pass = 'GROQ_API_KEY' }"
    )
    return LlmClient.from_config(path)


WAYS = {
    "the vendor's variable": lambda url, _: LlmClient("groq:m"),
    "a file": from_file,
    "read by the caller": lambda url, _: LlmClient(OpenAIChat("m", base_url=url, api_key=SECRET)),
    "a header": lambda url, _: LlmClient(
        OpenAIChat("m", base_url=url, headers={"authorization": f"Bearer {SECRET}"})
    ),
    "a default header": lambda url, _: LlmClient(
        OpenAIChat("m", base_url=url, name="p"),
        defaults={"headers": {"p": {"authorization": f"Bearer {SECRET}"}}},
    ),
    "a tenant": lambda url, _: LlmClient("groq:m", defaults={"tenant": Tenant("a", {"groq": SECRET})}),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_key_from_the_environment_is_read_again_and_never_pickled(serve, monkeypatch, tmp_path, way):
    server = serve(CHAT.answer("Hello"))
    monkeypatch.setenv("GROQ_BASE_URL", server.url)
    monkeypatch.setenv("GROQ_API_KEY", SECRET)
    client = WAYS[way](server.url, tmp_path)
    await client.generate("Hi")
    data = pickle.dumps(client)
    assert SECRET.encode() not in data
    monkeypatch.setenv("GROQ_API_KEY", OTHER)
    await pickle.loads(data).generate("Hi")
    assert server.requests[1].headers["authorization"] == f"Bearer {OTHER}"
    monkeypatch.delenv("GROQ_API_KEY")
    with pytest.raises(ConfigurationError, match="GROQ_API_KEY"):
        await pickle.loads(data).generate("Hi")


def test_the_password_of_a_store_is_left_out_and_a_copy_keeps_its_keys(monkeypatch):
    monkeypatch.setenv("REDIS_URL", url := f"redis://:{SECRET}@127.0.0.1:1/2")
    for store in (RedisState(url), ResponseCache(url)):
        assert SECRET.encode() not in (data := pickle.dumps(store))
        assert repr(pickle.loads(data)) == repr(store)
    monkeypatch.setenv("SOME_KEY", SECRET)
    for duplicate in (copy.copy, copy.deepcopy):
        assert duplicate(Tenant("a", {"p": SECRET})).credentials == {"p": SECRET}
        assert duplicate(provider("groq:m", api_key=SECRET)).api_key == SECRET


def test_what_cannot_travel_is_named():
    import httpx
    from botocore.credentials import Credentials

    with pytest.raises(TypeError, match="http_client"):
        pickle.dumps(LlmClient("groq:m", http_client=httpx.AsyncClient(verify=False)))
    with pytest.raises(TypeError, match="credentials"):
        pickle.dumps(LlmClient(provider("bedrock:m", region="eu-west-1", credentials=Credentials("a", "b"))))
    cloud = provider("bedrock:m", region="eu-west-1")
    assert pickle.loads(pickle.dumps(cloud)).base_url == cloud.base_url
