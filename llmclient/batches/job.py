"""A bulk job with a journal, with vendors' batches, or with both. Without a journal it keeps a temporary one.

One task reads the input and checks it against the journal. Another takes up the prompts that parts hand back.
Each step of a prompt has a task and a slot, and each part has a task.
"""

import dataclasses
import functools
import hashlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from llmclient import runtime
from llmclient.batches import results
from llmclient.batches.items import read_own_id, write_own_id
from llmclient.batches.journal import ANSWERED, END, FAILED, READY, STEP, Header, Journal, Part, Progress, Row
from llmclient.batches.members import batch_order, members_of
from llmclient.batches.routing import OtherTenant, Router, check_tenant
from llmclient.batches.scheduler import Scheduler
from llmclient.batches.terms import (
    ASKING,
    Batch,
    changed,
    option_digests,
    provider_digests,
    read_batch,
    tenant_digests,
)
from llmclient.calls.bulk import BulkJob, BulkResult, Prompts, numbered, read_item, split_id
from llmclient.calls.dispatch import Dispatcher, Postponed
from llmclient.chain.call import CallContext
from llmclient.core.messages import ChatMessage
from llmclient.core.response import Response
from llmclient.database import checked_path
from llmclient.errors import ConfigurationError, InvalidRequestError

_LINGER = 60.0  # Seconds for which a part waits for a slow input to fill it further.


@dataclasses.dataclass(frozen=True)
class Spool:
    """A `journal=` for a caller that stores each result itself, and then leaves that prompt out.

    Each prompt is a `BulkPrompt` whose id is its position: a whole number, higher than the one before. The
    journal holds a prompt only until the caller asks for the result after its own. So all may change between
    runs but what is at a vendor, and the file is deleted when it holds nothing.
    """

    path: str
    describe: Callable[[int], str]  # Names a position for an error's message.

    def __fspath__(self) -> str:
        return self.path


def journalled(
    dispatcher: Dispatcher, call: CallContext, batch: object, journal: object, retry_failed: object
) -> Callable[..., BulkJob]:
    """Check the arguments of `generate_many`, and return what starts such a job."""
    terms = None if dispatcher.is_overridden else read_batch(batch)  # A test's fake answers live.
    if terms is not None and not any(hook.before for hook in dispatcher.hooks.all):
        batch_order(call.chain)
    if not isinstance(retry_failed, bool) or (retry_failed and journal is None):
        raise InvalidRequestError("retry_failed must be True or False, and is for a job with a journal")
    path = None if journal is None else checked_path(journal, "journal")
    if isinstance(journal, Spool):
        return functools.partial(SpooledJob, batch=terms, path=path, retry_failed=retry_failed, spool=journal)
    return functools.partial(JournalledJob, batch=terms, path=path, retry_failed=retry_failed)


