"""Many prompts through one chain, in bounded memory. A prompt that finds no room waits for it."""

import contextlib
import functools
import itertools
import random
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar

import anyio
import msgspec

from llmclient import runtime
from llmclient.calls.dispatch import Dispatcher
from llmclient.calls.options import GENERATE
from llmclient.calls.prefix import BulkChat, SharedPrefix
from llmclient.chain.call import CallContext
from llmclient.chain.gate import BATCH_RESERVED
from llmclient.chain.recovery import LONGEST_WAIT
from llmclient.chain.run import Run
from llmclient.core.messages import ChatMessage
from llmclient.core.policies import is_count
from llmclient.core.prompt import Prompt, read_prompt
from llmclient.core.response import Attempt, Response
from llmclient.errors import (
    AllProvidersFailedError,
    AuthenticationError,
    BillingError,
    BudgetExceededError,
    InvalidRequestError,
    LlmError,
    RateLimitError,
)
from llmclient.state.interface import log
from llmclient.targets.target import Target

if TYPE_CHECKING:
    from llmclient.calls.progress import Progress


T_co = TypeVar("T_co", covariant=True)
_LOCKED_OUT_LIMIT = 3  # A gateway may refuse a single prompt with a 403, so one result proves little.


class BulkPrompt(msgspec.Struct, frozen=True):
    """A prompt with an id of your own, which comes back on its result. The id is text or a whole number."""

    id: str | int
    prompt: Prompt


Prompts: TypeAlias = Iterable[Prompt | BulkPrompt] | AsyncIterable[Prompt | BulkPrompt]


class BulkResult(msgspec.Struct, Generic[T_co], frozen=True):
    """One prompt's end: a response or an error. `index` is its place in the iterable, from 0."""

    index: int
    response: Response[T_co] | None
    error: Exception | None  # An `LlmError`, unless the caller's own code raised.
    id: str | int | None = None  # That of its `BulkPrompt`.
    resumed: bool = False  # An earlier run got it, and it was read from the journal.


class HandedOver(AsyncIterable[Prompt | BulkPrompt]):
    """Prompts that another thread reads. The job takes all that were read, so that each has a result."""

    enough = False  # The job sets this to ask that thread to read no more, and to end the iterable.


class Bulk(Generic[T_co]):
    """The results of `generate_many`, as they finish. Leaving `async with` cancels the calls in flight."""

    _job: "BulkJob | None" = None
    _closed = False

    def __init__(
        self,
        dispatcher: Dispatcher,
        template: CallContext,
        prompts: Prompts,
        concurrency: int,
        progress: bool,
        job: "Callable[..., BulkJob] | None" = None,
    ) -> None:
        if not is_count(concurrency):
            raise InvalidRequestError(f"concurrency must be a whole number, 1 or more, not {concurrency!r}")
        check_prompts(prompts)
        self._template, self._dispatcher = template, dispatcher
        self._start = functools.partial(job or BulkJob, dispatcher, template, prompts, concurrency, progress)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> BulkResult[T_co]:
        # A missing key is no one row's fault. A hook may yet give each row a tenant or a chain that has one.
        if self._job is None and not self._closed and not any(h.before for h in self._dispatcher.hooks.all):
            await self._template.check_setup(self._template.chain.targets, billed=True)
        if self._closed:
            raise StopAsyncIteration
        job = self._job = self._job or self._start()
        try:
            return await job.next()
        except BaseException:
            job.cancel()
            raise

    async def aclose(self) -> None:
        """Cancel the calls in flight, and wait until they have ended. This is safe to repeat."""
        self._closed = True
        await self._cancel()

    async def _cancel(self) -> None:
        if self._job is not None:
            self._job.cancel()
            await self._job.join()

    def __del__(self) -> None:
        # The tasks hold the job and not this object, so a `break` that drops it ends them.
        if self._job is not None:
            self._job.runtime.call_soon(self._job.cancel)


