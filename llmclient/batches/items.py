"""One prompt in a batch: the request that stands for it, and the reading of its reply.

A reply is read by an ordinary `Run`, whose engine plays back what the batch said. So errors, masking, typed
output, `accept`, `on_attempt` and telemetry are those of a live call.
"""

import base64
import contextlib
import time
from typing import Any, NamedTuple, cast

import msgspec
from msgspec.structs import replace

from llmclient.batches.members import Member
from llmclient.batches.protocol import BatchApi, Reply
from llmclient.calls.prefix import BulkChat, Neighbour
from llmclient.chain import charges
from llmclient.chain.call import CallContext
from llmclient.chain.exchange import Exchange
from llmclient.chain.gate import Gate, PermitRequest
from llmclient.chain.run import Run
from llmclient.core.http import HttpRequest
from llmclient.core.messages import ChatMessage
from llmclient.core.prices import Bill
from llmclient.core.response import Response
from llmclient.core.storage import dump_messages, load_messages
from llmclient.errors import LlmError, ProviderError, UnsupportedError
from llmclient.state.interface import AttemptResult, Charge, Permit, TenantBudget
from llmclient.tenants.access import Access
from llmclient.translate.quirks import Quirks

PAUSED = "batch_paused"
UNKNOWN_PROMPT = [ChatMessage("user", "?")]  # For reading a reply when its prompt is not at hand.


class Amendments(msgspec.Struct, array_like=True):
    """What a provider's earlier replies have changed in a prompt's next request to it."""

    corrections: str | None = None
    quirks: dict[str, Any] | None = None


class Request(NamedTuple):
    body: bytes
    most: Charge  # What it can use of a budget. It is nothing if there is no budget.
    group: object  # Requests may share a batch if this is equal.


class BatchChat(BulkChat):
    """A chat whose next attempt is left for another batch."""

    asks_again = False

    def __init__(
        self,
        call: CallContext,
        messages: list[ChatMessage],
        member: Member,
        amendments: Amendments | None = None,
        neighbour: Neighbour = None,
    ) -> None:
        own = call.another(call.id)
        own.policy.pop("upload", None)  # A vendor's file could expire before the batch is run.
        super().__init__(own, messages, neighbour)
        self.hedge_after, self._member, self._caller = None, member, call
        if amendments is not None and amendments.corrections is not None:
            self._corrections[member.in_batch] = load_messages(amendments.corrections)
        if amendments is not None and amendments.quirks is not None:
            self._amended[member.in_batch] = msgspec.convert(amendments.quirks, Quirks)

    async def request(self) -> Request:
        """Raises `ProviderError` if this provider has to be passed over."""
        access = await self._access()
        request, budget, most = self.prepare(access), access.scope.tenant_budget, Charge()
        if budget is not None:
            quote = charges.quote(self.estimate(access, request), access.target.price_source, budget)
            most = quote.at(quote.most)
        headers = access.call_headers and tuple(access.call_headers.items())
        return Request(
            request.body,
            most,
            (self._member.key, access.scope.credential, access.scope.tenant, budget, headers),
        )

    async def read(self, reply: Reply) -> Response[Any]:
        """The answer in a reply. Raises what a live call to this one provider would."""
        call, playback = self.call, cast(Any, _Playback(reply))
        with contextlib.suppress(ProviderError):  # The run meets this too, and records it.
            access = await self._access()
            # A key is needed only to be masked, so a function is not asked for one.
            call.use(access if isinstance(access.key, str) else replace(access, key=None))
        gate = _OpenGate(call.services.gate.state, 0)
        call.services = replace(
            call.services, gate=gate, engines=playback, guarded_engines=playback, retries=0
        )
        call.attempts = self._caller.attempts
        try:
            return await Run(self, [self._member.in_batch]).complete()
        finally:
            self._caller.output_is_wrapped = call.output_is_wrapped

    def amendments(self) -> Amendments:
        turns, quirks = self._corrections.get(self._member.in_batch), self._amended.get(self._member.in_batch)
        return Amendments(dump_messages(turns) if turns else None, dict(quirks) if quirks else None)

    def amend(self, exchange: Exchange, error: LlmError) -> bool:
        self.asks_again = super().amend(exchange, error)
        return False

    def answered(self, exchange: Exchange, result: Response[Any]) -> Response[Any]:
        return replace(result, attempts=tuple(self.call.attempts))  # A batch's refusals teach no other call.

    async def _access(self) -> Access:
        await self.call.check_setup([self._member.in_batch], billed=True)
        return self.call.access(self._member.in_batch)


