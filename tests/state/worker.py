"""A process for the tests of `SqliteState`. It calls until its budget is used, and prints how often."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from llmclient import Budget, BudgetExceededError, Limits, SqliteState, SyncLlmClient, Tenant, provider

SHOP = Tenant("auth0|123", limits=Limits(concurrency=3), budget=Budget(tokens=1500))


def main(path, url, prompt):
    model = provider("vllm:model", base_url=url)
    print("ready", flush=True)
    sys.stdin.readline()
    with SyncLlmClient(model, state=SqliteState(path, lease=0.6, timeout=30)) as client:

        def work(_):
            answers = 0
            while True:
                try:
                    client.generate(prompt, tenant=SHOP, max_tokens=50)
                    answers += 1
                except BudgetExceededError as error:
                    if error.code == "budget":
                        return answers
                    assert error.code == "reserved"
                    time.sleep(0.02)

        with ThreadPoolExecutor(1 if prompt == "Hang" else 2) as pool:
            print(sum(pool.map(work, range(2))))


if __name__ == "__main__":
    main(*sys.argv[1:])
