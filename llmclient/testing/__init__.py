"""A scripted provider for your own tests. Its calls take the real chain, with no socket."""

from llmclient.testing.provider import FakeProvider, FakeRequest
from llmclient.testing.script import Entry, Finish, ScriptExhausted

__all__ = ["Entry", "FakeProvider", "FakeRequest", "Finish", "ScriptExhausted"]
