"""OpenTelemetry spans and metrics. Nothing of OpenTelemetry is imported until it is in use."""

import os
import sys
from typing import Any

from llmclient.chain.call import Observer, Watch
from llmclient.chain.operation import Operation
from llmclient.errors import ConfigurationError
from llmclient.extras import needs_extra

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Telemetry:
    """Where a client's spans and metrics go. A provider that is left out is OpenTelemetry's global one.

    Prompts and answers are recorded only with `capture_content=True` or, if that is left out, with
    `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true`.
    """

    def __init__(
        self, *, tracer_provider: Any = None, meter_provider: Any = None, capture_content: bool | None = None
    ) -> None:
        with needs_extra("otel", "Telemetry"):
            from llmclient.telemetry.spans import Instruments

        if capture_content is None:
            wanted = os.environ.get(_CAPTURE_VARIABLE, "").strip().lower()
            capture_content = wanted in ("true", "span_only", "span_and_event")
        self.instruments = Instruments(tracer_provider, meter_provider, capture_content)


class _IfConfigured:
    """Reports once the application has set a global provider, which may be after the client was made."""

    _telemetry: Telemetry | None = None

    def watch(self, operation: Operation[Any]) -> Watch | None:
        if self._telemetry is None:
            # An exporter needs the SDK. The API alone is often imported by other libraries.
            if "opentelemetry.sdk" not in sys.modules:
                return None
            self._telemetry = Telemetry()
        return self._telemetry.instruments.watch(operation)


def observer(telemetry: Telemetry | bool | None) -> Observer | None:
    if telemetry is None:
        return _IfConfigured().watch
    if isinstance(telemetry, bool):
        return Telemetry().instruments.watch if telemetry else None
    if not isinstance(telemetry, Telemetry):
        raise ConfigurationError("telemetry must be a Telemetry, True, False or None")
    return telemetry.instruments.watch
