import gzip
import json

import pytest

from llmclient import ChatMessage, LlmClient, Media, ProviderError, provider
from tests.recorded.recordings import FOLDER
from tests.support.server import Reply

with gzip.open(FOLDER / "jobs" / "exchanges.jsonl.gz", "rt", encoding="utf-8") as lines:
    EXCHANGES = [json.loads(line) for line in lines]
RERANKERS = {"api.cohere.com": "cohere", "openrouter.ai": "openrouter", "localhost:8080": "llamacpp"}
UPLOADERS = {
    "api.anthropic.com": "anthropic",
    "api.openai.com": "openai-responses",
    "generativelanguage.googleapis.com": "gemini",
}


def replay(exchange):
    headers = {name: value for name, value in exchange["headers"].items() if name == "x-goog-upload-url"}
    return Reply((exchange["body"] or "").encode(), exchange["status"], headers)


@pytest.mark.parametrize(
    "exchange",
    [e for e in EXCHANGES if e["kind"] == "rerank" and json.loads(e["request"])["documents"]],
    ids=lambda e: e["source"],
)
async def test_a_recorded_ranking_is_read(serve, exchange):
    asked, server = json.loads(exchange["request"]), serve(replay(exchange))
    client = LlmClient(
        provider(f"{RERANKERS[exchange['host']]}:{asked['model']}", base_url=server.url, api_key="k"),
        retries=0,
    )
    # The client refuses a top_n of 0, and asks for all when there is none.
    call = client.rerank(asked["query"], asked["documents"], asked.get("top_n") or None)
    if exchange["status"] != 200 or asked.get("top_n") == 0:
        with pytest.raises(ProviderError):
            await call
        return
    recorded = [(one["index"], one["relevance_score"]) for one in json.loads(exchange["body"])["results"]]
    assert [(one.index, one.score) for one in (await call).results] == recorded
    assert server.requests[0].json.items() >= {k: v for k, v in asked.items() if k != "top_n"}.items()


@pytest.mark.parametrize(("host", "vendor"), UPLOADERS.items())
async def test_a_recorded_upload_gives_the_id_that_is_sent(serve, host, vendor):
    uploads = [
        e
        for e in EXCHANGES
        if (e["host"], e["method"]) == (host, "POST") and "files" in e["path"] and "vector" not in e["path"]
    ]
    steps = uploads[: 2 if vendor == "gemini" else 1]
    server = serve(*map(replay, steps), Reply(b"", 400))
    quirks = {"inline_bytes": {"*": 1}, "uploads": vendor.partition("-")[0]}
    client = LlmClient(provider(f"{vendor}:m", base_url=server.url, api_key="k", quirks=quirks))
    with pytest.raises(ProviderError):
        await client.generate([ChatMessage("user", [Media("application/pdf", b"%PDF-1"), "Hi"])], upload=True)
    file = json.loads(steps[-1]["body"])
    assert (file.get("id") or file["file"]["uri"]).encode() in server.requests[-1].body
