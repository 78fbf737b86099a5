"""A streamed reply."""

from copy import copy
from typing import Generic, Self, TypeVar

from llmclient.assistant.steps import Steps
from llmclient.assistant.values import Reply, ReplyEvent
from llmclient.core.messages import ChatMessage
from llmclient.errors import LlmError
from llmclient.stream import TextStream, unfinished

T_co = TypeVar("T_co", covariant=True)


class ReplyStream(Generic[T_co]):
    """The events of all steps of one reply, and one `done` at the end.

    Entering `async with` waits for the first event. Leaving it closes the connection and cancels the tools.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._pending: list[ReplyEvent] = []  # The next is last.
        self._left = False

    async def __aenter__(self) -> Self:
        if not self._pending:
            self._pending = [*reversed(await self._steps.advance())]
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ReplyEvent:
        if not self._pending:
            if self._steps.closed and self._steps.reply is None and not self._left:
                # Ending quietly here would pass a part off as the whole.
                error = copy(self._steps.failure) or LlmError(
                    "the reply had already failed or been cancelled"
                )
                error.messages = self.messages
                raise error
            self._pending = [*reversed(await self._steps.advance())]
            if not self._pending:
                raise StopAsyncIteration
        return self._pending.pop()

    def iter_text(self) -> TextStream:
        """The text of all steps. It cannot be taken back, so where a step would restart, this raises."""
        self._steps.forbid_restarts()
        return TextStream(self)

    @property
    def response(self) -> Reply[T_co]:
        """The whole reply, once the stream has ended."""
        if self._steps.reply is None:
            raise unfinished(self._steps.closed)
        return self._steps.reply

    reply = response

    @property
    def partial(self) -> Reply[T_co]:
        """The reply so far. Its `finish_reason` is `other` until the end."""
        return self._steps.reply or self._steps.build("other")

    @property
    def messages(self) -> list[ChatMessage]:
        """The turns that are complete. Keep them if you leave early, so that no tool runs twice."""
        return list(self._steps.messages)

    async def aclose(self) -> None:
        """Close the connection and cancel the tools. This is safe to repeat."""
        self._pending, self._left = [], True
        await self._steps.aclose()
