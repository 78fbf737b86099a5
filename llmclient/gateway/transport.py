"""The gateway with no server: a transport for the async clients of httpx and httpx2."""

import functools
import sys
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import anyio

from llmclient.client import LlmClient
from llmclient.gateway.service import Caller, Visit, read_routes
from llmclient.tenants.tenant import Tenant


class GatewayTransport:
    """Answers an SDK's requests from a client in this process, as in `httpx2.AsyncClient(transport=...)`.

    It opens no socket, reads no key, and ignores the URL's host. It never closes a client.

    Args:
        client: Answers the model `default`.
        routes: More clients, by the name that the SDK gives as `model`.
        tenant: Whose calls they are.

    Raises:
        ConfigurationError: A route is wrong.
    """

    def __init__(
        self,
        client: LlmClient,
        *,
        routes: Mapping[str, LlmClient] | None = None,
        tenant: Tenant | None = None,
    ) -> None:
        self._routes, self._caller = read_routes(client, routes), Caller(tenant)

    async def handle_async_request(self, request: Any) -> Any:
        """The reply to one request, as a `Response` of the request's own library."""
        library = sys.modules[type(request).__module__.partition(".")[0]]
        _, version, rest = request.url.path.partition("/v1/")
        visit = Visit(self._routes, request.method, version + rest, request.headers)
        visit.caller = self._caller
        seconds = request.extensions.get("timeout", {}).get("read")
        body = _body_class(library)(visit, request, seconds)
        reply = await body.within_time(visit.open(await request.aread()))
        body.first = reply.body
        return library.Response(reply.status, headers=reply.headers, stream=body)

    async def aclose(self) -> None:
        """There is nothing to close."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


@functools.cache
def _body_class(library: Any) -> Any:
    """Each of the two libraries takes only a subclass of its own stream."""

    class Body(library.AsyncByteStream):  # type: ignore[misc]
        first = b""

        def __init__(self, visit: Visit, request: Any, seconds: float | None) -> None:
            self._visit, self._request, self._seconds = visit, request, seconds

        async def within_time(self, work: Any) -> Any:
            with anyio.move_on_after(self._seconds):
                return await work
            await self.aclose()
            raise library.ReadTimeout("the chain gave nothing in time", request=self._request)

        async def __aiter__(self) -> AsyncIterator[bytes]:
            yield self.first
            while self._visit.has_more:
                yield await self.within_time(self._visit.read())

        async def aclose(self) -> None:
            with anyio.CancelScope(shield=True):
                await self._visit.aclose()

    return Body
