"""From a cloud's name and a model to an adapter."""

import re
from typing import Any

from llmclient.clouds.azure import AzureChat, AzureResponses, Foundry
from llmclient.clouds.base import Cloud
from llmclient.clouds.bedrock import Bedrock
from llmclient.clouds.vertex import VertexClaude, VertexGemini
from llmclient.providers.base import Provider
from llmclient.providers.vendors import Vendor

_ADAPTERS: dict[str, Any] = {
    "bedrock": Bedrock,
    "vertex": VertexGemini,
    "azure": AzureResponses,
    "azure-chat": AzureChat,
    "azure-responses": AzureResponses,
    "foundry": Foundry,
}


def cloud_vendor(name: str) -> Vendor:
    vendor: Vendor = _ADAPTERS[name].vendor
    return vendor


def asked_adapter(name: str, model: str) -> type[Provider] | None:
    """The class that the name and the model decide on. For "azure", the endpoint decides."""
    if name == "vertex" and re.search(r"(^|/)claude", model.strip().lower()):
        return VertexClaude
    return None if name == "azure" else _ADAPTERS[name]


def cloud_provider(name: str, model: str, overrides: dict[str, Any]) -> Cloud:
    def make(adapter: Any) -> Any:
        return adapter(model, vendor=adapter.vendor, **overrides)

    made: Cloud = make(asked_adapter(name, model) or _ADAPTERS[name])
    # As for "openai:", another host may lack Responses. So do the older API versions.
    if name == "azure" and isinstance(made, AzureResponses) and (made.is_dated or not made.endpoint.at_home):
        made = make(AzureChat)
    return made
