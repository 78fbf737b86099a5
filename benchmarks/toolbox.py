"""Twenty tools to offer, both as typed functions and as JSON schemas, and one that a loop runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from . import content

_SUBJECTS = ["ferries", "crates", "berths", "crews", "tides"]
_VERBS = ["find", "count", "export", "archive"]
_QUERY = "Words to look for."
_LIMIT = "The most rows to touch."
_ORDER = "Which rows come first."


# Hashed by identity, so that a driver can cheaply keep its own form of the tools, as a program would.
@dataclass(frozen=True, eq=False)
class Toolbox:
    functions: list[Callable[..., str]]
    schemas: list[dict[str, Any]]  # each with `name`, `description` and `parameters`


def _function(name: str, description: str) -> Callable[..., str]:
    def tool(query: str, limit: int, order: Literal["newest", "oldest"] = "newest") -> str:
        raise AssertionError("the benchmark runs no tool")

    tool.__name__ = tool.__qualname__ = name
    arguments = f"    query: {_QUERY}\n    limit: {_LIMIT}\n    order: {_ORDER}\n"
    tool.__doc__ = f"{description}\n\nArgs:\n{arguments}"
    return tool


def _schema(name: str, description: str) -> dict[str, Any]:
    properties = {
        "query": {"type": "string", "description": _QUERY},
        "limit": {"type": "integer", "description": _LIMIT},
        "order": {"type": "string", "enum": ["newest", "oldest"], "default": "newest", "description": _ORDER},
    }
    parameters = {"type": "object", "properties": properties, "required": ["query", "limit"]}
    return {"name": name, "description": description, "parameters": parameters}


_PAGE = content.text(100, seed=2000)


def read_log(ferry: str, page: int) -> str:
    """Read one page of a ferry's log.

    Args:
        ferry: The ferry's name.
        page: Counts from 1.
    """
    return f"Page {page} of {ferry}: {_PAGE}"


_DESCRIPTIONS = {
    f"{verb}_{subject}": f"{verb.capitalize()} the {subject} in the harbour's register that match a query."
    for subject in _SUBJECTS
    for verb in _VERBS
}
TOOLBOX = Toolbox(
    [_function(*row) for row in _DESCRIPTIONS.items()], [_schema(*row) for row in _DESCRIPTIONS.items()]
)
FIVE_TOOLS = Toolbox(TOOLBOX.functions[:5], TOOLBOX.schemas[:5])
