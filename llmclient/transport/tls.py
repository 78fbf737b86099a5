"""The authorities that both engines trust, and TLS sessions apart from their sockets."""

import contextlib
import contextvars
import functools
import os
import ssl
from collections.abc import Callable, Iterator
from typing import Any

from llmclient.core.errors import ConfigurationError

_RECORD = 16 * 1024
_begun: contextvars.ContextVar[list["Session"] | None] = contextvars.ContextVar("begun", default=None)


class Session:
    """Encrypts and decrypts for one connection. It does no I/O."""

    feed: Callable[[bytes], int | None]  # The next layer: another's `open`, or the reader of replies.

    def __init__(self, state: ssl.SSLObject, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO) -> None:
        self._state, self._incoming, self._outgoing = state, incoming, outgoing

    def seal(self, data: bytes | memoryview) -> bytes:
        while data:
            data = memoryview(data)[self._state.write(data) :]
        return self._outgoing.read()

    def open(self, data: bytes) -> int | None:
        """Give `feed` what each whole record holds. For both, no bytes mean the end.

        The result is true if some layer owes the server bytes, as when that asks for new keys.
        """
        if not data:
            return self.feed(data)
        self._incoming.write(data)
        owed = None
        while True:
            try:
                data = self._state.read(_RECORD)
            except ssl.SSLWantReadError:
                break
            owed = self.feed(data)
            if not (self._incoming.pending and data):
                break
        return owed or self._outgoing.pending


@contextlib.contextmanager
def sessions_begun() -> Iterator[list[Session]]:
    """Collects the sessions that this task begins inside the block, oldest first."""
    sessions: list[Session] = []
    token = _begun.set(sessions)
    try:
        yield sessions
    finally:
        _begun.reset(token)


def tls_context() -> ssl.SSLContext:
    """Trusts `SSL_CERT_FILE` and `SSL_CERT_DIR` if set, and otherwise the system's and certifi's roots."""
    return _tls_context(os.environ.get("SSL_CERT_FILE") or None, os.environ.get("SSL_CERT_DIR") or None)


@functools.lru_cache(maxsize=4)
def _tls_context(file: str | None, folder: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=file, capath=folder)
    except OSError as error:
        raise ConfigurationError(f"cannot load SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None
    if not (file or folder):
        import certifi

        context.load_verify_locations(certifi.where())
    context.set_alpn_protocols(["http/1.1"])
    wrap = context.wrap_bio

    def wrap_and_tell(incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *more: Any, **named: Any) -> Any:
        """asyncio has no public way to a session's buffers."""
        state = wrap(incoming, outgoing, *more, **named)
        if (sessions := _begun.get()) is not None:
            sessions.append(Session(state, incoming, outgoing))
        return state

    context.wrap_bio = wrap_and_tell  # type: ignore[method-assign]
    return context
