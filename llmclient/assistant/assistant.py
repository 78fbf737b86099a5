"""The assistant, and the stream of one of its replies."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Generic, Self, TypeVar, Unpack, overload

from llmclient.assistant.loop import ReplyLoop
from llmclient.assistant.memory import MemoryDirectory
from llmclient.assistant.options import REPLY_OPTIONS, ReplyOptions
from llmclient.assistant.prompt import AssistantSetup
from llmclient.assistant.skills import SkillLibrary
from llmclient.assistant.values import (
    Reply,
    ReplyEvent,
    Summarizer,
)
from llmclient.client import LlmClient
from llmclient.core.messages import ChatMessage
from llmclient.core.prompt import Prompt, read_prompt
from llmclient.core.settings import read_options
from llmclient.core.tools import ToolLike
from llmclient.errors import (
    ConfigurationError,
    InvalidRequestError,
    LlmError,
)
from llmclient.stream import TextStream, unfinished

T_co = TypeVar("T_co", covariant=True)

T = TypeVar("T")
# These defaults of the client are also needed by the reply loop.
_INHERITED = ("tenant", "accept", "tool_choice")


class ReplyStream(Generic[T_co]):
    """The events of all steps of one reply, and one `done` at the end.

    Entering `async with` waits for the first event. Leaving it closes the connection and cancels the tools.
    """

    def __init__(self, loop: ReplyLoop) -> None:
        self._loop = loop
        self._pending: list[ReplyEvent] = []  # Unread events, in reverse order.
        self._closed_by_caller = False

    async def __aenter__(self) -> Self:
        if not self._pending:
            await self._fetch()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ReplyEvent:
        if not self._pending:
            self._raise_if_broken()
            await self._fetch()
            if not self._pending:
                raise StopAsyncIteration
        return self._pending.pop()

    def iter_text(self) -> TextStream:
        """Iterate over the text of all steps, without the other events.

        Text cannot be taken back, so a step that would have restarted raises `StreamInterruptedError`.
        """
        self._loop.forbid_restarts()
        return TextStream(self)

    @property
    def response(self) -> Reply[T_co]:
        """The whole reply. Raises `LlmError` until the stream has been read to its end."""
        if self._loop.reply is None:
            raise unfinished(self._loop.closed)
        return self._loop.reply

    reply = response

    @property
    def partial(self) -> Reply[T_co]:
        """The reply so far. Its `finish_reason` is `other` until the end."""
        return self._loop.reply or self._loop.build("other")

    @property
    def messages(self) -> list[ChatMessage]:
        """The turns that are complete. Keep them if you leave early, so that no tool runs twice."""
        return list(self._loop.messages)

    async def aclose(self) -> None:
        """Close the connection and cancel the tools. This is safe to repeat."""
        self._discard_unread()
        await self._loop.aclose()

    def _discard_unread(self) -> None:
        self._pending, self._closed_by_caller = [], True

    def _take(self) -> ReplyEvent | None:
        """The next event if it is already here. The blocking stream calls this from its reader's thread."""
        try:
            return self._pending.pop()
        except IndexError:  # Testing first would race with another thread's `close`.
            return None

    async def _fetch(self) -> None:
        self._pending = [*reversed(await self._loop.advance())]

    def _raise_if_broken(self) -> None:
        """Without an error, the caller would take an incomplete reply for a whole one."""
        if self._loop.closed and self._loop.reply is None and not self._closed_by_caller:
            error = copy(self._loop.failure) or LlmError("the reply had already failed or been cancelled")
            error.messages = self.messages
            raise error


