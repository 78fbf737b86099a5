"""Submitted batches, and the input of a batched job, for a blocking caller."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from llmclient.callbacks import call_in_caller
from llmclient.calls.bulk import BulkResult, Prompts
from llmclient.errors import LlmError
from llmclient.sync.iterators import snapshot
from llmclient.sync.portal import is_from_signal_handler

if TYPE_CHECKING:
    from llmclient.batches import BatchJob, BatchStatus
    from llmclient.sync.client import SyncLlmClient

T_co = TypeVar("T_co", covariant=True)
READ_TOGETHER = 100  # Prompts. Going to the caller's thread for each would cost more than translating it.


class SyncBatchJob(Generic[T_co]):
    """As `BatchJob`, blocking."""

    def __init__(self, job: "BatchJob[T_co]", client: "SyncLlmClient") -> None:
        self.id = job.id
        self._job, self._client = job, client

    def status(self) -> "BatchStatus":
        """How far the vendor has come."""
        return self._client._run(lambda _: self._job.status())

    def cancel(self) -> "BatchStatus":
        """Ask the vendor to stop. `results` still gives what was answered by then."""
        return self._client._run(lambda _: self._job.cancel())

    def results(self, *, poll: float = 30) -> Iterator[BulkResult[T_co]]:
        """Wait for the vendor, looking every `poll` seconds, and give one result for each prompt."""
        results = self._job.results(poll=poll)
        try:
            while (result := self._client._run(lambda _: anext(results, None))) is not None:
                yield result
        except GeneratorExit:
            with contextlib.suppress(LlmError):
                self._client._run(lambda _: results.aclose())
            raise


def from_caller(prompts: Iterable[Any], together: int) -> Prompts:
    """The prompts, read in the caller's thread if they are lazy: they may block, or belong to that thread."""
    if not isinstance(prompts, Iterable) or isinstance(prompts, Sequence | Mapping):
        return prompts
    unread = iter(prompts)

    def take() -> tuple[list[Any], Exception | None]:
        taken: list[Any] = []
        try:
            taken.extend(map(snapshot, itertools.islice(unread, together)))
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            return taken, error
        return taken, None

    async def read() -> AsyncIterator[Any]:
        while True:
            taken, error = await call_in_caller(take)
            for item in taken:
                yield item
            if error is not None:
                raise error
            if len(taken) < together:
                return

    return read()
