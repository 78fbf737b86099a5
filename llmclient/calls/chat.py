"""The chat operation: a prompt in, a `Response` out, with typed output, `accept` and continuation."""

import hashlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.callbacks import call_in_caller
from llmclient.chain.call import CallContext
from llmclient.chain.exchange import Exchange
from llmclient.chain.operation import AttemptFailed, Estimate, Operation, PreparedRequest
from llmclient.core.events import DoneEvent, Event
from llmclient.core.http import Headers
from llmclient.core.messages import (
    ChatMessage,
    Part,
    Reasoning,
    Text,
    ToolCall,
    as_content,
    message_bytes,
    text_bytes,
)
from llmclient.core.output import Mismatch, Output
from llmclient.core.response import NO_USAGE, Note, Response
from llmclient.core.tools import tool_bytes
from llmclient.errors import (
    LlmError,
    OutputValidationError,
    ProviderError,
    RejectedResponseError,
    StreamInterruptedError,
)
from llmclient.providers.base import translate
from llmclient.providers.decoder import Decoder
from llmclient.providers.draft import Draft
from llmclient.targets.target import Target
from llmclient.tenants.access import Access
from llmclient.tenants.tenant import read_session
from llmclient.translate.quirks import Quirks
from llmclient.translate.refusals import amend, lasting
from llmclient.translate.request import Request

if TYPE_CHECKING:
    from llmclient.calls.uploads import Uploads

TEMPLATE_TOKENS = 32  # What a chat template adds to a prompt.
TURN_TOKENS = 8  # And to each turn.
_TOOL_TOKENS = 600  # The instructions that providers add for tools or a schema.
_USUAL_ANSWER = 1000
NOTHING = Response(
    ChatMessage("assistant", ""), "", "", 0.0, "other", None, NO_USAGE, (), (), None, Headers({}), None
)
_CONTINUED = Note("continued", "the answer was interrupted, and the next attempt was asked to go on with it")
_GO_ON = (
    "Your last answer was cut off. Continue it from exactly where it stopped. "
    "Do not repeat any of it, and do not mention the interruption."
)


