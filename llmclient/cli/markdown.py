"""Markdown on a terminal, drawn while it arrives.

A finished line is printed once and never parsed again, so the time is linear in the answer's length. Only
the unfinished end is redrawn, and at most a screenful of it. Code and tables wait there until they end,
because their colours and column widths depend on other lines.

rich's own `Markdown` needs the whole text, and leaves out whatever looks like HTML, such as `List<String>`.
"""

import asyncio
import itertools
import re
import sys
import time
from collections.abc import Iterator

from markdown_it import MarkdownIt
from rich import box
from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from llmclient.cli.terminal import escape_controls

# Parsers can be slower than linear on odd input, so they are given only pieces of a bounded size.
_LONGEST_LINE = 4000
_MOST_HELD = 200  # Lines of code, or rows of a table.
_FRAME_SECONDS = 0.04

_FENCE = re.compile(r"( *(?:(?:[-*+]|\d{1,9}[.)]) +)?)(`{3,}(?!.*`)|~{3,}) *([\w+#-]*)")
_HEADING = re.compile(r" {0,3}(#{1,6}) +(.*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_PREFIX = re.compile(r"( *(?:> ?)* *)((?:[-*+]|\d{1,9}[.)]) +)?")
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_DIVIDER = re.compile(r":?-+:?")
_IN_PATH = re.compile(r"(?:\b[A-Za-z]:|\\\S*)\Z")
_STYLES = {"strong": "bold", "em": "italic", "s": "strike", "link": "underline"}

_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable("strikethrough")
    .disable(["entity", "image", "text_join"])
)


class MarkdownWriter:
    """Takes an answer in pieces, inside a running event loop. `close` prints the rest."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, markup=False, emoji=False, highlight=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=sys.stderr.isatty(),
        )
        self._pieces: list[str] = []  # Of the unfinished line.
        self._tail = ""  # The end of that line.
        self._fence: re.Match[str] | None = None  # What opened the code block that we are in.
        self._held: list[str] = []  # That block's lines, or else a table's.
        self._is_indented_code = False
        self._in_list = False
        self._after_blank = True
        self._ready: list[Text] = []
        self._timer: asyncio.TimerHandle | None = None
        self._next_frame = 0.0

    def write(self, text: str) -> None:
        *ends, rest = escape_controls(text).split("\n")
        for end in ends:
            self._take("".join([*self._pieces, end]))
            self._pieces, self._tail = [], ""
        if rest:
            self._pieces.append(rest)
            self._tail = (self._tail + rest)[-_LONGEST_LINE:]
        if self._timer is None:
            delay = self._next_frame - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay, self._draw)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._live.update("")
        self._live.stop()
        if self._pieces:
            self._take("".join(self._pieces))
        self._release()
        self._print_ready()

    def _draw(self) -> None:
        started, self._timer = time.monotonic(), None
        if not self._live.is_started:
            self._live.start()
            self._console.show_cursor()  # Or Ctrl-Z and a kill would leave the shell without one.
        height = max(self._console.height - 2, 1)
        head = self._head()
        lines = self._block(head + self._held[len(head) :][-height:])
        if self._tail:
            lines += [Text(self._tail)] if self._fence else self._prose(self._tail)
        # Wrapping is slow, so it is done only for what can be on the screen.
        rows: list[Text] = []
        for line in reversed(lines):
            if len(rows) < height:
                rows[:0] = line[-_LONGEST_LINE:].wrap(self._console, self._console.width, overflow="fold")
        self._live.update(Text("\n").join(rows[-height:]))
        self._print_ready()
        self._live.refresh()
        # On a slow terminal or machine, drawing still leaves most of the time for reading the answer.
        self._next_frame = time.monotonic() + max(_FRAME_SECONDS, 3 * (time.monotonic() - started))

    def _print_ready(self) -> None:
        # As segments, a long line of code is left whole and keeps its tabs, so it can be copied.
        lines, self._ready = self._ready, []
        if segments := [part for line in lines for part in (*line.render(self._console), Segment.line())]:
            self._console.print(Segments(segments), crop=False)

    def _take(self, line: str) -> None:
        """Add a finished line."""
        bare = line.strip()
        is_indented = line.startswith(("    ", "\t"))
        if bare and self._fence is None:
            may_be_code = self._is_indented_code or (self._after_blank and not self._in_list)
            self._is_indented_code = is_indented and may_be_code
        self._after_blank = not bare
        if len(line) > _LONGEST_LINE or self._is_indented_code:
            self._release()
            self._ready.append(Text(line))
        elif self._fence is not None:
            indent, marks, _ = self._fence.groups()
            is_near = len(line) - len(line.lstrip()) < len(indent) + 4
            if is_near and bare.startswith(marks) and not bare.strip(marks[0]):
                self._release()
                self._fence = None
            else:
                self._hold(line)
        elif bare.startswith("|"):
            self._hold(line)
        else:
            self._release()
            if fence := _FENCE.match(line):
                self._fence = fence
                self._ready += self._prose(fence[1]) if fence[1].strip() else []
                return
            if bare and not line[0].isspace():
                self._in_list = bool(_prefix(line)[2])
            self._ready += self._prose(line)

    def _hold(self, line: str) -> None:
        if len(self._held) >= _MOST_HELD:
            head = self._head()
            self._release()
            self._held = head
        self._held.append(line)

    def _head(self) -> list[str]:
        """The held table's headings and divider, which each part of a long table needs."""
        return self._held[:2] if self._fence is None and _has_head(self._held) else []

    def _release(self) -> None:
        self._ready += self._block(self._held)
        self._held = []

    def _block(self, lines: list[str]) -> list[Text]:
        if not lines:
            return []
        return _code(lines, self._fence[3]) if self._fence else self._table(lines)

    def _prose(self, line: str) -> list[Text]:
        width = self._console.width
        if _RULE.fullmatch(line):
            return [Text.assemble(("─" * width, "dim"))]
        if heading := _HEADING.match(line):
            first = later = ""
            text = _inline(heading[2])
            text.stylize("bold underline" if len(heading[1]) <= 2 else "bold")
        else:
            prefix = _prefix(line)
            margin, marker = prefix[1].replace(">", "│"), prefix[2] or ""
            first, later = margin + re.sub(r"[-*+]", "•", marker), margin + " " * len(marker)
            text = _inline(line[prefix.end() :])
        if len(first) > width // 2:
            return [Text(line)]
        rows = text.wrap(self._console, width - len(first), overflow="fold")
        margins = itertools.chain([first], itertools.repeat(later))
        return [Text.assemble(margin, row) for margin, row in zip(margins, rows, strict=False)]

    def _table(self, lines: list[str]) -> list[Text]:
        rows = [list(_cells(line)) for line in lines]
        columns = max(map(len, rows))
        # With no room for its columns, a table would lose text.
        if not _has_head(lines) or columns * 8 > self._console.width:
            return [Text(line) for line in lines]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        head, dividers, *body = [row + [""] * (columns - len(row)) for row in rows]
        for title, divider in zip(head, dividers, strict=True):
            is_right = divider.endswith(":") and not divider.startswith(":")
            table.add_column(_inline(title), justify="right" if is_right else "left", overflow="fold")
        for row in body:
            table.add_row(*map(_inline, row))
        drawn = self._console.render_lines(table, pad=False)
        return [Text.assemble(*[(part.text, part.style or "") for part in row]) for row in drawn]


