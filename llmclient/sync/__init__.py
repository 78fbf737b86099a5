"""The blocking client: the async one, driven from threads that block."""

from llmclient.sync.client import SyncLlmClient
from llmclient.sync.stream import SyncStream

__all__ = ["SyncLlmClient", "SyncStream"]
