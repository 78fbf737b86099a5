"""A history that ends on the assistant's turn, which the model is to go on with."""

from msgspec.structs import replace

from llmclient.core.messages import ChatMessage, Reasoning, Text
from llmclient.providers.request import Request
from llmclient.providers.shared.settings import is_reasoning
from llmclient.providers.shared.turns import as_content

_GO_ON = "Continue your last answer from exactly where it stopped. Do not repeat any of it."


def fit_prefill(request: Request) -> None:
    *earlier, turn = request.messages
    *others, last = turn.parts
    rule = request.quirks["prefill"]
    # A turn that paused while the provider ran its own tools goes back as it came.
    if rule == "yes" or (isinstance(last, Reasoning) and last.replay and "type" in last.replay.data):
        return
    if rule == "no" or (rule == "trimmed" and (is_reasoning(request) or request.schema is not None)):
        request.note(
            "prefill_asked", "this model takes no last assistant turn, so a user turn asked it to go on"
        )
        request.messages = [*request.messages, ChatMessage("user", _GO_ON)]
    elif rule == "marked":
        request.echo = turn.text
    elif isinstance(last, Text) and (trimmed := last.text.rstrip()) != last.text:
        request.note("prefill_trimmed", "the whitespace that ends the last assistant turn was left out")
        request.echo = last.text.removeprefix(trimmed)
        request.messages = [
            *earlier,
            replace(turn, content=as_content([*others, replace(last, text=trimmed)])),
        ]
