import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from llmclient.cli.app import run
from tests.cli.helpers import COMMAND, ROOT, Terminal, echo


@pytest.fixture
def home(monkeypatch, tmp_path_factory):
    """An empty home folder, so that no test reads or writes the real one."""
    folder = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith("XDG_") or name == "ZDOTDIR"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture(autouse=True)
def server(clean_environment, trusted, serve, monkeypatch, tmp_path, home):
    """The chain is `vllm:m` on this server, which repeats the last turn. The folder is empty."""
    for name in [name for name in os.environ if name.startswith("LLMCLIENT_")]:
        monkeypatch.delenv(name)
    server = serve(echo)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("VLLM_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("LLMCLIENT_PROVIDERS", "vllm:m")
    monkeypatch.setenv("LLMCLIENT_RETRIES", "0")
    for name in ("NO_COLOR", "COLUMNS", "LINES"):
        monkeypatch.delenv(name, raising=False)
    return server


@pytest.fixture
def cli(capfd, monkeypatch, tmp_path_factory):
    """Runs the command in this process, with `stdin` as a file."""

    def call(*arguments, stdin=b""):
        source = tmp_path_factory.mktemp("stdin") / "data"
        source.write_bytes(stdin)
        with open(source) as file:
            monkeypatch.setattr(sys, "stdin", file)
            status = run(list(arguments))
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def start():
    """Starts the command as a process. Its streams are pipes, unless they are given."""
    processes = []

    def begin(*arguments, **streams):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen([*COMMAND, *arguments], **{**pipes, **streams}))
        return processes[-1]

    yield begin
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def on_terminal(start):
    terminals = []

    def begin(*arguments):
        terminals.append(Terminal(start, arguments))
        return terminals[-1]

    yield begin
    for terminal in terminals:
        terminal.close()
