"""What both of OpenAI's formats share: usage and reported costs, embedding, and the list of models."""

import sys
from array import array
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from llmclient import codec
from llmclient.core.prices import EXACT, dollars
from llmclient.core.response import Usage
from llmclient.core.settings import merge
from llmclient.providers.base import Provider
from llmclient.providers.citing import whole_number
from llmclient.providers.decoder import malformed, reader
from llmclient.providers.draft import Draft
from llmclient.providers.lookups.embedding import Embedded, Embedder, finite
from llmclient.providers.lookups.listing import Lister, read_data_page


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    audio_tokens: int | None = None
    reasoning_tokens: int | None = None


class OpenAIUsage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    total_tokens: int | None = None
    service_tier: Any = None  # Mistral names the tier here.
    # The same counts, as other vendors name them.
    prompt_cache_hit_tokens: int | None = None
    num_cached_tokens: int | None = None
    cached_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    reasoning_tokens: int | None = None
    # What was billed, as OpenRouter, Perplexity, xAI and DeepInfra say it.
    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None
    cost_in_usd_ticks: Any = None
    estimated_cost: Any = None
    server_tool_use_details: Any = None  # OpenRouter's count of searches.

    def report_to(self, draft: Draft) -> None:
        draft.usage = self._counts()
        if isinstance(details := self.server_tool_use_details, dict):
            draft.count_searches(whole_number(details.get("web_search_requests")) or 0)
        if self.cost is not None or self.cost_in_usd_ticks is not None or self.estimated_cost is not None:
            draft.cost = self._cost()

    def _cost(self) -> Decimal | None:
        if (ticks := dollars(self.cost_in_usd_ticks)) is not None:
            return Decimal(f"{ticks:f}e-10")
        given = self.cost.get("total_cost") if isinstance(self.cost, dict) else self.cost
        cost = dollars(self.estimated_cost if given is None else given)
        if cost is None or not self.is_byok:
            return cost
        # With the caller's own key behind it, OpenRouter's `cost` is only its fee.
        details = self.cost_details if isinstance(self.cost_details, dict) else {}
        upstream = dollars(details.get("upstream_inference_cost"))
        return None if upstream is None else EXACT.add(cost, upstream)

    def _counts(self) -> Usage:
        sent = self.input_tokens if self.prompt_tokens is None else self.prompt_tokens
        made = self.output_tokens if self.completion_tokens is None else self.completion_tokens
        inputs = self.prompt_tokens_details or self.input_tokens_details or _NO_DETAILS
        outputs = self.completion_tokens_details or self.output_tokens_details or _NO_DETAILS
        reasoning = self.reasoning_tokens or outputs.reasoning_tokens
        # Some vendors count audio or reasoning in the total alone.
        if sent is not None and made is not None and (missing := (self.total_tokens or 0) - sent - made) > 0:
            if missing == inputs.audio_tokens:
                sent += missing
            else:
                made += missing
                reasoning = reasoning or missing
        read = self.prompt_cache_hit_tokens or self.num_cached_tokens or self.cached_tokens
        read = read or self.cache_read_input_tokens or inputs.cached_tokens
        written = self.cache_creation_input_tokens or inputs.cache_creation_input_tokens
        return Usage(sent, made, read, written or inputs.cache_write_tokens, reasoning)


_NO_DETAILS = _Details()


class _Item(msgspec.Struct):
    embedding: bytes | list[float]
    index: int | None = None


class _Tokens(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _EmbeddingReply(msgspec.Struct):
    data: list[_Item]
    model: str | None = None
    usage: _Tokens | None = None


class OpenAIEmbedder(Embedder):
    _reader = reader(_EmbeddingReply)
    _packed = True
    _dimensions = "dimensions"

    def __init__(self, provider: Provider) -> None:
        super().__init__(provider)
        if provider.vendor.name == "mistral":
            self.most_texts, self.most_bytes, self._dimensions = 128, 16_000, "output_dimension"
        elif provider.vendor.name == "voyage":
            self.most_texts, self.most_bytes, self._dimensions = 1000, 120_000, "output_dimension"
        elif provider.endpoint.host == "generativelanguage.googleapis.com":
            self.apply_gemini_limits()
        elif provider.vendor.hosted:
            self.most_texts, self.most_bytes = 2048, 300_000

    def path(self) -> str:
        return "/embeddings"

    def body(self, texts: Sequence[str], dimensions: int | None, extra: Mapping[str, Any]) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.provider.model, "input": texts}
        # Voyage packs its other types as 8-bit integers, which would be misread as floats.
        if self._packed and extra.get("output_dtype") in (None, "float"):
            body["encoding_format"] = "base64"
        if self.provider.vendor.name == "voyage":
            body["truncation"] = False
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
        vectors = [_unpack(vector) if isinstance(vector, bytes) else finite(vector) for vector in found]
        usage = reply.usage or _Tokens()
        return Embedded(vectors, usage.prompt_tokens or usage.total_tokens, reply.model)

    def amend(self, refusal: str) -> bool:
        if self._packed and ("encoding_format" in refusal or "base64" in refusal):
            self._packed = False
            return True
        return False


def _unpack(packed: bytes) -> Sequence[float]:
    """From little-endian 32-bit floats. They become Python floats only if the caller wants lists."""
    numbers = array("f", packed)
    if sys.byteorder == "big":
        numbers.byteswap()
    # NaN and infinity have one of two high bytes, and looking for those is far quicker than adding up.
    high = packed[3::4]
    return finite(numbers) if 0x7F in high or 0xFF in high else numbers


def list_openai_models(provider: Provider) -> Lister:
    return Lister("/models", read_data_page, "after")
