"""examples/extract_records.py, run and killed as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.calls import until
from tests.support.formats import CHAT
from tests.support.server import Reply

ROOT = Path(__file__).parents[2]


def text_of(request):
    return request.json["messages"][-1]["content"]


def invoice(request):
    record = {"supplier": "Figs Ltd", "number": text_of(request), "total": 9.5, "currency": "EUR"}
    return CHAT.answer(json.dumps(record))(request)


class Job:
    def __init__(self, root, server):
        self.folder, self.output, self.server = root / "documents", root / "records.jsonl", server
        self.folder.mkdir()

    def start(self):
        command = [sys.executable, ROOT / "examples/extract_records.py", self.folder, self.output]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "VLLM_BASE_URL": self.server.url}
        return subprocess.Popen(
            [*command, "--provider", "vllm:m"], env=environment, stderr=subprocess.PIPE, text=True
        )

    def run(self):
        with self.start() as process:
            errors = process.communicate(timeout=120)[1]
        return process.returncode, errors

    def records(self):
        lines = self.output.read_text(encoding="utf-8-sig").splitlines()
        return sorted((row["file"], row["record"]["number"]) for row in map(json.loads, filter(None, lines)))


@pytest.fixture
def job(tmp_path, serve):
    return Job(tmp_path, serve(invoice))


async def test_it_resumes_after_being_killed(job):
    numbers = [f"{number:02}" for number in range(30)]
    for number in numbers:
        (job.folder / f"{number}.txt").write_text(number)
    job.server.script(lambda request: invoice(request) if text_of(request) < "12" else Reply(delay=600))
    with job.start() as process:
        try:
            await until(lambda: len(job.server.requests) == 20 and len(job.records()) == 12, seconds=120)
        finally:
            process.kill()
    with job.output.open("ab") as output:
        output.write(b'{"file": "12.txt", "rec')  # As if the kill had come in the middle of a write.
    job.server.script(invoice)
    assert job.run()[0] == 0
    assert job.records() == [(f"{number}.txt", number) for number in numbers]
    assert sorted(map(text_of, job.server.requests[20:])) == numbers[12:]


def test_files_as_people_save_them(job):
    files = {
        "a.txt": b"\xef\xbb\xbfA\r\nB \r\n",
        "bad.txt": b"\xff\xfe",
        "c.docx": b"PK",
        "done.md": b"D",
        ".DS_Store": b"?",
        "empty.txt": b"",
    }
    for name, data in files.items():
        (job.folder / name).write_bytes(data)
    job.output.write_bytes(b'\xef\xbb\xbf\r\n{"file": "done.md", "record": {"number": "kept"}}')
    status, errors = job.run()
    assert job.records() == [("a.txt", "A\nB"), ("done.md", "kept")]
    problems = errors.partition("again:\n")[2].splitlines()
    assert (status, sorted(line.partition(":")[0] for line in problems)) == (
        1,
        ["bad.txt", "c.docx", "empty.txt"],
    )


def test_someone_elses_file_is_left_alone(job):
    job.output.write_text("My notes")
    status, errors = job.run()
    assert (status, job.output.read_text()) == (1, "My notes")
    assert "line 1: this is not a record" in errors
