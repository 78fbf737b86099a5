"""`llmclient batch`: answer each row of a file."""

import asyncio
import contextlib
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmclient import InvalidRequestError, LlmClient
from llmclient.cli import options, terminal

if TYPE_CHECKING:
    from llmclient.cli.batch_job import Job


class InputFormat(StrEnum):
    jsonl = "jsonl"
    json = "json"
    csv = "csv"
    tsv = "tsv"
    xlsx = "xlsx"


class OutputFormat(StrEnum):
    jsonl = "jsonl"
    csv = "csv"
    tsv = "tsv"


def batch(
    file: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="JSON Lines, a JSON array, CSV, TSV or Excel. - is standard input."
        ),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Where results go. A rerun resumes it."),
    ] = None,
    provider: options.Providers = None,
    config: options.Config = None,
    model: options.Model = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help='Makes a prompt of each row, as in "Rate: {review}".')
    ] = None,
    schema: Annotated[
        str | None, typer.Option(metavar="FILE", help="A JSON Schema for the answers, which go in `output`.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the rows and estimate the cost. Send nothing.")
    ] = False,
    vendor_batch: Annotated[
        bool, typer.Option("--vendor-batch", help="Use the vendor's batch API: half the price, within a day.")
    ] = False,
    poll: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Between two looks at a vendor's batch.")
    ] = None,
    deadline: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Then the rest of a vendor's batch is sent live.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="Calls at once.")] = 8,
    input_format: Annotated[InputFormat | None, typer.Option(help="If the name does not say.")] = None,
    output_format: Annotated[OutputFormat | None, typer.Option(help="If the name does not say.")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of an Excel workbook.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of CSV or TSV, if not UTF-8.")] = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    reasoning: options.Reasoning = None,
    timeout: options.Timeout = None,
) -> None:
    """Answer each row of a file. Run it again to resume, and to retry failures."""
    # These are imported here so that the other commands start sooner.
    from llmclient.batches.terms import POLL, Batch
    from llmclient.calls.bulk import is_locked_out
    from llmclient.cli import batch_results as results
    from llmclient.cli.batch_input import Input
    from llmclient.cli.batch_job import Job, Rows
    from llmclient.cli.batch_rows import Question, Template
    from llmclient.cli.schema import read_schema

    if not vendor_batch and (poll is not None or deadline is not None):
        raise typer.BadParameter("--poll and --deadline are for --vendor-batch")
    terms = vendor_batch and Batch(poll=POLL if poll is None else poll, deadline=deadline)
    path = None if output == "-" else output
    client = options.make_client(provider, config, model)
    question = Question(
        system,
        None if template is None else Template(template),
        None if schema is None else read_schema(schema),
    )
    settings = options.call_options(system, max_tokens, temperature, reasoning, timeout)
    if question.schema is not None:
        settings["output"] = question.schema
    with contextlib.ExitStack() as stack:
        source = Input(file, stack)
        results.check_output(path, source.identity)
        kind = output_format or results.output_kind(path)
        rows = Rows(source.name, source.rows(input_format, question.template, sheet, encoding), question)
        stack.callback(rows.close)
        format: results.Format = (
            results.JsonLines()
            if kind == "jsonl"
            else results.Table("\t" if kind == "tsv" else ",", rows.extra_keys, question.schema)
        )
        job = Job(
            rows, results.Output(format) if path is None else results.OutputFile(format, path, stack, dry_run)
        )
        if dry_run:
            return _forecast(job, client, settings, vendor_batch)
        has_bar = sys.stderr.isatty() and (path is not None or not sys.stdout.isatty())
        settings |= {"concurrency": concurrency, "batch": terms}
        try:
            refusal = asyncio.run(job.run(client, has_bar, settings))
        except KeyboardInterrupt:
            if vendor_batch and path is not None:
                terminal.notice("The vendor's jobs keep running. Run the same command to collect them.")
            raise
        if source.has_changed():
            raise InvalidRequestError(f"{source.name} changed while it was being read: run the batch again")
    if refusal is not None:
        cause = "no provider's key or account works" if is_locked_out(refusal) else "the vendor failed"
        advice = "" if path is None else " Mend that, and run the same command to resume."
        terminal.error_line(f"stopped, since {cause}: {terminal.one_line(refusal)}. {job.counts()}.{advice}")
        raise typer.Exit(1)
    if job.failed:
        terminal.error_line(f"{job.counts()}; {job.first_failure()}")
        raise typer.Exit(1)
    terminal.notice(job.counts())


def _forecast(job: "Job", client: LlmClient, settings: dict[str, Any], is_batched: bool) -> None:
    from llmclient.batches.forecast import Forecast
    from llmclient.calls.options import GENERATE

    lines = job.forecast(Forecast(client._dispatcher.context(GENERATE, settings), is_batched))
    terminal.table(["Dry run", "Nothing was sent"], lines)
    if job.failed:
        terminal.error_line(f"{job.failed:,} would fail; {job.first_failure()}")
        raise typer.Exit(1)
