"""From a cloud's name and a model to an adapter."""

import re
from typing import Any

from llmclient.clouds.azure import AzureChat, AzureResponses, Foundry
from llmclient.clouds.bedrock import Bedrock
from llmclient.clouds.vertex import VertexClaude, VertexGemini
from llmclient.providers.base import Provider
from llmclient.providers.vendors import Vendor

_ADAPTERS: dict[str, type[Provider]] = {
    "bedrock": Bedrock,
    "vertex": VertexGemini,
    "azure": AzureResponses,
    "azure-chat": AzureChat,
    "azure-responses": AzureResponses,
    "foundry": Foundry,
}


def cloud_vendor(name: str) -> Vendor:
    """The `Vendor` of a cloud's name."""
    return _ADAPTERS[name].vendor


def cloud_adapter(name: str, model: str) -> type[Provider]:
    """The class for a cloud and a model. On Vertex, Claude has a different format from Gemini."""
    if name == "vertex" and re.search(r"(^|/)claude", model.strip().lower()):
        return VertexClaude
    return _ADAPTERS[name]


def cloud_provider(name: str, model: str, overrides: dict[str, Any]) -> Provider:
    """Make the adapter for a cloud and a model. The overrides are the adapter's keywords."""
    adapter = cloud_adapter(name, model)
    made = adapter(model, vendor=adapter.vendor, **overrides)
    # Azure's older API versions lack the Responses API, and so may a host that is not Azure's own.
    if name == "azure" and isinstance(made, AzureResponses) and (made.is_dated or not made.endpoint.at_home):
        return AzureChat(model, vendor=AzureChat.vendor, **overrides)
    return made
