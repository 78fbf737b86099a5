"""What each provider may be sent for one call, and as whom.

This is the one home of the rule that guards the operator's secrets. The chain only uses the `Access` that it
is given, and never asks whose call it is.

| Whose call | Key | The operator's headers and `extra_body` |
|---|---|---|
| The operator's, or a tenant's with no `credentials` | The operator's | All |
| A tenant's with `credentials` | The tenant's | All but keys and account headers |
| A tenant's with its own chain | The tenant's | The call's, with no secret header, to a vendor's own host |

Headers and `extra_body` are keyed by provider name, and a tenant can give any name to any URL. That is why
its own chain gets so little, and reaches only public addresses.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.core.response import Note
from llmclient.core.secrets import body_secrets, header_secrets, secrets_in, without_secrets
from llmclient.core.settings import merge
from llmclient.errors import AuthenticationError, ConfigurationError
from llmclient.files import percent_encode
from llmclient.state.interface import AttemptScope, Meter, TenantBudget
from llmclient.targets.chains import ProviderChain
from llmclient.targets.keys import Credential, account_headers, clean_key
from llmclient.targets.target import Target
from llmclient.tenants.tenant import Tenant, set_context_headers

_KEY_IN_QUERY = re.compile(r"(^|&)((api[-_]?)?key|access_token)=", re.IGNORECASE)
_KEYED_OPTIONS = ("headers", "extra_body")
_WITHHELD = Note(
    "setting_dropped", "the call's headers and extra_body were left out: a tenant chose this URL"
)


class Access(msgspec.Struct, frozen=True):
    """One call's way to one provider."""

    target: Target
    key: Credential | None
    scope: AttemptScope  # The health, limits and budget that its attempts count against.
    fixed_headers: Mapping[str, str]  # The adapter's and the client's.
    extra_body: Mapping[str, Any]  # The adapter's, the client's and the call's.
    tenant: Tenant | None = None
    paid_by: Literal["operator", "tenant"] = "operator"
    is_trusted: bool = True  # The operator chose the URL. Any other gets the address guard, and no trace id.
    call_headers: Mapping[str, str] | None = None
    call_body: Mapping[str, Any] | None = None
    notes: tuple[Note, ...] = ()

    @property
    def may_teach(self) -> bool:
        """Whether a refusal may change later calls. One tenant's account must not change the others'."""
        return self.paid_by == "operator" or not self.is_trusted

    def headers(self, key: str | None, settings: Mapping[str, Any]) -> dict[str, str]:
        """All the headers of a request with this key."""
        provider = self.target.provider
        headers = {**self.fixed_headers, **provider.auth_headers(key)} if key else dict(self.fixed_headers)
        if key and provider.vendor.account_variables and self.paid_by == "operator":
            headers = {**account_headers(provider), **headers}
        if self.call_headers:
            headers.update(self.call_headers)
        if names := self.target.quirks["context_headers"]:
            set_context_headers(headers, names, self.tenant, settings)
        return headers

    def secrets(self) -> tuple[str, ...]:
        """What must be masked if the provider repeats it, besides the key."""
        if not (self.call_headers or self.call_body):
            return self.target.masked
        return (
            *self.target.masked,
            *header_secrets(self.call_headers or {}),
            *body_secrets(self.call_body or {}),
        )


def defaults_for_own_chains(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the client's defaults that a tenant's own chain gets."""
    return {name: value for name, value in defaults.items() if name not in _KEYED_OPTIONS}


def operator_keys(
    chain: ProviderChain, tenant: Tenant | None, targets: list[Target]
) -> dict[Target, Credential | None]:
    """The operator's keys, if this call may use them. Raises `ConfigurationError` if one is missing."""
    if not _uses_operator_keys(chain, tenant):
        return {}
    return {target: target.fixed_key or target.key() for target in targets}


def resolve_access(
    chain: ProviderChain,
    target: Target,
    tenant: Tenant | None,
    options: Mapping[str, Any],
    operator_key: Credential | None,
) -> Access:
    """Raises `AuthenticationError` if the tenant has no key for a provider that needs one."""
    access = Access(target, operator_key, target.scope, target.headers, target.extra_body)
    if tenant is not None:
        access = _for_tenant(access, chain, tenant)
    if "headers" in options or "extra_body" in options or chain.keyed:
        access = _with_keyed_options(access, chain, options)
    return access


def _uses_operator_keys(chain: ProviderChain, tenant: Tenant | None) -> bool:
    return tenant is None or (tenant.credentials is None and not chain.untrusted)


def _for_tenant(access: Access, chain: ProviderChain, tenant: Tenant) -> Access:
    target, own_chain = access.target, chain.untrusted
    access = replace(access, tenant=tenant, is_trusted=not own_chain)
    if not _uses_operator_keys(chain, tenant):
        key = _tenant_key(tenant, target, own_chain)
        access = replace(
            access,
            key=key,
            fixed_headers=target.headers if own_chain else target.keyless_headers,
            paid_by="operator" if key is None and not own_chain else "tenant",
        )
    notes: tuple[Note, ...] = ()
    if tenant.credentials and target.name not in tenant.credentials:
        unknown = tenant.credentials.keys() - {other.name for other in chain.targets}
        notes = tuple(
            Note("unknown_provider", f"the tenant's key for {name!r} matches no provider") for name in unknown
        )
    return replace(access, scope=_tenant_scope(access, tenant), notes=notes)


def _tenant_scope(access: Access, tenant: Tenant) -> AttemptScope:
    scope = access.scope
    endpoint, credential, label, meters, line = (
        scope.endpoint,
        scope.credential,
        scope.label,
        scope.meters,
        scope.line,
    )
    # A gateway that is told the tenant refuses and limits each one apart, whoever's key it is.
    if access.paid_by == "tenant" or "tenant" in access.target.quirks["context_headers"]:
        key = access.key if isinstance(access.key, str) else None
        credential = codec.digest(endpoint, tenant.id, credential if access.paid_by == "operator" else key)
        label = f"{label} for tenant {tenant.id}"
    name = percent_encode(tenant.id)  # Dots and colons part the pieces of a key.
    if not access.is_trusted:
        endpoint = line = f"{endpoint}.{name}"
        meters = tuple(replace(meter, key=f"{meter.key}.{name}") for meter in meters)
    if tenant.limits is not None:
        meters = (*meters, Meter(f"tenant.{name}", tenant.limits, own=True))
    budget = TenantBudget.of(tenant.id, tenant.budget) if tenant.budget else None
    return AttemptScope(label, endpoint, credential, scope.breaker, meters, line, tenant.id, budget)


def _with_keyed_options(access: Access, chain: ProviderChain, options: Mapping[str, Any]) -> Access:
    target, notes = access.target, list(access.notes)
    headers, body = (options.get(option, {}).get(target.name) for option in _KEYED_OPTIONS)
    if not access.is_trusted and not target.provider.endpoint.at_home:
        if headers is not None or body is not None:
            notes.append(_WITHHELD)
        headers = body = None
    if headers and not _uses_operator_keys(chain, access.tenant):
        headers = target.keyless(headers if access.is_trusted else without_secrets(headers))
    named = {*chain.keyed, *options.get("extra_body", ()), *options.get("headers", ())}
    for name in named - {other.name for other in chain.targets}:
        notes.append(Note("unknown_provider", f"settings for {name!r} match no provider"))
    extra_body = merge(access.extra_body, body) if body else access.extra_body
    return replace(access, extra_body=extra_body, call_headers=headers, call_body=body, notes=tuple(notes))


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
