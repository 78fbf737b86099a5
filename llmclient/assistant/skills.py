"""Skills: instructions in files, loaded into the prompt by name."""

import math
import os
import re
from pathlib import Path
from typing import Any

import anyio.to_thread
import msgspec

from llmclient.core.policies import is_count
from llmclient.core.response import Note
from llmclient.core.settings import suggestion
from llmclient.core.wrappers import tagged
from llmclient.errors import ConfigurationError, InvalidRequestError
from llmclient.extras import needs_extra
from llmclient.files import ID_RULE, is_id, read_text, subfolder

_FILE = "SKILL.md"
_FENCE = "---"
_OPENS_BLOCK = re.compile(r":\s+[|>][+-]?$")
_TOOL_KEYS = ("allowed-tools", "allowed_tools", "skills_used")
_COMMENTS = re.compile(r"(?:<!--.*?-->\s*)*+", re.DOTALL)
_YAML_NULLS = ("", "null", "~")
_MAX_FRONT_MATTER = 16_384


class Skill(msgspec.Struct, frozen=True):
    """One `SKILL.md`. `tools` is None unless its front matter narrows them."""

    name: str
    description: str
    body: str
    see_also: tuple[str, ...]
    tools: tuple[str, ...] | None


class LoadedSkill(msgspec.Struct, frozen=True):
    """A skill with those that it names, as it goes into the prompt."""

    text: str
    tools: tuple[str, ...] | None
    notes: tuple[Note, ...]


class SkillLibrary:
    """Reads `<root>/<name>/SKILL.md`, off the event loop and with nothing cached.

    A skill is sent whole. If you set `max_chars`, its body is cut there, with a note. `see_also_chars` does
    the same for each skill in its `see_also`.
    """

    def __init__(
        self, root: str | os.PathLike[str], *, max_chars: int | None = None, see_also_chars: int | None = None
    ) -> None:
        if not all(limit is None or is_count(limit) for limit in (max_chars, see_also_chars)):
            raise ConfigurationError("max_chars and see_also_chars must be whole numbers, 1 or more, or None")
        self._root = Path(root).absolute()
        self._max_chars = max_chars
        self._see_also_chars = see_also_chars

    async def names(self) -> list[str]:
        """Return the names of the skills, sorted."""
        return await anyio.to_thread.run_sync(self._names)

    async def get(self, name: str) -> Skill:
        """Read one skill from its file, and return it.

        Raises `InvalidRequestError` for an unknown name, and `ConfigurationError` if the file is malformed or
        the library is empty.
        """
        return await anyio.to_thread.run_sync(self._read, name, abandon_on_cancel=True)

    async def load(self, name: str) -> LoadedSkill:
        return await anyio.to_thread.run_sync(self._load, name, abandon_on_cancel=True)

    def _names(self) -> list[str]:
        return sorted(path.parent.name for path in self._root.glob(f"*/{_FILE}") if is_id(path.parent.name))

    def _load(self, name: str) -> LoadedSkill:
        skill = self._read(name)
        shown = [(skill, self._max_chars)]
        for other in dict.fromkeys(skill.see_also):
            try:
                if other != name:
                    shown.append((self._read(other), self._see_also_chars))
            except InvalidRequestError as error:
                raise ConfigurationError(f"see_also of skill {name!r}: {error}") from None
        texts, notes = [], []
        for each, limit in shown:
            body = each.body
            if limit is not None and len(body) > limit:
                body = f"{body[:limit]}\n[The rest was cut.]"
                notes.append(Note("skill_cut", f"the skill {each.name!r} was cut at {limit} characters"))
            texts.append(tagged("skill", f"Name: {each.name}\n{body}", "\n"))
        return LoadedSkill("\n\n".join(texts), skill.tools, tuple(notes))

    def _read(self, name: str) -> Skill:
        if not is_id(name):
            raise InvalidRequestError(f"a skill name must be {ID_RULE}, not {name!r:.80}")
        folder = subfolder(self._root, name)
        text = None if folder is None else read_text(folder, _FILE)
        if text is None:
            if not (names := self._names()):
                raise ConfigurationError(f"unknown skill {name!r}: {self._root} holds no <name>/{_FILE}")
            raise InvalidRequestError(f"unknown skill {name!r}{suggestion(name, names)}")
        try:
            return _parse(name, text)
        except ValueError as error:
            raise ConfigurationError(f"{self._root / name / _FILE}: {error}") from None


def _parse(name: str, text: str) -> Skill:
    text = _COMMENTS.sub("", text, count=1)  # A licence header must not hide the front matter.
    if not text:  # An empty skill would give no instructions and allow every tool.
        raise ValueError("it is empty")
    fields: dict[str, Any] = {}
    lines = [line.rstrip() for line in text.split("\n")]
    if lines[0] == _FENCE:
        end = _closing_fence(lines[1:]) + 1
        fields, lines = _front_matter("\n".join(lines[1:end])), lines[end + 1 :]
    body = "\n".join(lines).strip()
    metadata = {} if fields.get("metadata", "") in _YAML_NULLS else fields["metadata"]
    if not isinstance(metadata, dict):
        raise ValueError("metadata must be a mapping")
    # Every spelling of the key counts, at the top or under `metadata`, because overlooking one would allow
    # every tool. A key with no value allows no tools.
    given = [_names(place, key) or () for place in (fields, metadata) for key in _TOOL_KEYS if key in place]
    see_also = (*(_names(fields, "see_also") or ()), *(_names(metadata, "see_also") or ()))
    description = fields.get("description")
    tools = tuple(tool for names in given for tool in names) if given else None
    return Skill(name, description if isinstance(description, str) else "", body, see_also, tools)


def _closing_fence(lines: list[str]) -> int:
    """The index of the `---` that ends the front matter.

    It may be indented by mistake. Inside a YAML block scalar, though, an indented `---` is part of the text.
    """
    block = math.inf  # Lines that are indented more than this are in a block.
    for index, line in enumerate(lines):
        indent = len(line) - len(line.lstrip())
        if line and indent <= block:
            if line.strip() == _FENCE:
                return index
            block = indent if _OPENS_BLOCK.search(line) else math.inf
    raise ValueError("its front matter has no closing ---")


def _front_matter(text: str) -> dict[str, Any]:
    with needs_extra("skills", "A skill with front matter"):
        import yaml

    if len(text) > _MAX_FRONT_MATTER:
        raise ValueError(f"its front matter is over {_MAX_FRONT_MATTER} characters")
    try:
        # This loader makes only strings, lists and dicts, so a tool called `on` or `404` keeps its name.
        fields = yaml.load(f"\n{text}", yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else ""
        raise ValueError(f"its front matter is not valid YAML{where}") from None
    if not isinstance(fields, dict):
        raise ValueError("its front matter must be a mapping")
    return fields


def _names(fields: dict[str, Any], key: str) -> tuple[str, ...] | None:
    value = fields.get(key, "")
    if value in _YAML_NULLS:
        return None
    if isinstance(value, str):
        return tuple(value.replace(",", " ").split())
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"{key} must be a list of names")
    return tuple(item.strip() for item in value)
