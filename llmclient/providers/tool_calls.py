"""Making one whole tool call of what a server sent, which may restate the call or its arguments."""

from typing import Any

import msgspec

from llmclient.core import codec
from llmclient.core.messages import ToolCall


def read_call(id: str, name: str, pieces: list[str], cut: bool) -> ToolCall:
    """The call whose arguments came in these pieces. `cut` says that a token limit ended them."""
    raw = "".join(pieces)
    id, name, raw = (text if text.isascii() else codec.mend(text) for text in (id, name, raw))
    if cut and not raw.strip():
        return ToolCall(id, name, None, raw)
    call = ToolCall.parse(id, name, raw)
    # The start of a nested object can look like a restatement, so a call that was cut is never repaired.
    if call.arguments is None and len(pieces) > 1 and not cut:
        repaired = ToolCall.parse(id, name, codec.mend(_without_restatements(pieces)))
        if repaired.arguments is not None:
            return repaired
    return call


def _without_restatements(pieces: list[str]) -> str:
    """Some servers send all so far in each piece, the whole once more, or `{}` to hold a place."""
    if pieces[0].strip() == "{}":
        pieces = pieces[1:]
    *earlier, last = pieces
    before = "".join(earlier)
    if last.startswith(before) or all(map(str.startswith, pieces[1:], earlier)):
        return last
    whole, again = (ToolCall.parse("", "", text).arguments for text in (before, last))
    return before if whole is not None and again in ({}, whole) else before + last


class GivenCalls:
    """The calls of one reply so far."""

    __slots__ = ("_sharing", "ids")

    def __init__(self) -> None:
        self.ids: dict[str, ToolCall] = {}
        self._sharing: dict[str, set[bytes]] = {}  # What was called under each id that came more than once.

    def is_repeat(self, call: ToolCall) -> bool:
        """Whether a call with this id, name and arguments has come before. Two ids make two calls."""
        if call.id not in self.ids:
            return False
        if call.id not in self._sharing:
            self._sharing[call.id] = {_identity(self.ids[call.id])}
        seen, identity = self._sharing[call.id], _identity(call)
        repeated = identity in seen
        seen.add(identity)
        return repeated


def _identity(call: ToolCall) -> bytes:
    arguments = call.raw_arguments if call.arguments is None else exact_arguments(call)
    return msgspec.json.encode(codec.mend((call.name, arguments)), order="sorted", enc_hook=_digits)


def _digits(number: codec.WrittenFloat) -> list[str]:
    return [number.text]


def exact_arguments(call: ToolCall) -> dict[str, Any] | None:
    """The arguments for a request's body, in which their numbers are written with the model's own digits."""
    return call.arguments if call.raw_arguments is None else codec.decode(call.arguments_json, _AS_WRITTEN)


def rename_arguments(call: ToolCall, names: dict[str, str]) -> ToolCall:
    if not call.arguments or names.keys().isdisjoint(call.arguments):
        return call
    written = exact_arguments(call) or {}
    text = codec.to_text({names.get(name, name): value for name, value in written.items()})
    return msgspec.structs.replace(ToolCall.parse(call.id, call.name, text), replay=call.replay)


_AS_WRITTEN = msgspec.json.Decoder(dict[str, Any], float_hook=codec.keep_digits)
