"""The results of `generate_many`, read by blocking."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar

from llmclient.calls.bulk import Bulk, BulkResult, HandedOver, Prompts
from llmclient.core.errors import LlmError
from llmclient.core.prompt import Prompt
from llmclient.sync.bridge import Bridge

T_co = TypeVar("T_co", covariant=True)
_END: Any = object()


class SyncBulk(Generic[T_co]):
    """As `Bulk`, with `with` and `for`.

    A lazy iterable is read in the caller's thread: it may block, or belong to that thread, as a cursor does.
    """

    def __init__(
        self,
        start: Callable[[Prompts], Bulk[T_co]],
        prompts: Iterable[Prompt],
        concurrency: int,
        bridge: Bridge,
        client: object,
    ) -> None:
        self._bridge = bridge
        self._client = client  # Dropping the client would stop the bridge.
        self._room = concurrency
        self._inbox = _Inbox()
        lazy = isinstance(prompts, Iterable) and not isinstance(prompts, Sequence | dict)
        self._unread: Iterator[Prompt] | None = iter(prompts) if lazy else None
        self._bulk = start(self._inbox if lazy else prompts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BulkResult[T_co]:
        while self._unread is not None and self._room:
            self._room -= 1
            try:
                item: Any = _END if self._inbox.enough else next(self._unread, _END)
            except Exception as error:
                item = error
            if item is _END or isinstance(item, Exception):
                self._unread = None
            # A copy, since a generator may change its list for the next prompt.
            item = list(item) if isinstance(item, list) else item
            self._bridge.call_soon(functools.partial(self._inbox.queue.put_nowait, item))
        result = self._bridge.run(anext(self._bulk, None))
        if result is None:
            raise StopIteration
        self._room += 1
        return result

    def close(self) -> None:
        """Cancel the calls in flight. This is safe to repeat."""
        self._unread = None
        with contextlib.suppress(LlmError):
            self._bridge.run(self._bulk.aclose())


class _Inbox(HandedOver):
    def __init__(self) -> None:
        self.queue: asyncio.Queue[Any] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[Prompt]:
        while (item := await self.queue.get()) is not _END:
            if isinstance(item, Exception):
                raise item
            yield item
