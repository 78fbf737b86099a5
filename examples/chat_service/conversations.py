"""Conversations stay on the server. A browser holds only an id that cannot be guessed."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from llmclient import ChatMessage, Reply, ToolResult

from .shops import Customer, Shop

MOST_CONVERSATIONS = 1000


@dataclass
class Conversation:
    customer: Customer
    history: list[ChatMessage] = field(default_factory=list)
    waiting: set[str] = field(default_factory=set)  # The calls that the customer may decide.
    unfinished: str | None = None  # If the last reply broke off, the text that the history lacks.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # One request at a time.

    def say(self, text: str) -> None:
        """Add the customer's message. The assistant then denies any call that was waiting."""
        self.history.append(ChatMessage("user", text))
        self.waiting.clear()

    def keep(self, reply: Reply[None]) -> None:
        """Add what a reply completed, even one that was cut short, so that no tool runs twice."""
        self.history += reply.messages
        self.waiting.update(call.id for call in reply.pending)
        self.waiting.difference_update(self._results())
        self.unfinished = None
        if reply.finish_reason == "other":  # It has not come to its end.
            is_stored = reply.responses and reply.content == reply.responses[-1].content
            self.unfinished = "" if is_stored else reply.content

    def transcript(self) -> Iterator[dict[str, object]]:
        """What the page shows, as events like those of `to_sse`. Tools' results stay on the server."""
        results = self._results()
        for message in self.history:
            if message.role != "tool" and message.text:
                yield {"type": "user" if message.role == "user" else "text", "text": message.text}
            for call in message.tool_calls:
                about = {"call_id": call.id, "name": call.name}
                if call.name == "place_order":
                    yield {"type": "input_required", **about, "arguments": call.arguments}
                    if call.id not in self.waiting:
                        yield {"type": "outcome", **about, "placed": call.id in self.customer.orders}
                else:
                    failed = call.id not in results or results[call.id].is_error
                    yield {"type": "tool_progress", **about, "state": "completed", "is_error": failed}
        if self.unfinished is not None:
            yield {"type": "unfinished", "text": self.unfinished}

    def _results(self) -> dict[str, ToolResult]:
        parts = [part for message in self.history for part in message.parts]
        return {part.call_id: part for part in parts if isinstance(part, ToolResult)}


class Conversations:
    """In this process's memory. The one that has been idle longest makes room for a new one."""

    def __init__(self) -> None:
        self._all: OrderedDict[tuple[str, str], Conversation] = OrderedDict()

    def start(self, shop: Shop) -> str:
        id = secrets.token_urlsafe()
        self._all[shop.id, id] = Conversation(Customer(shop))
        if len(self._all) > MOST_CONVERSATIONS:
            self._all.popitem(last=False)
        return id

    def find(self, shop_id: str, id: str) -> Conversation | None:
        if (found := self._all.get((shop_id, id))) is not None:
            self._all.move_to_end((shop_id, id))
        return found
