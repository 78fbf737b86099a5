"""`submit_batch` and `open_batch`."""

import base64

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmclient import (
    BadRequestError,
    BatchStatus,
    BulkPrompt,
    InvalidRequestError,
    LlmClient,
    SyncLlmClient,
    Tenant,
)
from llmclient.batches.anthropic import AnthropicBatches
from llmclient.batches.items import read_custom_id, write_own_id
from tests.batches.running import texts
from tests.support.batches import NO_LINE, adapter
from tests.support.formats import CHAT
from tests.support.hooks import Hook
from tests.support.server import Reply

UUID = "123e4567-e89b-12d3-a456-426614174000"


async def read(job):
    return sorted([result async for result in job.results(poll=0.002)], key=lambda result: result.index)


async def test_another_client_reads_the_job_by_its_id(kind, server, vendor):
    vendor.is_paused = True
    vendor.decide = lambda item: {"bad": item.wire.failure(400), "lost": NO_LINE}.get(item.text, "[1, 2]")
    async with LlmClient(adapter(kind, server)) as client:
        prompts = [BulkPrompt(UUID, "a"), BulkPrompt("é 1", "bad"), "lost", BulkPrompt(-7, "d")]
        id = (await client.submit_batch(prompts, output=list[int])).id
    async with LlmClient(adapter(kind, server)) as client:
        job = client.open_batch(id, output=list[int])
        assert await job.status() == BatchStatus(False, 4, 0, 0)
        with pytest.raises(InvalidRequestError, match="the same output"):
            await read(client.open_batch(id))
        vendor.is_paused = False
        results = await read(job)
        assert await job.status() == BatchStatus(True, 4, 2, 2)
    assert texts(results) == ["[1, 2]", "BadRequestError", "UnavailableError", "[1, 2]"]
    assert ([result.id for result in results], results[0].response.output) == (
        [UUID, "é 1", None, -7],
        [1, 2],
    )
    assert not vendor.files


def test_cancelling_keeps_what_was_answered(kind, server, vendor):
    vendor.is_paused, vendor.partly = True, 1
    with SyncLlmClient(adapter(kind, server)) as client:
        job = client.open_batch(client.submit_batch(iter("ab")).id)
        job.cancel()
        first, second = sorted(job.results(), key=lambda result: result.index)
    assert (first.response.content, second.error.code) == ("A", "batch_cancelled")


def with_vendor_id(id, vendor_id):
    ticket = msgspec.msgpack.decode(base64.urlsafe_b64decode(id.removeprefix("batch1_") + "=="))
    ticket[2][0][1] = vendor_id
    return "batch1_" + base64.urlsafe_b64encode(msgspec.msgpack.encode(ticket)).decode()


async def test_one_tenant_cannot_open_anothers(kind, server, vendor):
    vendor.is_paused = True
    async with LlmClient(adapter(kind, server)) as client:
        theirs = await client.submit_batch(["a"], tenant=Tenant("acme"))
        ours = await client.submit_batch(["b"], tenant=Tenant("other"))
        edited = with_vendor_id(ours.id, next(iter(vendor.jobs)))
        for vendor.is_paused in (True, False):
            for id, tenant in [(theirs.id, Tenant("other")), (theirs.id, None), (edited, Tenant("other"))]:
                job = client.open_batch(id, tenant=tenant)
                for step in (job.status(), job.cancel(), read(job)):
                    with pytest.raises(InvalidRequestError, match="another tenant"):
                        await step
        assert texts(await read(theirs)) == ["A"]


async def test_results_outlast_a_change_of_key(kind, server):
    async with LlmClient(adapter(kind, server)) as client:
        job = await client.submit_batch(["a"])
    async with LlmClient(adapter(kind, server, api_key="another-key-0002")) as client:
        assert texts(await read(client.open_batch(job.id))) == ["A"]


async def test_a_job_of_several_parts_is_whole_or_cancelled(server, vendor, monkeypatch):
    monkeypatch.setattr(AnthropicBatches, "most_items", 2)
    async with LlmClient(adapter("anthropic", server)) as client:
        assert texts(await read(await client.submit_batch(list("abcde")))) == list("ABCDE")
        server.script(vendor, CHAT.failure(400), vendor)
        with pytest.raises(BadRequestError):
            await client.submit_batch(list("abc"))
    assert [job.state for job in vendor.jobs.values()] == ["completed"] * 3 + ["cancelled"]


async def test_a_create_with_no_answer_is_found(server, vendor):
    vendor.on_create = lambda job, reply: Reply(status=None, end="reset")
    async with LlmClient(adapter("openai", server)) as client:
        assert texts(await read(await client.submit_batch(["a"]))) == ["A"]
    assert len(vendor.jobs) == 1


@pytest.mark.parametrize(
    "prompts, named",
    [([], "no prompts"), (["a", 5], "index 1"), ([BulkPrompt("x" * 60, "a")], "too long"), ("a", "iterable")],
)
async def test_wrong_prompts_send_nothing(server, prompts, named):
    begun, ended = [], []
    hook = Hook(before=lambda call: begun.append(call.id), ended=lambda call, _: ended.append(call.id))
    with pytest.raises(InvalidRequestError, match=named):
        await LlmClient(adapter("anthropic", server), hooks=[hook]).submit_batch(prompts)
    assert (server.requests, ended) == ([], begun)


@pytest.mark.parametrize("id", ["", None, "batch_6a85c08a", "batch1_", "batch1_kwo", "batch1_é", "batch2_x"])
def test_a_wrong_id_is_refused(server, id):
    with pytest.raises(
        InvalidRequestError, match="newer release" if id == "batch2_x" else "not the whole id"
    ):
        LlmClient(adapter("anthropic", server)).open_batch(id)


@given(st.none() | st.integers() | st.text(st.characters()) | st.text("-_0nsb"))
def test_any_id_travels_in_the_characters_that_vendors_allow(id):
    written = write_own_id(id)
    assert written.isascii() and (written.replace("-", "").replace("_", "").isalnum() or id is None)
    assert read_custom_id(f"3--{written}".rstrip("-")) == (3, "", id)
