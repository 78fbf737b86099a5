"""A row of `client.health()`."""

from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from llmclient import codec
from llmclient.chain.call import Call
from llmclient.errors import AuthenticationError, InvalidRequestError
from llmclient.state.interface import AttemptScope, State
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


def for_operation(scope: AttemptScope, operation: str) -> AttemptScope:
    """Each kind of call has its own health: a model that cannot embed may still chat. Limits are shared."""
    if operation == "chat":
        return scope
    endpoint, credential = codec.digest(scope.endpoint, operation), codec.digest(scope.credential, operation)
    return replace(scope, endpoint=endpoint, credential=credential)


def health_of(call: Call, target: Target, state: State, operation: Operation) -> Health:
    if operation not in _NAMES:
        raise InvalidRequestError(f"operation must be {' or '.join(map(repr, _NAMES))}, not {operation!r}")
    try:
        scope = call.access(target).scope
    except AuthenticationError:  # The tenant has no key for it, so only the endpoint's health applies.
        scope = replace(target.scope, credential="")
    now = state.standing(for_operation(scope, _NAMES[operation]))
    return Health(
        target.name, target.provider.model, now.state, now.failures, now.wait, len(target.in_flight)
    )
