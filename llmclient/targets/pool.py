"""Equals that share load."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from llmclient.core.policies import is_seconds
from llmclient.errors import ConfigurationError
from llmclient.providers.base import Provider


class Pool:
    """Stands in a chain for providers that are equals.

    A call goes to the member with the fewest calls, in flight or queued, for its weight, then to the others.
    """

    def __init__(self, providers: Sequence[str | Provider], weights: Sequence[float] | None = None) -> None:
        if isinstance(providers, str | Provider) or not providers:
            raise ConfigurationError("a Pool needs a list of one or more providers")
        self.providers = tuple(providers)
        self.weights = (1.0,) * len(self.providers) if weights is None else tuple(weights)
        if len(self.weights) != len(self.providers) or not all(
            is_seconds(weight) and math.isfinite(weight) for weight in self.weights
        ):
            raise ConfigurationError("a Pool's weights must be one positive number for each provider")


Providers: TypeAlias = str | Provider | Pool | Sequence[str | Provider | Pool]
"""A chain: one place or a list, each a "vendor:model" string, an adapter or a `Pool`."""


class Turns:
    """A pool's own clock. Each use moves a member's next turn on by the inverse of its weight."""

    now = 0.0


class Share:
    """One member's place among equally busy ones. A race between threads costs at most a turn."""

    def __init__(self, turns: Turns, weight: float) -> None:
        self.weight = weight
        self.queued: set[object] = set()  # Calls that wait for room under the member's limits.
        self._turns = turns
        self._due = 0.0

    @property
    def due(self) -> float:
        """A member that sat out for a while gets no backlog of turns."""
        return max(self._due, self._turns.now)

    def use(self) -> None:
        self._turns.now = self.due
        self._due = self._turns.now + 1 / self.weight
