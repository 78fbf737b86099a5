import json
import os
import subprocess
import sys

from llmclient import Budget, LlmClient, Tenant
from tests.real.servers import ROOT
from tests.support.hooks import CHAT

LIMIT, BUDGET = 120, 2500


async def test_three_workers_keep_to_one_limit_and_one_budget(server, serve, connect, tmp_path):
    model = serve(CHAT.answer("Hello", delay=0.05))
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"Prompt {n}\n" for n in range(250)))
    options = f"--provider groq:m --redis {server.url} --requests-per-minute {LIMIT} --tokens {BUDGET}"
    done = subprocess.run(
        [sys.executable, ROOT / "examples/cluster_job.py", prompts, *options.split()],
        env=os.environ | {"GROQ_BASE_URL": model.url, "GROQ_API_KEY": "key-of-the-test"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert sorted(row["prompt"] for row in rows) == sorted(prompts.read_text().splitlines())
    assert len({row["worker"] for row in rows if row["answer"]}) == 3
    assert {row["error"].partition(":")[0] for row in rows if row["error"]} == {"BudgetExceededError"}

    times = sorted(request.at for request in model.requests)
    assert len(times) == sum(bool(row["answer"]) for row in rows) > LIMIT
    busiest_minute = max(sum(start <= at < start + 60 for at in times) for start in times)
    print(f"{len(times)} requests, at most {busiest_minute} in a minute")
    assert 0.95 * LIMIT <= busiest_minute <= 1.05 * LIMIT
    client = LlmClient(CHAT.provider(model), state=connect(server))
    spend = await client.spend(Tenant("cluster-job", budget=Budget(tokens=BUDGET)))
    assert spend.tokens == len(times) * (await client.generate("Hi")).usage.total_tokens <= BUDGET
