"""Chains of providers: their names and order, and choosing the client's, the call's or the tenant's."""

import contextlib
import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from msgspec.structs import replace

from llmclient import catalog
from llmclient.errors import ConfigurationError
from llmclient.providers.base import Provider
from llmclient.targets.pool import Pool, Providers, Share, Turns
from llmclient.targets.target import Setup, Target


class ProviderChain:
    keyed: Set[str] = frozenset()  # The names that the client's defaults hold settings for.

    def __init__(self, providers: Providers, setup: Setup) -> None:
        self.untrusted = setup.owner is not None
        places = [providers] if isinstance(providers, str | Provider | Pool) else providers
        if not isinstance(places, Sequence) and places:
            places = [places]  # It is refused below, by its type's name.
        if not places:
            raise ConfigurationError("the chain is empty: give a provider or a list of them")
        groups = [
            [_adapter(item) for item in p.providers] if isinstance(p, Pool) else [_adapter(p)] for p in places
        ]
        names = iter(chain_names([adapter for group in groups for adapter in group]))
        twins: Counter[tuple[str, str]] = Counter()

        def make(adapter: Provider) -> Target:
            name = next(names)
            twins[name, adapter.model] += 1
            return Target(adapter, name, setup, twins[name, adapter.model] - 1)

        self._groups = [[make(adapter) for adapter in group] for group in groups]
        self.targets = [target for group in self._groups for target in group]
        if self.untrusted and any(target.provider.vendor.name == "local" for target in self.targets):
            raise ConfigurationError("a tenant's own chain cannot load a `local:` model into this process")
        for place, group in zip(places, self._groups, strict=True):
            if isinstance(place, Pool):
                turns = Turns()
                for target, weight in zip(group, place.weights, strict=True):
                    target.share = Share(turns, weight)

    def order(self) -> list[Target]:
        """The order for one call: as given, with each pool's least busy member first."""
        if len(self._groups) == len(self.targets):
            return self.targets
        return [target for group in self._groups for target in sorted(group, key=_load)]


def _load(target: Target) -> tuple[float, float]:
    share = target.share
    return (
        (0, 0) if share is None else ((len(target.in_flight) + len(share.queued)) / share.weight, share.due)
    )


def _adapter(item: object) -> Provider:
    if isinstance(item, str):
        return catalog.provider(item)
    if isinstance(item, Provider):
        return item.located()
    what = f"the class {item.__name__}" if inspect.isclass(item) else type(item).__name__
    raise ConfigurationError(f"a provider is a 'vendor:model' string or an adapter, not {what}")


def chain_names(adapters: list[Provider]) -> list[str]:
    """Keys and settings are looked up by name, so two endpoints must never share one."""
    owners: dict[str, str] = {}
    for adapter in adapters:
        if (name := adapter.given_name) and owners.setdefault(name, adapter.base_url) != adapter.base_url:
            raise ConfigurationError(f"two different endpoints are both named {name!r}")
    names = []
    # A vendor's own host has the first claim to its name.
    for adapter in sorted(adapters, key=lambda adapter: not adapter.endpoint.at_home):
        owners.setdefault(adapter.name, adapter.base_url)
    for adapter in adapters:
        place = adapter.base_url.partition("://")[2]
        other = place if adapter.name == adapter.endpoint.host else f"{adapter.name}@{place}"
        candidates = (adapter.name, other, f"{adapter.name}@{adapter.base_url}")
        names.append(
            next(n for n in candidates if owners.setdefault(n, adapter.base_url) == adapter.base_url)
        )
    return names


def replace_strings(providers: Any, make: Callable[[str], str | Provider]) -> Any:
    """The same chain, with what `make` gives for each string. The chain refuses what is no chain."""
    if isinstance(providers, str):
        return make(providers)
    if isinstance(providers, Pool):
        return Pool([replace_strings(item, make) for item in providers.providers], providers.weights)
    if isinstance(providers, Sequence) and not isinstance(providers, bytes):
        return [replace_strings(item, make) for item in providers]
    return providers


