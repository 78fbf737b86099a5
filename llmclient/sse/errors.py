"""What a browser may be told of an error. None of it is taken from the error's text."""

from typing import NamedTuple

from llmclient import errors


class PublicError(NamedTuple):
    """An error in words that are safe to show. `status` suits a reply that has not yet begun."""

    code: str
    message: str
    status: int


_UNAVAILABLE = PublicError("unavailable", "The assistant is not available right now.", 503)
_INTERNAL = PublicError("internal", "Something went wrong on our side.", 500)
# The first that fits. A wrong key or an unpaid bill is the operator's affair, and so reads as an outage.
_KINDS: dict[type[errors.LlmError], PublicError] = {
    errors.StreamInterruptedError: PublicError("interrupted", "The answer was cut off.", 502),
    errors.BudgetExceededError: PublicError("budget_exceeded", "The usage limit has been reached.", 429),
    errors.RateLimitError: PublicError("rate_limited", "Too many requests. Try again shortly.", 429),
    errors.ProviderTimeoutError: PublicError("timeout", "The answer took too long.", 504),
    errors.ContextLengthError: PublicError("too_long", "The conversation is too long.", 413),
    errors.OutputValidationError: PublicError("invalid_answer", "No usable answer came back.", 502),
    errors.ProviderError: _UNAVAILABLE,
}


def public_error(error: BaseException) -> PublicError:
    """A code, a fixed sentence and an HTTP status for any exception."""
    if isinstance(error, errors.AllProvidersFailedError):
        kinds = set(map(public_error, error.errors))
        return kinds.pop() if len(kinds) == 1 else _UNAVAILABLE
    if isinstance(error, errors.BudgetExceededError) and error.code != "budget":  # These two pass.
        return _KINDS[errors.RateLimitError] if error.code == "reserved" else _UNAVAILABLE
    return next((public for kind, public in _KINDS.items() if isinstance(error, kind)), _INTERNAL)
