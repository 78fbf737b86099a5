"""What a request may be: its size and nesting, and the fields with which it could reach beyond its route.

Unknown fields go on to a provider under the operator's key, so they are screened here, in every format alike.
Each function raises `Refusal`.
"""

import ipaddress
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from llmclient import codec
from llmclient.gateway.refusals import Refusal

MAX_BODY = 32 * 1024 * 1024
MAX_DEPTH = 100
MAX_VALUES = 500_000

_BODY = msgspec.json.Decoder(float_hook=codec.keep_digits)
_STORED = {
    **dict.fromkeys(("previous_response_id", "conversation"), "send the whole conversation in `input`"),
    "prompt": "send the text itself",
    "background": "wait for the answer, or stream it",
    "cached_content": "send the content itself",
}
# Other gateways and self-hosted servers take their endpoint, key, model or template from such fields.
_STEERING = re.compile(
    r"(.*_)?(urls?|uri|endpoint|headers|api_?(key|base|version)|credentials|path|file|fallbacks)"
    r"|(aws|azure|vertex|litellm|mock)_.*|extra_(body|query)|user_config|custom_llm_provider|deployment_id"
    r"|models|model_list|preset|chat_template|mcp_servers|kv_transfer_params|logits_processors",
    re.IGNORECASE,
)
# A call has one answer. No hook, budget or check of completeness would cover the others.
_ANSWER_COUNTS = ("n", "best_of", "n_cmpl", "num_return_sequences", "candidate_count")
# With these, an answer can cost more than was reserved for it.
_UNMETERED = ("n_predict", "num_predict", "max_new_tokens", "speed")
_UNMETERED_TOOL = re.compile(r"advisor|image_generation|x_search|browser_search|:")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_MEDIA_URLS = frozenset(f"{kind}_url" for kind in ("image", "audio", "video", "file", "document"))
_STORED_IDS = frozenset(("file_id", "file_ids", "vector_store_ids", "container", "connector_id"))
_WATCHED = _MEDIA_URLS | _STORED_IDS | {"server_url", "file_data", "url"}
# The caller's own data, whose keys mean nothing to a provider.
_DATA = frozenset(("arguments", "parameters", "input_schema", "input_examples", "schema", "metadata"))
_CITED = frozenset(("annotations", "citations"))
_PUBLIC_NAME = re.compile(
    r"([\w-]+\.)+(?!(localhost|local|localdomain|internal|lan|svc|arpa)$)[a-z][a-z0-9-]+"
)


def too_large() -> Refusal:
    return Refusal(f"The request is over {MAX_BODY // 1024**2} MB.", 413, "request_too_large")


def parse(data: bytes) -> Any:
    """The JSON value, if it is within the limits."""
    if len(data) > MAX_BODY:
        raise too_large()
    # Parsed, `[],` takes twenty times its size, so values are counted first.
    if len(data) > MAX_VALUES and _count_values(data) > MAX_VALUES:
        raise Refusal(f"The request has over {MAX_VALUES:,} JSON values.", 413, "request_too_large")
    too_deep = Refusal(f"The request is nested over {MAX_DEPTH} levels deep.")
    try:
        value = codec.decode(data.removeprefix(b"\xef\xbb\xbf"), _BODY, constant=int)  # int refuses NaN.
    except RecursionError:
        raise too_deep from None
    except codec.MALFORMED as error:
        raise Refusal(
            f"The request is not valid JSON: {getattr(error, 'msg', None) or 'bad value'}."
        ) from None
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH and _is_too_deep(value):
        raise too_deep
    return value


def _count_values(data: bytes) -> int:
    """About how many values there are. Text may hold any number of commas and brackets."""
    marks = data.count(b",") + data.count(b"[") + data.count(b"{")
    if marks <= MAX_VALUES:
        return marks
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := unescaped.count(b'"') // 2) > 2 * MAX_VALUES:  # Each value may have a key.
        return strings
    outside = b"".join(unescaped.split(b'"')[::2])
    return outside.count(b",") + outside.count(b"[") + outside.count(b"{")


def _is_too_deep(value: Any) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        inner = [item for outer in level for item in (outer.values() if type(outer) is dict else outer)]
        if not (level := [item for item in inner if type(item) is dict or type(item) is list]):
            return False
    return True


def screen_fields(unknown: Mapping[str, Any], has_budget: bool) -> None:
    """For the top-level fields that no reader has taken."""
    for name, value in unknown.items():
        if name in _STORED and value:
            raise needs_state(f"`{name}`", _STORED[name])
        if _STEERING.fullmatch(name[-100:]):
            raise _not_allowed(f"`{name:.80}`")
        if name in _LIMITS:
            raise Refusal(f"`{name}` is not this format's token limit.")
        if name in _ANSWER_COUNTS and value != 1:
            raise Refusal(f"`{name}` must be 1: a call has one answer, so send a request for each.")
        if has_budget and name in _UNMETERED:
            raise Refusal(f"`{name}` cannot be used with this key: its budget could not be kept.")


def screen_tools(tools: Any) -> None:
    """For a key with a budget: a tool that runs another model, or is sold apart, has no price here."""
    for tool in tools if type(tools) is list else ():
        if type(tool) is dict and _UNMETERED_TOOL.search(kind := str(tool.get("type"))[:80]):
            raise Refusal(
                f"A tool of type {kind!r} cannot be used with this key: its budget could not be kept."
            )


def screen_content(value: Any) -> None:
    """For a whole body or a part of one, wherever media, stored files and servers may be named."""
    pending = [value]
    while pending:
        item = pending.pop()
        if type(item) is list:
            pending += item
        elif type(item) is dict:
            if not _WATCHED.isdisjoint(item):
                _screen_block(item)
            for key, inner in item.items():
                is_nested = type(inner) is list or (type(inner) is dict and key != "input")
                if is_nested and key not in _DATA and key not in _CITED:
                    pending.append(inner)


def _screen_block(block: dict[str, Any]) -> None:
    for key in _WATCHED.intersection(block):
        if not (value := block[key]):
            continue
        if key == "server_url":
            raise _not_allowed("an MCP server")
        if key == "container" and type(value) is dict and not value.get("id"):
            continue  # It asks for a new one.
        if key in _STORED_IDS:
            raise needs_state(f"`{key}`", "send the content itself")
        url = value.get("url") if type(value) is dict else value
        is_media = key in _MEDIA_URLS or (key == "url" and block.get("type") in ("url", None))
        if type(url) is str and (is_media or (key == "file_data" and ":" in url[:20])):
            _screen_url(url)


def _screen_url(url: str) -> None:
    """The provider fetches it, perhaps from inside the operator's network or with the operator's identity."""
    if url.startswith("data:"):
        return
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").rstrip(".")
        is_plain = parts.scheme in ("http", "https") and not re.search(r"[@\\\s]", parts.netloc)
        if is_plain and (_PUBLIC_NAME.fullmatch(host[-300:]) or ipaddress.ip_address(host).is_global):
            return
    except ValueError:
        pass
    raise Refusal(
        "Media must be a `data:` URL, or an http or https URL on a public host.", code="forbidden_url"
    )


def needs_state(what: str, instead: str) -> Refusal:
    message = f"{what} needs state stored at a provider, which this gateway does not use: {instead}."
    return Refusal(message, code="stored_state")


def _not_allowed(what: str) -> Refusal:
    message = f"{what} is not allowed: a request cannot choose a server, a key, a header, a file or a model."
    return Refusal(message, code="forbidden_field")
