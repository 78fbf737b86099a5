"""Real provider traffic, read from the folder that `LLMCLIENT_RECORDINGS` names."""

import functools
import gzip
import json
import os
import re
from pathlib import Path

from llmclient import Anthropic, Gemini, Ollama, OpenAIChat, OpenAIResponses

FOLDER = Path(os.environ.get("LLMCLIENT_RECORDINGS") or Path(__file__).parents[3] / "shared" / "recorded")
ADAPTERS = {
    "anthropic": Anthropic,
    "openai-chat": OpenAIChat,
    "openai-responses": OpenAIResponses,
    "gemini": Gemini,
    "ollama": Ollama,
}


@functools.cache
def load(dialect):
    with gzip.open(FOLDER / f"{dialect}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(_repaired(line)) for line in lines]


def _repaired(line):
    """One recorder replaced the id in the result of Anthropic's own search, and not in its call."""
    if "toolu_REDACTED" not in line or not (call := re.search(r"srvtoolu_\w+", line)):
        return line
    return re.sub(r"\btoolu_REDACTED_\d+(?=\W+type\W+web_search_tool_result)", call[0], line)
