"""Advancing a call: read on and, after a failure, raise, restart, continue or move on unseen."""

from collections.abc import Awaitable, Iterator
from copy import copy
from typing import TYPE_CHECKING, Any

from msgspec.structs import force_setattr, replace

from llmclient import runtime
from llmclient.chain.call import Call
from llmclient.chain.connect import Connector, Services
from llmclient.chain.exchange import Exchange
from llmclient.chain.recovery import (
    OnInterrupt,
    ask_to_continue,
    ask_to_correct,
    is_only_words,
    joined,
    recovery,
)
from llmclient.chain.watch import Watch
from llmclient.chain.withheld import Withheld
from llmclient.core.events import DoneEvent, Event, RestartEvent
from llmclient.core.http import Headers
from llmclient.core.messages import ChatMessage
from llmclient.core.output import Mismatch, Output
from llmclient.core.response import NO_USAGE, Note, Response
from llmclient.errors import (
    ClientClosedError,
    LlmError,
    OutputValidationError,
    ProviderError,
    RejectedResponseError,
    StreamInterruptedError,
)
from llmclient.targets.target import Target
from llmclient.tenants.tenant import read_session
from llmclient.translate.refusals import lasting

if TYPE_CHECKING:
    import anyio

_UNWINDING_SECONDS = 1.0  # A caller's own function may be slow to notice that it is cancelled.
_NOTHING = Response(
    ChatMessage("assistant", ""), "", "", 0.0, "other", None, NO_USAGE, (), (), None, Headers({}), None
)
NO_EVENTS: Iterator[Event] = iter([])
_CONTINUED = Note("continued", "the answer was interrupted, and the next attempt was asked to go on with it")


