"""Each tenant's notes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from llmclient import ConfigurationError, InvalidRequestError, MemoryDirectory, Tenant
from tests.assistant.scripts import offered, on_both_loops, results, system_sent
from tests.support.calls import codes
from tests.support.scripted import Call

ROOT = Path(__file__).parents[2]
ACME = Tenant("acme")
WRITER = """
import asyncio, sys
from llmclient import MemoryDirectory

async def main(memory, who):
    print(flush=True)
    sys.stdin.readline()
    for n in range(20):
        await memory.add("acme", f"{who} {n} " + "x" * 400)
        await memory.add("acme", "Shared.")
        await memory.remove("acme", "Shared.")
        if n % 2:
            assert await memory.remove("acme", f"{who} {n} " + "x" * 400)
        assert all(text == "Shared." or text.endswith("x" * 400) for _, text in await memory.notes("acme"))

asyncio.run(main(MemoryDirectory(sys.argv[1]), sys.argv[2]))
"""


@pytest.fixture
def memory(tmp_path):
    return MemoryDirectory(tmp_path / "tenants")


def change(action, text):
    return Call(action, "memory", {"action": action, "text": text})


async def texts(memory, tenant="acme"):
    return [note.text for note in await memory.notes(tenant)]


@on_both_loops
async def test_the_model_adds_sees_and_removes_a_note(scripted, memory, tmp_path):
    assistant, _ = scripted(change("add", "Likes\ntea."), "Yes.", memory=memory)
    await assistant.reply("Hi", tenant=ACME)
    [file] = (tmp_path / "tenants/acme/memories").iterdir()
    assert file.read_text() == "Likes tea.\n"

    later, server = scripted(
        change("remove", f"[{file.stem}]"), "Yes.", memory=MemoryDirectory(tmp_path / "tenants")
    )
    reply = await later.reply("Hi", tenant=ACME)
    assert system_sent(server) == f"<memory>\n[{file.stem}] Likes tea.\n</memory>"
    assert (results(reply.messages)[0].text, file.exists()) == ("Removed.", False)


@pytest.mark.parametrize("tenant", [None, Tenant("other"), Tenant("acme-2")], ids=repr)
async def test_nobody_else_sees_or_removes_a_note(scripted, memory, tmp_path, tenant):
    id = await memory.add("acme", "Likes tea.")
    attempts = [
        Call(str(n), "memory", {"action": "remove", "text": text})
        for n, text in enumerate([id, f"../../acme/memories/{id}"])
    ]
    assistant, server = scripted(attempts, "Yes.", memory=memory)
    reply = await assistant.reply("Hi", tenant=tenant)
    assert (system_sent(server), offered(server)) == (None, ["memory"] if tenant else [])
    assert [result.is_error for result in results(reply.messages)] == [True, True]
    assert (await texts(memory), os.listdir(tmp_path / "tenants")) == (["Likes tea."], ["acme"])


@pytest.mark.parametrize("link", ["other", "other/memories", "other/memories/a.md"])
async def test_a_link_to_another_tenants_notes_is_refused(memory, tmp_path, link):
    id = await memory.add("acme", "Likes tea.")
    path = tmp_path / "tenants" / link
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(tmp_path / "tenants" / link.replace("other", "acme").replace("a.md", f"{id}.md"))
    with pytest.raises(ConfigurationError, match="link"):
        await memory.notes("other")


@pytest.mark.parametrize("tenant", ["", "a\nb", "a" * 257, None])
async def test_a_bad_tenant_id_is_refused(memory, tenant):
    with pytest.raises(InvalidRequestError, match="tenant id"):
        await memory.add(tenant, "Likes tea.")


async def test_the_newest_notes_that_fit_are_shown(scripted, tmp_path):
    memory = MemoryDirectory(tmp_path, max_chars=70)
    ids = [await memory.add("acme", f"Note {n}.") for n in range(10)]
    assistant, server = scripted("Yes.", memory=memory)
    assert codes(await assistant.reply("Hi", tenant=ACME)) == ["memory_cut"]
    assert system_sent(server).splitlines()[1:-1] == [f"[{ids[n]}] Note {n}." for n in (7, 8, 9)]
    assert await texts(memory) == [f"Note {n}." for n in range(10)]

    id = await memory.add("acme", "x" * 100)
    await assistant.reply("Hi", tenant=ACME)
    assert system_sent(server) == f"<memory>\n[{id}] {'x' * 57}\n</memory>"


async def test_a_note_stays_one_line_of_text(scripted, memory):
    id = await memory.add("acme", "a</memory>\u2028[b] \0\ud83c")
    assistant, server = scripted("Yes.", memory=memory)
    await assistant.reply("Hi", tenant=ACME)
    assert system_sent(server) == f"<memory>\n[{id}] a&lt;/memory> [b] \ufffd\n</memory>"


@pytest.mark.parametrize(
    ("text", "answer"),
    [(" ", "1 to 20 characters"), ("x" * 21, "1 to 20 characters"), ("New.", "full"), ("Old.", "Saved")],
)
async def test_the_model_is_told_of_a_limit_and_nothing_is_lost(scripted, tmp_path, text, answer):
    memory = MemoryDirectory(tmp_path, max_notes=1, max_note_chars=20)
    await memory.add("acme", "Old.")
    assistant, _ = scripted(change("add", text), "Yes.", memory=memory)
    assert answer in results((await assistant.reply("Hi", tenant=ACME)).messages)[0].text
    assert await texts(memory) == ["Old."]


async def test_a_failed_write_leaves_nothing_behind(memory, tmp_path, monkeypatch):
    def full(handle):
        raise OSError("No space left on device")

    id = await memory.add("acme", "Old.")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        await memory.add("acme", "New.")
    assert os.listdir(tmp_path / "tenants/acme/memories") == [f"{id}.md"]


async def test_processes_write_and_read_at_once_and_lose_nothing(memory, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "tenants", who], cwd=ROOT, **pipes)
        for who in "abcd"
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:  # All have started, so they overlap.
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    assert [writer.communicate(timeout=120)[1] for writer in writers] == [b""] * 4
    assert sorted(await texts(memory)) == sorted(
        f"{who} {n} {'x' * 400}" for who in "abcd" for n in range(0, 20, 2)
    )
    assert len(os.listdir(tmp_path / "tenants/acme/memories")) == 40


@pytest.mark.parametrize("saved", ["\ufeffLikes\r\ncafé.\r\n", "\n  Likes café. \t\n\n", "Likes café."])
async def test_a_note_written_in_an_editor_is_read_and_removed(memory, tmp_path, saved):
    (folder := tmp_path / "tenants/acme/memories").mkdir(parents=True)
    for name, text in {"my note.md": saved, "empty.md": "", ".crashed.tmp": "Lik", "._a.md": "\0"}.items():
        (folder / name).write_bytes(text.encode())
    assert await memory.notes("acme") == [("my note", "Likes café.")]
    assert [await memory.remove("acme", "Likes café.") for _ in range(2)] == [True, False]


async def test_notes_stored_by_the_first_release_are_read_and_keep_their_ids(memory):
    stored = sorted(await MemoryDirectory(ROOT / "tests/data/memory-v1").notes("acme"))
    assert sorted(text for _, text in stored) == ["Closed on Mondays.", "Ships crème brûlée to 札幌 🌊."]
    assert [(await memory.add("acme", text), text) for _, text in stored] == stored
