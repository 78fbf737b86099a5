"""What both engines limit: the connections to one host, and how much one reply may take of the process."""

import math

import anyio

from llmclient.core.http import HttpRequest
from llmclient.errors import InvalidResponseError
from llmclient.transport.guard import Guard

# After this many bytes, a reply lets other tasks run. A compressed one could otherwise be read for minutes
# with no wait for its socket.
READ_SIZE = 64 * 1024
_TENANT_REPLY_SIZE = 128 * 1024 * 1024


class ConnectionLimit:
    """Caps the requests in flight to one origin.

    The libraries' own caps do not say that a request had to wait, and that must not count against a provider.
    """

    def __init__(self, size: int) -> None:
        self._slots = anyio.Semaphore(size)

    async def acquire(self, request: HttpRequest) -> None:
        if self._slots.value:
            self._slots.acquire_nowait()
        else:
            request.queued = True
            await self._slots.acquire()

    def release(self) -> None:
        self._slots.release()

    def wake_all(self) -> None:
        """Let in every waiting request, so that each finds that its engine has closed."""
        for _ in range(self._slots.statistics().tasks_waiting):
            self._slots.release()


def max_reply_size(guard: Guard | None) -> float:
    """The bytes that a whole reply may have, decompressed. A tenant's endpoint could stream for ever."""
    return math.inf if guard is None else _TENANT_REPLY_SIZE


def reply_too_large() -> InvalidResponseError:
    message = "the reply of a tenant's own endpoint is over 128 MB"
    return InvalidResponseError(message, code="too_large", retryable=False)
