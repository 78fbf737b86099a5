"""10,000 tenants over three providers that fail and stall, and what a tenant adds to a short call's CPU.

python -m benchmarks.tenants [--engine httpx]
"""

import asyncio
import os
import statistics
import time
from collections import Counter

from llmclient import Attempt, Budget, Limits, LlmClient, LlmError, MemoryState, Tenant, provider

from .chaos import GROWTH, WIRES, left_over, memory
from .command import run_on_engine
from .drivers import API_KEY, MODELS
from .tenant_server import QUICK, providers
from .unreliable import Providers, adapter, answer, verdict

TENANTS, EARLY, AT_ONCE = 10_000, 2_000, 500
BEHAVIOUR = {"fails": 0.2, "stalls": 0.03, "delay": 0.01, "stall": 3}
TIMEOUT, HEDGE_AFTER = 5, 1
ROUNDS, CALLS_A_ROUND = 60, 150
MOST_ADDED = 0.15


def tenant(number: int) -> Tenant:
    """Every third one fetches its key, as from a vault."""
    id = f"t{number}"

    async def fetch() -> str:
        await asyncio.sleep(0.001)
        return f"key-of-{id}"

    key = f"key-of-{id}" if number % 3 else fetch
    return Tenant(id, dict.fromkeys(WIRES, key), f"You speak for {id}.")


def open_files() -> int:
    return len(os.listdir("/dev/fd"))


class Callers:
    """Each tenant makes a whole call and a streamed one, and one of the two is hedged."""

    def __init__(self, at_once: int, hedge_after: float) -> None:
        self.calls: Counter[str] = Counter()
        self.attempts: Counter[str] = Counter()
        self.retried = 0
        self._at_once, self._hedge_after = at_once, hedge_after

    def on_attempt(self, attempt: Attempt) -> None:
        self.attempts[attempt.outcome] += 1

    async def run(self, client: LlmClient, numbers: range) -> int:
        """Gives the most files that were open at once."""
        left = ((number, streamed) for number in numbers for streamed in (False, True))

        async def caller() -> None:
            for number, streamed in left:
                outcome = await self._call(client, number, streamed)
                self.calls[outcome] += 1

        callers, most = asyncio.gather(*(caller() for _ in range(self._at_once))), 0
        while not (await asyncio.wait([callers], timeout=0.1))[0]:
            most = max(most, open_files())
        await callers
        return most

    async def _call(self, client: LlmClient, number: int, streamed: bool) -> str:
        who = tenant(number)
        options = {"tenant": who, "hedge_after": self._hedge_after if number % 2 == streamed else None}
        try:
            if streamed:
                async with client.generate_stream(f"<<{who.id}>>", **options) as stream:
                    async for _ in stream:
                        pass
                response = stream.response
            else:
                response = await client.generate(f"<<{who.id}>>", **options)
        except LlmError:
            return "failed"
        sent = [attempt for attempt in response.attempts if attempt.outcome != "skipped"]
        self.retried += len({attempt.provider for attempt in sent}) < len(sent)
        billed = {(attempt.tenant, attempt.paid_by) for attempt in sent} == {(who.id, "tenant")}
        right = response.content == answer(response.provider, who.id).text
        return "answered" if billed and right else "wrong"


async def unreliable_client(servers: Providers, callers: Callers, engine: str, timeout: float) -> LlmClient:
    chain = [adapter(n, wire, await servers.add(n, wire, **BEHAVIOUR)) for n, wire in WIRES.items()]
    defaults = {"on_interrupt": "restart"}
    return LlmClient(chain, engine=engine, timeout=timeout, defaults=defaults, on_attempt=callers.on_attempt)


async def isolation(servers: Providers, engine: str) -> list[tuple[str, str, bool]]:
    callers, files, began = Callers(AT_ONCE, HEDGE_AFTER), open_files(), time.monotonic()
    async with await unreliable_client(servers, callers, engine, TIMEOUT) as client:
        early_sockets, early = await callers.run(client, range(EARLY)) - files, memory()
        late_sockets, late = await callers.run(client, range(EARLY, TENANTS)) - files, memory()
    print(f"{engine}: {TENANTS:,} tenants, {AT_ONCE} calls at a time, in {time.monotonic() - began:.0f} s")
    left = await left_over(servers, "connections") + open_files() - files
    clean, mixed, calls = await servers.count("clean"), await servers.count("mixed"), callers.calls
    failed, lost, retried = callers.attempts["failed"], callers.attempts["lost"], callers.retried
    span, ceiling = f"by {EARLY:,} and {TENANTS:,} tenants", AT_ONCE * len(WIRES)
    return [
        ("Answered", f"{calls['answered']:,} of {calls.total():,}", calls["failed"] <= calls.total() / 1000),
        (
            "Trouble met",
            f"{failed:,} failed attempts, {lost:,} lost hedges, {retried:,} calls retried",
            bool(failed and lost and retried),
        ),
        ("Requests with another's key or prompt", f"{mixed} of {clean + mixed:,}", clean > 0 and not mixed),
        ("Another's answer or bill", str(calls["wrong"]), not calls["wrong"]),
        (
            f"Most sockets {span}",
            f"{early_sockets:,} and {late_sockets:,}, of at most {ceiling:,}",
            max(early_sockets, late_sockets) <= ceiling,
        ),
        ("Sockets left after closing", str(left), not left),
        (f"Peak memory {span}", f"{early[0]:.0f} and {late[0]:.0f} MB", late[0] <= early[0] * GROWTH),
        (f"Live blocks {span}", f"{early[1]:,} and {late[1]:,}", late[1] <= early[1] * GROWTH),
    ]


async def overhead(servers: Providers, engine: str) -> tuple[str, str, bool]:
    """Each round times every kind of call in turn. A figure is the median over rounds."""
    own = {"credentials": {"openai": "key-of-acme"}, "system": "You speak for Acme."}
    limited = {**own, "limits": Limits(concurrency=4, requests_per_minute=10**6)}
    kinds = {
        "no tenant": None,
        "own key and system text": Tenant("acme", **own),
        "and limits": Tenant("acme", **limited),
        "and a token budget": Tenant("acme", **limited, budget=Budget(tokens=10**12)),
        "and a dollar budget": Tenant("acme", **limited, budget=Budget(tokens=10**12, usd=10**6)),
    }
    quick = provider(f"openai:{MODELS['openai']}", base_url=await servers.add(QUICK), api_key=API_KEY)
    times: dict[str, list[float]] = {kind: [] for kind in kinds}
    async with LlmClient(quick, engine=engine, state=MemoryState()) as client:
        for _ in range(ROUNDS):
            for kind, who in kinds.items():
                began = time.process_time()
                for _ in range(CALLS_A_ROUND):
                    await client.generate("Why is the sky blue?", max_tokens=100, tenant=who)
                times[kind].append((time.process_time() - began) / CALLS_A_ROUND * 1e6)
    added = {}
    for kind, spent in times.items():
        ratios = [one / plain for one, plain in zip(spent, times["no tenant"], strict=True)]
        added[kind] = statistics.median(ratios) - 1
        print(f"{kind:>24}: {statistics.median(spent):4.0f} µs a call, {added[kind]:+.1%}")
    first = added["own key and system text"]
    return "CPU that a tenant adds to a short call", f"{first:.1%}", first < MOST_ADDED


async def main(engine: str) -> int:
    async with providers() as servers:
        return verdict([*await isolation(servers, engine), await overhead(servers, engine)])


if __name__ == "__main__":
    run_on_engine(main, __doc__)
