"""One request, from its body to its reply, whatever carries it: a server or the in-process transport."""

import base64
import json
import math
import os
import struct
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import anyio
import msgspec

from llmclient import errors
from llmclient.client import LlmClient
from llmclient.core.events import DoneEvent, Event, TextEvent
from llmclient.core.http import is_header_value
from llmclient.core.messages import message_bytes
from llmclient.core.response import Attempt, Embeddings, Note, Response
from llmclient.core.verbatim import SENT_VERBATIM, FrameEvent
from llmclient.gateway import screening
from llmclient.gateway.dialects.base import Copier, Dialect, Writer, encode
from llmclient.gateway.dialects.chat import CHAT
from llmclient.gateway.dialects.messages import MESSAGES
from llmclient.gateway.dialects.reading import Reading
from llmclient.gateway.dialects.responses import RESPONSES
from llmclient.gateway.refusals import Refusal, explain, masker
from llmclient.stream import Stream
from llmclient.tenants.tenant import Tenant

# The paths that take a POST, each with its name in logs and metrics.
ENDPOINTS: dict[str, tuple[str, Dialect]] = {
    "/v1/chat/completions": ("chat", CHAT),
    "/v1/responses": ("responses", RESPONSES),
    "/v1/messages": ("messages", MESSAGES),
    "/v1/messages/count_tokens": ("count_tokens", MESSAGES),
    "/v1/embeddings": ("embeddings", CHAT),
}
MODELS = "/v1/models"
_JSON = ("content-type", "application/json")
_EVENTS = [("content-type", "text/event-stream"), ("cache-control", "no-store"), ("x-accel-buffering", "no")]
_LONGEST_NOTES = 2000  # Proxies refuse a reply whose headers are much longer than this.
_ESTIMATED = Note("count_estimated", "no provider of this model counts tokens, so this is an estimate")
_REWRITTEN = Note("reply_rewritten", "the reply has only what the gateway's hooks could check")
_NO_LOGPROBS = Note("field_dropped", "logprobs were left out: the gateway's hooks cannot check them")
_HIT = ("x-llmclient-cache", "hit")


class Caller(NamedTuple):
    """Whose request it is. The operator has no tenant."""

    tenant: Tenant | None = None
    routes: Collection[str] | None = None  # None allows them all.
    key_id: str | None = None


class Reply(NamedTuple):
    status: int
    headers: list[tuple[str, str]]
    body: bytes


class Route:
    """A name that callers give as `model`, and the client that answers it."""

    def __init__(self, name: str, client: LlmClient) -> None:
        self.name, self.client = name, client
        self.hooks = client._dispatcher.hooks

    @cached_property
    def mask(self) -> Callable[[str], str]:
        return masker(self.client.members)


def read_routes(client: LlmClient, routes: Mapping[str, LlmClient] | None) -> dict[str, Route]:
    """Raises `ConfigurationError` for a name or a client that will not do."""
    if "default" in (routes or ()):
        raise errors.ConfigurationError("the route `default` is the client itself: choose another name")
    clients = {"default": client, **(routes or {})}
    for name, each in clients.items():
        if not isinstance(name, str) or not isinstance(each, LlmClient):
            raise errors.ConfigurationError(
                f"the route {name!r} needs an LlmClient, not {type(each).__name__}"
            )
    return {name: Route(name, each) for name, each in clients.items()}


