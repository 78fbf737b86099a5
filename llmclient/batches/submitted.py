"""A batch that no process waits for. Its id holds all that another process needs, and nothing secret."""

import contextlib
import hashlib
import hmac
import math
import os
import time
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, Generic, TypeVar

import anyio
import msgspec

from llmclient.batches.items import (
    UNKNOWN_PROMPT,
    BatchChat,
    Request,
    custom_id,
    from_base64,
    to_base64,
    write_own_id,
)
from llmclient.batches.journal import Journal, Part, Progress, Row
from llmclient.batches.members import Member, batch_order, members_of
from llmclient.batches.parts import TAG_LENGTH, OutOfTime, VendorPart, tag_of
from llmclient.batches.protocol import ENVELOPE, Failure, Reply, VendorJob
from llmclient.batches.routing import call_id
from llmclient.batches.terms import POLL, READING, Batch, changed, option_digests, tenant_id
from llmclient.calls.bulk import BulkResult, Prompts, check_prompts, numbered, read_item, split_id
from llmclient.calls.dispatch import Dispatcher
from llmclient.calls.options import GENERATE, CallKind
from llmclient.calls.prefix import SharedPrefix
from llmclient.chain.call import CallContext
from llmclient.core.messages import ChatMessage
from llmclient.core.plain import PlainData
from llmclient.core.response import Response
from llmclient.errors import AuthenticationError, InvalidRequestError, ProviderError, UnavailableError
from llmclient.state.interface import Charge
from llmclient.targets.keys import ask_for_key

T_co = TypeVar("T_co", covariant=True)
_PREFIX = "batch1_"  # The digit is the version of what follows.
_LOOKING_PAUSE = 2.0  # Seconds between the looks for a job whose create had no answer.


class BatchStatus(PlainData, frozen=True):
    """A submitted batch, in the vendor's own counts. Anthropic counts nothing until the end.

    Args:
        done: The vendor has stopped work on it, so `results` does not wait.
        total: The prompts that were submitted.
        answered: Those that the vendor has answered. An answer may yet fail validation.
        failed: Those that failed and, once it is done, all that have no answer.
    """

    done: bool
    total: int
    answered: int
    failed: int


class _Sent(msgspec.Struct, array_like=True):
    """One part, as a job's id has it."""

    name: str
    vendor_id: str
    count: int
    held: Charge
    period_ends: float | None
    seal: bytes
    budget: str  # As `_kind_of_budget` gives it.


class _Ticket(msgspec.Struct, array_like=True):
    member: str
    options: dict[str, str]
    parts: list[_Sent]


