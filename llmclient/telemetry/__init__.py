"""OpenTelemetry spans and metrics. Nothing of OpenTelemetry is imported until it is in use."""

import contextlib
import os
import sys
from typing import Any

from llmclient.chain.call import Observer, Watch
from llmclient.chain.operation import Operation
from llmclient.core.messages import ToolCall
from llmclient.errors import ConfigurationError
from llmclient.extras import needs_extra
from llmclient.tenants.tenant import Tenant

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_NOTHING = contextlib.nullcontext()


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


class _Reporter:
    """A client's observer. With no `Telemetry`, it starts once the application has imported the SDK."""

    def __init__(self, telemetry: Telemetry | None) -> None:
        self._telemetry = telemetry

    def __call__(self, operation: Operation[Any]) -> Watch | None:
        telemetry = self.telemetry()
        return None if telemetry is None else telemetry.instruments.watch(operation)

    def telemetry(self) -> Telemetry | None:
        # An exporter needs the SDK. The API alone is often imported by other libraries.
        if self._telemetry is None and "opentelemetry.sdk" in sys.modules:
            self._telemetry = Telemetry()
        return self._telemetry


def observer(telemetry: Telemetry | bool | None) -> Observer | None:
    if isinstance(telemetry, bool):
        return _Reporter(Telemetry()) if telemetry else None
    if not isinstance(telemetry, Telemetry | None):
        raise ConfigurationError("telemetry must be a Telemetry, True, False or None")
    return _Reporter(telemetry)


class Span:
    """An assistant's reply, one of its steps or one run of a tool. This base class records nothing."""

    def step(self, number: int) -> "Span":
        return self

    def tool(self, call: ToolCall) -> "Span":
        return self

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Spans that start inside this block are its children."""
        return _NOTHING

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        """Only the first call counts. With neither a result nor an `Exception`, it was cancelled."""


NO_SPAN = Span()


def reply_span(observer: Observer | None, tenant: Tenant | None) -> Span:
    """Start the span of a reply, under the current one."""
    if not isinstance(observer, _Reporter) or (telemetry := observer.telemetry()) is None:
        return NO_SPAN
    from llmclient.telemetry.replies import start_reply

    return start_reply(telemetry.instruments, tenant)
