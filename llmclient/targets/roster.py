"""A chain's providers, named and in order."""

import inspect
from collections import Counter
from collections.abc import Sequence, Set

from llmclient import catalog
from llmclient.core.errors import ConfigurationError
from llmclient.providers.base import Provider
from llmclient.targets.pool import Pool, Providers, Share, Turns
from llmclient.targets.target import Setup, Target


class Roster:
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
