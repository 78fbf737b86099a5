"""Token-counting requests and replies. For another format: `counter.register(MyAdapter, make_counter)`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llmclient.providers.base import Provider


class Counter(NamedTuple):
    path: str
    body: Callable[[dict[str, Any]], dict[str, Any]]  # From the body of the chat request.
    field: str  # Where the reply has the count.


@functools.singledispatch
def counter(provider: Provider) -> Counter | None:
    """None if the provider cannot count."""
    return None


def counter_of(provider: Provider) -> Counter | None:
    return None if "count_tokens" in provider.quirks["lacks"] else counter(provider)


def only(fields: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """These endpoints refuse the settings that shape only the answer."""
    return lambda chat: {name: chat[name] for name in fields.split() if name in chat}
