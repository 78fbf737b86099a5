"""The blocking assistant."""

import functools
from collections.abc import Awaitable, Callable, Iterator
from operator import attrgetter
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from llmclient.assistant.assistant import Assistant, ReplyStream
from llmclient.assistant.loop import ReplyLoop
from llmclient.assistant.options import ReplyOptions
from llmclient.assistant.values import Reply, ReplyEvent
from llmclient.core.events import TextEvent
from llmclient.core.messages import ChatMessage
from llmclient.core.prompt import Prompt
from llmclient.errors import ClientClosedError, ConfigurationError, LlmError
from llmclient.sync.client import SyncLlmClient
from llmclient.sync.portal import Portal, ThreadCaller

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
P = ParamSpec("P")


def _settings_of(
    model: Callable[Concatenate[Any, Any, P], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, SyncLlmClient, P], None]]:
    """Give a method the keywords of another, so that the assistant's settings are declared once."""
    return functools.wraps(model, assigned=())


class SyncAssistant:
    """`Assistant` with the same arguments and calls, on a `SyncLlmClient`.

    Plain tools, approval functions and summarisers run in the thread that asked for the reply, one at a time.
    The constructor raises `ConfigurationError` if an argument is wrong.
    """

    @_settings_of(Assistant.__init__)
    def __init__(self, client: SyncLlmClient, **settings: Any) -> None:
        if not isinstance(client, SyncLlmClient):
            raise ConfigurationError(f"expected SyncLlmClient, not {type(client).__name__}")
        self._client = client
        self._assistant = Assistant(client._local().client, **settings)

    @overload
    def reply(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[ReplyOptions]
    ) -> Reply[None]: ...
    @overload
    def reply(self, prompt: Prompt, *, output: type[T], **options: Unpack[ReplyOptions]) -> Reply[T]: ...
    @overload
    def reply(self, prompt: Prompt, *, output: object, **options: Unpack[ReplyOptions]) -> Reply[Any]: ...
    def reply(self, prompt: Prompt, *, output: object = None, **options: Unpack[ReplyOptions]) -> Reply[Any]:
        """Return a `Reply`, or raise, as `Assistant.reply` does."""
        loop, portal = self._start(prompt, {**options, "output": output}, streaming=False)
        try:
            return portal.call(lambda: portal.flushed(loop.complete))
        except BaseException as error:
            loop.attach_messages(error)  # Ctrl-C and the client's closing are not raised by the loop.
            raise

    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[ReplyOptions]
    ) -> "SyncReplyStream[None]": ...
    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: type[T], **options: Unpack[ReplyOptions]
    ) -> "SyncReplyStream[T]": ...
    @overload
    def reply_stream(
        self, prompt: Prompt, *, output: object, **options: Unpack[ReplyOptions]
    ) -> "SyncReplyStream[Any]": ...
    def reply_stream(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[ReplyOptions]
    ) -> "SyncReplyStream[Any]":
        """Return the events of a reply. A wrong prompt or option raises at once, the rest as it is read."""
        loop, portal = self._start(prompt, {**options, "output": output}, streaming=True)
        return SyncReplyStream(loop, portal, self._client)

    def _start(self, prompt: Prompt, options: dict[str, Any], streaming: bool) -> tuple[ReplyLoop, Portal]:
        client, portal = self._client._open()  # Each time, since a forked child has its own of both.
        return self._assistant._start(client, prompt, options, streaming), portal


class SyncReplyStream(Generic[T_co]):
    """As `ReplyStream`, with `with` and `for`."""

    def __init__(self, loop: ReplyLoop, portal: Portal, client: object) -> None:
        self._loop = loop
        self._stream = ReplyStream[T_co](loop)
        self._portal = portal
        self._client = client  # Dropping the client would close the portal.
        self._caller = (
            ThreadCaller()
        )  # One for all reads, since a tool's task outlives the read that began it.

    def __enter__(self) -> Self:
        self._read(self._stream.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ReplyEvent:
        event = self._stream._take() or self._read(lambda: anext(self._stream, None))
        if event is None:
            self._stream._raise_if_broken()
            raise StopIteration
        return event

    def iter_text(self) -> Iterator[str]:
        """The text of all steps. A step that would have restarted raises `StreamInterruptedError`."""
        self._loop.forbid_restarts()
        # Not a generator, which after an error would end as if the text were whole.
        return map(attrgetter("text"), filter(TextEvent.__instancecheck__, self))

    @property
    def response(self) -> Reply[T_co]:
        """The whole reply. Raises `LlmError` until the stream has been read to its end."""
        return self._stream.response

    reply = response

    @property
    def partial(self) -> Reply[T_co]:
        """The reply so far. Its `finish_reason` is `other` until the end."""
        return self._stream.partial

    @property
    def messages(self) -> list[ChatMessage]:
        """The turns that are complete. Keep them if you leave early, so that no tool runs twice."""
        return self._stream.messages

    def close(self) -> None:
        """Close the connection and cancel the tools. This is safe to repeat, and from any thread."""
        self._stream._discard_unread()
        self._end()

    def __del__(self) -> None:
        self._portal.call_soon(self._loop.stop)

    def _read(self, work: Callable[[], Awaitable[T]]) -> T | None:
        if self._loop.closed:
            return None
        portal, loop = self._portal, self._loop
        try:
            return portal.call(lambda: portal.flushed(work, lambda: loop.closed), self._caller)
        except BaseException as error:
            # Ctrl-C and the client's closing may come when the loop is not there to see them.
            if isinstance(error, ClientClosedError) or not isinstance(error, LlmError):
                self._end()
                loop.attach_messages(error)
            raise

    def _end(self) -> None:
        try:
            self._portal.call(lambda: self._portal.flushed(self._loop.aclose))
        except LlmError as error:  # The client is closed, or this is an `async` callback on its loop.
            if isinstance(error, ClientClosedError):
                self._portal.join()  # The turns are complete only once the loop has ended its tools.
            self._portal.call_soon(self._loop.stop)
