"""The vendor table, and where a vendor's requests go. A vendor that speaks a known format is one row here."""

import ipaddress
import os
import re
from typing import Any, get_args
from urllib.parse import quote, urlsplit

import msgspec

from llmclient.core.settings import ServiceTier
from llmclient.errors import ConfigurationError
from llmclient.translate.hosted import CLAUDE_TOOLS, OPENAI_TOOLS, OPENROUTER_TOOLS
from llmclient.translate.quirks import (
    ALL_LEVELS,
    ALL_MEDIA,
    CITED_BY_CLAUDE,
    LEVELS,
    LOGPROBS,
    PENALTIES,
    RARE_LEVELS,
    Quirks,
    same_names,
)


class Vendor(msgspec.Struct, frozen=True):
    """Where a vendor is, where its key is found, and how it differs from its wire format."""

    name: str
    format: str
    base_url: str
    key_variables: tuple[str, ...] = ()
    url_variable: str | None = None
    hosted: bool = True  # It needs a key.
    quirks: Quirks = {}
    home_quirks: Quirks = {}  # Only on its own hosts.
    other_hosts: str = ""  # A pattern for its own hosts, besides the one in `base_url`.
    format_elsewhere: str | None = None  # What other hosts that use its name speak.
    price_list: str | None = None  # Its id in genai-prices, if that is not its name.
    token_variable: str | None = None  # Holds a bearer token, which is read when there is no key.
    account_variables: dict[str, str] = {}  # Headers that say whose bill it is, and the variable of each.

    @property
    def priced_as(self) -> str | None:
        """A server of one's own has no listed prices."""
        return self.price_list or (self.name if self.hosted else None)


def _chat(name: str, base_url: str, quirks: Quirks | None = None, **more: Any) -> Vendor:
    key, url = f"{name.upper()}_API_KEY", f"{name.upper()}_BASE_URL"
    return Vendor(name, "openai-chat", base_url, (key,), url, quirks=quirks or {}, **more)


CHAT_FIELDS = same_names(
    *"max_tokens temperature top_p top_k stop seed service_tier parallel_tool_calls".split(),
    *PENALTIES,
    *LOGPROBS,
)
_OPENAI_HOME: Quirks = {
    "late_system": "native",
    "alternate": False,
    "schema": "native",
    "refuses": ("top_k",),
    "openai_items": True,
    "inline_bytes": {"application/pdf": 37_500_000, ALL_MEDIA: 384_000_000},
    "uploads": "openai",
}
CLAUDE_HOME: Quirks = {"hosted_tools": CLAUDE_TOOLS, "cited_documents": CITED_BY_CLAUDE}
_NOT_STORED = {"store": False}  # Left out, the vendor may keep the conversation in its logs.
# These only constrain tokens, so the model learns the schema from the prompt.
_SELF_HOSTED: Quirks = {
    "dialect": "open",
    "schema": "both",
    "schema_with_tools": False,
    "media": "image/.+|audio/(wav|mpeg)",
    "max_stops": 1000,
}
_TEMPLATE_THINKING: Quirks = {
    "reasoning": {
        "off": {"chat_template_kwargs": {"enable_thinking": False}},
        **{
            level: {"reasoning_effort": level, "chat_template_kwargs": {"enable_thinking": True}}
            for level in LEVELS
        },
    }
}
_IMAGES_ONLY: Quirks = {"media": "image/.+"}
_THREE_LEVELS: Quirks = {"lacks_levels": RARE_LEVELS}
USUAL_TIERS = same_names("auto", "default", "flex", "priority")