class BatchJob(Generic[T_co]):
    """A batch at a vendor. Store `id`, and give it to `open_batch` in any process."""

    def __init__(self, dispatcher: Dispatcher, template: CallContext, id: str) -> None:
        self.id, self._ticket = id, _read_id(id)
        self._dispatcher, self._template = dispatcher, template

    def __repr__(self) -> str:
        return f"BatchJob({', '.join(part.vendor_id for part in self._ticket.parts)})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a batch job cannot be pickled: store job.id, and give it to open_batch")

    async def status(self) -> BatchStatus:
        """Return how far the vendor has come.

        Raises:
            InvalidRequestError: The job is another tenant's, or its provider is not in the chain.
            ProviderError: The vendor did not answer, or no longer has the job.
        """
        return (await self._ask("batch_status"))[0]

    async def cancel(self) -> BatchStatus:
        """Ask the vendor to stop, and return the status. `results` still gives what was answered by then.

        It raises what `status` does.
        """
        return (await self._ask("batch_cancel"))[0]

    async def results(self, *, poll: float = POLL) -> AsyncGenerator[BulkResult[T_co], None]:
        """Wait for the vendor, looking every `poll` seconds, and give one result for each prompt.

        It can be read again for as long as the vendor keeps the results. It raises what `status` does, and
        `InvalidRequestError` if `output`, `tools`, `stop` or the kind of budget has changed.
        """
        Batch(poll=poll)
        if problem := changed(self._ticket.options, option_digests(self._template, READING)):
            raise InvalidRequestError(f"give open_batch the same {problem} as submit_batch had")
        first = 0
        for sent, (each, job) in zip(self._ticket.parts, (await self._ask("batch_status"))[1], strict=True):
            if sent.budget not in ("", _kind_of_budget(each)):  # It would be charged nothing, or elsewhere.
                raise InvalidRequestError(
                    f"the batch was submitted under a budget of {sent.budget}: "
                    "give open_batch the tenant with its budget, so that it can be charged"
                )
            self._dispatcher.check_budget(each.call.options)
            each.poll = poll
            while not job.has_ended:
                await anyio.sleep(poll)
                job = await each.patiently(each.status)
            await _settle(each, job)
            missing = set(range(first, first := first + each.part.count))
            async with contextlib.aclosing(each.replies(job)) as replies:
                async for index, id, reply in replies:
                    if index in missing:
                        missing.remove(index)
                        yield await self._result(each, index, id, reply)
            for index in sorted(missing):
                failure = job.bad_lines.get(index - first + each.part.count) or job.failure
                yield await self._result(
                    each, index, None, Reply(failure=failure or Failure.unanswered("missing"))
                )

    async def _result(
        self, each: VendorPart, index: int, id: str | int | None, reply: Reply
    ) -> BulkResult[Any]:
        def read(call: CallContext, _: object) -> Awaitable[Response[Any]]:
            return BatchChat(call, UNKNOWN_PROMPT, each.member).read(reply)

        call = each.call.another(call_id(self._ticket.parts[0].name, index))
        call.policy["response_cache"] = False  # The prompt, which is the key, is not here.
        try:
            if (hooked := self._dispatcher.hooked(GENERATE, call, ())) is None:
                return BulkResult(index, await read(call, ()), None, id)
            hooked.resume(hooked.call)
            return BulkResult(index, await self._dispatcher.run_hooked(hooked, read), None, id)
        except Exception as error:
            return BulkResult(index, None, error, id)

    async def _ask(self, operation: str) -> tuple[BatchStatus, list[tuple[VendorPart, VendorJob]]]:
        found: list[tuple[VendorPart, VendorJob]] = []

        async def ask(call: CallContext, _: object) -> BatchStatus:
            found.extend([await self._find(call, sent) for sent in self._ticket.parts])
            for each, job in found:
                if operation == "batch_cancel" and not job.has_ended:
                    await each.api.cancel(job.id)
            return BatchStatus(
                all(job.has_ended for _, job in found),
                sum(each.part.count for each, _ in found),
                sum(job.answered for _, job in found),
                sum(each.part.count - job.answered if job.has_ended else job.failed for each, job in found),
            )

        status = await self._dispatcher.run(
            CallKind(operation, BatchStatus), self._template.another(), (), ask
        )
        return status, found

    async def _find(self, call: CallContext, sent: _Sent) -> tuple[VendorPart, VendorJob]:
        """An id proves nothing by itself, since anyone can write one. The vendor's job has to bear it out."""
        member = members_of(call.chain).get(self._ticket.member)
        if member is None or member.api is None:
            raise InvalidRequestError(
                "the batch's provider is not in the chain: give open_batch the same providers and model"
            )
        part = Part(
            name=sent.name, member=member.key, count=sent.count, held=sent.held, vendor_id=sent.vendor_id
        )
        part.period_ends, part.tag = sent.period_ends, tag_of(part, tenant_id(call))
        each = VendorPart(part, call, member, POLL)
        job = await each.status()
        is_sealed = not each.api.has_tags and hmac.compare_digest(sent.seal, await _seal(each))
        if not (is_sealed or await each.is_ours(job)):
            also = (
                ""
                if each.api.has_tags or job.has_ended
                else ", or is still running and was submitted with another key"
            )
            raise InvalidRequestError(f"the batch belongs to another tenant{also}")
        return each, job


