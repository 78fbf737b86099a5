"""One call's prompt and options, and what they become for each target."""

import contextlib
import math
import time
from collections.abc import Collection, Mapping
from typing import Any

from llmclient.chain import estimates
from llmclient.core.messages import ChatMessage
from llmclient.core.output import Output
from llmclient.core.prices import PriceSource
from llmclient.core.response import Usage
from llmclient.core.secrets import without_secrets
from llmclient.core.settings import merge
from llmclient.errors import AuthenticationError
from llmclient.providers.base import Translation, translate
from llmclient.providers.decoder import Decoder
from llmclient.runtime import load_once
from llmclient.targets.chains import ProviderChain
from llmclient.targets.keys import Credential, account_headers
from llmclient.targets.target import Deadlines, Target
from llmclient.tenants import tenant as gateway
from llmclient.tenants.access import Access, for_own_chain, tenant_access, uses_operator_keys
from llmclient.tenants.tenant import Tenant
from llmclient.translate.quirks import Quirks


def _load_prices(vendor: str) -> None:
    """The first lookup in the price table imports it, which takes about 0.3 s."""
    PriceSource(vendor, "any").cost(Usage(1, 1), None, time.time())


class Call:
    """A chat call. Other kinds of call override `translate` and `decoder`."""

    operation = "chat"  # As telemetry names it.
    spent = 0.0  # Seconds of `total_timeout` that earlier runs for the same caller have used.
    billed = True  # It is paid for, and so counts against a budget.
    _withheld: Collection[str] = ()  # The providers that do not get the call's headers and extra body.

    def __init__(
        self,
        roster: ProviderChain,
        messages: list[ChatMessage],
        options: dict[str, Any],
        defaults: Mapping[str, Any],
        live: bool,
    ) -> None:
        if roster.untrusted:
            options, self._withheld = for_own_chain(options, roster.targets)
        self.roster = roster
        self.messages = messages
        self.options = options  # Only those that the call itself gave.
        self.policy = policy = {**defaults, **options}  # For the options that no adapter overrides.
        self.live = live  # The caller is given events as they come.
        self.wire_stream = live or "hedge_after" in policy
        self.output: Output | None = policy.get("output")
        self.tenant: Tenant | None = policy.get("tenant")
        self.corrections: dict[Target, list[ChatMessage]] = {}  # Turns that ask for valid output again.
        self.amended: dict[Target, Quirks] = {}
        self._keys: dict[Target, Credential | None] = {}
        if "session" in options:
            gateway.check_session(options["session"], self.tenant)

    async def check_setup(self, targets: list[Target]) -> None:
        """Find every key and price first: a typo must not move traffic to the backup, or lie in wait."""
        tenant = self.tenant
        if tenant is None or uses_operator_keys(tenant, self.roster.untrusted):
            for target in targets:
                self._keys[target] = target.fixed_key or target.key()
        if tenant is not None and tenant.budget is not None and tenant.budget.usd is not None and self.billed:
            for target in targets:
                if target.price_source.own is None and target.price_source.vendor is not None:
                    await load_once(_load_prices, target.price_source.vendor)
                if not target.has_price:
                    with contextlib.suppress(AuthenticationError):  # It would be passed over.
                        self.access(target)
                        raise estimates.no_price(target)

    def access(self, target: Target) -> Access:
        if self.tenant is None:
            return Access(self._keys.get(target), target.scope, target.headers)
        return tenant_access(self.tenant, target, self.roster.untrusted, self._keys.get(target))

    def settings(self, target: Target) -> dict[str, Any]:
        return {**target.defaults, **self.options}

    def is_open_ended(self, target: Target) -> bool:
        """A budget decides how long the answer may be."""
        budgeted = self.tenant is not None and self.tenant.budget is not None
        return budgeted and "max_tokens" not in self.settings(target)

    def translate(self, target: Target, allowance: float = math.inf) -> Translation:
        messages, settings, options = self.messages, self.settings(target), self.options
        if target in self.corrections:
            messages = [*messages, *self.corrections[target]]
        if self.tenant is not None:
            settings["identity"] = self.tenant.system
            if self.is_open_ended(target):
                settings["allowance"] = allowance
        quirks = self.amended.get(target, target.quirks)
        translation = translate(
            target.provider,
            quirks,
            messages,
            settings,
            self.output,
            self.wire_stream,
            self.extra_body(target),
            self.live,
        )
        if self.tenant is not None and self.tenant.credentials and target.name not in self.tenant.credentials:
            for name in self.tenant.credentials.keys() - {other.name for other in self.roster.targets}:
                translation.request.note(
                    "unknown_provider", f"the tenant's key for {name!r} matches no provider"
                )
        for name in ("session", "gateway_skill"):
            if name in options and name not in quirks["context_headers"]:
                translation.request.note("setting_dropped", f"{name} was left out: this is no agent gateway")
        if "extra_body" in options or "headers" in options or self.roster.keyed:
            if target.name in self._withheld:
                translation.request.note(
                    "setting_dropped",
                    "the call's headers and extra_body were left out: a tenant chose this URL",
                )
            for name in {*self.roster.keyed, *options.get("extra_body", ()), *options.get("headers", ())}:
                if all(name != other.name for other in self.roster.targets):
                    translation.request.note("unknown_provider", f"settings for {name!r} match no provider")
        return translation

    def decoder(self, target: Target, translation: Translation) -> Decoder:
        return target.provider.decoder(translation.request)

    def extra_body(self, target: Target) -> dict[str, Any]:
        if "extra_body" not in self.options:
            return target.extra_body
        return merge(target.extra_body, self.options["extra_body"].get(target.name, {}))

    def headers(self, target: Target, access: Access, key: str | None) -> dict[str, str]:
        headers = {**access.headers, **target.provider.auth_headers(key)} if key else dict(access.headers)
        if key and target.provider.vendor.account_variables and access.paid_by == "operator":
            headers = {**account_headers(target.provider), **headers}
        if "headers" in self.options:
            given = self.options["headers"].get(target.name, {})
            if not uses_operator_keys(self.tenant, self.roster.untrusted):
                given = target.keyless(without_secrets(given) if self.roster.untrusted else given)
            headers.update(given)
        if names := target.quirks["context_headers"]:
            gateway.set_context_headers(headers, names, self.tenant, self.settings(target))
        return headers

    def deadlines(self, target: Target) -> Deadlines:
        timeout = self.options.get("timeout")
        return target.deadlines if timeout is None else target.deadlines.under(timeout)
