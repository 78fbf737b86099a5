"""What any reply says of itself, whatever was asked: its usage, its cost and how far it has come."""

import re
from collections.abc import Iterable
from decimal import Decimal

from llmclient.core.events import Event
from llmclient.core.response import NO_USAGE, Usage
from llmclient.errors import ContextLengthError

_TIERS = {"standard": "default", "on_demand": "default", "performance": "priority"}
_NO_TIER = ("", "auto", "unspecified", "traffic_type_unspecified")  # A stream's first event repeats "auto".


class ReplyReport:
    """A decoder fills this in, and the chain reads it."""

    request_id: str | None = None
    cost: Decimal | None = None  # In dollars, if the reply says what was billed.
    hour_write_tokens = 0  # Those of the cache writes that are kept for an hour, at a higher price.
    service_tier: str | None = None
    is_final = False  # The provider has had its last word, so `usage` is all that the attempt used.

    def __init__(self) -> None:
        self.usage = NO_USAGE
        self.model: str | None = None
        self.events: list[Event] = []  # Those that the chain has not yet taken.
        self.progressed = False  # Something other than a keep-alive has come since the chain last looked.
        self.has_content = False  # Some event is content, and so commits a stream to this provider.

    def served_at(self, tier: object) -> None:
        """Note the service tier that the reply names, under the name that a call would ask for."""
        if isinstance(tier, str) and (name := tier.lower().removeprefix("on_demand_")) not in _NO_TIER:
            self.service_tier = _TIERS.get(name, name)

    def received_bytes(self) -> int:
        """The size of the answer so far, by which an attempt that ends early is charged."""
        return 0


_CJK = "\u3040-\u9fff\uac00-\ud7af"
# Tokenizers split text at least this finely: at words, at three digits and at four CJK characters.
_AT_LEAST_A_TOKEN = re.compile(rf"[{_CJK}]{{1,4}}|\d{{1,3}}|[^\s\d!-&(-@\[-`{{-~{_CJK}]+")
_OLLAMA = re.compile(r"fp_ollama|resp_\d{1,6}|msg_[0-9a-f]{24}")  # Its fingerprint, and its ids.
_SMALLEST_WINDOW = 64  # A lower count is a placeholder, from a server that does not count.
_SMALLEST_USUAL_WINDOW = 2048


def check_prompt_was_read(
    texts: Iterable[str],
    body_size: int,
    usage: Usage,
    server_mark: str | None = None,
    is_one_prompt: bool = True,
) -> None:
    """Raises `ContextLengthError` if the server counted fewer tokens than the prompt can possibly have.

    Ollama's `/v1` routes cut a long prompt and say nothing. `server_mark` is the reply's fingerprint or id.
    """
    read = usage.input_tokens or 0
    # Most text has about four bytes to a token, so a smaller body is not worth counting.
    if read < _SMALLEST_WINDOW or body_size < 4 * read:
        return
    text = "\n".join(texts)
    least = _AT_LEAST_A_TOKEN.subn("", text)[1]
    fills_window = is_one_prompt and read >= _SMALLEST_USUAL_WINDOW and read.bit_count() == 1
    # Another server may only be estimating, so it takes a wider gap to show a cut.
    if least > (read if fills_window or _OLLAMA.fullmatch(server_mark or "") else 2 * read):
        raise ContextLengthError(
            f"the server cut the prompt: it read {read} tokens of at least {least}. "
            "Give the model a larger context window, or send less",
            code="prompt_truncated",
        )
