"""Counting a prompt's tokens."""

from typing import Any

import msgspec

from llmclient import codec
from llmclient.calls.lookup import Errand, LookupCall, passed_over, request_for
from llmclient.chain.call import Call
from llmclient.core.messages import ChatMessage
from llmclient.core.settings import merge
from llmclient.providers.base import Translation, translate
from llmclient.providers.decoder import malformed
from llmclient.providers.draft import Draft
from llmclient.providers.lookups.counting import counter_of
from llmclient.targets.target import Target


class _Chat(Call):
    """The request that is counted. Of the defaults, only `system` is a part of the prompt."""

    def settings(self, target: Target) -> dict[str, Any]:
        return {"system": target.defaults.get("system"), **self.options}

    def is_open_ended(self, target: Target) -> bool:
        return False


class _CountCall(LookupCall[int]):
    operation = "count_tokens"
    billed = False

    def chat_body(self, target: Target) -> bytes:
        raise NotImplementedError

    def translate(self, target: Target, allowance: float = 0) -> Translation:
        if (format := counter_of(target.provider)) is None:
            raise passed_over("it cannot count tokens")
        body = format.body(codec.OBJECT.decode(self.chat_body(target)))
        return request_for(target, format.path, merge(body, self.extra_body(target)))

    def read(self, target: Target, data: bytes, draft: Draft) -> int:
        format = counter_of(target.provider)
        assert format is not None
        count = msgspec.convert(codec.decode(data, codec.OBJECT)[format.field], int, strict=False)
        if count < 0:
            raise malformed("the reply's count is negative")
        return count


class _PromptCount(_CountCall):
    def __init__(self, errand: Errand, messages: list[ChatMessage], options: dict[str, Any]) -> None:
        super().__init__(errand)
        prompt_options = {name: value for name, value in options.items() if name != "extra_body"}
        self._chat = _Chat(errand.roster, messages, prompt_options, errand.defaults, live=False)
        self._chat.wire_stream = False

    def chat_body(self, target: Target) -> bytes:
        return self._chat.translate(target).body

    def extra_body(self, target: Target) -> dict[str, Any]:
        # The adapter's is in the chat body, of which the counter_of keeps what its endpoint takes.
        return dict(self.options.get("extra_body", {}).get(target.name, {}))


class TextCount(_CountCall):
    """Counts one text with nothing added to it."""

    def __init__(self, errand: Errand, text: str) -> None:
        super().__init__(errand)
        self.messages = [ChatMessage("user", text)]

    def chat_body(self, target: Target) -> bytes:
        return translate(target.provider, target.quirks, self.messages, {}, None, False, None).body

    def extra_body(self, target: Target) -> dict[str, Any]:
        return {}


async def count_tokens(errand: Errand, messages: list[ChatMessage], options: dict[str, Any]) -> int:
    await errand.run(call := _PromptCount(errand, messages, options))
    return call.found
