"""Embedding requests and replies. For another format: `embedder.register(MyAdapter, MyEmbedder)`."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llmclient.errors import BAD_ANSWER
from llmclient.providers.base import Provider
from llmclient.providers.decoder import malformed

_GEMINI_WINDOWS = {"gemini-embedding-001": 2048, "gemini-embedding-2": 8192}
_LEAST_GEMINI_WINDOW = 2048


class Embedded(NamedTuple):
    vectors: Sequence[Sequence[float]]  # In the order of the request's texts.
    tokens: int | None = None
    model: str | None = None


class Embedder:
    """One format's embedding call. One is made for each `embed`."""

    # For one request. No token is shorter than a byte, so a limit on tokens holds as one on bytes.
    # These suit a server of one's own, which has no limit but must answer within the timeout.
    most_texts = 256
    most_bytes = 65_536
    # For a provider that cuts long texts and says nothing: the tokens that it is sure to take whole.
    cuts_after: int | None = None
    may_take_more = False  # `cuts_after` is only a floor, and the provider's list of models has the figure.

    def __init__(self, provider: Provider) -> None:
        self.provider = provider

    def path(self) -> str:
        """What follows the base URL, with its leading slash."""
        raise NotImplementedError

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        """The JSON to send, with the caller's `extra_body` in it."""
        raise NotImplementedError

    def read(self, data: bytes) -> Embedded:
        raise NotImplementedError

    def amend(self, refusal: str) -> bool:
        """Change later requests so that they do not draw this refusal, and say whether anything changed."""
        return False

    def apply_gemini_limits(self) -> None:
        """They hold in its own format, and in its copy of OpenAI's."""
        window = _GEMINI_WINDOWS.get(self.provider.model.removeprefix("models/"))
        self.most_texts, self.most_bytes = 100, 1_000_000
        self.cuts_after, self.may_take_more = window or _LEAST_GEMINI_WINDOW, window is None


@functools.singledispatch
def embedder(provider: Provider) -> Embedder | None:
    """None if the provider cannot embed."""
    return None


def embedder_of(provider: Provider) -> Embedder | None:
    return None if "embed" in provider.quirks["lacks"] else embedder(provider)


def finite(vector: Sequence[float]) -> Sequence[float]:
    if not math.isfinite(sum(vector)):
        raise malformed("the reply has a vector with NaN or infinity in it", BAD_ANSWER)
    return vector
