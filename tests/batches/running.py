"""Running a bulk job in a test."""

import anyio

from llmclient import Batch
from tests.support.calls import until

QUICK = Batch(poll=0.002)


async def run(client, prompts, batch=QUICK, **options):
    """The results, in the prompts' order."""
    with anyio.fail_after(20):
        async with client, client.generate_many(prompts, batch=batch, **options) as results:
            return sorted([result async for result in results], key=lambda result: result.index)


async def leave_when(condition, client, prompts, **options):
    """Start a job, and cancel it as soon as something holds."""
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: run(client, prompts, **options))
        await until(condition)
        group.cancel_scope.cancel()


def texts(results):
    return [result.response.content if result.response else type(result.error).__name__ for result in results]


def polled(server):
    return lambda: any(request.method == "GET" for request in server.requests)
