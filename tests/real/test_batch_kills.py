"""A journalled job is killed at random moments, and run again until it ends. `--exhaustive` makes 200 kills.

Some kills come after a random time. Others come when the vendor gets a request of a chosen kind: before it
acts, after it has acted, or in the middle of its reply.
"""

import json
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from llmclient import Batch, Budget, BulkPrompt, SqliteState, SyncLlmClient, Tenant
from llmclient.batches.protocol import BatchApi
from tests.support.batches import KINDS, NO_LINE, Vendor, adapter
from tests.support.server import Reply

COUNT = 60
TENANT = Tenant("acme", budget=Budget(tokens=10**6, per="month"))


def program(kind, urls, folder, is_running):
    """The user's program, which knows nothing of kills."""
    for api in BatchApi.__subclasses__():
        api.most_items = 25
    first, second = (SimpleNamespace(url=url) for url in urls)
    prompts = (BulkPrompt(f"id{number}", f"p{number}") for number in range(COUNT))
    chain = [adapter(kind, first), adapter("anthropic", second)]
    with (
        SyncLlmClient(chain, state=SqliteState(folder / "state.db")) as client,
        open(folder / "out", "w") as out,
    ):
        is_running.send(True)
        for result in client.generate_many(
            prompts, batch=Batch(poll=0.03), journal=folder / "job.db", tenant=TENANT, max_tokens=50
        ):
            print(json.dumps([result.id, result.response.content]), file=out, flush=True)


def step_of(request):
    if request.method == "POST":
        return "upload" if request.path.endswith("/files") else "create"
    if request.method == "DELETE":
        return "delete"
    return "download" if request.path.endswith(("/content", "/results", "inline=true")) else "poll"


class Killer:
    process = wanted = None

    def __init__(self, seed):
        self.random, self.kills = random.Random(seed), Counter()

    def kill(self, step):
        self.wanted, self.step = None, step
        os.kill(self.process.pid, signal.SIGKILL)

    def before(self, vendor):
        def reply(request):
            step = step_of(request)
            if step != self.wanted or self.random.random() < 0.3:
                return vendor(request)
            when = self.random.choice(["before", "after", "during"])
            answer = Reply() if when == "before" else vendor(request)
            self.wanted = None

            def cut():
                yield answer.body[: self.random.randrange(len(answer.body) + 1)]
                time.sleep(0.005)
                self.kill(step)

            if when == "during":
                return Reply(cut(), end="close")
            self.kill(step)
            return Reply(status=None, end="close")

        return reply


def decide(item):
    number = int(item.text[1:])
    return NO_LINE if number % 20 == 3 else item.wire.failure(400) if number % 20 == 7 else item.text.upper()


@pytest.mark.parametrize("kind", KINDS)
def test_every_prompt_gets_one_result_and_none_is_submitted_twice(kind, serve, tmp_path_factory, exhaustive):
    processes, killer = multiprocessing.get_context("forkserver"), Killer(kind)
    processes.set_forkserver_preload([__name__, "aiohttp", "httpx", "pydantic_core"])
    wanted = (200 if exhaustive else 25) // len(KINDS)
    while killer.kills.total() < wanted:
        first, second, folder = Vendor(decide), Vendor(), tmp_path_factory.mktemp("job")
        urls = [serve(killer.before(vendor)).url for vendor in (first, second)]
        while True:
            started, is_running = processes.Pipe(duplex=False)
            killer.process = process = processes.Process(
                target=program, args=(kind, urls, folder, is_running)
            )
            moments = ["timer"] * 3 + ["create", "download"] * 2 + ["upload", "poll", "delete"]
            killer.wanted = moment = killer.random.choice(moments) if killer.kills.total() < wanted else None
            process.start()
            assert started.poll(60)
            process.join(killer.random.uniform(0, 0.3) if moment == "timer" else 60)
            if process.exitcode is None:
                killer.step = moment
                process.kill()
                process.join()
                assert moment == "timer", "the job hung"
            if process.exitcode != -signal.SIGKILL:
                break
            killer.kills[killer.step] += 1
        assert process.exitcode == 0
        results = sorted(map(json.loads, (folder / "out").read_text().splitlines()))
        assert results == sorted([f"id{number}", f"P{number}"] for number in range(COUNT))
        assert Counter(text for job in first.submitted for text in job) == {f"p{n}": 1 for n in range(COUNT)}
        assert Counter(text for job in second.submitted for text in job) == {
            f"p{n}": 1 for n in range(COUNT) if n % 20 in (3, 7)
        }
        assert (first.live, second.live, first.files) == ([], [], {})
        with SyncLlmClient("anthropic:any", state=SqliteState(folder / "state.db")) as client:
            spend = client.spend(TENANT)
        assert (spend.tokens, spend.tokens_reserved) == (COUNT * 18, 0)
    print(f"\n{kind}: {dict(killer.kills)}")
