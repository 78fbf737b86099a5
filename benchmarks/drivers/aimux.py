"""aimux's functions on dicts, which cost less than its pydantic layer. All of them block.

It has no partial values or tool loop, and from Python no model for the Responses format.

Its sockets are Rust's, which `stay_local` cannot see. A model calls only its `base_url`. It fetches its
catalogue only in `get_model_specs`, and its recording is local and off until it is started.
"""

import base64
import json
from functools import cache, partial
from typing import Any

import aimux

from . import API_KEY, AWS_KEYS, EMBEDDING_MODEL, MAX_TOKENS, MODELS, REGION, Prompt, Take, once

_OPTIONS = {"max_output_tokens": MAX_TOKENS}
_FACTORIES = {  # Then what follows the origin.
    "openai": (partial(aimux.openai, API_KEY), "/v1"),
    "anthropic": (partial(aimux.anthropic, API_KEY), ""),
    "bedrock": (partial(aimux.bedrock, *AWS_KEYS.values(), REGION), ""),
    "gemini": (partial(aimux.google, API_KEY), "/v1beta"),
}


@cache
def _with_tools(toolbox: Any) -> dict[str, Any]:
    tools = [
        {
            "type": "function",
            "name": schema["name"],
            "description": schema["description"],
            "input_schema": schema["parameters"],
        }
        for schema in toolbox.schemas
    ]
    return {**_OPTIONS, "tools": tools}


@cache
def _with_schema(output: Any) -> dict[str, Any]:
    schema = output.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: dict[str, Any]) -> Any:
        return definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node

    # For Gemini it drops what a `$ref` points to.
    schema = json.loads(json.dumps(schema), object_hook=inline)
    return {**_OPTIONS, "response_format": {"Json": {"name": output.__name__, "schema": schema}}}


class Driver:
    def __init__(self, wire: str, origin: str, engine: str) -> None:
        make, suffix = _FACTORIES[wire]
        self.model = make(MODELS[wire], base_url=origin + suffix)
        self.embedder = once(
            lambda: aimux.openai_embedding(API_KEY, EMBEDDING_MODEL, base_url=f"{origin}/v1")
        )

    def chat(self, prompt: Prompt) -> str:
        return aimux.generate_text(self.model, prompt, _OPTIONS)["text"]

    def stream(self, prompt: Prompt, take: Take, toolbox: Any = None) -> None:
        for part in aimux.stream_text(self.model, prompt, _with_tools(toolbox) if toolbox else _OPTIONS):
            if "TextDelta" in part:
                take(part["TextDelta"]["delta"])

    blocking_chat, blocking_stream = chat, stream

    def embed(self, prompt: Prompt) -> list[list[float]]:
        texts = json.dumps([turn["content"] for turn in prompt])
        return json.loads(self.embedder().embed(texts))["embeddings"]

    def tools(self, prompt: Prompt, toolbox: Any) -> tuple[str, Any]:
        call = aimux.generate_text(self.model, prompt, _with_tools(toolbox))["tool_calls"][0]
        return call["tool_name"], call["input"]

    def typed(self, prompt: Prompt, output: Any) -> Any:
        # `generate_object` would repair and parse the text, and pydantic would still have to validate it.
        return output.model_validate_json(
            aimux.generate_text(self.model, prompt, _with_schema(output))["text"]
        )

    def image(self, prompt: Prompt, png: bytes) -> str:
        parts = [
            {"type": "text", "text": prompt[0]["content"]},
            {**self._part(png), "media_type": "image/png"},
        ]
        return self.chat([{"role": "user", "content": parts}])

    def _part(self, png: bytes) -> dict[str, Any]:
        return {"type": "file_base64", "data": base64.b64encode(png).decode()}


class AnthropicDriver(Driver):
    typed = None  # It leaves the schema out of the request.


class GeminiDriver(Driver):
    def _part(self, png: bytes) -> dict[str, Any]:
        # A number for each byte costs far more, but it leaves a base64 part out of the request.
        return {"type": "image", "image": list(png)}


BY_FORMAT = {"anthropic": AnthropicDriver, "gemini": GeminiDriver}
