"""One client's process: runs a round when told to, and reports its CPU time."""

import asyncio
import inspect
import sys
import time
import traceback
from array import array
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from . import drivers, workloads
from .channel import Channel
from .drivers import Prompt
from .workloads import Workload

ROUND_SECONDS = 0.2
WARM_UP_SECONDS = 0.03


async def _repeat(call: Callable[[], Awaitable[Any]], at_once: int, seconds: float) -> list[Any]:
    answers: list[Any] = []
    end = time.perf_counter() + seconds
    while not answers or time.perf_counter() < end:
        if at_once == 1:
            answers.append(await call())
        else:
            answers += await asyncio.gather(*(call() for _ in range(at_once)))
    return answers


_threads = cache(ThreadPoolExecutor)  # Kept, as a server's are.


async def _repeat_blocking(here: bool, call: Callable[[], Any], at_once: int, seconds: float) -> list[Any]:
    """Each thread makes its calls back to back, so that handing work to it is in nobody's figure."""
    end, loop = time.perf_counter() + seconds, asyncio.get_running_loop()

    def caller() -> list[Any]:
        answers = [call()]
        while time.perf_counter() < end:
            answers.append(call())
        return answers

    if here:
        return caller()
    lists = await asyncio.gather(*(loop.run_in_executor(_threads(at_once), caller) for _ in range(at_once)))
    return [answer for answers in lists for answer in answers]


def _joined(stream: Callable[..., Any], blocking: bool) -> Callable[..., Any]:
    def plain(prompt: Prompt, *extras: Any) -> str:
        pieces: list[str] = []
        stream(prompt, pieces.append, *extras)
        return "".join(pieces)

    async def awaited(prompt: Prompt, *extras: Any) -> str:
        pieces: list[str] = []
        await stream(prompt, pieces.append, *extras)
        return "".join(pieces)

    return plain if blocking else awaited


async def _settle() -> None:
    """Wait until the process is idle: logging that a client does after the answer is still its cost."""
    for _ in range(200):
        before = time.process_time()
        await asyncio.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def _in_32_bits(vectors: list[list[float]]) -> list[list[float]]:
    """A client that holds 32-bit floats may give the shortest decimals that stand for them."""
    return [array("f", vector).tolist() for vector in vectors]


async def _run_round(driver: object, workload: Workload, seconds: float) -> dict[str, Any]:
    method = getattr(driver, workload.method, None)
    if method is None:
        return {"unsupported": True}
    blocking = not inspect.iscoroutinefunction(method)
    if workload.method.endswith("stream"):
        method = _joined(method, blocking)
    repeat = partial(_repeat_blocking, workload.main_thread) if blocking else _repeat
    call = partial(method, workload.prompt(), *workload.extras())

    start = time.process_time()
    answers = await repeat(call, workload.at_once, seconds)
    await _settle()
    cpu = time.process_time() - start

    values = None
    if workload.counts_values:
        values = min(count for _, count in answers)
        answers = [answer for answer, _ in answers]
        if not values:
            return {"error": "wrong answer: no partial values"}
    expected = workload.expected()
    if workload.method == "embed_array":
        answers = [answer.tolist() for answer in answers]
    for answer in answers:
        if answer != expected and not (workload.method == "embed" and _in_32_bits(answer) == expected):
            return {"error": f"wrong answer: {answer!r:.120}"}
    units = len(answers) * (workload.size if workload.unit == "token" else 1)
    return {"calls": len(answers), "cpu_us": cpu / units * 1e6, "partial_values": values}


async def main(module: str, engine: str, origin: str) -> None:
    channel = Channel()
    # Kept until the process exits: collecting an unclosed client can stall the others.
    driver_for = cache(lambda wire: drivers.load(module, wire, origin, engine))
    while True:
        command = await channel.receive()
        workload = workloads.find(command["name"], command["warm_up"])
        seconds = WARM_UP_SECONDS if command["warm_up"] else ROUND_SECONDS
        try:
            channel.send(**await _run_round(driver_for(command["wire"]), workload, seconds))
        except Exception as error:  # whatever a client raises is its result
            traceback.print_exc()
            channel.send(error=f"{type(error).__name__}: {error}"[:300])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
