"""What the caller asks of a bulk job, and the digests that tell whether it is still the same job."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec

from llmclient import codec
from llmclient.batches.members import members_of
from llmclient.chain.call import CallContext
from llmclient.core.policies import is_seconds
from llmclient.core.secrets import mask_body
from llmclient.core.settings import SETTINGS
from llmclient.core.tools import Tool
from llmclient.errors import InvalidRequestError

POLL = 30.0
# These change how a prompt is sent or how long its answer may be, and not what is asked.
_MAY_CHANGE = ("timeout", "headers", "cache", "service_tier", "max_tokens")
ASKING = (*[name for name in SETTINGS if name not in _MAY_CHANGE], "output")
READING = ("output", "tools", "stop")  # An answer cannot be decoded without these.


class Batch(msgspec.Struct, frozen=True, kw_only=True):
    """How `generate_many` uses vendors' batch APIs.

    Args:
        poll: Seconds between two looks at a vendor's job.
        deadline: Seconds from the job's first start. Then the vendors' jobs are cancelled, what they have
            done is collected, and the rest is answered live, at the full price. None waits for the vendors.
    """

    poll: float = POLL
    deadline: float | None = None

    def __post_init__(self) -> None:
        if not is_seconds(self.poll) or math.isinf(self.poll):
            raise InvalidRequestError(f"poll must be a positive number of seconds, not {self.poll!r}")
        if self.deadline is not None and not is_seconds(self.deadline):
            raise InvalidRequestError(f"deadline must be a positive number of seconds, not {self.deadline!r}")


def read_batch(value: object) -> Batch | None:
    if value is None or isinstance(value, bool):
        return Batch() if value else None
    if value is Batch:
        raise InvalidRequestError("batch was given the class Batch: write batch=Batch() or batch=True")
    if not isinstance(value, Batch):
        raise InvalidRequestError(f"batch must be True, False or a Batch, not {type(value).__name__}")
    return value


def tenant_id(call: CallContext) -> str | None:
    return call.tenant.id if call.tenant else None


def option_digests(call: CallContext, names: Iterable[str]) -> dict[str, str]:
    """A digest of each of these options that the call has. It is the same in every process."""
    return {name: codec.digest(_plain(name, call.policy[name])) for name in names if name in call.policy}


def tenant_digests(call: CallContext) -> dict[str, str]:
    """Whose call it is, and what the tenant adds to each prompt."""
    if (tenant := call.tenant) is None:
        return {}
    return {"tenant": codec.digest(tenant.id), "the tenant's system": codec.digest(tenant.system or None)}


def provider_digests(call: CallContext) -> dict[str, dict[str, str]]:
    """For each member of the chain, a digest of each of its own settings that the call does not override."""
    digests = {}
    for key, member in members_of(call.chain).items():
        provider = member.target.provider
        own = {name: value for name, value in provider.defaults.items() if name not in call.options}
        own["extra_body"] = [provider.extra_body, provider.defaults.get("extra_body")]
        digests[key] = {name: codec.digest(_plain(name, own[name])) for name in ASKING if name in own}
    return digests


def changed(before: dict[str, str], now: dict[str, str]) -> str:
    """The names whose digests differ, as text."""
    return ", ".join(sorted(name for name in {*before, *now} if before.get(name) != now.get(name)))


def _plain(name: str, value: Any) -> Any:
    if name == "tools":
        # A tool that the provider runs goes by its name, since the rest may hold a token that changes.
        return [
            [tool.name, tool.description, dict(tool.parameters), tool.strict]
            if isinstance(tool, Tool)
            else tool.name
            for tool in value
        ]
    if name == "extra_body":  # It too may hold a token.
        return mask_body({name: value}, ())
    return value.schema if name == "output" else value
