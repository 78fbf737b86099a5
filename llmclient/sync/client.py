"""The blocking client."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar, Unpack, overload

from llmclient.calls.bulk import BulkPrompt
from llmclient.calls.diagnostics import Health, OperationName
from llmclient.calls.lookup import EmbedOptions, ListOptions, RerankOptions
from llmclient.calls.options import Options
from llmclient.calls.spending import Spend
from llmclient.client import LlmClient
from llmclient.core.policies import Timeouts
from llmclient.core.prompt import Prompt
from llmclient.core.response import Check, Embeddings, ModelInfo, Preview, Reranking, Response
from llmclient.core.slips import REQUIRED
from llmclient.state.memory import MemoryState
from llmclient.sync.batches import READ_TOGETHER, SyncBatchJob, from_caller
from llmclient.sync.iterators import SyncBulk, SyncStream
from llmclient.sync.portal import Portal
from llmclient.targets.pool import Providers
from llmclient.tenants.tenant import Tenant

if TYPE_CHECKING:
    from llmclient.batches import Batch

T = TypeVar("T")
P = ParamSpec("P")

# By process id, so that the clients that shared a state before a fork still share one after it.
_forked_states: weakref.WeakKeyDictionary[MemoryState, dict[int, MemoryState]] = weakref.WeakKeyDictionary()


def _arguments_of(
    model: Callable[Concatenate[Any, P], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give a method another's signature, so that the client's arguments are declared once."""
    return functools.wraps(model, assigned=())


class _Local(NamedTuple):
    """What one process has. A forked child makes its own, since locks and slots may be held at the fork."""

    client: LlmClient
    lock: threading.Lock
    portals: list[Portal]  # One, or none while the client is closed.


