"""What the lookups share: a request that asks for no answer text, and a reply that is one JSON body."""

import re
from collections.abc import Callable

from llmclient.framing import Framer, WholeBody
from llmclient.providers.decoder import Decoder
from llmclient.providers.draft import Draft
from llmclient.providers.failures import read_failure
from llmclient.translate.request import Request

_LONGEST_ERROR = 65_536
_MAY_BE_FAILURE = re.compile(rb'"(error|base_resp|success)"')  # Gateways send errors under status 200.


class Lookup(Request):
    """Its messages are only the text that is paid for."""

    is_one_prompt = False


class LookupDecoder(Decoder):
    """Gives the whole body to `read`, which may note the usage and the model on the draft."""

    def __init__(self, request: Request, read: Callable[[bytes, Draft], None]) -> None:
        super().__init__(request)
        self._read = read

    def framer(self, head: bytes) -> Framer:
        return WholeBody()

    def on_body(self, data: bytes) -> None:
        is_short = len(data) < _LONGEST_ERROR
        if is_short and _MAY_BE_FAILURE.search(data) and (failure := read_failure(data)):
            raise failure
        try:
            self._read(data, self.draft)
        except LookupError:
            if is_short and (failure := read_failure(data, unanswered=True)):
                raise failure from None
            raise
        self.draft.finish("stop", None)