def inherit(
    spec: str, chain: Sequence[tuple[str, Provider]], default_headers: Mapping[str, Mapping[str, str]]
) -> Provider | None:
    """The provider that a string means, or None if the chain has none of its vendor.

    `chain` has each provider with its name in that chain. `default_headers` are the client's, by name.
    """
    vendor, model = catalog.vendor_of(spec), catalog.split(spec)[1]
    # `local:` has no row, and so matches nothing: it has no URL or key to keep.
    of_vendor = [(name, own) for name, own in chain if own.vendor.name == vendor]
    of_model = [(name, own) for name, own in of_vendor if own.model == model]
    exact = [(name, own) for name, own in of_model if catalog.other_format(spec, own) is None]
    nearest = exact or of_model or of_vendor
    found = [(name, _moved(spec, name, own)) for name, own in nearest]
    if not found:
        return None
    routes = [_route(name, adapter, default_headers) for name, adapter in found]
    if any(route != routes[0] for route in routes):
        choices = ", ".join(f"{name} ({own.model})" for name, own in nearest)
        raise ConfigurationError(
            f"{spec!r} could mean any of {choices}, which differ in URL, key or headers. To choose, name a "
            f"model that only one of them has, or give a whole provider: provider({spec!r}, base_url=..., "
            "api_key=...) in code, or a table in the configuration"
        )
    return found[0][1]


def _moved(spec: str, name: str, own: Provider) -> Provider:
    model = catalog.split(spec)[1]
    adapter = copy.copy(own) if own.model == model else own.for_model(model)
    adapter = catalog.in_format(spec, adapter)
    if adapter.endpoint.at_home and not own.endpoint.at_home:
        # Vertex has a URL variable for each format, so one can name a gateway while the other is unset.
        raise ConfigurationError(
            f"{spec!r} would go round {own.endpoint.host}, where {name} is: "
            f"set {adapter.vendor.url_variable}, or give a whole provider with its base_url"
        )
    # Tenants' keys, prices and keyed settings go by name, so the endpoint keeps the name that it had.
    if adapter.base_url == own.base_url or name != own.name:
        adapter.name = adapter.given_name = name
    return adapter


def _route(name: str, adapter: Provider, default_headers: Mapping[str, Mapping[str, str]]) -> list[object]:
    """Where a request goes, and as whom."""
    headers = {
        **default_headers.get(name, {}),
        **adapter.headers,
        **adapter.defaults.get("headers", {}).get(name, {}),
    }
    keywords = adapter.keywords()
    identity = [keywords.get(key) for key in ("api_key", "credentials", "profile")]
    return [adapter.base_url, adapter.endpoint.query, adapter.engine, headers, *identity]


class ChainSelector:
    def __init__(self, providers: Providers, setup: Setup, tenant_defaults: Mapping[str, Any]) -> None:
        """`tenant_defaults` take the place of the client's in a tenant's own chain."""
        self._providers = tuple(providers) if isinstance(providers, list) else providers
        self._setup = setup
        self._for_tenant = functools.lru_cache(maxsize=1024)(
            lambda owner, chain: ProviderChain(chain, replace(setup, defaults=tenant_defaults, owner=owner))
        )
        # Checked now but kept only from the first call, so that URL variables are read when keys are.
        ProviderChain(self._providers, setup)
        self._own: ProviderChain | None = None
        self._overrides: list[ProviderChain] = []  # Blocks in two threads need not end in order.

    def own(self) -> ProviderChain:
        if self._own is None:
            own, defaults = ProviderChain(self._providers, self._setup), self._setup.defaults
            own.keyed = {*defaults.get("extra_body", ()), *defaults.get("headers", ())}
            self._own = own
        return self._own

    @contextlib.contextmanager
    def override(self, providers: Providers) -> Iterator[None]:
        self._overrides.append(chain := self._in_place_of_own(providers))
        try:
            yield
        finally:
            self._overrides.remove(chain)

    @property
    def is_overridden(self) -> bool:
        return bool(self._overrides)

    def choose(self, options: Mapping[str, Any]) -> ProviderChain:
        if self._overrides and (latest := self._overrides[-1:]):
            return latest[0]
        if "providers" in options:
            return self._in_place_of_own(options["providers"])
        tenant = options.get("tenant") or self._setup.defaults.get("tenant")
        if tenant is None or tenant.providers is None:
            return self._own or self.own()
        try:
            return self._for_tenant(tenant.id, tenant.providers)
        except TypeError:  # Something in it cannot be hashed, and so is no provider.
            return self._for_tenant.__wrapped__(tenant.id, tenant.providers)

    def _in_place_of_own(self, providers: Providers) -> ProviderChain:
        """Only for chains that the operator gives. A tenant's must get none of the operator's setup."""

        def make(spec: str) -> str | Provider:
            chain = [(target.name, target.provider) for target in self.own().targets]
            return inherit(spec, chain, self._setup.defaults.get("headers", {})) or spec

        return ProviderChain(replace_strings(providers, make), self._setup)
