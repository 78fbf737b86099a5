"""What every step of one reply sends: the system prompt and the tools."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llmclient.assistant.memory import MemoryDirectory
from llmclient.assistant.skills import SkillLibrary
from llmclient.core.messages import ChatMessage, Text, is_blank
from llmclient.core.response import Note
from llmclient.core.settings import suggestion
from llmclient.core.tools import AnyTool, read_tools
from llmclient.core.wrappers import tagged
from llmclient.errors import ConfigurationError, InvalidRequestError


class AssistantSetup(NamedTuple):
    """What an assistant brings to every reply."""

    system: str | None
    tools: tuple[AnyTool, ...]
    skills: SkillLibrary | None
    memory: MemoryDirectory | None
    default_system: str | None  # The client's default `system`.


class ComposedPrompt(NamedTuple):
    preamble: list[ChatMessage]  # One message, or none.
    tools: tuple[AnyTool, ...]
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


def _narrow(tools: list[AnyTool], allowed: tuple[str, ...], skill: str) -> list[AnyTool]:
    """Keep only the tools that a skill allows."""
    names = [tool.name for tool in tools]
    for name in allowed:
        if name not in names:
            hint = suggestion(name, names) if names else ": the assistant has no tools"
            raise ConfigurationError(f"the skill {skill!r} names the unknown tool {name!r}{hint}")
    return [tool for tool in tools if tool.name in allowed]
