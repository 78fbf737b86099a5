"""The life of one part at its vendor. Each stage may be entered again by a later process.

    filling ─▶ holding ─▶ uploading ─▶ creating ─▶ running ─▶ settling

A part is written to the journal before each step that changes anything at the vendor. So a part that is found
`creating` may or may not have a job, and that job is looked for before anything is sent again.
"""

import base64
import contextlib
import hashlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import TypeVar

import anyio

from llmclient import codec
from llmclient.batches.items import Meter, custom_id, read_custom_id
from llmclient.batches.journal import STEP, Journal, Part
from llmclient.batches.members import Member
from llmclient.batches.protocol import Failure, Line, Reply, VendorJob
from llmclient.batches.terms import tenant_id
from llmclient.chain.call import CallContext
from llmclient.chain.gate import budget_error, with_batches
from llmclient.errors import ProviderError
from llmclient.providers.decoder import malformed
from llmclient.state.interface import UNCHECKED, Charge, Denial, Quote, TenantBudget, log

T = TypeVar("T")

TAG_LENGTH = 16
_CLOCK_SKEW = 3600.0  # Between this machine and the vendor.
_MOST_PAGES = 50
_MOST_REFUSALS = 20  # In a row. One 401 or 404 may be a slip, and giving up loses what was paid for.


def tag_of(part: Part, tenant: str | None) -> str:
    """The job's label. No other tenant's part, and none with another size or hold, has the same."""
    digest = hashlib.sha256(codec.encode_fixing([part.name, tenant, part.count, part.held])[0]).digest()
    return base64.b32encode(digest).decode().lower()[:TAG_LENGTH]


class OutOfTime(Exception):
    """The vendor has not answered by the time that the caller gave."""


