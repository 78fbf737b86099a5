"""A chain as one line of text: "a:x | b:y*3, c:z" is a pool of two, and then a fallback."""

import re
from typing import Any

from llmclient.config.mistakes import Mistake
from llmclient.errors import ConfigurationError
from llmclient.targets.pool import Pool


def split_list(text: str) -> list[str]:
    return [item.strip() for item in re.split(r"[,\n]", text) if item.strip()]


def read_entry(text: str) -> dict[str, Any]:
    """The table that one provider or one pool stands for."""
    if "|" not in text:
        return {"model": check_spec(text)}
    specs, weights = [], []
    for member in text.split("|"):
        spec, star, weight = member.partition("*")
        if star and not re.fullmatch(r"\d+(\.\d+)?", weight.strip()):
            raise Mistake("a weight is a number after the model, as in 'groq:llama*3'")
        specs.append(check_spec(spec))
        weights.append(float(weight or 1))
    return {"pool": specs, "weights": weights}


def check_spec(text: str) -> str:
    """Any model id passes through to its vendor, so a missing comma would go unseen until the first call."""
    vendor, _, model = (part.strip() for part in text.partition(":"))
    if not model:  # The text is not quoted: a key is sometimes pasted here.
        raise Mistake("a provider is written 'vendor:model', as in 'ollama:qwen3:4b'")
    if vendor.lower() != "local" and re.search(r"[\s,;|*]", model):
        raise Mistake(
            "a model id has no space or any of , ; | * in it: "
            "commas part providers, | parts a pool's members, and * gives a member's weight"
        )
    return f"{vendor}:{model}"


def read_chain(text: str) -> list[str | Pool]:
    """The providers that a text such as `LLMCLIENT_PROVIDERS` spells."""
    try:
        entries = [read_entry(item) for item in split_list(text)]
    except Mistake as mistake:
        raise ConfigurationError(str(mistake)) from None
    return [entry.get("model") or Pool(entry["pool"], entry["weights"]) for entry in entries]
