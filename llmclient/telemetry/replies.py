"""The spans of an assistant: one for a reply, a child for each step, and a child of that for each tool."""

from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import StatusCode

from llmclient import runtime
from llmclient.core.messages import ToolCall, ToolResult
from llmclient.telemetry import Span, attributes
from llmclient.telemetry.spans import Instruments
from llmclient.tenants.tenant import Tenant


def start_reply(instruments: Instruments, tenant: Tenant | None) -> Span:
    known = {"gen_ai.operation.name": "invoke_agent"} | ({"llmclient.tenant": tenant.id} if tenant else {})
    return _Recorded(instruments, instruments.tracer.start_span("invoke_agent", attributes=known))


class _Recorded(Span):
    def __init__(self, instruments: Instruments, span: trace.Span) -> None:
        self._instruments = instruments
        self._span = span
        self._is_open = True
        self._runtime = runtime.current()

    def step(self, number: int) -> Span:
        return self._child("step", {"llmclient.step": number})

    def tool(self, call: ToolCall) -> Span:
        known = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "gen_ai.tool.type": "function",
        }
        if self._instruments.capture_content:
            known["gen_ai.tool.call.arguments"] = call.arguments_json
        return self._child(f"execute_tool {call.name}", known)

    def current(self) -> AbstractContextManager[object]:
        # An exception's text may hold a prompt or a secret.
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        if not self._is_open:
            return
        self._is_open, span = False, self._span
        if isinstance(result, ToolResult):
            if self._instruments.capture_content:
                span.set_attribute("gen_ai.tool.call.result", result.text)
        elif result:  # A reply, or the response of a step.
            span.set_attribute("llmclient.finish_reason", result.finish_reason)
            # With names of ours, so that a sum of `gen_ai.usage` over all spans counts a call once.
            span.set_attributes(attributes.of_usage(result.usage, "llmclient.usage"))
        elif not isinstance(error, Exception):
            span.set_attribute("llmclient.outcome", "cancelled")
        if isinstance(error, Exception) or (isinstance(result, ToolResult) and result.is_error):
            span.set_attribute("error.type", type(error).__name__ if error else "ToolError")
            span.set_status(StatusCode.ERROR)
        span.end()

    def _child(self, name: str, known: attributes.Attributes) -> Span:
        parent = trace.set_span_in_context(self._span)
        return _Recorded(
            self._instruments, self._instruments.tracer.start_span(name, parent, attributes=known)
        )

    def __del__(self) -> None:
        # A stream was dropped unclosed. The garbage collector may have interrupted an exporter, so the span
        # is ended from the loop.
        if self._is_open:
            self._span.set_attribute("llmclient.outcome", "cancelled")
            self._runtime.call_soon(self._span.end)
