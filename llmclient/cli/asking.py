"""The `ask`, `chat` and `conversations` commands. Their docstrings are their help text."""

import asyncio
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from llmclient import (
    ChatMessage,
    ConfigurationError,
    Document,
    InvalidRequestError,
    LlmClient,
    LlmError,
    Media,
    Text,
)
from llmclient.cli import options, terminal
from llmclient.cli.answers import Form, show_answer, show_details
from llmclient.cli.conversations import Conversation, StoredConversation, list_stored, open_conversation

_CHAT_HELP = (
    '/attach FILE, /document FILE, /clear, /exit. """ starts and ends several lines. Ctrl-C stops an answer.'
)
_FENCE = '"""'


def ask(
    prompt: options.Words = None,
    model: options.Model = None,
    provider: options.Providers = None,
    config: options.Config = None,
    system: options.System = None,
    attach: options.Attachments = None,
    document: options.Documents = None,
    conversation: options.ConversationName = None,
    schema: options.Schema = None,
    search: options.Search = False,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    reasoning: options.Reasoning = None,
    timeout: options.Timeout = None,
    raw: options.Raw = False,
    as_json: options.Json = False,
) -> None:
    """Stream the answer to a prompt, to piped text, or to both."""
    client = options.make_client(provider, config, model)
    settings = options.call_options(system, max_tokens, temperature, reasoning, timeout)
    settings |= options.answer_options(schema, search)
    history = open_conversation(conversation)
    turn = options.read_turn(prompt, attach, document)
    _take_turn(client, history, turn, settings, "json" if as_json else "raw" if raw else "rendered")


def _take_turn(
    client: LlmClient, history: Conversation, turn: ChatMessage, settings: dict[str, Any], form: Form
) -> None:
    with history.hold():
        system = history.system if settings["system"] is None else settings["system"]
        prompt = [*history.messages, turn]
        # Each turn has its own event loop. A loop that was paused during `input` would hold
        # connections that the server has closed.
        response = asyncio.run(show_answer(client, prompt, {**settings, "system": system}, form))
        history.add(turn, response.message, system)
    if form != "json":
        show_details(response, prompt, settings)


def chat(
    model: options.Model = None,
    provider: options.Providers = None,
    config: options.Config = None,
    system: options.System = None,
    document: options.Documents = None,
    conversation: options.ConversationName = None,
    schema: options.Schema = None,
    search: options.Search = False,
    max_tokens: options.MaxTokens = None,
    temperature: options.Temperature = None,
    reasoning: options.Reasoning = None,
    timeout: options.Timeout = None,
    raw: options.Raw = False,
) -> None:
    """Hold a conversation. When input is piped, each line is a turn."""
    client = options.make_client(provider, config, model)
    settings = options.call_options(system, max_tokens, temperature, reasoning, timeout)
    settings |= options.answer_options(schema, search)
    client.preview("?", **settings)  # Report a wrong option before anything is typed.
    typed = sys.stdin.isatty()
    attached: list[Text | Media | Document] = [*map(options.document, document or ())]
    history = open_conversation(conversation)
    with history.hold():
        if typed and history.messages:
            terminal.notice(f"Continuing {conversation!r}, which has {len(history.messages)} messages.")
    if typed:
        terminal.notice(_CHAT_HELP)
    for text in _turns(typed):
        command, _, argument = text.partition(" ")
        try:
            if text in ("/exit", "/quit"):
                return
            if text == "/clear":
                history.clear()
                attached = []
            elif command in ("/attach", "/document") and argument:
                source = argument.strip().strip("'\"")
                attached.append(
                    options.attachment(source) if command == "/attach" else options.document(source)
                )
            elif re.fullmatch(r"/[a-z?]+", text):
                terminal.notice(_CHAT_HELP)
            else:
                turn = options.user_turn(text, attached)
                # An attachment may be why a turn fails, so it is not sent again. Documents are kept
                # for the next try, which would otherwise be answered without them.
                attached = [part for part in attached if isinstance(part, Document)]
                _take_turn(client, history, turn, settings, "raw" if raw else "rendered")
                attached = []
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


def conversations(
    delete: Annotated[str | None, typer.Option(metavar="NAME", help="Delete this conversation.")] = None,
) -> None:
    """List the stored conversations, or delete one."""
    if delete is not None:
        if not (stored := StoredConversation(delete)).path.exists():
            raise InvalidRequestError(f"there is no conversation {delete!r}: see `llmclient conversations`")
        stored.clear()
    elif found := list_stored():
        rows = [[one.name or "(unreadable)", f"{one.changed:%Y-%m-%d %H:%M}", one.path] for one in found]
        terminal.table(["Name", "Changed", "File"], rows)
    else:
        terminal.notice("llmclient: no conversation is stored; --conversation NAME starts one")
