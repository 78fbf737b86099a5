"""Token-counting requests and replies. For another format: `counter.register(MyAdapter, make_counter)`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llmclient.providers.anthropic import Anthropic
from llmclient.providers.base import Provider
from llmclient.providers.gemini import Gemini
from llmclient.providers.lookups.base import is_chat_only
from llmclient.providers.openai_responses import OpenAIResponses


class Counter(NamedTuple):
    path: str
    body: Callable[[dict[str, Any]], dict[str, Any]]  # From the body of the chat request.
    field: str  # Where the reply has the count.


@functools.singledispatch
def counter(provider: Provider) -> Counter | None:
    """None if the provider cannot count."""
    return None


def _only(fields: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """These endpoints refuse the settings that shape only the answer."""
    return lambda chat: {name: chat[name] for name in fields.split() if name in chat}


@counter.register
def _anthropic(provider: Anthropic) -> Counter | None:
    if is_chat_only(provider):
        return None
    fields = "model messages system tools tool_choice thinking output_config cache_control"
    return Counter("/v1/messages/count_tokens", _only(fields), "input_tokens")


@counter.register
def _responses(provider: OpenAIResponses) -> Counter | None:
    if provider.vendor.name == "perplexity":
        return None
    fields = "model input instructions tools tool_choice parallel_tool_calls reasoning text"
    return Counter("/responses/input_tokens", _only(fields), "input_tokens")


@counter.register
def _gemini(provider: Gemini) -> Counter | None:
    if is_chat_only(provider):
        return None
    resource = provider.resource()

    def body(chat: dict[str, Any]) -> dict[str, Any]:
        chat.pop("store", None)
        # Only the longer form takes system text and tools.
        return (
            chat if chat.keys() == {"contents"} else {"generateContentRequest": {"model": resource, **chat}}
        )

    return Counter(f"/v1beta/{resource}:countTokens", body, "totalTokens")
