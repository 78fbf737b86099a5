"""What both engines do for their network: the environment's proxies and authorities, and keepalive."""

import contextlib
import ipaddress
import os
import socket
import ssl
from urllib.parse import urlsplit

from llmclient.errors import ConfigurationError
from llmclient.runtime import load_once

# Probe after a minute of silence: NATs drop idle connections while a model thinks.
_KEEPALIVE_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 20), ("TCP_KEEPCNT", 4))
    if hasattr(socket, name)
]
IDLE_SECONDS = 30  # How long an unused connection is kept.
_NO_BRACKETS = str.maketrans("", "", "[]")


def keep_alive(connection: socket.socket) -> None:
    """Turn on TCP keepalive, unless the socket has closed."""
    with contextlib.suppress(OSError):
        for option in _KEEPALIVE_OPTIONS:
            connection.setsockopt(*option)


async def tls_context() -> ssl.SSLContext:
    """Trusts `SSL_CERT_FILE` and `SSL_CERT_DIR` if set, and otherwise the system's and certifi's roots.

    Raises `ConfigurationError` if those variables name nothing usable.
    """
    file, folder = os.environ.get("SSL_CERT_FILE") or None, os.environ.get("SSL_CERT_DIR") or None
    return await load_once(_load_authorities, file, folder)


def _load_authorities(file: str | None, folder: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=file, capath=folder)
    except OSError as error:
        raise ConfigurationError(f"cannot load SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None
    if not (file or folder):
        import certifi

        context.load_verify_locations(certifi.where())
    context.set_alpn_protocols(["http/1.1"])
    return context


def proxy_for(scheme: str, host: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` name for `host:port`."""
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None  # Spares the import below, which is slow.
    import urllib.request

    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(scheme, "").strip() or proxies.get("all", "").strip()
    if not proxy or _is_exempt(host, proxies.get("no", "")):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with contextlib.suppress(ValueError):  # Its text could quote the password.
        if (parts := urlsplit(proxy)).hostname and parts.port != 0:
            return proxy
    raise ConfigurationError("the proxy variable must be a URL, with its password percent-encoded")


def _is_exempt(host: str, listed: str) -> bool:
    """Whether `NO_PROXY` lists `host:port`. A name is never looked up, so a range matches only an address."""
    import urllib.request

    # An IPv6 address is listed with or without its brackets.
    host, entries = host.translate(_NO_BRACKETS), listed.translate(_NO_BRACKETS).replace(",", " ").split()
    if "*" in entries or any(_in_range(host.rpartition(":")[0], entry) for entry in entries):
        return True
    names = ",".join(entry.removeprefix("*.") for entry in entries)
    return bool(urllib.request.proxy_bypass_environment(host, {"no": names}))  # type: ignore[attr-defined]


def _in_range(address: str, entry: str) -> bool:
    try:
        return ipaddress.ip_address(address) in ipaddress.ip_network(entry, strict=False)
    except ValueError:  # One of the two is a name.
        return False
