"""A progress bar on stderr, with the failures and the spend so far."""

from collections.abc import Iterable
from decimal import Decimal

from tqdm import tqdm

from llmclient.core.response import Attempt


class Progress:
    def __init__(self, total: int | None) -> None:
        self._failed = 0
        self._spent = Decimal(0)
        self._unpriced = False
        self._bar = tqdm(total=total, unit=" prompts", postfix=self._summary(), miniters=1)

    def add(self, attempts: Iterable[Attempt], failed: bool) -> None:
        self._failed += failed
        for attempt in attempts:
            if (cost := attempt.cost) is None:
                self._unpriced = True
            else:
                self._spent += cost
        self._bar.set_postfix_str(self._summary(), refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()

    def _summary(self) -> str:
        if self._unpriced and not self._spent:
            return f"{self._failed} failed, cost unknown"
        return f"{self._failed} failed, {'at least ' if self._unpriced else ''}${self._spent:.4f}"
