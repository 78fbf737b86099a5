"""Sending the lines that have no answer yet."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmclient import InvalidRequestError, LlmClient, LlmError, Prompt, ProviderError, Response
from llmclient.cli import options, terminal
from llmclient.cli.batch.rows import Row, Rows, open_rows
from llmclient.cli.batch.tally import Tally
from llmclient.cli.records import error_record, response_record

if TYPE_CHECKING:
    from llmclient.cli.batch.results import Results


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
    from llmclient.cli.batch.results import open_results

    client = options.make_client(provider, config)
    settings = options.call_options(system, max_tokens, temperature, reasoning, timeout)
    with open_rows(file) as rows, open_results(output, rows.identity) as results:
        job = _Job(rows, results, system)
        has_bar = sys.stderr.isatty() and (output not in (None, "-") or not sys.stdout.isatty())
        with job.tally.bar() if has_bar else contextlib.nullcontext():
            refusal = asyncio.run(job.run(client, concurrency, settings))
        if rows.has_changed():
            raise InvalidRequestError(f"{rows.name} changed while it was being read: run the batch again")
    if refusal is not None:
        advice = "" if output in (None, "-") else " Mend that, and run the same command to resume."
        terminal.complain(
            f"stopped, since no provider's key or account works: {terminal.one_line(refusal)}. "
            f"{job.tally.counts()}.{advice}"
        )
        raise typer.Exit(1)
    if job.tally.failed:
        terminal.complain(job.tally.summary())
        raise typer.Exit(1)
    terminal.remark(job.tally.summary())


class _Job:
    def __init__(self, rows: Rows, results: "Results", system: str | None) -> None:
        self._rows, self._results, self._system = rows, results, system
        self._in_flight: dict[int, Row] = {}
        total = earlier = 0
        for _, is_answered in self._compared():  # All of it, before anything is sent or written.
            total += 1
            earlier += is_answered
        self.tally = Tally(total, earlier)

    async def run(
        self, client: LlmClient, concurrency: int, settings: dict[str, Any]
    ) -> ProviderError | None:
        """Give the error that stopped the batch, if no key or account worked."""
        async with client, client.generate_many(self._prompts(), concurrency=concurrency, **settings) as bulk:
            try:
                async for result in bulk:
                    self._finish(self._in_flight.pop(result.index), result.response, result.error)
            except ProviderError as error:
                return error
        return None

    async def _prompts(self) -> AsyncIterator[Prompt]:
        self._results.begin()  # Only now, when the options and the keys have passed.
        indexes = itertools.count()
        for row, is_answered in self._compared():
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

    def _compared(self) -> Iterator[tuple[Row, bool]]:
        """Each row, and whether it has an answer. Every answer must still have the row that it was for."""
        due = self._results.first_after(0)
        for row in self._rows:
            if due is None or row.line < due:
                yield row, False
            elif row.line == due and row.fingerprint(self._system) == self._results.fingerprint(due):
                due = self._results.first_after(due)
                yield row, True
            else:
                break
        if due is not None:
            raise InvalidRequestError(
                f"line {due} of {self._rows.name}, or --system, has changed since it was answered: "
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
            self.tally.incomplete += 1
        self.tally.add(row.line, getattr(response or error, "attempts", ()), error)
