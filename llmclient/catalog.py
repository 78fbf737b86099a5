"""From a string such as "anthropic:claude-sonnet-5-6" to an adapter."""

import inspect
import re
from typing import Any

from llmclient.core.settings import suggestion
from llmclient.core.slips import VENDOR_NAMES
from llmclient.errors import ConfigurationError, InvalidRequestError
from llmclient.formats.anthropic import Anthropic
from llmclient.formats.gemini import Gemini
from llmclient.formats.ollama import Ollama
from llmclient.formats.openai_chat import OpenAIChat
from llmclient.formats.openai_responses import OpenAIResponses
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.vendors import VENDORS, locate

ADAPTERS: dict[str, type[Provider]] = {
    adapter.format: adapter for adapter in (Anthropic, OpenAIChat, OpenAIResponses, Gemini, Ollama)
}
CLOUDS = ("bedrock", "vertex", "azure", "azure-chat", "azure-responses", "foundry")
# On their own hosts these serve only their own models, whose ids never start with a vendor.
_MAKERS = ("anthropic", "openai", "gemini", "mistral", "deepseek", "xai")
_FAMILIES = {"claude-": "anthropic", "gpt-": "openai", "gemini-": "gemini", "grok-": "xai"}


def provider(spec: str, **overrides: Any) -> Provider:
    """Make an adapter from "vendor:model". The overrides are the adapter's keywords.

    Returns the adapter for that vendor's format, with no request sent. Raises `ConfigurationError` for an
    unknown vendor, a missing model or a wrong setting, and `TypeError` for a keyword that the adapter lacks.
    """
    name, model = split(spec)
    if name == "local":
        return _adapter_class(name, model)(model, **overrides)
    if name in CLOUDS:
        from llmclient.clouds.catalog import cloud_provider

        return cloud_provider(name, model, overrides)
    adapter = _adapter_class(name, model)
    vendor = VENDORS[name]
    if vendor.format_elsewhere and not locate(vendor, overrides.get("base_url"), "").at_home:
        adapter = ADAPTERS[vendor.format_elsewhere]
    return adapter(model, vendor=vendor, **overrides)


def adapter_keywords(spec: str) -> set[str]:
    """The keywords that `provider` takes for this string: those of every adapter, and this one's own."""
    parameters = inspect.signature(_adapter_class(*split(spec))).parameters.values()
    own = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    return {*ProviderOptions.__annotations__, *own}


def _adapter_class(name: str, model: str) -> type[Provider]:
    """The class for a vendor's usual endpoint."""
    if name == "local":
        from llmclient.local import Local

        return Local
    if name in CLOUDS:
        from llmclient.clouds.catalog import cloud_adapter

        return cloud_adapter(name, model)
    if name not in VENDORS:
        raise ConfigurationError(f"unknown vendor {name!r}{suggestion(name, [*VENDORS, *CLOUDS, 'local'])}")
    return ADAPTERS[VENDORS[name].format]


def split(spec: str) -> tuple[str, str]:
    """Split "vendor:model" into the vendor, in lower case, and the model."""
    name, _, model = (part.strip() for part in spec.partition(":"))
    if (not model or not is_vendor(name)) and (ours := _respelt(spec)):
        raise ConfigurationError(f"{spec!r} is not 'vendor:model'; write {ours!r}")
    if not model:
        raise ConfigurationError(f"{spec!r} is not 'vendor:model', as in 'ollama:qwen3:4b'")
    return name.lower(), model


def is_vendor(name: str) -> bool:
    return (name := name.strip().lower()) in VENDORS or name in CLOUDS or name == "local"


def _respelt(spec: str) -> str | None:
    """Our spelling of what another client would take, such as "anthropic/claude-..." or a bare model."""
    name, *model = re.split("[/:]", spec := spec.strip(), maxsplit=1)
    name = VENDOR_NAMES.get(name.lower(), name.lower())
    if any(model) and is_vendor(name):
        return f"{name}:{model[0]}"
    return next(
        (f"{vendor}:{spec}" for start, vendor in _FAMILIES.items() if spec.startswith(start) and not model),
        None,
    )


def check_model(own: Provider, model: str) -> None:
    """Raises `InvalidRequestError` if a call's `model` starts with a vendor, where that cannot be an id."""
    ours = _respelt(model) if re.search("[/:]", model) else None
    if ours is None:
        return
    vendor, id = split(ours)
    is_own = vendor_of(ours) == own.vendor.name
    # Gateways have ids such as "openai/gpt-oss", and Ollama has "mistral:7b".
    if (own.endpoint.at_home and own.vendor.name in _MAKERS) or (is_own and model.startswith(f"{vendor}:")):
        advice = f"model={id!r}" if is_own else f"providers={ours!r}"
        raise InvalidRequestError(f"model takes an id with no vendor, not {model!r}; pass {advice}")


def vendor_of(spec: str) -> str | None:
    """The name that all aliases of a string's vendor share, or None if the vendor is unknown."""
    name = split(spec)[0]
    if name in CLOUDS:
        from llmclient.clouds.catalog import cloud_vendor

        return cloud_vendor(name).name
    return VENDORS[name].name if name in VENDORS else None


def other_format(spec: str, own: Provider) -> type[Provider] | None:
    """The adapter class that a string asks for, if its format differs from that of `own`.

    Plain "openai:" asks for no particular format.
    """
    name, model = split(spec)
    if name in CLOUDS:
        from llmclient.clouds.catalog import cloud_adapter

        # Plain "azure:" asks for no format, because its endpoint decides.
        asked = None if name == "azure" else cloud_adapter(name, model)
    else:
        asked = ADAPTERS[name] if name in ("openai-chat", "openai-responses") else None
    return asked if asked is not None and asked.format != own.format else None


def in_format(spec: str, own: Provider) -> Provider:
    """Return `own`, or a copy of its setup in the other format that the string asks for."""
    adapter = other_format(spec, own)
    if adapter is None:
        return own
    keywords, is_cloud = own.keywords(), split(spec)[0] in CLOUDS
    if not is_cloud and own.vendor not in VENDORS.values():
        keywords["vendor"] = own.vendor  # The user's own `Vendor` says where the endpoint and its key are.
    elif keywords["vendor"] is not None:
        keywords["vendor"] = adapter.vendor
    made = adapter(own.model, **keywords)
    made.engine = own.engine
    if not is_cloud:  # A cloud's adapter has already made its authorizer, from the same credentials.
        made.authorizer = own.authorizer
    return made


def price_list(name: str) -> str | None:
    """A vendor's id in the price table. Any other name is taken to be such an id already."""
    if name in CLOUDS:
        from llmclient.clouds.catalog import cloud_vendor

        return cloud_vendor(name).priced_as
    return VENDORS[name].priced_as if name in VENDORS else name
