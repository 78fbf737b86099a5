"""A job with a journal, left and run again. tests/real/test_batch_kills.py kills real processes."""

import contextlib
import sqlite3
import time

import pytest
from pydantic import BaseModel

from llmclient import (
    Batch,
    BulkPrompt,
    ConfigurationError,
    InvalidRequestError,
    LlmClient,
    SyncLlmClient,
    Tenant,
)
from tests.batches.running import QUICK, leave_when, polled, run, texts
from tests.support.batches import adapter
from tests.support.hooks import Hook, Refused, refuse
from tests.support.server import Reply

both_ways = pytest.mark.parametrize("batch", [False, QUICK], ids=["live", "batched"])


class Review(BaseModel):
    stars: int


@pytest.fixture
def client(server):
    return LlmClient(adapter("openai", server), retries=0)


def asked(vendor):
    return sorted([item.text for item in vendor.live] + [text for job in vendor.submitted for text in job])


@both_ways
async def test_a_second_run_gives_the_same_results_and_sends_nothing(client, server, vendor, journal, batch):
    vendor.decide = lambda item: {"a": '{"stars": 4}', "b": "no", "c": item.wire.failure(400)}[item.text]
    prompts = [BulkPrompt("é\ud83d", "a"), BulkPrompt(2**70, "b"), "c"]
    options = {"journal": journal, "output": Review, "output_retries": 0}
    first = await run(client, prompts, batch, **options)
    sent = len(server.requests)
    again = await run(client, prompts, batch, **options)
    assert texts(again) == texts(first) == ['{"stars": 4}', "OutputValidationError", "BadRequestError"]
    assert (again[0].response, again[1].error.response.content) == (first[0].response, "no")
    assert [(r.id, r.resumed) for r in again] == [(r.id, not r.resumed) for r in first]
    assert [r.id for r in first] == ["é\ud83d", 2**70, None]
    assert len(server.requests) == sent
    assert (journal.stat().st_mode & 0o777, b"test-key" in journal.read_bytes()) == (0o600, False)


async def test_leaving_keeps_the_job_running_and_a_later_run_collects_it(kind, server, vendor, journal):
    vendor.is_paused = True
    await leave_when(polled(server), LlmClient(adapter(kind, server)), ["a", "b"], journal=journal)
    assert [job.state for job in vendor.jobs.values()] == ["running"]
    vendor.is_paused = False
    rotated = LlmClient(adapter(kind, server, api_key="another-key-0002"))
    assert texts(await run(rotated, ["a", "b", "c"], journal=journal)) == ["A", "B", "C"]
    assert (vendor.submitted, vendor.files) == ([["a", "b"], ["c"]], {})


async def test_leaving_during_a_create(kind, server, vendor, journal):
    vendor.on_create = lambda job, reply: Reply(status=None, end="hang")
    await leave_when(lambda: vendor.jobs, LlmClient(adapter(kind, server)), ["a"], journal=journal)
    assert texts(await run(LlmClient(adapter(kind, server)), ["a"], journal=journal)) == ["A"]
    assert len(vendor.jobs) == 1


async def test_the_deadline_counts_from_the_first_run(client, server, vendor, journal):
    vendor.is_paused = True
    await leave_when(polled(server), client, ["a"], journal=journal)
    assert texts(await run(client, ["a"], Batch(deadline=0.001), journal=journal)) == ["A"]
    assert ([job.state for job in vendor.jobs.values()], len(vendor.live)) == (["cancelled"], 1)


@both_ways
@pytest.mark.parametrize(
    "prompts, options, named",
    [
        (["a", "x", "new"], {}, "index 1"),
        (["a", BulkPrompt(1, "b")], {}, "index 1"),
        (["a", 5], {}, "index 1"),
        (["a"], {}, "has 1 prompts"),
        (["a", "b"], {"system": "New"}, "system"),
        (["a", "b"], {"output": Review}, "output"),
        (["a", "b"], {"tenant": Tenant("other")}, "tenant"),
        (["a", "b"], {"model": "other"}, "the chain"),
    ],
)
async def test_changed_input_is_refused(client, vendor, journal, batch, prompts, options, named):
    await run(client, ["a", "b"], batch, journal=journal)
    with pytest.raises(InvalidRequestError, match=named):
        await run(client, prompts, batch, journal=journal, **options)
    assert texts(await run(client, ["a", "b"], batch, journal=journal)) == ["A", "B"]
    assert asked(vendor) == ["a", "b"]


