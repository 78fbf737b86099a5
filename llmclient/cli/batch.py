"""`llmclient batch`: answer each line of a JSON Lines file.

The output file is the only record of progress. Each result holds its input's line number and a fingerprint
of the prompt, so a later run can skip what was answered and notice an input that has changed.
"""

import asyncio
import contextlib
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, BinaryIO, NamedTuple

import typer

from llmclient import (
    Attempt,
    ChatMessage,
    InvalidRequestError,
    LlmClient,
    LlmError,
    Options,
    Prompt,
    ProviderError,
    Response,
    to_messages,
)
from llmclient.calls.progress import Spend, open_bar
from llmclient.cli import options, terminal
from llmclient.cli.terminal import error_record, response_record
from llmclient.core.settings import nearest
from llmclient.extras import needs_extra
from llmclient.files import atomic_write

if TYPE_CHECKING:
    from tqdm import tqdm

_KEYS = ("id", "prompt", "messages", "system")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")

_START = b'{"line":'


class Row(NamedTuple):
    """One line of the input."""

    line: int  # From 1.
    value: Any
    problem: str | None  # Why it is not JSON.

    def fingerprint(self, system: str | None) -> str:
        """A hash of what the line asks, which ignores spacing and the order of keys."""
        return hashlib.sha256(json.dumps([self.value, system], sort_keys=True).encode()).hexdigest()[:16]

    def labels(self) -> dict[str, Any]:
        """The line's `id` and extra keys, which are copied to its result."""
        fields = self.value if isinstance(self.value, dict) else {}
        extra = {key: value for key, value in fields.items() if key not in _KEYS}
        return {"id": fields.get("id"), **({"extra": extra} if extra else {})}

    def prompt(self) -> list[ChatMessage]:
        """The line's messages. Raises `InvalidRequestError` if it is not a valid prompt."""
        if self.problem is not None:
            raise InvalidRequestError(self.problem)
        fields = self.value if isinstance(self.value, dict) else {"prompt": self.value}
        for key in fields.keys() - _KEYS:
            # An option is refused. If it were copied to the result, it would seem to have been applied.
            if key == "model" or key in Options.__annotations__:
                raise InvalidRequestError(f"{key!r} cannot be set for one line: set it for the whole batch")
            near = nearest(key.strip().lower(), _KEYS[1:], cutoff=0.8)
            if near is not None and near not in fields:
                raise InvalidRequestError(f"unknown key {key!r}; did you mean {near!r}?")
        given = [fields[key] for key in ("prompt", "messages") if fields.get(key) is not None]
        if len(given) != 1:
            raise InvalidRequestError('a line needs either "prompt" or "messages"')
        if not isinstance(system := fields.get("system"), str | None):
            raise InvalidRequestError('"system" must be a string')
        return [*([ChatMessage("system", system)] if system else []), *to_messages(given[0])]


class Rows:
    """The input's lines, which can be read many times in constant memory.

    `identity` is the status of the file or pipe as it was given, before any copy was made.
    """

    def __init__(self, name: str, file: BinaryIO, identity: os.stat_result) -> None:
        self.name = name
        self.identity = identity
        self._text = io.TextIOWrapper(file, "utf-8", "surrogateescape")
        self._opened = self._version()

    def __iter__(self) -> Iterator[Row]:
        self._text.seek(0)
        is_first = True
        for number, line in enumerate(self._text, 1):
            # Files that were joined have a byte-order mark at each join.
            if not (text := line.lstrip("\ufeff").strip()):
                continue
            if is_first and (text == "[" or line.startswith(("\udcff\udcfe", "\udcfe\udcff"))):
                raise InvalidRequestError(f"{self.name} must be JSON Lines in UTF-8: one prompt on each line")
            is_first = False
            yield _parse_row(number, text)

    def has_changed(self) -> bool:
        return self._version() != self._opened

    def _version(self) -> tuple[int, int, int]:
        now = os.fstat(self._text.fileno())
        return now.st_size, now.st_mtime_ns, now.st_nlink  # An editor that saves a new file unlinks this one.


