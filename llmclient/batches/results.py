"""Results and attempts as the journal stores them."""

from collections.abc import Sequence
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.calls.bulk import is_locked_out
from llmclient.calls.chat import NOTHING
from llmclient.chain.call import CallContext
from llmclient.chain.plan import Plan
from llmclient.core.messages import ChatMessage, final_text
from llmclient.core.output import Mismatch
from llmclient.core.response import Attempt, Response
from llmclient.core.storage import dump_messages, load_messages
from llmclient.errors import LlmError, OutputValidationError, ProviderError, RejectedResponseError

_HOLD_ANSWERS = (OutputValidationError, RejectedResponseError)


class _Answer(msgspec.Struct):
    response: dict[str, Any]
    output_is_wrapped: bool


_ANSWER = msgspec.json.Decoder(_Answer)


def write_messages(messages: Sequence[ChatMessage]) -> bytes:
    return dump_messages(messages).encode()


def read_messages(data: bytes) -> list[ChatMessage]:
    return load_messages(data)


def write_answer(response: Response[Any], call: CallContext) -> bytes:
    # Left to `to_dict`, the raw reply would be copied value by value, and the cost worked out twice.
    fields = replace(response, output=None, raw_reply=None, attempts=()).to_dict()
    fields |= {"raw": response.raw, "attempts": [attempt.to_dict() for attempt in response.attempts]}
    return codec.encode_fixing({"response": fields, "output_is_wrapped": call.output_is_wrapped})[0]


def read_answer(data: bytes, call: CallContext) -> Response[Any]:
    """Raises `OutputValidationError` if the output's type has got a stricter validator since."""
    stored = codec.decode(data, _ANSWER)
    response = Response.from_dict(stored.response)
    if "output" not in call.policy or response.finish_reason == "tool_calls":
        return response
    try:
        return replace(
            response,
            output=call.policy["output"].validate(final_text(response.message), stored.output_is_wrapped),
        )
    except Mismatch as mismatch:
        raise OutputValidationError(response, mismatch.lines) from None


def write_attempts(attempts: Sequence[Attempt]) -> bytes:
    """They are stored as a response's. That response is the last answer that was refused, if there is one."""
    refused = [each.error.response for each in attempts if isinstance(each.error, _HOLD_ANSWERS)]
    carrier = replace(next(filter(None, reversed(refused)), NOTHING), attempts=tuple(attempts), output=None)
    return codec.encode_fixing(carrier.to_dict())[0]


def read_attempts(data: bytes) -> list[Attempt]:
    carrier = Response.from_dict(codec.decode(data, codec.OBJECT))
    for attempt in reversed(carrier.attempts):
        if isinstance(attempt.error, _HOLD_ANSWERS):
            attempt.error.response = replace(carrier, attempts=())
            break
    return list(carrier.attempts)


def final_error(attempts: Sequence[Attempt]) -> LlmError:
    """The error of a prompt that has been down the whole chain, as a live call would make it."""
    asked = [cast(Any, (attempt.provider, attempt.model)) for attempt in attempts]
    plan = Plan.of(list(dict.fromkeys(asked)), retries=0)
    for provider, attempt in zip(asked, attempts, strict=True):
        if attempt.error is not None:
            plan.failed(provider, attempt.error, "never", 0, sent=attempt.outcome != "skipped")
    error = plan.error()
    error.attempts = tuple(attempts)
    return error


def is_lasting(error: Exception) -> bool:
    """Whether the providers' verdict was on the prompt itself, so that a later run should not ask again."""
    if not isinstance(error, ProviderError | OutputValidationError) or is_locked_out(error):
        return False
    outcomes = {attempt.outcome for attempt in error.attempts}
    return "failed" in outcomes and "answered" not in outcomes and not getattr(error, "retryable", False)
