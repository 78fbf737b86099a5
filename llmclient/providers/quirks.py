"""What an endpoint or a model takes, as data.

The wire format's quirks are overridden by the vendor's, those by the model's, and those by `quirks=`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

LateSystem: TypeAlias = Literal["user", "native", "hoist"]


class Quirks(TypedDict, total=False):
    """Pass any of these as an adapter's `quirks=`. Patterns are regular expressions, matched in full."""

    # Conversation
    late_system: LateSystem
    native_system: Literal["anywhere", "after_user", "nowhere"]  # Where a late system message is legal.
    alternate: bool  # Neighbouring turns of one role must be joined.
    user_first: Literal["never", "before_calls", "always"]  # When a conversation must open with the user.
    names: bool  # A message may carry a name.
    cache_marks: bool  # Chat format only: parts take `cache_control`.

    # Settings
    fields: Mapping[str, str]  # Each setting's field on the wire; dots nest. One not listed is left out.
    refuses: Sequence[str]  # Settings to leave out.
    refuses_while_reasoning: Sequence[str]
    one_sampler: bool  # `temperature` and `top_p` cannot both be set.
    max_temperature: float
    max_stops: int
    least_tokens: int  # The range of `max_tokens`.
    most_tokens: int
    body: Mapping[str, Any]  # Sent with every request.
    stream_body: Mapping[str, Any]  # Sent with every streamed request.

    # Reasoning
    reasoning: Mapping[str, Mapping[str, Any]]  # What each level adds to the body.
    reasons: Literal["if_asked", "by_default", "always"]
    replay: bool  # Send its own signatures back.
    binds_prefix: bool  # A signature holds only after the same system text, tools and turns.
    reasoning_field: str  # Chat format only: a field that every tool-calling turn must have.

    # Tools
    tools: Literal["yes", "no", "unless_reasoning"]
    tool_choice: Literal["yes", "no", "unforced", "unforced_while_reasoning"]
    tool_refs: bool  # Tool schemas may hold `$ref`.
    strict_tools: bool
    call_id: str  # A pattern.
    error_flag: bool  # A tool result can be marked as an error.

    # Typed output
    schema: Literal["native", "prompt", "both", "json_object"]
    schema_refused: bool  # Set for one call, after the provider has refused its schema.
    schema_with_tools: bool
    schema_with_forced_call: bool
    dialect: Literal["openai", "anthropic", "gemini", "open"]

    # Media
    media: str  # A pattern for the media types that it takes as bytes.
    media_urls: str  # The same for those that it fetches.
    url_schemes: Sequence[str]
    result_media: str  # The same for those that a tool result may hold.
    assistant_media: str  # And for those that an assistant turn may hold.
    file_ids: bool

    # Bedrock's Converse format only
    cache_points: Sequence[str]  # What one may follow: "tools", "system", kinds of block, document formats.
    beside_results: str  # A pattern for the kinds of block that may share a turn with tool results.
    no_calls_body: Mapping[str, Any]  # The model's own way to forbid tool calls.

    # Agent gateways
    context_headers: Mapping[str, str]  # The lower-case header for "tenant", "gateway_skill" and "session".
    content_events: Sequence[str]  # A gateway's own events that commit a stream to it.


DEFAULTS: Quirks = {
    "late_system": "user",
    "native_system": "anywhere",
    "alternate": True,
    "user_first": "never",
    "names": False,
    "cache_marks": False,
    "fields": {name: name for name in ("max_tokens", "temperature", "top_p", "stop", "seed")},
    "refuses": (),
    "refuses_while_reasoning": (),
    "one_sampler": False,
    "max_temperature": 2,
    "max_stops": 1000,
    "least_tokens": 1,
    "most_tokens": 2**31,
    "body": {},
    "stream_body": {},
    "reasoning": {},
    "reasons": "if_asked",
    "replay": True,
    "binds_prefix": False,
    "reasoning_field": "",
    "tools": "no",
    "tool_choice": "yes",
    "tool_refs": True,
    "strict_tools": False,
    "call_id": ".+",
    "error_flag": False,
    "schema": "prompt",
    "schema_refused": False,
    "schema_with_tools": True,
    "schema_with_forced_call": True,
    "dialect": "open",
    "media": "",
    "media_urls": "",
    "url_schemes": ("http", "https"),
    "result_media": "",
    "assistant_media": "",
    "file_ids": False,
    "cache_points": (),
    "beside_results": ".+",
    "no_calls_body": {},
    "context_headers": {},
    "content_events": (),
}

LEVELS = ("low", "medium", "high")
WEB_IMAGES = r"image/(jpeg|png|gif|webp|\*)"
