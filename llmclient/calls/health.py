"""A row of `client.health()`."""

from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from llmclient.chain.call import Call
from llmclient.core import codec
from llmclient.core.errors import AuthenticationError, InvalidRequestError
from llmclient.state.interface import Claim, State
from llmclient.targets.target import Target

Operation: TypeAlias = Literal["generate", "embed", "count_tokens", "list_models"]
_NAMES = {
    "generate": "chat",
    "embed": "embeddings",
    "count_tokens": "count_tokens",
    "list_models": "list_models",
}


class Health(msgspec.Struct, frozen=True):
    """`state` is `healthy`, `resting`, `probing` (its rest is over) or `held` (it asked us to wait).

    `failures` counts those in a row, and `wait` is the seconds left of a rest or a hold.
    """

    provider: str
    model: str
    state: Literal["healthy", "resting", "probing", "held"]
    failures: int
    wait: float
    in_flight: int


def for_operation(claim: Claim, operation: str) -> Claim:
    """Each kind of call has its own health: a model that cannot embed may still chat. Limits are shared."""
    if operation == "chat":
        return claim
    endpoint, credential = codec.digest(claim.endpoint, operation), codec.digest(claim.credential, operation)
    return replace(claim, endpoint=endpoint, credential=credential)


def health_of(call: Call, target: Target, state: State, operation: Operation) -> Health:
    if operation not in _NAMES:
        raise InvalidRequestError(f"operation must be {' or '.join(map(repr, _NAMES))}, not {operation!r}")
    try:
        claim = call.access(target).claim
    except AuthenticationError:  # The tenant has no key for it, so only the endpoint's health applies.
        claim = replace(target.claim, credential="")
    now = state.standing(for_operation(claim, _NAMES[operation]))
    return Health(
        target.name, target.provider.model, now.state, now.failures, now.wait, len(target.in_flight)
    )
