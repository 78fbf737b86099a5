"""The `preview`, `check`, `models` and `embed` commands. Their docstrings are their help text."""

import asyncio
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import typer

import llmclient
from llmclient import (
    Check,
    Embeddings,
    InvalidRequestError,
    LlmClient,
    LlmError,
    Pool,
    Preview,
    Provider,
)
from llmclient.cli import options, terminal
from llmclient.cli.configuration import find_file, route_names
from llmclient.cli.options import read_turn
from llmclient.cli.terminal import error_record

_BASE64 = re.compile(r"[A-Za-z0-9+/]{1000,}")

_ADVICE: dict[type[LlmError], str] = {
    llmclient.ConfigurationError: "Mend that setting. Nothing was sent.",
    llmclient.AuthenticationError: "Check that the key is current, and that it may use this model.",
    llmclient.BillingError: "Add credit to the account, or raise its quota.",
    llmclient.RateLimitError: "Wait and try again. If it goes on, set limits for this provider.",
    llmclient.ModelNotFoundError: "Check the model's id against `llmclient models`, and the base URL.",
    llmclient.ProviderTimeoutError: "Check the network, or raise --timeout if the model is still loading.",
    llmclient.InvalidResponseError: "Check that the base URL is an API's, in this vendor's format.",
    llmclient.BadRequestError: "Compare `llmclient preview` with what this provider takes.",
    llmclient.UnavailableError: "The fault is the provider's. Try later, and keep a fallback in the chain.",
    LlmError: "Run `llmclient preview` to see what is sent.",
}
_UNREACHABLE_ADVICE = "Check that the server is running, and the base URL and any proxy."