@both_ways
async def test_which_failures_are_asked_again(client, vendor, journal, batch):
    vendor.decide = lambda item: item.wire.failure(int(item.text[:3]))
    await run(client, ["400", "503", "400 typo"], batch, journal=journal)
    vendor.decide = lambda item: "fine"
    prompts = ["400", "503", "mended"]
    assert texts(await run(client, prompts, batch, journal=journal)) == ["BadRequestError", "fine", "fine"]
    assert texts(await run(client, prompts, batch, journal=journal, retry_failed=True)) == ["fine"] * 3
    assert asked(vendor) == ["400", "400", "400 typo", "503", "503", "mended"]


@pytest.mark.parametrize("broken", [{"hooks": [Hook(after=refuse)]}, {"defaults": {"accept": refuse}}])
async def test_a_fault_in_the_callers_code_loses_no_paid_answer(client, server, vendor, journal, broken):
    [result] = await run(LlmClient(adapter("openai", server), **broken), ["a"], journal=journal)
    assert isinstance(result.error, Refused)
    assert texts(await run(client, ["a"], journal=journal)) == ["A"]
    assert asked(vendor) == ["a"]


async def test_a_later_run_asks_the_hooks_whose_job_it_is(server, vendor, journal):
    ids, vendor.is_paused = [], True
    tenant = Tenant("acme", credentials={"main": "key-of-the-tenant"})
    hook = Hook(before=lambda call: ids.append(call.id) or call.replace(tenant=tenant))
    client = LlmClient(adapter("anthropic", server, name="main"), hooks=[hook])
    await leave_when(polled(server), client, ["a"], journal=journal)
    vendor.is_paused = False
    assert texts(await run(client, ["a"], journal=journal)) == ["A"]
    assert {request.headers["x-api-key"] for request in server.requests} == {"key-of-the-tenant"}
    assert len(set(ids)) == 1


async def test_two_runs_cannot_share_a_journal(client, journal):
    async with client.generate_many(["a", "b"], journal=journal, concurrency=1) as first:
        await anext(first)
        with pytest.raises(ConfigurationError, match="another job is using"):
            await anext(client.generate_many(["a", "b"], journal=journal))
    assert texts(await run(client, ["a", "b"], False, journal=journal)) == ["A", "B"]


async def test_another_file_or_a_newer_journal_is_left_alone(client, journal):
    journal.write_text("my notes")
    with pytest.raises(ConfigurationError, match="is not a journal"):
        await run(client, ["a"], journal=journal)
    assert journal.read_text() == "my notes"
    journal.unlink()
    await run(client, ["a"], journal=journal)
    with contextlib.closing(sqlite3.connect(journal)) as file:
        file.execute("PRAGMA user_version = 2")
    with pytest.raises(ConfigurationError, match="upgrade llmclient"):
        await run(client, ["a"], journal=journal)


def test_a_live_job_reads_lazily_and_resumes_in_the_blocking_client(server, vendor, journal):
    with SyncLlmClient(adapter("openai", server)) as client:
        unread = iter("abcdefgh")
        with client.generate_many(unread, journal=journal, concurrency=1) as results:
            assert next(results).response.content == "A"
        assert len(list(unread)) >= 5
        results = sorted(client.generate_many(iter("abcdefgh"), journal=journal), key=lambda one: one.index)
    assert (texts(results), results[0].resumed, asked(vendor).count("a")) == (list("ABCDEFGH"), True, 1)