def _parse_row(number: int, text: str) -> Row:
    if _NOT_TEXT.search(text):
        return Row(number, None, "the line is not UTF-8 text: save the file as UTF-8")
    try:
        # pandas writes NaN for an empty cell.
        value = json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        return Row(
            number, None, f"the line is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        )
    except (ValueError, RecursionError):
        return Row(number, None, "the line has too long a number, or is nested too deeply")
    if _depth(value) > 100:  # A deeper value would overflow the stack when it is written.
        return Row(number, None, "the line is nested too deeply")
    return Row(number, value, None)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [
        item
        for holder in level
        if isinstance(holder, dict | list)
        for item in (holder.values() if isinstance(holder, dict) else holder)
    ]:
        depth += 1
    return depth


@contextlib.contextmanager
def open_rows(path: str) -> Iterator[Rows]:
    with contextlib.ExitStack() as stack:
        file: BinaryIO = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        identity = os.fstat(file.fileno())
        if path == "-" or not stat.S_ISREG(identity.st_mode):  # A pipe can be read only once.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.flush()
        yield Rows("standard input" if path == "-" else path, file, identity)


class Results:
    """Writes results to standard output, where there is no earlier run to resume."""

    def fingerprint(self, line: int) -> str | None:
        """The fingerprint that was saved with this line's answer, or None if it has no answer."""
        return None

    def first_after(self, line: int) -> int | None:
        """The number of the next line that has an answer, or None."""
        return None

    def begin(self) -> None:
        """Prepare for writing. The output is not changed before this is called."""

    def add(self, record: dict[str, Any]) -> None:
        terminal.write(terminal.json_line(record))


class ResultFile(Results):
    """Appends results to a file, and indexes the answers that earlier runs left in it."""

    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        import sqlite3  # Imported here so that the other commands start sooner.

        self._path, self._stack = path, stack
        self._file = self._open_locked(path, "a+b")
        # SQLite keeps a database with no name in a temporary file, so memory use stays constant.
        self._index = stack.enter_context(contextlib.closing(sqlite3.connect("")))
        self._index.execute("CREATE TABLE answered (line INTEGER PRIMARY KEY, fingerprint TEXT)")
        self._is_clean = True
        for text, record in self._read():
            if record is not None and record["error"] is None:
                self._index.execute(
                    "REPLACE INTO answered VALUES (?, ?)", (record["line"], record["fingerprint"])
                )
            if record is None or record["error"] is not None or not text.endswith(b"\n"):
                self._is_clean = False

    def fingerprint(self, line: int) -> str | None:
        found = self._index.execute("SELECT fingerprint FROM answered WHERE line = ?", (line,)).fetchone()
        return found[0] if found else None

    def first_after(self, line: int) -> int | None:
        [found] = self._index.execute("SELECT min(line) FROM answered WHERE line > ?", (line,)).fetchone()
        return None if found is None else int(found)

    def begin(self) -> None:
        """Drop the failures, which are about to be tried again, and a line that a kill cut short."""
        if self._is_clean:
            return
        real = Path(os.path.realpath(self._path))
        with atomic_write(real) as temporary:
            # The new file is locked before it takes the old one's name, so no other run can get in between.
            cleaned = self._open_locked(temporary, "wb")
            for text, record in self._read():
                if record is not None and record["error"] is None:
                    cleaned.write(text.rstrip() + b"\n")
            cleaned.flush()
            shutil.copymode(real, temporary)
        self._file = cleaned

    def add(self, record: dict[str, Any]) -> None:
        self._file.write(terminal.json_line(record).encode())
        self._file.flush()

    def _open_locked(self, path: str | Path, mode: str) -> IO[bytes]:
        """Open a file and lock it until it is closed, since two runs would answer every line twice."""
        with needs_extra("cli", "The command"):
            from filelock import lock_descriptor

        file = self._stack.enter_context(open(path, mode))  # noqa: SIM115
        if not lock_descriptor(file.fileno(), blocking=False):
            raise InvalidRequestError(f"another batch is writing {self._path}")
        return file

    def _read(self) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
        """Each line and its record, which is None for a blank line and for an unfinished last one."""
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            record = _parse_result(text)
            is_cut = not text.endswith(b"\n") and _START.startswith(text[: len(_START)])
            if record is None and text.strip() and not (is_cut and not _is_json(text)):
                raise InvalidRequestError(
                    f"line {number} of {self._path} is not a batch's result, so the file is left as it is: "
                    "mend that line, or name another output"
                )
            yield text, record


def _parse_result(text: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        match record := json.loads(text):
            case {"line": int(line), "fingerprint": str(), "error": _} if 0 < line < 2**63:
                return dict(record)
    return None


def _is_json(text: bytes) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    return False


@contextlib.contextmanager
def open_results(path: str | None, source: os.stat_result) -> Iterator[Results]:
    """Open the output. `source` is the status of the input, which must never be written to."""
    to_stdout = path in (None, "-")
    with contextlib.suppress(FileNotFoundError):
        target = os.fstat(1) if to_stdout else os.stat(str(path))
        if stat.S_ISREG(target.st_mode) and os.path.samestat(target, source):
            raise InvalidRequestError("the output is the input file: name another output")
        if not to_stdout and not stat.S_ISREG(target.st_mode):
            raise InvalidRequestError(f"{path} is not a file: leave out --output to print the results")
    with contextlib.ExitStack() as stack:
        yield Results() if to_stdout else ResultFile(str(path), stack)


class BatchProgress:
    """Counts a batch's results, for the progress bar and the final summary."""

    def __init__(self, total: int, earlier: int) -> None:
        self.total, self.earlier = total, earlier
        self.answered = self.failed = 0
        self.incomplete = 0  # Answers that were cut at the token limit, or refused.
        self._first_failure: tuple[int, str] | None = None
        self._spend = Spend()
        self._bar: tqdm[Any] | None = None

    def add(self, line: int, attempts: tuple[Attempt, ...], error: Exception | None) -> None:
        if error is None:
            self.answered += 1
        else:
            self.failed += 1
            failure = (line, terminal.one_line(error))
            self._first_failure = min(self._first_failure or failure, failure)
        self._spend.add(attempts)
        if self._bar is not None:
            self._bar.set_postfix_str(self._details().removeprefix(", "), refresh=False)
            self._bar.update()

    def counts(self) -> str:
        earlier = f" ({self.earlier:,} by an earlier run)" if self.earlier else ""
        return f"{self.earlier + self.answered:,} of {self.total:,} answered{earlier}{self._details()}"

    def summary(self) -> str:
        text = self.counts()
        if self._first_failure is not None:
            text += "; line {}: {}".format(*self._first_failure)
        return text

    def _details(self) -> str:
        failed = f", {self.failed:,} failed" if self.failed else ""
        spent = f", {self._spend}" if self._spend.dollars else ""
        incomplete = f", {self.incomplete:,} cut short or refused" if self.incomplete else ""
        return incomplete + failed + spent

    @contextlib.contextmanager
    def bar(self) -> Iterator[None]:
        """Show a bar for as long as the block lasts."""
        # With no minimum interval, the last result before a long wait is drawn too.
        with open_bar(self.total, initial=self.earlier, leave=False, mininterval=0) as self._bar:
            yield


def batch(
    file: Annotated[str, typer.Argument(metavar="INPUT", help="JSON Lines. - is standard input.")],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where results go. A rerun resumes it."),
    ] = None,
    provider: options.Providers = None,
    config: options.Config = None,
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="Calls at once.")] = 8,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    reasoning: options.Reasoning = None,
    timeout: options.Timeout = None,
) -> None:
    """Answer each line of a JSON Lines file. Run it again to resume, and to retry failures."""
    client = options.make_client(provider, config)
    settings = options.call_options(system, max_tokens, temperature, reasoning, timeout)
    with open_rows(file) as rows, open_results(output, rows.identity) as results:
        job = _Job(rows, results, system)
        has_bar = sys.stderr.isatty() and (output not in (None, "-") or not sys.stdout.isatty())
        with job.progress.bar() if has_bar else contextlib.nullcontext():
            refusal = asyncio.run(job.run(client, concurrency, settings))
        if rows.has_changed():
            raise InvalidRequestError(f"{rows.name} changed while it was being read: run the batch again")
    if refusal is not None:
        advice = "" if output in (None, "-") else " Mend that, and run the same command to resume."
        terminal.error_line(
            f"stopped, since no provider's key or account works: {terminal.one_line(refusal)}. "
            f"{job.progress.counts()}.{advice}"
        )
        raise typer.Exit(1)
    if job.progress.failed:
        terminal.error_line(job.progress.summary())
        raise typer.Exit(1)
    terminal.notice(job.progress.summary())


