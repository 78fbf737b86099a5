"""Reading CSV, TSV and Excel as a batch's rows. Every cell is text.

The header is the row that has the columns which the batch needs. That finds the separator, the sheet and the
end of any title, with no guess from the look of the data.
"""

import contextlib
import csv
import datetime
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any, BinaryIO, NamedTuple, TextIO

from llmclient import InvalidRequestError, LlmError
from llmclient.cli import terminal
from llmclient.cli.batch_rows import DEEPEST, KEYS, NOT_TEXT, Row, Template, depth_of, fold
from llmclient.extras import needs_extra

SEPARATORS = ",;\t|"
_LONGEST_CELL = 16 * 1024 * 1024
_HEADER_WITHIN = 50
_MOST_HELD = 256 * 1024 * 1024  # Of a workbook's parts that are read whole, such as its shared strings.
_MOST_UNPACKED = 2 * 1024 * 1024 * 1024


class _Fault(str):
    """What a workbook has in place of a cell's value, such as `#N/A`."""


class _Header(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _find_header(top: Iterable[list[str]], template: Template | None) -> _Header | None:
    wanted = [{"prompt"}, {"messages"}] if template is None else [set(map(fold, template.names))]
    found = [
        _Header(line, cells)
        for line, cells in enumerate(top, 1)
        if any(names <= set(map(fold, cells)) for names in wanted)
    ]
    # A title may be a column's name, alone in the first cell.
    if found and found[0].width == 1 and found[0].cells[0].strip():
        return next((header for header in found if header.width > 1), found[0])
    return next(iter(found), None)


def _no_header(name: str, top: list[list[str]], template: Template | None) -> InvalidRequestError:
    widest = max(top, key=lambda cells: sum(map(bool, cells)), default=[])
    seen = f"its columns seem to be {', '.join(repr(cell[:40]) for cell in widest[:20] if cell)}"
    if template is None:
        wanted, advice = "'prompt'", '. Name the columns to send, as in --template "Rate: {review}"'
    else:
        wanted, advice = " and ".join(map(repr, template.names)), ""
    return InvalidRequestError(
        f"{name} has no header with {wanted} in its first {_HEADER_WITHIN} rows: "
        f"{seen if any(widest) else 'it is empty'}{advice}"
    )


def _column_names(header: _Header, name: str) -> list[str]:
    cells = [cell.replace("\ufeff", "").strip() for cell in header.cells]
    seen = set()
    for cell in filter(None, cells):
        if fold(cell) in seen:
            raise InvalidRequestError(f"{name} has two columns named {cell!r}: rename one")
        seen.add(fold(cell))
    return [fold(cell) if fold(cell) in KEYS else cell for cell in cells]


def _rows(
    table: Iterable[list[str]], header: _Header, name: str, template: Template | None, is_delimited: bool
) -> Iterator[Row]:
    names = _column_names(header, name)
    named = max(at for at, key in enumerate(names, 1) if key)
    folded = [fold(cell) for cell in header.cells[:named]]
    used = {"id", "system", *(map(fold, template.names) if template else KEYS)}
    for line, cells in enumerate(table, 1):
        if "".join(cells).strip() in ("", "```"):  # A table that was copied from a chat ends with a fence.
            continue
        if line < header.line:
            terminal.notice(f"llmclient: row {line} of {name} is above the header, so it is left out")
        # Files that were joined have the header again.
        is_header = header.width > 1 and fold(cells[0]) == folded[0] and [*map(fold, cells[:named])] == folded
        if line <= header.line or is_header:
            continue
        fields: dict[str, Any] = {}
        problem = None
        for at, (key, cell) in enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1):
            if isinstance(cell, _Fault) and fold(key) in used:
                problem = f"the cell for {key!r} has no value, but {cell}"
            if key or cell.strip():
                fields[key or f"column {at}"] = None if key in KEYS and not cell.strip() else str(cell)
        if is_delimited and (len(cells) < named or any(cell.strip() for cell in cells[len(names) :])):
            problem = (
                f"the row has {len(cells)} cells and the header has {len(names)}: "
                "give every cell, and put quotes round one that holds a separator or a line break"
            )
        elif template is None and fields.get("messages") is not None:
            messages = None
            with contextlib.suppress(ValueError, RecursionError):
                messages = json.loads(fields["messages"])
            if isinstance(messages, list) and depth_of(messages) <= DEEPEST:
                fields["messages"] = messages
            else:
                problem = "the cell for 'messages' is not a list of messages in JSON"
        yield Row(line, fields, problem)


# CSV and TSV


def split_cells(lines: Iterable[str], separator: str, **options: Any) -> Iterator[list[str]]:
    csv.field_size_limit(_LONGEST_CELL)
    return csv.reader(lines, delimiter=separator, **options)


