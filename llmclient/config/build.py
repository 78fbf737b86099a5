"""From a configuration's data to the client's keyword arguments."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from llmclient.calls.hooks import Hooks
from llmclient.catalog import adapter_keywords, provider, vendor_of
from llmclient.config import schema
from llmclient.config.errors import ConfigProblem, KeyPath, first_problem, under_key
from llmclient.config.schema import read_variable
from llmclient.core.policies import Breaker, Limits
from llmclient.core.secrets import Secret
from llmclient.errors import ConfigurationError
from llmclient.providers.base import Provider
from llmclient.state.memory import MemoryState
from llmclient.targets.chains import chain_names, inherit, replace_strings
from llmclient.targets.pool import Pool
from llmclient.transport.guard import Guard


def client_keywords(
    data: Mapping[str, Any], overrides: Mapping[str, Any], source: str, name: Callable[[KeyPath], str]
) -> dict[str, Any]:
    """Validate a configuration's data, and return the client's keyword arguments.

    `source` is "file" or "environment", and `name` formats a key's path as that source spells it. A key that
    is overridden is still validated, but its value is built only if something needs it.
    """
    return _validated(data, source, name, lambda config: _build(config, overrides))


def route_chains(data: Mapping[str, Any], name: Callable[[KeyPath], str]) -> dict[str, Any]:
    """Validate a file's data, and return the chain of each of its routes."""
    return _validated(data, "file", name, _routes)


def _validated(
    data: Mapping[str, Any],
    source: str,
    name: Callable[[KeyPath], str],
    build: Callable[[schema.Config], dict[str, Any]],
) -> dict[str, Any]:
    try:
        return build(schema.Config.model_validate(data, context=source))
    except ValidationError as error:
        problem = first_problem(error)
    except ConfigProblem as error:
        problem = error
    # This is raised outside the handler because pydantic's error holds the data, which may be secret.
    raise ConfigurationError(f"{name(problem.key_path)}: {problem}")


def _build(config: schema.Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    made = {key: _value(value) for key, value in config.given().items() if key not in overrides}
    for key in ("limits", "routes", "keys"):
        made.pop(key, None)
    limits = _value(config.limits)
    if "providers" in overrides:
        made["providers"] = _override_providers(config, overrides, limits)
    elif config.providers:
        with under_key("providers"):
            made["providers"] = _entries(config.providers, limits, _provider)
    else:
        raise ConfigProblem("no provider is named; give one or more, such as 'ollama:qwen3:4b'", "providers")
    if isinstance(made.get("breaker"), bool):
        made["breaker"] = Breaker() if made["breaker"] else None
    if "prices" in made:
        made["prices"] = {key: _value(price) for key, price in made["prices"].items()}
    with under_key("allow_private_hosts"):
        Guard(made.get("allow_private_hosts", ()))
    if made.get("state") == "memory":
        made["state"] = MemoryState()
    elif "state" in made:
        with under_key("state"):
            made["state"] = _state(made["state"].given())
    if "response_cache" in made:
        with under_key("response_cache"):
            made["response_cache"] = _cache(made["response_cache"].given())
    if "hooks" in made:
        with under_key("hooks"):
            Hooks(hooks := [_hook(name) for name in made["hooks"]])
        made["hooks"] = hooks
    return {**overrides, **made}


def _routes(config: schema.Config) -> dict[str, Any]:
    """A provider that a route names only by its model inherits the setup of one in `providers`."""
    limits, chains = _value(config.limits), {}

    def make(table: schema.ProviderTable, limits: Limits | None) -> Any:
        if table.given().keys() == {"model"}:
            return _override_providers(config, {"providers": table.model}, limits)
        return _provider(table, limits)

    for name, entries in (config.routes or {}).items():
        with under_key("routes", name):
            chains[name] = _entries(entries, limits, make)
    return chains


def _value(value: Any) -> Any:
    """The struct or dict that a table stands for. Any other value is returned as it is."""
    if isinstance(value, schema.Table) and value.builds is not None:
        return value.builds(**{key: _value(item) for key, item in value.given().items()})
    return value


def _entries(entries: list[Any], limits: Limits | None, make: Callable[..., Any]) -> list[Any]:
    made: list[Provider | Pool] = []
    for index, entry in enumerate(entries):
        with under_key(index):
            if isinstance(entry, schema.PoolTable):
                with under_key("pool"):
                    members = _entries(entry.pool, limits, make)
                with under_key("weights"):
                    made.append(Pool(members, entry.weights))
            else:
                made.append(make(entry, limits))
    return made


def _provider(table: schema.ProviderTable, limits: Limits | None) -> Provider:
    options = {"limits": limits, **{key: _value(value) for key, value in table.given().items()}}
    for key in ("api_key", "base_url"):
        if (variable := options.pop(f"{key}_env", None)) is not None:
            options[key] = read_variable(variable, f"{key}_env")
    for header, variable in options.pop("headers_env", {}).items():
        options.setdefault("headers", {})[header] = Secret(read_variable(variable, "headers_env", header))
    spec = options.pop("model")
    accepted = adapter_keywords(spec)
    for key in options:
        if key not in accepted:
            raise ConfigProblem(f"{spec.partition(':')[0]} does not take this key", key)
    return provider(spec, **options)


def _override_providers(config: schema.Config, overrides: Mapping[str, Any], limits: Limits | None) -> Any:
    """The chain that replaces the configured one.

    A string in it inherits the setup of a configured provider of the same vendor. An adapter is used as it
    is.
    """
    headers = (overrides.get("defaults") or {}).get("headers") or {}

    def make(spec: str) -> str | Provider:
        own = _of_vendor(config.providers or [], vendor_of(spec), limits)
        found = inherit(spec, list(zip(chain_names(own), own, strict=True)), headers)
        return found or (spec if limits is None else provider(spec, limits=limits))

    return replace_strings(overrides["providers"], make)


def _of_vendor(
    entries: list[Any], vendor: str | None, limits: Limits | None, key: str = "providers"
) -> list[Provider]:
    """Make the configured providers of one vendor only, so that the others' variables need not be set."""
    made: list[Provider] = []
    for index, entry in enumerate(entries):
        with under_key(key, index):
            if isinstance(entry, schema.PoolTable):
                made += _of_vendor(entry.pool, vendor, limits, "pool")
            elif vendor is not None and vendor_of(entry.model) == vendor:
                made.append(_provider(entry, limits))
    return made


def _state(options: dict[str, Any]) -> object:
    if "path" in options:
        from llmclient.state.sqlite import SqliteState

        return SqliteState(**options)

    from llmclient.state.redis import RedisState

    if (variable := options.pop("url_env", None)) is not None:
        options["url"] = read_variable(variable, "url_env")
    return RedisState(**options)


def _cache(options: dict[str, Any]) -> object:
    from llmclient.cache import ResponseCache

    if (variable := options.pop("url_env", None)) is not None:
        options["url"] = read_variable(variable, "url_env")
    return ResponseCache(options.pop("path") if "path" in options else options.pop("url"), **options)


def _hook(name: str) -> object:
    """The object, class or module at an import path. A class is made with no arguments."""
    try:
        found = pkgutil.resolve_name(name)
        return found() if inspect.isclass(found) else found
    except Exception as error:
        raise ConfigProblem(
            f"cannot load {name!r} ({type(error).__name__}: {error}); "
            "write 'package.module:name', for a module that is installed or on PYTHONPATH"
        ) from None
