"""What the tests of this folder run in. tests/real/redis_state runs the same tests on Redis."""

from datetime import UTC, datetime

from llmclient import Breaker, Limits, MemoryState, SqliteState
from llmclient.state.interface import AttemptResult, AttemptScope, Charge, Meter, Permit, Quote, TenantBudget

START = datetime(2028, 2, 28, 23, 55, tzinfo=UTC).timestamp()
HEALTHY, NEUTRAL, DOWN = AttemptResult("healthy"), AttemptResult("neutral"), AttemptResult("endpoint")
BREAKER = Breaker(failures=3, rest=60)


class World:
    """Time stands still until a test moves it. Workers in one process share a state by sharing the object."""

    def __init__(self):
        self.now = START
        self._state = MemoryState(lambda: self.now, lambda: self.now)

    def worker(self):
        return self._state

    async def deliver(self):
        """Let every worker's settlements arrive."""

    async def advance(self, seconds):
        await self.deliver()
        self.now += seconds


class SqliteWorld(World):
    """Each worker has its own connection to one file."""

    def __init__(self, path):
        self.now, self.path, self._workers = START, path, []

    def worker(self, lease=1e8, **options):
        self._workers.append(SqliteState(self.path, lease=lease, clock=lambda: self.now, **options))
        return self._workers[-1]

    async def deliver(self):
        for state in self._workers:
            await state.aclose()


def scope(key="key", breaker=BREAKER, tenant=None, own=None, tenant_budget=None, **limits):
    meters = (Meter(key, Limits(**limits)),) if limits else ()
    if own is not None:
        meters += (Meter(f"tenant.{tenant}", own, own=True),)
    return AttemptScope("acme (model)", "endpoint", key, breaker, meters, key, tenant, tenant_budget)


def budgeted(tokens=None, nanos=None, per="day", tenant="shop", **more):
    return scope(tenant=tenant, tenant_budget=TenantBudget(tenant, per, tokens, nanos), **more)


def fixed(tokens=0, nanos=0):
    """A quote with no answer to allow for."""
    return Quote(tokens, nanos, 0, 0, 0)


def charged(tokens=0, nanos=0):
    return AttemptResult("healthy", tokens, charge=Charge(tokens, nanos))


async def take(state, scope, quote=None, tokens=0, last_resort=False):
    return await state.take(scope, tokens, quote, last_resort)


async def granted(state, scope, quote=None, **more):
    permit = await take(state, scope, quote, **more)
    assert isinstance(permit, Permit), permit
    return permit


async def attempt(state, scope, result, quote=None, times=1, **more):
    for _ in range(times):
        state.settle(await granted(state, scope, quote, **more), result)
