"""What follows a failed attempt, and the turns that ask a model to go on or to correct itself. All pure."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec.structs import replace

from llmclient.core.messages import ChatMessage, Part, Reasoning, Text, ToolCall, as_content

OnInterrupt: TypeAlias = Literal["raise", "restart", "continue"]
_GO_ON = (
    "Your last answer was cut off. Continue it from exactly where it stopped. "
    "Do not repeat any of it, and do not mention the interruption."
)


def recovery(on_interrupt: OnInterrupt, shown: bool, continuable: bool) -> Literal["unseen"] | OnInterrupt:
    """`shown`: the caller has been given content. `continuable`: that content is cut-off plain text."""
    if not shown:
        return "unseen"
    return "raise" if on_interrupt == "continue" and not continuable else on_interrupt


def is_only_words(message: ChatMessage) -> bool:
    return all(isinstance(part, Text | Reasoning) for part in message.parts)


def ask_to_continue(said: str) -> list[ChatMessage]:
    return [ChatMessage("assistant", said), ChatMessage("system", _GO_ON)] if said.strip() else []


def joined(thought: str, said: str, rest: ChatMessage) -> ChatMessage:
    """One turn from the reasoning and text that were cut off, and the next attempt's answer."""
    parts: Sequence[Part] = rest.parts if rest.content else ()
    if said:  # Signatures were issued for the continuation's prompt, so they are of no use with this turn.
        thought += "".join([part.text for part in parts if isinstance(part, Reasoning)])
        others = [part for part in parts if not isinstance(part, Text | Reasoning)]
        unsigned = [replace(part, replay=None) if isinstance(part, ToolCall) else part for part in others]
        parts = [Text(said + rest.text), *unsigned]
    return ChatMessage("assistant", as_content([Reasoning(thought), *parts] if thought else [*parts]))


def ask_to_correct(answer: ChatMessage, errors: Sequence[str]) -> list[ChatMessage]:
    problems = "".join(f"\n- {error}" for error in errors)
    return [
        answer,
        ChatMessage("user", f"That answer is not valid:{problems}\nGive the corrected JSON alone."),
    ]
