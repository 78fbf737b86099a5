"""One prompt's way down the chain, a step at a time, with days and restarts between the steps."""

import itertools
import os
from collections.abc import Awaitable
from typing import Any

from msgspec.structs import replace

from llmclient.batches import results
from llmclient.batches.items import PAUSED, BatchChat, Request
from llmclient.batches.journal import FAILED, Progress, Row
from llmclient.batches.members import Member, batch_order, members_of
from llmclient.batches.protocol import Failure, Reply
from llmclient.batches.scheduler import OVER_BUDGET, Scheduler
from llmclient.batches.terms import changed, tenant_digests, tenant_id
from llmclient.calls.bulk import PatientAnswers
from llmclient.calls.dispatch import Dispatcher, Postponed
from llmclient.calls.hooks import Call, HookedCall
from llmclient.calls.options import GENERATE
from llmclient.chain.call import CallContext
from llmclient.core.messages import ChatMessage
from llmclient.core.response import Response
from llmclient.errors import (
    BudgetExceededError,
    InvalidRequestError,
    LlmError,
    OutputValidationError,
    ProviderError,
)

_MOST_VARIANTS = 1000


def call_id(job: str, position: int) -> str:
    """It stays the same however often the prompt is taken up."""
    return f"{job[:20]}{position:012x}"


class OtherTenant(InvalidRequestError):
    """A prompt was paid for under one tenant and now has another. This ends the whole job."""


def check_tenant(row: Row, call: CallContext) -> None:
    """Raises `OtherTenant`. A hook may set the tenant, so the job's own options do not settle this."""
    if problem := changed(row.progress.tenant, tenant_digests(call)):
        raise OtherTenant("tenant" if "tenant" in problem.split(", ") else problem)


