"""What follows a failed attempt. This is the only place that decides it, and it is pure.

Each failure raises three questions. `after_failure` answers them, and the first row that fits counts.

| Whom does the breaker blame? | When |
|---|---|
| Nobody | The caller's own short timeout ran out, or the model botched one answer |
| Nobody, and it counts as healthy | The provider answered, and the caller's test or schema refused that |
| The key | It is wrong, empty or rate-limited, or lacks the model |
| The endpoint | It is down, slow or unreadable |
| Nobody | Anything else, which is the fault of one prompt |

| When is this provider asked again? | When |
|---|---|
| Never | It is an agent gateway, and may have run its tools |
| Now | The operation has amended its request |
| In a later round | The error is retryable, and asks for a wait of at most a minute |
| Never | Otherwise |

| What does the caller see? | When |
|---|---|
| Nothing | It has been given none of this attempt's content |
| An error | `on_interrupt` is "raise", or is "continue" and the content cannot be continued |
| A restart, or the rest of the answer | Otherwise, as `on_interrupt` says |
"""

from typing import Literal, NamedTuple, TypeAlias

from llmclient import errors

OnInterrupt: TypeAlias = Literal["raise", "restart", "continue"]
Blame: TypeAlias = Literal["healthy", "neutral", "endpoint", "credential"]
AskAgain: TypeAlias = Literal["now", "later", "never"]

LONGEST_WAIT = 60.0  # A provider that asks for more is given up on, for this call.

_BLAME: dict[type[errors.LlmError], Blame] = {
    errors.RejectedResponseError: "healthy",
    errors.OutputValidationError: "healthy",
    errors.AuthenticationError: "credential",
    errors.BillingError: "credential",
    errors.RateLimitError: "credential",
    errors.ModelNotFoundError: "credential",  # Which models exist can differ from key to key.
    errors.UnavailableError: "endpoint",
    errors.ProviderTimeoutError: "endpoint",
    errors.InvalidResponseError: "endpoint",
}


class Situation(NamedTuple):
    """What is known of a failure, besides its error."""

    callers_timeout: bool = False  # It only ran out of less time than the client usually allows.
    stalled_on_tenants_key: bool = (
        False  # Time ran out before any connection, perhaps in a tenant's key function.
    )
    may_have_run_tools: bool = False
    amended: bool = False
    shown: bool = False
    can_continue: bool = False
    on_interrupt: OnInterrupt = "raise"


class Step(NamedTuple):
    blame: Blame
    ask_again: AskAgain
    caller_sees: Literal["nothing"] | OnInterrupt


def after_failure(error: errors.LlmError, situation: Situation) -> Step:
    return Step(_blame(error, situation), _ask_again(error, situation), _caller_sees(situation))


def _blame(error: errors.LlmError, situation: Situation) -> Blame:
    if situation.callers_timeout or getattr(error, "code", None) == errors.BAD_ANSWER:
        return "neutral"
    if situation.stalled_on_tenants_key:
        return "credential"
    return next((blame for kind, blame in _BLAME.items() if isinstance(error, kind)), "neutral")


def _ask_again(error: errors.LlmError, situation: Situation) -> AskAgain:
    if situation.may_have_run_tools:
        return "never"
    if situation.amended:
        return "now"
    is_retryable = isinstance(error, errors.ProviderError) and error.retryable
    return "later" if is_retryable and (getattr(error, "retry_after", None) or 0) <= LONGEST_WAIT else "never"


def _caller_sees(situation: Situation) -> Literal["nothing"] | OnInterrupt:
    if not situation.shown:
        return "nothing"
    if situation.on_interrupt == "continue" and not situation.can_continue:
        return "raise"
    return situation.on_interrupt