OPENAI = Vendor(
    "openai",
    "openai-responses",
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    "OPENAI_BASE_URL",
    quirks={"service_tiers": same_names(*get_args(ServiceTier))},
    home_quirks={**_OPENAI_HOME, "hosted_tools": OPENAI_TOOLS},
    other_hosts=r"[a-z]{2}\.api\.openai\.com",
    format_elsewhere="openai-chat",
    account_variables={"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
)
OPENAI_CHAT = msgspec.structs.replace(
    OPENAI,
    format="openai-chat",
    home_quirks={
        **_OPENAI_HOME,
        "fields": {**CHAT_FIELDS, "max_tokens": "max_completion_tokens"},
        "body": _NOT_STORED,
        "lacks_levels": ("max",),
    },
)

_ROWS = (
    Vendor(
        "anthropic",
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        "ANTHROPIC_BASE_URL",
        # With "auto" it uses priority capacity, if the account has any.
        quirks={
            "service_tiers": {"auto": "auto", "priority": "auto", "default": "standard_only"},
            # Vendors state these limits for base64, which is a third larger.
            "inline_bytes": {"image/.+": 7_864_320, ALL_MEDIA: 96_000_000},
            "uploads": "anthropic",
        },
        home_quirks=CLAUDE_HOME,
        token_variable="ANTHROPIC_AUTH_TOKEN",
    ),
    OPENAI,
    Vendor(
        "gemini",
        "gemini",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        "GOOGLE_GEMINI_BASE_URL",
        quirks={
            "refuses": PENALTIES,
            "inline_bytes": {"application/pdf": 50 * 2**20, ALL_MEDIA: 75_000_000},
            "uploads": "gemini",
        },
        home_quirks={"body": _NOT_STORED},
        price_list="google",
    ),
    Vendor(
        "ollama",
        "ollama",
        "http://127.0.0.1:11434",
        ("OLLAMA_API_KEY",),
        "OLLAMA_HOST",
        hosted=False,
        other_hosts=r"ollama\.com",
    ),
    _chat("vllm", "http://127.0.0.1:8000/v1", {**_SELF_HOSTED, **_TEMPLATE_THINKING}, hosted=False),
    _chat("llamacpp", "http://127.0.0.1:8080/v1", {**_SELF_HOSTED, **_TEMPLATE_THINKING}, hosted=False),
    _chat("lmstudio", "http://127.0.0.1:1234/v1", {**_SELF_HOSTED, **_THREE_LEVELS}, hosted=False),
    _chat(
        "openrouter",
        "https://openrouter.ai/api/v1",
        {
            # Left on, it silently cuts the middle of long prompts.
            "body": {"plugins": [{"id": "context-compression", "enabled": False}]},
            "reasoning": {
                "off": {"reasoning": {"effort": "none"}},
                **{level: {"reasoning": {"effort": level}} for level in ALL_LEVELS},
            },
            "service_tiers": USUAL_TIERS,
            "cache_marks": True,
            "reasoning_details": True,
            "hosted_tools": OPENROUTER_TOOLS,
            "media_urls": "image/.+|application/pdf",
            "assistant_media": "image/.+",
        },
    ),
    _chat(
        "groq",
        "https://api.groq.com/openai/v1",
        {
            **_IMAGES_ONLY,
            **_THREE_LEVELS,
            "schema_with_tools": False,
            "refuses": ("top_k", *PENALTIES, *LOGPROBS),
            "service_tiers": {**USUAL_TIERS, "default": "on_demand", "priority": "performance"},
        },
    ),
    _chat(
        "deepseek",
        "https://api.deepseek.com",
        {
            "reasoning": {
                "off": {"thinking": {"type": "disabled"}},
                **{
                    level: {"thinking": {"type": "enabled"}, "reasoning_effort": level}
                    for level in (*LEVELS, "max")
                },
            },
            "refuses": ("top_k",),
            "reasons": "by_default",
            "reasoning_field": "reasoning_content",
            "tool_choice": "unforced_while_reasoning",
            "schema": "json_object",
            "max_stops": 16,
            "media": "",
            "media_urls": "",
        },
    ),
    _chat(
        "mistral",
        "https://api.mistral.ai/v1",
        {
            "fields": {**CHAT_FIELDS, "seed": "random_seed"},
            "refuses": ("top_k", *LOGPROBS),
            **_THREE_LEVELS,
            "stream_body": {},  # It always reports usage, and refuses fields that it does not know.
            "service_tiers": {**same_names("auto", "priority", "fast"), "default": "standard_only"},
            "call_id": "[a-zA-Z0-9]{9}",
            "max_temperature": 1.5,
            "prefill": "marked",
            "tool_schema_ids": False,
            "schema_with_tools": False,
            "names": False,
            "media": "image/.+|audio/(wav|mpeg)",
        },
    ),
    _chat(
        "xai",
        "https://api.x.ai/v1",
        {
            "media": "image/(jpeg|png|webp)",
            "refuses": ("top_k",),
            "lacks_levels": ("minimal", "max"),
            "service_tiers": same_names("default", "priority"),
        },
        price_list="x-ai",
    ),
    _chat(
        "together",
        "https://api.together.xyz/v1",
        {
            **_IMAGES_ONLY,
            "fields": {name: field for name, field in CHAT_FIELDS.items() if name != "parallel_tool_calls"},
            "refuses": LOGPROBS,  # Its field of that name is a count, and its result has another shape.
            "reasoning": {
                "off": {"reasoning": {"enabled": False}},  # It has no effort "none".
                **{level: {"reasoning": {"enabled": True}, "reasoning_effort": level} for level in LEVELS},
            },
        },
        other_hosts=r"api(-inference)?\.together\.ai",
    ),
    _chat(
        "fireworks",
        "https://api.fireworks.ai/inference/v1",
        {
            **_IMAGES_ONLY,
            "names": False,
            "lacks_levels": ("minimal",),
            "service_tiers": same_names("default", "priority"),
        },
    ),
    _chat(
        "cerebras",
        "https://api.cerebras.ai/v1",
        {
            **_IMAGES_ONLY,
            **_THREE_LEVELS,
            "schema_with_tools": False,
            "refuses": ("top_k",),
            "service_tiers": USUAL_TIERS,
        },
    ),
    Vendor(  # Its Agent API, which is shaped like Responses and refuses fields that it does not know.
        "perplexity",
        "openai-responses",
        "https://api.perplexity.ai/v1",
        ("PERPLEXITY_API_KEY",),
        "PERPLEXITY_BASE_URL",
        quirks={
            **_IMAGES_ONLY,
            "fields": {"max_tokens": "max_output_tokens", "temperature": "temperature", "top_p": "top_p"},
            "lacks": ("embed", "count_tokens"),  # Its vectors are 8-bit integers, which would be misread.
            "least_tokens": 16,
            "reasoning": {level: {"reasoning": {"effort": level}} for level in LEVELS},
            "replay": False,  # It refuses its own search results as input.
            "media_urls": "image/.+",
            "result_media": "",
            "file_ids": False,
        },
    ),
    _chat("cohere", "https://api.cohere.com/v2", {"lacks": ("generate", "embed", "list_models")}),
    _chat(
        "voyage", "https://api.voyageai.com/v1", {"lacks": ("generate", "list_models")}, price_list="voyageai"
    ),
    _chat(
        "hermes",
        "http://127.0.0.1:8642/v1",
        {
            "context_headers": {
                "tenant": "x-hermes-merchant-id",
                "gateway_skill": "x-hermes-active-skill",
                "session": "x-hermes-session-id",
            },
            # By the time that these arrive, the gateway's tools have run.
            "content_events": ("hermes.tool.progress", "hermes.ui.prompt"),
            "runs_tools": True,
            "may_cut_prompt": False,  # It reports the usage of its own prompts.
        },
        hosted=False,
    ),
)

VENDORS = {vendor.name: vendor for vendor in _ROWS}
VENDORS |= {
    "openai-chat": OPENAI_CHAT,
    "openai-responses": msgspec.structs.replace(OPENAI, format_elsewhere=None),
    "google": VENDORS["gemini"],
    "llama.cpp": VENDORS["llamacpp"],
}
# For a vendor's copy of the Chat format, which is reached with `OpenAIChat` and a `base_url`.
HOST_QUIRKS: dict[str, Quirks] = {
    "generativelanguage.googleapis.com": {"signs_calls": True, "refuses": ("top_k", *PENALTIES, *LOGPROBS)}
}


_HOST = re.compile(r"\[[0-9a-f:.]+\]|([a-z0-9_-]++\.?)+")
_URL_SAFE = "%/:@!$&'()*+,;=?"


class Endpoint(msgspec.Struct, frozen=True):
    base_url: str
    query: str  # Goes after the path of every request.
    host: str  # With its port, unless that is the scheme's own.
    at_home: bool  # One of the vendor's own hosts.
    trusted: bool  # At home, or where the vendor's own variable points.


def locate(vendor: Vendor, base_url: str | None, own_suffix: str) -> Endpoint:
    """`own_suffix` is a pattern for the trailing path segments that the adapter adds itself."""
    variable = vendor.url_variable
    configured = os.environ.get(variable, "").strip() if variable else ""
    if configured and "://" not in configured:
        configured = _complete(configured, vendor)
    if base_url is None:
        source, address = (variable, configured) if configured else ("base_url", vendor.base_url)
    else:
        source, address = "base_url", base_url
    url, query, host = _normalise(address, own_suffix, source or "base_url")
    home = urlsplit(vendor.base_url)
    at_home = (url.startswith(f"{home.scheme}://") and host == home.netloc) or (
        url.startswith("https://") and re.fullmatch(vendor.other_hosts, host) is not None
    )
    if at_home and url.endswith(f"//{host}") and vendor.format.startswith("openai"):
        url += home.path  # The SDKs of Groq, Cerebras and others take the bare origin.
    trusted = at_home or base_url is None or _same(configured, url, own_suffix)
    return Endpoint(url, query, host, at_home, trusted)


def _complete(address: str, vendor: Vendor) -> str:
    """A variable such as `OLLAMA_HOST` may lack the scheme, the host or the port."""
    home = urlsplit(vendor.base_url)
    host, slash, path = address.partition("/")
    if host.startswith(":"):
        host = f"{home.hostname}{host}"
    if home.port and not re.search(r":\d+$", host):
        host = f"{host}:{home.port}"
    return f"{home.scheme}://{host}{slash}{path}"


def _same(configured: str, url: str, own_suffix: str) -> bool:
    try:
        return bool(configured) and _normalise(configured, own_suffix, "")[0] == url
    except ConfigurationError:
        return False


def _normalise(address: object, own_suffix: str, source: str) -> tuple[str, str, str]:
    # The errors do not quote the address, which can hold a secret.
    malformed = ConfigurationError(
        f"{source} must be a URL such as https://example.com or http://localhost:8000"
    )
    if not isinstance(address, str) or re.search(r"\s", address.strip()):
        raise malformed
    try:
        parts = urlsplit(address.strip())
        port, name = parts.port, parts.hostname or ""
        host = f"[{name}]" if ":" in name else name if name.isascii() else name.encode("idna").decode()
        if re.fullmatch(r"\d+(\.\d+){3}", host):
            ipaddress.IPv4Address(host)
        path, query = quote(parts.path, _URL_SAFE), quote(parts.query, _URL_SAFE)
    except ValueError:
        raise malformed from None
    if parts.username is not None:
        raise ConfigurationError(f"{source} must not hold a user name or password: use api_key= or headers=")
    if parts.scheme not in ("http", "https") or not _HOST.fullmatch(host):
        raise malformed
    if port is not None and port != (443 if parts.scheme == "https" else 80):
        host = f"{host}:{port}"
    path = re.sub(f"({own_suffix})$", "", path.rstrip("/")).rstrip("/")
    return f"{parts.scheme}://{host}{path}", query, host
