"""The package installs in a fresh environment, and answers from outside the checkout."""

import sys

import pytest

import llmclient
from tests.real.servers import ROOT, run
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
    """This installs the last commit, not the work tree."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_fresh_install_answers(source, tmp_path, serve):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, python = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/python"
    run(pip, "install", "--no-compile", source(pip, tmp_path))
    output = run(python, "-I", "-c", PROGRAM, serve(CHAT.answer('{"value": [7]}')).url, cwd=tmp_path)
    version = llmclient.__version__
    assert output.split() == [version, version, "[7]", "[7]"]
