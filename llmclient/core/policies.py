"""The values that tune a chain: timeouts, the breaker, limits and budgets."""

import math
from typing import Literal

import msgspec

from llmclient.core.prices import Amount, read_amount
from llmclient.errors import ConfigurationError


def is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


class Timeouts(msgspec.Struct, frozen=True, kw_only=True):
    """Seconds for each wait of one attempt. A field left as None keeps the adapter's or client's value.

    `first_content` and `idle` apply to streams. `attempt` bounds a plain call and, if set, a stream too.
    """

    connect: float | None = None
    first_content: float | None = None
    idle: float | None = None
    attempt: float | None = None

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if value is not None and not is_seconds(value):
                raise ConfigurationError(
                    f"Timeouts.{name} must be a positive number of seconds, not {value!r}"
                )


class Breaker(msgspec.Struct, frozen=True):
    """After `failures` in a row, a provider rests at the back of the chain for `rest` seconds."""

    failures: int = 3
    rest: float = 60

    def __post_init__(self) -> None:
        if not is_count(self.failures):
            raise ConfigurationError(f"Breaker.failures must be 1 or more, not {self.failures!r}")
        if not is_seconds(self.rest) or math.isinf(self.rest):
            raise ConfigurationError(f"Breaker.rest must be a positive number of seconds, not {self.rest!r}")


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """Caps on requests at once, and on requests and tokens in any 60 seconds.

    A call over a cap queues for at most its timeout or, with `when_full="next"`, goes to the next provider.
    """

    concurrency: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    when_full: Literal["wait", "next"] = "wait"

    def __post_init__(self) -> None:
        for name in ("concurrency", "requests_per_minute", "tokens_per_minute"):
            value = getattr(self, name)
            if value is not None and not is_count(value):
                raise ConfigurationError(f"Limits.{name} must be a whole number, 1 or more, not {value!r}")
        if self.when_full not in ("wait", "next"):
            raise ConfigurationError(f"Limits.when_full must be 'wait' or 'next', not {self.when_full!r}")


class Budget(msgspec.Struct, frozen=True, kw_only=True):
    """The most that a tenant may spend in a UTC day or month, in dollars, tokens or both."""

    usd: Amount | None = None
    tokens: int | None = None
    per: Literal["day", "month"] = "day"

    def __post_init__(self) -> None:
        if self.usd is None and self.tokens is None:
            raise ConfigurationError("a Budget needs usd= or tokens=")
        if self.usd is not None:
            msgspec.structs.force_setattr(self, "usd", read_amount(self.usd, "Budget.usd"))
        if self.tokens is not None and not is_count(self.tokens, 0):
            raise ConfigurationError(f"Budget.tokens must be a whole number, 0 or more, not {self.tokens!r}")
        if self.per not in ("day", "month"):
            raise ConfigurationError(f"Budget.per must be 'day' or 'month', not {self.per!r}")
