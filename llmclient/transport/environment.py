"""What both engines do for their network: proxies from the environment, and keepalive."""

import contextlib
import os
import socket
from typing import Any
from urllib.parse import urlsplit

from llmclient.core.errors import ConfigurationError

# Probe after a minute of silence: NATs drop idle connections while a model thinks.
_KEEPALIVE_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 20), ("TCP_KEEPCNT", 4))
    if hasattr(socket, name)
]
IDLE_SECONDS = 30  # How long an unused connection is kept.
_NO_BRACKETS = str.maketrans("", "", "[]")


def keep_alive(stream: Any) -> None:
    """Turn on TCP keepalive for an asyncio transport or an httpcore stream, unless it has closed."""
    with contextlib.suppress(OSError, AttributeError):
        for option in _KEEPALIVE_OPTIONS:
            stream.get_extra_info("socket").setsockopt(*option)


def proxy_for(scheme: str, host: str) -> str | None:
    """The proxy that `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` name for `host:port`."""
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None  # Spares the import below, which is slow.
    import urllib.request

    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(scheme, "").strip() or proxies.get("all", "").strip()
    # An IPv6 address is listed with or without its brackets.
    exempt = {"no": proxies.get("no", "").strip().translate(_NO_BRACKETS)}
    bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    if not proxy or bypass(host.translate(_NO_BRACKETS), exempt):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with contextlib.suppress(ValueError):  # Its text could quote the password.
        if (parts := urlsplit(proxy)).hostname and parts.port != 0:
            return proxy
    raise ConfigurationError("the proxy variable must be a URL, with its password percent-encoded")
