"""A process that makes one call and reports its peak memory. It imports little beyond the client."""

import asyncio
import json
import resource
import sys

from . import drivers
from .channel import Channel


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux `ru_maxrss` survives exec, so it can be the parent's peak.
    with open("/proc/self/status", encoding="utf-8") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:"))


async def main(module: str, engine: str, origin: str, wire: str, prompt: str) -> None:
    channel = Channel()
    driver = drivers.load(module, wire, origin, engine)
    answer = driver.chat(json.loads(prompt))
    if asyncio.iscoroutine(answer):
        answer = await answer
    channel.send(answer=answer, peak_mb=_peak_bytes() / 1e6)
    await channel.receive()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
