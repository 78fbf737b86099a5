"""All the parts of one bulk job: filling them, sending them in turn, and handing their prompts back."""

import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable

import anyio

from llmclient import runtime
from llmclient.batches.items import Request
from llmclient.batches.journal import Journal, Part, Row
from llmclient.batches.members import Member, members_of, no_batch_api
from llmclient.batches.openai import QUEUE_IS_FULL
from llmclient.batches.parts import OutOfTime, VendorPart
from llmclient.batches.protocol import ENVELOPE, Failure, VendorJob
from llmclient.chain.call import CallContext
from llmclient.errors import BudgetExceededError, ConfigurationError, ProviderError
from llmclient.state.interface import log

OVER_BUDGET = "BudgetExceededError"  # The kind of a failure that is no provider's.
_CANCELLING_SECONDS = 900.0  # OpenAI may take ten minutes to cancel a job.
_LEAVING_SECONDS = 30.0
_RESULTS_KEPT = 29 * 86_400  # Seconds. This is Anthropic's, and the others keep them for longer.
_LONG_WAIT = 2  # Polls.


class _Filling:
    def __init__(self, part: VendorPart) -> None:
        self.part, self.count, self.size = part, 0, 0


class Scheduler:
    """`start` runs a task of the job's, and `on_change` is told when prompts are handed back or queued."""

    _has_warned = False

    def __init__(
        self,
        journal: Journal,
        poll: float,
        deadline: float,
        start: Callable[[runtime.Work], None],
        on_change: Callable[[], None],
    ) -> None:
        self.deadline = deadline  # In Unix seconds, since it outlasts the process.
        self._journal, self._poll, self._start, self._on_change = journal, poll, start, on_change
        self._filling: dict[object, _Filling] = {}
        self._sealed: dict[int, VendorPart] = {}
        # One part at a time is in memory, and one is on its way to the disk.
        self._sending, self._downloading = anyio.Lock(), anyio.Lock()

    @property
    def is_idle(self) -> bool:
        return not (self._filling or self._sealed)

    @property
    def is_filling(self) -> bool:
        return bool(self._filling)

    @property
    def is_late(self) -> bool:
        return time.time() >= self.deadline

    @property
    def queued(self) -> int:
        return sum(each.part.count for each in self._sealed.values() if each.part.stage == "running")

    def add(self, row: Row, request: Request, call: CallContext, member: Member) -> None:
        """Put a prompt into the part that is being filled for its provider and tenant."""
        filling, size = self._filling.get(request.group), len(request.body) + ENVELOPE
        if filling is not None and filling.size + size > filling.part.api.most_bytes:
            self._seal(request.group)
            filling = None
        if filling is None:
            part = VendorPart(self._journal.save_part(Part(member=member.key)), call, member, self._poll)
            filling = self._filling[request.group] = _Filling(part)
        row.place = filling.part.part.number
        self._journal.save(row, request.body, request.most)
        filling.count, filling.size = filling.count + 1, filling.size + size
        if filling.count >= filling.part.api.most_items:
            self._seal(request.group)

    def seal_all(self) -> None:
        for group in list(self._filling):
            self._seal(group)

    def resume(self, part: Part, call: CallContext, member: Member) -> None:
        """Take up a part that an earlier run left. One that was not sent is made anew from its prompts."""
        if part.stage in ("filling", "holding", "uploading"):
            part.stage = "settling"
        self._watch(VendorPart(part, call, member, self._poll))

    async def abandon(self) -> None:
        """Cancel the vendors' jobs, when no journal would let a later run collect them."""
        with anyio.move_on_after(_LEAVING_SECONDS):
            async with anyio.create_task_group() as group:
                for each in self._sealed.values():
                    group.start_soon(_logged, each.abandon)

    def _seal(self, group: object) -> None:
        self._watch(self._filling.pop(group).part)

    def _watch(self, each: VendorPart) -> None:
        self._sealed[each.part.number] = each
        self._start(functools.partial(self._live, each))

    async def _live(self, each: VendorPart) -> None:
        part, journal = each.part, self._journal
        if part.stage in ("creating", "running"):
            await each.hold_again()
        try:
            await self._send(each)
            if part.stage == "running":
                self._on_change()
                await self._collect(each)
        except OutOfTime:  # What the vendor has done cannot be had, and may be billed.
            part.failure, part.charge = Failure.unanswered("cancelled"), part.held
        part.stage = "settling"
        journal.save_part(part)
        while not await each.release(part.charge):
            await anyio.sleep(self._poll)
        await each.delete_files()  # First, since the caller may leave as soon as it has the last result.
        while journal.hand_back(part):
            self._on_change()
            await anyio.lowlevel.checkpoint()
        journal.forget_part(part)
        del self._sealed[part.number]
        self._on_change()

    async def _send(self, each: VendorPart) -> None:
        """Leave the part `running`, or else with the failure that its prompts go on with, if any."""
        part, tries = each.part, 0
        while part.stage not in ("running", "settling"):
            if each.may_exist:
                if (job := await each.find(self._is_known, self.deadline)) is not None:
                    return each.adopt(job, self._journal)
                part.stage = "holding"
            if tries > each.call.services.retries or self.is_late:
                return
            if not await self._hold(each):
                return
            try:
                async with self._sending:
                    part.failure = None
                    # A create that is cut off leaves a job that nobody would cancel or collect.
                    with anyio.CancelScope(shield=not self._journal.is_kept):
                        await each.send(self._journal)
            except ProviderError as error:
                self._check_has_api(each, error)
                part.failure, tries = Failure.of(error), tries + 1
                part.failure.is_final = True
                if not each.may_exist:
                    if not error.retryable or tries > each.call.services.retries:
                        return
                    await self._pause(max(self._poll, error.retry_after or 0))

    async def _hold(self, each: VendorPart) -> bool:
        """Reserve for as much of the part as the budget covers, and leave the rest to another part."""
        part, polls = each.part, 0
        while part.period_ends is None and not self.is_late:
            try:
                part.count, part.held, left_over = await each.affordable(self._journal)
                part.stage = "holding" if part.stage == "filling" else part.stage
                self._journal.save_part(part)
                await each.hold()
            except BudgetExceededError as error:
                if error.code == "budget" and part.count == 1:
                    part.failure = Failure(OVER_BUDGET, str(error), error.code)
                    return False
                if polls == _LONG_WAIT and not self._has_warned:
                    self._has_warned = True
                    log.warning("a batch is waiting to be sent, since %s", error)
                polls += 1
                await self._pause(self._poll)  # What is reserved comes free as it is settled.
            else:
                if left_over is not None:
                    self._split(each, left_over)
                break
        return not self.is_late

    def _split(self, each: VendorPart, start: int) -> None:
        rest = self._journal.save_part(Part(member=each.part.member))
        self._journal.move(each.part, rest, start)
        self._watch(VendorPart(rest, each.call, each.member, self._poll))

    async def _collect(self, each: VendorPart) -> None:
        part = each.part
        try:
            job = await self._wait(each)
            part.file = part.file or job.input_file
            if job.failure is not None and job.failure.code == QUEUE_IS_FULL and await self._requeue(each):
                return
            async with self._downloading:
                await each.patiently(lambda: each.collect(job, self._journal), self.deadline)
        except ProviderError as error:
            if error.status != 404:
                raise
            if time.time() < part.sent_at + _RESULTS_KEPT:  # Sending it again would have it paid for twice.
                raise ConfigurationError(
                    f"{each.member.target.name} cannot find the batch {part.vendor_id} or its results "
                    "(HTTP 404). Use a key of the workspace or project that sent it. "
                    "If it was deleted, name another journal to send its prompts again"
                ) from error
            part.failure, part.charge = Failure.unanswered("missing"), part.held

    async def _wait(self, each: VendorPart) -> VendorJob:
        is_cancelled, last_moment = False, math.inf
        while not (job := await each.patiently(each.status, self.deadline)).has_ended:
            if self.is_late and not is_cancelled:
                last_moment = min(last_moment, time.time() + _CANCELLING_SECONDS)
                with contextlib.suppress(
                    ProviderError
                ):  # It may just have ended. If not, this is tried again.
                    await each.api.cancel(job.id)
                    is_cancelled = True
                    continue
            if time.time() >= last_moment:
                raise OutOfTime
            await self._pause(self._poll)
        return job

    async def _requeue(self, each: VendorPart) -> bool:
        """The account's queue had no room. Wait until one of our jobs has left it, or else send less."""

        def ahead() -> set[int]:
            return {
                number
                for number, other in self._sealed.items()
                if other.part.stage == "running"
                and other.part.member == each.part.member
                and other is not each
            }

        positions = [position for position, _ in self._journal.needs(each.part)]
        if not ahead() and len(positions) == 1:
            return False
        each.part.stage = "settling"  # So that two refused parts do not wait for each other.
        self._journal.save_part(each.part)
        if before := ahead():
            while before <= ahead() and not self.is_late:
                await self._pause(self._poll)
        else:
            self._split(each, positions[len(positions) // 2])
        self._split(each, 0)
        return True

    def _check_has_api(self, each: VendorPart, error: ProviderError) -> None:
        """A server that speaks a vendor's format need not have its batches."""
        others = [
            other for other in members_of(each.call.chain).values() if other.api and other is not each.member
        ]
        if error.status in (404, 405) and not each.member.target.provider.endpoint.at_home and not others:
            raise no_batch_api(
                f"{each.member.target.name} has no batch API for this model (HTTP {error.status})"
            )

    def _is_known(self, vendor_id: str) -> bool:
        return any(each.part.vendor_id == vendor_id for each in self._sealed.values())

    async def _pause(self, seconds: float) -> None:
        """Sleep, but not through the deadline."""
        left = self.deadline - time.time()
        await anyio.sleep(min(seconds, left) if left > 0 else seconds)


async def _logged(step: Callable[[], Awaitable[None]]) -> None:
    try:
        await step()
    except Exception as error:
        log.warning("a vendor's batch may still be running: cancelling it raised %s", type(error).__name__)
