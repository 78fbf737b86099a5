"""The package installs in a fresh environment, and answers from outside the checkout."""

import csv
import json
import os
import re
import sys

import pytest

import llmclient
from tests.real.servers import ROOT, RealServer, run
from tests.support.formats import CHAT

PROGRAM = """
import asyncio, importlib.metadata, pathlib, sys
import llmclient

folder = pathlib.Path(llmclient.__file__).parent
assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").is_file()
print(llmclient.__version__, importlib.metadata.version("llmclient"))
for engine in ("aiohttp", "httpx"):
    client = llmclient.LlmClient(llmclient.OpenAIChat("any", base_url=sys.argv[1]), engine=engine)
    print(asyncio.run(client.generate("Hi", output=list[int])).output)
"""


def wheel(pip, folder):
    run(pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("llmclient-*.whl"))


def git_url(pip, folder):
    """This installs the last commit, not the work tree. The pip of Python 3.11 wants a host in the URL."""
    return "git+" + ROOT.as_uri().replace("file://", "file://localhost")


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_fresh_install_answers(source, tmp_path, serve):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, python = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/python"
    run(pip, "install", "--no-compile", source(pip, tmp_path))
    output = run(python, "-I", "-c", PROGRAM, serve(CHAT.answer('{"value": [7]}')).url, cwd=tmp_path)
    version = llmclient.__version__
    assert output.split() == [version, version, "[7]", "[7]"]


@pytest.mark.needs_model
@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_readmes_tour_works_in_an_empty_folder(source, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    (folder := tmp_path / "empty").mkdir()
    package = source(tmp_path / "venv/bin/pip", tmp_path)
    tour = re.search(r"(?s)## A tour.*?```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[1]
    tour = tour.replace(
        "git+file://localhost/path/to/llmclient", package if source is git_url else package.as_uri()
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}",
        "PIP_QUIET": "1",
        "PIP_COMPILE": "0",
        **dict.fromkeys(["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"], str(tmp_path / "home")),
    }
    # The trap ends the gateway if a step fails.
    script = "trap 'jobs -p | xargs -r kill' EXIT\n" + tour.replace("4000", str(RealServer().port))
    output = run("bash", "-ec", f"exec 2>&1\n{script}wait || true", cwd=folder, env=environment)
    assert "Paris" in output and "Rome" in output
    assert re.search(r"tides\.txt.*The first ferry leaves at 07:00", output, re.DOTALL)
    with (folder / "moods.csv").open(encoding="utf-8-sig") as file:
        rows = {row["id"]: row for row in csv.DictReader(file)}
    assert rows.keys() == {"007", "008"}
    assert all(type(json.loads(row["content"])["happy"]) is bool for row in rows.values())
