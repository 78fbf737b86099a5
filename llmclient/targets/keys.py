"""Finding the key for one request."""

import inspect
import os
from collections.abc import Callable
from typing import TypeAlias

from llmclient.callbacks import call_in_caller
from llmclient.core.http import Authorizer, is_header_value
from llmclient.core.secrets import Key
from llmclient.errors import AuthenticationError, ConfigurationError, LlmError, ProviderError
from llmclient.providers.base import BearerToken, Provider
from llmclient.runtime import Expired, within

Credential: TypeAlias = Key | Authorizer


def find_key(provider: Provider, name: str, has_own_auth: bool) -> Credential | None:
    """The adapter's key or key function, or else the environment's key if this endpoint may have it."""
    if provider.missing:
        raise ConfigurationError(f"{name} {provider.missing}")
    key, source = provider.api_key, "api_key"
    if callable(key):
        return key
    endpoint, vendor = provider.endpoint, provider.vendor
    if key is None and endpoint.trusted and not has_own_auth:
        for source in vendor.key_variables:
            if key := os.environ.get(source, "").strip():
                break
        if (
            not key
            and (variable := vendor.token_variable)
            and (token := os.environ.get(variable, "").strip())
        ):
            return BearerToken(clean_key(token, f"{name}: {variable}"))
    if key and (key := clean_key(key, f"{name}: {source}")):
        return key
    if provider.authorizer is not None and provider.api_key is None and not has_own_auth:
        return provider.checked_authorizer()
    if vendor.hosted and endpoint.trusted and not has_own_auth:
        variables = " or ".join(vendor.key_variables)
        problem = (
            f"set {variables}, or pass api_key=" if key is None or source != "api_key" else "api_key is empty"
        )
        raise ConfigurationError(f"{name} has no key: {problem}")
    return None


def account_headers(provider: Provider) -> dict[str, str]:
    """What the environment says of the operator's account. It goes only where the environment's key may."""
    if not provider.endpoint.trusted:
        return {}
    return {
        header: clean_key(value, variable)
        for header, variable in provider.vendor.account_variables.items()
        if (value := os.environ.get(variable, "").strip())
    }


async def ask_for_key(function: Callable[[], object], deadline: Callable[[], float], for_tenant: bool) -> str:
    """Return the key that the user's function gives, or raise an `LlmError`.

    No timeout can stop a plain function. So `deadline` is asked only once that has returned, and bounds the
    wait for an awaitable result, which then raises `Expired`.
    """
    try:
        key = await call_in_caller(function)
        until = deadline()
        key = await within(until, key) if inspect.isawaitable(key) else key
    except Exception as error:
        # As any other error, the failure of one tenant's key could rest the provider for all.
        spreads = isinstance(error, ProviderError) and not isinstance(error, AuthenticationError)
        if isinstance(error, LlmError | Expired) and not (for_tenant and spreads):
            raise
        problem = f"raised {type(error).__name__}"  # Its text could hold a secret.
    else:
        if isinstance(key, str) and is_header_value(key := key.lstrip("\ufeff").strip()) and key:
            return key
        problem = "returned no usable key"
    raise AuthenticationError(f"the key function {problem}", code="key_lookup")


def clean_key(key: str, source: str) -> str:
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        key = key.lstrip("\ufeff")
        if not is_header_value(key):
            raise ConfigurationError(f"{source} has a character that cannot be part of a key")
    return key
