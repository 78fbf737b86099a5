"""What one reply sends: the system prompt, the tools, and as much of the history as fits.

The history is trimmed in blocks, and the cut is found by replaying it from its start. So every worker finds
the same cut, and the prefix that a provider has cached stays valid until a limit is passed again.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from llmclient.assistant.memory import MemoryDirectory
from llmclient.assistant.skills import SkillLibrary
from llmclient.core.messages import ChatMessage, Text, is_blank, message_bytes
from llmclient.core.prompt import tagged
from llmclient.core.response import Note
from llmclient.core.settings import suggestion
from llmclient.core.tools import Tool, read_tools
from llmclient.errors import ConfigurationError, InvalidRequestError

_TURN_TOKENS = 4


class AssistantSetup(NamedTuple):
    """What an assistant brings to every reply."""

    system: str | None
    tools: tuple[Tool, ...]
    skills: SkillLibrary | None
    memory: MemoryDirectory | None
    default_system: str | None  # The client's default `system`.


class ComposedPrompt(NamedTuple):
    preamble: list[ChatMessage]  # One message, or none.
    tools: tuple[Tool, ...]
    notes: list[Note]


async def compose(
    setup: AssistantSetup, options: Mapping[str, Any], leading: list[ChatMessage]
) -> ComposedPrompt:
    """Build the system message and the list of tools for one reply.

    Text that changes least goes first, so that the provider's cache covers as much as it can. The client
    later puts the tenant's own text before all of it. `leading` is the system messages that start the
    history.
    """
    texts = [setup.system, options.get("system")]
    instructed = any(texts) or leading
    notes: list[Note] = []
    tools = [*setup.tools, *options.get("tools", ())]
    tenant, memory = options.get("tenant"), setup.memory
    if memory is not None:
        tools.append(memory.tool)
    if (name := options.get("skill")) is not None:
        if setup.skills is None:
            raise ConfigurationError(f"skill={name!r} needs an assistant with skills=SkillLibrary(...)")
        skill = await setup.skills.load(name)
        texts.append(skill.text)
        notes += skill.notes
        if skill.tools is not None:
            tools = _narrow(tools, skill.tools, name)
    if memory is not None:
        if tenant is None:
            tools = [tool for tool in tools if tool is not memory.tool]
        else:
            remembered, more = await memory.for_prompt(tenant.id)
            texts.append(remembered)
            notes += more
    if not is_blank(background := options.get("background", "")):
        texts.append(tagged("background", background, "\n"))
    # Any system message replaces the client's default. A skill, memory or background should add to that
    # default, so it is put back here.
    if any(texts) and not instructed:
        texts.insert(0, setup.default_system)
    parts = [Text(text) for text in texts if text and not is_blank(text)]
    parts += [part for message in leading for part in message.parts if isinstance(part, Text)]
    try:
        return ComposedPrompt([ChatMessage("system", parts)] if parts else [], read_tools(tools), notes)
    except ValueError as error:
        raise InvalidRequestError(f"tools {error}") from None


def _narrow(tools: list[Tool], allowed: tuple[str, ...], skill: str) -> list[Tool]:
    """Keep only the tools that a skill allows."""
    names = [tool.name for tool in tools]
    for name in allowed:
        if name not in names:
            hint = suggestion(name, names) if names else ": the assistant has no tools"
            raise ConfigurationError(f"the skill {skill!r} names the unknown tool {name!r}{hint}")
    return [tool for tool in tools if tool.name in allowed]


def tokens_in(message: ChatMessage) -> int:
    return message_bytes(message) // 4 + _TURN_TOKENS


def _has_content(message: ChatMessage) -> bool:
    """Whether a turn will be sent. A blank one is not, so it cannot start an exchange."""
    return not isinstance(message.content, str) or not is_blank(message.content)


class HistoryWindow:
    """The turns that are sent: the newest whole exchanges that fit, and every system message.

    An exchange starts at a user turn. When a limit is passed, the oldest exchanges are dropped until about
    half of the limit is in use.
    """

    def __init__(self, max_turns: float, max_tokens: float) -> None:
        self._max_turns = max_turns
        self._max_tokens = max_tokens
        self._turns: list[ChatMessage] = []
        self._sizes: list[int] = []
        self._exchange_starts: list[int] = []  # Where each exchange starts.
        self._first = 0  # The oldest exchange that is kept.
        self._kept_system: dict[str, ChatMessage] = {}  # System messages of dropped exchanges, by their text.
        self._open_calls = 0
        self._count = 0
        self.tokens = 0
        self.dropped = 0

    def add(self, message: ChatMessage) -> None:
        if not self._exchange_starts or (
            message.role == "user" and self._open_calls <= 0 and _has_content(message)
        ):
            self._exchange_starts.append(len(self._turns))
        if message.role == "assistant":
            self._open_calls = len(message.tool_calls)
        elif message.role == "tool":
            self._open_calls -= len(message.parts)
        size = tokens_in(message)
        self._turns.append(message)
        self._sizes.append(size)
        self._count += message.role != "system"
        self.tokens += size
        if self._count > self._max_turns or self.tokens > self._max_tokens:
            self._shrink(self._max_turns / 2, self._max_tokens / 2)

    def halve(self) -> bool:
        """Drop about half of what is kept, and say whether anything could go."""
        before = self.dropped
        self._shrink(math.inf, self.tokens / 2)
        return self.dropped > before

    @property
    def is_over(self) -> bool:
        return self._count > self._max_turns or self.tokens > self._max_tokens

    def turns(self) -> list[ChatMessage]:
        # Kept system messages go after the first user turn. Before it, they would join the system prompt and
        # gain its authority.
        start = self._exchange_starts[self._first]
        return [self._turns[start], *self._kept_system.values(), *self._turns[start + 1 :]]

    def _shrink(self, turns: float, tokens: float) -> None:
        while (self._count > turns or self.tokens > tokens) and self._first + 1 < len(self._exchange_starts):
            for index in range(self._exchange_starts[self._first], self._exchange_starts[self._first + 1]):
                if (message := self._turns[index]).role == "system":
                    if repeated := self._kept_system.pop(message.text, None):
                        self.tokens -= tokens_in(repeated)
                    self._kept_system[message.text] = message
                else:
                    self._count -= 1
                    self.tokens -= self._sizes[index]
                    self.dropped += 1
            self._first += 1
