"""An attempt's timeouts, from the client's, the adapter's and the call's."""

import math

import msgspec

from llmclient.core.policies import Timeouts


class Deadlines(msgspec.Struct, frozen=True):
    connect: float = 5
    first_content: float = 600
    idle: float = 600
    plain: float = 600  # The whole of a plain call.
    streamed: float = math.inf  # The whole of a stream.

    def under(self, timeout: float | Timeouts | None) -> "Deadlines":
        """These, overridden by a `timeout` option."""
        if timeout is None:
            return self
        if not isinstance(timeout, Timeouts):
            return Deadlines(self.connect, timeout, timeout, timeout, self.streamed)
        return Deadlines(
            timeout.connect or self.connect,
            timeout.first_content or self.first_content,
            timeout.idle or self.idle,
            timeout.attempt or self.plain,
            timeout.attempt or self.streamed,
        )

    def for_queue(self, live: bool) -> float:
        return min(self.first_content, self.streamed) if live else self.plain

    def waits(self, live: bool, wire_stream: bool) -> tuple[float, float, float]:
        """Seconds for the first content, for each gap, and for the whole attempt."""
        if live:
            return self.first_content, self.idle, self.streamed
        return (
            (self.first_content, self.idle, self.plain) if wire_stream else (math.inf, math.inf, self.plain)
        )
