"""Gemini's batch mode, with inline requests. A job that has ended holds its results, twice over."""

from collections.abc import AsyncGenerator, Iterable
from typing import Any
from urllib.parse import quote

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
from llmclient.formats.gemini import Gemini

_ROOT = "/v1beta/batches"
# An item's error has a gRPC code.
_STATUS_OF_CODE = {3: 400, 4: 504, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 14: 503, 16: 401}
_CANCELLED = 1


class _Result(msgspec.Struct):
    metadata: dict[str, Any] = {}
    response: msgspec.Raw = NULL
    error: dict[str, Any] | None = None


class _Results(msgspec.Struct, rename="camel"):
    inlined_responses: list[_Result] = []


class _Output(msgspec.Struct, rename="camel"):
    inlined_responses: _Results = msgspec.field(default_factory=_Results)


class _Batch(msgspec.Struct, rename="camel"):
    state: str = ""
    display_name: str | None = None
    batch_stats: dict[str, int] = {}
    output: _Output | None = None


class _Operation(msgspec.Struct):
    name: str
    metadata: _Batch
    done: bool = False
    error: dict[str, Any] | None = None
    response: _Output | None = None


class _Page(msgspec.Struct, rename="camel"):
    operations: list[_Operation] = []
    next_page_token: str | None = None


# Not strict, since the counts are strings.
_OPERATION, _PAGE = msgspec.json.Decoder(_Operation, strict=False), msgspec.json.Decoder(_Page, strict=False)


class GeminiBatches(BatchApi):
    most_items = 5_000  # It states no limit, but all the answers come in one reply.
    most_bytes = 19_000_000  # It takes 20 MB inline.

    def item(self, custom_id: str, body: bytes) -> bytes:
        return codec.encode({"request": msgspec.Raw(body), "metadata": {"custom_id": custom_id}})

    async def create(self, items: Iterable[bytes], file: str | None, tag: str) -> VendorJob:
        def read(job: Any) -> VendorJob:
            return _read_job(msgspec.convert(job, _Operation, strict=False))

        provider = self.target.provider
        assert isinstance(provider, Gemini)
        batch = {"batch": {"displayName": tag, "inputConfig": {"requests": {"requests": ITEMS}}}}
        path = f"/v1beta/{provider.resource()}:batchGenerateContent"
        return await self.ask("POST", path, read, with_items(batch, items), once=True)

    async def status(self, id: str) -> VendorJob:
        async with self.document(f"{_ROOT}/{checked_id(id)}", _OPERATION) as job:
            return _read_job(job)

    async def cancel(self, id: str) -> None:
        await self.ask("POST", f"{_ROOT}/{checked_id(id)}:cancel", ignore, b"{}")

    async def page(self, cursor: str | None) -> tuple[list[VendorJob], str | None]:
        path = f"{_ROOT}?pageSize=100" + (f"&pageToken={quote(cursor, safe='')}" if cursor else "")
        async with self.document(path, _PAGE) as page:
            return [_read_job(job) for job in page.operations], page.next_page_token

    async def results(self, job: VendorJob) -> AsyncGenerator[Line, None]:
        async with self.document(f"{_ROOT}/{checked_id(job.id)}", _OPERATION) as ended:
            output = ended.metadata.output or ended.response or _Output()
            for result in output.inlined_responses.inlined_responses:
                reply = (
                    Reply(failure=_failure(result.error)) if result.error else Reply(bytes(result.response))
                )
                yield Line(str(result.metadata.get("custom_id")), reply)


def _read_job(job: _Operation) -> VendorJob:
    state, counts = job.metadata.state.rpartition("_")[2].lower(), job.metadata.batch_stats
    failure = _failure(job.error) if job.error else None
    return VendorJob(
        id=checked_id(job.name.removeprefix("batches/")),
        has_ended=job.done or state in ("succeeded", "failed", "cancelled", "expired"),
        tag=job.metadata.display_name,
        total=counts.get("requestCount", 0),
        answered=counts.get("successfulRequestCount", 0),
        failed=counts.get("failedRequestCount", 0),
        failure=Failure.unanswered(state) if state in ("cancelled", "expired") else failure,
    )


def _failure(error: dict[str, Any]) -> Failure:
    if not isinstance(code := error.get("code"), int):
        return Failure.stated({"error": error})
    if code == _CANCELLED:
        return Failure.unanswered("cancelled")
    status = code if code >= 400 else _STATUS_OF_CODE.get(code, 500)
    return Failure.stated({"error": {**error, "code": status}}, status)
