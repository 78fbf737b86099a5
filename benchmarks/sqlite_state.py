"""What `SqliteState` costs and carries: `python -m benchmarks.sqlite_state`."""

import asyncio
import logging
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from llmclient import Budget, LlmClient, MemoryState, OpenAIChat, SqliteState, Tenant
from llmclient.state.interface import AttemptResult, AttemptScope, Charge, Permit, Quote, TenantBudget

from . import workloads
from .child import Child
from .drivers import API_KEY, MAX_TOKENS, MODELS
from .scale import LIMITS, TENANTS, WORKLOAD, Outages

ROUNDS, CALLS, ATTEMPTS, PROCESSES = 15, 200, 10_000, 4
CASES: dict[str, list[Tenant | None]] = {
    "No budget or limit": [None],
    "A budget": [Tenant(tenant.id, budget=Budget(tokens=10**12)) for tenant in TENANTS],
    "Limits and a budget": [*TENANTS],
}


async def row(origin: str, path: Path, tenants: list[Tenant | None]) -> list[float]:
    """The median CPU for a call on each state, in microseconds."""
    limits = LIMITS if tenants[0] and tenants[0].limits else None
    provider = OpenAIChat(MODELS["openai"], api_key=API_KEY, base_url=f"{origin}/v1", limits=limits)
    prompt = workloads.find(WORKLOAD, False).prompt()
    samples: tuple[list[float], list[float]] = ([], [])
    async with (
        LlmClient(provider, state=MemoryState()) as alone,
        LlmClient(provider, state=SqliteState(path)) as together,
    ):
        for _ in range(ROUNDS):
            for client, taken in zip((alone, together), samples, strict=True):
                began = time.process_time()
                for number in range(CALLS):
                    await client.generate(
                        prompt, max_tokens=MAX_TOKENS, tenant=tenants[number % len(tenants)]
                    )
                taken.append((time.process_time() - began) / CALLS * 1e6)
    return [statistics.median(taken) for taken in samples]


async def table(folder: Path) -> None:
    print("| State in use | Client µs, memory | Client µs, SQLite | Added |\n|---|---|---|---|")
    provider = await Child.start("sqlite-server", [sys.executable, "-m", "benchmarks.server"])
    try:
        origin = (await provider.read())["origin"]
        await provider.ask(name=WORKLOAD, warm_up=False, wire="openai")
        for name, tenants in CASES.items():
            memory, sqlite = await row(origin, folder / f"{name}.db", tenants)
            print(f"| {name} | {memory:.0f} | {sqlite:.0f} | {sqlite - memory:.0f} |")
    finally:
        await provider.stop()


def hammer(path: Path, tenants: int) -> None:
    """Attempts under a budget, with no HTTP in the way."""

    async def attempts() -> None:
        state = SqliteState(path)
        for number in range(ATTEMPTS):
            budget = TenantBudget(f"shop-{number % tenants}", "day", 10**12, None)
            scope = AttemptScope("", "endpoint", "key", None, (), "key", budget.tenant, budget)
            permit = await state.take(scope, 200, Quote(100, 0, 0, 100, 100), False)
            assert isinstance(permit, Permit), permit
            state.settle(permit, AttemptResult("healthy", 57, charge=Charge(57)))
        await state.aclose()

    asyncio.run(attempts())


def main() -> None:
    logging.getLogger("llmclient").addHandler(Outages(logging.WARNING))
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(table(Path(name)))
        for tenants in (1, ATTEMPTS):
            with ProcessPoolExecutor(PROCESSES) as pool:
                began = time.perf_counter()
                list(pool.map(hammer, [Path(name, f"{tenants}.db")] * PROCESSES, [tenants] * PROCESSES))
                rate = PROCESSES * ATTEMPTS / (time.perf_counter() - began)
            print(f"{PROCESSES} processes and {tenants:,} tenant(s): {rate:,.0f} attempts a second")


if __name__ == "__main__":
    main()
