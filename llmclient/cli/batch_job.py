"""One run of `llmclient batch`: which rows are still to be asked, and what becomes of them."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from decimal import Decimal
from typing import Any

from llmclient import BulkPrompt, InvalidRequestError, LlmClient, LlmError, ProviderError, Response
from llmclient.batches.forecast import Forecast
from llmclient.batches.job import Spool
from llmclient.calls.progress import Progress, Spend
from llmclient.cli import terminal
from llmclient.cli.batch_results import MOST_COLUMNS, Answer, Output
from llmclient.cli.batch_rows import Question, Row
from llmclient.database import Layout, TemporaryDatabase

_STEP = 100
_LAYOUT = Layout(
    "copy of the input",
    b"LLMR",
    1,
    ("CREATE TABLE rows (line INTEGER PRIMARY KEY, fingerprint TEXT, is_answered INT, row TEXT)",),
    "run the command again",
)


class Rows:
    """The whole input, read before anything is sent. It waits on disk, so memory does not grow with it."""

    def __init__(self, name: str, rows: Iterable[Row], question: Question) -> None:
        self.name, self.question = name, question
        self.extra_keys: dict[str, None] = {}  # In the order in which they first appear.
        self._store = TemporaryDatabase(_LAYOUT)

        def stored() -> Iterator[tuple[int, str, str]]:
            for row in rows:
                if len(self.extra_keys) <= MOST_COLUMNS:
                    self.extra_keys |= dict.fromkeys(question.labels(row).get("extra", ()))
                yield row.line, question.fingerprint(row), json.dumps(row)

        insert = "INSERT INTO rows VALUES (?, ?, 0, ?)"
        self.total = self._store.write(lambda file: file.executemany(insert, stored()).rowcount)

    def close(self) -> None:
        self._store.close()

    def describe(self, line: int) -> str:
        return f"line {line} of {self.name}"

    def set_aside(self, answers: Iterable[Answer]) -> int:
        """Mark the rows that have answers, and count them. Raises `InvalidRequestError` if one changed."""
        update = "UPDATE rows SET is_answered = 1 WHERE line = ? AND fingerprint = ?"
        changed = self._store.write(
            lambda file: min(
                (each.line for each in answers if not file.execute(update, each[:2]).rowcount), default=None
            )
        )
        if changed is not None:
            raise InvalidRequestError(
                f"{self.describe(changed)}, or --system, --template or --schema, has changed since it was "
                "answered: put it back, or name another output. To drop a failed line, leave it blank"
            )
        return int(self._select("SELECT count(*) FROM rows WHERE is_answered")[0][0])

    def unanswered(self) -> Iterator[Row]:
        after, query = (
            0,
            "SELECT line, row FROM rows WHERE line > ? AND NOT is_answered ORDER BY line LIMIT ?",
        )
        while found := self._select(query, after, _STEP):
            after = found[-1][0]
            yield from (Row(*json.loads(row)) for _, row in found)

    def at(self, line: int) -> tuple[Row, str]:
        """A row and its fingerprint."""
        [(row, fingerprint)] = self._select("SELECT row, fingerprint FROM rows WHERE line = ?", line)
        return Row(*json.loads(row)), fingerprint

    def _select(self, query: str, *values: object) -> list[Any]:
        return self._store.read(lambda file: file.execute(query, values).fetchall())


class Job:
    """Sends the rows that the output has no answer for, and counts what comes back."""

    def __init__(self, rows: Rows, output: Output) -> None:
        self._rows, self._output = rows, output
        self._earlier = rows.set_aside(output.answers())
        self._answered = self.failed = 0
        self._incomplete = 0  # Answers that were cut at the token limit, or refused.
        self._first_failure: tuple[int, str] | None = None
        self._spend = Spend()

    async def run(self, client: LlmClient, has_bar: bool, settings: dict[str, Any]) -> ProviderError | None:
        """Send the rows. If no key or account works, stop and return the error that says so."""
        if self._output.journal is not None:
            spool = Spool(self._output.journal, self._rows.describe)
            settings = {**settings, "journal": spool, "retry_failed": True}
        with contextlib.ExitStack() as stack:
            bar = None
            if has_bar:
                # With no minimum interval, the last result before a long wait is drawn too.
                bar = Progress(self._rows.total, initial=self._earlier, leave=False, mininterval=0)
                stack.callback(bar.close)
                settings = {**settings, "progress": bar}
            async with client, client.generate_many(self._prompts(bar), **settings) as results:
                try:
                    async for result in results:
                        assert isinstance(result.id, int)
                        self._finish(result.id, result.response, result.error)
                except ProviderError as error:
                    return error
                finally:
                    self._output.sync()  # Leaving the job deletes the journal.
        return None

    def forecast(self, forecast: Forecast) -> list[tuple[str, str]]:
        """What a run would send and cost, as names and values."""
        for row in self._rows.unanswered():
            try:
                forecast.add(self._rows.question.prompt(row))
            except LlmError as error:
                self._count_failure(row.line, error)
        return [
            ("Rows", f"{self._rows.total:,}"),
            ("Already answered", f"{self._earlier:,}"),
            ("Not valid", f"{self.failed:,}"),
            ("To send", f"{forecast.prompts:,}"),
            ("Provider", ", ".join(forecast.providers) or "none"),
            ("Input tokens", f"about {forecast.input_tokens:,}"),
            ("Output tokens", f"{forecast.output_tokens:,} assumed"),
            ("Cost of the input", _about(forecast.input_cost)),
            ("Cost in all", _about(forecast.cost)),
        ]

    def counts(self) -> str:
        return "".join(
            [
                f"{self._earlier + self._answered:,} of {self._rows.total:,} answered",
                f" ({self._earlier:,} by an earlier run)" if self._earlier else "",
                f", {self._incomplete:,} cut short or refused" if self._incomplete else "",
                f", {self.failed:,} failed" if self.failed else "",
                f", {self._spend}" if self._spend.dollars else "",
            ]
        )

    def first_failure(self) -> str:
        return "line {}: {}".format(*self._first_failure) if self._first_failure else ""

    async def _prompts(self, bar: Progress | None) -> AsyncIterator[BulkPrompt]:
        self._output.begin()  # By now the options and the keys have been checked.
        for count, row in enumerate(self._rows.unanswered(), 1):
            if count % _STEP == 0:
                await asyncio.sleep(0)  # A long run of malformed rows must not hold up calls, or Ctrl-C.
            try:
                prompt = self._rows.question.prompt(row)
            except LlmError as error:
                self._finish(row.line, None, error)
                if bar is not None:
                    bar.add((), failed=True)
            else:
                yield BulkPrompt(row.line, prompt)

    def _finish(self, line: int, response: Response[Any] | None, error: Exception | None) -> None:
        (row, fingerprint), question = self._rows.at(line), self._rows.question
        record = {"line": line, **question.labels(row)}
        record |= {"content": None} if response is None else terminal.response_record(response)
        if question.schema is not None:
            record["output"] = None if response is None else response.output
        self._output.add(record | {"error": terminal.error_record(error), "fingerprint": fingerprint})
        if (cost := record.get("cost")) is None:
            self._spend.add(getattr(response or error, "attempts", ()))
        else:  # Working a price out again would take longer than writing the row.
            self._spend.dollars += Decimal(str(cost))
        if response is None:
            self._count_failure(line, error)
        else:
            self._answered += 1
            self._incomplete += response.finish_reason in ("length", "content_filter")

    def _count_failure(self, line: int, error: Exception | None) -> None:
        self.failed += 1
        failure = (line, terminal.one_line(error))
        self._first_failure = min(self._first_failure or failure, failure)


def _about(dollars: Decimal | None) -> str:
    return "unknown, since the model has no price" if dollars is None else f"about ${dollars:,.4f}"
