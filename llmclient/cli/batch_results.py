"""A batch's output, as JSON Lines or as a table.

Each result holds its row's number and fingerprint. So the file alone says which rows are answered, wherever
it has been copied to, and a row whose result was deleted is asked again.
"""

import contextlib
import csv
import io
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

from llmclient import InvalidRequestError, codec
from llmclient.cli import terminal
from llmclient.cli.batch_rows import NOT_TEXT
from llmclient.cli.batch_tables import SEPARATORS, split_cells
from llmclient.extras import needs_extra
from llmclient.files import atomic_write

_JSON_START = b'{"line":'
MOST_COLUMNS = 1000


class Answer(NamedTuple):
    """An answer in the file."""

    line: int
    fingerprint: str
    stored: Any  # What its format needs in order to write it again.


class _NotResults(Exception):
    """The argument is the number of a line that a batch cannot have written."""


class Format(Protocol):
    is_tidy: bool  # `answers` found nothing else in the file, and more can be appended.

    def answers(self, file: IO[bytes]) -> Iterator[Answer]: ...
    def heading(self) -> str: ...
    def again(self, answer: Answer) -> bytes: ...
    def text(self, record: dict[str, Any]) -> str: ...


class JsonLines:
    is_tidy = True

    def answers(self, file: IO[bytes]) -> Iterator[Answer]:
        for number, text in enumerate(file, 1):
            try:
                record = json.loads(text)
            except (ValueError, RecursionError):
                is_cut = not text.endswith(b"\n") and _JSON_START.startswith(text[: len(_JSON_START)])
                if text.strip() and not is_cut:
                    raise _NotResults(number) from None
                self.is_tidy = False
                continue
            match record:
                case {"line": int(line), "fingerprint": str(fingerprint), "error": error} if 0 < line < 2**62:
                    self.is_tidy &= error is None and text.endswith(b"\n")
                    if error is None:
                        yield Answer(line, fingerprint, text)
                case _:
                    raise _NotResults(number)

    def heading(self) -> str:
        return ""

    def again(self, answer: Answer) -> bytes:
        return bytes(answer.stored.rstrip()) + b"\n"

    def text(self, record: dict[str, Any]) -> str:
        return terminal.json_line(record)


_FACTS = ("error", "finish_reason", "provider", "model", "input_tokens", "output_tokens", "cost")
# The letter in front keeps a spreadsheet from taking it for a number.
_FINGERPRINT = re.compile(r"f[0-9a-f]{16}")
_FORMULA = re.compile(r"\t|[\s\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?")


class Table:
    """CSV or TSV, with a column for each of the input's extra keys and each of the schema's properties."""

    is_tidy = False

    def __init__(self, separator: str, extra: Iterable[str], schema: dict[str, Any] | None) -> None:
        self._separator = separator
        self._outputs = {key: _cell(f"output.{key}") for key in (schema or {}).get("properties", ())}
        own = ["content", *(["output"] if schema is not None else []), *self._outputs.values(), *_FACTS]
        self._extra: dict[str, str] = {}
        taken = {"line", "id", "fingerprint", *own}
        for key in extra:
            column = _cell(key)
            while column in taken:
                column = f"input.{column}"
            taken.add(column)
            self._extra[key] = column
        if len(self._extra) > MOST_COLUMNS:
            raise InvalidRequestError(f"the input has over {MOST_COLUMNS:,} keys: write JSON Lines instead")
        self._columns = ["line", "id", *self._extra.values(), *own, "fingerprint"]

    def answers(self, file: IO[bytes]) -> Iterator[Answer]:
        """The file may have been through a spreadsheet: sorted, with more columns or another separator."""
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
        try:
            if first := text.readline():
                yield from self._answers(text, *self._adopt_header(first))
        finally:
            if not file.closed:
                text.detach()

    def _adopt_header(self, first: str) -> tuple[list[str], str]:
        for separator in SEPARATORS:
            with contextlib.suppress(csv.Error):
                header = next(split_cells([first], separator))
                if {"line", "error", "fingerprint"} <= set(header) and len(set(header)) == len(header):
                    added = [column for column in self._columns if column not in header]
                    self._columns, self._separator = header + added, separator
                    self.is_tidy = not added and first.endswith("\n")
                    return header, separator
        raise _NotResults(1)

    def _answers(self, text: IO[str], header: list[str], separator: str) -> Iterator[Answer]:
        raw: list[str] = []  # The lines of the record that is being read.
        rows, number = split_cells((raw.append(line) or line for line in text), separator, strict=True), 2  # type: ignore[func-returns-value]
        while True:
            try:
                cells = next(rows)
            except StopIteration:
                return
            except csv.Error:
                cells = ["?"]
            whole = "".join(raw)
            fields = dict(zip(header, cells, strict=False))
            is_result = (
                len(cells) == len(header)
                and re.fullmatch(r"[1-9][0-9]{0,17}", fields["line"])
                and _FINGERPRINT.fullmatch(fields["fingerprint"])
                and not NOT_TEXT.search(whole)
            )
            is_answer = bool(is_result) and not fields["error"]
            self.is_tidy &= is_answer and whole.endswith("\n")
            if is_answer:
                yield Answer(int(fields["line"]), fields["fingerprint"][1:], fields)
            elif not is_result and any(cells) and not _is_cut(whole, text):
                raise _NotResults(number)
            number += len(raw)
            raw.clear()

    def heading(self) -> str:
        return self._row(map(_cell, self._columns))

    def again(self, answer: Answer) -> bytes:
        return self._row(_cell(answer.stored.get(column)) for column in self._columns).encode()

    def text(self, record: dict[str, Any]) -> str:
        error, output = record["error"], record.get("output")
        fields = {
            **record,
            **record.get("usage", {}),
            "error": error and f"{error['type']}: {error['message']}",
            "fingerprint": "f" + record["fingerprint"],
        }
        extra = record.get("extra", {})
        fields |= {column: extra.get(key) for key, column in self._extra.items()}
        if isinstance(output, dict):
            fields |= {column: output.get(key) for key, column in self._outputs.items()}
        return self._row(_cell(fields.get(column)) for column in self._columns)

    def _row(self, cells: Iterable[str]) -> str:
        # With every cell in quotes, a program that splits at other separators too makes no new cells.
        csv.writer(text := io.StringIO(), delimiter=self._separator, quoting=csv.QUOTE_ALL).writerow(cells)
        return text.getvalue()


