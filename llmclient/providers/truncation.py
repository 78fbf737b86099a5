"""Telling from a reply's usage that the server cut the prompt to fit, as Ollama's `/v1` routes do."""

import re

from llmclient.core.errors import ContextLengthError
from llmclient.core.response import Usage
from llmclient.providers.request import Request

_CJK = "\u3040-\u9fff\uac00-\ud7af"
# Tokenizers split text at least this finely: at words, at three digits and at four CJK characters.
_AT_LEAST_A_TOKEN = re.compile(rf"[{_CJK}]{{1,4}}|\d{{1,3}}|[^\s\d!-&(-@\[-`{{-~{_CJK}]+")
_OLLAMA = re.compile(r"fp_ollama|resp_\d{1,6}|msg_[0-9a-f]{24}")  # Its fingerprint, and its ids.
_SMALLEST_WINDOW = 64  # A lower count is a placeholder, from a server that does not count.
_SMALLEST_USUAL_WINDOW = 2048


def check_prompt_was_read(request: Request, usage: Usage, server_mark: str | None) -> None:
    """Raises `ContextLengthError` if the server counted fewer tokens than the prompt can possibly have."""
    read = usage.input_tokens or 0
    # Most text has about four bytes to a token, so a smaller body is not worth counting.
    if read < _SMALLEST_WINDOW or request.size < 4 * read:
        return
    text = "\n".join([request.system, *[message.text for message in request.messages]])
    least = _AT_LEAST_A_TOKEN.subn("", text)[1]
    fills_window = request.is_one_prompt and read >= _SMALLEST_USUAL_WINDOW and read.bit_count() == 1
    # Another server may only be estimating, so it takes a wider gap to show a cut.
    if least > (read if fills_window or _OLLAMA.fullmatch(server_mark or "") else 2 * read):
        raise ContextLengthError(
            f"the server cut the prompt: it read {read} tokens of at least {least}. "
            "Give the model a larger context window, or send less",
            code="prompt_truncated",
        )