class Chat(Operation[Response[Any]]):
    name = "generate"
    has_effects = True

    partial: Response[Any] = NOTHING  # What the caller holds from attempts that are closed.
    _uploads: "Uploads | None" = None
    _continued: Response[Any] | None = None  # The part that the next attempt goes on with.

    def __init__(self, call: CallContext, messages: list[ChatMessage], streaming: bool = False) -> None:
        super().__init__(call)
        self.messages = messages
        self.streaming = streaming
        self.hedge_after = call.policy.get("hedge_after")
        if call.policy.get("upload"):
            from llmclient.calls.uploads import Uploads

            self._uploads, self.needs_staging = Uploads(call, messages), True
        self._corrections: dict[Target, list[ChatMessage]] = {}  # Turns that ask for valid output again.
        self._amended: dict[Target, Quirks] = {}  # What this call's refusals have taught.

    def settings(self, target: Target) -> Mapping[str, Any]:
        return {**target.defaults, **self.call.options}

    def translate(self, access: Access, allowance: float = math.inf) -> tuple[Request, dict[str, Any]]:
        """The call after the shared rewrites, and the body that spells it."""
        target, tenant, messages = access.target, access.tenant, self.messages
        settings = self.settings(target)
        if self._uploads is not None:
            messages = self._uploads.messages_for(target)
        if tenant is not None:
            settings = {
                **settings,
                "identity": tenant.system,
                "allowance": allowance if tenant.budget else None,
            }
        if self._continued is not None and self._continued.content.strip():
            messages = [
                *messages,
                ChatMessage("assistant", self._continued.content),
                ChatMessage("system", _GO_ON),
            ]
        if target in self._corrections:
            messages = [*messages, *self._corrections[target]]
        quirks = self._amended.get(target, target.quirks)
        # A hedged call streams on the wire, so that the race is over at the first content.
        stream = self.streaming or self.hedge_after is not None
        request, body = translate(
            target.provider, quirks, messages, settings, access.extra_body, self.streaming, stream
        )
        request.notes += access.notes
        for name in ("session", "gateway_skill"):
            if name in self.call.options and name not in quirks["context_headers"]:
                request.note("setting_dropped", f"{name} was left out: this is no agent gateway")
        return request, body

    async def stage(self, access: Access) -> Access:
        assert self._uploads is not None
        return await self._uploads.upload(access, check=lambda: self.translate(access))

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        provider = access.target.provider
        request, body = self.translate(access, allowance)
        prepared = PreparedRequest.json(
            provider.address(provider.path(request)), body, request.notes, request
        )
        request.size = len(prepared.body)
        request.keeps_frames = not self.streaming or self.call.policy.get("keep_frames", False)
        return prepared

    def identity(self, access: Access) -> list[object]:
        """All that decides this provider's answer. It is the same in every process, whole or streamed."""
        self._amended[access.target] = access.target.provider.quirks  # Without what refusals have taught.
        sent = self.prepare(access)
        asked: Request = sent.context
        body = hashlib.sha256(sent.body).hexdigest()
        return [sent.url, body, asked.local_stops, asked.output and asked.output.schema]

    def estimate(self, access: Access, request: PreparedRequest) -> Estimate:
        asked: Request = request.context
        size = text_bytes(asked.system) + sum(map(message_bytes, asked.messages)) + tool_bytes(asked.tools)
        if asked.schema is not None:
            size += text_bytes(codec.to_text(asked.schema))
        overhead = TEMPLATE_TOKENS + TURN_TOKENS * len(asked.messages)
        if asked.tools or asked.schema:
            overhead += _TOOL_TOKENS
        limit, is_callers = asked.settings.get("max_tokens"), "max_tokens" in self.settings(access.target)
        return Estimate(
            size, overhead, limit, (is_callers and limit) or _USUAL_ANSWER, is_elastic=not is_callers
        )

    def decoder(self, target: Target, request: PreparedRequest) -> Decoder:
        return target.provider.decoder(request.context)

    async def finish(self, exchange: Exchange) -> Response[Any]:
        response, policy = self.response_so_far(exchange, is_whole=True), self.call.policy
        self.call.output_is_wrapped = exchange.request.context.wrapped
        if "output" in policy and response.finish_reason != "tool_calls":
            response = _with_output(policy["output"], response, self.call.output_is_wrapped)
        if "accept" in policy and not await self._is_accepted(exchange, response):
            message = "the answer failed the caller's accept test"
            raise AttemptFailed(RejectedResponseError(message, response=response, provider=response.provider))
        return response

    def answered(self, exchange: Exchange, result: Response[Any]) -> Response[Any]:
        target = exchange.target
        if target in self._amended and exchange.access.may_teach:
            target.quirks = lasting(self._amended[target], target.quirks)
        return replace(result, attempts=tuple(self.call.attempts))

    def amend(self, exchange: Exchange, error: LlmError) -> bool:
        if isinstance(error, OutputValidationError):
            return self._ask_to_correct(exchange.target, error)
        if self._uploads is not None and self._uploads.forget_lost(exchange.target, error):
            return True
        quirks = amend(exchange.request.context, error) if isinstance(error, ProviderError) else None
        if quirks is not None:
            self._amended[exchange.target] = quirks
        return quirks is not None

    def last_event(self, result: Response[Any]) -> Event:
        return DoneEvent(result)

    def keep_partial(self, exchange: Exchange) -> None:
        self.partial = self.response_so_far(exchange)

    def can_continue(self, exchange: Exchange) -> bool:
        is_only_words = all(isinstance(part, Text | Reasoning) for part in self.partial.message.parts)
        return is_only_words and "output" not in self.call.policy and not _draft(exchange).has_effects

    def continue_from_partial(self) -> None:
        self._continued = self.partial

    def interruption(self, cause: LlmError) -> LlmError:
        self.partial = replace(self.partial, attempts=tuple(self.call.attempts))
        return StreamInterruptedError(cause, self.partial) if isinstance(cause, ProviderError) else cause

    def response_so_far(
        self, exchange: Exchange, is_whole: bool = False, message: ChatMessage | None = None
    ) -> Response[Any]:
        """`message` takes the place of all that this attempt has decoded."""
        draft, target, notes = _draft(exchange), exchange.target, tuple(exchange.request.notes)
        message, headers = message or draft.message(), exchange.headers()
        if (earlier := self._continued) is not None:
            message = _joined(earlier.reasoning, earlier.content, message)
            notes += (_CONTINUED,) if earlier.content else ()
        names, decoder = target.quirks["context_headers"], exchange.decoder
        return Response(
            message,
            target.name,
            draft.model or target.provider.model,
            (exchange.now() - self.call.began) * 1000,
            (is_whole and draft.finish_reason) or "other",
            draft.raw_finish_reason if is_whole else None,
            draft.usage,
            tuple(self.call.attempts),
            notes,
            exchange.request_id(),
            headers,
            None,
            read_session(headers, names, self.call.tenant) if names else None,
            draft.response_id,
            raw_reply=decoder.raw_reply if is_whole and isinstance(decoder, Decoder) else None,
            # Those of a continuation would pass for the whole answer's.
            logprobs=tuple(draft.logprobs)
            if draft.logprobs and is_whole and _CONTINUED not in notes
            else None,
            service_tier=draft.service_tier,
        )

    async def _is_accepted(self, exchange: Exchange, response: Response[Any]) -> bool:
        exchange.release()
        verdict = await call_in_caller(self.call.policy["accept"], response)
        try:
            return bool(
                await runtime.within(self.call.deadline, verdict) if inspect.isawaitable(verdict) else verdict
            )
        except runtime.Expired:
            raise exchange.failure(self.call.out_of_time()) from None

    def _ask_to_correct(self, target: Target, error: OutputValidationError) -> bool:
        turns = self._corrections.setdefault(target, [])
        has_tries_left = len(turns) // 2 < self.call.policy.get("output_retries", 1)
        if not has_tries_left or error.response.finish_reason in ("length", "content_filter"):
            return False
        problems = "".join(f"\n- {problem}" for problem in error.errors)
        correction = f"That answer is not valid:{problems}\nGive the corrected JSON alone."
        turns += [error.response.message, ChatMessage("user", correction)]
        return True


