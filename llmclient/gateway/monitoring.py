"""What the operator sees of each request: a line of JSON, and Prometheus metrics. Neither holds a prompt."""

import functools
import logging
import os
import time
from collections.abc import Callable
from datetime import UTC, datetime

import prometheus_client as prometheus
from prometheus_client import multiprocess

from llmclient import codec
from llmclient.core.response import Attempt, Response, Usage, total_cost
from llmclient.gateway.service import Visit

calls_log = logging.getLogger("llmclient.gateway.calls")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


def _used(attempt: Attempt) -> Usage:
    """For an attempt that was cut short, the most that it can have used, as a budget is charged."""
    return (attempt.bill and attempt.bill.estimate) or attempt.usage


def _lacks_price(attempt: Attempt) -> bool:
    return attempt.bill is not None and attempt.estimated and attempt.bill.cost(attempt.usage) is None


class Monitor:
    """No label has a value that a caller chose, or one for each tenant, so the metrics cannot grow."""

    def __init__(self) -> None:
        registry = self._registry = prometheus.CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Callable[..., prometheus.Counter]:
            return functools.cache(
                prometheus.Counter(f"llmclient_{name}", about, labels, registry=registry).labels
            )

        self._requests = counter("requests", "Requests, by how they ended.", "endpoint", "route", "status")
        self._attempts = counter("attempts", "Each provider's part in a call.", "provider", "outcome")
        self._tokens = counter(
            "tokens", "Tokens, estimated for an attempt that was cut short.", "route", "direction"
        )
        self._cost = counter("cost_dollars", "The cost of the calls whose price is known.", "route")
        seconds = prometheus.Histogram(
            "llmclient_request_seconds",
            "From a request's start to its reply's end.",
            ("endpoint", "route"),
            buckets=_SECONDS,
            registry=registry,
        )
        self._seconds = functools.cache(seconds.labels)

    def record(self, visit: Visit) -> None:
        seconds = time.perf_counter() - visit.began
        route, attempts = visit.route.name if visit.route else "", visit.attempts
        usage = functools.reduce(Usage.__add__, [*map(_used, attempts)] or [Usage()])
        for attempt in attempts:
            self._attempts(attempt.provider, attempt.outcome).inc()
        # With no attempt to show for a call that was left, it is not known what was sent.
        is_unknown = (visit.status == 499 and not attempts) or any(map(_lacks_price, attempts))
        cost = None if is_unknown else total_cost(attempts)
        self._requests(visit.endpoint, route, visit.status).inc()
        self._seconds(visit.endpoint, route).observe(seconds)
        for direction, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
            if count and count > 0:
                self._tokens(route, direction).inc(count)
        if cost and cost > 0:
            self._cost(route).inc(float(cost))
        if not calls_log.isEnabledFor(logging.INFO):
            return
        result, tenant = visit.result, visit.caller.tenant
        source = result or next((a for a in reversed(attempts) if a.outcome != "skipped"), None)
        line = {
            "time": datetime.now(UTC),
            "id": visit.id,
            "endpoint": visit.endpoint,
            "route": route or None,
            "tenant": tenant and tenant.id,
            "key": visit.caller.key_id,
            "status": visit.status,
            "error": visit.failure and type(visit.failure).__name__,
            "stream": visit.is_stream,
            "ms": round(seconds * 1000, 1),
            "provider": source and source.provider,
            "model": source and source.model,
            "finish_reason": result.finish_reason if isinstance(result, Response) else None,
            "cached": result is not None and result.cached,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cost": None if cost is None else float(cost),
            "estimated": any([attempt.estimated for attempt in attempts]),
            # An error's text is left out, since a provider may quote the prompt in it.
            "failed": [
                {
                    "provider": a.provider,
                    "error": type(a.error).__name__,
                    "status": getattr(a.error, "status", None),
                }
                for a in attempts
                if a.error is not None and a.outcome != "cancelled"
            ],
        }
        calls_log.info("%s", codec.to_text(line))

    def export(self) -> bytes:
        """The metrics as text: those of all workers, where there are several."""
        registry = self._registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            multiprocess.MultiProcessCollector(registry := prometheus.CollectorRegistry())  # type: ignore[no-untyped-call]
        return prometheus.generate_latest(registry)
