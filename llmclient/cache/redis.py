"""The response cache's store in Redis."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from llmclient.extras import needs_extra

with needs_extra("redis", "A ResponseCache in Redis"):
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

from llmclient.state.redis.connection import Address

# The braces keep every key on one node of a cluster, where one script can reach them all.
_PREFIX = "llmclient:{cache}:1:"
_SECONDS = 1.0

# KEYS: a sorted set of the entries by time of writing, a hash of their sizes, and the entries.
# ARGV: milliseconds to live, the most bytes, and the entries' values.
_PUT = """
local order, sizes, ttl, most = KEYS[1], KEYS[2], tonumber(ARGV[1]), tonumber(ARGV[2])
local clock = redis.call('TIME')
local total = tonumber(redis.call('HGET', sizes, 'total') or 0)
for i = 3, #KEYS do
  local size = #KEYS[i] + #ARGV[i]
  total = total + size - tonumber(redis.call('HGET', sizes, KEYS[i]) or 0)
  redis.call('SET', KEYS[i], ARGV[i], 'PX', ARGV[1])
  redis.call('HSET', sizes, KEYS[i], size)
  redis.call('ZADD', order, clock[1] + clock[2] / 1e6, KEYS[i])
end
while total > most do
  local oldest = redis.call('ZPOPMIN', order)[1]
  if not oldest then  -- Redis has evicted the order, so the sizes describe nothing that can be found.
    redis.call('DEL', sizes)
    total = 0
    break
  end
  total = total - tonumber(redis.call('HGET', sizes, oldest) or 0)
  redis.call('HDEL', sizes, oldest)
  redis.call('DEL', oldest)
end
redis.call('HSET', sizes, 'total', total)
for _, key in ipairs({order, sizes}) do
  if redis.call('PTTL', key) < ttl then redis.call('PEXPIRE', key, ARGV[1]) end
end
"""


class RedisStore:
    threads = 8

    def __init__(self, url: str) -> None:
        address = Address(url, "ResponseCache")
        self.place, self._url = address.place, address.url

    def get(self, keys: Sequence[str]) -> Mapping[str, bytes]:
        values = self._server.mget([_PREFIX + key for key in keys])
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    def put(self, entries: Mapping[str, bytes], ttl: float, max_bytes: int) -> None:
        keys = [_PREFIX + key for key in ("order", "sizes", *entries)]
        self._server.eval(_PUT, len(keys), *keys, max(1, int(ttl * 1000)), max_bytes, *entries.values())

    @functools.cached_property
    def _server(self) -> Any:
        options: dict[str, Any] = {"socket_timeout": _SECONDS, "socket_connect_timeout": _SECONDS}
        server = redis.Redis.from_url(
            self._url, retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)), **options
        )
        try:
            server.execute_command("CLUSTER", "SLOTS")  # type: ignore[no-untyped-call]
        except redis.ResponseError:  # It is no cluster.
            return server
        server.close()
        return redis.RedisCluster.from_url(self._url, **options)
