"""What a provider would be sent."""

import os
from collections.abc import Sequence
from typing import Any

from llmclient import codec
from llmclient.chain.call import Call
from llmclient.core.response import Preview
from llmclient.core.secrets import (
    MASK,
    body_secrets,
    header_secrets,
    mask_body,
    mask_headers,
    mask_url,
    scrub,
)
from llmclient.errors import ProviderError
from llmclient.targets.target import Target
from llmclient.tenants.access import Access

_SHORTEST_KEY = 12  # A placeholder such as "ollama" or "lm-studio" is also an ordinary part of a request.


class _MaskedCall(Call):
    """Masks `extra_body` before it joins the body, so that the prompt and the tools are shown as they are."""

    def __init__(self, call: Call, known: Sequence[str]) -> None:
        vars(self).update(vars(call))
        self._known = known

    def extra_body(self, target: Target) -> dict[str, Any]:
        return mask_body(super().extra_body(target), self._known)


def preview(call: Call, target: Target) -> Preview:
    provider = target.provider
    try:
        access = call.access(target)
        known = _known_secrets(call, target, access)
        translation = _MaskedCall(call, known).translate(target)
    except ProviderError as error:
        error.provider = target.name
        return Preview(target.name, provider.base_url, {}, {}, (), error)
    keyed = access.key or provider.api_key or (provider.endpoint.trusted and provider.vendor.hosted)
    headers = mask_headers(call.headers(target, access, MASK if keyed else None), known)
    url, body = scrub(mask_url(translation.url), known), codec.OBJECT.decode(translation.body)
    return Preview(target.name, url, headers, body, tuple(translation.request.notes))


def _known_secrets(call: Call, target: Target, access: Access) -> list[str]:
    """A secret from one place may have been copied to another, where its name gives nothing away."""
    provider = target.provider
    found = [
        access.key,
        provider.api_key,
        *(os.environ.get(variable) for variable in provider.vendor.key_variables),
        *target.masked,
        *header_secrets(call.headers(target, access, None)),
        *body_secrets(call.extra_body(target)),
    ]
    return [text.strip() for text in found if isinstance(text, str) and len(text.strip()) >= _SHORTEST_KEY]
