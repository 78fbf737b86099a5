"""Gemini's generateContent and embeddings."""

from .. import content
from ..drivers import MODELS
from ..workloads import Reply
from .base import EDGE_HEADERS, INPUT_TOKENS, SIGNATURE, Format, Json, encode


def _chunk(parts: list[Json], tokens: int, **ending: object) -> bytes:
    usage = {
        "promptTokenCount": INPUT_TOKENS,
        "candidatesTokenCount": tokens,
        "totalTokenCount": INPUT_TOKENS + tokens,
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": INPUT_TOKENS}],
    }
    return encode(
        {
            "candidates": [{"content": {"parts": parts, "role": "model"}, **ending, "index": 0}],
            "usageMetadata": usage,
            "modelVersion": MODELS["gemini"],
            "responseId": "Bench0123456789abcdefg",
        }
    )


def _last_part(reply: Reply, text: str) -> Json:
    part: Json = {"text": text}
    if reply.tool_call:
        part = {"functionCall": dict(zip(("name", "args"), reply.tool_call, strict=True))}
    return {**part, "thoughtSignature": SIGNATURE} if reply.thoughts else part


def _whole(reply: Reply) -> bytes:
    parts = [{"text": reply.reasoning, "thought": True}] if reply.thoughts else []
    return _chunk([*parts, _last_part(reply, reply.text)], len(reply.pieces), finishReason="STOP")


def _grounding(reply: Reply) -> Json:
    if not reply.searches:
        return {}
    chunks: list[Json] = []
    supports, end = [], 0
    for page, pieces in content.claims(reply.pieces, reply.searches):
        start, end = end, end + len((text := "".join(pieces)).encode())
        segment = {"startIndex": start, "endIndex": end, "text": text}
        supports.append({"segment": segment, "groundingChunkIndices": [len(chunks)]})
        chunks.append({"web": {"uri": page["url"], "title": page["title"]}})
    queries = [content.text(6, search) for search in range(reply.searches)]
    return {
        "groundingMetadata": {
            "webSearchQueries": queries,
            "groundingChunks": chunks,
            "groundingSupports": supports,
        }
    }


def _events(reply: Reply) -> list[bytes]:
    chunks = [
        *(_chunk([{"text": piece, "thought": True}], 0) for piece in reply.thoughts),
        *(_chunk([{"text": piece}], count) for count, piece in enumerate(reply.pieces, 1)),
        _chunk([_last_part(reply, "")], len(reply.pieces), finishReason="STOP", **_grounding(reply)),
    ]
    return [b"data: %s\r\n\r\n" % chunk for chunk in chunks]


FORMAT = Format(
    "/v1(beta)?/models/[^/]+:(generateContent|streamGenerateContent|batchEmbedContents)",
    EDGE_HEADERS,
    _whole,
    _events,
    "text/event-stream",
    lambda count, _: encode({"embeddings": [{"values": vector} for vector in content.vectors(count)]}),
)
