"""The options of a reply."""

from collections.abc import Mapping
from typing import Annotated, Any

from llmclient.assistant.arguments import argument_validator
from llmclient.assistant.search import with_fallback
from llmclient.assistant.values import (
    Decision,
    Summarizer,
)
from llmclient.calls.options import OPTIONS, Options
from llmclient.core.provider_tools import WebSearch
from llmclient.core.settings import COUNT, SECONDS, TEXT, Option, declared, must_be
from llmclient.core.tools import AnyTool, Tool, read_tools, runnable, tool


def _read_runnable(tools: Any) -> tuple[AnyTool, ...]:
    """Read `tools` as `generate` does, but keep each function so that it can be run."""
    if isinstance(tools, list | tuple):
        tools = [tool(item) if callable(item) and not isinstance(item, Tool) else item for item in tools]
    read = tuple(
        with_fallback(t) if isinstance(t, WebSearch) and t.fallback else t for t in read_tools(tools)
    )
    for each in runnable(read):
        argument_validator(each)  # This finds a broken schema before a model call is paid for.
    return read


class ReplyOptions(Options, total=False):
    """The keywords of `reply` and `reply_stream`. `system` and `tools` add to the assistant's own."""

    background: Annotated[str | None, Option(TEXT)]
    skill: Annotated[str | None, Option(TEXT)]
    deps: Annotated[Any, Option(lambda value: value)]
    decisions: Annotated[
        Mapping[str, Decision] | None,
        Option(must_be("a dict keyed by call id", lambda value: isinstance(value, Mapping))),
    ]
    max_steps: Annotated[int | None, Option(COUNT)]
    max_turns: Annotated[int | None, Option(COUNT)]
    max_context_tokens: Annotated[int | None, Option(COUNT)]
    summarize: Annotated[Summarizer | None, Option(must_be("a function", callable))]
    tool_timeout: Annotated[float | None, Option(SECONDS)]
    max_result_bytes: Annotated[int | None, Option(COUNT)]


REPLY_OPTIONS = {**OPTIONS, **declared(ReplyOptions), "tools": Option(_read_runnable)}
# The assistant handles these options itself, and passes the rest to the client.
OWN_OPTIONS = {
    name: option
    for name, option in REPLY_OPTIONS.items()
    if name not in OPTIONS or name in ("system", "tools")
}
