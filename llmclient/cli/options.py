"""What the user gives a command: the shared options, and a prompt with its piped text and attachments."""

import codecs
import os
import re
import sys
import threading
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from llmclient import ChatMessage, Document, InvalidRequestError, LlmClient, LlmError, Media, Text
from llmclient.cli import terminal
from llmclient.cli.configuration import read_setup as read_setup

Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--provider", "-p", metavar="VENDOR:MODEL", help="Repeat it, or use commas, to add fallbacks."
    ),
]
Config = Annotated[
    str | None, typer.Option("--config", "-c", metavar="FILE", envvar="LLMCLIENT_CONFIG", help="A TOML file.")
]
Words = Annotated[list[str] | None, typer.Argument(metavar="PROMPT", help="- reads a terminal's input too.")]
Attachments = Annotated[
    list[str] | None,
    typer.Option("--attach", "-a", metavar="FILE|URL", help="An image, a PDF, audio or text. Repeatable."),
]
Documents = Annotated[
    list[str] | None,
    typer.Option(
        "--document", "-d", metavar="FILE", help="Text or a PDF for the answer to cite. Repeatable."
    ),
]
Schema = Annotated[
    str | None, typer.Option("--schema", metavar="FILE", help="A JSON Schema that the answer must match.")
]
Search = Annotated[bool, typer.Option("--search", help="Let the provider search the web.")]
Raw = Annotated[bool, typer.Option("--raw", help="Do not render Markdown on a terminal.")]
System = Annotated[str | None, typer.Option("--system", "-s", metavar="TEXT", help="The system prompt.")]
MaxTokens = Annotated[int | None, typer.Option(metavar="N", help="The most tokens in an answer.")]
Temperature = Annotated[float | None, typer.Option(metavar="N", help="From 0 to 2.")]

Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="For each attempt.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_NOTICE_AFTER = 2  # Seconds.
_WAITING = "llmclient: waiting for standard input to end; if there is none, run the command with < /dev/null"


class Effort(StrEnum):
    off = "off"
    low = "low"
    medium = "medium"
    high = "high"


Reasoning = Annotated[Effort | None, typer.Option(metavar="LEVEL", help="off, low, medium or high.")]


def _model_names(incomplete: str) -> list[str]:
    """What the shell offers for `--model`. A broken configuration must not print into the user's line."""
    from llmclient.cli.configuration import find_file, route_names

    try:
        file = find_file(os.environ.get("LLMCLIENT_CONFIG"))
        return _completions([*route_names(file), *[one.model for _, one in make_client(None, file).members]])
    except LlmError:
        return []


def _conversation_names(incomplete: str) -> list[str]:
    from llmclient.cli.conversations import list_stored

    return _completions([one.name for one in list_stored() if one.name])


def _completions(names: list[str]) -> list[str]:
    """Some shells evaluate what they are offered, so a name that would need quoting is left out."""
    return [name for name in dict.fromkeys(names) if re.fullmatch(r"[\w./:@-]+", name)]


Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="VENDOR:MODEL, or a model of a configured vendor.",
        autocompletion=_model_names,
    ),
]
ConversationName = Annotated[
    str | None,
    typer.Option(
        "--conversation",
        "-C",
        metavar="NAME",
        help="Continue the history of this name, and store the new turns.",
        autocompletion=_conversation_names,
    ),
]


def make_client(providers: list[str] | None, config: str | None, model: str | None = None) -> LlmClient:
    return LlmClient(**read_setup(providers, config, model))


def call_options(
    system: str | None,
    max_tokens: int | None,
    temperature: float | None,
    reasoning: Effort | None,
    timeout: float | None = None,
) -> dict[str, Any]:
    return {
        "system": system,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "reasoning": reasoning and reasoning.value,
        "timeout": timeout,
    }


def answer_options(schema: str | None, search: bool) -> dict[str, Any]:
    """The call's options for `--schema` and `--search`."""
    settings: dict[str, Any] = {}
    if schema is not None:
        from llmclient.cli.schema import read_schema

        settings["output"] = read_schema(schema)
    if search:
        from llmclient import WebSearch

        settings["tools"] = [WebSearch()]
    return settings


def read_input(asked_for: bool) -> bytes:
    """All that is piped in. A terminal is read only when the user asked for that with `-`."""
    if sys.stdin is None or (sys.stdin.isatty() and not asked_for):
        return b""
    # A slow pipeline looks the same as a pipe that a job runner left open and will never write to.
    # Giving up on it would send a prompt without its input, so we wait and say why.
    timer = threading.Timer(_NOTICE_AFTER, terminal.notice, [_WAITING])
    if not asked_for:
        timer.start()
    try:
        return sys.stdin.buffer.read()
    finally:
        timer.cancel()


def read_turn(
    words: list[str] | None, attachments: list[str] | None, documents: list[str] | None = None
) -> ChatMessage:
    """Build the user's turn. Piped text goes before the question, where models make the best use of it."""
    parts: list[Text | Media | Document] = [
        *map(document, documents or ()),
        *map(attachment, attachments or ()),
    ]
    words = words or []
    question = " ".join(word for word in words if word != "-")
    if (piped := as_text(read_input(asked_for="-" in words))) is None:
        raise InvalidRequestError("standard input is not UTF-8 text: give other files with --attach")
    text = "\n\n".join(piece for piece in (piped, question) if piece.strip())
    if not text and not parts:
        raise InvalidRequestError("there is no prompt: give one as an argument, or pipe it in")
    return user_turn(text, parts)


def user_turn(text: str, parts: Sequence[Text | Media | Document]) -> ChatMessage:
    return ChatMessage("user", (*parts, *([Text(text)] if text else [])) if parts else text)


def attachment(source: str) -> Text | Media:
    """A file or a URL as a part. A text file is sent as text, which every provider takes."""
    content = read_source(source)
    return Text(f"File {Path(source).name}:\n\n{content}") if isinstance(content, str) else content


def document(source: str) -> Document:
    """A file as a part that the answer can cite. Its title is its path, which tells two `notes.txt` apart."""
    content = read_source(source)
    if isinstance(content, Media) and content.kind != "pdf":
        raise InvalidRequestError(
            f"{source} is not a text file or a PDF, so it cannot be cited: use --attach"
        )
    return Document(content, title=source)


def read_source(source: str) -> str | Media:
    """A text file's text, or any other file or URL as media. Raises `InvalidRequestError` for the rest."""
    if re.match(r"[a-z][a-z0-9]+://|data:", source):
        return Media.from_url(source)
    path = Path(os.path.expanduser(source))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {source}: {error.strerror}") from None
    if not data.startswith((b"%PDF-", b"GIF8")) and (text := as_text(data)) is not None:
        return text
    try:
        if (media := Media.from_path(path)).kind in ("image", "pdf", "audio", "video"):
            return media
    except InvalidRequestError:
        pass  # That error's advice is for Python callers, so the one below replaces it.
    raise InvalidRequestError(f"{source} is not an image, a PDF, audio, video or UTF-8 text")


def as_text(data: bytes) -> str | None:
    """The text with plain line ends, or None if the bytes are not text."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell saves it.
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else re.sub(r"\r\n?", "\n", text).strip("\n")