class Visit:
    """One request. Call `open`, then `read` while `has_more`, and always `aclose`. None of them raises."""

    caller = Caller()
    route: Route | None = None
    status = 499  # Until it is answered, the caller has left.
    is_stream = has_more = is_cached = False
    result: Response[Any] | Embeddings | None = None
    failure: Exception | None = None

    _stream: Stream[Any] | None = None
    _out: Writer | Copier
    _holds_text: bool | None = False  # None until the first text of typed output shows how it starts.

    def __init__(
        self, routes: Mapping[str, Route], method: str, path: str, headers: Mapping[str, str]
    ) -> None:
        self.id = os.urandom(16).hex()
        self.began = time.perf_counter()
        self.attempts: list[Attempt] = []
        self._records: list[Sequence[Attempt]] = []
        self._routes, self._method, self._path, self._headers = routes, method, path, headers
        other = "models" if path == MODELS or path.startswith(f"{MODELS}/") else "unknown"
        self.endpoint, self.dialect = ENDPOINTS.get(path) or (
            other,
            MESSAGES if "anthropic-version" in headers else CHAT,
        )

    async def open(self, data: bytes) -> Reply:
        """The reply. That of a stream has its first content, so that an earlier failure has a status."""
        try:
            if self.endpoint == "unknown":
                served = ", ".join([*ENDPOINTS, MODELS])
                raise Refusal(
                    f"There is nothing at this path. The gateway serves {served}.", 404, "not_found"
                )
            if self._method != (wanted := "GET" if self.endpoint == "models" else "POST"):
                raise Refusal(f"This path takes {wanted}.", 405)
            if self.endpoint == "models":
                return self._json(self._models())
            if self._headers.get("content-encoding", "identity") != "identity":
                raise Refusal("A compressed request is not accepted.", 415)
            if type(body := screening.parse(data)) is not dict:
                raise Refusal("The request must be a JSON object.")
            route = self.route = self._find_route(body.get("model"))
            if self.endpoint == "embeddings":
                return await self._embed(route, Reading(body, route.hooks))
            return await self._chat(route, Reading(body, route.hooks), len(data))
        except Exception as error:
            return self.refuse(error)

    def refuse(self, error: Exception) -> Reply:
        refusal = self._fail(error)
        headers = [_JSON, ("x-request-id", self.id), ("request-id", self.id)]
        if refusal.retry_after is not None:
            headers.append(("retry-after", str(math.ceil(refusal.retry_after))))
        if refusal.is_final:
            headers.append(("x-should-retry", "false"))
        if refusal.status == 401:
            headers.append(("www-authenticate", "Bearer"))
        return Reply(refusal.status, headers, encode(self.dialect.error(refusal)))

    def stream_headers(self, notes: Iterable[Note] = ()) -> list[tuple[str, str]]:
        return [*_EVENTS, *self._own_headers(notes)]

    def as_event(self, reply: Reply) -> bytes:
        """What `open` gave, for a caller that has already been sent the status 200."""
        return reply.body if reply.status == 200 else self.dialect.error_frame(self._refusal)

    async def read(self) -> bytes:
        """The stream's next frames. The last ones close the answer, or say why it failed."""
        try:
            while self.has_more and not self._out.frames:
                self._write(await self._next_events())
        except Exception as error:
            self._out.error(self._fail(error))
        return self._take_frames()

    def cut_short(self) -> Reply:
        """The server is stopping. For a stream that has begun, the reply's body is its error event."""
        has_begun, reply = self.has_more, self.refuse(errors.ClientClosedError())
        if not has_begun:
            return reply
        self._out.error(self._refusal)
        return Reply(200, self.stream_headers(), self._take_frames())

    async def aclose(self) -> None:
        """Cancel the provider's call, if it is still open, and complete `attempts`."""
        if self.has_more:
            self.status, self.has_more = 499, False
        if (stream := self._stream) is not None:
            self._stream = None
            await stream.aclose()
        if self.result is None and self._records:
            # With a cache, another task has the attempt, and needs a turn to close it.
            await anyio.lowlevel.checkpoint()
            self.attempts = list(self._records[0]) or self.attempts

    def _fail(self, error: Exception) -> Refusal:
        self._refusal = explain(error, self.route.mask if self.route else str)
        self.status, self.failure, self.has_more = self._refusal.status, error, False
        self.attempts += getattr(error, "attempts", ())
        error.__traceback__ = None  # It would keep the request alive until the garbage collector ran.
        return self._refusal

    def _succeed(self, result: Response[Any] | Embeddings) -> None:
        self.status, self.result, self.has_more = 200, result, False
        self.attempts += result.attempts
        self.is_cached = result.cached

    def _json(self, value: Any, notes: Iterable[Note] = ()) -> Reply:
        self.status = 200
        return Reply(200, [_JSON, *self._own_headers(notes)], encode(value))

    def _own_headers(self, notes: Iterable[Note]) -> list[tuple[str, str]]:
        headers = [("x-request-id", self.id), ("request-id", self.id)]
        if self.is_cached:
            headers.append(_HIT)
        listed: list[str] = []
        room = _LONGEST_NOTES
        for note in dict.fromkeys(notes):
            if note != SENT_VERBATIM and self.route is not None:
                listed.append(json.dumps({"code": note.code, "message": self.route.mask(note.message[:200])}))
                if (room := room - len(listed[-1])) < 0:
                    listed[-1] = '{"code": "more", "message": "further notes were left out"}'
                    break
        # JSON leaves DEL as it is, and a header cannot hold one.
        value = f"[{', '.join(listed)}]".replace("\x7f", "\\u007f")
        return [*headers, ("x-llmclient-notes", value)] if listed else headers

    def _allowed_routes(self) -> list[str]:
        allowed = self.caller.routes
        return [name for name in self._routes if allowed is None or name in allowed]

    def _find_route(self, model: object) -> Route:
        """A route that the key may not use looks like one that does not exist."""
        if type(model) is not str:
            raise Refusal("`model` must be the name of a route, such as 'default'.")
        allowed = self.caller.routes
        if model not in self._routes or (allowed is not None and model not in allowed):
            names = ", ".join(self._allowed_routes()) or "none"
            message = f"The model {model!r:.80} does not exist. This key can use: {names}."
            raise Refusal(message, 404, "model_not_found")
        return self._routes[model]

    def _models(self) -> dict[str, Any]:
        def entry(name: str) -> dict[str, Any]:
            if self.dialect is MESSAGES:
                return {
                    "type": "model",
                    "id": name,
                    "display_name": name,
                    "created_at": "1970-01-01T00:00:00Z",
                }
            return {"object": "model", "id": name, "created": 0, "owned_by": "llmclient"}

        if name := self._path[len(MODELS) + 1 :]:
            return entry(self._find_route(name).name)
        names = self._allowed_routes()
        if self.dialect is not MESSAGES:
            return {"object": "list", "data": list(map(entry, names))}
        first, last = (names[0], names[-1]) if names else (None, None)
        return {"data": list(map(entry, names)), "has_more": False, "first_id": first, "last_id": last}

    def _context(self, route: Route, reading: Reading) -> dict[str, Any]:
        """Screen the request, and give the options that say whose call it is."""
        tenant = self.caller.tenant
        payer = tenant or route.client.defaults.get("tenant")
        has_budget = payer is not None and payer.budget is not None
        screening.screen_fields(reading.unknown, has_budget)
        if has_budget:
            screening.screen_tools(reading.body.get("tools"))
        screening.screen_content(reading.body)
        metadata = {"request_id": self.id, "route": route.name, "key_id": self.caller.key_id}
        options: dict[str, Any] = {"metadata": metadata}
        if tenant is not None:
            options["tenant"] = tenant
        if "cache-control" in self._headers and self.endpoint != "count_tokens":
            asked = [word.strip() for word in self._headers["cache-control"].lower().split(",")]
            if "no-store" in asked:
                options["response_cache"] = False
            elif "no-cache" in asked and route.client.defaults.get("response_cache") is not False:
                options["response_cache"] = "refresh"
        return options

    async def _embed(self, route: Route, reading: Reading) -> Reply:
        texts, dimensions = reading.take("input", str, list), reading.take("dimensions")
        if not texts or not all([type(text) is str for text in texts]):
            raise Refusal("`input` must be text or a list of texts. Token ids differ from model to model.")
        if (encoding := reading.take("encoding_format")) not in (None, "float", "base64"):
            raise Refusal("`encoding_format` must be 'float' or 'base64'.")
        options = self._context(route, reading)
        members = route.client.members if reading.unknown and not route.hooks.guard_prompts else ()
        if same := {name: reading.unknown for name, it in members if it.format.startswith("openai-")}:
            options["extra_body"] = same
        result = await route.client.embed(texts, dimensions, **options)
        self._succeed(result)
        notes = [*result.notes]
        if result.provider not in same:
            notes += [Note("field_dropped", f"{name!r:.80} was left out") for name in reading.unknown]
        vectors = map(_pack, result.vectors) if encoding == "base64" else result.vectors
        data = [{"object": "embedding", "index": at, "embedding": it} for at, it in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.usage.input_tokens or 0)
        return self._json({"object": "list", "model": result.model, "data": data, "usage": usage}, notes)

    async def _chat(self, route: Route, reading: Reading, size: int) -> Reply:
        dialect, client = self.dialect, route.client
        dialect.read(reading)
        headers = {name: self._headers[name] for name in dialect.headers if name in self._headers}
        if not all(map(is_header_value, headers.values())):
            raise Refusal(f"The headers {', '.join(headers)} must be printable ASCII.")
        options = {**reading.options, **self._context(route, reading)}
        options["verbatim"] = reading.verbatim(dialect.format, headers, size, self._records)
        if self.endpoint == "count_tokens":
            return await self._count(client, reading, options)
        if reading.stream:
            # No format can take back what it has streamed.
            self._stream = client.generate_stream(reading.messages, on_interrupt="raise", **options)
            return await self._open_stream(self._stream, reading)
        try:
            response = await client.generate(reading.messages, **options)
        except errors.OutputValidationError as error:
            response = _unless_invalid(error)
        self._succeed(response)
        is_copied = SENT_VERBATIM in response.notes and not route.hooks.guard_answers
        raw = response.raw if is_copied else None
        if (reply := dialect.copy_reply(raw) if type(raw) is dict else None) is None:
            response = _with_plain_output(_as_checked(response, reading), reading)
            writer = dialect.writer(reading, response.model, lambda: response.message.parts)
            writer.start()
            reply = writer.whole(response)
        return self._json(reply, _notes(reading, response))

    async def _count(self, client: LlmClient, reading: Reading, options: dict[str, Any]) -> Reply:
        try:
            return self._json({"input_tokens": await client.count_tokens(reading.messages, **options)})
        except errors.ProviderError as error:
            if not all([isinstance(e, errors.UnsupportedError) for e in getattr(error, "errors", [error])]):
                raise
        size = sum(map(message_bytes, reading.messages)) + len(encode(reading.body.get("tools")))
        return self._json({"input_tokens": size // 4 + 4 * len(reading.messages)}, [_ESTIMATED])

    async def _open_stream(self, stream: Stream[Any], reading: Reading) -> Reply:
        self.is_stream, self._reading = True, reading
        events = await self._next_events()
        so_far = stream.partial
        self.is_cached = so_far.cached
        if type(events[0]) is FrameEvent:
            self._out = self.dialect.copier(reading, self.dialect)
        else:
            self._out = self.dialect.writer(reading, so_far.model, lambda: stream.partial.message.parts)
            self._out.start()
            if output := reading.options.get("output"):
                is_plain = output.schema.get("type") == "object" and not _is_wrapped(so_far)
                self._holds_text = None if is_plain else True
        self.has_more = True
        self._write(events)
        return Reply(200, self.stream_headers(_notes(reading, so_far)), self._take_frames())

    async def _next_events(self) -> list[Event]:
        assert self._stream is not None
        try:
            events = await self._stream.read()
        except errors.OutputValidationError as error:
            return [DoneEvent(_unless_invalid(error))]
        if not events:
            raise errors.ClientClosedError
        return events

    def _write(self, events: list[Event]) -> None:
        out = self._out
        for event in events:
            if type(event) is DoneEvent:
                response = _as_checked(event.response, self._reading)
                self._succeed(response)
                if (
                    self._holds_text is not False
                    and (response := _with_plain_output(response, self._reading)).content
                ):
                    out.event(TextEvent(response.content))
                out.end(response)
            elif self._holds_text is False or type(event) is not TextEvent:
                out.event(event)
            elif self._holds_text is None and event.text.strip():
                # A model that was only asked for JSON may put it in a fence, which the caller cannot parse.
                self._holds_text = not event.text.lstrip().startswith("{")
                if not self._holds_text:
                    out.event(event)

    def _take_frames(self) -> bytes:
        frames = self._out.frames
        data = b"".join(frames)
        frames.clear()
        return data


def _pack(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _unless_invalid(error: errors.OutputValidationError) -> Response[Any]:
    """Typed output that was cut short or refused is an answer in these formats, with its finish reason."""
    if error.response.finish_reason not in ("length", "content_filter"):
        raise error
    return msgspec.structs.replace(error.response, attempts=error.attempts)


def _as_checked(response: Response[Any], reading: Reading) -> Response[Any]:
    """Logprobs spell the text, and its alternatives, in pieces that no hook's pattern would match."""
    is_unchecked = response.logprobs is not None and reading.hooks.guard_answers
    return msgspec.structs.replace(response, logprobs=None) if is_unchecked else response


def _notes(reading: Reading, response: Response[Any]) -> list[Note]:
    notes = [*reading.notes, *response.notes]
    if reading.hooks.guard_answers:
        if SENT_VERBATIM in notes:
            notes.append(_REWRITTEN)
        if reading.options.get("logprobs") or reading.options.get("top_logprobs"):
            notes.append(_NO_LOGPROBS)
    return notes


def _is_wrapped(response: Response[Any]) -> bool:
    return any([note.code == "schema_wrapped" for note in response.notes])


def _with_plain_output(response: Response[Any], reading: Reading) -> Response[Any]:
    """Typed output as JSON alone, without the fence, prose or wrapper that the client has read past."""
    if "output" not in reading.options or response.output is None:
        return response
    if response.content.lstrip().startswith("{") and not _is_wrapped(response):
        return response
    return response.replace(content=encode(response.output).decode())
