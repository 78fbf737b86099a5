"""Anthropic's Message Batches. The requests go inline, and a job has no label of ours."""

from collections.abc import AsyncGenerator, Iterable
from datetime import datetime
from typing import Any

import msgspec

from llmclient import codec
from llmclient.batches.protocol import (
    ITEMS,
    NULL,
    BatchApi,
    Failure,
    Line,
    Reply,
    VendorJob,
    checked_id,
    ignore,
    with_items,
)

_ROOT = "/v1/messages/batches"
_UNANSWERED = {"canceled": "cancelled", "expired": "expired"}


class _Outcome(msgspec.Struct):
    type: str
    message: msgspec.Raw = NULL
    error: Any = None


class _Result(msgspec.Struct):
    custom_id: str
    result: _Outcome


_RESULT = msgspec.json.Decoder(_Result)


class AnthropicBatches(BatchApi):
    most_items = 100_000
    id_length = 64
    has_tags = False

    def item(self, custom_id: str, body: bytes) -> bytes:
        return codec.encode({"custom_id": custom_id, "params": msgspec.Raw(body)})

    async def create(self, items: Iterable[bytes], file: str | None, tag: str) -> VendorJob:
        return await self.ask("POST", _ROOT, _read_job, with_items({"requests": ITEMS}, items), once=True)

    async def status(self, id: str) -> VendorJob:
        return await self.ask("GET", f"{_ROOT}/{checked_id(id)}", _read_job)

    async def cancel(self, id: str) -> None:
        await self.ask("POST", f"{_ROOT}/{checked_id(id)}/cancel", ignore, b"{}")

    async def page(self, cursor: str | None) -> tuple[list[VendorJob], str | None]:
        def read(page: Any) -> tuple[list[VendorJob], str | None]:
            jobs = [_read_job(job) for job in page["data"]]
            return jobs, jobs[-1].id if jobs and page.get("has_more") else None

        return await self.ask("GET", f"{_ROOT}?limit=100" + (f"&after_id={cursor}" if cursor else ""), read)

    def results(self, job: VendorJob) -> AsyncGenerator[Line, None]:
        # Not the job's `results_url`: the key goes only to the host that the user chose.
        return self.lines(f"{_ROOT}/{checked_id(job.id)}/results", _read_line)


def _read_job(job: Any) -> VendorJob:
    counts = {name: int(count) for name, count in job["request_counts"].items()}
    total = sum(counts.values())
    return VendorJob(
        id=checked_id(job["id"]),
        has_ended=job["processing_status"] == "ended",
        created=datetime.fromisoformat(job["created_at"]).timestamp(),
        total=total,
        answered=counts["succeeded"],
        failed=total - counts["succeeded"] - counts["processing"],
    )


def _read_line(text: bytes) -> Line:
    line = _RESULT.decode(text)
    result = line.result
    if result.type == "succeeded":
        return Line(line.custom_id, Reply(bytes(result.message)))
    failure = (
        Failure.stated(result.error)
        if result.error
        else Failure.unanswered(_UNANSWERED.get(result.type, "missing"))
    )
    return Line(line.custom_id, Reply(failure=failure))
