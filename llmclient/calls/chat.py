"""The chat operation: a prompt in, a `Response` out, with typed output, `accept` and continuation."""

import hashlib
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.callbacks import call_in_caller
from llmclient.calls.resuming import Pause, joined, resumed, turns_to_go_on
from llmclient.chain.call import CallContext
from llmclient.chain.exchange import Exchange
from llmclient.chain.operation import AttemptFailed, Estimate, Operation, PreparedRequest, ReplyDecoder
from llmclient.core.events import DoneEvent, Event
from llmclient.core.http import Headers
from llmclient.core.messages import (
    ChatMessage,
    ProviderPart,
    Reasoning,
    Text,
    final_text,
    message_bytes,
    text_bytes,
)
from llmclient.core.output import Mismatch, Output
from llmclient.core.provider_tools import ProviderTool, WebSearch
from llmclient.core.response import NO_USAGE, Note, Response
from llmclient.core.secrets import body_secrets, mask_body
from llmclient.core.tools import tool_bytes
from llmclient.core.verbatim import Verbatim
from llmclient.errors import (
    BadRequestError,
    BudgetExceededError,
    LlmError,
    OutputValidationError,
    ProviderError,
    RejectedResponseError,
    StreamInterruptedError,
    UnsupportedError,
)
from llmclient.providers import verbatim
from llmclient.providers.base import translate
from llmclient.providers.decoder import Decoder
from llmclient.providers.draft import Draft
from llmclient.targets.target import Target
from llmclient.tenants.access import Access
from llmclient.tenants.tenant import read_session
from llmclient.translate.history import unsupported
from llmclient.translate.hosted import most_searches
from llmclient.translate.quirks import Quirks
from llmclient.translate.refusals import amend, lasting
from llmclient.translate.request import Request

if TYPE_CHECKING:
    from llmclient.calls.uploads import Uploads

TEMPLATE_TOKENS = 32  # What a chat template adds to a prompt.
TURN_TOKENS = 8  # And to each turn.
_TOOL_TOKENS = 600  # The instructions that providers add for tools or a schema.
_USUAL_ANSWER = 1000
_SEARCH_TOKENS = 8000  # What the results of one search add to the prompt, on the high side.
_MOST_PAUSES = 10
NOTHING = Response(
    ChatMessage("assistant", ""), "", "", 0.0, "other", None, NO_USAGE, (), (), None, Headers({}), None
)
_CONTINUED = Note("continued", "the answer was interrupted, and the next attempt was asked to go on with it")


