"""Whose key, health and limits an attempt uses: the operator's or a tenant's."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.core.secrets import secrets_in
from llmclient.errors import AuthenticationError, ConfigurationError
from llmclient.state.interface import AttemptScope, Meter, TenantBudget
from llmclient.targets.keys import Credential, clean_key
from llmclient.targets.target import Target
from llmclient.tenants.tenant import Tenant

_KEY_IN_QUERY = re.compile(r"(^|&)((api[-_]?)?key|access_token)=", re.IGNORECASE)


class Access(msgspec.Struct, frozen=True):
    key: Credential | None
    scope: AttemptScope
    headers: Mapping[str, str]
    paid_by: Literal["operator", "tenant"] = "operator"


def uses_operator_keys(tenant: Tenant | None, own_chain: bool) -> bool:
    return tenant is None or (tenant.credentials is None and not own_chain)


def for_own_chain(options: dict[str, Any], targets: list[Target]) -> tuple[dict[str, Any], set[str]]:
    """A call's options for a tenant's own chain, and the names whose headers and body are left out.

    They are keyed by provider name, and a tenant can give any name to any URL.
    """
    foreign = {target.name for target in targets if not target.provider.endpoint.at_home}
    keyed: dict[str, Any] = {
        option: options[option] for option in ("headers", "extra_body") if option in options
    }
    kept = {option: {n: v for n, v in given.items() if n not in foreign} for option, given in keyed.items()}
    return {**options, **kept}, {name for given in keyed.values() for name in given if name in foreign}


def tenant_access(tenant: Tenant, target: Target, own_chain: bool, operator_key: Credential | None) -> Access:
    """Raises `AuthenticationError` if the tenant has no key for a provider that needs one."""
    key, headers, scope = operator_key, target.headers, target.scope
    paid_by: Any = "operator"
    if not uses_operator_keys(tenant, own_chain):
        key = _tenant_key(tenant, target, own_chain)
        if not own_chain:
            headers = target.keyless_headers
        paid_by = "operator" if key is None and not own_chain else "tenant"
    endpoint, credential, label, meters = scope.endpoint, scope.credential, scope.label, scope.meters
    # A gateway that is told the tenant refuses and limits each one apart, whoever's key it is.
    if paid_by == "tenant" or "tenant" in target.quirks["context_headers"]:
        whose = credential if paid_by == "operator" else key if isinstance(key, str) else None
        credential = codec.digest(endpoint, tenant.id, whose)
        label = f"{label} for tenant {tenant.id}"
    line = scope.line
    if own_chain:
        endpoint = line = f"{endpoint}.{tenant.id}"
        meters = tuple(replace(meter, key=f"{meter.key}.{tenant.id}") for meter in meters)
    if tenant.limits is not None:
        meters = (*meters, Meter(f"tenant.{tenant.id}", tenant.limits, own=True))
    tenant_budget = TenantBudget.of(tenant.id, tenant.budget) if tenant.budget else None
    scope = AttemptScope(label, endpoint, credential, scope.breaker, meters, line, tenant.id, tenant_budget)
    return Access(key, scope, headers, paid_by)


def _tenant_key(tenant: Tenant, target: Target, own_chain: bool) -> Credential | None:
    provider = target.provider
    if provider.endpoint.query and _url_holds_operator_key(target, own_chain):
        message = f"passed over: its URL holds a key that is not tenant {tenant.id}'s"
        raise AuthenticationError(message, code="no_credentials")
    key = (tenant.credentials or {}).get(target.name)
    if key is None and own_chain:
        key = provider.api_key
    if callable(key):
        return key
    try:
        if key and (key := clean_key(key, f"the key of tenant {tenant.id}")):
            return key
    except ConfigurationError as error:
        raise AuthenticationError(str(error), code="key_lookup") from None
    if own_chain:
        needs_key = provider.vendor.hosted and provider.endpoint.at_home and not target.has_own_auth
    else:
        has_secret = target.has_own_auth or bool(target.secrets)
        needs_key = (provider.vendor.hosted and provider.is_vendors) or has_secret or bool(target.key())
    # A second endpoint of one vendor has a longer name. It gets no key that was not meant for it, and
    # sending it none would pass for the tenant's call while the operator paid.
    names = tenant.credentials or {}
    if needs_key or key is not None or provider.name in names:
        others = f", only for {', '.join(map(repr, names))}" if names and key is None else ""
        message = f"passed over: tenant {tenant.id} has no key for it{others}"
        raise AuthenticationError(message, code="no_credentials")
    return None


def _url_holds_operator_key(target: Target, own_chain: bool) -> bool:
    endpoint = target.provider.endpoint
    if own_chain:  # A vendor's name alone takes its URL from the operator's environment.
        return endpoint.trusted and not endpoint.at_home and bool(secrets_in({}, f"?{endpoint.query}"))
    return _KEY_IN_QUERY.search(endpoint.query) is not None
