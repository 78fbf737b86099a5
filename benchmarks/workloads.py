"""What is measured. Inputs are built on demand, since each process needs only some of them."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from . import content
from .toolbox import FIVE_TOOLS, TOOLBOX, Toolbox, read_log

IMAGE_BYTES = 5_000_000
# Several tokens an event. Clients that parse the whole text again at each one would take minutes otherwise.
JSON_PIECE_CHARACTERS = 32


@dataclass(frozen=True)
class Reply:
    """What the model says, in no particular wire format."""

    pieces: list[str]
    tool_call: tuple[str, dict[str, Any]] | None = None  # name and arguments, in place of text
    call_number: int = 0  # makes the call's id its own
    thoughts: list[str] = field(default_factory=list)  # signed, where the format has signatures
    searches: int = 0  # that the provider ran, after which each sentence of the answer cites a page

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(self.thoughts)


def _words(size: int) -> Reply:
    return Reply(content.tokens(size, seed=1000))


def _searched(size: int) -> Reply:
    return replace(_words(size), searches=max(1, size // 400))


def _cited(reply: Reply) -> tuple[str, list[str]]:
    return reply.text, [page["url"] for page, _ in content.claims(reply.pieces, reply.searches)]


def _tool_call(size: int) -> Reply:
    return Reply([], ("find_crates", {"query": "spare rope", "limit": 5}))


def _manifest(crates: int) -> Reply:
    return Reply(content.cut(content.manifest_json(crates), JSON_PIECE_CHARACTERS))


def _documents(count: int) -> list[dict[str, str]]:
    return [{"content": f"{content.DOCUMENT} {content.text(20, seed)}"} for seed in range(count)]


def _tool_texts(toolbox: Toolbox) -> list[str]:
    return [schema[key] for schema in toolbox.schemas for key in ("name", "description")]


def _manifest_type() -> Any:
    # Imported late, since the server and the parent have no pydantic.
    from .manifest import Manifest

    return Manifest


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    target: float  # the fastest peer's CPU over llmclient's
    method: str = "chat"  # the driver's method, given the prompt and then `extras`
    turns: int = 1
    extras: Callable[[], tuple[Any, ...]] = tuple
    must_send: Callable[[], list[str]] = list  # text that the request must hold, beside the prompt's
    size: int = 30  # of the reply
    reply: Callable[[int], Reply] = _words
    expect: Callable[[Reply], object] = lambda reply: reply.text
    streamed: bool = False
    gap: float = 0.0  # seconds between events
    at_once: int = 1
    counts_values: bool = False  # the driver also returns how many partial values it was given
    unit: Literal["call", "token"] = "call"
    steps: int = 1  # requests in one call; all but the last are answered with a call of `read_log`
    formats: tuple[str, ...] = ("openai", "anthropic", "responses", "gemini")
    blocking: bool = False  # the method is plain, and each of `at_once` calls has a thread
    main_thread: bool = False  # where a signal may come
    tls: bool = False  # even in a run that is otherwise plain

    def prompt(self) -> list[dict[str, str]]:
        return _documents(self.size) if self.method.startswith("embed") else content.conversation(self.turns)

    def expected(self) -> object:
        return (
            content.vectors(self.size)
            if self.method.startswith("embed")
            else self.expect(self.reply(self.size))
        )

    def replies(self) -> list[Reply]:
        """One for each step."""
        calls = [Reply([], (read_log.__name__, _page(step)), step) for step in range(1, self.steps)]
        return [*calls, self.reply(self.size)]


def _page(step: int) -> dict[str, Any]:
    return {"ferry": "Northern Lantern", "page": step}


def _loop(name: str, title: str, steps: int, turns: int = 1) -> Workload:
    return Workload(
        name,
        title,
        3,
        "loop",
        turns,
        extras=lambda: (read_log, steps),
        must_send=lambda: [read_log(**_page(step)) for step in range(1, steps)],
        steps=steps,
    )


_BURST = Workload("burst", "1,000 tokens at once", 3, "stream", size=1000, streamed=True, unit="token")
_CHAT = Workload(
    "chat",
    "Chat turn over TLS",
    2,
    "stream",
    turns=21,  # Twenty of history, and the new question.
    extras=lambda: (FIVE_TOOLS,),
    must_send=lambda: _tool_texts(FIVE_TOOLS),
    size=300,
    streamed=True,
    gap=0.01,
    tls=True,
)
_ROWS = [
    Workload("short", "Short call", 1.7),
    Workload("history", "201-turn history", 2.5, turns=201),
    _BURST,
    Workload(
        "paced",
        "50 streams of 100 tokens, 10 ms apart",
        2,
        "stream",
        size=100,
        streamed=True,
        gap=0.01,
        at_once=50,
        unit="token",
    ),
    Workload("concurrent", "256 calls at once", 1.7, at_once=256),
    _CHAT,
    # A peer that cannot be measured over TLS might be the fastest, and this shows whether it is.
    replace(_CHAT, name="chat-plain", title="Chat turn", tls=False),
    Workload(
        "tools",
        "20 tools",
        2,
        "tools",
        extras=lambda: (TOOLBOX,),
        must_send=lambda: _tool_texts(TOOLBOX),
        reply=_tool_call,
        expect=lambda reply: reply.tool_call,
    ),
    Workload(
        "typed",
        "Typed output",
        2,
        "typed",
        extras=lambda: (_manifest_type(),),
        must_send=lambda: ["weight_kg"],
        size=3,
        reply=_manifest,
        expect=lambda reply: _manifest_type().model_validate_json(reply.text),
    ),
    Workload(
        "partial",
        "50 kB object with partial values",
        2,
        "partial",
        extras=lambda: (_manifest_type(),),
        must_send=lambda: ["weight_kg"],
        size=250,
        reply=_manifest,
        expect=lambda reply: _manifest_type().model_validate_json(reply.text),
        streamed=True,
        counts_values=True,
    ),
    Workload(
        "image",
        "5 MB image",
        2,
        "image",
        extras=lambda: (content.image(IMAGE_BYTES),),
        must_send=lambda: [base64.b64encode(content.image(IMAGE_BYTES)).decode()],
    ),
    Workload(
        "search",
        "5 searches, then 2,000 tokens with 80 citations",
        2,
        "search",
        size=2000,
        reply=_searched,
        expect=_cited,
        streamed=True,
        formats=("anthropic", "responses", "gemini"),
    ),
    _loop("loop", "5-step tool loop", 5),
    _loop("loop-long", "40-step tool loop", 40),
    _loop("loop-history", "5-step tool loop after 201 turns", 5, turns=201),
    Workload("embed", "1,000 embeddings of 1,536 numbers", 2, "embed", size=1000, formats=("openai",)),
    Workload("embed-array", "The same, as one array", 2, "embed_array", size=1000, formats=("openai",)),
    replace(_BURST, name="bedrock", target=2, formats=("bedrock",)),
]
MAIN = ["short", "history", "burst", "paced", "concurrent", "chat"]
_BLOCKING = [
    replace(
        row,
        name=f"sync-{row.name}",
        title=f"{row.title}, blocking",
        method=f"blocking_{row.method}",
        blocking=True,
    )
    for row in _ROWS
    if row.name in ("short", "history", "burst", "paced")
]
_BLOCKING.append(
    replace(_BLOCKING[0], name="sync-main", title="Short call, blocking in the main thread", main_thread=True)
)
SYNC = [workload.name for workload in _BLOCKING]
WORKLOADS = {workload.name: workload for workload in _ROWS + _BLOCKING}


def find(name: str, warm_up: bool) -> Workload:
    """A warm-up runs the same code over as many connections, with a shorter reply."""
    workload = WORKLOADS[name]
    return replace(workload, size=max(3, workload.size // 20)) if warm_up else workload