def _prefix(line: str) -> re.Match[str]:
    found = _PREFIX.match(line)
    assert found  # Every part of the pattern is optional.
    return found


def _has_head(lines: list[str]) -> bool:
    dividers = list(_cells(lines[1])) if len(lines) > 1 else []
    return bool(dividers) and all(map(_DIVIDER.fullmatch, dividers))


def _cells(line: str) -> Iterator[str]:
    cells = _CELL_BORDER.split(line.strip())[1:]
    for cell in cells if cells[-1] else cells[:-1]:
        yield cell.strip().replace("\\|", "|")


def _code(lines: list[str], language: str) -> list[Text]:
    if not language:
        return [Text(line) for line in lines]
    from rich.syntax import Syntax

    # This theme has only the terminal's own colours, which suit a light background and a dark one.
    text = Syntax("", language, theme="ansi_dark", tab_size=0).highlight("\n".join(lines) + "\n")
    return list(text.split("\n", allow_blank=True))[: len(lines)]


def _inline(source: str) -> Text:
    """A line's emphasis, code and links. A link's address is shown, so its text cannot disguise it."""
    text = Text()
    opened: list[tuple[int, bool, str]] = []
    last = ""
    for token in _PARSER.parseInline(source)[0].children or ():
        if token.nesting == 1:
            # The marks of `2*3*4` and `__init__` are seldom meant as emphasis.
            is_literal = token.markup == "__" or (token.markup == "*" and last.isalnum())
            address = "" if token.markup == "autolink" else str(token.attrs.get("href", ""))
            opened.append((len(text), is_literal, address))
            text.append(token.markup if is_literal else "")
        elif token.nesting == -1:
            start, is_literal, address = opened.pop()
            if is_literal:
                text.append(token.markup)
            else:
                text.stylize(_STYLES[token.type.removesuffix("_close")], start)
            if address:
                text.append(f" ({escape_controls(address)})", "dim")
        elif token.type == "text_special" and _IN_PATH.search(text.plain[-260:]):
            text.append(token.markup)  # In a Windows path, a backslash escapes nothing.
        else:
            # The parser decodes `%1b` in a link, so its output is escaped as its input was.
            text.append(escape_controls(token.content), "cyan" if token.type == "code_inline" else None)
        last = token.content[-1:]
    return text
