"""Tools and images as OpenAI's dicts, which its SDK, litellm and liter-llm take."""

import base64
from functools import cache
from typing import Any

from . import Prompt


@cache
def tool_dicts(toolbox: Any) -> list[dict[str, Any]]:
    return [{"type": "function", "function": schema} for schema in toolbox.schemas]


@cache
def responses_tools(toolbox: Any) -> list[dict[str, Any]]:
    return [{"type": "function", **schema} for schema in toolbox.schemas]


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def with_image(prompt: Prompt, png: bytes) -> Prompt:
    image = {"type": "image_url", "image_url": {"url": data_url(png)}}
    return [{"role": "user", "content": [{"type": "text", "text": prompt[0]["content"]}, image]}]
