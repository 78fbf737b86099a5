import json
import stat
import subprocess
import threading
from pathlib import Path

import pytest

from tests.cli.helpers import echo, stalled, turns


def files(cli):
    return [Path(line.split("\t")[2]) for line in cli("conversations").out.splitlines()]


def test_ask_and_chat_continue_one_private_history(cli, server):
    cli("-C", "trip", "-s", "S", "one")
    assert cli("-C", "trip", "fail").status == 1
    cli("chat", "-C", "trip", stdin=b"two\n")
    cli("--conversation", "trip", "--json", "three")
    assert turns(server.requests[-1]) == ["S", "one", "re: one", "two", "re: two", "three"]
    [path] = files(cli)
    assert [stat.S_IMODE(one.stat().st_mode) for one in (path, path.parent)] == [0o600, 0o700]
    cli("chat", "-C", "trip", stdin=b"/clear\nfour\n")
    assert turns(server.requests[-1]) == ["four"]
    assert cli("conversations", "--delete", "trip").status == 0 and files(cli) == []
    assert "there is no conversation" in cli("conversations", "--delete", "trip").err


def test_awkward_names_stay_apart_and_in_the_folder(cli, server, home):
    names = ["a", "A", "../a", "a/", "..", "con", "雪" * 200, "a*", "caf\u00e9"]
    for name in names:
        assert cli("-C", name, "Hi").status == 0 and turns(server.requests[-1]) == ["Hi"]
    stored = files(cli)
    assert len({path.name.lower() for path in stored}) == len(names)
    assert set(home.rglob("*.json")) == set(stored) and len({path.parent for path in stored}) == 1
    cli("-C", "cafe\u0301", "Again")
    assert turns(server.requests[-1]) == ["Hi", "re: Hi", "Again"]
    for name in ("", " ", "a" * 201, "a\nb", "\udcff"):
        assert "a conversation's name" in cli("-C", name, "Hi").err


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "upgrade llmclient"), ({"history": {}}, "not a history"), ({"name": 1}, "damaged")],
)
def test_a_file_that_cannot_be_read_is_kept(cli, server, change, message):
    cli("-C", "trip", "one")
    [path] = files(cli)
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    error = cli("-C", "trip", "two").err
    assert message in error and str(path) in error
    assert (path.read_text(), len(server.requests), files(cli)) == (text, 1, [path])


def test_runs_take_turns_and_a_kill_loses_only_its_own(cli, start, server):
    cli("-C", "trip", "one")
    server.script(stalled(threading.Event()), stalled(gate := threading.Event()), echo)
    killed = start("-C", "trip", "killed", stdin=subprocess.DEVNULL)
    assert killed.stdout.read(5) == b"First"
    waiting = start("-C", "trip", "two", stdin=subprocess.DEVNULL)
    assert b"waiting for another run" in waiting.stderr.readline()
    [path] = files(cli)
    (leftover := path.with_name(f".{path.name}.abc.tmp")).write_text("{")
    killed.kill()
    assert waiting.stdout.read(5) == b"First"
    threading.Timer(0.1, gate.set).start()
    cli("-C", "trip", "three")
    assert turns(server.requests[-1]) == ["one", "re: one", "two", "First last", "three"]
    assert not leftover.exists()
