"""The system prompt and the tools of one reply."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llmclient.assistant.memory import MemoryDirectory
from llmclient.assistant.skills import SkillLibrary
from llmclient.core.messages import ChatMessage, Text, is_blank
from llmclient.core.prompt import tagged
from llmclient.core.response import Note
from llmclient.core.settings import suggestion
from llmclient.core.tools import Tool, read_tools
from llmclient.errors import ConfigurationError, InvalidRequestError


class Profile(NamedTuple):
    """What an assistant brings to every reply."""

    system: str | None
    tools: tuple[Tool, ...]
    skills: SkillLibrary | None
    memory: MemoryDirectory | None
    fallback: str | None  # The client's default `system`.


class Composed(NamedTuple):
    preamble: list[ChatMessage]  # One message, or none.
    tools: tuple[Tool, ...]
    notes: list[Note]


async def compose(profile: Profile, options: Mapping[str, Any], leading: list[ChatMessage]) -> Composed:
    """The steadiest text goes first, for the cache's sake. The client puts the tenant's before it all."""
    texts = [profile.system, options.get("system")]
    instructed = any(texts) or leading
    notes: list[Note] = []
    tools = [*profile.tools, *options.get("tools", ())]
    tenant, memory = options.get("tenant"), profile.memory
    if memory is not None:
        tools.append(memory.tool)
    if (name := options.get("skill")) is not None:
        if profile.skills is None:
            raise ConfigurationError(f"skill={name!r} needs an assistant with skills=SkillLibrary(...)")
        skill = await profile.skills.load(name)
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
    if any(texts) and not instructed:  # Any preamble would replace it, and these were not meant to.
        texts.insert(0, profile.fallback)
    parts = [Text(text) for text in texts if text and not is_blank(text)]
    parts += [part for message in leading for part in message.parts if isinstance(part, Text)]
    try:
        return Composed([ChatMessage("system", parts)] if parts else [], read_tools(tools), notes)
    except ValueError as error:
        raise InvalidRequestError(f"tools {error}") from None


def _narrow(tools: list[Tool], allowed: tuple[str, ...], skill: str) -> list[Tool]:
    names = [tool.name for tool in tools]
    for name in allowed:
        if name not in names:
            hint = suggestion(name, names) if names else ": the assistant has no tools"
            raise ConfigurationError(f"the skill {skill!r} names the unknown tool {name!r}{hint}")
    return [tool for tool in tools if tool.name in allowed]
