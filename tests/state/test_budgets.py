"""Budgets, on every kind of state. The clock starts five minutes before a leap day."""

import pytest

from llmclient.state.interface import Account, Charge, Denial, Quote
from tests.state.world import HEALTHY, attempt, budgeted, charged, fixed, granted, take

DAY = 86_400


async def test_a_reservation_counts_until_its_charge_takes_its_place(world):
    one, other, shop = world.worker(), world.worker(), budgeted(tokens=100)
    permit = await granted(one, shop, fixed(70))
    assert await take(other, shop, fixed(31)) == Denial("reserved", None)
    one.settle(permit, charged(20))
    await world.deliver()
    assert await take(other, shop, fixed(81)) == Denial("budget", 300)
    await granted(other, shop, fixed(80))
    await granted(other, budgeted(tokens=100, tenant="cafe"), fixed(100))


async def test_an_open_ended_answer_is_allowed_what_is_left(world):
    state, shop = world.worker(), budgeted(tokens=5000, nanos=1000)
    quote = Quote(tokens=10, nanos=100, nanos_per_token=7, least=16, most=8192)
    permit = await granted(state, shop, quote)
    assert permit.allowance == 128
    state.settle(permit, charged(4970, 0))
    permit = await granted(state, shop, quote)
    assert permit.allowance == 20
    state.settle(permit, charged(5, 0))
    assert (await take(state, shop, quote)).reason == "budget"


@pytest.mark.parametrize("step", [1, 999_999_999, 123_456_789_012_345, 2**53 - 1])
async def test_money_is_exact_to_the_last_nano_dollar(world, step):
    state, shop = world.worker(), budgeted(nanos=11 * step + 1)
    await attempt(state, shop, charged(nanos=step), fixed(nanos=step), times=11)
    assert (await take(state, shop, fixed(nanos=2))).reason == "budget"
    await attempt(state, shop, charged(nanos=1), fixed(nanos=1))
    assert (await take(state, shop, fixed(nanos=1))).reason == "budget"


async def test_absurd_numbers_break_nothing(world):
    state, shop = world.worker(), budgeted(tokens=1000, tokens_per_minute=10**30)
    await attempt(state, shop, charged(10**40, 10**40), fixed(1))
    assert (await take(state, shop, fixed(1))).reason == "budget"
    rich = budgeted(nanos=10**40, tenant="cafe")
    assert (await granted(state, rich, Quote(1, 1, 1, 16, 10**20))).allowance >= 10**12


@pytest.mark.parametrize(("per", "left", "next_period"), [("day", 300, DAY), ("month", 300 + DAY, 31 * DAY)])
async def test_a_new_period_starts_afresh(world, per, left, next_period):
    state, shop = world.worker(), budgeted(tokens=100, per=per)
    await attempt(state, shop, charged(60), fixed(60))
    late = await granted(state, shop, fixed(40))
    await world.advance(left - 1)
    assert await take(state, shop, fixed(41)) == Denial("budget", 1)
    await world.advance(1)
    state.settle(late, charged(40))  # It belongs to the period that has ended.
    await attempt(state, shop, charged(100), fixed(100))
    assert await take(state, shop, fixed(1)) == Denial("budget", next_period)


async def test_a_call_that_a_limit_refuses_reserves_nothing(world):
    state, shop = world.worker(), budgeted(tokens=100, concurrency=1)
    permit = await granted(state, shop, fixed(10))
    assert (await take(state, shop, fixed(90))).reason == "concurrency"
    state.settle(permit, HEALTHY)
    await granted(state, shop, fixed(100))


async def test_a_hold_is_taken_once_and_released_once_by_any_worker(world):
    one, other, shop = world.worker(), world.worker(), budgeted(tokens=100)
    budget = shop.tenant_budget
    ends = await one.hold(budget, "job", Charge(70))
    assert await other.hold(budget, "job", Charge(70)) == ends
    assert await other.hold(budget, "second", Charge(31)) == Denial("reserved", None)
    await world.advance(200)
    assert await take(other, shop, fixed(31)) == Denial("reserved", None)
    for state in (other, one):
        assert await state.release(budget, "job", ends, Charge(20))
        assert await state.hold(budget, "job", Charge(70)) == ends
    account = await one.account(budget)
    assert (account.spent, account.reserved) == (Charge(20), Charge())
    assert await one.hold(budget, "second", Charge(81)) == Denial("budget", 100)


async def test_a_hold_counts_in_the_period_in_which_it_was_taken(world):
    state, budget = world.worker(), budgeted(tokens=100).tenant_budget
    ends = await state.hold(budget, "job", Charge(70))
    await state.release(budget, "a job whose hold the store has lost", ends, Charge(5))
    assert (await state.account(budget)).spent == Charge(5)
    await world.advance(400)
    await state.release(budget, "job", ends, Charge(20))
    account = await state.account(budget)
    assert (account.spent, account.reserved) == (Charge(), Charge())


async def test_an_abandoned_hold_counts_as_spent_after_two_days_until_it_is_released(world):
    state, budget = world.worker(), budgeted(tokens=100, per="month").tenant_budget
    await world.advance(2 * DAY)  # Into a new month.
    ends = await state.hold(budget, "job", Charge(70))
    await state.hold(budgeted(tokens=100, per="month", tenant="shop2").tenant_budget, "job", Charge(9))
    await world.advance(2 * DAY - 10)
    assert await state.account(budget) == Account(ends, Charge(), Charge(70), Charge(70))
    await world.advance(20)
    state = world.worker()
    assert await state.hold(budget, "job", Charge(70)) == ends
    assert await state.account(budget) == Account(ends, Charge(70))
    for _ in range(2):
        await state.release(budget, "job", ends, Charge(20))
        assert await state.account(budget) == Account(ends, Charge(20))
