"""`generate_many`, on asyncio and on trio."""

import contextvars
import functools
import gc
import itertools
import json
import threading
import weakref

import anyio
import pytest
import trio

from llmclient import (
    BadRequestError,
    Budget,
    BudgetExceededError,
    BulkResult,
    ConfigurationError,
    InvalidRequestError,
    Limits,
    LlmClient,
    LlmError,
    Price,
    ProviderError,
    RateLimitError,
    Tenant,
)
from tests.chain.virtual import asked, chain, fails, says, scripted, virtual
from tests.support.calls import until
from tests.support.formats import CHAT
from tests.support.server import Reply


def on_both(test):
    @pytest.mark.parametrize("backend", ["asyncio", "trio"])
    def run(backend, serve):
        anyio.run(functools.partial(test, serve), backend=backend)

    return run


def echo(request):
    text = request.json["messages"][-1]["content"]
    if text == "hang":
        return Reply(delay=600)
    return CHAT.failure(400) if text == "refuse" else CHAT.answer(text)(request)


async def rows(job):
    return sorted([row async for row in job], key=lambda row: row.index)


async def slowly(items):
    for item in items:
        await anyio.sleep(0)
        yield item


@on_both
async def test_each_prompt_has_one_typed_result(serve):
    async with LlmClient(CHAT.provider(serve(echo))) as client:
        for wrap in (list, iter, slowly):
            prompts = wrap(json.dumps({"n": number}) for number in range(30))
            async with client.generate_many(prompts, concurrency=4, output=dict[str, int]) as job:
                results = await rows(job)
            assert [(r.index, r.response.output["n"], r.error) for r in results] == [
                (n, n, None) for n in range(30)
            ]
            assert isinstance(results[0], BulkResult)
            assert await rows(client.generate_many(wrap([]))) == []


@on_both
async def test_results_come_as_they_finish(serve):
    release = threading.Event()
    server = serve(lambda r: CHAT.answer("Hi", delay=release if b"slow" in r.body else 0)(r))
    async with LlmClient(CHAT.provider(server)) as client, client.generate_many(["slow", "quick"]) as job:
        assert (await anext(job)).index == 1
        release.set()
        assert [row.index for row in await rows(job)] == [0]


@on_both
async def test_a_failure_is_only_its_own_rows(serve):
    prompts = ["1", None, "refuse", [], [{"role": "king", "content": "a"}], "0", "2"]
    async with LlmClient(CHAT.provider(serve(echo))) as client:
        results = await rows(
            client.generate_many(prompts, concurrency=2, accept=lambda r: 1 / int(r.content))
        )
    assert [row.response.content if row.error is None else type(row.error) for row in results] == [
        "1",
        InvalidRequestError,
        BadRequestError,
        InvalidRequestError,
        InvalidRequestError,
        ZeroDivisionError,
        "2",
    ]


@on_both
async def test_the_iterables_error_comes_after_the_calls_in_flight(serve):
    def broken():
        yield from "abc"
        raise OSError("the disk is gone")

    async with LlmClient(CHAT.provider(serve(echo))) as client:
        for prompts in (broken(), slowly(broken())):
            seen = []
            with pytest.raises(OSError, match="disk"):
                async for row in client.generate_many(prompts):
                    seen.append(row.response.content)
            assert sorted(seen) == ["a", "b", "c"]


@on_both
async def test_a_quiet_iterable_holds_no_result_back(serve):
    async def prompts():
        yield "a"
        await anyio.sleep_forever()

    async with LlmClient(CHAT.provider(serve(echo))) as client, client.generate_many(prompts()) as job:
        assert (await anext(job)).response.content == "a"


@on_both
async def test_a_list_that_the_generator_reuses_is_read_at_once(serve):
    def prompts():
        turn = {"role": "user"}
        for turn["content"] in "abc":
            yield [turn]

    async with LlmClient(CHAT.provider(serve(echo))) as client:
        assert [row.response.content for row in await rows(client.generate_many(prompts()))] == [
            "a",
            "b",
            "c",
        ]


