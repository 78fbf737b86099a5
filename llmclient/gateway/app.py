"""The gateway as an ASGI application: keys, reading a body in time, and sending at the caller's pace."""

import asyncio
import contextlib
import hmac
import inspect
import os
import secrets
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio

from llmclient import runtime
from llmclient.client import LlmClient
from llmclient.database import Busy
from llmclient.errors import ConfigurationError
from llmclient.extras import needs_extra
from llmclient.gateway import screening
from llmclient.gateway.keys import KeyFile, digest
from llmclient.gateway.refusals import Refusal
from llmclient.gateway.service import Caller, Reply, Route, Visit, read_routes
from llmclient.tenants.tenant import Tenant
from llmclient.transport.deadline import read_timer

with needs_extra("serve", "The gateway"):
    from starlette import routing
    from starlette.applications import Starlette
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response
    from starlette.types import Lifespan, Receive, Scope, Send

    from llmclient.gateway.monitoring import Monitor

KEY_VARIABLE = "LLMCLIENT_SERVE_KEY"
SEND_SECONDS = 60.0  # For a caller to send its request, and to take each piece of a reply.
HEARTBEAT_SECONDS = 15.0
# In the lifespan's state, it says that the server cancels a request only when its time to shut down is over.
CANCELS_AT_SHUTDOWN = "llmclient.cancels_at_shutdown"
LAST_EVENT_SECONDS = 1.0  # For a caller to take the error that it is then sent.
_SHORTEST_KEY = 16

Authenticate = Callable[[str], Tenant | Awaitable[Tenant | None] | None]


def gateway_app(
    client: LlmClient,
    *,
    routes: Mapping[str, LlmClient] | None = None,
    key: str | None = None,
    keys: str | os.PathLike[str] | None = None,
    authenticate: Authenticate | None = None,
    lifespan: Lifespan[Any] | None = None,
) -> Starlette:
    """An ASGI application that serves a client in OpenAI's and Anthropic's formats. It never closes one.

    Args:
        client: Answers the model `default`.
        routes: More clients, by the name that callers give as `model`.
        key: The operator's. The default is `LLMCLIENT_SERVE_KEY`, or else a new one, which is printed.
        keys: A file of tenants' keys, as `llmclient keys` writes it.
        authenticate: Given any other key, returns its `Tenant`, or None to refuse it. It may be async.
        lifespan: As in Starlette.

    Raises:
        ConfigurationError: An argument is wrong, or the `serve` extra is missing.
    """
    gateway = _Gateway(read_routes(client, routes), operator_key(key), keys, authenticate)
    return Starlette(
        routes=[
            routing.Route("/v1/{path:path}", gateway),
            routing.Route("/healthz", _health),
            routing.Route("/metrics", gateway.metrics),
            routing.Route("/{path:path}", gateway),
        ],
        lifespan=lifespan,
    )


