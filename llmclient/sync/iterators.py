"""Streams and bulk jobs, read by blocking."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Generic, Self, TypeVar, cast

from llmclient.calls.bulk import Bulk, BulkPrompt, BulkResult, HandedOver, Prompts
from llmclient.calls.streaming import Source
from llmclient.chain.run import second_reader
from llmclient.core.events import DoneEvent, Event, TextEvent
from llmclient.core.prompt import Prompt
from llmclient.core.response import Response
from llmclient.errors import ClientClosedError, LlmError, ProviderError, StreamInterruptedError
from llmclient.stream import Stream
from llmclient.sync.portal import Job, Portal, ThreadCaller, is_from_signal_handler

T_co = TypeVar("T_co", covariant=True)
_READ_AHEAD = 256  # Events.
_END: Any = object()


class SyncStream(Generic[T_co]):
    """As `Stream`, with `with` and `for`.

    A job on the loop reads a little ahead, since starting one for each token would cost more than the token.
    """

    _job: Job[None] | None = None
    _closed = _has_begun = _is_waiting = False

    def __init__(self, stream: Stream[T_co], portal: Portal, client: object) -> None:
        self._stream, self._source = stream, stream._source
        self._portal = portal
        self._client = client  # Dropping the client would close the portal.
        self._caller = ThreadCaller()

    def __enter__(self) -> Self:
        try:
            if not self._source.ready:
                self._fetch()
        except BaseException as error:
            if not self._absorbs(error):
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            while True:
                is_over = self._source.closed and self._job is None
                try:
                    event = self._source.ready.popleft()
                except IndexError:  # Testing first would race with another thread's `close`.
                    if is_over:
                        break
                else:
                    if type(event) is DoneEvent:  # The caller may read no further, so the call ends first.
                        self._fetch()
                    return event
                self._fetch()
            if (failure := self._stream._ending()) is not None:
                raise failure
        except BaseException as error:
            if not self._absorbs(error):
                raise
        raise StopIteration

    def iter_text(self) -> Iterator[str]:
        """The text alone. It cannot be taken back, so where the stream would restart, this raises."""
        self._source.forbid_restarts()
        # Not a generator, which after an error would end as if the text were whole.
        # Nor a lambda: Ctrl-C inside it would drop one piece, and leave the stream open.
        return map(attrgetter("text"), filter(TextEvent.__instancecheck__, self))

    @property
    def response(self) -> Response[T_co]:
        """The whole response, once the stream has ended."""
        return self._stream.response

    @property
    def partial(self) -> Response[T_co | None]:
        """What the events so far add up to."""

        async def on_loop() -> Response[T_co | None]:
            return self._stream.partial

        if (job := self._job) is not None and not job.is_done:  # It is adding to the answer.
            with contextlib.suppress(LlmError):
                return self._portal.call(on_loop)
        return self._stream.partial

    def close(self) -> None:
        """Close the connection. This is safe to repeat, and from another thread than the reader's."""
        self._closed = True
        self._end(self._stream.aclose)
        self._stream._discard_unread()

    def __del__(self) -> None:
        if self._job is not None:
            self._portal.call_soon(self._job.cancel)
        self._portal.call_soon(self._caller.leave)

    def _fetch(self) -> None:
        """Wait until there are events. An error is raised only when those before it have been taken."""
        if self._is_waiting:
            raise second_reader()
        source, portal = self._source, self._portal
        try:
            self._is_waiting = True
            job = self._job = self._job or _reading_ahead(source, self._caller, portal)
            portal.wait(job, source.ready.__len__)
            if job.is_done and not source.ready:
                self._job = None
                job.outcome()
        except ClientClosedError as error:
            self._job = None
            self._end(source.aclose)
            if self._has_begun:
                raise StreamInterruptedError(
                    ProviderError(str(error), code="closed"), self.partial
                ) from error
            raise
        finally:
            self._is_waiting = False
        self._has_begun = True

    def _absorbs(self, error: BaseException) -> bool:
        """End the call for an error. True if it is only how `close`, in another thread, has ended a wait."""
        if isinstance(error, LlmError):
            return self._closed
        self._end(self._source.aclose)  # Ctrl-C may have come when no job was running.
        self._job = None
        return False

    def _end(self, aclose: Callable[[], Awaitable[None]]) -> None:
        if self._portal.is_inherited:  # The attempt is the parent's to end.
            return
        try:
            self._portal.call(lambda: self._portal.flushed(aclose), self._caller)
        except ClientClosedError:
            self._portal.join()
            self._caller.run_pending()
            self._source.close()  # The connection went with the loop, but the attempt still has its lease.
        except LlmError:  # This is an `async` callback, on the loop.
            self._source.close()
        if (job := self._job) is not None:  # It may be waiting for a callback of the user's.
            self._portal.call_soon(job.cancel)