class VendorPart:
    """One part, and the steps that talk to its vendor or to its tenant's budget."""

    def __init__(self, part: Part, call: CallContext, member: Member, poll: float) -> None:
        self.part, self.call, self.member, self.poll = part, call, member, poll
        self.api = member.open(call)
        self._state = call.services.gate.state
        tenant = call.tenant
        self.budget = TenantBudget.of(tenant.id, tenant.budget) if tenant and tenant.budget else None
        self._not_ours: set[str] = set()

    @property
    def may_exist(self) -> bool:
        """Whether a create was sent, and its outcome is unknown."""
        return self.part.stage == "creating"

    # The budget

    async def affordable(self, journal: Journal) -> tuple[int, Charge, int | None]:
        """How many requests the budget has room for, the most they can use, and the first left over."""
        tokens = nanos = math.inf
        if (budget := self.budget) is not None:
            if (account := await self._state.account(budget)) is None:
                raise budget_error(budget, None, UNCHECKED)
            used = account.spent.plus(account.reserved)
            tokens = math.inf if budget.tokens is None else budget.tokens - used.tokens
            nanos = math.inf if budget.nanos is None else budget.nanos - used.nanos
        count, total = 0, Charge()
        for position, most in journal.needs(self.part):
            # The first always counts, so that the state says why it does not fit.
            if count and (total.tokens + most.tokens > tokens or total.nanos + most.nanos > nanos):
                return count, total, position
            count, total = count + 1, total.plus(most)
        return count, total, None

    async def hold(self) -> None:
        """Reserve the most that the part can use. Raises `BudgetExceededError`."""
        if self.budget is not None:
            verdict = await self._state.hold(self.budget, self.part.name, self.part.held)
            if isinstance(verdict, Denial):
                quote = Quote.exactly(self.part.held)
                denial = await with_batches(verdict, self._state, self.budget, quote)
                error = budget_error(self.budget, quote, denial)
                if "max_tokens" not in {**self.member.target.defaults, **self.call.options}:
                    advice = "Set max_tokens: without it, a batch reserves a long answer for each prompt"
                    error.args = (f"{error.args[0]}. {advice}",)
                raise error
            self.part.period_ends = verdict

    async def hold_again(self) -> None:
        """A state in memory has forgotten the hold since the last run, and Redis may have."""
        if self.budget is not None and (self.part.period_ends or 0) > time.time():
            await self._state.hold(self.budget, self.part.name, self.part.held)

    async def release(self, charge: Charge) -> bool:
        """Put a charge in the place of the hold. Return False if the budget's store is away."""
        part = self.part
        if self.budget is None or part.held == Charge():
            return True
        if part.period_ends is None:  # A process may have died just after it took the hold.
            verdict = await self._state.hold(self.budget, part.name, Charge())
            if isinstance(verdict, Denial):
                return verdict.reason != "unchecked"
            part.period_ends = verdict
        return await self._state.release(self.budget, part.name, part.period_ends, charge)

    def meter(self) -> Meter | None:
        if self.budget is None:
            return None
        each = Charge(*(-(-amount // max(1, self.part.count)) for amount in self.part.held))
        return Meter(self.call, self.member, self.budget, each)

    # Sending

    async def send(self, journal: Journal, with_ids: bool = False) -> None:
        """Start the vendor's job. After a `ProviderError`, the stage is `creating` if there may be one."""
        part, api = self.part, self.api

        def items() -> Iterator[bytes]:
            for position, body, own in journal.requests(part):
                yield api.item(custom_id(api, position, part.tag, own if with_ids else ""), body)

        part.tag = tag_of(part, tenant_id(self.call))
        if api.uploads and part.file is None:
            if part.stage == "uploading":
                await self.delete_files()
            part.stage = "uploading"
            journal.save_part(part)
            part.file = await api.upload(items(), part.tag)
        part.stage, part.sent_at = "creating", time.time()
        journal.save_part(part)
        journal.sync()
        try:
            job = await api.create(items(), part.file, part.tag)
        except ProviderError:
            if not api.was_taken_on:
                part.stage = "holding"
                journal.save_part(part)
            raise
        self.adopt(job, journal)

    def adopt(self, job: VendorJob, journal: Journal) -> None:
        self.part.stage, self.part.vendor_id = "running", job.id
        self.part.file = self.part.file or job.input_file
        journal.save_part(self.part)

    async def find(self, known: Callable[[str], bool], until: float) -> VendorJob | None:
        """The job of a create whose outcome is unknown, or None if there is none. Raises `OutOfTime`.

        A job with no label can be told from another of its size only by its results, so this waits for them.
        """
        looks = 0
        while True:
            found, is_sure = await self.patiently(lambda: self._look(known), until)
            looks += is_sure
            if found is not None or looks == 3:  # The vendor may still have been at work on the request.
                return found
            if not is_sure and time.time() >= until:
                raise OutOfTime
            await anyio.sleep(self.poll)

    async def is_ours(self, job: VendorJob) -> bool | None:
        """Whether the job was made from this part, or None if that cannot be told until it ends."""
        if self.api.has_tags:
            return job.tag == self.part.tag
        if not job.has_ended:
            return None
        async with contextlib.aclosing(self.api.results(job)) as lines:
            async for line in lines:
                return (read_custom_id(line.custom_id) or (0, ""))[1] == self.part.tag
        return False

    async def _look(self, known: Callable[[str], bool]) -> tuple[VendorJob | None, bool]:
        part, cursor, is_sure = self.part, None, True
        for _ in range(_MOST_PAGES):
            jobs, cursor = await self.api.page(cursor)
            for job in jobs:
                if job.tag == part.tag or (part.file is not None and job.input_file == part.file):
                    return job, True
                if job.created is None or known(job.id) or job.id in self._not_ours:
                    continue
                if job.created < part.sent_at - _CLOCK_SKEW:
                    return None, is_sure
                if job.total == part.count:
                    if is_ours := await self.is_ours(job):
                        return job, True
                    if is_ours is None:
                        is_sure = False
                    else:
                        self._not_ours.add(job.id)
            if cursor is None:
                break
        return None, is_sure

    # Waiting and collecting

    async def status(self) -> VendorJob:
        return await self.api.status(self.part.vendor_id or "")

    async def patiently(self, step: Callable[[], Awaitable[T]], until: float = math.inf) -> T:
        """Try a step again at each poll, through any outage. Raises `OutOfTime`, or a lasting refusal."""
        failures = refusals = 0
        while True:
            try:
                return await step()
            except ProviderError as error:
                may_pass = error.code == "timeout" or (error.retryable and error.code != "malformed")
                failures, refusals = failures + 1, 0 if may_pass else refusals + 1
                if refusals == _MOST_REFUSALS:
                    raise
                if time.time() >= until and failures > 1:
                    if error.status == 404 and self.part.stage == "running":
                        raise  # This is no outage, and the job may be there for another key.
                    raise OutOfTime from None
                if failures == 1:
                    log.warning(
                        "a batch at %s cannot be reached: %s",
                        self.member.target.scope.label,
                        type(error).__name__,
                    )
            await anyio.sleep(self.poll)

    async def replies(self, job: VendorJob) -> AsyncGenerator[tuple[int, str | int | None, Reply], None]:
        """Each result's position, the caller's id and the reply. A position is given once."""
        seen: set[int] = set()
        async with contextlib.aclosing(self.api.results(job)) as lines:
            async for line in lines:
                if (read := self._read_id(line)) is not None and read[0] not in seen:
                    seen.add(read[0])
                    yield *read, line.reply
                    if len(seen) % STEP == 0:
                        await anyio.lowlevel.checkpoint()
        if job.answered and not seen:  # Taking them for missing would have every answer paid for again.
            with self.api.named():
                raise malformed(f"the batch has {job.answered} answers, but none is in its results")

    async def collect(self, job: VendorJob, journal: Journal) -> None:
        """Put the results of a job that has ended into the journal, and work out the part's charge."""
        part, meter, some = self.part, self.meter(), []
        if job.bad_lines:
            positions = enumerate(position for position, _ in journal.needs(part))
            some = [
                (at, Reply(failure=job.bad_lines[line])) for line, at in positions if line in job.bad_lines
            ]
        async with contextlib.aclosing(self.replies(job)) as replies:
            async for position, _, reply in replies:
                some.append((position, reply))
                if meter is not None:
                    meter.add(reply)
                if len(some) >= STEP // 5:
                    journal.add_replies(part, some)
                    some = []
        journal.add_replies(part, some)
        part.charge = meter.total if meter else Charge()
        part.failure = job.failure or Failure.unanswered("missing")

    def _read_id(self, line: Line) -> tuple[int, str | int | None] | None:
        read = read_custom_id(line.custom_id)
        return None if read is None or read[1] not in ("", self.part.tag) else (read[0], read[2])

    # Ending

    async def delete_files(self) -> None:
        """Delete what was uploaded. A failure is only logged, since the answers matter more."""
        part = self.part
        try:
            for file in [part.file] if part.file else await self.api.uploaded(part.tag) if part.tag else ():
                await self.api.delete(file)
        except ProviderError as error:
            if error.status != 404:
                log.warning(
                    "the input file of a batch at %s was not deleted: %s",
                    self.member.target.scope.label,
                    type(error).__name__,
                )

    async def abandon(self) -> None:
        """Cancel the job of a caller who has left. Its use is unknown, so the whole hold is charged."""
        part = self.part
        with contextlib.suppress(ProviderError):
            if part.stage == "creating" and (found := (await self._look(lambda _: False))[0]):
                part.vendor_id = found.id
            if part.vendor_id is not None and part.stage in ("creating", "running"):
                await self.api.cancel(part.vendor_id)
        await self.release(part.held if part.stage in ("creating", "running") else part.charge)
        await self.delete_files()
