import asyncio
import io
import random
import re
import sys
import threading

import pytest

from llmclient.cli import markdown
from tests.cli.helpers import screen, wait_until
from tests.support.formats import CHAT

SOURCE = """\
# Tides
It is **high** at *noon*, says `tide()` in [the table](https://example.com/t).
A List<String>, 2*3*4, __init__ and &amp; stay.

- one
  - a nested item that is too long for one row of this terminal, and so wraps
3. three
> quoted

```python
def f(*a, **b):  # [red]

    return 1
```
| Port | Metres |
|---|--:|
| Oban | 4 |

    indented *code*
"""
SHOWN = """\
Tides
It is high at noon, says tide() in the table
(https://example.com/t).
A List<String>, 2*3*4, __init__ and &amp; stay.

• one
  • a nested item that is too long for one row of this
    terminal, and so wraps
3. three
│ quoted

def f(*a, **b):  # [red]

    return 1
Port   Metres
─────────────
Oban        4

    indented *code*"""


class Output(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def draw(monkeypatch):
    """What is written to a terminal of 60 by 8, with a frame drawn after each piece."""
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setenv("LINES", "8")

    async def run(pieces):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", output := Output())
            patch.setattr(markdown, "_FRAME_SECONDS", 0)
            patch.setattr(markdown, "time", type("Stopped", (), {"monotonic": lambda: 0}))
            writer = markdown.MarkdownWriter()
            for piece in pieces:
                writer.write(piece)
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            writer.close()
        return output.getvalue().replace("\n", "\r\n")

    return run


@pytest.mark.parametrize("seed", range(4))
async def test_the_screen_does_not_depend_on_the_pieces(draw, seed):
    cuts = sorted(random.Random(seed).sample(range(len(SOURCE)), 15 * seed))
    shown = await draw([SOURCE[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
    assert screen(shown, 60, 8) == SHOWN and "\x1b[1mhigh" in shown


async def test_a_windows_path_keeps_its_backslashes(draw):
    shown = await draw([r"Open C:\dir\*.txt or D:\.cache, \*not\* a\_b\_c."])
    assert screen(shown, 60, 8) == r"Open C:\dir\*.txt or D:\.cache, *not* a_b_c."


async def test_blocks_taller_than_the_screen_are_shown_once_and_whole(draw):
    lines = [f"x{n} = {n}\n" for n in range(230)]
    pieces = ["".join(lines[n : n + 23]) for n in range(0, 230, 23)]
    assert screen(await draw(["```python\n", *pieces]), 60, 8) == "".join(lines).rstrip()
    assert screen(await draw(["word " * 300] * 3), 60, 8).split() == ["word"] * 900


async def test_a_long_table_stays_a_table(draw):
    shown = await draw(["| n |\n|-|\n" + "".join(f"| r{n} |\n" for n in range(210))])
    shown = screen(shown, 60, 8)  # The rows that were drawn while it was unfinished are gone by now.
    assert "|" not in shown and re.findall(r"r\d+", shown) == [f"r{n}" for n in range(210)]


async def test_code_can_be_copied(draw):
    line = "\techo " + "a " * 50 + "b"
    assert line in re.sub(r"\x1b\[[\d;]*m", "", await draw([f"```sh\n{line}\n```\n"]))


async def test_no_markup_becomes_a_control_code(draw):
    text = "&#27;]0;a&#7; &#13; <https://example.com/%1b%5d0;a%07%c2%9b> [a](b\x1b]0;) \x1b[9A\n"
    shown = await draw([text, f"| a |\n|-|\n| {text}", f"```\n{text}"])
    assert not re.search(r"\x1b\]|\x1b\[9A|[\x07\x9b]", shown)


async def test_random_markup_loses_no_word(draw):
    marks = [*"*_`|>#-[]()<\\~\t\n\n", "**", "```\n", "\n|-|\n", "\n|", "1. ", "    ", "![", "]("]
    for seed in range(60):
        chance = random.Random(seed)
        text = "".join("".join(chance.choices(marks, k=3)) + f".w{n}. " for n in range(12))
        shown = re.sub(r"\x1b\[[\d;]*m", "", await draw([text]))
        assert {f"w{n}" for n in range(12)} <= set(re.findall(r"w\d+", shown)), text


def test_a_terminal_shows_markdown_as_it_arrives(on_terminal, server):
    gate = threading.Event()
    server.script(CHAT.stream([CHAT.delta("- **First** wor"), gate, CHAT.delta("ds"), *CHAT.closing("")]))
    terminal = on_terminal("Hi")
    wait_until(lambda: terminal.screen() == "• First wor")
    gate.set()
    assert terminal.finish()[0] == 0 and terminal.screen().startswith("• First words\nvllm")


def test_a_pipe_and_raw_get_the_text_as_it_is(cli, server, monkeypatch):
    server.script(CHAT.answer(SOURCE))
    assert cli("Hi").out == SOURCE
    monkeypatch.setattr(sys, "stdout", output := Output())
    assert cli("--raw", "Hi").status == 0 and output.getvalue() == SOURCE