@on_both
async def test_calls_see_the_callers_context(serve):
    job_name, seen = contextvars.ContextVar("job_name"), []
    job_name.set("nightly")
    async with LlmClient(
        CHAT.provider(serve(echo)), on_attempt=lambda _: seen.append(job_name.get())
    ) as client:
        await rows(client.generate_many(["a"]))
    assert seen == ["nightly"]


async def by_leaving(start):
    async with (job := start()):
        await anext(job)
    return job


async def by_break(start):
    async for _ in start():
        break


async def by_raising(start):
    with pytest.raises(KeyError):
        async for _ in start():
            raise KeyError


async def by_cancelling(start):
    job = start()
    with anyio.CancelScope() as scope:
        async for _ in job:
            scope.cancel()
    with pytest.raises(LlmError, match="cancelled before"):
        await anext(job)
    return job


async def by_collection(start):
    cycle = [start()]
    cycle.append(cycle)
    await anext(cycle[0])
    del cycle
    gc.collect()


@pytest.mark.parametrize("end", [by_leaving, by_break, by_raising, by_cancelling, by_collection])
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_calls_in_flight_are_cancelled(serve, backend, end):
    server, attempts = serve(echo), []

    async def prompts():
        for _ in range(3):
            yield "hang"
        await until(lambda: len(server.requests) == 3)
        yield "quick"
        await anyio.sleep_forever()

    async def main():
        async with LlmClient(CHAT.provider(server), on_attempt=attempts.append) as client:
            _kept = await end(lambda: client.generate_many(prompts()))
            await until(lambda: len(attempts) == 4 and server.open_connections <= 1)
            assert [attempt.outcome for attempt in attempts] == ["answered", *["cancelled"] * 3]
            assert (await client.generate("after")).content == "after"

    anyio.run(main, backend=backend)


@on_both
async def test_leaving_the_block_waits_for_the_cancelled_calls(serve):
    server, seen = serve(echo), []
    async with LlmClient(CHAT.provider(server), on_attempt=seen.append) as client:
        async with client.generate_many(["hang", "quick"]) as job:
            await anext(job)
            await until(lambda: len(server.requests) == 2)
        assert [attempt.outcome for attempt in seen] == ["answered", "cancelled"]
        assert [row async for row in job] == []


@virtual
async def test_a_slow_consumer_slows_an_endless_job_which_keeps_nothing():
    class Text(str):
        pass

    alive, read = weakref.WeakSet(), itertools.count()

    def prompts():
        for number in read:
            alive.add(text := Text(number))
            yield text if number % 2 else [{"role": "king", "content": text}]

    async with chain(scripted("a", says("Hi"))).generate_many(prompts(), concurrency=5) as job:
        for _ in range(200):
            await anext(job)
            await trio.sleep(1)
        gc.collect()
        assert len(alive) <= 7
    assert next(read) == 205


@virtual
async def test_concurrency_is_used_and_kept_to():
    a = scripted("a", says(10, "Hi"))
    await rows(chain(a).generate_many(["Hi"] * 7, concurrency=3))
    assert a.engine.times == [0, 0, 0, 10, 10, 10, 20]


@pytest.mark.parametrize("when_full", ["wait", "next"])
@pytest.mark.parametrize(
    "limit", [{"concurrency": 2}, {"requests_per_minute": 2}, {"tokens_per_minute": 30}], ids=str
)
@pytest.mark.parametrize("owner", ["provider", "tenant"])
@virtual
async def test_a_job_that_outruns_the_limits_waits(owner, limit, when_full):
    limits = Limits(**limit, when_full=when_full)
    a = scripted("a", says(4, "Hi"), limits=limits if owner == "provider" else None)
    tenant = Tenant("acme", limits=limits if owner == "tenant" else None)
    job = chain(a, timeout=5).generate_many(["Hi"] * 40, concurrency=20, max_tokens=12, tenant=tenant)
    assert [row.error for row in await rows(job)] == [None] * 40
    times, gap = a.engine.times, 4 if "concurrency" in limit else 60
    assert len(times) == 40
    assert all(later - earlier >= gap - 1e-6 for earlier, later in zip(times, times[2:], strict=False))


