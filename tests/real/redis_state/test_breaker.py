"""Workers replay one log of events, and so agree on a circuit without any extra round trip."""

import asyncio
import json
import threading

from llmclient.state.interface import Denial, HealthStatus, Permit
from tests.real.redis_state.test_leases import SHOP, account, counts
from tests.real.redis_state.test_traffic import round_trips
from tests.state.world import DOWN, HEALTHY, START, attempt, fixed, granted, scope, take
from tests.support.calls import until

PLAIN = scope()
RECORD = "{llmclient}:v1:health:endpoint"


async def test_of_many_calls_that_race_for_a_probe_one_gets_it(world):
    await attempt(world.worker(), PLAIN, DOWN, times=3)
    await world.advance(60)
    verdicts = await asyncio.gather(*[take(state, PLAIN) for state in [world.worker() for _ in range(8)] * 5])
    assert [each.probes for each in verdicts if isinstance(each, Permit)] == [("endpoint",)]
    assert verdicts.count(Denial("resting", 0)) == 39


async def test_failures_that_workers_report_at_once_all_count(world):
    unbroken = scope(breaker=None)
    await asyncio.gather(*[attempt(world.worker(), unbroken, DOWN, times=25) for _ in range(8)])
    await world.deliver()
    await granted(other := world.worker(), unbroken)
    assert other.standing(unbroken) == HealthStatus("healthy", 200)


async def test_an_attempt_costs_two_round_trips_though_others_change_its_circuit(relay, server, connect):
    state, other, unbroken = connect(relay), connect(server), scope(breaker=None)
    await round_trips(relay, state, attempt(state, unbroken, HEALTHY))  # This one connects.

    async def interleaved():
        for step in (attempt(other, unbroken, DOWN), other.aclose()):
            await step
        permit = await granted(state, unbroken)
        for step in (attempt(other, unbroken, DOWN), other.aclose()):
            await step
        state.settle(permit, DOWN)

    assert [await round_trips(relay, state, interleaved()) for _ in range(3)] == [2, 2, 2]
    assert state.standing(unbroken).failures == 9


async def test_a_call_that_first_learns_of_a_rest_keeps_nothing_reserved(relay, server, connect):
    state, other = connect(relay), connect(server)
    await round_trips(relay, state, attempt(state, PLAIN, HEALTHY))
    await attempt(other, PLAIN, DOWN, times=3)
    await other.aclose()
    refused = asyncio.ensure_future(take(state, SHOP, fixed(70)))
    assert await round_trips(relay, state, refused) == 2
    assert (refused.result().reason, counts(server), account(server)) == ("resting", [0, 0], [0, 0])


async def test_a_rest_is_logged_though_its_reply_is_lost_and_its_event_is_gone(
    relay, server, connect, caplog
):
    state, other = connect(relay), connect(server)
    await round_trips(relay, state, attempt(state, PLAIN, DOWN, times=2))
    permit = await granted(state, PLAIN)
    # The settlement is held back just long enough to have its retry held back too.
    relay.replies_to_lose, relay.hold_next = 1, (first := threading.Event())
    state.settle(permit, DOWN)
    await until(lambda: relay.hold_next is None)
    relay.hold_next = retry = threading.Event()
    first.set()
    await until(lambda: relay.hold_next is None)
    for each in (PLAIN, scope("elsewhere")):
        await take(other, each, last_resort=True)
    assert server.admin.hget(RECORD, "failures") == "3"
    assert "failure" not in server.admin.hget(RECORD, "events:1")
    retry.set()
    await state.aclose()
    assert caplog.messages == ["acme (model) rests for 60 s after 3 failure(s) in a row"]


async def test_the_log_is_folded_into_the_fields_of_version_1(world, server):
    state = world.worker()
    await attempt(state, PLAIN, DOWN, times=3)
    await world.deliver()
    await granted(state, PLAIN, last_resort=True)
    stored, now = server.admin.hgetall(RECORD), round(START * 1000)
    assert json.loads(stored.pop("events:1"))["type"] == "start"
    assert stored == {
        "failures": "3",
        "failed_at": str(now),
        "rest_until": str(now + 60_000),
        "held_until": "0",
        "spent_until": "0",
        "probe": "",
        "probe_until": "0",
    }
    assert 650_000 < server.admin.pttl(RECORD) <= 660_000


async def test_a_recovered_circuits_record_goes_while_workers_keep_using_it(world, server):
    one, other = world.worker(), world.worker()
    await attempt(one, PLAIN, DOWN)
    await attempt(one, PLAIN, HEALTHY)
    await world.deliver()
    await granted(other, PLAIN)  # The log now has an event that the first worker has not seen.
    await granted(one, PLAIN)
    assert not server.admin.exists(RECORD)


async def test_a_failure_that_reaches_redis_late_is_not_counted(world):
    state = world.worker()
    state.settle(await granted(state, PLAIN), DOWN)
    world.now += 10  # The loop has not yet run to send it.
    await world.deliver()
    await granted(other := world.worker(), PLAIN)
    assert other.standing(PLAIN) == HealthStatus()
