"""A tenant: whose call it is, whose key it uses, how much it may use, and the ids that a gateway is told."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from llmclient.core.pickling import by_variable
from llmclient.core.policies import Budget, Limits
from llmclient.core.secrets import Key
from llmclient.errors import ConfigurationError, InvalidRequestError
from llmclient.targets.pool import Providers
from llmclient.tenants.ids import check_id, header_value


class Tenant(msgspec.Struct, frozen=True):
    """One customer of a service. It is a cheap value: make one for each request if you like.

    Args:
        id: Any text of 1 to 256 characters with no control character, such as `auth0|123`.
        credentials: Keys or key functions, by provider name. With None the operator's keys are used.
            With a mapping, even an empty one, they never are.
        system: Goes before the preamble of every call.
        limits: Caps on the tenant's requests, over all providers.
        budget: A cap on its spending.
        providers: A chain of its own. Its URLs are untrusted, and it gets no key of the operator's.
    """

    id: str
    credentials: Mapping[str, Key] | None = None
    system: str | None = None
    limits: Limits | None = None
    budget: Budget | None = None
    providers: Providers | None = None

    def __post_init__(self) -> None:
        check_id(self.id)
        for name, kind in (("system", str), ("limits", Limits), ("budget", Budget), ("credentials", Mapping)):
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise ConfigurationError(
                    f"Tenant.{name} must be a {kind.__name__}, not {type(value).__name__}"
                )
        if self.credentials is not None:
            for name, key in self.credentials.items():
                if not (isinstance(key, str) or callable(key)):
                    raise ConfigurationError(f"the credential for {name!r} must be a string or a function")
            msgspec.structs.force_setattr(self, "credentials", dict(self.credentials))
        if isinstance(self.providers, list):
            msgspec.structs.force_setattr(self, "providers", tuple(self.providers))

    def __repr__(self) -> str:
        return f"Tenant({self.id!r})"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return [("id", self.id)]  # The inherited one would put the keys in a rich traceback.

    def __reduce__(self) -> tuple[Any, ...]:
        credentials = by_variable(self.credentials, (self.credentials or {}).values())
        return Tenant, (self.id, credentials, self.system, self.limits, self.budget, self.providers)

    def __copy__(self) -> "Tenant":
        return self  # It is frozen, and a copy made through `__reduce__` would hold references for its keys.

    def __hash__(self) -> int:
        return hash(self.id)


_SESSION = re.compile(r"[A-Za-z0-9_.:=+@-]{1,256}")
SESSION_RULE = "1 to 256 letters, digits or _.:=+@-"


class Session(str):
    """A session id that remembers whose it is, for as long as it stays in memory."""

    tenant: str | None = None


def is_session(value: object) -> bool:
    return isinstance(value, str) and _SESSION.fullmatch(value) is not None


def check_session(session: object, tenant: Tenant | None) -> None:
    if isinstance(session, Session) and session.tenant != (tenant and tenant.id):
        raise InvalidRequestError("session belongs to another tenant")


def set_context_headers(
    headers: dict[str, str], names: Mapping[str, str], tenant: Tenant | None, options: Mapping[str, Any]
) -> None:
    for what, name in names.items():
        value = (tenant and header_value(tenant.id)) if what == "tenant" else options.get(what)
        if value:
            headers[name] = str(value)
        elif tenant is not None and what == "session":
            headers.pop(name, None)  # One fixed in the adapter's headers would be shared by all tenants.


def read_session(
    headers: Mapping[str, str], names: Mapping[str, str], tenant: Tenant | None
) -> Session | None:
    value = headers.get(names["session"], "").strip() if "session" in names else ""
    if not is_session(value):
        return None
    session = Session(value)
    session.tenant = tenant.id if tenant else None
    return session
