"""One attempt: it owns the connection, the deadlines and the lease until it is closed."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable
from typing import Any

from llmclient import codec
from llmclient.callbacks import call_in_caller
from llmclient.chain import estimates
from llmclient.chain.call import Call
from llmclient.chain.lease import Lease
from llmclient.chain.watch import Watch
from llmclient.core.http import Authorizer, Engine, Headers, HttpReply, HttpRequest, header_text
from llmclient.core.prices import Bill
from llmclient.core.response import Attempt, Outcome, Response
from llmclient.core.secrets import body_secrets, header_secrets, scrub, secrets_in
from llmclient.errors import (
    ClientClosedError,
    InvalidResponseError,
    LlmError,
    ProviderError,
    ProviderTimeoutError,
)
from llmclient.framing import MAX_FRAME, too_large
from llmclient.providers import headers as hints
from llmclient.providers.base import Translation
from llmclient.providers.draft import Draft
from llmclient.providers.failures import unless_echoed
from llmclient.runtime import Expired, Runtime, within
from llmclient.targets.keys import ask_for_key
from llmclient.targets.target import Deadlines, Target
from llmclient.tenants.access import Access
from llmclient.translate.quirks import DEFAULTS
from llmclient.translate.request import Request
from llmclient.transport.deadline import read_timer

_ERROR_BYTES = 1024 * 1024
_ERROR_SECONDS = 2.0  # For an error's body. Its status is enough to go on.
_TAIL_SECONDS = 0.1  # For the end of a body after its closing event, so that the connection can be reused.
_MESSAGE_LENGTH = 2000
_WAITS = ("no content within {:g} s", "no more content for {:g} s", "no whole answer within {:g} s")
_UNWATCHED = contextlib.nullcontext()
_NO_DRAFT = Draft(Request([], False, DEFAULTS, ""))  # Until a reply comes. Nothing is ever added to it.


class Exchange:
    """A provider's failure is not raised from here. It is kept in `failure`, behind any earlier events."""

    def __init__(
        self,
        runtime: Runtime,
        lease: Lease,
        call: Call,
        target: Target,
        access: Access,
        translation: Translation,
        deadlines: Deadlines,
        call_deadline: float,
    ) -> None:
        self.failure: ProviderError | None = None
        self.started = False  # Content has come.
        self.over = False  # The answer is whole, or `failure` is set.
        self.at_end = False  # Of the body.
        self._reply: HttpReply | None = None
        self._request: HttpRequest | None = None
        self._own_fault = self._released = False
        self._held_bytes = 0
        self.target = target
        self.request = translation.request
        self._translation = translation
        self._lease, self._call, self._access = lease, call, access
        self.draft = _NO_DRAFT
        self._secrets = target.masked
        self._connect_timeout = deadlines.connect
        self._waits = deadlines.waits(call.live, call.wire_stream)
        # What is left of two of those waits. They run only while we read, so a slow consumer costs nothing.
        self._patience, self._idle, self._budget = self._waits
        self._has_budget = self._budget != math.inf
        self._call_deadline = call_deadline
        self._runtime, self._now = runtime, runtime.now
        self._began = self._now()
        self._timer = read_timer(runtime)
        target.in_flight.add(self)

    async def open(self, engine: Engine, watch: Watch | None) -> None:
        """Send the request, and read up to the first content."""
        key, timer = self._access.key, self._timer
        timer.deadline = self._deadline(self._began)
        try:
            if isinstance(key, Authorizer):
                await within(timer.deadline, key.authorize(request := self._prepare(None)))
                self._secrets += secrets_in(request.headers)
            else:
                if callable(key):
                    key = await ask_for_key(key, self._restart_clock, self._access.paid_by == "tenant")
                request = self._prepare(key)
            # Trace headers are added after a signature, which an instrumentor would break by changing them.
            with timer, _UNWATCHED if watch is None else watch.sending(self.target, request.headers):
                reply = self._reply = await engine.send(request)
        except Expired:
            return self._fail(self._timeout(timer.deadline))
        except ProviderError as error:
            return self._fail(error)
        if seconds := hints.spent_for(reply.headers):
            self._lease.pause(seconds)
        spent = self._now() - self._began
        self._patience -= spent
        self._budget -= spent
        if not 200 <= reply.status < 300:
            body = await self._read_rest(_ERROR_SECONDS)
            refusal = self.target.provider.error(reply.status, reply.headers, body)
            return self._fail(unless_echoed(refusal, request.body))
        # Only now: what a waiting call holds, the garbage collector must look through.
        self._decoder = self._call.decoder(self.target, self._translation)
        self.draft = self._decoder.draft
        while not (self.started or self.over):
            await self.read()

    async def read(self) -> None:
        """Read and decode until there is content, an event or an end."""
        reply, draft, timer = self._reply, self.draft, self._timer
        assert reply is not None
        began = now = self._now()
        deadline = timer.deadline = self._deadline(began)
        try:
            while now < deadline:  # Bytes that never stop coming give the timer no turn.
                with timer:
                    chunk = await reply.read()
                try:
                    self._decoder.feed(chunk)
                except ProviderError as error:
                    return self._fail(error)
                if draft.progressed or self._has_news(chunk):
                    break
                now = self._now()
            else:
                raise Expired
        except Expired:
            return self._broke(self._timeout(deadline))
        except ProviderError as error:
            return self._broke(error)
        if self._has_budget:
            self._budget -= self._now() - began
        if draft.progressed:
            draft.progressed = False
            self.started = True
            self._patience = self._idle
        else:
            self._patience -= self._now() - began
        if self._decoder.ended:
            self.over, self.at_end = True, not chunk

    async def drain(self) -> None:
        with contextlib.suppress(ClientClosedError):  # The answer is whole all the same.
            await self._read_rest(_TAIL_SECONDS)

    async def passes(self, accept: Callable[[Response[Any]], Any], response: Response[Any]) -> bool:
        """Run the caller's test of a whole answer. It may call this provider, so the slot goes first."""
        self._release(self._record("answered", None))
        if not inspect.isawaitable(verdict := await call_in_caller(accept, response)):
            return bool(verdict)
        try:
            return bool(await within(self._call_deadline, verdict))
        except Expired:
            self._fail(out_of_time(self._call))
        return False

    def close(self, outcome: Outcome, error: LlmError | None) -> Attempt:
        """Let go of everything, without waiting, and say how it went."""
        attempt = self._record(outcome, error)
        if not self._released:
            self._release(attempt)
        return attempt

    def _restart_clock(self) -> float:
        """Give the deadline from now. A blocking caller may have been too busy to run the key function."""
        self._began = self._now()
        self._timer.deadline = self._deadline(self._began)
        return self._timer.deadline

    def _deadline(self, now: float) -> float:
        """For a wait that begins now. `min` would cost several times as much, for every token."""
        deadline = now + (self._patience if self._patience < self._budget else self._budget)
        return deadline if deadline < self._call_deadline else self._call_deadline

    def _has_news(self, chunk: bytes) -> bool:
        """For a chunk that brought no content."""
        if self.draft.events and not self.draft.has_content:  # A gateway's events, which are held back.
            self._held_bytes += len(chunk)
            if self._held_bytes > MAX_FRAME:
                raise too_large()
        return bool(self.draft.events) or self._decoder.ended

    def _record(self, outcome: Outcome, error: LlmError | None) -> Attempt:
        target, access, draft = self.target, self._access, self.draft
        reported, estimate = draft.cost, None
        if reported is None and self._reply is not None:
            reported = hints.reported_cost(self._reply.headers)
        if error is not None and reported is None and self._call.billed:
            uncounted = not (estimates.is_counted(draft) or self._was_free(error))
            estimate = estimates.most_used(self.request, draft) if uncounted else None
        return Attempt(
            target.name,
            target.provider.model,
            (self._now() - self._began) * 1000,
            error,
            self.draft.usage,
            outcome,
            access.scope.tenant,
            access.paid_by,
            Bill(target.price_source, draft.model, time.time(), reported, draft.hour_write_tokens, estimate),
        )

    def _release(self, attempt: Attempt) -> None:
        self._released = True
        self._timer.close()
        if self._reply is not None:  # First, so that whoever is let in next finds the connection idle.
            self._reply.close()
        self.target.in_flight.discard(self)
        self._lease.settle(attempt, self.request, self.draft, self._was_free(attempt.error), self._own_fault)

    def _was_free(self, error: LlmError | None) -> bool:
        """With no content, the provider did no work if it was not reached or if it failed."""
        # An answer that came but could not be read has been paid for.
        if (
            self.started
            or self.draft.usage.total_tokens is not None
            or isinstance(error, InvalidResponseError)
        ):
            return False
        if self._request is None or not (self._request.connected or self._reply is not None):
            return True
        return self.failure is not None and not isinstance(self.failure, ProviderTimeoutError)

    def may_have_run(self) -> bool:
        """Whether the request reached the server, and was not refused at the door."""
        if self._reply is None:
            return self._request is not None and self._request.connected
        return not (300 <= self._reply.status < 500 or self._reply.status == 503)

    def headers(self) -> Headers:
        return Headers(self._reply.headers if self._reply else {}, self._secrets)

    def request_id(self) -> str | None:
        found = (self._reply and hints.request_id(self._reply.headers)) or self.draft.request_id
        return found and header_text(found, self._secrets)

    def _prepare(self, key: str | None) -> HttpRequest:
        headers = self._call.headers(self.target, self._access, key)
        if key:
            self._secrets += (key,)
        if "headers" in self._call.options:
            self._secrets += header_secrets(headers)
        sent = self._translation
        self._request = HttpRequest(
            sent.method,
            sent.url,
            headers,
            sent.body,
            self._connect_timeout,
            self._runtime,
            self._timer.deadline,
        )
        return self._request

    async def _read_rest(self, seconds: float) -> bytes:
        reply, body = self._reply, bytearray()
        assert reply is not None
        deadline = self._timer.deadline = min(self._now() + seconds, self._deadline(self._now()))
        with contextlib.suppress(Expired, ProviderError), self._timer:
            while len(body) < _ERROR_BYTES and self._now() < deadline and (chunk := await reply.read()):
                body += chunk
        return bytes(body)

    def _timeout(self, deadline: float) -> ProviderError:
        if deadline == self._call_deadline:
            # A silent provider that had most of the client's usual time must rest, or it fails every call.
            had_most = self._call_deadline - self._began > self._call.policy["total_timeout"] / 2
            self._own_fault = self.started or not had_most or "total_timeout" in self._call.options
            return out_of_time(self._call)
        which = 2 if self._budget <= self._patience else int(self.started)
        usual = self.target.deadlines.waits(self._call.live, self._call.wire_stream)
        self._own_fault = self._waits[which] < usual[which]
        message, sent = _WAITS[which].format(self._waits[which]), self._request
        if sent is not None and sent.queued and not self.started:
            self._own_fault = True
            message += ", counting the wait for one of the client's max_connections"
        connected = self._reply is not None or (sent is not None and sent.connected)
        return ProviderTimeoutError(message, code="timeout", retryable=not connected)

    def _broke(self, error: ProviderError) -> None:
        """The connection failed. That is no loss if the answer was already whole."""
        self.at_end = True
        try:
            self.over = self._decoder.salvage()
        except ProviderError as found:
            error = found
        if not self.over:
            self._fail(error)

    def _fail(self, error: ProviderError) -> None:
        if "extra_body" in self._call.options:
            self._secrets += body_secrets(self._call.extra_body(self.target))
        message = codec.fix_surrogates(scrub(error.message, self._secrets)).strip()
        if len(message) > _MESSAGE_LENGTH:  # A template's refusal has its cause at the end.
            message = f"{message[: _MESSAGE_LENGTH // 2]} ... {message[-_MESSAGE_LENGTH // 2 :]}"
        error.args = (message,)
        error.provider = self.target.name
        error.code = error.code and scrub(error.code, self._secrets)
        error.request_id = self.request_id() or (error.request_id and scrub(error.request_id, self._secrets))
        # Both could lead to the request's headers, or to a reply that echoes them.
        error.__context__ = error.__traceback__ = None
        self.failure, self.over = error, True


def out_of_time(call: Call) -> ProviderError:
    seconds = call.policy["total_timeout"]
    return ProviderTimeoutError(f"the call's total_timeout of {seconds:g} s ran out", code="total_timeout")
