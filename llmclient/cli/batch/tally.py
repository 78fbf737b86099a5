"""How far a batch has come: a bar on a terminal, and a last line anywhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal

from llmclient import Attempt
from llmclient.cli import terminal


class Tally:
    def __init__(self, total: int, earlier: int) -> None:
        self.total, self.earlier = total, earlier
        self.answered = self.failed = 0
        self.incomplete = 0  # Answers that were cut at the token limit, or refused.
        self._first_failure: tuple[int, str] | None = None
        self._spent = Decimal(0)
        self._unpriced = False
        self._advance: Callable[[], None] = lambda: None

    def add(self, line: int, attempts: tuple[Attempt, ...], error: Exception | None) -> None:
        if error is None:
            self.answered += 1
        else:
            self.failed += 1
            failure = (line, terminal.one_line(error))
            self._first_failure = min(self._first_failure or failure, failure)
        for cost in [attempt.cost for attempt in attempts]:
            self._spent += cost or 0
            self._unpriced |= cost is None
        self._advance()

    def counts(self) -> str:
        earlier = f" ({self.earlier:,} by an earlier run)" if self.earlier else ""
        return f"{self.earlier + self.answered:,} of {self.total:,} answered{earlier}{self._details()}"

    def summary(self) -> str:
        text = self.counts()
        if self._first_failure is not None:
            text += "; line {}: {}".format(*self._first_failure)
        return text

    def _details(self) -> str:
        failed = f", {self.failed:,} failed" if self.failed else ""
        spent = f", {'at least ' if self._unpriced else ''}${self._spent:.4f}" if self._spent else ""
        incomplete = f", {self.incomplete:,} cut short or refused" if self.incomplete else ""
        return incomplete + failed + spent

    @contextlib.contextmanager
    def bar(self) -> Iterator[None]:
        from rich import progress

        with progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=terminal.console(sys.stderr),
            transient=True,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task("", total=self.total, completed=self.earlier)
            self._advance = lambda: bar.update(task, advance=1, description=self._details()[2:])
            yield
