"""Chains of providers: their names and order, and choosing the client's, the call's or the tenant's."""

import contextlib
import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import groupby
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from llmclient import catalog
from llmclient.core.settings import suggestion
from llmclient.errors import ConfigurationError, InvalidRequestError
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

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(target.name for target in self.targets))

    def only(self, names: Sequence[str]) -> "ProviderChain":
        """The members with these names, in that order. Neighbours from one pool stay a pool."""
        self._check_names("providers", names)
        places = [
            (at, t)
            for name in dict.fromkeys(names)
            for at, group in enumerate(self._groups)
            for t in group
            if t.name == name
        ]
        chain = self._of([[target for _, target in run] for _, run in groupby(places, itemgetter(0))])
        chain.keyed = self.keyed - set(self.names)  # Settings for a member that sits out are no mistake.
        return chain

    def with_models(self, models: Mapping[str, str]) -> "ProviderChain":
        """The same chain, in which the members with these names ask for other models."""
        self._check_names("model", models)
        groups: list[list[Target]] = []
        seen = set()
        for group in self._groups:
            groups.append([])
            for target in group:
                model = models.get(target.name, target.provider.model)
                if model != target.provider.model:
                    target = target.asking(_for_model(target, model))
                # Members that differed only in their model would now send the same request twice.
                if target.name not in models or (target.name, target.scope.credential) not in seen:
                    groups[-1].append(target)
                seen.add((target.name, target.scope.credential))
        return self._of([group for group in groups if group])

    def only_name(self) -> str:
        """The name of the one provider, or of a pool's members that differ only in their keys."""
        if len({(target.name, target.provider.model) for target in self.targets}) > 1:
            raise InvalidRequestError(
                f"model must say which of the chain's providers it is for ({', '.join(self.names)}): "
                f"pass model={{{self.names[0]!r}: ...}}, or choose one with providers=[...]"
            )
        return self.targets[0].name

    def _check_names(self, option: str, names: Iterable[str]) -> None:
        known = self.names
        for name in names:
            if name not in known:
                raise InvalidRequestError(
                    f"{option} names {name!r:.80}, which is not in the chain{suggestion(name, known)}"
                )

    def _of(self, groups: list[list[Target]]) -> "ProviderChain":
        chain = copy.copy(self)
        chain._groups, chain.targets = groups, [target for group in groups for target in group]
        return chain


def _for_model(target: Target, model: str) -> Provider:
    own = target.provider
    catalog.check_model(own, model)
    # On Vertex the model decides the format.
    return (
        _moved(f"vertex:{model}", target.name, own) if own.vendor.name == "vertex" else own.for_model(model)
    )


def _narrowed(
    chain: ProviderChain, names: tuple[str, ...], model: str | tuple[tuple[str, str], ...]
) -> ProviderChain:
    chosen = chain.only(names) if names else chain
    if isinstance(model, str):
        return chosen.with_models({chosen.only_name(): model})
    # A model for a member that sits this call out is no mistake, so one dict can serve every call.
    absent = set(chain.names) - set(chosen.names)
    return chosen.with_models({name: id for name, id in model if name not in absent}) if model else chosen


def _member_names(providers: object, chain: ProviderChain) -> tuple[str, ...]:
    """The names in a `providers` option, if it holds nothing else."""
    items = [providers] if isinstance(providers, str) else providers
    if isinstance(items, list | tuple) and all(
        isinstance(item, str) and _is_name(item, chain) for item in items
    ):
        return tuple(items)
    return ()


def _is_name(text: str, chain: ProviderChain) -> bool:
    """A name may have a colon or a slash too, as one made of a host and a port does."""
    if ":" not in text and "/" not in text:
        return True
    return text in chain.names and not catalog.is_vendor(text.partition(":")[0])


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
        self._narrowed = functools.lru_cache(maxsize=1024)(_narrowed)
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
        """The chain for a call. Raises `InvalidRequestError` if its options name no member of it."""
        if self._overrides and (latest := self._overrides[-1:]):
            return self._overridden(latest[0], options)
        chain = self._usual(options)
        if "providers" not in options and "model" not in options:
            return chain
        model = options.get("model", {})
        model = model if isinstance(model, str) else tuple(model.items())
        names = _member_names(options.get("providers"), chain)
        if names or "providers" not in options:
            return self._narrowed(chain, names, model)
        # A name must never lead from a tenant's own chain to the operator's member of that name.
        return _narrowed(self._in_place_of_own(options["providers"], not chain.untrusted), (), model)

    def _overridden(self, chain: ProviderChain, options: Mapping[str, Any]) -> ProviderChain:
        """A test's chain answers whatever the call names, and honours the names that it has."""
        known, model = chain.names, options.get("model", {})
        names = tuple(name for name in _member_names(options.get("providers"), chain) if name in known)
        models = dict.fromkeys(known, model) if isinstance(model, str) else model
        return self._narrowed(chain, names, tuple(pair for pair in models.items() if pair[0] in known))

    def _usual(self, options: Mapping[str, Any]) -> ProviderChain:
        tenant = options.get("tenant") or self._setup.defaults.get("tenant")
        if tenant is None or tenant.providers is None:
            return self._own or self.own()
        try:
            return self._for_tenant(tenant.id, tenant.providers)
        except TypeError:  # Something in it cannot be hashed, and so is no provider.
            return self._for_tenant.__wrapped__(tenant.id, tenant.providers)

    def _in_place_of_own(self, providers: Providers, takes_names: bool = False) -> ProviderChain:
        """Only for chains that the operator gives. A tenant's must get none of the operator's setup."""

        def make(spec: str) -> str | Provider:
            if takes_names and _is_name(spec, self.own()):
                target, *twins = self.own().only([spec]).targets
                if twins:
                    raise InvalidRequestError(
                        f"{spec!r} names several providers: give each a name of its own"
                    )
                member = copy.copy(target.provider)
                member.name = member.given_name = target.name
                return member
            chain = [(target.name, target.provider) for target in self.own().targets]
            return inherit(spec, chain, self._setup.defaults.get("headers", {})) or spec

        return ProviderChain(replace_strings(providers, make), self._setup)
