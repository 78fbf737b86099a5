"""The blocking client."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar, Unpack, overload

from llmclient.calls.health import Health, Operation
from llmclient.calls.lookup import EmbedOptions, ListOptions
from llmclient.chain.options import Options
from llmclient.chain.run import Run
from llmclient.client import LlmClient
from llmclient.core.policies import Timeouts
from llmclient.core.prompt import Prompt
from llmclient.core.response import Check, Preview, Response
from llmclient.core.results import Embeddings, ModelInfo
from llmclient.stream import Stream
from llmclient.sync.bridge import Bridge
from llmclient.sync.bulk import SyncBulk
from llmclient.sync.caller import Caller, LoopCaller
from llmclient.sync.stream import SyncStream
from llmclient.targets.pool import Providers
from llmclient.targets.tenant import Tenant

T = TypeVar("T")
P = ParamSpec("P")


def _arguments_of(
    model: Callable[Concatenate[Any, P], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give a method another's signature, so that the client's arguments are declared once."""
    return functools.wraps(model, assigned=())


class _Local(NamedTuple):
    """What one process has. A forked child makes its own, since locks and slots may be held at the fork."""

    client: LlmClient
    lock: threading.Lock
    bridges: list[Bridge]  # One, or none while the client is closed.


class SyncLlmClient:
    """`LlmClient` with the same arguments and calls, blocking.

    It is safe from many threads, after a fork and inside a notebook's running loop. `generate` and
    `generate_stream` run in the caller's thread, and whatever needs an event loop on one background thread.
    """

    @_arguments_of(LlmClient.__init__)
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._make = functools.partial(LlmClient, *arguments, **keywords)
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
    def generate(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> Response[Any]:
        """Get a whole answer, or raise an `LlmError`."""
        client, bridge = self._open()
        run = client._run(prompt, output, options, False)
        () = _caller(run, bridge).take(run.advance)
        if run.caller is not None:
            bridge.idle_callers.append(run.caller)
        assert run.response is not None
        return run.response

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
        self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]
    ) -> SyncStream[Any]:
        """Get an answer as events. Nothing is sent until the stream is entered or iterated."""
        client, bridge = self._open()
        run = client._run(prompt, output, options, True)
        return SyncStream(Stream(run), _caller(run, bridge), self)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 8,
        progress: bool = False,
        output: type[T],
        **options: Unpack[Options],
    ) -> SyncBulk[T]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 8,
        progress: bool = False,
        output: object = None,
        **options: Unpack[Options],
    ) -> SyncBulk[Any]: ...
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = 8,
        progress: bool = False,
        output: object = None,
        **options: Unpack[Options],
    ) -> SyncBulk[Any]:
        """Answer many prompts, giving each result as it finishes."""
        client, bridge = self._open()
        start = functools.partial(
            client.generate_many, concurrency=concurrency, progress=progress, output=output, **options
        )
        return SyncBulk(start, prompts, concurrency, bridge, self)

    def embed(
        self, texts: str | Iterable[str], dimensions: int | None = None, **options: Unpack[EmbedOptions]
    ) -> Embeddings:
        """Get a vector for each text, all from one model."""
        read = list(texts) if isinstance(texts, Iterator) else texts  # In this thread, where it may belong.
        return self._run(lambda client: client.embed(read, dimensions, **options))

    def count_tokens(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> int:
        """Ask the first provider that can tell how many input tokens a prompt takes."""
        return self._run(lambda client: client.count_tokens(prompt, output=output, **options))

    def list_models(self, **options: Unpack[ListOptions]) -> list[ModelInfo]:
        """All the models of the first provider that gives its whole list."""
        return self._run(lambda client: client.list_models(**options))

    def check(self, *, timeout: float | Timeouts | None = None, tenant: Tenant | None = None) -> list[Check]:
        """Make one tiny call to each provider, all at once."""
        return self._run(lambda client: client.check(timeout=timeout, tenant=tenant))

    def preview(
        self, prompt: Prompt, *, output: object = None, stream: bool = False, **options: Unpack[Options]
    ) -> list[Preview]:
        """What each provider would be sent, with no I/O and with secrets masked."""
        return self._local().client.preview(prompt, output=output, stream=stream, **options)

    def health(self, *, tenant: Tenant | None = None, operation: Operation = "generate") -> list[Health]:
        """What the breaker knows of each provider, for one kind of call."""
        return self._local().client.health(tenant=tenant, operation=operation)

    def override(self, providers: Providers) -> contextlib.AbstractContextManager[None]:
        """For tests: inside the block, every call uses this chain."""
        return self._local().client.override(providers)

    def close(self) -> None:
        """End the calls in flight, the connections and the thread. A later call starts afresh."""
        _stop(self._local().bridges)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Callable[[LlmClient], Awaitable[T]]) -> T:
        client, bridge = self._open()
        return bridge.run(call(client))

    def _open(self) -> tuple[LlmClient, Bridge]:
        client, lock, bridges = self._local()
        if not (latest := bridges[:1]):
            with lock:
                latest = bridges[:1] or [Bridge(client)]
                bridges[:] = latest
        return client, latest[0]

    def _local(self) -> _Local:
        local = self._by_process.get(os.getpid())
        if local is None:
            local = self._by_process.setdefault(os.getpid(), _Local(self._make(), threading.Lock(), []))
            weakref.finalize(self, _stop, local.bridges)  # Also at exit, so that shared state is settled.
        return local


def _caller(run: Run, bridge: Bridge) -> Caller:
    if "hedge_after" in run.call.policy:  # One thread cannot block on two sockets.
        return LoopCaller(bridge)
    try:
        caller: Caller = bridge.idle_callers.pop()
    except IndexError:
        caller = Caller(bridge)
    run.caller = caller
    return caller


def _stop(bridges: list[Bridge]) -> None:
    with contextlib.suppress(IndexError):
        bridges.pop().stop()
