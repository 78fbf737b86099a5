"""From a call to the bytes that one provider is sent."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from llmclient.core.messages import ChatMessage
from llmclient.core.output import Output
from llmclient.core.settings import is_restated, merge
from llmclient.providers.base import Provider
from llmclient.providers.quirks import Quirks
from llmclient.providers.request import Request
from llmclient.providers.shared.history import adapt_history, check_opening, encode_for_wire
from llmclient.providers.shared.prefill import fit_prefill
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
    live: bool = False,
) -> Translation:
    request = Request(messages, stream, quirks, provider.issuer)
    request.live, request.format, request.model = live, provider.format, provider.model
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
    if request.messages[-1].role == "assistant":
        fit_prefill(request)
    if quirks["binds_prefix"]:
        drop_stale_reasoning(request)
    body = provider.body(request)
    if extra_body:
        _note_replaced(request, body, extra_body)
        body = merge(body, extra_body)
    encoded, mended = encode_for_wire(body)
    request.size = len(encoded)
    if mended:
        request.note("surrogate_replaced", "half of a surrogate pair was sent as U+FFFD")
    return Translation(request, provider.address(provider.path(request)), encoded)


def _note_replaced(request: Request, body: dict[str, Any], extra_body: Mapping[str, Any]) -> None:
    """Say where `extra_body` overrides what the caller set. The client's own fields are there to be set."""
    quirks = request.quirks
    for path in _replaced(body, extra_body, ""):
        if request.limit_is_ours and path == quirks["fields"]["max_tokens"]:
            request.limit_is_ours = False
        elif (field := path.partition(".")[0]) not in quirks["body"] and field not in quirks["stream_body"]:
            request.note("setting_replaced", f"extra_body replaced what the call had put in {path}")


def _replaced(body: dict[str, Any], extra: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, new in extra.items():
        old = body.get(key, new)
        if type(old) is dict and type(new) is dict:
            yield from _replaced(old, new, f"{prefix}{key}.")
        elif type(old) in (list, tuple) and type(new) is list:
            if any(item not in new and is_restated(item, new) for item in old):
                yield prefix + key
        elif old != new:
            yield prefix + key
