"""The address guard: a URL that a tenant chose may lead only to a public address."""

import contextlib
import socket
from collections.abc import Collection, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any
from weakref import WeakValueDictionary

from llmclient.core.http import HttpRequest
from llmclient.errors import ConfigurationError, ForbiddenHostError

_LOOKUPS_PER_HOST = 4
_ENGINE_HEADERS = ("host", "content-length", "content-type", "accept", "accept-encoding", "user-agent")
_GLOBAL_V6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Not public, though `is_global` says so on some Python versions. The last is Azure's host service.
_ALSO_PRIVATE = [ip_network(n) for n in ("192.0.0.0/24", "192.88.99.0/24", "3fff::/20", "168.63.129.16/32")]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        # These forms carry an IPv4 address, which is where the packets end up.
        inner = address.ipv4_mapped or address.sixtofour
        if address in _NAT64:
            inner = IPv4Address(int(address) & 0xFFFFFFFF)
        if inner is not None:
            return is_public(inner)
        if address not in _GLOBAL_V6 or address.teredo:
            return False
    return address.is_global and not address.is_multicast and not any(address in n for n in _ALSO_PRIVATE)


class Guard:
    """`allowed` has the exceptions: host names, `host:port`, addresses and networks."""

    def __init__(self, allowed: Collection[str]) -> None:
        is_list = isinstance(allowed, Collection) and not isinstance(allowed, str)
        if not is_list or not all(isinstance(entry, str) and "://" not in entry for entry in allowed):
            raise ConfigurationError("allow_private_hosts must be a list of hosts, addresses or networks")
        self._hosts = {entry.strip().lower() for entry in allowed}
        self._networks = []
        for entry in self._hosts:
            with contextlib.suppress(ValueError):
                self._networks.append(ip_network(entry.strip("[]"), strict=False))

    def check(self, host: str, port: int, address: str) -> None:
        """Refuse an address that `host` stands for. The error does not show it: the tenant may read it."""
        if host in self._hosts or f"{f'[{host}]' if ':' in host else host}:{port}" in self._hosts:
            return
        with contextlib.suppress(ValueError):  # Such as 127.1, which sockets take for an address.
            parsed = ip_address(address)
            if is_public(parsed) or any(parsed in network for network in self._networks):
                return
        message = f"{host} is not a public address; allow_private_hosts= names exceptions"
        raise ForbiddenHostError(message, code="private_address")


class Resolver:
    """Looks up host names for one event loop.

    It does not use the loop's few shared threads. One tenant's silent name server could hold them all, and
    they take no more work once the main thread has returned.
    """

    def __init__(self, guard: Guard | None) -> None:
        self._guard = guard
        self._limiters: WeakValueDictionary[str, Any] = WeakValueDictionary()

    async def resolve(self, host: str, port: int) -> Sequence[tuple[socket.AddressFamily, str]]:
        """The host's addresses, all checked by the guard. Connect to one of these, not to the name."""
        import anyio.to_thread

        limiter = self._limiters.setdefault(host, anyio.CapacityLimiter(_LOOKUPS_PER_HOST))
        found = await anyio.to_thread.run_sync(
            lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM),
            abandon_on_cancel=True,
            limiter=limiter,
        )
        addresses = [(family, str(address[0])) for family, _, _, _, address in found]
        if self._guard is not None:
            for _, address in addresses:
                self._guard.check(host, port, address)
        return addresses


def may_reach_tenant(header: str, request: HttpRequest) -> bool:
    """Whether a header may go to a tenant's endpoint. An instrumentor's trace ids and baggage may not."""
    name = header.lower()
    return name in _ENGINE_HEADERS or any(name == given.lower() for given in request.headers)
