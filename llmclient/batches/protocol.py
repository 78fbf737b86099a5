"""What all vendors' batch APIs have in common, and how their requests go through the chain."""

import contextlib
import math
import mmap
import re
import tempfile
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import IO, Any, ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from llmclient import codec, errors
from llmclient.chain.call import CallContext
from llmclient.chain.exchange import Exchange
from llmclient.chain.operation import Operation, PreparedRequest
from llmclient.chain.run import Run
from llmclient.core.response import Usage
from llmclient.errors import ConfigurationError, LlmError, ProviderError
from llmclient.framing import MAX_FRAME, JsonLines
from llmclient.providers.decoder import malformed, read_json
from llmclient.providers.failures import classify
from llmclient.providers.report import ReplyReport
from llmclient.targets.target import Target
from llmclient.tenants.access import Access

T = TypeVar("T")

# A part is sent from memory, so it is kept far below the 200 MB and more that most vendors take.
PART_BYTES = 32 * 1024 * 1024
ITEMS = msgspec.Raw(b"[\0]")  # No JSON has this byte.
NULL = msgspec.Raw(b"null")
ENVELOPE = 400  # The most bytes that a format and an id add to a request.
_TRANSFER_SECONDS = 1800.0  # A prompt's own `timeout` is no measure for a file.
_CHUNK = 65_536
_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.:=-]{0,255}")
_UNANSWERED = {
    "expired": "the batch expired before this prompt was answered",
    "cancelled": "the batch was cancelled before this prompt was answered",
    "missing": "the batch has no result for this prompt",
}
WRONG_SHAPE = (*codec.MALFORMED, TypeError, AttributeError, LookupError)


class Failure(msgspec.Struct, array_like=True):
    """A `ProviderError` as plain data. Each prompt that it befalls gets an error of its own."""

    kind: str
    message: str
    code: str | None = None
    retryable: bool = True
    status: int | None = None
    is_final: bool = False  # The provider has had all its retries, for the whole part.

    @classmethod
    def of(cls, error: ProviderError) -> "Failure":
        message = codec.fix_surrogates(error.message)
        return cls(type(error).__name__, message, error.code, error.retryable, error.status)

    @classmethod
    def stated(cls, payload: Any, status: int | None = None) -> "Failure":
        return cls.of(classify(payload, status))

    @classmethod
    def unanswered(cls, why: str) -> "Failure":
        """`why` is "expired", "cancelled" or "missing"."""
        return cls("UnavailableError", _UNANSWERED[why], f"batch_{why}")

    def error(self) -> ProviderError:
        kind = getattr(errors, self.kind, None)
        if not (isinstance(kind, type) and issubclass(kind, ProviderError)):
            kind = ProviderError
        error: ProviderError = kind(
            self.message, status=self.status, code=self.code, retryable=self.retryable
        )
        return error


class Reply(msgspec.Struct, array_like=True):
    """What a batch says of one request: what a live call would have got, or a failure."""

    body: bytes = b""
    status: int = 200
    request_id: str | None = None
    failure: Failure | None = None


class Line(NamedTuple):
    custom_id: str
    reply: Reply


class VendorJob(msgspec.Struct, kw_only=True):
    """A batch as its vendor describes it."""

    id: str
    has_ended: bool
    tag: str | None = None
    created: float | None = None  # Only where a job has no tag to be found by.
    total: int = 0
    answered: int = 0
    failed: int = 0
    input_file: str | None = None
    result_files: tuple[str, ...] = ()
    failure: Failure | None = None  # For the requests that have no line.
    bad_lines: dict[int, Failure] = {}  # Those that made the vendor refuse the whole job, from 0.


