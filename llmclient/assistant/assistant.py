"""The assistant."""

from collections.abc import Sequence
from typing import Any, TypeVar, Unpack, overload

from llmclient.assistant.compose import Profile
from llmclient.assistant.memory import MemoryDirectory
from llmclient.assistant.options import REPLY_OPTIONS, ReplyOptions
from llmclient.assistant.skills import SkillLibrary
from llmclient.assistant.steps import Steps
from llmclient.assistant.stream import ReplyStream
from llmclient.assistant.values import Reply
from llmclient.client import LlmClient
from llmclient.core.prompt import Prompt, read_prompt
from llmclient.core.settings import read_options
from llmclient.core.tools import ToolLike
from llmclient.errors import ConfigurationError, InvalidRequestError

T = TypeVar("T")
_INHERITED = ("tenant", "accept", "tool_choice")  # The client's defaults that a reply acts on itself.


class Assistant:
    """Answers one turn of a conversation, running tools as the model asks. It holds no conversation.

    Args:
        client: Makes the calls.
        system: The assistant's own instructions.
        tools: Typed functions, `tool(...)` values, or `Tool` values with no function, which pause the reply.
        skills: Where `skill=` is looked up.
        memory: Where each tenant's notes are kept.
        max_steps: The most model calls in one reply.
        max_turns: The most messages of history to send, system messages aside.
        max_context_tokens: The most tokens to send, as estimated, with system text and tools.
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
        tool_timeout: float = 60,
        max_result_bytes: int = 8000,
    ) -> None:
        for value, kind in ((client, LlmClient), (skills, SkillLibrary), (memory, MemoryDirectory)):
            if not isinstance(value, kind) and (value is not None or kind is LlmClient):
                raise ConfigurationError(f"expected {kind.__name__}, not {type(value).__name__}")
        given = {
            "system": system,
            "tools": tools,
            "max_steps": max_steps or 0,
            "max_turns": max_turns,
            "max_context_tokens": max_context_tokens,
            "tool_timeout": tool_timeout or 0,
            "max_result_bytes": max_result_bytes or 0,
        }
        try:
            self._limits = read_options(given, REPLY_OPTIONS)
        except InvalidRequestError as error:
            raise ConfigurationError(str(error)) from None
        self._client = client
        defaults = client.defaults
        self._profile = Profile(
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
        """Answer, or pause with `pending` calls. An error carries the turns so far as `.messages`."""
        steps = self._steps(prompt, {**options, "output": output}, live=False)
        while steps.reply is None:
            await steps.advance()
        return steps.reply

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
        """As `reply`, as events. Nothing is sent until the stream is entered or iterated."""
        return ReplyStream(self._steps(prompt, {**options, "output": output}, live=True))

    def _steps(self, prompt: Prompt, options: dict[str, Any], live: bool) -> Steps:
        read = {**self._limits, **read_options(options, REPLY_OPTIONS)}
        self._client._check_budget(read)  # Now, since a resumed reply runs tools before it calls the model.
        return Steps(self._client, self._profile, read_prompt(prompt), read, live)
