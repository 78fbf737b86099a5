"""How many paced streams one core carries before tokens run late.

    python -m benchmarks.capacity [--clients llmclient,lm15] [--format anthropic]

Each async client runs on one event loop, with the environment and streaming call that `compare` gives it. A
loopback server in another process, which needs a second core, waits until all the streams are open. Then it
sends each a token every 20 ms for a second and a half, with the streams spread evenly over those 20 ms.

A token's delay runs from when it was due until the caller's code has it. A number of streams is carried if
95% of the tokens come before the next is due. The first and last ten of each stream are left out, so this
is the cost of tokens and not of starting calls. A trial that fails narrowly is run once more.

The search doubles from 32 streams and then halves the gap three times, so a figure is good to about 9%. It
stops at 1,000, which is the usual cap on connections; lm15's cap of 100 is raised to that. A client that
falls behind reads several tokens at a time, which is cheaper, so the figure is above 20 ms over a token's
CPU.
"""

import argparse
import asyncio
import math
import sys
from collections.abc import Awaitable, Callable

from ..child import Child, ChildError
from ..clients import CLIENTS, OURS, Client
from ..compare import names_from
from ..environments import InstallError, allow_many_sockets, install, python_of, variables_of
from ..report import aligned, machine
from . import GAP, MOST

FIRST, HALVINGS, NARROWLY = 32, 3, 3


async def search(carries: Callable[[int], Awaitable[bool]]) -> int:
    good, bad = 0, FIRST
    while await carries(bad):
        if bad == MOST:
            return MOST
        good, bad = bad, min(2 * bad, MOST)
    while not good and bad > 1:
        good, bad = (bad // 2, bad) if await carries(bad // 2) else (0, bad // 2)
    for _ in range(HALVINGS if good else 0):
        middle = round(math.sqrt(good * bad))
        good, bad = (middle, bad) if await carries(middle) else (good, middle)
    return good


async def capacity(client: Client, wire: str) -> tuple[int, bool]:
    """The streams carried, and whether it was the server that fell behind in the last trial to fail."""
    server_behind = False

    async def carries(streams: int) -> bool:
        nonlocal server_behind
        for _ in range(2):
            ours, theirs = await asyncio.gather(
                server.ask(wire=wire, streams=streams), worker.ask(streams=streams)
            )
            print(f"{client.name}: {streams} streams, {theirs['late'] * 1000:.1f} ms late", file=sys.stderr)
            if not GAP < theirs["late"] < GAP * NARROWLY:
                break
        if theirs["late"] > GAP:
            server_behind = ours["late"] > theirs["late"] / 2
        return bool(theirs["late"] <= GAP)

    install(client)
    async with Child.running("capacity", [sys.executable, "-m", "benchmarks.capacity.server"]) as server:
        origin = (await server.read())["origin"]
        command = [
            python_of(client),
            "-m",
            "benchmarks.capacity.worker",
            client.driver,
            client.engine,
            origin,
            wire,
        ]
        async with Child.running(client.name, command, variables_of(client)) as worker:
            await worker.read()
            # Untimed, since some clients import much of themselves at their first stream.
            await asyncio.gather(server.ask(wire=wire, streams=2), worker.ask(streams=2))
            return await search(carries), server_behind


async def run(clients: list[Client], wire: str) -> int:
    allow_many_sockets()
    found, notes = {}, []
    for client in clients:
        try:
            found[client.name], server_behind = await capacity(client, wire)
        except (ChildError, InstallError) as error:
            notes.append(f"- {client.name} failed: {error}")
            continue
        if server_behind or found[client.name] == MOST:
            limit = "the cap on connections" if found[client.name] == MOST else "the server's own delay"
            notes.append(f"- {client.name} may carry more: the search ended at {limit}.")
    rows = [[f"{wire} format", "Streams", "Tokens/s", "llmclient carries"]]
    for name, streams in found.items():
        ratio = f"{found[OURS] / streams:.1f}x" if streams and name != OURS and OURS in found else ""
        rows.append([name, f"{streams:,}", f"{streams / GAP:,.0f}", ratio])
    print(
        f"A token every {GAP * 1000:g} ms in each stream; {machine()}.",
        "",
        *aligned(rows),
        "",
        *notes,
        sep="\n",
    )
    return int(len(found) < len(clients))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.capacity",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    known = [name for name, client in CLIENTS.items() if not client.only_blocks]
    parser.add_argument("--clients", type=names_from(known), default=known, metavar="NAMES")
    parser.add_argument("--format", choices=["openai", "anthropic"], default="openai")
    options = parser.parse_args()
    clients = [CLIENTS[name] for name in options.clients if options.format in CLIENTS[name].formats]
    return asyncio.run(run(clients, options.format))


if __name__ == "__main__":
    sys.exit(main())
