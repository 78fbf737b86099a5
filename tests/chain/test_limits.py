"""`Limits`, and what is learnt from rate-limit headers."""

import asyncio
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from llmclient import ConfigurationError, Limits, LlmClient, MemoryState, RateLimitError
from tests.chain.virtual import asked, chain, crowd, fails, outcome, says, scripted, states, story, virtual
from tests.support.calls import ask, until
from tests.support.canned import canned
from tests.support.formats import CHAT
from tests.support.server import Reply
from tests.support.threaded import make_client

YES = says(1, "Yes.")
THE_LAST = says("A.", headers={"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "20s"})


def limited(*script, **limits):
    return scripted("a", *script, limits=Limits(**limits))


def starts(provider):
    return [round(time) for time in provider.engine.times]


def prompts(provider):
    return [messages[0]["content"] for messages in provider.engine.messages]


@virtual
async def test_calls_queue_in_order_of_arrival(stream):
    a = limited(YES, concurrency=2)
    await crowd(chain(a), 7, stream)
    assert (starts(a), prompts(a)) == ([0, 0, 1, 1, 2, 2, 3], list("0123456"))


@virtual
async def test_a_caller_that_comes_straight_back_does_not_jump_the_queue():
    a = limited(YES, concurrency=1)
    client = chain(a)

    async def twice(prompt, delay):
        await trio.sleep(delay)
        await ask(client, prompt)
        await ask(client, prompt)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(twice, "x", 0)
        nursery.start_soon(twice, "y", 0.5)
    assert prompts(a) == list("xyxy")


@virtual
async def test_requests_are_counted_over_any_minute():
    a = limited(YES, requests_per_minute=2)
    client = chain(a)
    await ask(client)
    await trio.sleep(29)
    await crowd(client, 4)
    assert starts(a) == [0, 30, 60, 90, 120]


@pytest.mark.parametrize("when_full", ["wait", "next"])
@pytest.mark.parametrize("limit", ["concurrency", "requests_per_minute", "tokens_per_minute"])
@virtual
async def test_a_call_waits_no_longer_than_its_timeout(limit, when_full):
    client = chain(limited(says("Yes."), **{limit: 1}, when_full=when_full), timeout=5)
    async with client.generate_stream("Hold the only slot."):
        assert type(await outcome(client)) is RateLimitError
    assert trio.current_time() <= 5
    assert client.health()[0].failures == 0


@pytest.mark.parametrize(("when_full", "seconds"), [("wait", 5), ("next", 0)])
@virtual
async def test_a_full_provider_spills_to_the_next(when_full, seconds):
    client = chain(limited(says("A."), concurrency=1, when_full=when_full), scripted("b", says("B.")))
    async with client.generate_stream("Hold the only slot."):
        assert story((await ask(client, timeout=5)).attempts) == ["a skipped", "b answered"]
    assert trio.current_time() == seconds
    assert (await ask(client)).provider == "a"


@virtual
async def test_a_cancelled_waiter_gives_its_place_to_the_next():
    a = limited(says(10, "Yes."), concurrency=1)
    client = chain(a)

    async def call(prompt, delay, patience):
        await trio.sleep(delay)
        with trio.move_on_after(patience):
            await ask(client, prompt)

    async with trio.open_nursery() as nursery:
        for arguments in [("x", 0, 99), ("gone", 1, 5), ("y", 2, 99)]:
            nursery.start_soon(call, *arguments)
    assert (prompts(a), starts(a)) == (["x", "y"], [0, 10])


@virtual
async def test_a_token_estimate_is_settled_with_the_real_usage(stream):
    a = limited(YES, tokens_per_minute=1000)
    # Each reserves 900 and uses 18, so they go one at a time until six have used over 100.
    await crowd(chain(a), 7, stream, max_tokens=900)
    assert starts(a) == [0, 1, 2, 3, 4, 5, 60]


@virtual
async def test_usage_above_the_estimate_counts_in_full():
    a = limited(YES, tokens_per_minute=18)
    client = chain(a)
    for _ in range(2):
        await ask(client, max_tokens=1)
    assert starts(a) == [0, 60]


@virtual
async def test_a_long_prompt_reserves_more_and_one_over_the_limit_goes_alone():
    a = limited(says("Yes."), tokens_per_minute=1000)
    client = chain(a)
    await ask(client, max_tokens=1)
    await ask(client, "word " * 2000, max_tokens=1)
    assert starts(a) == [0, 60]


@virtual
async def test_a_refused_request_gives_its_tokens_back():
    client = chain(limited(fails(400), says("Yes."), tokens_per_minute=1000))
    await outcome(client, max_tokens=900)
    await ask(client, max_tokens=900)
    assert trio.current_time() == 0


@pytest.mark.parametrize("limits", [None, Limits(concurrency=5)])
@virtual
async def test_calls_are_held_until_the_reset_when_nothing_is_left(limits, stream):
    a = scripted("a", THE_LAST, says("A."), limits=limits)
    client = chain(a, retries=0)
    await ask(client, stream=stream)
    assert states(client) == ["held"]
    assert [response.content for response in await crowd(client, 3, stream)] == ["A."] * 3
    assert starts(a) == [0, 20, 20, 20]


@pytest.mark.parametrize(
    ("limits", "who", "seconds"),
    [(None, "b", 0), (Limits(when_full="next"), "b", 0), (Limits(when_full="wait"), "a", 20)],
)
@virtual
async def test_with_a_backup_only_limits_that_say_wait_hold_a_call(limits, who, seconds):
    client = chain(scripted("a", THE_LAST, limits=limits), scripted("b", says("B.")))
    await ask(client)
    assert ((await ask(client)).provider, trio.current_time()) == (who, seconds)


@virtual
async def test_clients_that_share_a_state_share_its_limits_and_its_queue():
    a, state = limited(YES, concurrency=1), MemoryState(clock=trio.current_time)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(ask, chain(a, state=state))
    assert starts(a) == [0, 1, 2]


@virtual
async def test_a_chain_given_to_one_call_shares_the_limits():
    a = limited(YES, concurrency=1)
    await crowd(chain(scripted("b", YES)), 3, providers=[a])
    assert (starts(a), asked(a)) == ([0, 1, 2], [3])


async def test_a_long_queue_drains_in_few_turns_of_the_loop():
    """A turn of a busy loop is slow. At one call a turn, a queue would time out beside free slots."""
    provider = canned(CHAT.adapter, CHAT.frames("Yes."), limits=Limits(concurrency=300))
    async with LlmClient(provider) as client:
        holders = [await client.generate_stream("Hold a slot.").__aenter__() for _ in range(300)]
        queued = asyncio.gather(*(ask(client, str(number)) for number in range(300)))
        await asyncio.gather(*(holder.aclose() for holder in holders))
        for _ in range(60):
            await asyncio.sleep(0)
        assert queued.done()
    sent = [json.loads(request.body)["messages"][0]["content"] for request in provider.engine.requests[300:]]
    assert sent == [str(number) for number in range(300)]


def test_a_limit_holds_across_threads_and_loops(serve, engine):
    busy = []
    server = serve(lambda request: busy.append(client.health()[0].in_flight) or CHAT.answer("Yes.")(request))
    client = make_client(CHAT.provider(server, limits=Limits(concurrency=2)), engine=engine, timeout=30)
    client.health()
    together = threading.Barrier(4)

    async def calls():
        together.wait()
        return [response.content for response in await asyncio.gather(*(ask(client) for _ in range(10)))]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: asyncio.run(calls()), range(4))) == [["Yes."] * 10] * 4
    assert (len(busy), max(busy) <= 2) == (40, True)


async def test_no_slot_is_lost_to_calls_cancelled_at_any_moment(serve, loop_engine, stream):
    server, pick = serve(Reply(status=None, end="hang")), random.Random(1)
    async with LlmClient(CHAT.provider(server, limits=Limits(concurrency=4)), engine=loop_engine) as client:
        tasks = [asyncio.create_task(ask(client, stream=stream)) for _ in range(100)]
        for task in tasks:
            for _ in range(pick.randrange(6)):
                await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        release = threading.Event()
        server.script(CHAT.answer("Yes.", delay=release))
        four = asyncio.gather(*(ask(client, "New.") for _ in range(4)))
        await until(lambda: sum(b"New." in request.body for request in server.requests) == 4, 30)
        release.set()
        await four


@pytest.mark.parametrize(
    "wrong",
    [{"concurrency": 0}, {"requests_per_minute": 1.5}, {"tokens_per_minute": "9"}, {"when_full": "x"}],
)
def test_a_wrong_limit_is_named(wrong):
    with pytest.raises(ConfigurationError, match=next(iter(wrong))):
        Limits(**wrong)