async def submit(dispatcher: Dispatcher, template: CallContext, prompts: Prompts) -> BatchJob[Any]:
    """Every prompt is checked before any is sent. If a part then fails, the earlier ones are cancelled."""
    check_prompts(prompts)
    with contextlib.closing(Journal(None)) as journal:
        packer = _Packer(dispatcher, template, journal)
        parts = packer.parts
        try:
            await packer.pack(prompts)
            for each in parts:
                await each.hold()
            for each in parts:
                with anyio.CancelScope(shield=True):  # A create that is cut off leaves a job with no owner.
                    await _send(each, journal, parts)
            sent = [
                _Sent(
                    part.name,
                    part.vendor_id or "",
                    part.count,
                    part.held,
                    part.period_ends,
                    await _seal(each),
                    _kind_of_budget(each),
                )
                for each, part in [(each, each.part) for each in parts]
            ]
        except BaseException as error:
            packer.end_all(error)
            with anyio.move_on_after(30, shield=True):
                for each in parts:
                    await each.abandon()
            raise
    ticket = _Ticket(parts[0].member.key, option_digests(template, READING), sent)
    return BatchJob(dispatcher, template, _PREFIX + to_base64(msgspec.msgpack.encode(ticket)))


class _Packer:
    """Translates the prompts, and divides them into parts."""

    def __init__(self, dispatcher: Dispatcher, template: CallContext, journal: Journal) -> None:
        self._dispatcher, self._template, self._journal = dispatcher, template, journal
        self._name, self._prefix = os.urandom(12).hex(), SharedPrefix()
        self.parts: list[VendorPart] = []
        self._size = self._begun = 0
        self._group: object = None

    async def pack(self, prompts: Prompts) -> None:
        async with numbered(prompts) as items:
            async for index, item in items:
                try:
                    id, prompt = split_id(item)
                    messages = read_item(id, prompt)
                    await self._add(index, write_own_id(id), *await self._before(index, messages))
                except InvalidRequestError as error:
                    error.args = (f"the prompt at index {index}: {error.args[0]}",)
                    raise
                if index % 100 == 99:
                    await anyio.lowlevel.checkpoint()
        if not self.parts:
            raise InvalidRequestError("there are no prompts to submit")

    def end_all(self, error: BaseException) -> None:
        """Tell the hooks that no prompt which they have let through will be answered."""
        for index in range(self._begun if self._dispatcher.hooks.all else 0):
            call = self._template.another(call_id(self._name, index))
            if (hooked := self._dispatcher.hooked(GENERATE, call, ())) is not None:
                hooked.end(error)

    async def _before(self, index: int, messages: list[ChatMessage]) -> tuple[CallContext, list[ChatMessage]]:
        call = self._template.another(call_id(self._name, index))
        if (hooked := self._dispatcher.hooked(GENERATE, call, messages)) is not None:
            try:
                if await hooked.before() is not None:
                    raise InvalidRequestError(
                        "a hook answers it, and a job's id cannot keep that: use generate_many"
                    )
                if hooked.context is not call and (
                    problem := changed(*(option_digests(c, READING) for c in (call, hooked.context)))
                ):
                    raise InvalidRequestError(
                        f"a hook changes its {problem}, and a job's id cannot keep that: use generate_many"
                    )
                call, messages = hooked.context, hooked.subject()
            except Exception as error:
                hooked.end(error)
                await hooked.wait_until_ended()
                raise
        self._begun += 1
        self._dispatcher.check_budget(call.options)
        return call, messages

    async def _add(self, index: int, id: str, call: CallContext, messages: list[ChatMessage]) -> None:
        member = self.parts[0].member if self.parts else await _first_with_a_key(call)
        if member.key not in members_of(call.chain):
            raise InvalidRequestError(
                "a hook gives it another provider than the first prompt has: use generate_many"
            )
        member = members_of(call.chain)[member.key]
        request = await BatchChat(call, messages, member, neighbour=self._prefix.of(messages)).request()
        if self.parts and request.group != self._group:
            raise InvalidRequestError(
                "a hook gives it another tenant or key than the first prompt has: use generate_many"
            )
        self._group = request.group
        each = self._part_for(request, call, member)
        if len(custom_id(each.api, index, "t" * TAG_LENGTH, id)) > each.api.id_length:
            raise InvalidRequestError(
                f"its id is too long to travel with it to {member.target.name}: use a shorter one"
            )
        each.part.count, each.part.held = each.part.count + 1, each.part.held.plus(request.most)
        self._journal.save(Row(index, "", Progress(id, b""), each.part.number), request.body)

    def _part_for(self, request: Request, call: CallContext, member: Member) -> VendorPart:
        size, last = len(request.body) + ENVELOPE, self.parts[-1] if self.parts else None
        if last is None or last.part.count >= last.api.most_items or self._size + size > last.api.most_bytes:
            part = Part(member=member.key) if last else Part(member=member.key, name=self._name)
            self.parts.append(VendorPart(self._journal.save_part(part), call, member, _LOOKING_PAUSE))
            self._size = 0
        self._size += size
        return self.parts[-1]


