"""The event loop behind a blocking client, and how a thread waits for it.

The loop runs in one background thread, behind an anyio portal. A blocking call is a `Job`: the calling
thread starts it through the portal, and then waits at its own mailbox until the job is done. Meanwhile the
chain may ask that thread to run the user's plain functions, through the call's `ThreadCaller`.

Python runs signal handlers only in the main thread, so none interrupts the chain. An exception from one comes
out of the wait: the job is cancelled, and the exception goes on once the job has given back what it held.
"""

import asyncio
import contextlib
import os
import queue
import selectors
import signal
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeAlias, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from llmclient import runtime
from llmclient.callbacks import CALLER
from llmclient.errors import ClientClosedError, ConfigurationError, LlmError

T = TypeVar("T")
# A caller that has functions to run, or None when a job is done.
_Mailbox: TypeAlias = "queue.SimpleQueue[ThreadCaller | None]"

_CLOSING_SECONDS = 2.0  # An `async` callback may be slow to notice that it is cancelled.
# A callback may call the client, and other calls' callbacks run while it waits. This bounds that recursion.
_MAX_NESTING = 16
_portals: "weakref.WeakValueDictionary[object, Portal]" = weakref.WeakValueDictionary()  # By their loops.


class _PerThread(threading.local):
    depth = 0  # How many blocking calls the thread is inside.

    def __init__(self) -> None:
        self.mailbox: _Mailbox = queue.SimpleQueue()


class ThreadCaller:
    """The plain functions that one call has asked its caller's thread to run."""

    mailbox: "_Mailbox | None" = None  # That of the thread that last waited for the call.
    is_gone = False  # No thread will wait for the call again, so a function runs where it is submitted.

    def __init__(self) -> None:
        self._pending: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._pending.append((function, future))
        if self.is_gone:
            self.run_pending()
        elif self.mailbox is not None:
            self.mailbox.put(self)
        return future

    def run_pending(self, unless: Callable[[], object] = bool) -> None:
        while self._pending and not unless():
            try:
                function, future = self._pending.popleft()
            except IndexError:  # Another thread took the last one.
                return
            if not future.set_running_or_notify_cancel():
                continue
            try:
                result = function()
            except Exception as error:
                if is_from_signal_handler(error):
                    raise
                future.set_exception(error)
            else:
                future.set_result(result)

    def leave(self) -> None:
        self.is_gone = True
        self.run_pending()