class SyncLlmClient:
    """`LlmClient` with the same arguments and calls, blocking.

    It is safe from many threads, after a fork and inside a notebook's running loop. The calls run on one
    background thread, and their plain callbacks in the thread that made the call.
    """

    @_arguments_of(LlmClient.__init__)
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._arguments, self._keywords = arguments, keywords
        self._by_process: dict[int, _Local] = {}
        self._local()

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """As `LlmClient.from_env`."""
        from llmclient.config import read_environment

        return cls(**read_environment(**overrides))

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """As `LlmClient.from_config`."""
        from llmclient.config import read_file

        return cls(**read_file(path, **overrides))

    @overload
    def generate(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[Options]
    ) -> Response[None]: ...
    @overload
    def generate(self, prompt: Prompt, *, output: type[T], **options: Unpack[Options]) -> Response[T]: ...
    @overload
    def generate(self, prompt: Prompt, *, output: object, **options: Unpack[Options]) -> Response[Any]: ...
    def generate(
        self, prompt: Prompt = REQUIRED, *, output: object = None, **options: Unpack[Options]
    ) -> Response[Any]:
        """Get a whole answer, or raise an `LlmError`."""
        return self._run(lambda client: client.generate(prompt, output=output, **options))

    @overload
    def generate_stream(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[Options]
    ) -> SyncStream[None]: ...
    @overload
    def generate_stream(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[Options]
    ) -> SyncStream[T]: ...
    @overload
    def generate_stream(
        self, prompt: Prompt, *, output: object, **options: Unpack[Options]
    ) -> SyncStream[Any]: ...
    def generate_stream(
        self, prompt: Prompt = REQUIRED, *, output: object = None, **options: Unpack[Options]
    ) -> SyncStream[Any]:
        """Get an answer as events. Nothing is sent until the stream is entered or iterated."""
        client, portal = self._open()
        return SyncStream(client.generate_stream(prompt, output=output, **options), portal, self)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | BulkPrompt],
        *,
        concurrency: int = 8,
        progress: bool = False,
        batch: "bool | Batch" = False,
        journal: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        output: None = None,
        **options: Unpack[Options],
    ) -> SyncBulk[None]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | BulkPrompt],
        *,
        concurrency: int = 8,
        progress: bool = False,
        batch: "bool | Batch" = False,
        journal: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        output: type[T],
        **options: Unpack[Options],
    ) -> SyncBulk[T]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt | BulkPrompt],
        *,
        concurrency: int = 8,
        progress: bool = False,
        batch: "bool | Batch" = False,
        journal: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        output: object,
        **options: Unpack[Options],
    ) -> SyncBulk[Any]: ...
    def generate_many(
        self,
        prompts: Iterable[Prompt | BulkPrompt],
        *,
        concurrency: int = 8,
        progress: bool = False,
        batch: "bool | Batch" = False,
        journal: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        output: object = None,
        **options: Unpack[Options],
    ) -> SyncBulk[Any]:
        """Answer many prompts, giving each result as it finishes."""
        client, portal = self._open()
        start = functools.partial(
            client.generate_many,
            concurrency=concurrency,
            progress=progress,
            batch=batch,
            journal=journal,
            retry_failed=retry_failed,
            output=output,
            **options,
        )
        if batch or journal is not None:  # Such a job reads on while earlier prompts have no result yet.
            return SyncBulk(
                start, from_caller(prompts, READ_TOGETHER if batch else 1), concurrency, portal, self
            )
        return SyncBulk(start, prompts, concurrency, portal, self)

    @overload
    def submit_batch(
        self, prompts: Iterable[Prompt | BulkPrompt], *, output: None = None, **options: Unpack[Options]
    ) -> "SyncBatchJob[None]": ...
    @overload
    def submit_batch(
        self, prompts: Iterable[Prompt | BulkPrompt], *, output: type[T], **options: Unpack[Options]
    ) -> "SyncBatchJob[T]": ...
    @overload
    def submit_batch(
        self, prompts: Iterable[Prompt | BulkPrompt], *, output: object, **options: Unpack[Options]
    ) -> "SyncBatchJob[Any]": ...
    def submit_batch(
        self, prompts: Iterable[Prompt | BulkPrompt], *, output: object = None, **options: Unpack[Options]
    ) -> "SyncBatchJob[Any]":
        """Send prompts to the first provider that has a batch API, and return the job without waiting."""
        read = from_caller(prompts, READ_TOGETHER)
        return SyncBatchJob(
            self._run(lambda client: client.submit_batch(read, output=output, **options)), self
        )

    @overload
    def open_batch(
        self, id: str, *, output: None = None, **options: Unpack[Options]
    ) -> "SyncBatchJob[None]": ...
    @overload
    def open_batch(self, id: str, *, output: type[T], **options: Unpack[Options]) -> "SyncBatchJob[T]": ...
    @overload
    def open_batch(self, id: str, *, output: object, **options: Unpack[Options]) -> "SyncBatchJob[Any]": ...
    def open_batch(
        self, id: str, *, output: object = None, **options: Unpack[Options]
    ) -> "SyncBatchJob[Any]":
        """The job with this id. Nothing is sent."""
        return SyncBatchJob(self._local().client.open_batch(id, output=output, **options), self)

    def embed(
        self,
        texts: str | Iterable[str] = REQUIRED,
        dimensions: int | None = None,
        *,
        array: bool = False,
        **options: Unpack[EmbedOptions],
    ) -> Embeddings:
        """Get a vector for each text, all from one model."""
        read = list(texts) if isinstance(texts, Iterator) else texts  # In this thread, where it may belong.
        return self._run(lambda client: client.embed(read, dimensions, array=array, **options))

    def rerank(
        self, query: str, documents: Iterable[str], top_n: int | None = None, **options: Unpack[RerankOptions]
    ) -> Reranking:
        """Rank documents by how well they answer a query, the best first."""
        read = list(documents) if isinstance(documents, Iterator) else documents
        return self._run(lambda client: client.rerank(query, read, top_n, **options))

    def count_tokens(
        self, prompt: Prompt = REQUIRED, *, output: object = None, **options: Unpack[Options]
    ) -> int:
        """Ask the first provider that can tell how many input tokens a prompt takes."""
        return self._run(lambda client: client.count_tokens(prompt, output=output, **options))

    def list_models(self, **options: Unpack[ListOptions]) -> list[ModelInfo]:
        """All the models of the first provider that gives its whole list."""
        return self._run(lambda client: client.list_models(**options))

    def check(self, *, timeout: float | Timeouts | None = None, tenant: Tenant | None = None) -> list[Check]:
        """Make one tiny call to each provider, all at once."""
        return self._run(lambda client: client.check(timeout=timeout, tenant=tenant))

    def spend(self, tenant: Tenant) -> Spend:
        """What a tenant has used of its budget in this period, and what is left."""
        return self._run(lambda client: client.spend(tenant))

    def preview(
        self,
        prompt: Prompt = REQUIRED,
        *,
        output: object = None,
        stream: bool = False,
        **options: Unpack[Options],
    ) -> list[Preview]:
        """What each provider would be sent, with no I/O and with secrets masked."""
        return self._local().client.preview(prompt, output=output, stream=stream, **options)

    def health(self, *, tenant: Tenant | None = None, operation: OperationName = "generate") -> list[Health]:
        """What the breaker knows of each provider, for one kind of call."""
        return self._local().client.health(tenant=tenant, operation=operation)

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The options that every call starts from."""
        return self._local().client.defaults

    def override(self, providers: Providers) -> contextlib.AbstractContextManager[None]:
        """For tests: inside the block, every call uses this chain."""
        return self._local().client.override(providers)

    def close(self) -> None:
        """End the calls in flight, the connections and the thread. A later call starts afresh."""
        _stop(self._local().portals)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._local().client._pickled_as(type(self))

    def _run(self, call: Callable[[LlmClient], Awaitable[T]]) -> T:
        client, portal = self._open()
        return portal.call(lambda: portal.flushed(lambda: call(client)))

    def _open(self) -> tuple[LlmClient, Portal]:
        client, lock, portals = self._local()
        if not (latest := portals[:1]):
            with lock:
                latest = portals[:1] or [
                    Portal(client, client._services.gate.state.flush, client._dispatcher.end_jobs)
                ]
                portals[:] = latest
        return client, latest[0]

    def _make(self) -> LlmClient:
        keywords = self._keywords
        if self._by_process and type(state := keywords.get("state")) is MemoryState:
            # This is a forked child. Its copy has the slots of the parent's calls, which never come free.
            own = _forked_states.setdefault(state, {}).setdefault(os.getpid(), MemoryState())
            keywords = keywords | {"state": own}
        return LlmClient(*self._arguments, **keywords)

    def _local(self) -> _Local:
        local = self._by_process.get(os.getpid())
        if local is None:
            local = self._by_process.setdefault(os.getpid(), _Local(self._make(), threading.Lock(), []))
            weakref.finalize(self, _stop, local.portals)  # Also at exit, so that shared state is settled.
        return local


def _stop(portals: list[Portal]) -> None:
    with contextlib.suppress(IndexError):
        portals.pop().close()