def read_delimited(text: TextIO, name: str, template: Template | None, usual: str) -> Iterator[Row]:
    """`usual` is the separator of a table with one column, whose header cannot show it."""

    def lines() -> Iterator[str]:
        text.seek(0)
        for number, line in enumerate(text, 1):
            if NOT_TEXT.search(line):
                raise InvalidRequestError(
                    f"line {number} of {name} is not {text.encoding.removesuffix('-sig').upper()} text: "
                    "save the file as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16"
                )
            line = line.lstrip("\ufeff")
            if line != "\x1a":  # Old Windows programs end a file so.
                yield line

    def top(separator: str, is_spaced: bool) -> list[list[str]]:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):  # Under the right separator, it is met again and reported.
            rows += itertools.islice(
                split_cells(lines(), separator, skipinitialspace=is_spaced), _HEADER_WITHIN
            )
        return rows

    tops = {separator: top(separator, True) for separator in dict.fromkeys(usual + SEPARATORS)}
    headers = {key: header for key, rows in tops.items() if (header := _find_header(rows, template))}
    if not headers:
        likeliest = max(tops.values(), key=lambda rows: len(next(filter(any, rows), [])))
        raise _no_header(name, likeliest, template)
    separator = max(headers, key=lambda key: (headers[key].width, len(headers[key].cells)))
    header = headers[separator]
    # Spaces after a separator are part of the cell, unless the header has them too.
    is_spaced = top(separator, False)[header.line - 1 : header.line] != [header.cells]

    def table() -> Iterator[list[str]]:
        done = 0
        try:
            for cells in split_cells(lines(), separator, skipinitialspace=is_spaced, strict=True):
                done += 1
                yield [cell.rstrip(" ") for cell in cells] if is_spaced else cells
        except csv.Error as error:
            raise InvalidRequestError(
                f"row {done + 1} of {name} cannot be read ({error}): "
                'a cell that starts with a quote must end with one, and a quote inside it is written ""'
            ) from None

    return _rows(table(), header, name, template, is_delimited=True)


# Excel


def read_workbook(file: BinaryIO, name: str, template: Template | None, sheet: str | None) -> Iterator[Row]:
    with needs_extra("cli", "Reading Excel"):
        import openpyxl

    def load(values: bool) -> Any:
        book = openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)
        stack.callback(book.close)
        return book

    def table(page: Any) -> Iterator[list[str]]:
        return _sheet_cells(page, lambda: load(values=False)[page.title])

    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # They are about what it could not save again.
        try:
            _check_size(file, name)
            pages = _sheets(load(values=True).worksheets, name, sheet)
            tops = {page: list(itertools.islice(table(page), _HEADER_WITHIN)) for page in pages}
            headers = {page: header for page in pages if (header := _find_header(tops[page], template))}
            if not headers:
                raise _no_header(name, [cells for top in tops.values() for cells in top], template)
            if len(headers) > 1:
                titles = ", ".join(repr(page.title) for page in headers)
                raise InvalidRequestError(f"{name} has rows in the sheets {titles}: choose one with --sheet")
            [(page, header)] = headers.items()
            yield from _rows(table(page), header, name, template, is_delimited=False)
        except LlmError:
            raise
        except Exception as error:  # openpyxl has no error of its own for a damaged file.
            raise InvalidRequestError(
                f"{name} cannot be read as an Excel workbook ({error}): save it as .xlsx or as CSV"
            ) from None


def _check_size(file: BinaryIO, name: str) -> None:
    with zipfile.ZipFile(file) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
    held = sum(part.file_size for part in parts if "/worksheets/" not in part.filename)
    if held > _MOST_HELD or sum(part.file_size for part in parts) > _MOST_UNPACKED:
        raise InvalidRequestError(f"{name} unpacks to over 256 MiB of text or 2 GiB in all: save it as CSV")


def _sheets(pages: list[Any], name: str, wanted: str | None) -> list[Any]:
    if wanted is None:
        return [page for page in pages if page.sheet_state == "visible"]
    if found := [page for page in pages if page.title.casefold() == wanted.casefold()]:
        return found
    raise InvalidRequestError(
        f"{name} has no sheet {wanted!r}: it has {', '.join(repr(page.title) for page in pages)}"
    )


def _sheet_cells(page: Any, with_formulas: Callable[[], Any]) -> Iterator[list[str]]:
    """A formula that was never worked out looks empty, so a second reading is begun if a cell may be one."""
    from openpyxl.cell.read_only import EMPTY_CELL

    def read(page: Any) -> Iterator[tuple[int, Any]]:
        page.reset_dimensions()  # Some programs write a wrong size, which would cut the rows short.
        return enumerate(page.iter_rows())

    formulas = None
    for number, row in read(page):
        cells = [_cell_text(cell) for cell in row]
        if any(cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n" for cell in row):
            formulas = formulas or read(with_formulas())
            for at, cell in enumerate(next(same for line, same in formulas if line == number)):
                if cell.data_type == "f" and row[at].value is None and row[at].data_type == "n":
                    cells[at] = _Fault("a formula that was never worked out: open the workbook and save it")
        yield cells


def _cell_text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str() if cell.data_type == "e":
            return _Fault(value)
        case str():
            return value.replace("_x000D_", "\r").replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float():
            return _number_text(value, cell.number_format or "")
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(value)


def _number_text(value: float, style: str) -> str:
    """The whole value, with the zeros that its format puts in front, or as the percentage that is shown."""
    number = Decimal(value) if isinstance(value, int) else Decimal(f"{value:.15g}")  # Excel keeps 15 digits.
    style = style.partition(";")[0]
    if "%" in re.sub(r'"[^"]*"|\\.', "", style):
        return f"{(number * 100).normalize():f}%"
    # A mask for codes, such as 000, 00000-0000 or "A-"000.
    if number >= 0 and number == int(number) and re.fullmatch(r'(0|[- ]|\\.|"[^"]*")+', style):
        parts = re.findall(r'(0)|\\?([^"])|"([^"]*)"', style)
        places = sum(bool(zero) for zero, _, _ in parts)
        digits = list(f"{int(number):0{places}d}")
        digits[: len(digits) - places + 1] = ["".join(digits[: len(digits) - places + 1])]
        return "".join(digits.pop(0) if zero else mark + quoted for zero, mark, quoted in parts)
    return f"{number:f}"
