"""Memory and CPU of a batched job: `python -m benchmarks.batch [PROMPTS ...]`.

By default it runs 10,000 and 100,000 prompts. Add 1000000 for the long run. Each job runs in a fresh process,
against a loopback copy of OpenAI's batch API in this one. It needs Linux.
"""

import asyncio
import itertools
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

SIZES = (10_000, 100_000)
_ANSWER = {
    "model": "gpt-4.1-mini",
    "choices": [
        {"message": {"role": "assistant", "content": "A short answer. " * 20}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 250, "completion_tokens": 80},
}
_REFUSAL = {"error": {"message": "This prompt is refused."}}


def _vendor() -> web.Application:
    files: dict[str, list[bytes]] = {}
    numbers = itertools.count()
    answer, refusal = (
        json.dumps({"status_code": status, "body": body}).encode()
        for status, body in ((200, _ANSWER), (400, _REFUSAL))
    )

    async def upload(request: web.Request) -> web.Response:
        files[id := str(next(numbers))] = re.findall(rb'"custom_id":"(\d+)"', await request.read())
        return web.json_response({"id": id})

    async def job(request: web.Request) -> web.Response:
        id = request.match_info.get("id") or (await request.json())["input_file_id"]
        return web.json_response({"id": id, "status": "completed", "output_file_id": id})

    async def content(request: web.Request) -> web.Response:
        # One in a hundred is refused, since errors can leak too.
        lines = (
            b'{"custom_id":"%s","response":%s}\n' % (id, answer if int(id) % 100 else refusal)
            for id in reversed(files[request.match_info["id"]])
        )
        return web.Response(body=b"".join(lines))

    async def delete(request: web.Request) -> web.Response:
        del files[request.match_info["id"]]
        return web.json_response({})

    app = web.Application(client_max_size=2**28)
    app.router.add_post("/v1/files", upload)
    app.router.add_post("/v1/batches", job)
    app.router.add_get("/v1/batches/{id}", job)
    app.router.add_get("/v1/files/{id}/content", content)
    app.router.add_delete("/v1/files/{id}", delete)
    return app


async def _job(port: int, size: int, journal: str | None) -> None:
    from llmclient import Batch, LlmClient, provider

    prompts = (f"Document {number:07}: {'some words ' * 90}" for number in range(size))
    adapter = provider("openai:gpt-4.1-mini", base_url=f"http://127.0.0.1:{port}/v1", api_key="benchmark")
    began, answered, failed = time.process_time(), 0, 0
    async with LlmClient(adapter) as client:
        async for result in client.generate_many(prompts, batch=Batch(poll=0.1), journal=journal):
            answered += result.response is not None
            failed += result.error is not None
    assert (answered, failed) == (size - size // 100, size // 100), (answered, failed)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(int(peak) / 1024, time.process_time() - began)


async def _compare(sizes: list[int]) -> None:
    runner = web.AppRunner(_vendor())
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print("| Prompts | Journal | Peak memory | CPU a prompt |\n|---|---|---|---|")
    for size, is_kept in itertools.product(sizes, (False, True)):
        with tempfile.TemporaryDirectory() as folder:
            arguments = (str(runner.addresses[0][1]), str(size), f"{folder}/job.db" if is_kept else "")
            child = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "benchmarks.batch", "--job", *arguments, stdout=asyncio.subprocess.PIPE
            )
            output, _ = await child.communicate()
        if child.returncode:
            sys.exit(f"The job of {size:,} prompts failed.")
        peak, seconds = map(float, output.split())
        print(
            f"| {size:,} | {'yes' if is_kept else 'no'} | {peak:.0f} MiB | {seconds / size * 1e6:.0f} µs |",
            flush=True,
        )
    await runner.cleanup()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        asyncio.run(_job(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] or None))
    else:
        asyncio.run(_compare([int(size) for size in sys.argv[1:]] or list(SIZES)))
