"""Calls that use the response cache: their keys, what is stored for them, and sharing one request.

The cache is inside the hooks. A key is made from what the `before` methods left, and an entry holds what the
provider said, so `after` judges a stored answer as it does a new one. An answer is stored only once every
hook has let it through.
"""

import hashlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from itertools import takewhile
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from llmclient import codec, runtime
from llmclient.cache import ResponseCache
from llmclient.calls.chat import NOTHING, Chat
from llmclient.calls.hooks import HookedCall, call_hook
from llmclient.calls.streaming import ChatRun
from llmclient.chain.call import CallContext
from llmclient.core.events import DoneEvent, Event, RestartEvent
from llmclient.core.messages import ChatMessage, final_text
from llmclient.core.output import Mismatch
from llmclient.core.response import Embeddings, Response, Usage
from llmclient.core.verbatim import SENT_VERBATIM, FrameEvent
from llmclient.errors import ClientClosedError, LlmError, ProviderError
from llmclient.targets.target import Target
from llmclient.tenants.access import Access

T = TypeVar("T")

# Calls that differ in one of these may end differently, and so do not share a request.
_TERMS = (
    "accept",
    "timeout",
    "total_timeout",
    "hedge_after",
    "on_interrupt",
    "output",
    "output_retries",
    "max_pauses",
)


class _Answer(msgspec.Struct):
    """A stored answer."""

    response: dict[str, Any]
    output_is_wrapped: bool
    frames: list[tuple[str, bytes]] = []  # Of a stream that the gateway passed on as it came.


class Hit(NamedTuple):
    """A stored answer, as it is given out."""

    response: Response[Any]
    frames: list[FrameEvent]


class _Vector(msgspec.Struct, array_like=True):
    """A stored embedding."""

    provider: str
    model: str
    vector: list[float]


_ANSWER, _VECTOR = msgspec.json.Decoder(_Answer), msgspec.msgpack.Decoder(_Vector)


class _Flight(Generic[T]):
    """One request that equal calls wait for. It has a task of its own, so it outlives any one of them."""

    result: T | None = None
    error: BaseException | None = None
    run: ChatRun | None = None  # For a stream.
    is_over = False
    _changed: anyio.Event | None = None

    def __init__(self, call: CallContext, work: Callable[["_Flight[T]"], Awaitable[T]]) -> None:
        async def fly() -> None:
            try:
                self.result = await work(self)
            except Exception as error:
                self.error = error

        self.call = call
        self.events: list[Event] = []
        self.members: dict[object, None] = {}  # In the order in which they came.
        self.payer: object = None  # The member whose result has the attempts and the cost.
        self.unlist: Callable[[], object] = bool
        self._cancel = runtime.current().start_task(fly, self._land)

    async def change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None

    async def outcome(self) -> T:
        while not self.is_over:
            await self.change()
        if self.result is None:
            error = self.error or ClientClosedError()
            raise copy(error) if isinstance(error, LlmError) else error
        return self.result

    def pays(self, member: object) -> bool:
        """The first to take the result does, so that the cost is counted once whoever was cancelled."""
        self.payer = self.payer or member
        return self.payer is member

    def leave(self, member: object) -> None:
        self.members.pop(member, None)
        if not self.members or member is self.payer:
            self.unlist()
        if not self.members and not self.is_over:
            self._cancel()
            if self.run is not None:
                self.run.close()
        self.notify()

    def _land(self) -> None:
        self.is_over = True
        if self.result is None:  # A flight that has an answer stays listed until that has been stored.
            self.unlist()
        self.notify()


class SharedAnswer:
    """One call's part in a chat that is in flight. For a stream it takes the place of the run."""

    _closed = False
    _taken = 0

    def __init__(
        self, cache: ResponseCache, key: str, call: CallContext, flight: _Flight[Response[Any]]
    ) -> None:
        self.ready: deque[Event] = deque()
        self._cache, self._key, self._call, self._flight = cache, key, call, flight
        self._began = time.perf_counter()
        flight.members[self] = None

    @property
    def output_is_wrapped(self) -> bool:
        return (self._flight.run or self._flight.call).output_is_wrapped

    async def response(self) -> Response[Any]:
        flight = self._flight
        response = await flight.outcome()
        self._call.output_is_wrapped = flight.call.output_is_wrapped
        if flight.pays(self):
            self._call.attempts = flight.call.attempts
            return response
        return _read_answer(_write_answer(response, flight.call), self._call, self._began).response

    async def keep(self) -> None:
        """The hooks have let the answer through, so store it if it is whole."""
        response = self._flight.result
        if response is not None and self._flight.pays(self) and _is_whole(response):
            entry = _write_answer(response, self._flight.call, self._flight.events)
            await self._cache.put({self._key: entry})

    async def advance(self) -> None:
        flight = self._flight
        while not (self._closed or flight.is_over or self._taken < len(flight.events)):
            await flight.change()
        if self._taken < len(flight.events):
            # A restart begins a batch, as in a run, so that the caller can still forbid it.
            first, *rest = flight.events[self._taken :]
            batch = [first, *takewhile(lambda event: type(event) is not RestartEvent, rest)]
            self.ready += batch
            self._taken += len(batch)
        elif not self._closed:
            self.ready.append(DoneEvent(await self.response()))

    def partial(self) -> Response[Any]:
        return NOTHING if self._flight.run is None else self._flight.run.partial()

    def close(self) -> None:
        self._closed = True
        self._flight.leave(self)

    async def aclose(self) -> None:
        self.close()
        while not (self._flight.members or self._flight.is_over):
            await self._flight.change()