def _draft(exchange: Exchange) -> Draft:
    assert isinstance(exchange.report, Draft)
    return exchange.report


def _with_output(output: Output, response: Response[Any], wrapped: bool) -> Response[Any]:
    problems = {"length": ["it was cut short"], "content_filter": ["it was refused"]}.get(
        response.finish_reason
    )
    if problems is None:
        try:
            return replace(response, output=output.validate(response.message.text, wrapped))
        except Mismatch as mismatch:
            problems = mismatch.lines
    raise AttemptFailed(OutputValidationError(response, problems))


def _joined(thought: str, said: str, rest: ChatMessage) -> ChatMessage:
    """One turn from the reasoning and text that were cut off, and the next attempt's answer."""
    if not (thought or said):
        return rest
    parts: Sequence[Part] = rest.parts if rest.content else ()
    if said:  # Signatures were issued for the continuation's prompt, so they are of no use with this turn.
        thought += "".join([part.text for part in parts if isinstance(part, Reasoning)])
        others = [part for part in parts if not isinstance(part, Text | Reasoning)]
        unsigned = [replace(part, replay=None) if isinstance(part, ToolCall) else part for part in others]
        parts = [Text(said + rest.text), *unsigned]
    return ChatMessage("assistant", as_content([Reasoning(thought), *parts] if thought else [*parts]))
