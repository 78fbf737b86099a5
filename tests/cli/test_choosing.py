"""Choosing the command, the configuration and the model."""

import json
from pathlib import Path

import pytest

from llmclient.cli.configuration import default_file
from tests.cli.helpers import said
from tests.support.formats import CHAT


def configure(text):
    default_file().parent.mkdir(parents=True, exist_ok=True)
    default_file().write_text(text)


@pytest.mark.parametrize(
    "arguments",
    [
        ["hi"],
        ["what", "is", "it"],
        ["chat with me"],
        ["list", "three", "figs"],
        ["-m", "m", "hi"],
        ["hi", "-m", "m"],
    ],
)
def test_a_bare_prompt_asks(cli, arguments):
    result = cli(*arguments)
    prompt = " ".join(word for word in arguments if word not in ("-m", "m"))
    assert (result.status, result.out, result.err) == (0, f"re: {prompt}\n", "")


def test_piped_text_needs_no_command(cli, server):
    assert cli("-s", "chat", stdin=b"Tides.").status == 0 and said(server.requests[0]) == "Tides."


@pytest.mark.parametrize(
    "line",
    ["aks hi", "modles", "model", "Chat", "chekc --json", "bacth a.jsonl", "embedding x", "sevre", "key list",
     "help", "help ask", "config show", "version", "-m m chat", "-c llm.toml check", "-p vllm:m caht"],
)  # fmt: skip
def test_what_may_be_a_command_is_not_sent(cli, server, line):
    result = cli(*line.split())
    assert (result.status, server.requests) == (2, []) and "use `llmclient ask`" in result.err


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("-m vllm:new", "new"),
        ("-m qwen3:4b", "qwen3:4b"),
        ("-p vllm -m new", "new"),
        ("--model fast", "small"),
    ],
)
def test_a_model_keeps_the_configured_endpoint(cli, serve, monkeypatch, line, model):
    office = serve(CHAT.answer("Yes."))
    monkeypatch.delenv("LLMCLIENT_PROVIDERS")
    configure(
        f'providers = [{{model = "vllm:big", base_url = "{office.url}/v1"}}]\nroutes.fast = "vllm:small"'
    )
    assert cli(*line.split(), "Hi").out == "Yes.\n"
    assert [request.json["model"] for request in office.requests] == [model]


def test_a_vendor_is_never_guessed(cli, server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    monkeypatch.setenv("LLMCLIENT_PROVIDERS", "ollama:a,vllm:m")
    assert "ollama:new or vllm:new" in cli("-m", "new", "Hi").err
    assert "one vendor" in cli("-p", "vllm:m", "-m", "new", "Hi").err
    assert cli("-m", "m", "Hi").out == "re: Hi\n" and len(server.requests) == 1
    monkeypatch.delenv("LLMCLIENT_PROVIDERS")
    assert "write 'openai:gpt-4.1'" in cli("-m", "gpt-4.1", "Hi").err


def test_the_default_file_comes_last(cli, server, monkeypatch, home):
    assert default_file().is_relative_to(home)
    configure('providers = ["vllm:default"]')
    Path("llm.toml").write_text('providers = ["vllm:named"]')
    cli("Hi")
    monkeypatch.delenv("LLMCLIENT_PROVIDERS")
    cli("Hi")
    cli("-c", "llm.toml", "Hi")
    assert [request.json["model"] for request in server.requests] == ["m", "default", "named"]
    configure("providers = [")
    assert f"{default_file()} is not valid TOML" in cli("Hi").err


def test_with_nothing_configured_it_says_what_to_do(cli, monkeypatch, home):
    assert cli().err == ""
    monkeypatch.delenv("LLMCLIENT_PROVIDERS")
    for result in (cli("hi"), cli()):
        assert "-m ollama:" in result.err and str(default_file()) in result.err
    monkeypatch.setenv("GROQ_API_KEY", "secret-0001")
    advice = cli("hi").err
    assert "llmclient models -p groq" in advice and "secret" not in advice
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("line", "offered"), [("em", "embed"), ("ask --sch", "--schema"), ("ask -m ", "m"), ("chat -C ", "trip")]
)
def test_completion(cli, monkeypatch, capfd, line, offered):
    cli("-C", "trip", "Hi")
    cli("-C", "$(touch x)", "Hi")
    monkeypatch.setenv("_LLMCLIENT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"llmclient {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split(" "))))
    with pytest.raises(SystemExit):
        cli()
    assert capfd.readouterr().out.split() == [offered]


def test_embed(cli, server, monkeypatch):
    def rows(*arguments, **more):
        result = cli("embed", "--dimensions", "4", *arguments, **more)
        assert result.status == 0, result.err
        found = [json.loads(line) for line in result.out.split("\n")[:-1]]
        assert [len(row.pop("vector")) for row in found] == [4] * len(found)
        return found

    Path("a.txt").write_text("one\n\ntwo\n")
    monkeypatch.delenv("LLMCLIENT_PROVIDERS")
    configure('providers = ["vllm:m"]\nroutes.embed = "vllm:vectors"')
    assert rows("a fig", "tide", "-f", "a.txt") == [{"text": "a fig"}, {"text": "tide"}, {"file": "a.txt"}]
    assert server.requests[0].json["input"] == ["a fig", "tide", "one\n\ntwo"]
    assert rows("--lines", stdin=b"\xef\xbb\xbfone\r\n\r\ntwo") == [{"text": "one"}, {"text": "two"}]
    assert rows(stdin=b"one\ntwo") == [{"text": "one\ntwo"}]
    assert {request.json["model"] for request in server.requests} == {"vectors"}
    assert json.loads(cli("embed", "--json", "-m", "other", "x").out)["provider"] == "vllm"
    assert "there is no text" in cli("embed").err and "not UTF-8" in cli("embed", stdin=b"\x89").err