@virtual
async def test_no_row_starves_in_an_endless_job():
    a = scripted("a", says(0.01, "Hi"), limits=Limits(concurrency=1, when_full="next"))
    async with chain(a, retries=0).generate_many(itertools.repeat("Hi"), concurrency=5) as job:
        assert {(await anext(job)).index for _ in range(40)} >= set(range(20))


@virtual
async def test_waiting_for_a_full_backup_does_not_ask_the_first_again():
    a, b = scripted("a", fails(400)), scripted("b", says("Hi"), limits=Limits(requests_per_minute=1))
    results = await rows(chain(a, b, timeout=5).generate_many(["Hi"] * 4))
    assert asked(a, b) == [4, 4]
    assert all([x.outcome for x in row.response.attempts] == ["failed", "answered"] for row in results)


@virtual
async def test_total_timeout_bounds_a_rows_waiting():
    a = scripted("a", says("Hi"), limits=Limits(requests_per_minute=1))
    seen = []
    results = await rows(
        chain(a, timeout=5, on_attempt=seen.append).generate_many(["Hi"] * 4, total_timeout=90)
    )
    assert len(seen) < 20  # Nothing polls.
    assert sum(row.error is None for row in results) == 2
    assert all(isinstance(row.error, ProviderError | None) for row in results)
    assert trio.current_time() < 91


@pytest.mark.parametrize(("seconds", "failures"), [(30, 1), (3600, 3)])
@virtual
async def test_a_retry_after_is_waited_out_if_it_is_short(seconds, failures):
    a = scripted("a", fails(429, headers={"retry-after": str(seconds)}), says("Hi"))
    results = await rows(chain(a, retries=0).generate_many(["Hi"] * 3, concurrency=1))
    assert [type(row.error) for row in results if row.error] == [RateLimitError] * failures


@virtual
async def test_a_reserved_budget_is_waited_for_and_a_spent_one_is_not():
    tenant = Tenant("acme", budget=Budget(tokens=320))  # A call reserves 142 tokens and uses 18.
    job = chain(scripted("a", says(1, "Hi"))).generate_many(["Hi"] * 12, max_tokens=100, tenant=tenant)
    assert [type(row.error) for row in await rows(job) if row.error] == [BudgetExceededError] * 2


@pytest.mark.parametrize(
    ("prompts", "options", "error"),
    [
        ("one prompt", {}, InvalidRequestError),
        (7, {}, InvalidRequestError),
        ({"a": "b"}, {}, InvalidRequestError),
        ([], {"concurrency": 0}, InvalidRequestError),
        ([], {"temperature": 9}, InvalidRequestError),
        ([], {"concurency": 2}, TypeError),
    ],
)
def test_a_wrong_job_is_refused_at_once(prompts, options, error):
    with pytest.raises(error):
        LlmClient("anthropic:m").generate_many(prompts, **options)


async def test_a_missing_key_fails_the_job_and_reads_no_prompt(serve, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", serve(echo).url)
    prompts = iter("ab")
    with pytest.raises(ConfigurationError, match="ANTHROPIC_API_KEY"):
        await rows(LlmClient("anthropic:m").generate_many(prompts))
    assert next(prompts) == "a"


@pytest.mark.parametrize(
    ("prices", "spend"), [({"test-model": Price(1000, 2000)}, "$0.0500"), ({}, "cost unknown")]
)
async def test_the_bar_shows_failures_and_spend(serve, capsys, prices, spend):
    async with LlmClient(CHAT.provider(serve(echo)), prices=prices) as client:
        await rows(client.generate_many(["a"]))
        assert capsys.readouterr().err == ""
        await rows(client.generate_many(["a", "refuse", "b", None], progress=True))
    last = capsys.readouterr().err.rpartition("\r")[2]
    assert "4/4" in last
    assert f"2 failed, {spend}]" in last
