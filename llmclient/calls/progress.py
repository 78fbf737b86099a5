"""A progress bar on stderr, with the failures and the spend so far."""

from collections.abc import Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from llmclient.core.response import Attempt

if TYPE_CHECKING:
    from tqdm import tqdm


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


def open_bar(total: int | None, **options: Any) -> "tqdm[Any]":
    """A bar that counts prompts. The options are tqdm's."""
    from tqdm import tqdm

    return tqdm(total=total, unit=" prompts", miniters=1, **options)


class Progress:
    """The bar that `generate_many(progress=True)` shows."""

    def __init__(self, total: int | None) -> None:
        self._failed = 0
        self._spend = Spend()
        self._bar = open_bar(total, postfix=self._summary())

    def add(self, attempts: Iterable[Attempt], failed: bool) -> None:
        self._failed += failed
        self._spend.add(attempts)
        self._bar.set_postfix_str(self._summary(), refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()

    def _summary(self) -> str:
        return f"{self._failed} failed, {self._spend}"
