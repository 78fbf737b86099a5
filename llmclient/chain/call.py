"""What a client's calls share, and what the requests of one call share."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from llmclient.chain.gate import Gate
from llmclient.core.plain import EMPTY, FrozenDict
from llmclient.core.prices import PriceSource
from llmclient.core.response import Attempt, Usage
from llmclient.errors import AuthenticationError, ConfigurationError, ProviderError, ProviderTimeoutError
from llmclient.runtime import load_once
from llmclient.targets.chains import ProviderChain
from llmclient.targets.keys import Credential
from llmclient.targets.target import Target
from llmclient.tenants.access import Access, operator_keys, resolve_access
from llmclient.tenants.tenant import Tenant, check_session
from llmclient.transport.engines import Engines

if TYPE_CHECKING:
    from llmclient.chain.operation import Operation


class Watch(Protocol):
    """Follows one run, for telemetry. No method may raise."""

    def sending(self, access: Access, headers: dict[str, str]) -> AbstractContextManager[object]:
        """An attempt's request is sent inside this block. Trace headers may be added to `headers`."""

    def attempt(self, target: Target, attempt: Attempt) -> None:
        """An attempt has ended, or a target was skipped."""

    def content(self) -> None:
        """The caller of a stream is being given content."""

    def end(self, result: object, error: BaseException | None) -> None:
        """The run has ended. With neither a result nor an error, the caller left a stream."""


Observer = Callable[["Operation[Any]"], Watch | None]


class Services(msgspec.Struct, frozen=True):
    """What a client's calls share."""

    gate: Gate
    engines: Engines
    guarded_engines: Engines  # For the URLs of a tenant's own chain.
    retries: int
    on_attempt: Callable[[Attempt], object] | None
    observer: Observer | None


class CallContext:
    """One call of the user's. It may take several runs, as for the batches of `embed`.

    They share its options, its `total_timeout` and its record of attempts.
    """

    given: Mapping[str, Any] = EMPTY  # The keywords as the caller wrote them, for hooks.
    output_is_wrapped = False  # The answer holds the typed output under a key.
    is_paid_for = False  # A batch has brought its reply, so a stored answer must not take the place of that.

    def __init__(
        self,
        services: Services,
        chain: ProviderChain,
        options: dict[str, Any],
        defaults: Mapping[str, Any],
        id: str = "",
    ) -> None:
        self.id = id or os.urandom(16).hex()
        self.services = services
        self.chain = chain
        self.options = options  # Only those that the call itself gave.
        self.policy = {**defaults, **options}  # For the options that no adapter overrides.
        self.tenant: Tenant | None = self.policy.get("tenant")
        self.metadata: FrozenDict = self.policy.get("metadata", EMPTY)
        if "metadata" in options and "metadata" in defaults:
            self.metadata = FrozenDict(defaults["metadata"] | options["metadata"])
        self.attempts: list[Attempt] = []
        self.began = self.deadline = math.inf  # Until its first run starts, on the event loop's clock.
        self.waits_for_room = False  # It stays in a provider's queue for as long as it takes.
        self._keys: dict[Target, Credential | None] = {}
        self._access: dict[Target, Access] = {}
        if "session" in options:
            check_session(options["session"], self.tenant)

    def another(self, id: str = "") -> "CallContext":
        """A new call with the same chain and options."""
        call = CallContext(self.services, self.chain, self.options, self.policy, id)
        call.given, call.metadata = self.given, self.metadata
        return call

    def side_call(self, access: Access) -> "CallContext":
        """For a request that prepares this call's own. It has no retries, since this call has them."""
        services = msgspec.structs.replace(self.services, retries=0)
        call = CallContext(services, self.chain, self.options, self.policy, self.id)
        call.metadata, call.began, call.deadline = self.metadata, self.began, self.deadline
        call.waits_for_room, call._access[access.target] = self.waits_for_room, access
        return call

    def start_clock(self, now: float) -> None:
        if self.began == math.inf:
            self.began, self.deadline = now, now + self.policy.get("total_timeout", math.inf)

    async def check_setup(self, targets: list[Target], billed: bool) -> None:
        """Find every key and price first, so that a typo cannot move traffic to the backup unnoticed."""
        tenant = self.tenant
        self._keys.update(operator_keys(self.chain, tenant, targets))
        if billed and tenant is not None and tenant.budget is not None and tenant.budget.usd is not None:
            for target in targets:
                await self._check_price(target)

    def access(self, target: Target) -> Access:
        """Raises `AuthenticationError` if the call has no key for this provider."""
        if target not in self._access:
            key = self._keys.get(target)
            self._access[target] = resolve_access(self.chain, target, self.tenant, self.options, key)
        return self._access[target]

    def use(self, access: Access) -> None:
        """Reach a provider in this way, in place of the one that `access` would work out."""
        self._access[access.target] = access

    def out_of_time(self) -> ProviderError:
        seconds = self.policy["total_timeout"]
        return ProviderTimeoutError(
            f"the call's total_timeout of {seconds:g} s ran out", code="total_timeout"
        )

    async def _check_price(self, target: Target) -> None:
        if target.price_source.own is None and target.price_source.vendor is not None:
            await load_once(_load_prices, target.price_source.vendor)
        if not target.has_price:
            with contextlib.suppress(AuthenticationError):  # It would be skipped, and so needs no price.
                self.access(target)
                raise ConfigurationError(
                    f"a dollar budget needs a price for {target.scope.label}: "
                    f"pass prices={{{target.provider.model!r}: Price(input, output)}} to the client, "
                    "or add it under [prices] in the configuration file"
                )


def _load_prices(vendor: str) -> None:
    """The first lookup in the price table imports it, which would stall the loop."""
    PriceSource(vendor, "any").cost(Usage(1, 1), None, time.time())
