"""examples/quickstart.py, run as a user runs it."""

import re
import sys

import pytest

from tests.real.servers import MODEL, ROOT, run
from tests.support.formats import CHAT

pytestmark = pytest.mark.needs_model


@pytest.fixture
def quickstart(monkeypatch):
    def output(**variables):
        for name, value in {**variables, "PYTHONPATH": str(ROOT)}.items():
            monkeypatch.setenv(name, value)
        return run(sys.executable, ROOT / "examples" / "quickstart.py")

    return output


def test_with_no_settings_the_local_model_answers(quickstart):
    output = quickstart()
    assert output.startswith("system: ")  # The runner's own log stays out.
    assert f"assistant: The capital of France is Paris.\n\nAnswered by local ({MODEL})" in output


def test_the_users_providers_come_first(quickstart, serve, ollama):
    output = quickstart(
        LLMCLIENT_PROVIDERS=" vllm:any , ollama:smol,",
        VLLM_BASE_URL=serve(CHAT.failure(503)).url,
        OLLAMA_HOST=ollama.url,
    )
    assert "Paris.\n\nAnswered by ollama (smol)" in output
    assert re.findall(r"^  (\w+): (\w+)", output, re.MULTILINE) == [
        ("vllm", "failed"),
        ("ollama", "answered"),
    ]


def test_the_local_model_backs_up_the_users_providers(quickstart, serve):
    output = quickstart(LLMCLIENT_PROVIDERS="vllm:any", VLLM_BASE_URL=serve(CHAT.failure(503)).url)
    assert "Paris.\n\nAnswered by local" in output