class Meter:
    """Adds up what a batch's replies cost a budget, whatever then becomes of each answer."""

    def __init__(self, call: CallContext, member: Member, budget: TenantBudget, each: Charge) -> None:
        """`each` is charged for an answer that does not say what it used."""
        self.total = Charge()
        self._target, self._budget, self._each = member.in_batch, budget, each
        self._chat = BatchChat(call, UNKNOWN_PROMPT, member)
        self._request = self._chat.prepare(self._chat.call.access(member.in_batch))

    def add(self, reply: Reply) -> None:
        if reply.failure is not None or not 200 <= reply.status < 300:
            return
        decoder = self._chat.decoder(self._target, self._request)
        with contextlib.suppress(ProviderError):
            decoder.feed(reply.body)
            decoder.feed(b"")
        report, charge = decoder.report, self._each
        if charges.is_counted(report):
            bill = Bill(
                self._target.price_source, report.model, time.time(), report.cost, report.hour_write_tokens
            )
            charge = charges.charge(self._budget, report.usage, bill)
        self.total = self.total.plus(charge)


def custom_id(api: BatchApi, index: int, tag: str, own: str) -> str:
    """A request's id: its index, the job's tag if the job cannot carry that, and any id of the caller's."""
    return f"{index}-{'' if api.has_tags else tag}-{own}".rstrip("-")


def write_own_id(own: str | int | None) -> str:
    """As letters, digits, `_` and `-`, with a last letter that says how it was written."""
    if own is None or isinstance(own, int):
        return "" if own is None else f"{own:d}n"
    if own.isascii() and own.replace("-", "").replace("_", "").isalnum():
        return f"{own}s"
    return to_base64(own.encode(errors="surrogatepass")) + "b"


def read_custom_id(text: str) -> tuple[int, str, str | int | None] | None:
    """The index, the tag and the caller's id, or None if it is not one of ours."""
    index, tag, own = [*text.split("-", 2), "", ""][:3]
    try:
        return int(index), tag, read_own_id(own)
    except ValueError:
        return None


def read_own_id(written: str) -> str | int | None:
    text, kind = written[:-1], written[-1:]
    if kind == "b":
        return from_base64(text).decode(errors="surrogatepass")
    return int(text) if kind == "n" else text or None


def to_base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def from_base64(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "==")


class _OpenGate(Gate):
    """A reply that is already here takes no slot, says nothing of health, and is charged with its batch."""

    async def enter(self, request: PermitRequest, timeout: float) -> Permit:
        return Permit(request.scope, allowance=request.quote.most if request.quote else 0)

    def leave(self, permit: Permit, result: AttemptResult) -> None:
        return None


class _Playback:
    """Stands for the client's engines, for the one engine, and for its reply."""

    def __init__(self, reply: Reply) -> None:
        self.status, self.headers = (
            reply.status,
            {"x-request-id": reply.request_id} if reply.request_id else {},
        )
        self._failure, self._chunks, self._is_used = reply.failure, iter([reply.body]), False

    def peek(self, loop: object) -> "_Playback":
        return self

    async def send(self, request: HttpRequest) -> "_Playback":
        if self._failure is not None:
            raise self._failure.error()
        if self._is_used:
            raise UnsupportedError("the turn paused, and a batch cannot go on with it", code=PAUSED)
        self._is_used = True
        return self

    async def read(self) -> bytes:
        return next(self._chunks, b"")

    def close(self) -> None:
        return None
