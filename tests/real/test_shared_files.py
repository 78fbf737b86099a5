"""Four processes on one cache file and one `SqliteState`, one of them killed in mid-work."""

import contextlib
import json
import random
import sqlite3
import subprocess
import sys
from collections import Counter

import pytest

from llmclient import Budget, BudgetExceededError, ResponseCache, SqliteState, SyncLlmClient, Tenant, provider
from tests.support.calls import until
from tests.support.hooks import CHAT

BUDGET = 3000
# All ask the same prompts with keys of their own, so only the cache's key keeps their answers apart.
TENANTS = [Tenant(f"auth0|{n}", {"vllm": f"key-{n}"}, budget=Budget(tokens=BUDGET)) for n in range(3)]


def client_on(folder, url):
    stores = {
        "state": SqliteState(f"{folder}/state.db", lease=1, timeout=30),
        "response_cache": ResponseCache(f"{folder}/cache.db", max_bytes=200_000),
    }
    return SyncLlmClient(provider("vllm:model", base_url=url), **stores)


def work(folder, url, seed):
    chance, outcomes = random.Random(seed), Counter()
    with client_on(folder, url) as client:
        for _ in range(1200):
            tenant, prompt = chance.choice(TENANTS), str(chance.randrange(300))
            try:
                response = client.generate(prompt, tenant=tenant, max_tokens=20)
            except BudgetExceededError:
                outcomes["refused"] += 1
            else:
                assert response.content == f"Bearer {tenant.credentials['vllm']} {prompt}"
                outcomes["hit" if response.cached else "paid"] += 1
    print(json.dumps(outcomes))


@pytest.mark.parametrize("kill_after", [40, 300])
async def test_no_answer_crosses_nothing_is_damaged_and_no_budget_is_overspent(serve, tmp_path, kill_after):
    def echo(request):
        return CHAT.answer(f"{request.headers['authorization']} {request.json['messages'][0]['content']}")(
            request
        )

    server = serve(echo)
    with contextlib.ExitStack() as stack:
        workers = []
        for seed in "1234":
            command = [sys.executable, "-m", __name__, tmp_path, server.url, seed]
            workers.append(
                stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
            )
            stack.callback(workers[-1].kill)
        await until(lambda: len(server.requests) >= kill_after and server.connections >= 4, 60)
        workers[0].kill()
        outputs = [worker.communicate(timeout=200) for worker in workers[1:]]
        assert [errors for _, errors in outputs] == [b""] * 3
        assert [worker.wait() for worker in workers] == [-9, 0, 0, 0]
    outcomes = sum((Counter(json.loads(output)) for output, _ in outputs), Counter())
    assert min(outcomes[kind] for kind in ("hit", "paid", "refused")) > 0
    asked = Counter(request.headers["authorization"] for request in server.requests)
    with client_on(tmp_path, server.url) as client:
        each = client.generate("Hi", tenant=Tenant("other", {"vllm": "key"})).usage.total_tokens
        for tenant in TENANTS:
            spend = client.spend(tenant)
            assert (
                each * asked[f"Bearer {tenant.credentials['vllm']}"]
                <= spend.tokens + spend.tokens_reserved
                <= BUDGET
            )
    for name in ("state.db", "cache.db"):
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as file:
            assert file.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


if __name__ == "__main__":
    work(*sys.argv[1:])
