"""What the clouds' credentials have in common."""

import functools
import importlib.util
import os
import re
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from llmclient import codec
from llmclient.clouds.renewal import Renewed
from llmclient.core.http import Authorizer, HttpRequest, is_header_value
from llmclient.errors import AuthenticationError, LlmError, UnavailableError
from llmclient.extras import needs_extra

_REASON = re.compile(r"AADSTS\d+|\b(invalid_(grant|client|scope)|AccessDenied|ExpiredToken)\b")


class Identity:
    """Fetches one cloud's credentials with that cloud's library. Its methods run in a thread."""

    extra: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    variables: ClassVar[tuple[str, ...]]  # How the names of those that its library reads begin.

    def __init__(self, given: Any, *details: str | None) -> None:
        """`given` is the user's own credentials object, or None for the library's default chain."""
        self.given = given
        self.details = details

    def fetch(self) -> tuple[Any, float]:
        """What authorises a request, and for how many seconds."""
        raise NotImplementedError

    def explain(self, error: Exception) -> LlmError:
        """The error for an exception from `fetch`."""
        raise NotImplementedError

    def fetch_or_explain(self) -> tuple[Any, float]:
        try:
            with needs_extra(self.extra, "Signing in"):
                return self.fetch()
        except LlmError:
            raise
        except Exception as error:
            failure = self.explain(error)
        raise failure  # Out here, so that no exception that holds a secret is attached.


def not_renewed(error: Exception, passing: bool) -> LlmError:
    """`passing`: the token service is away, and did not refuse."""
    kind = UnavailableError if passing else AuthenticationError
    return kind(f"the cloud's credentials gave no token: {summary(error)}", code="key_lookup")


def summary(error: Exception) -> str:
    """An exception's type and well-known code. The rest of its text could hold a secret."""
    reason = _REASON.search(str(error))
    return type(error).__name__ + (f" ({reason[0]})" if reason else "")


def bearer(token: object) -> dict[str, str]:
    if not (isinstance(token, str) and token and is_header_value(token)):
        raise AuthenticationError("the cloud's credentials gave no usable token", code="key_lookup")
    return {"authorization": f"Bearer {token}"}


class CloudAuthorizer(Authorizer):
    """Adds the headers that an identity gives. Making one does no I/O."""

    _renewed: Renewed[Any] | None = None
    _installed = False

    def __init__(self, identity: Identity) -> None:
        self._identity = identity

    def check(self, feature: str) -> None:
        """Raise if the cloud's library is not installed."""
        if not self._installed:
            identity = self._identity
            with needs_extra(identity.extra, feature):
                if not all(map(importlib.util.find_spec, identity.modules)):
                    raise ImportError
            self._installed = True

    async def credential(self) -> Any:
        if self._renewed is None:
            self._renewed = _shared(self._identity)
        return await self._renewed.get()

    async def authorize(self, request: HttpRequest) -> None:
        request.headers.update(await self.credential())


# An identity belongs to the process, not to an adapter: a chain that is given for one call makes new
# adapters, and must not sign in again.
_in_use: WeakValueDictionary[object, Renewed[Any]] = WeakValueDictionary()


def _shared(identity: Identity) -> Renewed[Any]:
    prefixes = (*identity.variables, "HOME")
    settings = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    key = type(identity), id(identity.given), identity.details, codec.digest(settings)
    return _keep(_in_use.setdefault(key, Renewed(identity.fetch_or_explain)))


@functools.lru_cache(maxsize=16)
def _keep(renewed: Renewed[Any]) -> Renewed[Any]:
    """Holds the latest few, so that they outlive their adapters."""
    return renewed
