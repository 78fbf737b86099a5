"""The gate: every attempt gets a lease here, or a reason why not."""

import contextlib
from collections.abc import Awaitable

import msgspec

from llmclient import errors
from llmclient.chain.plan import LONGEST_WAIT
from llmclient.runtime import Expired, current
from llmclient.state.interface import NANOS, AttemptResult, AttemptScope, Denial, Permit, Quote, State
from llmclient.state.waiting import Waiter

_LIMIT_NAMES = {
    "concurrency": "its concurrency limit is reached",
    "requests": "its limit of requests per minute is reached",
    "tokens": "its limit of tokens per minute is reached",
    "spent": "its rate-limit headers said that nothing is left",
    "held": "it asked to be left alone",
}
_BUDGET_PROBLEMS = {
    "budget": "does not cover this call's prompt and max_tokens",
    "reserved": "is reserved by its calls in flight",
    "unchecked": "cannot be checked while its store is away",
}
_NO_CONNECTION = Denial("concurrency", None)


class Deferred(Exception):
    """The provider belongs at the back of the chain for now."""

    def __init__(self, reason: errors.ProviderError) -> None:
        self.reason = reason


class PermitRequest(msgspec.Struct, frozen=True):
    scope: AttemptScope
    tokens: int
    quote: Quote | None
    last_resort: bool
    in_flight: set[object]  # The provider's open attempts.


class Gate:
    """Only the first of each tenant's waiting calls stands in a provider's line, so tenants take turns."""

    def __init__(self, state: State, max_connections: int) -> None:
        self.state = state
        self._max_connections = max_connections
        self._lines = state.lines

    async def enter(self, ask: PermitRequest, patience: float) -> Permit:
        """Queue for at most `patience` seconds. Raises `Deferred`, or why it cannot be sent."""
        scope, lines, verdict = ask.scope, self._lines, None
        # Nobody jumps a queue.
        if not lines.open or not (scope.line in lines.open or (scope.line, scope.tenant) in lines.open):
            try:
                verdict = await self._take(ask)
            finally:
                if lines.open and not isinstance(
                    verdict, Permit
                ):  # Someone may wait for the connection it held.
                    lines.wake(scope.line)
        if verdict is None or (isinstance(verdict, Denial) and _queues(ask, verdict, patience)):
            verdict = await self._queue(ask, patience, verdict)
        if isinstance(verdict, Permit):
            return verdict
        raise _objection(ask, verdict, patience)

    def leave(self, permit: Permit, result: AttemptResult) -> None:
        self.state.settle(permit, result)
        if self._lines.open:
            self._lines.wake(permit.scope.line)
            if permit.scope.tenant is not None:
                self._lines.wake((None, permit.scope.tenant))

    def _take(self, ask: PermitRequest) -> Awaitable[Permit | Denial]:
        if ask.scope.tenant is None:
            return self.state.take(ask.scope, ask.tokens, ask.quote, ask.last_resort)
        return self._take_for_tenant(ask)

    async def _take_for_tenant(self, ask: PermitRequest) -> Permit | Denial:
        # Tenants wait for a connection here, by turns: in the engine's queue one could crowd out the rest.
        if len(ask.in_flight) >= self._max_connections:
            return _NO_CONNECTION
        ask.in_flight.add(held := object())  # Or a whole flood would pass while a shared state answers.
        try:
            return await self.state.take(ask.scope, ask.tokens, ask.quote, ask.last_resort)
        finally:
            ask.in_flight.discard(held)

    async def _queue(
        self, ask: PermitRequest, patience: float, verdict: Permit | Denial | None
    ) -> Permit | Denial:
        runtime = current()
        scope, lines, deadline = ask.scope, self._lines, runtime.now() + patience
        waiter = Waiter(deadline)

        async def early() -> Permit | None:
            return taken if isinstance(taken := await self._take(ask), Permit) else None

        async def early_if_alone() -> Permit | None:
            return await early() if lines.length(scope.line) <= 1 else None  # No other tenant is passed.

        with contextlib.suppress(Expired):
            async with lines.front((scope.line, scope.tenant), waiter, early_if_alone) as permit:
                if permit is not None:
                    return permit
                with lines.watching((None, scope.tenant), waiter):
                    while True:
                        async with lines.front(scope.line, waiter, early) as permit:
                            if permit is not None:
                                return permit
                            while True:
                                verdict = await self._take(ask)
                                left = deadline - runtime.now()
                                if isinstance(verdict, Permit) or not _queues(ask, verdict, left):
                                    return verdict
                                if _is_own(verdict):
                                    break
                                await waiter.wait(verdict.wait)
                        await waiter.wait(verdict.wait)  # Out of the shared line, to hold nobody else up.
        if isinstance(verdict, Denial) and verdict.reason == "reserved":
            return verdict
        message = f"passed over: no room under its limits within {patience:.3g} s"
        raise errors.RateLimitError(message, code="queue_timeout", retryable=False)


def _is_own(denial: Denial) -> bool:
    """Other tenants may not be refused for this."""
    return denial.reason in ("spent", "reserved") or (denial.meter is not None and denial.meter.own)


def _queues(ask: PermitRequest, denial: Denial, patience: float) -> bool:
    if denial is _NO_CONNECTION:
        return True
    if denial.reason == "reserved":
        # Without `max_tokens` the reservations are our own guesses, and no reason to refuse a call.
        return ask.quote is not None and ask.quote.least < ask.quote.most
    if denial.reason in ("held", "resting", "budget", "unchecked"):
        return False
    wait = denial.wait or 0
    # Tokens may come free early, as estimates are settled. These two cannot.
    if denial.reason in ("requests", "spent") and wait > patience:
        return False
    meter = denial.meter or (ask.scope.meters[0] if ask.scope.meters else None)
    if meter is None:
        return ask.last_resort and wait <= LONGEST_WAIT
    return meter.limits.when_full == "wait"


def _objection(ask: PermitRequest, denial: Denial, patience: float) -> Exception:
    scope, reason = ask.scope, denial.reason
    if reason == "resting":
        return Deferred(errors.UnavailableError("passed over: it is resting after failures", code="resting"))
    if reason in _BUDGET_PROBLEMS:
        message = f"the budget of tenant {scope.tenant} {_BUDGET_PROBLEMS[reason]}"
        wait = denial.wait if reason == "budget" else None
        if (
            reason != "unchecked"
            and ask.quote is not None
            and (tenant_budget := scope.tenant_budget) is not None
        ):
            tokens, nanos = ask.quote.at(ask.quote.least)
            message += f": the call must reserve {tokens} tokens" + (
                f" or ${nanos / NANOS:.4f}" if nanos else ""
            )
            if (tenant_budget.tokens is not None and tokens > tenant_budget.tokens) or nanos > (
                tenant_budget.nanos or 0
            ):
                message, wait = f"{message}, which is more than the whole budget", None
        return errors.BudgetExceededError(message, tenant=scope.tenant, code=reason, retry_after=wait)
    problem = _LIMIT_NAMES[reason]
    if denial.meter is not None and denial.meter.own:
        problem = problem.replace("its", "the tenant's", 1)
    more = f" for {round(denial.wait, 2):g} s more" if denial.wait else ""
    # A retry round must not wait for our own limits for longer than their queue would.
    retryable = denial.meter is None or (denial.wait or 0) <= patience
    error = errors.RateLimitError(
        f"passed over: {problem}{more}", code=reason, retryable=retryable, retry_after=denial.wait
    )
    return Deferred(error) if reason == "spent" and not scope.meters and not ask.last_resort else error
