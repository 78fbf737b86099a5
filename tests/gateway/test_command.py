"""`llmclient serve`, `llmclient keys` and the gateway's part of a configuration."""

import asyncio
import json
import re
import signal
import socket
import threading
from pathlib import Path

import pytest

from llmclient import ConfigurationError, LlmClient, SqliteState
from llmclient.cli.app import run
from llmclient.config import read_gateway
from tests.support.callers import SDK_ERRORS, ChatCaller
from tests.support.calls import until
from tests.support.formats import CHAT, STALLED
from tests.support.gateways import ROOT, Gateway, provider_table


@pytest.fixture
def config(tmp_path, serve, monkeypatch):
    monkeypatch.setenv("TEST_PROVIDER_KEY", "test-key-0001")
    server = serve(CHAT.answer("Fine."))

    def write(before="", after='[routes]\nfast = "vllm:small"\n'):
        path = tmp_path / "llm.toml"
        path.write_text(before + provider_table("vllm:big", f"{server.url}/v1") + after)
        return str(path)

    write.server = server
    return write


async def test_the_command_serves_tenants_and_gives_streams_their_grace(
    config, tmp_path, capsys, monkeypatch
):
    (tmp_path / "shop.py").write_text("def before(call):\n    return call.map_text(str.upper)\n")
    path, go = config('hooks = ["shop"]\n'), threading.Event()
    config.server.script(CHAT.stream([CHAT.delta("One "), go, *CHAT.frames("two.")]), STALLED)
    with Gateway(tmp_path, "-c", path, "--grace", 1, LLMCLIENT_SERVE_KEY="") as gateway:
        assert gateway.url.startswith("http://127.0.0.1:")
        [own_key] = re.findall(r"llm-\S+", gateway.errors)
        assert len((await ChatCaller(gateway.url, own_key).sdk.models.list()).data) == 2
        assert run(["keys", "add", "acme", "-c", path, "--route", "fast", "--tokens", "9000"]) == 0
        sdk = ChatCaller(gateway.url, capsys.readouterr().out.strip()).sdk
        chunks = await sdk.chat.completions.create(**ChatCaller.body(model="fast", stream=True))
        endless = await ChatCaller(gateway.url, own_key).sdk.chat.completions.create(
            **ChatCaller.body(stream=True)
        )
        gateway.process.send_signal(signal.SIGTERM)
        await until(lambda: not is_listening(gateway.url))
        go.set()
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "One two."
        with pytest.raises(SDK_ERRORS, match="shutting down"):
            [chunk async for chunk in endless]
        gateway.process.wait(10)
    sent = config.server.requests[0].json
    assert (sent["model"], sent["messages"][0]["content"]) == ("small", "HI")
    finished, cut = gateway.calls[-2:]
    assert [finished[name] for name in ("tenant", "route", "status")] == ["acme", "fast", 200]
    assert (cut["status"], cut["provider"], "Traceback" in gateway.errors) == (503, "vllm", False)
    monkeypatch.delenv("TEST_PROVIDER_KEY")  # Listing needs neither the providers' keys nor the hooks.
    assert await asyncio.to_thread(run, ["keys", "list", "-c", path]) == 0
    assert "9000 tokens a day\t18 tokens" in capsys.readouterr().out
    assert (tmp_path / "llm.state.db").exists()


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def test_keys_are_added_listed_and_revoked(config, capsys, tmp_path):
    def keys(*arguments):
        return run(["keys", *arguments, "-c", config()]), *capsys.readouterr()

    _, key, confirmation = keys("add", "acme", "--usd", "2.50", "--per", "month", "--concurrency", "3")
    keys("add", "bolt", "--route", "fast")
    first, second = sorted(json.loads(keys("list", "--json")[1]), key=lambda record: record["tenant"])
    assert (first["budget"], second["routes"]) == ({"usd": "2.50", "per": "month"}, ["fast"])
    assert "all\t$2.50 a month\t$0, 0 tokens\tconcurrency=3" in keys("list")[1]
    assert keys("list")[1].startswith("id\ttenant\tcreated\troutes\tbudget\tspent\tlimits\n")
    assert f"$2.50 a month, to {tmp_path / 'llm.keys.db'}." in confirmation
    assert (keys("revoke", key)[0], keys("revoke", second["id"])[0], keys("list")[1]) == (0, 0, "")
    for arguments, cause in [
        (("revoke", key), "there is no key with this id"),
        (("add", "acme", "--route", "fats"), "did you mean 'fast'?"),
        (("add", "acme", "--per", "day"), "--per needs a budget"),
        (("add", "acme", "--usd", "lots"), "Budget.usd"),
        (("add", "a\nb"), "a tenant id must be"),
    ]:
        status, _, said = keys(*arguments)
        assert (status, cause in said) == (1, True), said


def test_routes_inherit_providers_and_share_one_state(config, tmp_path):
    path = config(after='[keys]\npath = "k.db"\n[routes]\n"v1.5" = ["vllm:a | vllm:b", "vllm:big"]\n')
    setup = read_gateway(path)
    members = LlmClient(**setup.clients["v1.5"]).members
    assert [(it.model, it.base_url) for _, it in members] == [
        (m, f"{config.server.url}/v1") for m in ("a", "b", "big")
    ]
    assert setup.clients["v1.5"]["state"] is setup.clients["default"]["state"]
    assert isinstance(setup.clients["default"]["state"], SqliteState)
    assert Path(setup.keys) == tmp_path / "k.db"
    assert len(LlmClient.from_config(path).members) == 1


@pytest.mark.parametrize(
    ("routes", "cause"),
    [
        ('default = "vllm:a"', "routes.default: is the chain in `providers`"),
        ('gpt-4.1 = "vllm:a"', "routes.gpt-4: must be a chain; put a name that has a dot in quotes"),
        ('fast = "small"', r"routes.fast\[0\]: a provider is written 'vendor:model'"),
        ("fast = []", "routes.fast: is empty"),
    ],
)
def test_a_wrong_route_is_named(routes, cause, config):
    with pytest.raises(ConfigurationError, match=cause):
        read_gateway(config(after=f"[routes]\n{routes}"))


def test_what_stops_it_from_starting_is_one_line(config, capsys, monkeypatch):
    monkeypatch.setenv("LLMCLIENT_SERVE_ARGUMENTS", "")  # So that what the command sets is undone.
    port = str(config.server.port)
    assert run(["serve", "-c", config('state = "memory"\n'), "--workers", "2", "--port", port]) == 1
    assert run(["serve", "-c", config(), "--port", port]) == 1
    memory, taken = capsys.readouterr().err.splitlines()
    assert "each worker would have budgets of its own" in memory
    assert taken.endswith(f"port {port}: Address already in use")


def test_the_pages_configuration_loads(tmp_path):
    [text] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/gateway.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "llm.toml").write_text(text)
    assert list(read_gateway(str(tmp_path / "llm.toml")).clients) == ["default", "fast", "embed"]
