"""`llmclient batch --vendor-batch`, and what a user may do between runs now that there is a journal."""

import os
import signal
from pathlib import Path

import pytest

from tests.cli.helpers import echo, said, wait_until
from tests.cli.test_batch import BATCH, IN, OUT, contents, hold_from, results, write
from tests.support.batches import Vendor
from tests.support.formats import CHAT

VENDOR = (*BATCH, "--vendor-batch", "--poll", "0.005")


@pytest.fixture
def vendor(server, monkeypatch):
    monkeypatch.setenv("LLMCLIENT_PROVIDERS", "groq:m")
    monkeypatch.setenv("GROQ_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("GROQ_API_KEY", "test-key-0001")
    server.script(
        vendor := Vendor(lambda i: CHAT.failure(400, "No.") if i.text == "fail" else i.text.upper())
    )
    return vendor


def test_only_what_has_no_answer_goes_to_the_vendor(cli, vendor):
    write("a", "fail", 7, "fail", "e")
    assert cli(*VENDOR).status == 1
    IN.write_text('"a"\n\n"c"\n"fail"\n"e"\n"f"\n')
    cli(*VENDOR)
    assert contents() == ["A", "C", None, "E", "F"]
    assert (vendor.submitted, vendor.live) == ([["a", "fail", "fail", "e"], ["c", "fail", "f"]], [])
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_is_collected_and_not_paid_for_twice(cli, start, server, vendor, how):
    write("a", 7, "c")
    vendor.is_paused = True
    process = start(*VENDOR)
    wait_until(lambda: any("/batches/job" in request.path for request in list(server.requests)))
    process.send_signal(how)
    assert (b"keep running" in process.communicate(timeout=60)[1]) == (how == signal.SIGINT)
    for text, line in [('"a"\n7\n"other"', 3), ('\n7\n"c"', 1), ('"a"', 3)]:
        IN.write_text(text)
        assert f"line {line} of in.jsonl has changed" in cli(*VENDOR).err
    write("a", "b", "c")
    assert "temperature has changed" in cli(*VENDOR, "--temperature", "0").err
    OUT.unlink()
    vendor.is_paused = False
    assert (cli(*VENDOR).status, contents()) == (0, ["A", "B", "C"])
    assert vendor.submitted == [["a", "c"], ["b"]] and not Path("out.jsonl.journal").exists()


def test_at_the_deadline_the_rest_is_live(cli, vendor):
    write("a")
    vendor.is_paused = True
    assert (cli(*VENDOR, "--deadline", "0.05").status, contents(), len(vendor.live)) == (0, ["A"], 1)


def test_no_batch_api_is_an_error(cli, server):
    write("a")
    assert "has a batch API" in cli(*VENDOR).err and not server.requests
    assert cli(*BATCH, "--poll", "1").status == 2


def test_after_a_kill_results_can_be_deleted_and_options_changed(cli, start, server):
    write("a", "b", "c", "d")
    hold_from(server, 2)
    process = start(*BATCH, "--concurrency", "1")
    wait_until(lambda: len(server.requests) == 3)
    process.kill()
    process.wait(60)
    OUT.write_text(OUT.read_text().splitlines(keepends=True)[1])
    write("new", "b", "other", "d")
    server.script(echo)
    server.requests.clear()
    assert cli(*BATCH, "--temperature", "0", "-p", "vllm:m,vllm:n").status == 0
    assert sorted(map(said, server.requests)) == ["d", "new", "other"]
    assert [record["line"] for record in results()] == [1, 2, 3, 4]


def test_an_answer_that_could_not_be_written_is_not_paid_for_again(cli, server, monkeypatch):
    def full(self, record):
        raise OSError(28, "No space left on device")

    write("a")
    with monkeypatch.context() as patch:
        patch.setattr("llmclient.cli.batch_results.OutputFile.add", full)
        assert "No space" in cli(*BATCH).err
    assert (cli(*BATCH).status, contents(), len(server.requests)) == (0, ["re: a"], 1)
