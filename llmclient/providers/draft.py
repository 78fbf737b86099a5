"""The answer so far. Decoders write to it; the chain reads its events and its message."""

import re
from collections import deque
from itertools import chain
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.core.citations import Citation, shifted, with_span
from llmclient.core.events import (
    CitationEvent,
    CustomEvent,
    ReasoningEvent,
    TextEvent,
    ToolCallEvent,
    progress_of,
)
from llmclient.core.messages import (
    ChatMessage,
    Media,
    Part,
    ProviderPart,
    ProviderToolResult,
    Reasoning,
    Replay,
    SearchResult,
    Text,
    ToolCall,
    as_content,
    exact_arguments,
    message_bytes,
    rename_arguments,
)
from llmclient.core.response import FinishReason, TokenLogprob, Usage
from llmclient.errors import BAD_ANSWER, InvalidResponseError
from llmclient.providers.citing import locate
from llmclient.providers.failures import read_finish
from llmclient.providers.filters import Echo, Opening, Partials, Stops, Thoughts, whole_characters
from llmclient.providers.logprobs import covering
from llmclient.providers.report import ReplyReport, check_prompt_was_read
from llmclient.translate.history import prefix_of
from llmclient.translate.request import Request

if TYPE_CHECKING:
    from llmclient.providers.quotes import Quotes


class Slot(msgspec.Struct, eq=False):
    """A part that is still arriving."""

    kind: type[Part]
    pieces: list[str] = []
    replay: dict[str, Any] | None = None  # What the provider wants back with this part.
    part: Part | None = None  # A call or media, once it is whole.
    id: str = ""
    name: str = ""
    closed: bool = False
    counted: int = 0  # How many of the pieces `size` covers.
    size: int = 0

    def joined(self) -> str:
        self.pieces[:] = ["".join(self.pieces)]
        self.counted, self.size = 1, len(self.pieces[0])
        return self.pieces[0]


