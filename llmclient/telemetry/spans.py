"""A span for each call, a child span for each attempt, and metrics for each attempt that was sent."""

import time
from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import metrics, propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode

from llmclient.calls.chat import Chat
from llmclient.chain.operation import Operation
from llmclient.core.response import Attempt, Response
from llmclient.state.interface import log
from llmclient.targets.target import Target
from llmclient.telemetry import attributes
from llmclient.tenants.access import Access
from llmclient.version import VERSION

_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4**power for power in range(14)]


class Instruments:
    def __init__(self, tracer_provider: Any, meter_provider: Any, capture_content: bool) -> None:
        self.capture_content = capture_content
        self.tracer = trace.get_tracer("llmclient", VERSION, tracer_provider)
        meter = metrics.get_meter("llmclient", VERSION, meter_provider)

        def histogram(name: str, unit: str, about: str, bounds: list[Any]) -> metrics.Histogram:
            name = f"gen_ai.client.{name}"
            return meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=bounds)

        self.tokens = histogram("token.usage", "{token}", "Tokens used by one attempt", _TOKENS)
        self.duration = histogram("operation.duration", "s", "How long one attempt took", _SECONDS)
        self.first_chunk = histogram(
            "operation.time_to_first_chunk", "s", "The wait for a stream's first content", _SECONDS
        )

    def watch(self, operation: Operation[Any]) -> "_Watch":
        return _Watch(self, operation)


class _Watch:
    """Its span is never made current, since a stream's caller runs its own code between events."""

    _first_content: float | None = None
    _answered: Attempt | None = None

    def __init__(self, instruments: Instruments, operation: Operation[Any]) -> None:
        self._instruments = instruments
        self._operation = operation
        self._target = target = operation.call.chain.targets[0]  # Until another is asked.
        self._began = time.monotonic()
        self._sent: dict[Target, trace.Span] = {}  # The spans of the attempts in flight.
        known = attributes.of_target(operation, target) | attributes.of_request(operation, target)
        self._span = instruments.tracer.start_span(self._name(), kind=SpanKind.CLIENT, attributes=known)

    def sending(self, access: Access, headers: dict[str, str]) -> AbstractContextManager[object]:
        span = self._sent[access.target] = self._start_attempt(access.target, None)
        if access.is_trusted and "traceparent" not in headers:
            # The context has only the span, so that the application's baggage does not go to a vendor.
            propagate.inject(headers, trace.set_span_in_context(span, Context()))
        # An HTTP instrumentor's span becomes a child of the current one.
        return trace.use_span(span, record_exception=False, set_status_on_exception=False)

    def attempt(self, target: Target, attempt: Attempt) -> None:
        instruments = self._instruments
        labels = attributes.of_target(self._operation, target)
        if attempt.outcome == "failed":
            labels["error.type"] = type(attempt.error).__name__
        if attempt.outcome == "answered":
            self._answered = attempt
        if attempt.outcome != "skipped":
            self._target = target
            instruments.duration.record(attempt.latency_ms / 1000, labels)
            for kind, count in (
                ("input", attempt.usage.input_tokens),
                ("output", attempt.usage.output_tokens),
            ):
                if count is not None:
                    instruments.tokens.record(count, labels | {"gen_ai.token.type": kind})
        span = self._sent.pop(target, None)
        if span is None and not self._span.is_recording():
            return
        # Its usage has names of ours, so that a sum of `gen_ai.usage` over all spans counts a call once.
        known = labels | attributes.of_usage(attempt.usage, "llmclient.usage")
        known |= {"llmclient.provider": attempt.provider, "llmclient.outcome": attempt.outcome}
        for name, field in (("http.response.status_code", "status"), ("llmclient.error.code", "code")):
            if (value := getattr(attempt.error, field, None)) is not None:
                known[name] = value
        now = time.time_ns()
        if span is None:  # It ended before anything was sent.
            span = self._start_attempt(target, now - int(attempt.latency_ms * 1e6))
        span.set_attributes(known)
        if attempt.outcome == "failed":
            span.set_status(StatusCode.ERROR)  # With no text, in which a provider may quote the prompt.
        span.end(now)

    def content(self) -> None:
        if self._first_content is None and self._operation.streaming:
            self._first_content = time.monotonic() - self._began

    def end(self, result: object, error: BaseException | None) -> None:
        span, operation, target = self._span, self._operation, self._target
        known = attributes.of_target(operation, target)
        if self._first_content is not None:
            self._instruments.first_chunk.record(self._first_content, known)
            span.set_attribute("gen_ai.response.time_to_first_chunk", self._first_content)
        if span.is_recording():
            span.update_name(self._name())
            span.set_attributes(known | attributes.of_request(operation, target))
            response = result if isinstance(result, Response) else None
            if self._answered is not None:
                span.set_attributes(attributes.of_usage(self._answered.usage, "gen_ai.usage"))
                span.set_attributes({} if response is None else attributes.of_response(response))
            elif isinstance(error, Exception):
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(StatusCode.ERROR)
            else:
                span.set_attribute("llmclient.outcome", "cancelled")
            if self._instruments.capture_content and isinstance(operation, Chat):
                try:
                    span.set_attributes(attributes.of_content(operation, target, response))
                except (TypeError, RecursionError):
                    log.debug("a prompt that is not JSON was left out of its span")
        span.end()

    def _start_attempt(self, target: Target, start_time: int | None) -> trace.Span:
        return self._instruments.tracer.start_span(
            f"attempt {target.provider.model}",
            trace.set_span_in_context(self._span),
            attributes=attributes.of_target(self._operation, target),
            start_time=start_time,
        )

    def _name(self) -> str:
        return f"{attributes.operation_name(self._operation)} {self._target.provider.model}"
