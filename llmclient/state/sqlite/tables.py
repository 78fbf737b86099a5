"""The stored format, and the steps that load rows, apply the shared rules and save the rows again.

Times are Unix seconds, because no other clock means the same after a reboot.
"""

import sqlite3
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from llmclient.database import Layout
from llmclient.state import breaker
from llmclient.state.breaker import Circuit, Transition
from llmclient.state.interface import (
    HOLD_SECONDS,
    Account,
    AttemptResult,
    AttemptScope,
    Charge,
    Denial,
    Meter,
    Permit,
    Quote,
    TenantBudget,
)
from llmclient.state.limits import WINDOW, bounded_tokens, check_budget, check_hold, check_limits, period_end
from llmclient.state.memory import CircuitTable

_SCHEMA = tuple(
    f"CREATE TABLE {table} WITHOUT ROWID"
    for table in (
        # A record is MessagePack here, since JSON has no infinity. A healthy circuit has no row.
        "circuits (key TEXT PRIMARY KEY, last_active REAL, record BLOB)",
        # A meter's `requests` and `tokens` are the totals of its rows in the next table.
        "meters (key TEXT PRIMARY KEY, in_flight INT, requests INT, tokens INT, used_at REAL)",
        "requests (meter TEXT, began REAL, attempt TEXT, tokens INT, PRIMARY KEY (meter, began, attempt))",
        # A record is JSON here, since SQLite's integers could overflow.
        "accounts (ends REAL, per TEXT, tenant TEXT, record BLOB, PRIMARY KEY (ends, per, tenant))",
        "leases (worker TEXT, attempt TEXT, expires REAL, record BLOB, PRIMARY KEY (worker, attempt))",
        # The workers that wait for a slot or for room in a budget, and what each needs of the budget.
        "turns (queue TEXT, worker TEXT, since REAL, expires REAL, needs BLOB, PRIMARY KEY (queue, worker))",
    )
)
LAYOUT = Layout(
    "state file",
    b"LLMS",
    1,
    _SCHEMA,
    "restore a backup, or move it away to start every budget afresh",
    page_size=1024,  # Each commit writes whole pages, and rows are small.
    checkpoint_pages=30_000,  # Only for processes that end before their thread has made a checkpoint.
)
_TURN_LASTS = 3.0  # Seconds for which a worker that has stopped asking keeps its place.
_ACCOUNT_KEPT = 86_400  # Seconds after its period, in case the clock is set back.
# A hold is a lease of no worker's. Once it has lapsed or been released, it leaves a mark for its period.
_HELD, _LAPSED, _RELEASED = "held", "lapsed", "released"

AccountKey = tuple[float, str, str]  # The end of the period, its kind, and the tenant.


class Lease(msgspec.Struct, omit_defaults=True):
    """All that an attempt holds, so that another process can release it if this one dies."""

    worker: str
    attempt: str
    began: float
    meters: tuple[str, ...] = ()
    probes: tuple[str, ...] = ()
    account: AccountKey | None = None
    reserved: Charge = Charge()
    charged: Charge = Charge()  # For a hold that has lapsed: what counts as spent until it is released.

    @property
    def is_stored(self) -> bool:
        """An attempt that holds nothing has no row."""
        return bool(self.meters or self.probes or self.account)


class Request(msgspec.Struct):
    """A request to begin an attempt."""

    worker: str
    attempt: str
    scope: AttemptScope
    tokens: int
    quote: Quote | None
    last_resort: bool
    is_waiting: bool  # The call stands in a line, so its worker is given a turn.


class _Usage(msgspec.Struct):
    in_flight: int = 0
    requests: int = 0
    tokens: int = 0
    oldest: float = 0


_encode = msgspec.json.encode
_decode_account = msgspec.json.Decoder(Account).decode
_decode_charge = msgspec.json.Decoder(Charge).decode
_decode_lease = msgspec.json.Decoder(Lease).decode
_decode_circuit = msgspec.msgpack.Decoder(Circuit).decode


def account_key(budget: TenantBudget, now: float) -> AccountKey:
    return period_end(budget.per, now), budget.per, budget.tenant


def _hold_id(key: AccountKey, name: str) -> str:
    return _encode((*key, name)).decode()


def queue_for(scope: AttemptScope, meter: Meter | None) -> str:
    """The name of a meter's queue or, with None, of the budget's."""
    return f"budget:{scope.tenant}" if meter is None else f"limit:{meter.key}"


