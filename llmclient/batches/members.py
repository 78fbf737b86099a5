"""The providers of a chain as a bulk job knows them: a lasting name, and a batch API if they have one."""

import copy
import sys
from collections import Counter
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from llmclient import codec
from llmclient.batches.anthropic import AnthropicBatches
from llmclient.batches.gemini import GeminiBatches
from llmclient.batches.mistral import MistralBatches
from llmclient.batches.openai import AzureBatches, OpenAIBatches, TogetherBatches
from llmclient.batches.protocol import BatchApi
from llmclient.chain.call import CallContext
from llmclient.errors import ConfigurationError
from llmclient.providers.base import Provider
from llmclient.targets.chains import ProviderChain
from llmclient.targets.target import Target

_OPENAI_FORMATS = ("openai-chat", "openai-responses")
_APIS: dict[str, tuple[type[BatchApi], tuple[str, ...]]] = {
    "openai": (OpenAIBatches, _OPENAI_FORMATS),
    "azure": (AzureBatches, _OPENAI_FORMATS),
    "groq": (OpenAIBatches, _OPENAI_FORMATS),
    "together": (TogetherBatches, _OPENAI_FORMATS),
    "mistral": (MistralBatches, _OPENAI_FORMATS),
    "anthropic": (AnthropicBatches, ("anthropic",)),
    "gemini": (GeminiBatches, ("gemini",)),
}


class Member:
    def __init__(self, target: Target, key: str) -> None:
        self.target = target
        self.key = key  # The same in every process, and after the provider's API key has changed.
        self.api = _api_of(target.provider)
        self.in_batch = copy.copy(target)  # The same provider at the price of a batch.
        self.in_batch.share = None
        # A live call that may be long streams on the wire, but a batch API refuses a stream.
        self.in_batch.quirks = {**target.quirks, "stream_above": sys.maxsize}
        if self.api is not None:
            self.in_batch.price_source = replace(target.price_source, batch_share=self.api.share)

    def open(self, call: CallContext) -> BatchApi:
        assert self.api is not None
        return self.api(call, self.target)


_known: WeakKeyDictionary[ProviderChain, dict[str, Member]] = WeakKeyDictionary()


def members_of(chain: ProviderChain) -> dict[str, Member]:
    """By key, in the chain's order."""
    if (members := _known.get(chain)) is None:
        members, twins = {}, Counter[str]()
        for target in chain.targets:
            same = codec.digest(target.name, target.provider.base_url, target.provider.model)
            key = codec.digest(same, twins[same])[:12]
            twins[same] += 1
            members[key] = Member(target, key)
        _known[chain] = members
    return members


def batch_order(chain: ProviderChain) -> list[Member]:
    """The chain from its first provider with a batch API, and then those before it.

    Raises `ConfigurationError` if none has one.
    """
    members = list(members_of(chain).values())
    first = next((at for at, member in enumerate(members) if member.api is not None), None)
    if first is None:
        raise no_batch_api(f"no provider in the chain ({', '.join(chain.names)}) has a batch API")
    return members[first:] + members[:first]


def no_batch_api(problem: str) -> ConfigurationError:
    return ConfigurationError(
        f"{problem}: add one of {', '.join(_APIS)}, or use generate_many without batch= to pay the full price"
    )


def _api_of(provider: Provider) -> type[BatchApi] | None:
    api, formats = _APIS.get(provider.vendor.name, (None, ()))
    has_it = (
        provider.format in formats and provider.engine is None and "batch" not in provider.quirks["lacks"]
    )
    return api if has_it else None
