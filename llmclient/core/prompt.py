"""Reading what the caller passed as a prompt."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol, TypeAlias

from llmclient.core import anthropic_shape, langchain_shape, responses_shape
from llmclient.core.messages import (
    ChatMessage,
    Reasoning,
    Text,
    ToolResult,
    check_message,
    is_blank,
)
from llmclient.core.openai_shape import as_dict, read_message, write_messages
from llmclient.core.slips import REQUIRED
from llmclient.errors import InvalidRequestError


class SdkObject(Protocol):
    """A message or an item from OpenAI's or Anthropic's SDK, or from LangChain."""

    def model_dump(self) -> Mapping[str, Any]: ...


Prompt: TypeAlias = str | Sequence[ChatMessage | Mapping[str, Any] | SdkObject | tuple[str, Any]]
"""A string, which is one user turn, or messages in our shape, OpenAI's, Anthropic's or LangChain's."""

_TEXT_ROLES = ("user", "assistant", "system")


def to_messages(prompt: Prompt) -> list[ChatMessage]:
    """Read a string, or messages of any known shape, as a new list of checked messages."""
    if isinstance(prompt, str):
        return [ChatMessage("user", prompt)]
    if type(prompt) is not list and (
        not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray)
    ):
        if prompt is REQUIRED:
            raise TypeError("the prompt is missing: pass it as the first argument")
        raise InvalidRequestError(f"a prompt is a string or a list of messages, not {type(prompt).__name__}")
    messages: list[ChatMessage] = []
    items: list[int] = []  # The places of the messages that were Responses items.
    extra = 0  # Anthropic's user turn can become two messages.
    try:
        for item in prompt:
            if (
                type(item) is dict
                and len(item) == 2
                and type(text := item.get("content")) is str
                and "role" in item
            ):
                message = ChatMessage(item["role"], text)
            elif isinstance(item, ChatMessage):
                message = item
            else:
                *results, message = _read(item, items, len(messages))
                for turn in results:
                    check_message(turn)
                messages += results
                extra += len(results)
            if message.role not in _TEXT_ROLES or type(message.content) is not str:
                check_message(message)
            messages.append(message)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"message {len(messages) - extra}: {error}") from None
    return _with_items_joined(messages, set(items)) if items else messages


def _read(item: object, items: list[int], place: int) -> list[ChatMessage]:
    if langchain_shape.is_message(item):
        return langchain_shape.read_message(item)
    if not isinstance(item := as_dict(item), Mapping):
        raise InvalidRequestError(f"expected a ChatMessage or a dict, not {type(item).__name__}")
    if responses_shape.is_item(item):
        items.append(place)
        return [responses_shape.read_item(item)]
    return anthropic_shape.read_message(item) if anthropic_shape.is_message(item) else [read_message(item)]


def _with_items_joined(messages: list[ChatMessage], items: set[int]) -> list[ChatMessage]:
    """Each run of assistant messages that has a Responses item in it is one answer."""
    joined: list[ChatMessage] = []
    for is_answer, places in groupby(range(len(messages)), lambda at: messages[at].role == "assistant"):
        run = {at: messages[at] for at in places}
        is_one = is_answer and not items.isdisjoint(run)
        joined += [responses_shape.as_one_turn([*run.values()])] if is_one else run.values()
    return joined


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
