"""What a gateway costs: `llmclient serve` beside litellm's proxy, Portkey's gateway and smg. Linux only.

    python -m benchmarks.gateway [--only NAME...] [--seconds N]

Each is one process between a caller of Chat Completions and a provider on loopback. The provider speaks the
same format, or Anthropic's in the rows marked "translated". Every answer is checked.

- CPU a call: of the gateway's processes, for whole answers, eight at a time.
- CPU a token: for streams that come at 50 tokens a second, with each call's own cost included.
- Streams on a core: how many such streams that CPU a token leaves room for.
- Latency added: to calls made one at a time, over the same percentile with no gateway.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from llmclient import Budget
from llmclient.gateway.keys import KeyFile

from .channel import Channel
from .child import Child
from .clients import CLIENTS
from .environments import CACHE, ROOT, InstallError, provide, provide_node
from .server import Connection, Script, listen
from .workloads import Reply

KEY = "sk-benchmark-0123456789"
MODELS = {"openai": "gpt-4.1-mini", "anthropic": "claude-haiku-4-5"}
TOKENS, TOKEN_SECONDS, STREAMS = 150, 0.02, 20
PIECES = [f" word{number}" for number in range(TOKENS)]
PROMPT = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "Why is the sky blue?"},
]


@dataclass
class Launch:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=lambda: {"authorization": f"Bearer {KEY}"})
    model: str = "default"


def llmclient(folder: Path, port: int, origin: str, wire: str) -> Launch:
    url = origin + ("/v1" if wire == "openai" else "")
    spec = f"{'openai-chat' if wire == 'openai' else wire}:{MODELS[wire]}"
    table = f'[[providers]]\nmodel = "{spec}"\nbase_url = "{url}"\napi_key_env = "PROVIDER_KEY"\n'
    prices = f'[prices]\n"{MODELS[wire]}" = "{wire}:{MODELS[wire]}"\n'  # As on the vendor's own host.
    (folder / "llm.toml").write_text(table + prices)
    command = [sys.executable, "-m", "llmclient.cli", "serve", "-c", "llm.toml", "--port", str(port)]
    return Launch(command, {"LLMCLIENT_SERVE_KEY": KEY, "PROVIDER_KEY": KEY, "PYTHONPATH": str(ROOT)})


def llmclient_with_a_budget(folder: Path, port: int, origin: str, wire: str) -> Launch:
    launch = llmclient(folder, port, origin, wire)
    key, _ = KeyFile(folder / "llm.keys.db").add("tenant", budget=Budget(usd=10**6))
    launch.headers = {"authorization": f"Bearer {key}"}
    return launch


def litellm(folder: Path, port: int, origin: str, wire: str) -> Launch:
    program = str(Path(provide("gateway-litellm", "litellm[proxy]==1.116.0")).with_name("litellm"))
    url = origin + ("/v1" if wire == "openai" else "")
    target = {"model": f"{wire}/{MODELS[wire]}", "api_base": url, "api_key": KEY}
    config = {"model_list": [{"model_name": "default", "litellm_params": target}]}
    (folder / "config.yaml").write_text(json.dumps({**config, "general_settings": {"master_key": KEY}}))
    options = f"--config config.yaml --host 127.0.0.1 --port {port} --telemetry False"
    offline = CLIENTS["litellm"].variables
    return Launch([program, *options.split()], dict(offline))


def portkey(folder: Path, port: int, origin: str, wire: str) -> Launch:
    packages = Path(provide_node("gateway-portkey", "@portkey-ai/gateway@1.15.2"), "node_modules")
    program = packages / "@portkey-ai/gateway/build/start-server.js"
    command = ["node", "--require", str(Path(__file__).with_name("loopback.cjs")), str(program)]
    launch = Launch(
        [*command, f"--port={port}", "--headless"], {"NODE_ENV": "production"}, model=MODELS[wire]
    )
    launch.headers |= {"x-portkey-provider": wire, "x-portkey-custom-host": f"{origin}/v1"}
    return launch


def smg(folder: Path, port: int, origin: str, wire: str) -> Launch:
    program = str(Path(provide("gateway-smg", "smg==1.13.0")).with_name("smg"))
    options = (
        f"launch --host 127.0.0.1 --port {port} --backend openai --worker-urls {origin} --log-level warn "
        f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()} --history-backend none "
        "--disable-health-check --disable-load-monitoring --disable-tokenizer-autoload"
    )
    return Launch([program, *options.split()], model=MODELS[wire])


Launcher = Callable[[Path, int, str, str], Launch]
ROWS: list[tuple[str, Launcher, str]] = [
    ("llmclient", llmclient, "openai"),
    ("llmclient, translated", llmclient, "anthropic"),
    ("llmclient, tenant with a budget", llmclient_with_a_budget, "openai"),
    ("litellm", litellm, "openai"),
    ("litellm, translated", litellm, "anthropic"),
    ("portkey", portkey, "openai"),
    ("portkey, translated", portkey, "anthropic"),
    ("smg", smg, "openai"),
]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class ProviderScript(Script):
    def answer(self, path: bytearray, body: bytearray) -> list[bytes]:
        if path != b"/v1/models":  # smg asks for this before it routes anything.
            return super().answer(path, body)
        models = json.dumps(
            {"object": "list", "data": [{"id": MODELS["openai"], "object": "model"}]}
        ).encode()
        return [b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(models), models)]


async def run_provider() -> None:
    channel = Channel()
    channel.send(origin=await listen(Connection))
    while True:
        command = await channel.receive()
        stream = command["stream"]
        reply = Reply(PIECES if stream else PIECES[:30])
        Connection.script = ProviderScript(command["wire"], [reply], stream, TOKEN_SECONDS if stream else 0)
        channel.send()


class WrongAnswer(Exception):
    pass


@dataclass
class Caller:
    session: aiohttp.ClientSession
    url: str
    launch: Launch

    async def call(self, stream: bool = False) -> float:
        """Seconds for one checked call."""
        body = {"model": self.launch.model, "messages": PROMPT, "max_tokens": 500, "stream": stream}
        began = time.perf_counter()
        async with self.session.post(self.url, json=body, headers=self.launch.headers) as reply:
            data = await reply.read()
        seconds = time.perf_counter() - began
        if reply.status != 200 or data.count(b" word") != (TOKENS if stream else 30):
            raise WrongAnswer(f"HTTP {reply.status}: {data[:120]!r}")
        return seconds

    async def repeat(self, seconds: float, lanes: int = 1) -> list[float]:
        times, end = [], time.monotonic() + seconds

        async def lane() -> None:
            while time.monotonic() < end:
                times.append(await self.call())

        await asyncio.gather(*[lane() for _ in range(lanes)])
        return times


def family(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [
        pid,
        *[each for path in lists for child in path.read_text().split() for each in family(int(child))],
    ]


def cpu_seconds(pid: int) -> float:
    stats = [Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split() for each in family(pid)]
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int) -> float:
    pages = sum(int(Path(f"/proc/{each}/statm").read_text().split()[1]) for each in family(pid))
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextlib.asynccontextmanager
async def running(
    launcher: Launcher, session: aiohttp.ClientSession, origin: str, wire: str
) -> AsyncIterator[tuple[Caller, int]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        (CACHE / f"gateway-{launcher.__name__}.log").open("wb") as log,
    ):
        launch = launcher(Path(folder), port := free_port(), origin, wire)
        # Built from nothing, so that the user's keys, proxies and settings reach no gateway.
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "HF_HUB_OFFLINE": "1", **launch.variables}
        process = subprocess.Popen(
            launch.command, cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True
        )
        caller = Caller(session, f"http://127.0.0.1:{port}/v1/chat/completions", launch)
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    await caller.call()
                    break
                except (aiohttp.ClientError, WrongAnswer):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise
                    await asyncio.sleep(0.2)
            yield caller, process.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def percentiles(times: list[float]) -> tuple[float, float]:
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    return cuts[49] * 1000, cuts[98] * 1000


async def measure(
    caller: Caller, pid: int, provider: Child, wire: str, seconds: float, direct: list[float]
) -> list[str]:
    await caller.repeat(1, lanes=8)
    before = cpu_seconds(pid)
    calls = len(await caller.repeat(seconds, lanes=8))
    per_call = (cpu_seconds(pid) - before) / calls
    through, bare = percentiles(await caller.repeat(seconds)), percentiles(direct)
    await provider.ask(wire=wire, stream=True)
    cells = [f"{per_call * 1e6:,.0f}", "", "", *[f"{a - b:.2f}" for a, b in zip(through, bare, strict=True)]]
    before = cpu_seconds(pid)
    try:
        await asyncio.gather(*[caller.call(stream=True) for _ in range(STREAMS)])
        per_token = (cpu_seconds(pid) - before) / (STREAMS * TOKENS)
        cells[1:3] = f"{per_token * 1e6:,.0f}", f"{TOKEN_SECONDS / per_token:,.0f}"
    except (aiohttp.ClientError, WrongAnswer) as error:
        cells[1] = f"failed: {error}"
    return [*cells, f"{megabytes(pid):.0f}"]


async def main(only: list[str], seconds: float) -> None:
    headings = "CPU a call, µs | CPU a token, µs | Streams on a core | Added p50, ms | Added p99, ms | MB"
    print(f"| Gateway | {headings} |\n{'|---' * 7}|")
    command = [sys.executable, "-m", "benchmarks.gateway", "--provider"]
    async with Child.running("gateway-provider", command) as provider, aiohttp.ClientSession() as session:
        origin = (await provider.read())["origin"]
        await provider.ask(wire="openai", stream=False)
        direct = await Caller(session, f"{origin}/v1/chat/completions", Launch([])).repeat(seconds)
        for name, launcher, wire in ROWS:
            if only and name.partition(",")[0] not in only:
                continue
            await provider.ask(wire=wire, stream=False)
            try:
                async with running(launcher, session, origin, wire) as (caller, pid):
                    cells = await measure(caller, pid, provider, wire, seconds, direct)
            except (InstallError, OSError, aiohttp.ClientError, WrongAnswer) as error:
                cells = [f"did not run: {error}"]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[], choices=["llmclient", "litellm", "portkey", "smg"])
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement of whole calls")
    parser.add_argument("--provider", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    asyncio.run(run_provider() if arguments.provider else main(arguments.only, arguments.seconds))
