"""The seam between adapters and engines: send bytes, get a status, headers and byte chunks."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import msgspec

from llmclient import codec
from llmclient.core.secrets import mask_url, scrub
from llmclient.runtime import Runtime

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_FRAMING_HEADERS = ("content-length", "transfer-encoding")


class HttpRequest(msgspec.Struct):
    """One request. An engine sets `connected` once it has a connection to send it on."""

    method: str
    url: str
    headers: dict[str, str]
    body: bytes
    connect_timeout: float
    runtime: Runtime  # The event loop that the call runs on.
    deadline: float  # When the chain will cancel `send`, by `runtime.now()`.
    connected: bool = False
    queued: bool = False  # It had to wait for the engine's other requests.

    def __repr__(self) -> str:
        return f"HttpRequest({self.method} {mask_url(self.url)})"


class HttpReply(Protocol):
    """A reply whose body is still to be read. Lower-case names must work as keys of `headers`."""

    status: int
    headers: Mapping[str, str]

    async def read(self) -> bytes:
        """The next bytes of the decompressed body, or none at its end."""

    def close(self) -> None:
        """Let go of the connection. This never waits, so that cancellation cannot interrupt it."""


class Engine(Protocol):
    """Carries requests. It and its replies raise only `LlmError`, with no library exception attached.

    It never sends a request twice, and keeps only `connect_timeout`: the chain cancels any longer wait.
    """

    async def send(self, request: HttpRequest) -> HttpReply:
        """Send a request, and give its reply once the headers have come."""

    async def aclose(self) -> None:
        """Close the connections."""


class Authorizer:
    """A cloud's own credentials, such as a signing identity or a token that expires."""

    async def authorize(self, request: HttpRequest) -> None:
        """Add the headers that authorise a finished request. Raises only `LlmError`."""
        raise NotImplementedError


class Headers(Mapping[str, str]):
    """A reply's headers: any case works as a key, and an echoed secret is masked."""

    __slots__ = ("_raw", "_secrets")

    def __init__(self, raw: Mapping[str, str], secrets: tuple[str, ...] = ()) -> None:
        self._raw = raw
        self._secrets = secrets

    def __getitem__(self, name: str) -> str:
        return header_text(self._raw[name.lower()], self._secrets)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name.lower() for name in self._raw))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Headers({list(self)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Headers, (dict(self),)


def header_text(value: str, secrets: tuple[str, ...]) -> str:
    """A reply's header, fit to show. aiohttp gives a byte that is not UTF-8 as a lone surrogate."""
    return scrub(value if value.isascii() else codec.fix_surrogates(value), secrets)


def clean_headers(headers: object) -> dict[str, str]:
    """Lower-case the names and trim the values. Raises ValueError, without showing any value."""
    if not isinstance(headers, Mapping):
        raise ValueError("must map header names to strings")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name) or name.lower() in _FRAMING_HEADERS:
            raise ValueError("has a header name that cannot be sent")
        if not isinstance(value, str) or not is_header_value(value.strip()):
            raise ValueError(f"needs one line of printable ASCII as the value of {name}")
    return {name.lower(): value.strip() for name, value in headers.items()}


def is_header_value(text: str) -> bool:
    return _HEADER_VALUE.fullmatch(text) is not None
