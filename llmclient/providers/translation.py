"""From a call to the bytes that one provider is sent."""

from collections.abc import Mapping
from typing import Any

import msgspec

from llmclient.core.messages import ChatMessage
from llmclient.core.output import Output
from llmclient.core.settings import merge
from llmclient.providers.base import Provider
from llmclient.providers.quirks import Quirks
from llmclient.providers.request import Request
from llmclient.providers.shared.history import adapt_history, check_opening, encode_for_wire
from llmclient.providers.shared.prefix import drop_stale_reasoning
from llmclient.providers.shared.settings import fit_output, fit_settings
from llmclient.providers.shared.system import place_system, put_before_preamble, split_preamble


class Translation(msgspec.Struct, frozen=True, gc=False):
    request: Request
    url: str
    body: bytes
    method: str = "POST"


def translate(
    provider: Provider,
    quirks: Quirks,
    messages: list[ChatMessage],
    settings: Mapping[str, Any],
    output: Output | None,
    stream: bool,
    extra_body: Mapping[str, Any] | None,
) -> Translation:
    request = Request(messages, stream, quirks, provider.issuer)
    leading, rest = split_preamble(messages)
    if leading:
        leading = adapt_history(request, leading)
    request.messages = adapt_history(request, rest)
    place_system(request, leading, settings.get("system"))
    if (identity := settings.get("identity")) and not identity.isspace():
        put_before_preamble(request, identity)
    if request.messages[0].role == "assistant":
        check_opening(request)
    fit_settings(request, settings)
    if output is not None:
        fit_output(request, output)
    if quirks["binds_prefix"]:
        drop_stale_reasoning(request)
    body = provider.body(request)
    if extra_body:
        body = merge(body, extra_body)
    encoded, mended = encode_for_wire(body)
    if mended:
        request.note("surrogate_replaced", "half of a surrogate pair was sent as U+FFFD")
    return Translation(request, provider.address(provider.path(request)), encoded)