class Chat(Operation[Response[Any]]):
    name = "generate"
    has_effects = True

    partial: Response[Any] = NOTHING  # What the caller holds from attempts that are closed.
    _uploads: "Uploads | None" = None
    _continued: Response[Any] | None = None  # The part that the next attempt goes on with.
    _pause: Pause | None = None
    _pauses = 0
    _masked: Sequence[str] | None = None  # For a preview: the secrets to hide in a `ProviderTool`.
    _refused_verbatim: tuple[Target, ...] = ()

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
        if target in self._corrections:
            messages = [*messages, *self._corrections[target]]
        if (earlier := self._earlier()) is not None:
            messages = [*messages, *self._turns_after(target)]
        if self._pause is not None:
            settings = self._pause.settings_for(target, settings)
        if "tools" in settings and (self._masked is not None or not access.is_trusted):
            settings = {**settings, "tools": [self._guarded(access, tool) for tool in settings["tools"]]}
        quirks = self._amended.get(target, target.quirks)
        # A hedged call streams on the wire, so that the race is over at the first content.
        stream = self.streaming or self.hedge_after is not None
        asked = target.provider, quirks, messages, settings, access.extra_body, self.streaming, stream
        if "verbatim" in settings:
            request, body = verbatim.translate_received(
                *asked, self.call.given, target in self._refused_verbatim
            )
        else:
            request, body = translate(*asked)
        request.notes += access.notes
        if earlier is not None:
            request.said = earlier.content
        for name in ("session", "gateway_skill"):
            if name in self.call.options and name not in quirks["context_headers"]:
                request.note("setting_dropped", f"{name} was left out: this is no agent gateway")
        return request, body

    async def stage(self, access: Access, check: Callable[[], Awaitable[None]]) -> Access:
        assert self._uploads is not None
        return await self._uploads.upload(access, check)

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        provider = access.target.provider
        request, body = self.translate(access, allowance)
        prepared = PreparedRequest.json(
            provider.address(provider.path(request)), body, request.notes, request
        )
        request.size, prepared.headers = len(prepared.body), request.headers
        if request.hosted_tools:
            prepared.secrets = body_secrets({"tools": list(request.tool_specs), **request.tool_body})
        request.keeps_frames = not self.streaming or self.call.policy.get("keep_frames", False)
        if "verbatim" in self.call.options:
            request.keeps_frames |= request.verbatim
            self.call.options["verbatim"].records[:] = [self.call.attempts]
        return prepared

    def hide_secrets(self, known: Sequence[str]) -> None:
        """From now on, requests are only to be shown."""
        self._masked = known

    def identity(self, access: Access) -> list[object]:
        """All that decides this provider's answer. It is the same in every process, whole or streamed."""
        self._amended[access.target] = access.target.provider.quirks  # Without what refusals have taught.
        sent = self.prepare(access)
        asked: Request = sent.context
        body = hashlib.sha256(sent.body).hexdigest()
        own = [asked.verbatim, sorted(asked.headers.items())] if asked.verbatim or asked.headers else []
        return [sent.url, body, asked.local_stops, asked.output and asked.output.schema, *own]

    def estimate(self, access: Access, request: PreparedRequest) -> Estimate:
        asked: Request = request.context
        size = text_bytes(asked.system) + sum(map(message_bytes, asked.messages)) + tool_bytes(asked.tools)
        if asked.schema is not None:
            size += text_bytes(codec.to_text(asked.schema))
        received: Verbatim | None = self.call.options.get("verbatim")
        if received is not None:
            size = max(size, verbatim.prompt_bytes(received))
        overhead = TEMPLATE_TOKENS + TURN_TOKENS * len(asked.messages)
        if asked.tools or asked.schema or (received is not None and "tools" in received.body):
            overhead += _TOOL_TOKENS
        searches = most_searches(asked)
        if asked.hosted_tools:
            overhead += _SEARCH_TOKENS * max(searches, len(asked.hosted_tools))
        if asked.resume_token:
            size += text_bytes(asked.said)
        limit, is_callers = asked.settings.get("max_tokens"), "max_tokens" in self.settings(access.target)
        return Estimate(
            size,
            overhead,
            limit,
            (is_callers and limit) or _USUAL_ANSWER,
            is_elastic=not is_callers,
            searches=searches,
        )

    def decoder(self, target: Target, request: PreparedRequest) -> ReplyDecoder:
        decoder = target.provider.decoder(request.context)
        return verbatim.FrameRelay(decoder) if self.streaming and request.context.verbatim else decoder

    def resumes(self, exchange: Exchange) -> bool:
        draft, target = _draft(exchange), exchange.target
        if not draft.is_paused or exchange.request.context.verbatim:  # That caller resumes it itself.
            return False
        response, settings = self.response_so_far(exchange), self.settings(target)
        is_spent = (response.usage.output_tokens or 0) >= settings.get("max_tokens", math.inf)
        if is_spent or self._pauses >= settings.get("max_pauses", _MOST_PAUSES):
            draft.finish_reason = "length"
            limit = "max_tokens" if is_spent else "max_pauses"
            exchange.request.notes.append(Note("pause_limit", f"the turn paused, and {limit} ended it there"))
            return False
        turn, pause = draft.message(), self._pause
        if pause is not None and pause.target is target:
            turn, asked_with = resumed(pause.turn, turn), pause.asked_with
        else:
            asked_with = self._turns_after(target)
            self._continued = self._earlier()
        self._pause, self._pauses = (
            Pause(response, turn, target, draft.resume_token, asked_with),
            self._pauses + 1,
        )
        self.partial = response if self.streaming else self.partial
        return True

    def explain(self, error: BudgetExceededError) -> None:
        if error.code == "budget" and any(
            [isinstance(t, WebSearch) for t in self.call.policy.get("tools", ())]
        ):
            error.args = (f"{error}. That includes its searches, which WebSearch(max_uses=) limits",)
        if self._pause is not None and not self.streaming:  # A stream has its own `partial`.
            error.partial = replace(self._pause.response, attempts=error.attempts)

    def start_afresh(self) -> None:
        self._pause = self._continued = None

    async def finish(self, exchange: Exchange) -> Response[Any]:
        response, policy = self.response_so_far(exchange, is_whole=True), self.call.policy
        self.call.output_is_wrapped = exchange.request.context.wrapped
        if (
            "output" in policy
            and response.finish_reason != "tool_calls"
            and not exchange.request.context.verbatim
        ):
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
        if exchange.request.context.verbatim and (quirks is not None or isinstance(error, BadRequestError)):
            return self._translate_instead(exchange)
        return quirks is not None

    def _translate_instead(self, exchange: Exchange) -> bool:
        """Servers of one format differ in what they take. Say whether a translation is worth a try."""
        self._refused_verbatim += (exchange.target,)
        try:
            body = self.prepare(exchange.access).body
        except UnsupportedError:
            return False
        return codec.decode(body, codec.OBJECT) != codec.decode(exchange.request.body, codec.OBJECT)

    def last_event(self, result: Response[Any]) -> Event:
        return DoneEvent(result)

    def keep_partial(self, exchange: Exchange) -> None:
        self.partial = self.response_so_far(exchange)

    def can_continue(self, exchange: Exchange) -> bool:
        is_only_words = all(
            isinstance(part, Text | Reasoning | ProviderPart) for part in self.partial.message.parts
        )
        return is_only_words and "output" not in self.call.policy and not _draft(exchange).has_effects

    def continue_from_partial(self) -> None:
        self._continued, self._pause = self.partial, None

    def interruption(self, cause: LlmError) -> LlmError:
        self.partial = replace(self.partial, attempts=tuple(self.call.attempts))
        return StreamInterruptedError(cause, self.partial) if isinstance(cause, ProviderError) else cause

    def response_so_far(
        self, exchange: Exchange, is_whole: bool = False, message: ChatMessage | None = None
    ) -> Response[Any]:
        """`message` takes the place of all that this attempt has decoded."""
        draft, target, notes = _draft(exchange), exchange.target, tuple(exchange.request.notes)
        message, headers = message or draft.message(), exchange.headers()
        usage, pause = draft.usage, self._pause
        if pause is not None:
            usage, notes = pause.response.usage + usage, tuple(dict.fromkeys(pause.response.notes + notes))
        earlier = self._earlier()
        if pause is not None and pause.target is target:
            message, earlier = resumed(pause.turn, message), self._continued
        if earlier is not None:
            message = joined(earlier.message, message)
            notes += (_CONTINUED,) if (pause or earlier.content) and _CONTINUED not in notes else ()
        names, decoder = target.quirks["context_headers"], exchange.decoder
        return Response(
            message,
            target.name,
            draft.model or target.provider.model,
            (exchange.now() - self.call.began) * 1000,
            (is_whole and draft.finish_reason) or "other",
            draft.raw_finish_reason if is_whole else None,
            usage,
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
            if draft.logprobs and is_whole and pause is None and _CONTINUED not in notes
            else None,
            service_tier=draft.service_tier,
        )

    def _earlier(self) -> Response[Any] | None:
        """The answer so far, which the next request goes on with."""
        return self._continued if self._pause is None else self._pause.response

    def _turns_after(self, target: Target) -> list[ChatMessage]:
        """The turns that ask this provider for the rest of the answer."""
        if (pause := self._pause) is not None and pause.target is target:
            has_turn = pause.token is None and pause.turn.content
            return [*pause.asked_with, pause.turn] if has_turn else pause.asked_with
        return [] if (earlier := self._earlier()) is None else turns_to_go_on(earlier.message)

    def _guarded(self, access: Access, tool: object) -> object:
        """A `ProviderTool` may hold the operator's secrets, as an MCP server's token is."""
        if not isinstance(tool, ProviderTool):
            return tool
        if not (access.is_trusted or access.target.provider.endpoint.at_home):
            raise unsupported("a ProviderTool: a tenant chose this URL")
        if self._masked is None:
            return tool
        return replace(tool, spec=mask_body(tool.spec, self._masked), body=mask_body(tool.body, self._masked))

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
            return replace(response, output=output.validate(final_text(response.message), wrapped))
        except Mismatch as mismatch:
            problems = mismatch.lines
    raise AttemptFailed(OutputValidationError(response, problems))