def preview(
    prompt: options.Words = None,
    model: options.Model = None,
    provider: options.Providers = None,
    config: options.Config = None,
    system: options.System = None,
    attach: options.Attachments = None,
    document: options.Documents = None,
    schema: options.Schema = None,
    search: options.Search = False,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    reasoning: options.Reasoning = None,
    stream: Annotated[bool, typer.Option("--stream", help="Show the streamed form of the request.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what each provider would be sent, with secrets masked. Nothing is sent."""
    client = options.make_client(provider, config, model)
    settings = options.call_options(system, max_tokens, temperature, reasoning)
    settings |= options.answer_options(schema, search)
    previews = client.preview([read_turn(prompt, attach, document)], stream=stream, **settings)
    if as_json:
        records = [{**msgspec.structs.asdict(one), "error": error_record(one.error)} for one in previews]
        terminal.write(terminal.json_line(records))
        return
    for index, one in enumerate(previews):
        terminal.write(f"{chr(10) if index else ''}{one.provider}\n", "bold")
        _show_preview(one)


def _show_preview(one: Preview) -> None:
    if one.error is not None:
        terminal.write(f"passed over: {terminal.one_line(one.error)}\n", "yellow")
        return
    terminal.write(f"POST {one.url}\n")
    terminal.write("".join(f"{name}: {value}\n" for name, value in one.headers.items()), "dim")
    body = json.dumps(one.body, indent=2, ensure_ascii=False)
    terminal.write(_BASE64.sub(lambda run: f"{run[0][:24]}... ({len(run[0]):,} characters)", body) + "\n")
    for note in one.notes:
        terminal.write(f"note: {note.message} ({note.code})\n", "yellow")


def check(
    model: options.Model = None,
    provider: options.Providers = None,
    config: options.Config = None,
    timeout: options.Timeout = 30,
    as_json: options.Json = False,
) -> None:
    """Make one tiny call to each provider, and say what to do about a failure."""
    rows = asyncio.run(_check(options.make_client(provider, config, model), timeout))
    if as_json:
        terminal.write(terminal.json_line([_check_record(row) for row in rows]))
    else:
        terminal.table(
            ["Provider", "Model", "Status", "Latency", "What to do"],
            [_check_cells(row) for row in rows],
            numbers=["Latency"],
        )
    if failed := sum(not row.ok for row in rows):
        terminal.error_line(f"{failed} of {len(rows)} providers failed")
        raise typer.Exit(1)


async def _check(client: LlmClient, timeout: float | None) -> list[Check]:
    async with client:
        return await client.check(timeout=timeout)


def _advice(error: LlmError) -> str:
    if isinstance(error, llmclient.UnavailableError) and error.status is None:
        return _UNREACHABLE_ADVICE
    return next(advice for kind, advice in _ADVICE.items() if isinstance(error, kind))


def _check_cells(row: Check) -> list[object]:
    problem = None
    if row.error is not None:
        problem = f"{str(row.error).removeprefix(f'{row.provider}: ').rstrip('.')}. {_advice(row.error)}"
    return [row.provider, row.model, "ok" if row.ok else "failed", f"{row.latency_ms:.0f} ms", problem]


def _check_record(row: Check) -> dict[str, object]:
    return {
        "provider": row.provider,
        "model": row.model,
        "ok": row.ok,
        "latency_ms": round(row.latency_ms, 1),
        "error": error_record(row.error),
        "advice": row.error and _advice(row.error),
    }


def models(
    provider: options.Providers = None,
    config: options.Config = None,
    timeout: options.Timeout = 30,
    as_json: options.Json = False,
) -> None:
    """List each provider's models. A vendor alone is enough, as in -p ollama."""
    specs = [spec for given in provider or () for spec in given.split(",") if spec.strip()]
    setup = options.read_setup([spec if ":" in spec else f"{spec}:any" for spec in specs], config)
    client = LlmClient(**setup)
    chain = [one for entry in setup["providers"] for one in _members(entry)]
    # Providers with one name are one endpoint, and have one list.
    endpoints = {row.provider: one for row, one in zip(client.health(), chain, strict=True)}
    lists = asyncio.run(_list_all(client, endpoints, timeout))
    found = [model for listed in lists if isinstance(listed, list) for model in listed]
    if as_json:
        terminal.write(terminal.json_line(found))
    elif found:
        terminal.table(
            ["Provider", "Model", "Name", "Input tokens", "Output tokens"],
            [[m.provider, m.id, m.display_name, m.max_input_tokens, m.max_output_tokens] for m in found],
            numbers=["Input tokens", "Output tokens"],
        )
    if errors := [error for error in lists if isinstance(error, LlmError)]:
        terminal.error_line("; ".join(map(str, errors)))
        raise typer.Exit(1)


def _members(entry: str | Provider | Pool) -> tuple[str | Provider, ...]:
    return entry.providers if isinstance(entry, Pool) else (entry,)


async def _list_all(
    client: LlmClient, endpoints: dict[str, str | Provider], timeout: float | None
) -> list[list[Any] | LlmError]:
    async def list_one(name: str) -> list[Any] | LlmError:
        try:
            listed = await client.list_models(providers=endpoints[name], timeout=timeout)
        except LlmError as error:
            return error
        return [msgspec.structs.replace(model, provider=name) for model in sorted(listed, key=lambda m: m.id)]

    async with client:
        return await asyncio.gather(*map(list_one, endpoints))


def embed(
    texts: Annotated[
        list[str] | None, typer.Argument(metavar="TEXT", help="Each argument is one text.")
    ] = None,
    model: options.Model = None,
    provider: options.Providers = None,
    config: options.Config = None,
    file: Annotated[
        list[str] | None, typer.Option("--file", "-f", metavar="FILE", help="A text file. Repeatable.")
    ] = None,
    lines: Annotated[
        bool, typer.Option("--lines", help="Embed each line of a file or a pipe apart.")
    ] = False,
    dimensions: Annotated[int | None, typer.Option(metavar="N", help="The length of each vector.")] = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Print a vector for each text, as JSON Lines."""
    if model is None and not provider and "embed" in route_names(find_file(config)):
        model = "embed"
    client = options.make_client(provider, config, model)
    inputs = list(_embedding_inputs(texts or [], file or [], lines))
    if not inputs:
        raise InvalidRequestError("there is no text: give it as an argument or with --file, or pipe it in")
    result = asyncio.run(_embed(client, [text for _, text in inputs], dimensions, timeout))
    rows = [{**label, "vector": vector} for (label, _), vector in zip(inputs, result.vectors, strict=True)]
    if as_json:
        cost = None if result.cost is None else float(result.cost)
        facts = {"provider": result.provider, "model": result.model, "usage": result.usage, "cost": cost}
        terminal.write(terminal.json_line({"embeddings": rows, **facts}))
    else:
        for row in rows:
            terminal.write(terminal.json_line(row))


def _embedding_inputs(
    texts: list[str], files: list[str], by_line: bool
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each text, after the fields that tell its result from the others."""
    yield from [({"text": text}, text) for text in texts if text != "-"]
    sources: list[tuple[dict[str, str], object]] = [
        ({"file": name}, options.read_source(name)) for name in files
    ]
    if "-" in texts or not (texts or files):
        sources.append(({}, options.as_text(options.read_input(asked_for="-" in texts))))
    for label, text in sources:
        if not isinstance(text, str):
            raise InvalidRequestError(f"{label.get('file', 'standard input')} is not UTF-8 text")
        if by_line:
            yield from [({**label, "text": line}, line) for line in text.split("\n") if line.strip()]
        elif text.strip():
            yield label or {"text": text}, text
        elif label:
            raise InvalidRequestError(f"{label['file']} is empty")


async def _embed(
    client: LlmClient, texts: list[str], dimensions: int | None, timeout: float | None
) -> Embeddings:
    async with client:
        return await client.embed(texts, dimensions, timeout=timeout)
