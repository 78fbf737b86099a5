"""Keys, budgets, and what a request may not be."""

import asyncio
import json
import logging

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from llmclient import (
    Budget,
    ConfigurationError,
    Limits,
    MemoryState,
    Price,
    ResponseCache,
    Tenant,
    gateway_app,
)
from llmclient.gateway import app, screening, server
from llmclient.gateway.keys import KeyFile
from tests.gateway.test_failures import send
from tests.support.callers import KEY, SDK_ERRORS, ChatCaller, MessagesCaller, ResponsesCaller, post
from tests.support.calls import until
from tests.support.formats import CHAT, STALLED


async def fetch(url, key=None, body=None):
    async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return await http.request("POST" if body else "GET", url, json=body, headers=headers)


async def refusal(caller, **fields):
    with pytest.raises(SDK_ERRORS) as caught:
        await caller.ask(**fields)
    return caught.value.response


async def test_keys_apply_with_no_restart(caller, serve, make, host, tmp_path):
    client = make(CHAT.provider(serve(CHAT.answer("Fine."))))
    url = await host(client, routes={"fast": client}, keys=tmp_path / "keys.db")
    assert (await refusal(caller(url, "wrong"))).status_code == 401
    keys = KeyFile(tmp_path / "keys.db")
    key, record = keys.add("acme", routes=["fast"])
    tenant = caller(url, key)
    assert (await tenant.ask(model="fast")).text == "Fine."
    assert [model.id async for model in tenant.sdk.models.list()] == ["fast"]
    hidden, unknown = await refusal(tenant), await refusal(tenant, model="gpt-5")
    assert (hidden.status_code, hidden.text.replace("default", "gpt-5")) == (404, unknown.text)
    assert not any(key[-20:].encode() in path.read_bytes() for path in tmp_path.iterdir())
    keys.revoke(record.id)
    assert (await refusal(tenant, model="fast")).status_code == 401


async def test_a_key_has_its_budget_and_its_limits(serve, make, host, tmp_path):
    provider = serve(CHAT.answer("Fine."))
    url = await host(make(CHAT.provider(provider), state=MemoryState()), keys=tmp_path / "keys.db")
    keys = KeyFile(tmp_path / "keys.db")
    poor = ChatCaller(url, keys.add("poor", budget=Budget(tokens=500))[0])
    await poor.ask()
    assert provider.requests[0].json["max_tokens"] < 500
    for costly in ({"max_tokens": 501}, {"extra_body": {"novel": "x" * 500}}):
        spent = await refusal(poor, **costly)
        assert (spent.status_code, spent.json()["error"]["code"]) == (429, "insufficient_quota")
        assert spent.headers["x-should-retry"] == "false"
    for unmetered in ({"n": 2}, {"n_predict": 9999}):
        assert (await refusal(poor, extra_body=unmetered)).status_code == 400
    slow = ChatCaller(url, keys.add("slow", limits=Limits(requests_per_minute=1, when_full="next"))[0])
    await slow.ask()
    limited = await refusal(slow)
    assert (limited.status_code, limited.headers["retry-after"]) == (429, "60")
    assert len(provider.requests) == 2


async def test_there_is_always_a_key(serve, make, host, capsys, monkeypatch):
    client = make(CHAT.provider(serve(CHAT.answer("Fine."))))
    url = await host(gateway_app(client))
    key = capsys.readouterr().err.split()[-1]
    for path in ("/v1/models", "/metrics", "/other"):
        assert (await fetch(url + path)).status_code == 401
    assert (await fetch(f"{url}/healthz")).json() == {"status": "ok"}
    assert (await ChatCaller(url, key).ask()).text == "Fine."
    monkeypatch.setenv("LLMCLIENT_SERVE_KEY", "1234")
    with pytest.raises(ConfigurationError, match="LLMCLIENT_SERVE_KEY must be 16 or more"):
        gateway_app(client)


async def test_it_mounts_in_an_application_with_its_own_keys(serve, make, host):
    attempts = []

    async def authenticate(key):
        return Tenant("acme") if key == "acmes" else None

    client = make(CHAT.provider(serve(CHAT.answer("Fine."))), on_attempt=attempts.append)
    url = await host(
        Starlette(routes=[Mount("/llm", gateway_app(client, key=KEY, authenticate=authenticate))])
    )
    assert (await MessagesCaller(f"{url}/llm", "acmes").ask()).text == "Fine."
    assert (attempts[0].tenant, attempts[0].metadata["route"]) == ("acme", "default")
    assert (await fetch(f"{url}/llm/metrics", "acmes")).status_code == 401
    assert (await refusal(MessagesCaller(f"{url}/llm", "other"))).status_code == 401


