"""What the command prints: text, tables and JSON records.

All output passes through here and has its control characters escaped, so that text from a model or a
provider cannot send commands to the terminal.
"""

import re
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

from llmclient import AllProvidersFailedError, Response, codec

if TYPE_CHECKING:
    from rich.console import Console


_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# JSON allows these unescaped, but they are control characters or look like a line's end to some readers.
_RAW_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029]")


def escape_controls(text: str) -> str:
    """Escape control characters, even for a pipe, since `tee` or a log can bring them to a terminal."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r\n", "\n"))


def one_line(value: object) -> str:
    """A value or an error as one line of safe text."""
    if isinstance(value, AllProvidersFailedError):
        value = f"all {len(value.errors)} providers failed: {'; '.join(map(str, value.errors))}"
    return escape_controls(" ".join(str(value).split()))


def json_line(value: Any) -> str:
    """A value as one line of JSON, with every control character escaped."""
    return _RAW_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", codec.to_text(value)) + "\n"


def write(text: str, style: str = "") -> None:
    _print(sys.stdout, escape_controls(text), style)


def notice(text: object, style: str = "dim") -> None:
    """Print one line to standard error."""
    _print(sys.stderr, f"{one_line(text)}\n", style)


def error_line(problem: object) -> None:
    """Print a problem to standard error, after the command's name."""
    notice(f"llmclient: {one_line(problem)}", "red")


def table(headings: Sequence[str], rows: Sequence[Sequence[object]], numbers: Collection[str] = ()) -> None:
    """Print a table, with the columns named in `numbers` aligned to the right.

    A pipe gets tab-separated rows with no headings. On a terminal, empty columns are left out.
    """
    cells = [["" if cell is None else one_line(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        write("".join("\t".join(row) + "\n" for row in cells))
        return
    from rich import box
    from rich.table import Table
    from rich.text import Text

    shown = [index for index in range(len(headings)) if any(row[index] for row in cells)]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index in shown:
        is_number = headings[index] in numbers
        grid.add_column(headings[index], justify="right" if is_number else "left", overflow="fold")
    colours = {"ok": "green", "failed": "red"}
    for row in cells:
        grid.add_row(*[Text(row[index], colours.get(row[index], "")) for index in shown])
    _console(sys.stdout).print(grid)


def _console(stream: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=stream, markup=False, emoji=False, highlight=False)


def _print(stream: TextIO, text: str, style: str) -> None:
    if style and stream.isatty():
        _console(stream).print(text, style=style, end="", soft_wrap=True)
    else:
        stream.write(text)
        stream.flush()


def error_record(error: Exception | None) -> dict[str, Any] | None:
    if error is None:
        return None
    return {"type": type(error).__name__, "message": str(error), "status": getattr(error, "status", None)}


def response_record(response: Response[Any]) -> dict[str, Any]:
    """A response as JSON values. Its headers are left out, because they can identify an account."""
    cost = response.cost
    return {
        "content": response.content,
        "reasoning": response.reasoning,
        "provider": response.provider,
        "model": response.model,
        "finish_reason": response.finish_reason,
        "usage": {**msgspec.structs.asdict(response.usage), "total_tokens": response.usage.total_tokens},
        "cost": None if cost is None else float(cost),
        "latency_ms": round(response.latency_ms, 1),
        "request_id": response.request_id,
        "notes": response.notes,
        "attempts": [
            {"provider": attempt.provider, "model": attempt.model, "error": error_record(attempt.error)}
            for attempt in response.attempts
        ],
    }
