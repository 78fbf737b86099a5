import signal
import threading
from pathlib import Path

from tests.cli.helpers import echo, said, stalled, turns


def test_each_piped_line_is_a_turn(cli, server):
    lines = b'\xef\xbb\xbfone\r\n\r\n"""\na\n\n  b\n"""\n/clear\n/usr/bin is what?\n/exit\nunread\n'
    result = cli("chat", "-s", "S", stdin=lines)
    assert (result.status, result.out) == (0, "re: one\nre: a\n\n  b\nre: /usr/bin is what?\n")
    assert turns(server.requests[1]) == ["S", "one", "re: one", "a\n\n  b"]
    assert turns(server.requests[2]) == ["S", "/usr/bin is what?"]


def test_an_attachment_goes_with_the_next_turn_only(cli, server):
    Path("my notes.txt").write_text("Tides.")
    cli("chat", stdin=b"/attach my notes.txt\none\ntwo\n")
    assert "Tides." in str(said(server.requests[0])) and said(server.requests[1]) == "two"


def test_a_failure_ends_a_piped_chat(cli, server):
    assert (cli("chat", stdin=b"fail\ntwo\n").status, len(server.requests)) == (1, 1)


def test_a_typed_chat_outlives_a_failure_and_a_stopped_answer(on_terminal, server):
    server.script(echo, echo, stalled(threading.Event()), echo)
    terminal = on_terminal("chat")
    for line, shown in [("one", "re: one"), ("fail", "HTTP 400"), ("slow", "First")]:
        terminal.expect("> ")
        terminal.type(f"{line}\n")
        terminal.expect(shown)
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect("> ")
    terminal.type("two\n")
    terminal.expect("re: two")
    terminal.expect("> ")
    terminal.type("\x04")
    status, shown = terminal.finish()
    assert status == 0 and "Traceback" not in shown
    assert turns(server.requests[-1]) == ["one", "re: one", "two"]
