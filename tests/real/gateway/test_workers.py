"""Four workers on Valkey, a thousand tenants, providers that fail, and a worker that is killed."""

import asyncio
import json
import os
import random
import re
import signal
from collections import Counter
from pathlib import Path

import aiohttp

from llmclient import Budget, LlmClient, RedisState, Tenant
from llmclient.gateway.keys import KeyFile
from tests.real.redis_state.servers import RedisServer
from tests.support.callers import CALLERS
from tests.support.formats import ANTHROPIC, CHAT, named, sse
from tests.support.gateways import Gateway, provider_table
from tests.support.server import json_reply

TENANTS, LANES = 1000, 48
# A call may use 300 tokens and reserves about 450, so each tenant's fifth answer would be one too many.
BUDGET, ANSWER_TOKENS = 1400, 280
ROUNDS = int(os.environ.get("LLMCLIENT_TEST_ROUNDS", 8))
CLOSINGS = ("data: [DONE]", "event: response.completed", "event: message_stop")


def unreliable(wire, used, seed):
    """Repeats the caller's tag. It notes the tokens of each whole answer, whoever was left to read it."""
    chance = random.Random(seed)

    def reply(request):
        tag, luck = re.search(rb"tag-\d+-\d+-", request.body)[0].decode(), chance.random()
        if luck < 0.1:
            return wire.failure(chance.choice([500, 503]))
        if luck < 0.15 and wire.is_stream(request):
            return wire.stream([*wire.opening(), wire.delta(tag), 0.005], end="reset")
        used.append(int(tag.split("-")[1]))
        whole = wire.whole(tag)
        whole["usage"] = dict(zip(whole["usage"], (20, ANSWER_TOKENS, 300), strict=False))
        if not wire.is_stream(request):
            return json_reply(whole)
        frames = wire.frames(tag)
        counts = {"delta": {"stop_reason": "end_turn"}, "usage": whole["usage"]}
        frames[-2] = sse({**whole, "choices": []}) if wire is CHAT else named("message_delta", **counts)
        return wire.stream([*frames[:-2], 0.005, *frames[-2:]])

    return reply


def workers_of(gateway):
    """Each worker's resident megabytes, by process id."""
    pid = gateway.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    workers = [it for it in children if b"spawn_main" in Path(f"/proc/{it}/cmdline").read_bytes()]
    return {int(it): int(Path(f"/proc/{it}/statm").read_text().split()[1]) / 256 for it in workers}


async def test_no_answer_is_crossed_no_budget_overspent_and_memory_is_level(serve, tmp_path):
    used, outcomes, crossed = [], Counter(), []
    first, second = serve(unreliable(ANTHROPIC, used, 1)), serve(unreliable(CHAT, used, 2))
    file = KeyFile(tmp_path / "llm.keys.db")
    # Half of the budgets run out. The others keep the traffic flowing to the end.
    budgets = [Budget(tokens=BUDGET if number % 2 else 10**9) for number in range(TENANTS)]
    keys = [file.add(f"tenant-{number}", budget=budget)[0] for number, budget in enumerate(budgets)]

    async def call(session, url, tenant, number):
        caller, tag, stream = CALLERS[number % 3], f"tag-{tenant}-{number}-", (number + tenant // 2) % 2 == 0
        body = caller.body(tag, stream=stream)
        body["max_output_tokens" if "input" in body else "max_tokens"] = ANSWER_TOKENS
        try:
            async with session.post(
                url + caller.path, json=body, headers={"x-api-key": keys[tenant]}
            ) as reply:
                text = await reply.text()
        except aiohttp.ClientError:
            return outcomes.update(["dropped"])
        is_whole = reply.status == 200 and (not stream or any(end in text for end in CLOSINGS))
        outcomes["whole" if is_whole else "error event" if reply.status == 200 else reply.status] += 1
        if set(re.findall(r"tag-\d+-\d+-", text)) != ({tag} if reply.status == 200 else set()):
            crossed.append((tag, text))
        assert is_whole or '"error"' in text

    async def traffic(url, numbers):
        # A tenant's calls are neighbours, so that they race on several workers.
        work = ((tenant, number) for tenant in range(TENANTS) for number in numbers)

        async def lane():
            # New connections, so that a worker that started late gets its share.
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
                for tenant, number in work:
                    await call(session, url, tenant, number)

        await asyncio.gather(*[lane() for _ in range(LANES)])
        first.requests.clear()
        second.requests.clear()

    with RedisServer() as redis:
        tables = provider_table("anthropic:m", first.url) + provider_table("vllm:m", f"{second.url}/v1")
        (tmp_path / "llm.toml").write_text(f'retries = 0\n{tables}[state]\nurl = "{redis.url}"\n')
        with Gateway(tmp_path, "-c", tmp_path / "llm.toml", "--workers", 4) as gateway:
            await traffic(gateway.url, range(3))
            before = workers_of(gateway)
            victim = max(before, key=before.get)
            asyncio.get_running_loop().call_later(0.5, os.kill, victim, signal.SIGKILL)
            await traffic(gateway.url, range(3, 6))
            middle = workers_of(gateway)
            await traffic(gateway.url, range(6, ROUNDS))
            after, metrics = workers_of(gateway), gateway.get("/metrics").text
        async with LlmClient(CHAT.provider(second), state=RedisState(redis.url)) as client:
            spent = [
                await client.spend(Tenant(f"tenant-{n}", budget=budgets[n])) for n in range(1, TENANTS, 2)
            ]

    most = max(count for tenant, count in Counter(used).items() if tenant % 2) * 300
    print(json.dumps({"outcomes": outcomes, "most": most, "megabytes": [before, middle, after]}))
    assert crossed == []
    assert most <= BUDGET
    assert max(spend.tokens for spend in spent) <= BUDGET
    assert all(outcomes[kind] for kind in ("whole", "error event", "dropped", 429))
    assert set(outcomes) <= {"whole", "error event", "dropped", 429, 500, 503, 529}
    assert (len(before), len(after), victim in after) == (4, 4, False)
    assert max(after.values()) < max(middle.values()) + 8
    assert "Traceback" not in gateway.errors
    counted = sum(map(float, re.findall(r"^llmclient_requests_total\S+ (\S+)", metrics, re.MULTILINE)))
    assert abs(counted - TENANTS * ROUNDS) <= outcomes["dropped"] + LANES  # The victim's last calls.
