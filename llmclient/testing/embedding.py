"""The fake provider's embeddings."""

import hashlib
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from llmclient import codec
from llmclient.core.messages import text_bytes
from llmclient.errors import ConfigurationError, LlmError
from llmclient.providers.lookups.embedding import Embedded, Embedder, finite
from llmclient.testing.script import ScriptExhausted, is_error, is_function, steps_of

Vectors: TypeAlias = Mapping[str, Sequence[float]] | Callable[[str], Any] | LlmError | type[LlmError]

PATH = "/embeddings"
_DIMENSIONS = 256
_PLACES = 4  # How many numbers a word adds to, so that two words rarely have the same vector.


class FakeEmbedder(Embedder):
    def path(self) -> str:
        return PATH

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        return {**extra, "texts": texts, "dimensions": dimensions}

    def read(self, data: bytes) -> Embedded:
        reply = codec.OBJECT.decode(data)
        return Embedded(reply["vectors"], reply["tokens"])


class VectorSource:
    """Answers embedding requests, and records their texts."""

    def __init__(self, vectors: Vectors | None) -> None:
        if not (vectors is None or isinstance(vectors, Mapping) or is_function(vectors) or is_error(vectors)):
            raise ConfigurationError("embeddings must be a dict from text to vector, a function or an error")
        self.texts: list[str] = []
        self._vectors: Any = vectors

    async def answer(self, body: bytes) -> bytes | LlmError:
        asked = codec.OBJECT.decode(body)
        self.texts += asked["texts"]
        vectors = []
        for text in asked["texts"]:
            vector = self._vector(text, asked["dimensions"] or _DIMENSIONS)
            if inspect.isawaitable(vector):
                vector = await vector
            if is_error(vector):
                [error] = steps_of(vector, wants_list=False)
                assert isinstance(error, LlmError)
                return error
            vectors.append(finite(_numbers(vector, text)))
        tokens = sum((text_bytes(text) + 3) // 4 for text in asked["texts"])
        return codec.encode({"vectors": vectors, "tokens": tokens})

    def _vector(self, text: str, dimensions: int) -> Any:
        given = self._vectors
        if given is None:
            return _hashed_words(text, dimensions)
        if isinstance(given, Mapping):
            if text not in given:
                raise ScriptExhausted(f"the embeddings of this FakeProvider have no vector for {text!r:.200}")
            return given[text]
        return given(text) if is_function(given) else given


def _numbers(vector: Any, text: str) -> list[float]:
    try:
        return [math.fsum([number]) for number in vector]  # Unlike `float`, this refuses text.
    except TypeError:
        raise ConfigurationError(f"the vector for {text!r:.80} must be a list of numbers") from None


def _hashed_words(text: str, dimensions: int) -> list[float]:
    """A vector of length 1 that is the same in every process. Texts that share words are close."""
    vector = [0.0] * dimensions
    for word in re.findall(r"\w+", text.casefold()) or [text]:
        digest = hashlib.shake_128(word.encode()).digest(4 * _PLACES)
        for start in range(0, len(digest), 4):
            vector[int.from_bytes(digest[start : start + 4]) % dimensions] += 1
    length = math.hypot(*vector)
    return [number / length for number in vector]
