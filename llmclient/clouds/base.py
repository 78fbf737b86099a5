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

NOWHERE = "https://unset.invalid"  # Stands for a host that a missing setting would have named.
_TOKEN_STARTS = ("eyJ", "ya29.")  # A JWT, and Google's OAuth token.


class Cloud(Provider):
    """Goes before a format's adapter in a class's bases.

    A cloud's URL is made of settings, which are read from the environment when keys are.
    """

    def __init__(self, model: str, credentials: Any, **options: Unpack[ProviderOptions]) -> None:
        if credentials is not None and options.get("api_key") is not None:
            raise ConfigurationError("give api_key or the cloud's credentials, not both")
        self._credentials = credentials
        self._row = options.get("vendor") or self.vendor
        super().__init__(model, **options)

    def place(self) -> Endpoint:
        """Read the settings, and find the endpoint with `self.at`. Set `self.missing` if one is lacking."""
        raise NotImplementedError

    def new_authorizer(self) -> CloudAuthorizer:
        raise NotImplementedError

    def at(self, home: str, **changes: Any) -> Endpoint:
        """The endpoint, if this is the cloud's own URL for the settings."""
        if self._credentials is not None:
            changes["key_variables"] = ()
        self.vendor: Vendor = replace(self._row, base_url=home, **changes)
        return locate(self.vendor, self._given_url, self.own_suffix)

    def find_endpoint(self) -> Endpoint:
        self.missing = None
        endpoint = self.place()
        if isinstance(self.authorizer, CloudAuthorizer | None):
            # The machine's own identity goes only where the environment's key may.
            allowed = endpoint.trusted or self._credentials is not None
            self.authorizer = self.new_authorizer() if allowed else None
        return endpoint

    def located(self) -> Self:
        moved = copy.copy(self)
        moved._locate()
        return moved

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
        if key == MASK:  # In a preview.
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


def label(text: str, what: str) -> str:
    """Text that goes into a host name, where nothing can be escaped."""
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", text):
        raise ConfigurationError(f"the {what} must be only letters, digits and hyphens")
    return text.lower()


def segment(text: str, what: str, safe: str = "") -> str:
    """Text as one segment of a path."""
    if text in (".", "..") or not text.isprintable():
        raise ConfigurationError(f"{text!r} is not a {what}")
    return quote(text, safe)
