"""Reranking, and the example that embeds, reranks and cites, on llama.cpp."""

import os
import re
import subprocess
import sys

import pytest

from llmclient import LlmClient, ProviderError, provider
from tests.real.encoders import EMBEDDER, RERANKER, converted
from tests.real.servers import ROOT, LlamaServer

FILES = {
    "ferry.txt": "The harbour office opens at eight.\n\nThe ferry to Mull leaves at noon.",
    "figs.md": "Figs ripen in August. They need a warm wall.",
    "tea.txt": "Sencha is a green tea from Japan.\r\n\r\nBrew it for one minute.",
}


@pytest.fixture(scope="module")
def reranker():
    with LlamaServer(converted(RERANKER), "--reranking", "-c", "512") as server:
        yield server


async def test_the_document_that_answers_is_first(reranker):
    client = LlmClient(provider("llamacpp:ranker", base_url=f"{reranker.url}/v1"))
    documents = ["Figs ripen in August.", "The ferry to Mull leaves at noon.", "Mull is an island."]
    ranked = await client.rerank("When does the ferry leave?", documents, top_n=2)
    assert (ranked.results[0].index, len(ranked.results)) == (1, 2)
    assert ranked.results[0].score > ranked.results[1].score and ranked.usage.input_tokens > 20
    with pytest.raises(ProviderError, match=r"too large|exceed|larger"):  # It is not cut.
        await client.rerank("When?", ["word " * 2000], total_timeout=5)


def test_the_example_answers_from_a_folder(reranker, llama, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, "utf-16" if name == "ferry.txt" else "utf-8")
    (tmp_path / "._ferry.txt").write_bytes(b"\x00\x05\x16\x07\xff")
    with LlamaServer(converted(EMBEDDER), "--embeddings", "-c", "512") as embedder:
        # All three are llama.cpp. Each goes by another vendor's name, since a name has one URL variable.
        servers = {"LMSTUDIO": embedder, "VLLM": reranker, "LLAMACPP": llama}
        options = "--embed lmstudio:e --rerank vllm:r --chat llamacpp:smol --top 1 --max-tokens 200"
        done = subprocess.run(
            [
                sys.executable,
                ROOT / "examples/ask_documents.py",
                tmp_path,
                "When does the ferry leave?",
                *options.split(),
            ],
            env=os.environ | {f"{name}_BASE_URL": f"{server.url}/v1" for name, server in servers.items()},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert done.stdout.startswith("Read: ferry.txt\n") and "noon" in done.stdout
    sources = re.findall(r'(?m)^- (\S+): "(.*)"$', done.stdout)
    assert all(quote in FILES[name] for name, quote in sources)
    assert sources[0] == ("ferry.txt", "The ferry to Mull leaves at noon.")
