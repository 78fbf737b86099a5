"""What `RedisState` costs and carries: `python -m benchmarks.scale [--redis URL]`.

With no URL it starts the Valkey that the tests use. Its keys have a prefix of their own, and expire.
"""

import argparse
import asyncio
import contextlib
import logging
import platform
import secrets
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from redis.asyncio import Redis

from llmclient import Budget, Limits, LlmClient, MemoryState, OpenAIChat, RedisState, Tenant
from llmclient.state.interface import AttemptResult, AttemptScope, Charge, Meter, Permit, Quote, TenantBudget

from . import workloads
from .child import Child
from .drivers import API_KEY, MAX_TOKENS, MODELS

WORKLOAD = "short"
LIMITS = Limits(concurrency=1000, requests_per_minute=10**7, tokens_per_minute=10**11)
TENANTS = [Tenant(f"shop-{n}", limits=LIMITS, budget=Budget(tokens=10**12)) for n in range(100)]
CASES = {"Health only": False, "Limits and a budget": True}


class Sample(NamedTuple):
    """Each is for one call."""

    seconds: float
    client_cpu: float
    server_cpu: float
    round_trips: float


class Outages(logging.Handler):
    """Local state would take over in silence, and be measured in Redis's name."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.exit(f"The run is void: {record.getMessage()}")


def new_prefix() -> str:
    return f"llmclient-benchmark-{secrets.token_hex(4)}"


async def server_totals(admin: Redis) -> tuple[float, int]:
    cpu, commands = await admin.info("cpu"), await admin.info("commandstats")
    trips = sum(commands.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("eval", "evalsha", "blpop"))
    return cpu["used_cpu_user"] + cpu["used_cpu_sys"], trips


async def sample(call: Callable[[int], Awaitable[Any]], calls: int, lanes: int, admin: Redis) -> Sample:
    numbers = iter(range(calls))

    async def lane() -> None:
        for number in numbers:
            await call(number)

    before = (*await server_totals(admin), time.process_time(), time.perf_counter())
    await asyncio.gather(*[lane() for _ in range(lanes)])
    clocks = (time.process_time(), time.perf_counter())
    server_cpu, trips, client_cpu, seconds = [
        (end - start) / calls
        for start, end in zip(before, (*await server_totals(admin), *clocks), strict=True)
    ]
    return Sample(seconds, client_cpu, server_cpu, trips)


def caller(client: LlmClient, full: bool, apart: bool) -> Callable[[int], Awaitable[None]]:
    prompt = workloads.find(WORKLOAD, False).prompt()

    async def call(number: int) -> None:
        await client.generate(prompt, max_tokens=MAX_TOKENS, tenant=TENANTS[number % 100] if full else None)
        if apart:  # Or this call's settlement would travel with the next call's take.
            await asyncio.sleep(0)

    return call


async def row(url: str, origin: str, full: bool, lanes: int, options: argparse.Namespace) -> list[str]:
    provider = OpenAIChat(
        MODELS["openai"], api_key=API_KEY, base_url=f"{origin}/v1", limits=LIMITS if full else None
    )
    shared = RedisState(url, prefix=new_prefix(), timeout=10)
    samples: tuple[list[Sample], list[Sample]] = ([], [])
    async with (
        Redis.from_url(url) as admin,
        LlmClient(provider, state=MemoryState()) as alone,
        LlmClient(provider, state=shared) as together,
    ):
        for _ in range(1 + options.rounds):
            for client, taken in zip((alone, together), samples, strict=True):
                taken.append(await sample(caller(client, full, lanes == 1), options.calls, lanes, admin))
    # The first round warms up. Noise only adds, so the least of the others is kept.
    memory, redis = [Sample(*map(min, zip(*taken[1:], strict=True))) for taken in samples]
    return [
        f"{max(each.round_trips for each in samples[1][1:]):.2f}",
        *[f"{cpu * 1e6:,.0f}" for cpu in (memory.client_cpu, redis.client_cpu, redis.server_cpu)],
        *[f"{1 / each:,.0f}" for each in (memory.seconds, redis.seconds, redis.server_cpu)],
    ]


async def ceiling(url: str, options: argparse.Namespace) -> str:
    """With no HTTP in the way, one process can play enough workers to keep the server busy."""
    prefix = new_prefix()
    states = [RedisState(url, prefix=prefix, timeout=10) for _ in range(8)]
    quote, result = Quote(100, 0, 0, 100, 100), AttemptResult("healthy", 57, charge=Charge(57))

    async def call(number: int) -> None:
        state, tenant = states[number % len(states)], TENANTS[number % len(TENANTS)].id
        meters = (Meter("key", LIMITS), Meter(f"tenant.{tenant}", LIMITS, own=True))
        scope = AttemptScope(
            "", "endpoint", "key", None, meters, "key", tenant, TenantBudget(tenant, "day", 10**12, None)
        )
        permit = await state.take(scope, 200, quote, False)
        assert isinstance(permit, Permit), permit
        state.settle(permit, result)

    async with Redis.from_url(url) as admin:
        best = min([await sample(call, options.calls, 256, admin) for _ in range(options.rounds)])
    for state in states:
        await state.aclose()
    return f"{1 / best.seconds:,.0f} calls a second, at {best.server_cpu / best.seconds:.0%} of a core"


async def measure(url: str, options: argparse.Namespace) -> None:
    logging.getLogger("llmclient").addHandler(Outages(logging.WARNING))
    async with Redis.from_url(url) as admin:
        about = await admin.info("server")
    version = about.get("valkey_version") or about["redis_version"]
    print(f"Python {platform.python_version()}, {about.get('server_name', 'redis')} {version}\n")
    print(
        "| State in use | Calls at once | Round trips | Client µs, memory | Client µs, Redis | Server µs "
        "| Calls/s, worker on memory | Calls/s, worker on Redis | Calls/s that fill one Redis core |"
    )
    print("|---" * 9 + "|")
    provider = await Child.start("scale-server", [sys.executable, "-m", "benchmarks.server"])
    try:
        origin = (await provider.read())["origin"]
        await provider.ask(name=WORKLOAD, warm_up=False, wire="openai")
        for name, full in CASES.items():
            for lanes in (1, 64):
                print("|", " | ".join([name, str(lanes), *await row(url, origin, full, lanes, options)]), "|")
    finally:
        await provider.stop()
    print(f"\nOne Redis carried {await ceiling(url, options)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redis", metavar="URL", help="a single server that nothing else is using")
    parser.add_argument("--calls", type=int, default=2000, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.calls < 1 or options.rounds < 1:
        parser.error("--calls and --rounds must be 1 or more")
    with contextlib.ExitStack() as stack:
        url = options.redis
        if url is None:
            from tests.real.redis_state.servers import RedisServer

            url = stack.enter_context(RedisServer()).url
        asyncio.run(measure(url, options))


if __name__ == "__main__":
    main()
