"""What an adapter is given to translate."""

from collections.abc import Mapping
from typing import Any

from llmclient.core.messages import Cache, ChatMessage, Document, Text, paragraphs
from llmclient.core.output import Output
from llmclient.core.provider_tools import HostedTool
from llmclient.core.response import Note
from llmclient.core.tools import Tool
from llmclient.errors import UnsupportedError
from llmclient.translate.quirks import Quirks


class Request:
    """One call, after the shared rewrites: everything in it is legal for this provider.

    The preamble is apart from `messages`, and one tool turn follows each assistant turn that calls tools.
    """

    preamble: tuple[Text, ...] = ()  # Several parts only where a cache mark divides them.
    tools: tuple[Tool, ...] = ()
    hosted_tools: tuple[HostedTool, ...] = ()  # Those that the provider is to run.
    tool_specs: tuple[Mapping[str, Any], ...] = ()  # The same, as this format spells them.
    tool_body: Mapping[str, Any] = {}  # What they add to the body besides.
    has_functions: bool = False  # Known before `tools` is filled in.
    has_extra_tools: bool = False  # `extra_body` declares some.
    documents: tuple[Document, ...] = ()  # All those of the prompt, in order.
    asks_for_quotes: bool = False  # The model was asked to cite them in tags, which the decoder takes out.
    said: str = ""  # The answer so far, from earlier requests. Spans count from its start.
    resumes: bool = False  # The last turn paused, and goes back as it came.
    resume_token: str | None = None  # Or this stands for it.
    tool_choice: str | None = None  # "auto", "required", "none" or a tool's name.
    effort: str | None = None
    cache: Cache = False
    output: Output | None = None
    schema: dict[str, Any] | None = None  # For the provider's own schema mode.
    strict: bool = False  # The schema fits the provider's strict dialect.
    wrapped: bool = False  # The schema holds the output under a key, to make it an object.
    local_stops: tuple[str, ...] = ()  # Stop sequences that the decoder applies.
    echo: str = ""  # Text that the caller already has, and that the answer may start by repeating.
    limit_is_ours: bool = False  # The client chose `max_tokens`, and not the caller.
    argument_names: Mapping[str, dict[str, str]] = {}  # By tool: the caller's name for each renamed argument.
    media_bytes: int = 0  # Of the media that are sent inline.
    size: int = 0  # Of the body, in bytes.
    live: bool = False  # The caller is given events as they come. `stream` is about the wire.
    keeps_frames: bool = False  # For `response.raw`.
    verbatim: bool = False  # The body is the caller's own, and `messages` are only what was read of it.
    headers: Mapping[str, str] = {}  # Those of the caller's that go along, and settings sent as headers.
    format: str = ""
    model: str = ""

    def __init__(self, messages: list[ChatMessage], stream: bool, quirks: Quirks, issuer: str) -> None:
        self.messages = messages
        self.stream = stream
        self.quirks = quirks
        self.issuer = issuer
        self.settings: dict[str, Any] = {}  # The settings that go on the wire, by their names here.
        self.notes: list[Note] = []

    @property
    def system(self) -> str:
        """The preamble as one string, which is empty if there is none."""
        return paragraphs(self.preamble)

    @property
    def is_reasoning(self) -> bool:
        """Whether the model will reason, because it is asked to or does so by itself."""
        return self.quirks["reasons"] != "if_asked" if self.effort is None else self.effort != "off"

    def note(self, code: str, message: str) -> None:
        """Tell the caller about something that was moved, rewritten or left out."""
        self.notes.append(Note(code, message))

    def note_once(self, code: str, message: str) -> None:
        """As `note`, for what may hold of many parts alike."""
        if Note(code, message) not in self.notes:
            self.note(code, message)


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"passed over: it cannot take {what}", code="unsupported")
