"""The blocking client behind the async one's calls, so that one test serves both."""

import asyncio
import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

from llmclient import LlmClient, SyncLlmClient
from llmclient.stream import TextStream

LOOP_ENGINES = ["aiohttp", "httpx"]
ENGINES = [*LOOP_ENGINES, "blocking"]
_THREADS = ThreadPoolExecutor(100)


def make_client(providers, *, engine=None, **options):
    """The engine "blocking" is the default one, behind the blocking client."""
    if engine == "blocking":
        return _Client(SyncLlmClient(providers, engine="aiohttp", **options))
    return LlmClient(providers, engine=engine, **options)


async def _in_thread(function, *arguments, **keywords):
    work = functools.partial(function, *arguments, **keywords)
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


class _Blocking:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)

    async def __aenter__(self):
        await _in_thread(self._inner.__enter__)
        return self

    async def __aexit__(self, *exception):
        await self.aclose()

    async def aclose(self):
        await _in_thread(self._inner.close)


class _Client(_Blocking):
    def __getattr__(self, name):
        found = getattr(self._inner, name)
        waits = inspect.iscoroutinefunction(getattr(LlmClient, name))
        return functools.partial(_in_thread, found) if waits else found

    def generate_stream(self, prompt, **options):
        return _Stream(self._inner.generate_stream(prompt, **options))


class _Stream(_Blocking):
    def __aiter__(self):
        return self

    async def __anext__(self):
        try:
            event = await _in_thread(next, self._inner, None)
        except asyncio.CancelledError:
            self._inner.close()  # A thread cannot be cancelled.
            raise
        if event is None:
            raise StopAsyncIteration
        return event

    def iter_text(self):
        self._inner.iter_text()
        return TextStream(self)
