"""OpenAI's batch API as ogx serves it: a real server's files and jobs, over a scripted model."""

import json
import os

import httpx
import pytest

from llmclient import Batch, BulkPrompt, LlmClient, OpenAIChat
from tests.batches.running import leave_when, run, texts
from tests.real import servers
from tests.support.formats import CHAT
from tests.support.server import Server, json_reply

FOLDER = servers.CACHE / "ogx" / "venv"
POLL = Batch(poll=0.1)
asked = []


def model(request):
    if request.method == "GET":
        return json_reply(
            {"object": "list", "data": [{"id": "echo", "object": "model", "created": 1, "owned_by": "x"}]}
        )
    asked.append(text := request.json["messages"][-1]["content"])
    if text == "bad":
        return CHAT.failure(400)
    return json_reply(
        {**CHAT.whole(text.upper()), "id": f"c{len(asked)}", "object": "chat.completion", "created": 1}
    )


def install():
    if not (FOLDER / "bin" / "ogx").exists():  # It needs a newer Python than this package does.
        servers.run("micromamba", "create", "-y", "-p", FOLDER, "-c", "conda-forge", "python=3.12", "pip")
        servers.run(FOLDER / "bin" / "python", "-m", "pip", "install", "ogx==1.5.0")
    return FOLDER / "bin" / "ogx"


@pytest.fixture(scope="module")
def ogx(tmp_path_factory):
    folder, backend, server = tmp_path_factory.mktemp("ogx"), Server(model), servers.RealServer()

    def one(kind, **config):
        return [{"provider_id": kind.partition("::")[2], "provider_type": kind, "config": config}]

    def table(name):
        return {"table_name": name, "backend": "sql_default"}

    config = {
        "version": 2,
        "distro_name": "batches",
        "apis": ["inference", "files", "batches"],
        "providers": {
            "inference": one("remote::vllm", base_url=f"{backend.url}/v1"),
            "files": one("inline::localfs", storage_dir=str(folder / "files"), metadata_store=table("files")),
            "batches": one("inline::reference", sqlstore=table("batches")),
        },
        "storage": {
            "backends": {
                "kv_default": {"type": "kv_sqlite", "db_path": str(folder / "kv.db")},
                "sql_default": {"type": "sql_sqlite", "db_path": str(folder / "sql.db")},
            }
        },
        "server": {"host": "127.0.0.1", "port": server.port, "insecure": True},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    command = [install(), "run", folder / "config.yaml", "--port", str(server.port)]
    server.start(command, "/v1/health", {**os.environ, "HOME": str(folder), "NO_PROXY": "127.0.0.1"})
    yield server
    server.kill()
    backend.close()


@pytest.fixture
def client(ogx):
    asked.clear()
    return LlmClient(OpenAIChat("vllm/echo", base_url=f"{ogx.url}/v1", api_key="none"), retries=0)


def listed(ogx, what):
    return httpx.get(f"{ogx.url}/v1/{what}", trust_env=False).json()["data"]


async def test_a_job_with_a_failure(client, ogx):
    results = await run(client, [BulkPrompt("x", "a"), "bad", "é"], POLL)
    assert (texts(results)[::2], results[0].id, results[1].response) == (["A", "É"], "x", None)
    assert results[0].response.usage.total_tokens == 18
    assert not [file for file in listed(ogx, "files") if file["filename"].startswith("llmclient")]


async def test_a_journalled_job_is_picked_up(client, ogx, tmp_path):
    before = len(listed(ogx, "batches"))
    await leave_when(lambda: asked, client, ["a", "b"], batch=Batch(poll=30), journal=tmp_path / "job.db")
    assert texts(await run(client, ["a", "b"], POLL, journal=tmp_path / "job.db")) == ["A", "B"]
    assert (sorted(asked), len(listed(ogx, "batches"))) == (["a", "b"], before + 1)


async def test_a_submitted_job(client):
    async with client:
        job = client.open_batch((await client.submit_batch([BulkPrompt(7, "a")])).id)
        assert [(one.id, one.response.content) async for one in job.results(poll=0.1)] == [(7, "A")]
        assert (await job.status()).answered == 1