async def test_each_call_has_a_log_line_and_metrics_but_no_prompt(serve, make, host, caplog):
    caplog.set_level(logging.DEBUG, "llmclient")
    down, up = serve(CHAT.failure(500, "my secret")), serve(CHAT.answer("Your secret."), STALLED)
    chain = [CHAT.provider(down, name="first"), CHAT.provider(up, name="second")]
    url = await host(make(chain, prices={"test-model": Price(1000, 1000)}))
    await ChatCaller(url).ask("my secret")
    await refusal(ChatCaller(url), model="secret")
    await (await ChatCaller(url).sdk.chat.completions.create(**ChatCaller.body(stream=True))).close()
    await until(lambda: "499" in caplog.messages[-1])
    done, unknown, left = [json.loads(r.getMessage()) for r in caplog.records if r.name.endswith(".calls")]
    assert (done["status"], done["provider"], done["input_tokens"], done["cost"]) == (
        200,
        "second",
        11,
        0.018,
    )
    assert done["failed"] == [{"provider": "first", "error": "UnavailableError", "status": 500}]
    assert (unknown["status"], left["status"], done["estimated"]) == (404, 499, False)
    metrics = (await fetch(f"{url}/metrics", KEY)).text
    assert 'llmclient_requests_total{endpoint="chat",route="default",status="200"} 1.0' in metrics
    assert 'llmclient_attempts_total{outcome="failed",provider="first"} 2.0' in metrics
    assert "secret" not in caplog.text + metrics


@pytest.mark.parametrize("is_cached", [False, True])
async def test_a_call_that_is_left_is_logged_as_it_is_charged(
    is_cached, stream, serve, make, host, caplog, tmp_path
):
    caplog.set_level(logging.INFO, "llmclient")
    provider, tenant = serve(STALLED), Tenant("acme", budget=Budget(usd=1000))
    client = make(
        CHAT.provider(provider, name="only"),
        prices={"test-model": Price(1000, 1000)},
        state=MemoryState(),
        defaults={"tenant": tenant},
        response_cache=ResponseCache(tmp_path / "cache.db") if is_cached else None,
    )
    url = await host(client)
    reader, writer = await send(url, stream=stream)
    await (reader.readuntil(b"One ") if stream else until(lambda: provider.requests))
    writer.close()
    await until(lambda: caplog.messages)
    line, spend = json.loads(caplog.messages[-1]), await client.spend(tenant)
    assert (line["status"], line["provider"], line["estimated"], line["failed"]) == (499, "only", True, [])
    assert line["input_tokens"] + line["output_tokens"] == spend.tokens > 0
    assert line["cost"] == float(spend.usd)
    assert (
        f'cost_dollars_total{{route="default"}} {line["cost"]}' in (await fetch(f"{url}/metrics", KEY)).text
    )


async def test_the_log_says_where_a_missing_price_goes(serve, make, caplog):
    client, tenant = make(CHAT.provider(serve()), state=MemoryState()), Tenant("acme", budget=Budget(usd=1))
    assert (await post(client, ChatCaller.path, ChatCaller.body(), tenant=tenant)).status_code == 500
    assert "[prices]" in caplog.text


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


# None of these is ever opened: the provider is a script, and the test shows that it is not even asked.
PRIVATE_URLS = "file:///tmp/a.png /tmp/a.png s3://bucket.example/a http://127.0.0.1:9/ http://2130706433:9/"
PRIVATE_URLS += " http://localhost:9/ http://[::1]:9/ http://a.example@127.0.0.1:9/ http://0x7f.0x1:9/"
REFUSED = [
    *[(ChatCaller, image(url), "on a public host") for url in PRIVATE_URLS.split()],
    *[
        (ChatCaller, {name: "x"}, "not allowed")
        for name in "api_key api_base base_url lora_path models".split()
    ],
    (ChatCaller, {"extra_headers": {"a": "b"}}, "not allowed"),
    (MessagesCaller, {"mcp_servers": [{}]}, "not allowed"),
    (MessagesCaller, {"container": "container_1"}, "needs state"),
    (ResponsesCaller, {"tools": [{"type": "mcp", "server_url": "http://127.0.0.1:9"}]}, "not allowed"),
    (ResponsesCaller, {"previous_response_id": "resp_1"}, "`previous_response_id` needs state"),
    (ResponsesCaller, {"store": True}, "`store` needs state"),
    (ResponsesCaller, {"input": [{"type": "item_reference", "id": "a"}]}, "needs state"),
    (ResponsesCaller, {"input": [{"role": "user", "content": [{"file_id": "a"}]}]}, "`file_id` needs state"),
    (ChatCaller, {"n": 2}, "`n` must be 1"),
    (ChatCaller, {"n": "2", "stream": True}, "`n` must be 1"),
    (ChatCaller, {"best_of": 2}, "`best_of` must be 1"),
    (ResponsesCaller, {"n": 2}, "`n` must be 1"),
    (ChatCaller, {"messages": []}, "`messages` is missing or empty"),
    (ChatCaller, {"messages": ["Hi"]}, "`messages[0]` must be an object"),
    (ChatCaller, {"stream": "yes"}, "`stream` must be true or false"),
    (ChatCaller, {"model": None}, "`model` must be"),
    (MessagesCaller, {"max_tokens": -1}, "`max_tokens` must be a whole number"),
    (ChatCaller, {"novel": json.loads("[" * 100 + "]" * 100)}, "nested over 100"),
]


