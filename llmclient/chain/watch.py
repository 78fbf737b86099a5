"""What the chain tells an observer, such as telemetry."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from llmclient.chain.call import Call
from llmclient.core.response import Attempt, Response
from llmclient.targets.target import Target


class Watch(Protocol):
    """Follows one call. No method may raise."""

    def sending(self, target: Target, headers: dict[str, str]) -> AbstractContextManager[object]:
        """An attempt's request is sent inside this block. Trace headers may be added to `headers`."""

    def attempt(self, target: Target, attempt: Attempt) -> None:
        """An attempt has ended, or a target was skipped."""

    def content(self) -> None:
        """The caller of a stream is being given content."""

    def end(self, outcome: Response[Any] | BaseException | None) -> None:
        """None is a stream that the caller left."""


Observer: TypeAlias = Callable[[Call], Watch | None]