class _Job:
    """One run of a batch, which sends the lines that have no answer yet."""

    def __init__(self, rows: Rows, results: Results, system: str | None) -> None:
        self._rows, self._results, self._system = rows, results, system
        self._in_flight: dict[int, Row] = {}
        total = earlier = 0
        # The whole input is checked before anything is sent or written.
        for _, is_answered in self._rows_with_status():
            total += 1
            earlier += is_answered
        self.progress = BatchProgress(total, earlier)

    async def run(
        self, client: LlmClient, concurrency: int, settings: dict[str, Any]
    ) -> ProviderError | None:
        """Send the lines. If no key or account works, stop and return the error that says so."""
        async with client, client.generate_many(self._prompts(), concurrency=concurrency, **settings) as bulk:
            try:
                async for result in bulk:
                    self._finish(self._in_flight.pop(result.index), result.response, result.error)
            except ProviderError as error:
                return error
        return None

    async def _prompts(self) -> AsyncIterator[Prompt]:
        self._results.begin()  # By now the options and the keys have been checked.
        indexes = itertools.count()
        for row, is_answered in self._rows_with_status():
            if row.line % 100 == 0:
                await asyncio.sleep(0)  # A long run of answered lines must not hold up calls, or Ctrl-C.
            if is_answered:
                continue
            try:
                prompt = row.prompt()
            except LlmError as error:
                self._finish(row, None, error)
            else:
                self._in_flight[next(indexes)] = row
                yield prompt

    def _rows_with_status(self) -> Iterator[tuple[Row, bool]]:
        """Yield each row, and whether it has an answer. Raises if an answered row has changed."""
        next_answered = self._results.first_after(0)
        for row in self._rows:
            if next_answered is None or row.line < next_answered:
                yield row, False
            elif row.line == next_answered and row.fingerprint(self._system) == self._results.fingerprint(
                next_answered
            ):
                next_answered = self._results.first_after(next_answered)
                yield row, True
            else:
                break
        if next_answered is not None:
            raise InvalidRequestError(
                f"line {next_answered} of {self._rows.name}, or --system, has changed since it was answered: "
                "put it back, or name another output. To drop a failed line, leave it blank"
            )

    def _finish(self, row: Row, response: Response[Any] | None, error: Exception | None) -> None:
        self._results.add(
            {
                "line": row.line,
                **row.labels(),
                **({"content": None} if response is None else response_record(response)),
                "error": error_record(error),
                "fingerprint": row.fingerprint(self._system),
            }
        )
        if response is not None and response.finish_reason in ("length", "content_filter"):
            self.progress.incomplete += 1
        self.progress.add(row.line, getattr(response or error, "attempts", ()), error)