class Assistant:
    """Answers one turn of a conversation, running tools as the model asks. It holds no conversation.

    The constructor raises `ConfigurationError` if an argument is wrong.

    Args:
        client: Makes the calls.
        system: The assistant's own instructions.
        tools: Typed functions, `tool(...)` values, or `Tool` values with no function, which pause the reply.
        skills: Where `skill=` is looked up.
        memory: Where each tenant's notes are kept.
        max_steps: The most model calls in one reply.
        max_turns: The most messages of history to send, system messages aside.
        max_context_tokens: The most tokens to send, as estimated, with system text and tools.
        summarize: Returns the text to send in place of the old steps of a tool loop that is over that limit.
        tool_timeout: Seconds for each tool call.
        max_result_bytes: A tool's result is cut to this.
    """

    def __init__(
        self,
        client: LlmClient,
        *,
        system: str | None = None,
        tools: Sequence[ToolLike] = (),
        skills: SkillLibrary | None = None,
        memory: MemoryDirectory | None = None,
        max_steps: int = 10,
        max_turns: int | None = None,
        max_context_tokens: int | None = None,
        summarize: Summarizer | None = None,
        tool_timeout: float = 60,
        max_result_bytes: int = 8000,
    ) -> None:
        for value, kind in ((client, LlmClient), (skills, SkillLibrary), (memory, MemoryDirectory)):
            if not isinstance(value, kind) and (value is not None or kind is LlmClient):
                hint = ": use SyncAssistant" if type(value).__name__ == "SyncLlmClient" else ""
                raise ConfigurationError(f"expected {kind.__name__}, not {type(value).__name__}{hint}")
        given = {
            "system": system,
            "tools": tools,
            "max_steps": max_steps or 0,
            "max_turns": max_turns,
            "max_context_tokens": max_context_tokens,
            "summarize": summarize,
            "tool_timeout": tool_timeout or 0,
            "max_result_bytes": max_result_bytes or 0,
        }
        try:
            self._limits = read_options(given, REPLY_OPTIONS)
        except InvalidRequestError as error:
            raise ConfigurationError(str(error)) from None
        self._client = client
        defaults = client.defaults
        self._setup = AssistantSetup(
            self._limits.pop("system", None),
            self._limits.pop("tools", ()),
            skills,
            memory,
            defaults.get("system"),
        )
        self._limits |= {name: defaults[name] for name in _INHERITED if name in defaults}

    @overload
    async def reply(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[ReplyOptions]
    ) -> Reply[None]: ...
    @overload
    async def reply(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[ReplyOptions]
    ) -> Reply[T]: ...
    @overload
    async def reply(
        self, prompt: Prompt, *, output: object, **options: Unpack[ReplyOptions]
    ) -> Reply[Any]: ...
    async def reply(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[ReplyOptions]
    ) -> Reply[Any]:
        """Answer the conversation in `prompt`, running the tools that the model asks for.

        Returns a `Reply`, whose `messages` extend the history. If a call needs a decision, its
        `finish_reason` is `input_required` and the call is in `pending`: call again with `decisions=`.

        Raises what `LlmClient.generate` raises, `InvalidRequestError` for a wrong decision or skill name, and
        `ConfigurationError` for a skill that cannot be loaded. An error from a reply that has begun has the
        turns so far as `.messages`. A tool's exception is not raised: the model is told that the tool failed.
        """
        return await self._start(self._client, prompt, {**options, "output": output}, False).complete()

    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[ReplyOptions]
    ) -> ReplyStream[None]: ...
    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[ReplyOptions]
    ) -> ReplyStream[T]: ...
    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: object, **options: Unpack[ReplyOptions]
    ) -> ReplyStream[Any]: ...
    def reply_stream(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[ReplyOptions]
    ) -> ReplyStream[Any]:
        """Answer as `reply` does, and return a `ReplyStream` of the events.

        A wrong prompt or option raises at once. Nothing is sent until the stream is entered or iterated,
        which is where the other errors of `reply` are raised.
        """
        return ReplyStream(self._start(self._client, prompt, {**options, "output": output}, True))

    def _start(
        self, client: LlmClient, prompt: Prompt, options: dict[str, Any], streaming: bool
    ) -> ReplyLoop:
        read = {**self._limits, **read_options(options, REPLY_OPTIONS)}
        # The budget is checked now, because a resumed reply runs tools before it calls the model.
        client._check_budget(read)
        return ReplyLoop(client, self._setup, read_prompt(prompt), read, streaming)
