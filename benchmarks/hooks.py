"""What hooks and the response cache cost: `python -m benchmarks.hooks`.

Each row is a short call, or a burst of 1,000 tokens, to a loopback server in another process. The rows take
turns, and a figure is the least CPU of this process in any round. litellm runs in its own environment. That
is version 1.100.0, since the one that `compare` measures has lost its disk cache.
"""

import asyncio
import functools
import math
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any

from . import workloads
from .child import Child
from .clients import CLIENTS
from .drivers import MAX_TOKENS, stay_local
from .environments import provide, variables_of
from .report import aligned

ROUNDS = 40
PROMPT = workloads.find("short", False).prompt()
Calls = dict[str, Callable[[], Awaitable[object]]]


class Before:
    def before(self, call: object) -> None: ...


class Empty(Before):
    def event(self, call: object, event: object) -> None: ...

    def after(self, call: object, response: object) -> None: ...

    def ended(self, call: object, outcome: object) -> None: ...


async def least(calls: Calls, repeats: int, rounds: int = ROUNDS) -> dict[str, float]:
    """Microseconds for each call."""
    figures = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.process_time()
            for _ in range(repeats):
                await call()
            figures[name] = min(figures[name], (time.process_time() - began) / repeats * 1e6)
    return figures


async def ours(server: Child, origin: str, folder: str) -> list[list[str]]:
    from llmclient import LlmClient, ResponseCache, SyncLlmClient

    from .drivers.llmclient import adapter

    setups: dict[str, dict[str, Any]] = {
        "No hook": {},
        "`hooks=[]`": {"hooks": []},
        "An empty `before`": {"hooks": [Before()]},
        "All four methods, empty": {"hooks": [Empty()]},
        "A cache hit": {"response_cache": ResponseCache(folder)},
    }

    async def whole(client: Any, prompt: Any = PROMPT) -> None:
        await client.generate(prompt, max_tokens=MAX_TOKENS)

    async def blocking(client: Any) -> None:
        client.generate(PROMPT, max_tokens=MAX_TOKENS)

    async def streamed(client: Any) -> None:
        async for _ in client.generate_stream("Go on.", max_tokens=MAX_TOKENS):
            pass

    columns = []
    for workload, kind, call, repeats in [
        ("short", LlmClient, whole, 100),
        ("short", SyncLlmClient, blocking, 50),
        ("burst", LlmClient, streamed, 3),
    ]:
        await server.ask(name=workload, warm_up=False, wire="openai")
        clients = {
            name: kind(adapter("primary", "openai", origin), **setup) for name, setup in setups.items()
        }
        calls: Calls = {name: functools.partial(call, client) for name, client in clients.items()}
        figures = await least(calls, repeats)
        columns.append(
            [f"{figure:,.0f} ({figure / figures['No hook'] - 1:+.0%})" for figure in figures.values()]
        )
    head = ["CPU, µs", "Short call", "Blocking short call", "1,000 tokens at once"]
    return [head, *map(list, zip(setups, *columns, strict=True))]


async def theirs(origin: str, folder: str) -> None:
    """Runs in litellm's environment."""
    stay_local()
    import litellm

    from .channel import Channel
    from .drivers.litellm import deployment

    channel = Channel()
    litellm.cache = litellm.Cache(type="disk", disk_cache_dir=folder)
    ask = functools.partial(
        litellm.acompletion,
        messages=PROMPT,
        max_tokens=MAX_TOKENS,
        caching=True,
        **deployment("openai", origin),
    )
    await ask()
    await asyncio.sleep(1)  # It stores an answer in the background.
    assert (await ask())._hidden_params["cache_hit"]
    channel.send(**await least({"hit": ask}, 20, rounds=10))


async def main() -> None:
    litellm = CLIENTS["litellm"]
    python = provide("litellm-cache", "litellm==1.100.0", "diskcache")
    async with Child.running("hooks-server", [sys.executable, "-m", "benchmarks.server"]) as server:
        origin = (await server.read())["origin"]
        with tempfile.TemporaryDirectory() as folder:
            rows = await ours(server, origin, folder)
        await server.ask(name="short", warm_up=False, wire="openai")
        with tempfile.TemporaryDirectory() as folder:
            command = [python, "-m", "benchmarks.hooks", origin, folder]
            async with Child.running("litellm-cache", command, variables_of(litellm)) as peer:
                rows.append(
                    ["A hit in litellm 1.100's disk cache", f"{(await peer.read())['hit']:,.0f}", "", ""]
                )
    print(*aligned(rows), sep="\n")


if __name__ == "__main__":
    asyncio.run(theirs(*sys.argv[1:]) if sys.argv[1:] else main())
