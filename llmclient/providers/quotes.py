"""Citations from a model that was asked to write them in tags, each checked against its document."""

import html
import itertools
import re
import unicodedata
from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from llmclient.core.citations import Citation
from llmclient.core.messages import text_bytes
from llmclient.translate.grounding import cited
from llmclient.translate.request import Request

_LONGEST_TAG = 4000
_STARTS = ("<cite id", "<cite quote", "</cite>")
_TAG = re.compile(r"""<cite (?=id|quote)(.*?["'\u201d\d])\s*(/?)>""", re.DOTALL | re.IGNORECASE)
_ID = re.compile(r"""^id\s*=\s*\W?(\d{1,9})\W?|\sid\s*=\s*\W?(\d{1,9})\W?$""", re.IGNORECASE)
_QUOTE = re.compile(r"""\s*quote\s*=\s*["'\u201c](.*)["'\u201d]\s*""", re.DOTALL | re.IGNORECASE)
_SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s|$)|[\u3002\uff01\uff1f]|$)", re.MULTILINE)
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff]"  # Thai, Lao, Chinese and Japanese put no space between words.
_INSIDE_WORD = re.compile(rf"(?<={_LETTER})(?={_LETTER})|(?<=\d)(?=[.,]\d)|(?<=\d[.,])(?=\d)")
_MID_SENTENCE = re.compile(r"[\w,] *\Z")  # "Safe to drink" says the opposite of "It is not safe to drink".
_MOST_PLACES = 1000
_SHORTEST_COPY = 24  # Bytes. A shorter sentence may be in a document by chance.
_MOST_SENTENCES = 200
# Models straighten these as they copy.
_STRAIGHT = dict(zip('\u2018\u2019\u201c\u201d"\u2010\u2011\u2013\u2014', "'''''----", strict=True))


def _folded(text: str) -> str:
    for mark, straight in _STRAIGHT.items():  # On a long text, `translate` takes many times as long.
        text = text.replace(mark, straight)
    return " ".join(unicodedata.normalize("NFC", text).lower().split())


class _Source:
    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def _folded(self) -> str:
        return _folded(self._text)

    @cached_property
    def _words(self) -> list[tuple[int, int]]:
        return [word.span() for word in re.finditer(r"\S+", self._text)]

    def find(self, quote: str, begins_sentence: bool) -> str | None:
        """The document's own words for a quote, which may differ in case, spacing and punctuation marks."""
        if not any(map(str.isalnum, quote)):
            return None
        if _find_whole(self._text, quote, begins_sentence) is not None:
            return quote
        if (at := _find_whole(self._folded, wanted := _folded(quote), begins_sentence)) is None:
            return None
        first = self._folded.count(" ", 0, at)
        return self._text[self._words[first][0] : self._words[first + wanted.count(" ")][1]]


def _find_whole(text: str, quote: str, begins_sentence: bool) -> int | None:
    """Where a quote is, unless it cuts a word or a number: "safe" is not in "unsafe", nor 10 in 10,000."""
    at = -1
    for _ in range(_MOST_PLACES):
        if (at := text.find(quote, at + 1)) < 0:
            break
        if _is_inside_word(text, at) or _is_inside_word(text, at + len(quote)):
            continue
        if not (begins_sentence and _MID_SENTENCE.search(text, max(0, at - 4), at)):
            return at
    return None


def _is_inside_word(text: str, at: int) -> bool:
    return _INSIDE_WORD.match(text, at) is not None


class Quotes:
    """Takes `<cite id="1" quote="...">` and `</cite>` out of an answer. The claim between them stays.

    `found` is given each citation whose quote is in its document, with its claim and where that starts.
    """

    def __init__(self, request: Request, found: Callable[[Citation, str, int], object]) -> None:
        self._request = request
        self._found = found
        self._sources: dict[int, _Source] = {}
        self._held = ""  # It may be the start of a tag.
        self._given = 0  # Characters.
        self._has_cited = False
        self._open: list[tuple[int, str | None, int, int]] = []  # Document, quote, start and first piece.
        self._claim: list[str] = []  # The text since the outermost open tag.
        self.raw: list[str] = []  # The answer as the model wrote it.

    def feed(self, piece: str) -> str:
        self.raw.append(piece)
        text, self._held = self._held + piece, ""
        out: list[str] = []
        done = at = 0
        while (at := text.find("<", at)) >= 0:
            head = text[at : at + 11].lower()
            tag = _TAG.match(text, at, at + _LONGEST_TAG)
            is_closing = bool(self._open) and head.startswith("</cite>")
            if is_closing or (tag and _ID.search(tag[1])):
                self._give(text[done:at], out)
                done = at = tag.end() if tag else at + len("</cite>")
                if tag:
                    self._begin(tag[1])
                if not tag or tag[2]:
                    self._end()
            elif any(start.startswith(head) and at + len(head) == len(text) for start in _STARTS) or (
                not tag and head.startswith(_STARTS[:2]) and len(text) - at < _LONGEST_TAG
            ):
                text, self._held = text[:at], text[at:]
                break
            else:
                at += 1
        self._give(text[done:], out)
        return "".join(out)

    def flush(self, cut: bool = False) -> str:
        """What was held back. `cut` says that a token limit ended the reply, perhaps inside a tag."""
        held, self._held = self._held, ""
        out: list[str] = []
        self._give("" if cut and len(held) > 1 else held, out)
        return "".join(out)

    def finish(self) -> None:
        """A tag that was never closed still has its quote, but its claim has no known end."""
        self._claim.clear()
        while self._open:
            self._end()
        if not self._has_cited:
            self._cite_copied_sentences()

    def _cite_copied_sentences(self) -> None:
        """A small model writes no tag that holds, but it often answers in a document's own words."""
        for sentence in itertools.islice(_SENTENCE.finditer("".join(self.raw)), _MOST_SENTENCES):
            if text_bytes(claim := sentence[0].strip()) < _SHORTEST_COPY:
                continue
            for number in range(len(self._request.documents)):
                if words := self._check(number, claim, begins_sentence=True):
                    self._found(replace(cited(self._request, number), quote=words), claim, sentence.start())
                    break

    def _give(self, text: str, out: list[str]) -> None:
        out.append(text)
        self._given += len(text)
        if self._open:
            self._claim.append(text)

    def _begin(self, attributes: str) -> None:
        id = _ID.search(attributes)
        assert id is not None
        quote = _QUOTE.fullmatch(attributes[: id.start()] + attributes[id.end() :])
        self._open.append(
            (int(id[1] or id[2]) - 1, quote[1] if quote else None, self._given, len(self._claim))
        )

    def _end(self) -> None:
        number, quote, start, first = self._open.pop()
        claim = "".join(self._claim[first:])
        if not self._open:
            self._claim.clear()
        # A model that gives no quote has often made the claim in the document's own words.
        if words := self._check(number, (quote or claim).strip()):
            self._has_cited = True
            self._found(replace(cited(self._request, number), quote=words), claim, start)
        else:
            self._request.note_once(
                "citation_unverified", "a citation was left out: its quote is not in its document"
            )

    def _check(self, number: int, quote: str, begins_sentence: bool = False) -> str | None:
        documents = self._request.documents
        if not 0 <= number < len(documents) or not isinstance(text := documents[number].content, str):
            return None
        source = self._sources.setdefault(number, _Source(text))
        return source.find(quote, begins_sentence) or source.find(
            html.unescape(quote).replace('\\"', '"'), begins_sentence
        )
