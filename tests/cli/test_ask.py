import json
import shlex
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from tests.cli.helpers import COMMAND, HOSTILE, SPELT_OUT, said, screen, stalled, wait_until
from tests.support.formats import CHAT
from tests.support.server import json_reply


def test_the_answer_alone_is_printed(cli, server):
    result = cli("ask", "Why", "so?", "-s", "Be brief.", "--max-tokens", "9", "--temperature", "0")
    assert (result.status, result.out, result.err) == (0, "re: Why so?\n", "")
    body = server.requests[0].json
    assert (body["messages"][0]["content"], body["max_tokens"], body["temperature"]) == ("Be brief.", 9, 0)


def test_text_is_shown_as_it_arrives(start, server):
    server.script(stalled(gate := threading.Event()))
    process = start("ask", "Hi", stdin=subprocess.DEVNULL)
    assert process.stdout.read(5) == b"First"
    gate.set()
    assert (process.communicate(timeout=60), process.returncode) == ((b" last\n", b""), 0)


@pytest.mark.parametrize(
    ("words", "sent"), [([], "  a\nb"), (["-"], "  a\nb"), (["Sum up."], "  a\nb\n\nSum up.")]
)
def test_piped_text_goes_before_the_prompt(cli, server, words, sent):
    assert cli("ask", *words, stdin=b"\xef\xbb\xbf  a\r\nb\r\n").status == 0
    assert said(server.requests[0]) == sent


def test_a_wait_for_input_is_explained_and_loses_nothing(start, server):
    process = start("ask", "Hi")  # Its parent holds the pipe, as a job runner or `uv run` does.
    notice = process.stderr.readline()
    assert b"waiting for standard input" in notice and b"< /dev/null" in notice
    assert (process.poll(), server.requests) == (None, [])
    assert process.communicate(b"late", timeout=60) == (b"re: late\n\nHi\n", b"")


def test_a_slow_pipeline_is_waited_for_under_a_wrapper():
    wrapper = [COMMAND[0], "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    slow = "until [ -s err ]; do sleep 0.05; done; echo late"
    line = f"({slow}) | {shlex.join([*wrapper, *COMMAND])} ask Hi 2> err"
    assert subprocess.run(line, shell=True, capture_output=True, timeout=60).stdout == b"re: late\n\nHi\n"


def test_the_provider_option_keeps_the_configured_endpoint(cli, serve, server, monkeypatch):
    gateway = serve(CHAT.answer("Yes."))
    monkeypatch.setenv("OFFICE_KEY", "office-key-1")
    table = f'model = "vllm:big"\nbase_url = "{gateway.url}/v1"\napi_key_env = "OFFICE_KEY"'
    Path("llm.toml").write_text(f"[[providers]]\n{table}")
    assert cli("ask", "-c", "llm.toml", "-p", "vllm:small", "Hi").out == "Yes.\n"
    [request] = gateway.requests
    assert (request.json["model"], request.headers["authorization"]) == ("small", "Bearer office-key-1")
    assert server.requests == []


def test_attachments(cli, server):
    Path("photo.jpg").write_bytes(b"\x89PNG\r\n\x1a\n")
    Path("code.ts").write_text("let a = 1\n")  # Its suffix is also a video's.
    assert cli("ask", "-a", "photo.jpg", "-a", "code.ts", "-a", "https://example.com/a.png", "Hi").status == 0
    image, code, linked, question = said(server.requests[0])
    assert image["image_url"]["url"].startswith("data:image/png;base64,")
    assert linked["image_url"]["url"] == "https://example.com/a.png"
    assert (code["text"], question["text"]) == ("File code.ts:\n\nlet a = 1", "Hi")


def test_json_has_the_exact_text_and_the_attempts(cli):
    result = cli("ask", "--json", "-p", "vllm:down", "-p", "vllm:m", HOSTILE + "\u2028雪")
    assert result.out.removesuffix("\n").isprintable()
    record = json.loads(result.out)
    assert (record["content"], record["usage"]["total_tokens"]) == (f"re: {HOSTILE}\u2028雪", 18)
    assert [attempt["error"] and attempt["error"]["status"] for attempt in record["attempts"]] == [503, None]


def test_control_characters_are_spelt_out(cli, server):
    server.script(CHAT.answer("\x1b", HOSTILE[1:], "a\r", "\nb\rc\t"))
    assert cli("ask", "Hi").out == f"{SPELT_OUT}a\nb\\x0dc\t\n"


def test_on_a_terminal_the_source_follows(on_terminal, server):
    server.script(CHAT.failure(503, HOSTILE), CHAT.answer(HOSTILE))
    status, shown = on_terminal("ask", "-p", "vllm:a,vllm:b", "Hi").finish()
    assert status == 0 and screen(shown).splitlines()[0] == SPELT_OUT
    assert "passed over vllm" in shown and "served-model" in shown and "18 tokens" in shown
    assert "\x1b]" not in shown and "\x9b" not in shown


def test_a_cut_answer_says_so(cli, server):
    server.script(CHAT.stream([CHAT.delta("Half"), CHAT.chunk({}, "length"), b"data: [DONE]\n\n"]))
    result = cli("ask", "Hi")
    assert (result.status, result.out) == (0, "Half\n") and "--max-tokens" in result.err


def test_a_broken_stream_keeps_its_text_and_fails(cli, server):
    server.script(CHAT.stream([CHAT.delta("Half")]))
    result = cli("ask", "Hi")
    assert (result.status, result.out) == (1, "Half\n") and "interrupted" in result.err


def test_a_providers_error_is_one_harmless_line(cli, server):
    server.script(json_reply({"error": {"message": f"one\ntwo {HOSTILE}"}}, 500))
    result = cli("ask", "-p", "vllm:a,vllm:b", "Hi")
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("llmclient: all 2 providers failed: vllm: one two")
    assert result.err.removesuffix("\n").isprintable()


def test_the_librarys_log_adds_no_lines_to_an_error(start):
    _, err = start("ask", "-p", "vllm:down,vllm:busy", "Hi").communicate(timeout=60)
    assert len(err.splitlines()) == 1


def test_a_redis_that_is_away_is_mentioned(cli, monkeypatch):
    monkeypatch.setenv("LLMCLIENT_STATE_URL", "unix://" + str(Path("absent.sock").absolute()))
    result = cli("ask", "Hi")
    assert result.out == "re: Hi\n" and result.err.startswith("llmclient: Redis at ")


def test_ctrl_c_is_quiet_and_closes_the_call(start, server):
    server.script(stalled(threading.Event()))
    process = start("ask", "Hi", stdin=subprocess.DEVNULL)
    assert process.stdout.read(5) == b"First"
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60), process.returncode) == ((b"\n", b""), 130)
    wait_until(lambda: not server.open_connections)


def test_a_closed_pipe_is_quiet(start, server):
    server.script(stalled(gate := threading.Event()))
    process = start("ask", "Hi", stdin=subprocess.DEVNULL)
    assert process.stdout.read(5) == b"First"
    process.stdout.close()
    gate.set()
    assert (process.wait(60), process.stderr.read()) == (1, b"")
