"""Answer a file of prompts on Dask workers that share one rate limit and one budget through Redis.

    pip install distributed
    python examples/cluster_job.py prompts.txt --provider groq:MODEL --redis redis://localhost

It prints a JSON line for each prompt. With --scheduler it uses a running cluster, whose workers need
llmclient and their own copy of the key's variable: the client travels without it.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from distributed import Client, as_completed

from llmclient import Budget, Limits, RedisState, SyncLlmClient, Tenant, provider

PROMPTS_PER_TASK = 25


def answer(client: SyncLlmClient, job: Tenant, prompts: list[str]) -> list[dict[str, Any]]:
    """Runs on a worker, which has unpickled a client of its own."""
    with client:
        return [
            {
                "prompt": prompts[result.index],
                "answer": result.response and result.response.content,
                "error": result.error and f"{type(result.error).__name__}: {result.error}",
                "worker": os.getpid(),
            }
            for result in client.generate_many(prompts, tenant=job, max_tokens=200)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path, help="a text file with a prompt on each line")
    parser.add_argument("--provider", required=True, metavar="VENDOR:MODEL")
    parser.add_argument("--redis", required=True, metavar="URL")
    parser.add_argument("--scheduler", help="the default is three workers on this machine")
    parser.add_argument("--requests-per-minute", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=1_000_000, help="the budget for all workers together")
    args = parser.parse_args()

    limited = provider(args.provider, limits=Limits(requests_per_minute=args.requests_per_minute))
    client = SyncLlmClient(limited, state=RedisState(args.redis))
    job = Tenant("cluster-job", budget=Budget(tokens=args.tokens))
    prompts = [line for line in args.prompts.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    shares = [prompts[start : start + PROMPTS_PER_TASK] for start in range(0, len(prompts), PROMPTS_PER_TASK)]

    here = {"n_workers": 3, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(args.scheduler) if args.scheduler else Client(**here) as cluster:
        tasks = [cluster.submit(answer, client, job, share, pure=False) for share in shares]
        for task in as_completed(tasks):
            for row in task.result():
                print(json.dumps(row))


if __name__ == "__main__":
    main()
