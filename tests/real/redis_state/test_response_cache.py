"""The response cache in Valkey. Its other tests run here too, with a URL in place of the file."""

import pytest

from llmclient import LlmClient, ResponseCache
from tests.cache.test_response_cache import (  # noqa: F401
    client_of,
    test_a_call_can_skip_or_refresh,
    test_an_equal_call_is_free_in_another_client,
    test_embeddings_are_kept_text_by_text,
    test_entries_expire,
    test_equal_calls_share_a_request_whoever_is_cancelled,
    test_the_oldest_entries_make_room,
    test_threads_and_trio_use_one_cache,
)
from tests.real.redis_state.servers import RedisServer
from tests.real.servers import RealServer
from tests.support.calls import until
from tests.support.hooks import CHAT


@pytest.fixture
def location(server):
    return server.url


async def test_damaged_entries_are_misses_and_every_key_expires(serve, server):
    client = LlmClient(CHAT.provider(serve(CHAT.answer("Hello"))), response_cache=ResponseCache(server.url))
    await client.generate("Hi")
    assert all(server.admin.ttl(key) > 0 for key in server.admin.scan_iter())
    (entry,) = server.admin.scan_iter(_type="string")
    server.admin.set(entry, "cos\nsystem\n")
    assert [(await client.generate("Hi")).cached for _ in range(2)] == [False, True]


async def test_a_cluster_serves_it_and_its_death_is_a_miss(serve):
    with RedisServer(
        "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1", "--cluster-port", free_port()
    ) as node:
        node.admin.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        await until(lambda: node.admin.cluster("info")["cluster_state"] == "ok", 20)
        client = LlmClient(CHAT.provider(serve(CHAT.answer("Hello"))), response_cache=ResponseCache(node.url))
        assert [(await client.generate("Hi")).cached for _ in range(2)] == [False, True]
    assert not (await client.generate("Hi")).cached


def free_port():
    return str(RealServer().port)
