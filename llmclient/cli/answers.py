"""Getting an answer and showing it, with its sources and any warnings."""

import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from llmclient import ChatMessage, LlmClient, Response
from llmclient.cli import terminal
from llmclient.core.messages import documents_in

if TYPE_CHECKING:
    from llmclient.cli.markdown import MarkdownWriter

Form = Literal["rendered", "raw", "json"]

_ENDINGS = {
    "length": "the answer was cut short at the token limit; --max-tokens raises it",
    "content_filter": "the provider refused or filtered the answer",
}
_LONGEST_QUOTE = 300


class _PlainWriter:
    def __init__(self) -> None:
        self._last = "\n"

    def write(self, text: str) -> None:
        terminal.write(text)
        self._last = text or self._last

    def close(self) -> None:
        if not self._last.endswith("\n"):  # Start a new line for an error or the shell's prompt.
            terminal.write("\n")


def _writer(form: Form) -> "_PlainWriter | MarkdownWriter":
    if form == "raw" or not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return _PlainWriter()
    from llmclient.cli.markdown import MarkdownWriter

    return MarkdownWriter()


async def show_answer(
    client: LlmClient, prompt: list[ChatMessage], settings: dict[str, Any], form: Form
) -> Response[Any]:
    """Print the answer, and return the whole response. Raises what the call raises."""
    async with client:
        if form != "json" and "output" not in settings:
            return await _stream(client, prompt, settings, form)
        # Typed output is not streamed, since an invalid answer could not be taken back and asked for again.
        response: Response[Any] = await client.generate(prompt, **settings)
    if form == "json":
        more = {"citations": response.citations, "output": response.output}
        terminal.write(terminal.json_line({**terminal.response_record(response), **more}))
    else:
        line = terminal.json_line(response.output)
        terminal.write(f"{msgspec.json.format(line)}\n" if sys.stdout.isatty() else line)
    return response


async def _stream(
    client: LlmClient, prompt: list[ChatMessage], settings: dict[str, Any], form: Form
) -> Response[Any]:
    writer, held = _writer(form), ""
    try:
        async with client.generate_stream(prompt, **settings) as stream:
            async for piece in stream.iter_text():
                text = held + piece
                held = "\r" if text.endswith("\r") else ""  # Its "\n" may start the next piece.
                writer.write(text.removesuffix(held))
    finally:
        writer.close()
    response: Response[Any] = stream.response
    return response


def show_details(response: Response[Any], prompt: list[ChatMessage], settings: dict[str, Any]) -> None:
    """Print what goes under an answer: its sources, warnings and, on a terminal, who gave it."""
    wants_sources = "tools" in settings or bool(documents_in(prompt))
    if lines := list(_source_lines(response)):
        # A script that did not ask for sources, or that reads JSON, gets only the answer.
        if wants_sources and "output" not in settings:
            terminal.write("\nSources:\n", "bold")
            terminal.write("".join(f"{line}\n" for line in lines))
        else:
            for line in ("Sources:", *lines):
                terminal.notice(line)
    elif wants_sources and "output" not in settings:
        terminal.notice("llmclient: the answer cites no source", "yellow")
    if ending := _ENDINGS.get(response.finish_reason):
        terminal.notice(f"llmclient: {ending}", "yellow")
    for problem in dict.fromkeys(str(attempt.error) for attempt in response.attempts if attempt.error):
        terminal.notice(f"passed over {problem}")
    if sys.stdout.isatty() and sys.stderr.isatty():
        facts = [response.provider, response.model, f"{response.latency_ms / 1000:.1f} s"]
        if (tokens := response.usage.total_tokens) is not None:
            facts.append(f"{tokens:,} tokens")
        terminal.notice(" · ".join(facts))


def _source_lines(response: Response[Any]) -> Iterator[str]:
    """Each source once, with its quotes under it."""
    content = response.content
    quotes: dict[str, dict[str, None]] = {}
    markers: dict[str, str] = {}
    for citation in response.citations:
        names = [citation.title, citation.page and f"page {citation.page}", citation.url or citation.file_id]
        source = terminal.one_line(", ".join(dict.fromkeys(name for name in names if name))) or "Untitled"
        quotes.setdefault(source, {})[terminal.one_line(citation.quote or "")] = None
        # The sources get no numbers of ours, which would clash with those that a model writes.
        if citation.start is not None and re.fullmatch(
            r"\[\d+\]", span := content[citation.start : citation.end]
        ):
            markers[source] = span
    for source, quoted in quotes.items():
        yield f"{markers.get(source, '-')} {source}"
        for quote in filter(None, quoted):
            yield f'  "{quote[:_LONGEST_QUOTE]}{"..." if len(quote) > _LONGEST_QUOTE else ""}"'