class Draft(ReplyReport):
    """Collects parts in order, and an event for each thing that the caller can be given."""

    usage: Usage
    model: str | None
    request_id: str | None = None
    response_id: str | None = None
    fingerprint: str | None = None  # Of the server's build.
    finish_reason: FinishReason | None  # Once set, the answer is whole.
    raw_finish_reason: str | None = None
    logprobs: list[TokenLogprob] | None = None  # A list if they were asked for.
    refused = False
    owes_answer = False  # Text was read as reasoning, so with nothing after it there is no answer.
    has_effects = False  # A gateway has run tools of its own.
    is_paused = False  # The provider will go on with this turn if it is asked again.
    resume_token: str | None = None  # What it then wants in place of the turn so far.
    _searches = (0, 0)  # Of the web, and of files.
    _citations: list[Citation] | None = None  # Their spans count the text of earlier requests too.
    _quotes: "Quotes | None" = None
    _quoted: list[tuple[Citation, str, int]]  # Checked, and waiting for their claims to be given out.
    _counted = (0, 0)  # How many slots `length` has finished with, and the length of their text.
    _skipped = 0  # Characters at the start of the text that turned out to be no part of the answer.
    _prefix: str | None = None
    _holds_text = False  # Until it is known whether that is reasoning.

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.finish_reason = None
        self._text: list[str] | None = None  # The pieces of the text part that is open.
        self._thought: list[str] | None = None
        self._half = self._thought_half = ""  # The first half of a surrogate pair, held until the next piece.
        self._request = request
        self._slots: list[Slot] = []
        self._latest: dict[type[Part], Slot] = {}
        self._open_calls: deque[Slot] = deque()
        self._calls = GivenCalls()
        self._opening = _opening_for(request)
        self._stops = Stops(request.local_stops) if request.local_stops else None
        self._partials = Partials(request.wrapped) if request.output and request.live else None
        if "logprobs" in request.settings:
            self.logprobs = []
        if request.asks_for_quotes:
            from llmclient.providers.quotes import Quotes

            self._quoted = quoted = []
            self._quotes = Quotes(request, lambda *found: quoted.append(found))
        if request.resume_token and self._partials is not None:
            self._partials.feed(request.said)
        self._is_filtered = self._stops is not None or request.asks_for_quotes

    def text(self, piece: str) -> None:
        """Add to the answer."""
        if not piece:
            return
        self.progressed = True
        if self._half or not piece.isascii():
            piece, self._half = whole_characters(self._half + piece)
        if (opening := self._opening) is not None:
            self._skipped += len(piece)
            thought, piece = opening.feed(piece)
            self._skipped -= len(piece)
            if opening.done:
                self._opening = None
            self._holds_text = not opening.done
            if thought:
                self._add_thought(thought)
        if self._is_filtered:
            piece = self._filter(piece)
        if piece:
            if self._text is None:
                if self._thought_half:
                    self._flush_thought()
                self._text = self._open(Text).pieces
                self.has_content = True
            self._text.append(piece)
            self.events.append(TextEvent(piece))
            if self._partials is not None and (partial := self._partials.feed(piece)):
                self.events.append(partial)

    def reasoning(self, piece: str) -> None:
        """Add to the reasoning."""
        if not piece:
            return
        self.progressed = True
        if self._thought_half or not piece.isascii():
            piece, self._thought_half = whole_characters(self._thought_half + piece)
        if self._opening is not None and not self._request.echo:
            self._end_opening()  # This server parts the reasoning itself.
        self._add_thought(piece)

    def retract(self, replay: dict[str, Any]) -> None:
        """The open text has turned out to be reasoning."""
        self._flush()
        if self._text is not None:
            slot, self._text = self._latest.pop(Text), None
            slot.kind, slot.replay = Reasoning, replay
            self._note_retraction()

    def split(self) -> None:
        """Make the next text or reasoning a part of its own."""
        self._flush()
        self._text = self._thought = None

    def sign(self, kind: type[Text | Reasoning], replay: dict[str, Any]) -> None:
        """Give the provider's state to the latest part of this kind that lacks it, or to a new empty one."""
        self._flush()
        slot = self._latest.get(kind)
        if slot is None or slot.replay is not None:
            slot = self._open(kind)
        slot.replay = replay
        self.progressed = True

    def opaque(self, replay: dict[str, Any]) -> None:
        """Keep an item that only the provider understands, in its place."""
        self._flush()
        self._open(Reasoning).replay = replay
        self.progressed = True

    def media(self, media: Media) -> None:
        """Add media to the answer."""
        self._flush()
        self._open(Media).part = media
        self.progressed = True

    def tool_work(self, part: ProviderPart, replay: dict[str, Any] | None, first: bool = False) -> None:
        """Add a call or a result of the provider's own tool. `replay` is what goes back to it.

        `first` is for work that is reported after the answer, though it was done before.
        """
        self._flush()
        if replay is not None:
            part = replace(part, replay=Replay(self._request.issuer, replay))
        if first:
            self._slots.insert(int(isinstance(part, ProviderToolResult)), Slot(type(part), part=part))
        else:
            self._open(type(part)).part = part
            if self._partials is not None:  # Typed output is what follows.
                self._partials = Partials(self._request.wrapped)
        self.announce(part)

    def announce(self, part: ProviderPart) -> None:
        """Tell the caller of a stream how far the provider's own tool has come."""
        self.progressed = self.has_content = True
        self.events.append(progress_of(part))

    def add_results(self, results: tuple[SearchResult, ...]) -> bool:
        """Give late findings to the last result of a search or a fetch. Say whether there was one."""
        for slot in reversed(self._slots):
            if isinstance(slot.part, ProviderToolResult) and slot.part.name != "code_execution":
                slot.part = replace(slot.part, results=(*slot.part.results, *results))
                return True
        return False

    def count_searches(self, web: int, files: int = 0) -> None:
        """Say how many the provider bills for, so far."""
        self._searches = (web, files)
        self.usage = replace(self.usage, web_searches=web or None, file_searches=files or None)

    def length(self) -> int:
        """Of this reply's text so far."""
        first, total = self._counted
        for at in range(first, len(self._slots)):
            self._counted = at, total  # Only the last slot can still grow.
            if (slot := self._slots[at]).kind is Text:
                slot.size += sum(map(len, slot.pieces[slot.counted :]))
                slot.counted = len(slot.pieces)
                total += slot.size
        return total

    def said(self) -> str:
        """This reply's text so far, with all that was held back."""
        self._flush()
        return "".join([slot.joined() for slot in self._slots if slot.kind is Text])

    def as_sent(self) -> str:
        """A text in which the provider's own offsets hold. What was parted from its start is blank."""
        text = self.said()
        return " " * self._skipped + (text if self._quotes is None else "".join(self._quotes.raw))

    def cite(self, citation: Citation) -> None:
        """Add a source. Its span indexes this reply's text so far."""
        if self._citations is None:
            self._citations = []
        self._citations.append(citation := shifted(citation, len(self._request.said)))
        self.events.append(CitationEvent(citation))

    def cite_since(self, start: int, citations: list[Citation]) -> None:
        """Add the sources of the text from `start` on."""
        end = self.length()
        for citation in citations:
            self.cite(with_span(citation, start, end))

    def cite_within(self, sent: str, citations: list[Citation]) -> None:
        """Add sources whose spans index `sent`, the provider's own version of the end of the text."""
        text = self.said()
        for citation in citations:
            cited = "" if citation.start is None else sent[citation.start : citation.end]
            self.cite(locate(citation, text, cited, len(text) - len(sent) + (citation.start or 0)))

    def custom(self, name: str, data: Any) -> None:
        """Pass on a gateway's own event."""
        self.events.append(CustomEvent(name, data))
        if name in self._request.quirks["content_events"]:
            self.progressed = self.has_content = self.has_effects = True

    def start_call(self, id: str | None, name: str | None) -> Slot:
        """Begin a call whose arguments come in fragments. End it with `end_call`."""
        self._flush()
        slot = self._open(ToolCall)
        slot.id, slot.name = id or "", name or ""
        self._open_calls.append(slot)
        self.progressed = True
        return slot

    def add_arguments(self, slot: Slot, fragment: str) -> None:
        """Add the next piece of a call's JSON text."""
        if fragment:
            slot.pieces.append(fragment)
            self.progressed = True

    def end_call(self, slot: Slot) -> None:
        """Say that a call is complete. Calls are given out in the order in which they began."""
        slot.closed = True
        while self._open_calls and self._open_calls[0].closed:
            self._give_call(self._open_calls.popleft(), cut=False)

    def call(
        self, id: str | None, name: str | None, arguments: Any, replay: dict[str, Any] | None = None
    ) -> None:
        """Add a whole call, whose arguments are JSON text or a value."""
        slot = self.start_call(id, name)
        slot.replay = replay
        if arguments is not None:
            slot.pieces.append(arguments if isinstance(arguments, str) else codec.as_received(arguments))
        self.end_call(slot)

    def finish(self, reason: FinishReason, raw: str | None) -> None:
        """Say that the answer is whole. Raises `ProviderError` if its end shows that it is no answer."""
        if reason == "other" and raw:
            reason = read_finish(raw)
        # A server that counts reasoning tokens has kept the reasoning out of the text.
        self._end_opening(cut=reason == "length" and not self.usage.reasoning_tokens)
        if self._quotes is not None:
            self._unfiltered(self._quotes.flush(cut=reason == "length"), self._stops)
            self._quotes.finish()
        self._flush()
        if self._searches != (0, 0):
            self.count_searches(*self._searches)
        if reason == "other" and self.is_empty and not self.is_paused:
            raise InvalidResponseError(f"the reply holds no answer: it ended as {raw}", code="no_answer")
        while self._open_calls:
            slot = self._open_calls.popleft()
            self._give_call(slot, cut=reason == "length" and not self._open_calls)
        if self._slots and Reasoning not in self._latest and (tag := self._request.quirks["think_tag"]):
            self._part_late_thought(tag)
        if self._partials is not None and (partial := self._partials.parse()):
            self.events.append(partial)
        if self._stops is not None and self._stops.hit:
            reason = "stop"
            self.logprobs = self.logprobs and covering(self.logprobs, self.message().text)
        elif self.logprobs == [] and Text in self._latest:
            self._request.note("logprobs_missing", "logprobs were asked for, and the reply has none")
        if self.refused:
            reason = "content_filter"
        elif reason in ("stop", "tool_calls"):
            reason = "tool_calls" if self._calls.ids else "stop"
        # Set first, so that a failure below is charged by the usage that was reported.
        self.finish_reason, self.raw_finish_reason, self.is_final = reason, raw, True
        if self.is_paused and not (self._calls.ids or self.refused or (self._stops and self._stops.hit)):
            return
        self.is_paused = False
        if reason == "length" and self._request.limit_is_ours and not self._has_answer():
            limit = self._request.settings["max_tokens"]
            raise InvalidResponseError(
                f"the model spent all {limit} tokens that the client allowed it on reasoning, and gave no "
                "answer: set a higher max_tokens, or a lower reasoning level",
                code=BAD_ANSWER,
                retryable=False,
            )
        if reason == "stop" and self.owes_answer and not self._has_answer():
            raise InvalidResponseError("the model stopped before its answer had begun", code=BAD_ANSWER)
        if self._request.quirks["may_cut_prompt"]:
            request = self._request
            texts = (turn.text for turn in request.messages)
            check_prompt_was_read(
                chain([request.system], texts), request.size, self.usage, self.fingerprint or self.response_id
            )

    @property
    def is_empty(self) -> bool:
        return (
            not self._slots
            and not self._holds_text
            and not (self._stops and (self._stops.hit or self._stops.held))
        )

    def received_bytes(self) -> int:
        return message_bytes(self.message())

    def message(self) -> ChatMessage:
        """The assistant turn so far."""
        parts = []
        for slot in self._slots:
            if (part := self._part(slot)) is not None:
                parts.append(part)
        content = as_content(parts) if parts else ""
        return ChatMessage("assistant", content, None, tuple(self._citations) if self._citations else ())

    def _filter(self, piece: str) -> str:
        if self._quotes is not None:
            if self._quoted:
                self._give_quoted()
            piece = self._quotes.feed(piece)
        return piece if self._stops is None else self._stops.feed(piece)

    def _unfiltered(self, text: str, stops: Stops | None = None) -> None:
        """Add text that a filter had held back. It still passes `stops`."""
        self._is_filtered = False
        self.text(text if stops is None else stops.feed(text))
        self._is_filtered = True

    def _give_quoted(self) -> None:
        if self._stops is None or not self._stops.held:
            text = "".join([slot.joined() for slot in self._slots if slot.kind is Text])
            for citation, claim, start in self._quoted:
                located = locate(citation, text, claim, start)
                if located.start is not None or not (self._stops and self._stops.hit):
                    self.cite(located)
            self._quoted.clear()

    def _open(self, kind: type[Part]) -> Slot:
        self._text = self._thought = None
        slot = self._latest[kind] = Slot(kind)
        self._slots.append(slot)
        return slot

    def _add_thought(self, piece: str) -> None:
        if piece:
            if self._thought is None:
                self._thought = self._open(Reasoning).pieces
                self.has_content = True
            self._thought.append(piece)
            self.events.append(ReasoningEvent(piece))

    def _end_opening(self, cut: bool = False) -> None:
        opening, self._opening, self._holds_text = self._opening, None, False
        if opening is not None:
            thought, text = opening.flush(cut)
            self.owes_answer |= opening.is_open
            self._add_thought(thought)
            self._skipped -= len(text)
            self.text(text)

    def _part_late_thought(self, tag: str) -> None:
        """Only a closing tag shows that a model that we do not know started inside its reasoning."""
        first = self._slots[0]
        text = first.joined()
        thought, found, answer = text.partition(f"</{tag}>\n")
        if not found or first.kind is not Text or f"<{tag}>" in thought or thought.count("```") % 2:
            return  # There is no such tag, or it is a part of an example.
        request = self._request
        if any(f"{tag}>" in said for said in (request.system, *(turn.text for turn in request.messages))):
            return  # The tag is a subject of the conversation.
        first.pieces[:] = [answer.lstrip()]
        if self._citations:
            self._citations = [shifted(each, len(first.joined()) - len(text)) for each in self._citations]
        self._slots.insert(0, Slot(Reasoning, [thought]))
        self._note_retraction()

    def _note_retraction(self) -> None:
        if self._request.live:
            self._request.note("reasoning_streamed", "the first text events turned out to be reasoning")
        else:
            self._request.note("reasoning_parted", "the text before a lone closing tag was read as reasoning")

    def _has_answer(self) -> bool:
        return any(
            isinstance(slot.part, ToolCall | Media) or (slot.kind is Text and slot.joined().strip())
            for slot in self._slots
        )

    def _flush(self) -> None:
        """Give out what was held back, before something else takes the next place."""
        if self._holds_text:
            self._end_opening()
        if self._thought_half:
            self._flush_thought()
        if self._half:
            self._half = ""
            self.text("\ufffd")
        if self._is_filtered:
            self._flush_filters()

    def _flush_filters(self) -> None:
        if self._quotes is not None:
            self._unfiltered(self._quotes.flush(), self._stops)
        if (stops := self._stops) is not None and stops.held:
            self._unfiltered(stops.held)
            stops.held = ""
        if self._quotes is not None and self._quoted:
            self._give_quoted()

    def _flush_thought(self) -> None:
        self._thought_half = ""
        self.reasoning("\ufffd")

    def _give_call(self, slot: Slot, cut: bool) -> None:
        if self._stops is not None and self._stops.hit:
            return
        if not (slot.name or slot.id or slot.pieces):
            return  # Some servers pad a stream with an empty call.
        if not slot.name or not isinstance(slot.name, str) or not isinstance(slot.id, str):
            raise InvalidResponseError("the reply has a tool call with no name", code="malformed")
        request = self._request
        call = read_call(slot.id, slot.name, slot.pieces, cut)
        if self._calls.is_repeat(call):
            return request.note("call_repeated", f"the call {call.id!r} came twice, and was given once")
        if not call.id or call.id in self._calls.ids:
            # Results need an id to pair with. This one is the same whether or not the reply was streamed.
            place = len(request.messages), len(self._calls.ids)
            call = replace(call, id="call_" + codec.digest(*place, call.name, call.arguments_json))
        elif slot.replay is None and not re.fullmatch(request.quirks["call_id"], call.id):
            slot.replay = {}  # Its issuer takes this id back, though others would not.
        self._calls.ids[call.id] = call
        if call.name in request.argument_names:
            call = rename_arguments(call, request.argument_names[call.name])
        slot.part = call = call if slot.replay is None else replace(call, replay=self._replay(slot))
        self.has_content = True
        self.events.append(ToolCallEvent(call))

    def _part(self, slot: Slot) -> Part | None:
        if slot.kind is not Text and slot.kind is not Reasoning:
            return slot.part
        text = "".join(slot.pieces)
        slot.pieces[:] = [text]
        replay = None if slot.replay is None else self._replay(slot)
        return Text(text, False, replay) if slot.kind is Text else Reasoning(text, replay)

    def _replay(self, slot: Slot) -> Replay:
        request = self._request
        bound = slot.kind is Reasoning and request.quirks["binds_prefix"]
        if bound and self._prefix is None:
            self._prefix = prefix_of(request)
        return Replay(request.issuer, slot.replay or {}, self._prefix if bound else None)


