"""What an answer rests on."""

from collections.abc import Callable

from msgspec.structs import replace

from llmclient.core.plain import PlainData


class Citation(PlainData, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One source of an answer. What the provider does not say is None.

    `content[start:end]` is the claim that the source supports, or the link or marker that stands for it.
    """

    start: int | None = None
    end: int | None = None
    url: str | None = None
    title: str | None = None
    quote: str | None = None  # The source's own words.
    document: int | None = None  # Which `Document` of the prompt, counting from 0.
    page: int | None = None  # Counting from 1.
    file_id: str | None = None  # A file that the provider keeps.


def with_span(citation: Citation, start: int | None, end: int | None) -> Citation:
    """A copy with this span, or with none if it is empty."""
    if start is None or end is None or not 0 <= start < end:
        start = end = None
    return replace(citation, start=start, end=end)


def shifted(citation: Citation, by: int) -> Citation:
    if not by or citation.start is None or citation.end is None:
        return citation
    return with_span(citation, citation.start + by, citation.end + by)


def map_source(citation: Citation, change: Callable[[str], str]) -> Citation:
    """A copy in which `change` has been applied to what it says of its source."""
    texts = {name: getattr(citation, name) for name in ("url", "title", "quote")}
    return replace(citation, **{name: change(text) for name, text in texts.items() if text})
