"""The state machine that takes one operation through a chain of providers.

A `Run` is the one owner of the plan, the open attempt and the state. Nothing else changes them.

    CHOOSING ──content──▶ READING ──whole reply──▶ FINISHING ──result──▶ CLOSED
        ▲                    │                         │
        └────── failure ─────┴─────────────────────────┘

- CHOOSING asks the plan who is next, gets a permit, sends, and reads up to the first content. It repeats that
  until an attempt has content, and raises when nobody is left.
- READING reads on, and hands the events to the caller of a stream.
- FINISHING has the operation make its result of the whole reply. If the turn has only paused, it leads back
  to CHOOSING instead, so that each further request passes the limits and the budget, and may fall back.

An attempt may fail in any of the three. `recovery.after_failure` then says whom to blame, when to ask that
provider again and what the caller sees. `close` leads from any state to CLOSED.

With hedging, CHOOSING has several attempts open at once, each in a lane. The first to have content wins.

Two rules keep cancellation safe. No cancel scope or task stays open between two calls of `advance`, since the
caller's own code runs there. And an attempt lets go of its permit and its socket without an `await`.
"""

import contextlib
import enum
import functools
import math
from collections import deque
from copy import copy
from typing import TYPE_CHECKING, Generic, TypeVar

from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.callbacks import notify_caller
from llmclient.chain import charges
from llmclient.chain.call import Watch
from llmclient.chain.exchange import COMPLETE, Exchange
from llmclient.chain.gate import Deferred, PermitRequest
from llmclient.chain.operation import AttemptFailed, Operation, PreparedRequest
from llmclient.chain.plan import Plan
from llmclient.chain.recovery import OnInterrupt, Situation, Step, after_failure
from llmclient.core.events import Event, RestartEvent
from llmclient.core.response import NO_USAGE, Attempt, Outcome
from llmclient.errors import (
    BudgetExceededError,
    ClientClosedError,
    LlmError,
    ProviderError,
    ProviderTimeoutError,
    UnsupportedError,
)
from llmclient.state.interface import AttemptResult, AttemptScope, Permit, log
from llmclient.targets.target import Deadlines, Target
from llmclient.tenants.access import Access

if TYPE_CHECKING:
    import anyio

T = TypeVar("T")

_UNWINDING_SECONDS = 1.0  # A caller's own function may be slow to notice that it is cancelled.
_ENDINGS = {"lost": "closed: another provider had content first", "cancelled": "closed by the caller"}


class State(enum.Enum):
    CHOOSING = enum.auto()
    READING = enum.auto()
    FINISHING = enum.auto()
    CLOSED = enum.auto()


CHOOSING, READING, FINISHING, CLOSED = State


