"""The TOML and shell examples of the two pages run, fenced in as the Python ones are."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from llmclient import LlmClient
from llmclient.config import read_file, schema
from llmclient.config.sources import VARIABLES
from llmclient.providers.vendors import VENDORS
from tests.cli.helpers import ROOT
from tests.support.answering import TEXT, answer

CONFIGURATION, COMMAND_LINE = ROOT / "docs/configuration.md", ROOT / "docs/command-line.md"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def run_shell(page, server):
    server.script(answer)
    Path("notes.txt").write_text("Tides.")
    Path("photo.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    script = "\n".join(["set -eo pipefail", "unset LLMCLIENT_PROVIDERS", *examples(page, "sh")])
    command = [sys.executable, "-m", "tests.cli.forking", str(server.port), script]
    result = subprocess.run(command, input="", capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_commands_examples(server):
    assert TEXT in run_shell(COMMAND_LINE, server)
    assert json.loads(Path("answer.json").read_text())["content"] == TEXT


def test_the_variables_examples(server):
    shown = run_shell(CONFIGURATION, server)
    assert shown.count("\tok\t") == 3 and '"num_ctx": 16384' in shown


@pytest.mark.parametrize("text", examples(CONFIGURATION, "toml"), ids=lambda text: text[:40])
async def test_the_files(text, server, monkeypatch):
    server.script(answer)
    for vendor in VENDORS.values():
        monkeypatch.setenv(vendor.url_variable, server.url + "/v1" * vendor.format.startswith("openai"))
        monkeypatch.setenv(vendor.key_variables[0], "docs-key-0001")
    for name in ("OFFICE_KEY", "GATEWAY_TOKEN"):
        monkeypatch.setenv(name, "docs-key-0001")
    monkeypatch.setenv("REDIS_URL", "unix://" + os.path.abspath("unused.sock"))
    Path("llm.toml").write_text(re.sub(r"https://(\w+)\.example\.com", rf"{server.url}/\1", text))
    async with LlmClient(**{**read_file("llm.toml"), "state": None}) as client:
        previews = client.preview("Hi")
        assert all(one.body for one in previews)
        if "bedrock" not in text:  # The clouds' example is only previewed: it has their real hosts.
            assert all(one.url.startswith(server.url) for one in previews)
            assert [row.error for row in await client.check()] == [None] * len(previews)


def test_the_page_has_every_key_and_only_real_variables():
    text = CONFIGURATION.read_text("utf-8")
    tables = [schema.DefaultsTable, *schema.Table.__subclasses__()]
    options = CONFIGURATION.with_name("calling.md").read_text("utf-8")  # The page links to their table.
    pages = {table: options if table.builds is dict else text for table in tables}
    assert [key for table in tables for key in table.model_fields if f"`{key}`" not in pages[table]] == []
    named = set(re.findall(r"LLMCLIENT_\w+", text.partition("## Mistakes")[0]))
    assert named <= VARIABLES.keys()