async def test_what_a_request_cannot_choose_or_be(serve, make):
    provider = serve(CHAT.answer("Fine."))
    client = make(CHAT.provider(provider))
    for caller, fields, cause in REFUSED:
        reply = await post(client, caller.path, caller.body(**fields))
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), fields
    for data, status, cause in [
        (b"{", 400, "not valid JSON"),
        (b'{"a": NaN}', 400, "not valid JSON"),
        (b"[]", 400, "must be a JSON object"),
        (b"[" * 100_000, 400, "nested over 100"),
        (b"[" + b"[]," * 300_000 + b"0]", 413, "500,000 JSON values"),
    ]:
        reply = await post(client, ChatCaller.path, data)
        assert (reply.status_code, cause in reply.text) == (status, True)
    tokens = await post(client, "/v1/embeddings", {"model": "default", "input": [[1, 2]]})
    assert "Token ids" in tokens.text
    assert provider.requests == []


async def test_the_callers_own_data_and_text_are_not_screened(serve, make):
    call = {"type": "tool_use", "id": "a", "name": "open", "input": {"file_id": "7", "url": "/tmp/a"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": '[{",' * 300_000}
    history = [
        {"role": r, "content": c} for r, c in [("user", "Hi"), ("assistant", [call]), ("user", [result])]
    ]
    tools = [{"name": "open", "input_schema": {"properties": {"file_id": {"type": "string"}}}}]
    text = json.dumps(MessagesCaller.body(history, tools=tools), indent=1).replace("\n", "\r\n")
    client = make(CHAT.provider(serve(CHAT.answer("Fine.")), quirks={"may_cut_prompt": False}))
    assert (await post(client, "/v1/messages", text.encode("utf-8-sig"))).status_code == 200


HEAD = f"POST /v1/messages HTTP/1.1\r\nhost: a\r\nx-api-key: {KEY}\r\n"


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (f"{HEAD}content-length: 99999999\r\n\r\n", b"HTTP/1.1 413"),
        (f"{HEAD}transfer-encoding: chunked\r\n\r\n7d0\r\n{'x' * 2000}\r\n", b"HTTP/1.1 413"),
        (f"{HEAD}content-length: 9\r\n\r\n{{", b"HTTP/1.1 408"),
        (f"{HEAD}long: {'x' * 70_000}", b"HTTP/1.1 400"),
        (f"{HEAD}long: {'x' * 66_000}\r\ncontent-length: 9999\r\n\r\n", b"HTTP/1.1 400"),
        (f"{HEAD}long: {'x' * 65_000}\r\ncontent-length: 9999\r\n\r\n", b"HTTP/1.1 413"),
        (HEAD, b""),
        ("", b""),
    ],
    ids=[
        "declared",
        "chunked",
        "slow body",
        "endless head",
        "long head",
        "head that fits",
        "slow head",
        "silent",
    ],
)
async def test_size_and_time_to_send_are_limited(sent, answer, serve, make, host, monkeypatch):
    monkeypatch.setattr(screening, "MAX_BODY", 1000)
    monkeypatch.setattr(app, "SEND_SECONDS", 0.05)
    monkeypatch.setattr(server, "_CLOSING_SECONDS", 5 if answer else 0.05)
    url = await host(make(CHAT.provider(serve())), protocol=server._Connection)
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    writer.write(sent.encode())
    assert await asyncio.wait_for(reader.read(12), 5) == answer
    writer.close()