def operator_key(given: str | None = None) -> str:
    """The key that was given or set, or a new one, which is printed. Raises `ConfigurationError` if weak."""
    key = (os.environ.get(KEY_VARIABLE, "") if given is None else given).strip()
    if given is None and not key:
        key = f"llm-{secrets.token_urlsafe(32)}"
        print(f"llmclient: {KEY_VARIABLE} is not set, so the key for this run is {key}", file=sys.stderr)
    if len(key) < _SHORTEST_KEY or not (key.isascii() and key.isprintable()):
        name = KEY_VARIABLE if given is None else "key"
        raise ConfigurationError(f"{name} must be {_SHORTEST_KEY} or more printable ASCII characters")
    return key


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def _offered_keys(headers: Mapping[str, str]) -> list[str]:
    """A caller may send both, with a placeholder or its vendor's key in one."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key.strip() for key in offered if key.strip()]


class _Gateway:
    def __init__(
        self,
        routes: dict[str, Route],
        key: str,
        keys: str | os.PathLike[str] | None,
        authenticate: Authenticate | None,
    ) -> None:
        self._routes, self._operator, self._authenticate = routes, digest(key), authenticate
        self._keys = None if keys is None else KeyFile(keys, timeout=0)
        self._monitor = Monitor()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = _read_headers(scope)
        rest = scope["path_params"]["path"]
        path = f"/v1/{rest}" if scope["path"].endswith(f"/v1/{rest}") else f"/{rest}"
        visit = Visit(self._routes, scope["method"], path, headers)
        loop = runtime.current()
        delivery = _Delivery(loop, visit, receive, send)
        try:
            try:
                visit.caller = await self._identify(headers)
                body = await _read_body(loop, headers, receive)
            except Exception as error:
                return await delivery.send_reply(visit.refuse(error))
            if body is not None:
                with _callers_trace(headers):
                    await delivery.run(body)
        except asyncio.CancelledError:
            if CANCELS_AT_SHUTDOWN not in scope.get("state", ()):
                raise
            await delivery.cut_short()
        finally:
            if visit.is_stream or visit.result is None:
                with anyio.CancelScope(shield=True):
                    await visit.aclose()
            self._monitor.record(visit)

    async def metrics(self, request: Request) -> Response:
        if not any(map(self._is_operators, _offered_keys(request.headers))):
            return Response("This needs the operator's key.\n", 401, {"www-authenticate": "Bearer"})
        text = await anyio.to_thread.run_sync(self._monitor.export)
        return Response(text, media_type="text/plain; version=0.0.4")

    def _is_operators(self, key: str) -> bool:
        return hmac.compare_digest(digest(key), self._operator)

    async def _identify(self, headers: Mapping[str, str]) -> Caller:
        offered = _offered_keys(headers)
        for key in offered:
            if self._is_operators(key):
                return Caller()
            if self._keys is not None and (caller := await _look_up(self._keys, key)):
                return caller
            if self._authenticate is not None:
                found = self._authenticate(key)
                tenant = await found if inspect.isawaitable(found) else found
                if isinstance(tenant, Tenant):
                    return Caller(tenant)
        problem = (
            "The key is not valid." if offered else "Send a key, as `Authorization: Bearer` or `x-api-key`."
        )
        raise Refusal(problem, 401, "invalid_api_key")


async def _look_up(keys: KeyFile, key: str) -> Caller | None:
    for _ in range(200):
        try:
            record = keys.find(key)
        except Busy:  # Only while the file is being made or recovered.
            await anyio.sleep(0.01)
            continue
        if record is None:
            return None
        return Caller(
            Tenant(record.tenant, limits=record.limits, budget=record.budget), record.routes, record.id
        )
    raise Refusal("The key cannot be checked now.", 503, retry_after=1)


def _read_headers(scope: Scope) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


async def _read_body(loop: runtime.Runtime, headers: Mapping[str, str], receive: Receive) -> bytes | None:
    """The body, or None if the caller has left."""
    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > screening.MAX_BODY:
        raise screening.too_large()
    body, timer = bytearray(), read_timer(loop)
    timer.deadline = loop.now() + SEND_SECONDS
    with contextlib.suppress(runtime.Expired), contextlib.closing(timer), timer:
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > screening.MAX_BODY:
                raise screening.too_large()
            if not message.get("more_body"):
                return bytes(body)
        return None
    raise Refusal(f"The request was not sent within {SEND_SECONDS:g} seconds.", 408)


def _callers_trace(headers: Mapping[str, str]) -> contextlib.AbstractContextManager[object]:
    """Inside it, the client's spans belong to the caller's trace, unless a middleware has begun one."""
    if "traceparent" not in headers or "opentelemetry.trace" not in sys.modules:
        return contextlib.nullcontext()
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    if trace.get_current_span().get_span_context().is_valid:
        return contextlib.nullcontext()
    context = TraceContextTextMapPropagator().extract({"traceparent": headers["traceparent"]})
    return trace.use_span(trace.get_current_span(context))


class _Delivery:
    """Sends one reply. A second task watches for the caller to leave, and keeps a silent stream alive."""

    _has_started = _is_sending = _is_over = False
    _silent_beats = 0  # Heartbeat periods since anything was sent.
    _beat: anyio.Event | None = None  # Set when a heartbeat that is being sent has gone.

    def __init__(self, loop: runtime.Runtime, visit: Visit, receive: Receive, send: Send) -> None:
        self._loop, self._visit, self._receive, self._send = loop, visit, receive, send

    async def run(self, body: bytes) -> None:
        visit = self._visit
        # A server may say with an OSError that the caller has left.
        with anyio.CancelScope() as scope, contextlib.suppress(OSError):
            # A task group would take more CPU than the client's whole call does.
            stop_watching = self._loop.start_task(lambda: self._watch(scope))
            try:
                await self.send_reply(await visit.open(body))
                while visit.has_more:
                    await self._send_next(await visit.read())
            finally:
                self._is_over = True
                stop_watching()

    async def send_reply(self, reply: Reply) -> None:
        if self._has_started:
            return await self._send_next(self._visit.as_event(reply))
        sized = [] if self._visit.has_more else [("content-length", str(len(reply.body)))]
        await self._start(reply.status, [*reply.headers, *sized])
        await self._send_next(reply.body)

    async def cut_short(self) -> None:
        reply = self._visit.cut_short()
        if not self._is_sending:  # Or else the caller is not reading.
            with anyio.move_on_after(LAST_EVENT_SECONDS), contextlib.suppress(OSError):
                await self.send_reply(reply)

    async def _start(self, status: int, headers: list[tuple[str, str]]) -> None:
        self._has_started = self._is_sending = True
        raw = [(name.encode(), value.encode()) for name, value in headers]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        self._is_sending = False

    async def _send_next(self, data: bytes) -> None:
        if self._beat is not None:
            await self._beat.wait()
        self._is_sending, self._silent_beats = True, 0
        # The server holds this back while the caller is behind, and the provider is not read meanwhile.
        await self._send({"type": "http.response.body", "body": data, "more_body": self._visit.has_more})
        self._is_sending = False

    async def _watch(self, scope: anyio.CancelScope) -> None:
        with contextlib.closing(read_timer(self._loop)) as timer, contextlib.suppress(Exception):
            while True:
                timer.deadline = self._loop.now() + HEARTBEAT_SECONDS
                with contextlib.suppress(runtime.Expired), timer:
                    while (await self._receive())["type"] != "http.disconnect":
                        await anyio.lowlevel.checkpoint()
                    break
                self._silent_beats += 1
                if self._is_sending:
                    if self._silent_beats * HEARTBEAT_SECONDS > SEND_SECONDS:
                        break
                elif self._visit.is_stream and self._silent_beats > 1:
                    timer.deadline = self._loop.now() + SEND_SECONDS
                    with timer:
                        await self._send_heartbeat()
        if not self._is_over:
            scope.cancel()

    async def _send_heartbeat(self) -> None:
        """Proxies and callers give up on a silent stream. From here on, a failure is an event."""
        self._beat = beat = anyio.Event()
        if not self._has_started:
            await self._start(200, self._visit.stream_headers())
        await self._send(
            {"type": "http.response.body", "body": self._visit.dialect.heartbeat, "more_body": True}
        )
        self._beat = None
        beat.set()
