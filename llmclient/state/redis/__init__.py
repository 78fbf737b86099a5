"""Health, limits and budgets that many processes share through Redis.

Each process is a worker. It talks to Redis through one Lua script, which takes a batch and runs atomically.
A batch holds the worker's updates (attempts that ended, leases to renew) and then its requests to begin
attempts. Calls that run at once share a batch, and no call waits for its own update to be sent.

Limits and budgets are counters that the script checks and reserves. The breaker runs only in Python: Redis
keeps each circuit's record and a log of events, and every worker replays the log to the same result.

state.py        `RedisState`, the public class.
worker.py       What a process holds, owes and last saw, and how it carries on in an outage. It does no I/O.
protocol.py     The keys, the messages to and from the script, and the replay of a circuit's log.
connection.py   The I/O: one sender for each event loop, over redis-py.
lua/            The script. Start at main.lua.
"""

from llmclient.extras import needs_extra

with needs_extra("redis", "RedisState"):
    from llmclient.state.redis.state import RedisState

__all__ = ["RedisState"]
