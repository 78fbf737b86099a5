"""Which configuration the command uses, and which of its models."""

import os
from pathlib import Path
from typing import Any

from llmclient import ConfigurationError, LlmClient
from llmclient.extras import needs_extra


def default_file() -> Path:
    """The user's own configuration file, which need not exist."""
    with needs_extra("cli", "The command"):
        import platformdirs

    return platformdirs.user_config_path("llmclient", appauthor=False, roaming=True) / "config.toml"


def find_file(config: str | None) -> str | None:
    """The file to read, or None if the variables are to be read."""
    if config or os.environ.get("LLMCLIENT_PROVIDERS", "").strip():
        return config or None
    # A broken link counts, so that it is reported and its settings are not skipped.
    return str(path) if os.path.lexists(path := default_file()) else None


def is_configured(config: str | None) -> bool:
    """Whether there is a file or a variable that can name providers."""
    return bool(find_file(config) or os.environ.get("LLMCLIENT_PROVIDERS", "").strip())


def read_setup(providers: list[str] | None, config: str | None, model: str | None = None) -> dict[str, Any]:
    """The client's keywords: from a file or else the environment, with `--provider` and `--model` over them.

    Raises `ConfigurationError` if they are wrong, or name no provider.
    """
    from llmclient.config import read_chain

    file = find_file(config)
    if model is not None:
        return _with_model(model.strip(), providers or [], file)
    return _read(file, providers=read_chain(",".join(providers))) if providers else _read(file)


def _read(file: str | None, **overrides: Any) -> dict[str, Any]:
    from llmclient.config import read_environment, read_file

    if file:
        return read_file(file, **overrides)
    try:
        return read_environment(**overrides)
    except ConfigurationError as error:
        if "no provider is named" not in str(error):
            raise
    raise ConfigurationError(first_steps())


def _with_model(model: str, providers: list[str], file: str | None) -> dict[str, Any]:

    from llmclient.catalog import is_vendor, split

    if not model:
        raise ConfigurationError("--model is empty")
    if providers:
        if len(providers) > 1 or ":" in providers[0] or "," in providers[0]:
            raise ConfigurationError("beside --model, --provider is one vendor, as in -p ollama -m qwen3:4b")
        return read_setup([f"{providers[0]}:{model.removeprefix(f'{providers[0]}:')}"], file)
    if file and model in route_names(file):
        from llmclient.config.build import route_chains
        from llmclient.config.errors import format_path
        from llmclient.config.sources import load_file

        chains = route_chains(load_file(file), lambda key_path: f"{file}: {format_path(key_path)}")
        return _read(file, providers=chains[model])
    if ":" in model and is_vendor(model.partition(":")[0]):
        return read_setup([model], file)
    if not is_configured(file):
        split(model)  # Its error gives the right spelling of a well-known model.
        raise ConfigurationError(f"{model!r} does not start with a vendor, as 'ollama:qwen3:4b' does")
    setup = _read(file)
    members = LlmClient(**setup).members
    if found := [one for name, one in members if model in (one.model, name)]:
        return {**setup, "providers": found}
    vendors = sorted({one.vendor.name for _, one in members})
    if len(vendors) > 1:
        choices = " or ".join(f"{vendor}:{model}" for vendor in vendors)
        raise ConfigurationError(f"{model!r} is not in the chain, so name its vendor too, as in {choices}")
    return read_setup([f"{vendors[0]}:{model}"], file)


def route_names(file: str | None) -> list[str]:
    """The names of a file's other chains."""
    from llmclient.config.sources import load_file

    routes = load_file(file).get("routes") if file else None
    return list(routes) if isinstance(routes, dict) else []


def first_steps() -> str:
    """What to do when no provider is named. A vendor whose key is already set is offered first."""
    from llmclient.providers.vendors import VENDORS

    keys = [(one.name, key) for one in VENDORS.values() for key in one.key_variables if os.environ.get(key)]
    if keys:
        vendor, key = keys[0]
        model = f"{vendor}:MODEL"
        start = f"{key} is set, so pick a model from `llmclient models -p {vendor}` and add -m {model}"
    else:
        model = "ollama:qwen3:4b"
        start = (
            f"If Ollama is running, add -m {model}. For a hosted model, set its key, such as "
            "ANTHROPIC_API_KEY, and add -m anthropic:claude-sonnet-5-6"
        )
    return (
        f'no provider is named. {start}. To keep a choice, put providers = ["{model}"] in {default_file()}. '
        "--provider, --config and LLMCLIENT_PROVIDERS also name providers"
    )
