"""Every ```python block of README.md and docs/*.md runs. For one page: `pytest tests/docs -k errors`.

- A page runs in a process of its own, in a temporary folder that holds the files in `FILES`.
- Its blocks run in order and share a namespace, which starts empty. A block may `await` at the top level
  (one event loop serves the page), or else call `asyncio.run` or `trio.run`.
- Every vendor's URL variable points at one test server, and every key variable holds a dummy. So
  "anthropic:any-model" works. That is not the vendor's own host, so "openai:" speaks Chat Completions.
- `local:` models, and any `base_url` under example.com, are sent to that server too.
- tests/support/answering.py has the answers: a sentence, JSON that fits the schema, or a call of the first
  tool until a result is present. The model `down` gets a 503, and `busy` a 429.
- Looking up any other host, connecting to any other port or starting a program fails the page at once.
- What a block prints is not compared with anything. Use `assert` to hold an example to its word.
"""

import multiprocessing
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field

from llmclient import ChatMessage, LlmClient, ToolResult
from tests.support.answering import TEXT, answer
from tests.support.calls import ask
from tests.support.page_runner import blocks, main_after_fork

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FILES = {"photo.png": b"\x89PNG\r\n\x1a\n", "photo.jpg": b"\xff\xd8\xff\xe0", "report.pdf": b"%PDF-1.7\n"}
# Each page's process is forked from one that has imported these, which takes longer than most pages do.
PRELOADED = "tests.support.page_runner aiohttp httpx jsonschema pydantic.main genai_prices.data".split()


@pytest.fixture
def run_page(serve, tmp_path, tmp_path_factory, trusted, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(PRELOADED)
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)

    def run(page):
        errors = tmp_path_factory.mktemp("page") / "stderr"
        arguments = (page, serve(answer).port, tmp_path, dict(os.environ), errors)
        process = processes.Process(target=main_after_fork, args=arguments)
        process.start()
        process.join(120)
        process.kill()
        return SimpleNamespace(returncode=process.exitcode, stderr=errors.read_text("utf-8"))

    return run


# The server's thread fails on a request that it cannot answer, which an example's fallback would hide.
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, run_page):
    result = run_page(page)
    assert result.returncode == 0, result.stderr


def write_page(folder, *examples):
    page = folder / "page.md"
    page.write_text("".join(f"Text.\n```python\n{example}\n```\n" for example in examples))
    return page


def test_a_failing_example_is_reported_with_its_line(run_page, tmp_path):
    result = run_page(write_page(tmp_path, "import asyncio", "await asyncio.sleep(0)\n1 / 0"))
    assert result.returncode == 1
    assert re.search(r'page.md", line 8.*ZeroDivisionError', result.stderr, re.DOTALL)


def test_an_example_reaches_no_other_server(run_page, serve, tmp_path, loop_engine):
    other = serve(answer)
    chain = f"[Ollama('a', base_url={other.url!r}), 'anthropic:b']"
    call = f"await LlmClient({chain}, engine={loop_engine!r}).generate('Hi')"
    result = run_page(write_page(tmp_path, "from llmclient import LlmClient, Ollama", call))
    assert (result.returncode, other.connections) == (1, 0)
    assert "left the fence" in result.stderr


class Review(BaseModel):
    stars: int = Field(ge=1, le=5)
    replies: list["Review"]


def weather(city: str) -> str:
    return f"Sunny in {city}."


async def test_the_server_answers_in_every_format(serve, wire, stream):
    async with LlmClient(wire.provider(serve(answer))) as client:
        assert isinstance((await ask(client, stream=stream, output=Review)).output, Review)
        asked = await ask(client, stream=stream, tools=[weather])
        [call] = asked.tool_calls
        result = ChatMessage("tool", [ToolResult(call.id, weather(**call.arguments))])
        history = [ChatMessage("user", "Hi"), asked.message, result]
        assert (await ask(client, history, stream, tools=[weather])).content == TEXT
