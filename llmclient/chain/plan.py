"""The plan of one run: who is next, and how long to wait between rounds. It does no I/O."""

import itertools
import math
import random
from collections.abc import Iterator

import msgspec

from llmclient.chain.recovery import AskAgain
from llmclient.errors import AllProvidersFailedError, LlmError, OutputValidationError, ProviderError
from llmclient.targets.target import Target


class Plan(msgspec.Struct):
    _targets: list[Target]
    _retries: int
    _front: list[Target]  # The next is last.
    _retried: tuple[Target, ...] = ()  # A target is here once for each retry that it has had.
    _back: tuple[Target, ...] = ()
    _errors: dict[Target, LlmError] = {}
    _ready: dict[Target, float | None] = {}  # Those worth another round, and when they said so.

    @staticmethod
    def of(targets: list[Target], retries: int) -> "Plan":
        return Plan(targets, retries, targets[::-1])

    def next(self, last_resort: bool) -> tuple[Target, bool] | None:
        """The next target of this round, and whether it comes from the back of the chain."""
        if self._front:
            return self._front.pop(), False
        if not (last_resort and self._back):
            return None
        target, self._back = self._back[0], self._back[1:]
        return target, True

    def has_next(self) -> bool:
        return bool(self._front)

    def defer(self, target: Target) -> None:
        self._back += (target,)

    def ask_next(self, target: Target) -> None:
        self._front.append(target)

    def put_back(self, target: Target) -> None:
        """Return a target to its own place in this round."""
        self._front = sorted([*self._front, target], key=self._targets.index, reverse=True)

    def failed(
        self, target: Target, error: LlmError, ask_again: AskAgain, now: float, sent: bool = True
    ) -> None:
        if sent or target not in self._errors:  # What a provider said beats why it was later skipped.
            self._errors[target] = error
        if ask_again == "now":  # Without using up a round.
            self._front.append(target)
        elif ask_again == "later":
            wait: float | None = getattr(error, "retry_after", None)
            self._ready[target] = None if wait is None else now + wait

    def next_round(self, now: float, deadline: float) -> float | None:
        """Start another round, and say how long to wait for it. None means that the call has failed.

        A target that asked for a longer wait sits the round out, and keeps its retries.
        """
        ready = {t: at for t, at in self._ready.items() if self._retried.count(t) < self._retries}
        if not ready:
            return None
        unhinted = [self._retried.count(target) for target, at in ready.items() if at is None]
        backoff = _backoff(max(unhinted) + 1) if unhinted else math.inf
        wait = min(backoff if at is None else _after(at - now) for at in ready.values())
        if now + wait >= deadline:
            return None
        times = {target: now + backoff if at is None else at for target, at in ready.items()}
        self._ready = {target: at for target, at in times.items() if at > now + wait}
        self._front = [t for t in reversed(self._targets) if t in ready and t not in self._ready]
        self._retried += tuple(self._front)
        return wait

    def error(self) -> LlmError:
        errors = [self._errors[target] for target in self._targets if target in self._errors]
        failures = [error for error in errors if isinstance(error, ProviderError)]
        invalid = [error for error in errors if isinstance(error, OutputValidationError)]
        if invalid:
            return invalid[-1]
        return errors[0] if len(errors) == 1 else AllProvidersFailedError(failures)


def _after(seconds: float) -> float:
    """A little longer than asked, so that callers do not all return at once."""
    return max(0, seconds) * random.uniform(1, 1.1) + 0.005


def _backoff(retry: int) -> float:
    """The wait before a target's nth retry."""
    return next(itertools.islice(_backoffs(), retry - 1, None))


def _backoffs() -> Iterator[float]:
    """Waits that start at 0.25-0.5 s, and double up to 4-8 s.

    tenacity counts the attempts and works out each wait. The plan does no I/O, so `sleep` only notes it.
    """
    import tenacity

    waits: list[float] = []
    strategy = tenacity.wait_exponential(0.25, max=4) + tenacity.wait_random_exponential(0.25, max=4)
    for attempt in tenacity.Retrying(wait=strategy, sleep=waits.append, retry=tenacity.retry_always):
        with attempt:
            pass
        if waits:
            yield float(waits.pop())
