"""One tiny call to each provider."""

import time
from typing import Any

import anyio
from msgspec.structs import replace

from llmclient import runtime
from llmclient.chain.call import Call
from llmclient.chain.connect import Services
from llmclient.chain.run import Run
from llmclient.core.messages import ChatMessage
from llmclient.core.response import Check
from llmclient.errors import LlmError
from llmclient.targets.chains import ProviderChain
from llmclient.targets.target import Target


class _TinyCall(Call):
    def settings(self, target: Target) -> dict[str, Any]:
        return {
            "max_tokens": 16
        }  # The least that every provider takes. No default prompt or tool goes along.


async def check_all(services: Services, roster: ProviderChain, options: dict[str, Any]) -> list[Check]:
    rows: dict[Target, Check] = {}

    async def check(target: Target) -> None:
        call = _TinyCall(roster, [ChatMessage("user", "Say OK.")], options, {}, live=False)
        began, error = time.perf_counter(), None
        try:
            await Run(replace(services, retries=0), call, [target]).advance()
        except LlmError as failure:
            error = failure
        elapsed = (time.perf_counter() - began) * 1000
        rows[target] = Check(target.name, target.provider.model, error is None, elapsed, error)

    # Now, or the first row's latency would include the engine's import.
    engines, running = services.guarded_engines if roster.untrusted else services.engines, runtime.current()
    if engines.peek(running) is None:
        await engines.open(running)
    async with anyio.create_task_group() as group:
        for target in roster.targets:
            group.start_soon(check, target)
    return [rows[target] for target in roster.targets]