class Tables:
    """The caller holds a transaction around any step that writes."""

    __slots__ = ("_run",)

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._run = connection.execute

    def circuits(self, scope: AttemptScope, now: float) -> CircuitTable:
        return self._circuits(scope.endpoint, scope.credential, now)

    def account(self, key: AccountKey) -> Account:
        row = self._run(
            "SELECT record FROM accounts WHERE ends = ? AND per = ? AND tenant = ?", key
        ).fetchone()
        return Account(key[0]) if row is None else _decode_account(row[0])

    def take(self, request: Request, now: float, expires: float) -> Permit | Denial:
        """Check health, the budget and the limits, and reserve. A permit's receipt is a `Lease`."""
        scope, tokens = request.scope, bounded_tokens(request.tokens)
        circuits = self.circuits(scope, now)
        if denial := breaker.check_circuits(circuits.of(scope), now, request.last_resort):
            return denial
        lease, allowance = Lease(request.worker, request.attempt, now), 0
        if scope.tenant_budget is not None and request.quote is not None:
            lease.account = account_key(scope.tenant_budget, now)
            account = self.account(lease.account)
            allowed = self._check_budget(request, account, now)
            if isinstance(allowed, Denial):
                return allowed
            allowance, lease.reserved = allowed, request.quote.at(allowed)
        for meter in scope.meters:
            if denial := self._check_meter(request, meter, tokens, now):
                return denial

        if lease.account is not None:
            account.reserve(lease.reserved)
            self._save_account(lease.account, account)
            if request.is_waiting:
                self.leave(request.worker, [queue_for(scope, None)])
        for meter in scope.meters:
            self._occupy(meter, lease, tokens)
            lease.meters += (meter.key,)
        if probes := circuits.start(scope, lease.attempt, now):
            lease.probes = probes
            self._save_circuits(circuits, now)
        if lease.is_stored:
            row = (lease.worker, lease.attempt, expires, _encode(lease))
            self._run("INSERT INTO leases VALUES (?, ?, ?, ?)", row)
        return Permit(scope, lease.probes, lease, allowance)

    def settle(self, permit: Permit, result: AttemptResult, now: float) -> Transition | None:
        lease: Lease = permit.receipt
        if lease.is_stored and self._release(lease):
            self._charge(lease, result.charge)
        elif lease.account is not None:
            # Its process was taken for dead and charged the whole reservation, which is now corrected.
            account = self.account(lease.account)
            account.spent = Charge(*(max(0, n) for n in account.spent.minus(lease.reserved))).plus(
                result.charge
            )
            self._save_account(lease.account, account)
        if result.tokens is not None:
            for key in lease.meters:
                self._recount(key, lease, bounded_tokens(result.tokens))
        circuits = self.circuits(permit.scope, now)
        transition = circuits.end(permit.scope, lease.attempt, result, now)
        self._save_circuits(circuits, now)
        return transition

    def hold(self, budget: TenantBudget, name: str, amount: Charge, now: float) -> float | Denial:
        account = self.account(key := account_key(budget, now))
        if self._find_hold(key, name) is None:
            if denial := check_hold(budget, amount, account, now):
                return denial
            account.reserve(amount)
            self._save_account(key, account)
            lease = Lease(_HELD, _hold_id(key, name), now, account=key, reserved=amount)
            self._save_hold(lease, min(account.ends, now + HOLD_SECONDS))
        return account.ends

    def release(self, budget: TenantBudget, name: str, ends: float, charge: Charge, now: float) -> None:
        key = account_key(budget, now)
        lease = self._find_hold(key, name) or Lease(_HELD, _hold_id(key, name), now, account=key)
        if key[0] == ends and lease.worker != _RELEASED:
            self._release(lease)
            self._charge(lease, charge.minus(lease.charged))
            self._save_hold(Lease(_RELEASED, lease.attempt, now), ends)

    def account_with_holds(self, key: AccountKey) -> Account:
        account, start = self.account(key), _hold_id(key, "").removesuffix('"]')
        query = "SELECT record FROM leases WHERE worker = ? AND attempt BETWEEN ? AND ?"
        for (record,) in self._run(query, (_HELD, start, start + "\U0010ffff")).fetchall():
            account.held = account.held.plus(_decode_lease(record).reserved)
        return account

    def pause(self, scope: AttemptScope, seconds: float, now: float) -> None:
        circuits = self.circuits(scope, now)
        circuits.pause(scope, now + seconds)
        self._save_circuits(circuits, now)

    def renew(self, worker: str, expires: float) -> None:
        self._run("UPDATE leases SET expires = ? WHERE worker = ?", (expires, worker))

    def leave(self, worker: str, queues: Iterable[str]) -> None:
        for queue in queues:
            self._run("DELETE FROM turns WHERE queue = ? AND worker = ?", (queue, worker))

    def reap(self, survivor: str, now: float) -> None:
        """Release what dead processes held."""
        query = "SELECT record FROM leases WHERE expires <= ? AND worker != ?"
        for (record,) in self._run(query, (now, survivor)).fetchall():
            lease = _decode_lease(record)
            self._release(lease)
            self._charge(lease, lease.reserved)  # The provider may have billed all of it.
            if lease.worker == _HELD and lease.account is not None and lease.account[0] > now:
                lapsed = Lease(_LAPSED, lease.attempt, now, account=lease.account, charged=lease.reserved)
                self._save_hold(lapsed, lease.account[0])
            for key in lease.probes:
                circuits = self._circuits(key, key, now)
                for circuit in circuits.values():
                    circuit.end(lease.attempt, breaker.NEUTRAL, now)
                self._save_circuits(circuits, now)

    def sweep(self, now: float) -> None:
        """Delete the rows that no longer decide anything."""
        idle = "FROM meters WHERE in_flight = 0 AND used_at <= ?"
        self._run(f"DELETE FROM requests WHERE meter IN (SELECT key {idle})", (now - WINDOW,))
        self._run(f"DELETE {idle}", (now - WINDOW,))
        self._run("DELETE FROM circuits WHERE last_active < ?", (now - breaker.FORGET_AFTER,))
        self._run("DELETE FROM accounts WHERE ends < ?", (now - _ACCOUNT_KEPT,))
        self._run("DELETE FROM turns WHERE expires <= ?", (now,))

    def _find_hold(self, key: AccountKey, name: str) -> Lease | None:
        query = "SELECT record FROM leases WHERE worker IN (?, ?, ?) AND attempt = ?"
        row = self._run(query, (_HELD, _LAPSED, _RELEASED, _hold_id(key, name))).fetchone()
        return None if row is None else _decode_lease(row[0])

    def _save_hold(self, lease: Lease, expires: float) -> None:
        self._run(
            "INSERT INTO leases VALUES (?, ?, ?, ?)", (lease.worker, lease.attempt, expires, _encode(lease))
        )

    def _circuits(self, one: str, other: str, now: float) -> CircuitTable:
        query = "SELECT key, record FROM circuits WHERE (key = ? OR key = ?) AND last_active >= ?"
        circuits = CircuitTable()
        for key, record in self._run(query, (one, other, now - breaker.FORGET_AFTER)).fetchall():
            circuits[key] = _decode_circuit(record)
        return circuits

    def _save_circuits(self, circuits: CircuitTable, now: float) -> None:
        for key, circuit in circuits.items():
            if circuit.is_blank(now):
                self._run("DELETE FROM circuits WHERE key = ?", (key,))
            else:
                row = (key, circuit.last_active, msgspec.msgpack.encode(circuit))
                self._run("REPLACE INTO circuits VALUES (?, ?, ?)", row)

    def _save_account(self, key: AccountKey, account: Account) -> None:
        self._run("REPLACE INTO accounts VALUES (?, ?, ?, ?)", (*key, _encode(account)))

    def _charge(self, lease: Lease, charge: Charge) -> None:
        if lease.account is not None:
            account = self.account(lease.account)
            account.settle(lease.reserved, charge)
            self._save_account(lease.account, account)

    def _check_budget(self, request: Request, account: Account, now: float) -> int | Denial:
        budget, quote = request.scope.tenant_budget, request.quote
        assert budget is not None and quote is not None
        queue, reserved = queue_for(request.scope, None), account.reserved
        for needs in self._ahead(queue, request.worker, now):
            reserved = reserved.plus(needs)
        allowed = check_budget(budget, quote, account.spent, reserved, account.ends - now)
        if request.is_waiting and isinstance(allowed, Denial) and allowed.reason == "reserved":
            allowance = check_budget(budget, quote, account.spent, Charge(), 0)
            assert isinstance(allowance, int)
            self._join(queue, request.worker, quote.at(allowance), now)
        return allowed

    def _check_meter(self, request: Request, meter: Meter, tokens: int, now: float) -> Denial | None:
        usage, queue = self._usage(meter.key, now), queue_for(request.scope, meter)
        if meter.limits.concurrency:
            usage = replace(usage, in_flight=usage.in_flight + len(self._ahead(queue, request.worker, now)))
        denial = check_limits(meter, usage, tokens, now)
        if request.is_waiting and denial is not None and denial.reason == "concurrency":
            self._join(queue, request.worker, Charge(), now)
        elif request.is_waiting:
            self.leave(request.worker, [queue])
        return denial

    def _ahead(self, queue: str, worker: str, now: float) -> list[Charge]:
        """What the workers in front of this one need.

        Room is kept for them. Otherwise the process that frees a slot would always be first to take it.
        """
        query = "SELECT worker, needs FROM turns WHERE queue = ? AND expires > ? ORDER BY since"
        ahead = []
        for other, needs in self._run(query, (queue, now)).fetchall():
            if other == worker:
                break
            ahead.append(_decode_charge(needs))
        return ahead

    def _join(self, queue: str, worker: str, needs: Charge, now: float) -> None:
        query = "SELECT since, expires FROM turns WHERE queue = ? AND worker = ? AND expires > ?"
        since, expires = self._run(query, (queue, worker, now)).fetchone() or (now, now)
        if expires - now < _TURN_LASTS * 0.75:  # Most requests of a waiting call then write nothing.
            row = (queue, worker, since, now + _TURN_LASTS, _encode(needs))
            self._run("REPLACE INTO turns VALUES (?, ?, ?, ?, ?)", row)

    def _usage(self, key: str, now: float) -> _Usage:
        """A meter's usage, after the requests that have left its window are dropped."""
        oldest = "SELECT min(began) FROM requests WHERE meter = :key"
        query = f"SELECT in_flight, requests, tokens, ({oldest}) FROM meters WHERE key = :key"
        usage = _Usage(*self._run(query, {"key": key}).fetchone() or ())
        if usage.requests and usage.oldest <= now - WINDOW:
            old, values = "FROM requests WHERE meter = ? AND began <= ?", (key, now - WINDOW)
            count, tokens = self._run(f"SELECT count(*), sum(tokens) {old}", values).fetchone()
            self._run(f"DELETE {old}", values)
            update = "UPDATE meters SET requests = requests - ?, tokens = tokens - ? WHERE key = ?"
            self._run(update, (count, tokens, key))
            usage = _Usage(*self._run(query, {"key": key}).fetchone())
        return usage

    def _occupy(self, meter: Meter, lease: Lease, tokens: int) -> None:
        is_counted = bool(meter.limits.requests_per_minute or meter.limits.tokens_per_minute)
        if is_counted:
            row = (meter.key, lease.began, lease.attempt, tokens)
            self._run("INSERT INTO requests VALUES (?, ?, ?, ?)", row)
        self._run(
            "INSERT INTO meters VALUES (?, 1, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET "
            "in_flight = in_flight + 1, requests = requests + excluded.requests, "
            "tokens = tokens + excluded.tokens, used_at = excluded.used_at",
            (meter.key, int(is_counted), tokens if is_counted else 0, lease.began),
        )

    def _recount(self, key: str, lease: Lease, tokens: int) -> None:
        """Replace a request's estimate with its real count, if it is still in the window."""
        where, request = "WHERE meter = ? AND began = ? AND attempt = ?", (key, lease.began, lease.attempt)
        if row := self._run(f"SELECT tokens FROM requests {where}", request).fetchone():
            self._run(f"UPDATE requests SET tokens = ? {where}", (tokens, *request))
            self._run("UPDATE meters SET tokens = tokens + ? WHERE key = ?", (tokens - row[0], key))

    def _release(self, lease: Lease) -> bool:
        """Free a lease's slots. Returns False if another process has already done so."""
        query = "DELETE FROM leases WHERE worker = ? AND attempt = ?"
        if not self._run(query, (lease.worker, lease.attempt)).rowcount:
            return False
        for key in lease.meters:
            self._run("UPDATE meters SET in_flight = in_flight - 1 WHERE key = ?", (key,))
        return True
