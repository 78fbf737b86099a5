"""`hedge_after`: its timing in virtual time, and its clean-up on real sockets."""

import asyncio
import functools
import threading

import anyio
import pytest
import trio

from llmclient import AllProvidersFailedError, Breaker, Limits, LlmClient, StreamInterruptedError
from tests.chain.virtual import FOR_EVER, asked, breaks, chain, fails, outcome, says, scripted, story, virtual
from tests.support.calls import ask, until
from tests.support.formats import CHAT
from tests.support.server import Reply

HANG = Reply(status=None, end="hang")


@virtual
async def test_a_long_answer_that_starts_in_time_is_not_hedged(stream):
    a, b = scripted("a", says(0.9, "Long ", 50, "answer.")), scripted("b", says("B."))
    assert (await ask(chain(a, b), stream=stream, hedge_after=1)).content == "Long answer."
    assert asked(a, b) == [1, 0]


@pytest.mark.parametrize(
    ("a_takes", "expected", "seconds"), [(9, ["a lost", "b answered"], 3), (2, ["b lost", "a answered"], 2)]
)
@virtual
async def test_the_first_content_wins(a_takes, expected, seconds, stream):
    a, b = scripted("a", says(a_takes, "a")), scripted("b", says(2, "b"))
    response = await ask(chain(a, b), stream=stream, hedge_after=1)
    assert (story(response.attempts), response.content) == (expected, response.provider)
    assert (b.engine.times, trio.current_time()) == ([1], seconds)


@virtual
async def test_a_tie_has_one_winner(stream):
    client = chain(scripted("a", says(1, "a")), scripted("b", says(1, "b")))
    response = await ask(client, stream=stream, hedge_after=0)
    assert [attempt.outcome for attempt in response.attempts] == ["lost", "answered"]
    assert response.content == response.provider
    assert [row.in_flight for row in client.health()] == [0, 0]


@virtual
async def test_each_delay_adds_one_more_provider():
    providers = [scripted(name, says(10, name)) for name in "abc"]
    assert (await ask(chain(*providers), hedge_after=2)).content == "a"
    assert [provider.engine.times for provider in providers] == [[0], [2], [4]]


@virtual
async def test_a_failure_does_not_wait_for_the_delay():
    response = await ask(chain(scripted("a", fails(503)), scripted("b", says("B."))), hedge_after=5)
    assert (response.content, trio.current_time()) == ("B.", 0)


@virtual
async def test_a_failed_hedge_leaves_the_primary_running():
    response = await ask(chain(scripted("a", says(9, "A.")), scripted("b", fails(503))), hedge_after=1)
    assert story(response.attempts) == ["b failed", "a answered"]


@virtual
async def test_hedged_calls_retry_in_rounds_too():
    a, b = scripted("a", fails(503, after=2)), scripted("b", fails(503, after=2))
    assert type(await outcome(chain(a, b), hedge_after=1)) is AllProvidersFailedError
    assert asked(a, b) == [3, 3]


@pytest.mark.parametrize(("stream", "mode"), [(False, "raise"), (True, "restart")])
@virtual
async def test_when_the_winner_fails_the_loser_is_asked_again(stream, mode):
    client = chain(scripted("a", says(9, "A.")), scripted("b", breaks("Half", 1)), retries=0)
    response = await ask(client, stream=stream, hedge_after=1, on_interrupt=mode)
    assert (response.content, story(response.attempts)) == ("A.", ["a lost", "b failed", "a answered"])


@virtual
async def test_losers_keep_their_order():
    slow = says(FOR_EVER, "Late.")
    for _ in range(10):  # trio cancels tasks in no fixed order.
        a, b = scripted("a", slow, says("A.")), scripted("b", slow, says("B."))
        client = chain(a, b, scripted("c", breaks("Half", 1)))
        assert (await ask(client, hedge_after=1)).content == "A."


@virtual
async def test_a_streams_winner_that_fails_is_an_interruption():
    client = chain(scripted("a", says(9, "A.")), scripted("b", breaks("Half", 1)))
    error = await outcome(client, stream=True, hedge_after=1)
    assert (type(error), error.partial.content) == (StreamInterruptedError, "Half")