def for_tenant(server, tenant, **more):
    hook = Hook(before=lambda call: call.replace(tenant=tenant), **more)
    return LlmClient(adapter("openai", server), hooks=[hook])


@pytest.mark.parametrize("stage", ["live", "collected", "at the vendor", "refused by after"])
@pytest.mark.parametrize("other", [Tenant("bolt"), Tenant("acme", system="New"), None])
async def test_a_tenant_from_a_hook_gets_no_other_tenants_answer(
    client, server, vendor, journal, stage, other
):
    first = for_tenant(server, Tenant("acme"), **({"after": refuse} if "after" in stage else {}))
    if stage == "at the vendor":
        vendor.is_paused = True
        await leave_when(polled(server), first, ["a"], journal=journal)
        vendor.is_paused = False
    else:
        await run(first, ["a"], stage != "live" and QUICK, journal=journal)
    later = for_tenant(server, other) if other else client
    with pytest.raises(InvalidRequestError, match=r"tenant.* has changed"):
        async with later, later.generate_many(["a"], batch=QUICK, journal=journal) as results:
            await anext(results)
    assert texts(await run(for_tenant(server, Tenant("acme")), ["a"], journal=journal)) == ["A"]
    assert asked(vendor) == ["a"]


async def test_a_stored_answer_is_what_after_let_through_and_is_not_billed_again(server, journal):
    costs = []
    more = {
        "after": lambda call, response: response.map_text(lambda text: f"{text}!"),
        "ended": lambda call, response: costs.append(len(response.attempts)),
    }
    for _ in range(2):
        assert texts(await run(for_tenant(server, Tenant("a"), **more), ["a"], journal=journal)) == ["A!"]
    assert costs == [1, 0]


@pytest.mark.parametrize(
    "own, system, named",
    [
        ({"defaults": {"temperature": 1}}, "Old", "temperature of the provider"),
        ({"extra_body": {"top_k": 3}}, "Old", "extra_body of the provider"),
        ({}, "New", "the tenant's system"),
    ],
)
async def test_a_changed_provider_or_tenant_is_refused(client, server, vendor, journal, own, system, named):
    await run(client, ["a"], journal=journal, tenant=Tenant("acme", system="Old"))
    later = LlmClient(adapter("openai", server, **own))
    with pytest.raises(InvalidRequestError, match=named):
        await run(later, ["a", "b"], journal=journal, tenant=Tenant("acme", system=system))
    assert asked(vendor) == ["a"]


@pytest.mark.parametrize("batch", [QUICK, Batch(poll=0.002, deadline=0.001)], ids=["in time", "late"])
async def test_a_job_that_a_key_cannot_see_is_not_paid_for_again(client, server, vendor, journal, batch):
    vendor.is_paused = True
    await leave_when(polled(server), client, ["a"], journal=journal)
    jobs, vendor.jobs, vendor.is_paused = vendor.jobs, {}, False
    with pytest.raises(ConfigurationError, match=f"cannot find the batch {next(iter(jobs))}"):
        await run(LlmClient(adapter("openai", server)), ["a"], batch, journal=journal)
    vendor.jobs |= jobs
    assert (texts(await run(client, ["a"], journal=journal)), asked(vendor)) == (["A"], ["a"])


async def test_a_job_that_the_vendor_no_longer_keeps_is_sent_again(server, vendor, journal, monkeypatch):
    vendor.is_paused, now = True, time.time
    await leave_when(polled(server), LlmClient(adapter("openai", server)), ["a"], journal=journal)
    vendor.jobs, vendor.is_paused = {}, False
    monkeypatch.setattr(time, "time", lambda: now() + 30 * 86_400)
    assert texts(await run(LlmClient(adapter("openai", server)), ["a"], journal=journal)) == ["A"]


async def test_likely_slips_are_named(client):
    with pytest.raises(InvalidRequestError, match=r"batch=Batch\(\)"):
        client.generate_many(["a"], batch=Batch)
    for result in await run(client, [("id", "a"), (7, "a")]):
        assert "BulkPrompt(id, prompt)" in str(result.error)