class JournalledJob(BulkJob):
    _scheduler: Scheduler
    _router: Router
    _is_open = _reading_ended = False
    _read = 0  # How many prompts have been read and found unchanged.
    _stored_end = 0  # Earlier runs have left no prompt from this position on.
    _woken: anyio.Event | None = None
    _advice = "put it back as it was, or name another journal"

    def __init__(
        self,
        dispatcher: Dispatcher,
        template: CallContext,
        prompts: Prompts,
        concurrency: int,
        progress: bool,
        *,
        batch: Batch | None,
        path: Path | None,
        retry_failed: bool,
    ) -> None:
        self._batch, self._journal, self._retry_failed = batch, Journal(path), retry_failed
        self._busy: set[int] = set()  # The prompts that have a task.
        super().__init__(dispatcher, template, prompts, concurrency, progress)
        if path is None:
            dispatcher.unjournalled.add(self)

    # Opening

    async def _feed(self) -> None:
        await self._or_stop(self._open)
        self._spawn(functools.partial(self._or_stop, self._take_back))
        try:
            async with numbered(self._prompts) as prompts:
                async for index, item in prompts:
                    self._owed += 1
                    id, prompt = split_id(item)
                    position = self._position(index, id)
                    await self._or_stop(functools.partial(self._meet, position, id, prompt))
                    self._read = position + 1
                    if index % 100 == 99:
                        await anyio.lowlevel.checkpoint()
                    if self._reading_stopped or self._cancelled:
                        return
            await self._or_stop(self._check_length)
            self._all_read = True
        finally:
            self._reading_ended = True
            self._wake()

    async def _open(self) -> None:
        journal, call, batch = self._journal, self._template, self._batch or Batch()
        stored = await anyio.to_thread.run_sync(journal.header)  # The whole file is checked for damage.
        asked = option_digests(call, ASKING) | tenant_digests(call)
        chain, limit = provider_digests(call), call.policy.get("max_tokens")
        header = self._header = Header(os.urandom(16).hex(), asked, chain, limit, time.time())
        if stored is not None:
            header.name, header.began = stored.name, stored.began or header.began
            problem = changed(stored.asked, asked) or self._changed_provider(stored, header)
            if problem or (list(stored.chain), stored.max_tokens) != (list(chain), limit):
                self._accept_change(problem)
            elif self._retry_failed:
                journal.forget_failures()
        journal.save_header(header)
        self._stored_end = journal.end()
        deadline = (header.began or 0) + (batch.deadline or math.inf)
        self._scheduler = Scheduler(journal, batch.poll, deadline, self._start_part, self._wake)
        self._router = Router(self._dispatcher, call, header.name, self._scheduler, self._batch is not None)
        self._is_open = True
        for part in journal.parts():
            await self._resume(part)

    def _changed_provider(self, stored: Header, header: Header) -> str:
        for key, settings in stored.chain.items():
            if key not in header.chain:
                return "the chain"
            if problem := changed(settings, header.chain[key]):
                return f"{problem} of the provider {members_of(self._template.chain)[key].target.name}"
        return ""

    def _changed_option(self, problem: object) -> InvalidRequestError:
        return InvalidRequestError(
            f"{problem} has changed since {self._journal.path} was begun: {self._advice}"
        )

    def _accept_change(self, problem: str) -> None:
        """The options have changed. `problem` names those that must not, once a prompt is paid for."""
        if problem:
            if self._journal.first_paid_for(0) is not None:
                raise self._changed_option(problem)
            self._journal.forget_unless_at_vendor(0)  # A failed prompt may hold a reply to the old options.
        self._journal.forget_failures()

    async def _resume(self, part: Part) -> None:
        """Its key and its budget are those of its prompts' call, which the hooks have a say in."""
        call, refusal = self._template, None
        for row in self._journal.all_at(part.number):
            try:
                call, refusal = await self._router.context_of(row), None
            except Exception as error:
                refusal = error
            else:
                check_tenant(row, call)
                break
        if refusal is not None:
            raise refusal
        if (member := members_of(call.chain).get(part.member)) is not None and member.api is not None:
            self._scheduler.resume(part, call, member)
        elif self._journal.rows_at(part.number, most=1):
            raise ConfigurationError(
                f"{self._journal.path} has a batch at a provider that is not in the chain"
            )
        else:
            self._journal.forget_part(part)

    # Reading the input

    def _position(self, index: int, id: Any) -> int:
        return index

    def _changed_prompt(self, position: int) -> InvalidRequestError:
        return InvalidRequestError(
            f"the prompt at index {position}, or its id, has changed since {self._journal.path} "
            f"recorded it: {self._advice}"
        )

    async def _meet(self, position: int, id: Any, prompt: Any) -> None:
        row = self._journal.row(position) if position < self._stored_end else None
        try:
            messages = read_item(id, prompt)
            given = results.write_messages(messages)
        except Exception as error:
            self._check_unchanged(row, "")
            if row is not None:
                self._journal.forget(position)
            await self._slots.acquire()
            return self._finish(BulkResult(position, None, error, id))
        digest = hashlib.sha256(write_own_id(id).encode() + given).hexdigest()[:32]
        self._check_unchanged(row, digest)
        if row is None or row.digest != digest or (row.place == FAILED and not (row.result or row.reply)):
            row = Row(position, digest, Progress("", given))
        elif row.place >= READY:
            return self._wake()
        await self._slots.acquire()
        row.progress.id = write_own_id(id)
        if row.result is None:
            self._start(row, messages)
        else:
            # In this task, so that another tenant's run is refused before it sends the prompts that follow.
            await self._replay(row, messages, row.result, id)

    def _check_unchanged(self, row: Row | None, digest: str) -> None:
        """A prompt that failed, or was never sent, may be mended."""
        if (
            row is not None
            and row.digest != digest
            and row.place != FAILED
            and (row.place != READY or row.reply)
        ):
            raise self._changed_prompt(row.position)

    async def _check_length(self) -> None:
        if (position := self._journal.first_paid_for(self._read)) is not None:
            raise InvalidRequestError(
                f"the input has {self._read} prompts, but {self._journal.path} has one "
                f"at index {position}: {self._advice}"
            )

    async def _replay(self, row: Row, messages: list[ChatMessage], stored: bytes, id: Any) -> None:
        try:
            response = await self._router.replay(row, messages, stored)
        except OtherTenant:
            if row.place != FAILED:
                raise
            self._start(
                Row(row.position, row.digest, Progress(row.progress.id, row.progress.messages)), messages
            )
        except Exception as error:
            self._finish(BulkResult(row.position, None, error, id, True))
        else:
            self._finish(BulkResult(row.position, response, None, id, True))

    # Prompts' steps

    async def _take_back(self) -> None:
        scheduler = self._scheduler
        while True:
            woken = self._woken = anyio.Event()
            ready = self._journal.rows_at(READY, before=self._read, most=STEP // 5 + len(self._busy))
            if ready := [row for row in ready if row.position not in self._busy]:
                for row in ready:
                    await self._slots.acquire()
                    self._start(row, results.read_messages(row.progress.messages))
                continue
            if scheduler.is_late or (self._reading_ended and not self._busy):
                scheduler.seal_all()
            if self._progress is not None and self._batch is not None:
                self._progress.show_queued(scheduler.queued, self._read if self._all_read else None)
            if self._reading_ended and not self._busy and (scheduler.is_idle or self._is_left_for_later()):
                break
            read, left = self._read, scheduler.deadline - time.time()
            with anyio.move_on_after(min(_LINGER, left) if left > 0 else _LINGER) as pause:
                await woken.wait()
            if pause.cancelled_caught and read == self._read:
                scheduler.seal_all()
        if not scheduler.is_idle:
            self.cancel()
        elif self._all_read:
            self._header.began = None  # A later run, for new or failed prompts, has a deadline of its own.
            self._journal.save_header(self._header)

    def _is_left_for_later(self) -> bool:
        """The job ends with an error in any case, and the journal keeps what the vendors are doing."""
        return not self._all_read and self._journal.is_kept

    def _start(self, row: Row, messages: list[ChatMessage]) -> None:
        self._busy.add(row.position)
        self._spawn(functools.partial(self._or_stop, functools.partial(self._advance, row, messages)))

    async def _advance(self, row: Row, messages: list[ChatMessage]) -> None:
        journal, id, was_stored = self._journal, read_own_id(row.progress.id), row.progress.route is not None
        try:
            response, call = await self._router.advance(row, messages)
        except Postponed:
            self._slots.release()
        except OtherTenant:
            raise
        except Exception as error:
            if journal.is_kept:
                # A reply that the caller's own code failed on is kept, so that it is not paid for again.
                row.place, row.result = FAILED, None
                if row.reply is None and results.is_lasting(error):
                    row.result = results.write_attempts(getattr(error, "attempts", ()))
                journal.save(row)
            elif was_stored:
                journal.forget(row.position)
            self._finish(BulkResult(row.position, None, error, id))
        else:
            if journal.is_kept:
                self._keep(row, response, call)
            elif was_stored:
                journal.forget(row.position)
            self._finish(BulkResult(row.position, response, None, id))
        self._busy.discard(row.position)
        if self._reading_ended and not self._busy:
            self._wake()

    def _keep(self, row: Row, response: Response[Any], call: CallContext) -> None:
        whose, stored = Progress("", b"", tenant_digests(call)), results.write_answer(response, call)
        self._journal.save(Row(row.position, row.digest, whose, ANSWERED, None, stored))

    # Tasks

    def _wake(self) -> None:
        if self._woken is not None:
            self._woken.set()

    async def _or_stop(self, work: runtime.Work) -> None:
        """An error that is no one prompt's ends the whole job at once."""
        try:
            await work()
        except Exception as error:
            failure = self._changed_option(error) if isinstance(error, OtherTenant) else error
            self._failure = self._failure or failure
            self.cancel()
            raise

    def _start_part(self, work: runtime.Work) -> None:
        async def scoped() -> None:
            with scope:
                await self._or_stop(work)

        scope = anyio.CancelScope()
        self._spawn(scoped)
        if scoped in self._tasks:
            self._tasks[scoped] = scope.cancel  # Unlike a task's own cancellation, this respects a shield.

    def _wind_up(self) -> None:
        async def leave() -> None:
            try:
                if any(hook.ended for hook in self._dispatcher.hooks.all):
                    for place in (READY, *[part.number for part in self._journal.parts()]):
                        for row in self._journal.all_at(place):
                            if row.position not in self._busy:
                                self._router.end_unanswered(row)
            finally:
                await self._scheduler.abandon()

        def close() -> None:
            self._journal.close()
            self._dispatcher.unjournalled.discard(self)
            self._tasks.pop(leave, None)
            self._notify()

        if self._is_open and self._cancelled and not self._journal.is_kept:
            self._tasks[leave] = bool  # Nothing cancels it.
            self.runtime.start_task(leave, close)
        else:
            close()


class SpooledJob(JournalledJob):
    """A job whose journal is a `Spool`."""

    _advice = "put it back until the vendor's jobs are collected, or delete that file to give them up"
    _taken: int | None = None  # The position of the result that the caller is storing.

    def __init__(self, *arguments: Any, spool: Spool, **keywords: Any) -> None:
        self._spool = spool
        # A live answer is about to be stored by the caller, so it is journalled only if the caller leaves.
        self._unstored: dict[int, tuple[Row, Response[Any], CallContext]] = {}
        super().__init__(*arguments, **keywords)

    async def next(self) -> BulkResult[Any]:
        if self._taken is not None and self._unstored.pop(self._taken, None) is None:
            self._journal.forget(self._taken)
        self._taken = None
        result = await super().next()
        self._taken = result.index
        return result

    async def join(self) -> None:
        await super().join()
        if self._is_open:
            self._is_open = False
            for answer in self._unstored.values():
                super()._keep(*answer)
            self._journal.close_and_delete_if_empty()

    def _keep(self, row: Row, response: Response[Any], call: CallContext) -> None:
        if self._batch is None and row.position >= self._stored_end:
            self._unstored[row.position] = row, response, call
        else:
            super()._keep(row, response, call)

    def _accept_change(self, problem: str) -> None:
        self._journal.forget_unless_at_vendor(0)
        super()._accept_change(problem)

    def _position(self, index: int, id: Any) -> int:
        return int(id)

    def _changed_prompt(self, position: int) -> InvalidRequestError:
        return InvalidRequestError(
            f"{self._spool.describe(position)} has changed since {self._journal.path} recorded it: "
            + self._advice
        )

    def _check_unchanged(self, row: Row | None, digest: str) -> None:
        if row is not None and row.place != ANSWERED:
            super()._check_unchanged(row, digest)

    async def _meet(self, position: int, id: Any, prompt: Any) -> None:
        if position > self._read and self._read < self._stored_end:
            self._pass_over(position)
        await super()._meet(position, id, prompt)

    async def _check_length(self) -> None:
        self._pass_over(END)

    def _pass_over(self, before: int) -> None:
        """The input has left out the positions from the last one that it gave up to this one."""
        if (position := self._journal.forget_unless_at_vendor(self._read, before)) is not None:
            raise self._changed_prompt(position)
