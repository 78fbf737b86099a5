"""Running the gateway on uvicorn, in one process or several."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from typing import Any

from llmclient.client import LlmClient
from llmclient.config import read_gateway
from llmclient.errors import ConfigurationError
from llmclient.extras import needs_extra
from llmclient.gateway.app import (
    CANCELS_AT_SHUTDOWN,
    KEY_VARIABLE,
    LAST_EVENT_SECONDS,
    SEND_SECONDS,
    gateway_app,
    operator_key,
)
from llmclient.gateway.keys import KeyFile
from llmclient.gateway.monitoring import calls_log
from llmclient.state.memory import MemoryState

with needs_extra("serve", "The gateway"):
    import uvicorn
    from starlette.applications import Starlette
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD = 64 * 1024
_LONG_HEAD = f"The request's headers are over {MAX_HEAD // 1024} KB."
_CLOSING_SECONDS = SEND_SECONDS + 1  # The application answers a slow body with a status first.
_ARGUMENTS = "LLMCLIENT_SERVE_ARGUMENTS"  # Workers are new processes, and find the command's arguments here.
_IDLE_SECONDS = 75  # Longer than a load balancer's, so that it is never sent a closing connection.


def serve(config: str | None, providers: str | None, host: str, port: int, workers: int, grace: int) -> None:
    """Serve until a signal comes. Raises `ConfigurationError` or `OSError` if the gateway cannot start."""
    setup = read_gateway(config, providers)
    if workers > 1 and isinstance(setup.clients["default"]["state"], MemoryState):
        raise ConfigurationError("with state = 'memory' each worker would have budgets of its own: remove it")
    for keywords in setup.clients.values():
        LlmClient(**keywords)
    with contextlib.closing(KeyFile(setup.keys)) as keys:
        keys.records()
    os.environ[_ARGUMENTS] = json.dumps([config, providers])
    with _listener(host, port) as listener, _shared_metrics(workers):
        os.environ[KEY_VARIABLE] = operator_key()
        shown = f"[{host}]" if ":" in host else host
        print(f"llmclient: serving http://{shown}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        settings = uvicorn.Config(
            f"{__name__}:worker_app",
            factory=True,
            workers=workers,
            http=_Connection,
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=grace,
            timeout_worker_healthcheck=15,
        )
        if workers == 1:
            uvicorn.Server(settings).run([listener])
        else:
            from uvicorn.supervisors import Multiprocess

            Multiprocess(settings, sockets=[listener]).run()


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such address"
        raise ConfigurationError(f"cannot listen on {host}, port {port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


@contextlib.contextmanager
def _shared_metrics(workers: int) -> Iterator[None]:
    """Workers keep their metrics in files of one folder, so that any of them can report the sum."""
    if workers == 1:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="llmclient-metrics-") as folder:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        yield


def worker_app() -> Starlette:
    """The application of one worker."""
    _start_logs()
    exporters = _start_telemetry()
    setup = read_gateway(*json.loads(os.environ[_ARGUMENTS]))
    clients = {name: LlmClient(**keywords) for name, keywords in setup.clients.items()}

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[dict[str, bool]]:
        gc.freeze()  # What is loaded by now lasts, and collections would pause every stream to look at it.
        yield {CANCELS_AT_SHUTDOWN: True}
        # uvicorn does not wait for the requests that it has cancelled, and each has yet to tell its caller.
        if cancelled := [task for task in asyncio.all_tasks() if task.cancelling()]:
            await asyncio.wait(cancelled, timeout=2 * LAST_EVENT_SECONDS)
        for client in clients.values():
            await client.aclose()
        for exporter in exporters:
            exporter.shutdown()

    routes = {name: client for name, client in clients.items() if name != "default"}
    return gateway_app(clients["default"], routes=routes, keys=setup.keys, lifespan=lifespan)


def _start_logs() -> None:
    """Standard output has only the line of JSON for each call. All else goes to standard error."""
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False  # No line shows them.
    calls_log.addHandler(logging.StreamHandler(sys.stdout))
    calls_log.setLevel(logging.INFO)
    calls_log.propagate = False
    others = logging.StreamHandler(sys.stderr)
    others.setFormatter(logging.Formatter("llmclient: %(message)s"))
    logging.getLogger("llmclient").handlers = [others]


def _start_telemetry() -> list[Any]:
    """Export the client's spans and metrics by OTLP, if OpenTelemetry's own variables name a collector."""
    wanted = [
        signal
        for signal in ("TRACES", "METRICS")
        if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
        or os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
        if os.environ.get(f"OTEL_{signal}_EXPORTER") != "none"
    ]
    if not wanted:
        return []
    with needs_extra("serve", "Exporting telemetry"):
        from opentelemetry import metrics, trace
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

    os.environ.setdefault("OTEL_SERVICE_NAME", "llmclient")
    started: list[Any] = []
    if "TRACES" in wanted:
        started.append(tracer := TracerProvider())
        tracer.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(tracer)
    if "METRICS" in wanted:
        started.append(meter := MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())]))
        metrics.set_meter_provider(meter)
    return started


class _Connection(HttpToolsProtocol):
    """Limits the size of a request's head and the time to send it, which uvicorn does not."""

    _timer: asyncio.TimerHandle | None = None
    _is_head_long = False
    _head_bytes: int | None = 0  # None from the end of a head to the end of its request.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._start_timer()
        counted = self._head_bytes = None if self._head_bytes is None else self._head_bytes + len(data)
        super().data_received(data)
        if counted is not None and counted > MAX_HEAD and self._head_bytes == counted:
            self.send_400_response(_LONG_HEAD)

    def send_400_response(self, msg: str) -> None:
        super().send_400_response(_LONG_HEAD if self._is_head_long else msg)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        # `data_received` stops a head that never ends. This stops one whose last piece takes it over.
        if len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers]) > MAX_HEAD:
            self._is_head_long = True
            raise ValueError(_LONG_HEAD)  # The parser stops, and uvicorn answers with a 400.
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if self.cycle is None or not self.cycle.response_complete:  # Or else nothing would close it.
            self._stop_timer()
        super().on_message_complete()

    def _start_timer(self) -> None:
        self._timer = self._timer or self.loop.call_later(_CLOSING_SECONDS, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