class Run(Generic[T]):
    """One operation, whole or streamed. `targets` narrows the call's chain to some of its providers."""

    result: T | None = None
    failure: LlmError | None = None  # A copy of what ended a stream: the error itself would keep this alive.
    exchange: Exchange | None = None  # The attempt that is being read.
    shown = False  # The caller has been given some of that attempt's content.

    _plan: Plan
    _runtime: runtime.Runtime | None = None  # Until the run has started.
    _watch: Watch | None = None
    _interrupted = False  # The caller has been given content of an attempt that failed.
    _shown_before_pause = False  # The caller has been given content of the turn that is being resumed.
    _restart: LlmError | None = None  # Owed to the caller before the next content.
    _lanes = 0  # The attempts that are being opened at once.
    _has_winner = False
    _agent_asked = False  # An agent gateway has the request, or is about to, and may run its tools for it.
    _deferred: tuple[tuple[Target, Attempt], ...] = ()  # Skipped so far, unless they are asked after all.
    _last_failure: tuple[Target, Attempt] | None = None  # For the log, once it is known who is next.
    _choosing: "anyio.CancelScope | None" = None  # Lets another task stop a stream's wait for first content.
    _choosing_ended: runtime.ThreadSafeEvent | None = None

    def __init__(self, operation: Operation[T], targets: list[Target] | None = None) -> None:
        self.operation = operation
        self.state = CHOOSING
        self.ready: deque[Event] = deque()  # Events that the caller of a stream has not yet taken.
        self.on_interrupt: OnInterrupt = operation.call.policy.get("on_interrupt", "raise")
        self._call = operation.call
        self._targets = targets
        self._advancing = False

    @property
    def closed(self) -> bool:
        return self.state is CLOSED

    async def complete(self) -> T:
        """Return the result of an operation that does not stream, or raise its error."""
        await self.advance()
        return self.result  # type: ignore[return-value]

    async def advance(self) -> None:
        """Go on until there are events in `ready`, or the run is closed."""
        if self._advancing:
            raise second_reader()
        try:
            self._advancing = True
            while self.state is not CLOSED:
                exchange = self.exchange
                try:
                    if exchange is None:
                        await (self._choose_unless_closed() if self.operation.streaming else self._choose())
                    elif self.state is READING:
                        await exchange.read()
                    else:
                        await self._finish(exchange)
                except AttemptFailed as failed:
                    error = failed.error
                else:
                    if self._take_events():
                        return
                    continue
                self._recover(error)  # Out here, so that what it raises has no context.
        except BaseException as error:
            self.close(error)
            if isinstance(error, ClientClosedError) and (self.shown or self._shown_before_pause):
                raise self._interruption(ProviderError(str(error), code="closed")) from error
            if self.operation.streaming and isinstance(error, LlmError):
                self.failure = copy(error)
            raise
        finally:
            self._advancing = False
        self.close()

    def close(self, error: BaseException | None = None) -> bool:
        """End the run at once, and say whether that cut an attempt short."""
        self.state = CLOSED
        exchange, self.exchange = self.exchange, None
        if exchange is not None:
            if self.shown:
                self.operation.keep_partial(exchange)
            self._give_up(exchange, "cancelled")
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.end(self.result, error)
        return exchange is not None

    async def aclose(self) -> None:
        """As `close`, from any task, and wait until the socket is closed."""
        if self._choosing is not None:  # The reader holds the attempts, and closes them as it is cancelled.
            self.state = CLOSED
            if self._choosing_ended is None:
                self._choosing_ended = runtime.ThreadSafeEvent()
                self._choosing.cancel()
                with runtime.cancel_scope(runtime.current().now() + _UNWINDING_SECONDS):
                    await self._choosing_ended.wait()
        elif self.close():
            await runtime.sleep(0)  # The loop closes the socket on its next turn.

    def abandon(self) -> None:
        """As `close`, from the garbage collector, which may interrupt any code in any thread."""
        if self.exchange is not None and self._runtime is not None:
            self._runtime.call_soon(self.close)

    # CHOOSING

    async def _choose_unless_closed(self) -> None:
        try:
            with runtime.cancel_scope() as self._choosing:
                await self._choose()
        finally:
            self._choosing = None
            if self._choosing_ended is not None:
                self._choosing_ended.set()

    async def _choose(self) -> None:
        """Go through the chain, round after round, until an attempt has content."""
        loop = self._runtime or await self._start()
        self._has_winner = False
        while (
            exchange := await (
                self._try_round(loop) if self.operation.hedge_after is None else self._race(loop)
            )
        ) is None:
            wait = self._plan.next_round(loop.now(), self._call.deadline)
            if wait is None:
                error = self._plan.error()
                error.attempts = tuple(self._call.attempts)
                raise self._interruption(error) if self._interrupted else error
            await runtime.sleep(wait)
        self.exchange = exchange
        if self.state is CHOOSING:
            self.state = READING

    async def _start(self) -> runtime.Runtime:
        call, operation, loop = self._call, self.operation, runtime.current()
        if call.services.observer is not None:
            self._watch = call.services.observer(operation)
        targets = self._targets or call.chain.order()
        await call.check_setup(
            [target for target in targets if not operation.why_not(target)], operation.billed
        )
        call.start_clock(loop.now())
        self._runtime, self._plan = loop, Plan.of(targets, call.services.retries)
        return loop

    async def _race(self, loop: runtime.Runtime) -> Exchange | None:
        from llmclient.chain.hedge import race

        def give_up(exchange: Exchange) -> None:
            self._give_up(exchange, "lost" if self._has_winner else "cancelled")

        return await race(
            lambda: self._try_round(loop), self.operation.hedge_after or 0, self._plan.has_next, give_up
        )

    async def _try_round(self, loop: runtime.Runtime) -> Exchange | None:
        """Try this round's providers in turn. A hedge takes no resting one while another lane is open."""
        self._lanes += 1
        try:
            while (step := self._plan.next(last_resort=self._lanes == 1)) is not None:
                target, last_resort = step
                try:
                    exchange = await self._try_target(loop, target, last_resort)
                except BudgetExceededError as error:
                    self._plan.put_back(target)
                    if self._lanes > 1:  # No room for a hedge is no reason to give up the open attempt.
                        return None
                    error.attempts = tuple(self._call.attempts)
                    self.operation.explain(error)
                    raise
                except BaseException:
                    self._plan.put_back(target)  # It lost a race, and the winner may yet fail.
                    raise
                if exchange is not None:
                    self._has_winner = True
                    return exchange
            return None
        finally:
            self._lanes -= 1

    async def _try_target(self, loop: runtime.Runtime, target: Target, last_resort: bool) -> Exchange | None:
        """Give an attempt that has content, or None if this provider was skipped or failed."""
        call, operation, share = self._call, self.operation, target.share
        if share is not None:
            share.queued.add(self)
        try:
            if (why := operation.why_not(target)) is not None:
                raise UnsupportedError(f"passed over: {why}", code="unsupported")
            access = call.access(target)
            engines = call.services.engines if access.is_trusted else call.services.guarded_engines
            engine = target.provider.engine or engines.peek(loop) or await engines.open(loop)
            if operation.needs_staging:
                access = await operation.stage(access, functools.partial(self._rehearse, access, last_resort))
            exchange = await self._admit(loop, access, last_resort)
        except Deferred as deferred:
            self._deferred += ((target, self._skipped(target, deferred.reason)),)
            self._plan.defer(target)
            return None
        except ProviderError as error:
            self._skip(loop, target, error)
            return None
        finally:
            if share is not None:
                share.queued.discard(self)
        try:
            if share is not None:
                share.use()
            if self._deferred or self._last_failure is not None:
                self._announce(target, last_resort)
            await exchange.open(engine, self._watch)
        except AttemptFailed as failed:
            self._fail(loop, exchange, failed.error, shown=False)
            return None
        except BaseException:
            self._give_up(exchange, "lost" if self._has_winner else "cancelled")
            raise
        return exchange

    async def _rehearse(self, access: Access, last_resort: bool) -> None:
        """Raise if the request is one that cannot be sent or paid for. This uses none of a rate limit."""
        wanted = self._permit_request(access, self.operation.prepare(access), last_resort)
        timeout = min(self._call.deadline - runtime.current().now(), access.target.deadlines.plain)
        gate, unmetered = self._call.services.gate, replace(wanted.scope, meters=())
        permit = await gate.enter(replace(wanted, scope=unmetered), timeout)
        gate.leave(permit, AttemptResult("neutral", 0))

    async def _admit(self, loop: runtime.Runtime, access: Access, last_resort: bool) -> Exchange:
        """Prepare the request, and wait for a permit to send it."""
        call, operation, target, gate = self._call, self.operation, access.target, self._call.services.gate
        if (left := call.deadline - loop.now()) <= 0:
            raise call.out_of_time()
        request = operation.prepare(access)
        deadlines: Deadlines = target.deadlines.under(call.options.get("timeout"))
        wanted = self._permit_request(access, request, last_resort)
        timeout = left if call.waits_for_room else min(left, deadlines.for_queue(operation.streaming))
        permit = await (
            gate.enter(wanted, timeout) if left == math.inf else self._enter_in_time(wanted, timeout)
        )
        try:
            if operation.has_effects and target.quirks["runs_tools"]:
                if self._agent_asked:  # A second run could repeat a refund or an email.
                    message = "passed over: an agent gateway may already have run its tools for this call"
                    raise ProviderError(message, code="already_delivered")
                self._agent_asked = True
            if wanted.quote is not None and permit.allowance < wanted.quote.most:
                request = operation.prepare(access, permit.allowance)
            return Exchange(loop, operation, access, request, permit, deadlines)
        except BaseException:
            gate.leave(permit, AttemptResult("neutral", 0))
            raise

    async def _enter_in_time(self, wanted: PermitRequest, timeout: float) -> Permit:
        """A queue keeps to the call's deadline by itself, but a shared state that hangs does not."""
        with contextlib.suppress(runtime.Expired):
            return await runtime.within(
                self._call.deadline + 0.05, self._call.services.gate.enter(wanted, timeout)
            )
        raise self._call.out_of_time()

    def _permit_request(self, access: Access, request: PreparedRequest, last_resort: bool) -> PermitRequest:
        operation, target = self.operation, access.target
        scope = scope_for(access.scope, operation.name)
        if not operation.billed:
            scope = replace(scope, tenant_budget=None)
        tokens, quote = 0, None
        counts_tokens = scope.meters and any(meter.limits.tokens_per_minute for meter in scope.meters)
        if counts_tokens or scope.tenant_budget is not None:  # Measuring a long prompt takes time.
            estimate = operation.estimate(access, request)
            tokens = estimate.likely_tokens if counts_tokens else 0
            if scope.tenant_budget is not None:
                quote = charges.quote(estimate, target.price_source, scope.tenant_budget)
        return PermitRequest(scope, tokens, quote, last_resort, target.in_flight, self._call.waits_for_room)

    # READING and FINISHING

    def _take_events(self) -> bool:
        """Move the attempt's new events to `ready`, and say whether the caller of a stream has any."""
        exchange = self.exchange
        if exchange is None or self.state is CLOSED:
            return False
        if exchange.phase is COMPLETE:
            self.state = FINISHING
        report = exchange.report
        if not self.operation.streaming:
            report.events.clear()
        # Until there is content, a gateway's own events are held back: another provider may yet answer.
        if not (report.events and report.has_content):
            return False
        if not self.shown:
            self._commit()
        self.ready.extend(report.events)
        report.events.clear()
        return True

    def _commit(self) -> None:
        self.shown = True
        if self._watch is not None:
            self._watch.content()
        if self._restart is not None:
            self.ready.append(RestartEvent(self._restart))
            self._restart = None

    async def _finish(self, exchange: Exchange) -> None:
        operation = self.operation
        await exchange.drain()
        if self.state is not CLOSED and operation.resumes(exchange):
            return self._pause(exchange)
        result = await operation.finish(exchange)
        if self.state is CLOSED:  # By another task, meanwhile.
            return
        self.exchange, self.state = None, CLOSED
        self._record(exchange.target, exchange.close("answered", None, "healthy"))
        self.result = operation.answered(exchange, result)
        if operation.streaming:
            self._commit()
            self.ready.extend([*exchange.report.events, operation.last_event(self.result)])

    def _pause(self, exchange: Exchange) -> None:
        if self.shown:
            self._interrupted = self._shown_before_pause = True
        self.exchange, self.shown, self.state = None, False, CHOOSING
        self._record(exchange.target, exchange.close("paused", None, "healthy"))
        self._plan.ask_next(exchange.target)

    # Failures

    def _recover(self, error: LlmError) -> None:
        """Close the attempt that was being read, and raise unless the run goes on."""
        exchange, shown, loop = self.exchange, self.shown, self._runtime
        if exchange is None or loop is None:  # Another task closed the run, and that is what broke the read.
            return
        is_refused = exchange.phase is COMPLETE  # And with it, all that came before a pause.
        if shown := shown or (is_refused and self._shown_before_pause):
            self._interrupted = True
            self.operation.keep_partial(exchange)
        self.exchange, self.shown, self.state = None, False, CHOOSING
        match self._fail(loop, exchange, error, shown).caller_sees:
            case "raise":
                raise self._interruption(error)
            case "restart":
                self._restart, self._shown_before_pause = error, False
                self.operation.start_afresh()
            case "nothing" if is_refused:
                self.operation.start_afresh()
            case "continue":
                self.operation.continue_from_partial()

    def _fail(self, loop: runtime.Runtime, exchange: Exchange, error: LlmError, shown: bool) -> Step:
        operation, target = self.operation, exchange.target
        may_have_run_tools = False
        if operation.has_effects and target.quirks["runs_tools"]:
            may_have_run_tools = self._agent_asked = exchange.was_taken_on
        if may_have_run_tools and isinstance(error, ProviderError):
            error.retryable = False
        timed_out_unsent = isinstance(error, ProviderTimeoutError) and not exchange.was_delivered
        situation = Situation(
            callers_timeout=exchange.callers_timeout,
            stalled_on_tenants_key=(
                timed_out_unsent
                and exchange.access.paid_by == "tenant"
                and getattr(error, "code", "") != "connect_timeout"
            ),
            may_have_run_tools=may_have_run_tools,
            amended=operation.amend(exchange, error),
            shown=shown,
            can_continue=shown and exchange.phase is not COMPLETE and operation.can_continue(exchange),
            on_interrupt=self.on_interrupt,
        )
        step = after_failure(error, situation)
        attempt = exchange.close("failed", error, step.blame)
        self._record(target, attempt)
        self._last_failure = target, attempt
        self._plan.failed(target, error, step.ask_again, loop.now())
        return step

    def _skip(self, loop: runtime.Runtime, target: Target, error: ProviderError) -> None:
        attempt = self._skipped(target, error)
        self._announce(None, False)
        self._record(target, attempt)
        self._plan.failed(target, error, after_failure(error, Situation()).ask_again, loop.now(), sent=False)
        if isinstance(error, UnsupportedError):
            self._last_failure = target, attempt

    def _give_up(self, exchange: Exchange, outcome: Outcome) -> None:
        error = ProviderError(_ENDINGS[outcome], provider=exchange.target.name, code=outcome)
        self._record(exchange.target, exchange.close(outcome, error, "neutral"))

    def _interruption(self, cause: LlmError) -> LlmError:
        error = self.operation.interruption(cause)
        error.attempts = tuple(self._call.attempts)
        return error

    # The record

    def _skipped(self, target: Target, error: ProviderError) -> Attempt:
        error.provider = target.name
        error.__context__ = error.__traceback__ = None
        call = self._call
        tenant = call.tenant.id if call.tenant else None
        return Attempt(
            target.name,
            target.provider.model,
            0.0,
            error,
            NO_USAGE,
            "skipped",
            tenant,
            call_id=call.id,
            metadata=call.metadata,
        )

    def _record(self, target: Target, attempt: Attempt) -> None:
        self._call.attempts.append(attempt)
        if self._watch is not None:
            self._watch.attempt(target, attempt)
        if (on_attempt := self._call.services.on_attempt) is not None and self._runtime is not None:
            notify_caller("on_attempt", self._runtime, on_attempt, attempt)

    def _announce(self, target: Target | None, last_resort: bool) -> None:
        """Record the providers that were stepped over to reach this one, and log a fallback."""
        for skipped, attempt in () if last_resort else self._deferred:
            self._record(skipped, attempt)
        self._deferred = ()
        if target is None or self._last_failure is None:
            return
        (failed, attempt), self._last_failure = self._last_failure, None
        if failed is not target:
            # Not the error's text, in which a provider may quote the prompt.
            status = getattr(attempt.error, "status", None)
            why = type(attempt.error).__name__ + (f", HTTP {status}" if status else "")
            log.warning("falling back from %s to %s: %s", failed.scope.label, target.scope.label, why)


def scope_for(scope: AttemptScope, operation: str) -> AttemptScope:
    """Each kind of call has its own health: a model that cannot embed may still chat. Limits are shared."""
    if operation == "generate":  # Its keys in Redis are part of the stored format.
        return scope
    endpoint, credential = codec.digest(scope.endpoint, operation), codec.digest(scope.credential, operation)
    return replace(scope, endpoint=endpoint, credential=credential)


def second_reader() -> LlmError:
    return LlmError("another task or thread is reading this stream")
