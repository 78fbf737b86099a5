"""Embedding requests and replies. For another format: `embedder.register(MyAdapter, MyEmbedder)`."""

import functools
import math
import sys
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from llmclient.core import codec
from llmclient.core.errors import BAD_ANSWER
from llmclient.core.settings import merge
from llmclient.providers.base import Provider
from llmclient.providers.decoder import malformed, reader
from llmclient.providers.gemini import Gemini
from llmclient.providers.lookups.base import is_chat_only
from llmclient.providers.ollama import Ollama
from llmclient.providers.openai_chat import OpenAIChat
from llmclient.providers.openai_responses import OpenAIResponses

_GEMINI_WINDOWS = {"gemini-embedding-001": 2048, "gemini-embedding-2": 8192}
_LEAST_GEMINI_WINDOW = 2048


class Embedded(NamedTuple):
    vectors: list[list[float]]  # In the order of the request's texts.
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


@functools.singledispatch
def embedder(provider: Provider) -> Embedder | None:
    """None if the provider cannot embed."""
    return None


class _Item(msgspec.Struct):
    embedding: bytes | list[float]
    index: int | None = None


class _Tokens(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _OpenAIReply(msgspec.Struct):
    data: list[_Item]
    model: str | None = None
    usage: _Tokens | None = None


class OpenAIEmbedder(Embedder):
    _reader = reader(_OpenAIReply)
    _packed = True
    _dimensions = "dimensions"

    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        if provider.vendor.name == "mistral":
            self.most_texts, self.most_bytes, self._dimensions = 128, 16_000, "output_dimension"
        elif provider.endpoint.host == "generativelanguage.googleapis.com":
            _be_gemini(self)
        elif provider.vendor.hosted:
            self.most_texts, self.most_bytes = 2048, 300_000

    def path(self) -> str:
        return "/embeddings"

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.provider.model, "input": texts}
        if self._packed:
            body["encoding_format"] = "base64"
        if dimensions is not None:
            body[self._dimensions] = dimensions
        return merge(body, extra)

    def read(self, data: bytes) -> Embedded:
        reply = codec.decode(data, self._reader)
        placed = {at if item.index is None else item.index: item for at, item in enumerate(reply.data)}
        places = range(len(reply.data))
        if placed.keys() != set(places):
            raise malformed("the reply's vectors do not each have an index of their own")
        found = [placed[place].embedding for place in places]
        vectors = [_unpack(vector) if isinstance(vector, bytes) else _finite(vector) for vector in found]
        usage = reply.usage or _Tokens()
        return Embedded(vectors, usage.prompt_tokens or usage.total_tokens, reply.model)

    def amend(self, refusal: str) -> bool:
        if self._packed and ("encoding_format" in refusal or "base64" in refusal):
            self._packed = False
            return True
        return False


@embedder.register
def _openai(provider: OpenAIChat | OpenAIResponses) -> Embedder | None:
    # Perplexity packs its vectors as 8-bit integers, which would be misread as floats.
    return (
        None if is_chat_only(provider) or provider.vendor.name == "perplexity" else OpenAIEmbedder(provider)
    )


class _Values(msgspec.Struct):
    values: list[float]


class _GeminiTokens(msgspec.Struct, rename="camel"):
    prompt_token_count: int | None = None


class _GeminiReply(msgspec.Struct, rename="camel"):
    embeddings: list[_Values]
    usage_metadata: _GeminiTokens | None = None


class GeminiEmbedder(Embedder):
    _reader = reader(_GeminiReply)

    def __init__(self, provider: Gemini) -> None:
        super().__init__(provider)
        self._resource = provider.resource()
        _be_gemini(self)

    def path(self) -> str:
        return f"/v1beta/{self._resource}:batchEmbedContents"

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        # Every setting, such as `taskType`, belongs to each text's own request.
        size = {} if dimensions is None else {"outputDimensionality": dimensions}
        shared = {"model": self._resource, **size, **extra}
        return {"requests": [{**shared, "content": {"parts": [{"text": text}]}} for text in texts]}

    def read(self, data: bytes) -> Embedded:
        reply = codec.decode(data, self._reader)
        usage = reply.usage_metadata or _GeminiTokens()
        return Embedded([_finite(item.values) for item in reply.embeddings], usage.prompt_token_count)


@embedder.register
def _gemini(provider: Gemini) -> Embedder | None:
    return None if is_chat_only(provider) else GeminiEmbedder(provider)


def _be_gemini(format: Embedder) -> None:
    window = _GEMINI_WINDOWS.get(format.provider.model.removeprefix("models/"))
    format.most_texts, format.most_bytes = 100, 1_000_000
    format.cuts_after, format.may_take_more = window or _LEAST_GEMINI_WINDOW, window is None


class _OllamaReply(msgspec.Struct):
    embeddings: list[list[float]]
    model: str | None = None
    prompt_eval_count: int | None = None


class OllamaEmbedder(Embedder):
    _reader = reader(_OllamaReply)

    def __init__(self, provider: Ollama) -> None:
        super().__init__(provider)
        self._options = {} if provider.num_ctx is None else {"options": {"num_ctx": provider.num_ctx}}

    def path(self) -> str:
        return "/api/embed"

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        size = {} if dimensions is None else {"dimensions": dimensions}
        body = {"model": self.provider.model, "input": texts, "truncate": False, **size, **self._options}
        return merge(body, extra)

    def read(self, data: bytes) -> Embedded:
        reply = codec.decode(data, self._reader)
        return Embedded([*map(_finite, reply.embeddings)], reply.prompt_eval_count, reply.model)


embedder.register(Ollama, OllamaEmbedder)


def _unpack(packed: bytes) -> list[float]:
    """From little-endian 32-bit floats."""
    numbers = array("f", packed)
    if sys.byteorder == "big":
        numbers.byteswap()
    # NaN and infinity have one of two high bytes, and looking for those is far quicker than adding up.
    high = packed[3::4]
    return _finite(numbers.tolist()) if 0x7F in high or 0xFF in high else numbers.tolist()


def _finite(vector: list[float]) -> list[float]:
    if not math.isfinite(sum(vector)):
        raise malformed("the reply has a vector with NaN or infinity in it", BAD_ANSWER)
    return vector
