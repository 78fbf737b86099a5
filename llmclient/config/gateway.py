"""The gateway's part of a configuration: a client for each route, and where its keys and state are kept."""

import os
from typing import Any, NamedTuple

from llmclient.config.build import route_chains
from llmclient.config.errors import format_path
from llmclient.config.schema import read_chain
from llmclient.config.sources import load_file, read_environment, read_file
from llmclient.errors import ConfigurationError


class GatewaySetup(NamedTuple):
    clients: dict[str, dict[str, Any]]  # The keywords of each route's client. They share one state.
    keys: str


class KeySetup(NamedTuple):
    path: str
    routes: list[str]


def read_gateway(path: str | None, providers: str | None = None) -> GatewaySetup:
    """Read a file, or else the environment. `providers` takes the place of the default chain.

    Raises `ConfigurationError`, naming the key or the variable that is wrong.
    """
    overrides = {"providers": read_chain(providers)} if providers else {}
    try:
        keywords = read_file(path, **overrides) if path else read_environment(**overrides)
    except ConfigurationError as error:
        if path or "no provider is named" not in str(error):
            raise
        raise ConfigurationError(
            "no provider is named: use --provider, --config or LLMCLIENT_PROVIDERS"
        ) from None
    if "state" not in keywords:
        from llmclient.state.sqlite import SqliteState

        keywords["state"] = SqliteState(own_file(path, "state"))
    chains = route_chains(load_file(path), lambda keys: f"{path}: {format_path(keys)}") if path else {}
    clients = {"default": keywords, **{name: {**keywords, "providers": it} for name, it in chains.items()}}
    return GatewaySetup(clients, read_key_setup(path).path)


def read_key_setup(path: str | None) -> KeySetup:
    """Where the keys are, and the routes that one can name. No provider's variables need be set."""
    data = load_file(path) if path else {}
    keys, routes = data.get("keys", {"path": own_file(path, "keys")}), data.get("routes", {})
    if not isinstance(keys, dict) or keys.keys() != {"path"} or not isinstance(keys["path"], str):
        raise ConfigurationError(f"{path}: keys: must be a table with only a path")
    return KeySetup(keys["path"], ["default", *(routes if isinstance(routes, dict) else ())])


def own_file(config: str | None, kind: str) -> str:
    """Beside the configuration and named for it, so that two gateways never share keys by accident."""
    if config:
        return f"{os.path.splitext(os.path.expanduser(config))[0]}.{kind}.db"
    folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(folder, "llmclient", f"{kind}.db")
