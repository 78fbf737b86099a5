"""The circuit breaker's rules, apart from where its records are stored.

An attempt passes through two circuits: its endpoint's, and its credential's at that endpoint. A failure
counts against the one that is to blame, and a success closes both. Each circuit is in one of three states:

    State       `rest_until`    Attempts                    Leaves the state when
    closed      None            All go                      Enough fail in a row: open
    open        In the future   Only a last resort goes     The rest ends: half-open. One succeeds: closed
    half-open   In the past     One goes, as the probe      The probe fails: open. One succeeds: closed

Users see an open circuit as "resting" and a half-open one as "probing". In any state a provider can also
ask for a wait, with a Retry-After (`held_until`) or with rate-limit headers that say that nothing is left
(`spent_until`). A success does not end such a wait, and a last resort does not skip it.

Nothing here reads a clock, takes a lock or does I/O. A store loads the two circuits, calls these rules and
saves the circuits, all in one atomic step. Times and durations may be in any one unit.
"""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec

from llmclient.state.interface import AttemptResult, AttemptScope, Denial, HealthStatus, log

FORGET_AFTER = 600  # A store may drop a circuit this many seconds after its `last_active`.
NEVER = -math.inf


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the end of an attempt means for one circuit."""

    kind: Literal["success", "failure", "neutral"]
    hold: float = 0  # The provider asked for a wait of this length.
    rest: float | None = None  # How long the circuit stays open. With None it never opens.
    threshold: int = 1  # This many failures in a row open it.


SUCCESS, NEUTRAL = Outcome("success"), Outcome("neutral")


class Transition(msgspec.Struct, frozen=True):
    """A circuit has opened or closed."""

    opened: bool
    failures: int = 0

    def log(self, scope: AttemptScope) -> None:
        if not self.opened:
            log.info("%s has recovered", scope.label)
        elif scope.breaker is not None:
            message = "%s rests for %g s after %d failure(s) in a row"
            log.warning(message, scope.label, scope.breaker.rest, self.failures)


class Circuit(msgspec.Struct):
    """The health of one endpoint or credential. A store need not keep one that `is_blank`."""

    failures: int = 0
    failed_at: float = NEVER
    rest_until: float | None = None
    held_until: float = NEVER
    spent_until: float = NEVER
    probe: str = ""  # The id of the attempt that is probing.
    probe_until: float = NEVER  # Another attempt may probe after this, in case that one's process has died.

    @property
    def last_active(self) -> float:
        rest_until = NEVER if self.rest_until is None else self.rest_until
        return max(self.failed_at, rest_until, self.held_until, self.spent_until, self.probe_until)

    def is_blank(self, now: float) -> bool:
        waits_until = max(self.held_until, self.spent_until, self.probe_until)
        return not self.failures and self.rest_until is None and waits_until <= now

    def needs_probe(self, now: float) -> bool:
        return self.rest_until is not None and max(self.rest_until, self.probe_until) <= now

    def start(self, attempt: str, now: float, until: float) -> bool:
        """Make an attempt the probe if the circuit needs one, and say whether it did."""
        if not self.needs_probe(now):
            return False
        self.probe, self.probe_until = attempt, until
        return True

    def renew(self, attempt: str, until: float) -> None:
        """Extend an attempt's time as the probe, if it is the probe."""
        if self.probe == attempt:
            self.probe_until = until

    def end(self, attempt: str, outcome: Outcome, now: float) -> Transition | None:
        """Record how an attempt ended. A failed probe prolongs a rest, which is not a transition."""
        was_probe, was_closed = self.probe == attempt, self.rest_until is None
        if was_probe:
            self.probe, self.probe_until = "", NEVER
        if outcome.hold:
            self.held_until = max(self.held_until, now + outcome.hold)
        if outcome.kind == "success":
            self.failures, self.rest_until = 0, None
            return None if was_closed else Transition(opened=False)
        if outcome.kind == "failure":
            self.failures += 1
            self.failed_at = now
            if outcome.rest is not None and was_probe:
                self.rest_until = now + outcome.rest
            elif outcome.rest is not None and was_closed and self.failures >= outcome.threshold:
                self.rest_until = now + outcome.rest
                return Transition(opened=True, failures=self.failures)
        return None


def outcomes(scope: AttemptScope, result: AttemptResult) -> tuple[Outcome, Outcome]:
    """What a result means for the endpoint's circuit and for the credential's, in seconds."""
    if result.verdict == "healthy":
        return SUCCESS, SUCCESS
    if result.verdict == "neutral":
        return NEUTRAL, NEUTRAL
    if scope.breaker is None:
        failure = Outcome("failure", result.hold or 0)
    else:
        threshold = 1 if result.rest_now else scope.breaker.failures
        failure = Outcome("failure", result.hold or 0, scope.breaker.rest, threshold)
    return (failure, NEUTRAL) if result.verdict == "endpoint" else (NEUTRAL, failure)


def check_circuits(
    circuits: Sequence[Circuit], now: float, last_resort: bool, attempt: str | None = None
) -> Denial | None:
    """Why an attempt may not go now, or None if it may. Name the `attempt` if it may be a probe already."""
    for circuit in circuits:
        if circuit.held_until > now:
            return Denial("held", max(each.held_until for each in circuits) - now)
    for circuit in circuits:
        may_pass = last_resort or circuit.probe == attempt or circuit.needs_probe(now)
        if circuit.rest_until is not None and not may_pass:
            return Denial("resting", max(0, circuit.rest_until - now))
    for circuit in circuits:
        if circuit.spent_until > now:
            return Denial("spent", max(each.spent_until for each in circuits) - now)
    return None


def standing(circuits: Sequence[Circuit], now: float) -> HealthStatus:
    """What `client.health()` shows for an endpoint's circuit and a credential's together."""
    failures = max((circuit.failures for circuit in circuits), default=0)
    denial = check_circuits(circuits, now, last_resort=False)
    if denial is not None and denial.wait:
        return HealthStatus("resting" if denial.reason == "resting" else "held", failures, denial.wait)
    is_closed = all(circuit.rest_until is None for circuit in circuits)
    return HealthStatus("healthy" if is_closed else "probing", failures)
