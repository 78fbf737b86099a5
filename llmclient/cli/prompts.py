"""A user's turn, from arguments, piped text and attachments."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from llmclient import ChatMessage, InvalidRequestError, Media, Text
from llmclient.cli.piped import read_input


def read_turn(words: list[str] | None, attachments: list[str] | None) -> ChatMessage:
    """Piped text goes before the question, where models make the best use of it."""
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
    """A text file is sent as text, which every provider takes."""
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
        pass  # Its advice is for Python callers.
    raise InvalidRequestError(f"{source} is not an image, a PDF, audio, video or UTF-8 text")


def _as_text(data: bytes) -> str | None:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").strip("\n")