class CachedCalls:
    """One client's use of a cache."""

    def __init__(self, cache: ResponseCache) -> None:
        self._cache = cache
        self._flights: dict[Hashable, _Flight[Any]] = {}

    async def generate(
        self,
        call: CallContext,
        messages: list[ChatMessage],
        perform: Callable[[CallContext, list[ChatMessage]], Awaitable[Response[Any]]],
        hooked: HookedCall | None,
    ) -> Response[Any]:
        found = await self._find(call, messages, perform, lambda _: perform(call, messages))
        if isinstance(found, Hit):
            return found.response if hooked is None else await hooked.after(found.response)
        try:
            response = await found.response()
            response = response if hooked is None else await hooked.after(response)
            await found.keep()
        finally:
            found.close()
        return response

    async def stream(self, call: CallContext, messages: list[ChatMessage]) -> Hit | SharedAnswer:
        async def read(flight: _Flight[Response[Any]]) -> Response[Any]:
            run = flight.run = ChatRun(Chat(call, messages, streaming=True))
            while not run.closed:
                await run.advance()
                flight.events += [event for event in run.ready if type(event) is not DoneEvent]
                run.ready.clear()
                flight.notify()
            if run.result is None:
                raise ClientClosedError
            return run.result

        return await self._find(call, messages, "stream", read)

    async def embed(self, call: CallContext, texts: list[str]) -> Embeddings:
        from llmclient.calls.embedding import EmbeddingJob

        job = EmbeddingJob(call)

        def identity(access: Access) -> list[object]:
            embedder = job.formats[access.target]
            body = embedder.body([""], job.dimensions, access.extra_body)
            return [access.target.provider.address(embedder.path()), body]

        chain = _key(call, "embed", job.formats, identity)
        keys = {text: _digest(chain.encode() + text.encode(errors="surrogatepass")) for text in texts}
        place = self._place(call, _digest("".join(keys.values()).encode()), "embed")
        flight: _Flight[tuple[dict[str, _Vector], Embeddings]] = self._flights.get(place) or self._launch(
            call, place, lambda _: self._embed(call, texts, keys)
        )
        flight.members[call] = None
        try:
            found, made = await flight.outcome()
            pays = flight.pays(call) and bool(made.attempts)
        finally:
            flight.leave(call)
        vectors = [list(found[text].vector) for text in texts]
        if pays or not texts:
            return replace(made, vectors=vectors)
        last = found[texts[-1]]
        return Embeddings(vectors, last.provider, last.model, Usage(0, 0), (), cached=True)

    async def _embed(
        self, call: CallContext, texts: list[str], keys: dict[str, str]
    ) -> tuple[dict[str, _Vector], Embeddings]:
        """Each text's vector, and the result for those that had to be made."""
        from llmclient.calls.embedding import embed

        async def keep(batch: list[str], answer: Embeddings) -> None:
            new = [_Vector(answer.provider, answer.model, list(vector)) for vector in answer.vectors]
            found.update(zip(batch, new, strict=True))
            await self._cache.put({keys[text]: msgspec.msgpack.encode(found[text]) for text in batch})

        async def make(wanted: list[str]) -> Embeddings:
            return await embed(call, wanted, [places[text] for text in wanted], keep)

        places = {text: index for index, text in reversed(list(enumerate(texts)))}
        stored = {} if _refreshes(call) else await self._cache.get(list(keys.values()))
        found = {text: _VECTOR.decode(stored[key]) for text, key in keys.items() if key in stored}
        old = list(found)
        made = await make([text for text in keys if text not in found])
        if len({len(entry.vector) for entry in found.values()}) > 1:
            # The server has another model under the same name now, and vectors of two models do not mix.
            again = await make(old)
            made = replace(again, usage=made.usage + again.usage)
        return found, made

    async def _find(
        self,
        call: CallContext,
        messages: list[ChatMessage],
        way: Hashable,
        work: Callable[[_Flight[Response[Any]]], Awaitable[Response[Any]]],
    ) -> Hit | SharedAnswer:
        """The stored answer, or a part in the request for it. Only calls made in one `way` share that."""
        began, chat = time.perf_counter(), Chat(call, messages)
        kind = "generate with frames" if call.policy.get("keep_frames") else "generate"
        if way == "stream" and "verbatim" in call.options:
            kind += " for a relayed stream"  # Frames cannot be made from a whole body, nor it from them.
        key = _key(call, kind, call.chain.targets, chat.identity, chat.settings)
        place = self._place(call, key, way)
        if place not in self._flights and not _refreshes(call) and (stored := await self._cache.get([key])):
            try:
                hit = _read_answer(stored[key], call, began)
            except (LlmError, Mismatch, *codec.MALFORMED):
                pass  # The type has a new validator, or the entry is from a newer release.
            else:
                if "accept" not in call.policy or await call_hook(call.policy["accept"], hit.response):
                    return hit
        return SharedAnswer(
            self._cache, key, call, self._flights.get(place) or self._launch(call, place, work)
        )

    def _place(self, call: CallContext, key: str, way: Hashable) -> Hashable:
        """Where equal calls find each other's flight."""
        if _refreshes(call):
            return call
        terms = [call.policy.get(name) for name in _TERMS]
        hashable = [id(term) if type(term).__hash__ is None else term for term in terms]
        return runtime.current().loop, key, way, call.tenant and call.tenant.budget, *hashable

    def _launch(
        self, call: CallContext, place: Hashable, work: Callable[[_Flight[T]], Awaitable[T]]
    ) -> _Flight[T]:
        flight = self._flights[place] = _Flight(call, work)
        flight.unlist = lambda: self._flights.get(place) is flight and self._flights.pop(place)
        return flight


