"""What the user gives a command: the shared options, and a prompt with its piped text and attachments."""

import os
import re
import sys
import threading
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from llmclient import ChatMessage, ConfigurationError, InvalidRequestError, LlmClient, Media, Text
from llmclient.cli import terminal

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


def read_setup(providers: list[str] | None, config: str | None) -> dict[str, Any]:
    """The client's keywords: from the file or else the environment, with `--provider` over either."""
    from llmclient.config import read_chain, read_environment, read_file

    overrides = {"providers": read_chain(",".join(providers))} if providers else {}
    if config:
        return read_file(config, **overrides)
    try:
        return read_environment(**overrides)
    except ConfigurationError as error:
        if "no provider is named" not in str(error):
            raise
    raise ConfigurationError(
        "no provider is named: use --provider (as in -p ollama:qwen3:4b), --config or LLMCLIENT_PROVIDERS"
    )


def make_client(providers: list[str] | None, config: str | None) -> LlmClient:
    return LlmClient(**read_setup(providers, config))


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


def read_turn(words: list[str] | None, attachments: list[str] | None) -> ChatMessage:
    """Build the user's turn. Piped text goes before the question, where models make the best use of it."""
    parts = [attachment(source) for source in attachments or ()]
    words = words or []
    question = " ".join(word for word in words if word != "-")
    if (piped := _as_text(read_input(asked_for="-" in words))) is None:
        raise InvalidRequestError("standard input is not UTF-8 text: give other files with --attach")
    text = "\n\n".join(piece for piece in (piped, question) if piece.strip())
    if not text and not parts:
        raise InvalidRequestError("there is no prompt: give one as an argument, or pipe it in")
    return user_turn(text, parts)


def user_turn(text: str, parts: Sequence[Text | Media]) -> ChatMessage:
    return ChatMessage("user", (*parts, *([Text(text)] if text else [])) if parts else text)


def attachment(source: str) -> Text | Media:
    """A file or a URL as a part. A text file is sent as text, which every provider takes."""
    if re.match(r"[a-z][a-z0-9]+://|data:", source):
        return Media.from_url(source)
    path = Path(os.path.expanduser(source))
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"cannot read {source}: {error.strerror}") from None
    if not data.startswith((b"%PDF-", b"GIF8")) and (text := _as_text(data)) is not None:
        return Text(f"File {path.name}:\n\n{text}")
    try:
        if (media := Media.from_path(path)).kind in ("image", "pdf", "audio", "video"):
            return media
    except InvalidRequestError:
        pass  # That error's advice is for Python callers, so the one below replaces it.
    raise InvalidRequestError(f"{source} is not an image, a PDF, audio, video or UTF-8 text")


def _as_text(data: bytes) -> str | None:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").strip("\n")