def _opening_for(request: Request) -> Opening | None:
    if request.echo:
        return Echo(request.echo)
    if tag := request.quirks["think_tag"]:
        # An enforced schema leaves no room for reasoning, and holding its text would hold the partial values.
        return Thoughts(tag, request.quirks["starts_thinking"] and not (request.live and request.strict))
    return None


def read_call(id: str, name: str, pieces: list[str], cut: bool) -> ToolCall:
    """The call whose arguments came in these pieces. `cut` says that a token limit ended them."""
    raw = "".join(pieces)
    id, name, raw = (text if text.isascii() else codec.fix_surrogates(text) for text in (id, name, raw))
    if cut and not raw.strip():
        return ToolCall(id, name, None, raw)
    call = ToolCall.parse(id, name, raw)
    # The start of a nested object can look like a restatement, so a call that was cut is never repaired.
    if call.arguments is None and len(pieces) > 1 and not cut:
        repaired = ToolCall.parse(id, name, codec.fix_surrogates(_without_restatements(pieces)))
        if repaired.arguments is not None:
            return repaired
    return call


def _without_restatements(pieces: list[str]) -> str:
    """Some servers send all so far in each piece, the whole once more, or `{}` to hold a place."""
    if pieces[0].strip() == "{}":
        pieces = pieces[1:]
    *earlier, last = pieces
    before = "".join(earlier)
    if last.startswith(before) or all(map(str.startswith, pieces[1:], earlier)):
        return last
    whole, again = (ToolCall.parse("", "", text).arguments for text in (before, last))
    return before if whole is not None and again in ({}, whole) else before + last


class GivenCalls:
    """The calls of one reply so far."""

    __slots__ = ("_sharing", "ids")

    def __init__(self) -> None:
        self.ids: dict[str, ToolCall] = {}
        self._sharing: dict[str, set[bytes]] = {}  # What was called under each id that came more than once.

    def is_repeat(self, call: ToolCall) -> bool:
        """Whether a call with this id, name and arguments has come before. Two ids make two calls."""
        if call.id not in self.ids:
            return False
        if call.id not in self._sharing:
            self._sharing[call.id] = {_identity(self.ids[call.id])}
        seen, identity = self._sharing[call.id], _identity(call)
        repeated = identity in seen
        seen.add(identity)
        return repeated


def _identity(call: ToolCall) -> bytes:
    arguments = call.raw_arguments if call.arguments is None else exact_arguments(call)
    return msgspec.json.encode(codec.fix_surrogates((call.name, arguments)), order="sorted", enc_hook=_digits)


def _digits(number: codec.WrittenFloat) -> list[str]:
    return [number.text]
