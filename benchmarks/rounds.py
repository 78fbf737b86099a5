"""Runs the clients in turn against the server and collects their figures."""

import contextlib
import json
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from .child import Child, ChildError
from .clients import Client
from .environments import InstallError, allow_many_sockets, certificate, install, python_of, variables_of
from .workloads import WORKLOADS

COLD = "cold"
# A peer whose round is this long, and this far behind the fastest peer's figure, is not run again.
SLOW_SECONDS = 1.0
FAR_BEHIND = 3


@dataclass
class Cell:
    """One client on one workload in one format."""

    workload: str
    wire: str
    client: Client
    tls: bool
    figures: list[float] = field(default_factory=list)  # one a round: µs of CPU, or ms for a cold start
    peaks_mb: list[float] = field(default_factory=list)
    partial_values: int | None = None
    kb_sent: float | None = None  # in the request bodies of one call
    unsupported: bool = False
    not_measurable: str | None = None  # why
    error: str | None = None
    last_seconds: float = 0.0

    @property
    def best(self) -> float | None:
        return min(self.figures) if self.figures and not self.error else None

    @property
    def is_official(self) -> bool:
        return self.client.driver in ("openai", "anthropic", "google_genai", "botocore")


def fastest_peer(row: list[Cell]) -> Cell | None:
    peers = [cell for cell in row if cell.client.is_peer and cell.best]
    return min(peers, key=lambda cell: min(cell.figures), default=None)


class Bench:
    """A server, plain or with TLS, and the workers that call it."""

    def __init__(self, server: Child, origin: str, trust: dict[str, str]) -> None:
        self._trust = trust
        self._server = server
        self._origin = origin
        self._workers: dict[str, Child] = {}
        self._refusals: dict[str, str] = {}

    async def run_round(self, cell: Cell) -> None:
        client = cell.client
        if client.name in self._refusals:
            cell.not_measurable = self._refusals[client.name]
            return
        try:
            await (self._time_start(cell) if cell.workload == COLD else self._time_calls(cell))
        except ChildError as error:
            # It is tried even so, in order that the report rests on what it did.
            if cell.tls and client.no_private_ca:
                reason = f"{client.no_private_ca}. It raised {error}"
                cell.not_measurable = self._refusals[client.name] = reason
            else:
                cell.error = str(error)
            # Calls that are still in flight would spoil the next figure.
            await self._workers.pop(client.name).stop()

    async def close(self) -> None:
        for child in [*self._workers.values(), self._server]:
            await child.stop()

    async def _start(self, client: Client, module: str, *arguments: str) -> Child:
        command = [python_of(client), "-m", f"benchmarks.{module}", client.driver, client.engine]
        return await Child.start(
            client.name, [*command, self._origin, *arguments], variables_of(client) | self._trust
        )

    async def _run(self, client: Client, name: str, wire: str, *, warm_up: bool) -> dict[str, Any]:
        if client.name not in self._workers:
            self._workers[client.name] = await self._start(client, "worker")
        await self._server.ask(name=name, warm_up=warm_up, wire=wire)
        result = await self._workers[client.name].ask(name=name, warm_up=warm_up, wire=wire)
        if not result.get("unsupported"):
            result |= await self._server.ask(calls=result["calls"])
        return result

    async def _time_calls(self, cell: Cell) -> None:
        await self._run(cell.client, cell.workload, cell.wire, warm_up=True)
        start = time.perf_counter()
        result = await self._run(cell.client, cell.workload, cell.wire, warm_up=False)
        cell.last_seconds = time.perf_counter() - start
        if result.get("unsupported"):
            cell.unsupported = True
        else:
            cell.figures.append(result["cpu_us"])
            cell.partial_values = result["partial_values"]
            cell.kb_sent = result["kb_sent"]

    async def _time_start(self, cell: Cell) -> None:
        short = WORKLOADS["short"]
        # The worker's imports leave the bytecode compiled and the files in the page cache.
        await self._run(cell.client, short.name, cell.wire, warm_up=True)
        await self._server.ask(name=short.name, warm_up=False, wire=cell.wire)
        start = time.perf_counter()
        child = await self._start(cell.client, "cold_start", cell.wire, json.dumps(short.prompt()))
        try:
            result = await child.read()
            cell.last_seconds = time.perf_counter() - start
        finally:
            await child.stop()
        if result["answer"] != short.reply(short.size).text:
            raise ChildError(f"wrong answer: {result['answer']!r:.120}")
        cell.figures.append(cell.last_seconds * 1000)
        cell.peaks_mb.append(result["peak_mb"])


def _needs_round(cell: Cell, row: list[Cell]) -> bool:
    if cell.error or cell.unsupported or cell.not_measurable:
        return False
    # The lead over the official SDK is reported too, and that SDK need not be near the fastest peer.
    if not cell.client.is_peer or cell.is_official or cell.last_seconds < SLOW_SECONDS:
        return True
    fastest = fastest_peer(row) or cell
    return min(cell.figures) < FAR_BEHIND * min(fastest.figures)


def _install_all(clients: list[Client]) -> dict[str, str]:
    """Returns the error of each client that could not be installed."""
    errors = {}
    for client in clients:
        try:
            install(client)
        except (InstallError, OSError) as error:
            errors[client.name] = f"not installed: {error}"
    return errors


async def _open_bench(stack: contextlib.AsyncExitStack, tls: bool) -> Bench:
    # Plain workers keep their usual roots, since loading those is part of a cold start.
    file, trust = stack.enter_context(certificate()) if tls else ("", {})
    server = await Child.start("server", [sys.executable, "-m", "benchmarks.server", file])
    bench = Bench(server, (await server.read())["origin"], trust)
    stack.push_async_callback(bench.close)
    return bench


async def measure(
    names: list[str], wires: list[str], clients: list[Client], rounds: int, tls: bool
) -> list[Cell]:
    workloads = {name: WORKLOADS["short" if name == COLD else name] for name in names}
    rows = [
        [Cell(name, wire, each, tls or workload.tls) for each in clients if each.runs(workload, wire)]
        for name, workload in workloads.items()
        for wire in wires
    ]
    cells = [cell for row in rows for cell in row]
    errors = _install_all([each for each in clients if any(cell.client is each for cell in cells)])
    for cell in cells:
        cell.error = errors.get(cell.client.name)
    allow_many_sockets()
    async with contextlib.AsyncExitStack() as stack:
        benches = {secure: await _open_bench(stack, secure) for secure in {cell.tls for cell in cells}}
        # Rounds are the outer loop, so that one noisy spell cannot cover all the rounds of a row.
        for number in range(1, rounds + 1):
            print(f"round {number} of {rounds}", file=sys.stderr)
            for row in rows:
                for cell in row:
                    if _needs_round(cell, row):
                        await benches[cell.tls].run_round(cell)
    return cells
