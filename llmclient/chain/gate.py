"""The gate: every attempt gets a permit here, from the shared state, or a reason why not."""

import contextlib
from collections.abc import Awaitable

import msgspec

from llmclient import errors
from llmclient.chain.recovery import LONGEST_WAIT
from llmclient.runtime import Expired, current
from llmclient.state.interface import (
    NANOS,
    AttemptResult,
    AttemptScope,
    Charge,
    Denial,
    Permit,
    Quote,
    State,
    TenantBudget,
)
from llmclient.state.limits import check_budget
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
BATCH_RESERVED = "batch_reserved"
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
    always_wait: bool  # It queues even where the limits say `when_full="next"`.


class Gate:
    """Only the first of each tenant's waiting calls stands in a provider's line, so tenants take turns."""

    def __init__(self, state: State, max_connections: int) -> None:
        self.state = state
        self._max_connections = max_connections

    async def enter(self, request: PermitRequest, timeout: float) -> Permit:
        """Queue for at most `timeout` seconds. Raises `Deferred`, or why it cannot be sent."""
        scope, lines, verdict = request.scope, self.state.lines, None
        # Nobody jumps a queue.
        if not lines.open or not (scope.line in lines.open or (scope.line, scope.tenant) in lines.open):
            try:
                verdict = await self._take(request)
            finally:
                # Another call may be waiting for the connection that this one held while it asked.
                if lines.open and not isinstance(verdict, Permit):
                    lines.wake(scope.line)
        if verdict is None or (isinstance(verdict, Denial) and _should_wait(request, verdict, timeout)):
            verdict = await self._queue(request, timeout, verdict)
        if isinstance(verdict, Permit):
            return verdict
        raise _error_for(request, verdict, timeout)

    def leave(self, permit: Permit, result: AttemptResult) -> None:
        self.state.settle(permit, result)
        if self.state.lines.open:
            self.state.lines.wake(permit.scope.line)
            if permit.scope.tenant is not None:
                self.state.lines.wake((None, permit.scope.tenant))

    def _take(self, request: PermitRequest) -> Awaitable[Permit | Denial]:
        if request.scope.tenant is None:
            return self.state.take(request.scope, request.tokens, request.quote, request.last_resort)
        return self._take_for_tenant(request)

    async def _take_for_tenant(self, request: PermitRequest) -> Permit | Denial:
        # Tenants wait for a connection here, by turns: in the engine's queue one could crowd out the rest.
        if len(request.in_flight) >= self._max_connections:
            return _NO_CONNECTION
        request.in_flight.add(held := object())  # Or many calls would pass while Redis answers.
        try:
            verdict = await self.state.take(request.scope, request.tokens, request.quote, request.last_resort)
            if isinstance(verdict, Permit):
                return verdict
            return await with_batches(verdict, self.state, request.scope.tenant_budget, request.quote)
        finally:
            request.in_flight.discard(held)

    async def _queue(
        self, request: PermitRequest, timeout: float, verdict: Permit | Denial | None
    ) -> Permit | Denial:
        runtime = current()
        scope, lines, deadline = request.scope, self.state.lines, runtime.now() + timeout
        waiter = Waiter(deadline)

        async def early() -> Permit | None:
            return taken if isinstance(taken := await self._take(request), Permit) else None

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
                                verdict = await self._take(request)
                                left = deadline - runtime.now()
                                if isinstance(verdict, Permit) or not _should_wait(request, verdict, left):
                                    return verdict
                                if _is_tenants_own(verdict):
                                    break
                                await waiter.wait(verdict.wait)
                        await waiter.wait(verdict.wait)  # Out of the shared line, to hold nobody else up.
        if isinstance(verdict, Denial) and verdict.reason == "reserved":
            return verdict
        message = f"passed over: no room under its limits within {timeout:.3g} s"
        raise errors.RateLimitError(message, code="queue_timeout", retryable=False)


async def with_batches(
    denial: Denial, state: State, budget: TenantBudget | None, quote: Quote | None
) -> Denial:
    """Add to a denial whether vendors' batches are its cause. They take hours, where calls take seconds."""
    if denial.reason != "reserved" or budget is None or quote is None:
        return denial
    if (account := await state.account(budget)) is None:
        return denial
    verdict = check_budget(budget, quote, account.spent, account.held, 0)
    is_blocked = isinstance(verdict, Denial) and verdict.reason == "reserved"
    return Denial("reserved", None, batches=account.held) if is_blocked else denial


def _is_tenants_own(denial: Denial) -> bool:
    """Whether other tenants might get a permit where this one did not."""
    return denial.reason in ("spent", "reserved") or (denial.meter is not None and denial.meter.own)


def _should_wait(request: PermitRequest, denial: Denial, timeout: float) -> bool:
    if denial is _NO_CONNECTION:
        return True
    if denial.reason == "reserved":
        # Without `max_tokens` the reservations are our own guesses, and no reason to refuse a call.
        is_elastic = request.quote is not None and request.quote.least < request.quote.most
        return is_elastic and denial.batches is None
    if denial.reason in ("held", "resting", "budget", "unchecked"):
        return False
    wait = denial.wait or 0
    # Tokens may come free early, as estimates are settled. These two cannot.
    if denial.reason in ("requests", "spent") and wait > timeout:
        return False
    meter = denial.meter or (request.scope.meters[0] if request.scope.meters else None)
    if meter is None:
        return request.last_resort and wait <= LONGEST_WAIT
    return request.always_wait or meter.limits.when_full == "wait"


def _error_for(request: PermitRequest, denial: Denial, timeout: float) -> Exception:
    scope, reason = request.scope, denial.reason
    if reason == "resting":
        return Deferred(errors.UnavailableError("passed over: it is resting after failures", code="resting"))
    if reason in _BUDGET_PROBLEMS:
        return budget_error(scope.tenant_budget, request.quote, denial)
    problem = _LIMIT_NAMES[reason]
    if denial.meter is not None and denial.meter.own:
        problem = problem.replace("its", "the tenant's", 1)
    more = f" for {round(denial.wait, 2):g} s more" if denial.wait else ""
    # A retry round must not wait for our own limits for longer than their queue would.
    retryable = denial.meter is None or (denial.wait or 0) <= timeout
    error = errors.RateLimitError(
        f"passed over: {problem}{more}", code=reason, retryable=retryable, retry_after=denial.wait
    )
    return Deferred(error) if reason == "spent" and not scope.meters and not request.last_resort else error


def budget_error(
    budget: TenantBudget | None, quote: Quote | None, denial: Denial
) -> errors.BudgetExceededError:
    tenant = budget.tenant if budget else None
    problem, code = _BUDGET_PROBLEMS[denial.reason], str(denial.reason)
    if denial.batches is not None:
        problem = f"has {_amount(denial.batches)} reserved by batches whose results are not yet collected"
        code = BATCH_RESERVED
    message = f"the budget of tenant {tenant} {problem}"
    wait = denial.wait if denial.reason == "budget" else None
    if denial.reason != "unchecked" and quote is not None and budget is not None:
        tokens, nanos = least = quote.at(quote.least)
        message += f": the call must reserve {_amount(least)}"
        if (budget.tokens is not None and tokens > budget.tokens) or nanos > (budget.nanos or 0):
            message, wait = f"{message}, which is more than the whole budget", None
    return errors.BudgetExceededError(message, tenant=tenant, code=code, retry_after=wait)


def _amount(charge: Charge) -> str:
    dollars = f" or ${charge.nanos / NANOS:.4f}" if charge.nanos else ""
    return f"{charge.tokens} tokens{dollars}"
