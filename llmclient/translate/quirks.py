"""What an endpoint or a model takes, as data.

The wire format's quirks are overridden by the vendor's, those by the model's, and those by `quirks=`.
But a setting or a level that either the vendor or the model refuses stays refused, unless `quirks=` says not.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, cast, get_args

from llmclient.core.settings import Effort

LateSystem: TypeAlias = Literal["user", "native", "hoist"]


class Quirks(TypedDict, total=False):
    """Pass any of these as an adapter's `quirks=`. Patterns are regular expressions, matched in full."""

    # The calls that it lacks, though its format has them, such as "embed" or "count_tokens".
    lacks: Sequence[str]

    # Conversation
    late_system: LateSystem
    native_system: Literal["anywhere", "after_user", "nowhere"]  # Where a late system message is legal.
    alternate: bool  # Neighbouring turns of one role must be joined.
    user_first: Literal["never", "before_calls", "always"]  # When a conversation must open with the user.
    names: bool  # A message may carry a name.
    cache_marks: bool  # It takes marks that say what to cache.
    # What it does with a last turn that is the assistant's. "trimmed" is Claude's way: it takes one with no
    # whitespace at its end, unless it reasons or has a schema. "marked" is Mistral's `prefix`.
    prefill: Literal["yes", "no", "trimmed", "marked"]
    may_cut_prompt: bool  # It may cut a long prompt and say nothing, so its reported usage is checked.

    # Settings
    fields: Mapping[str, str]  # Each setting's field on the wire; dots nest. One not listed is left out.
    refuses: Sequence[str]  # Settings to leave out.
    refuses_while_reasoning: Sequence[str]
    service_tiers: Mapping[str, str]  # Its name for each tier that it has.
    one_sampler: bool  # `temperature` and `top_p` cannot both be set.
    max_temperature: float
    max_stops: int
    blank_stops: bool  # It takes a stop sequence that is all whitespace.
    least_tokens: int  # The range of `max_tokens`.
    most_tokens: int
    default_tokens: int  # Sent as `max_tokens` when the caller sets none. With 0, nothing is sent.
    default_reasoning_tokens: int  # The same, for a call that reasons.
    room_tokens: int  # Set for one call, after such a default did not fit beside the prompt.
    stream_above: int  # A call with a higher `max_tokens` is streamed on the wire.
    body: Mapping[str, Any]  # Sent with every request.
    stream_body: Mapping[str, Any]  # Sent with every streamed request.
    omits: Sequence[str]  # Fields that the client adds by itself, and that it refuses.

    # Reasoning
    reasoning: Mapping[str, Mapping[str, Any]]  # What each level adds to the body.
    lacks_levels: Sequence[str]  # Those of these levels that it refuses.
    reasons: Literal["if_asked", "by_default", "always"]
    signs_calls: bool  # Chat format only: a tool call needs Google's signature, or its placeholder.
    replay: bool  # Send its own signatures back.
    binds_prefix: bool  # A signature holds only after the same system text, tools and turns.
    reasoning_field: str  # Chat format only: a field that every tool-calling turn must have.
    reasoning_details: bool  # Chat format only: it takes OpenRouter's `reasoning_details` from a dict.
    openai_items: bool  # Responses format only: it takes OpenAI's encrypted reasoning from a dict.
    think_tag: str  # Text in this tag at the start of an answer is reasoning. With "", none is.
    starts_thinking: bool  # Its chat template opens that tag, so a reply may have only the closing one.

    # Tools
    tools: Literal["yes", "no", "unless_reasoning"]
    tool_choice: Literal["yes", "no", "unforced", "unforced_while_reasoning"]
    tool_refs: bool  # Tool schemas may hold `$ref`.
    plain_tool_schemas: bool  # Tool schemas are rewritten without the forms that vendors refuse.
    tool_schema_ids: bool  # They may hold `$schema` and `$id`.
    plain_argument_names: bool  # It takes only letters, digits and `_.-` in an argument's name.
    strict_tools: bool
    call_id: str  # A pattern.
    error_flag: bool  # A tool result can be marked as an error.

    # Tools that the provider runs
    hosted_tools: Mapping[str, Mapping[str, Any]]  # How it spells each one. See translate/hosted.py.
    hosted_formats: str  # The other formats whose `ProviderTool` it takes, with spaces between.
    mixes_tools: bool  # It takes them beside the caller's own.
    searches_billed_once: bool  # It bills one search for a prompt, however many it runs.
    cited_documents: str  # A pattern for the media types of the documents that it cites by itself.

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
    # The most bytes of media in a request: for one part, by a pattern for its type, and under "*" for all.
    inline_bytes: Mapping[str, int]
    uploads: Literal["", "openai", "anthropic", "gemini"]  # Whose files API it has.
    image_detail: bool

    # Bedrock's Converse format only
    cache_points: Sequence[str]  # What one may follow: "tools", "system", kinds of block, document formats.
    cache_ttl: bool  # A cache point may say how long it lasts.
    beside_results: str  # A pattern for the kinds of block that may share a turn with tool results.
    no_calls_body: Mapping[str, Any]  # The model's own way to forbid tool calls.

    # Agent gateways
    context_headers: Mapping[str, str]  # The lower-case header for "tenant", "gateway_skill" and "session".
    content_events: Sequence[str]  # A gateway's own events that commit a stream to it.
    runs_tools: bool  # A request that reached it may have had effects, and is never sent again.