@virtual
async def test_a_resting_provider_is_no_hedge_but_is_still_the_last_resort():
    a = scripted("a", fails(503), says("A."))
    b = scripted("b", says("B."), says(9, "B."), fails(503, after=9))
    client = chain(a, b, breaker=Breaker(failures=1), retries=0)
    await ask(client)
    assert ((await ask(client, hedge_after=1)).content, asked(a)) == ("B.", [1])
    assert (await ask(client, hedge_after=1)).content == "A."


@virtual
async def test_a_call_that_is_still_queued_is_hedged_and_leaves_the_queue():
    a, b = scripted("a", says("A", 5, "."), limits=Limits(concurrency=1)), scripted("b", says("B."))
    client = chain(a, b)
    async with client.generate_stream("Hi"):
        assert (await ask(client, hedge_after=1)).content == "B."
    assert (await ask(client, hedge_after=1)).content == "A."


@virtual
async def test_total_timeout_ends_every_lane():
    client = chain(*(scripted(name, says(FOR_EVER, "Late.")) for name in "ab"))
    error = await outcome(client, hedge_after=1, total_timeout=5)
    assert ([each.code for each in error.errors], trio.current_time()) == (["total_timeout"] * 2, 5)


@pytest.fixture(params=["asyncio aiohttp", "asyncio httpx", "trio httpx"])
def on_sockets(request):
    """Runs `test(client, attempts)` against two servers, and checks that it leaves no task behind."""
    backend, engine = request.param.split()

    async def main(test, servers):
        attempts = []
        providers = [CHAT.provider(server, name=name) for server, name in zip(servers, "ab", strict=True)]
        async with LlmClient(providers, engine=engine, on_attempt=attempts.append, retries=0) as client:
            before = len(anyio.get_running_tasks())
            with anyio.fail_after(30):
                await test(client, attempts)
            assert [row.in_flight for row in client.health()] == [0, 0]
            await until(lambda: len(anyio.get_running_tasks()) <= before)

    return lambda test, *servers: anyio.run(main, test, servers, backend=backend)


def hang_then_release(reply):
    """A script entry that hangs. Another server's reply waits for it, however slow the machine."""
    reply.delay = threading.Event()

    def entry(request):
        reply.delay.set()
        return HANG

    return entry


def test_the_losers_connection_is_closed(serve, on_sockets, stream):
    answer = CHAT.stream(CHAT.frames("From ", "b."))
    a, b = serve(hang_then_release(answer)), serve(answer)

    async def test(client, attempts):
        assert (await ask(client, stream=stream, hedge_after=0.01)).content == "From b."
        assert story(attempts) == ["a lost", "b answered"]
        assert b.requests[0].json["stream"] is True
        await until(lambda: not a.open_connections)

    on_sockets(test, a, b)


def test_a_winner_that_breaks_gives_way_to_the_loser(serve, on_sockets):
    cut = CHAT.stream([CHAT.delta("Half")], end="close")
    a = serve(hang_then_release(cut), CHAT.answer("From a."))

    async def test(client, attempts):
        assert (await ask(client, hedge_after=0.01)).content == "From a."
        assert story(attempts) == ["a lost", "b failed", "a answered"]

    on_sockets(test, a, serve(cut))


def test_a_cancel_scope_closes_both_attempts(serve, on_sockets, stream):
    a, b = serve(HANG), serve(HANG)

    async def test(client, attempts):
        async with anyio.create_task_group() as group:
            group.start_soon(functools.partial(ask, client, stream=stream, hedge_after=0.01))
            await until(lambda: a.requests and b.requests)
            group.cancel_scope.cancel()
        assert sorted(story(attempts)) == ["a cancelled", "b cancelled"]
        await until(lambda: not (a.open_connections or b.open_connections))

    on_sockets(test, a, b)


async def test_cancelling_the_task_closes_both_attempts(serve, loop_engine, stream):
    a, b = serve(HANG), serve(HANG)
    async with LlmClient([CHAT.provider(a), CHAT.provider(b)], engine=loop_engine) as client:
        task = asyncio.create_task(ask(client, stream=stream, hedge_after=0.01))
        await until(lambda: a.requests and b.requests)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert [row.in_flight for row in client.health()] == [0, 0]
        await until(lambda: not (a.open_connections or b.open_connections))
