"""Downloads that fail, from a hub that the test starts. None of this needs the model."""

import os
import subprocess
import sys

import pytest

from llmclient import LlmClient, ModelNotFoundError, UnavailableError
from tests.real.servers import ROOT
from tests.support.server import json_reply

A_FOLDER = "local:path/to/folder"


@pytest.fixture
def hub(serve, monkeypatch):
    server = serve()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    return server


async def failure(kind, model="nobody/no-such-model"):
    with pytest.raises(kind, match=model) as caught:
        await LlmClient(f"local:{model}").generate("Hi")
    assert A_FOLDER in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("model", ["nobody/no-such-model", "/no/such/folder"])
async def test_an_unknown_model_is_named(model, hub):
    hub.script(json_reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"}))
    assert "neither a folder" in await failure(ModelNotFoundError, model)


@pytest.mark.parametrize("status", [403, 404])
async def test_a_refusal_gives_its_status(status, hub):
    hub.script(json_reply({"error": "No."}, status))
    assert f"the model hub answered HTTP {status}" in await failure(UnavailableError)


async def test_a_hub_that_is_not_there_gives_the_systems_reason(hub):
    hub.close()
    assert "Connection refused" in await failure(UnavailableError)


async def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in await failure(UnavailableError)


@pytest.mark.parametrize(("status", "printed"), [(403, "403"), (404, "404"), (400, None), (401, None)])
def test_ci_goes_on_without_the_model_only_after_a_refusal(status, printed, serve, tmp_path):
    variables = {"HF_ENDPOINT": serve(json_reply({"error": "No."}, status)).url, "HF_HOME": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-m", "tests.real.hub"],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.stdout.strip() if result.returncode == 0 else None) == printed
