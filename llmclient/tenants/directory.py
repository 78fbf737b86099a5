"""Tenants that are kept as folders."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import anyio.to_thread

from llmclient import codec
from llmclient.core.http import is_header_value
from llmclient.core.policies import Budget, Limits
from llmclient.core.secrets import Key
from llmclient.errors import AuthenticationError, ConfigurationError, UnknownTenantError
from llmclient.files import read_text, subfolder
from llmclient.tenants.ids import folder_name
from llmclient.tenants.tenant import Tenant

T = TypeVar("T")
_IDENTITY_FILES = ("identity.md", "identity_dynamic.md", "system_extras.md")
_CREDENTIALS = "credentials.json"


class TenantDirectory:
    """Reads each tenant from `<root>/<id>/`, off the event loop and with nothing cached.

    Args:
        root: The folder that holds the tenants' folders.
        credential_for: The name of the provider that `access_token` in `credentials.json` is for, or several.
        operator_keys: Let a tenant that has no `credentials.json` use the operator's keys.
        limits: Given to every tenant. Each one's use is counted apart.
        budget: Likewise.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        credential_for: str | Sequence[str] = "hermes",
        *,
        operator_keys: bool = False,
        limits: Limits | None = None,
        budget: Budget | None = None,
    ) -> None:
        self._root = Path(root).absolute()
        self._credential_for = [credential_for] if isinstance(credential_for, str) else list(credential_for)
        self._operator_keys = operator_keys
        self._limits = limits
        self._budget = budget

    def folder(self, id: str) -> Path:
        """Return where a tenant's folder belongs. Raises `UnknownTenantError` for a malformed id."""
        return self._root / folder_name(id)

    async def get(self, id: str) -> Tenant:
        """The tenant as its files stand now. Its token is read anew for each request."""
        return await anyio.to_thread.run_sync(self.read, id, abandon_on_cancel=True)

    def read(self, id: str) -> Tenant:
        """As `get`, blocking."""
        found = self._in_folder(id, lambda folder: (_read_identity(folder), _read_token(folder)))
        if found is None:
            if not self._root.is_dir():
                raise ConfigurationError(f"the tenant directory {self._root} does not exist")
            name = folder_name(id)
            hint = "" if name == id else f": its folder would be named {name}"
            raise UnknownTenantError(f"unknown tenant {id!r}{hint}")
        system, token = found
        credentials: dict[str, Key] | None = None if self._operator_keys else {}
        if token is not None:
            credentials = dict.fromkeys(self._credential_for, functools.partial(self._token, id))
        return Tenant(id, credentials, system or None, self._limits, self._budget)

    async def _token(self, id: str) -> str:
        token = await anyio.to_thread.run_sync(self._in_folder, id, _read_token, abandon_on_cancel=True)
        if token is None:
            raise AuthenticationError(f"the {_CREDENTIALS} of tenant {id} is gone", code="key_lookup")
        return token

    def _in_folder(self, id: str, read: Callable[[Path], T]) -> T | None:
        """Read again if the folder went meanwhile, as a mount's does: its files were not really missing."""
        name = folder_name(id)
        folder = subfolder(self._root, name)
        while folder is not None:
            found, was = read(folder), folder
            if (folder := subfolder(self._root, name)) == was:
                return found
        return None


def _read_identity(folder: Path) -> str:
    return "\n\n".join(filter(None, (read_text(folder, name) for name in _IDENTITY_FILES)))


def _read_token(folder: Path) -> str | None:
    text = read_text(folder, _CREDENTIALS)
    if text is None:
        return None
    try:
        token = codec.OBJECT.decode(text).get("access_token")
    except codec.MALFORMED:
        problem = "is damaged or half-written: it is not a JSON object"
    else:
        if isinstance(token, str) and token.strip() and is_header_value(token.strip()):
            return token.strip()
        problem = "has no usable access_token"
    # No ProviderError, which would send the call on to the next provider.
    raise ConfigurationError(f"{folder / _CREDENTIALS} {problem}")
