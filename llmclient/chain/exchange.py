"""One attempt on the wire. It owns its connection, its timeouts and its permit until it is closed.

    WAITING ──content──▶ RECEIVING ──closing event──▶ COMPLETE

`open` and `read` raise `AttemptFailed`. If a chunk brings content and then a failure, the content comes
first: that call returns, and the next `read` raises. `close` never waits, so a cancellation leaks nothing.
"""

import contextlib
import enum
import time
from typing import Any

from llmclient import codec
from llmclient.chain import charges
from llmclient.chain.call import Watch
from llmclient.chain.operation import AttemptFailed, Operation, PreparedRequest, ReplyDecoder
from llmclient.chain.recovery import Blame
from llmclient.core.http import Authorizer, Engine, Headers, HttpReply, HttpRequest, header_text
from llmclient.core.prices import Bill
from llmclient.core.response import Attempt, Outcome
from llmclient.core.secrets import scrub, secrets_in
from llmclient.errors import (
    BillingError,
    ClientClosedError,
    InvalidResponseError,
    LlmError,
    ProviderError,
    ProviderTimeoutError,
)
from llmclient.framing import MAX_FRAME, too_large
from llmclient.providers.failures import unless_echoed
from llmclient.providers.headers import reported_cost, request_id, spent_for
from llmclient.providers.report import ReplyReport
from llmclient.runtime import Expired, Runtime, within
from llmclient.state.interface import AttemptResult, Charge, Permit
from llmclient.targets.keys import ask_for_key
from llmclient.targets.target import Deadlines
from llmclient.tenants.access import Access
from llmclient.transport.deadline import read_timer

_ERROR_BYTES = 1024 * 1024
_ERROR_SECONDS = 2.0  # For an error's body. Its status is enough to go on.
_TAIL_SECONDS = 0.1  # For the end of a body after its closing event, so that the connection can be reused.
_MESSAGE_LENGTH = 2000
_LONGEST_HOLD = 86_400.0  # No quota lasts longer, and one wrong header must not end a provider for good.
_TIMEOUTS = ("no content within {:g} s", "no more content for {:g} s", "no whole answer within {:g} s")
_UNWATCHED = contextlib.nullcontext()
_NO_REPLY = ReplyReport()  # Nothing is ever added to it.
_FREE = Charge()


class Phase(enum.Enum):
    WAITING = enum.auto()
    RECEIVING = enum.auto()
    COMPLETE = enum.auto()


WAITING, RECEIVING, COMPLETE = Phase


