"""What the clouds' adapters have in common."""

import copy
import os
import re
from typing import Any, Self, Unpack
from urllib.parse import quote

from msgspec.structs import replace

from llmclient.clouds.credentials import CloudAuthorizer
from llmclient.core.http import Authorizer
from llmclient.core.secrets import MASK
from llmclient.errors import ConfigurationError
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.vendors import Endpoint, Vendor, locate

UNSET_URL = "https://unset.invalid"  # A placeholder for the URL while a setting that it needs is missing.
_TOKEN_STARTS = ("eyJ", "ya29.")  # A JWT, and Google's OAuth token.


class Cloud(Provider):
    """The base of the clouds' adapters. List it before the format's adapter in a class's bases.

    A cloud's URL is built from settings such as the region, which are read from the environment at the same
    time as keys.
    """

    def __init__(self, model: str, credentials: Any, **options: Unpack[ProviderOptions]) -> None:
        if credentials is not None and options.get("api_key") is not None:
            raise ConfigurationError("give api_key or the cloud's credentials, not both")
        self._credentials = credentials
        self._base_vendor = options.get("vendor") or self.vendor
        super().__init__(model, **options)

    def build_endpoint(self) -> Endpoint:
        """Read the settings, and return the endpoint. Set `self.missing` if a setting is lacking."""
        raise NotImplementedError

    def new_authorizer(self) -> CloudAuthorizer:
        raise NotImplementedError

    def endpoint_at(self, home: str, **changes: Any) -> Endpoint:
        """The endpoint to use, given that `home` is the cloud's own URL. `changes` are `Vendor` fields."""
        if self._credentials is not None:
            changes["key_variables"] = ()
        self.vendor: Vendor = replace(self._base_vendor, base_url=home, **changes)
        return locate(self.vendor, self._given_url, self.own_suffix)

    def find_endpoint(self) -> Endpoint:
        self.missing = None
        endpoint = self.build_endpoint()
        if isinstance(self.authorizer, CloudAuthorizer | None):
            # The machine's own credentials go only to hosts that are trusted with the environment's key.
            allowed = endpoint.trusted or self._credentials is not None
            self.authorizer = self.new_authorizer() if allowed else None
        return endpoint

    def located(self) -> Self:
        moved = copy.copy(self)
        moved._locate()
        return moved

    def __getstate__(self) -> Any:
        if not isinstance(self._credentials, str | None):  # A profile's name is no secret.
            raise TypeError(
                f"{self.name} cannot be pickled with a credentials object, which may hold the environment's "
                "keys: leave credentials= out, so that each process finds its own"
            )
        return super().__getstate__()

    def keywords(self) -> dict[str, Any]:
        return {**super().keywords(), "credentials": self._credentials}

    def checked_authorizer(self) -> Authorizer | None:
        if isinstance(self.authorizer, CloudAuthorizer):
            self.authorizer.check(f"{self.name} without {' or '.join(self.vendor.key_variables) or 'a key'}")
        return self.authorizer

    def address(self, path: str) -> str:
        if path and self.missing:
            raise ConfigurationError(f"{self.name} {self.missing}")
        return super().address(path)

    def is_token(self, key: str) -> bool:
        """Whether this is an OAuth token, which goes in another header than an API key."""
        if key == MASK:  # A preview masks the key, so its kind is told from where it came.
            return self.api_key is None and not setting(None, *self.vendor.key_variables)
        return key.startswith(_TOKEN_STARTS)


def setting(given: str | None, *variables: str) -> str | None:
    """What was given, or else the first of these variables that is set."""
    if not isinstance(given, str | None):
        raise ConfigurationError(f"a region, project or version must be a string, not {type(given).__name__}")
    values = [given or "", *(os.environ.get(name, "") for name in variables)]
    return next(filter(None, [value.strip().lstrip("\ufeff") for value in values]), None)


def is_on(variable: str) -> bool:
    return (setting(None, variable) or "").lower() in ("true", "1")


def host_label(text: str, what: str) -> str:
    """Check text that goes into a host name, where nothing can be escaped."""
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", text):
        raise ConfigurationError(f"the {what} must be only letters, digits and hyphens")
    return text.lower()


def path_segment(text: str, what: str, safe: str = "") -> str:
    """Escape text as one segment of a URL's path."""
    if text in (".", "..") or not text.isprintable():
        raise ConfigurationError(f"{text!r} is not a {what}")
    return quote(text, safe)
