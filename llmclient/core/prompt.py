"""Reading what the caller passed as a prompt."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from llmclient.core.messages import (
    ChatMessage,
    Reasoning,
    Text,
    ToolResult,
    check_message,
    is_blank,
)
from llmclient.core.openai_shape import read_message, write_messages
from llmclient.errors import InvalidRequestError

Prompt: TypeAlias = str | Sequence[ChatMessage | Mapping[str, Any]]
"""A string, which is one user turn, or messages and OpenAI-shaped dicts, mixed freely."""

_TEXT_ROLES = ("user", "assistant", "system")


def to_messages(prompt: Prompt) -> list[ChatMessage]:
    """Read a string, or messages and OpenAI-shaped dicts, as a new list of checked messages."""
    if isinstance(prompt, str):
        return [ChatMessage("user", prompt)]
    if type(prompt) is not list and (
        not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray)
    ):
        raise InvalidRequestError(f"a prompt is a string or a list of messages, not {type(prompt).__name__}")
    messages: list[ChatMessage] = []
    try:
        for item in prompt:
            if type(item) is dict and len(item) == 2 and type(text := item.get("content")) is str:
                message = ChatMessage(item.get("role"), text)  # type: ignore[arg-type]
            else:
                message = _read(item)
            if message.role not in _TEXT_ROLES or type(message.content) is not str:
                check_message(message)
            messages.append(message)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"message {len(messages)}: {error}") from None
    return messages


def _read(item: object) -> ChatMessage:
    if isinstance(item, ChatMessage):
        return item
    if dump := getattr(item, "model_dump", None):  # A message object from the openai SDK.
        item = dump()
    if not isinstance(item, Mapping):
        raise InvalidRequestError(f"expected a ChatMessage or a dict, not {type(item).__name__}")
    return read_message(item)


def read_prompt(prompt: Prompt) -> list[ChatMessage]:
    """As `to_messages`, for a prompt that is about to be sent: it must ask something."""
    messages = to_messages(prompt)
    index = len(messages)
    while (index := index - 1) >= 0:
        message = messages[index]
        if not _is_empty(message):
            return messages
        # Leaving it out would make the model go on with its own last answer.
        if message.role == "user":
            where = "" if len(messages) == 1 else f": message {index}, the last user turn, has no content"
            raise InvalidRequestError(f"the prompt is empty{where}")
    raise InvalidRequestError("the prompt is empty")


def _is_empty(message: ChatMessage) -> bool:
    if isinstance(message.content, str):
        return is_blank(message.content)
    return all(isinstance(p, Reasoning) or (isinstance(p, Text) and is_blank(p.text)) for p in message.parts)


def to_openai(messages: Prompt) -> list[dict[str, Any]]:
    """Plain OpenAI-shaped dicts. That shape has no place for reasoning, signatures or cache marks."""
    return [item for message in to_messages(messages) for item in write_messages(message)]


def format_history_as_prompt(messages: Prompt) -> str:
    """A `User: …` / `Assistant: …` transcript of the text, for completion-style code."""
    return "\n\n".join(f"{m.role.capitalize()}: {_spoken(m)}" for m in to_messages(messages))


def _spoken(message: ChatMessage) -> str:
    """An answer's text parts run on. Anyone else's are paragraphs."""
    if message.role == "assistant":
        return message.text
    return "\n\n".join([part.text for part in message.parts if isinstance(part, Text | ToolResult)])


def tagged(tag: str, text: str, gap: str = "") -> str:
    safe = re.sub(rf"<(?=\s*+/?\s*+{tag})", "&lt;", text, flags=re.IGNORECASE)
    return f"<{tag}>{gap}{safe}{gap}</{tag}>"
