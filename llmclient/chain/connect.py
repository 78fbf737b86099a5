"""The one loop over the plan and the gate, which ends with an attempt that has content."""

import contextlib
import math
from collections.abc import Awaitable, Callable

import msgspec

from llmclient.callbacks import notify_caller
from llmclient.chain import estimates
from llmclient.chain.call import Call
from llmclient.chain.exchange import Exchange, out_of_time
from llmclient.chain.gate import Deferred, Gate, PermitRequest
from llmclient.chain.lease import Lease
from llmclient.chain.plan import Plan
from llmclient.chain.watch import Observer, Watch
from llmclient.core.response import NO_USAGE, Attempt, Outcome
from llmclient.errors import BudgetExceededError, LlmError, ProviderError, UnsupportedError
from llmclient.runtime import Expired, Runtime, sleep, within
from llmclient.state.interface import AttemptResult, AttemptScope, Permit, log
from llmclient.targets.target import Target
from llmclient.translate.refusals import amend
from llmclient.translate.request import Request
from llmclient.transport.engines import Engines

_ENDINGS = {"lost": "closed: another provider had content first", "cancelled": "closed by the caller"}


class Services(msgspec.Struct, frozen=True):
    """What a client's calls share."""

    gate: Gate
    engines: Engines
    guarded_engines: Engines  # For the URLs of a tenant's own chain.
    retries: int
    on_attempt: Callable[[Attempt], object] | None
    observer: Observer | None


