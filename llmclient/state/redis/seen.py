"""The spending that this process last saw in Redis, kept to put back if Redis loses it.

The caller holds the lock.
"""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterable

from llmclient.state.redis.messages import Batch, Figure, Reply, Spending

MOST_ACCOUNTS = 50_000
MOST_LIVES = 32


class Seen:
    def __init__(self) -> None:
        self._accounts: OrderedDict[str, Spending] = OrderedDict()  # The longest unused comes first.
        self._store: str | None = None
        self.due: OrderedDict[str, None] = OrderedDict()  # Accounts to send, though no call touches them.

    def __bool__(self) -> bool:
        return bool(self._accounts)

    def to_send(self, touched: Iterable[str], most_due: int) -> dict[str, Spending]:
        keys = (*touched, *itertools.islice(self.due, most_due))
        return {key: self._accounts[key] for key in keys if key in self._accounts}

    def learn(self, batch: Batch, reply: Reply) -> bool:
        """Say whether Redis may have lost data since the last reply."""
        accounts, changed = self._accounts, False
        for key in batch.seen:
            self.due.pop(key, None)
        if reply.store is not None:
            changed, self._store = self._store not in (None, reply.store), reply.store
        if changed:
            self.due = OrderedDict.fromkeys(key for key, seen in accounts.items() if seen.ends > reply.now)
        for key, spending in reply.spending.items():
            if spending.lives:
                accounts[key] = _merged(accounts.get(key, spending), spending)
                accounts.move_to_end(key)
        while accounts and (len(accounts) > MOST_ACCOUNTS or next(iter(accounts.values())).ends <= reply.now):
            self.due.pop(accounts.popitem(last=False)[0], None)
        return changed


def _merged(old: Spending, new: Spending) -> Spending:
    """The replies to two loops can come in either order, so the newer one is not simply taken."""
    if old.ends != new.ends:
        old = new = max(old, new, key=lambda spending: spending.ends)
    lives = {**old.lives}
    for born, figure in new.lives.items():
        lives[born] = max(figure, lives.get(born, figure), key=_numbers)
    if len(lives) > MOST_LIVES:  # Those that spent the most are kept.
        lives = dict(heapq.nlargest(MOST_LIVES, lives.items(), key=lambda life: _numbers(life[1])[1:]))
    return Spending(old.per, old.ends, lives)


def _numbers(figure: Figure) -> list[int]:
    return [*map(int, figure)]
