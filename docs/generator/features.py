"""The table of providers against features, from what a client would send to each."""

import os
from typing import NamedTuple
from unittest import mock

from llmclient import ChatMessage, LlmClient, Media, Tool, provider
from llmclient.catalog import CLOUDS
from llmclient.providers.lookups.counting import counter_of
from llmclient.providers.lookups.embedding import embedder_of
from llmclient.providers.lookups.listing import lister_of
from llmclient.providers.vendors import VENDORS

REAL, RECORDED, NEITHER = "real server", "recordings", "neither"
ANY = "MODEL"  # No rule for a model family matches it.


class Row(NamedTuple):
    spec: str
    tested: str = NEITHER
    options: tuple[tuple[str, str], ...] = ()

    def adapter(self):
        return provider(self.spec, api_key="no-key", **dict(self.options))


_AWS = (("region", "eu-west-1"),)
_GOOGLE = (("project", "acme"), ("region", "eu"))
_AZURE = (("base_url", "https://acme.openai.azure.com"),)
# A vendor that is not here gets a row by itself, as tested against neither.
ROWS = [
    Row("anthropic:claude-sonnet-4-6", RECORDED),
    Row(f"openai:{ANY}", RECORDED),
    Row(f"openai-chat:{ANY}", RECORDED),
    Row(f"gemini:{ANY}", RECORDED),
    Row("bedrock:anthropic.claude-sonnet-4-6", RECORDED, _AWS),
    Row("bedrock:amazon.nova-2-lite-v1:0", RECORDED, _AWS),
    Row(f"bedrock:{ANY}", RECORDED, _AWS),
    Row(f"vertex:{ANY}", RECORDED, _GOOGLE),
    Row("vertex:claude-sonnet-4-6", NEITHER, _GOOGLE),
    Row(f"azure:{ANY}", RECORDED, _AZURE),
    Row(f"azure-chat:{ANY}", RECORDED, _AZURE),
    Row("foundry:claude-sonnet-4-6", NEITHER, (("resource", "acme"),)),
    Row(f"local:{ANY}", REAL),
    Row(f"ollama:{ANY}", REAL),
    Row(f"llamacpp:{ANY}", REAL),
    *(Row(f"{name}:{ANY}", RECORDED) for name in "openrouter groq deepseek mistral cerebras".split()),
]
ALIASES = {
    "google": "gemini",
    "llama.cpp": "llamacpp",
    "openai-responses": "openai",
    "azure-responses": "azure",
}
_SCHEMA_MODES = {"native": "native", "both": "both", "json_object": "JSON", "prompt": "prompt"}
_MEDIA = {"Images": "image/png", "PDFs": "application/pdf", "Audio": "audio/wav"}

PAGE = """\
# Providers and features

This is what the client sends to each provider, on that provider's own host. A model or a server may take less, and then
its error moves the chain on. `MODEL` stands for an id that no [rule for a model family](providers.md#quirks) matches.

{table}

The same rows serve {aliases}.

| Column | Meaning |
|---|---|
| [Tools](tools.md), images, PDFs, audio | With "no", a call that has them passes the provider over. [Media](history.md#media) gives the types |
| [Forced choice](tools.md#choosing) | `tool_choice="required"` is sent. With "no", it is left out with a note. DeepSeek takes it with `reasoning="off"` |
| [Typed output](typed-output.md#what-each-provider-is-sent) | The schema goes in the `native` mode, in the `prompt` or in `both`. `JSON` is JSON mode and the prompt |
| [Reasoning](history.md#reasoning) | `reasoning=` is sent. With "no", it is left out with a note |
| [Cache marks](history.md#caching) | `cache=True` adds marks. Most providers with "no" cache by themselves |
| [Embed, count, list](embeddings.md) | The client asks at the format's usual path. A vendor that only copies the format may lack it, and answers 404 |
| [Prices](cost.md) | The model is looked up in the vendor's price list. With "no", give `prices=` |

## How each was tested

No hosted vendor and no cloud has been called live. Every format is tested against scripted servers on real sockets. The
last column says what else a provider's chat call was tested against, and does not vouch for each feature in the row.

| Tested | Meaning |
|---|---|
| real server | With SmolLM2-135M: on Ollama 0.24.0, on llama.cpp build 9222, or in process. Both servers also answer `OpenAIChat`, `OpenAIResponses` and `Anthropic` |
| recordings | Replies that other projects recorded from that provider's hosts, in that format, are replayed and compared with what the official SDK reads |
| neither | Built from SDK source and documentation. xAI has recordings, but only in the Responses format, which `xai:` does not use |

The recordings end in August 2026, so the rules for later models come from SDK source and documentation too. Three real
routes ignore a schema: Messages on both servers, and Responses on llama.cpp. There the schema in the prompt and local
validation are all that hold the output to its type.

| Part | Tested against |
|---|---|
| The clouds' paths, credential headers and SigV4 signatures | What the official SDKs send to a local server. The Bedrock, Vertex and Foundry hosts are compared too. Claude keeps the older API version, which takes sampling settings |
| The clouds' sign-in | Local token servers, through the clouds' libraries: an AWS container role, a Google service account and an Azure managed identity |
| Embedding | Real Ollama and llama.cpp servers. For OpenAI and Gemini, the requests that their SDKs make |
| Counting | A real llama.cpp server, in Anthropic's format. For Anthropic and OpenAI, the requests that their SDKs make |
| Reranking | A real llama.cpp server, and recordings of Cohere and OpenRouter |
| Listing | Real Ollama and llama.cpp servers |
| Hosted vendors' replies to embedding, counting and listing, and Gemini's counts | Scripted servers only |
"""  # noqa: E501


def rows():
    covered = {row.spec.partition(":")[0] for row in ROWS} | ALIASES.keys()
    return [*ROWS, *(Row(f"{name}:{ANY}") for name in [*VENDORS, *CLOUDS] if name not in covered)]


def page():
    with mock.patch.dict(os.environ, clear=True):  # A URL variable would move a provider off its own host.
        table = [
            {"Provider": f"`{row.spec}`", **features(row.adapter()), "Tested": row.tested} for row in rows()
        ]
    lines = [table[0].keys(), ["---"] * len(table[0]), *(row.values() for row in table)]
    return PAGE.format(
        table="\n".join(f"| {' | '.join(line)} |" for line in lines),
        aliases=", ".join(f"`{alias}:` (as `{name}:`)" for alias, name in ALIASES.items()),
    )


def features(adapter):
    client = LlmClient(adapter)

    def sent(part="Hi", **options):
        [preview] = client.preview([ChatMessage("user", ["Hi", part])], system="Be brief.", **options)
        return None if preview.error else (preview.url, preview.body)

    def changes(usual, **options):
        return sent(**usual, **options) not in (None, sent(**usual))

    tools = {"tools": [Tool("tide")]}
    found = {
        "Streams": changes({}, stream=True),
        "Tools": changes({}, **tools),
        "Forced choice": changes(tools, tool_choice="required"),
        "Typed output": _SCHEMA_MODES[adapter.quirks["schema"]],
        "Reasoning": changes({}, reasoning="low"),
        "Cache marks": changes({}, cache=True),
        **{name: sent(Media.from_bytes(b"data", kind)) is not None for name, kind in _MEDIA.items()},
        "Embed": embedder_of(adapter) is not None,
        "Count": counter_of(adapter) is not None,
        "List": lister_of(adapter) is not None,
        "Prices": adapter.vendor.priced_as is not None,
    }
    return {name: {True: "yes", False: "no"}.get(value, value) for name, value in found.items()}