class Connector:
    _deferred: tuple[tuple[Target, Attempt], ...] = ()
    _last_failure: Attempt | None = None
    _last_failed: Target | None = None
    _agent_asked = False  # An agent gateway has the request, or is about to, and may run its tools for it.

    def __init__(
        self, services: Services, call: Call, targets: list[Target], watch: Watch | None, runtime: Runtime
    ) -> None:
        self._watch = watch
        self._lanes = 0
        self._decided = False  # A hedged race has its winner.
        self.runtime = runtime
        self.began = self.runtime.now()
        self.plan = Plan.of(targets, services.retries)
        self._services = services
        self._call = call
        self._deadline: float = self.began + call.policy.get("total_timeout", math.inf) - call.spent

    async def connect(self) -> Exchange:
        """Raises the call's error when nobody is left."""
        delay = self._call.policy.get("hedge_after")
        self._decided = False
        while True:
            exchange = await (self._open_next() if delay is None else self._race(delay))
            if exchange is not None:
                return exchange
            wait = self.plan.next_round(self.runtime.now(), self._deadline)
            if wait is None:
                raise self.plan.error()
            await sleep(wait)

    def close(self, exchange: Exchange, outcome: Outcome, error: LlmError | None = None) -> Attempt:
        if outcome in _ENDINGS:
            error = ProviderError(_ENDINGS[outcome], provider=exchange.target.name, code=outcome)
        attempt = exchange.close(outcome, error)
        self.record(exchange.target, attempt)
        return attempt

    def fail(self, exchange: Exchange, error: LlmError) -> None:
        """Close a failed attempt, and decide whether and when its target is asked again."""
        target = exchange.target
        self._last_failed, self._last_failure = target, self.close(exchange, "failed", error)
        if target.quirks["runs_tools"] and self._call.operation == "chat":
            self._agent_asked = exchange.may_have_run()
            if self._agent_asked and isinstance(error, ProviderError):
                error.retryable = False
                return self.plan.failed(target, error, self.runtime.now())
        self.plan.failed(target, error, self.runtime.now())
        if isinstance(error, ProviderError) and (quirks := amend(exchange.request, error)):
            self._call.amended[target] = quirks
            self.plan.again(target)

    def record(self, target: Target, attempt: Attempt) -> None:
        self.plan.attempts.append(attempt)
        if self._watch is not None:
            self._watch.attempt(target, attempt)
        if (on_attempt := self._services.on_attempt) is not None:
            notify_caller("on_attempt", self.runtime, on_attempt, attempt)

    async def _race(self, delay: float) -> Exchange | None:
        from llmclient.chain.hedge import race

        return await race(self._open_next, delay, self.plan.has_next, self._give_up)

    def _give_up(self, exchange: Exchange) -> None:
        self.close(exchange, "lost" if self._decided else "cancelled")

    async def _open_next(self) -> Exchange | None:
        """Go through this round. A hedge takes no resting provider while another attempt is open."""
        self._lanes += 1
        try:
            while (step := self.plan.next(last_resort=self._lanes == 1)) is not None:
                target, last_resort = step
                try:
                    exchange = await self._open(target, last_resort)
                except BudgetExceededError as error:
                    self.plan.put_back(target)
                    if self._lanes > 1:  # No room for a hedge is no reason to give up the open attempt.
                        return None
                    error.attempts = tuple(self.plan.attempts)
                    raise
                except BaseException:
                    self.plan.put_back(target)  # It lost a race, and the winner may yet fail.
                    raise
                if exchange is not None:
                    self._decided = True
                    return exchange
            return None
        finally:
            self._lanes -= 1

    async def _open(self, target: Target, last_resort: bool) -> Exchange | None:
        call, running, services = self._call, self.runtime, self._services
        engines = services.guarded_engines if call.roster.untrusted else services.engines
        own = target.provider.engine
        engine = (engines.peek(running) or await engines.open(running)) if own is None else own
        if (share := target.share) is not None:
            share.queued.add(self)
        try:
            if (left := self._deadline - running.now()) <= 0:
                raise out_of_time(call)
            access = call.access(target)
            translation = call.translate(target)
            ask = self._ask(target, access.scope, translation.request, last_resort)
            deadlines = call.deadlines(target)
            entry = services.gate.enter(ask, min(left, deadlines.for_queue(call.live)))
            permit = await (entry if left == math.inf else self._in_time(entry))
            if translation.request.quirks["runs_tools"] and call.operation == "chat":
                self._claim_agent(permit)
        except Deferred as deferred:
            self._deferred += ((target, self._skipped(target, deferred.reason)),)
            self.plan.defer(target)
            return None
        except ProviderError as error:
            self._pass_over(target, error)
            return None
        finally:
            if share is not None:
                share.queued.discard(self)
        try:
            if ask.quote is not None and permit.allowance < ask.quote.most:
                translation = call.translate(target, permit.allowance)
            lease = Lease(services.gate, permit)
            exchange = Exchange(running, lease, call, target, access, translation, deadlines, self._deadline)
        except BaseException:
            services.gate.leave(permit, AttemptResult("neutral", 0))
            raise
        try:
            if target.share is not None:
                target.share.use()
            if self._deferred or self._last_failure is not None:
                self._announce(target, last_resort)
            await exchange.open(engine, self._watch)
        except BaseException:
            self._give_up(exchange)
            raise
        if exchange.failure is None or exchange.draft.has_content:
            return exchange
        self.fail(exchange, exchange.failure)
        return None

    def _claim_agent(self, permit: Permit) -> None:
        """One agent gateway gets a call, once: a second run could repeat a refund or an email."""
        if self._agent_asked:
            self._services.gate.leave(permit, AttemptResult("neutral", 0))
            message = "passed over: an agent gateway may already have run its tools for this call"
            raise ProviderError(message, code="already_delivered")
        self._agent_asked = True

    async def _in_time(self, entry: Awaitable[Permit]) -> Permit:
        """A queue keeps to the call's deadline by itself, but a shared state that hangs does not."""
        with contextlib.suppress(Expired):
            return await within(self._deadline + 0.05, entry)
        raise out_of_time(self._call)

    def _ask(self, target: Target, scope: AttemptScope, request: Request, last_resort: bool) -> PermitRequest:
        tokens, quote = 0, None
        if scope.meters and any(meter.limits.tokens_per_minute for meter in scope.meters):
            tokens = estimates.likely_tokens(request)
        if scope.tenant_budget is not None:
            quote = estimates.quote(request, target, scope.tenant_budget, self._call.is_open_ended(target))
        return PermitRequest(scope, tokens, quote, last_resort, target.in_flight)

    def _skipped(self, target: Target, error: ProviderError) -> Attempt:
        error.provider = target.name
        error.__context__ = error.__traceback__ = None
        tenant = self._call.tenant.id if self._call.tenant else None
        return Attempt(target.name, target.provider.model, 0.0, error, NO_USAGE, "skipped", tenant)

    def _pass_over(self, target: Target, error: ProviderError) -> None:
        attempt = self._skipped(target, error)
        self._announce(None, False)
        self.record(target, attempt)
        self.plan.failed(target, error, self.runtime.now(), asked=False)
        if isinstance(error, UnsupportedError):
            self._last_failed, self._last_failure = target, attempt

    def _announce(self, target: Target | None, last_resort: bool) -> None:
        """Record the providers that were stepped over to reach this one, and log a fallback."""
        if self._deferred:
            for skipped, attempt in () if last_resort else self._deferred:
                self.record(skipped, attempt)
            self._deferred = ()
        if target is None:
            return
        if (failure := self._last_failure) is not None and self._last_failed is not target:
            # Not the error's text, in which a provider may quote the prompt.
            status = getattr(failure.error, "status", None)
            why = type(failure.error).__name__ + (f", HTTP {status}" if status else "")
            log.warning(
                "falling back from %s (%s) to %s: %s",
                failure.provider,
                failure.model,
                target.scope.label,
                why,
            )
        self._last_failure = None
