"""A progress bar on stderr, with the failures and the spend so far."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from llmclient.core.response import Attempt


class Spend:
    """The running cost of many calls. As text, it says "at least" if some attempt had no known price."""

    def __init__(self) -> None:
        self.dollars = Decimal(0)
        self.has_unpriced = False

    def add(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            if (cost := attempt.cost) is None:
                self.has_unpriced = True
            else:
                self.dollars += cost

    def __str__(self) -> str:
        if self.has_unpriced and not self.dollars:
            return "cost unknown"
        return f"{'at least ' if self.has_unpriced else ''}${self.dollars:.4f}"


class Progress:
    """The bar that `generate_many(progress=True)` shows. It counts the prompts that are done."""

    def __init__(self, total: int | None, **options: Any) -> None:
        """The options are tqdm's."""
        from tqdm import tqdm

        self._failed = 0
        self._queued: int | None = None  # Only a job that uses vendors' batches has this.
        self._spend = Spend()
        self._bar = tqdm(total=total, unit=" prompts", miniters=1, postfix=self._summary(), **options)

    def add(self, attempts: Iterable[Attempt], failed: bool) -> None:
        self._failed += failed
        self._spend.add(attempts)
        self._bar.set_postfix_str(self._summary(), refresh=False)
        self._bar.update()

    def show_queued(self, count: int, total: int | None) -> None:
        """`count` prompts are in vendors' batches. `total` is for a bar that was opened without one."""
        self._queued = count
        self._bar.total = self._bar.total or total
        self._bar.set_postfix_str(self._summary())

    def close(self) -> None:
        self._bar.close()

    def _summary(self) -> str:
        queued = "" if self._queued is None else f"{self._queued} queued, "
        return f"{queued}{self._failed} failed, {self._spend}"
