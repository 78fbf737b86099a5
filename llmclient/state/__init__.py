"""What calls share: health, limits and budgets, in memory, in a file or in Redis.

interface.py    The `State` protocol and its values. Start here.
breaker.py      The rules of the circuit breaker.
limits.py       The rules of rate limits, concurrency limits and budgets.
memory.py       The state of one process.
sqlite/         The state that one machine's processes share.
redis/          The state that many machines share.
waiting.py      The queues in which a process's calls wait for room.
"""
