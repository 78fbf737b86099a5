"""Limits, on every kind of state."""

from llmclient import Limits
from llmclient.state.interface import AttemptResult, Denial
from tests.state.world import HEALTHY, attempt, granted, scope, take


async def test_slots_are_shared_and_a_worker_sees_its_own_release_at_once(world):
    one, other, two = world.worker(), world.worker(), scope(concurrency=2)
    await granted(other, two)
    for _ in range(20):
        permit = await granted(one, two)
        assert await take(other, two) == Denial("concurrency", None, two.meters[0])
        one.settle(permit, HEALTHY)


async def test_requests_are_counted_over_any_sixty_seconds(world):
    one, other, three = world.worker(), world.worker(), scope(requests_per_minute=3)
    await attempt(one, three, HEALTHY)
    await world.advance(40)
    await attempt(other, three, HEALTHY, times=2)
    assert await take(one, three) == Denial("requests", 20, three.meters[0])
    await world.advance(20)
    await attempt(one, three, HEALTHY)
    assert await take(other, three) == Denial("requests", 40, three.meters[0])


async def test_an_estimate_of_tokens_gives_way_to_the_real_count(world):
    state, limited = world.worker(), scope(tokens_per_minute=1000)
    permit = await granted(state, limited, tokens=900)
    assert await take(state, limited, tokens=101) == Denial("tokens", 60, limited.meters[0])
    state.settle(permit, AttemptResult("healthy", 100))
    await attempt(state, limited, HEALTHY, tokens=900)  # No count came, so the estimate stays.
    assert (await take(world.worker(), limited, tokens=1)).reason == "tokens"


async def test_a_request_over_the_whole_limit_goes_alone(world):
    state, limited = world.worker(), scope(tokens_per_minute=1000)
    await granted(state, limited, tokens=5000)
    assert (await take(state, limited, tokens=1)).reason == "tokens"


async def test_tokens_belong_to_the_minute_in_which_the_request_began(world):
    state, limited = world.worker(), scope(tokens_per_minute=1000)
    long = await granted(state, limited, tokens=500)
    await world.advance(30)
    await granted(state, limited, tokens=400)
    await world.advance(31)
    state.settle(long, AttemptResult("healthy", 1000))
    await granted(state, limited, tokens=600)
    assert await take(state, limited, tokens=1) == Denial("tokens", 29, limited.meters[0])


async def test_a_refusal_by_one_limit_takes_nothing_from_another(world):
    state = world.worker()
    shop, cafe = [scope(tenant=name, own=Limits(concurrency=1), requests_per_minute=2) for name in "ab"]
    await granted(state, shop)
    for _ in range(3):
        assert await take(state, shop) == Denial("concurrency", None, shop.meters[1])
    await granted(state, cafe)
    assert (await take(state, cafe)).meter == cafe.meters[0]
