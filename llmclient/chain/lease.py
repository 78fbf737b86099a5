"""An attempt's lease, and what its end says of the provider's health and of what was used."""

import msgspec
from msgspec.structs import replace

from llmclient import errors
from llmclient.chain import estimates
from llmclient.chain.gate import Gate
from llmclient.core.response import Attempt
from llmclient.providers.draft import Draft
from llmclient.state.interface import AttemptResult, Charge, Permit
from llmclient.translate.request import Request

_FREE = Charge()
_LONGEST_HOLD = 86_400.0  # No quota lasts longer, and one wrong header must not end a provider for good.
_ANSWERS = (errors.RejectedResponseError, errors.OutputValidationError)
# Which models exist can differ from key to key.
_CREDENTIAL_FAULTS = (
    errors.AuthenticationError,
    errors.BillingError,
    errors.RateLimitError,
    errors.ModelNotFoundError,
)
_ENDPOINT_FAULTS = (errors.UnavailableError, errors.ProviderTimeoutError, errors.InvalidResponseError)


class Lease(msgspec.Struct, frozen=True):
    _gate: Gate
    _permit: Permit

    def pause(self, seconds: float) -> None:
        self._gate.state.pause(self._permit.scope, seconds)

    def settle(self, attempt: Attempt, request: Request, draft: Draft, free: bool, neutral: bool) -> None:
        """`free`: the provider did no work. `neutral`: it is not to be blamed or thanked for this end."""
        permit, tokens, charge = self._permit, attempt.usage.total_tokens, _FREE
        if free:
            tokens = 0  # The estimate is given back.
        elif (tenant_budget := permit.scope.tenant_budget) is not None:
            charge = estimates.charge(tenant_budget, attempt, request, draft)
        result = _judge(attempt.error, tokens and max(0, tokens), charge, neutral)
        if result.verdict == "endpoint" and free and _stalled_for_tenant(attempt):
            result = replace(result, verdict="credential")
        self._gate.leave(permit, result)


def _stalled_for_tenant(attempt: Attempt) -> bool:
    """Time that runs out before there is a connection may have gone on the tenant's key function."""
    error = attempt.error
    return (
        attempt.paid_by == "tenant"
        and isinstance(error, errors.ProviderTimeoutError)
        and error.code != "connect_timeout"
    )


def _hold(error: errors.ProviderError) -> float | None:
    return error.retry_after and min(error.retry_after, _LONGEST_HOLD)


def _judge(error: errors.LlmError | None, tokens: int | None, charge: Charge, neutral: bool) -> AttemptResult:
    if not neutral or isinstance(error, errors.RateLimitError):
        if error is None or isinstance(error, _ANSWERS):
            return AttemptResult("healthy", tokens, False, None, charge)
        if isinstance(error, _CREDENTIAL_FAULTS):
            return AttemptResult(
                "credential", tokens, isinstance(error, errors.BillingError), _hold(error), charge
            )
        if isinstance(error, _ENDPOINT_FAULTS) and error.code != errors.BAD_ANSWER:
            return AttemptResult("endpoint", tokens, False, _hold(error), charge)
    return AttemptResult("neutral", tokens, charge=charge)