class Router:
    def __init__(
        self,
        dispatcher: Dispatcher,
        template: CallContext,
        job: str,
        scheduler: Scheduler,
        uses_batches: bool,
    ) -> None:
        self._dispatcher, self._template, self._job = dispatcher, template, job
        self._scheduler, self._uses_batches = scheduler, uses_batches
        # After the deadline, a prompt waits only for this job's own batches, which are being cancelled.
        self._live = PatientAnswers(lambda: not (scheduler.is_late and scheduler.is_idle))
        # Options and tenants cannot be stored. So each set that the `before` methods have made is kept here,
        # and a prompt has its number. In a later run, or past the limit, those methods are run again.
        self._run = os.urandom(8).hex()
        self._variants: list[Call] = []
        self._numbers: dict[object, int] = {}

    async def advance(self, row: Row, messages: list[ChatMessage]) -> tuple[Response[Any], CallContext]:
        """The prompt's answer. Raises its error, or `Postponed` once it has been put into a part."""
        call, hooked = self._take_up(row, messages)

        def step(call: CallContext, sent: list[ChatMessage]) -> Awaitable[Response[Any]]:
            if row.reply is not None:
                check_tenant(row, call)
            elif row.progress.tenant != (tenant := tenant_digests(call)):
                row.progress = Progress(row.progress.id, row.progress.messages, tenant)
            if hooked is not None:
                self._remember(row, hooked.call, None if sent == messages else sent)
            return self._step(row, call, sent)

        call.is_paid_for = row.reply is not None
        # Equal prompts share one live request only if they are performed by the same function.
        perform = step if self._uses_batches or row.progress.route is not None else self._live
        try:
            if hooked is None:
                return await self._dispatcher.run(GENERATE, call, messages, perform), call
            hooked.context.is_paid_for = call.is_paid_for
            return await self._dispatcher.run_hooked(hooked, perform), hooked.context
        finally:
            if perform is not step:
                row.progress.tenant = tenant_digests(call if hooked is None else hooked.context)

    async def replay(self, row: Row, messages: list[ChatMessage], stored: bytes) -> Response[Any]:
        """An earlier run's answer. Raises its error, what a `before` hook raises, or `OtherTenant`."""
        call, hooked = self._template, None
        if any(hook.before for hook in self._dispatcher.hooks.all):
            call, hooked = self._take_up(row, messages)
        try:
            if hooked is not None:
                await hooked.before()
                call = hooked.context
            check_tenant(row, call)
            if row.place == FAILED:
                raise results.final_error(results.read_attempts(stored))
            response = results.read_answer(stored, call)
            if hooked is not None:  # A hook that adds up the cost has already had this one's.
                hooked.end(replace(response, cached=True, attempts=()))
            return response
        except BaseException as error:
            if hooked is not None:
                hooked.end(error)
            raise
        finally:
            if hooked is not None:
                await hooked.wait_until_ended()

    async def context_of(self, row: Row) -> CallContext:
        """The call of a prompt from an earlier run, with the tenant and the chain that the hooks give it."""
        call, hooked = self._take_up(row, results.read_messages(row.progress.messages))
        if hooked is None:
            return call
        await hooked.before()
        return hooked.context

    def end_unanswered(self, row: Row) -> None:
        """Tell the hooks that a prompt which was waiting in a part has been cancelled."""
        if (hooked := self._take_up(row, results.read_messages(row.progress.messages))[1]) is not None:
            hooked.end(hooked.cancellation())

    def _take_up(self, row: Row, messages: list[ChatMessage]) -> tuple[CallContext, HookedCall | None]:
        call = self._template.another(call_id(self._job, row.position))
        hooked = self._dispatcher.hooked(GENERATE, call, messages)
        if hooked is not None and row.progress.hooked is not None and row.progress.hooked[0] == self._run:
            _, number, sent = row.progress.hooked
            turns = tuple(messages if sent is None else results.read_messages(sent))
            hooked.resume(replace(self._variants[number], id=call.id, messages=turns))
        return call, hooked

    def _remember(self, row: Row, call: Call, messages: list[ChatMessage] | None) -> None:
        key = (call.options, call.tenant, call.metadata)
        if key not in self._numbers and len(self._variants) < _MOST_VARIANTS:
            self._numbers[key] = len(self._variants)
            self._variants.append(replace(call, messages=()))
        if (number := self._numbers.get(key)) is not None:
            row.progress.hooked = (
                self._run,
                number,
                None if messages is None else results.write_messages(messages),
            )

    async def _step(self, row: Row, call: CallContext, messages: list[ChatMessage]) -> Response[Any]:
        progress, members = row.progress, members_of(call.chain)
        if progress.attempts is not None:
            call.attempts = results.read_attempts(progress.attempts)
        if progress.route is None or not all(key in members for key in progress.route):
            await call.check_setup(call.chain.targets, billed=True)
            order = batch_order(call.chain) if self._uses_batches else members.values()
            progress.route, row.reply = [member.key for member in order], None
        route = progress.route
        while route:
            member = members[route[0]]
            if row.reply is not None:
                if (response := await self._read(row, call, messages, member, row.reply)) is not None:
                    return response
            elif self._is_batched(member, row):
                chat = BatchChat(call, messages, member, progress.amendments, self._live.prefix.of(messages))
                try:
                    request = await chat.request()
                except ProviderError as error:
                    row.reply = Reply(failure=Failure.of(error))
                    continue
                raise self._postpone(row, request, call, member)
            else:
                live = list(itertools.takewhile(lambda key: not self._is_batched(members[key], row), route))
                try:
                    return await self._live(
                        call, messages, [members[key].target for key in dict.fromkeys(live)]
                    )
                except (ProviderError, OutputValidationError) as error:
                    if not error.attempts:  # It came from the caller's own `accept`.
                        raise
                    del route[: len(live)]
                    progress.amendments = None
        raise results.final_error(call.attempts)

    def _is_batched(self, member: Member, row: Row) -> bool:
        is_live = row.progress.goes_live or self._scheduler.is_late
        return self._uses_batches and member.api is not None and not is_live

    def _postpone(self, row: Row, request: Request, call: CallContext, member: Member) -> Postponed:
        row.progress.attempts = results.write_attempts(call.attempts) if call.attempts else None
        self._scheduler.add(row, request, call, member)
        return Postponed()

    async def _read(
        self, row: Row, call: CallContext, messages: list[ChatMessage], member: Member, reply: Reply
    ) -> Response[Any] | None:
        """The answer in a batch's reply, or None if the route now says who is to be asked next."""
        progress, failure = row.progress, reply.failure
        if failure is not None and failure.kind == OVER_BUDGET:
            row.reply = None
            over = BudgetExceededError(failure.message, tenant=tenant_id(call))
            over.attempts = tuple(call.attempts)
            raise over
        chat, before = BatchChat(call, messages, member, progress.amendments), len(call.attempts)
        try:
            return await chat.read(reply)
        except LlmError as error:
            if [attempt.error for attempt in call.attempts[before:]][-1:] != [error]:
                raise  # It came from the caller's own `accept`.
            may_retry = getattr(error, "retryable", False)
            progress.goes_live = getattr(error, "code", None) == PAUSED
        assert progress.route is not None
        row.reply, progress.amendments = None, chat.amendments() if chat.asks_again else None
        if not (chat.asks_again or progress.goes_live or (may_retry and self._scheduler.is_late)):
            del progress.route[0]
            has_retries = progress.retried.count(member.key) < call.services.retries
            if may_retry and has_retries and not (failure and failure.is_final):
                progress.route.append(member.key)
                progress.retried.append(member.key)
        return None
