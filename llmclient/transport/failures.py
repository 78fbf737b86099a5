"""An engine's exception as one of ours. The original is left behind: its repr can hold the key."""

import os
import re
import socket
import ssl

from llmclient.errors import ForbiddenHostError, ProviderError, ProviderTimeoutError, UnavailableError


def connect_timeout(seconds: float) -> ProviderError:
    return ProviderTimeoutError(f"no connection within {seconds:g} s", code="connect_timeout", retryable=True)


def connection_failure(error: BaseException, connected: bool, reason: str | None = None) -> ProviderError:
    if isinstance(error, ForbiddenHostError):
        return ForbiddenHostError(error.message, code=error.code)  # aiohttp gives all who wait the same one.
    what = "the connection broke" if connected else "cannot connect"
    return UnavailableError(f"{what}: {reason or root_cause(error)}", code="connection")


def root_cause(error: BaseException) -> str:
    """Why a connection or a download failed, in words that are safe to show."""
    # Only the system's own words are used, since a library's can quote the request or the reply.
    cause: BaseException | None = error
    reason = type(error).__name__
    if reason == "ServerDisconnectedError":
        reason = "the server closed it"
    for _ in range(8):
        if type(cause).__name__.endswith("ProxyError") and (status := re.match(r"\d{3}\b", str(cause))):
            return f"the proxy refused the tunnel with HTTP {status[0]}"
        if isinstance(cause, ssl.SSLError):
            reason = f"TLS failed ({getattr(cause, 'verify_message', None) or getattr(cause, 'reason', '')})"
        elif isinstance(cause, socket.gaierror):
            reason = "the host name does not resolve"
        elif isinstance(cause, OSError) and cause.errno and cause.errno > 0:
            reason = os.strerror(cause.errno)
        cause = cause and (cause.__cause__ or cause.__context__)
    return reason
