"""The authorities that both engines trust, and TLS sessions apart from their sockets."""

import functools
import os
import ssl
from collections.abc import Callable

from llmclient.core.errors import ConfigurationError

_RECORD = 16 * 1024


class Session:
    """Encrypts and decrypts for one connection. It does no I/O."""

    feed: Callable[[bytes], int | None]  # The next layer: another's `open`, or the reader of replies.

    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._state = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)

    def shake_hands(self) -> bool:
        """Go on with the handshake, and say whether it is done."""
        try:
            self._state.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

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
    return context