DEFAULTS: Quirks = {
    "lacks": (),
    "late_system": "user",
    "native_system": "anywhere",
    "alternate": True,
    "user_first": "never",
    "names": False,
    "cache_marks": False,
    "prefill": "yes",
    "may_cut_prompt": False,
    "fields": {name: name for name in ("max_tokens", "temperature", "top_p", "stop", "seed")},
    "refuses": (),
    "refuses_while_reasoning": (),
    "service_tiers": {},
    "one_sampler": False,
    "max_temperature": 2,
    "max_stops": 1000,
    "blank_stops": True,
    "least_tokens": 1,
    "most_tokens": 2**31,
    "default_tokens": 0,
    "default_reasoning_tokens": 0,
    "room_tokens": 2**31,
    "stream_above": 2**31,
    "body": {},
    "stream_body": {},
    "omits": (),
    "reasoning": {},
    "lacks_levels": (),
    "reasons": "if_asked",
    "signs_calls": False,
    "replay": True,
    "binds_prefix": False,
    "reasoning_field": "",
    "reasoning_details": False,
    "openai_items": False,
    "think_tag": "think",
    "starts_thinking": False,
    "tools": "no",
    "tool_choice": "yes",
    "tool_refs": True,
    "plain_tool_schemas": True,
    "tool_schema_ids": True,
    "plain_argument_names": False,
    "strict_tools": False,
    "call_id": ".+",
    "error_flag": False,
    "hosted_tools": {},
    "hosted_formats": "",
    "mixes_tools": True,
    "searches_billed_once": False,
    "cited_documents": "",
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
    "inline_bytes": {},
    "uploads": "",
    "image_detail": False,
    "cache_points": (),
    "cache_ttl": False,
    "beside_results": ".+",
    "no_calls_body": {},
    "context_headers": {},
    "content_events": (),
    "runs_tools": False,
}

LEVELS = ("low", "medium", "high")  # Those that nearly every model with levels has.
ALL_LEVELS: tuple[str, ...] = get_args(Effort)[1:]  # From least to most, without "off".
RARE_LEVELS = tuple(level for level in ALL_LEVELS if level not in LEVELS)
PENALTIES = ("frequency_penalty", "presence_penalty")
LOGPROBS = ("logprobs", "top_logprobs")
WEB_IMAGES = r"image/(jpeg|png|gif|webp|\*)"
ALL_MEDIA = "*"  # For `inline_bytes`.
CITED_BY_CLAUDE = "text/plain|application/pdf"
CHAT_ONLY = ("embed", "rerank", "count_tokens", "list_models")  # For `lacks`.


def same_names(*names: str) -> dict[str, str]:
    """For `fields` and `service_tiers`, where the provider's names are ours."""
    return {name: name for name in names}


def layered(*layers: Quirks) -> Quirks:
    """Later layers win, but what one of them refuses stays refused."""
    found: dict[str, Any] = {}
    for layer in layers:
        found.update(layer)
    found["refuses"] = tuple(dict.fromkeys(name for layer in layers for name in layer.get("refuses", ())))
    found["lacks_levels"] = tuple(
        dict.fromkeys(name for layer in layers for name in layer.get("lacks_levels", ()))
    )
    return cast(Quirks, found)
