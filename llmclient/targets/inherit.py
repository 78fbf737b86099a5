"""A "vendor:model" string that replaces a chain takes the setup of that chain's provider of the vendor."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llmclient import catalog
from llmclient.core.errors import ConfigurationError
from llmclient.providers.base import Provider
from llmclient.targets.pool import Pool


def replace_strings(providers: Any, make: Callable[[str], str | Provider]) -> Any:
    """The same chain, with what `make` gives for each string. The roster refuses what is no chain."""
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
