"""The `local:` provider."""

from typing import Unpack

from llmclient.formats.openai_chat import OpenAIChat
from llmclient.local.engine import LocalEngine
from llmclient.providers.base import ProviderOptions
from llmclient.providers.vendors import Vendor
from llmclient.translate.quirks import CHAT_ONLY

_VENDOR = Vendor(
    "local",
    "openai-chat",
    "http://in-process",
    hosted=False,
    quirks={
        "lacks": CHAT_ONLY,
        "fields": {name: name for name in ("max_tokens", "temperature", "top_p", "stop")},
        "max_stops": 1000,
        "stream_body": {},  # The engine passes every field on, and mistralrs refuses one that it lacks.
        "names": False,
        "reasoning": {},
        "tools": "no",  # A template without tools ignores them and says nothing.
        "dialect": "openai",  # It closes objects. In an open one, a small model goes on inventing keys.
        "media": "",
        "media_urls": "",
        "file_ids": False,
    },
)


class Local(OpenAIChat):
    """A Hugging Face model id or a folder, run in this process. `quantize` is a type such as "Q8_0"."""

    vendor = _VENDOR

    def __init__(
        self, model: str, *, quantize: str | None = None, **options: Unpack[ProviderOptions]
    ) -> None:
        super().__init__(model, **options)
        self.engine = LocalEngine(self.model, quantize)
