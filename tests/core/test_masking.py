"""Secrets are sent as they were given, and are shown nowhere."""

import json
import logging

import pytest

from llmclient import LlmClient, MemoryState, ProviderError
from llmclient.config import read_file
from tests.support.formats import CHAT
from tests.support.server import json_reply
from tests.support.threaded import make_client

SECRET_BODIES = [
    {"servers": [{"deep": {"authorization_token": "hush-0001"}}]},
    {"clientSecret": 'hush "0002" \\ é'},
    {"source": {"authentication": {"type": "api_key", "key": "hush-0003"}}},
    {"tool": {"headers": {"X-Auth-User": "hush-0004"}}},
    {"pairs": [{"name": "x-api-key", "value": "hush-0005"}]},
    {"api_keys": ["hush-0006"]},
    {"upstream": "Bearer hush-0007"},
    {"upstream": "Basic hushOjAwMDg="},
    {"database": "postgres://me:hush%400009@db.example.com/shop"},
    {"link": "https://files.example.com/a?page=2&sig=hush-0010"},
    {"note": "use sk-hush0011hush0011hush0011 here"},
]


def repeat(request):
    """An error that quotes the whole request."""
    return json_reply({"detail": {"body": request.json, "headers": request.headers}}, 400)


async def shown_by(client, caplog, **options):
    """All that a preview, an error and the log show of one call."""
    caplog.set_level(logging.DEBUG)
    async with client:
        with pytest.raises(ProviderError) as caught:
            await client.generate("Hi", **options)
        previews = client.preview("Hi", **options)
    assert "***" in str(caught.value) and "***" in str(previews)
    return f"{previews} {caught.value} {caught.value.attempts} {caplog.text}"


@pytest.mark.parametrize("body", SECRET_BODIES, ids=json.dumps)
@pytest.mark.parametrize("place", ["adapter", "adapter's defaults", "client's defaults", "call"])
async def test_a_secret_in_extra_body(serve, caplog, body, place):
    server, keyed = serve(repeat), {"extra_body": {"office": body}}
    own = {"adapter": {"extra_body": body}, "adapter's defaults": {"defaults": keyed}}.get(place, {})
    defaults = keyed if place == "client's defaults" else None
    client = LlmClient(CHAT.provider(server, name="office", **own), defaults=defaults)
    assert "hush" not in await shown_by(client, caplog, **(keyed if place == "call" else {}))
    assert body.items() <= server.requests[0].json.items()


def test_ordinary_fields_and_the_prompt_are_shown(serve):
    body = {
        "max_tokens": 5,
        "max_token": 6,
        "stop_token": "</s>",
        "prompt_cache_key": "shop-7",
        "author": "Basic understanding",
        "keywords": ["bearer of news"],
        "link": "https://example.com/a@b?keyword=tides&design=2",
        "guided_json": {"properties": {"password": {"type": "string", "description": "Invent one."}}},
    }
    adapter = CHAT.provider(serve(), extra_body={**body, "password": "user", "db_password": 123456})
    [sent] = LlmClient(adapter).preview("Bearer abc")
    assert {**body, "password": "***", "db_password": "***"}.items() <= sent.body.items()
    assert sent.body["messages"] == [{"role": "user", "content": "Bearer abc"}]


async def test_a_header_from_a_variable(serve, caplog, engine, tmp_path, monkeypatch):
    server = serve(repeat)
    monkeypatch.setenv("DOOR", " hush and hush again ")
    table = (
        f'model = "vllm:m"\nbase_url = "{server.url}"\nheaders_env.x-door = "DOOR"\nheaders.x-team = "search"'
    )
    (tmp_path / "llm.toml").write_text(f"[[providers]]\n{table}")
    client = make_client(**read_file(tmp_path / "llm.toml"), engine=engine)
    shown = await shown_by(client, caplog, providers="vllm:other")
    assert "hush" not in shown and "search" in shown
    assert server.requests[0].headers["x-door"] == "hush and hush again"


@pytest.mark.parametrize("on_call", [False, True])
@pytest.mark.parametrize("headers", [{"x-upstream": "Bearer hush-1"}, {"cookie": "a=hush-2; b=hush-3"}])
async def test_a_secret_in_a_header(serve, caplog, headers, on_call):
    client = LlmClient(CHAT.provider(serve(repeat), name="office", headers={} if on_call else headers))
    assert "hush" not in await shown_by(client, caplog, headers={"office": headers} if on_call else None)


async def test_the_key_is_masked_wherever_it_was_copied(serve, caplog):
    key = 'hush/"key"+0000001'
    adapter = CHAT.provider(serve(repeat), api_key=key, headers={"x-door": key}, extra_body={"door": key})
    assert "hush" not in await shown_by(LlmClient(adapter), caplog)


async def test_what_is_only_masked_does_not_split_shared_health(serve):
    server, state = serve(CHAT.failure(402)), MemoryState()
    plain = LlmClient(CHAT.provider(server), state=state)
    secretive = CHAT.provider(server, extra_body={"password": "hush-1"}, headers={"x-up": "Bearer hush-2"})
    before = plain.health()
    async with LlmClient(secretive, state=state) as client:
        with pytest.raises(ProviderError):
            await client.generate("Hi")
    assert before[0].failures == 0 and plain.health()[0].failures == 1
