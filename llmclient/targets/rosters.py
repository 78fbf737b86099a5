"""Choosing the chain of a call: the client's, the call's own or its tenant's."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from llmclient.providers.base import Provider
from llmclient.targets.inherit import inherit, replace_strings
from llmclient.targets.pool import Providers
from llmclient.targets.roster import Roster
from llmclient.targets.target import Setup


class Rosters:
    def __init__(self, providers: Providers, setup: Setup) -> None:
        self._providers = tuple(providers) if isinstance(providers, list) else providers
        self._setup = setup
        # Settings are keyed by provider name, and a tenant chooses its providers' names.
        shareable = {k: v for k, v in setup.defaults.items() if k not in ("headers", "extra_body")}
        self._for_tenant = functools.lru_cache(maxsize=1024)(
            lambda owner, chain: Roster(chain, replace(setup, defaults=shareable, owner=owner))
        )
        # Checked now but kept only from the first call, so that URL variables are read when keys are.
        Roster(self._providers, setup)
        self._own: Roster | None = None
        self._overrides: list[Roster] = []  # Blocks in two threads need not end in order.

    def own(self) -> Roster:
        if self._own is None:
            own, defaults = Roster(self._providers, self._setup), self._setup.defaults
            own.keyed = {*defaults.get("extra_body", ()), *defaults.get("headers", ())}
            self._own = own
        return self._own

    @contextlib.contextmanager
    def override(self, providers: Providers) -> Iterator[None]:
        self._overrides.append(roster := self._in_place_of_own(providers))
        try:
            yield
        finally:
            self._overrides.remove(roster)

    def choose(self, options: Mapping[str, Any]) -> Roster:
        if self._overrides and (latest := self._overrides[-1:]):
            return latest[0]
        if "providers" in options:
            return self._in_place_of_own(options["providers"])
        tenant = options.get("tenant") or self._setup.defaults.get("tenant")
        if tenant is None or tenant.providers is None:
            return self._own or self.own()
        try:
            return self._for_tenant(tenant.id, tenant.providers)
        except TypeError:  # Something in it cannot be hashed, and so is no provider.
            return self._for_tenant.__wrapped__(tenant.id, tenant.providers)

    def _in_place_of_own(self, providers: Providers) -> Roster:
        """Only for chains that the operator gives. A tenant's must get none of the operator's setup."""

        def make(spec: str) -> str | Provider:
            chain = [(target.name, target.provider) for target in self.own().targets]
            return inherit(spec, chain, self._setup.defaults.get("headers", {})) or spec

        return Roster(replace_strings(providers, make), self._setup)