def _reading_ahead(source: Source, caller: ThreadCaller, portal: Portal) -> Job[None]:
    async def read() -> None:
        await source.advance()
        # `iter_text` may yet forbid a restart, so a stream that allows one is read only on demand.
        while not (source.closed or source.may_restart or len(source.ready) >= _READ_AHEAD):
            job.wake_waiter()
            await source.advance()
        if source.result is not None:
            job.wake_waiter()
            await source.aclose()

    job = Job(lambda: portal.flushed(read, lambda: source.closed), caller, portal)
    return job


class SyncBulk(Generic[T_co]):
    """As `Bulk`, with `with` and `for`.

    A lazy iterable is read in the caller's thread: it may block, or belong to that thread, as a cursor does.
    """

    def __init__(
        self,
        start: Callable[[Prompts], Bulk[T_co]],
        prompts: Prompts,
        concurrency: int,
        portal: Portal,
        client: object,
    ) -> None:
        self._portal = portal
        self._client = client  # Dropping the client would close the portal.
        self._caller = ThreadCaller()
        self._room = concurrency
        self._inbox = _Inbox()
        lazy = isinstance(prompts, Iterable) and not isinstance(prompts, Sequence | dict)
        self._unread: Iterator[Any] | None = iter(cast(Iterable[Any], prompts)) if lazy else None
        self._bulk = start(self._inbox if lazy else prompts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BulkResult[T_co]:
        try:
            self._read_prompts()
            result = self._portal.call(lambda: anext(self._bulk, None), self._caller)
        except BaseException:
            self._cancel(self._bulk._cancel)  # Unlike `close`, this leaves later reads to raise.
            raise
        if result is None:
            self._cancel(self._bulk._cancel)  # Nothing is left to cancel, but this waits for a shared state.
            raise StopIteration
        self._room += 1
        return result

    def close(self) -> None:
        """Cancel the calls in flight. This is safe to repeat."""
        self._unread = None
        self._cancel(self._bulk.aclose)

    def __del__(self) -> None:
        # The attempts that are cancelled now must still be reported, though no thread waits for them.
        self._portal.call_soon(self._caller.leave)

    def _cancel(self, cancel: Callable[[], Awaitable[None]]) -> None:
        if not self._portal.is_inherited:
            with contextlib.suppress(LlmError):  # The client was closed first, and the calls with it.
                self._portal.call(lambda: self._portal.flushed(cancel), self._caller)
            self._caller.run_pending()

    def _read_prompts(self) -> None:
        while self._unread is not None and self._room:
            self._room -= 1
            try:
                item: Any = _END if self._inbox.enough else next(self._unread, _END)
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                item = error
            if item is _END or isinstance(item, Exception):
                self._unread = None
            item = snapshot(item)
            self._portal.call_soon(functools.partial(self._inbox.queue.put_nowait, item))


def snapshot(item: Any) -> Any:
    """A copy, since a generator may change its list for the next prompt."""
    if isinstance(item, BulkPrompt):
        return BulkPrompt(item.id, snapshot(item.prompt))
    return list(item) if isinstance(item, list) else item


class _Inbox(HandedOver):
    def __init__(self) -> None:
        self.queue: asyncio.Queue[Any] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[Prompt]:
        while (item := await self.queue.get()) is not _END:
            if isinstance(item, Exception):
                raise item
            yield item
