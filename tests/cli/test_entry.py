import subprocess
import sys
from pathlib import Path

import pytest

import llmclient


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("missing", ["typer", "rich"])
def test_without_the_extra_it_says_what_to_install(missing):
    result = python(f"import sys; sys.modules[{missing!r}] = None; from llmclient.cli import main; main()")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and 'pip install ".[cli]"' in line


def test_starting_imports_nothing_heavy():
    heavy = {"aiohttp", "httpx", "genai_prices", "sqlite3", "redis", "llmclient.config", "rich.progress"}
    heavy |= {"markdown_it", "platformdirs", "filelock"}
    result = python(
        "import sys; before = set(sys.modules); import llmclient.cli.app\n"  # Coverage brings sqlite3.
        f"print({heavy} & set(sys.modules) - before)"
    )
    assert result.stdout == "set()\n"


def test_piped_text_alone_is_a_prompt(cli, start, server):
    cli(stdin=b"From a file")
    start().communicate(b"From a pipe", timeout=60)
    assert [request.json["messages"][-1]["content"] for request in server.requests] == [
        "From a file",
        "From a pipe",
    ]


def test_help_and_version(cli):
    assert cli("--version").out == f"llmclient {llmclient.__version__}\n"
    shown = cli().out
    assert all(name in shown for name in ("ask", "chat", "check", "preview", "models", "batch"))
    assert "\x1b" not in shown and "--attach" in cli("ask", "-h").out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("aks", 2, "No such command"),
        ("ask --sytem x", 2, "--system"),
        ("ask --max-tokens many Hi", 2, "--max-tokens"),
        ("batch", 2, "Missing argument"),
        ("ask", 1, "there is no prompt"),
        ("ask --temperature 5 Hi", 1, "temperature must be"),
        ("ask -p vlm:m Hi", 1, "did you mean 'vllm'?"),
        ("ask -p m Hi", 1, "vendor:model"),
        ("ask -c none.toml Hi", 1, "none.toml cannot be read"),
        ("ask -a none.png Hi", 1, "cannot read none.png"),
        ("ask --schema {} Hi", 1, "--schema takes the name of a file"),
        ("ask -a data.zip Hi", 1, "data.zip is not an image"),
        ("batch none.jsonl", 1, "none.jsonl: No such file"),
        ("chat --temperature 5", 1, "temperature must be"),
    ],
)
def test_a_mistake_is_one_line(cli, server, arguments, status, message):
    Path("data.zip").write_bytes(b"PK\x03\x04\x00")
    result = cli(*arguments.split())
    [line] = result.err.splitlines()
    assert (result.status, result.out, server.requests) == (status, "", [])
    assert line.startswith("llmclient: ") and message in line


@pytest.mark.parametrize("command", ["ask", "chat"])
def test_piped_bytes_are_refused(cli, server, command):
    result = cli(command, stdin=b"\x89PNG\n")
    assert (result.status, server.requests) == (1, []) and "not UTF-8" in result.err


def test_with_no_provider_it_names_each_way(cli, monkeypatch):
    monkeypatch.delenv("LLMCLIENT_PROVIDERS")
    assert all(way in cli("check").err for way in ("--provider", "--config", "LLMCLIENT_PROVIDERS"))
    assert cli("check", "-p", "vllm:m").status == 0


def test_the_option_wins_over_the_file_and_that_over_the_environment(cli, server, monkeypatch):
    Path("llm.toml").write_text('providers = ["vllm:filed"]\ndefaults.max_tokens = 7')
    cli("ask", "Hi")
    cli("ask", "-c", "llm.toml", "Hi")
    monkeypatch.setenv("LLMCLIENT_CONFIG", "llm.toml")
    cli("ask", "-p", "vllm:given", "Hi")
    sent = [(request.json["model"], request.json.get("max_tokens")) for request in server.requests]
    assert sent == [("m", None), ("filed", 7), ("given", 7)]
