"""Opening a batch's input, telling its format, and reading the two kinds of JSON."""

import codecs
import contextlib
import io
import json
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, BinaryIO

from llmclient import InvalidRequestError, to_messages
from llmclient.cli.batch_rows import DEEPEST, NOT_TEXT, Row, Template, depth_of
from llmclient.cli.batch_tables import read_delimited, read_workbook
from llmclient.cli.schema import unique_keys
from llmclient.extras import needs_extra

_PEEK = 1024 * 1024
_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".xlsx": "xlsx"}
_FIRST_MESSAGE = re.compile(r'\[\s*\{[^{]*"(role|content)"\s*:')


class Input:
    """A file, or a copy of what was piped in. `identity` is its status before any copy was made."""

    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self.name = "standard input" if path == "-" else path
        file: BinaryIO = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
        self.identity = os.fstat(file.fileno())
        if path == "-" or not stat.S_ISREG(self.identity.st_mode):  # A pipe can be read only once.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(pipe, file)
            file.flush()
        self._file, self._suffix = file, os.path.splitext(path)[1].lower()
        self._opened = self._version()

    def has_changed(self) -> bool:
        return self._version() != self._opened

    def rows(
        self, kind: str | None, template: Template | None, sheet: str | None, encoding: str | None
    ) -> Iterator[Row]:
        """Read it in this format, or in the one that it seems to have.

        Raises `InvalidRequestError` for a fault that is not confined to one row.
        """
        kind = kind or self._kind(template)
        if sheet is not None and kind != "xlsx":
            raise InvalidRequestError(f"--sheet is for an Excel workbook, and {self.name} is not one")
        if encoding is not None and kind not in ("csv", "tsv"):
            raise InvalidRequestError(f"--encoding is for CSV and TSV, and {self.name} is neither")
        self._file.seek(0)
        if kind == "xlsx":
            yield from read_workbook(self._file, self.name, template, sheet)
        elif kind == "json":
            yield from self._items()
        elif kind == "jsonl":
            yield from self._lines()
        else:
            with self._text(encoding or self._marked_encoding()) as text:
                yield from read_delimited(text, self.name, template, "\t" if kind == "tsv" else ",")

    def _version(self) -> tuple[int, int, int]:
        now = os.fstat(self._file.fileno())
        return now.st_size, now.st_mtime_ns, now.st_nlink  # An editor that saves a new file unlinks this one.

    @contextlib.contextmanager
    def _text(self, encoding: str = "utf-8-sig") -> Iterator[io.TextIOWrapper]:
        self._file.seek(0)
        try:
            text = io.TextIOWrapper(self._file, encoding, "surrogateescape")
        except LookupError:
            raise InvalidRequestError(f"{encoding!r} is not an encoding, as cp1252 and utf-16 are") from None
        try:
            yield text
        except UnicodeError:
            raise InvalidRequestError(f"{self.name} is not {encoding} text") from None
        finally:
            if not self._file.closed:
                text.detach()

    def _marked_encoding(self) -> str:
        """Excel's "Unicode Text" and PowerShell's files are UTF-16, and begin with a mark that says so."""
        self._file.seek(0)
        start = self._file.read(4)
        is_utf16 = start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) and start != codecs.BOM_UTF32_LE
        return "utf-16" if is_utf16 else "utf-8-sig"

    def _kind(self, template: Template | None) -> str:
        """The content has a say, since JSON Lines may be in a file of any name."""
        self._file.seek(0)
        if (start := self._file.read(4)) == b"PK\3\4":
            return "xlsx"
        if start == b"\xd0\xcf\x11\xe0":
            raise InvalidRequestError(
                f"{self.name} is an old Excel file, or has a password: save it as plain .xlsx or as CSV"
            )
        with self._text(encoding := self._marked_encoding()) as text:
            lines = filter(None, map(_stripped, iter(lambda: text.readline(_PEEK), "")))
            first, second = next(lines, ""), next(lines, "")
        parsed = _parse_line(1, first)
        if self._suffix in _SUFFIXES and not isinstance(parsed.value, dict | list):
            return _SUFFIXES[self._suffix]
        if self._suffix == ".txt" and parsed.problem and "\t" in first and first[0] not in "{[":
            return "tsv"  # Excel gives this name to its tab-delimited text.
        if not first.startswith("[") or encoding == "utf-16":
            return "jsonl"
        # The first line is either a list of messages or the start of an array of rows.
        if parsed.value is not None:
            return "jsonl" if second or (template is None and _is_conversation(parsed.value)) else "json"
        is_named_lines = self._suffix in (".jsonl", ".ndjson") and first != "["
        return "jsonl" if is_named_lines or (template is None and _FIRST_MESSAGE.match(first)) else "json"

    def _lines(self) -> Iterator[Row]:
        has_begun = False  # Some line was JSON.
        with self._text() as text:
            for number, line in enumerate(text, 1):
                if not (line := _stripped(line)):
                    continue
                if not has_begun and (
                    line in ("[", "{") or line.startswith(("\udcff\udcfe", "\udcfe\udcff"))
                ):
                    raise InvalidRequestError(
                        f"{self.name} must be JSON Lines in UTF-8, with one prompt on each line, or a JSON "
                        f"array with nothing round it, and line {number} fits neither"
                    )
                row = _parse_line(number, line)
                has_begun = has_begun or row.problem is None
                if not has_begun and line[0] not in '{["':
                    row = row._replace(problem=f"{row.problem}. For a table, add --input-format csv")
                yield row

    def _items(self) -> Iterator[Row]:
        with needs_extra("cli", "Reading a JSON array"):
            import ijson  # type: ignore[import-untyped]

        self._file.seek(3 if self._file.read(3) == codecs.BOM_UTF8 else 0)
        # `ijson.items` would hide a repeated key, and its memory grows with the square of the depth.
        events = ijson.basic_parse(self._file)
        number, builder, problem = 1, ijson.ObjectBuilder(), None
        keys: list[set[str]] = []  # Those of each object or array that is open.
        try:
            if next(events)[0] != "start_array":
                raise InvalidRequestError(f"{self.name} is not a JSON array")
            for event, value in events:
                if event == "map_key":
                    problem = f"the key {value!r} is there twice" if value in keys[-1] else problem
                    keys[-1].add(value)
                elif event in ("start_map", "start_array"):
                    keys.append(set())
                    if len(keys) > DEEPEST:
                        raise InvalidRequestError(f"item {number} of {self.name} is nested too deeply")
                elif event in ("end_map", "end_array"):
                    if not keys:
                        continue  # The array has ended. Reading on finds anything that follows it.
                    keys.pop()
                builder.event(event, float(value) if isinstance(value, Decimal) else value)
                if not keys:
                    yield Row(number, builder.value, problem)
                    number, builder, problem = number + 1, ijson.ObjectBuilder(), None
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            if isinstance(error, InvalidRequestError):
                raise
            said = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            reason = said.partition("(right here)")[0]
            raise InvalidRequestError(
                f"{self.name} is not a JSON array in UTF-8, at item {number}: {reason:.200}"
            ) from None


def _stripped(line: str) -> str:
    return line.lstrip("\ufeff").strip()  # Files that were joined have a byte-order mark at each join.


def _is_conversation(value: Any) -> bool:
    """Whether it holds messages and not rows. One bad message does not make rows of the others."""
    with contextlib.suppress(InvalidRequestError):
        return bool(to_messages(value))
    return any(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value)


# pandas writes NaN for an empty cell.
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode
_decode_unique = json.JSONDecoder(parse_constant=lambda _: None, object_pairs_hook=unique_keys).decode


def _parse_line(number: int, text: str) -> Row:
    if NOT_TEXT.search(text):
        return Row(number, None, "the line is not UTF-8 text: save the file as UTF-8")
    try:
        try:
            row = Row(number, _decode_unique(text))
        except ValueError as error:
            # A line with a repeated key keeps its value, since a result file may have its fingerprint.
            row = Row(number, _decode(text), str(error))
    except json.JSONDecodeError as error:
        return Row(
            number, None, f"the line is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        )
    except (ValueError, RecursionError):
        return Row(number, None, "the line has too long a number, or is nested too deeply")
    return row if depth_of(row.value) <= DEEPEST else Row(number, None, "the line is nested too deeply")
