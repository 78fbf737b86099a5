"""Tools that watch HTTP traffic: vcrpy and tracing."""

import functools

import aiohttp
import httpx
import pytest
import vcr
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from llmclient import LlmClient, Telemetry, Tenant
from tests.support.calls import ask
from tests.support.formats import CHAT


@pytest.fixture
def spans():
    return InMemorySpanExporter()


@pytest.fixture
def telemetry(spans):
    tracers = TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    return Telemetry(tracer_provider=tracers)


@pytest.fixture
def instrumented(monkeypatch):
    """Adds a header that names the current span, at the places where OpenTelemetry's instrumentors do."""

    def mark(headers):
        headers["x-parent"] = f"{trace.get_current_span().get_span_context().span_id:016x}"

    async def on_start(session, trace_context, parameters):
        mark(parameters.headers)

    async def handle(transport, request, original=httpx.AsyncHTTPTransport.handle_async_request):
        mark(request.headers)
        return await original(transport, request)

    config = aiohttp.TraceConfig()
    config.on_request_start.append(on_start)
    init = functools.partialmethod(aiohttp.ClientSession.__init__, trace_configs=[config])
    monkeypatch.setattr(aiohttp.ClientSession, "__init__", init)
    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", handle)


async def test_vcrpy_records_and_replays(serve, loop_engine, stream, tmp_path):
    server, answers = serve(CHAT.answer("Re", "corded."), CHAT.answer("Live.")), []
    for mode in ("once", "none"):
        with vcr.use_cassette(str(tmp_path / "cassette.yaml"), record_mode=mode):
            async with LlmClient(CHAT.provider(server), engine=loop_engine, retries=0) as client:
                answers.append((await ask(client, stream=stream)).content)
    assert (answers, len(server.requests)) == (["Recorded."] * 2, 1)


async def test_each_request_is_a_child_of_its_attempt(serve, loop_engine, telemetry, spans, instrumented):
    servers = serve(CHAT.failure(503)), serve(CHAT.answer("Yes."))
    token = context.attach(baggage.set_baggage("user", "ada"))
    async with LlmClient([*map(CHAT.provider, servers)], engine=loop_engine, telemetry=telemetry) as client:
        await client.generate("Hi")
    context.detach(token)
    *attempts, _ = spans.get_finished_spans()
    for server, attempt in zip(servers, attempts, strict=True):
        headers, span = server.requests[0].headers, attempt.get_span_context()
        assert headers["traceparent"].startswith(f"00-{span.trace_id:032x}-{span.span_id:016x}-")
        assert headers["x-parent"] == f"{span.span_id:016x}"
        assert "baggage" not in headers


@pytest.mark.parametrize("reports", [False, True])
async def test_no_trace_header_reaches_a_tenants_endpoint(
    serve, loop_engine, telemetry, reports, instrumented
):
    server = serve(CHAT.answer("Yes."))
    adapter = CHAT.provider(server, headers={"x-team": "blue"})
    options = {"telemetry": reports and telemetry, "allow_private_hosts": [f"127.0.0.1:{server.port}"]}
    async with LlmClient(adapter, engine=loop_engine, **options) as client:
        await client.generate("Hi", tenant=Tenant("acme", providers=[adapter]))
    headers = server.requests[0].headers
    assert not {"traceparent", "x-parent"} & headers.keys()
    assert (headers["x-team"], "authorization" in headers) == ("blue", True)
