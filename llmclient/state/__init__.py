"""What calls share: health, limits and budgets, in memory or in Redis.

interface.py    The `State` protocol and its values. Start here.
breaker.py      The rules of the circuit breaker.
limits.py       The rules of rate limits, concurrency limits and budgets.
memory.py       The state of one process.
redis/          The state that many processes share.
waiting.py      The queues in which a process's calls wait for room.
"""
