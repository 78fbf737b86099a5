"""A call of a bulk job: where an ordinary one would be turned away for want of room, it waits."""

import math
import random
from typing import Any

from msgspec.structs import astuple, replace

from llmclient import runtime
from llmclient.chain.call import Call
from llmclient.chain.connect import Services
from llmclient.chain.plan import LONGEST_WAIT
from llmclient.chain.run import Run
from llmclient.core.messages import ChatMessage
from llmclient.core.response import Attempt, Response
from llmclient.errors import BudgetExceededError, LlmError, RateLimitError
from llmclient.targets.target import Deadlines, Target
from llmclient.tenants.access import Access

_RESERVED_PAUSE = 0.2


class _EndlessQueue(Deadlines, frozen=True):
    def for_queue(self, live: bool) -> float:
        return math.inf


class _QueuedCall(Call):
    """Keeps its place in a provider's line for as long as it takes, so that no row starves."""

    def deadlines(self, target: Target) -> Deadlines:
        return _EndlessQueue(*astuple(super().deadlines(target)))

    def access(self, target: Target) -> Access:
        access = super().access(target)
        meters = tuple(replace(m, limits=replace(m.limits, when_full="wait")) for m in access.scope.meters)
        return replace(access, scope=replace(access.scope, meters=meters))


async def generate_patiently(
    services: Services, template: Call, messages: list[ChatMessage]
) -> Response[Any]:
    """Go through the chain as usual, and then queue for the providers that had no room."""
    running = runtime.current()
    began, allowed = running.now(), template.policy.get("total_timeout", math.inf)
    kind, targets = Call, template.roster.order()
    sent: tuple[Attempt, ...] = ()  # By earlier runs.
    while True:
        call = kind(template.roster, messages, template.options, template.policy, live=False)
        call.spent = running.now() - began
        run = Run(services, call, targets)
        try:
            await run.advance()
        except LlmError as error:
            targets, wait = _still_to_ask(error, targets, queued=kind is _QueuedCall)
            error.attempts = sent + error.attempts
            if not targets or running.now() + wait - began >= allowed:
                raise
            sent = tuple(attempt for attempt in error.attempts if attempt.outcome != "skipped")
            kind = Call if isinstance(error, BudgetExceededError) else _QueuedCall
        else:
            assert run.response is not None
            return replace(run.response, attempts=sent + run.response.attempts) if sent else run.response
        await runtime.sleep(wait)


def _still_to_ask(error: LlmError, targets: list[Target], queued: bool) -> tuple[list[Target], float]:
    """Those that were sent nothing only for want of room, and the seconds until one may take the call."""
    asked = {(attempt.provider, attempt.model) for attempt in error.attempts if attempt.outcome != "skipped"}
    waits = {}
    if isinstance(error, BudgetExceededError):
        if error.code == "reserved":  # Calls in flight give back what they do not use.
            waits = {_key(target): _RESERVED_PAUSE * random.uniform(0.5, 1) for target in targets}
    else:
        for attempt in error.attempts:
            if isinstance(reason := attempt.error, RateLimitError):
                # The line does the waiting, unless it just refused to or the provider asked for the pause.
                wait = (reason.retry_after or 0) if queued or reason.code in ("held", "spent") else 0
                waits[attempt.provider, attempt.model] = wait
    agents = {_key(target) for target in targets if target.quirks["runs_tools"]}
    if agents & asked:  # One of them may have run its tools.
        asked |= agents
    waits = {key: wait for key, wait in waits.items() if key not in asked and wait <= LONGEST_WAIT}
    return [target for target in targets if _key(target) in waits], min(waits.values(), default=0) + 0.005


def _key(target: Target) -> tuple[str, str]:
    return target.name, target.provider.model
