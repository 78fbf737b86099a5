"""What a bulk job would use and cost, worked out without sending anything."""

import time
from decimal import Decimal

from llmclient.batches.members import batch_order, members_of
from llmclient.calls.chat import TURN_TOKENS, Chat
from llmclient.chain.call import CallContext
from llmclient.core.messages import ChatMessage
from llmclient.core.response import Usage
from llmclient.errors import ProviderError

_BYTES_PER_TOKEN = 4


class Forecast:
    """Adds up prompts, each at the first provider that can take it. The costs are None if a price is unknown.

    Raises `ConfigurationError` if `is_batched` and no provider has a batch API.
    """

    def __init__(self, call: CallContext, is_batched: bool) -> None:
        self.prompts = self.input_tokens = self.output_tokens = 0
        self.input_cost: Decimal | None = Decimal(0)
        self.cost: Decimal | None = Decimal(0)
        self.providers: dict[str, None] = {}  # In the order in which they were first used.
        self._call, self._now = call, time.time()
        self._targets = (
            [member.in_batch for member in batch_order(call.chain)]
            if is_batched
            else [member.target for member in members_of(call.chain).values()]
        )

    def add(self, messages: list[ChatMessage]) -> None:
        """Raises `ProviderError` if no provider can take the prompt."""
        chat = Chat(self._call, messages)
        for target in self._targets:
            try:
                access = self._call.access(target)
                size = chat.estimate(access, chat.prepare(access))
                break
            except ProviderError:
                if target is self._targets[-1]:
                    raise
        read = size.prompt_bytes // _BYTES_PER_TOKEN + TURN_TOKENS * len(messages)
        self.prompts += 1
        self.input_tokens += read
        self.output_tokens += size.likely_answer_tokens
        self.providers[f"{target.name}:{target.provider.model}"] = None
        price = target.price_source.cost
        self.input_cost = _plus(self.input_cost, price(Usage(read, 0), None, self._now))
        self.cost = _plus(self.cost, price(Usage(read, size.likely_answer_tokens), None, self._now))


def _plus(total: Decimal | None, more: Decimal | None) -> Decimal | None:
    return None if total is None or more is None else total + more
