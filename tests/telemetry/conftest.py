import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from llmclient import LlmClient, Telemetry


class Recorder:
    def __init__(self):
        self._spans, self._metrics = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._spans))
        self._meters = MeterProvider([self._metrics], shutdown_on_exit=False)

    def client(self, providers, capture_content=None, kind=LlmClient, **options):
        telemetry = Telemetry(
            tracer_provider=self.tracers, meter_provider=self._meters, capture_content=capture_content
        )
        return kind(providers, telemetry=telemetry, retries=0, **options)

    @property
    def spans(self):
        return self._spans.get_finished_spans()

    def points(self, name):
        [scope] = self._metrics.get_metrics_data().resource_metrics[0].scope_metrics
        return [point for metric in scope.metrics if metric.name == name for point in metric.data.data_points]


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.delenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", raising=False)
    return Recorder()