async def _first_with_a_key(call: CallContext) -> Member:
    members = [member for member in batch_order(call.chain) if member.api is not None]
    await call.check_setup([member.target for member in members], billed=True)
    for member in members:
        with contextlib.suppress(AuthenticationError):
            call.access(member.target)
            return member
    return members[0]


async def _send(each: VendorPart, journal: Journal, parts: list[VendorPart]) -> None:
    def is_known(id: str) -> bool:
        return any(other.part.vendor_id == id for other in parts)

    for tries_left in reversed(range(each.call.services.retries + 1)):
        try:
            return await each.send(journal, with_ids=True)
        except ProviderError as error:
            if each.part.stage == "creating":
                try:
                    if (job := await each.find(is_known, time.time())) is not None:
                        return each.adopt(job, journal)
                except OutOfTime:
                    message = f"the batch may have been created, so it was not sent again: {error.message}"
                    raise UnavailableError(
                        message, provider=error.provider, code="batch_unknown", retryable=False
                    ) from None
                each.part.stage = "holding"
            if not (error.retryable and tries_left) or (error.retry_after or 0) > POLL:
                raise
            await anyio.sleep(error.retry_after or _LOOKING_PAUSE / 4)


async def _settle(each: VendorPart, job: VendorJob) -> None:
    """Charge the budget before any result is given, since the caller may not read them all."""
    if (meter := each.meter()) is not None:
        async with contextlib.aclosing(each.replies(job)) as replies:
            async for _, _, reply in replies:
                meter.add(reply)
        await each.release(meter.total)
    if job.input_file is not None:
        each.part.file = job.input_file
        await each.delete_files()


def _kind_of_budget(each: VendorPart) -> str:
    """Its amount may change while the job runs, but not what is counted."""
    if (budget := each.budget) is None:
        return ""
    return f"{'tokens' if budget.nanos is None else 'dollars'} a {budget.per}"


async def _seal(each: VendorPart) -> bytes:
    """For a job with no label: proof, made with the provider's key, that it is this tenant's."""
    if each.api.has_tags:
        return b""
    await each.call.check_setup([each.member.target], billed=False)
    access = each.call.access(each.member.target)
    key = (
        await ask_for_key(access.key, lambda: math.inf, access.paid_by == "tenant")
        if callable(access.key)
        else access.key
    )
    secret = "\n".join([key if isinstance(key, str) else "", *sorted(each.member.target.secrets)])
    return hmac.digest(secret.encode(), f"{each.part.tag} {each.part.vendor_id}".encode(), hashlib.sha256)[
        :16
    ]


def _read_id(id: object) -> _Ticket:
    if isinstance(id, str):
        version, _, rest = id.strip().partition("_")
        if f"{version}_" == _PREFIX:
            with contextlib.suppress(ValueError, msgspec.DecodeError):
                if (ticket := msgspec.msgpack.decode(from_base64(rest), type=_Ticket)).parts:
                    return ticket
        elif version.startswith("batch") and version[5:].isdigit():
            raise InvalidRequestError("the batch's id is from a newer release: upgrade llmclient")
    raise InvalidRequestError("this is not the whole id of a job from submit_batch")