class BulkJob:
    """One task reads the prompts, and one answers each. They belong to no task group of the caller's."""

    _failure: BaseException | None = None  # Owed to the caller after the last result.
    _all_read = _cancelled = _reading_stopped = False
    _locked_out = 0  # Results in a row for which no provider's key or account worked.
    _progress: "Progress | None" = None

    def __init__(
        self,
        dispatcher: Dispatcher,
        template: CallContext,
        prompts: Prompts,
        concurrency: int,
        progress: "bool | Progress",
    ) -> None:
        self.runtime = runtime.current()
        self._dispatcher, self._template = dispatcher, template
        # A prompt holds its slot until the caller takes its result, so a slow caller slows the job.
        self._slots = anyio.Semaphore(concurrency, fast_acquire=True)
        self._results: deque[BulkResult[Any]] = deque()
        self._owed = 0  # Prompts that were read, and whose results have not been taken.
        self._tasks: dict[object, Callable[[], object]] = {}
        self._changed: anyio.Event | None = None
        if progress:
            from llmclient.calls.progress import Progress

            total = len(prompts) if isinstance(prompts, Sized) else None
            self._progress = progress if isinstance(progress, Progress) else Progress(total)
        self._prompts, self._answer_one = prompts, PatientAnswers()
        self._spawn(self._feed)

    async def next(self) -> BulkResult[Any]:
        while self._tasks and not self._results and not self._cancelled:
            await self._change()
        if self._results:
            self._owed -= 1
            self._slots.release()
            return self._results.popleft()
        if self._failure is not None:
            raise self._failure
        if self._owed or not self._all_read:  # Ending quietly here would pass a part off as the whole.
            raise LlmError("the job was cancelled before every prompt was answered")
        raise StopAsyncIteration

    def cancel(self) -> None:
        if not self._cancelled:
            self._cancelled = True
            for cancel in list(self._tasks.values()):
                cancel()
            if self._progress is not None:
                self._progress.close()

    async def join(self) -> None:
        with anyio.CancelScope(shield=True):
            while self._tasks:
                await self._change()

    async def _feed(self) -> None:
        await self._slots.acquire()  # Always before reading, so that no prompt is taken and left waiting.
        async with numbered(self._prompts) as prompts:
            async for index, item in prompts:
                self._owed += 1
                id, prompt = split_id(item)
                try:
                    messages = read_item(id, prompt)  # Now, since a generator may change its list.
                except Exception as error:
                    self._finish(BulkResult(index, None, error, id))
                else:
                    self._spawn(functools.partial(self._answer, index, id, messages))
                await self._slots.acquire()
                if self._reading_stopped:
                    return
        self._all_read = True

    async def _answer(self, index: int, id: str | int | None, messages: list[ChatMessage]) -> None:
        try:
            response = await self._dispatcher.run(
                GENERATE, self._template.another(), messages, self._answer_one
            )
        except Exception as error:
            self._finish(BulkResult(index, None, error, id))
        else:
            self._finish(BulkResult(index, response, None, id))

    def _finish(self, result: BulkResult[Any]) -> None:
        self._locked_out = self._locked_out + 1 if result.error and is_locked_out(result.error) else 0
        if self._locked_out == _LOCKED_OUT_LIMIT and self._failure is None:
            self._failure = result.error
            self._stop_reading()
        self._results.append(result)
        self._notify()
        if self._progress is not None:
            attempts = getattr(result.response or result.error, "attempts", ())
            self._progress.add(attempts, failed=result.error is not None)

    def _stop_reading(self) -> None:
        if isinstance(self._prompts, HandedOver):
            self._prompts.enough = True
            return
        self._reading_stopped = True
        if cancel := self._tasks.get(self._feed):  # It may be waiting for a prompt that never comes.
            cancel()

    def _spawn(self, work: runtime.Work) -> None:
        async def guarded() -> None:
            try:
                await work()
            except anyio.get_cancelled_exc_class():
                if not (self._reading_stopped and work == self._feed):
                    self.cancel()  # If it came from elsewhere, the rest must not wait for this task's slot.
                raise
            except GeneratorExit:
                raise
            except BaseException as error:
                self._failure = self._failure or error
                if not isinstance(error, Exception):
                    self.cancel()

        def ended() -> None:
            del self._tasks[work]
            if not self._tasks:
                self._wind_up()
            self._notify()

        if not self._cancelled:
            self._tasks[work] = self.runtime.start_task(guarded, ended)

    def _wind_up(self) -> None:
        """The last task has ended."""

    async def _change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


def check_prompts(prompts: object) -> None:
    if not isinstance(prompts, Iterable | AsyncIterable) or isinstance(prompts, str | bytes | Mapping):
        raise InvalidRequestError(f"prompts must be an iterable of prompts, not {type(prompts).__name__}")


def numbered(prompts: Prompts) -> contextlib.aclosing[AsyncGenerator[tuple[int, Prompt | BulkPrompt], None]]:
    """Each item with its index, from either kind of iterable."""

    async def read() -> AsyncGenerator[tuple[int, Prompt | BulkPrompt], None]:
        if isinstance(prompts, AsyncIterable):
            indexes = itertools.count()
            async for item in prompts:
                yield next(indexes), item
        else:
            for pair in enumerate(prompts):
                yield pair

    return contextlib.aclosing(read())


