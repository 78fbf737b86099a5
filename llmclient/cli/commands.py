"""The `ask`, `chat`, `preview`, `check` and `models` commands. Their docstrings are their help text."""

import asyncio
import contextlib
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import typer

import llmclient
from llmclient import (
    ChatMessage,
    Check,
    ConfigurationError,
    LlmClient,
    LlmError,
    Media,
    Pool,
    Preview,
    Prompt,
    Provider,
    Response,
    Text,
)
from llmclient.cli import options, terminal
from llmclient.cli.options import attachment, read_turn, user_turn
from llmclient.cli.terminal import error_record, response_record

_ENDINGS = {
    "length": "the answer was cut short at the token limit; --max-tokens raises it",
    "content_filter": "the provider refused or filtered the answer",
}

_CHAT_HELP = '/attach FILE, /clear, /exit. """ starts and ends several lines. Ctrl-C stops an answer.'
_FENCE = '"""'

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


def ask(
    prompt: options.Words = None,
    provider: options.Providers = None,
    config: options.Config = None,
    system: options.System = None,
    attach: options.Attachments = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    reasoning: options.Reasoning = None,
    timeout: options.Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Stream the answer to a prompt, to piped text, or to both."""
    client = options.make_client(provider, config)
    settings = options.call_options(system, max_tokens, temperature, reasoning, timeout)
    asyncio.run((_show_record if as_json else show_answer)(client, [read_turn(prompt, attach)], settings))


async def _show_record(client: LlmClient, prompt: Prompt, settings: dict[str, Any]) -> None:
    async with client:
        terminal.write(terminal.json_line(response_record(await client.generate(prompt, **settings))))


async def show_answer(client: LlmClient, prompt: Prompt, options: dict[str, Any]) -> Response[Any]:
    """Print an answer as it arrives, and then any warnings about it. Return the whole response."""
    last, held = "\n", ""
    try:
        async with client, client.generate_stream(prompt, **options) as stream:
            async for piece in stream.iter_text():
                text = held + piece
                held = "\r" if text.endswith("\r") else ""  # Its "\n" may start the next piece.
                terminal.write(text := text.removesuffix(held))
                last = text or last
    finally:
        if not last.endswith("\n"):  # Start a new line for an error or the shell's prompt.
            terminal.write("\n")
    response: Response[Any] = stream.response
    if ending := _ENDINGS.get(response.finish_reason):
        terminal.notice(f"llmclient: {ending}", "yellow")
    for problem in dict.fromkeys(str(attempt.error) for attempt in response.attempts if attempt.error):
        terminal.notice(f"passed over {problem}")
    if sys.stdout.isatty() and sys.stderr.isatty():
        _show_source(response)
    return response


def _show_source(response: Response[Any]) -> None:
    facts = [response.provider, response.model, f"{response.latency_ms / 1000:.1f} s"]
    if (tokens := response.usage.total_tokens) is not None:
        facts.append(f"{tokens:,} tokens")
    terminal.notice(" · ".join(facts))


def chat(
    provider: options.Providers = None,
    config: options.Config = None,
    system: options.System = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    reasoning: options.Reasoning = None,
    timeout: options.Timeout = None,
) -> None:
    """Hold a conversation. When input is piped, each line is a turn."""
    client = options.make_client(provider, config)
    settings = options.call_options(system, max_tokens, temperature, reasoning, timeout)
    client.preview("?", **settings)  # Report a wrong option before anything is typed.
    typed = sys.stdin.isatty()
    history: list[ChatMessage] = []
    attached: list[Text | Media] = []
    if typed:
        terminal.notice(_CHAT_HELP)
    for text in _turns(typed):
        command, _, argument = text.partition(" ")
        try:
            if text in ("/exit", "/quit"):
                return
            if text == "/clear":
                history, attached = [], []
            elif command == "/attach" and argument:
                attached.append(attachment(argument.strip().strip("'\"")))
            elif re.fullmatch(r"/[a-z?]+", text):
                terminal.notice(_CHAT_HELP)
            else:
                turn, attached = user_turn(text, attached), []
                # Each turn has its own event loop. A loop that was paused during `input` would hold
                # connections that the server has closed.
                response = asyncio.run(show_answer(client, [*history, turn], settings))
                history += [turn, response.message]
        except KeyboardInterrupt:
            if not typed:
                raise
            terminal.notice("stopped; that turn is left out of the conversation")
        except LlmError as error:
            # With piped input, the later turns would continue without this one, so stop.
            if not typed or isinstance(error, ConfigurationError):
                raise
            terminal.error_line(error)


def _turns(typed: bool) -> Iterator[str]:
    """Yield each turn of the input. `typed` says that it comes from a terminal."""
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` editing and history.
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    lines: list[str] | None = None  # The lines so far, while a multi-line turn is open.
    with contextlib.suppress(EOFError):
        while True:
            line = _read_line(typed, "> " if lines is None else ". ")
            if line.strip() == _FENCE:
                text, lines = ("", []) if lines is None else ("\n".join(lines), None)
            elif lines is None:
                text = line.strip()
            else:
                text = ""
                lines.append(line)
            if text.strip():
                yield text
    if lines and not typed:
        yield "\n".join(lines)


def _read_line(typed: bool, mark: str) -> str:
    shows_mark = typed and sys.stdout.isatty()
    if typed and not shows_mark:
        typer.echo(mark, nl=False, err=True)
    try:
        line = input(mark if shows_mark else "")
    except (EOFError, KeyboardInterrupt):
        if typed:
            typer.echo(err=True)  # Start a new line for the shell's prompt.
        raise
    if not typed and re.search("[\0\udc80-\udcff]", line):
        raise ConfigurationError("standard input is not UTF-8 text")
    return line


def preview(
    prompt: options.Words = None,
    provider: options.Providers = None,
    config: options.Config = None,
    system: options.System = None,
    attach: options.Attachments = None,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    reasoning: options.Reasoning = None,
    stream: Annotated[bool, typer.Option("--stream", help="Show the streamed form of the request.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what each provider would be sent, with secrets masked. Nothing is sent."""
    client = options.make_client(provider, config)
    settings = options.call_options(system, max_tokens, temperature, reasoning)
    previews = client.preview([read_turn(prompt, attach)], stream=stream, **settings)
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
    provider: options.Providers = None,
    config: options.Config = None,
    timeout: options.Timeout = 30,
    as_json: options.Json = False,
) -> None:
    """Make one tiny call to each provider, and say what to do about a failure."""
    rows = asyncio.run(_check(options.make_client(provider, config), timeout))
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