class Run:
    """One call, whole or streamed. No cancel scope or task is open between two `advance` calls."""

    _so_far: Response[Any] = _NOTHING  # What the caller holds from attempts that are closed.
    _restart: LlmError | None = None  # Owed to the caller before the next content.
    _said = _thought = ""  # The text that this attempt continues, and the reasoning that came with it.
    _opening: "anyio.CancelScope | None" = None  # A stream's wait for its first content.
    _opening_ended: runtime.ThreadSafeEvent | None = None  # For the task that has cancelled that wait.
    failure: LlmError | None = None  # A copy of what ended a stream: the error itself would keep this alive.

    def __init__(self, services: Services, call: Call, targets: list[Target] | None = None) -> None:
        self.response: Response[Any] | None = None
        self.ready = NO_EVENTS  # For the caller of a live call.
        self.closed = self._advancing = False
        self._connector: Connector | None = None
        self._exchange: Exchange | None = None
        self._watch: Watch | None = None
        self._shown = False  # The caller has been given this attempt's content.
        self._services = services
        self.call = call
        self._targets = targets
        self._prompt = call.messages
        self.on_interrupt: OnInterrupt = call.policy.get("on_interrupt", "raise")

    async def advance(self) -> None:
        """Go on until there are events in `ready`, which must be empty, or the call is closed."""
        if self._advancing:
            raise second_reader()
        try:
            self._advancing = True
            while not self.closed:
                exchange = self._exchange
                if exchange is None:
                    opening = self._reconnect() if self._connector else self._connect()
                    exchange = self._exchange = await (
                        self._unless_closed(opening) if self.call.live else opening
                    )
                elif not exchange.over:
                    await exchange.read()
                if self.closed or exchange is None:
                    break
                draft = exchange.draft
                if not self.call.live:
                    draft.events.clear()
                elif draft.events and draft.has_content:  # Until then, a gateway's own events are held back.
                    self.ready, draft.events = iter(draft.events), []
                    return None if self._shown else self._commit()
                if exchange.over:
                    await self._conclude(exchange)
        except BaseException as error:
            self.close(error)
            if isinstance(error, ClientClosedError) and self._shown:
                raise self._interruption(ProviderError(str(error), code="closed")) from error
            if self.call.live and isinstance(error, LlmError):
                self.failure = copy(error)
            raise
        finally:
            self._advancing = False
        self.close()

    def close(self, error: BaseException | None = None) -> bool:
        """End the call at once, and say whether that cut an attempt short."""
        self.closed = True
        exchange = self._exchange
        if exchange is not None and self._connector is not None:
            self._so_far = self.partial()
            self._exchange = None
            self._connector.close(exchange, "cancelled")
        if (watch := self._watch) is not None:
            self._watch = None
            watch.end(self.response or error)
        return exchange is not None

    async def aclose(self) -> None:
        if self._opening is not None:  # The reader holds the attempt, and will close the rest.
            self.closed = True
            if self._opening_ended is None:
                self._opening_ended = runtime.ThreadSafeEvent()
                self._opening.cancel()
                with runtime.cancel_scope(runtime.current().now() + _UNWINDING_SECONDS):
                    await self._opening_ended.wait()
        elif self.close():
            await runtime.sleep(0)  # The loop closes the socket on its next turn.

    def abandon(self) -> None:
        """As `close`, from the garbage collector, which may interrupt any code in any thread."""
        if self._exchange is not None and self._connector is not None:
            self._connector.runtime.call_soon(self.close)

    def partial(self, withheld: Withheld | None = None) -> Response[Any]:
        """The response so far, less the events that the caller has not yet taken."""
        if self._exchange is None or not self._shown:
            return self.response or self._so_far
        return self._build(self._exchange, withheld, whole=False)

    async def _connect(self) -> Exchange:
        services, call = self._services, self.call
        if services.observer is not None:
            self._watch = services.observer(call)
        targets = self._targets or call.roster.order()
        await call.check_setup(targets)
        self._connector = Connector(services, call, targets, self._watch, runtime.current())
        return await self._connector.connect()

    async def _unless_closed(self, opening: Awaitable[Exchange]) -> Exchange | None:
        try:
            with runtime.cancel_scope() as self._opening:
                return await opening
            return None
        finally:
            self._opening = None
            if self._opening_ended is not None:
                self._opening_ended.set()

    async def _reconnect(self) -> Exchange:
        assert self._connector is not None
        try:
            return await self._connector.connect()
        except ProviderError as error:
            if self._so_far is _NOTHING:
                raise
            failure = error
        raise self._interruption(failure)

    def _commit(self) -> None:
        self._shown = True
        if self._watch is not None:
            self._watch.content()
        if self._restart is not None:
            self.ready = iter([RestartEvent(self._restart), *self.ready])
            self._restart = None

    async def _conclude(self, exchange: Exchange) -> None:
        connector = self._connector
        assert connector is not None
        error: LlmError | None = exchange.failure
        if error is None:
            if not exchange.at_end:
                await exchange.drain()
            response = self._build(exchange, None, whole=True)
            if self.call.output is not None and response.finish_reason != "tool_calls":
                response, error = _validate(self.call.output, response, exchange.request.wrapped)
            accept = self.call.policy.get("accept")
            if error is None and accept is not None and not await exchange.passes(accept, response):
                message = "the answer failed the caller's accept test"
                error = exchange.failure or RejectedResponseError(
                    message, response=response, provider=response.provider
                )
            if self.closed:
                return
            if error is None:
                return self._answer(connector, exchange, response)
        self._recover(connector, exchange, error)

    def _answer(self, connector: Connector, exchange: Exchange, response: Response[Any]) -> None:
        self._exchange, self.closed = None, True
        attempt = connector.close(exchange, "answered")
        learnt = self.call.amended.get(exchange.target)
        # What a tenant's own account refuses must not change the calls of the others.
        if learnt is not None and (attempt.paid_by == "operator" or self.call.roster.untrusted):
            exchange.target.quirks = lasting(learnt, exchange.target.quirks)
        force_setattr(response, "attempts", tuple(connector.plan.attempts))  # It is ours until now.
        self.response = response
        if self.call.live:
            self.ready = iter([*exchange.draft.events, DoneEvent(self.response)])
            self._commit()

    def _recover(self, connector: Connector, exchange: Exchange, error: LlmError) -> None:
        """Close a failed attempt, and raise unless the call goes on."""
        call, draft, shown = self.call, exchange.draft, self._shown
        self._so_far = self.partial()
        self._exchange, self._shown = None, False
        connector.fail(exchange, error)
        plain = call.output is None and not draft.has_effects and is_only_words(self._so_far.message)
        match recovery(self.on_interrupt, shown, continuable=plain and error is exchange.failure):
            case "raise":
                raise self._interruption(error)
            case "restart":
                self._restart = error
            case "continue":
                self._said, self._thought = self._so_far.content, self._so_far.reasoning
                call.messages = [*self._prompt, *ask_to_continue(self._said)]
        if isinstance(error, OutputValidationError):
            self._ask_again(connector, exchange.target, error)

    def _ask_again(self, connector: Connector, target: Target, error: OutputValidationError) -> None:
        turns = self.call.corrections.setdefault(target, [])
        spare = len(turns) // 2 < self.call.policy.get("output_retries", 1)
        if spare and error.response.finish_reason not in ("length", "content_filter"):
            turns += ask_to_correct(error.response.message, error.errors)
            connector.plan.again(target)

    def _interruption(self, cause: LlmError) -> LlmError:
        assert self._connector is not None
        attempts = tuple(self._connector.plan.attempts)
        self._so_far = replace(self._so_far, attempts=attempts)
        error = StreamInterruptedError(cause, self._so_far) if isinstance(cause, ProviderError) else cause
        error.attempts = attempts
        return error

    def _build(self, exchange: Exchange, withheld: Withheld | None, whole: bool) -> Response[Any]:
        connector = self._connector
        assert connector is not None
        draft, notes = exchange.draft, tuple(exchange.request.notes)
        message, headers = draft.message(), exchange.headers()
        if withheld is not None:
            message = withheld.take_from(message)
        names = exchange.target.quirks["context_headers"]
        if self._said or self._thought:
            message = joined(self._thought, self._said, message)
            notes += (_CONTINUED,) if self._said else ()
        return Response(
            message,
            exchange.target.name,
            draft.model or exchange.target.provider.model,
            (connector.runtime.now() - connector.began) * 1000,
            (whole and draft.finish_reason) or "other",
            draft.raw_finish_reason if whole else None,
            draft.usage,
            tuple(connector.plan.attempts),
            notes,
            exchange.request_id(),
            headers,
            None,
            read_session(headers, names, self.call.tenant) if names else None,
            draft.response_id,
        )


def second_reader() -> LlmError:
    return LlmError("another task or thread is reading this stream")


def _validate(
    output: Output, response: Response[Any], wrapped: bool
) -> tuple[Response[Any], LlmError | None]:
    try:
        if response.finish_reason in ("length", "content_filter"):
            raise Mismatch(
                ((), "it was cut short" if response.finish_reason == "length" else "it was refused")
            )
        return replace(response, output=output.validate(response.message.text, wrapped)), None
    except Mismatch as mismatch:
        return response, OutputValidationError(response, mismatch.lines)
