"""Invented replies to embedding, counting and listing, in each format."""

import base64
import struct
import zlib

from tests.support.server import json_reply

MODELS = ["first-model", "second-model"]


def vector(text, width=4):
    """Different for each text, and exact in 32 bits."""
    return [(zlib.crc32(text.encode()) % 2**20 + place) / 8 for place in range(width)]


def packed(numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def texts_of(request):
    body = request.json
    return body.get("input") or [one["content"]["parts"][0]["text"] for one in body["requests"]]


def embeddings(request, change=lambda vectors: vectors):
    """A token is a word. `change` can spoil the vectors."""
    body, texts = request.json, texts_of(request)
    width = body.get("dimensions") or body.get("requests", [{}])[0].get("outputDimensionality", 4)
    vectors = change([vector(text, width) for text in texts])
    tokens = sum(len(text.split()) for text in texts)
    if "requests" in body:
        rows = [{"values": numbers} for numbers in vectors]
        return json_reply({"embeddings": rows, "usageMetadata": {"promptTokenCount": tokens}})
    if request.path.endswith("/api/embed"):
        return json_reply({"model": body["model"], "embeddings": vectors, "prompt_eval_count": tokens})
    write = packed if body.get("encoding_format") == "base64" else list
    rows = [{"index": index, "embedding": write(numbers)} for index, numbers in enumerate(vectors)]
    return json_reply({"model": body["model"], "data": rows[::-1], "usage": {"prompt_tokens": tokens}})


def look_up(request):
    """The reply, or None for a chat request. A count is one more than the spaces in the request."""
    path = request.path.partition("?")[0]
    if request.method == "GET":
        if path.endswith("/v1/models"):
            return json_reply({"data": [{"id": name} for name in MODELS]})
        prefix = "models/" if "v1beta" in path else ""
        return json_reply({"models": [{"name": prefix + name} for name in MODELS]})
    if path.endswith(("/embeddings", "/embed", ":batchEmbedContents")):
        return embeddings(request)
    if path.endswith("/rerank"):  # The longest is the best.
        ranked = enumerate(request.json["documents"])
        return json_reply({"results": [{"index": at, "relevance_score": len(text)} for at, text in ranked]})
    if path.endswith(("/count_tokens", "/input_tokens", ":countTokens")):
        field = "totalTokens" if path.endswith(":countTokens") else "input_tokens"
        return json_reply({field: request.body.count(b" ") + 1})
    return None