def _key(
    call: CallContext,
    kind: str,
    targets: Iterable[Target],
    identity: Callable[[Access], list[object]],
    settings: Callable[[Target], Mapping[str, Any]] = lambda _: {},
) -> str:
    """A digest of whose call it is, and of all that each provider would be sent."""
    # A call remembers each provider's key with its access, and this one has not looked for its keys yet.
    scratch = call.another()
    values: list[object] = [kind, call.tenant and call.tenant.id]
    for target in targets:
        try:
            access = scratch.access(target)
            headers = access.headers(None, settings(target))
            headers.pop("user-agent", None)  # It changes with each release.
            values.append([target.name, access.scope.credential, sorted(headers.items()), identity(access)])
        except ProviderError:  # It would be passed over.
            values.append(None)
    return _digest(codec.encode_fixing(values)[0])


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _refreshes(call: CallContext) -> bool:
    return call.policy.get("response_cache") == "refresh"


def _is_whole(response: Response[Any]) -> bool:
    is_sound = all([call.arguments is not None for call in response.tool_calls])
    has_content = bool(response.content.strip() or response.tool_calls or len(response.message.parts) > 1)
    # A stream that ends with no reason is let through, as some servers give none. But it may have been cut.
    has_ended = response.raw_finish_reason is not None or isinstance(response.raw, dict)
    return response.finish_reason in ("stop", "tool_calls") and is_sound and has_content and has_ended


def _write_answer(response: Response[Any], call: CallContext, events: Sequence[Event] = ()) -> bytes:
    """Attempts hold the caller's metadata, and headers are true only for the moment, so neither is kept."""
    kept = replace(response, attempts=(), headers={}, output=None, cached=True).to_dict()
    last_attempt = takewhile(lambda event: type(event) is not RestartEvent, reversed(events))
    frames = [(event.name, event.data) for event in last_attempt if type(event) is FrameEvent]
    return codec.encode(_Answer(codec.fix_surrogates(kept), call.output_is_wrapped, frames[::-1]))


def _read_answer(data: bytes, call: CallContext, began: float) -> Hit:
    stored = _ANSWER.decode(data)
    response, output = Response.from_dict(stored.response), None
    call.output_is_wrapped = stored.output_is_wrapped
    if (
        "output" in call.policy
        and response.finish_reason != "tool_calls"
        and SENT_VERBATIM not in response.notes
    ):
        output = call.policy["output"].validate(final_text(response.message), stored.output_is_wrapped)
    response = replace(response, output=output, latency_ms=(time.perf_counter() - began) * 1000)
    return Hit(response, [FrameEvent(name, data) for name, data in stored.frames])
