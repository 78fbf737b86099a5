"""Health, limits and budgets that one machine's processes share through a SQLite file.

A transaction takes microseconds, which is less than a trip to another thread, so it runs on the caller's
thread. It never waits for the file's lock: a call that finds the file busy sleeps on its loop and tries
again, and the end of an attempt is queued for the next transaction.

state.py    `SqliteState`, the public class: what a process holds and owes, and its background thread.
tables.py   The stored format, and the transactions that apply breaker.py and limits.py to it.
"""

from llmclient.state.sqlite.state import SqliteState

__all__ = ["SqliteState"]
