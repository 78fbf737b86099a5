"""The breaker, on every kind of state."""

import logging

from llmclient.state.interface import AttemptResult, Denial, HealthStatus
from tests.state.world import DOWN, HEALTHY, NEUTRAL, attempt, granted, scope, take

PLAIN = scope()


async def test_failures_add_up_over_workers_and_rest_the_provider_for_all(world):
    for _ in range(3):
        await attempt(world.worker(), PLAIN, DOWN)
        await world.deliver()
    await world.advance(10)
    other = world.worker()
    assert await take(other, PLAIN) == Denial("resting", 50)
    assert other.standing(PLAIN) == HealthStatus("resting", 3, 50)
    assert (await granted(other, PLAIN, last_resort=True)).probes == ()


async def test_a_success_anywhere_ends_a_run_of_failures(world):
    one, other = world.worker(), world.worker()
    for state, result, times in ((one, DOWN, 2), (other, HEALTHY, 1), (one, DOWN, 2), (other, NEUTRAL, 5)):
        await attempt(state, PLAIN, result, times=times)
        await world.deliver()
    await granted(other, PLAIN)
    assert other.standing(PLAIN) == HealthStatus("healthy", 2)


async def test_one_call_probes_and_its_end_decides(world):
    one, other = world.worker(), world.worker()
    await attempt(one, PLAIN, DOWN, times=3)
    await world.advance(60)
    assert one.standing(PLAIN) == HealthStatus("probing", 3)
    probe = await granted(one, PLAIN)
    assert probe.probes == ("endpoint",)
    assert await take(other, PLAIN) == await take(one, PLAIN) == Denial("resting", 0)
    one.settle(probe, NEUTRAL)
    await attempt(one, PLAIN, DOWN)
    assert await take(one, PLAIN) == Denial("resting", 60)
    await world.advance(60)
    await attempt(other, PLAIN, HEALTHY)
    await world.deliver()
    assert (await granted(one, PLAIN)).probes == ()
    assert one.standing(PLAIN) == HealthStatus()


async def test_a_failed_last_resort_does_not_lengthen_a_rest(world):
    state = world.worker()
    await attempt(state, PLAIN, DOWN, times=3)
    await world.advance(45)
    await attempt(state, PLAIN, DOWN, last_resort=True)
    await world.deliver()
    assert await take(world.worker(), PLAIN) == Denial("resting", 15)


async def test_a_key_rests_alone(world):
    await attempt(world.worker(), PLAIN, AttemptResult("credential", rest_now=True))
    await world.deliver()
    other = world.worker()
    assert await take(other, PLAIN) == Denial("resting", 60)
    await granted(other, scope("another key"))


async def test_a_retry_after_holds_even_a_last_resort_and_outlasts_a_success(world):
    state, unbroken = world.worker(), scope(breaker=None)
    early = await granted(state, unbroken)
    await attempt(state, unbroken, AttemptResult("credential", hold=7.5))
    state.settle(early, HEALTHY)
    await world.deliver()
    other = world.worker()
    assert await take(other, unbroken, last_resort=True) == Denial("held", 7.5)
    assert other.standing(unbroken) == HealthStatus("held", 0, 7.5)
    await world.advance(7.5)
    await attempt(other, unbroken, DOWN, times=10)


async def test_a_pause_is_shared(world):
    state = world.worker()
    permit = await granted(state, PLAIN)
    state.pause(PLAIN, 4)
    state.settle(permit, HEALTHY)
    await world.advance(1)
    assert await take(world.worker(), PLAIN) == Denial("spent", 3)
    await world.advance(3)
    await granted(state, PLAIN)


async def test_a_rest_and_a_recovery_are_each_logged_once(world, caplog):
    caplog.set_level(logging.INFO, "llmclient")
    workers = [world.worker() for _ in range(3)]
    for result in (DOWN, HEALTHY):
        for state, permit in [(s, await granted(s, PLAIN, last_resort=True)) for s in workers * 4]:
            state.settle(permit, result)
        await world.deliver()
    assert caplog.messages == [
        "acme (model) rests for 60 s after 3 failure(s) in a row",
        "acme (model) has recovered",
    ]
