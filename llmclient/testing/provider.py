"""The fake provider."""

import uuid
from collections.abc import Iterable
from typing import Any, Unpack

from llmclient.core.settings import WIRE_SETTINGS
from llmclient.providers.base import Provider, ProviderOptions
from llmclient.providers.decoder import Decoder
from llmclient.providers.vendors import VENDORS, Vendor
from llmclient.testing.engine import ScriptedEngine
from llmclient.testing.format import FakeDecoder, FakeRequest, write_request
from llmclient.testing.script import Entry, Script, ScriptExhausted
from llmclient.translate.quirks import DEFAULTS, LEVELS, Quirks
from llmclient.translate.request import Request

# It takes everything as it is, whatever its model is called, so that `requests` shows what was asked.
_QUIRKS: Quirks = {
    **DEFAULTS,
    "late_system": "native",
    "alternate": False,
    "names": True,
    "fields": {name: name for name in (*WIRE_SETTINGS, "parallel_tool_calls")},
    "reasoning": {level: {} for level in ("off", *LEVELS)},
    "tools": "yes",
    "strict_tools": True,
    "error_flag": True,
    "schema": "native",
    "media": ".+",
    "media_urls": ".+",
    "url_schemes": ("http", "https", "gs", "s3"),
    "result_media": ".+",
    "assistant_media": ".+",
    "file_ids": True,
    "cache_marks": True,
    "image_detail": True,
    "plain_tool_schemas": False,
    "think_tag": "",
}


class FakeProvider(Provider):
    """Answers from a script, through the real chain and with no socket.

    Args:
        script: A list or an iterator of entries, one for each request. Anything else is one entry, which
            answers every request. An entry is text, a part, an assistant `ChatMessage`, a dict or a model
            for typed output, an error or its class, seconds to wait, a list of these, or a function from a
            `FakeRequest` to an entry.
        model: With a vendor's name as `name`, the fake has the listed price of that vendor's model.
        options: Those of any adapter, such as `name`, `limits` and `quirks`.
    """

    format = "fake"
    engine: ScriptedEngine

    def __init__(
        self,
        script: "Entry | Iterable[Entry]",
        *,
        model: str = "fake-model",
        **options: Unpack[ProviderOptions],
    ) -> None:
        real = VENDORS.get(options.get("name") or "")
        # An endpoint of its own, or one test's failures would rest the next test's fake.
        url = f"http://{uuid.uuid4().hex[:12]}.invalid"
        vendor = Vendor("fake", self.format, url, hosted=False, price_list=real.priced_as if real else None)
        options["vendor"] = options.get("vendor") or vendor
        options["quirks"] = {**_QUIRKS, **(options.get("quirks") or {})}
        super().__init__(model, **options)
        self.engine = ScriptedEngine(Script(script), self.name)

    @property
    def requests(self) -> list[FakeRequest]:
        """What each attempt asked, in order."""
        return self.engine.requests

    def assert_done(self) -> None:
        """Fail if the script ran out, even where that error was caught, or if a list has entries left."""
        if self.engine.overrun is not None:
            raise ScriptExhausted(self.engine.overrun)
        if unused := self.engine.script.unused:
            raise AssertionError(f"FakeProvider {self.name!r} has not used the last {unused} of its entries")

    def path(self, request: Request) -> str:
        return "/"

    def body(self, request: Request) -> dict[str, Any]:
        return write_request(request)

    def decoder(self, request: Request) -> Decoder:
        return FakeDecoder(request)