class Exchange:
    decoder: ReplyDecoder  # From when a 2xx reply has begun.

    def __init__(
        self,
        runtime: Runtime,
        operation: Operation[Any],
        access: Access,
        request: PreparedRequest,
        permit: Permit,
        deadlines: Deadlines,
    ) -> None:
        self.phase = WAITING
        self.access = access
        self.target = access.target
        self.request = request
        self.report = _NO_REPLY
        self.callers_timeout = False  # It ran out of less time than the client usually allows.
        self._runtime, self.now = runtime, runtime.now
        self._operation = operation
        self._permit: Permit | None = permit  # None once it has been given back.
        self._sent: HttpRequest | None = None
        self._reply: HttpReply | None = None
        self._pending_failure: ProviderError | None = None
        self._body_ended = False
        self._held_bytes = 0
        self._secrets = access.secrets() + request.secrets
        self._connect_timeout = deadlines.connect
        self._timeouts = deadlines.waits(operation.streaming, operation.hedge_after is not None)
        # What is left of two of those. They run only while we read, so a slow consumer costs nothing.
        self._content_left, self._idle_timeout, self._attempt_left = self._timeouts
        self._call_deadline = operation.call.deadline
        self._began = self.now()
        self._timer = read_timer(runtime)
        self.target.in_flight.add(self)

    async def open(self, engine: Engine, watch: Watch | None) -> None:
        """Send the request, and read up to the first content."""
        key, timer = self.access.key, self._timer
        timer.deadline = self._deadline(self._began)
        try:
            if isinstance(key, Authorizer):
                await within(timer.deadline, key.authorize(sent := self._with_headers(None)))
                self._secrets += secrets_in(sent.headers)
            else:
                if callable(key):
                    key = await ask_for_key(key, self._restart_clock, self.access.paid_by == "tenant")
                sent = self._with_headers(key)
            # Trace headers are added after a signature, which an instrumentor would break by changing them.
            with timer, _UNWATCHED if watch is None else watch.sending(self.access, sent.headers):
                reply = self._reply = await engine.send(sent)
        except Expired:
            raise self.failure(self._timeout(timer.deadline)) from None
        except ProviderError as error:
            raise self.failure(error) from None
        if (seconds := spent_for(reply.headers)) and self._permit is not None:
            self._operation.call.services.gate.state.pause(self._permit.scope, seconds)
        self._spend(self.now() - self._began)
        if not 200 <= reply.status < 300:
            body = await self._read_rest(_ERROR_SECONDS)
            raise self.failure(
                unless_echoed(self.target.provider.error(reply.status, reply.headers, body), sent.body)
            )
        self.decoder = self._operation.decoder(self.target, self.request)
        self.report = self.decoder.report
        while self.phase is WAITING:
            await self.read()

    async def read(self) -> None:
        """Read and decode until there is content, an event or an end. The events are in `report.events`."""
        if self._pending_failure is not None:
            raise self.failure(self._pending_failure)
        reply, report, timer = self._reply, self.report, self._timer
        assert reply is not None
        began = now = self.now()
        deadline = timer.deadline = self._deadline(began)
        try:
            while now < deadline:  # The timer gets no turn while bytes keep coming.
                with timer:
                    chunk = await reply.read()
                try:
                    self.decoder.feed(chunk)
                except ProviderError as error:
                    return self._fail_after_events(error)
                if report.progressed or self._has_news(chunk):
                    break
                now = self.now()
            else:
                raise Expired
        except Expired:
            return self._connection_failed(self._timeout(deadline))
        except ProviderError as error:
            return self._connection_failed(error)
        self._spend(self.now() - began)
        if report.progressed:
            report.progressed = False
            self.phase, self._content_left = RECEIVING, self._idle_timeout
        if self.decoder.ended:
            self.phase, self._body_ended = COMPLETE, not chunk

    async def drain(self) -> None:
        """Read what follows the closing event, so that the connection can be used again."""
        if not self._body_ended:
            with contextlib.suppress(ClientClosedError):  # The answer is whole all the same.
                await self._read_rest(_TAIL_SECONDS)

    def release(self) -> None:
        """Give back the permit of a complete attempt, before code that may itself call this provider."""
        self.close("answered", None, "healthy")

    def close(self, outcome: Outcome, error: LlmError | None, blame: Blame) -> Attempt:
        """Let go of everything, and give the attempt's record."""
        target, report, operation = self.target, self.report, self._operation
        is_free = self._was_free(outcome, error)
        billed = report.cost
        if billed is None and self._reply is not None:
            billed = reported_cost(self._reply.headers)
        most_used = None
        if operation.billed and not is_free and not charges.is_counted(report):
            most_used = charges.most_used(operation.estimate(self.access, self.request), report)
        estimate = most_used if error is not None and billed is None else None
        bill = Bill(
            target.price_source,
            report.model,
            time.time(),
            billed,
            report.hour_write_tokens,
            estimate,
            report.service_tier,
        )
        if (permit := self._permit) is not None:
            self._permit = None
            self._timer.close()
            if self._reply is not None:  # First, so that whoever is let in next finds the connection idle.
                self._reply.close()
            target.in_flight.discard(self)
            budget = permit.scope.tenant_budget
            charge = (
                _FREE
                if is_free or budget is None
                else charges.charge(budget, most_used or report.usage, bill)
            )
            tokens = 0 if is_free else report.usage.total_tokens
            operation.call.services.gate.leave(
                permit, _result(error, blame, tokens and max(0, tokens), charge)
            )
        latency_ms = (self.now() - self._began) * 1000
        tenant, paid_by = self.access.scope.tenant, self.access.paid_by
        return Attempt(
            target.name,
            target.provider.model,
            latency_ms,
            error,
            report.usage,
            outcome,
            tenant,
            paid_by,
            bill,
            operation.call.id,
            operation.call.metadata,
        )

    def failure(self, error: ProviderError) -> AttemptFailed:
        """Make an error fit to show: named for this provider, short, and with no secret in it."""
        message = codec.fix_surrogates(scrub(error.message, self._secrets)).strip()
        if len(message) > _MESSAGE_LENGTH:  # A template's refusal has its cause at the end.
            message = f"{message[: _MESSAGE_LENGTH // 2]} ... {message[-_MESSAGE_LENGTH // 2 :]}"
        error.args = (message,)
        error.provider = self.target.name
        error.code = error.code and scrub(error.code, self._secrets)
        error.request_id = self.request_id() or (error.request_id and scrub(error.request_id, self._secrets))
        # Both could lead to the request's headers, or to a reply that echoes them.
        error.__context__ = error.__traceback__ = None
        return AttemptFailed(error)

    @property
    def was_delivered(self) -> bool:
        return self._reply is not None or (self._sent is not None and self._sent.connected)

    @property
    def was_taken_on(self) -> bool:
        """Whether the request reached the server, and was not turned away before any work on it."""
        if self._reply is None:
            return self.was_delivered
        return not (300 <= self._reply.status < 500 or self._reply.status == 503)

    def headers(self) -> Headers:
        return Headers(self._reply.headers if self._reply else {}, self._secrets)

    def request_id(self) -> str | None:
        found = (self._reply and request_id(self._reply.headers)) or self.report.request_id
        return found and header_text(found, self._secrets)

    def _with_headers(self, key: str | None) -> HttpRequest:
        request = self.request
        headers = self.access.headers(key, self._operation.settings(self.target))
        if request.content_type is not None:
            headers["content-type"] = request.content_type
        if request.headers:
            for name, value in request.headers.items():
                # A list of beta features adds to the operator's.
                headers[name] = f"{headers[name]},{value}" if "beta" in name and name in headers else value
        if key:
            self._secrets += (key,)
        self._sent = HttpRequest(
            request.method,
            request.url,
            headers,
            request.body,
            self._connect_timeout,
            self._runtime,
            self._timer.deadline,
        )
        return self._sent

    def _restart_clock(self) -> float:
        """Give the deadline from now. A blocking caller may have been too busy to run the key function."""
        self._began = self.now()
        self._timer.deadline = self._deadline(self._began)
        return self._timer.deadline

    def _deadline(self, now: float) -> float:
        """For a wait that begins now."""
        return min(now + self._content_left, now + self._attempt_left, self._call_deadline)

    def _spend(self, seconds: float) -> None:
        self._content_left -= seconds
        self._attempt_left -= seconds

    def _has_news(self, chunk: bytes) -> bool:
        """For a chunk that brought no content."""
        if self.report.events and not self.report.has_content:  # A gateway's events, which are held back.
            self._held_bytes += len(chunk)
            if self._held_bytes > MAX_FRAME:
                raise too_large()
        return bool(self.report.events) or self.decoder.ended

    def _was_free(self, outcome: Outcome, error: LlmError | None) -> bool:
        """With no content, the provider did no work if it was not reached or if it failed."""
        # An answer that came but could not be read has been paid for.
        if self.phase is not WAITING or self.report.usage.total_tokens is not None:
            return False
        if isinstance(error, InvalidResponseError):
            return False
        return not self.was_delivered or (outcome == "failed" and not isinstance(error, ProviderTimeoutError))

    async def _read_rest(self, seconds: float) -> bytes:
        reply, body = self._reply, bytearray()
        assert reply is not None
        deadline = self._timer.deadline = min(self.now() + seconds, self._deadline(self.now()))
        with contextlib.suppress(Expired, ProviderError), self._timer:
            while len(body) < _ERROR_BYTES and self.now() < deadline and (chunk := await reply.read()):
                body += chunk
        return bytes(body)

    def _timeout(self, deadline: float) -> ProviderError:
        operation, has_begun = self._operation, self.phase is not WAITING
        if deadline == self._call_deadline:
            call = operation.call
            # A silent provider that had most of the client's usual time must rest, or it fails every call.
            had_most = self._call_deadline - self._began > call.policy["total_timeout"] / 2
            self.callers_timeout = has_begun or not had_most or "total_timeout" in call.options
            return call.out_of_time()
        which = 2 if self._attempt_left <= self._content_left else int(has_begun)
        usual = self.target.deadlines.waits(operation.streaming, operation.hedge_after is not None)
        self.callers_timeout = self._timeouts[which] < usual[which]
        message = _TIMEOUTS[which].format(self._timeouts[which])
        if self._sent is not None and self._sent.queued and not has_begun:
            self.callers_timeout = True
            message += ", counting the wait for one of the client's max_connections"
        return ProviderTimeoutError(message, code="timeout", retryable=not self.was_delivered)

    def _connection_failed(self, error: ProviderError) -> None:
        """That is no loss if the answer was already whole."""
        self._body_ended = True
        try:
            if self.decoder.salvage():
                self.phase, self.callers_timeout = COMPLETE, False
                return
        except ProviderError as found:
            error = found
        self._fail_after_events(error)

    def _fail_after_events(self, error: ProviderError) -> None:
        if not (self.report.events and self.report.has_content):
            raise self.failure(error) from None
        self.phase, self._pending_failure = RECEIVING, error


def _result(error: LlmError | None, blame: Blame, tokens: int | None, charge: Charge) -> AttemptResult:
    if blame in ("healthy", "neutral") or not isinstance(error, ProviderError):
        return AttemptResult(blame, tokens, charge=charge)
    hold = error.retry_after and min(error.retry_after, _LONGEST_HOLD)
    return AttemptResult(blame, tokens, isinstance(error, BillingError), hold, charge)
