"""A request as the gateway received it, and a reply's frames as they came.

A provider of the caller's own format is sent the first and answers with the second, so that fields and blocks
that this library does not know are not lost. Every other provider gets the call's messages and options.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from llmclient.core.events import CustomEvent
from llmclient.core.messages import ChatMessage
from llmclient.core.response import Attempt, Note

SENT_VERBATIM = Note("sent_verbatim", "the request was sent as the caller wrote it")


class Verbatim(msgspec.Struct, frozen=True):
    """One request, both as it was written and as it was read."""

    format: str
    body: Mapping[str, Any]  # Without the model, the token limit and the choice of streaming.
    headers: Mapping[str, str]
    size: int  # Of all that was received, in bytes.
    messages: Sequence[ChatMessage]
    options: Mapping[str, Any]
    unknown: Mapping[str, Any]  # The body's top-level fields that no option stands for.
    notes: Sequence[Note]  # What else the messages and options leave out.
    untranslatable: str | None  # What they leave out that the request cannot do without.
    issuers: frozenset[str]  # The endpoints whose signatures the messages hold and the body does not.
    must_translate: bool  # Only the messages and options may be sent, since hooks see nothing else.
    is_reply_rewritten: bool  # The caller gets only what the client reads of the reply.
    # The call puts its list of attempts here. One that is cancelled has no result or error to hold it.
    records: list[Sequence[Attempt]]

    def __repr__(self) -> str:
        return f"Verbatim({self.format!r})"  # It holds the prompt.


class FrameEvent(CustomEvent, frozen=True):
    """One frame of the reply to a verbatim request, with its data as bytes. It precedes its own events."""
