"""Sending a request as the gateway received it, where that is right, and passing on the reply's frames."""

import sys
from collections.abc import Mapping
from typing import Any

from llmclient import codec
from llmclient.core.messages import ChatMessage, Media, ToolResult
from llmclient.core.settings import SETTINGS, merge
from llmclient.core.tools import Tool
from llmclient.core.verbatim import SENT_VERBATIM, FrameEvent, Verbatim
from llmclient.errors import InvalidRequestError, ProviderError, UnsupportedError
from llmclient.providers.base import Provider, translate
from llmclient.providers.decoder import Decoder
from llmclient.providers.report import ReplyReport
from llmclient.translate.quirks import Quirks
from llmclient.translate.request import Request, unsupported

# The options that the body spells. The others apply to a verbatim request as to any other.
_IN_THE_BODY = frozenset({*SETTINGS, "output"} - {"max_tokens", "timeout", "extra_body", "headers"})
_STAND_IN = [ChatMessage("user", ".")]
_MOST_NOTES = 100


def translate_received(
    provider: Provider,
    quirks: Quirks,
    messages: list[ChatMessage],
    settings: Mapping[str, Any],
    extra_body: Mapping[str, Any],
    live: bool,
    stream: bool,
    given: Mapping[str, Any],
    was_refused: bool = False,
) -> tuple[Request, dict[str, Any]]:
    """As `translate`, for a call with the option `verbatim`. `given` has the call's own keywords.

    Raises `UnsupportedError` if this provider cannot take it, since another may take it as it was written.
    """
    verbatim: Verbatim = settings["verbatim"]
    is_intact = not verbatim.must_translate and _is_unchanged(verbatim, messages, given)
    if is_intact and not was_refused and _takes_verbatim(provider, quirks, verbatim, settings):
        return _as_written(provider, quirks, verbatim, settings, extra_body, stream)
    if verbatim.untranslatable is not None:
        raise unsupported(f"this in translation: {verbatim.untranslatable}")
    try:
        request, body = translate(provider, quirks, messages, settings, extra_body, live, stream)
    except InvalidRequestError as error:
        raise UnsupportedError(str(error.args[0]), code="unsupported") from None
    request.notes += verbatim.notes
    # The version says how the caller wrote its body, and this one is the client's.
    headers = {name: text for name, text in verbatim.headers.items() if name != "anthropic-version"}
    if is_intact and _speaks(provider, verbatim):
        request.headers = headers
        return request, merge(verbatim.unknown, body)
    for name in (*verbatim.unknown, *headers)[:_MOST_NOTES]:
        request.note("field_dropped", f"{name!r:.80} was left out: it has no translation")
    return request, body


def _is_unchanged(verbatim: Verbatim, messages: list[ChatMessage], given: Mapping[str, Any]) -> bool:
    """Whether the call still says what the body does. A hook that redacts a prompt must not be bypassed."""
    names = _IN_THE_BODY.intersection([*given, *verbatim.options])
    return messages == verbatim.messages and all([given.get(n) == verbatim.options.get(n) for n in names])


def _takes_verbatim(
    provider: Provider, quirks: Quirks, verbatim: Verbatim, settings: Mapping[str, Any]
) -> bool:
    """Whether this provider would do what the body asks, with nothing rewritten or added to the prompt."""
    if not _speaks(provider, verbatim) or provider.issuer in verbatim.issuers or settings.get("identity"):
        return False
    if settings.get("system") and verbatim.messages[0].role != "system":
        return False
    if any([name in settings and name not in verbatim.options for name in ("tools", "output")]):
        return False
    # A budget needs a limit on what the provider's own tools may use, which translation sets.
    # They may also pause the turn, and a caller cannot resume it from a rewritten reply.
    needs_control = settings.get("allowance") is not None or verbatim.is_reply_rewritten
    if needs_control and not all([type(t) is Tool for t in settings.get("tools", ())]):
        return False
    # Translation makes up for these, or passes the provider over.
    lacks_tools = "tools" in settings and quirks["tools"] == "no"
    lacks_schema = "output" in settings and quirks["schema"] not in ("native", "both")
    lacks_stop = "stop" in settings and "stop" in quirks["refuses"]
    return verbatim.untranslatable is not None or not (lacks_tools or lacks_schema or lacks_stop)


def _speaks(provider: Provider, verbatim: Verbatim) -> bool:
    # A model in this process must not be given fields that nobody has read.
    return provider.format == verbatim.format and provider.vendor.name != "local"


def _as_written(
    provider: Provider,
    quirks: Quirks,
    verbatim: Verbatim,
    settings: Mapping[str, Any],
    extra_body: Mapping[str, Any],
    stream: bool,
) -> tuple[Request, dict[str, Any]]:
    """The caller's body, with this provider's model, a token limit that fits, and the operator's defaults."""
    own = {n: value for n, value in settings.items() if n not in _IN_THE_BODY or n not in verbatim.options}
    own.pop("system", None)
    if own.get("cache") and b'"cache_control"' in codec.encode_fixing(verbatim.body)[0]:
        del own["cache"]  # One more mark could be one too many.
    # Translating a stand-in prompt gives all of the body that is the client's to write. A caller that asked
    # for a whole reply gets the provider's own, however long it may be.
    whole: Quirks = {**quirks, "stream_above": sys.maxsize}
    request, ours = translate(provider, whole, _STAND_IN, own, {}, stream=stream)
    request.verbatim, request.headers, request.messages = True, verbatim.headers, list(verbatim.messages)
    request.notes.append(SENT_VERBATIM)
    body = merge({name: ours[name] for name in ours if name not in ("messages", "input")}, verbatim.body)
    for name in quirks["refuses"]:
        if name in verbatim.options and body.pop(quirks["fields"].get(name, ""), None) is not None:
            request.note("setting_dropped", f"{name} was left out: this model does not take it")
    return request, merge(body, extra_body) if extra_body else body


def prompt_bytes(verbatim: Verbatim) -> int:
    """The most text that the request can hold, known or not. Media is estimated by its own rule."""
    parts = [part for message in verbatim.messages for part in message.parts]
    parts += [inner for part in parts if isinstance(part, ToolResult) for inner in part.parts]
    media = [part for part in parts if isinstance(part, Media) and part.kind != "text"]
    return verbatim.size - sum([len(part.data or b"") * 4 // 3 for part in media])


class FrameRelay:
    """A decoder that also gives each frame that it has accepted as an event."""

    ended = False

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    @property
    def report(self) -> ReplyReport:
        return self._decoder.report

    def feed(self, chunk: bytes) -> None:
        events = self.report.events
        start, failure = len(events), None
        try:
            self._decoder.feed(chunk)
        except ProviderError as error:
            failure = error
        frames = self._decoder.take_frames()
        if failure is not None:
            del frames[-1:]  # It states the failure, in words that have not been cleared of secrets.
        events[start:start] = [FrameEvent(name.decode(errors="replace"), data) for name, data in frames]
        self.ended = self._decoder.ended
        if failure is not None:
            raise failure

    def salvage(self) -> bool:
        self.ended = self._decoder.salvage()
        return self.ended
