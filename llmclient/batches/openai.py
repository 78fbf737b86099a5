"""OpenAI's batch API, and its copies at Azure, Groq and Together. Requests and results are files."""

import contextlib
import re
from collections.abc import AsyncGenerator, Iterable
from decimal import Decimal
from typing import Any, ClassVar

import anyio
import msgspec

from llmclient import codec
from llmclient.batches.protocol import NULL, BatchApi, Failure, Line, Reply, VendorJob, checked_id, ignore
from llmclient.chain.operation import PreparedRequest

_ENDED = ("completed", "failed", "expired", "cancelled")
_UNANSWERED = {"batch_expired": "expired", "batch_cancelled": "cancelled"}
_DEPLOYMENT = re.compile(r"/deployments/[^/]+$")
_IMPORT_PAUSES = (0.1, 0.5, 1, 2, *[5] * 120)  # In seconds: about ten minutes in all.
_OTHERS_FAULT = Failure(
    "UnavailableError", "the batch was refused for another prompt's fault", "batch_failed"
)
QUEUE_IS_FULL = "token_limit_exceeded"  # The account has too many tokens waiting in batches.


class _Response(msgspec.Struct):
    status_code: int | None = None
    request_id: str | None = None
    body: msgspec.Raw = NULL


class _Result(msgspec.Struct):
    custom_id: str
    response: _Response | None = None
    error: Any = None


_RESULT = msgspec.json.Decoder(_Result, strict=False)


def read_line(text: bytes) -> Line:
    try:
        result = _RESULT.decode(text)
    except msgspec.DecodeError:  # A server in Python may write NaN, which becomes null here.
        result = _RESULT.decode(codec.encode_fixing(codec.decode(text, codec.ANY))[0])
    response, error = result.response, result.error
    if response is not None and response.body != NULL and not (error and response.status_code in (None, 200)):
        body = bytes(response.body)
        if body.startswith(b'"'):  # ogx writes the body as a string that holds JSON.
            body = codec.decode(body, codec.ANY).encode()
        return Line(result.custom_id, Reply(body, response.status_code or 200, response.request_id))
    why = _UNANSWERED.get(str(error.get("code"))) if isinstance(error, dict) else None
    failure = Failure.unanswered(why or "missing") if why or not error else Failure.stated({"error": error})
    return Line(result.custom_id, Reply(failure=failure))


class OpenAIBatches(BatchApi):
    most_items = 50_000
    uploads = True
    upload_path: ClassVar[str] = "/files"

    @property
    def endpoint(self) -> str:
        return (
            "/v1/responses" if self.target.provider.format == "openai-responses" else "/v1/chat/completions"
        )

    def item(self, custom_id: str, body: bytes) -> bytes:
        return codec.encode(
            {"custom_id": custom_id, "method": "POST", "url": self.endpoint, "body": msgspec.Raw(body)}
        )

    def upload_fields(self, name: str) -> dict[str, str]:
        return {"purpose": "batch"}

    async def upload(self, items: Iterable[bytes], tag: str) -> str:
        name = _file_name(tag)
        request = PreparedRequest.multipart(
            self.address(self.upload_path),
            self.upload_fields(name),
            {"file": (name, b"".join([item + b"\n" for item in items]), "application/jsonl")},
        )
        id, is_ready = await self.exchange(request, _read_file, once=True)
        # Azure imports a file after it has answered. If that takes too long, the create is left to say so.
        for pause in _IMPORT_PAUSES:
            if is_ready:
                break
            await anyio.sleep(pause)
            _, is_ready = await self.ask("GET", f"/files/{id}", _read_file)
        return id

    async def create(self, items: Iterable[bytes], file: str | None, tag: str) -> VendorJob:
        body: dict[str, Any] = {"input_file_id": file, "endpoint": self.endpoint, "completion_window": "24h"}
        if self.has_tags:
            body["metadata"] = {"llmclient": tag}
        return await self.ask("POST", "/batches", _read_job, codec.encode(body), once=True)

    async def status(self, id: str) -> VendorJob:
        return await self.ask("GET", f"/batches/{checked_id(id)}", _read_job)

    async def cancel(self, id: str) -> None:
        await self.ask("POST", f"/batches/{checked_id(id)}/cancel", ignore, b"{}")

    async def page(self, cursor: str | None) -> tuple[list[VendorJob], str | None]:
        def read(page: Any) -> tuple[list[VendorJob], str | None]:
            jobs = [_read_job(job) for job in (page if isinstance(page, list) else page["data"])]
            return jobs, jobs[-1].id if jobs and isinstance(page, dict) and page.get("has_more") else None

        return await self.ask("GET", "/batches?limit=100" + (f"&after={cursor}" if cursor else ""), read)

    async def results(self, job: VendorJob) -> AsyncGenerator[Line, None]:
        for file in job.result_files:
            async with contextlib.aclosing(
                self.lines(f"/files/{checked_id(file)}/content", read_line)
            ) as lines:
                async for line in lines:
                    yield line

    async def uploaded(self, tag: str) -> list[str]:
        def read(page: Any) -> list[str]:
            return [file["id"] for file in page["data"] if file.get("filename") == _file_name(tag)]

        return await self.ask("GET", f"/files?purpose={self.upload_fields('')['purpose']}", read)


class AzureBatches(OpenAIBatches):
    most_items = 100_000

    def address(self, path: str) -> str:
        """With a dated API version, chat is under a deployment, and files and batches are not."""
        root = self.target.provider.base_url
        return _DEPLOYMENT.sub("", root) + super().address(path).removeprefix(root)


class TogetherBatches(OpenAIBatches):
    id_length = 64
    has_tags = False
    share = Decimal(1)  # Only some of its models are cheaper in a batch.
    upload_path = "/files/upload"

    def upload_fields(self, name: str) -> dict[str, str]:
        return {"purpose": "batch-api", "file_name": name}


def _file_name(tag: str) -> str:
    return f"llmclient-{tag}.jsonl"


def _read_file(file: Any) -> tuple[str, bool]:
    """Its id, and whether the vendor has finished with it."""
    return checked_id(file["id"]), file.get("status") not in ("pending", "running")


def _read_job(job: Any) -> VendorJob:
    job = job.get("job") or job  # Together wraps a new one.
    status, counts = job["status"].lower(), job.get("request_counts") or {}
    read = VendorJob(
        id=checked_id(job["id"]),
        has_ended=status in _ENDED,
        tag=(job.get("metadata") or {}).get("llmclient"),
        total=int(counts.get("total") or 0),
        answered=int(counts.get("completed") or 0),
        failed=int(counts.get("failed") or 0),
        input_file=job.get("input_file_id"),
        result_files=tuple(filter(None, (job.get("output_file_id"), job.get("error_file_id")))),
    )
    if status in ("expired", "cancelled"):
        read.failure = Failure.unanswered(status)
    elif status == "failed":
        listed = job.get("errors")
        problems = (listed.get("data") if isinstance(listed, dict) else None) or []
        read.bad_lines = {int(one["line"]) - 1: _refusal(one) for one in problems if one.get("line")}
        general = next((one for one in problems if not one.get("line")), None)
        read.failure = (
            _OTHERS_FAULT
            if problems and not general
            else _refusal(general or job.get("error") or "the batch failed")
        )
    return read


def _refusal(problem: Any) -> Failure:
    if isinstance(problem, dict) and problem.get("code") == QUEUE_IS_FULL:
        return Failure("RateLimitError", str(problem.get("message")), QUEUE_IS_FULL)
    return Failure.stated({"error": problem}, 400)
