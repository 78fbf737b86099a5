"""What a caller is told of a failure. Nothing here may name the operator's keys, hosts or accounts."""

import logging
import re
import traceback
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from llmclient import errors
from llmclient.providers.base import Provider

log = logging.getLogger("llmclient.gateway")

_PRIVATE = (
    r"\b\d{1,3}(\.\d{1,3}){3}\b(:\d+)?|\[[0-9a-f]*:[0-9a-f:]+\](:\d+)?"
    r"|\b([\w-]{1,63}\.){1,8}(internal|local|lan|svc)\b(:\d+)?"
    r"|\b(org|proj)[-_][a-z0-9]{12,}|\barn:aws\S+|\bprojects/[\w-]+"
    r"|(?<=organization )\(?[0-9a-f-]{36}\)?"
)


class Refusal(Exception):
    """An error in no format yet. `message` is fit to show to the caller."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str | None = None,
        retry_after: float | None = None,
        is_final: bool = False,
    ) -> None:
        super().__init__(message)
        self.message, self.status, self.code, self.retry_after = message, status, code, retry_after
        self.is_final = is_final  # Sending it again soon cannot help, whatever the status suggests.


def masker(members: Iterable[tuple[str, Provider]]) -> Callable[[str], str]:
    """A function that takes these providers' hosts, and any address or account id, out of a text."""
    hosts = {urlsplit(provider.base_url).hostname for _, provider in members}
    own = "".join([rf"\b{re.escape(host)}\b(:\d+)?|" for host in hosts if host])
    pattern = re.compile(own + _PRIVATE, re.IGNORECASE)
    return lambda text: pattern.sub("***", text)


def explain(error: Exception, mask: Callable[[str], str]) -> Refusal:
    """The refusal for any error of a call."""
    match error:
        case Refusal():
            return error
        case errors.AllProvidersFailedError():
            refusal = explain(min(error.errors, key=_rank), mask)
            if refusal.status >= 429:
                refusal.retry_after = error.retry_after
                refusal.is_final = refusal.is_final and not error.retryable
            return refusal
        case errors.StreamInterruptedError(__cause__=Exception() as cause):
            return explain(cause, mask)
        case errors.BudgetExceededError(code="unchecked"):
            return Refusal("The budget cannot be checked now.", 503, "budget_unchecked", error.retry_after)
        case errors.BudgetExceededError():
            is_spent = error.code == "budget"
            code = "insufficient_quota" if is_spent else "budget_reserved"
            return Refusal(mask(str(error)), 429, code, error.retry_after, is_final=is_spent)
        case errors.ProviderError():
            return _from_provider(error, mask)
        case errors.InvalidRequestError():
            return Refusal(mask(str(error)))
        case errors.OutputValidationError():
            problems = "; ".join(error.errors)
            return Refusal(f"The answer does not match the schema: {problems}", 502, "invalid_output")
        case errors.ClientClosedError():
            return Refusal("The gateway is shutting down.", 503)
        case errors.ConfigurationError():
            log.error("a call failed on the configuration: %s", error)
            return Refusal("The gateway is set up wrongly: its log has the cause.", 500, is_final=True)
    # The error's own text is left out, since it may quote the prompt.
    log.error(
        "a call raised %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return Refusal("The gateway failed: its log has the cause.", 500)


def _rank(error: errors.ProviderError) -> int:
    """Of several providers' errors, the caller gets the one that it can do most about."""
    if isinstance(error, errors.UnsupportedError):
        return 4
    if isinstance(error, errors.RateLimitError):
        return 0
    if isinstance(error, errors.BadRequestError | errors.ContextLengthError):
        return 1
    return 2 if error.retryable else 3


def _from_provider(error: errors.ProviderError, mask: Callable[[str], str]) -> Refusal:
    said, code, status = mask(error.message), error.code and mask(error.code), error.status or 0
    match error:
        case errors.UnsupportedError():
            return Refusal(f"No provider of this model can take the request ({said}).", 400, "unsupported")
        case errors.ContextLengthError():
            return Refusal(said, 413 if status == 413 else 400, "context_length_exceeded")
        case errors.BadRequestError():
            return Refusal(said, status if status in (413, 422) else 400, code)
        case errors.RateLimitError():
            return Refusal(said, 429, code if status else "rate_limit_exceeded", error.retry_after or 1)
        case errors.ProviderTimeoutError():
            return Refusal("The provider did not answer in time.", 504, "timeout")
        case errors.UnavailableError() if status and code:  # It came in the provider's own envelope.
            return Refusal(said, status if status in (500, 529) else 503, code, error.retry_after)
        case errors.UnavailableError():
            return Refusal("The provider is unavailable.", 503, "unavailable", error.retry_after)
        case errors.AuthenticationError() | errors.BillingError() | errors.ModelNotFoundError():
            # A 401 or a 404 would tell the caller that its own key or model is wrong.
            message = "The provider refused the gateway's account or model: tell the gateway's operator."
            return Refusal(message, 502, "provider_refused", is_final=True)
    return Refusal("The provider gave no usable answer.", 502, "bad_reply")
