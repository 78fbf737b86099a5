"""Mistral's batch jobs, with inline requests. A line of results has the shape of OpenAI's."""

import contextlib
from collections.abc import AsyncGenerator, Iterable
from typing import Any

import msgspec

from llmclient import codec
from llmclient.batches.openai import read_line
from llmclient.batches.protocol import (
    ITEMS,
    WRONG_SHAPE,
    BatchApi,
    Failure,
    Line,
    VendorJob,
    checked_id,
    ignore,
    with_items,
)

_ROOT = "/batch/jobs"
_UNANSWERED = {"TIMEOUT_EXCEEDED": "expired", "CANCELLED": "cancelled"}
_PAGE_SIZE = 100


class _Job(msgspec.Struct):
    id: str
    status: str
    metadata: dict[str, Any] | None = None
    input_files: list[str] = []
    output_file: str | None = None
    error_file: str | None = None
    errors: list[Any] | None = None
    outputs: list[msgspec.Raw] | None = None
    total_requests: int = 0
    succeeded_requests: int = 0
    failed_requests: int = 0


class _Page(msgspec.Struct):
    data: list[_Job] = []


_JOB, _PAGE = msgspec.json.Decoder(_Job), msgspec.json.Decoder(_Page)


class MistralBatches(BatchApi):
    most_items = 9_999  # Inline, it takes fewer than 10,000.

    def item(self, custom_id: str, body: bytes) -> bytes:
        return codec.encode({"custom_id": custom_id, "body": msgspec.Raw(body)})

    async def create(self, items: Iterable[bytes], file: str | None, tag: str) -> VendorJob:
        job = {
            "endpoint": "/v1/chat/completions",
            "model": self.target.provider.model,
            "metadata": {"llmclient": tag},
            "requests": ITEMS,
        }
        body = with_items(job, items)
        return await self.ask(
            "POST", _ROOT, lambda made: _read_job(_JOB.decode(codec.encode(made))), body, once=True
        )

    async def status(self, id: str) -> VendorJob:
        async with self.document(f"{_ROOT}/{checked_id(id)}", _JOB) as job:
            return _read_job(job)

    async def cancel(self, id: str) -> None:
        await self.ask("POST", f"{_ROOT}/{checked_id(id)}/cancel", ignore, b"{}")

    async def page(self, cursor: str | None) -> tuple[list[VendorJob], str | None]:
        number = int(cursor or 0)
        async with self.document(f"{_ROOT}?page={number}&page_size={_PAGE_SIZE}", _PAGE) as page:
            jobs = [_read_job(job) for job in page.data]
        return jobs, str(number + 1) if len(jobs) == _PAGE_SIZE else None

    async def results(self, job: VendorJob) -> AsyncGenerator[Line, None]:
        async with self.document(f"{_ROOT}/{checked_id(job.id)}?inline=true", _JOB) as ended:
            for text in ended.outputs or ():
                try:
                    line = read_line(bytes(text))
                except WRONG_SHAPE:
                    continue
                yield line
        for file in filter(None, (None if ended.outputs else ended.output_file, ended.error_file)):
            async with contextlib.aclosing(
                self.lines(f"/files/{checked_id(file)}/content", read_line)
            ) as lines:
                async for line in lines:
                    yield line


def _read_job(job: _Job) -> VendorJob:
    failure = Failure.unanswered(_UNANSWERED[job.status]) if job.status in _UNANSWERED else None
    if job.status == "FAILED":
        failure = Failure.stated({"error": job.errors[0] if job.errors else "the batch failed"}, 400)
    return VendorJob(
        id=checked_id(job.id),
        has_ended=job.status in ("SUCCESS", "FAILED", *_UNANSWERED),
        tag=(job.metadata or {}).get("llmclient"),
        total=job.total_requests,
        answered=job.succeeded_requests,
        failed=job.failed_requests,
        input_file=next(iter(job.input_files), None),  # It makes one of our requests.
        failure=failure,
    )
