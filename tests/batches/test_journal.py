"""A job with a journal, left and run again. tests/real/test_batch_kills.py kills real processes."""

import contextlib
import sqlite3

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