def is_from_signal_handler(error: Exception) -> bool:
    """Such an error, like Celery's soft time limit, is meant for the caller whatever code it interrupts."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


class Job(Generic[T]):
    """One coroutine for the loop. But for `outcome`, its methods run on the loop."""

    result: T
    error: BaseException | None = None
    is_started = is_done = False
    mailbox: "_Mailbox | None" = None  # That of the thread that is waiting for it.
    _scope: anyio.CancelScope | None = None

    def __init__(self, work: Callable[[], Awaitable[T]], caller: ThreadCaller, portal: "Portal") -> None:
        self.caller = caller
        self._work, self._jobs = work, portal.jobs

    def outcome(self) -> T:
        """Return the result of a job that is done, or raise its error."""
        try:
            if self.error is not None:
                raise self.error
            return self.result
        finally:
            self.error = None  # Its traceback holds this frame, and the cycle would keep the client alive.

    def wake_waiter(self) -> None:
        if (mailbox := self.mailbox) is not None:
            mailbox.put(None)

    async def run(self) -> None:
        if self.is_done:
            return
        CALLER.set(self.caller)
        try:
            with anyio.CancelScope() as self._scope:
                self.result = await self._work()
            if self._scope.cancelled_caught:
                self.error = ClientClosedError()
        except asyncio.CancelledError:
            self.error = ClientClosedError()
            raise
        except BaseException as error:
            self.error = error
        finally:
            self._finish()

    def cancel(self) -> None:
        if self._scope is not None:
            self._scope.cancel()
        elif not self.is_done:
            self.error = ClientClosedError()
            self._finish()

    def _finish(self) -> None:
        self.is_done = True
        self._jobs.discard(self)
        del self._work
        self.wake_waiter()


class Portal:
    """A loop in a thread of its own, until `close`.

    That thread's frame holds `owner`. A forked child never frees the frame, so its garbage collector closes
    none of the parent's connections.
    """

    def __init__(
        self, owner: object, flush: Callable[[], Awaitable[None]], end_jobs: Callable[[], Awaitable[None]]
    ) -> None:
        _check_gevent()
        self.is_closed = False
        self._flush, self._end_jobs = flush, end_jobs
        self._pid = os.getpid()
        self._threads = _PerThread()
        self.jobs: set[Job[Any]] = set()
        started: Future[tuple[BlockingPortal, runtime.Runtime, anyio.Event]] = Future()
        self._thread = threading.Thread(
            target=self._run_loop, args=(started, owner), name="llmclient", daemon=True
        )
        self._thread.start()
        self._portal, self._runtime, self._closing = started.result()
        _portals[self._runtime.loop] = self

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no thread."""
        return os.getpid() != self._pid

    def call(self, work: Callable[[], Awaitable[T]], caller: ThreadCaller | None = None) -> T:
        """Wait while the loop awaits `work()` with this thread's context variables, and return its result.

        Pass a `caller` if the work starts tasks that go on afterwards. Raises what the work raises, or
        `ClientClosedError` if the portal closes first.
        """
        job = Job(work, caller or ThreadCaller(), self)
        try:
            self.wait(job)
        finally:
            if caller is None:
                job.caller.leave()
        return job.outcome()

    def wait(self, job: Job[Any], until: Callable[[], object] = bool) -> None:
        """Start a job if need be, and run its callbacks until it is done or `until()` holds.

        A job that is not done goes on in the background. It calls `wake_waiter` when `until` may hold.
        """
        if self.is_inherited:
            raise LlmError("this stream belongs to the process that started it")
        if threading.current_thread() is self._thread:
            raise LlmError("a SyncLlmClient cannot be called from a callback on its background thread")
        thread = self._threads
        depth = thread.depth
        try:
            job.mailbox = job.caller.mailbox = thread.mailbox
            thread.depth = depth + 1
            if not job.is_started:
                job.is_started = True
                # The job is listed before the check, so the loop cannot end between that and its start.
                self.jobs.add(job)
                if self.is_closed:
                    raise ClientClosedError
                self._portal.start_task_soon(job.run, name="llmclient call")
            self._wait(job, until, None)
        except BaseException:
            self._runtime.call_soon(job.cancel)
            if not self.is_closed:
                self._wait(job, bool, time.monotonic() + _CLOSING_SECONDS)
            raise
        finally:
            thread.depth, job.mailbox = depth, None

    async def flushed(
        self, work: Callable[[], Awaitable[T]], is_over: Callable[[], bool] = lambda: True
    ) -> T:
        """Await `work()` and, if that ends a call, wait until a shared state has stored its settlement.

        A worker that is forked for one job may exit as soon as the call returns, with no cleanup.
        """
        try:
            return await work()
        finally:
            if is_over():
                await self._flush()

    def call_soon(self, function: Callable[[], object]) -> None:
        """Run a function on the loop without waiting for it. In a forked child, this does nothing."""
        if not self.is_inherited:
            self._runtime.call_soon(function)

    def close(self) -> None:
        """Cancel the calls in flight, and close the loop with its connections."""
        if not self.is_inherited:
            self.is_closed = True
            self._runtime.call_soon(self._closing.set)
            self.join()

    def join(self) -> None:
        """Wait until the loop of a closed portal has ended."""
        if threading.current_thread() is not self._thread:
            self._thread.join(3 * _CLOSING_SECONDS)

    def _wait(self, job: Job[Any], until: Callable[[], object], deadline: float | None) -> None:
        """Run this thread's callbacks until the job is done, `until()` holds or the deadline passes.

        While `until()` holds the job's own callbacks wait, so that a stream's come after its earlier events.
        """
        thread = self._threads
        mailbox, put_off = thread.mailbox, []
        job.caller.run_pending(until)
        try:
            while not (job.is_done or until()):
                try:
                    caller = mailbox.get(timeout=deadline and max(0, deadline - time.monotonic()))
                except queue.Empty:
                    break
                if caller is None or caller.mailbox is not mailbox:
                    continue
                # A bulk job's attempt may hold the slot that this call needs, and wait here for its key.
                if caller is job.caller or thread.depth <= _MAX_NESTING:
                    caller.run_pending(until if caller is job.caller else bool)
                else:
                    put_off.append(caller)
        finally:
            for caller in put_off:
                mailbox.put(caller)
        job.caller.run_pending(until)
        if not mailbox.empty():
            self._drop_wakeups(mailbox)

    def _drop_wakeups(self, mailbox: _Mailbox) -> None:
        """A job that ends before its thread waits leaves a wake-up, and those must not pile up."""
        callers = {mailbox.get() for _ in range(mailbox.qsize())}
        for caller in callers - {None}:
            mailbox.put(caller)

    def _run_loop(self, started: Future[Any], owner: object) -> None:
        try:
            anyio.run(self._serve, started, backend_options={"loop_factory": _new_loop})
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    async def _serve(self, started: Future[Any]) -> None:
        async with BlockingPortal() as portal:
            started.set_result((portal, runtime.current(), closing := anyio.Event()))
            await closing.wait()
            # The jobs end first, so that they settle their leases while a shared state can still be told.
            with anyio.move_on_after(_CLOSING_SECONDS):
                while self.jobs:
                    for job in self.jobs.copy():
                        job.cancel()
                    await anyio.sleep(0.001)
            await self._end_jobs()


def _new_loop() -> asyncio.AbstractEventLoop:
    """Not on epoll or kqueue, whose registrations a forked child would share with its parent."""
    return asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())


def _check_gevent() -> None:
    """gevent's threads are greenlets of one real thread, in which asyncio allows only one running loop."""
    with contextlib.suppress(RuntimeError):  # No loop runs here, which is the usual case.
        other = _portals.get(asyncio.get_running_loop())
        if other is not None and threading.current_thread() is not other._thread:
            raise ConfigurationError("under gevent, only one SyncLlmClient can be open at a time: share it")
