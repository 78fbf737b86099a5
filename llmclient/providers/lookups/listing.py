"""Pages of a provider's models. For another format: `lister.register(MyAdapter, make_lister)`."""

import contextlib
import functools
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from llmclient.core.policies import is_count
from llmclient.core.response import ModelInfo
from llmclient.providers.base import Provider
from llmclient.providers.decoder import malformed

_INPUT_LIMITS = ("max_input_tokens", "inputTokenLimit", "context_length", "context_window", "max_model_len")
_OUTPUT_LIMITS = ("max_tokens", "outputTokenLimit", "max_completion_tokens")


class Page(NamedTuple):
    models: list[ModelInfo]
    cursor: str | None = None  # Of the next page.


class Lister(NamedTuple):
    first_path: str
    read: Callable[[Any], Page]  # From the reply's JSON.
    cursor_name: str = ""

    def path(self, cursor: str | None) -> str:
        if cursor is None:
            return self.first_path
        return (
            f"{self.first_path}{'&' if '?' in self.first_path else '?'}{self.cursor_name}={quote(cursor, '')}"
        )


@functools.singledispatch
def lister(provider: Provider) -> Lister | None:
    """None if the provider cannot list its models."""
    return None


def lister_of(provider: Provider) -> Lister | None:
    return None if "list_models" in provider.quirks["lacks"] else lister(provider)


def read_data_page(body: Any) -> Page:
    """A page in the shape that OpenAI and Anthropic share."""
    if isinstance(body, list):  # Together's has no envelope.
        body = {"data": body}
    models = [read_model(row["id"], row) for row in body["data"] or ()]  # Ollama's is null when it has none.
    return Page(models, (body.get("last_id") or models[-1].id) if body.get("has_more") else None)


def read_model(id: object, row: dict[str, Any]) -> ModelInfo:
    if not isinstance(id, str) or not id:
        raise malformed("the reply has a model with no id")
    name = row.get("display_name") or row.get("displayName")
    return ModelInfo(
        id,
        display_name=name if isinstance(name, str) else None,
        created=_moment(row.get("created_at") or row.get("created")),
        max_input_tokens=next((row[key] for key in _INPUT_LIMITS if is_count(row.get(key))), None),
        max_output_tokens=next((row[key] for key in _OUTPUT_LIMITS if is_count(row.get(key))), None),
        raw=row,
    )


def _moment(value: Any) -> datetime | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError, OSError):
        return datetime.fromisoformat(value) if isinstance(value, str) else datetime.fromtimestamp(value, UTC)
    return None