def _is_cut(record: str, rest: IO[str]) -> bool:
    """Whether this is the start of a last row, which a kill kept from being written whole."""
    has_ended = record.endswith("\r\n") or re.search(r'f[0-9a-f]{16}"?\r?\n', record)
    return bool(re.match(r'"([0-9]+"|[0-9]*$)', record)) and not has_ended and not rest.read(1)


def _cell(value: Any) -> str:
    """A value as a cell that no spreadsheet takes for a formula."""
    text = "" if value is None else value if isinstance(value, str) else codec.to_text(value)
    text = terminal.escape_controls(text if text.isascii() else codec.fix_surrogates(text))
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


class Output:
    """Standard output, where there is no earlier run to resume."""

    journal: str | None = None

    def __init__(self, format: Format) -> None:
        self._format = format

    def answers(self) -> Iterator[Answer]:
        """Those that earlier runs left. Raises `InvalidRequestError` if the output holds anything else."""
        return iter(())

    def begin(self) -> None:
        """Prepare for writing. The output is not changed before this is called."""
        terminal.write(self._format.heading())

    def add(self, record: dict[str, Any]) -> None:
        terminal.write(self._format.text(record))

    def sync(self) -> None:
        """Wait for the disk."""


class OutputFile(Output):
    def __init__(self, format: Format, path: str, stack: contextlib.ExitStack, is_dry: bool) -> None:
        super().__init__(format)
        self._path, self._stack = path, stack
        self.journal = os.path.realpath(path) + ".journal"
        if not is_dry:
            self._file = self._open_locked(path, "a+b")
        elif os.path.exists(path):
            self._file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
        else:
            self._file = io.BytesIO()

    def answers(self) -> Iterator[Answer]:
        self._file.seek(0)
        try:
            yield from self._format.answers(self._file)
        except _NotResults as found:
            raise InvalidRequestError(
                f"line {found} of {self._path} is not a batch's result in UTF-8, so the file is left as it "
                "is: mend that line, or name another output"
            ) from None

    def begin(self) -> None:
        """Drop the failures, which are about to be tried again, and a result that a kill cut short."""
        if self._format.is_tidy:
            return
        real = Path(os.path.realpath(self._path))
        with atomic_write(real) as temporary:
            # The new file is locked before it takes the old one's name, so no other run can get in between.
            tidied = self._open_locked(temporary, "wb")
            if heading := self._format.heading():
                tidied.write(heading.encode("utf-8-sig"))  # Without the mark, Excel misreads the text.
            tidied.writelines(map(self._format.again, self.answers()))
            tidied.flush()
            shutil.copymode(real, temporary)
        self._file = tidied

    def add(self, record: dict[str, Any]) -> None:
        self._file.write(self._format.text(record).encode())
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def _open_locked(self, path: str | Path, mode: str) -> IO[bytes]:
        """Open a file and lock it until it is closed, since two runs would answer every row twice."""
        with needs_extra("cli", "The command"):
            from filelock import lock_descriptor

        file = self._stack.enter_context(open(path, mode))  # noqa: SIM115
        if not lock_descriptor(file.fileno(), blocking=False):
            raise InvalidRequestError(f"another batch is writing {self._path}")
        return file


def check_output(path: str | None, source: os.stat_result) -> None:
    """Raises `InvalidRequestError` if it is no file, or is the input, whose status is `source`."""
    with contextlib.suppress(FileNotFoundError):
        target = os.fstat(1) if path is None else os.stat(path)
        if stat.S_ISREG(target.st_mode) and os.path.samestat(target, source):
            raise InvalidRequestError("the output is the input file: name another output")
        if path is not None and not stat.S_ISREG(target.st_mode):
            raise InvalidRequestError(f"{path} is not a file: leave out --output to print the results")


def output_kind(path: str | None) -> str:
    """The format that a file was begun in, or else the one that its name suggests."""
    if path is None:
        return "jsonl"
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        start = file.read(64).removeprefix(b"\xef\xbb\xbf")
        if start.startswith(b"{"):
            return "jsonl"
        if re.match(rb'"?line"?[,;\t]', start):
            return "csv"  # Its header gives the separator.
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".xlsx", ".xls"):
        raise InvalidRequestError("results cannot be written as a workbook: name a .csv, which Excel opens")
    return suffix[1:] if suffix in (".csv", ".tsv") else "jsonl"