def split_id(item: Prompt | BulkPrompt) -> tuple[str | int | None, Prompt]:
    return (item.id, item.prompt) if isinstance(item, BulkPrompt) else (None, item)


def read_item(id: object, prompt: Prompt) -> list[ChatMessage]:
    """The prompt's messages. Raises `InvalidRequestError` if it or its id is not valid."""
    if id is not None and (isinstance(id, bool) or not isinstance(id, str | int)):
        raise InvalidRequestError(f"a prompt's id is text or a whole number, not {type(id).__name__}")
    try:
        return read_prompt(prompt)
    except InvalidRequestError:
        pair: object = prompt
        if isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str | int):
            raise InvalidRequestError(
                "a pair is not a prompt: to give a prompt an id, use BulkPrompt(id, prompt)"
            ) from None
        raise


def is_locked_out(error: Exception) -> bool:
    """Whether every provider refused the key or the account."""
    if not isinstance(error, LlmError):
        return False
    errors = error.errors if isinstance(error, AllProvidersFailedError) else (error,)
    # After a prompt has queued, the error tells only of the providers that it queued for.
    last = {(one.provider, one.model): one.error for one in error.attempts if one.outcome != "skipped"}
    return all(isinstance(one, AuthenticationError | BillingError) for one in (*errors, *last.values()))


_RESERVED_PAUSE = 0.2


class PatientAnswers:
    """Answers one job's prompts live: through the chain as usual, and then in the queues that had no room."""

    _has_warned = False

    def __init__(self, waits_for_batches: Callable[[], bool] = lambda: True) -> None:
        """`waits_for_batches` says whether a prompt may still wait for a budget that batches hold."""
        self.prefix = SharedPrefix()
        self._waits_for_batches = waits_for_batches

    async def __call__(
        self, call: CallContext, messages: list[ChatMessage], targets: list[Target] | None = None
    ) -> Response[Any]:
        targets, shared = targets or call.chain.order(), self.prefix.of(messages)
        earlier = len(call.attempts)  # A provider that was asked in a batch has yet to be asked live.
        while True:
            waits_for_batches = self._waits_for_batches()  # First, since one may end during the attempt.
            try:
                return await Run(BulkChat(call, messages, shared), targets).complete()
            except LlmError as error:
                attempts = error.attempts[earlier:]
                targets, wait = _still_to_ask(error, attempts, targets, queued=call.waits_for_room)
                if not targets or runtime.current().now() + wait >= call.deadline:
                    raise
                if isinstance(error, BudgetExceededError) and error.code == BATCH_RESERVED:
                    if not waits_for_batches:
                        raise
                    if not self._has_warned:
                        self._has_warned = True
                        log.warning("a bulk job is waiting, since %s", error)
                sent = [attempt for attempt in call.attempts[earlier:] if attempt.outcome != "skipped"]
                call.attempts = call.attempts[:earlier] + sent
                # It now keeps its place in a provider's queue for as long as it takes, so no row starves.
                call.waits_for_room = not isinstance(error, BudgetExceededError)
            await runtime.sleep(wait)


def _still_to_ask(
    error: LlmError, attempts: Sequence[Attempt], targets: list[Target], queued: bool
) -> tuple[list[Target], float]:
    """Those that were sent nothing only for want of room, and the seconds until one may take the call."""
    asked = {(attempt.provider, attempt.model) for attempt in attempts if attempt.outcome != "skipped"}
    waits = {}
    if isinstance(error, BudgetExceededError):
        if error.code in ("reserved", BATCH_RESERVED):  # Both give back what they do not use.
            waits = {_key(target): _RESERVED_PAUSE * random.uniform(0.5, 1) for target in targets}
    else:
        for attempt in attempts:
            if isinstance(reason := attempt.error, RateLimitError):
                # The line does the waiting, unless it just refused to or the provider asked for the pause.
                wait = (reason.retry_after or 0) if queued or reason.code in ("held", "spent") else 0
                waits[attempt.provider, attempt.model] = wait
    agents = {_key(target) for target in targets if target.quirks["runs_tools"]}
    if agents & asked:  # One of them may have run its tools.
        asked |= agents
    waits = {key: wait for key, wait in waits.items() if key not in asked and wait <= LONGEST_WAIT}
    return [target for target in targets if _key(target) in waits], min(waits.values(), default=0) + 0.005


def _key(target: Target) -> tuple[str, str]:
    return target.name, target.provider.model
