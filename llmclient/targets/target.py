"""A provider in its place in a chain, with its timeouts."""

import functools
import math
import time
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from llmclient import catalog, codec
from llmclient.core.policies import Breaker, Timeouts
from llmclient.core.prices import Price, PriceSource
from llmclient.core.response import Usage
from llmclient.core.secrets import body_secrets, header_secrets, secrets_in
from llmclient.core.settings import merge
from llmclient.providers.base import Provider
from llmclient.state.interface import AttemptScope, Meter
from llmclient.targets.keys import Credential, find_key
from llmclient.targets.pool import Share
from llmclient.version import VERSION


class Deadlines(msgspec.Struct, frozen=True):
    connect: float = 5
    first_content: float = 600
    idle: float = 600
    plain: float = 600  # The whole of a plain call.
    streamed: float = math.inf  # The whole of a stream.

    def under(self, timeout: float | Timeouts | None) -> "Deadlines":
        """These, overridden by a `timeout` option."""
        if timeout is None:
            return self
        if not isinstance(timeout, Timeouts):
            return Deadlines(self.connect, timeout, timeout, timeout, self.streamed)
        return Deadlines(
            timeout.connect or self.connect,
            timeout.first_content or self.first_content,
            timeout.idle or self.idle,
            timeout.attempt or self.plain,
            timeout.attempt or self.streamed,
        )

    def for_queue(self, streaming: bool) -> float:
        return min(self.first_content, self.streamed) if streaming else self.plain

    def waits(self, streaming: bool, hedged: bool) -> tuple[float, float, float]:
        """Seconds for the first content, for each gap, and for the whole attempt."""
        if streaming:
            return self.first_content, self.idle, self.streamed
        return (self.first_content, self.idle, self.plain) if hedged else (math.inf, math.inf, self.plain)


_HEADERS = {"content-type": "application/json", "user-agent": f"llmclient/{VERSION}"}
_AUTH_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
# These say whose bill it is, so they go with the operator's key.
_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "x-goog-user-project")


class Setup(msgspec.Struct, frozen=True):
    """What the client gives every target."""

    defaults: Mapping[str, Any]
    deadlines: Deadlines
    breaker: Breaker | None
    prices: Mapping[str, Price | str]
    owner: str | None = None  # The tenant whose own chain it is.
    # Each provider's open attempts. A chain that is made anew for every call must count the same ones.
    in_flight: WeakValueDictionary[object, set[object]] = msgspec.field(default_factory=WeakValueDictionary)


class Target:
    """Holds all that is the same from call to call, worked out once."""

    share: Share | None = None

    def __init__(self, provider: Provider, name: str, setup: Setup, twin: int) -> None:
        """`twin` counts the earlier providers in the chain with the same name and model."""
        self.provider = provider
        self._setup, self._twin = setup, twin
        self.name = name
        self.quirks = provider.quirks  # Replaced when a refusal teaches us more.
        self.deadlines = setup.deadlines.under(provider.defaults.get("timeout"))
        own = {"extra_body": {name: provider.extra_body}, "headers": {name: provider.headers}}
        self.defaults = merge(merge(setup.defaults, own), provider.defaults)
        self.extra_body: dict[str, Any] = self.defaults.pop("extra_body")[name]
        given_headers = self.defaults.pop("headers")[name]
        self.headers = {**_HEADERS, **provider.format_headers, **given_headers}
        self._key_headers = {*_AUTH_HEADERS, *provider.auth_headers("")}
        self.keyless_headers = self.keyless(self.headers)
        self.has_own_auth = not self._key_headers.isdisjoint(self.headers)
        self.secrets = secrets_in(self.headers, provider.address(""))
        # `secrets` goes into a digest that Redis keeps, so what is only for masking has a list of its own.
        self.masked = self.secrets
        if given_headers or self.extra_body:
            self.masked = tuple(
                {*self.secrets, *header_secrets(given_headers), *body_secrets(self.extra_body)}
            )
        self.scope = self._scope(setup.breaker, twin)
        # A set, since `+=` is not safe between threads.
        self.in_flight = setup.in_flight.setdefault((setup.owner, self.scope.line, name, twin), set())
        self.price_source = self._price_source(setup.prices)
        # A key that is given as text cannot change, so it is checked only once.
        self.fixed_key: Credential | None = None

    def asking(self, provider: Provider) -> "Target":
        """This place in the chain, for its adapter with another model.

        The two count against the same limits. Their health is apart, so a wrong model id rests no other.
        """
        other = Target(provider, self.name, self._setup, self._twin)
        other.scope = msgspec.structs.replace(other.scope, meters=self.scope.meters, line=self.scope.line)
        other.in_flight, other.share = self.in_flight, self.share
        return other

    def key(self) -> Credential | None:
        """The operator's key."""
        if self.fixed_key is not None:
            return self.fixed_key
        key = find_key(self.provider, self.name, self.has_own_auth)
        if self.provider.api_key is not None:
            self.fixed_key = key
        return key

    @functools.cached_property
    def has_price(self) -> bool:
        return self.price_source.cost(Usage(1, 1), None, time.time()) is not None

    def keyless(self, headers: Mapping[str, str]) -> dict[str, str]:
        """The operator's headers that may go along when a tenant pays."""
        return {
            name: value
            for name, value in headers.items()
            if name not in self._key_headers and name not in _ACCOUNT_HEADERS
        }

    def _scope(self, breaker: Breaker | None, twin: int) -> AttemptScope:
        provider = self.provider
        endpoint = codec.digest(provider.base_url, provider.model)
        key = provider.api_key
        # A function's key may change at every call, so it goes by what is the same in every process.
        changing = callable(key) or (key is None and provider.authorizer is not None)
        whose = [self.name, getattr(key, "__qualname__", ""), twin] if changing else key
        credential = codec.digest(endpoint, whose, self.secrets)
        meters = () if provider.limits is None else (Meter(credential, provider.limits),)
        return AttemptScope(
            f"{self.name} ({provider.model})", endpoint, credential, breaker, meters, credential
        )

    def _price_source(self, prices: Mapping[str, Price | str]) -> PriceSource:
        provider = self.provider
        given = (
            prices.get(f"{self.name}:{provider.model}") or prices.get(provider.model) or prices.get(self.name)
        )
        if isinstance(given, str):
            vendor, _, model = given.partition(":")
            return PriceSource(catalog.price_list(vendor), model, fixed=True)
        vendor_id = provider.vendor.priced_as if provider.is_vendors else None
        served = tuple((model, price) for model, price in prices.items() if isinstance(price, Price))
        return PriceSource(vendor_id, provider.model, given, by_served_model=served)
