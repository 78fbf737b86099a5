"""`Pool`: equals that share load."""

from collections import Counter

import pytest
import trio

from llmclient import ConfigurationError, Limits, Pool
from tests.chain.virtual import asked, chain, crowd, fails, says, scripted, story, virtual
from tests.support.calls import ask


def members(reply, **options):
    return [scripted(name, reply, **options) for name in "ab"]


@virtual
async def test_idle_members_take_turns(stream):
    client = chain(Pool(members(says("Yes."))))
    assert [(await ask(client, stream=stream)).provider for _ in range(4)] == list("abab")


@virtual
async def test_weights_hold_one_at_a_time_and_in_a_crowd():
    client = chain(Pool(members(says(1, "Yes.")), weights=[3, 1]))
    assert Counter([(await ask(client)).provider for _ in range(40)]) == {"a": 30, "b": 10}
    assert Counter(response.provider for response in await crowd(client, 40)) == {"a": 30, "b": 10}


@virtual
async def test_the_least_busy_member_is_favoured():
    client = chain(Pool(members(says("Yes", 1, "."))))
    async with client.generate_stream("Keep a busy."):
        assert [(await ask(client)).provider for _ in range(3)] == list("bbb")


@virtual
async def test_queued_calls_are_shared_too():
    a, b = members(says(1, "Yes."), limits=Limits(concurrency=2))
    await crowd(chain(Pool([a, b])), 40)
    assert asked(a, b) == [20, 20]
    assert trio.current_time() == pytest.approx(10, abs=0.01)


@virtual
async def test_members_fall_back_among_themselves_before_the_next_place():
    client = chain(scripted("first", fails(400)), Pool(members(fails(400))), scripted("last", says("Yes.")))
    first, *pool, last = story((await ask(client)).attempts)
    assert (first, sorted(pool), last) == ("first failed", ["a failed", "b failed"], "last answered")


@virtual
async def test_a_dead_member_rests_and_gets_no_backlog_when_it_returns():
    a, b, c = scripted("a", fails(503)), scripted("b", says("b")), scripted("c", says("c"))
    client = chain(Pool([a, b, c]))
    assert Counter([(await ask(client)).content for _ in range(40)]) == {"b": 20, "c": 20}
    assert asked(a) == [3]
    a.engine.script(says("a"))
    await trio.sleep(60)
    assert 9 <= Counter([(await ask(client)).content for _ in range(30)])["a"] <= 11


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, -1], [1, "2"], [1, float("inf")], [1, float("nan")]])
def test_wrong_weights_are_refused(weights):
    with pytest.raises(ConfigurationError, match="weights"):
        Pool(members(says()), weights=weights)


def test_an_empty_pool_is_refused():
    with pytest.raises(ConfigurationError, match="one or more"):
        Pool([])
