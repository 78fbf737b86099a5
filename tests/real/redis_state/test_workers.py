"""Four processes, one Redis and real clocks. What is checked is what the provider saw."""

import collections
import contextlib
import json
import subprocess
import sys
import threading
import time
from decimal import Decimal

import pytest

from tests.real.redis_state.servers import RedisServer, wait_for
from tests.real.servers import ROOT
from tests.support.formats import CHAT
from tests.support.server import Server

RATE = 200


class Workers:
    def __init__(self, redis, lease):
        command = [sys.executable, "-m", "tests.real.redis_state.worker", redis.url, str(lease)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.all = [subprocess.Popen(command, cwd=ROOT, **pipes) for _ in range(4)]
        self.outcomes()

    def start(self, *providers, only=None, **job):
        for worker in only or self.all:
            print(json.dumps({"urls": [each.url for each in providers], **job}), file=worker.stdin)

    def outcomes(self, only=None):
        return sum(
            (collections.Counter(json.loads(worker.stdout.readline())) for worker in only or self.all),
            collections.Counter(),
        )

    def stop(self):
        for worker in self.all:
            print("null", file=worker.stdin)
        return self.outcomes()

    def kill(self, worker):
        self.all.remove(worker)
        worker.kill()
        worker.communicate()

    def close(self):
        for worker in list(self.all):
            self.kill(worker)


class Provider(Server):
    """It counts the requests that it has received and not yet begun to answer."""

    def __init__(self):
        super().__init__(self._answer)
        self.open = threading.Event()
        self.open.set()
        self.busy = self.peak = 0
        self._counting = threading.Lock()

    def _answer(self, request):
        with self._counting:
            self.busy += 1
            self.peak = max(self.peak, self.busy)
        time.sleep(0.02)
        self.open.wait()
        with self._counting:
            self.busy -= 1
        return CHAT.answer("Hello")(request)

    def callers(self, since=0):
        return collections.Counter(
            request.json["messages"][0]["content"] for request in self.requests[since:]
        )

    def close(self):
        self.open.set()
        super().close()


@pytest.fixture
def provider():
    with contextlib.closing(Provider()) as provider:
        yield provider


@pytest.fixture(scope="module")
def workers(shared_server):
    with contextlib.closing(Workers(shared_server, lease=30)) as workers:
        yield workers


@pytest.fixture(scope="module", autouse=True)
def pressed():
    """Four more workers press on this provider's rate limit, for a real minute, while the other tests run."""
    with (
        RedisServer() as redis,
        contextlib.closing(Provider()) as provider,
        contextlib.closing(Workers(redis, lease=30)) as workers,
    ):
        workers.start(provider, lanes=3, limits={"requests_per_minute": RATE})
        wait_for(lambda: len(provider.requests) >= RATE)
        yield provider


def test_a_concurrency_limit_is_reached_never_passed_and_shared_out(server, workers, provider):
    workers.start(provider, lanes=8, limits={"concurrency": 3})
    wait_for(lambda: len(provider.callers()) == 4)
    began = len(provider.requests)
    wait_for(lambda: len(provider.requests) > began + 400)
    shares = provider.callers(since=began)
    assert set(workers.stop()) == {"answered"}
    assert provider.peak == 3
    assert len(shares) == 4
    assert min(shares.values()) > shares.total() / 8


@pytest.mark.parametrize("max_tokens", [10, None])
def test_a_budget_is_used_up_and_never_overspent(server, provider, max_tokens):
    # Workers of an earlier test would restore its spending.
    with contextlib.closing(Workers(server, lease=30)) as workers:
        workers.start(provider, lanes=8, calls=150, budget=2, max_tokens=max_tokens, pause=0.02)
        outcomes = workers.outcomes()
    spent = len(provider.requests) * Decimal("0.025")  # 11 tokens in and 7 out.
    assert set(outcomes) == {"answered", "BudgetExceededError"}
    assert Decimal("1.8") < spent <= 2
    assert server.admin.hget("{llmclient}:v1:budget:shop:day", "spent_nanos") == str(int(spent * 10**9))


def test_a_budget_that_is_used_up_stays_so_when_redis_restarts_empty(own_server, provider):
    job = {"lanes": 4, "calls": 40, "budget": 1, "max_tokens": 10, "pause": 0.02}
    with contextlib.closing(Workers(own_server, lease=30)) as workers:
        # The later jobs spend what is left, and then show each worker the whole total.
        for each in (job, {**job, "lanes": 1}, {**job, "lanes": 1, "calls": 1}):
            workers.start(provider, **each)
            workers.outcomes()
        answered = len(provider.requests)
        own_server.kill()
        own_server.start()
        workers.start(provider, **job)
        assert workers.outcomes() == {"BudgetExceededError": 160}
    assert 36 < len(provider.requests) == answered <= 40
    assert own_server.admin.hget("{llmclient}:v1:budget:shop:day", "spent_nanos") == str(
        answered * 25_000_000
    )


def test_a_provider_that_one_worker_rested_is_spared_by_the_others(server, workers, provider, serve):
    down, (first, *others) = serve(CHAT.failure(503)), workers.all
    workers.start(down, provider, only=[first], calls=3)
    assert workers.outcomes([first]) == {"answered": 3}
    workers.start(down, provider, only=others, lanes=4, calls=20)
    assert workers.outcomes(others) == {"answered": 60}
    assert len(down.requests) == 3


def test_calls_go_on_and_no_slot_stays_lost_when_a_worker_and_then_redis_are_killed(own_server, provider):
    job = {"lanes": 4, "limits": {"concurrency": 4}}

    def all_are_served():
        began = len(provider.requests)
        wait_for(lambda: len(provider.callers(since=began)) == 3 and len(provider.requests) > began + 30)

    def every_slot_is_used():
        provider.open.clear()
        wait_for(lambda: provider.busy == 4)
        time.sleep(0.5)
        assert provider.busy == 4
        provider.open.set()

    with contextlib.closing(Workers(own_server, lease=4)) as workers:
        provider.open.clear()
        workers.start(provider, only=workers.all[:1], **job)
        wait_for(lambda: provider.busy == 4)
        workers.kill(workers.all[0])  # It holds every slot.
        provider.open.set()
        workers.start(provider, **job)
        all_are_served()
        every_slot_is_used()

        own_server.kill()
        all_are_served()
        own_server.start()
        wait_for(lambda: len(own_server.admin.keys("*:worker:*")) == 3)
        all_are_served()
        every_slot_is_used()
        assert set(workers.stop()) == {"answered"}
        assert not own_server.admin.keys("*:busy")


def test_a_rate_limit_holds_within_five_percent(pressed):
    wait_for(lambda: len(pressed.requests) >= 2 * RATE, 120)
    time.sleep(1)
    times = sorted(request.at for request in pressed.requests)
    # Over the limit in no minute, and no more than a twentieth slower than it allows. A request may take up
    # to a twentieth of that minute to arrive.
    gaps = [later - earlier for earlier, later in zip(times, times[RATE:], strict=False)]
    assert len(times) == 2 * RATE
    assert min(gaps) >= 57
    assert max(gaps) <= 63
    assert len(pressed.callers(since=RATE)) == 4
