"""What each client does when its primary provider fails and its backup is healthy.

    python -m benchmarks.faults [--clients llmclient,litellm] [--verbose]

There are 20 faults, each on a whole call and on a stream where it can happen to both: 36 cases, in the
OpenAI and Anthropic formats. Every case has its own loopback servers, key and newly made client, in the
environment that `compare` gives it. `setups.py` shows each client's documented fallback and its timeout of
2 s. Retries are its default. The official SDKs and lm15 have no fallback.

A case is right if it ends within 15 s in the whole answer or in a raised error, of any type. It is wrong if
it hangs, if cut, doubled or empty text comes back as an answer, or if the key shows in the error's text,
its traceback or what the process printed. The table also says how many of the right ones were answers.

To be fair to the peers:

- Each must first answer both kinds of call from a healthy primary.
- Errors have their format's own shape. Only one fault echoes the key.
- A backup that is sent the text so far gives only the rest.
- A wrong text that came with no finish reason is marked, since a caller could test for that.
- If a client hands back something with no text field at all, the caller's own error counts as raised.

A key that is echoed shows only in an error that reaches the caller, so a fallback shields a client there.

A stale connection is one that is dropped on its second request. Keep-alives come twice a second, and a drip
is a byte a second. The endless line gives 96 MB at full speed and then 1 kB a second, which bounds memory;
a client with a higher cap than that and no deadline would count as hanging. It runs after the other cases,
since it can block an event loop.

The exit status is 1 if llmclient has a miss, or some client could not be run.
"""

import argparse
import asyncio
import contextlib
import secrets
import sys
from typing import Any

from ..child import Child, ChildError
from ..clients import CLIENTS, OURS, Client
from ..compare import names_from
from ..environments import CACHE, allow_many_sockets, install, python_of, variables_of
from ..report import aligned
from . import ALLOWED, CASES, ENDLESS, HEALTHY, PIECES, Case
from .setups import SETUPS

WIRES = ("openai", "anthropic")
ANSWERED, RAISED = "answered", "raised"
AT_ONCE = 5  # Processes, which mostly wait.
AT_ONCE_ENDLESS = 3  # Each may hold a few copies of two endless lines.


def judge(result: dict[str, Any] | None, key_printed: bool) -> str:
    if result is None:
        return "hang"
    if key_printed or result.get("leaked"):
        return f"key in {'its log' if key_printed else 'the error'}"
    if RAISED in result:
        return f"{RAISED} {result[RAISED]}"
    text, whole = result["text"] or "", "".join(PIECES)
    if text.strip() == whole.strip():
        return ANSWERED
    kind = (
        "empty"
        if not text.strip()
        else "cut"
        if whole.startswith(text)
        else "doubled"
        if whole in text
        else "other"
    )
    return f"{kind} text{'' if result['reason'] else ', no finish reason'}"


async def run_cases(server: Child, worker: Child, wire: str, cases: list[Case]) -> dict[Case, str]:
    keys, orders = [f"sk-{secrets.token_hex(24)}" for _ in cases], []
    for case, key in zip(cases, keys, strict=True):
        origins = (await server.ask(wire=wire, trouble=case.fault, key=key))["origins"]
        orders.append(
            {"origins": origins, "key": key, "streamed": case.streamed, "twice": case.fault == "stale"}
        )
    await worker.ask(cases=orders)
    results = {}
    with contextlib.suppress(TimeoutError):  # The clock is here, since a worker's loop may be blocked.
        async with asyncio.timeout(ALLOWED):
            while len(results) < len(cases):
                result = await worker.read()
                results[result["number"]] = result
    printed = worker.log.read_text(encoding="utf-8", errors="replace")
    return {case: judge(results.get(number), keys[number] in printed) for number, case in enumerate(cases)}


async def run_client(client: Client, wire: str, cases: list[Case]) -> dict[Case, str]:
    name = f"faults-{client.name}-{wire}"
    (CACHE / f"{name}.log").unlink(missing_ok=True)
    serve = [python_of(CLIENTS[OURS]), "-m", "benchmarks.faults.server"]
    work = [python_of(client), "-m", "benchmarks.faults.worker", client.driver, wire]
    async with (
        Child.running("faults", serve) as server,
        Child.running(name, work, variables_of(client)) as worker,
    ):
        healthy = await run_cases(server, worker, wire, [Case(HEALTHY, False), Case(HEALTHY, True)])
        if set(healthy.values()) != {ANSWERED}:
            raise ChildError(f"{client.name} fails on a healthy {wire} server: {', '.join(healthy.values())}")
        return await run_cases(server, worker, wire, cases)


def is_right(verdict: str) -> bool:
    return verdict.startswith((ANSWERED, RAISED))


def show(found: dict[str, dict[str, dict[Case, str]]], verbose: bool) -> None:
    rows = [["Client", *(f"Right, {wire}" for wire in WIRES), "Right", "Of those, answered"]]
    lines = []
    for name, by_wire in found.items():
        verdicts = [verdict for cases in by_wire.values() for verdict in cases.values()]
        counts = [
            f"{sum(map(is_right, by_wire[wire].values()))} of {len(CASES)}" if wire in by_wire else "n/a"
            for wire in WIRES
        ]
        rows.append(
            [
                name,
                *counts,
                f"{sum(map(is_right, verdicts))} of {len(verdicts)}",
                str(verdicts.count(ANSWERED)),
            ]
        )
        for wire, cases in by_wire.items():
            for verdict in sorted({each for each in cases.values() if verbose or not is_right(each)}):
                which = ", ".join(str(case) for case in CASES if cases[case] == verdict)
                lines.append(f"- {name}, {wire}: {verdict}: {which}")
    print(*aligned(rows), "", *lines, sep="\n")


async def run(clients: list[Client], verbose: bool) -> int:
    for client in [CLIENTS[OURS], *clients]:
        install(client)
    allow_many_sockets()
    found = {client.name: {wire: {} for wire in WIRES if wire in client.formats} for client in clients}

    async def fill(client: Client, wire: str, endless: bool, room: asyncio.Semaphore) -> None:
        async with room:
            cases = [case for case in CASES if (case.fault == ENDLESS) == endless]
            found[client.name][wire] |= await run_client(client, wire, cases)

    for endless in (False, True):
        print("the endless line" if endless else "all faults but the endless line", file=sys.stderr)
        room = asyncio.Semaphore(AT_ONCE_ENDLESS if endless else AT_ONCE)
        async with asyncio.TaskGroup() as group:
            for client in clients:
                for wire in found[client.name]:
                    group.create_task(fill(client, wire, endless, room))
    show(found, verbose)
    return int(not all(is_right(each) for cases in found.get(OURS, {}).values() for each in cases.values()))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.faults",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    known = [name for name, each in CLIENTS.items() if each.engine == "default" and each.driver in SETUPS]
    parser.add_argument("--clients", type=names_from(known), default=known, help=f"any of {','.join(known)}")
    parser.add_argument("--verbose", action="store_true", help="list the right cases too")
    options = parser.parse_args()
    return asyncio.run(run([CLIENTS[name] for name in options.clients], options.verbose))


if __name__ == "__main__":
    sys.exit(main())
