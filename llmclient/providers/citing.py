"""Each vendor's citations as a `Citation`, and finding the place of one in the answer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from llmclient.core.citations import Citation, with_span
from llmclient.core.provider_parts import dict_of, dicts_of, text_of

# Perplexity's `[1]` and `[web:1]`. Code is matched too, so that an index such as `a[1]` in it is passed by.
_MARKER = re.compile(r"```.*?```|`[^`\n]*`|(?<!\[)\[(?:[a-z]+:)?(\d{1,4})\](?!\()", re.DOTALL)


def whole_number(value: object) -> int | None:
    return value if type(value) is int and value >= 0 else None


def locate(citation: Citation, text: str, cited: str, near: int) -> Citation:
    """Give a citation the span of `cited` that is nearest to a place, or no span if the text lacks it."""
    near = max(0, near)
    if not text.startswith(cited, near):
        places = [at for at in (text.rfind(cited, 0, near + len(cited)), text.find(cited, near)) if at >= 0]
        near = min(places, key=lambda at: abs(at - near), default=-1)
    return with_span(citation, near, near + len(cited))


def of_document(sources: Sequence[Citation], index: object, title: object) -> Citation:
    """What Claude's count of the documents stands for."""
    at = whole_number(index)
    source = sources[at] if at is not None and at < len(sources) else Citation()
    return source if source.title or source.document is not None else replace(source, title=text_of(title))


def from_anthropic(fields: Mapping[str, Any], sources: Sequence[Citation]) -> Citation:
    if "document_index" in fields:
        source = of_document(sources, fields["document_index"], fields.get("document_title"))
    else:
        source = Citation(
            url=text_of(fields.get("url") or fields.get("source")), title=text_of(fields.get("title"))
        )
    page, file_id = whole_number(fields.get("start_page_number")), text_of(fields.get("file_id"))
    return replace(source, quote=text_of(fields.get("cited_text")), page=page, file_id=file_id)


def from_converse(fields: Mapping[str, Any], sources: Sequence[Citation]) -> Citation:
    kind, place = next(iter(dict_of(fields.get("location")).items()), ("", None))
    place = dict_of(place)
    if "documentIndex" in place:
        source = of_document(sources, place["documentIndex"], fields.get("title"))
    else:
        url, title = place.get("url") or fields.get("source"), fields.get("title") or place.get("domain")
        source = Citation(url=text_of(url), title=text_of(title))
    quote = "".join([text_of(piece.get("text")) or "" for piece in dicts_of(fields.get("sourceContent"))])
    page = whole_number(place.get("start")) if kind == "documentPage" else None
    return replace(source, quote=quote or None, page=page)


def from_annotation(annotation: Mapping[str, Any]) -> Citation | None:
    """In either of OpenAI's formats. The span counts from the start of the text that it came with."""
    fields = dict_of(annotation.get("url_citation")) or annotation
    url, file_id = text_of(fields.get("url")), text_of(fields.get("file_id"))
    if not (url or file_id):
        return None
    title, quote = text_of(fields.get("title") or fields.get("filename")), text_of(fields.get("content"))
    citation = Citation(url=url, title=title, quote=quote, file_id=file_id)
    return with_span(citation, whole_number(fields.get("start_index")), whole_number(fields.get("end_index")))


def from_grounding_chunk(chunk: Mapping[str, Any]) -> Citation:
    """One of Gemini's sources: a page, a passage of a file, or a place on a map."""
    fields = next(iter(dicts_of([*chunk.values()])), {})
    pages = dict_of(dict_of(fields.get("ragChunk")).get("pageSpan"))
    return Citation(
        url=text_of(fields.get("uri")),
        title=text_of(fields.get("title")),
        quote=text_of(fields.get("text")),
        page=whole_number(fields.get("pageNumber", pages.get("firstPage"))),
        file_id=text_of(fields.get("documentName") or fields.get("fileSearchStore")),
    )


def from_markers(text: str, sources: Mapping[int, Citation], unmarked: bool) -> Iterator[Citation]:
    """A citation at each marker of a numbered source. With `unmarked`, the others follow with no span."""
    left = dict(sources)
    for marker in _MARKER.finditer(text):
        if marker[1] and (source := sources.get(int(marker[1]))):
            left.pop(int(marker[1]), None)
            yield with_span(source, *marker.span())
    if unmarked:
        yield from left.values()


class ByteOffsets:
    """Turns offsets in UTF-8 into indexes. Asked in rising order, it reads the text only once."""

    def __init__(self, text: str) -> None:
        self._data = text.encode(errors="replace")
        self._offset = self._index = 0

    def index(self, offset: object) -> int:
        data, end = self._data, min(whole_number(offset) or 0, len(self._data))
        while end < len(data) and data[end] & 0xC0 == 0x80:  # Inside a character.
            end += 1
        low, high = sorted((self._offset, end))
        count = len(data[low:high].decode())
        self._index += count if end > self._offset else -count
        self._offset = end
        return self._index
