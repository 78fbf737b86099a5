"""The blocking client: the async one, on an event loop in a background thread."""

from llmclient.sync.client import SyncLlmClient
from llmclient.sync.iterators import SyncStream

__all__ = ["SyncLlmClient", "SyncStream"]
