import json
import os
import signal
import threading
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from tests.cli.helpers import echo, said, wait_until
from tests.support.formats import CHAT
from tests.support.server import json_reply

BATCH = ("batch", "in.jsonl", "-o", "out.jsonl")
IN, OUT = Path("in.jsonl"), Path("out.jsonl")


def write(*values):
    IN.write_text("".join(json.dumps(value) + "\n" for value in values))


def results(text=None):
    return sorted(map(json.loads, (text or OUT.read_text()).splitlines()), key=lambda record: record["line"])


def contents(text=None):
    return [record["content"] for record in results(text)]


def hold_from(server, count):
    """Answer this many requests, and the rest when the gate opens."""
    gate = threading.Event()
    server.script(*[echo] * count, lambda r: CHAT.answer(f"re: {said(r)}", delay=gate)(r))
    return gate


def test_each_form_of_line(cli, server, monkeypatch):
    monkeypatch.setenv("LLMCLIENT_PRICES", '{"vllm": {"input": 1000}}')
    turn = {"role": "user", "content": "c"}
    write("a", {"id": 7, "prompt": "b", "system": "Own", "topic": "t"}, {"messages": [turn]}, [turn])
    result = cli(*BATCH, "-s", "Usual", "--concurrency", "1")
    assert (result.status, result.out, result.err) == (0, "", "4 of 4 answered, $0.0440\n")
    assert contents() == ["re: a", "re: b", "re: c", "re: c"]
    assert {"line": 2, "id": 7, "extra": {"topic": "t"}, "error": None}.items() <= results()[1].items()
    assert [r.json["messages"][0]["content"] for r in server.requests] == ["Usual", "Own", "Usual", "Usual"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a', "not JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" * 500 + b"]" * 500, "nested too deeply"),
        (b"7", "a prompt is a string"),
        (b'""', "empty"),
        (b'{"id": "\\ud83d", "size": 1e999}', "needs either"),
        (b'{"prompt": "a", "messages": []}', "needs either"),
        (b'{"promt": "a"}', "did you mean 'prompt'?"),
        (b'{"prompt": "a", "System": "b"}', "did you mean 'system'?"),
        (b'{"prompt": "a", "system": 1}', "must be a string"),
        (b'{"prompt": "a", "max_tokens": 1}', "whole batch"),
        (b'[{"role": "nobody", "content": "a"}]', "unknown role"),
        (b'"fail"', "HTTP 400"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_line_loses_no_other(cli, line, message):
    IN.write_bytes(b'"a"\n' + line + b'\n"c"\n')
    result = cli(*BATCH)
    assert contents() == ["re: a", None, "re: c"] and message in results()[1]["error"]["message"]
    [summary] = result.err.splitlines()
    assert result.status == 1 and summary.startswith("llmclient: 2 of 3 answered, 1 failed; line 2: ")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_an_input_saved_another_way_is_the_same_input(cli, server, end):
    IN.write_text('{"id":1,"prompt":"é"}\n\n"a\u2028b"\n')
    cli(*BATCH)
    IN.write_bytes(f'\ufeff {{"prompt": "\\u00e9", "id": 1}} {end} {end}\ufeff"a\u2028b"'.encode())
    assert (cli(*BATCH).status, len(server.requests)) == (0, 2)
    assert [(r["line"], r["content"]) for r in results()] == [(1, "re: é"), (3, "re: a\u2028b")]


@pytest.mark.parametrize("data", [b'{\n"rows": [\n"a"\n]\n}', '"a"\n'.encode("utf-16")])
def test_another_kind_of_file_is_refused(cli, server, data):
    IN.write_bytes(data)
    assert "must be JSON Lines in UTF-8" in cli(*BATCH).err and not server.requests


def test_from_a_pipe_to_a_pipe(start):
    out, err = start("batch", "-").communicate(b'"a"\n"b"\n', timeout=60)
    assert (contents(out.decode()), err) == (["re: a", "re: b"], b"2 of 2 answered\n")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_batch_resumes(cli, start, server, how):
    write(*map(str, range(30)))
    hold_from(server, 10)
    process = start(*BATCH, "--concurrency", "4")
    wait_until(lambda: len(server.requests) == 14)
    assert "another batch is writing" in cli(*BATCH).err
    process.send_signal(how)
    assert process.communicate(timeout=60) == (b"", b"")
    answered = [content.removeprefix("re: ") for content in contents()]
    server.script(echo)
    assert cli(*BATCH).err == "30 of 30 answered (10 by an earlier run)\n"
    assert contents() == [f"re: {number}" for number in range(30)]
    sent = Counter(map(said, server.requests))
    assert {sent[prompt] for prompt in answered} == {1} and sent.total() == 34


@pytest.mark.parametrize(("kept", "sent"), [(3, 3), (40, 3), (-1, 2)])
def test_a_result_that_a_kill_cut_short(cli, server, kept, sent):
    write("a", "雪" * 20)
    cli(*BATCH, "--concurrency", "1")
    first, second = OUT.read_bytes().splitlines(keepends=True)
    OUT.write_bytes(first + second[:kept])
    assert (cli(*BATCH).status, len(server.requests)) == (0, sent)
    assert contents() == ["re: a", "re: " + "雪" * 20] and OUT.read_bytes().endswith(b"}\n")


def test_failed_lines_are_retried_and_new_ones_taken(cli, server):
    os.symlink("real.jsonl", OUT)
    write("same", "fail", 7, "same")
    cli(*BATCH)
    OUT.chmod(0o640)
    IN.write_text('"same"\n"mended"\n\n"same"\n"new"\n')
    assert (cli(*BATCH).status, len(server.requests)) == (0, 5)
    assert contents() == ["re: same", "re: mended", "re: same", "re: new"]
    assert OUT.is_symlink() and OUT.stat().st_mode & 0o777 == 0o640 and len(os.listdir()) == 3


@pytest.mark.parametrize(
    ("values", "more", "line"),
    [
        (["mended", "a", "B"], [], 3),
        (["a", "b"], [], 2),
        (["mended", "a"], [], 3),
        (["new", "fail", "a", "b"], [], 2),
        (["fail", "a", "b"], ["-s", "Other"], 2),
    ],
)
def test_a_changed_input_is_refused(cli, server, values, more, line):
    write("fail", "a", "b")
    cli(*BATCH)
    before = OUT.read_bytes()
    write(*values)
    result = cli(*BATCH, *more)
    assert result.status == 1 and f"line {line} of in.jsonl" in result.err
    assert (OUT.read_bytes(), len(server.requests)) == (before, 3)


def test_an_input_that_changes_during_the_run_is_noticed(cli, server):
    write("a")
    server.script(lambda request: write("another") or echo(request))
    result = cli(*BATCH)
    assert result.status == 1 and "changed while" in result.err


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_the_input_is_never_the_output(cli, link):
    write("a")
    if link:
        link(IN, OUT)
    assert (
        "the output is the input" in cli("batch", "in.jsonl", "-o", "out.jsonl" if link else "./in.jsonl").err
    )
    assert IN.read_text() == '"a"\n'


def test_nor_is_it_appended_to_by_redirection(start):
    write("a")
    with IN.open("ab") as file:
        assert start("batch", "in.jsonl", stdout=file).wait(60) == 1
    assert IN.read_text() == '"a"\n'


@pytest.mark.parametrize("text", ["notes", '{"prompt": "a"}\n', '{"line":1}', '{"line":1\n{"line":2'])
def test_an_output_with_anything_else_in_it_is_left_alone(cli, server, text):
    write("a")
    OUT.write_text(text)
    assert "line 1 of out.jsonl is not a batch's result" in cli(*BATCH).err
    assert (OUT.read_text(), server.requests) == (text, [])


def test_a_missing_key_is_no_lines_failure(cli, server, monkeypatch):
    monkeypatch.setenv("GROQ_BASE_URL", server.url)
    write("a")
    assert "GROQ_API_KEY" in cli(*BATCH, "-p", "groq:a").err and OUT.read_text() == ""


def test_memory_does_not_grow_with_the_files(cli):
    def peak(lines):
        write(*["a"] * lines, *[7] * lines)
        OUT.write_text("".join(json.dumps({**sample, "line": line + 1}) + "\n" for line in range(lines)))
        tracemalloc.start()
        try:
            assert f"{lines:,} by an earlier run" in cli(*BATCH).err
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    write("a")
    cli(*BATCH)
    [sample] = results()
    assert peak(4000) - peak(400) < 150_000


def test_a_terminal_shows_progress(on_terminal, server):
    write("a", "fail", "c")
    gate = hold_from(server, 2)
    terminal = on_terminal(*BATCH, "--concurrency", "1")
    terminal.expect("2/3")
    terminal.expect("1 failed")
    gate.set()
    status, shown = terminal.finish()
    assert status == 1 and "2 of 3 answered" in shown


def test_a_bad_key_stops_the_batch_and_the_next_run_resumes(cli, server):
    write(*[f"q{number}" for number in range(60)])
    server.script(*[echo] * 5, CHAT.failure(401, "The key was revoked."))
    result = cli(*BATCH, "--concurrency", "4")
    assert result.status == 1 and len(result.err.splitlines()) == 1
    for said_why in ("no provider's key or account works", "revoked", "5 of 60 answered", "resume"):
        assert said_why in result.err
    assert len(results()) == len(server.requests) < 20
    server.script(echo)
    server.requests.clear()
    assert cli(*BATCH).status == 0
    assert (contents(), len(server.requests)) == ([f"re: q{number}" for number in range(60)], 55)


def test_cut_answers_are_counted(cli, server):
    write("a", "b")
    cut = CHAT.whole("Half")
    cut["choices"][0]["finish_reason"] = "length"
    server.script(echo, json_reply(cut))
    result = cli(*BATCH)
    assert (result.status, result.err) == (0, "2 of 2 answered, 1 cut short or refused\n")
