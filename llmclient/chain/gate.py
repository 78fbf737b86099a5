"""The gate: every attempt gets a lease here, or a reason why not."""

import contextlib
from collections.abc import Awaitable

import msgspec

from llmclient.chain.plan import LONGEST_WAIT
from llmclient.core import errors
from llmclient.core.runtime import Expired, current
from llmclient.state.interface import NANOS, Claim, Grant, Quote, Refusal, Result, State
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
_NO_CONNECTION = Refusal("concurrency", None)


class Deferred(Exception):
    """The provider belongs at the back of the chain for now."""

    def __init__(self, reason: errors.ProviderError) -> None:
        self.reason = reason


class Ask(msgspec.Struct, frozen=True):
    claim: Claim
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

    async def enter(self, ask: Ask, patience: float) -> Grant:
        """Queue for at most `patience` seconds. Raises `Deferred`, or why it cannot be sent."""
        claim, lines, verdict = ask.claim, self._lines, None
        # Nobody jumps a queue.
        if not lines.open or not (claim.line in lines.open or (claim.line, claim.tenant) in lines.open):
            try:
                verdict = await self._take(ask)
            finally:
                if lines.open and not isinstance(
                    verdict, Grant
                ):  # Someone may wait for the connection it held.
                    lines.wake(claim.line)
        if verdict is None or (isinstance(verdict, Refusal) and _queues(ask, verdict, patience)):
            verdict = await self._queue(ask, patience, verdict)
        if isinstance(verdict, Grant):
            return verdict
        raise _objection(ask, verdict, patience)

    def leave(self, grant: Grant, result: Result) -> None:
        self.state.settle(grant, result)
        if self._lines.open:
            self._lines.wake(grant.claim.line)
            if grant.claim.tenant is not None:
                self._lines.wake((None, grant.claim.tenant))

    def _take(self, ask: Ask) -> Awaitable[Grant | Refusal]:
        if ask.claim.tenant is None:
            return self.state.take(ask.claim, ask.tokens, ask.quote, ask.last_resort)
        return self._take_for_tenant(ask)

    async def _take_for_tenant(self, ask: Ask) -> Grant | Refusal:
        # Tenants wait for a connection here, by turns: in the engine's queue one could crowd out the rest.
        if len(ask.in_flight) >= self._max_connections:
            return _NO_CONNECTION
        ask.in_flight.add(held := object())  # Or a whole flood would pass while a shared state answers.
        try:
            return await self.state.take(ask.claim, ask.tokens, ask.quote, ask.last_resort)
        finally:
            ask.in_flight.discard(held)

    async def _queue(self, ask: Ask, patience: float, verdict: Grant | Refusal | None) -> Grant | Refusal:
        runtime = current()
        claim, lines, deadline = ask.claim, self._lines, runtime.now() + patience
        waiter = Waiter(deadline)

        async def early() -> Grant | None:
            return taken if isinstance(taken := await self._take(ask), Grant) else None

        async def early_if_alone() -> Grant | None:
            return await early() if lines.length(claim.line) <= 1 else None  # No other tenant is passed.

        with contextlib.suppress(Expired):
            async with lines.front((claim.line, claim.tenant), waiter, early_if_alone) as grant:
                if grant is not None:
                    return grant
                with lines.watching((None, claim.tenant), waiter):
                    while True:
                        async with lines.front(claim.line, waiter, early) as grant:
                            if grant is not None:
                                return grant
                            while True:
                                verdict = await self._take(ask)
                                left = deadline - runtime.now()
                                if isinstance(verdict, Grant) or not _queues(ask, verdict, left):
                                    return verdict
                                if _is_own(verdict):
                                    break
                                await waiter.wait(verdict.wait)
                        await waiter.wait(verdict.wait)  # Out of the shared line, to hold nobody else up.
        if isinstance(verdict, Refusal) and verdict.reason == "reserved":
            return verdict
        message = f"passed over: no room under its limits within {patience:.3g} s"
        raise errors.RateLimitError(message, code="queue_timeout", retryable=False)


def _is_own(refusal: Refusal) -> bool:
    """Other tenants may not be refused for this."""
    return refusal.reason in ("spent", "reserved") or (refusal.meter is not None and refusal.meter.own)


def _queues(ask: Ask, refusal: Refusal, patience: float) -> bool:
    if refusal is _NO_CONNECTION:
        return True
    if refusal.reason == "reserved":
        # Without `max_tokens` the reservations are our own guesses, and no reason to refuse a call.
        return ask.quote is not None and ask.quote.least < ask.quote.most
    if refusal.reason in ("held", "resting", "budget", "unchecked"):
        return False
    wait = refusal.wait or 0
    # Tokens may come free early, as estimates are settled. These two cannot.
    if refusal.reason in ("requests", "spent") and wait > patience:
        return False
    meter = refusal.meter or (ask.claim.meters[0] if ask.claim.meters else None)
    if meter is None:
        return ask.last_resort and wait <= LONGEST_WAIT
    return meter.limits.when_full == "wait"


def _objection(ask: Ask, refusal: Refusal, patience: float) -> Exception:
    claim, reason = ask.claim, refusal.reason
    if reason == "resting":
        return Deferred(errors.UnavailableError("passed over: it is resting after failures", code="resting"))
    if reason in _BUDGET_PROBLEMS:
        message = f"the budget of tenant {claim.tenant} {_BUDGET_PROBLEMS[reason]}"
        wait = refusal.wait if reason == "budget" else None
        if reason != "unchecked" and ask.quote is not None and (purse := claim.purse) is not None:
            tokens, nanos = ask.quote.at(ask.quote.least)
            message += f": the call must reserve {tokens} tokens" + (
                f" or ${nanos / NANOS:.4f}" if nanos else ""
            )
            if (purse.tokens is not None and tokens > purse.tokens) or nanos > (purse.nanos or 0):
                message, wait = f"{message}, which is more than the whole budget", None
        return errors.BudgetExceededError(message, tenant=claim.tenant, code=reason, retry_after=wait)
    problem = _LIMIT_NAMES[reason]
    if refusal.meter is not None and refusal.meter.own:
        problem = problem.replace("its", "the tenant's", 1)
    more = f" for {round(refusal.wait, 2):g} s more" if refusal.wait else ""
    # A retry round must not wait for our own limits for longer than their queue would.
    retryable = refusal.meter is None or (refusal.wait or 0) <= patience
    error = errors.RateLimitError(
        f"passed over: {problem}{more}", code=reason, retryable=retryable, retry_after=refusal.wait
    )
    return Deferred(error) if reason == "spent" and not claim.meters and not ask.last_resort else error
