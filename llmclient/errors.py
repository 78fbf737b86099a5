"""Every error that a call can raise.

LlmError
├── ConfigurationError, InvalidRequestError     raised before anything is sent
│   └── UnknownTenantError
├── ProviderError
│   ├── AuthenticationError, BillingError, RateLimitError, UnavailableError, ProviderTimeoutError
│   ├── BadRequestError, ContextLengthError, ModelNotFoundError, InvalidResponseError
│   ├── RejectedResponseError, UnsupportedError, ForbiddenHostError
│   ├── AllProvidersFailedError
│   └── StreamInterruptedError
└── OutputValidationError, BudgetExceededError, ClientClosedError
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llmclient import codec

if TYPE_CHECKING:
    from llmclient.core.messages import ChatMessage
    from llmclient.core.response import Attempt, Response


# The code of an `InvalidResponseError` that is one prompt's bad luck, not the provider's ill health.
BAD_ANSWER = "bad_answer"


class LlmError(Exception):
    """The root of this library's errors. `attempts` lists what the call had tried."""

    attempts: tuple[Attempt, ...] = ()
    messages: Sequence[ChatMessage] = ()  # From an assistant: the turns that the reply had completed.

    def to_dict(self) -> dict[str, Any]:
        """The class's name as `type`, the text as `message`, and every field, as JSON values."""
        fields = {"retryable": self.retryable} if isinstance(self, ProviderError) else {}
        fields |= {name: value for name, value in vars(self).items() if not name.startswith("_")}
        plain: dict[str, Any] = codec.to_plain(fields)
        return {"type": type(self).__name__, "message": str(self.args[0] if self.args else ""), **plain}

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__ with args alone, and drops the cause.
        return _restore, (type(self), self.args), {**self.__dict__, "__cause__": self.__cause__}


def _restore(kind: type[LlmError], args: tuple[Any, ...]) -> LlmError:
    return kind.__new__(kind, *args)


class ConfigurationError(LlmError):
    """The client or a provider is set up wrongly."""


class InvalidRequestError(LlmError):
    """The prompt or an option is wrong."""


class UnknownTenantError(ConfigurationError, InvalidRequestError, LookupError):
    """There is no tenant with this id, or there cannot be one. The id often comes from a request."""


class ClientClosedError(LlmError):
    """The client was closed during the call. No provider is blamed, and nothing is sent again."""

    def __init__(self) -> None:
        super().__init__("the client was closed during the call")


class ProviderError(LlmError):
    """A provider gave no usable answer. `retryable` says whether asking it again could help."""

    retryable: bool = False

    def __init__(
        self,
        message: str,
        *,
        provider: str | None = None,
        status: int | None = None,
        code: str | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.provider = provider
        self.status = status
        self.code = code
        self.retry_after = retry_after
        self.request_id = request_id
        if retryable is not None:
            self.retryable = retryable

    @property
    def message(self) -> str:
        """The text without the provider's name and the status."""
        return str(self.args[0])

    def __str__(self) -> str:
        who = f"{self.provider}: " if self.provider else ""
        status = f" (HTTP {self.status})" if self.status else ""
        return f"{who}{self.message}{status}"


class AuthenticationError(ProviderError):
    """The key is wrong or not allowed to do this, its function failed, or a tenant has none."""


class BillingError(ProviderError):
    """The account has no credit or quota left."""


class RateLimitError(ProviderError):
    """The provider's rate limit, or one of the client's own `Limits`, was reached."""

    retryable = True


class UnavailableError(ProviderError):
    """A server error, or a connection that failed or broke."""

    retryable = True


class ProviderTimeoutError(ProviderError):
    """A timeout ran out."""


class BadRequestError(ProviderError):
    """The provider refused the request as it stands."""


class UnsupportedError(BadRequestError, InvalidRequestError):
    """The request holds something that this provider cannot take, so it was not sent."""


class ForbiddenHostError(BadRequestError, ConfigurationError):
    """A URL in a tenant's own chain leads to an address that is not public, so nothing was sent."""


class ContextLengthError(ProviderError):
    """The prompt does not fit the model's context window."""


class ModelNotFoundError(ProviderError):
    """The provider has no such model for this key."""


class InvalidResponseError(ProviderError):
    """The reply was malformed, cut short or too large."""

    retryable = True


class RejectedResponseError(ProviderError):
    """The answer, kept as `response`, failed the caller's `accept` test."""

    def __init__(self, message: str, *, response: Response[Any] | None = None, **facts: Any) -> None:
        super().__init__(message, **facts)
        self.response = response


class AllProvidersFailedError(ProviderError):
    """No provider in the chain answered. `errors` has each one's last error, in chain order."""

    def __init__(self, errors: Sequence[ProviderError]) -> None:
        statuses = {error.status for error in errors}
        waits = [error.retry_after for error in errors if error.retry_after is not None]
        lines = "".join(f"\n  {type(error).__name__}: {error}" for error in errors)
        super().__init__(
            f"All {len(errors)} providers failed:{lines}",
            status=statuses.pop() if len(statuses) == 1 else None,
            retryable=any(error.retryable for error in errors),
            retry_after=min(waits, default=None),
        )
        self.errors = tuple(errors)

    def __str__(self) -> str:
        return self.message


class StreamInterruptedError(ProviderError):
    """A stream failed after the caller had been given content. `partial` is what was given."""

    def __init__(self, cause: ProviderError, partial: Response[Any]) -> None:
        super().__init__(
            f"the stream was interrupted after {len(partial.content)} characters: {cause.message}",
            provider=cause.provider,
            status=cause.status,
            code=cause.code,
            retryable=cause.retryable,
            retry_after=cause.retry_after,
            request_id=cause.request_id,
        )
        self.partial = partial
        self.__cause__ = cause


class OutputValidationError(LlmError):
    """The answer, kept as `response`, does not match `output`. `errors` has a line for each mismatch."""

    def __init__(self, response: Response[Any], errors: Sequence[str]) -> None:
        super().__init__(f"{response.provider}: the answer is not valid output: {'; '.join(errors)}")
        self.response = response
        self.errors = tuple(errors)


class BudgetExceededError(LlmError):
    """What is left of the tenant's budget does not cover the call, or cannot be checked. Nothing was sent."""

    partial: Response[Any] | None = None  # If a turn had paused: what had been paid for by then.

    def __init__(
        self,
        message: str,
        *,
        tenant: str | None = None,
        code: str = "budget",
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        # "budget", "reserved" by calls in flight, "batch_reserved", or "unchecked" while the store is away.
        self.code = code
        self.tenant = tenant
        self.retry_after = retry_after