class BatchApi:
    """One vendor's batch API, as one call may use it. Its methods raise only `LlmError`."""

    most_items: ClassVar[int]
    most_bytes: ClassVar[int] = PART_BYTES
    id_length: ClassVar[int] = 256  # Of a request's own id.
    has_tags: ClassVar[bool] = True  # A job can carry a label. Otherwise each request's id has to.
    uploads: ClassVar[bool] = False
    share: ClassVar[Decimal] = Decimal("0.5")  # Of the live price, where no batch price is listed.

    was_taken_on = False  # The last request that failed may have been carried out all the same.

    def __init__(self, call: CallContext, target: Target) -> None:
        self.target, self._call = target, call

    def item(self, custom_id: str, body: bytes) -> bytes:
        """One request, as JSON on one line."""
        raise NotImplementedError

    async def upload(self, items: Iterable[bytes], tag: str) -> str:
        """Store the requests in a file, and return its id. This is only for an API that `uploads`."""
        raise NotImplementedError

    async def create(self, items: Iterable[bytes], file: str | None, tag: str) -> VendorJob:
        """Start a job. The request is sent once at most."""
        raise NotImplementedError

    async def status(self, id: str) -> VendorJob:
        raise NotImplementedError

    async def cancel(self, id: str) -> None:
        raise NotImplementedError

    async def page(self, cursor: str | None) -> tuple[list[VendorJob], str | None]:
        """Some of the account's jobs, newest first, and the cursor of the next page."""
        raise NotImplementedError

    def results(self, job: VendorJob) -> AsyncGenerator[Line, None]:
        """The lines of a job that has ended. One that cannot be read is left out, and counts as missing."""
        raise NotImplementedError

    async def delete(self, file: str) -> None:
        await self.ask("DELETE", f"/files/{checked_id(file)}", ignore)

    async def uploaded(self, tag: str) -> list[str]:
        """The files that were uploaded with this tag, for when an upload's reply was lost."""
        return []

    def address(self, path: str) -> str:
        return self.target.provider.address(path)

    async def ask(
        self, method: str, path: str, read: Callable[[Any], T], body: bytes = b"", once: bool = False
    ) -> T:
        """What `read` makes of a reply's JSON."""
        return await self.exchange(PreparedRequest(method, self.address(path), body), read, once)

    async def exchange(self, request: PreparedRequest, read: Callable[[Any], T], once: bool) -> T:
        with await self.fetch(request, once) as file, self.named():
            body = file.read(MAX_FRAME) or b"{}"
            return read_json(body, lambda json: read(codec.decode(json, codec.ANY)))

    async def fetch(self, request: PreparedRequest, once: bool = False) -> IO[bytes]:
        """A reply's body, in a temporary file that the caller closes."""
        given = {name: value for name, value in self._call.policy.items() if name in ("tenant", "metadata")}
        if "headers" in self._call.options:
            given["headers"] = self._call.options["headers"]
        # The attempts that a caller is told of are those of its prompts.
        services = replace(self._call.services, on_attempt=None)
        services = replace(services, retries=0) if once else services
        call = CallContext(services, self._call.chain, {**given, "timeout": _TRANSFER_SECONDS}, {})
        with contextlib.ExitStack() as on_failure:
            transfer = _Transfer(call, request, on_failure.enter_context(tempfile.TemporaryFile()))
            try:
                await Run(transfer, [self.target]).complete()
            except ProviderError:
                self.was_taken_on = transfer.was_taken_on
                raise
            self.was_taken_on = True  # It stays so if the reply then cannot be read.
            on_failure.pop_all()
        transfer.file.seek(0)
        return transfer.file

    async def lines(self, path: str, read: Callable[[bytes], Line]) -> AsyncGenerator[Line, None]:
        """The results in a file of JSON Lines."""
        with await self.fetch(PreparedRequest("GET", self.address(path))) as file:
            framer, chunk, readable, unreadable = JsonLines(), file.read(_CHUNK), 0, 0
            chunk = chunk.removeprefix(b"\xef\xbb\xbf")
            while True:
                for _, text in framer.feed(chunk):
                    try:
                        line = read(text)
                    except WRONG_SHAPE:
                        unreadable += 1
                    else:
                        readable += 1
                        yield line
                if not chunk:
                    break
                chunk = file.read(_CHUNK)
        if unreadable and not readable:  # Such as a proxy's page. Asking for every prompt again costs money.
            with self.named():
                raise malformed("the batch's results are not JSON Lines")

    @contextlib.asynccontextmanager
    async def document(self, path: str, decoder: msgspec.json.Decoder[T]) -> AsyncGenerator[T, None]:
        """One JSON value of any size. Its `Raw` fields point into a mapped file, and not into memory."""
        with await self.fetch(PreparedRequest("GET", self.address(path))) as file, self.named():
            try:
                # The mapping has its own descriptor, and is closed when the last `Raw` is dropped.
                value = decoder.decode(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except codec.MALFORMED:
                raise malformed("the batch's description is not valid for this format") from None
            yield value

    @contextlib.contextmanager
    def named(self) -> Iterator[None]:
        try:
            yield
        except ProviderError as error:
            error.provider = self.target.name
            raise


def checked_id(id: object) -> str:
    """A vendor's id for a job or a file, which is safe in a path."""
    if not isinstance(id, str) or not _ID.fullmatch(id):
        raise malformed("the id of a batch or a file is not valid")
    return id


def with_items(envelope: Mapping[str, Any], items: Iterable[bytes]) -> bytes:
    """The JSON of a value that holds `ITEMS` once, with the requests in that place."""
    head, _, tail = codec.encode(envelope).partition(b"[\0]")
    body = bytearray(head + b"[")
    for item in items:
        body += item + b","
    body[-1:] = b"]" + tail
    return bytes(body)


def ignore(_: object) -> None:
    return None


class _Transfer(Operation[None]):
    """One request to a batch API. The reply's body goes to a file, since it may be hundreds of megabytes."""

    name = "batch"
    billed = False
    was_taken_on = False

    def __init__(self, call: CallContext, request: PreparedRequest, file: IO[bytes]) -> None:
        super().__init__(call)
        self.file, self._request = file, request

    def prepare(self, access: Access, allowance: float = math.inf) -> PreparedRequest:
        return self._request

    def decoder(self, target: Target, request: PreparedRequest) -> "_ToFile":
        self.file.seek(0)
        self.file.truncate()
        return _ToFile(self.file)

    async def finish(self, exchange: Exchange) -> None:
        return None

    def amend(self, exchange: Exchange, error: LlmError) -> bool:
        self.was_taken_on = exchange.was_taken_on
        return False


class _ToFile:
    def __init__(self, file: IO[bytes]) -> None:
        self.report, self.ended, self._file = ReplyReport(), False, file

    def feed(self, chunk: bytes) -> None:
        try:
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            raise ConfigurationError(f"a batch's reply cannot be stored: {error.strerror}") from None
        if not chunk:
            self.report.usage = Usage(0, 0)
            self.ended = self.report.is_final = True

    def salvage(self) -> bool:
        return self.ended
